"""Cross-attention of sequences that take several blocks, and that the threads share."""

import pytest
import torch

from fastproto.backends import cpp
from fastproto.diagnostics.accuracy import evaluate, worst
from fastproto.diagnostics.cases import SPECS
from fastproto.ops import long_attention
from tests.support.backends import CPP, running_on

(SPEC,) = (spec for spec in SPECS if spec.name == "cross_attention")
KERNELS = {"cross_attention.piece", "merge_attention", "cross_attention.statistics", "cross_attention.gradients"}


@pytest.mark.kernels
@pytest.mark.parametrize("target", CPP)
@pytest.mark.parametrize(("Tq", "Ts"), [(800, 301), (290, 1001), (1030, 1100)])
@pytest.mark.parametrize("masked", ["nothing", "some", "a whole piece", "a whole side"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_threads_share_one_pair(target, Tq, Ts, masked, dtype, threads, monkeypatch):
    threads(3)
    masks = [None if masked == "nothing" else torch.rand(T) < 0.9 for T in (Tq, Ts)]
    if masked == "a whole piece":
        masks[Ts > Tq][:400] = False
    if masked == "a whole side":
        masks[0][:] = False
    kernels = []
    launch = cpp.launch
    monkeypatch.setattr(cpp, "launch", lambda kernel, *rest: (kernels.append(kernel), launch(kernel, *rest)))
    with running_on(target):
        share, where = worst(SPEC, [torch.randn(Tq, 120, dtype=dtype), torch.randn(Ts, 120, dtype=dtype), *masks, 0.2])
    assert share <= 1, where
    assert set(kernels) == KERNELS


@pytest.mark.parametrize("target", CPP)
@pytest.mark.parametrize("mean", [0.0, 30.0])
def test_both_sides_are_cut(target, mean, threads, monkeypatch):
    """Neither length divides evenly, the support is shared, and a whole piece of one query is masked."""
    threads(12)
    monkeypatch.setattr(long_attention, "_LEAST_PRODUCTS", 1)
    args = SPEC.make({"A": 259, "B": 386, "D": 20}, [(2,), (), (2,), ()], mean=mean)
    args[2][0, :130] = False
    assert long_attention.grid_for(args[0].shape, 386) == (2, 3)
    with running_on(target):
        share, where = worst(SPEC, args)
    assert share <= 1, where


@pytest.mark.parametrize("count", [2, 8, 16, 64])
def test_one_pair_of_4096_keeps_every_thread_busy(count, monkeypatch):
    """By the scheduler's own estimate, which counts reading the operands and adding up the threads' sums."""
    gains = {}

    def plan(kernel, operands, scalar=0.0):
        gain = cpp.native.planned_speedup(cpp.level, cpp._kernels[kernel], count, scalar, *operands)
        gains[kernel] = min(gain, gains.get(kernel, count))

    monkeypatch.setattr(torch, "get_num_threads", lambda: count)
    monkeypatch.setattr(cpp, "launch", plan)
    evaluate(SPEC.op, [torch.zeros(1, 4096, 128)] * 2)
    assert set(gains) == KERNELS
    assert gains.pop("cross_attention.gradients") > 0.8 * count
    assert min(gains.values()) > 0.99 * count
