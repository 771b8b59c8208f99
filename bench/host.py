"""Times what each op costs the host at 5-way on the `triton` back end, with a driver that does nothing."""

import argparse
import timeit
from collections.abc import Callable
from typing import Any

import fastproto
from bench import absent_gpu
from bench.arena import Arena, Group
from bench.suite import ALL_WORKLOADS
from bench.table import aligned

CALLS = 200
ROUNDS = 25
# PyTorch's own calls around a launch do run here, on the CPU. Small sizes keep their arithmetic out of the figure.
SMALL = {"D": 16, "H": 16, "E": 16, "T": 2, "M": 4}


def microseconds(call: Callable[[], Any]) -> float:
    call()  # it compiles
    return min(timeit.repeat(call, number=CALLS, repeat=ROUNDS)) / CALLS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.host", description=__doc__)
    ops = [name for name in ALL_WORKLOADS if hasattr(fastproto, name)]
    parser.add_argument("--ops", nargs="+", choices=ops, default=ops, metavar="OP")
    args = parser.parse_args()
    absent_gpu.install("sm_90")
    table = [["op", "forward µs", "with backward µs"]]
    with fastproto.use_backend("triton"):
        for op in args.ops:
            shape = {axis: SMALL[axis] for axis in ALL_WORKLOADS[op].shapes["5-way"] if axis in SMALL}
            arenas = [Arena(Group(op, "5-way", "cpu", backward), shape) for backward in (False, True)]
            calls = [arena.bind(arena.workload.fused, arena.args, arena.grads) for arena in arenas]
            table.append([op, *(f"{microseconds(call):.0f}" for call in calls)])
    print("\n".join(aligned(table, left=1)))


if __name__ == "__main__":
    main()
