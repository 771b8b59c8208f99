"""Training and evaluation on a second device. `test_second_device.py` runs this file."""

import json
import shutil

import pytest
import torch

from fastproto.data import read_examples, synthetic_sample
from fastproto.episodes import Checkpoint, compare, evaluate, train
from fastproto.episodes.training import optim
from fastproto.models import HEADS, MODELS, HATTHead
from fastproto.models.registry import parameters_of
from tests.episodes.test_resume import crash, stop_at
from tests.support.paths import STORED
from tests.support.stand_in_device import NAME, DeviceModule, active

SEEN, UNSEEN = synthetic_sample(per_class=4)
# The strong decay would show a row of the word table that has missed some.
QUICK = {"steps": 4, "batch": 2, "way": 3, "shot": 2, "queries": 2, "weight_decay": 0.5, "save_every": 2}
QUICK["settings"] = {"dim": 8, "word_dim": 4}
WITH_MOMENTUM = {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9), "weight_decay": 1e-5}
EPISODES = {"shot": 2, "queries": 2, "episodes": 3}
UNTRAINED = [
    name
    for name, head in HEADS.items()
    if "shots" not in parameters_of(head) and not getattr(head, "takes_maps", False)
]


@pytest.fixture(autouse=True)
def with_fused_sgd(monkeypatch):
    monkeypatch.setattr(optim, "_DEVICES_WITH_FUSED_SGD", (NAME,))


@pytest.fixture
def no_dropout(monkeypatch):
    """Each device draws its own masks."""
    monkeypatch.setattr(torch.nn.Dropout, "__init__", lambda self, p, init=torch.nn.Dropout.__init__: init(self, 0.0))


def assert_same_weights(folder, expected, **tolerance):
    tolerance = {"rtol": 1e-4, "atol": 1e-5} | tolerance
    torch.testing.assert_close(Checkpoint.load(folder).model.state_dict(), expected.model.state_dict(), **tolerance)


def test_the_device_is_strict():
    with active() as log:
        x = torch.ones(3, device=NAME)
        with pytest.raises(RuntimeError, match="mixes devices"):
            x + torch.ones(3)
        assert x.double().sum().item() == 3
    assert (log.waits.total(), log.float64.total()) == (1, 2)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_and_evaluates_as_on_the_cpu(name, tmp_path, no_dropout):
    options = QUICK | {"val": UNSEEN, "val_episodes": 2, "max_grad_norm": 0.5}
    expected = train(SEEN, name, **options)
    with active() as log:
        train(SEEN, name, **options, device=NAME, out=tmp_path)
        report = evaluate(UNSEEN, tmp_path, **EPISODES, device=NAME)
    assert_same_weights(tmp_path, expected)
    assert report.accuracy == pytest.approx(evaluate(UNSEEN, expected, **EPISODES).accuracy)
    assert log.calls["_fused_sgd_"] == QUICK["steps"]
    assert not log.float64


@pytest.mark.parametrize("name", MODELS)
def test_more_steps_and_classes_bring_no_more_waits(name):
    waits = []
    for size in (2, 4):
        with active() as log:
            trained = train(SEEN, name, **QUICK | {"steps": size // 2, "way": size}, device=NAME)
            evaluate(UNSEEN, trained, **EPISODES, way=size, device=NAME)
        waits.append(log.waits)
    assert waits[0] == waits[1]


@pytest.mark.parametrize("head", UNTRAINED)
def test_a_head_evaluates_as_on_the_cpu(head, tmp_path):
    train(SEEN, "proto", **QUICK, out=tmp_path)
    with active() as log:
        report = evaluate(UNSEEN, tmp_path, model=head, **EPISODES, device=NAME)
    assert report.accuracy == pytest.approx(evaluate(UNSEEN, tmp_path, model=head, **EPISODES).accuracy)
    assert not log.float64


@torch.no_grad()
def test_a_pruned_search_finds_what_the_cpu_does(monkeypatch):
    monkeypatch.setattr("fastproto.models.heads.attention._WORTH_A_WAIT", 0)
    head = HATTHead(8, 2).eval()
    support, query, mask = torch.randn(100, 2, 8), torch.randn(3, 8), torch.rand(100, 2) < 0.8
    expected = head(support, query, mask).topk(1)
    with active() as log:
        classes = head.to(NAME).prepare(support.to(NAME), mask.to(NAME))
        found = [x.cpu() for x in classes.topk(query.to(NAME))]
    assert classes._bound is not None
    torch.testing.assert_close(found, list(expected))
    assert not log.float64


def stopped_and_resumed(monkeypatch, first, second, **options):
    with active():
        with pytest.raises(SystemError), stop_at(monkeypatch, 3, crash):
            train(SEEN, **options, device=first)
        train(SEEN, **options, device=second, resume=True)


@pytest.mark.parametrize(("first", "second"), [("cpu", NAME), (NAME, "cpu")])
@pytest.mark.parametrize("own", [{}, WITH_MOMENTUM], ids=["default", "momentum"])
def test_a_run_resumes_on_another_kind_of_device(tmp_path, monkeypatch, first, second, own):
    options = QUICK | own | {"model": "proto"}
    stopped_and_resumed(monkeypatch, first, second, **options, out=tmp_path)
    assert_same_weights(tmp_path, train(SEEN, **options))


def test_a_run_resumes_on_its_own_device_to_the_bit(tmp_path, monkeypatch):
    stopped_and_resumed(monkeypatch, NAME, NAME, **QUICK, out=tmp_path / "resumed")
    with active():
        train(SEEN, **QUICK, device=NAME, out=tmp_path / "unbroken")
    assert_same_weights(tmp_path / "resumed", Checkpoint.load(tmp_path / "unbroken"), rtol=0, atol=0)


def test_the_generator_of_another_kind_of_device_is_left_out(tmp_path, monkeypatch, no_dropout):
    """A CUDA generator's state has 16 bytes, which this device would refuse."""
    with monkeypatch.context() as as_cuda:
        as_cuda.setattr(DeviceModule, "get_rng_state", lambda *_: torch.zeros(16, dtype=torch.uint8))
        as_cuda.setattr(DeviceModule, "set_rng_state", lambda *_: None)
        with active(), pytest.raises(SystemError), stop_at(monkeypatch, 3, crash):
            train(SEEN, **QUICK, device=NAME, out=tmp_path)
    with active():
        train(SEEN, **QUICK, device=NAME, out=tmp_path, resume=True)
    assert_same_weights(tmp_path, train(SEEN, **QUICK))


def test_stored_runs_resume_on_the_device(tmp_path):
    seen, unseen = (read_examples(STORED / "c751d23" / name) for name in ("seen.json", "unseen.json"))
    first = shutil.copytree(STORED / "c751d23/unfinished", tmp_path / "format 1")
    settings = {"dim": 4, "word_dim": 3, "position_dim": 1, "max_length": 16, "feature_attention": False}
    options = {"steps": 9, "batch": 2, "way": 3, "shot": 2, "queries": 2, "val_every": 3, "val_episodes": 4}
    with active():
        train(seen, **options, settings=settings, val=unseen, out=first, resume=True, device=NAME)
    assert_same_weights(first, Checkpoint.load(STORED / "c751d23/finished"))

    third = shutil.copytree(STORED / "checkpoints/3/hapn", tmp_path / "format 3")
    options = json.loads((third / "options.json").read_text())
    losses = options.pop("losses")
    with active():
        history = train(seen, "hapn", **options, out=third, resume=True, device=NAME).training["history"]
    assert [entry["loss"] for entry in history] == pytest.approx(losses, rel=1e-4)


def test_uneven_episodes_train_and_compare_as_on_the_cpu(no_dropout):
    uneven = {"way": range(2, 5), "shot": range(1, 3), "queries": 1, "dirichlet": 2, "na_rate": 0.2}
    heads = ["proto", "logistic", "bd-cspn", "tim"]
    accuracies = []
    with active():
        for device in ("cpu", NAME):
            trained = train(SEEN, "hatt", **QUICK | uneven, device=device)
            comparison = compare(UNSEEN, heads, checkpoint=trained, **uneven, episodes=6, device=device)
            accuracies.append([group["accuracy"] for group in comparison.groups])
    assert accuracies[1] == pytest.approx(accuracies[0])
