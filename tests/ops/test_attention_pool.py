import math

import pytest
import torch

from fastproto import attention_pool
from fastproto.diagnostics.accuracy import evaluate


def test_a_masked_logit_takes_no_weight(device):
    logits, mask = torch.tensor([2.0, 2.0, 500.0], device=device), torch.tensor([1, 1, 0], device=device)
    assert attention_pool(torch.eye(3, device=device), logits, mask).tolist() == [0.5, 0.5, 0]


def test_extreme_logits(device):
    logits = torch.tensor([[-math.inf, 1e30, 1e30], [-1e4, -200.0, -900.0]], device=device)
    assert attention_pool(torch.eye(3, device=device), logits).tolist() == [[0, 0.5, 0.5], [0, 1, 0]]


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nothing_under_the_mask_counts(device, poison):
    x, logits = torch.randn(3, 4, 21, device=device), torch.randn(3, 4, device=device)
    mask = torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 0]], device=device).bool()
    clean, (grad,) = evaluate(attention_pool, [x, logits, mask])
    x[~mask] = logits[~mask] = grad[1] = poison
    (out, grad_x, grad_logits), _ = evaluate(attention_pool, [x, logits, mask], [grad])
    torch.testing.assert_close([out, grad_x, grad_logits], clean, rtol=0, atol=0)
    assert not (out[1].any() or grad_x[~mask].any() or grad_logits[~mask].any())
