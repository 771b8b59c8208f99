import pytest
import torch

from fastproto import weighted_sqdist
from tests.support.backends import CPP, running_on


@pytest.mark.parametrize("rows", [1, 300])
def test_neighbours_far_from_the_origin(device, rows):
    out = weighted_sqdist(torch.full((1, 1), 10000.0, device=device), torch.full((rows, 1), 10001.0, device=device))
    assert out.tolist() == [[1] * rows]


def test_equal_vectors_are_at_zero_with_zero_gradient(fast_device):
    x = torch.randn(64, 768, device=fast_device, requires_grad=True)
    diagonal = weighted_sqdist(x, x, torch.randn_like(x)).diagonal()
    diagonal.sum().backward()
    assert not diagonal.any()
    assert not x.grad.any()


def test_half_precision_comes_back_as_float32(device):
    query = torch.full((1, 768), 10, dtype=torch.float16, device=device)
    out = weighted_sqdist(query, torch.zeros_like(query))
    assert (out.dtype, out.item()) == (torch.float32, 76800)


def test_a_distance_does_not_depend_on_its_neighbours(fast_device):
    query = torch.randn(50, 230, device=fast_device) + 100
    prototypes = torch.cat([torch.randn(299, 230, device=fast_device), query[-1:] + 1e-3])
    alone = weighted_sqdist(query[-1:], prototypes[-1:])
    assert alone.item() == pytest.approx((query[-1].double() - prototypes[-1].double()).square().sum().item(), rel=1e-6)
    for chunk in (1, 7, 64, 300):
        assert weighted_sqdist(query, prototypes[-chunk:])[-1, -1] == alone


def test_scores_of_any_sign(device):
    query, prototypes = torch.tensor([[1.0, 2.0]], device=device), torch.tensor([[0.0, 0.0]], device=device)
    assert weighted_sqdist(query, prototypes, torch.tensor([[3.0, -2.0]], device=device)).item() == -5


@pytest.mark.parametrize("D", [1, 7, 32, 100])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("target", CPP)
def test_many_short_rows_give_the_bits_of_one_query(target, D, is_weighted):
    """Many queries take a kernel with a class in each lane, and one query a kernel with a feature in each."""
    query, prototypes = torch.randn(135, D), torch.randn(150, D)
    scores = torch.randn(150, D) if is_weighted else None
    with running_on(target):
        together = weighted_sqdist(query, prototypes, scores)
        assert together.equal(weighted_sqdist(query.unsqueeze(1), prototypes, scores).squeeze(1))
