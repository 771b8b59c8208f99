"""When a kernel that has no backward pass, and that PyTorch does not know of, may stand in for plain code."""

import torch
from torch import Tensor

from fastproto.ops.core.op import runs_cpp
from fastproto.torch_internals import can_skip_dispatcher, is_in_forward_mode


def may_launch(*tensors: Tensor) -> bool:
    """Whether these are ordinary CPU tensors with some elements, of which no derivative or trace is wanted."""
    if torch.compiler.is_compiling() or not all(runs_cpp(x) and x.numel() for x in tensors):
        return False
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return can_skip_dispatcher(tensors) and not is_in_forward_mode(tensors) and not needs_gradient
