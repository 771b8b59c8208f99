"""A bundle loads with nothing else at hand, and what its files say cannot lead outside them."""

import json
import shutil
import socket
import tempfile

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from fastproto import FewShotClassifier
from fastproto.classifier import file
from fastproto.episodes import CheckpointError
from tests.classifier.test_unlabelled import ENCODER, LABELS, POOL, TEXTS, X, Y
from tests.support.paths import STORED

pytest.importorskip("sentence_transformers")
BUNDLE = STORED / "classifiers/pretrained/5-bundled.safetensors"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """No connection can be opened, and temporary folders are made in the one that this gives."""
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


@pytest.mark.parametrize(
    ("encoder", "option"), [(ENCODER, "finetune"), (STORED / "checkpoints/pretrained/encoder", "bundle")]
)
@pytest.mark.filterwarnings("ignore:.*knows little")
def test_it_answers_and_changes_without_its_encoder(encoder, option, tmp_path, scratch):
    folder = shutil.copytree(encoder, tmp_path / "encoder")
    classifier = FewShotClassifier(encoder=str(folder), **{option: True}).fit(TEXTS, LABELS)
    classifier.save(tmp_path / "saved")
    shutil.rmtree(folder)
    FewShotClassifier.load(tmp_path / "saved").partial_fit(["visa"], ["card"]).save(tmp_path / "saved", overwrite=True)
    loaded = FewShotClassifier.load(tmp_path / "saved")
    expected = classifier.partial_fit(["visa"], ["card"]).predict_proba(POOL)
    np.testing.assert_allclose(loaded.predict_proba(POOL), expected, atol=1e-4)
    assert loaded.summary().encoder == str(folder)
    assert not list(scratch.glob("tmp*"))
    assert not any(name.startswith("weights.") for name in safetensors.torch.load_file(tmp_path / "saved"))


def test_vectors_need_no_bundle_and_an_own_module_cannot_have_one(tmp_path):
    FewShotClassifier(bundle=True).fit(X, Y).save(tmp_path / "saved")
    assert FewShotClassifier.load(tmp_path / "saved").score(X, Y) == 1
    with pytest.raises(ValueError, match="cannot be bundled"):
        FewShotClassifier(encoder=torch.nn.Identity(), bundle=True).fit(X, Y).save(tmp_path / "other")


def test_the_stored_bundle_gives_its_answers_and_knows_what_it_was_tuned_on():
    """It has a pool, both thresholds, two text columns, tuned weights, and an example that was added after tuning."""
    expected = json.loads(BUNDLE.with_suffix(".json").read_text())
    classifier = FewShotClassifier.load(BUNDLE)
    rows = classifier.classify(expected["queries"], top_k=2)
    assert rows == [pytest.approx(row, abs=2e-4) for row in expected["rows"]]
    subjects, _, bodies = zip(*(query.partition(" ") for query in expected["queries"]), strict=True)
    table = pd.DataFrame({"body": bodies, "team": "other words", "subject": subjects})
    assert classifier.classify(table, top_k=2) == rows
    with pytest.raises(ValueError, match="has only 'body' of the columns 'subject', 'body'"):
        classifier.predict(table[["body", "team"]])
    assert {row["rejected"] for row in rows} == {False, True}
    assert str(classifier.summary()) == expected["summary"]
    with pytest.raises(ValueError, match="only a new fit"):
        classifier.forget(POOL[:1])
    assert (
        classifier.calibrate(None, None, 0, 0).forget(["visa pin chip"]).summary().examples == expected["examples"] - 1
    )


def edited(path, name, edit):
    """The stored bundle, with one of its files changed or added, and the right checksum."""
    tensors = safetensors.torch.load_file(BUNDLE)
    old = json.loads(tensors[f"bundle.{name}"].numpy().tobytes()) if f"bundle.{name}" in tensors else None
    tensors[f"bundle.{name}"] = torch.tensor(list(json.dumps(edit(old)).encode()), dtype=torch.uint8)
    metadata = {"format": file.FORMAT, "format_version": 5, "sha256": file._checksum(tensors)}
    safetensors.torch.save_file(tensors, path, {"fastproto": json.dumps(metadata)})
    return path


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        *[(name, str) for name in ["../out.json", "a/../../out.json", "..\\out.json", "own.py", "pytorch_model.bin"]],
        *[(name, str) for name in ["adapter_config.json", "model.safetensors.index.json"]],
        ("modules.json", lambda old: [old[0] | {"path": "../other"}]),
        ("modules.json", lambda old: [old[0] | {"type": "own.Transformer"}]),
        ("2_Dense/config.json", lambda _: {"activation_function": "own.Function"}),
        ("sentence_bert_config.json", lambda _: {"modality_config": {"text": {"method": "save_pretrained"}}}),
    ],
)
def test_a_bundle_with_more_than_data_is_refused(name, edit, tmp_path, scratch):
    with pytest.raises(CheckpointError, match="a bundle may not"):
        FewShotClassifier.load(edited(tmp_path / "saved", name, edit))
    assert not list(scratch.glob("*.json"))


def test_settings_that_name_another_place_are_passed_over(tmp_path):
    elsewhere = {"tokenizer_name_or_path": str(tmp_path / "missing"), "model_kwargs": {"variant": "missing"}}
    path = edited(tmp_path / "saved", "sentence_bert_config.json", lambda old: old | elsewhere)
    np.testing.assert_array_equal(*(FewShotClassifier.load(x).predict_proba(POOL) for x in (path, BUNDLE)))
