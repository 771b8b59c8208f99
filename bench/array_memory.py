"""The peak memory of evaluation and training on a million rows of 640 features. It reads Linux's /proc."""

import io
import re
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch

from fastproto import cli
from fastproto.episodes import evaluate, train

ROWS, FEATURES, CLASSES = 1_000_000, 640, 1000


def gigabytes(field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e9


def main() -> None:
    at_start = gigabytes("VmRSS")

    def measure(name: str, work: Callable[[], object]) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        with redirect_stdout(io.StringIO()):
            work()
        print(f"{name:28} {gigabytes('VmHWM') - at_start:.2f} GB")

    torch.manual_seed(0)
    features, labels = torch.rand(ROWS, FEATURES), torch.arange(ROWS) % CLASSES
    features.view(-1, CLASSES, FEATURES).add_(0.1 * torch.rand(CLASSES, FEATURES))
    features[CLASSES] = features[0]  # a copy, so that a row has to be left out
    measure("the features alone", lambda: None)
    measure("train", lambda: train((features, labels), "hatt", steps=3, batch=1, way=5))
    measure("evaluate", lambda: evaluate((features, labels), episodes=1000))
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/features.npz"
        np.savez(path, embeddings=features.numpy(), labels=labels.numpy())
        features = torch.empty(0)
        measure("fastproto evaluate FILE.npz", lambda: cli.main(["evaluate", path, "--episodes", "1000", "--quiet"]))


if __name__ == "__main__":
    main()
