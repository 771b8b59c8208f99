import copy

import pytest
import torch

from fastproto.data import Example, Vocabulary, WordVectors, synthetic_sample
from fastproto.episodes import EpisodeSampler, TrainingConfig, evaluate, train
from fastproto.episodes.training import RECIPES
from fastproto.models import MODELS
from tests.support.backends import python

TRAIN, TEST = synthetic_sample(per_class=20)
QUICK = {"steps": 3, "batch": 2, "way": 3, "shot": 2, "queries": 2, "settings": {"dim": 16}}


@pytest.mark.lengthy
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


def test_an_accuracy_on_the_training_classes_says_so(capsys):
    checkpoint = train(TRAIN[::2], **QUICK, val=TRAIN, val_episodes=1, progress=True)
    assert "on 10 queries; the model was trained on 30 of these 30 classes (5-way" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="trained on 30 of these 30 classes"):
        report = evaluate(TRAIN, checkpoint, episodes=1)
    assert "trained on 30 of these 30 classes" in str(report).splitlines()[0]


def test_a_model_that_cannot_run_the_validation_episodes_is_refused_before_a_step():
    class ThreeWay(torch.nn.Module):
        def forward(self, support, query, support_mask=None):
            steps.append(self.training)
            return (query @ support.mean(-2).T)[:, :3]

    steps = []
    with pytest.raises(ValueError, match="a logit for each query and class"):
        train(TRAIN, ThreeWay(), **QUICK, val=TEST)
    assert not any(steps)


def test_a_run_that_diverges_stops_and_saves_nothing(tmp_path):
    with pytest.raises(ValueError, match=r"the loss became \w+ at step"):
        train(TRAIN, "proto", **{**QUICK, "steps": 50}, learning_rate=9e4, max_grad_norm=0, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "learning_rate": 0.5, "max_grad_norm": 0.2}], ids=str)
def test_it_equals_a_plain_loop_with_the_published_recipe(options):
    """In float64, where even the default weight decay shows."""
    settings = {"weight_decay": 1e-5, "learning_rate": 0.1, "max_grad_norm": 10} | options
    vocabulary = Vocabulary.from_examples(TRAIN)
    trained = MODELS["hatt"](vocabulary, feature_attention=False, dim=8).double()
    model = copy.deepcopy(trained)
    history = train(TRAIN, trained, steps=6, way=3, shot=2, noise=0.3, seed=5, val_every=2, **options).training[
        "history"
    ]
    sampler, sentences = EpisodeSampler([x.label for x in TRAIN], 3, 2, 5, 0.3, 5), vocabulary.encode(TRAIN)
    losses = []
    for step, factor in enumerate([1, 1, 0.1, 0.1, 0.01, 0.01]):
        support, query, labels = sampler.sample(4, 4 * step)
        loss, _ = model.loss(sentences.select(support), sentences.select(query), labels)
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings["max_grad_norm"])
        rate = factor * settings["learning_rate"]
        torch.optim.SGD(model.parameters(), rate, weight_decay=settings["weight_decay"]).step()
        losses.append(loss.item())
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=3e-7)
    assert [entry["loss"] for entry in history] == pytest.approx(
        [sum(losses[i : i + 2]) / 2 for i in (0, 2, 4)], rel=1e-5
    )
    assert not trained.training
    assert not trained.encoder.words.sparse


def test_validation_is_evaluation_at_its_own_noise():
    checkpoint = train(TRAIN, "proto", **QUICK | {"steps": 60}, val=TEST, val_noise=0.6, val_episodes=50)
    noisy, clean = (evaluate(TEST, checkpoint, shot=2, queries=2, episodes=50, noise=x).accuracy for x in (0.6, 0))
    assert checkpoint.training["history"][-1]["val_accuracy"] == noisy < clean


def test_a_config_holds_the_same_options():
    by_config = train(TRAIN, "proto", config=TrainingConfig(**QUICK, seed=3), seed=4)
    assert by_config.training == train(TRAIN, "proto", **QUICK, seed=4).training


def test_validation_sees_the_decay_of_words_that_training_has_not_read():
    vocabulary = Vocabulary([*Vocabulary.from_examples(TRAIN).words, "unread"])
    model, seen = MODELS["proto"](vocabulary, dim=8), []
    table = model.encoder.words.weight
    first = table[-1].detach().clone()
    model.encoder.register_forward_hook(
        lambda encoder, *_: None if encoder.training else seen.append(table[-1].clone())
    )
    train(TRAIN, model, steps=2, way=3, weight_decay=1.0, val=TEST, val_episodes=1)
    torch.testing.assert_close(seen[-1], 0.9**2 * first)


def test_mlman_freezes_given_word_vectors_and_learns_random_ones():
    vectors = WordVectors(Vocabulary(["the", "a"]), torch.eye(3))
    assert torch.equal(train(TRAIN, "mlman", vectors=vectors, **QUICK).model.encoder.words.weight, torch.eye(3))
    assert train(TRAIN, "mlman", **QUICK).model.encoder.words.weight.requires_grad


@pytest.mark.lengthy
def test_a_run_does_not_import_pytorchs_compiler(tmp_path):
    program = "import sys, fastproto; seen, _ = fastproto.data.synthetic_sample(); "
    program += f"fastproto.episodes.train(seen, steps=2, save_every=1, out={str(tmp_path)!r}); "
    assert python("-c", program + "print('torch._dynamo' in sys.modules)").stdout == "False\n"
