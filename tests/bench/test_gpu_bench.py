"""`make gpu` rehearsed on the CPU, and what the benchmarks do with a contender that goes wrong."""

import dataclasses
import json
import os
import tarfile
import time

import pytest
import torch

from bench.gpu import report, sweep, tasks
from bench.gpu.processes import Task, read_records, run_tasks
from fastproto.benchmarks import suite
from fastproto.benchmarks.arena import Arena, Group
from tests.support.backends import python

pytestmark = pytest.mark.kernels

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a rehearsal is for a machine without a GPU")

# Spoils some of one workload's contenders, in the process that `python -m bench` starts.
SPOILER = """
import dataclasses
from fastproto.benchmarks.suite import ALL_WORKLOADS
old = ALL_WORKLOADS["weighted_sqdist"]
ALL_WORKLOADS["weighted_sqdist"] = dataclasses.replace(old, exact=old.plain, {changes})
"""


@pytest.mark.parametrize(
    ("changes", "status", "marks"),
    [
        ("plain=lambda *x: 2 * old.plain(*x), algebra=(lambda *x: 1 / 0,)", 0, [None, "inexact", "failed"]),
        ("fused=lambda *x: 2 * old.fused(*x)", 1, ["inexact", None, None]),
    ],
)
def test_a_bad_contender_is_marked_and_only_our_own_fails_the_run(tmp_path, changes, status, marks):
    (tmp_path / "spoiler.py").write_text(SPOILER.format(changes=changes))
    options = ["--ops", "weighted_sqdist", "--sizes", "5-way", "--devices", "cpu", "--visits=1", "--no-compile"]
    env = {"PYTHONPATH": str(tmp_path), "PYTEST_ADDOPTS": "-p spoiler", "PYTEST_XDIST_WORKER": None}
    done = python("-m", "bench", *options, "--json", tmp_path / "rows.json", check=False, **env)
    assert done.returncode == status, done.stderr
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [[row[kind]["mark"] for kind in ("fastproto", "plain", "algebra")] for row in rows] == [marks] * 2
    assert done.stdout.count("* |") == 2
    assert ("ZeroDivisionError" in done.stdout) == ("failed" in marks)


def test_a_maximum_that_rounding_could_flip_marks_nobody():
    arena = Arena(Group("conv_max_pool", "5-way", "cpu", backward=True))

    def slightly_off(x, *rest):
        return arena.workload.plain(x + 1e-4 * torch.randn_like(x), *rest)

    arena.args[0][:, 5:8] = arena.args[0][:, 1:4]  # two equal windows in every sentence
    assert arena.judge(slightly_off)["mark"] is None


@pytest.mark.parametrize("op", suite.ALL_WORKLOADS)
def test_every_eager_baseline_runs_in_bfloat16(op):
    arena = Arena(Group(op, "5-way", "cpu", backward=True, precision="bfloat16"), {"D": 8})
    assert arena.judge(arena.workload.fused)["mark"] is None
    for baseline in (arena.workload.plain, *arena.workload.algebra):
        assert "error" in arena.judge(baseline)


def test_the_first_parts_faults_are_told_apart(tmp_path, monkeypatch):
    old = suite.ALL_WORKLOADS["attention_pool"]
    run = tasks.Run(tmp_path, "cpu", ("5-way",), ())
    monkeypatch.setitem(suite.ALL_WORKLOADS, old.name, dataclasses.replace(old, plain=lambda *_: 1 / 0))
    tasks.time_op(run, old.name, "float32")
    assert report.own_faults(tmp_path) == []
    assert "plain: ZeroDivisionError" in report.markdown(tmp_path)
    monkeypatch.setitem(suite.ALL_WORKLOADS, old.name, dataclasses.replace(old, fused=lambda *x: -old.fused(*x)))
    tasks.time_op(run, old.name, "float32")
    assert len(report.own_faults(tmp_path)) == 2


def test_a_task_that_crashes_or_hangs_does_not_stop_the_others():
    crash, hang, fine, late = Task(os._exit, ()), Task(time.sleep, ()), Task(abs, ()), Task(float, ())
    assert run_tasks([crash, fine], 3, 1, time.monotonic() + 300) == {crash: "ended with status 3"}
    troubles = run_tasks([hang, late], 300, 1, time.monotonic() + 0.5)
    assert troubles == {hang: "was stopped at the deadline", late: "was not reached before the deadline"}


def test_the_sweep_covers_the_table_of_tiles():
    pytest.importorskip("triton")
    from fastproto.kernels.tiles import TABLE

    assert set(sweep.BENCHMARKS) == set(TABLE)
    assert list(sweep.neighbours({"BLOCK_D": 64, "num_warps": 1})) == [
        {},
        {"BLOCK_D": 32},
        {"BLOCK_D": 128},
        {"num_warps": 2},
    ]


@without_a_gpu
def test_a_rehearsal_leaves_tables_in_one_archive(tmp_path):
    python("-m", "bench.gpu", "--rehearse", "--parts", "first", "--out", tmp_path / "out")
    with tarfile.open(tmp_path / "out.tar.gz") as archive:
        table, log = (archive.extractfile(f"./first.{suffix}").read().decode() for suffix in ("md", "log"))
    assert table.count("| attention_pool ") == 2 + 4
    assert table.count("| proto ") == 2
    assert "Traceback" not in log


@without_a_gpu
@pytest.mark.slow
def test_a_rehearsal_of_the_sweep(tmp_path):
    pytest.importorskip("triton")
    python("-m", "bench.gpu", "--rehearse", "--parts", "sweep", "--out", tmp_path / "out")
    assert (tmp_path / "out/sweep.md").read_text().count("| distances_query_gradient ") == 2
    assert len(read_records(tmp_path / "out/sweep.jsonl")) > 10
