"""The options of `python -m bench`, which `pytest bench` takes too."""

from collections.abc import Callable
from typing import Any

from bench.suite import WORKLOADS
from bench.workload import SIZES


def add_options(add: Callable[..., Any]) -> None:
    add("--ops", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="OP", help=", ".join(WORKLOADS))
    add("--sizes", nargs="+", choices=SIZES, default=list(SIZES), help="all by default")
    add("--devices", nargs="+", choices=["cpu", "cuda"], help="by default cpu, and cuda where there is one")
    add("--visits", type=int, default=5, help="turns that each contender gets; its best time counts (5)")
    add("--no-compile", action="store_true", help="leave out torch.compile, which takes most of a run's time")
