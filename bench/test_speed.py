"""The pytest-benchmark suite: one benchmark for each visit to each contender.

Contenders take turns, so that a busy spell of the machine falls on all of them.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor

from bench import machine
from bench.options import devices
from bench.suite import WORKLOADS
from bench.workload import Function
from fastproto.ops.execute import as_tuple

SECONDS_A_VISIT = 0.1
SLOW_CALL = 0.4  # a contender that takes longer than this gets two visits only


class Group(NamedTuple):
    op: str
    size: str
    device: str
    backward: bool


def contenders(group: Group) -> dict[str, Function]:
    workload = WORKLOADS[group.op]
    variants = ["bfloat16", *["serial"] * (group.device == "cpu")] if group.size == "large" else []
    return {
        **dict.fromkeys(["fastproto", *variants], workload.fused),
        "plain": workload.plain,
        **{f"algebra:{i}": function for i, function in enumerate(workload.algebra)},
        **{f"compile:{i}": function for i, function in enumerate(workload.compiled)},
    }


def groups(option: Any) -> Iterator[Group]:
    for device in devices(option):
        for op in option.ops:
            for size in WORKLOADS[op].shapes:
                if ("sweep" if size.startswith("N=") else size) in option.sizes:
                    yield from (Group(op, size, device, backward) for backward in (False, True))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.option
    cases = [
        pytest.param(
            group,
            name,
            visit,
            id="-".join(map(str, [*group[:3], "backward" if group.backward else "forward", name, visit])),
        )
        for group in groups(option)
        for visit in range(option.visits)
        for name in contenders(group)
        if not (option.no_compile and name.startswith("compile"))
    ]
    metafunc.parametrize(("group", "name", "visit"), cases)


class Arena:
    """A group's inputs and true results, and each contender, warmed up."""

    def __init__(self, group: Group) -> None:
        torch.manual_seed(0)
        torch.compiler.reset()
        self.group, self.workload = group, WORKLOADS[group.op]
        self.args = [x.to(group.device) for x in self.workload.make(**self.workload.shapes[group.size])]
        self.grads = [torch.randn(y.shape, device=group.device) for y in as_tuple(self.workload.fused(*self.args))]
        self.exact = self.bind(self.workload.algebra[0], torch.float64)()
        self.ready: dict[str, tuple[Callable[[], Any], dict[str, Any]]] = {}

    def bind(self, function: Function, dtype: torch.dtype = torch.float32) -> Callable[[], Any]:
        backward = self.group.backward
        args = [x.to(dtype).detach().requires_grad_(backward) if x.is_floating_point() else x for x in self.args]
        if not backward:
            return functools.partial(function, *args)
        leaves, outputs = [x for x in args if x.requires_grad], as_tuple(self.workload.fused(*args))
        grads = [grad.to(y.dtype) for grad, y in zip(self.grads, outputs, strict=True)]
        return lambda: torch.autograd.grad(function(*args), leaves, grads)

    def prepare(self, name: str) -> tuple[Callable[[], Any], dict[str, Any]]:
        if name not in self.ready:
            function, device = contenders(self.group)[name], self.group.device
            if name.startswith("compile"):
                function = torch.compile(function, dynamic=False)
            call = self.bind(function, torch.bfloat16 if name == "bfloat16" else torch.float32)
            call = machine.synchronized(machine.on_one_thread(call) if name == "serial" else call, device)
            results = as_tuple(call())
            started = time.perf_counter()
            peak = machine.peak_bytes(call, device)
            outputs = sum(x.nbytes for x in [*self.grads, *(results if self.group.backward else ())])
            traffic = self.workload.traffic
            self.ready[name] = call, {
                "slow": time.perf_counter() - started > SLOW_CALL,
                "error": max(relative_error(x, exact) for x, exact in zip(results, as_tuple(self.exact), strict=True)),
                "workspace": None if peak is None else max(0, peak - outputs),
                "flops": self.workload.flops(*self.args),
                "traffic": traffic(*self.args) if traffic else sum(x.nbytes for x in [*self.args, *self.grads]),
            }  # fmt: skip
        return self.ready[name]


def relative_error(x: Tensor, exact: Tensor) -> float:
    return ((x - exact).abs().max() / exact.abs().max()).item()


arena_of = functools.lru_cache(maxsize=1)(Arena)


def test_speed(benchmark: Any, group: Group, name: str, visit: int) -> None:
    call, facts = arena_of(group).prepare(name)
    if facts["slow"] and visit >= 2:
        pytest.skip("a slow contender gets two visits")
    benchmark.group = " ".join(map(str, group))
    shape = WORKLOADS[group.op].shapes[group.size]
    benchmark.extra_info.update(
        facts, **group._asdict(), contender=name, shape=shape, machine=machine.describe(group.device)
    )
    calls, started = 0, time.perf_counter()
    while not facts["slow"] and time.perf_counter() - started < SECONDS_A_VISIT / 4:  # warms the caches, and counts
        call()
        calls += 1
    iterations = max(1, calls // 10)
    benchmark.pedantic(call, iterations=iterations, rounds=max(1, 4 * calls // iterations))
    assert name == "bfloat16" or facts["error"] < 1e-3, "the contender computes something else"
