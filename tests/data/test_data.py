import gzip
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastproto.data import DataError, Example, Vocabulary, read_examples, read_vectors, select_classes, write_fewrel
from fastproto.data.vocabulary import unknown_share

SEMEVAL = (
    '1\t"<e2>Zoë</e2> said " hi " to<e1> old Paris</e1> ."\nmet(e1,e2)\nComment:\n\n'
    '2\t"<e1>a</e1><e2>b</e2>"\n007\nComment: x\n'
)
EXAMPLES = [
    Example(("Zoë", "said", '"', "hi", '"', "to", "old", "Paris", "."), "met(e1,e2)", (6, 8), (0, 1)),
    Example(("a", "b"), "007", (0, 1), (1, 2)),
]
FEWREL = json.dumps(
    {
        "met(e1,e2)": [{"tokens": EXAMPLES[0].tokens, "h": ["", "Q1", [[6, 7], [2]]], "t": ["", "Q2", [[0]]]}],
        "007": [{"tokens": [" a ", " ", "b"], "h": ["", "", [[0]]], "t": ["", "", [[2]]]}],
    },
    indent=1,
    ensure_ascii=False,
)
GLOVE = "Paris 0 5\nzoë 3 4\nparis 2 0\n# 0 0\n[ -1e0 0\n"
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "blank lines and spaces": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "spaces for tabs": lambda text: text.replace("\t", "    ").encode(),
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "file"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.filterwarnings("ignore:.*is read as")
@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize("text", [SEMEVAL, FEWREL], ids=["semeval", "fewrel"])
def test_sentences(saved, text, how):
    assert read_examples(saved(SAVED_AS[how](text))) == EXAMPLES


@pytest.mark.filterwarnings("ignore:.*is read as")
@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize("form", ["glove", "word2vec", "json"])
def test_vectors(saved, form, how):
    entries = [{"word": w, "vec": [float(x), float(y)]} for w, x, y in map(str.split, GLOVE.splitlines())]
    text = {"glove": GLOVE, "word2vec": "5 2\n" + GLOVE, "json": json.dumps(entries, indent=1)}[form]
    vocabulary, vectors = read_vectors(saved(SAVED_AS[how](text)))
    found = vectors[[vocabulary[word] for word in ("Paris", "ZOE\u0308", "#", "[", "absent")]]
    torch.testing.assert_close(found, torch.tensor([[1, 0], [0.6, 0.8], [0, 0], [-1, 0], [0, 0]]))
    assert len(vocabulary) == len(vectors) == 5


def test_words_with_spaces(saved):
    assert read_vectors(saved("a 1 2\n. . . 3 4\nb\xa0c 5 6\n")).vocabulary.words == ["a", ". . .", "b\xa0c"]


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        (read_examples, " \n", "is empty"),
        (read_examples, "{}", "holds no examples"),
        (read_examples, gzip.compress(b"{}", mtime=0)[:-3], "damaged gzip file"),
        (read_examples, "{}".encode("utf-16-le"), "line 1 is binary data, or is not utf-8 text"),
        (read_examples, '{"a":\n [}', "line 2, column 3: not valid JSON"),
        (read_examples, "[" * 100_000, "nested too deeply"),
        (read_examples, "[1]", "cannot tell which column holds the text"),
        (read_examples, '{"a": [], "a": []}', "'a' occurs twice"),
        (read_examples, '{"a": [{"tokens": "x y"}]}', "class 'a', sentence 1: .*list of strings"),
        (read_examples, FEWREL.replace("7\n", "9\n"), "sentence 1: the head entity .* outside the 9 tokens"),
        (read_examples, FEWREL.replace('"t"', '"tail"'), "both a head and a tail"),
        (read_examples, '{"a": [{"tokens": ["x"], "h": [0]}]}', '"h" must be'),
        (read_examples, '1\t"a b\nlabel', "line 1: the line must end with the sentence's closing quote"),
        (read_examples, "text,label\n", "a header and no rows"),
        (read_examples, SEMEVAL.replace("007\n", ""), "line 5: the sentence is not followed by a label"),
        (read_examples, SEMEVAL.replace("</e1> .", ""), "line 1: </e1> is missing"),
        (read_examples, SEMEVAL.replace("said", "<e1>"), "line 1: <e1> occurs twice"),
        (read_vectors, "a 1 2\n\nb 1\n", "line 3: 1 numbers, where 2"),
        (read_vectors, "a 1 2\nb 1 2 3\n", "line 2: 3 numbers, where 2"),
        (read_vectors, "a 1 2\nb 1,5 2\n", "line 2: '1,5' is not a number"),
        (read_vectors, "a 1 2\nb nan 2\n", "'b' holds NaN"),
        (read_vectors, "a,1,2\n", "line 1: expected a word and its numbers"),
        (read_vectors, "3 2\na 1 2\n", "announces 3 vectors, and the file holds 1"),
        (read_vectors, b"2 2\na \0\0\x80?\0\0\0@", "cut short or damaged at word 2"),
        (read_vectors, '[{"word": "a", "vec": [1]}, {"word": "b", "vec": [1, 2]}]', "entry 2: 2 numbers"),
        (read_vectors, '[{"word": "a"}]', "entry 1: expected"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_bad_files(saved, reader, content, message):
    path = saved(content)
    with pytest.raises(DataError, match=message) as error:
        reader(path)
    assert str(error.value).startswith(str(path))


def test_plain_text(saved, tmp_path):
    examples = read_examples(saved('1\t"no entities here"\nplain\n'))
    assert examples == [Example(("no", "entities", "here"), "plain")]
    assert Vocabulary([]).encode(examples).head is None
    with pytest.raises(ValueError, match="1 of 3 sentences have no entities"):
        Vocabulary([]).encode(examples + EXAMPLES)
    write_fewrel(tmp_path / "copy", examples + EXAMPLES)
    assert read_examples(tmp_path / "copy") == examples + EXAMPLES


def test_choosing_classes(saved):
    examples = [*EXAMPLES, Example(("x",), "third")]
    assert select_classes(examples, "met(e1,e2),007") == select_classes(examples, ["007", "met(e1,e2)"]) == EXAMPLES
    for content in (SEMEVAL, FEWREL, "007\r\nmet(e1,e2)\r\n"):
        assert select_classes(examples, exclude=saved(content)) == examples[2:]
    with pytest.raises(ValueError, match=r"'val\.jsn' is neither a label in the data nor a file"):
        select_classes(examples, exclude=["val.jsn"])
    with pytest.raises(ValueError, match="none of the data's 3 classes is left"):
        select_classes(examples, "third", "third")


def test_encoding():
    sentences = Vocabulary(["paris", "is"]).encode(
        [Example(("Paris", "is", "a", "big", "city"), ""), Example(("is",) * 50, "")]
    )
    assert sentences.words.shape == (2, 40)
    assert sentences.words[0, :3].tolist() == [1, 2, 0]
    assert sentences.mask.sum(1).tolist() == [5, 40]
    assert unknown_share(sentences) == pytest.approx(3 / 45)


@settings(max_examples=300)
@given(st.lists(st.integers(0, 29), min_size=4, max_size=4), st.integers(2, 32))
def test_cutting_keeps_both_entities(ends, length):
    head, tail = ((min(pair), max(pair) + 1) for pair in (ends[:2], ends[2:]))
    whole = Example(tuple(map(str, range(30))), "", head, tail)
    cut = whole.cut(length)
    assert len(cut.tokens) == min(length, 30)
    assert (cut.tokens[cut.head[0]], cut.tokens[cut.tail[0]]) == (str(head[0]), str(tail[0]))
    if len({*range(*head), *range(*tail)}) <= length:
        assert [cut.tokens[slice(*s)] for s in (cut.head, cut.tail)] == [whole.tokens[slice(*s)] for s in (head, tail)]


def test_the_real_files(shared):
    data = shared / "data"
    pooled = read_examples(*(data / "fewrel_80x500" / f"{part}.txt" for part in ("train", "dev", "test")))
    training = select_classes(pooled, exclude=data / "fewrel/val_wiki.json")
    assert (len(pooled), len(training), len({example.label for example in training})) == (40_000, 32_000, 64)
    wiki = {(e.label, e.tokens) for e in read_examples(data / "fewrel/val_wiki.json")}
    assert sum((e.label, e.tokens) in wiki for e in pooled) == 8000
    for name, count in [("pubmed", 1000), ("semeval", 8851), ("nyt", 2500)]:
        assert Vocabulary([]).encode(read_examples(data / f"fewrel/val_{name}.json")).words.shape == (count, 40)
