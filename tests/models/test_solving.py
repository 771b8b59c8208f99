"""How much the heads solve, told by the sizes of the systems that they factorise."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fastproto import FewShotClassifier
from fastproto.models import ProtoHead, RidgeHead, SubspaceHead, WhitenedHead
from fastproto.models.heads import ridge
from fastproto.models.heads.solutions import Solutions
from fastproto.models.heads.whitened import whitened_subspace
from fastproto.scoring import held_out
from fastproto.scoring.held_out import Shots, score_all_classes, score_folds, search_classes


@pytest.fixture
def factorised(monkeypatch):
    sizes = []
    factorise = torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda x: sizes.append(x.shape[-1]) or factorise(x))
    return sizes


def clusters(sizes, features):
    rng = np.random.default_rng(0)
    y = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = rng.normal(size=(len(sizes), features))[y] + rng.normal(size=(len(y), features))
    return (X / np.linalg.norm(X, axis=1, keepdims=True)).astype("float32"), y


class ByFeatures(ProtoHead):
    """A subclass does not inherit the claim to ignore rotations, so it is always whitened by features."""


@pytest.mark.parametrize("shrinkage", [1e-3, 0.5, 1.0])
@pytest.mark.parametrize("shots", [1, 4])
def test_whitening_by_shots_gives_the_logits_and_gradients_of_whitening_by_features(shots, shrinkage, factorised):
    support = torch.randn(2, 3, shots, 40, dtype=torch.float64, requires_grad=True)
    query = torch.randn(2, 5, 40, dtype=torch.float64)
    mask = torch.rand(2, 3, shots) < 0.7
    mask[..., 0] = True
    logits = [WhitenedHead(head, shrinkage)(support, query, mask) for head in (ProtoHead(), ByFeatures())]
    assert factorised == [3 * shots, 40]
    torch.testing.assert_close(*logits)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), support) for x in logits))
    in_float32 = WhitenedHead(ProtoHead(), shrinkage)(support.float(), query, mask)
    torch.testing.assert_close(in_float32, logits[1].float(), atol=1e-5, rtol=0)


def test_a_head_with_weights_for_each_feature_gets_the_same_whitening_however_few_the_shots(factorised):
    class Weighted(nn.Module):
        def forward(self, support, query, support_mask=None):
            return query * torch.arange(40) @ support.mean(-2).T

    WhitenedHead(Weighted())(torch.randn(2, 2, 40), torch.randn(1, 40))
    assert factorised == [40]


@pytest.mark.parametrize(("sizes", "features"), [([4] * 3, 20_000), ([40] * 3, 6)])
def test_a_fit_solves_no_system_larger_than_its_rows(sizes, features, factorised):
    FewShotClassifier().fit(*clusters(sizes, features)).summary()
    assert max(factorised) == sum(sizes)


def test_a_factor_that_is_made_in_panels_is_the_whole_one(monkeypatch):
    support, query, mask = torch.randn(5, 9, 6), torch.randn(4, 6), torch.rand(5, 9) < 0.8
    whole = RidgeHead()(support, query, mask)
    monkeypatch.setattr(ridge, "_PANEL", 7)
    torch.testing.assert_close(RidgeHead()(support, query, mask), whole)


def test_choosing_the_ridge_and_fitting_it_take_one_factorisation_without_padding(factorised):
    X, y = clusters([33, 60, 9, 40], 64)
    chosen = FewShotClassifier().fit(X, y)
    chosen.summary()
    assert chosen.model_ == "ridge"
    assert [size for size in factorised if size > 64] == [len(y)]
    named = FewShotClassifier(model="ridge").fit(X, y)
    np.testing.assert_allclose(chosen.predict_proba(X + 0.1), named.predict_proba(X + 0.1), atol=1e-4)


@pytest.mark.parametrize("score", [score_all_classes, search_classes, lambda *args: search_classes(*args, k=2)])
@pytest.mark.parametrize("most", [70, 4000])
def test_the_ridges_folds_score_as_if_each_were_fitted_anew(score, most, monkeypatch, factorised):
    X, y = clusters([33, 1, 60, 9, 3, 40], 8)
    prepared = FewShotClassifier(model="ridge").fit(X, y).prepared()
    shots = Shots(prepared.shots.encoded, prepared.shots.classes, ["a name", "another"])
    factorised.clear()
    quick = score_folds(prepared.model, shots, shots.folds(most), score)
    assert sum(size > 100 for size in factorised) == 1
    monkeypatch.setattr(held_out, "gains_by_one_factorisation", lambda *_: False)
    torch.testing.assert_close(quick, score_folds(prepared.model, shots, shots.folds(most), score), atol=1e-4, rtol=0)


@pytest.mark.parametrize("features", [4, 100])
@pytest.mark.parametrize("make", [RidgeHead, SubspaceHead, WhitenedHead, whitened_subspace])
def test_stored_solutions_spare_every_factorisation(make, features, factorised):
    groups = [(functional.normalize(torch.randn(3, shots, features), dim=-1), None) for shots in (2, 6)]
    query = torch.randn(5, features)

    def logits(solutions, groups=groups):
        with solutions.in_use():
            return torch.cat([classes(query) for classes in make().prepare_groups(groups)], -1)

    first = Solutions()
    expected = logits(first)
    factorised.clear()
    assert logits(Solutions(first.tensors)).equal(expected)
    assert not factorised
    assert logits(Solutions(dict(list(first.tensors.items())[1:]))).equal(expected)
    assert logits(Solutions(first.tensors), groups[1:]).equal(logits(Solutions(), groups[1:]))
