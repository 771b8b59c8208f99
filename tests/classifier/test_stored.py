"""Classifiers on a pretrained encoder, as releases stored them, give the answers that they gave.

a0b298e wrote 1, and 2318512 wrote format 4. 4 has texts, descriptions, decisions, a threshold and tuned weights.
4-undecided was saved before it had made its decisions, and 4-early is 1, saved again. 5 is 4, saved in format 5.
"""

import dataclasses
import json

import numpy as np
import pytest
import safetensors

from fastproto import FewShotClassifier
from fastproto.classifier.file import VERSION
from tests.support.paths import STORED

pytest.importorskip("sentence_transformers")
FOLDER = STORED / "classifiers/pretrained"
ANSWERS = json.loads((FOLDER / "answers.json").read_text())


def loaded(path):
    return FewShotClassifier.load(path, encoder=str(FOLDER / "encoder"))


@pytest.mark.parametrize("name", ["1", "4", "4-undecided", "4-early", "5"])
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_a_stored_classifier_gives_its_answers(name, is_saved_again, tmp_path):
    classifier, expected = loaded(FOLDER / f"{name}.safetensors"), ANSWERS[name.replace("5", "4")]
    if is_saved_again:
        classifier.save(tmp_path / "saved")
        classifier = loaded(tmp_path / "saved")
    np.testing.assert_allclose(classifier.predict_proba(ANSWERS["queries"]), expected["probabilities"], atol=1e-4)
    rows = classifier.classify(ANSWERS["queries"], top_k=2)
    assert rows == [pytest.approx(row, abs=2e-4) for row in expected["rows"]]
    summary = dataclasses.asdict(classifier.summary())
    assert summary.pop("reject_below") == pytest.approx(expected["summary"]["reject_below"], abs=2e-4)
    assert all(value == expected["summary"][key] for key, value in summary.items() if key != "encoder")


def test_an_early_classifier_decides_as_a_new_one_once_it_is_changed():
    classifier = loaded(FOLDER / "1.safetensors")
    assert not classifier.summary().uses_names
    assert classifier.partial_fit(["my card is lost"], ["card"]).summary().uses_names


def test_todays_format_has_a_stored_file():
    with safetensors.safe_open(FOLDER / f"{VERSION}.safetensors", "pt") as file:
        assert json.loads(file.metadata()["fastproto"])["format_version"] == VERSION
