"""fit, predict, evaluate and audit on a saved classifier of ready-made vectors."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest

from fastproto import FewShotClassifier
from fastproto.cli import main
from fastproto.data.outputs import claiming_file


def write(path, classes, count, seed, **columns):
    """Unit vectors near one axis for each class. The label `far` is near no axis that a class has."""
    rng = np.random.default_rng(seed)
    with open(path, "w") as file:
        for i, label in enumerate(np.repeat(list(classes), count).tolist()):
            vector = np.eye(12)["abcd".find(label)] + 0.15 * rng.normal(size=12)
            row = {"vector": (vector / np.linalg.norm(vector)).tolist(), "label": label}
            print(json.dumps(row | {name: form.format(i) for name, form in columns.items()}), file=file)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that has a classifier of three classes, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        capsys.readouterr()
        assert main(line.split()) == status
        return capsys.readouterr()[status]

    write("train.jsonl", "abc", 40, 0)
    write("test.jsonl", ["a", "b", "c", "far"], 200, 1, id="{:04}")
    run("fit train.jsonl --out saved --false-rejects 0.1")
    return run


def test_the_stored_threshold_gives_about_its_rate(run):
    report = json.loads(run("evaluate test.jsonl --classifier saved --out-of-scope far --json"))
    assert (report["accuracy"], report["out_of_scope_caught"], report["shot"]) == (1, 1, "all")
    assert report["false_rejects"] == pytest.approx(0.1, abs=0.06)
    assert report["accuracy_after_rejecting"] == pytest.approx(1 - report["false_rejects"])
    run("fit --out saved --val test.jsonl --exclude-classes far --false-rejects 0.2")
    report = json.loads(run("evaluate test.jsonl --classifier saved --out-of-scope far --json"))
    assert report["false_rejects"] == pytest.approx(0.2, abs=0.005)


def test_shot_all_equals_the_saved_classifier(run):
    lines = ["--classifier saved", "--support train.jsonl --shot all"]
    reports = [json.loads(run(f"evaluate test.jsonl --exclude-classes far --json {line}")) for line in lines]
    assert len({(x["accuracy"], x["model"], x["calibration_error"], x["sentences"]) for x in reports}) == 1


@pytest.mark.parametrize("source", ["--classifier saved", "--support train.jsonl"])
def test_kept_columns_stay_as_written_and_clash_with_nothing(run, source):
    rows = list(csv.DictReader(io.StringIO(run(f"predict test.jsonl {source} --keep-columns id label"))))
    assert list(rows[0])[:3] == ["id", "input_label", "row"]
    assert [row["id"] for row in rows] == [f"{i:04}" for i in range(800)]
    assert {row["label"] for row in rows if row["input_label"] == "b"} <= {"b", "none of these"}


def test_classify_gives_the_commands_rows(run):
    run("predict test.jsonl --classifier saved --top-k 2 --out rows.jsonl")
    with open("rows.jsonl") as results, open("test.jsonl") as queries:
        rows, vectors = list(map(json.loads, results)), [json.loads(line)["vector"] for line in queries]
    assert FewShotClassifier.load("saved").classify(vectors, top_k=2) == rows
    assert (rows[-1]["label"], rows[-1]["rejected"]) == ("none of these", True)
    assert "none of these" not in run("predict test.jsonl --classifier saved --reject-below 0")


def test_adding_and_removing(run):
    write("more.jsonl", "d", 1, 2)
    assert json.loads(run("fit more.jsonl --out saved --add --json"))["examples"] == 121
    summary = json.loads(run("fit --out saved --remove a b --json"))
    assert (summary["examples"], summary["classes"], summary["false_rejects"]) == (41, 2, 0.1)
    assert FewShotClassifier.load("saved").predict(np.eye(12)[2:4]).tolist() == ["c", "d"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit train.jsonl --out saved", "--add adds to it, and --overwrite replaces it"),
        ("fit train.jsonl --out other --add", "there is no classifier other"),
        ("fit train.jsonl --out train.jsonl --overwrite", "is also an input"),
        ("fit train.jsonl --out saved --add --finetune", "--finetune is for a new classifier"),
        ("fit train.jsonl --out saved --remove a", "pass --add"),
        ("fit --out saved --remove aa", "no class 'aa'; is it 'a'?"),
        ("fit --out saved --remove a b c", "every class"),
        ("fit --out saved --false-rejects 5", "--false-rejects must be a share"),
        ("fit --out saved --false-rejects 0.001", "needs 999 held-out examples, and there are 120"),
        ("fit --out saved --val test.jsonl", "no class 'far'"),
        ("predict test.jsonl --classifier saved --out saved --overwrite", "is also an input"),
        ("predict test.jsonl --classifier saved --keep-columns ticket", "has no column 'ticket' (--keep-columns)"),
        ("predict test.jsonl --classifier saved --model proto", "has its own head"),
        ("predict test.jsonl --classifier train.jsonl", "not a saved FewShotClassifier"),
        ("evaluate test.jsonl --classifier saved", "such as 'far'"),
        ("evaluate train.jsonl --classifier saved --out-of-scope far", "no row has the label 'far'"),
        ("evaluate train.jsonl --classifier saved --way 2", "--way is for episodes"),
        ("evaluate train.jsonl --shot all", "--shot all needs --support"),
    ],
)
def test_a_fault_is_named_and_changes_nothing(run, tmp_path, line, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in run(line, status=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_second_writer_is_refused(run):
    with claiming_file("saved", overwrite=True):
        command = [sys.executable, "-m", "fastproto", "fit", "--out", "saved", "--remove", "a"]
        assert "another run is writing" in subprocess.run(command, capture_output=True, text=True).stderr


def test_audit_finds_a_wrong_label_and_a_duplicate(run, tmp_path):
    rows = [json.loads(line) for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    rows.append(rows[3] | {"label": "b"})
    rows.append({"vector": np.eye(12)[7].tolist(), "label": "alone"})
    (tmp_path / "noisy.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = json.loads(run("audit noisy.jsonl --json"))
    first, *_, last = found["suspects"]
    assert (first["row"], first["label"], first["suggested"], first["duplicate_of"]) == (121, "b", "a", 4)
    assert (last["row"], last["label_probability"], len(found["suspects"])) == (122, None, 122)
    assert [(x["rows"], x["labels"]) for x in found["duplicates"]] == [([4, 121], ["a", "b"])]
    assert found["overlaps"] == []


def test_audit_finds_one_class_under_two_names(run, tmp_path):
    rows = [json.loads(line) for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    for row in rows[80:100]:
        row["label"] = "twin"
    (tmp_path / "noisy.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = json.loads(run("audit noisy.jsonl --json"))
    assert [x["labels"] for x in found["overlaps"]] == [["c", "twin"]]
