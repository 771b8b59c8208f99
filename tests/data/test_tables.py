"""CSV, TSV, JSON and vectors, as people save them."""

import csv
import io
import json
import logging

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from fastproto.data import DataError, example_of, read_examples, select_classes
from fastproto.data.formats.options import ReadOptions
from fastproto.data.reading import stream_queries
from fastproto.data.writing import write_rows

ROWS = [("My card, it's lost", "007"), ('He said "no";\nthen left', "NA"), ("café\tcrème", "1.10"), ("top up", "007")]
RECORDS = [{"id": i, "text": text, "label": label} for i, (text, label) in enumerate(ROWS)]


def as_csv(rows=ROWS, header=("text", "label"), **options):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **options}).writerows([header, *rows] if header else rows)
    return out.getvalue()


def pairs(path, **options):
    return [(example.text, example.label) for example in read_examples(path, **options)]


FORMS = {
    "csv": as_csv(),
    **{f"separator {s}": as_csv(delimiter=s) for s in ";\t|"},
    "all quoted": as_csv(delimiter="\t", quoting=csv.QUOTE_ALL),
    "sep line": "sep=;\n" + as_csv(delimiter=";"),
    "bom": as_csv().encode("utf-8-sig"),
    "utf-16": as_csv(delimiter="\t").encode("utf-16"),
    "windows-1252": as_csv().encode("cp1252"),
    "crlf": as_csv().replace("\n", "\r\n"),
    "blank rows": "\n,\n" + as_csv(lineterminator="\n\n,\n"),
    "title": "Support tickets, March\n\n" + as_csv(),
    "padded title": "Support tickets;\n;\n" + as_csv(delimiter=";"),
    "header": as_csv(header=(" TEXT ", " Label")),
    "other names": as_csv(header=("Customer wrote", "Team")),
    "swapped": as_csv([(i, b, a) for i, (a, b) in enumerate(ROWS)], ("", "intent", "utterance")),
    "trailing separators": as_csv(lineterminator=",,\n"),
    "joined": as_csv(ROWS[:2]) + as_csv(ROWS[2:]),
    "json lines": "\n\n".join(map(json.dumps, RECORDS)).replace('"1.10"', "1.10"),
    "json": json.dumps(RECORDS, indent=1),
    "json pairs": json.dumps(ROWS),
    "json lines of pairs": "\n".join(map(json.dumps, ROWS)),
    "json under a key": json.dumps({"data": RECORDS}),
    "json columns": json.dumps({key: [row[key] for row in RECORDS] for key in ("text", "label")}),
    "pandas": json.dumps({key: {row["id"]: row[key] for row in RECORDS} for key in ("text", "label")}),
}


@pytest.mark.filterwarnings("ignore:.*(is read as|taken as the header|the header is on|repeats the header)")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(write, form):
    assert pairs(write(FORMS[form])) == ROWS


CELLS = st.text(st.sampled_from("ab 中한,;|\"'\n"), min_size=1, max_size=9).map(lambda text: f"x{text}".strip())


@given(rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), separator=st.sampled_from(",;|"))
def test_whatever_csv_writes_is_read_back(write, rows, separator):
    assert pairs(write(as_csv(rows, delimiter=separator)), quoting="csv") == rows


def test_stray_quotes_in_a_tsv_lose_no_row(write):
    texts = ['"Hi" he said', '"never closed', "plain", 'a 5"']
    for rows, options in [(texts[:3], {}), (texts, {"quoting": "none"})]:
        path = write("text\tlabel\n" + "".join(f"{text}\ta\n" for text in rows))
        assert pairs(path, **options) == [(text, "a") for text in rows]


def test_columns_by_name_or_number_and_the_guess_is_told(write, caplog):
    path = write("Job code,Id,Task,Kind\na,1,Repair engines of trucks,x\na,2,Order spare parts,y\n")
    with caplog.at_level(logging.INFO, "fastproto"):
        assert pairs(path)[1] == ("Order spare parts", "a")
    assert "text from column 'Task', labels from 'Job code'" in caplog.text
    assert pairs(path, text_column="kind", label_column="2")[1] == ("y", "2")
    assert pairs(write(as_csv(header=None)), header=False) == ROWS


def test_splits(write):
    path = write(json.dumps({"train": ROWS[:2], "val": ROWS[2:3], "test": ROWS[3:]}))
    assert pairs(path, split="val,test") == ROWS[2:]
    assert pairs(write("text,label,split\na,x,train\nb,y,Test\n", "table"), split="test") == [("b", "y")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,label\na,x\nb,c,y\n", {}, "line 3: 3 cells, where the header has 2"),
        ('text,label\n"a\nb",x\nc,\n', {}, "line 4: the label is empty"),
        ("text,label\na,x\n,y\n", {}, "line 3: the text is empty"),
        ('text,label\na,x\n"b,y\nc,z\n', {}, "line 3: not valid CSV"),
        ("id,text,label\n1,,a\n", {}, "line 2: the text is empty"),
        ('```json\n{"text": "a", "label": "x"}\n```', {}, "code fence"),
        ("text,label\n", {}, "a header and no rows"),
        ("lost my card,a\nwhere is my card,a\n", {}, "pass header=False"),
        ("text,p,q\nsome,a,b\nmore,a,b\n", {}, "cannot tell which column holds the label, of 'text', 'p', 'q'"),
        ("text,label\na,x\n", {"text_column": "body"}, "no column 'body'"),
        ("text,label\na,x\n", {"split": "test"}, "no split 'test'"),
        ('{"train": [["a", "x"]], "test": [["b", "y"]]}', {}, "has the splits train, test; choose with split"),
        ('{"text": "a", "label": "x"}\n{"text": "b"}\n', {}, "line 2: the label is empty"),
        ('{"text": "a", "label": "x"}\n\n{"text": "b", \n', {}, "line 3, column .*not valid JSON"),
    ],
)
def test_faults_are_named(write, content, options, message):
    with pytest.raises(DataError, match=message):
        read_examples(write(content), **options)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('text\n"one, two"\n[three]\n', "a.csv"),
        ("Text\none, two\n[three]\n", "a.csv"),
        ("one, two\n[three]\n", "a.txt"),
        ('id,text\n1,"one, two"\n2,[three]\n', "a.csv"),
        ('["one, two", "[three]"]', "a.json"),
    ],
)
def test_queries_need_no_label(write, content, name):
    assert [example.text for example in stream_queries(write(content, name), ReadOptions())] == ["one, two", "[three]"]


def test_tokens_of_raw_text():
    assert example_of("It's lost, (again)!").tokens == ("It", "'s", "lost", ",", "(", "again", ")", "!")
    assert example_of("卡丢了。 카드 분실?").tokens == ("卡", "丢", "了", "。", "카드", "분실", "?")
    assert example_of("<e1>Ada</e1> in <e2>New York</e2>").tail == (2, 4)


def test_ready_made_vectors(tmp_path):
    vectors = np.arange(6, dtype=np.float16).reshape(3, 2)
    np.savez(tmp_path / "a.npz", embeddings=vectors, labels=["7", "8", "7"])
    safetensors.numpy.save_file({"embeddings": vectors, "labels": np.array([7, 8, 7])}, tmp_path / "b")
    safetensors.numpy.save_file({"embeddings": vectors}, tmp_path / "c", {"labels": '["7", "8", "7"]'})
    for name in ("a.npz", "b", "c"):
        rows = select_classes(read_examples(tmp_path / name), "7")
        assert [(row.vector.tolist(), row.label) for row in rows] == [([0, 1], "7"), ([4, 5], "7")]
    for arrays, message in [
        ({"embeddings": vectors, "labels": np.array(["a", 1, None], dtype=object)}, "never unpickled"),
        ({"embeddings": vectors}, "no array 'labels'"),
        ({"embeddings": vectors, "labels": [1, 2]}, "one entry for each of 3"),
        ({"embeddings": [[1], [np.nan]], "labels": [1, 2]}, "row 2: the embedding holds NaN"),
    ]:
        np.savez(tmp_path / "bad.npz", **arrays)
        with pytest.raises(DataError, match=message):
            read_examples(tmp_path / "bad.npz")


def test_written_text_stays_text_and_a_failed_write_leaves_the_old_file(tmp_path):
    path, rows = tmp_path / "out.csv", [{"a": "=1+1", "b": "-7", "c": -0.5, "d": "007"}]
    write_rows(path, rows)
    write_rows(tmp_path / "out.jsonl", rows)
    assert json.loads((tmp_path / "out.jsonl").read_text()) == rows[0]
    with pytest.raises(ZeroDivisionError):
        write_rows(path, ({"a": 1 / i} for i in (1, 0)))
    assert path.read_text() == "a,b,c,d\n'=1+1,-7,-0.5,007\n"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("name", "split", "rows", "classes"),
    [
        ("banking77/train.csv", None, 10_003, 77),
        ("clinc150/data_full.json", "test,oos_test", 5500, 151),
        ("clinc150/domains.json", None, 150, 10),
        ("fewrel/pid2name.json", None, 1488, 744),
        ("hwu64/full.jsonl", None, 11_036, 64),
        ("protaugment_splits/OOS/01/train.10samples.jsonl", None, 500, 50),
        ("onet/Task Statements.txt", None, 19_265, 923),
        ("onet/Alternate Titles.txt", None, 52_754, 1016),
        ("onet/Occupation Data.txt", None, 1016, 1016),
    ],
)
def test_the_real_sets_load_as_they_are(shared, name, split, rows, classes):
    examples = read_examples(shared / "data" / name, split=split)
    assert (len(examples), len({example.label for example in examples})) == (rows, classes)


def test_an_accent_typed_in_two_ways_is_one_label(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,caf\xe9\nb,cafe\u0301\n", encoding="utf-8")
    np.savez(tmp_path / "b.npz", embeddings=np.ones((1, 1)), labels=["cafe\u0301"])
    assert [x.label for x in read_examples(tmp_path / "a.csv", tmp_path / "b.npz")] == ["caf\xe9"] * 3
