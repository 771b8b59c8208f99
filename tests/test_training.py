import copy

import pytest
import torch

from fastproto.data import Example, Vocabulary, WordVectors, synthetic_sample
from fastproto.episodes import EpisodeSampler, evaluate, train
from fastproto.episodes.optimizer import LazySGD
from fastproto.episodes.training import RECIPES
from fastproto.models import MODELS

TRAIN, TEST = synthetic_sample(per_class=20)
QUICK = {"steps": 3, "batch": 2, "way": 3, "shot": 2, "queries": 2, "settings": {"dim": 16}}


@pytest.mark.parametrize("name", MODELS)
def test_it_learns_classes_that_it_never_saw(name):
    options = {**QUICK, "batch": 1, "way": 5, "settings": {"dim": 64}}
    before, after = (evaluate(TEST, train(TRAIN, name, **{**options, "steps": n}), episodes=40) for n in (1, 400))
    assert before.accuracy < 0.6
    assert after.accuracy > 0.75


def test_clipping_keeps_the_feature_scores_alive():
    """Unclipped, this run takes one wild step and stays at chance."""
    sample, unseen = synthetic_sample()
    assert evaluate(unseen, train(sample, "hatt", steps=200, batch=1, way=10), episodes=20).accuracy > 0.9


@pytest.mark.parametrize("name", MODELS)
def test_the_seed_alone_fixes_the_weights(name):
    state = torch.get_rng_state()
    runs = [{}, {"val": TEST, "val_every": 1, "val_episodes": 2}, {"seed": 1}]
    plain, validated, other = (train(TRAIN, name, **QUICK, **options).model.state_dict() for options in runs)
    torch.testing.assert_close(plain, validated, rtol=0, atol=0)
    assert not torch.equal(plain["encoder.conv.weight"], other["encoder.conv.weight"])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", MODELS)
def test_plain_text_with_given_vectors(name):
    plain = [Example(example.tokens, example.label) for example in TRAIN]
    vectors = WordVectors(Vocabulary(["the", "unused"]), torch.eye(3))
    checkpoint = train(plain, name, vectors=vectors, **QUICK)
    assert checkpoint.model.settings["position_dim"] == 0
    assert checkpoint.model.encoder.words.weight[2].tolist() == pytest.approx([0, 0, 1], abs=1e-4)
    assert 0.5 < evaluate(TEST, checkpoint, episodes=2).unknown_words < 1


def test_lazy_decay_equals_sgd():
    lazy = torch.nn.Sequential(torch.nn.Embedding(9, 3, sparse=True), torch.nn.Linear(3, 1)).double()
    dense = copy.deepcopy(lazy)
    dense[0].sparse, optimizer = False, LazySGD(lazy, lazy[0].weight, weight_decay=0.3, max_norm=2)
    for rate in (0.1, 0.1, 0.05, 0.01, 0.2):
        words = torch.randint(8, (5,))
        optimizer.catch_up(words.unique())
        for model in (lazy, dense):
            model(words).square().sum().backward()
        optimizer.step(rate, words.unique())
        torch.nn.utils.clip_grad_norm_(dense.parameters(), 2)
        torch.optim.SGD(dense.parameters(), rate, weight_decay=0.3).step()
        dense.zero_grad()
    optimizer.catch_up()
    torch.testing.assert_close(lazy.state_dict(), dense.state_dict(), rtol=1e-5, atol=1e-6)


def test_a_shorter_run_scales_its_schedule():
    factors = [RECIPES["hatt"].rate_factor(step, 300) for step in (0, 99, 100, 199, 200, 299)]
    assert factors == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01])
    assert [RECIPES["proto"].rate_factor(step, 30_000) for step in (19_999, 20_000)] == [1, 0.1]


@pytest.mark.parametrize("name", MODELS)
def test_evaluation_equals_episode_by_episode(name, monkeypatch):
    checkpoint = train(TRAIN, name, **QUICK)
    sentences, accuracies = checkpoint.vocabulary.encode(TEST), []
    for support, query, labels in zip(
        *EpisodeSampler([e.label for e in TEST], 4, 3, 2, 0.2, 7).sample(30), strict=True
    ):
        logits = checkpoint.model(sentences.select(support), sentences.select(query))
        accuracies.append((logits.argmax(-1) == labels).double().mean())
    encode, encoded = checkpoint.model.encode, []
    monkeypatch.setattr(checkpoint.model, "encode", lambda x: (encoded.append(len(x.words)), encode(x))[1])
    report = evaluate(TEST, checkpoint, way=4, shot=3, queries=2, episodes=30, noise=0.2, seed=7)
    assert report.accuracy == pytest.approx(torch.stack(accuracies).mean().item())
    assert report.ci95 == pytest.approx(1.96 * torch.stack(accuracies).std().item() / 30**0.5)
    assert sum(encoded) == 1 + len(TEST)  # one more tells their size


def test_overlapping_classes_are_warned_of():
    with pytest.warns(UserWarning, match=r"overlap the validation classes \(30 of 30"):
        checkpoint = train(TRAIN, **QUICK, val=TRAIN, val_episodes=1)
    with pytest.warns(UserWarning, match="trained on 30 of these 30 classes"):
        evaluate(TRAIN, checkpoint, episodes=1)


def test_a_run_that_diverges_stops_and_saves_nothing(tmp_path):
    with pytest.raises(ValueError, match=r"the loss became \w+ at step"):
        train(TRAIN, "proto", **{**QUICK, "steps": 50}, learning_rate=9e4, max_grad_norm=0, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
