import math

import pytest
import torch

from fastproto import attended_sqdist
from fastproto.diagnostics.accuracy import evaluate
from fastproto.diagnostics.cases import BY_TITLE
from tests.support.accuracy import check


def test_a_masked_logit_takes_no_weight(device):
    support = torch.tensor([[[2.0], [4.0], [100.0]]], device=device)
    logits, mask = torch.tensor([[[2.0, 2.0, 500.0]]], device=device), torch.tensor([[1, 1, 0]], device=device)
    assert attended_sqdist(support.new_zeros(1, 1), support, logits, None, mask).item() == 9


def test_extreme_logits(device):
    support = torch.tensor([[[1e6], [2.0], [4.0]]], device=device)
    logits = torch.tensor([[[-math.inf, 1e30, 1e30]], [[-1e4, -200.0, -900.0]]], device=device)
    assert attended_sqdist(support.new_zeros(2, 1), support, logits).tolist() == [[9], [4]]


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nothing_under_the_mask_counts(device, poison):
    query, support, logits, scores = (torch.randn(s, device=device) for s in [(5, 9), (3, 4, 9), (5, 3, 4), (3, 9)])
    mask = torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 0]], device=device).bool()
    clean, (grad,) = evaluate(attended_sqdist, [query, support, logits, scores, mask])
    support[~mask] = logits[:, ~mask] = scores[1] = grad[:, 1] = poison
    results, _ = evaluate(attended_sqdist, [query, support, logits, scores, mask], [grad])
    torch.testing.assert_close(results, clean, rtol=0, atol=0)
    out, _, grad_support, grad_logits, grad_scores = results
    assert out[:, 1].tolist() == [math.inf] * 5
    assert not (grad_support[~mask].any() or grad_logits[:, ~mask].any() or grad_scores[1].any())


def test_a_query_equal_to_its_shots_is_at_zero(device):
    query = torch.randn(1, 50, device=device) + 1000
    assert attended_sqdist(query, query.expand(1, 7, 50), torch.randn(1, 1, 7, device=device)).item() == 0


def test_a_far_shot_without_weight_costs_no_digits(fast_device):
    support = torch.randn(1, 4, 50, device=fast_device) + 1000
    support[0, 0], support[0, 3] = 1e7, -1e7
    logits = torch.tensor([-200.0, 0.0, 1.0, -200.0], device=fast_device).expand(9, 1, 4)
    check(BY_TITLE["attended_sqdist"], [torch.randn(9, 50, device=fast_device) + 1000, support, logits])


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_a_kept_shot_that_is_not_finite(fast_device, value):
    query = torch.ones(1, 3, device=fast_device)
    out = attended_sqdist(query, query.new_full((1, 1, 3), value), query.new_zeros(1, 1, 1))
    assert out.item() == pytest.approx(abs(value), nan_ok=True)
