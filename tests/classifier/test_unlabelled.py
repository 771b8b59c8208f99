"""A classifier learns from unlabelled rows, and its held-out figures stay honest."""

import copy
import dataclasses
import re

import numpy as np
import pytest
import torch
from torch import nn

from fastproto import FewShotClassifier
from fastproto.classifier import fitting, guessing, pool_regression
from fastproto.classifier.pool_regression import PooledSupport, PoolRegression
from fastproto.data import Embedded, example_of
from fastproto.episodes import audit
from fastproto.scoring.folds import Fold
from fastproto.scoring.held_out import Shots
from tests.support.paths import STORED

ENCODER = str(STORED / "classifiers/pretrained/encoder")
NAMES = ["card", "hotel", "music", "parcel"]
TEXTS = [f"{word} {name} {name}" for name in NAMES for word in ("my", "new", "lost", "late")]
LABELS = [name for name in NAMES for _ in range(4)]
POOL = [f"{name} {a} {b}" for name in NAMES for a in ("please", "where", "help") for b in ("rain", "job", "box")]


def blobs(counts, seed, noise=0.3, first=0):
    """So many unit vectors around each of the axes from `first` on, and those axes' numbers."""
    classes = first + np.repeat(np.arange(len(counts)), counts)
    vectors = np.eye(32)[classes] + noise * np.random.default_rng(seed).normal(size=(len(classes), 32))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32), classes


X, Y = blobs([3] * 8, 0)
UNLABELLED, _ = blobs([40] * 8, 1)
QUERIES, TRUTH = blobs([100] * 8, 2)


def fitted(pool, **options):
    return FewShotClassifier(**options).fit(X, Y, unlabelled=pool)


def test_a_note_says_that_the_pool_replaces_the_chosen_head(caplog):
    with caplog.at_level("INFO", "fastproto"):
        summary = FewShotClassifier().fit(X * np.arange(1, 25)[:, None] ** 0.01, Y, unlabelled=UNLABELLED).summary()
    chosen = re.search(r"chose the head ([\w-]+)", caplog.text)[1]
    assert summary.head == "ridge" != chosen
    assert f"the head ridge takes the place of {chosen}" in caplog.text


@pytest.mark.parametrize(
    ("pool", "least_gain"),
    [
        (UNLABELLED, 0.05),
        (blobs([120 // rank for rank in range(1, 9)], 1)[0], 0),
        (np.concatenate([UNLABELLED, blobs([40] * 4, 3, first=8)[0]]), 0.03),
    ],
    ids=["even", "zipf", "strangers"],
)
def test_a_pool_raises_the_accuracy_and_strangers_are_still_caught(pool, least_gain):
    plain, pooled = (fitted(x, model="ridge").calibrate(QUERIES, TRUTH, false_rejects=0.2) for x in (None, pool))
    assert pooled.score(QUERIES, TRUTH) >= plain.score(QUERIES, TRUTH) + least_gain
    strangers, _ = blobs([100] * 4, 4, first=8)
    before, after = (np.mean([row["rejected"] for row in x.classify(strangers)]) for x in (plain, pooled))
    assert after >= before - 0.05


def test_a_large_pool_is_clustered_and_all_of_it_counts(monkeypatch):
    monkeypatch.setattr(pool_regression, "MOST_CELLS", 40)
    clustered = fitted(UNLABELLED)
    assert clustered.prepared().support.size == len(X) + 40
    seeds = clustered.snapshot().contents.pool.vectors[:40]
    assert clustered.score(QUERIES, TRUTH) > fitted(seeds).score(QUERIES, TRUTH) + 0.02


def test_an_answer_depends_on_no_other_query():
    classifier = fitted(UNLABELLED)
    np.testing.assert_allclose(classifier.predict_proba(QUERIES)[:1], classifier.predict_proba(QUERIES[:1]), atol=1e-5)


def test_order_repeats_and_copies_of_the_examples_change_nothing():
    untidy = np.concatenate([X, UNLABELLED[::-1], np.repeat(UNLABELLED[:2], 200, 0), X + 1e-4])
    tidy, other = fitted(UNLABELLED), fitted(untidy)
    np.testing.assert_array_equal(tidy.predict_proba(QUERIES), other.predict_proba(QUERIES))
    assert tidy.summary().held_out_accuracy == other.summary().held_out_accuracy
    assert not fitted(X).summary().uses_unlabelled


def test_a_held_out_example_is_scored_as_if_it_had_never_been_given():
    vectors, classes, pool = map(torch.from_numpy, (X, Y, UNLABELLED))
    fold = Fold(torch.arange(24)[torch.arange(24) % 3 > 0], torch.arange(0, 24, 3))
    held_out = PoolRegression(Shots((vectors,), classes), pool).held_out([fold])
    without = PoolRegression(Shots((vectors[fold.kept],), classes[fold.kept]), pool).solution()
    logits = PooledSupport(without, pool.device).logits((vectors[fold.held_out],))
    torch.testing.assert_close(held_out.true.float(), logits.diagonal(), atol=1e-4, rtol=0)


def test_random_labels_are_held_out_at_chance_although_the_pool_surrounds_each_example():
    vectors, _ = blobs([80], 0, noise=10)
    around = np.repeat(vectors, 4, 0) + 0.07 * np.random.default_rng(1).normal(size=(320, 32))
    summary = FewShotClassifier("ridge").fit(vectors, np.arange(80) % 4, around).summary()
    assert summary.uses_unlabelled and summary.held_out_accuracy < 0.4


def test_a_pool_that_does_clear_harm_is_not_used():
    """The ridge sees only directions, and these classes differ in length."""
    lengths = np.repeat([[1.0], [5.0], [9.0]], 20, 0) + np.random.default_rng(0).normal(size=(60, 1)) / 10
    classifier = FewShotClassifier().fit(lengths, np.arange(60) // 20, lengths + 0.3)
    assert (classifier.summary().uses_unlabelled, classifier.summary().held_out_accuracy) == (False, 1)
    assert "not to learn from the unlabelled rows" in str(classifier.summary())


@pytest.mark.parametrize(("examples", "rows"), [(slice(0, 24, 3), 320), (slice(3), 320), (slice(24), 1)])
def test_one_shot_one_class_and_one_unlabelled_row(examples, rows):
    classifier = FewShotClassifier().fit(X[examples], Y[examples], UNLABELLED[:rows])
    assert classifier.summary().uses_unlabelled
    assert [row["label"] for row in classifier.classify(X[examples])] == Y[examples].tolist()


def test_the_pool_survives_saving_and_changes(tmp_path, monkeypatch):
    FewShotClassifier().fit(X[:20], Y[:20], UNLABELLED[:200]).save(tmp_path / "saved")
    with monkeypatch.context() as patch:
        patch.delattr(PoolRegression, "solution")  # loading solves nothing again
        loaded = FewShotClassifier.load(tmp_path / "saved")
        assert loaded.predict(X[:1]) == 0
    loaded.partial_fit(X[20:], Y[20:]).partial_fit([], [], unlabelled=UNLABELLED[100:])
    for classifier in (loaded, copy.deepcopy(loaded)):
        np.testing.assert_array_equal(classifier.predict_proba(QUERIES), fitted(UNLABELLED).predict_proba(QUERIES))
    assert loaded.summary().unlabelled == len(UNLABELLED)


def test_a_clone_and_a_new_fit_have_no_pool():
    clone = pytest.importorskip("sklearn.base").clone
    classifier = fitted(UNLABELLED, bundle=True)
    assert clone(classifier).bundle
    assert clone(classifier).fit(X, Y).summary().unlabelled == classifier.fit(X, Y).summary().unlabelled == 0


@pytest.mark.parametrize(
    ("pool", "options", "message"),
    [
        (UNLABELLED, {"model": "proto"}, "works with the head ridge"),
        (UNLABELLED[:, :5], {}, "unlabelled has 5 features"),
        (np.full((2, 32), np.nan), {}, r"unlabelled\[0\] holds NaN"),
        (["a text"], {}, "takes ready-made vectors"),
    ],
)
def test_a_bad_pool_is_refused(pool, options, message):
    with pytest.raises(ValueError, match=message):
        fitted(pool, **options)


def test_a_transductive_head_is_refused():
    class Together(nn.Module):
        transductive = True

        def forward(self, support, query, support_mask=None):
            return (query - query.mean(-2, keepdim=True)) @ support.mean(-2).mT

    with pytest.raises(ValueError, match="is transductive"):
        FewShotClassifier(Together()).fit(X, Y)
    with pytest.raises(ValueError, match="is transductive"):
        audit(list(map(Embedded, X, map(str, Y))), model=Together())


def test_descriptions_alone_learn_from_texts_of_which_none_is_kept(tmp_path):
    pytest.importorskip("sentence_transformers")
    classifier = FewShotClassifier(encoder=ENCODER, descriptions={x: f"the {x}" for x in NAMES}, keep_texts=True)
    classifier.fit([], [], [*POOL, "", "CARD please rain!"]).save(tmp_path / "saved")
    assert (classifier.summary().unlabelled, classifier.summary().uses_unlabelled) == (len(POOL), True)
    assert b"please" not in (tmp_path / "saved").read_bytes()


def test_fine_tuning_learns_from_the_pool_and_no_held_out_label_reaches_it(monkeypatch):
    pytest.importorskip("sentence_transformers")
    half_way = []

    class Guesser(guessing.Guesser):
        def encode_again(self, model, shots):
            half_way.append(shots.vectors)
            super().encode_again(model, shots)

    fold = Fold(torch.arange(16)[torch.arange(16) % 4 > 0], torch.arange(0, 16, 4))
    monkeypatch.setattr(fitting, "Guesser", Guesser)
    monkeypatch.setattr(fitting, "spare_examples", lambda *_: fold)
    numbers = np.arange(16) // 4
    shifted = np.where(np.arange(16) % 4, numbers, (numbers + 1) % 4)
    for labels, pool in [(shifted, POOL), (numbers, POOL[::2]), (numbers, POOL)]:
        classifier = FewShotClassifier(encoder=ENCODER, finetune=True).fit(TEXTS, labels, pool)
    assert half_way[0].equal(half_way[2]) and not half_way[1].equal(half_way[2])
    summary = dataclasses.asdict(classifier.summary())
    assert (summary["uses_unlabelled"], summary["held_out_from"], summary["held_out"]) == (True, "tuning", 4)
    now = classifier.encoded(list(map(example_of, POOL))).vectors
    assert torch.cdist(now, classifier.snapshot().contents.pool.vectors).amin(1).max() < 1e-2


def test_feature_maps_count_as_their_means():
    def maps(vectors):
        return np.stack([vectors + 1, vectors - 1], 1)

    classifier = FewShotClassifier("ridge").fit(maps(X), Y, maps(UNLABELLED))
    expected = fitted(UNLABELLED, model="ridge").predict(QUERIES)
    np.testing.assert_array_equal(classifier.predict(maps(QUERIES)), expected)
    with pytest.raises(ValueError, match="X has 5 features"):
        classifier.predict(maps(QUERIES[:, :5]))
