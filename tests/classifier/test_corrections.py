"""Correcting a label, forgetting a row, and aiming at an accuracy."""

import logging
import re

import numpy as np
import pytest

from fastproto import FewShotClassifier
from fastproto.cli import main
from fastproto.data import Embedded
from fastproto.episodes import evaluate_classifier
from fastproto.scoring.identity import identities_of
from tests.classifier.test_unlabelled import ENCODER, LABELS, POOL, QUERIES, TEXTS, TRUTH, UNLABELLED, X, Y, blobs
from tests.support.paths import STORED


def test_a_known_example_gets_its_new_label(caplog):
    classifier = FewShotClassifier().fit(X, Y)
    with caplog.at_level(logging.INFO, "fastproto"):
        classifier.partial_fit(X[:2], [5, 0])
    assert "changed the label of 1 examples, such as row 1 from 0 to 5" in caplog.text
    expected = FewShotClassifier().fit(X, [5, *Y[1:]])
    assert classifier.summary().examples == len(X)
    np.testing.assert_allclose(classifier.predict_proba(QUERIES), expected.predict_proba(QUERIES), atol=1e-4)


def test_a_text_that_is_given_under_two_labels_keeps_both():
    both = np.concatenate([X, X[:1]]), [*Y, 5]
    classifier = FewShotClassifier().fit(*both)
    assert classifier.partial_fit(*both).summary().examples == len(X) + 1
    assert classifier.partial_fit(X[:1], [5]).snapshot().contents.labels.tolist() == [*Y[1:], 5]


def test_an_old_file_without_digests_is_corrected_and_forgets():
    pytest.importorskip("sentence_transformers")
    classifier = FewShotClassifier.load(STORED / "classifiers/pretrained/1.safetensors", encoder=ENCODER)
    count, text = classifier.summary().examples, "card please chip late hotel my"
    other = FewShotClassifier.load(STORED / "classifiers/pretrained/1.safetensors", encoder=ENCODER)
    assert other.forget([text]).summary().examples == count - 1
    assert classifier.partial_fit([text], ["novel"]).summary().examples == count


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_file_that_forgot_is_the_file_that_never_knew(tmp_path, is_calibrated):
    """All but the count of the rows that it was given. The pool has the example, and a near-copy of it."""
    pool = np.concatenate([UNLABELLED, X[-1:], X[-1:] + 1e-4])
    knew = FewShotClassifier(false_rejects=0.1).fit(X, Y, pool)
    if is_calibrated:
        knew.calibrate(QUERIES, TRUTH)
    knew.save(tmp_path / "knew")
    FewShotClassifier.load(tmp_path / "knew").forget([X[-1], UNLABELLED[0]]).save(tmp_path / "forgot")
    never = FewShotClassifier(false_rejects=0.1).fit(np.concatenate([X[:-1], X[:1]]), [*Y[:-1], 0], UNLABELLED[1:])
    never.save(tmp_path / "never")
    assert (tmp_path / "forgot").read_bytes() == (tmp_path / "never").read_bytes()
    assert identities_of([Embedded(X[-1])]).exact.tobytes() in (tmp_path / "knew").read_bytes()


def test_forgetting_what_is_not_there_or_everything_changes_nothing():
    classifier = FewShotClassifier().fit(X, Y)
    before = classifier.snapshot()
    with pytest.warns(UserWarning, match="2 of the rows to forget, such as row 1, are not in the classifier"):
        classifier.forget(QUERIES[:2])
    with pytest.raises(ValueError, match="every example"):
        classifier.forget(X)
    assert classifier.snapshot() is before


def test_a_tuned_classifier_forgets_only_what_it_was_not_tuned_on():
    pytest.importorskip("sentence_transformers")
    classifier = FewShotClassifier(encoder=ENCODER, finetune=True).fit(TEXTS, LABELS, POOL).remove("parcel")
    before = classifier.predict_proba(POOL)
    for learnt in (TEXTS[0].upper(), TEXTS[-1], POOL[0]):
        with pytest.raises(ValueError, match="such as row 2, so only a new fit"):
            classifier.forget(["rain", learnt])
    classifier.partial_fit(["visa pin chip"], ["card"]).calibrate(["visa", "bed", "song"], ["card", "hotel", "music"])
    np.testing.assert_array_equal(classifier.forget(["Visa, pin, chip"]).predict_proba(POOL), before)


@pytest.mark.parametrize("false_rejects", [None, 0.1])
@pytest.mark.parametrize("target", [0.85, 0.95])
def test_the_answers_are_right_as_often_as_asked(target, false_rejects, tmp_path):
    FewShotClassifier("ridge", false_rejects=false_rejects, target_accuracy=target).fit(*blobs([60] * 8, 5, 0.4)).save(
        tmp_path / "saved"
    )
    classifier = FewShotClassifier.load(tmp_path / "saved")
    queries, truth = blobs([250] * 8, 6, 0.4)
    rows = classifier.classify(queries)
    are_right = [row["label"] == label for row, label in zip(rows, truth, strict=True) if not row["rejected"]]
    assert classifier.score(queries, truth) < target - 0.05
    assert target - 0.015 <= np.mean(are_right) <= target + 0.06
    assert len(are_right) / len(rows) == pytest.approx(classifier.summary().answered, abs=0.06)
    assert f"{classifier.summary().answered:.1%} of in-scope queries will be answered" in str(classifier.summary())
    report = evaluate_classifier(list(map(Embedded, queries, truth.tolist())), classifier)
    assert report.false_rejects == pytest.approx(1 - len(are_right) / len(rows))
    assert not any(row["rejected"] for row in classifier.calibrate(None, None, 0, 0).classify(queries))


def test_too_few_held_out_examples_are_refused_with_the_number_that_will_do():
    with pytest.raises(ValueError, match="needs at least 39 held-out examples, and there are 24"):
        FewShotClassifier(target_accuracy=0.95).fit(X, Y)
    classifier = FewShotClassifier().fit(X, Y)
    assert classifier.calibrate(*blobs([39], 7, 0.05), target_accuracy=0.95).summary().answered == 1
    with pytest.raises(ValueError, match=r"needs about \d+ held-out examples, and there are 40") as caught:
        classifier.calibrate(*blobs([5] * 8, 8, 0.4))
    assert int(re.search(r"about (\d+)", str(caught.value))[1]) > 40
    with pytest.raises(ValueError, match="out of reach"):
        classifier.calibrate(blobs([50], 7, 0.05)[0], [1] * 50)
    with pytest.raises(ValueError, match="target_accuracy must be a share"):
        classifier.calibrate(target_accuracy=95)
    before = classifier.summary()
    assert (before.answered, before.examples) == (1, len(X))
    with pytest.warns(UserWarning, match="the thresholds stay as they were"):  # its own examples cannot show the target
        after = classifier.partial_fit(*blobs([3] * 8, 9, 0.6)).summary()
    assert (after.answered, after.examples, after.least_probability) == (None, len(X) + 24, before.least_probability)


def test_a_removal_that_leaves_too_few_examples_keeps_the_threshold_for_false_rejects():
    examples, labels = blobs([3] * 4, 7, 0.05)
    classifier = FewShotClassifier(false_rejects=0.1).fit(examples, labels)
    threshold = classifier.summary().reject_below
    with pytest.warns(UserWarning, match="the thresholds stay as they were.*needs 9 held-out examples"):
        classifier.remove(2, 3)
    assert classifier.summary().reject_below == threshold
    assert [row["label"] for row in classifier.classify(examples[:6])] == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("aims", ["--val val.npz --false-rejects 0.02", "--false-rejects 0.1 --target-accuracy 0.85"])
def test_a_removal_that_moves_every_logit_is_refused_with_a_way_on(aims, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, (name, counts) in enumerate({"train": [15] * 4, "val": [25] * 4, "first": [60]}.items()):
        vectors, labels = blobs(counts, seed, 0.1)
        np.savez(name, embeddings=vectors, labels=labels)
    assert main(f"fit train.npz --out saved --model whitened {aims}".split()) == 0
    before = (tmp_path / "saved").read_bytes()
    assert main(["fit", "--out", "saved", "--remove", "1", "2", "3"]) == 1
    assert "nothing was changed, since the old thresholds would reject" in capsys.readouterr().err
    assert (tmp_path / "saved").read_bytes() == before

    for way_on in ("--val first.npz", "--false-rejects 0.1 --target-accuracy 0"):
        (tmp_path / "saved").write_bytes(before)
        assert main(f"fit --out saved --remove 1 2 3 {way_on}".split()) == 0
        rows = FewShotClassifier.load("saved").classify(blobs([200], 9, 0.1)[0])
        assert np.mean([row["rejected"] for row in rows]) < 0.25


def test_a_retyped_text_corrects_its_original():
    pytest.importorskip("sentence_transformers")
    classifier = FewShotClassifier(encoder=ENCODER).fit(TEXTS, LABELS)
    classifier.partial_fit([f"{TEXTS[0].upper()}!"], ["novel"])
    assert classifier.snapshot().contents.labels.tolist() == [*LABELS[1:], "novel"]


def test_a_slip_in_a_label_is_pointed_out(caplog):
    classifier = FewShotClassifier().fit(X[:2], ["billing", "delivery"])
    with caplog.at_level(logging.INFO, "fastproto"):
        classifier.partial_fit(X[2:3], ["biling"])
    assert "'biling' (is it 'billing'?)" in caplog.text


def test_forgetting_names_an_example_that_is_very_like_the_forgotten_one():
    classifier = FewShotClassifier().fit(np.concatenate([X, X[:1] + 1e-3]), [*Y, Y[0]])
    with pytest.warns(UserWarning, match=f"such as row {len(X) + 1}, are very like a forgotten one"):
        classifier.forget(X[:1])


def test_forgetting_never_leaves_a_classifier_that_cannot_answer():
    classifier = FewShotClassifier().fit(X, Y).calibrate(QUERIES, TRUTH, false_rejects=0.01)
    before = classifier.snapshot()
    with pytest.raises(ValueError, match="nothing was forgotten"):
        classifier.forget(X[:1])
    assert classifier.snapshot() is before
    assert classifier.calibrate(false_rejects=0).forget(X[:1]).summary().examples == len(X) - 1


def test_texts_are_not_saved_once_keep_texts_is_off(tmp_path):
    pytest.importorskip("sentence_transformers")
    FewShotClassifier(encoder=ENCODER, keep_texts=True).fit(TEXTS, LABELS).save(tmp_path / "with")
    FewShotClassifier.load(tmp_path / "with").set_params(keep_texts=False).save(tmp_path / "without")
    assert [TEXTS[0].encode() in (tmp_path / name).read_bytes() for name in ("with", "without")] == [True, False]
