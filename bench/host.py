"""Times what each op costs the host at 5-way on the `triton` back end, with a driver that does nothing.

The calls take turns, and each one's best time counts. The first row is what Triton and autograd cost by themselves.
"""

import argparse
import math
import timeit
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import fastproto
from bench import absent_gpu
from fastproto.benchmarks.arena import Arena, Group
from fastproto.benchmarks.suite import ALL_WORKLOADS
from fastproto.data.markdown import aligned

Call = Callable[[], Any]

CALLS_A_TURN = 20
TURNS = 300
# PyTorch's own calls around a launch do run here, on the CPU. Small sizes keep their arithmetic out of the figure.
SMALL = {"D": 16, "H": 16, "E": 16, "T": 2, "M": 4}


@triton.jit
def _copy(Source: tl.tensor, Target: tl.tensor) -> None:
    tl.store(Target, tl.load(Source))


def _launch(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _copy[(1,)](x, out, enable_fp_fusion=True)
    return out


class _OneLaunchEachWay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _launch(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _launch(grad)


def bare_calls() -> list[Call]:
    x = torch.ones(1)
    leaf = torch.ones(1, requires_grad=True)
    return [lambda: _launch(x), lambda: torch.autograd.grad(_OneLaunchEachWay.apply(leaf), leaf, x)]


def calls_of(op: str) -> list[Call]:
    """Forward, and forward with backward."""
    shape = {axis: SMALL[axis] for axis in ALL_WORKLOADS[op].shapes["5-way"] if axis in SMALL}
    arenas = [Arena(Group(op, "5-way", "cpu", backward), shape) for backward in (False, True)]
    return [arena.bind(arena.workload.fused, arena.args, arena.grads) for arena in arenas]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.host", description=__doc__)
    ops = [name for name in ALL_WORKLOADS if hasattr(fastproto, name)]
    parser.add_argument("--ops", nargs="+", choices=ops, default=ops, metavar="OP")
    args = parser.parse_args()
    absent_gpu.install("sm_90")
    rows = {"one bare launch each way": bare_calls(), **{op: calls_of(op) for op in args.ops}}
    best = {call: math.inf for calls in rows.values() for call in calls}
    with fastproto.use_backend("triton"):
        for _ in range(TURNS):
            for call in best:
                best[call] = min(best[call], timeit.timeit(call, number=CALLS_A_TURN) / CALLS_A_TURN)
    table = [[name, *(f"{best[call] * 1e6:.0f}" for call in calls)] for name, calls in rows.items()]
    print("\n".join(aligned([["op", "forward µs", "with backward µs"], *table], left=1)))


if __name__ == "__main__":
    main()
