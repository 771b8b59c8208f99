"""`fastproto check`."""

import math

import pytest
import torch

from fastproto.backends import cpp
from fastproto.cli import main
from fastproto.diagnostics import survey
from fastproto.diagnostics.accuracy import share_of_tolerance
from fastproto.diagnostics.cases import SPECS
from tests.support import emulation

pytestmark = pytest.mark.lengthy


def test_every_op_passes(capsys, monkeypatch):
    assert survey.targets()[0] == ("cpp", "cpu")
    monkeypatch.setattr(survey, "targets", lambda: [("cpp", "cpu")])
    assert main(["check", "--dtypes", "float32"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("fastproto ")
    assert out.count("  pass  ") == len(SPECS)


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
