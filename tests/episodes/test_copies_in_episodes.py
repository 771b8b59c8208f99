"""No query is among its own shots, in evaluation, validation or an audit; and no interval is without width."""

import json
import re

import numpy as np
import pytest
from scipy import special

from fastproto.data import Embedded, example_of, synthetic_sample
from fastproto.data.reading import as_examples
from fastproto.episodes import audit, evaluate, explain, save_episodes, train
from fastproto.episodes.distinct import distinct_places
from fastproto.episodes.evaluation.sweep import table

SEEN, UNSEEN = synthetic_sample(per_class=12)
QUICK = {"steps": 1, "batch": 1, "way": 3, "shot": 2, "queries": 2, "settings": {"dim": 8}, "val_episodes": 20}


def clusters(per_class=20, features=32, noise=2.0, seed=0):
    centres = np.random.default_rng(0).normal(size=(6, features))
    rng = np.random.default_rng(seed + 1)
    return [
        Embedded(np.float32(centres[label] + noise * rng.normal(size=features)), "abcdef"[label])
        for label in np.repeat(np.arange(6), per_class)
    ]


def moved(rows, by):
    rng = np.random.default_rng(9)
    return [row._replace(vector=np.float32(row.vector + by * rng.normal(size=len(row.vector)))) for row in rows]


ROWS = clusters()


@pytest.mark.parametrize("by", [0, 1e-6, 0.05])
def test_repeated_rows_give_the_accuracy_of_the_distinct_ones(by):
    expected = evaluate(ROWS, episodes=40)
    found = evaluate([*ROWS, *moved(ROWS * 2, by)], episodes=40)
    assert expected.accuracy < 0.9
    assert (found.accuracy, found.sentences, found.left_out) == (expected.accuracy, len(ROWS), 2 * len(ROWS))


@pytest.mark.parametrize("features", [1, 2, 8, 64])
def test_a_file_without_copies_keeps_every_row(features):
    assert distinct_places(clusters(600, features)).tolist() == list(range(3600))


def test_classes_that_each_lie_along_a_line_keep_every_row():
    rng = np.random.default_rng(0)
    lines = rng.normal(size=(40, 64))
    rows = [Embedded(np.float32(line * (3 + rng.normal())), str(i)) for i, line in enumerate(lines) for _ in range(12)]
    assert len(distinct_places(rows)) == len(rows)


@pytest.mark.parametrize("kind", ["easy examples", "tight classes", "two scales", "probabilities"])
def test_distinct_rows_that_lie_close_together_all_stay(kind):
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 10
    centres, noise = rng.normal(size=(10, 32))[labels], 1.5 * rng.normal(size=(400, 32))
    is_early = np.arange(400)[:, None] < 200
    features = {
        "easy examples": centres + np.where(is_early, 0.02, 1) * noise,
        "tight classes": centres + np.where(labels[:, None] < 2, 0.05, 1) * noise,
        "two scales": np.where(is_early, 0.01, 1) * (centres + noise),
        "probabilities": special.softmax(20 * np.eye(10)[labels] + 4 * noise[:, :10], 1),
    }[kind]
    assert len(distinct_places(as_examples((features, labels), "examples"))) == 400


def test_any_number_of_rows_that_differ_by_rounding_are_copies(caplog):
    report = evaluate([*ROWS, *moved(ROWS[:3] * 30, 1e-4)], model="proto", episodes=5)
    assert (report.sentences, report.left_out) == (len(ROWS), 90)
    assert [(x.levelname, x.message) for x in caplog.records] == [
        ("WARNING", "left out 90 rows that are copies of other rows")
    ]


def test_case_spacing_and_punctuation_make_no_new_row_but_a_label_does():
    texts = [("Lost card", "a"), ("lost  card!", "a"), ("lost card", "b"), ("new card", "a")]
    assert distinct_places([example_of(*text) for text in texts]).tolist() == [0, 2, 3]


def test_a_query_that_is_in_the_support_is_not_scored():
    queries = clusters(5, seed=1)
    options = {"support": ROWS * 2, "way": "all", "episodes": 3}
    report = evaluate(queries + ROWS, **options)
    assert (report.accuracy, report.left_out) == (evaluate(queries, **options).accuracy, len(ROWS))
    with pytest.raises(ValueError, match="every row is also in support"):
        evaluate(ROWS, **options)


def test_validation_scores_neither_copies_nor_training_rows():
    def accuracy(val):
        return train(SEEN, "proto", val=val, **QUICK).training["history"][0]["val_accuracy"]

    assert accuracy(SEEN + UNSEEN * 3) == accuracy(UNSEEN)
    with pytest.raises(ValueError, match="every row of val is also in the training data"):
        accuracy(SEEN)


def test_saved_and_explained_episodes_are_those_that_are_scored(tmp_path):
    checkpoint = train(SEEN, "proto", **QUICK)
    for name, rows in [("once", UNSEEN), ("twice", UNSEEN * 2)]:
        save_episodes(tmp_path / name, rows, episodes=1)
    assert (tmp_path / "once").read_bytes() == (tmp_path / "twice").read_bytes()
    assert explain(UNSEEN * 2, checkpoint) == explain(UNSEEN, checkpoint)


def test_an_audit_gives_every_copy_the_finding_of_its_original():
    once = {row["row"]: row for row in audit(ROWS).suspects}
    twice = audit([copy for row in ROWS for copy in (row, row)]).suspects
    assert sorted(row["row"] for row in twice) == list(range(1, 2 * len(ROWS) + 1))
    for row in twice:
        original = once[(row["row"] + 1) // 2]
        assert (row["suggested"], row["label_probability"]) == (original["suggested"], original["label_probability"])
        if row["similar_example"]:
            assert ROWS[int(row["similar_example"].removeprefix("row ")) // 2].label == row["suggested"]


@pytest.mark.parametrize("by", [0, 0.01])
def test_an_audit_finds_a_wrong_label_however_often_it_is_repeated(by):
    rows = clusters(noise=0.5)
    wrong = moved([rows[0]._replace(label="b")] * 5, by)
    found = audit(rows + wrong)
    assert sorted((x["row"], x["suggested"], x["duplicate_of"]) for x in found.suspects[:5]) == [
        (row, "a", 1) for row in range(121, 126)
    ]
    assert [x["suggested"] for x in found.suspects[5:]] == [x["label"] for x in found.suspects[5:]]
    assert [(x["rows"], x["labels"]) for x in found.duplicates] == [([1, *range(121, 126)], ["a", "b"])]


@pytest.mark.parametrize("episodes", [1, 2, 2000])
def test_episodes_that_all_score_alike_have_an_interval(episodes):
    report = evaluate(clusters(10, noise=0.3), model="proto", episodes=episodes, top_k=2)
    count = min(60, 25 * episodes)
    assert (report.accuracy, report.scored) == (1, 25 * episodes)
    assert report.interval == report.top_k_interval == pytest.approx([count / (count + 1.96**2), 1])
    assert re.search(rf"100.00% \(95% interval 9?8?\d\.\d\d% to 100.00%\), on {report.scored:,} queries", str(report))
    assert f"100.00 ± {100 * report.ci95:.2f} of {report.scored:,}" in table([report])


def test_a_run_that_validated_on_copies_resumes_on_the_same_rows(tmp_path, monkeypatch):
    """Its best step was chosen on them."""
    options = {"way": 2, "shot": 1, "queries": 1, "steps": 2, "val_episodes": 2, "out": tmp_path / "run"}
    with monkeypatch.context() as patch:
        patch.setattr("fastproto.episodes.training.validation.distinct_places", lambda rows, _: np.arange(len(rows)))
        first = train(ROWS, "hatt", val=ROWS, **options)
    manifest = json.loads((tmp_path / "run/checkpoint.json").read_text())
    assert manifest["training"].pop("val_is_distinct")
    (tmp_path / "run/checkpoint.json").write_text(json.dumps(manifest))
    assert train(ROWS, "hatt", val=ROWS, resume=True, **options).training["history"] == first.training["history"]
