"""Loads the Triton kernels, on first use: Triton is optional and slow to import."""

import functools
import importlib
import os
import shutil
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

OLDEST = (3, 6)


def obstacle(device_type: str) -> str | None:
    try:
        version = importlib.import_module("triton").__version__
    except ImportError as error:
        return f"Triton cannot be imported ({error}); run `pip install triton`"
    if tuple(map(int, version.split(".")[:2])) < OLDEST:
        return f"Triton {version} is too old; install {OLDEST[0]}.{OLDEST[1]} or newer"
    if device_type == "cuda":
        found = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or os.name == "nt"
        return None if found else "Triton builds its launchers with a C compiler, and there is none; install GCC"
    if device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    return f"it takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1, and these are on {device_type}"


@functools.cache
def _launcher(kernel: str) -> Callable[..., None]:
    module, function = kernel.split(".")
    return getattr(importlib.import_module(f"fastproto.kernels.{module}"), function)


def launch(kernel: str, operands: Sequence[Tensor | None], *scalars: float) -> None:
    # Triton launches on the current device, which need not be the tensors'.
    with torch.cuda.device_of(operands[0]):
        _launcher(kernel)(*operands, *scalars)
