"""Fitting and predicting on a second device. `test_second_device.py` runs this file."""

import numpy as np
import pytest

from fastproto import FewShotClassifier
from fastproto.data import Embedded
from fastproto.episodes import predict, train
from fastproto.models import HEADS, MODELS
from tests.second_device.on_device_training import QUICK, SEEN, UNSEEN, UNTRAINED
from tests.support.stand_in_device import NAME, active

INDUCTIVE = [name for name in UNTRAINED if not getattr(HEADS[name], "transductive", False)]
every_head = pytest.mark.parametrize("head", [None, *INDUCTIVE])


def clusters(classes):
    """Four vectors of each class, their labels, and five queries."""
    generator = np.random.default_rng(0)
    centres = generator.normal(size=(classes, 8))
    labels = np.arange(4 * classes) % classes
    vectors = (centres[labels] + 0.5 * generator.normal(size=(len(labels), 8))).astype(np.float32)
    return vectors, labels, vectors[:5] + np.float32(0.1)


def used(vectors, labels, queries, device, **options):
    """The probabilities, and the labels that each way of asking gives."""
    classifier = FewShotClassifier(device=device, false_rejects=0.1, **options).fit(vectors, labels)
    answers = [answer["label"] for answer in classifier.classify(queries)]
    return classifier.predict_proba(queries), [classifier.predict(queries).tolist(), answers]


def assert_as_on_the_cpu(*data, **options):
    expected_probabilities, expected_labels = used(*data, "cpu", **options)
    with active() as log:
        probabilities, labels = used(*data, NAME, **options)
    np.testing.assert_allclose(probabilities, expected_probabilities, atol=1e-3)
    assert labels == expected_labels
    assert not log.float64


@every_head
def test_a_head_fits_and_predicts_as_on_the_cpu(head):
    assert_as_on_the_cpu(*clusters(6), model=head)


@pytest.mark.parametrize("name", MODELS)
def test_a_trained_model_fits_and_predicts_as_on_the_cpu(name, tmp_path):
    train(SEEN, name, **QUICK, out=tmp_path)
    assert_as_on_the_cpu(UNSEEN[:16], [x.label for x in UNSEEN[:16]], UNSEEN[:3], checkpoint=tmp_path)


@every_head
def test_more_classes_bring_no_more_waits(head):
    waits = []
    for classes in (6, 24):
        vectors, labels, queries = clusters(classes)
        support = [Embedded(vector, str(label)) for vector, label in zip(vectors, labels, strict=True)]
        with active() as log:
            used(vectors, labels, queries, NAME, model=head)
            assert len(list(predict(support[:5], support, model=head, device=NAME))) == 5
        waits.append(log.waits)
        assert not log.float64
    assert not waits[1] - waits[0]
