"""Trains the attention heads over frozen MiniLM on ProtAugment's class splits, and tests them on unseen classes."""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.classes.real import Sets
from fastproto.data import select_classes
from fastproto.data.markdown import aligned
from fastproto.episodes import evaluate, train

FILES: dict[str, list[tuple[str, str | None]]] = {
    "BANKING77": [("banking77/train.csv", None), ("banking77/test.csv", None)],
    "OOS": [("clinc150/data_full.json", "train,val,test")],
    "HWU64": [("hwu64/full.jsonl", None)],
}
NOISES = (0.0, 0.3, 0.5)
UNTRAINED = ("proto", "catt", "whitened-subspace")
TRAINED = ("hatt", "hapn")
T_OF_FIVE = 2.776  # Student's t for a 95% interval over five splits


def accuracies(rows: list[Any], split: Path, steps: int, episodes: int) -> dict[str, list[float]]:
    """Each head's accuracy at each noise rate, on the same episodes. The validation classes choose the checkpoint."""
    seen, val, unseen = (select_classes(rows, split / f"labels.{part}.txt") for part in ("train", "valid", "test"))
    options: dict[str, Any] = {"steps": steps, "batch": 1, "way": 10, "queries": 2, "noise": 0.3, "val_noise": 0.3}
    options |= {"val": val, "val_every": max(1, steps // 4), "val_episodes": max(1, episodes // 4), "keep": "best"}
    heads: dict[str, dict[str, Any]] = {name: {"model": name} for name in UNTRAINED}
    heads |= {name: {"checkpoint": train(seen, name, **options)} for name in TRAINED}
    return {
        name: [100 * evaluate(unseen, episodes=episodes, noise=noise, **head).accuracy for noise in NOISES]
        for name, head in heads.items()
    }


def table(data: Path, steps: int, episodes: int) -> Iterator[list[str]]:
    sets = Sets(data)
    yield ["set", "head", *(f"{noise:.0%} noise" for noise in NOISES)]
    for name, files in FILES.items():
        rows = [row for file in files for row in sets(*file)]
        splits = [accuracies(rows, data / "protaugment_splits" / name / f"0{i}", steps, episodes) for i in range(1, 6)]
        for head in (*UNTRAINED, *TRAINED):
            cells = []
            for i in range(len(NOISES)):
                gains = [split[head][i] - split["proto"][i] for split in splits]
                gain = f" ({statistics.mean(gains):+.1f} ± {T_OF_FIVE * statistics.stdev(gains) / 5**0.5:.1f})"
                cells.append(f"{statistics.mean(split[head][i] for split in splits):.1f}" + gain * (head != "proto"))
            yield ["CLINC150" if name == "OOS" else name, head, *cells]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.intents", description=__doc__)
    text = "holds the folders banking77, clinc150, hwu64 and protaugment_splits"
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help=text)
    parser.add_argument("--steps", type=int, default=400, metavar="N", help="training steps (400)")
    parser.add_argument("--episodes", type=int, default=400, metavar="N", help="test episodes a split (400)")
    args = parser.parse_args()
    try:
        print(*aligned(list(table(args.data, args.steps, args.episodes)), 2), sep="\n")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
