"""What needs a real encoder: names, descriptions, fine-tuning, and lines of standard input."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

from fastproto import FewShotClassifier
from fastproto.classifier.contents import name_of
from fastproto.classifier.finetuning import SCALE, prototype_loss
from fastproto.data import DataError, read_descriptions, read_examples, select_classes
from fastproto.data.tokenizer import example_of
from fastproto.episodes import evaluate, train
from fastproto.models import PretrainedEncoder
from fastproto.models.encoders.pretrained import DEFAULT_ENCODER
from tests.support.paths import ROOT

pytest.importorskip("sentence_transformers")
TICKETS = read_examples(ROOT / "examples/tickets.csv")
TEXTS = [example.as_text() for example in TICKETS]
LABELS = [example.label for example in TICKETS]


def test_a_name_is_the_label_in_words():
    labels = ["card_arrival", "PlayMusic", "faq/opening-hours", "Größe", "P26", "11-2021", 7]
    assert list(map(name_of, labels)) == ["card arrival", "play music", "faq opening hours", "größe", None, None, None]


def test_names_are_used_and_codes_are_not():
    codes = [f"LABEL_{sorted(set(LABELS)).index(label)}" for label in LABELS]
    assert [FewShotClassifier().fit(TEXTS, y).summary().uses_names for y in (LABELS, codes)] == [True, False]


def test_descriptions_alone_make_classes_that_then_get_examples(tmp_path):
    descriptions = {1: "a question about the weather", 2: "a cooking recipe"}
    FewShotClassifier(descriptions=descriptions).fit([], []).save(tmp_path / "saved")
    classifier = FewShotClassifier.load(tmp_path / "saved")
    assert classifier.summary().zero_shot == [1, 2]
    rain, empty = classifier.classify(["Will it rain?", " "])
    assert (rain["label"], rain["example"], empty["label"]) == (1, descriptions[1], None)
    classifier.partial_fit(["Who won the match?", "How long do I boil an egg?"], [3, 2]).remove(1)
    rows = classifier.classify(["What was the final score?", "How do I bake bread?"])
    assert [(row["label"], row["example"]) for row in rows] == [(3, "row 1"), (2, "row 2")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "label,description\nP26,spouse: who one is married to\nP40,child: one's son or daughter\n"),
        ("a.json", '{"P26": ["spouse", "who one is married to"], "P40": "child: one\'s son or daughter"}'),
    ],
)
def test_files_of_descriptions(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    expected = {"P26": "spouse: who one is married to", "P40": "child: one's son or daughter"}
    assert read_descriptions(tmp_path / name) == expected


def test_a_label_that_is_described_twice(tmp_path):
    (tmp_path / "a.csv").write_text("label,description\na,the first one\na,the second one\n")
    with pytest.raises(DataError, match="describes 'a' twice"):
        read_descriptions(tmp_path / "a.csv")


def test_the_loss_leaves_each_example_out_of_its_own_prototype():
    classes, rows = torch.tensor([0, 0, 1, 1, 1, -1]), torch.tensor([3, 0, 2])
    bank, vectors = torch.randn(6, 4), torch.randn(3, 4, requires_grad=True)
    latest = bank.index_put((rows,), vectors)
    others = [[latest[(classes == n) & (torch.arange(6) != row)].sum(0) for n in (0, 1)] for row in rows]
    logits = [functional.cosine_similarity(x, torch.stack(sums)) for x, sums in zip(vectors, others, strict=True)]
    expected = functional.cross_entropy(SCALE * torch.stack(logits), classes[rows])
    losses = prototype_loss(vectors, rows, bank, classes, 2), expected
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, vectors)] for loss in losses))


@pytest.mark.lengthy
def test_fine_tuning_learns_what_the_encoder_ignores_and_is_saved(tmp_path):
    """The label is the last word, which says little about a sentence's topic."""
    both = [f"{text} {word}" for text in TEXTS for word in ("please", "thanks")]
    texts, queries = both[:36], both[36:]
    frozen, tuned = (FewShotClassifier(finetune=on).fit(texts, [0, 1] * 18) for on in (False, True))
    assert tuned.score(queries, [0, 1] * 6) == 1

    def distance_between_the_classes(classifier):
        vectors = classifier.encoded(list(map(example_of, queries))).vectors
        return (vectors[::2].mean(0) - vectors[1::2].mean(0)).norm()

    assert distance_between_the_classes(tuned) > 1.5 * distance_between_the_classes(frozen)
    tuned.save(tmp_path / "saved")
    loaded = FewShotClassifier.load(tmp_path / "saved")
    np.testing.assert_allclose(loaded.predict_proba(queries), tuned.predict_proba(queries), atol=1e-5)
    summary = loaded.partial_fit(["Do penguins have knees?"], [2]).summary()
    assert (summary.finetuned, summary.held_out_from, summary.classes) == (True, "outdated", 3)


@pytest.mark.slow
def test_the_logit_scale_helps_episodic_fine_tuning(shared, monkeypatch):
    support, test = (read_examples(shared / "data/intent_splits/BANKING77" / part) for part in ("train_10", "valid"))
    classes = sorted({example.label for example in support if "card" in example.label})
    support, test = (select_classes(examples, classes) for examples in (support, test))

    def accuracy():
        options = {"steps": 15, "batch": 1, "way": 12, "shot": 2, "queries": 1, "encoder_learning_rate": 1e-4}
        checkpoint = train(support, "proto", encoder=DEFAULT_ENCODER, finetune=True, **options)
        with pytest.warns(UserWarning, match="was trained on"):
            return evaluate(test, checkpoint, support=support, way="all", shot=10, episodes=1).accuracy

    frozen = evaluate(test, model="proto", support=support, way="all", shot=10, episodes=1).accuracy
    scaled = accuracy()
    monkeypatch.setattr(PretrainedEncoder, "logit_scale", 1.0)
    assert scaled > max(frozen, accuracy()) + 0.01


@pytest.mark.lengthy
def test_each_line_is_answered_before_the_next_is_written(tmp_path):
    FewShotClassifier().fit(TEXTS, LABELS).save(tmp_path / "saved")
    command = [sys.executable, "-m", "fastproto", "predict", "-", "--classifier", tmp_path / "saved"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:

        def answer(line):
            process.stdin.write(line)
            process.stdin.flush()
            return process.stdout.readline().decode()

        assert answer(b"\xef\xbb\xbfI cannot log in\r\n").startswith("row,text,label,score,probability,example")
        assert process.stdout.readline().startswith(b"1,I cannot log in,account,")
        assert answer(b"\n").startswith("2,,,")
        assert answer(b"=my parcel is late\n").startswith("3,'=my parcel is late,delivery,")
        assert answer(b"caf\xe9\n") == ""
        assert b"standard input, line 4" in process.stderr.read()


@pytest.mark.parametrize("content", ["label,description\njobs,\nreturns,\n", "label,description\njobs,A\0b\n"])
def test_a_bad_file_of_descriptions_advises_no_option_that_does_not_exist(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(DataError, match=r"a\.csv.*with the header label,description$") as caught:
        read_descriptions(tmp_path / "a.csv")
    assert "descriptions_" not in str(caught.value)
