"""The precision in which the formulas are computed."""

import torch
from torch import Tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """float32, or float64 if it is that already."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widened(x: Tensor) -> Tensor:
    dtype = wide_dtype(x.dtype)
    return x if x.dtype == dtype else x.to(dtype)
