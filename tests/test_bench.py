"""The benchmarks compute the right things. Nothing here is timed."""

import json

import pytest
import torch

from bench.suite import WORKLOADS
from tests.accuracy import evaluate
from tests.backends import python


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_baseline_computes_the_op(name):
    workload = WORKLOADS[name]
    args = [x.double() if x.is_floating_point() else x for x in workload.make(**workload.shapes["5-way"])]
    expected, grads = evaluate(workload.fused, args)
    for baseline in (workload.plain, *workload.algebra, *workload.compiled):
        torch.testing.assert_close(evaluate(baseline, args, grads)[0], expected, rtol=1e-5, atol=1e-5)


def test_table_json_and_plot(tmp_path):
    options = ["--ops", "weighted_sqdist", "--sizes", "5-way", "--devices", "cpu", "--visits=1", "--no-compile"]
    done = python(
        "-m", "bench", *options, "--json", tmp_path / "a.json", "--plot", tmp_path / "a.png", PYTEST_XDIST_WORKER=None
    )
    assert done.stdout.count("| weighted_sqdist | 5-way |") == 2
    forward, _ = json.loads((tmp_path / "a.json").read_text())
    assert forward["over_plain"] == forward["plain"]["seconds"] / forward["fastproto"]["seconds"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_gpu_fma_loop_counts_its_work():
    pytest.importorskip("triton")
    from bench.gpu_fma_loop import fma_loop

    assert fma_loop("cuda" if torch.cuda.is_available() else "cpu", programs=2, rounds=1) == 2 * 2 * 1024 * 32
