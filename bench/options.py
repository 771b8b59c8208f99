"""The options of `python -m bench`, which `pytest bench` takes too, and those that `bench.models` shares with it."""

import importlib
import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fastproto.benchmarks.suite import ALL_WORKLOADS, WORKLOADS
from fastproto.benchmarks.workload import SIZES


def add_options(add: Callable[..., Any]) -> None:
    add(
        "--ops",
        nargs="+",
        choices=ALL_WORKLOADS,
        default=[*WORKLOADS, "paired_cross_attention"],
        metavar="OP",
        help=", ".join(ALL_WORKLOADS),
    )
    add("--sizes", nargs="+", choices=SIZES, default=list(SIZES), help="all by default; sweep is 10 to 10,000 classes")
    add("--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["float32"], help="of all inputs (float32)")
    add_common_options(add, visits=5)


def add_common_options(add: Callable[..., Any], visits: int) -> None:
    add("--devices", nargs="+", choices=["cpu", "cuda"], help="by default cpu, and cuda where there is one")
    add("--visits", type=int, default=visits, help=f"turns that each contender gets; its best time counts ({visits})")
    add("--no-compile", action="store_true", help="leave out torch.compile, which takes most of a run's time")


def add_outputs(add: Callable[..., Any]) -> None:
    add("--json", type=Path, metavar="FILE", help="also write the rows as JSON")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as PNG, SVG or PDF")


def check_options(parser: ArgumentParser, args: Namespace) -> None:
    if "cuda" in (args.devices or []) and not torch.cuda.is_available():
        parser.error("--devices cuda: there is no GPU")
    if args.visits < 1:
        parser.error("--visits must be at least 1")
    for path in filter(None, [args.json, args.plot]):
        path.parent.mkdir(parents=True, exist_ok=True)


def write_outputs(args: Namespace, rows: list[dict[str, Any]], drawing: str) -> None:
    """`drawing` names a function of `bench.plot`, which is slow to import."""
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))
    if args.plot:
        getattr(importlib.import_module("bench.plot"), drawing)(rows, args.plot)


def devices(args: Namespace) -> list[str]:
    return args.devices or ["cpu", *["cuda"] * torch.cuda.is_available()]
