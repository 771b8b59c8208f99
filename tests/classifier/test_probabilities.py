import numpy as np
import pytest
import torch

from fastproto import FewShotClassifier
from fastproto.classifier.calibration import Softmax, fit_softmax


def held_out(softmax, count=4000, classes=40):
    """Logits of varied size, with true classes drawn from the probabilities that `softmax` gives them."""
    torch.manual_seed(0)
    logits = torch.randn(count, classes).double() * torch.rand(count, 1).mul(2).exp()
    truth = softmax.log_probabilities(logits).exp().multinomial(1)
    return logits.gather(1, truth).flatten(), logits.scatter(1, truth, -torch.inf)


@pytest.mark.parametrize("softmax", [Softmax(2.0), Softmax(12.0, 2.0, 0.0), Softmax(6.0, 1.5, 0.6)])
def test_the_fit_finds_the_probabilities_that_drew_the_classes(softmax):
    assert fit_softmax(*held_out(softmax)) == pytest.approx(softmax, rel=0.07)


def test_a_few_mistakes_fit_nothing():
    assert fit_softmax(*held_out(Softmax(2.0), count=19)) is None


def test_probabilities_keep_the_order_ties_and_absent_classes():
    logits = torch.tensor([[1, 3, -torch.inf, 2], [5, 5, 5, 5], [7, -torch.inf, -torch.inf, -torch.inf]])
    first, tied, alone = Softmax(1.0, 2.0, 0.3).log_probabilities(logits).exp().tolist()
    assert first[1] > first[3] > first[0] > first[2] == 0
    assert (tied, alone) == (pytest.approx([0.25] * 4), [1, 0, 0, 0])


def test_the_fitted_probabilities_are_saved(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 30
    vectors = np.eye(30)[labels] + 0.35 * rng.normal(size=(300, 30))
    classifier = FewShotClassifier().fit(vectors, labels)
    assert classifier.summary().held_out_accuracy < 0.9  # enough mistakes to fit more than a temperature
    classifier.save(tmp_path / "saved")
    loaded = FewShotClassifier.load(tmp_path / "saved")
    assert np.array_equal(loaded.predict_proba(vectors), classifier.predict_proba(vectors))
