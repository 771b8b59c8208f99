"""Loads the C++ kernels and hands them PyTorch's thread pool."""

import ctypes
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastproto.torch_internals import EXTENSION_FILE

INSTRUCTION_SETS = ("portable", "avx2", "avx512")

# In the order of DType in csrc/cpu/runtime/kernel.h.
DTYPE_CODES = {
    torch.float32: 0,
    torch.float64: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    **dict.fromkeys([torch.bool, torch.int8, torch.uint8], 4),
    **dict.fromkeys([torch.int16, torch.uint16], 5),
    **dict.fromkeys([torch.int32, torch.uint32], 6),
    **dict.fromkeys([torch.int64, torch.uint64], 7),
}


def _find_parallel_for() -> int:
    """The address of torch_parallel_for, or 0. A second OpenMP of our own would ignore torch.set_num_threads."""
    for path in [EXTENSION_FILE, *Path(torch.__file__).with_name("lib").glob("*torch_cpu.*")]:
        try:
            return ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, ctypes.c_void_p).value or 0
        except (OSError, AttributeError):
            continue
    return 0


def _chosen_level(available: Sequence[str]) -> int:
    """The position of the best instruction set that the CPU has and FASTPROTO_ISA allows."""
    cap = os.environ.get("FASTPROTO_ISA") or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise ValueError(f"FASTPROTO_ISA must be one of {', '.join(INSTRUCTION_SETS)}; got {cap!r}")
    return min(INSTRUCTION_SETS.index(cap), len(available) - 1)


native: Any = None
available: list[str] = []  # the instruction sets that this CPU runs, slowest first
level = 0  # the position of the one in use
extensions: list[str] = []  # of AVX-512, that its kernels use here
threaded = False
_kernels: dict[str, int] = {}
_failure: str | None = None
try:
    native = importlib.import_module("fastproto._cpu")
    _parallel_for = _find_parallel_for()
    native.configure(_parallel_for, DTYPE_CODES)
    available = native.instruction_sets()
    extensions = [
        name
        for name, is_used in zip(("VNNI", "BF16", "AMX"), native.use_extensions(True, False), strict=True)
        if is_used
    ]
    threaded = _parallel_for != 0
    _kernels = {name: index for index, name in enumerate(native.kernels())}
    level = _chosen_level(available)
except ImportError as error:
    _failure = (
        f"the C++ extension is not built ({error}); install GCC or Clang, then reinstall fastproto with "
        "FASTPROTO_REQUIRE_NATIVE=1 set to see any build error"
    )
except ValueError as error:
    _failure = str(error)


def obstacle(device_type: str) -> str | None:
    return _failure or (None if device_type == "cpu" else f"it takes CPU tensors, and these are on {device_type}")


def launch(kernel: str, operands: Sequence[Tensor | None], scalar: float = 0.0) -> None:
    native.run(level, _kernels[kernel], torch.get_num_threads(), scalar, *operands)


def instructions() -> str:
    """What the kernels run on, such as "avx512 with VNNI and AMX"."""
    name = available[level]
    return f"{name} with {' and '.join(extensions)}" if name == "avx512" and extensions else name
