"""A machine that only measures the ops and the models need not have the packages that read files."""

import subprocess
import sys

import pytest

from tests.support.paths import ROOT

PROGRAM = """
import importlib
import sys

for package in ["chardet", "filelock", "scipy", "pyarrow", "openpyxl", "yaml"]:
    sys.modules[package] = None
for module in ["api", "models", "episodes", "benchmarks"]:
    importlib.import_module(f"fastproto.{module}")
for module in ["gpu", "gpu.__main__", "gpu.first", "models"]:
    importlib.import_module(f"bench.{module}")

from fastproto.cli import main

assert main(["info"]) == 0
assert main(["check", "--dtypes", "float32"]) == 0
del sys.modules["filelock"]  # PyTorch requires it, and the bench loads PyTorch's compiler, which imports it
assert main("bench --ops weighted_sqdist --shape Q=4 N=4 D=8 --passes forward --visits 1".split()) == 0
"""


@pytest.mark.kernels
def test_the_ops_the_models_and_the_bench_run_without_the_readers_packages():
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "weighted_sqdist" in done.stdout
