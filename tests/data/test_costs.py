"""One odd cell costs what it holds, and a file past the limit is refused before it is unpacked."""

import json
import tracemalloc

import pytest

from fastproto.data import DataError, limits, read_examples
from fastproto.data.markdown import aligned
from fastproto.data.writing import write_rows

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
openpyxl = pytest.importorskip("openpyxl")


def with_peak(function):
    """The result, and the most bytes that Python held for it. A file's first block alone takes 16 MB."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1] - limits.START
    finally:
        tracemalloc.stop()


def workbook(path, **cells):
    book = openpyxl.Workbook()
    for row in [["text", None, "label"], *([f"order {i}", None, "team"] for i in range(300))]:
        book.active.append(row)
    for name, value in cells.items():
        book.active[name] = value
    book.save(path)
    return path


@pytest.mark.parametrize("cell", ["XFD1", "XFD200"])
def test_a_far_column_in_a_workbook(tmp_path, cell):
    path = workbook(tmp_path / "a.xlsx", **{cell: "checked"})
    examples, peak = with_peak(lambda: read_examples(path, label_column=3))
    assert [x.label for x in examples] == ["team"] * 300
    assert peak < 10**7


def test_a_far_row_in_a_workbook_is_named(tmp_path):
    with pytest.raises(DataError, match="row 1048576: the text is empty"):
        read_examples(workbook(tmp_path / "a.xlsx", XFD1048576="checked"))


def test_a_workbooks_skipped_rows_count_the_empty_ones(tmp_path):
    book = openpyxl.Workbook()
    for row in [["sentence", "intent"], [], ["text", "label"], ["hello", "a"]]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert [x.text for x in read_examples(tmp_path / "a.xlsx", skip_rows=2)] == ["hello"]


LONG = "ab c" * 25_000
REPEATS = {
    "strings": (pa.array([LONG] * 200), {}),
    "large strings": (pa.array([LONG] * 200, pa.large_string()), {}),
    "categories": (pa.array([LONG] * 200).dictionary_encode(), {}),
    "lists": (pa.array([[LONG] * 100] * 2), {}),
    "objects": (pa.array([{"a": 1, "b": [LONG]}] * 200), {}),
    "maps": (pa.array([[("a", LONG)]] * 200, pa.map_(pa.string(), pa.string())), {}),
    "fixed": (pa.array([LONG.encode()] * 200, pa.binary(len(LONG))), {}),
    "numbers": (pa.array([[0.5] * 10**4] * 250), {}),
    "prefixes": (pa.array([LONG] * 200), {"use_dictionary": False, "column_encoding": {"more": "DELTA_BYTE_ARRAY"}}),
}


@pytest.mark.parametrize("kind", REPEATS)
def test_parquet_past_the_limit_is_never_unpacked(tmp_path, monkeypatch, kind):
    """Each column unpacks to 20 MB."""
    column, options = REPEATS[kind]
    table = pa.table({"text": ["hello"] * len(column), "label": ["a"] * len(column), "more": column})
    path = tmp_path / "a.parquet"
    pq.write_table(table, path, compression="zstd", write_statistics=False, **options)
    monkeypatch.setattr(limits, "UNPACKED", 21 * 10**6)
    assert len(read_examples(path, text_column="text")) == len(column)

    held = []
    check = limits.check_unpacked
    monkeypatch.setattr(limits, "check_unpacked", lambda *x: (held.append(pa.total_allocated_bytes()), check(*x)))
    monkeypatch.setattr(limits, "UNPACKED", 10**6)
    before = pa.total_allocated_bytes()
    with pytest.raises(DataError, match="unpacks to more than the limit"):
        read_examples(path)
    assert max(held) - before < 5 * 10**6


def test_one_long_label_and_one_huge_word(write, tmp_path):
    rows = [["-" + "7" * 500_000 + "x", "y" * 500_000], *[["hello", "a"]] * 500]
    lines = "text,label\n" + "".join(f"{text},{label}\n" for text, label in rows)
    for path in (write(lines, "a.csv"), write(json.dumps(rows), "a.json")):
        examples, peak = with_peak(lambda path=path: read_examples(path))
        assert [[x.text, x.label] for x in examples] == rows
        assert peak < 2 * 10**7
    assert write_rows(tmp_path / "out.csv", [{"text": rows[0][0]}]) == 1
    assert sum(map(len, aligned(rows, 1))) < 2 * 10**6
