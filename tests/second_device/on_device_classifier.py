"""Fitting and predicting on a second device. `test_second_device.py` runs this file."""

import numpy as np
import pytest

from fastproto import FewShotClassifier
from fastproto.data import Embedded
from fastproto.episodes import audit, evaluate_classifier, predict
from fastproto.models import MODELS, VectorEncoder
from tests.support.stand_in_device import NAME, active


def examples(classes, shots, seed=0):
    numbers = np.arange(classes * shots) % classes
    vectors = np.eye(16)[numbers] + 0.5 * np.random.default_rng(seed).normal(size=(len(numbers), 16))
    return [Embedded(np.float32(x), f"c{number}") for x, number in zip(vectors, numbers, strict=True)]


def fitted(rows, model=None, **options):
    if model == "hatt":
        model = MODELS["hatt"](VectorEncoder(16), feature_attention=False)
    return FewShotClassifier(model, **options).fit(rows, [x.label for x in rows])


@pytest.mark.parametrize("shots", [1, 5])
def test_a_classifier_answers_as_on_the_cpu_and_makes_no_float64(shots, tmp_path):
    support, queries = examples(12, shots), examples(12, 2, seed=1)
    expected = fitted(support)
    with active() as log:
        fitted(support, device=NAME).save(tmp_path / "saved")
        classifier = FewShotClassifier.load(tmp_path / "saved", device=NAME)
        probabilities = classifier.predict_proba(queries)
        rows = classifier.classify(queries, top_k=2)
        labels = [row["label"] for row in predict(queries, support, device=NAME)]
        report = evaluate_classifier(queries, classifier.calibrate(queries, [x.label for x in queries], 0.1))
        assert classifier.remove("c0").summary().classes == 11
        assert len(audit(support, model="proto", device=NAME).suspects) == len(support)
    assert not log.float64
    np.testing.assert_allclose(probabilities, expected.predict_proba(queries), atol=1e-3)
    assert rows == [pytest.approx(row, abs=1e-3) for row in expected.classify(queries, top_k=2)]
    assert labels == expected.predict(queries).tolist()
    assert report.accuracy == pytest.approx(evaluate_classifier(queries, expected).accuracy)


@pytest.mark.parametrize(("model", "shots"), [("proto", 2), ("ridge", 2), ("hatt", 2), ("proto", 64), ("hatt", 64)])
def test_more_classes_bring_no_more_waits(model, shots):
    waits = []
    for classes in (3, 12):
        with active():
            classifier = fitted(examples(classes, shots), model, device=NAME)
            classifier.summary()
        with active() as log:
            classifier.classify(examples(classes, 2, seed=1), top_k=2)
        waits.append(log.waits)
    assert waits[0] == waits[1]
