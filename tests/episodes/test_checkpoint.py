import json
import os

import pytest
import torch

from fastproto.data import Example, Vocabulary
from fastproto.episodes import Checkpoint, CheckpointError
from fastproto.models import MODELS
from tests.support.paths import STORED


def fresh(name="hatt"):
    return Checkpoint(MODELS[name](4, word_dim=3, dim=4), Vocabulary(["a", "é", "\n"]), {"steps": 1})


def assert_holds(folder, checkpoint):
    loaded = Checkpoint.load(folder)
    torch.testing.assert_close(loaded.model.state_dict(), checkpoint.model.state_dict(), rtol=0, atol=0)
    assert (loaded.vocabulary.words, loaded.training) == (checkpoint.vocabulary.words, checkpoint.training)
    assert (loaded.model.settings, loaded.model.training) == (checkpoint.model.settings, False)
    assert [p.requires_grad for p in loaded.model.parameters()] == [
        p.requires_grad for p in checkpoint.model.parameters()
    ]


@pytest.mark.parametrize("name", MODELS)
def test_round_trip(tmp_path, name):
    checkpoint = fresh(name)
    checkpoint.save(tmp_path / "a" / "b")
    assert_holds((tmp_path / "a" / "b").rename(tmp_path / "moved"), checkpoint)


@pytest.mark.parametrize("name", MODELS)
def test_format_version_1_still_gives_its_logits(name):
    checkpoint = Checkpoint.load(STORED / "checkpoints/1" / name)
    rows = [Example(tuple(text), "", (0, 1), (2, 3)) for text in ("abc", "cab", "bbca", "aacb", "cxa")]
    sentences = checkpoint.vocabulary.encode(rows)
    logits = checkpoint.model(sentences.select(torch.tensor([[0, 1], [2, 3]])), sentences.select([4]))
    assert logits.flatten().tolist() == pytest.approx(checkpoint.training["logits"], rel=1e-4)


def test_replacing_is_asked_for_and_spares_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first, second = fresh(), fresh()
    first.save(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        second.save(tmp_path)
    assert_holds(tmp_path, first)
    second.save(tmp_path, overwrite=True)
    assert_holds(tmp_path, second)
    assert len(list(tmp_path.iterdir())) == 4
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("files_written", [0, 1, 2])
def test_a_failed_write_leaves_what_was_there(tmp_path, monkeypatch, files_written):
    first = fresh()
    first.save(tmp_path / "old")
    for name in ("old", "new"):
        left = iter(range(files_written))

        def fill_the_disk(descriptor, left=left):
            if next(left, None) is None:
                raise OSError("No space left on device")

        monkeypatch.setattr(os, "fsync", fill_the_disk)
        with pytest.raises(OSError, match="No space"):
            fresh().save(tmp_path / name, overwrite=True)
    assert_holds(tmp_path / "old", first)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "format version 4, and this fastproto reads up to version 3"),
        ({"format": "other"}, "not written by fastproto"),
        ({"model": "other"}, "cannot build by itself"),
        ({"settings": {"vocabulary_size": 10**12}}, "vocabulary_size=4, not 1000000000000"),
        ({"files": {"vocabulary": "../elsewhere"}}, "is missing"),
    ],
)
def test_a_changed_manifest(tmp_path, change, message):
    fresh().save(tmp_path)
    manifest = tmp_path / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.load(tmp_path)


@pytest.mark.parametrize("part", ["weights", "vocabulary", "checkpoint"])
def test_a_truncated_or_missing_file(tmp_path, part):
    fresh().save(tmp_path)
    (path,) = tmp_path.glob(f"{part}*")
    for damage in (lambda: path.write_bytes(path.read_bytes()[:-5]), path.unlink):
        damage()
        with pytest.raises(CheckpointError, match=path.name):
            Checkpoint.load(tmp_path)
