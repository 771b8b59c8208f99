"""suggest, and the sheet's way back into fit --add; and fit's flags for unlabelled and forgotten rows."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fastproto import FewShotClassifier
from fastproto.cli import main
from fastproto.data import Example, example_of, read_examples
from fastproto.data.formats.tables.label_sheet import for_spreadsheets, sheet_row
from fastproto.data.writing import write_rows
from fastproto.scoring.identity import identities_of
from tests.classifier.test_unlabelled import ENCODER, LABELS, POOL, QUERIES, TEXTS, TRUTH, UNLABELLED, X, Y


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        capsys.readouterr()
        assert main(line.split()) == status
        return "".join(capsys.readouterr())

    return run


def sheet(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def test_picks_are_uncertain_unlike_each_other_and_no_examples():
    classifier = FewShotClassifier().fit([[0, 0], [0, 1], [10, 0], [10, 1]], list("aabb"))
    pool = [[0, 0], [1, 0], [5, 0], [5, 0], [5.01, 0], [9, 5], [5.1, 30], [0, 30]]
    assert [row["row"] for row in classifier.suggest(pool, 2)] == [3, 7]
    assert sorted(row["row"] for row in classifier.suggest(pool)) == [2, 3, 5, 6, 7, 8]
    with pytest.raises(ValueError, match="count must be"):
        classifier.suggest(pool, 0)


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_vectors_go_through_a_sheet_and_are_forgotten(run, ending):
    np.savez("train.npz", embeddings=X, labels=Y)
    np.save("pool.npy", UNLABELLED)
    assert "320 unlabelled rows" in run("fit train.npz --unlabelled pool.npy --out saved")
    run(f"suggest pool.npy --classifier saved --count 5 --out todo.{ending}")
    assert "nothing in its column 'label'" in run(f"fit todo.{ending} --out saved --add", 1)
    rows = sheet("todo.csv") if ending == "csv" else pd.read_json("todo.jsonl", lines=True, dtype=False)
    rows.loc[:2, "label"] = rows["suggested"]
    write_rows(f"done.{ending}", rows.to_dict("records"))
    assert "passed over 2 rows whose label is empty" in run(f"fit done.{ending} --out saved --add")
    added = FewShotClassifier.load("saved").snapshot().contents.encoded[0][len(X) :]
    np.testing.assert_array_equal(added, UNLABELLED[rows["row"][:3].astype(int) - 1])
    assert "forgetting 3 examples and 5 unlabelled rows" in run(f"fit --forget done.{ending} --out saved")


def test_a_sheet_is_read_by_its_own_columns_whatever_was_kept_or_remembered(run):
    pytest.importorskip("sentence_transformers")
    pd.DataFrame({"body": TEXTS, "team": LABELS}).to_csv("train.csv", index=False)
    columns = {"text": "other words", "body": ["", TEXTS[0], *POOL], "team": "old", "label": "old", "split": "test"}
    pd.DataFrame(columns).rename_axis("id").to_csv("pool.csv")
    run(f"fit train.csv --unlabelled pool.csv --unlabelled-split test --out saved --keep-texts --encoder {ENCODER}")
    run("suggest pool.csv --split test --classifier saved --keep-columns id,body,team,label,split --out todo.csv")
    rows = sheet("todo.csv")
    assert list(rows)[:8] == ["row", "text", "id", "body", "team", "input_label", "input_split", "suggested"]
    assert sorted(rows["text"]) == sorted(POOL) and set(rows["label"]) == {""}
    assert (rows["row"].astype(int) == rows["id"].astype(int) + 1).all()
    rows.loc[0, "label"] = "novel"
    rows.to_csv("todo.csv", sep=";", index=False, encoding="utf-16")
    assert "1 classes are new: 'novel'" in run("fit todo.csv --out saved --add")
    contents = FewShotClassifier.load("saved").snapshot().contents
    assert (contents.texts[-1], contents.labels[-1], contents.columns.text) == (rows["text"][0], "novel", "body")


def test_texts_and_labels_survive_a_spreadsheet(tmp_path):
    texts = ["=1+1", "@shop help", "-50% off?", "1/2", "007", "TRUE", "'quoted'", 'a "b",\nc', "Größe 大"]
    queries = [*map(example_of, texts), Example(("Ann", "met", "Bo", "."), "", (0, 1), (2, 3))]
    rows = [sheet_row(number, query, ["007", "-x"], [0.6, 0.4]) for number, query in enumerate(queries, 1)]
    write_rows(tmp_path / "todo.csv", for_spreadsheets(rows))
    assert (tmp_path / "todo.csv").read_bytes().startswith(b"\xef\xbb\xbfrow,")
    rows = sheet(tmp_path / "todo.csv")
    assert all(cell.startswith("'") for cell in [*rows["text"][:6], *rows["suggested"], *rows["suggested_2"]])
    rows["label"] = ["7", rows["suggested_2"][0]] * 5  # one was typed, and one copied
    rows.to_csv(tmp_path / "done.csv", index=False, quoting=csv.QUOTE_ALL, lineterminator="\r\n")
    examples = read_examples(tmp_path / "done.csv")
    np.testing.assert_array_equal(identities_of(examples).exact, identities_of(queries).exact)
    assert [example.label for example in examples] == ["007", "-x"] * 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--unlabelled pool.npy --out saved", "pass --add"),
        ("train.npz --forget pool.npy --out saved", "pass --add"),
        ("train.npz --unlabelled-format csv --out new", "--unlabelled-format needs --unlabelled"),
        ("train.npz --unlabelled pool.npy --out pool.npy --overwrite", "pool.npy"),
        ("--target-accuracy 0.95 --out saved", "--target-accuracy 0.95 needs at least 39"),
    ],
)
def test_a_refused_command_changes_nothing(run, flags, message):
    np.savez("train.npz", embeddings=X, labels=Y)
    np.save("pool.npy", UNLABELLED)
    run("fit train.npz --out saved")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run(f"fit {flags}", 1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    assert json.loads(run("fit --unlabelled pool.npy --add --out saved --json").splitlines()[0])["uses_unlabelled"]


def test_feature_maps_go_through_a_sheet_as_their_means(run):
    np.savez("train.npz", embeddings=np.stack([X + 1, X - 1], 1), labels=Y)
    np.save("pool.npy", np.stack([UNLABELLED + 1, UNLABELLED - 1], 1))
    run("fit train.npz --out saved")
    run("suggest pool.npy --classifier saved --count 3 --out todo.csv")
    rows = sheet("todo.csv").assign(label="0")
    rows.to_csv("done.csv", index=False)
    run("fit done.csv --out saved --add")
    added = FewShotClassifier.load("saved").snapshot().contents.encoded[0][len(X) :]
    np.testing.assert_allclose(added, UNLABELLED[rows["row"].astype(int) - 1], atol=1e-6)
    run("suggest pool.npy --classifier saved --count 320 --out next.csv")
    assert len(sheet("next.csv")) == 317 and set(sheet("next.csv")["row"]).isdisjoint(rows["row"])


def test_forgetting_takes_its_thresholds_from_val(run):
    np.savez("train.npz", embeddings=X, labels=Y)
    np.savez("val.npz", embeddings=QUERIES, labels=TRUTH)
    np.save("private.npy", X[:1])
    run("fit train.npz --val val.npz --false-rejects 0.01 --out saved")
    assert "Pass --val too" in run("fit --forget private.npy --out saved", 1)
    assert "to lose 1.0% of in-scope" in run("fit --forget private.npy --val val.npz --out saved")


def test_none_of_these_in_a_sheet_is_no_class(tmp_path):
    (tmp_path / "done.csv").write_text(
        "row,text,suggested,label\n1,lost card,card,card\n2,penguins,card,None of these\n"
    )
    assert [example.label for example in read_examples(tmp_path / "done.csv")] == ["card"]
