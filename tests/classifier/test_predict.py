"""`predict`, `evaluate` with every shot, and `FewShotClassifier` are one classifier."""

import numpy as np
import pytest

from fastproto import FewShotClassifier
from fastproto.classifier import calibration, prepared
from fastproto.data import Embedded
from fastproto.episodes import evaluate, predict
from fastproto.models import MODELS, VectorEncoder
from fastproto.scoring.support_set import SupportSet


def draw(sizes, seed):
    """Unit vectors around one centre for each class, with so much noise that the heads disagree."""
    centres = np.random.default_rng(0).normal(size=(len(sizes), 32))
    classes = np.repeat(np.arange(len(sizes)), sizes)
    vectors = centres[classes] + 1.6 * np.random.default_rng(seed).normal(size=(len(classes), 32))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return [Embedded(np.float32(x), f"c{number}") for x, number in zip(vectors, classes, strict=True)]


QUERIES = draw([10] * 20, 2)


@pytest.mark.parametrize(
    "model", [None, "subspace", MODELS["hatt"](VectorEncoder(32), 5)], ids=["auto", "subspace", "hatt"]
)
@pytest.mark.parametrize("many_classes", [10, 1024])
def test_predict_gives_the_answers_that_evaluate_measures(model, many_classes, monkeypatch):
    monkeypatch.setattr(prepared, "_MANY_CLASSES", many_classes)
    support = draw([5] * 20, 1)
    rows = list(predict(QUERIES, support, model=model, top_k=2, reject_below=0.3, reject_label="-"))
    classifier = FewShotClassifier(model).fit(support, [x.label for x in support])
    for row, expected in zip(rows, classifier.classify_stream(QUERIES, 2, "-", 0.3), strict=True):
        assert list(row) == ["row", "text", "label", "score", "example", "label_2", "score_2", "example_2"]
        assert row == pytest.approx({name: expected[name] for name in row}, abs=2e-4)
    right = [row["label"] == x.label for row, x in zip(predict(QUERIES, support, model=model), QUERIES, strict=True)]
    assert evaluate(QUERIES, support=support, shot="all", model=model).accuracy == pytest.approx(np.mean(right))


@pytest.mark.parametrize("shots", [1, 3])
def test_among_many_classes_predict_only_searches_and_fits_no_probabilities(shots, monkeypatch):
    monkeypatch.setattr(prepared, "_MANY_CLASSES", 10)
    monkeypatch.delattr(SupportSet, "logits")
    monkeypatch.delattr(calibration, "fit_softmax")
    monkeypatch.delattr(calibration, "_best_temperature")
    support = draw([shots] * 20, 1)
    assert [row["label"] for row in predict(support, support)] == [x.label for x in support]


def test_the_example_is_the_nearest_of_its_class_whatever_the_classes_sizes():
    support = draw([1, 2, 3, 9, 70, 200], 1)
    vectors, labels = np.stack([x.vector for x in support]), np.array([x.label for x in support])
    for query, row in zip(QUERIES, predict(QUERIES, support, top_k=6), strict=True):
        distances = np.square(vectors - query.vector).sum(1)
        for suffix in ["", "_2", "_3", "_4", "_5", "_6"]:
            nearest = np.where(labels == row["label" + suffix], distances, np.inf).argmin()
            assert row["example" + suffix] == f"row {nearest + 1}"


def test_an_empty_support_is_named():
    with pytest.raises(ValueError, match="support has no examples"):
        predict(QUERIES, [])
