"""Measures search, pruning and accuracy among many classes, on the CPU, and prints a table for each part."""

import argparse
from pathlib import Path

import torch

from bench.classes import real, synthetic
from fastproto.benchmarks import machine
from fastproto.benchmarks.table import machine_lines
from fastproto.data.markdown import aligned

SYNTHETIC = ["search", "one-query", "growth"]
REAL = ["accuracy", "rejection", "pruning"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.classes", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=SYNTHETIC + REAL, help="by default, all that there is data for")
    parser.add_argument("--data", type=Path, metavar="DIR", help="holds the folders banking77, clinc150 and onet")
    parser.add_argument(
        "--visits", type=int, default=2, help="turns that each contender gets; its best time counts (2)"
    )
    args = parser.parse_args()
    parts = args.parts or SYNTHETIC + REAL * bool(args.data)
    if set(parts) & set(REAL) and not (args.data and args.data.is_dir()):
        parser.error(f"{', '.join(REAL)} need --data, a folder")
    if args.visits < 1:
        parser.error("--visits must be at least 1")
    sets = real.Sets(args.data)
    tables = {
        "search": (synthetic.search(args.visits), 1),
        "one-query": (synthetic.one_query(args.visits), 1),
        "growth": (synthetic.growth(args.visits), 1),
        "accuracy": (real.accuracy(sets), 2),
        "rejection": (real.rejection(sets), 1),
        "pruning": (real.pruning(sets, args.visits), 2),
    }
    print(*machine_lines([{"device": "cpu", "machine": machine.describe("cpu")}]))
    for part in parts:
        torch.manual_seed(0)
        print(*aligned(list(tables[part][0]), tables[part][1]), sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
