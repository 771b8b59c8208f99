"""Cross-attention of pairs whose whole matrix of scores fits the workspace."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastproto import cross_attention
from fastproto.backends import cpp
from fastproto.diagnostics.accuracy import evaluate, worst
from fastproto.diagnostics.cases import BY_TITLE
from tests.support.backends import CPP, running_on

SPEC = BY_TITLE["cross_attention"]


@pytest.fixture(params=CPP)
def launches(request, monkeypatch, threads):
    """The operands of each launch. Every one of them must be of the kernels under test."""
    threads(1)
    seen = []
    launch = cpp.launch

    def record(kernel, operands, scalar):
        assert kernel.startswith("whole_attention.")
        seen.append(operands)
        launch(kernel, operands, scalar)

    monkeypatch.setattr(cpp, "launch", record)
    with running_on(request.param):
        monkeypatch.setattr(cpp, "extensions", [])
        yield seen
    assert seen


def assert_accurate(args):
    share, where = worst(SPEC, args)
    assert share <= 1, where


@pytest.mark.parametrize("sizes", [(48, 49, 1), (50, 131, 70), (203, 190, 710), (60, 1100, 131)], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_sizes(launches, sizes, masked):
    assert_accurate([*SPEC.make(dict(zip("ABD", sizes, strict=True)), optional=masked), -0.2])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_dtypes_with_a_shared_side(launches, dtype):
    """The scores have a spread of about 1. Sharper ones would magnify the rounding of the float64 reference itself."""
    assert_accurate([*SPEC.make({"A": 50, "B": 67, "D": 150}, [(2,), (), (), (2,)], dtype), 150**-0.5])


def test_strides_and_left_padding(launches):
    query, support = torch.randn(90, 50).T, torch.randn(60, 2, 90)[:, 0]
    assert_accurate([query, support, None, torch.arange(60) >= 57])


def test_far_from_the_origin(launches):
    assert_accurate(SPEC.make({"A": 50, "B": 67, "D": 19}, mean=1000.0))


def test_nothing_under_a_mask_counts_and_a_kept_nan_comes_out(launches):
    query, support, query_mask, support_mask = args = SPEC.make({"A": 50, "B": 67, "D": 70}, (3,))
    support_mask[1] = False
    clean, grads = evaluate(cross_attention, args)
    query[~query_mask] = support[~support_mask] = grads[0][~query_mask] = grads[1][~support_mask] = math.nan
    results, _ = evaluate(cross_attention, args, grads)
    torch.testing.assert_close(results, clean, rtol=0, atol=0)
    for x, mask in zip(results, [query_mask, support_mask] * 2, strict=True):
        assert not (x[~mask].any() or x[1].any())
    query_mask[:] = True
    torch.testing.assert_close(cross_attention(*args), SPEC.formula(*args), equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("D", "is_kept"), [(32, True), (31, False)])
def test_scores_are_kept_only_if_no_larger_than_the_inputs(launches, D, is_kept):
    evaluate(cross_attention, [torch.randn(64, D), torch.randn(64, D)])
    assert [operands[6] is not None for operands in launches] == [is_kept, is_kept]


def test_a_second_backward_finds_the_scores_again(launches):
    inputs = [torch.randn(64, 64, requires_grad=True) for _ in range(2)]
    loss = sum(y.square().sum() for y in cross_attention(*inputs))
    first, second = (torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [operands[6] is not None for operands in launches] == [True, True, False]


def test_checkpointing_keeps_no_scores(launches):
    evaluate(lambda *x: checkpoint(cross_attention, *x, use_reentrant=False), [torch.randn(64, 64)] * 2)
    assert all(operands[6] is None for operands in launches)
