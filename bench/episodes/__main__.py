"""Times the whole call of `evaluate` on cached features, on the CPU, and prints a table for each part."""

import argparse
from collections.abc import Callable, Iterator

from bench.episodes import heads, means
from fastproto.benchmarks import machine
from fastproto.benchmarks.table import machine_lines
from fastproto.data.markdown import aligned

PARTS: dict[str, Callable[[int], Iterator[list[str]]]] = {"means": means.rows, "heads": heads.rows}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.episodes", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="by default, all")
    parser.add_argument(
        "--visits", type=int, default=3, help="turns that each contender gets; its best time counts (3)"
    )
    args = parser.parse_args()
    if args.visits < 1:
        parser.error("--visits must be at least 1")
    print(*machine_lines([{"device": "cpu", "machine": machine.describe("cpu")}]))
    for part in args.parts:
        print(*aligned(list(PARTS[part](args.visits)), 1), sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
