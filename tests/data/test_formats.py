"""Each format gives the same examples."""

import gzip
import json
import struct
import sys

import numpy as np
import pytest

from fastproto.data import DataError, Example, limits, read_examples, read_vectors

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("error")

ROWS = [("my card is lost, again", "card"), ("où est my money", "007"), ("the card never came", "card")]
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])
TOKENS = ["Ada", "Lovelace", "was", "born", "in", "London"]
RELATION = Example(tuple(TOKENS), "born_in", (0, 2), (5, 6))
RELATION_ROWS = {
    "tacred": {"id": "e7", "token": TOKENS, "subj_start": 0, "subj_end": 1, "obj_start": 5, "obj_end": 5},
    "opennre tokens": {"token": TOKENS, "h": {"name": "Ada", "pos": [0, 2]}, "t": {"pos": [5, 6]}},
    "opennre text": {"text": " ".join(TOKENS), "h": {"pos": [0, 12]}, "t": {"pos": [25, 31]}},
    "fewrel": {"tokens": TOKENS, "h": ["ada", "Q1", [[0, 1]]], "t": ["london", "Q2", [[5]]]},
}
RASA = """version: "3.1"
nlu:
- intent: card
  examples: |
    - my [card](product) is lost, again
- synonym: card
  examples: |
    - plastic
- intent: 007
  examples:
  - text: |
      où est my money
- intent: card
  examples: |
    - the [card]{"entity": "product"} never came
"""
TEXT_FILES = {
    "a.csv": FRAME.to_csv(),
    "a.jsonl": FRAME.to_json(orient="records", lines=True),
    **{f"{x}.json": FRAME.to_json(orient=x) for x in ("split", "records", "index", "columns", "values", "table")},
    "fasttext.txt": "".join(f"__label__{label} {text}\n" for text, label in ROWS),
    "label last.txt": "".join(f"{text} __label__{label}\n" for text, label in ROWS),
    "nlu.yml": RASA,
}


def pairs(*sources, **options):
    return [(example.text, example.label) for example in read_examples(*sources, **options)]


def texts(source, **options):
    return [example.text for example in read_examples(source, labelled=False, **options)]


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("name", TEXT_FILES)
def test_text_formats_plain_packed_and_unnamed(write, name):
    content = TEXT_FILES[name].encode()
    for path in (write(content, name), write(gzip.compress(content), f"{name}.gz"), write(content, "unnamed")):
        assert pairs(path) == ROWS
        assert texts(path) == [text for text, _ in ROWS]


@pytest.mark.parametrize(("method", "name"), [("to_parquet", "a.parquet"), ("to_excel", "a.xlsx")])
def test_binary_tables(tmp_path, method, name):
    getattr(FRAME, method)(tmp_path / name)
    assert pairs(tmp_path / name) == ROWS


def test_a_workbooks_sheets_and_formulas(tmp_path):
    path = tmp_path / "a.xlsx"
    with pd.ExcelWriter(path) as book:
        FRAME.to_excel(book, sheet_name="train", index=False)
        FRAME.assign(label="=A1").to_excel(book, sheet_name="test", index=False)
    assert pairs(path, split="train") == ROWS
    with pytest.raises(DataError, match="has the sheets train, test; choose with split"):
        pairs(path)
    with pytest.raises(DataError, match="row 2: the label is a formula whose result was not saved"):
        pairs(path, split="test")


def test_seq_in(write):
    seq_in = write("".join(f"{text}\n" for text, _ in ROWS), "set/train/seq.in")
    label = write("".join(f"{label}\n" for _, label in ROWS), "set/train/label")
    for sources in ([seq_in.parent], [seq_in], [seq_in, label], [seq_in.parent.parent]):
        assert pairs(*sources) == ROWS
    label.write_text("card\n007\n")
    with pytest.raises(DataError, match="line 3: the label is empty"):
        pairs(seq_in.parent)


def test_a_folder_for_each_class(write, tmp_path):
    for number, (text, label) in enumerate(ROWS):
        write(text + "\n", f"{label}/{number}.txt")
    write(b"\0", "card/.DS_Store")
    assert sorted(pairs(tmp_path)) == sorted(ROWS)


@pytest.mark.parametrize("layout", RELATION_ROWS)
def test_relations(write, tmp_path, layout):
    row = RELATION_ROWS[layout]
    labelled = [row | {"relation": "born_in"}] * 2
    if layout != "fewrel":  # whose entities are lists of mixed types
        pd.DataFrame(labelled).to_parquet(tmp_path / "a.parquet")
    for path in (
        write(json.dumps(labelled), "a.json"),
        write(json_lines(labelled), "a.txt"),
        *tmp_path.glob("*.parquet"),
    ):
        assert read_examples(path) == [RELATION] * 2
    query = Example(RELATION.tokens, "", RELATION.head, RELATION.tail)
    assert read_examples(write(json.dumps([row])), labelled=False) == [query]


def test_semeval_queries(write):
    path = write('8001\t"<e1>Ada</e1> left <e2>London</e2> ."\n8002\t"<e2>Rome</e2> met <e1>Bo</e1>"\n')
    assert [(x.head, x.tail) for x in read_examples(path, labelled=False)] == [((0, 1), (2, 3)), ((2, 3), (0, 1))]


def test_fewrels_test_episodes_are_named(write):
    row = RELATION_ROWS["fewrel"]
    with pytest.raises(DataError, match="FewRel's test episodes"):
        read_examples(write(json.dumps([{"meta_train": [[row]], "meta_test": row}])), labelled=False)


def test_vectors_beside_an_id(write, tmp_path):
    rows = [{"id": f"img{i}", "embedding": [i, 0.5], "label": "ab"[i]} for i in range(2)]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    for source in (write(json_lines(rows)), tmp_path / "a.parquet", pd.DataFrame(rows)):
        assert [(x.vector.tolist(), x.label) for x in read_examples(source)] == [([0, 0.5], "a"), ([1, 0.5], "b")]
    np.save(tmp_path / "a.npy", np.eye(2))
    assert [x.vector.tolist() for x in read_examples(tmp_path / "a.npy", labelled=False)] == [[1, 0], [0, 1]]


@pytest.mark.parametrize("end", [b"", b"\n"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_binary_word2vec(write, end, pack):
    entries = [word.encode() + b" " + struct.pack("<2f", *x) + end for word, x in [("zoë", (3, 4)), ("b", (0, 2))]]
    vocabulary, vectors = read_vectors(write(pack(b"2 2\n" + b"".join(entries))))
    np.testing.assert_allclose(vectors[[vocabulary["zoë"], vocabulary["b"]]], [[0.6, 0.8], [0, 1]], rtol=1e-6)


def test_data_frames_and_datasets():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_pandas(FRAME)
    assert pairs(FRAME) == pairs(dataset) == pairs(dataset.class_encode_column("label")) == ROWS
    assert pairs(datasets.DatasetDict(train=dataset, test=dataset.select([2, 0])), split="test") == [ROWS[2], ROWS[0]]


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, "", " "])
@pytest.mark.parametrize(("column", "labelled"), [("text", True), ("label", True), ("text", False)])
def test_a_missing_value_in_a_data_frame(column, labelled, missing):
    frame = FRAME.astype(object)
    frame.loc[1, column] = missing
    with pytest.raises(DataError, match=rf"row 2 \(index 1\): the {column} is empty"):
        read_examples(frame, labelled=labelled)


@pytest.mark.parametrize(
    ("module", "name"), [("pyarrow.parquet", "a.parquet"), ("openpyxl", "a.xlsx"), ("yaml", "a.yml")]
)
def test_a_missing_library_names_the_extra(write, monkeypatch, module, name):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DataError, match=r"fastproto-torch\[formats\]"):
        read_examples(write("something", name))


def test_the_limits_hold_after_unpacking(write, tmp_path, monkeypatch):
    large = pd.DataFrame({"text": "many words " * 2000, "label": ["a"] * 200})
    large.to_parquet(tmp_path / "a.parquet")
    large.to_excel(tmp_path / "a.xlsx")
    packed = write(gzip.compress(large.to_csv().encode()), "a.csv.gz")
    with monkeypatch.context() as patch:
        patch.setattr(limits, "LINE", 1000)
        with pytest.raises(DataError, match="line 2 is longer than the limit"):
            read_examples(packed)
    monkeypatch.setattr(limits, "UNPACKED", 10_000)
    monkeypatch.setattr(limits, "UNPACKED_RATIO", 2)
    for path in (packed, tmp_path / "a.parquet", tmp_path / "a.xlsx"):
        with pytest.raises(DataError, match="unpacks to more than the limit"):
            read_examples(path)


def test_a_hidden_sheet_is_not_read_and_padded_numbers_stay_as_they_show(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        FRAME.head(1).to_excel(book, sheet_name="draft", index=False)
        FRAME.to_excel(book, sheet_name="final", index=False)
        book.sheets["draft"].sheet_state = "hidden"
        book.book.active = 1
        label = book.sheets["final"]["B3"]
        label.value, label.number_format = 7, "000"
    assert pairs(tmp_path / "a.xlsx") == ROWS


def test_a_row_without_a_split_is_not_dropped(write):
    with pytest.raises(DataError, match="line 3: the split is empty"):
        pairs(write("text,label,split\na,x,train\nb,x,\n"), split="train")


def test_positions_that_count_tokens_in_a_text_are_refused(write):
    row = {"text": " ".join(TOKENS), "h": {"name": "Ada Lovelace", "pos": [0, 2]}, "t": {"pos": [25, 31]}}
    with pytest.raises(DataError, match="marks 'Ad', not 'Ada Lovelace'; it counts characters"):
        read_examples(write(json.dumps([row])), labelled=False)
