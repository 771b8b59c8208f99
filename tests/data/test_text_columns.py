"""A text that is joined from several columns."""

import csv
import json
from pathlib import Path

import pandas as pd
import pytest

from fastproto.cli import main
from fastproto.data import DataError, read_examples
from fastproto.data.formats.options import ColumnNames, ReadOptions
from fastproto.data.reading import read_with

COLUMNS = {
    "id": ["t1", "t2", "t3", "t4"],
    "body": ["it has not come yet", "where is my parcel ", None, "I was charged twice"],
    "team": ["post", "post", "money", "money"],
    "subject": ["Late box", "", "Refund please", "Invoice 7"],
}
JOINED = ["Late box it has not come yet", "where is my parcel", "Refund please", "Invoice 7 I was charged twice"]
BOTH = ColumnNames(("subject", "body"), "team")


@pytest.mark.parametrize("wanted", [["subject", "BODY"], (4, 2), pd.Index(["subject", "body"])], ids=str)
def test_columns_are_joined_in_the_order_given(table, wanted):
    examples = read_examples(table(**COLUMNS), text_column=wanted)
    assert [(x.as_written(), x.label) for x in examples] == list(zip(JOINED, COLUMNS["team"], strict=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_column": []}, "must name at least one column"),
        ({"text_column": ["body", 2]}, "names 'body' twice"),
        ({"text_column": ["body", "title"]}, "no column 'title'"),
        ({"text_column": "subject,body"}, "each of several columns on its own"),
        ({"text_column": ["body", "team"], "label_column": "team"}, "cannot be both the label"),
        ({"text_column": ["body", "embedding"]}, "'embedding' holds vectors"),
    ],
)
def test_a_wrong_choice_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        read_examples(pd.DataFrame(COLUMNS | {"embedding": [[0.5, 1.5]] * 4}), **options)


def test_a_row_is_empty_only_if_all_its_parts_are(write):
    path = write("subject,body,label\nHello,,a\n , ,b\n", "rows.csv")
    with pytest.raises(DataError, match="line 3: the text is empty"):
        read_examples(path, text_column=["subject", "body"])
    with pytest.warns(UserWarning, match="line 3: the text is empty"):
        assert read_examples(path, text_column=["subject", "body"], labelled=False)[1] is None


def test_the_columns_are_remembered_and_none_is_dropped_in_silence():
    frame, told = pd.DataFrame(COLUMNS), []
    read_with(ReadOptions(["subject", "body"], on_columns=told.append), frame)
    assert told == [BOTH]
    options = ReadOptions(labelled=False, remembered=BOTH)
    assert [x.text for x in read_with(options, frame.iloc[:, ::-1])] == JOINED
    assert [x.text for x in read_with(options, pd.DataFrame({"id": COLUMNS["id"], "text": JOINED}))] == JOINED
    with pytest.raises(DataError, match="has only 'body' of the columns 'subject', 'body'"):
        read_with(options, frame.rename(columns={"subject": "Subject line"}))


def test_the_commands_read_the_columns_of_the_fit(tmp_path, monkeypatch, capsys):
    pytest.importorskip("sentence_transformers")
    monkeypatch.chdir(tmp_path)

    def run(line):
        capsys.readouterr()
        assert main(line.split()) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    def column(name, content):
        return [row[name] for row in csv.DictReader(content.splitlines())]

    pd.DataFrame(COLUMNS).to_csv("train.csv", index=False)
    pd.DataFrame({"body": ["money back", "no courier"], "subject": ["Bill", "Box"]}).to_csv("new.csv", index=False)
    flags = "--text-column subject --text-column body --label-column team"
    run(f"fit train.csv {flags} --unlabelled new.csv --out saved")
    new = ["Bill money back", "Box no courier"]
    assert column("text", run("predict new.csv --classifier saved")) == new
    assert column("text", run(f"predict new.csv --support train.csv --model proto {flags}")) == new

    run("suggest new.csv --classifier saved --out todo.csv")
    assert sorted(column("text", Path("todo.csv").read_text())) == new
    pd.read_csv("todo.csv").assign(label="other").to_csv("todo.csv", index=False)
    run("fit todo.csv --add --out saved")
    assert column("label", run("predict new.csv --classifier saved")) == ["other", "other"]
    pooled = json.loads(run(f"fit train.csv todo.csv {flags} --model proto --out again --json"))
    assert pooled["examples"] == 6
