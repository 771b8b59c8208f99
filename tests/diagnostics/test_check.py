"""`fastproto check`."""

import math

import pytest
import torch

import fastproto
from fastproto.backends import cpp
from fastproto.cli import main
from fastproto.diagnostics import survey
from fastproto.diagnostics.accuracy import share_of_tolerance
from fastproto.diagnostics.cases import SPECS
from fastproto.diagnostics.processes import Task
from tests.support import emulation
from tests.support.backends import python

pytestmark = pytest.mark.lengthy


def test_every_op_passes(capsys, monkeypatch):
    assert survey.targets()[0] == ("cpp", "cpu")
    monkeypatch.setattr(survey, "targets", lambda: [("cpp", "cpu")])
    assert main(["check", "--dtypes", "float32"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("fastproto ")
    assert out.count("  pass  ") == len(SPECS) + 1  # and emd


@pytest.mark.parametrize(("fault", "text"), [("wrong", "in the output at Q="), ("raises", "RuntimeError at Q=7")])
def test_a_faulty_kernel_fails(capsys, monkeypatch, fault, text):
    launch = cpp.launch

    def faulty(kernel, operands):
        launch(kernel, operands)
        if kernel == "instance_scores.forward":
            operands[-1].mul_(1.001)
        elif fault == "raises" and kernel == "weighted_sqdist.forward":
            raise RuntimeError("illegal\naddress")

    monkeypatch.setattr(cpp, "launch", faulty)
    monkeypatch.setattr(survey, "targets", lambda: [("cpp", "cpu")])
    assert main(["check", "--ops", "instance_scores", "weighted_sqdist", "--dtypes", "float32"]) == 1
    out = capsys.readouterr().out
    assert text in out
    assert ("1 passed, 1 failed" if fault == "wrong" else "0 passed, 2 failed") in out


@pytest.mark.kernels
def test_the_extension_is_judged_on_its_own_kernels_alone(monkeypatch):
    emulation.skip_unless_buildable()
    emulation.install(monkeypatch)
    monkeypatch.setattr(survey, "targets", lambda: [("cuda", "cpu")])
    assert [x.result for x in survey.survey(["conv_max_pool", "masked_avg_pool"], ["float64"])] == ["absent"] * 3


@pytest.mark.parametrize(
    ("actual", "exact"),
    [([math.nan], [1]), ([math.inf], [1]), ([1], [math.nan]), ([-math.inf], [math.inf]), ([1e-9], [0])],
)
def test_the_measure_lets_nothing_slip(actual, exact):
    actual, exact = torch.tensor(actual).float(), torch.tensor(exact).double()
    assert share_of_tolerance(actual, exact.float(), exact) == math.inf
    assert share_of_tolerance(exact.float(), exact.float(), exact) == 0


COUNT_BINARIES = """
import triton
from bench import absent_gpu
from fastproto.backends import verdicts
from fastproto.diagnostics import survey
from fastproto.ops.core import trial
from fastproto.settings.names import OPS

absent_gpu.install("sm_90")
absent_gpu.record_launches(compiles=False)
keys = set()
triton.knobs.runtime.jit_cache_hook = lambda *, fn, key, **_: keys.add((fn.module, fn.name, key)) or True
verdicts.card_of = lambda device: "a card"
trial.Comparison._judge = trial.Comparison._judge_outputs = lambda *_: verdicts.PASSED
evaluate = survey.worst.__globals__["evaluate"]
survey.worst = lambda spec, args, eps: (evaluate(spec.op, args), (0, ""))[1]
for task in survey.tasks_of("triton", "cpu", OPS, ["float32", "bfloat16"]):
    row = task.function(*task.args)
    assert row.result == "pass", row
print(len(keys), sum("tf32" in str(key) for key in keys), len(verdicts.stored("a card")))
"""


@pytest.mark.kernels
def test_triton_needs_at_most_100_binaries_with_the_first_use_checks():
    pytest.importorskip("triton")
    done = python("-c", COUNT_BINARIES, TRITON_INTERPRET=None, FASTPROTO_CHECK="on")
    binaries, with_tf32, verdicts = map(int, done.stdout.split())
    assert binaries <= 100
    assert (with_tf32, verdicts) == (4, 2 * (2 * len(SPECS) + 2))


def test_a_forced_torch_is_checked_too():
    with fastproto.use_backend("torch"):
        rows = list(survey.survey(["masked_avg_pool"], ["float32"]))
    assert [(row.backend, row.result) for row in rows if row.device == "cpu"] == [("cpp", "pass"), ("torch", "pass")]


def test_a_row_whose_process_dies_fails_and_the_others_go_on(monkeypatch):
    rows = [survey.Row(op, "triton", "cpu", "float32", "pass", "") for op in ("dies", "lives")]
    tasks = [Task(abs, rows[0][:4]), Task(survey.Row, rows[1])]
    monkeypatch.setattr(survey, "targets", lambda: [("triton", "cpu")])
    monkeypatch.setattr(survey, "tasks_of", lambda *_: tasks)
    failed = rows[0]._replace(result="FAIL", detail="its process ended with status 1")
    assert sorted(survey.survey([], [])) == [failed, rows[1]]
