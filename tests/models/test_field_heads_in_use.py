"""The heads from the few-shot literature in `train`, `evaluate` and checkpoints, and which of their paths runs."""

import pytest
import torch
from torch import nn

from fastproto import use_backend
from fastproto.backends import cpp
from fastproto.checkpoint import Checkpoint
from fastproto.episodes import evaluate, train
from fastproto.models import HEADS, Model, VectorEncoder
from tests.models.test_field_heads import INDUCTIVE, TRANSDUCTIVE, VARIANTS
from tests.support.backends import running_on

every_head = pytest.mark.parametrize("name", INDUCTIVE + TRANSDUCTIVE)


def clusters(classes, rows_a_class, noise):
    labels = torch.arange(classes).repeat(rows_a_class)
    return torch.randn(classes, 16)[labels] + noise * torch.randn(len(labels), 16), labels


@pytest.fixture
def launched(monkeypatch):
    names, launch = set(), cpp.launch
    monkeypatch.setattr(cpp, "launch", lambda name, *rest: (names.add(name), launch(name, *rest)))
    return names


@pytest.mark.parametrize("instructions", cpp.available)
@pytest.mark.parametrize("name", TRANSDUCTIVE)
def test_the_kernel_runs_and_gives_the_logits_of_the_plain_path(name, instructions, launched):
    head, kernel = HEADS[name](), f"{name.replace('-', '_')}.forward"
    centres = torch.randn(3, 7, 1, 70)
    support, query = centres + torch.randn(3, 7, 4, 70), (centres + torch.randn(3, 7, 5, 70)).flatten(1, 2)
    mask = torch.rand(3, 7, 4) < 0.7
    with use_backend("torch"):
        expected = head(support.double(), query.double(), mask)
    assert not launched
    with running_on(f"cpp-{instructions}"):
        torch.testing.assert_close(head(support, query, mask), expected.float(), rtol=1e-3, atol=1e-3)
    assert launched == {kernel}


@every_head
def test_an_encoder_learns_through_the_head_with_uneven_shots(name):
    features, labels = clusters(8, 12, 0.3)
    data = torch.cat([features, 3 * torch.randn(len(labels), 8)], 1), labels  # the encoder must learn to drop those
    model = Model(nn.Linear(24, 8), HEADS[name](**({"steps": 3} if name in ("pt-map", "tim") else {})))
    episodes = {"way": 4, "shot": range(1, 4), "queries": 4}
    before = evaluate(data, model, **episodes, episodes=30).accuracy
    train(data, model, **episodes, steps=20, batch=2, optimizer=lambda weights: torch.optim.Adam(weights, 0.02))
    assert evaluate(data, model, **episodes, episodes=30).accuracy > before + 0.15


@every_head
def test_160_classes(name):
    report = evaluate(clusters(160, 7, 0.2), model=name, way=160, shot=2, queries=5, episodes=1)
    assert report.accuracy > 0.98


@pytest.mark.parametrize("name", [name for name in VARIANTS if name.endswith("-raw")])
def test_a_checkpoint_keeps_the_settings(name, tmp_path):
    with pytest.warns(UserWarning, match="nothing to train"):
        train(clusters(4, 4, 1), Model(VectorEncoder(16), VARIANTS[name]), way=3, shot=2, queries=2, out=tmp_path)
    support, query = torch.randn(3, 2, 16), torch.randn(5, 16)
    assert torch.equal(Checkpoint.load(tmp_path).model(support, query), VARIANTS[name](support, query))
