"""Time the ops beside eager PyTorch, at usual sizes or at your own."""

import argparse
import json
import sys

from fastproto.settings.names import BENCHMARKS


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if not name or not value.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a name and a whole number, such as D=768; got {text!r}")
    return name, int(value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = f"of {', '.join(BENCHMARKS)}; by default a few usual ones"
    add("--ops", nargs="+", action="extend", choices=BENCHMARKS, metavar="OP", help=text)
    add("--size", default="20-way", metavar="NAME", help="5-way, 20-way or large (20-way)")
    text = "sizes that replace those of --size, such as Q=50 N=10 D=768"
    add("--shape", nargs="+", action="extend", type=_size, metavar="NAME=N", help=text)
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="of all contenders' inputs (float32)")
    add("--passes", nargs="+", choices=["forward", "backward"], default=["forward", "backward"], help="(both)")
    add("--device", default="cpu", help="cpu or cuda (cpu)")
    add("--compile", action="store_true", help="time torch.compile too, which takes minutes")
    add("--visits", type=int, default=2, metavar="N", help="turns that each contender gets; its best time counts (2)")
    add("--json", action="store_true", help="print the rows as one JSON list")


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from fastproto.benchmarks.run import compare
    from fastproto.benchmarks.table import markdown

    shape = dict(args.shape or [])
    if len(shape) < len(args.shape or []):
        raise ValueError("--shape gives a size twice")
    options = {name: getattr(args, name) for name in ("size", "dtype", "device", "passes", "compile", "visits")}
    rows = list(
        tqdm(compare(args.ops, shape=shape, **options), unit="row", leave=False, disable=not sys.stderr.isatty())
    )
    print(json.dumps(rows, indent=1) if args.json else markdown(rows))
    if any(row["fastproto"]["mark"] for row in rows):
        raise ValueError("fastproto failed, or its result is inexact; please report the output above")
