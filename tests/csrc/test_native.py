"""The C++ kernels in a long-running program, under sanitizers, and from other compilers."""

import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastproto.diagnostics.accuracy import evaluate
from fastproto.diagnostics.cases import SPECS
from tests.support import emulation
from tests.support.backends import python
from tests.support.paths import ROOT

pytestmark = pytest.mark.lengthy


def calls():
    """For each op, arguments large enough to use the thread pool, and what comes of them."""
    made = [(spec, spec.make(spec.sizes[2], (16,))) for spec in SPECS]
    return [(spec, args, *evaluate(spec.op, args)) for spec, args in made]


def test_several_python_threads_at_once(threads):
    threads(3)

    def again(call):
        spec, args, expected, grads = call
        torch.testing.assert_close(evaluate(spec.op, args, grads)[0], expected, rtol=0, atol=0)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(again, calls() * 12))


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_after_the_parent_has_used_its_threads(threads):
    threads(3)
    made = calls()

    def run(numbers):
        spec, args, *_ = made[numbers[0]]
        return evaluate(spec.op, args, made[numbers[0]][3])[0]

    options = {"num_workers": 2, "collate_fn": run, "multiprocessing_context": "fork", "timeout": 60}
    results = list(torch.utils.data.DataLoader(range(len(made)), **options))
    torch.testing.assert_close(results, [call[2] for call in made], rtol=1e-4, atol=1e-4)


@pytest.mark.kernels
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_flat_memory_over_100_000_calls():
    """Half are backward passes, and the sizes change. A leak of one small object a call would add 3 MB."""
    script = """
import itertools, random, torch
from fastproto.diagnostics.accuracy import evaluate
from fastproto.diagnostics.cases import SPECS
torch.set_num_threads(1)
random.seed(0)
calls = itertools.cycle([(s.op, s.make({a: random.randint(1, 4) for a in s.axes})) for s in SPECS * 50])
for count in (3_000, 50_000):
    for op, args in itertools.islice(calls, count):
        evaluate(op, args)
    print(open("/proc/self/statm").read().split()[1])
"""
    before, after = map(int, python("-c", script).stdout.split())
    assert (after - before) * os.sysconf("SC_PAGE_SIZE") < 1e6


def built_copy(folder, **env):
    for name in ("fastproto", "tests", "bench"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    env = {**os.environ, "FASTPROTO_REQUIRE_NATIVE": "1", "FASTPROTO_BUILD_CUDA": "", **env}
    subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=folder, env=env, check=True)


def passes(folder, chosen, **env):
    files = [f"tests/ops/test_{name}.py" for name in ("ops", "layers", "nearest_prototypes")]
    files.append("tests/csrc/test_schedule.py")
    command = [sys.executable, "-m", "pytest", "-q", "-s", "-x", *files, "-k", chosen]
    done = subprocess.run(command, cwd=folder, env={**os.environ, **env}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:4000]
    return int(re.search(r"(\d+) passed", done.stdout)[1])


@pytest.mark.slow
def test_random_shapes_and_strides_under_sanitizers(tmp_path):
    built_copy(tmp_path, FASTPROTO_SANITIZE="1")
    assert b"__ubsan_handle" in next(tmp_path.glob("fastproto/_cpu*.so")).read_bytes()
    chosen = "(cpp or portable or avx) and (random or test_sizes or layers or nearest) and not long_batch"
    assert passes(tmp_path, chosen, **emulation.sanitizer_environment()) > 200


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="there is no clang")
def test_clang(tmp_path):
    built_copy(tmp_path, CC="clang", CXX="clang++")
    assert b"clang version" in next(tmp_path.glob("fastproto/_cpu*.so")).read_bytes()
    assert passes(tmp_path, "(cpp or portable or avx) and (test_sizes or test_dtypes or layers)") > 200


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++") or platform.machine() == "aarch64", reason="no cross g++")
@pytest.mark.parametrize("name", ["library", "runtime/problem", "runtime/schedule", "runtime/scratch"])
def test_the_portable_kernels_compile_for_aarch64(tmp_path, name):
    options = ["-std=c++17", "-O2", "-DISA=portable", "-DVECTOR_BYTES=16", "-c", "-o", tmp_path / "a.o"]
    source = ROOT / "fastproto/csrc/cpu"
    subprocess.run(["aarch64-linux-gnu-g++", *options, "-I", source, source / f"{name}.cpp"], check=True)
    assert (tmp_path / "a.o").read_bytes()[18] == 183  # ELF's number for the machine
