"""Classifiers on a pretrained encoder, as releases stored them, give the answers that they gave.

a0b298e wrote 1, and 2318512 wrote format 4. 4 has texts, descriptions, decisions, a threshold and tuned weights.
4-undecided was saved before it had made its decisions, and 4-early is 1, saved again.
5 has all that 4 has, and also rows with gaps, identities, remembered columns, a long text and a solved head.
"""

import dataclasses
import json
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch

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
    classifier, expected = loaded(FOLDER / f"{name}.safetensors"), ANSWERS[name]
    if is_saved_again:
        classifier.save(tmp_path / "saved")
        classifier = loaded(tmp_path / "saved")
    np.testing.assert_allclose(classifier.predict_proba(ANSWERS["queries"]), expected["probabilities"], atol=1e-4)
    rows = classifier.classify(ANSWERS["queries"], top_k=2)
    assert rows == [pytest.approx(row, abs=2e-4) for row in expected["rows"]]
    summary = dataclasses.asdict(classifier.summary())
    assert summary.pop("reject_below") == pytest.approx(expected["summary"]["reject_below"], abs=2e-4)
    for weak in [*summary["weakest"], *expected["summary"]["weakest"]]:
        weak.pop("count", None)
    assert all(
        summary[key] == expected["summary"][key] for key in expected["summary"].keys() - {"encoder", "reject_below"}
    )


def test_an_early_classifier_decides_as_a_new_one_once_it_is_changed():
    classifier = loaded(FOLDER / "1.safetensors")
    assert not classifier.summary().uses_names
    assert classifier.partial_fit(["my card is lost"], ["card"]).summary().uses_names


@pytest.mark.parametrize("name", ["1", "4", "4-early", "5"])
def test_adding_to_a_stored_classifier_adds_what_is_new_and_keeps_no_new_text_unasked(name, tmp_path):
    classifier = loaded(FOLDER / f"{name}.safetensors")
    count = classifier.summary().examples
    for _ in range(2):
        classifier.partial_fit(["card please chip late hotel my", "visa visa visa pin"], ["card", "card"])
        classifier.save(tmp_path / "saved", overwrite=True)
        classifier = loaded(tmp_path / "saved")
        assert classifier.summary().examples == count + 1
    assert (b"visa visa visa" in (tmp_path / "saved").read_bytes()) == (name == "5")
    assert (b"card please chip" in (tmp_path / "saved").read_bytes()) == (name in ("4", "5"))


@pytest.mark.parametrize("name", ["4", "5"])
def test_only_a_new_file_reads_the_end_of_a_long_text(name):
    start = "where is the card. " * 200
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*were cut")
        found = loaded(FOLDER / f"{name}.safetensors").predict_proba([start, start + "music music song. " * 200])
    assert np.allclose(*found) == (name == "4")


def test_an_undecided_old_file_holds_out_its_copies_one_by_one_as_it_did(tmp_path):
    tensors = safetensors.torch.load_file(FOLDER / "4-undecided.safetensors")
    state = json.loads(tensors["state"].numpy().tobytes())
    state["texts"] = state["texts"] and state["texts"] * 2
    doubled = {name: torch.cat([x, x]) for name, x in tensors.items() if name.startswith(("encoded", "classes"))}
    doubled["state"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    metadata = {"fastproto": json.dumps({"format": "fastproto-classifier", "format_version": 4})}
    safetensors.torch.save_file(tensors | doubled, tmp_path / "old", metadata)
    classifier = loaded(tmp_path / "old")
    assert classifier.summary().held_out > len(tensors["classes"])
    assert classifier.partial_fit(["visa visa pin"], ["card"]).summary().held_out <= len(tensors["classes"]) + 1


def test_the_file_of_format_5_remembers_its_columns_and_rows():
    contents = loaded(FOLDER / "5.safetensors").snapshot().contents
    assert (contents.columns.text, contents.rows[:3].tolist(), contents.rows_given) == ("body", [1, 3, 4], 62)


def test_todays_format_has_a_stored_file():
    with safetensors.safe_open(FOLDER / f"{VERSION}.safetensors", "pt") as file:
        assert json.loads(file.metadata()["fastproto"])["format_version"] == VERSION


def test_the_stored_files_use_all_that_todays_format_holds(tmp_path):
    """A part that is added to the format must be added to one of them."""

    def parts(path, may_be_empty):
        tensors = safetensors.torch.load_file(path)
        state = json.loads(tensors["state"].numpy().tobytes())
        groups = {"state": state, "parameters": state["parameters"], "decisions": state["decisions"]}
        groups["calibration"] = state["decisions"]["calibration"]
        fields = {f"{group}.{name}" for group in groups for name, x in groups[group].items() if x or may_be_empty}
        return fields | {name.split(".")[0] for name in tensors}

    loaded(FOLDER / f"{VERSION}-bundled.safetensors").save(tmp_path / "saved")
    used = set().union(*(parts(path, may_be_empty=False) for path in FOLDER.glob(f"{VERSION}*.safetensors")))
    as_in_format_1 = {"state.vocabulary", "parameters.shortlist", "parameters.model"}
    assert parts(tmp_path / "saved", may_be_empty=True) - used == as_in_format_1
