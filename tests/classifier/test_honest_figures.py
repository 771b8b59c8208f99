"""Held out means never seen, and a figure never outlives what it measured."""

import json

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastproto import FewShotClassifier
from fastproto.cli import main
from fastproto.data import Embedded, example_of
from fastproto.episodes import evaluate_classifier
from fastproto.scoring.copies import copy_radius, groups_of, near_copies
from fastproto.scoring.folds import covering_folds, folds
from fastproto.scoring.identity import UNKNOWN, identities_of
from tests.support.paths import STORED

CENTRES = np.random.default_rng(0).normal(size=(12, 24))
ENCODER = str(STORED / "classifiers/pretrained/encoder")
NAMES = ["card", "hotel", "music"]
TEXTS = [f"{word} {name}" for name in NAMES for word in ("my", "new", "lost", "late", "where", "help")]
LABELS = [name for name in NAMES for _ in range(6)]


def rows(each, seed=1, classes=range(12)):
    y = np.repeat(classes, each)
    return CENTRES[y] + 1.6 * np.random.default_rng(seed).normal(size=(len(y), 24)), y


def examples_of(X, y):
    return [Embedded(x, label) for x, label in zip(np.float32(X), y.tolist(), strict=True)]


def groups_among(vectors, classes):
    vectors, classes = torch.tensor(vectors).float(), torch.tensor(classes)
    pairs = near_copies(vectors, classes, copy_radius(vectors, classes))
    return groups_of(np.arange(1, len(classes) + 1), pairs)


@pytest.mark.parametrize(
    ("first", "second", "are_alike"),
    [
        ("Where's my card?", " where s  MY card", True),
        ("e-mail", "Ｅmail!", True),
        ("great 👍", "great 👎", False),
        (":)", ":(", False),
        ("किला", "कील", False),
        ("<e1>Ann</e1> met <e2>Bob</e2>.", "<e1>ann</e1> met <e2>bob</e2>", True),
        ("<e1>Ann</e1> met <e2>Bob</e2>", "<e2>Ann</e2> met <e1>Bob</e1>", False),
        ("<e1>Ann</e1> Ann <e2>Bob</e2>", "Ann <e1>Ann</e1> <e2>Bob</e2>", False),
    ],
)
def test_what_the_loose_identity_ignores(first, second, are_alike):
    exact, loose = identities_of([example_of(first), example_of(second)])
    assert exact[0] != exact[1]
    assert (loose[0] == loose[1]) == are_alike


def test_a_vectors_identity_ignores_its_caption_its_dtype_and_the_sign_of_zero():
    vectors = [np.float32([0, 1]), np.float64([-0.0, 1]), np.float32([1, 0])]
    exact, _ = identities_of([Embedded(x, "a", text) for x, text in zip(vectors, "aba", strict=True)])
    assert exact[0] == exact[1] != exact[2]


@pytest.mark.parametrize("values", [(-1, 1), (0, 1)])
def test_vectors_of_bits_all_have_identities_of_their_own(values):
    vectors = np.float32(values)[np.arange(1 << 16)[:, None] >> np.arange(16) & 1]
    exact, _ = identities_of(list(map(Embedded, vectors)))
    assert len(np.unique(exact[exact != UNKNOWN])) == len(vectors)


@pytest.mark.parametrize("seed", range(20))
def test_no_fold_parts_a_group_or_empties_a_class(seed):
    rng = np.random.default_rng(seed)
    classes = torch.tensor(np.r_[np.arange(8), rng.integers(8, size=12)])
    groups = groups_of(rng.integers(1, 12, size=20), torch.tensor(rng.integers(20, size=(2, 2))))
    for fold in [*folds(classes, 100, groups), *covering_folds(classes, groups)]:
        assert not torch.isin(groups[fold.held_out], groups[fold.kept]).any()
        assert len(classes[fold.kept].unique()) == 8


def test_rows_drawn_with_replacement_give_what_the_distinct_ones_give():
    X, y = rows(10)
    drawn = np.random.default_rng(0).integers(len(y), size=300)
    distinct = np.unique(drawn)
    found, expected = (FewShotClassifier(false_rejects=0.1).fit(X[i], y[i]).summary() for i in (drawn, distinct))
    assert (found.held_out, found.held_out_accuracy, found.head) == (
        len(distinct),
        expected.held_out_accuracy,
        expected.head,
    )
    assert found.reject_below == pytest.approx(expected.reject_below, abs=1e-3)


@pytest.mark.parametrize(("noise", "origin"), [(1e-5, 0), (0.01, 0), (0.1, 0), (0.01, 1000)])
def test_near_copies_are_held_out_together(noise, origin):
    X, y = rows(100)
    thrice = np.tile(X, (3, 1)) + noise * np.random.default_rng(2).normal(size=(3600, 24)) + origin
    found = FewShotClassifier("proto").fit(thrice, np.tile(y, 3)).summary()
    assert found.held_out == len(y)
    assert found.held_out_accuracy == pytest.approx(
        FewShotClassifier("proto").fit(X, y).summary().held_out_accuracy, abs=0.02
    )


def test_classes_of_nothing_but_near_copies_have_no_accuracy():
    X = np.tile(CENTRES, (4, 1)) + 1e-5 * np.random.default_rng(2).normal(size=(48, 24))
    assert FewShotClassifier().fit(X, np.arange(48) % 12).summary().held_out_accuracy is None


def test_near_copies_are_found_in_a_class_of_many_blocks():
    rng = np.random.default_rng(0)
    X = np.tile(rng.normal(size=(1500, 40)), (2, 1)) + 0.02 * rng.normal(size=(3000, 40))
    assert groups_among(X, np.zeros(3000, int)).tolist() == [*range(1500)] * 2


@pytest.mark.parametrize("features", [1, 2, 3, 8, 64])
@pytest.mark.parametrize(("origin", "apart"), [(0, 1), (1000, 1), (0, 1000)])
def test_distinct_neighbours_stay_apart(features, origin, apart):
    rng, y = np.random.default_rng(0), np.arange(1200) % 3
    X = origin + apart * rng.normal(size=(3, features))[y] + rng.normal(size=(1200, features))
    assert len(groups_among(X, y).unique()) > 0.96 * len(y)


def test_texts_that_differ_in_their_typing_are_held_out_together():
    pytest.importorskip("sentence_transformers")
    retyped = [f"{text.upper()} ?!" for text in TEXTS]
    summary = FewShotClassifier(encoder=ENCODER).fit(TEXTS + retyped + TEXTS, LABELS * 3).summary()
    assert (summary.examples, summary.held_out) == (2 * len(TEXTS), len(TEXTS))


def test_adding_adds_exactly_what_is_new(tmp_path):
    X, y = rows(2)
    FewShotClassifier().fit(X, y).save(tmp_path / "saved")
    classifier = FewShotClassifier.load(tmp_path / "saved")
    classifier.partial_fit([X[0], X[1], X[2] + 1, X[2] + 1], [y[0], 5, y[2], y[2]])
    assert classifier.snapshot().contents.rows[-3:].tolist() == [24, 26, 27]


def test_the_same_sentence_with_other_entities_is_new():
    pytest.importorskip("sentence_transformers")
    old, new = "<e1>my</e1> card <e2>pin</e2>", "my <e1>card</e1> <e2>pin</e2>"
    classifier = FewShotClassifier(encoder=ENCODER).fit([old], ["a"]).partial_fit([old, new], ["a", "a"])
    assert classifier.summary().examples == 2


def test_calibration_leaves_out_examples_and_repeats():
    (X, y), (V, v) = rows(5), rows(10, seed=2)
    expected = FewShotClassifier().fit(X, y).calibrate(V, v, 0.1).summary()
    assert (
        FewShotClassifier().fit(X, y).calibrate(np.r_[X, V, V, X + 1e-3], np.r_[y, v, v, y], 0.1).summary() == expected
    )
    with pytest.raises(ValueError, match="own examples"):
        FewShotClassifier().fit(X, y).calibrate(X, y)


def test_a_test_leaves_out_the_classifiers_own_examples_and_counts_them():
    own, unseen = examples_of(*rows(5)), examples_of(*rows(10, seed=2))
    classifier = FewShotClassifier().fit(*rows(5))
    clean, mixed = evaluate_classifier(unseen, classifier), evaluate_classifier(own + unseen, classifier)
    assert (mixed.accuracy, mixed.left_out, clean.left_out) == (clean.accuracy, 60, 0)
    assert "left out 60 rows" in str(mixed)
    with pytest.raises(ValueError, match="own examples"):
        evaluate_classifier(own, classifier)


@pytest.mark.parametrize("change", [lambda x: x.remove(0), lambda x: x.partial_fit(*rows(5, 3, range(3, 12)))])
def test_a_change_measures_again(change):
    classifier = FewShotClassifier().fit(*rows(10, 1, range(3))).calibrate(*rows(30, 2, range(3)), 0.1)
    assert classifier.partial_fit(*rows(10, 1, range(3))).summary().held_out_from == "given"  # nothing was new
    summary = change(classifier).summary()
    assert (summary.held_out_from, summary.held_out) == ("examples", summary.examples)


def test_a_figure_that_cannot_be_measured_again_is_withheld():
    classifier = FewShotClassifier().fit(*rows(1)).calibrate(*rows(10, 2), 0.1).remove(0)
    summary = classifier.summary()
    assert (summary.held_out_accuracy, summary.held_out, summary.weakest) == (None, 0, [])
    assert "not known since the classifier changed" in str(summary)
    with pytest.raises(ValueError, match="needs labelled rows"):
        classifier.calibrate(false_rejects=0.2)
    assert classifier.calibrate(*rows(10, 2, range(1, 12))).summary().held_out == 110


def test_six_of_six_has_an_interval():
    classifier = FewShotClassifier().fit([[0, 5], [0, 6], [0, 8], [5, 0], [6, 0], [8, 0]], list("aaabbb"))
    assert "100.0% (95% interval 61.0% to 100.0%) on 6 held-out" in str(classifier.summary())


def test_fine_tuning_holds_out_enough_for_the_rate_and_no_copy_of_those_rows():
    pytest.importorskip("sentence_transformers")
    classifier = FewShotClassifier(encoder=ENCODER, finetune=True, false_rejects=0.125)
    assert classifier.fit(TEXTS + [text + "!" for text in TEXTS], LABELS * 2).summary().held_out == 7


@pytest.mark.parametrize("flags", [["--false-rejects", "0.05"], ["--val", "val.jsonl"], ["--val", "rows.jsonl"]])
def test_a_setting_is_refused_before_training(flags, tmp_path, monkeypatch):
    pytest.importorskip("sentence_transformers")
    monkeypatch.chdir(tmp_path)
    for name, pairs in {"rows": zip(TEXTS, LABELS, strict=True), "val": [("rain sun", "weather")]}.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": x, "label": y}) + "\n" for x, y in pairs))
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        assert main(["fit", "rows.jsonl", "--out", "saved", "--encoder", ENCODER, "--finetune", *flags]) == 1
    assert not steps


def test_repeated_rows_of_a_test_do_not_narrow_its_interval():
    classifier = FewShotClassifier().fit(*rows(5))
    queries = examples_of(*rows(2, seed=2))
    once, often = (evaluate_classifier(some, classifier) for some in (queries, queries * 30))
    assert (often.interval, often.scored, often.left_out) == (once.interval, 24, 29 * 24)


def test_examples_with_small_edits_are_neither_tested_nor_calibrated_on():
    X, y = rows(5)
    classifier = FewShotClassifier().fit(X, y)
    directions = np.random.default_rng(3).normal(size=X.shape)
    radius = classifier.snapshot().contents.copy_radius
    edited = X + 0.8 * radius * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    fresh, truth = rows(4, seed=2)
    mixed = np.concatenate([edited, fresh]), np.concatenate([y, truth])
    assert evaluate_classifier(examples_of(*mixed), classifier).left_out == len(X)
    assert classifier.calibrate(*mixed).summary().held_out == len(fresh)


def test_choosing_among_heads_does_not_find_accuracy_in_noise():
    noise = np.random.default_rng(1).normal(size=(40, 20, 32))
    accuracies = [FewShotClassifier().fit(X, np.arange(20) % 2).summary().held_out_accuracy for X in noise]
    assert np.mean(accuracies) < 0.55


def test_labels_that_floats_cannot_tell_apart_are_refused():
    with pytest.raises(ValueError, match="too large to tell apart"):
        FewShotClassifier().fit(np.eye(3), [2**63 + 1, 2**63 + 2, 3])
