import math

import pytest
import torch

from fastproto import cross_attention
from fastproto.diagnostics.accuracy import evaluate
from fastproto.diagnostics.cases import SPECS
from tests.support.accuracy import check

(SPEC,) = (spec for spec in SPECS if spec.name == "cross_attention")


def test_known_values(device):
    query, support = torch.tensor([[1.0], [0.0]], device=device), torch.tensor([[0.0], [1.0]], device=device)
    for_query, for_support = cross_attention(query, support, scale=math.log(3))
    assert for_query.flatten().tolist() == pytest.approx([0.75, 0.5])
    assert for_support.flatten().tolist() == pytest.approx([0.5, 0.75])


@pytest.mark.parametrize("scale", [0.1, -0.3, 0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_scale(device, scale, dtype):
    check(SPEC, [*SPEC.make(dtype=dtype, device=device), scale])


def test_scale_is_a_plain_number():
    with pytest.raises(TypeError, match="scale must be a number"):
        cross_attention(*SPEC.make(), torch.tensor(1.0))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nothing_under_the_mask_counts(device, poison):
    query, support = torch.randn(3, 3, 9, device=device), torch.randn(3, 4, 9, device=device)
    query_mask = torch.tensor([[0, 1, 1], [0, 0, 0], [1, 0, 1]], device=device).bool()
    support_mask = torch.tensor([[1, 0, 1, 1], [1, 1, 0, 1], [0, 0, 0, 0]], device=device).bool()
    args = [query, support, query_mask, support_mask]
    clean, grads = evaluate(cross_attention, args)
    query[~query_mask] = support[~support_mask] = grads[0][~query_mask] = grads[1][~support_mask] = poison
    results, _ = evaluate(cross_attention, args, grads)
    torch.testing.assert_close(results, clean, rtol=0, atol=0)
    for x, mask in zip(results, [query_mask, support_mask] * 2, strict=True):
        assert not (x[~mask].any() or x[1:].any())


def test_every_query_with_every_class(fast_device):
    """75,000 pairs, more than a GPU's second grid axis holds."""
    check(SPEC, SPEC.make({"A": 3, "B": 4, "D": 5}, [(500, 1), (1, 150)] * 2, device=fast_device))
