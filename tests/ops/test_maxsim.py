"""Known values of `maxsim`, and what the common table of cases does not reach."""

import dataclasses
import math

import pytest
import torch

import fastproto
from fastproto.benchmarks.machine import peak_bytes
from fastproto.diagnostics.accuracy import evaluate
from fastproto.diagnostics.cases import BY_TITLE
from fastproto.reference.by_class import METRICS
from tests.support.accuracy import check, label


def spec_with(**options):
    return dataclasses.replace(BY_TITLE["maxsim"], options=options)


def tokens(rows, device):
    return torch.tensor(rows, dtype=torch.float32, device=device).unsqueeze(-1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[3 + 6, -1 - 2], [-1, 4]]),
        ({"k": 2}, [[4 + 8, -5 - 10], [-4, 5]]),
        ({"k": 9}, [[4 + 8, -5 - 10], [-4, 5]]),
        ({"metric": "cosine"}, [[2, -2], [-1, 1]]),
        ({"metric": "sqdist"}, [[0 - 1, -4 - 9], [-4, 0]]),
    ],
    ids=str,
)
def test_known_values(device, options, expected):
    """The padding is NaN, and the second class's best similarities are below 0."""
    query = tokens([[1, 2], [math.nan, -1]], device)
    support = tokens([[1, math.nan, 3], [-1, -4, math.nan]], device)
    masks = [~x.isnan().squeeze(-1) for x in (query, support)]
    (scores, *gradients), _ = evaluate(spec_with(**options).op, [query, support, *masks])
    assert scores.tolist() == expected
    for gradient, mask in zip(gradients, masks, strict=True):
        assert gradient.isfinite().all()
        assert not gradient[~mask].any()


@pytest.mark.parametrize("metric", METRICS)
def test_an_empty_query_gets_zero_and_an_empty_class_minus_infinity(device, metric):
    x = torch.randn(2, 2, 3, device=device)
    mask = torch.tensor([[False, False], [True, False]], device=device)
    grad = torch.tensor([[math.nan, math.nan], [math.nan, 0]], device=device)
    (scores, *gradients), _ = evaluate(spec_with(metric=metric).op, [x, x, mask, mask], [grad])
    assert scores[0].tolist() == [-math.inf, 0]
    assert scores[1, 0] == -math.inf
    assert not any(gradient.any() for gradient in gradients)
    none = torch.zeros_like(mask)
    assert fastproto.maxsim(x, x, none, mask, metric=metric).tolist() == [[-math.inf, 0]] * 2


@pytest.mark.parametrize("k", [1, 2])
def test_the_first_of_equal_tokens_gets_the_gradient(device, k):
    support = tokens([[5, 1, 2, 2, 2]], device).requires_grad_()
    mask = torch.tensor([[0, 1, 1, 1, 1]], device=device)
    fastproto.maxsim(tokens([[3]], device), support, None, mask, k=k).backward()
    assert support.grad.flatten().tolist() == [0, 0, 3, 3 * (k - 1), 0]


OPTIONS = [{"metric": "cosine", "k": 3}, {"metric": "sqdist"}, {"metric": "sqdist", "k": 2}]


@pytest.mark.parametrize("options", OPTIONS, ids=label)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.slow_on("triton-interpreter")
def test_metrics_and_several_winners(device, options, dtype):
    spec = spec_with(**options)
    check(spec, spec.make({"Q": 2, "P": 5, "N": 2, "K": 6, "D": 19}, [(2,), (), (), (2,)], dtype, device))


@pytest.mark.parametrize("options", [{}, *OPTIONS], ids=label)
@pytest.mark.parametrize("sizes", [(1, 1100, 2, 9, 5), (2, 3, 1, 1300, 5), (40, 30, 20, 4, 5)], ids=str)
def test_long_sentences_and_winners_too_many_to_save(fast_device, threads, options, sizes):
    threads(3)
    spec = spec_with(**options)
    check(spec, spec.make(dict(zip("QPNKD", sizes, strict=True)), device=fast_device))


def test_distances_far_from_the_origin(device):
    spec = spec_with(metric="sqdist")
    check(spec, spec.make(device=device, mean=1000.0))
    x = torch.randn(2, 3, 19, device=device) + 1000
    assert fastproto.maxsim(x, x, metric="sqdist").diagonal().tolist() == [0, 0]


@pytest.mark.kernels
def test_memory_does_not_grow_with_the_query_tokens_times_the_classes():
    """A score or a winner for each would take 96 MB."""
    args = [torch.randn(400, 100, 4), torch.randn(600, 2, 4)]
    evaluate(fastproto.maxsim, [x[:2] for x in args])  # the first backward pass imports much
    peak = peak_bytes(lambda: evaluate(fastproto.maxsim, args), "cpu")
    if peak is None:
        pytest.skip("this system cannot reset a process's peak memory")
    assert peak < 32 << 20


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"metric": "l2"}, ValueError, "metric must be one of dot, cosine, sqdist; got 'l2'"),
        ({"k": 0}, ValueError, "k must be at least 1, got 0"),
        ({"k": 1.5}, TypeError, "k must be an integer, got float"),
    ],
)
def test_a_wrong_option(options, error, message):
    with pytest.raises(error, match=f"maxsim: {message}"):
        fastproto.maxsim(torch.zeros(1, 2, 3), torch.zeros(1, 2, 3), **options)


def test_a_truth_value_is_no_k():
    with pytest.raises(TypeError, match="k must be an integer, got bool"):
        fastproto.maxsim(torch.randn(1, 2, 3), torch.randn(1, 2, 3), k=True)
