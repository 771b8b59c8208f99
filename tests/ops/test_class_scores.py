import functools
import itertools
import math

import numpy as np
import pytest
import torch

from fastproto import class_scores, reference, use_backend
from fastproto.diagnostics.accuracy import evaluate
from fastproto.reference.by_class import METRICS, SCORE_REDUCTIONS
from tests.support.accuracy import assert_accurate

every_form = pytest.mark.parametrize(("metric", "reduce"), list(itertools.product(METRICS, SCORE_REDUCTIONS)))
SIMILARITIES = {
    "dot": torch.dot,
    "cosine": lambda q, s: q.dot(s) / (q.norm() * s.norm()),
    "sqdist": lambda q, s: -(q - s).square().sum(),
}
REDUCTIONS = {
    "max": torch.max,
    "topk": lambda scores: scores.topk(min(3, len(scores))).values.sum(),
    "logsumexp": lambda scores: scores.logsumexp(0),
}
# Class 0 has four shots, class 1 none, class 2 two and class 3 one. Two rows are dropped.
LABELS = [2, 0, -1, 0, 3, 0, 2, -100, 0]


def assert_as_accurate_as_the_formula(args, **options):
    actual, grads = evaluate(functools.partial(class_scores, **options), args)
    formula = functools.partial(reference.class_scores, **options)
    plain, _ = evaluate(formula, args, grads)
    exact, _ = evaluate(formula, [x.double() if x.is_floating_point() else x for x in args], grads)
    for results in zip(actual, plain, exact, strict=True):
        assert_accurate(*results, options)


@every_form
@pytest.mark.parametrize("scale", [0.7, -2.0])
def test_against_loops_with_nan_in_the_dropped_rows(device, metric, reduce, scale):
    def loops(query, support):
        def score(q, n):
            scores = [scale * SIMILARITIES[metric](q, s) for s, m in zip(support, LABELS, strict=True) if m == n]
            return REDUCTIONS[reduce](torch.stack(scores)) if scores else q.new_tensor(-math.inf)

        return torch.stack([torch.stack([score(q, n) for n in range(4)]) for q in query])

    labels = torch.tensor(LABELS, device=device)
    args = [torch.randn(3, 5, device=device), torch.randn(9, 5, device=device)]
    args[1][labels < 0] = torch.nan
    actual, grads = evaluate(
        lambda *xs: class_scores(*xs, labels, metric=metric, reduce=reduce, k=3, scale=scale), args
    )
    torch.testing.assert_close(actual, evaluate(loops, args, grads)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.kernels
@every_form
def test_several_blocks_of_uneven_classes(fast_device, threads, metric, reduce):
    threads(3)
    labels = (torch.rand(700) ** 4 * 40).long() - 1
    args = [x.to(fast_device) for x in (torch.randn(2, 290, 37), torch.randn(700, 37), labels)]
    assert_as_accurate_as_the_formula(args, classes=41, metric=metric, reduce=reduce, k=4, scale=0.5)


def test_a_long_list(device):
    args = [torch.randn(shape, device=device) for shape in [(2, 5), (2, 45, 5)]]
    assert_as_accurate_as_the_formula(args, reduce="topk", k=40)


def test_both_forms_of_the_support_agree(device):
    query, support = torch.randn(4, 6, device=device), torch.randn(3, 2, 6, device=device)
    mask = torch.tensor([[1, 0], [0, 0], [1, 1]], device=device)
    labels = torch.tensor([0, 0, 1, 1, 2, 2], device=device, dtype=torch.uint8)
    flat = class_scores(query, support.flatten(0, 1), labels, mask.flatten())
    assert torch.equal(flat, class_scores(query, support, support_mask=mask, classes=np.int64(3)))
    assert flat[:, 1].tolist() == [-math.inf] * 4


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("k", [1, 2])
def test_a_tie_goes_to_the_first_shots(device, metric, k):
    """The equal shots fill several of a kernel's blocks, and the first row is worse."""
    query = torch.tensor([[3.0, 4]], device=device)
    support = torch.tensor([[-1.0, 0]] + [[0, 2]] * 135, device=device).unsqueeze(0)
    (_, _, grad), _ = evaluate(functools.partial(class_scores, metric=metric, reduce="topk", k=k), [query, support])
    assert grad[0].any(-1).nonzero().flatten().tolist() == [1, 2][:k]


@pytest.mark.parametrize("reduce", SCORE_REDUCTIONS)
def test_a_zero_vector_has_cosine_0_and_no_gradient(device, reduce):
    query = torch.tensor([[0.0, 0], [3, 4]], device=device)
    support = torch.tensor([[[0.0, 0]], [[4, 3]]], device=device)
    (out, *grads), _ = evaluate(functools.partial(class_scores, metric="cosine", reduce=reduce), [query, support])
    assert out.flatten().tolist() == pytest.approx([0, 0, 0, 0.96])
    assert [grad[0].flatten().tolist() for grad in grads] == [[0, 0], [0, 0]]


@pytest.mark.parametrize("reduce", SCORE_REDUCTIONS)
def test_near_copies_in_clusters_that_are_far_apart(device, reduce):
    """No one centre suits both clusters, so a matrix product cannot tell a query's own copy from the near ones."""
    centres = 1000 * torch.tensor([1.0, -1], device=device).repeat(6).unsqueeze(1)
    support = centres + 0.01 * torch.randn(12, 20, device=device)
    assert_as_accurate_as_the_formula([support[:4], support.view(2, 6, 20)], metric="sqdist", reduce=reduce, k=2)
    assert class_scores(support, support[None], metric="sqdist").flatten().tolist() == [0] * 12


@pytest.mark.parametrize("reduce", SCORE_REDUCTIONS)
@pytest.mark.parametrize("value", [math.inf, -math.inf, 1e30])
def test_infinite_and_huge_scores(fast_device, reduce, value):
    support = torch.tensor([[1, value, 2], [value] * 3, [value, math.nan, 1]], device=fast_device).unsqueeze(-1)
    query = torch.ones(1, 1, device=fast_device)
    for metric in ("dot", "sqdist"):
        options = {"metric": metric, "reduce": reduce, "k": 2}
        expected = reference.class_scores(query, support, **options)
        torch.testing.assert_close(class_scores(query, support, **options), expected, equal_nan=True)


def test_the_result_may_be_changed_in_place_before_backward():
    args = [torch.randn(3, 4), torch.randn(2, 5, 4)]
    actual, grads = evaluate(lambda *xs: class_scores(*xs, reduce="logsumexp").mul_(2), args)
    torch.testing.assert_close(actual, evaluate(lambda *xs: 2 * class_scores(*xs, reduce="logsumexp"), args, grads)[0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"metric": "l2"}, ValueError, "metric must be one of dot, cosine, sqdist; got 'l2'"),
        ({"reduce": "mean"}, ValueError, "reduce must be one of max, topk, logsumexp; got 'mean'"),
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"k": 1.5}, TypeError, "k must be an integer"),
        ({"classes": -1}, ValueError, "classes must be at least 0"),
        ({"classes": 3}, ValueError, "labels must be below classes, which is 3; got 3"),
        ({"scale": torch.tensor(2.0)}, TypeError, "scale must be a number, got Tensor; for a learned scale"),
    ],
)
def test_wrong_options(options, error, message):
    with pytest.raises(error, match=f"class_scores: {message}"):
        class_scores(torch.ones(2, 3), torch.ones(9, 3), torch.tensor(LABELS), **options)


def test_classes_that_disagree_with_a_padded_support():
    with pytest.raises(ValueError, match="classes must be 4 as in support, got 5"):
        class_scores(torch.ones(2, 3), torch.ones(4, 1, 3), classes=5)


@pytest.mark.parametrize("metric", ["dot", "cosine", "sqdist"])
@pytest.mark.parametrize(("D", "slots"), [(200, 2 + 100), (8, 2)])
def test_a_log_sum_exp_saves_only_scores_that_are_no_larger_than_its_inputs(threads, metric, D, slots):
    threads(3)
    args = [torch.randn(*shape, D, dtype=torch.float64, requires_grad=True) for shape in [(270,), (3, 100)]]
    options = {"metric": metric, "reduce": "logsumexp", "scale": 0.1}
    with use_backend("cpp"):
        scores = class_scores(*args, **options)
    assert scores.grad_fn.saved[1].shape == (3, slots, 270)
    grad = torch.randn_like(scores)
    expected = reference.class_scores(*args, **options)
    torch.testing.assert_close(*(torch.autograd.grad(y, args, grad) for y in (scores, expected)))
