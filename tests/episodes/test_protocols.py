"""Every head gets the episodes that it needs, under each protocol, in evaluation and in training."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

from fastproto.cli import main
from fastproto.data import synthetic_sample
from fastproto.data.examples import ImageFile
from fastproto.episodes import EpisodeSampler, evaluate, explain, predict_episodes, save_episodes, train
from fastproto.episodes.forms import NO_CLASS
from fastproto.models import HEADS, MODELS, Head, Model, ProtoHead, ProtoNet, VectorEncoder, WhitenedHead
from fastproto.models.heads import prepared
from fastproto.models.transduction import is_transductive
from tests.support.backends import python


def clusters(classes, rows, dim, spread=0.8):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(classes).repeat_interleave(rows)
    centres = spread * torch.randn(classes, dim, generator=generator)
    return centres[labels] + torch.randn(len(labels), dim, generator=generator), labels


DATA = FEATURES, LABELS = clusters(10, 40, 8)
UNEVEN = {"way": range(3, 8), "shot": range(1, 5), "queries": 4, "dirichlet": 1.5}
SEEN, UNSEEN = synthetic_sample(per_class=12)


class Centred(nn.Module):
    """Transductive, without saying so."""

    def forward(self, support, query, support_mask=None):
        means = support.sum(1) / (support.shape[1] if support_mask is None else support_mask.sum(1, keepdim=True))
        return -torch.cdist(query - query.mean(0), means - means.mean(0))


class DeclaredCentred(Centred):
    transductive = True


class ByPosition(Head):
    """Right whenever the queries come class by class."""

    def forward(self, support, query, support_mask=None):
        return 10 * one_hot(torch.arange(len(query)) * len(support) // len(query)) + 0 * query.sum()


class Undeclared(ProtoHead):
    def forward(self, support, query, support_mask=None):
        return super().forward(support, query, support_mask)


def one_by_one(head, features, sampler, count):
    """Each episode's logits and labels, with its padding cut off."""
    for number in range(count):
        support, query, labels, *masks = (x[0] for x in sampler.sample(1, number))
        mask = None
        if masks:
            mask, is_query = masks
            support, mask, query, labels = support[mask.any(1)], mask[mask.any(1)], query[is_query], labels[is_query]
        shots = features[support] if mask is None else features[support] * mask.unsqueeze(-1)
        yield head(shots, features[query], mask), labels


def accuracies(*arguments):
    return [(logits.argmax(1) == labels).double().mean().item() for logits, labels in one_by_one(*arguments)]


def test_who_declares_independent_queries():
    class Renamed(ProtoHead):
        pass

    class Both(Renamed, Undeclared):
        pass

    class OwnForward(ProtoNet):
        def forward(self, support, query, support_mask=None): ...

    class StillTransductive(DeclaredCentred):
        def forward(self, support, query, support_mask=None): ...

    swapped = MODELS["hatt"](10)
    swapped.head = Centred()
    assert all(is_transductive(x) is False for x in [Renamed(), WhitenedHead(), *(x(10) for x in MODELS.values())])
    assert all(
        is_transductive(x) is None for x in [Undeclared(), Both(), WhitenedHead(Centred()), OwnForward(9), swapped]
    )
    assert all(map(is_transductive, [StillTransductive(), Model(VectorEncoder(8), WhitenedHead(DeclaredCentred()))]))


def test_a_large_episode_is_not_split():
    features, labels = clusters(160, 16, 640, 0.45)
    expected = accuracies(Centred(), features, EpisodeSampler(labels, 160, 1, 15), 2)
    report = evaluate((features, labels), model=Centred(), way=160, shot=1, queries=15, episodes=2)
    assert report.episode_accuracies == pytest.approx(expected, abs=0.001)


def test_topk_does_not_split_the_queries_of_a_transductive_head(monkeypatch):
    monkeypatch.setattr(prepared, "_NUMBERS_AT_ONCE", 1)
    support, query = FEATURES[:12].view(4, 3, 8), FEATURES[::20]
    logits, _ = Model(VectorEncoder(8), DeclaredCentred()).prepare(support).topk(query)
    torch.testing.assert_close(logits[:, 0], Centred()(support, query).amax(1))


@pytest.mark.parametrize("options", [{}, {"way": "all", "support": (FEATURES[::4] + 1, LABELS[::4])}])
def test_a_head_that_reads_only_position_scores_chance(options):
    report = evaluate(DATA, model=ByPosition(), episodes=100, **options)
    assert report.accuracy == pytest.approx(1 / report.way, abs=0.03)


def test_and_gains_nothing_in_training_or_on_a_page():
    checkpoint = train(
        DATA, Model(nn.Linear(8, 8), ByPosition()), val=clusters(6, 20, 8, 2), way=5, steps=5, val_episodes=50
    )
    (entry,) = checkpoint.training["history"]
    assert entry["loss"] == pytest.approx(8, abs=0.7)
    assert entry["val_accuracy"] == pytest.approx(0.2, abs=0.05)
    head, given = Undeclared(), []
    head.register_forward_hook(lambda _, inputs, __: given.append(inputs[1]))
    explain(DATA, model=head, queries=3)
    (shuffled,) = EpisodeSampler(LABELS, queries=3).batches(1, shuffled=True)
    assert given[0].equal(FEATURES[shuffled.query[0]])


@pytest.mark.parametrize("options", [{"na_rate": 0.2, "noise": 0.2}, {"support": clusters(10, 6, 8)}, UNEVEN])
def test_shuffling_changes_no_figure(options):
    ours, shuffled = (evaluate(DATA, model=head, episodes=60, top_k=2, **options) for head in (ProtoHead, Undeclared))
    for name in ("episode_accuracies", "top_k_accuracy", "per_class"):
        assert getattr(ours, name) == getattr(shuffled, name)


@pytest.mark.parametrize("head", [Centred, *(HEADS[name] for name in ("proto", "whitened", "bd-cspn", "pt-map"))])
@pytest.mark.parametrize("setting", [UNEVEN, {"dirichlet": 2}], ids=["ranges", "dirichlet"])
def test_each_episode_scores_as_it_does_alone(head, setting):
    report = evaluate(DATA, model=head, episodes=30, **setting)
    assert report.episode_accuracies == pytest.approx(
        accuracies(head(), FEATURES, EpisodeSampler(LABELS, **setting), 30)
    )
    assert report.accuracy == pytest.approx(np.mean(report.episode_accuracies))


def test_episodes_of_one_way_go_to_the_head_together():
    head, shapes = HEADS["bd-cspn"](), []
    head.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape[:2]))
    evaluate(DATA, model=head, episodes=300, **UNEVEN)
    assert [way for _, way in shapes] == [3, 4, 5, 6, 7]
    assert sum(count for count, _ in shapes) == 300


def test_the_report_of_uneven_episodes():
    setting = UNEVEN | {"na_rate": 0.2, "queries": 25}
    report = evaluate(DATA, episodes=40, top_k=3, **setting)
    episodes = EpisodeSampler(LABELS, **setting).sample(40)
    assert (report.way, report.shot, report.dirichlet, report.top_k) == ("3..7", "1..4", 1.5, 1)
    assert report.scored == episodes.query_mask.sum()
    assert report.na_rate == pytest.approx((episodes.labels[episodes.query_mask] == NO_CLASS).double().mean())
    capped = int((one_hot(episodes.labels.clamp(min=-1) + 1)[..., 1:].sum(1) == 40 - 4).any(1).sum())
    assert capped - 3 <= round(40 * report.dirichlet_capped) <= capped
    assert "3..7-way 1..4-shot, 25 queries a class on average, in Dirichlet(1.5) shares" in str(report)
    assert "of 40 episodes a class had too few rows" in str(report)
    assert json.loads(json.dumps(dataclasses.asdict(report)))["episode_accuracies"] == report.episode_accuracies


def test_vectors_are_not_called_sentences(capsys):
    train(DATA, "hatt", way=3, steps=1, progress=True)
    for text in (capsys.readouterr().err, str(evaluate(DATA, model="proto", episodes=2))):
        assert "10 classes, 400 examples" in text
        assert "sentence" not in text
        assert "word" not in text


def test_a_step_on_uneven_episodes_averages_their_losses():
    model = Model(nn.Linear(8, 8), Centred())
    episodes = one_by_one(Centred(), model.encoder.module(FEATURES), EpisodeSampler(LABELS, **UNEVEN), 6)
    expected = np.mean([cross_entropy(*episode).item() for episode in episodes])
    record = train(DATA, model, steps=1, batch=6, **UNEVEN).training
    assert record["history"][0]["loss"] == pytest.approx(expected, rel=1e-5)
    assert (record["way"], record["shot"], record["dirichlet"]) == ("3..7", "1..4", 1.5)


def test_shuffling_changes_no_loss():
    losses = []
    for head in (ProtoHead(), Undeclared()):
        torch.manual_seed(0)
        checkpoint = train(DATA, Model(nn.Linear(8, 8), head), steps=3, na_rate=0.3, **UNEVEN)
        losses.append(checkpoint.training["history"][0]["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("name", ["hapn", "mlman"])
def test_a_model_of_texts_takes_ranges_and_descriptions(name):
    described = {"descriptions": {x.label: x.as_text() for x in [*SEEN, *UNSEEN]}}
    setting = {"way": range(2, 4), "shot": range(3), "queries": 2, "dirichlet": 1} | described
    checkpoint = train(SEEN, name, steps=2, batch=2, settings={"dim": 8}, **setting)
    report = evaluate(UNSEEN, checkpoint, episodes=6, shortlist=3 if name == "mlman" else None, **setting)
    assert (len(report.episode_accuracies), report.shot) == (6, "0..2")
    assert report.shortlist_recall in (None, 1)


def test_resuming_needs_the_same_ranges(tmp_path):
    options = {"steps": 1, "out": tmp_path, "resume": True} | UNEVEN
    train(DATA, "hatt", **options)
    assert train(DATA, "hatt", **options).training["steps_done"] == 1
    with pytest.raises(ValueError, match=r"trained with way 3\.\.7, not 4\.\.7"):
        train(DATA, "hatt", **options | {"way": range(4, 8)})


def test_what_does_not_go_together(tmp_path):
    path = tmp_path / "episodes.json"
    save_episodes(path, UNSEEN, episodes=1, dirichlet=2)
    for call, message in [
        (lambda: evaluate(DATA, support=DATA, dirichlet=2), "dirichlet does not go with support"),
        (lambda: evaluate(DATA, support=DATA, shot="all", way=range(2, 5)), "way must be a number and not a range"),
        (lambda: evaluate(DATA, support=clusters(10, 6, 8), shot="all", model="tim"), "tim is transductive"),
        (lambda: predict_episodes(path, Model(ProtoNet(9).encoder, DeclaredCentred())), "is transductive"),
        (lambda: save_episodes(path, UNSEEN, shot=range(1, 3)), "shot must be a number and not a range"),
        (lambda: save_episodes(path, DATA), "holds texts, and these are ready-made vectors"),
        (lambda: save_episodes(path, [ImageFile("/a.png", "a", "a.png", (1, 1), bytes(32), bytes(48))]), "are images"),
        (lambda: explain(DATA, way=range(2, 5)), "way must be a number and not a range"),
        (lambda: train(DATA, way=range(1, 5)), "way must be a range of numbers of at least 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", embeddings=FEATURES, labels=LABELS)
    return tmp_path


def test_the_flags(folder, capsys):
    line = "evaluate --way 3..7 --shot 1..4 2 data.npz --queries 4 --dirichlet 1.5 --model proto --episodes 20"
    assert main(f"{line} --json".split()) == 0
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert first["episode_accuracies"] == evaluate(DATA, model="proto", episodes=20, **UNEVEN).episode_accuracies
    assert second["shot"] == 2
    assert main(f"{line} --table".split()) == 0
    assert "3..7-way 1..4-shot |" in capsys.readouterr().out
    assert main(f"{line} --table".replace("--queries 4", "--queries 30").split()) == 0
    assert "episodes a class had too few rows" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["evaluate", "data.npz", "--way", "5..x"])
    assert "--way: must be a whole number, or a range such as 1..10; got '5..x'" in capsys.readouterr().err
    assert main(["evaluate", "data.npz", "--shot", "4..1"]) == 1
    assert "--shot must be a range of numbers of at least 1" in capsys.readouterr().err


@pytest.mark.kernels
def test_two_processes_give_the_figures_of_one(tmp_path):
    (tmp_path / "run.py").write_text("""
import dataclasses
import torch
from fastproto.episodes import compare
from tests.episodes.test_protocols import *

def trained(distributed):
    torch.manual_seed(0)
    model = Model(nn.Linear(8, 8), Centred())
    return train(DATA, model, steps=4, batch=3, na_rate=0.2, distributed=distributed, **UNEVEN).model.state_dict()

torch.distributed.init_process_group("gloo")
options = UNEVEN | {"episodes": 300, "na_rate": 0.2, "noise": 0.1}
for head in (Centred, "tim", None):
    one, two = (evaluate(DATA, model=head, distributed=x, **options) for x in (False, True))
    assert dataclasses.replace(one, seconds=0) == dataclasses.replace(two, seconds=0)
assert compare(DATA, ["proto", "pt-map"], **options) == compare(DATA, ["proto", "pt-map"], distributed=True, **options)
torch.testing.assert_close(trained(False), trained(True))
torch.distributed.destroy_process_group()
print("same")
""")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert python(*launcher, tmp_path / "run.py", PYTHONPATH=".").stdout.count("same") == 2
