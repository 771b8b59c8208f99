import numpy as np
import pytest
import torch

from fastproto import FewShotClassifier
from fastproto.data import Embedded
from fastproto.episodes import evaluate, evaluate_classifier, explain, predict
from fastproto.episodes.evaluation.tally import Tally
from fastproto.episodes.evaluation.whole_set import calibration_error
from fastproto.models import Model, ProtoHead


def points(**places):
    return [Embedded(np.float32([x]), label) for label, values in places.items() for x in values]


def test_the_figures_of_one_episode():
    """Of three queries of a, one is taken for b."""
    support = points(a=[0], b=[10])
    report = evaluate(points(a=[2, 1, 9], b=[11]), support=support, model="proto", way=2, shot=1, episodes=1)
    assert report.accuracy == 0.75
    assert (report.scored, report.interval) == (4, pytest.approx([0.3006, 0.9544], abs=1e-4))
    assert [(row["precision"], row["recall"]) for row in report.per_class] == [(1, 2 / 3), (0.5, 1)]
    assert report.confusions == [{"label": "a", "predicted": "b", "count": 1}]


def test_nan_logits_are_never_counted_as_answers():
    model, examples = Model(torch.nn.Linear(1, 2), ProtoHead()), points(a=[0, 1], b=[5, 6])
    model.encoder.module.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="logits hold NaN"):
        evaluate(examples, model, way=2, shot=1, queries=1, episodes=1)
    with pytest.raises(ValueError, match="logits hold NaN"):
        list(predict(examples, examples, model))


def test_the_calibration_error_adds_the_gaps_of_its_bins_without_their_signs():
    """Two answers at 0.9 are half right, and two at 0.3 are both right."""
    confidence, is_right = torch.tensor([0.9, 0.9, 0.3, 0.3]).double(), torch.tensor([True, False, True, True])
    assert calibration_error(confidence, is_right) == pytest.approx((0.4 + 0.7) / 2)


def test_a_rejected_row_that_was_wrong_anyway_is_not_counted_twice():
    support = points(a=[0, 1, 2, 3, 4], b=[20, 21, 22, 23, 24])
    classifier = FewShotClassifier("proto", false_rejects=0.1).fit(support, [x.label for x in support])
    report = evaluate_classifier(points(a=[2.5, -50, 90], b=[22.5]), classifier)
    assert (report.accuracy, report.false_rejects, report.accuracy_after_rejecting) == (0.75, 0.5, 0.5)


def test_merged_tallies_give_the_figures_of_one():
    rng = np.random.default_rng(0)
    truth, ranked = rng.integers(6, size=(4, 10)), rng.random((4, 10, 6)).argsort(-1)[..., :3]
    whole, first, second = (Tally(6) for _ in range(3))
    for tally, start, end in [(whole, 0, 4), (first, 0, 1), (second, 1, 4)]:
        tally.add(np.arange(start, end), truth[start:end], ranked[start:end])
        tally.on_shortlist = end - start
    merged = second.merge(first)
    assert merged.figures("abcdef") | {"counts": None} == whole.figures("abcdef") | {"counts": None}
    assert merged.on_shortlist == whole.on_shortlist


@pytest.mark.parametrize("function", [evaluate, explain])
def test_an_unknown_option_is_refused(function):
    with pytest.raises(TypeError, match="unexpected keyword argument 'shots'"):
        function(points(a=[0, 1], b=[5, 6]), shots=1)
