import json

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from fastproto.cli import main
from fastproto.episodes import compare, evaluate, train
from fastproto.models import NearestHead
from tests.episodes.test_protocols import DATA, FEATURES, LABELS, SEEN, UNEVEN, UNSEEN, Centred


def test_heads_get_the_paired_interval_of_their_episodes():
    options = UNEVEN | {"episodes": 50}
    heads = ["proto", "bd-cspn", NearestHead, Centred()]
    comparison = compare(DATA, heads, **options)
    assert [group["name"] for group in comparison.groups] == ["proto", "bd-cspn", "NearestHead", "Centred"]
    base, *others = (evaluate(DATA, model=head, **options).episode_accuracies for head in heads)
    for group, accuracies in zip(comparison.groups[1:], others, strict=True):
        low, high = stats.ttest_rel(accuracies, base).confidence_interval()
        assert (group["difference"], group["difference_ci95"]) == pytest.approx(((low + high) / 2, (high - low) / 2))
    assert "3..7-way 1..4-shot, Dirichlet(1.5) queries" in comparison.notes[0]
    assert "seed" not in comparison.markdown()
    assert r"\begin{tabular}{lrrr}" in comparison.latex()


def test_the_rows_are_encoded_once():
    encoder, encoded = nn.Tanh(), []
    encoder.register_forward_hook(lambda _, __, output: encoded.append(len(output)))
    comparison = compare(DATA, {"a": "proto", "b": "cosine", "c": "subspace"}, encoder=encoder, episodes=20)
    assert sum(encoded) == len(FEATURES)
    assert comparison.groups[1]["accuracy"] == evaluate(DATA, model="cosine", encoder=encoder, episodes=20).accuracy


def test_heads_on_a_checkpoint_and_a_run_of_two_seeds():
    two = [train(SEEN, "catt", steps=1, batch=1, way=3, seed=seed, settings={"dim": 8}) for seed in (0, 1)]
    comparison = compare(UNSEEN, {"head": "nearest", "trained": two}, checkpoint=two[0], episodes=30)
    assert comparison.groups[0]["accuracy"] == evaluate(UNSEEN, two[0], model="nearest", episodes=30).accuracy
    head, trained = comparison.markdown().splitlines()[2:4]
    assert "±" in head
    assert "±" not in trained
    assert "needs more seeds" in trained
    assert "train trained on 3 or more" in comparison.notes[-1]


def test_the_head_that_a_checkpoint_holds_keeps_its_weights():
    maps = torch.randn(60, 3, 8), torch.arange(60) % 5
    checkpoint = train(maps, "frn", steps=1, batch=1, way=3)
    checkpoint.model.head.scale.data.neg_()
    found = compare(maps, ["frn", "dn4"], checkpoint=checkpoint, episodes=10).groups[0]["accuracy"]
    assert found == pytest.approx(evaluate(maps, checkpoint, episodes=10).accuracy)
    assert found != pytest.approx(evaluate(maps, model="frn", episodes=10).accuracy)


def test_heads_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", embeddings=FEATURES, labels=LABELS)
    line = "compare data.npz --model proto,cosine --model nearest --model fastproto.models:RidgeHead"
    assert main(f"{line} --shot 1..3 --dirichlet 2 --episodes 20 --json".split()) == 0
    found = json.loads(capsys.readouterr().out)
    expected = compare(DATA, ["proto", "cosine", "nearest", "ridge"], shot=range(1, 4), dirichlet=2, episodes=20)
    assert [group["accuracy"] for group in found["groups"]] == [group["accuracy"] for group in expected.groups]
    assert found["setting"] == expected.setting
    assert main(["compare", "data.npz", "--model", "proto", "--run", "trained=cosine"]) == 1
    assert "no such folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        (["proto", "proto"], {}, "proto is in the list twice"),
        (["proto", "absent"], {}, "model must be one of proto"),
        (["proto", "hatt"], {}, "hatt has to be trained"),
        (["proto", "tim"], {"model": "cosine"}, "the runs name their heads"),
        ({"a": ["tim"], "b": "cosine"}, {}, "the run a lists tim, and there is no such folder"),
    ],
)
def test_bad_heads_are_named(runs, options, message):
    with pytest.raises(ValueError, match=message):
        compare(DATA, runs, **options)


def test_a_function_that_scores_is_told_to_be_a_module():
    with pytest.raises(TypeError, match=r"model is a function.*forward of an nn.Module"):
        evaluate((torch.randn(60, 4), torch.arange(60) % 5), model=lambda support, query: query)
