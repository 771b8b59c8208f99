"""Where a file can be read in two ways, reading stops and names the option that decides."""

import csv
import io
import json

import numpy as np
import pytest
import safetensors.numpy

from fastproto.cli import main
from fastproto.data import DataError, read_examples, select_classes
from fastproto.data.formats.options import ColumnNames, ReadOptions
from fastproto.data.reading import as_examples, as_queries, read_with

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXTS = ["my box is late", "I am locked out", "where is the van", "my password fails"]
LABELS = ["shipping", "login", "shipping", "login"]
OTHERS = ["low", "low", "high", "high"]
VECTORS = [[0.5, float(i)] for i in range(4)]
PAIRS = list(zip(TEXTS, LABELS, strict=True))


def pairs(*sources, **options):
    return [(example.text, example.label) for example in read_examples(*sources, **options)]


def texts(source, **options):
    return [example.text for example in read_examples(source, labelled=False, **options)]


@pytest.mark.parametrize(
    "names",
    [
        ("label", "category"),
        ("label", "corrected_label"),
        ("label", "label_text"),
        ("true label", "topic"),
        ("topic", "sentiment"),
        ("team", "country code"),
    ],
)
def test_two_columns_could_be_the_label(table, names):
    source = table(text=TEXTS, **{names[0]: LABELS, names[1]: OTHERS})
    with pytest.raises(DataError, match=f"the label, of '{names[0]}', '{names[1]}'; name it with label_column"):
        read_examples(source)
    assert pairs(source, label_column=names[0]) == PAIRS
    assert texts(source) == TEXTS


def test_a_label_with_gaps_or_few_repeats_does_not_lose_to_another_column(write):
    for teams in (["a", "a", "", "", "b"], ["a", "a", "b", "c", "d"]):
        frame = pd.DataFrame({"text": [*TEXTS, "hello"], "team": teams, "urgency": [*OTHERS, "low"]})
        with pytest.raises(DataError, match="the label, of 'team', 'urgency'"):
            read_examples(write(frame.to_csv(index=False)))


def test_columns_that_cannot_be_the_label_stop_nothing(typed_table):
    extras = {"label_score": [0.25] * 4, "tags": [["a", "b"]] * 4, "category": [None] * 4, "urgency": OTHERS}
    assert pairs(typed_table(text=TEXTS, label=LABELS, **extras)) == PAIRS


@pytest.mark.parametrize("names", [("text", "embedding"), ("caption", "clip")])
@pytest.mark.parametrize("labelled", [True, False])
def test_both_texts_and_vectors(typed_table, names, labelled):
    text, vector = names
    source = typed_table(**{text: TEXTS, vector: VECTORS}, label=LABELS)
    with pytest.raises(DataError, match=f"text_column='{text}' or vector_column='{vector}'"):
        read_examples(source, labelled=labelled)
    assert read_examples(source, labelled=labelled, text_column=text)[0].tokens == ("my", "box", "is", "late")
    examples = read_examples(source, labelled=labelled, vector_column=vector)
    assert [(x.text, x.vector.tolist()) for x in examples] == list(zip(TEXTS, VECTORS, strict=True))


def test_vectors_beside_a_relation_or_in_strings(write):
    row = {"token": ["a", "b"], "h": {"pos": [0, 1]}, "t": {"pos": [1, 2]}, "relation": "r", "embedding": [0.5, 1]}
    path = write(json.dumps([row]))
    with pytest.raises(DataError, match="both texts and vectors"):
        read_examples(path)
    assert read_examples(path, text_column="token")[0].tail == (1, 2)
    assert read_examples(path, vector_column="embedding")[0].text == "a b"
    path = write(pd.DataFrame({"text": TEXTS, "embedding": VECTORS, "label": LABELS}).to_csv())
    with pytest.raises(DataError, match="both texts and vectors, and those of 'embedding' are strings"):
        read_examples(path)
    assert pairs(path, text_column="text") == PAIRS


@pytest.mark.parametrize(
    "names", [("head", "tail"), ("h", "t"), ("E1", "E2"), ("entity_1", "entity_2"), ("subj_start", "obj_start")]
)
def test_entities_that_cannot_be_placed(table, names):
    entities = {names[0]: ["my", "I", "is", "my"], names[1]: ["box", "out", "van", "fails"]}
    source = table(text=TEXTS, **entities, label=LABELS)
    for options in ({}, {"text_column": "text"}, {"labelled": False}):
        with pytest.raises(DataError, match=f"of '{names[0]}', '{names[1]}' cannot be placed.*ignore_entities=True"):
            read_examples(source, **options)
    assert pairs(source, ignore_entities=True) == PAIRS
    tagged = table(text=["<e1>my</e1> <e2>box</e2>"] * 4, **entities, label=LABELS)
    assert read_examples(tagged)[0].tail == (1, 2)


def test_entities_in_other_json(write):
    row = {"tokens": ["a", "b"], "head": {"text": "a"}, "tail": {"text": "b"}}
    for document in ({"born_in": [row]}, [row | {"label": "born_in"}]):
        with pytest.raises(DataError, match="cannot be placed"):
            read_examples(write(json.dumps(document)))
    bare = {"text": "a b", "label": "r"}
    path = write(json.dumps([bare, bare | {"h": {"pos": [0, 1]}, "t": {"pos": [2, 3]}}]))
    with pytest.raises(DataError, match='row 1: "h" must be an object'):
        read_examples(path)
    assert [x.head for x in read_examples(path, ignore_entities=True)] == [None, None]


def test_a_subject_alone_is_no_entity(table):
    assert pairs(table(subject=OTHERS, head=OTHERS, text=TEXTS, label=LABELS)) == PAIRS


def check_case(*sources):
    with pytest.raises(DataError, match=r"'login' and 'Login' \(first in example \d\) differ only in case.*label_case"):
        read_examples(*sources)
    assert [x.label for x in read_examples(*sources, label_case="ignore")] == ["login"] * 3
    assert sorted(x.label for x in read_examples(*sources, label_case="keep")) == ["Login", "login", "login"]


def test_labels_of_a_table_differ_only_in_case(table):
    check_case(table(text=TEXTS[:3], label=["Login", "login", "login"]))


def test_labels_of_other_formats_differ_only_in_case(write, tmp_path):
    np.savez(tmp_path / "a.npz", embeddings=np.eye(3), labels=["login", "Login", "login"])
    check_case(tmp_path / "a.npz")
    check_case(write('{"login": ["a", "b"], "Login": ["c"]}'))
    check_case(write("__label__login a\n__label__Login b\n__label__login c\n"))
    check_case(write("text,label\na,login\nb,login\n", "a.csv"), write("text,label\nc,Login\n", "b.csv"))
    with pytest.raises(ValueError, match="label_case must be keep or ignore"):
        read_examples(tmp_path / "a.npz", label_case="lower")


@pytest.mark.parametrize("slip", ["train.", "\uff54rain"])
def test_other_slips_make_no_class_and_lose_no_row(write, slip):
    with pytest.raises(DataError, match="differ only in how they are typed"):
        read_examples(write(f"text,label\na,train\nb,{slip}\n"))
    assert texts(write(f"text,split\na,train\nb,{slip}\nc,test\n"), split="train") == ["a", "b"]


@pytest.mark.parametrize("first", ["null", '"n/a"'])
def test_a_vector_that_starts_badly_is_named(write, first):
    with pytest.raises(DataError, match="line 1: the vector must be a list of numbers"):
        read_examples(write(f'{{"embedding": [{first}, 1.5], "label": "a"}}\n{{"embedding": [2, 1], "label": "b"}}'))


def test_a_class_to_exclude_in_another_case(write):
    examples = read_examples(pd.DataFrame({"text": TEXTS, "label": LABELS}))
    with pytest.raises(ValueError, match="has 'Login' where the data has 'login'"):
        select_classes(examples, exclude=write("Login\n"))


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", ", "])
@pytest.mark.parametrize("columns", ["id text", "text label", "id text label", "label text", "text"])
@pytest.mark.parametrize("last", [1, 2, 3])
@pytest.mark.parametrize("extra", ["", "hello, "])
def test_stray_quotes_swallow_rows(write, separator, columns, last, extra):
    written = ['"' + TEXTS[0], *TEXTS[1:]]
    written[last] = f'{extra}a screen of 27"'
    cells = {"id": ["101", "102", "103", "104"], "text": written, "label": ["a", "b", "top up", "d"]}
    rows = [columns.split(), *zip(*(cells[name] for name in columns.split()), strict=True)]
    path = write("".join(separator.join(row) + "\n" for row in rows), "a.csv")
    with pytest.raises(DataError, match=f"lines 2 to {last + 2} look like separate rows.*quoting='none'"):
        texts(path)
    assert len(texts(path, quoting="csv")) == 4 - last
    if not extra:
        assert texts(path, quoting="none") == written


def test_stray_quotes_in_two_columns_and_in_yaml(write):
    with pytest.raises(DataError, match="lines 2 to 3 look like separate rows"):
        texts(write('text,size\n"my box,small\na screen,27"\n'))
    with pytest.raises(DataError, match="lines 2 to 4 look like separate rows"):
        texts(write('text\tlabel\n"my box\ta\na row without its label\na screen of 27"\tb\n'))
    with pytest.raises(DataError, match="line 4: a quote here makes one example of several"):
        texts(write('nlu:\n- intent: a\n  examples:\n  - "my box\n  - locked out\n  - a screen of 27"\n'))


@pytest.mark.parametrize("columns", ["id text", "text label", "id text label", "label text"])
@pytest.mark.parametrize(
    "text",
    [
        "Hi,\nmy box is late",
        "Hello, team\nmy box is late\nthanks, Ann",
        "Dear team,\n\nI paid 1,000\nand then, nothing.\n\nRegards,\nAnn",
        "\nWhere is it, please?\n",
        'She said, "late"\nand "lost", too',
    ],
)
def test_a_letter_in_a_cell_is_one_text(write, columns, text):
    cells = {"id": "7", "text": text, "label": "shipping"}
    out = io.StringIO()
    csv.writer(out).writerows([columns.split(), *[[cells[name] for name in columns.split()]] * 2])
    assert texts(write(out.getvalue())) == [text.strip()] * 2


def test_a_greeting_in_one_column_is_no_row(write):
    assert texts(write('text\n"Hi,\nmy box is late"\n', "a.csv")) == ["Hi,\nmy box is late"]


def test_banking77s_cells_of_several_lines_need_no_message(shared, write):
    for name, count in [("train.csv", 10_003), ("test.csv", 3080)]:
        path = shared / "data/banking77" / name
        assert len(read_examples(path)) == count
        assert len(texts(write(pd.read_csv(path)[["text"]].to_csv(index=False), name))) == count


def test_a_column_of_splits(table):
    source = table(text=TEXTS, label=LABELS, split=["train", "train", "val", "test"])
    for labelled in (True, False):
        with pytest.raises(DataError, match="has the splits train, val, test; choose with split"):
            read_examples(source, labelled=labelled)
    assert pairs(source, split="train") == PAIRS[:2]
    assert pairs(source, split="val,test") == PAIRS[2:]
    with pytest.raises(DataError, match="no split 'dev'"):
        read_examples(source, split="test,dev")
    assert len(read_examples(source, label_column="split")) == 4
    assert pairs(table(text=TEXTS, label=LABELS, split=["test"] * 4)) == PAIRS


def test_a_split_far_down_or_inside_a_part(write):
    with pytest.raises(DataError, match="has the splits train, test"):
        read_examples(write("text,label,Split\n" + "a,x,train\n" * 1500 + "b,x,test\n"))
    with pytest.raises(DataError, match="line 1501 has a split, and the first rows have none"):
        read_examples(write('{"text": "a", "label": "x"}\n' * 1500 + '{"text": "b", "label": "x", "split": "test"}'))
    rows = [{"text": split, "label": "x", "split": split} for split in ("train", "test")]
    path = write(json.dumps({"english": rows, "french": rows, "val": [rows[0] | {"split": "dev"}]}))
    with pytest.raises(DataError, match="has the splits train, test"):
        read_examples(path, split="english")
    assert texts(path, split="english,test") == ["test"]
    assert texts(path, split="val") == ["train"]


def test_splits_of_vectors(tmp_path):
    splits = ["train", "test", "train"]
    np.savez(tmp_path / "a.npz", embeddings=np.eye(3), labels=["a", "", "c"], split=splits)
    metadata = {"labels": '["a", "b", "c"]', "split": json.dumps(splits)}
    safetensors.numpy.save_file({"embeddings": np.eye(3)}, tmp_path / "b", metadata)
    for path in (tmp_path / "a.npz", tmp_path / "b"):
        with pytest.raises(DataError, match="has the splits train, test"):
            read_examples(path)
        assert [(x.vector.argmax(), x.label) for x in read_examples(path, split="train")] == [(0, "a"), (2, "c")]
    safetensors.numpy.save_file({"embeddings": np.eye(3)}, tmp_path / "b", metadata | {"split": "train"})
    assert len(read_examples(tmp_path / "b")) == 3


def test_a_named_index_is_a_column():
    frame = pd.DataFrame({"text": TEXTS, "label": LABELS, "urgency": OTHERS})
    for indexed in (frame.set_index("label"), frame.set_index(["text", "label"]), frame.set_index("label", drop=False)):
        assert pairs(indexed) == PAIRS
    assert pairs(frame.set_index("urgency"), text_column=1, label_column=2) == PAIRS
    with pytest.raises(DataError, match="has the splits low, high"):
        read_examples(frame.rename(columns={"urgency": "split"}).set_index("split"))


@pytest.mark.parametrize(
    "layout",
    [
        "| text | label |\n|---|---|\n| {} | {} |\n| {} | {} |\n",
        "text | label\n:-: | -:\n{} | {}\n{} | {}\n",
        " text | label\n------+------\n {} | {}\n {} | {}\n",
        "+------+-------+\n| text | label |\n+======+=======+\n| {} | {} |\n+------+-------+\n| {} | {} |\n+---+---+\n",
        "text,label\n----,-----\n{},{}\n{},{}\n",
        "text\tlabel\n==========\n{}\t{}\n{}\t{}\n",
    ],
)
def test_a_ruler_is_no_row(write, layout):
    path = write(layout.format(*PAIRS[0], *PAIRS[1]), "a.txt")
    assert pairs(path) == PAIRS[:2]
    assert texts(path) == TEXTS[:2]


def test_a_ruler_in_any_table_and_dashes_that_are_data(table):
    assert pairs(table(text=["---", "fine", "---"], label=[":--", "+", "-"])) == [("fine", "+"), ("---", "-")]


def test_a_ruler_under_one_column(write):
    assert texts(write("text\n----\nhello\n---\n", "a.csv")) == ["hello", "---"]


def test_a_short_first_row_is_not_taken_for_a_header(write):
    with pytest.raises(DataError, match="if the row is data, pass header=False"):
        read_examples(write("Hi,greeting\n" + "".join(f"{text},{label}\n" for text, label in PAIRS)))


def test_no_header_for_all_files_does_not_make_a_class_of_a_header(write):
    path = write("Customer wrote,Team\n" + "".join(f"{text},{label}\n" for text, label in PAIRS))
    with pytest.raises(DataError, match=r"line 1 looks like a header.*support_header=False"):
        read_with(ReadOptions(header=False, shared={"header": "support_header"}), path)


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.csv", 'customer "text"\nhello\n', {}, "has one column"),
        ("a.csv", "what is __label__x for\nhello\n", {"labelled": False}, ["what is __label__x for", "hello"]),
        ("a.csv", '{"a": 1} fails\nhello\n', {"labelled": False}, ['{"a": 1} fails', "hello"]),
        ("a.tsv", '1\t"hello"\nbye\n', {}, "nothing shows that|has one column"),
        ("a.jsonl", '"hello, you"\n"bye, you"\n', {"labelled": False}, ["hello, you", "bye, you"]),
        ("a.yml", 'version: "3.1"\nintents:\n- a, b\n', {}, "has no key 'nlu'"),
        ("a.json", "hello, you\nbye, you\n", {}, "not valid JSON"),
        ("a.csv", '[\n{"text": "hello", "label": "a"}\n]', {}, ["hello"]),
        ("a.csv", "__label__a hello\n__label__b bye\n", {}, ["hello", "bye"]),
        ("a.json", "text,label\nhello,a\n", {}, ["hello"]),
    ],
)
def test_the_extension_outweighs_all_but_plain_content(write, name, content, options, expected):
    if isinstance(expected, str):
        with pytest.raises(DataError, match=expected):
            read_examples(write(content, name), **options)
    else:
        assert [x.text for x in read_examples(write(content, name), **options)] == expected


@pytest.mark.parametrize("name", ["nlu.yml", "nlu"])
@pytest.mark.parametrize("start", ["nlu:\n- lookup: town\n  examples: |\n{}", "responses:\n  utter_town:\n{}nlu:\n"])
def test_rasas_intents_may_come_late(write, name, start):
    top = start.format("    - some town\n" * 250)
    path = write(f'version: "3.1"\n{top}- intent: greet\n  examples: |\n    - hello\n', name)
    assert pairs(path) == [("hello", "greet")]


def test_queries_beside_subfolders_are_read(write, tmp_path):
    write("hello", "a.txt")
    write("bye", "march/b.txt")
    assert texts(tmp_path) == ["hello", "bye"]


def test_the_columns_are_told_and_can_be_remembered(table):
    source = table(question=["How can we help?"] * 4, body=TEXTS, label=LABELS, category=OTHERS)
    told = []
    read_with(ReadOptions(text_column="BODY", label_column=3, on_columns=told.append), source)
    assert told == [ColumnNames("body", "label", None)]
    assert [(x.text, x.label) for x in read_with(ReadOptions(remembered=told[0]), source)] == PAIRS
    assert read_with(ReadOptions("question", remembered=told[0]), source)[0].text == "How can we help?"
    assert read_with(ReadOptions(remembered=told[0]), table(text=TEXTS, intent=LABELS))[0].text == TEXTS[0]


def test_remembered_vectors_and_headers(write):
    frame = pd.DataFrame({"text": TEXTS, "clip": VECTORS})
    options = ReadOptions(labelled=False, remembered=ColumnNames("text", None, "clip"))
    assert [x.vector.tolist() for x in read_with(options, frame)] == VECTORS
    assert [x.vector.tolist() for x in as_queries(frame, options.remembered)] == VECTORS
    assert as_examples(frame.assign(label=LABELS), "examples", options.remembered)[0].vector.tolist() == VECTORS[0]
    options = ReadOptions(labelled=False, remembered=ColumnNames("wrote"))
    assert [x.text for x in read_with(options, write("wrote\nhello\n", "a.csv"))] == ["hello"]
    told = []
    read_with(ReadOptions(header=False, on_columns=told.append), write("my box is late,a\nwhere is it,a\n"))
    assert told == [ColumnNames()]


@pytest.mark.parametrize(
    ("content", "flag"),
    [
        ("text,label\na,x\nb,X\n", "--label-case ignore"),
        ('text,label\n"a,x\nb",y\n', "--quoting none"),
        ("text,head,tail,label\na b,a,b,x\n", "--ignore-entities"),
    ],
)
def test_the_command_names_the_flag_and_obeys_it(write, tmp_path, capsys, content, flag):
    command = ["train", str(write(content)), "--out", str(tmp_path / "run"), "--quiet"]
    assert main(command) == 1
    assert flag in capsys.readouterr().err
    assert main([*command, *flag.split()]) == 1
    assert "5 shots" in capsys.readouterr().err  # it was read, and has too few rows
