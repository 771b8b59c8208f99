"""What the manual of the release 2318512 shows still works, and what any release stored still opens."""

import dataclasses
import inspect
import json
import pkgutil
import shutil

import numpy as np
import pytest
import torch

from fastproto import FewShotClassifier
from fastproto.cli import main
from fastproto.data import read_examples
from fastproto.episodes import Checkpoint, CheckpointError, EvaluationConfig, TrainingConfig, train
from tests.support.own_parts import Complete
from tests.support.paths import STORED

OLD = STORED / "c751d23"
MANUAL = json.loads((STORED / "manual.json").read_text())
PROBABILITIES = json.loads((OLD / "probabilities.json").read_text())
SEEN, UNSEEN, VECTORS = (read_examples(OLD / name) for name in ("seen.json", "unseen.json", "vectors.npz"))


def test_every_name_in_the_manual_takes_the_arguments_that_it_shows():
    """A stored argument that starts with * is keyword-only."""
    for name, arguments in MANUAL["names"].items():
        found = pkgutil.resolve_name(name)
        if arguments is None:
            continue
        parameters = list(inspect.signature(found).parameters)
        if "options" in parameters:
            config = TrainingConfig if found is train else EvaluationConfig
            parameters += [field.name for field in dataclasses.fields(config)]
        positional = [x for x in arguments.split() if not x.startswith("*")]
        assert parameters[: len(positional)] == positional, name
        assert set(arguments.replace("*", "").split()) <= set(parameters), name


@pytest.mark.parametrize("command", MANUAL["flags"])
def test_every_flag_in_the_manual_is_there(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(MANUAL["flags"][command].split()) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.mark.parametrize("name", [name for name in PROBABILITIES if name.startswith("classifier")])
def test_a_classifier_gives_its_probabilities_and_can_grow(name, tmp_path):
    classifier = FewShotClassifier.load(OLD / f"{name}.safetensors")
    queries = VECTORS[:3] if "vectors" in name else SEEN[:3]
    np.testing.assert_allclose(classifier.predict_proba(queries), PROBABILITIES[name], atol=1e-3)
    assert classifier.precision is None
    classifier.partial_fit(queries, ["new"] * 3).save(tmp_path / "saved")
    again = FewShotClassifier.load(tmp_path / "saved")
    np.testing.assert_allclose(again.predict_proba(queries), classifier.predict_proba(queries))


@pytest.mark.parametrize(("name", "data"), [("checkpoint-1", UNSEEN), ("checkpoint-2", VECTORS)], ids=["1", "2"])
def test_a_checkpoint_gives_its_probabilities(name, data):
    classifier = FewShotClassifier(checkpoint=OLD / name).fit(data, [x.label for x in data])
    np.testing.assert_allclose(classifier.predict_proba(data[:3]), PROBABILITIES[name], atol=1e-3)


def test_an_unfinished_run_ends_where_it_would_have(tmp_path):
    """It was saved before the options weight_decay, optimizer and schedule existed."""
    folder = shutil.copytree(OLD / "unfinished", tmp_path / "run")
    settings = {"dim": 4, "word_dim": 3, "position_dim": 1, "max_length": 16, "feature_attention": False}
    options = {"steps": 9, "batch": 2, "way": 3, "shot": 2, "queries": 2, "settings": settings}
    options |= {"val": UNSEEN, "val_every": 3, "val_episodes": 4, "out": folder, "resume": True}
    with pytest.raises(ValueError, match="with weight_decay 1e-05, not 0"):
        train(SEEN, **options, weight_decay=0)
    resumed, expected = train(SEEN, **options), Checkpoint.load(OLD / "finished")
    torch.testing.assert_close(resumed.model.state_dict(), expected.model.state_dict(), rtol=1e-5, atol=1e-6)
    for entry, old_entry in zip(resumed.training["history"], expected.training["history"], strict=True):
        assert entry == pytest.approx(old_entry, rel=1e-5)


@pytest.mark.parametrize("name", ["hapn", "own"])
def test_format_3_with_an_unfinished_run_and_classifier_format_2(name, tmp_path):
    folder = shutil.copytree(STORED / "checkpoints/3" / name, tmp_path / "run")
    options = json.loads((folder / "options.json").read_text())
    expected = options.pop("losses")
    own = {"optimizer": torch.optim.Adam} if name == "own" else {}
    history = train(SEEN, Complete if own else name, **options, **own, out=folder, resume=True).training["history"]
    assert [entry["loss"] for entry in history] == pytest.approx(expected, rel=1e-4)
    assert Checkpoint.load(STORED / "checkpoints/3" / name, model=Complete if own else None).training["steps_done"] == 4


@pytest.fixture
def pretrained(tmp_path, monkeypatch):
    """Checkpoints, named after their release, on an encoder that has a prompt and shortens its vectors."""
    pytest.importorskip("sentence_transformers")
    monkeypatch.chdir(shutil.copytree(STORED / "checkpoints/pretrained", tmp_path / "copy"))
    return lambda release: json.loads((tmp_path / "copy" / release / "expected.json").read_text())


@pytest.mark.parametrize("release", ["c751d23", "0a65b5b", "2318512"])
def test_a_checkpoint_on_a_pretrained_encoder_gives_its_logits(pretrained, release):
    Checkpoint.load(release).save("saved again")
    for folder in (release, "saved again"):
        model = Checkpoint.load(folder).model
        sentences = model.encoder.tokenize(SEEN[::3][:7])
        logits = model(sentences.select(torch.tensor([[0, 1], [2, 3]])), sentences.select(torch.tensor([4, 5, 6])))
        torch.testing.assert_close(logits, torch.tensor(pretrained(release)["logits"]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("release", ["c751d23", "2318512"])
def test_unfinished_fine_tuning_ends_where_it_would_have(pretrained, release):
    expected = pretrained(release)
    history = train(SEEN, encoder="encoder", **expected["options"], out=release, resume=True).training["history"]
    assert [entry["loss"] for entry in history] == pytest.approx(expected["losses"], rel=1e-4)


def test_a_checkpoint_without_a_structure_refuses_another_model():
    with pytest.raises(CheckpointError, match=r"it is a fastproto\.ProtoNet, not a fastproto\.ProtoCATT"):
        Checkpoint.load(STORED / "checkpoints/1/proto", model=Checkpoint.load(STORED / "checkpoints/1/catt").model)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_later_formats_of_classifiers(version):
    loaded = FewShotClassifier.load(STORED / f"classifiers/{version}.safetensors")
    np.testing.assert_allclose(loaded.predict_proba(SEEN[:3]), PROBABILITIES["classifier-hapn"], atol=1e-3)
