import numpy as np
import pytest
import torch

from fastproto.data import Embedded
from fastproto.episodes import evaluate, predict
from fastproto.models import Model, ProtoHead


def points(**places):
    return [Embedded(np.float32([x]), label) for label, values in places.items() for x in values]


def test_the_figures_of_one_episode():
    """Of three queries of a, one is taken for b."""
    support = points(a=[0], b=[10])
    report = evaluate(points(a=[0, 1, 9], b=[10]), support=support, model="proto", way=2, shot=1, episodes=1)
    assert report.accuracy == 0.75
    assert report.ci95 == pytest.approx(1.96 * (0.75 * 0.25 / 4) ** 0.5)
    assert [(row["precision"], row["recall"]) for row in report.per_class] == [(1, 2 / 3), (0.5, 1)]
    assert report.confusions == [{"label": "a", "predicted": "b", "count": 1}]


def test_nan_logits_are_never_counted_as_answers():
    model, examples = Model(torch.nn.Linear(1, 2), ProtoHead()), points(a=[0, 1], b=[5, 6])
    model.encoder.module.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="logits hold NaN"):
        evaluate(examples, model, way=2, shot=1, queries=1, episodes=1)
    with pytest.raises(ValueError, match="logits hold NaN"):
        list(predict(examples, examples, model))
