"""Loads the Triton kernels, on first use: Triton is optional and slow to import."""

import functools
import importlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from fastproto.kernels.common.batch import Launchers

OLDEST = (3, 6)
OLDEST_GPU = (7, 5)
OLDEST_WITH_BFLOAT16 = (8, 0)  # on tensor cores; the kernels also make their float32 products from bfloat16 parts


def obstacle(device_type: str) -> str | None:
    try:
        version = importlib.import_module("triton").__version__
    except ImportError as error:
        return f"Triton cannot be imported ({error}); run `pip install triton`"
    if tuple(map(int, version.split(".")[:2])) < OLDEST:
        return f"Triton {version} is too old; install {OLDEST[0]}.{OLDEST[1]} or newer"
    if device_type == "cuda":
        return (_old_gpu() or _broken_driver()) if torch.cuda.is_available() else None
    if device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    return f"it takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1, and these are on {device_type}"


def shortfall(device: torch.device, needs_bfloat16: bool = False) -> str | None:
    """Why this card is too old for a kernel, or None."""
    if device.type != "cuda" or torch.version.hip:
        return None
    gpu = torch.cuda.get_device_properties(device)
    major, minor = OLDEST_WITH_BFLOAT16 if needs_bfloat16 else OLDEST_GPU
    if (gpu.major, gpu.minor) >= (major, minor):
        return None
    what = "its bfloat16 products" if needs_bfloat16 else "the kernels"
    return f"{what} need compute capability {major}.{minor}, and {gpu.name} has {gpu.major}.{gpu.minor}"


def _old_gpu() -> str | None:
    """One card that is new enough will do, since each call looks at its own."""
    reasons = [shortfall(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    return reasons[0] if reasons and all(reasons) else None


def _broken_driver() -> str | None:
    """Triton compiles a small C module when it first meets a GPU."""
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # a missing compiler, header or libcuda each raise an error of another type
        reason = " ".join(str(error).split())[:200]
        return f"Triton cannot build its launcher ({reason}); install GCC and Python's headers (python3-dev)"
    return None


@functools.cache
def launchers(module: str, op: str) -> "Launchers":
    return getattr(importlib.import_module(f"fastproto.kernels.{module}"), op)


def forward(
    op: "Launchers", inputs: Sequence[Any], outputs: Sequence[Tensor], scalars: Sequence[float], save: bool
) -> Any:
    if _is_on_current_device(inputs[0]):
        return op.forward(inputs, outputs, scalars, save)
    with torch.cuda.device_of(inputs[0]):
        return op.forward(inputs, outputs, scalars, save)


def backward(
    op: "Launchers", inputs: Sequence[Any], grads: Sequence[Tensor], scalars: Sequence[float], needs: Sequence[bool],
    saved: Any,
) -> list[Tensor]:  # fmt: skip
    if _is_on_current_device(inputs[0]):
        return op.backward(inputs, grads, scalars, needs, saved)
    with torch.cuda.device_of(inputs[0]):
        return op.backward(inputs, grads, scalars, needs, saved)


def _is_on_current_device(x: Tensor) -> bool:
    """Triton launches on the current device, which need not be the tensors'. Asking costs less than switching."""
    return not x.is_cuda or x.get_device() == torch.cuda.current_device()
