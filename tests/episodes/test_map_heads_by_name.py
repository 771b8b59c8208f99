"""The heads for feature maps in `train` and `evaluate`."""

import pytest
import torch
from torch import nn

from fastproto.episodes import Checkpoint, evaluate, train
from fastproto.models import HEADS, DeepEMDHead, DN4Head, Model, VectorEncoder

every_head = pytest.mark.parametrize("name", ["dn4", "frn", "deep-emd"])
EPISODES = {"way": 3, "shot": 1, "queries": 2}


def examples(first_class=0):
    """Maps that have the same mean in every class, so that only their positions tell the classes apart."""
    labels = torch.arange(36) % 6
    patterns = torch.randn(6, 2, 16)
    maps = torch.cat([patterns, -patterns], 1)[labels] + 0.1 * torch.randn(36, 4, 16)
    return (maps + 1) / 4, labels + first_class


@every_head
def test_evaluate_needs_no_checkpoint(name):
    data = examples()
    assert evaluate(data, model=name, **EPISODES, episodes=10).accuracy > 0.9
    assert evaluate(data, model="proto", **EPISODES, episodes=10).accuracy < 0.7


def test_evaluate_fits_deep_emd_to_several_shots():
    assert (
        evaluate(examples(), model=DeepEMDHead(epochs=2, lr=0.1), way=3, shot=3, queries=2, episodes=2).accuracy > 0.9
    )


@every_head
def test_an_encoder_trains_through_the_head(name, tmp_path):
    def new():
        return Model(nn.Linear(16, 12), HEADS[name]())

    model = new()
    before = [x.clone() for x in model.parameters()]
    train(examples(), model, **EPISODES, steps=3, out=tmp_path)
    assert not any(map(torch.equal, before, model.parameters()))
    torch.testing.assert_close(Checkpoint.load(tmp_path, model=new()).model.state_dict(), model.state_dict())


def test_frn_trains_by_name_and_its_checkpoint_loads_by_itself(tmp_path):
    trained = train(examples(), "frn", **EPISODES, steps=3, out=tmp_path).model.head
    assert trained.scale != 1
    torch.testing.assert_close(Checkpoint.load(tmp_path).model.head.state_dict(), trained.state_dict())
    assert evaluate(examples(6), tmp_path, **EPISODES, episodes=5).accuracy > 0.9


@pytest.mark.parametrize("head", [DN4Head(k=1), DeepEMDHead(temperature=5.0, epochs=3, lr=0.5)], ids=str)
def test_a_checkpoint_keeps_the_settings(head, tmp_path):
    with pytest.warns(UserWarning, match="nothing to train"):
        train(examples(), Model(VectorEncoder(16), head), **EPISODES, out=tmp_path)
    support, query = torch.randn(3, 2, 4, 16), torch.randn(5, 4, 16)
    assert torch.equal(Checkpoint.load(tmp_path).model(support, query), head(support, query))
