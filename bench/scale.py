"""Processor time and peak memory of the commands, on files of FewRel's size and of ten times that."""

import argparse
import dataclasses
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from fastproto.data import read_examples, write_fewrel
from fastproto.data.markdown import aligned

SENTENCES = 44_800  # of FewRel's training set


def cost(*args: object) -> tuple[float, float]:
    """The processor seconds and the peak MB of one command."""
    with subprocess.Popen([sys.executable, "-m", "fastproto", *map(str, args)], stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"fastproto {args[0]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def write_copies(source: Path, sentences: int, path: Path) -> None:
    examples = read_examples(source)
    copies = range(max(1, round(sentences / len(examples))))
    write_fewrel(path, (dataclasses.replace(x, label=f"{x.label}-{i}") for i in copies for x in examples))


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.scale", description=__doc__)
    parser.add_argument("source", type=Path, help="relations, which are repeated under new labels")
    source = parser.parse_args().source
    costs = dict[str, list[tuple[float, float]]]()
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
        start_seconds, start_megabytes = cost("info")
        for times in (1, 10):
            data = Path(folder, f"{times}.json")
            out = Path(folder, str(times))
            pool.apply(write_copies, (source, times * SENTENCES, data))  # a child's peak would count this process's
            for command in [
                ["train", data, "--steps=100", "--batch=1", "--out", out],
                ["evaluate", data, "--checkpoint", out, "--model=proto", "--way=all", "--episodes=10"],
            ]:
                seconds, megabytes = cost(*command, "--quiet")
                costs.setdefault(str(command[0]), []).append((seconds - start_seconds, megabytes - start_megabytes))
    table = [["command", "s", "s at 10×", "MB", "MB at 10×"]]
    table += [[name, f"{a[0]:.1f}", f"{b[0]:.1f}", f"{a[1]:.0f}", f"{b[1]:.0f}"] for name, (a, b) in costs.items()]
    print(*aligned(table, 1), sep="\n")


if __name__ == "__main__":
    main()
