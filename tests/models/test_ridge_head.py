import numpy as np
import pytest
import torch
from torch.nn import functional

from fastproto import FewShotClassifier, group_by_class
from fastproto.models import RidgeHead


def test_it_is_kernel_ridge_regression_on_scaled_indicators():
    labels = torch.tensor([0] * 8 + [1] * 2)
    x, query = (functional.normalize(torch.randn(rows, 5, dtype=torch.float64)) for rows in (10, 3))
    targets = functional.one_hot(labels) * (torch.tensor([8.0, 2], dtype=torch.float64) / 4) ** -0.4
    coefficients = torch.linalg.solve((3 * (x @ x.T - 1)).exp() + 0.1 * torch.eye(10, dtype=torch.float64), targets)
    support, mask, _ = group_by_class(7 * x, labels)
    support = functional.pad(support.masked_fill(~mask[..., None], torch.nan), (0, 0, 0, 0, 0, 1))
    logits = RidgeHead()(support.expand(2, -1, -1, -1), query, functional.pad(mask, (0, 0, 0, 1)))
    torch.testing.assert_close(logits[1, :, :2], (3 * (query @ x.T - 1)).exp() @ coefficients)
    assert (logits[..., 2] == -torch.inf).all()


def test_gradients():
    args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 2, 3), (2, 3)]]
    assert torch.autograd.gradcheck(RidgeHead(), args)


def test_too_many_shots_are_refused():
    with pytest.raises(ValueError, match="at most 16,384 shots"):
        RidgeHead().prepare(torch.ones(200, 100, 2))


def test_a_classifier_prefers_it_on_unit_vectors_until_they_are_too_many():
    y = np.arange(60) % 6
    X = np.eye(6)[y] + 0.05 * np.random.default_rng(0).normal(size=(60, 6))
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    assert [FewShotClassifier().fit(x, y).model_ for x in (X, 2 * X)] == ["ridge", "proto"]
    y = np.arange(3001) % 6
    X = np.eye(6)[y] + 0.05 * np.random.default_rng(0).normal(size=(3001, 6))
    assert FewShotClassifier().fit(X / np.linalg.norm(X, axis=1, keepdims=True), y).model_ == "proto"
