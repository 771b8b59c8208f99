"""Loads the optional CUDA extension, on first use, and gives it PyTorch's stream and workspace."""

import ctypes
import functools
import importlib.util
from array import array
from collections.abc import Sequence
from ctypes import c_char_p, c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from fastproto.backends.cpp import DTYPE_CODES
from fastproto.kernels.chunks import in_chunks
from fastproto.torch_internals import current_stream_handle

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MOST_RANK = 9  # of a result; see MOST_LEADING in csrc/cuda/work.h


class Library:
    """The functions of csrc/cuda/library.cu."""

    def __init__(self, path: str) -> None:
        self.handle = handle = ctypes.CDLL(path)
        for function in (handle.fastproto_kernels, handle.fastproto_architectures, handle.fastproto_error):
            function.restype = c_char_p
        self.run = handle.fastproto_run
        self.run.argtypes = (c_int, c_void_p, c_int, c_float, c_int, c_void_p, c_void_p)
        self.run.restype = c_int64
        self.kernels = {name: number for number, name in enumerate(handle.fastproto_kernels().decode().split())}
        self.architectures: list[str] = handle.fastproto_architectures().decode().split("/")

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """Machine code runs on later minor versions, and PTX on everything later."""
        for item in self.architectures:
            major, minor = map(int, item.removesuffix("+PTX").rstrip("af").split("."))
            if capability >= (major, minor) and (capability[0] == major or item.endswith("+PTX")):
                return True
        return False


@functools.cache
def library() -> Library:
    spec = importlib.util.find_spec("fastproto._cuda")
    if spec is None or spec.origin is None:
        raise OSError("it is not built")
    return Library(spec.origin)


def obstacle(device_type: str) -> str | None:
    try:
        built = library()
    except OSError as error:
        return f"the optional CUDA extension cannot be loaded ({error}); reinstall with FASTPROTO_BUILD_CUDA=1 set"
    if device_type != "cuda" or torch.version.hip:
        return f"it takes tensors on an NVIDIA GPU, and these are on {'AMD' if device_type == 'cuda' else device_type}"
    capabilities = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
    if capabilities and not any(map(built.runs_on, capabilities)):
        wanted = "{}.{}".format(*capabilities[0])
        return f"it was built for {', '.join(built.architectures)}; reinstall with TORCH_CUDA_ARCH_LIST={wanted} set"
    return None


def covers(kernel: str, dtype: torch.dtype = torch.float32, rank: int = 1) -> bool:
    """Whether it has this kernel, for a result of this dtype and number of dimensions."""
    return kernel in library().kernels and dtype in DTYPES and rank <= MOST_RANK


def place_of(x: Tensor) -> tuple[int, int]:
    """The device's number, and its current stream."""
    number = x.get_device()
    return number, current_stream_handle(number)


def launch(kernel: str, operands: Sequence[Tensor | None], scalar: float = 0.0) -> None:
    if kernel == "multi_cross_scores.backward":
        in_chunks(lambda *chunk: _run(kernel, chunk, scalar), operands)
    else:
        _run(kernel, operands, scalar)


def _run(kernel: str, operands: Sequence[Tensor | None], scalar: float) -> None:
    """A kernel that needs workspace returns its size in bytes instead of running, and is then called again."""
    built = library()
    first = operands[0]
    assert first is not None
    words = array("q")  # the description of the operands that library.cu reads
    for x in operands:
        words.extend((-1,) if x is None else (x.dim(), x.data_ptr(), DTYPE_CODES[x.dtype], *x.shape, *x.stride()))
    with torch.cuda.device_of(first):
        call = built.kernels[kernel], words.buffer_info()[0], len(operands), scalar, *place_of(first)
        result = built.run(*call, None)
        if result > 0:  # PyTorch's allocator keeps the block for this stream's later work, also in a captured graph
            workspace = first.new_empty(result // 4, dtype=torch.float32)
            result = built.run(*call, workspace.data_ptr())
    if result < 0:
        raise RuntimeError(f"the CUDA kernel {kernel} failed: {built.handle.fastproto_error().decode()}")
