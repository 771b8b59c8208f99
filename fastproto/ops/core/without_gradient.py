"""When a kernel that has no backward pass, and that PyTorch does not know of, may stand in for plain code."""

import torch
from torch import Tensor

from fastproto.ops.core.op import is_direct, runs_cpp

_LEAST_ROWS = 12  # fewer would leave most of a vector idle


def may_launch(*tensors: Tensor) -> bool:
    """Whether these are ordinary CPU tensors with some elements, of which no derivative or trace is wanted."""
    if torch.compiler.is_compiling() or not all(runs_cpp(x) and x.numel() for x in tensors):
        return False
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return is_direct(tensors) and not needs_gradient


def may_launch_on_rows(rows: Tensor, matrices: Tensor) -> bool:
    """Whether a kernel in float32 gains on rows (..., Q, D), and matrices (..., S, D) that are theirs or are shared.

    Rows of a wrong shape are left to the plain code, which has the messages.
    """
    if not (isinstance(rows, Tensor) and rows.dtype == matrices.dtype == torch.float32 and may_launch(rows, matrices)):
        return False
    has_enough = rows.dim() >= 2 and rows.shape[-2] >= _LEAST_ROWS
    return has_enough and rows.shape[-1] == matrices.shape[-1] and matrices.shape[:-2] in ((), rows.shape[:-2])
