"""An op's integer arguments."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor


def as_integer(op: str, name: str, value: Any, least: int | None = None) -> int:
    """A Python or NumPy integer, or a symbolic one."""
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{op}: {name} must be an integer, got {type(value).__name__}")
        value = operator.index(value)
    if least is not None and value < least:
        raise ValueError(f"{op}: {name} must be at least {least}, got {value}")
    return value


def slots_for(count: int, x: Tensor) -> Tensor:
    """A signature takes its sizes from tensors, so an integer that sets a size is passed as this one's length."""
    return torch.empty(count, dtype=torch.bool, device=x.device)


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)  # autograd could not save a tensor of that mode
def cpu_slots(count: int) -> Tensor:
    """`slots_for` a call on the CPU that nothing traces. They are kept, since they take a tenth of a small call."""
    return torch.empty((), dtype=torch.bool, device="cpu").expand(count)
