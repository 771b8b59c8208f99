import json

import numpy as np
import pytest
from scipy import stats

from fastproto.cli import main
from fastproto.data import synthetic_sample, write_fewrel
from fastproto.episodes import compare, evaluate, train
from fastproto.episodes.evaluation.intervals import estimate

SEEN, UNSEEN = synthetic_sample(per_class=12)


@pytest.mark.parametrize("seeds", [(3, 3), (5, 3)])
@pytest.mark.parametrize("seed_spread", [0, 0.003, 0.03])
def test_the_interval_covers_95_percent(seeds, seed_spread):
    """Accuracy varies with the episode, the seed, the episode for each model, and the episode for each checkpoint."""
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(1000):
        shared = 0.1 * rng.normal(size=200)
        base, mine = (
            mean
            + shared
            + seed_spread * rng.normal(size=(count, 1))
            + 0.04 * rng.normal(size=200)
            + 0.05 * rng.normal(size=(count, 200))
            for mean, count in zip([0.80, 0.81], seeds, strict=True)
        )
        found = estimate(mine, base), estimate(base)
        covered.append([abs(x.mean - truth) <= x.ci95 for x, truth in zip(found, [0.01, 0.80], strict=True)])
    assert all(0.935 <= share <= 0.99 for share in np.mean(covered, 0))


def test_its_two_limits_are_the_paired_test_and_welchs():
    a, b = np.random.default_rng(0).normal(size=(2, 1, 30))
    low, high = stats.ttest_rel(a[0], b[0]).confidence_interval()
    assert estimate(a, b) == pytest.approx(((low + high) / 2, (high - low) / 2))
    low, high = stats.ttest_ind(a[0, :3], b[0, :4], equal_var=False).confidence_interval()
    assert estimate(a.T[:3].repeat(9, 1), b.T[:4].repeat(9, 1)).ci95 == pytest.approx((high - low) / 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    write_fewrel(folder / "val.json", UNSEEN)
    for name, steps in [("short", 1), ("long", 80)]:
        for seed in range(3):
            options = {"way": 10, "batch": 1, "settings": {"dim": 32}}
            train(SEEN, "proto", steps=steps, seed=seed, out=folder / f"{name}{seed}", **options)
    return folder


def test_training_beats_none_on_the_same_episodes(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    line = "compare val.json --run short=short0,short1,short2 --run long=long0,long1,long2 --episodes 50 --json"
    assert main(line.split()) == 0
    short, long = json.loads(capsys.readouterr().out)["groups"]
    assert short["accuracies"][1] == pytest.approx(evaluate(UNSEEN, "short1", episodes=50).accuracy)
    assert long["difference"] == pytest.approx(long["accuracy"] - short["accuracy"])
    assert long["is_significant"] and long["difference"] > 0


def test_one_seed_is_pointed_out_and_names_stay_text(folder):
    comparison = compare(UNSEEN, {"a_b|<i>": [folder / "long0"], "\\input{x}%": [folder / "long0"]}, episodes=5)
    assert (comparison.groups[1]["difference"], comparison.groups[1]["is_significant"]) == (0, False)
    assert "do not cover the training seed of a_b" in comparison.notes[1]
    assert r"| a\_b\|\<i\> " in comparison.markdown()
    assert r"\textbackslash{}input\{x\}\% & 1 &" in comparison.latex()


def test_one_seed_twice_counts_once(folder):
    comparison = compare(UNSEEN, {"a": [folder / "long0", folder / "short0"], "b": [folder / "long1"]}, episodes=2)
    both = [evaluate(UNSEEN, folder / name, episodes=2).accuracy for name in ("long0", "short0")]
    assert comparison.groups[0]["accuracies"] == [pytest.approx(np.mean(both))]
    assert "do not cover the training seed of a, b" in comparison.notes[1]


@pytest.mark.filterwarnings("ignore:the model was trained on")
def test_the_table_marks_a_run_that_was_trained_on_the_test_classes(folder):
    leaked = train(UNSEEN, "proto", steps=1, way=5, batch=1, settings={"dim": 8})
    comparison = compare(UNSEEN, {"clean": [folder / "long0"], "leaked": [folder / "long1", leaked]}, episodes=2)
    for table in (comparison.markdown(), comparison.latex()):
        (marked,) = [line for line in table.splitlines() if "trained on test classes" in line]
        assert "leaked" in marked
        assert "with 50 queries" in table


def test_episodes_that_all_score_alike_leave_doubt():
    perfect = np.ones((3, 500))
    assert [estimate(perfect, other, 6).ci95 for other in (None, perfect)] == pytest.approx([0.39, 0.39], abs=0.001)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--run a=long0", "at least two runs"),
        ("--run a=long0 --run a=long1", "a name of its own"),
        ("--run a=long0,./long0 --run b=long1", "lists a folder twice"),
        ("--run a=long0 --run b=absent", "absent is not a checkpoint"),
        ("--run a=long0 --run b=long1 --model c=x:Y", "the name of a --run"),
    ],
)
def test_bad_runs_are_named(folder, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(folder)
    assert main(f"compare val.json {flags}".split()) == 1
    assert message in capsys.readouterr().err
