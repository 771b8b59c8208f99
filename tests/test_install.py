"""Builds from a source archive, and runs the result outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.kernels

ROOT = Path(__file__).parents[1]
PROGRAM = """
import sys, torch, fastproto, fastproto.cli
assert fastproto.__file__.startswith(sys.argv[1])
print(fastproto.backend_for(), fastproto.weighted_sqdist(torch.ones(1, 3), torch.zeros(1, 3)).item())
"""


def run(*args, cwd, **env):
    env = {**os.environ, "FASTPROTO_REQUIRE_NATIVE": "", "FASTPROTO_BUILD_CUDA": "", **env}
    return subprocess.run([sys.executable, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "fastproto", source / "fastproto", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    done = run("-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=source)
    assert done.returncode == 0, done.stderr
    return next(source.glob("dist/*.tar.gz"))


def install(archive, target, **env):
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--target", target]
    return run("-m", "pip", "install", *options, archive, cwd=target, **env)


def test_the_archive_holds_every_source(archive):
    with tarfile.open(archive) as file:
        held = {name.partition("/")[2] for name in file.getnames()}
    sources = [path for path in ROOT.glob("fastproto/**/*") if path.suffix in (".py", ".h", ".cpp", ".cu")]
    assert {path.relative_to(ROOT).as_posix() for path in sources} <= held


@pytest.mark.parametrize(
    ("env", "backend"),
    [pytest.param({}, "cpp", marks=pytest.mark.slow), ({"CC": "absent", "CXX": "absent"}, "torch")],
)
def test_a_missing_compiler_costs_speed_only(archive, tmp_path, env, backend):
    done = install(archive, tmp_path, **env)
    assert done.returncode == 0, done.stderr
    # -S keeps the development install out; PyTorch comes through the path.
    path = os.pathsep.join([str(tmp_path), *(entry for entry in sys.path if "site-packages" in entry)])
    done = run("-S", "-c", PROGRAM, tmp_path, cwd=tmp_path, PYTHONPATH=path, HOME=os.devnull)
    assert done.stdout == f"{backend} 3.0\n", done.stderr


def test_a_failed_build_can_be_made_fatal(archive, tmp_path):
    assert install(archive, tmp_path, CC="absent", CXX="absent", FASTPROTO_REQUIRE_NATIVE="1").returncode != 0
