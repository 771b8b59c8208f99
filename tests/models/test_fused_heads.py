"""Without gradients, the subspace and whitened heads run fused kernels, which agree with the plain path in float64."""

import math

import pytest
import torch

from fastproto.backends import cpp
from fastproto.models import SubspaceHead, WhitenedHead
from fastproto.models.heads.whitened import whitened_subspace
from tests.support.backends import running_on

HEADS = {
    "subspace": (SubspaceHead, {"subspace.factors", "subspace.logits"}),
    "whitened": (WhitenedHead, set()),
    "whitened-subspace": (whitened_subspace, {"subspace.factors", "subspace.logits"}),
}


@pytest.fixture(params=["portable", "avx2", "avx512"])
def launched(request, monkeypatch):
    names = set()
    launch = cpp.launch
    monkeypatch.setattr(cpp, "launch", lambda name, *args: names.add(name) or launch(name, *args))
    with running_on(f"cpp-{request.param}"):
        yield names


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize(
    ("leading", "N", "K", "Q", "D"),
    [((), 3, 1, 12, 7), ((3,), 5, 5, 75, 70), ((), 30, 4, 300, 250), ((2,), 4, 2, 13, 9), ((), 40, 5, 300, 155)],
)
def test_the_logits(name, leading, N, K, Q, D, launched, threads):
    threads(3)
    make, kernels = HEADS[name]
    if "whitened" in name:
        kernels = kernels | {"whiten.by_shots" if 2 * N * K <= D else "whiten.by_features"}
    support = 20 + torch.randn(*leading, N, K, D)
    query = 20 + torch.randn(*leading, D, Q).mT
    mask = torch.rand(*leading, N, K) < 0.8
    mask[..., 0] = True
    mask[..., 1, :] = False
    support[~mask] = math.nan
    query[..., 4, 2] = math.nan
    expected = make()(support.double(), query.double(), mask)
    assert not launched & kernels
    torch.testing.assert_close(make()(support, query, mask), expected.float(), rtol=2e-5, atol=2e-5, equal_nan=True)
    assert kernels <= launched


def test_classes_far_apart_keep_their_small_distances(launched):
    support = 1000 * torch.randn(4, 1, 30) + 0.01 * torch.randn(4, 1, 30)
    query = support[:, 0].repeat(4, 1) + 0.01 * torch.randn(16, 30)
    query[0] = support[0, 0]
    logits = SubspaceHead()(support, query)
    assert "subspace.logits" in launched
    assert logits[0, 0] == 0
    torch.testing.assert_close(logits, SubspaceHead()(support.double(), query.double()).float(), rtol=1e-5, atol=0)


def test_the_fused_factors_give_the_weights_of_repeated_shots(launched):
    support = 100 * torch.randn(3, 2, 20).repeat(1, 3, 1)
    query = 100 * torch.randn(5, 20)
    weights = SubspaceHead().prepare(support).attention(query)
    assert "subspace.factors" in launched
    expected = SubspaceHead().prepare(support.requires_grad_()).attention(query)
    torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-4)
