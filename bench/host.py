"""Times what each op and its eager lines cost a GPU's host at 5-way, with a Triton driver that does nothing.

The calls take turns, and each one's best time counts. PyTorch's own kernels run on tiny CPU tensors here, so 4 µs are
added for each that a GPU would launch, on both sides.
The first row is what Triton and autograd cost by themselves.
"""

import argparse
import math
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import fastproto
from bench import absent_gpu
from fastproto import backends, torch_internals
from fastproto.benchmarks.arena import Arena, Group
from fastproto.benchmarks.suite import ALL_WORKLOADS, WITH_GPU_KERNELS
from fastproto.data.markdown import aligned
from fastproto.ops import class_scores, segment_pool

Call = Callable[[], Any]

CALLS_A_TURN = 20
TURNS = 100
LAUNCH_MICROSECONDS = 4
# PyTorch's own calls around a launch do run here, on the CPU. Small sizes keep their arithmetic out of the figure.
SMALL = {"D": 16, "H": 16, "E": 16, "T": 2, "M": 4, "Q": 4, "S": 30}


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


def calls_of(op: str, form: str) -> list[Call]:
    """Forward, and forward with backward, of the workload's `fused` or `plain` form."""
    shape = {axis: SMALL[axis] for axis in ALL_WORKLOADS[op].shapes["5-way"] if axis in SMALL}
    arenas = [Arena(Group(op, "5-way", "cpu", backward), shape) for backward in (False, True)]
    return [arena.bind(getattr(arena.workload, form), arena.args, arena.grads) for arena in arenas]


class _Launches(TorchDispatchMode):
    """Counts PyTorch's calls that would launch a kernel on a GPU."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not op.is_view and "empty" not in op.name() and "_unsafe_view" not in op.name()
        return op(*args, **(kwargs or {}))


def launches_of(call: Call) -> int:
    with mock.patch.object(torch_internals, "_count_dispatch_modes", int), _Launches() as launches:
        call()  # the patch hides the counter, or else the op would take another way
    return launches.count


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.host", description=__doc__)
    ops = [name for name in WITH_GPU_KERNELS if hasattr(fastproto, name)] + ["nnshot"]
    parser.add_argument("--ops", nargs="+", choices=ops, default=ops, metavar="OP")
    args = parser.parse_args()
    absent_gpu.install("sm_90")
    backends.DEFAULTS["cpu"] = "triton"
    for module in (class_scores, segment_pool):  # only a CPU reads the labels
        module.check_labels = lambda *_: None  # type: ignore[attr-defined]
    rows = {op: list(zip(calls_of(op, "fused"), calls_of(op, "plain"), strict=True)) for op in args.ops}
    bare = bare_calls()
    best = dict.fromkeys([*bare, *(call for pairs in rows.values() for pair in pairs for call in pair)], math.inf)
    for _ in range(TURNS):
        for call in best:
            best[call] = min(best[call], 1e6 * timeit.timeit(call, number=CALLS_A_TURN) / CALLS_A_TURN)
    cost = {call: microseconds + LAUNCH_MICROSECONDS * launches_of(call) for call, microseconds in best.items()}

    table = [["op", "forward µs", "eager µs", "ratio", "with backward µs", "eager µs", "ratio"]]
    table.append(["one bare launch each way", *(text for call in bare for text in (f"{cost[call]:.0f}", "", ""))])
    for op, pairs in rows.items():
        cells = [(f"{cost[own]:.0f}", f"{cost[eager]:.0f}", f"{cost[own] / cost[eager]:.2f}") for own, eager in pairs]
        table.append([op, *cells[0], *cells[1]])
    print("\n".join(aligned(table, left=1)))


if __name__ == "__main__":
    main()
