"""Damaged files, and requests past a limit, end the commands with one sentence."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from fastproto.cli import main
from fastproto.data import DataError, limits, read_examples, synthetic_sample, write_fewrel
from fastproto.episodes import EpisodeSampler
from tests.support.paths import STORED


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_fewrel("data.json", synthetic_sample(per_class=10)[0])

    def run(command):
        assert main([*command.split(), "--quiet"]) == 1
        (line,) = (line for line in capsys.readouterr().err.splitlines() if "note:" not in line)
        return line

    return run


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:40], "checkpoint.json is not valid JSON"),
        (lambda text: '{"epoch": 3}', "was not written by fastproto"),
        (lambda text: json.dumps(json.loads(text) | {"format_version": 99}), "format version 99"),
    ],
)
@pytest.mark.parametrize("command", ["evaluate data.json --checkpoint run", "train data.json --out run --resume"])
def test_a_bad_checkpoint(refusal, command, damage, message):
    manifest = shutil.copytree(STORED / "checkpoints/1/hatt", Path("run")) / "checkpoint.json"
    manifest.write_text(damage(manifest.read_text()))
    assert message in refusal(command)


def test_a_ragged_vectors_file(refusal):
    Path("v.txt").write_text("a 1 2\nb 3\n")
    assert "v.txt, line 2: 1 numbers, where 2 were expected" in refusal("train data.json --out run --vectors v.txt")


@pytest.mark.parametrize(
    ("option", "remedy"), [("--batch 10000000000", "--batch"), (f"--max-length {10**14}", "--max")]
)
def test_a_request_that_memory_cannot_hold(refusal, option, remedy):
    line = refusal(f"train data.json --out run {option}")
    assert "GB of memory" in line
    assert f"lower {remedy}" in line


def test_running_out_of_memory_all_the_same(refusal, monkeypatch):
    monkeypatch.setattr("fastproto.episodes.training.stepper.Stepper.step", lambda *_: torch.empty(1 << 60))
    assert "there is not enough memory" in refusal("train data.json --out run")


def test_lines(tmp_path, monkeypatch):
    path = tmp_path / "a"
    path.write_text(f"text,label\n{'word ' * 100_000},x\n")
    assert len(read_examples(path)[0].tokens) == 100_000
    monkeypatch.setattr(limits, "LINE", 30)
    monkeypatch.setattr(limits, "JSON_LINE", 60)
    for text, limit in [("text,label\n{},x\n", 30), ('\n[["{}", "x"]]\n', 60)]:
        fits = limit - len(text.split("\n")[1]) + 2
        path.write_text(text.format("a" * fits))
        assert read_examples(path)[0].text == "a" * fits
        path.write_text(text.format("a" * (fits + 1)))
        with pytest.raises(DataError, match=f"line 2 is longer than the limit of {limit} characters"):
            read_examples(path)


@pytest.mark.skipif(not Path("/dev/zero").exists(), reason="there is no endless file")
def test_an_endless_file(refusal):
    assert "/dev/zero, line 1" in refusal("train /dev/zero --out run")


def test_nesting(tmp_path):
    path = tmp_path / "a"
    path.write_text('[{"text": "a", "label": "x", "more": ' + "[" * 500 + "]" * 500 + "}]")
    assert len(read_examples(path)) == 1
    path.write_text("[" * 5_000_000)
    with pytest.raises(DataError, match="nested too deeply"):
        read_examples(path)


def test_classes(monkeypatch):
    monkeypatch.setattr(limits, "CLASSES", 3)
    with pytest.raises(ValueError, match="4 classes, and the limit is 3"):
        EpisodeSampler(range(4))


def test_an_archive_that_unpacks_to_too_much(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", embeddings=np.zeros((1000, 1000)), labels=np.zeros(1000))
    monkeypatch.setattr(limits, "memory", lambda: 10**6)
    with pytest.raises(DataError, match=r"a\.npz: unpacking it would need"):
        read_examples(tmp_path / "a.npz")


def test_an_array_whose_header_promises_too_much(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (1 << 50, 8)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("embeddings.npy", header.getvalue())
    with pytest.raises(DataError, match=r"a\.npz is damaged"):
        read_examples(tmp_path / "a.npz")
