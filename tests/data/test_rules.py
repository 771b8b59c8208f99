"""The rules of docs/data.md: every row gives one example, or a message says why not."""

import csv
import io
import json
import re
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastproto.data import DataError, read_examples

WORDS = [
    "card",
    "lost",
    "my",
    "Refund",
    "é",
    "中文",
    "7",
    "5.5",
    '"',
    '"hi"',
    ",",
    ";",
    "|",
    "'s",
    "#",
    "[",
    "{",
    "?",
    "-",
]
SENTENCES = st.lists(st.sampled_from(WORDS), max_size=5).map(lambda words: " ".join(["Where is", *words]))
ANY_LINES = st.lists(st.sampled_from([*WORDS, " ", "\t", "query", "a"]), min_size=1, max_size=6).map("".join)
ROWS = st.lists(st.tuples(SENTENCES, st.sampled_from(["card", "007", "top up", "NA"])), min_size=1, max_size=8)


def outcome(path, **options):
    """The examples, or None after a refusal; and all that the user was told."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return read_examples(path, **options), " ".join(str(x.message) for x in caught)
        except DataError as error:
            return None, str(error)


def as_table(rows, separator=",", quoting=csv.QUOTE_MINIMAL):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, quoting=quoting).writerows(rows)
    return out.getvalue()


@settings(max_examples=300)
@given(
    rows=ROWS,
    header=st.sampled_from([None, ("text", "label"), ("Customer wrote", "Team")]),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    has_ids=st.booleans(),
    line_break=st.sampled_from([" ", "\n"]),
    labelled=st.booleans(),
)
def test_every_row_of_a_table_is_read_or_the_cause_is_named(
    write, rows, header, separator, quoting, has_ids, line_break, labelled
):
    rows = [(text.replace(" ", line_break, 1), label) for text, label in rows]
    table = [[f"t{i}"] * has_ids + list(row) for i, row in enumerate(rows)]
    table = [["id"] * has_ids + list(header), *table] if header else table
    path = write(as_table(table, separator, quoting), "a.csv")
    examples, told = outcome(path, labelled=labelled)
    if header == ("text", "label"):
        assert examples is not None, told
    if examples is None:
        assert re.search(r"line \d|cannot tell which column|has one column", told)
    elif [example.text for example in examples] != [text for text, _ in rows]:
        assert re.search(r"lines? \d", told)
    elif labelled:
        assert [example.label for example in examples] == [label for _, label in rows]


@settings(max_examples=500)
@given(
    lines=st.lists(ANY_LINES.filter(str.strip), min_size=1, max_size=6), name=st.sampled_from(["a.txt", "a.csv", "a"])
)
def test_every_line_of_queries_is_read_or_the_line_is_named(write, lines, name):
    path = write("\n".join(lines), name)
    assert [x.as_written() for x in read_examples(path, labelled=False, format="lines")] == lines
    examples, told = outcome(path, labelled=False)
    if examples is None or len(examples) != len(lines):
        assert re.search(r"lines? \d|cannot tell which column|no rows|holds no", told)


@given(rows=ROWS, as_lines=st.booleans())
def test_every_json_row_is_read_exactly(write, rows, as_lines):
    records = [{"text": f" {text}\n", "label": label} for text, label in rows]
    content = "\n".join(map(json.dumps, records)) if as_lines else json.dumps(records)
    assert [{"text": x.as_written(), "label": x.label} for x in read_examples(write(content))] == records


def test_an_id_is_never_the_text(write):
    with pytest.raises(DataError, match="cannot tell which column holds the text"):
        read_examples(write("id,label\nimg1,a\nimg2,b\n"))


def test_the_options_override_the_rules(write):
    content = "Exported in March\nby the team\ntext~label\nnaïve, but so~a\n"
    options = {"separator": "~", "skip_rows": 2, "encoding": "mac-roman"}
    (example,) = read_examples(write(content.encode("mac-roman"), "a.json"), format="csv", **options)
    assert (example.text, example.label) == ("naïve, but so", "a")
    with pytest.raises(DataError, match="separator does not apply"):
        read_examples(write('[["a", "b"]]'), format="json", separator=";")
    with pytest.raises(ValueError, match="format must be one of"):
        read_examples(write("a"), format="docx")


@pytest.mark.filterwarnings("ignore:.*is read as")
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "我的银行卡丢了，请问怎么办理挂失"),
        ("big5", "我的銀行卡丟了，請問怎麼辦理掛失"),
        ("cp949", "카드를 잃어버렸어요 어떻게 해야 하나요"),
        ("shift_jis", "カードをなくしました。どうすればいいですか。返金をお願いします"),
        ("cp1251", "Я потерял карту, что мне теперь делать"),
        ("cp1250", "Zgubiłem kartę, proszę ją zablokować"),
        ("cp1252", "J’ai perdu ma carte à l’école, que faire"),
        ("utf-16-le", "I lost my card, what now"),
    ],
)
def test_common_encodings(write, encoding, text):
    content = as_table([("text", "label"), *[(text, "a")] * 3]).encode(encoding)
    assert [example.text for example in read_examples(write(content))] == [text] * 3


def test_labels_are_compared_alike_across_files(write):
    first = write('{"text": "a", "label": 1}\n{"text": "b", "label": true}\n{"text": "f", "label": "a b"}', "a.jsonl")
    second = write("text,label\nc,1.0\nd, TRUE\ne,01\ng,a\xa0b\n", "b.csv")
    assert [example.label for example in read_examples(first, second)] == ["1", "true", "a b", "1", "true", "01", "a b"]
