"""A night's training is never lost."""

import errno
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from fastproto.cli import main
from fastproto.data import synthetic_sample, write_fewrel
from fastproto.episodes import Checkpoint, evaluate, train
from fastproto.episodes.training.history import HistoryFiles
from fastproto.episodes.training.stepper import Stepper
from fastproto.models import MODELS
from tests.support.backends import python
from tests.support.paths import ROOT

TRAIN, TEST = synthetic_sample(per_class=8)
QUICK = {"steps": 9, "batch": 2, "way": 3, "shot": 2, "queries": 2, "settings": {"dim": 16}, "save_every": 4}
VALIDATED = {"val": TEST, "val_every": 3, "val_episodes": 4}


@contextmanager
def stop_at(patch, at, stop):
    """Runs `stop()` at the start of step `at`."""
    step = Stepper.step

    def maybe_stop(self):
        if self.done + 1 == at:
            stop()
        return step(self)

    with patch.context() as inner:
        inner.setattr(Stepper, "step", maybe_stop)
        yield


def stopped(patch, at, stop, model="hatt", **options):
    with stop_at(patch, at, stop):
        train(**{"examples": TRAIN, "model": model} | QUICK | options)


def crash():
    raise SystemError


def assert_same(folder, expected):
    actual = Checkpoint.load(folder)
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert actual.training == expected.training
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == expected.training["history"]
    assert not [*folder.glob("state-*"), *folder.glob(".*")]


@pytest.mark.parametrize(("name", "keep"), [*((name, "last") for name in MODELS), ("proto", "best")])
def test_it_ends_on_the_weights_of_an_unbroken_run(tmp_path, monkeypatch, name, keep):
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # the curve is optional
    options = {**VALIDATED, "keep": keep, "out": tmp_path, "resume": True}
    for at in (3, 8, 9):
        with pytest.raises(SystemError):
            stopped(monkeypatch, at, crash, name, **options)
    train(TRAIN, name, **QUICK, **options)
    assert_same(tmp_path, train(TRAIN, name, **QUICK, **VALIDATED, keep=keep))


def test_the_best_weights_are_kept_and_the_curve_is_drawn(tmp_path):
    options = {**QUICK, **VALIDATED, "val_every": 1, "learning_rate": 3.0}
    best = train(TRAIN, "proto", **options, keep="best", out=tmp_path)
    accuracies = [entry["val_accuracy"] for entry in best.training["history"]]
    assert best.training["weights_step"] == 1 + accuracies.index(max(accuracies)) < 9
    assert evaluate(TEST, tmp_path, shot=2, queries=2, episodes=4).accuracy == max(accuracies)
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_ctrl_c_saves_the_step_that_it_fell_in(tmp_path, monkeypatch):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if threading.current_thread() is not threading.main_thread():
            pytest.skip("signals go to the main thread")
        with pytest.raises(KeyboardInterrupt, match="step 6, and resume=True continues"):
            stopped(monkeypatch, 6, lambda: signal.raise_signal(signal.SIGINT), out=tmp_path)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    with pytest.warns(UserWarning, match="stopped after 6 of 9 steps"):
        evaluate(TEST, tmp_path, shot=2, queries=2, episodes=1)
    train(TRAIN, **QUICK, out=tmp_path, resume=True)
    assert_same(tmp_path, train(TRAIN, **QUICK))


def test_sigterm_saves_the_step_where_ctrl_c_is_ignored(tmp_path, monkeypatch):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals go to the main thread")
    handlers = {signal.SIGINT: signal.SIG_IGN, signal.SIGTERM: signal.default_int_handler}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        with pytest.raises(KeyboardInterrupt, match="step 6, and resume=True continues"):
            stopped(monkeypatch, 6, lambda: signal.raise_signal(signal.SIGTERM), out=tmp_path)
        assert {number: signal.getsignal(number) for number in handlers} == handlers
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def test_a_full_disk_names_the_metrics(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    files = HistoryFiles(tmp_path, replace=False)
    files.log([{"step": 1}])
    monkeypatch.setattr("fastproto.episodes.training.history.json.dumps", full)
    with pytest.raises(OSError, match=r"metrics\.jsonl"):
        files.log([{"step": 1}, {"step": 2}])


@pytest.mark.parametrize("files_written", range(4))
def test_a_full_disk(tmp_path, monkeypatch, files_written):
    left = iter(range(files_written))

    def sync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"No space left on device; .* step 4, and resume=True"):
        stopped(monkeypatch, 5, lambda: monkeypatch.setattr(os, "fsync", sync), out=tmp_path)
    monkeypatch.undo()
    assert Checkpoint.load(tmp_path).training["steps_done"] == 4
    train(TRAIN, **QUICK, out=tmp_path, resume=True)
    assert_same(tmp_path, train(TRAIN, **QUICK))


@pytest.mark.lengthy
def test_kill_9_while_it_saves_every_step(tmp_path):
    write_fewrel(tmp_path / "data.json", TRAIN)
    options = ["train", tmp_path / "data.json", "--model=proto", "--steps=40", "--batch=1", "--way=3", "--shot=2"]
    options = [*map(str, options), "--val-every=40", "--quiet"]
    killed = [*options, "--save-every=1", "--resume", f"--out={tmp_path / 'killed'}"]
    with subprocess.Popen([sys.executable, "-m", "fastproto", *killed], cwd=ROOT) as child:
        while not (tmp_path / "killed/checkpoint.json").exists() and child.poll() is None:
            time.sleep(0.002)
        child.kill()
    assert Checkpoint.load(tmp_path / "killed").training["steps_done"] < 40
    assert main(killed) == main([*options, f"--out={tmp_path / 'whole'}"]) == 0
    assert_same(tmp_path / "killed", Checkpoint.load(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"resume": False}, FileExistsError, "overwrite=True .* resume=True"),
        ({"overwrite": True}, ValueError, "does not go with overwrite"),
        ({"steps": 12}, ValueError, "with steps 9, not 12"),
        ({"model": "proto"}, ValueError, "with model hatt, not proto"),
        ({"settings": {"dim": 8}}, ValueError, "with dim 16, not 8"),
        ({"examples": TRAIN[::-1]}, ValueError, "on other data"),
    ],
)
def test_another_run_never_takes_its_place_unasked(tmp_path, monkeypatch, change, error, message):
    with pytest.raises(SystemError):
        stopped(monkeypatch, 6, crash, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(error, match=message):
        train(**{"examples": TRAIN, **QUICK, "out": tmp_path, "resume": True, **change})
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_other_validation_data_is_another_run(tmp_path, monkeypatch):
    with pytest.raises(SystemError):
        stopped(monkeypatch, 6, crash, **VALIDATED, out=tmp_path)
    with pytest.raises(ValueError, match="on other data"):
        train(TRAIN, **QUICK, **VALIDATED | {"val": TEST[::-1]}, out=tmp_path, resume=True)


def test_an_unfinished_checkpoint_holds_the_weights_of_its_step(tmp_path, monkeypatch):
    """Also the decay of the words that the last steps have not read."""
    options = {"weight_decay": 1.0, "schedule": lambda sgd, steps: torch.optim.lr_scheduler.ConstantLR(sgd, 1.0)}
    with pytest.raises(SystemError):
        stopped(monkeypatch, 5, crash, **options, out=tmp_path)
    expected = train(TRAIN, **QUICK | options | {"steps": 4}).model.state_dict()
    torch.testing.assert_close(Checkpoint.load(tmp_path).model.state_dict(), expected, rtol=0, atol=0)


def test_a_finished_run_is_not_trained_again(tmp_path, monkeypatch):
    first = train(TRAIN, **QUICK, out=tmp_path)
    stopped(monkeypatch, 1, crash, out=tmp_path, resume=True)
    assert_same(tmp_path, first)


def test_a_users_own_metrics_file_is_spared(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.warns(UserWarning, match="metrics.jsonl exists"):
        train(TRAIN, **QUICK, out=tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


@pytest.mark.parametrize(("at", "message"), [(6, "the loss became nan at step 7"), (8, "the weights became NaN")])
def test_nan_stops_the_run_and_is_never_saved(tmp_path, monkeypatch, at, message):
    step = Stepper.step

    def spoil(self):
        loss = step(self)
        if self.done == at:
            self.model.encoder.conv.bias.data[0] = torch.nan
        return loss

    monkeypatch.setattr(Stepper, "step", spoil)
    with pytest.raises(ValueError, match=f"{message}.* checkpoint of step 4"):
        train(TRAIN, **QUICK, out=tmp_path)
    assert all(x.isfinite().all() for x in Checkpoint.load(tmp_path).model.parameters())


def test_numpy_numbers_are_recorded(tmp_path):
    numbers = {"steps": np.int64(2), "seed": np.int32(1), "noise": np.float32(0.5), "settings": {"dim": np.int64(8)}}
    train(TRAIN, **QUICK | numbers, val_every=np.int64(9), out=tmp_path)
    assert Checkpoint.load(tmp_path).training["val_every"] == 9


@pytest.mark.slow
def test_two_processes_resume_to_the_bit(tmp_path):
    (tmp_path / "run.py").write_text(f"""
import pytest, torch
from pathlib import Path
from tests.episodes.test_resume import *
torch.distributed.init_process_group("gloo")
options = {{"out": Path({str(tmp_path / "out")!r}), "distributed": True}}
with pytest.raises(SystemError):
    stopped(pytest.MonkeyPatch(), 6, crash, **options)
train(TRAIN, **QUICK, **options, resume=True)
assert_same(options["out"], train(TRAIN, **QUICK, distributed=True))
torch.distributed.destroy_process_group()
""")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    python(*launcher, tmp_path / "run.py", PYTHONPATH=".")
    assert Checkpoint.load(tmp_path / "out").training["processes"] == 2
