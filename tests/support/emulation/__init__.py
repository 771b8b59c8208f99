"""Builds the CUDA extension's own sources for the CPU, and runs the `cuda` back end on the result."""

import ctypes
import fcntl
import functools
import shutil
import subprocess
from pathlib import Path

import pytest

from fastproto import backends
from fastproto.backends import cuda
from fastproto.csrc.cuda.build import SOURCE, run_ninja

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build" / "emulation"
FLAGS = ["-std=c++17", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden", "-fno-stack-protector", "-I", str(HERE)]
FLAGS += ["-Wall", "-Werror", "-Wno-unknown-pragmas", '-DFASTPROTO_ARCHITECTURES="0.0"', "-x", "c++"]
SANITIZERS = ["-fsanitize=address,bounds,alignment", "-fno-sanitize-recover=all"]


def skip_unless_buildable():
    if not (shutil.which("g++") and shutil.which("ninja")):
        pytest.skip("the emulation needs g++ and ninja")


def build(folder, sources, sanitized, objects=()):
    extra = ["-Og", "-g1", *SANITIZERS] if sanitized else ["-O1"]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:  # test processes share the build
        fcntl.flock(lock, fcntl.LOCK_EX)
        compiler, linker = ["g++", *FLAGS, "-I", str(SOURCE), *extra], ["g++", *extra]
        run_ninja(compiler, linker, [*sources, *objects], folder / "emulated.so", folder)
    return folder / "emulated.so"


def path_of(sanitized):
    return build(
        BUILDS / ("sanitized" if sanitized else "plain"), [*sorted(SOURCE.glob("*.cu")), HERE / "blocks.cpp"], sanitized
    )


@functools.cache
def library():
    """The sanitized build, in a process that has the sanitizer's runtime."""
    return cuda.Library(str(path_of(hasattr(ctypes.CDLL(None), "__asan_init"))))


def sanitizer_environment():
    """For a new Python process. Its C++ library must be there early too, or the runtime cannot hook exceptions."""
    found = (subprocess.check_output(["g++", f"-print-file-name=lib{x}.so"], text=True) for x in ("asan", "stdc++"))
    options = "detect_leaks=0:detect_stack_use_after_return=0:allocator_may_return_null=1"
    return {"LD_PRELOAD": " ".join(path.strip() for path in found), "ASAN_OPTIONS": options}


def install(patch, built=None):
    built = built or library()
    patch.setattr(cuda, "library", lambda: built)
    patch.setattr(cuda, "obstacle", lambda device_type: None)
    patch.setattr(cuda, "place_of", lambda x: (0, 0))
    backends.pick.cache_clear()


def variable(name, count=None):
    """One of the integers of blocks.cpp."""
    return (ctypes.c_int64 * count if count else ctypes.c_int64).in_dll(library().handle, f"emulated_{name}")
