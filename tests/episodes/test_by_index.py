"""The quick ways of `evaluate` give the figures of the plain ones."""

import logging

import pytest
import torch

from fastproto.backends import cpp
from fastproto.episodes import EpisodeSampler, evaluate
from fastproto.models import Model, ProtoHead, VectorEncoder
from fastproto.models.untrained import Untrained
from fastproto.scoring import head_selection
from fastproto.scoring.encoding import RowEncoder
from fastproto.scoring.held_out import Shots
from tests.support.backends import running_on


def features(classes=12, rows=30, D=40):
    labels = torch.arange(classes).repeat(rows)
    return 0.4 * torch.randn(classes, D)[labels] + torch.randn(len(labels), D), labels


@pytest.fixture
def launched(monkeypatch):
    names = []
    launch = cpp.launch
    monkeypatch.setattr(cpp, "launch", lambda name, *args: names.append(name) or launch(name, *args))
    with running_on("cpp-avx2"):
        yield names


class Subclass(ProtoHead):
    """It could score in its own way, so it gets the rows."""


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"way": 9, "top_k": 3},
        {"way": range(4, 10), "shot": range(1, 6), "top_k": 2},
        {"dirichlet": 2.0},
        {"noise": 0.3},
        {"support": features(), "way": 7},
    ],
    ids=lambda options: " ".join(options),
)
def test_episodes_from_row_numbers_give_the_same_report(options, launched):
    data = features()
    plain = evaluate(data, model=Model(VectorEncoder(40), Subclass()), episodes=60, **options)
    assert "nearest_means" not in launched
    quick = evaluate(data, model="proto", episodes=60, **options)
    assert "nearest_means" in launched
    for name in ("episode_accuracies", "top_k_accuracy", "per_class", "confusions"):
        assert getattr(quick, name) == getattr(plain, name)


@pytest.mark.parametrize("options", [{"episodes": 2}, {"na_rate": 0.2}])
def test_few_episodes_and_those_that_need_logits_get_the_rows(options, launched):
    assert evaluate(features(), model="proto", **{"episodes": 60, **options}).scored
    assert "nearest_means" not in launched


@pytest.mark.parametrize(("shot", "most"), [(1, 4000), (3, 4000), (3, 50), (12, 4000), (25, 130)])
@torch.no_grad()
def test_folds_in_batches_choose_as_single_folds_do(shot, most, monkeypatch, caplog):
    monkeypatch.setattr(head_selection, "MOST_HELD_OUT", most)
    rows, labels = features()
    model = Untrained(VectorEncoder(40), None).eval()
    encode = RowEncoder(model, rows, len(rows))
    supports = EpisodeSampler(labels, 4, shot, 1).sample(5).support
    classes = torch.arange(4).repeat_interleave(shot)
    with caplog.at_level(logging.INFO, "fastproto"):
        chosen = head_selection.choose_head_for_episodes(model, encode, supports)
        head_selection.choose_head(model, [Shots(encode(x), classes) for x in supports.flatten(1)])
    in_batches, singly = caplog.messages
    assert in_batches == singly
    assert singly.startswith(f"chose the head {chosen.name},")
