"""The precision in which the formulas are computed."""

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """In float32, or float64 if it is that already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
