"""The C++ scheduler: threads, staged sums and memory."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastproto
from fastproto.backends import cpp
from fastproto.benchmarks.machine import peak_bytes
from fastproto.diagnostics.accuracy import evaluate
from fastproto.diagnostics.cases import SPECS
from tests.support.accuracy import assert_accurate, label
from tests.support.backends import python

pytestmark = pytest.mark.kernels

MEGABYTE = 1 << 20
# Q × N × D floats would take 210 MB, and A × B 115 MB.
HUGE = {"T": 40_000, "Q": 600, "N": 400, "K": 5, "D": 230, "H": 64, "E": 60, "R": 1, "A": 5000, "B": 6000}


@pytest.mark.parametrize("spec", SPECS, ids=label)
@pytest.mark.parametrize("count", [2, 16])
def test_memory_is_inputs_outputs_and_a_bounded_workspace(threads, spec, count):
    threads(count)
    args = spec.make(HUGE)
    results, grads = evaluate(spec.op, args)
    peak = peak_bytes(lambda: evaluate(spec.op, args, grads), "cpu")
    if peak is None:
        pytest.skip("this system cannot reset a process's peak memory")
    assert peak <= sum(x.nbytes for x in results) + 64 * MEGABYTE


# Few queries and many classes, the reverse, and a batch of tiny episodes; then the same for sentences.
EPISODES = [((), {"Q": 1, "N": 20_000}), ((), {"Q": 20_000, "N": 2}), ((2000,), {"Q": 5, "N": 5})]
PAIRS = [[(1, 1), (1, 640)], [(320, 1), (1, 2)], [(30, 5, 1), (30, 1, 5)]]


def shapes_to_split(spec):
    usual = {"T": 40, "K": 5, "D": 230, "H": 230, "E": 60, "R": 1, "A": 40, "B": 200}
    if spec.name == "nearest_prototypes":  # it cuts up the classes itself
        return []
    if spec.name == "class_scores":  # the estimate does not know that a part of the classes reads a part of the shots
        return [(batch, usual | sizes) for batch, sizes in EPISODES[1:]]
    if spec.name == "cross_attention":
        return [(2 * batch, usual) for batch in PAIRS]
    return [(batch, usual | sizes) for batch, sizes in EPISODES] if "Q" in spec.axes else [((800,), usual)]


@pytest.mark.parametrize(("spec", "batch", "sizes"), [(s, *x) for s in SPECS for x in shapes_to_split(s)], ids=label)
def test_any_shape_is_split_for_64_threads(monkeypatch, spec, batch, sizes):
    """By the scheduler's own estimate, which counts reading the operands and adding up the threads' sums."""
    gains = []

    def plan(kernel, operands, scalar=0.0):
        if kernel != "sort_rows":  # it reads the labels alone
            gains.append(cpp.native.planned_speedup(cpp.level, cpp._kernels[kernel], 64, scalar, *operands))

    monkeypatch.setattr(cpp, "launch", plan)
    evaluate(spec.op, spec.make(sizes, batch))
    assert len(gains) in (2, 3)
    assert min(gains) > 0.7 * 64, gains


def test_sums_too_large_to_stage_at_once(threads):
    """Half-precision gradients of 40 MB as float32 are staged in parts."""
    threads(2)
    args = [torch.randn(rows, 256).bfloat16() for rows in (40_000, 200)]
    actual, grads = evaluate(fastproto.weighted_sqdist, args)
    exact, _ = evaluate(lambda q, c: torch.cdist(q, c).square(), [x.double() for x in args], grads)
    for x, y in zip(actual, exact, strict=True):
        assert_accurate(x, y.to(x.dtype), y, "staged in parts")


def test_a_long_sum_of_equal_terms_does_not_drift():
    query, prototypes = torch.full((500_000, 1, 1), 0.1), torch.zeros(1, 1, requires_grad=True)
    fastproto.weighted_sqdist(query, prototypes).sum().backward()
    assert prototypes.grad.item() == pytest.approx(-100_000, rel=2e-7)


@pytest.mark.parametrize("spec", SPECS, ids=label)
def test_calls_from_several_threads(spec):
    args = spec.make(spec.large[0])
    expected, grads = evaluate(spec.op, args)
    with ThreadPoolExecutor(4) as pool:
        for results, _ in pool.map(lambda _: evaluate(spec.op, args, grads), range(8)):
            torch.testing.assert_close(results, expected)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through /proc")
def test_it_runs_on_pytorchs_own_threads():
    script = """
import os, torch, fastproto
x, count = torch.empty(400, 230), lambda: len(os.listdir("/proc/self/task"))
def added(call):
    before = count(); call(); return count() - before
torch.set_num_threads(1)
print(added(lambda: fastproto.weighted_sqdist(x, x)))
torch.set_num_threads(4)
print(added(lambda: fastproto.weighted_sqdist(x, x)), added(lambda: torch.ones(1 << 22).sum()))
"""
    assert python("-c", script).stdout.split() == ["0", "3", "0"]
