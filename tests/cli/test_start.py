"""Help and usage errors come without PyTorch, from names that agree with the library's own tables."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext

import pytest

from fastproto import FewShotClassifier
from fastproto.benchmarks.suite import ALL_WORKLOADS
from fastproto.cli import main
from fastproto.data.formats import FORMATS
from fastproto.diagnostics.cases import SPECS
from fastproto.models import MODELS
from fastproto.settings import names
from tests.support.backends import python


def test_the_names_agree():
    assert list(FORMATS) == names.FORMATS
    assert {spec.name for spec in SPECS} | {"emd"} == set(names.OPS)
    assert set(ALL_WORKLOADS) == set(names.BENCHMARKS)
    assert [MODELS[name].name for name in names.MODELS] == list(names.MODELS)


def test_the_help_of_fit_lists_the_heads_that_a_classifier_takes(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    listed = set(re.findall(r"([\w-]+),", re.sub(r"-\n +", "-", capsys.readouterr().out)))
    for name in names.HEADS:
        classifier = FewShotClassifier(model=name)
        with nullcontext() if name in listed else pytest.raises(ValueError, match=r"transductive|feature maps"):
            classifier.fit([[0, 1], [0, 2], [5, 0], [6, 0]], [0, 0, 1, 1])


@pytest.mark.parametrize("program", [[sys.executable, "-m", "fastproto"], [shutil.which("fastproto")]])
@pytest.mark.parametrize(("line", "status"), [("--help", 0), ("train --help", 0), ("", 2), ("evaluate a --model b", 2)])
def test_parsing_imports_nothing_heavy(program, line, status, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = subprocess.run([*program, *line.split()], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert imported & {"argparse", "torch", "numpy"} == {"argparse"}


@pytest.mark.lengthy
def test_a_bare_import_registers_the_ops():
    python("-c", "import fastproto, sys; sys.modules['torch'].ops.fastproto.cross_attention")


def test_bench_times_a_shape_of_the_users(capsys):
    line = "bench --ops cross_attention --shape Q=2 N=3 Tq=5 Ts=12 D=8 --dtype bfloat16 --visits 1 --json"
    assert main(line.split()) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["shape"], row["precision"]) for row in rows] == [
        ({"Q": 2, "N": 3, "Tq": 5, "Ts": 12, "D": 8}, "bfloat16")
    ] * 2
    assert all(row["over_plain"] == row["plain"]["seconds"] / row["fastproto"]["seconds"] for row in rows)


def test_bench_leaves_out_a_baseline_that_would_not_fit(capsys, monkeypatch):
    monkeypatch.setattr("fastproto.data.limits.memory", lambda: 10**7)
    assert main(["bench", "--ops=weighted_sqdist", "--shape", "Q=100", "N=100", "--passes=forward", "--visits=1"]) == 0
    out = capsys.readouterr().out
    assert "plain: ValueError: it would need at least" in out
    assert all(heading in out for heading in ("oneDNN ms", "NumPy ms", "× best"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ops weighted_sqdist --shape T=3", "weighted_sqdist has Q N D"),
        ("--shape D=0", "D must be at least 1"),
        ("--shape D=1 D=2", "twice"),
        ("--ops weighted_sqdist --shape Q=100000000000", "choose a smaller shape"),
    ],
)
def test_bench_names_a_bad_shape(capsys, flags, message):
    assert main(["bench", *flags.split()]) == 1
    assert message in capsys.readouterr().err
