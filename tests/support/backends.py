"""Forces a back end for a test, and fails the test if any other ran."""

import importlib.util
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version

import fastproto
from fastproto import eager
from fastproto.backends import cpp, cuda, pick, triton
from fastproto.ops.core.execute import Executor
from tests.support import emulation
from tests.support.paths import ROOT

CPP = [f"cpp-{name}" for name in cpp.INSTRUCTION_SETS]
# "shortcuts" takes the matrix products and the chunks of a large call, whatever the size.
TORCH = ["torch", "torch-shortcuts"]
GPU = [pytest.param(target, marks=pytest.mark.gpu) for target in ("triton-gpu", "cuda-gpu")]
FAST = [*CPP, *GPU, TORCH[0]]
SLOW = [pytest.param(target, marks=pytest.mark.kernels) for target in ("triton-interpreter", "cuda-emulated")]
NOT_IN_THE_EXTENSION = ("conv_max_pool", "nearest_prototypes", "class_scores", "segment_pool", "maxsim")
ALL = [*FAST, *SLOW, TORCH[1], "reference"]


def skip_unless_available(target):
    name, _, variant = target.partition("-")
    if name == "cpp":
        assert cpp.native is not None, cpp.obstacle("cpu")
        if variant not in cpp.available:
            pytest.skip(f"this CPU has no {variant}")
    if name == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if variant == "gpu" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if target == "cuda-gpu" and cuda.obstacle("cuda"):
        assert os.environ.get("FASTPROTO_BUILD_CUDA") != "1", cuda.obstacle("cuda")
        pytest.skip(cuda.obstacle("cuda"))
    if variant == "emulated":
        emulation.skip_unless_buildable()
    if variant == "interpreter" and version("triton").startswith("3.6") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("the interpreter of Triton 3.6 needs numpy below 2.4")
    if variant == "interpreter" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton runs on the GPU here")


@contextmanager
def running_on(target):
    skip_unless_available(target)
    name, _, variant = target.partition("-")
    ran, skipped, really_covers = set(), [], cuda.covers

    def covers(kernel, dtype, rank):
        if dtype == torch.float64 or kernel.startswith(NOT_IN_THE_EXTENSION):
            skipped.append(kernel)
            pytest.skip("the CUDA extension has no float64, convolution, search or op on labelled rows")
        return really_covers(kernel, dtype, rank)

    def spy(patch, owner, attribute, label):
        original = getattr(owner, attribute)
        patch.setattr(owner, attribute, lambda *args: (ran.add(label(*args)), original(*args))[1])

    def by_formula(executor, args, *_):
        # Every back end leaves tensors without elements to the formula.
        return name if executor.signature.plan(args).empty else "reference"

    with pytest.MonkeyPatch.context() as patch, fastproto.use_backend(name), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")  # numpy, on lanes that are masked
        if name == "cpp":
            patch.setattr(cpp, "level", cpp.INSTRUCTION_SETS.index(variant))
        if variant == "interpreter":
            speed_up_interpreter(patch)
        if variant == "emulated":
            emulation.install(patch)
        if name == "cuda":
            patch.setattr(cuda, "covers", covers)
        if variant == "shortcuts":
            patch.setattr(eager.common, "_WORTH_A_SHORTCUT_ON_CPU", 0)
            patch.setattr(eager.weighted_sqdist, "_LEAST_ROWS", 1)
            patch.setattr(eager.weighted_sqdist, "_MOST_CLOSE", 0.5)
            patch.setattr(eager.chunks, "NUMBERS_ON_CPU", 1 << 6)
        spy(patch, Executor, "_eager_forward", lambda *_: "torch")
        spy(patch, Executor, "_eager_backward", lambda *_: "torch")
        for function in ("class_scores", "labelled_class_scores", "segment_pool"):
            spy(patch, eager.small_calls, function, lambda *_: "torch")
        spy(patch, cuda, "launch", lambda *_: "cuda")
        spy(patch, cpp, "launch", lambda *_: "cpp")
        spy(patch, triton, "forward", lambda *_: "triton")
        spy(patch, triton, "backward", lambda *_: "triton")
        spy(patch, Executor, "_formula_forward", by_formula)
        spy(patch, Executor, "_formula_backward", by_formula)
        # Fresh tensors start as NaN, so an element that no kernel wrote is seen.
        empty = torch.Tensor.new_empty
        patch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: _poisoned(empty(*args, **kwargs)))
        try:
            yield "cuda" if variant == "gpu" else "cpu"
        finally:
            pick.cache_clear()
    assert ran == {name} or (skipped and ran <= {name})


def speed_up_interpreter(patch):
    """Triton's interpreter patches its whole language again at each call of a helper. Once a module is enough."""
    from triton.runtime.interpreter import InterpretedFunction

    original, patched = InterpretedFunction.__call__, set()

    def call(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return original(self, *args, **kwargs)

    patch.setattr(InterpretedFunction, "__call__", call)


def _poisoned(x):
    return x.fill_(torch.nan) if type(x) is torch.Tensor and x.is_floating_point() else x


def python(*args, check=True, **env):
    """Runs a fresh interpreter in the checkout. A variable set to None is removed from its environment."""
    env = {key: value for key, value in {**os.environ, **env}.items() if value is not None}
    done = subprocess.run([sys.executable, *map(str, args)], env=env, cwd=ROOT, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done
