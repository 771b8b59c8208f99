"""The commands of the manual's tutorials, as they are written there."""

import csv
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess

import pytest

from fastproto.cli import main
from fastproto.data import synthetic_sample, write_fewrel
from tests.support.paths import ROOT


def script_of(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return "\n".join(re.findall(r"```sh tutorial\n(.*?)```", text, re.DOTALL))


@pytest.mark.lengthy
def test_relations_go_to_a_leaderboard_file_and_a_comparison(tmp_path, monkeypatch, capsys):
    """On the synthetic sample, under FewRel's file names."""
    pytest.importorskip("sentence_transformers")
    monkeypatch.chdir(tmp_path)
    seen, unseen = synthetic_sample(per_class=10)
    write_fewrel("train_wiki.json", seen)
    write_fewrel("val_wiki.json", unseen)
    names = {example.label: [example.label, example.label.replace("-", " a ")] for example in seen + unseen}
    (tmp_path / "pid2name.json").write_text(json.dumps(names))
    monkeypatch.setenv("TRAINING", "--way 4 --shot 1 --queries 1 --batch 1 --steps 1")
    monkeypatch.setenv("EPISODES", "4")
    for line in filter(None, script_of("relations.md").replace("\\\n", " ").splitlines()):
        program, *words = shlex.split(os.path.expandvars(line))
        assert (program, main(words)) == ("fastproto", 0)
    printed = capsys.readouterr().out
    assert "10-way 5-shot" in printed and "over own, points" in printed
    answers = json.loads((tmp_path / "pred-5-1.json").read_text())
    assert len(answers) == 4 * 5 and set(answers) <= set(range(5))
    assert (tmp_path / "confusion.png").read_bytes().startswith(b"\x89PNG")
    assert "Query 5" in (tmp_path / "episode.html").read_text(encoding="utf-8")


@pytest.mark.lengthy
def test_a_csv_goes_through_the_life_of_a_classifier(tmp_path, monkeypatch, capfd):
    pytest.importorskip("sentence_transformers")
    for name in ("tickets.csv", "inbox.csv"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    # A new process takes seconds to load the libraries, so the shell gets only the lines that need it.
    pieces = re.split(r"^fastproto ([^|<>$\n]*)$", script_of("classifier.md").replace("\\\n", " "), flags=re.MULTILINE)
    for shell_lines, command in itertools.zip_longest(pieces[::2], pieces[1::2]):
        subprocess.run(["bash", "-e"], input=shell_lines, text=True, check=True)
        assert command is None or main(shlex.split(command, comments=True)) == 0
    printed = capfd.readouterr().out

    def rows(name):
        return list(csv.DictReader((tmp_path / name).read_text().splitlines()))

    assert sorted(int(row["row"]) for row in rows("suspects.csv")) == list(range(1, 25))
    routed = [(row["id"], row["label"]) for row in rows("routed.csv")]
    assert routed == [("T-001", "delivery"), ("T-002", "account"), ("T-003", "none of these")]
    assert "1,My parcel is lost,delivery," in printed
    first, second = ({row["row"] for row in rows(f"labelled_{number}.csv") if row["label"]} for number in (1, 2))
    assert min(len(first), len(second)) >= 5 and not first & second
    assert f"{23 + len(first | second)} examples, 3 classes, 0 descriptions, 52 unlabelled rows" in printed
    report = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    assert (report["accuracy"], report["classes"], report["out_of_scope_caught"]) == (1, 4, 1)
    assert "fine-tuned" in printed


@pytest.mark.lengthy
def test_an_op_is_timed_at_the_readers_own_shape(capsys):
    """tests/test_docs.py runs the Python of this tutorial."""
    program, *words = shlex.split(script_of("speed-up.md"))
    assert (program, main(words)) == ("fastproto", 0)
    assert re.search(r"× plain \| × best.*\| instance_attention +\| Q=200", capsys.readouterr().out, re.DOTALL)
