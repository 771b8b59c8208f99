"""Picks the C++ kernels of `cross_attention`, by a fixed rule on the sizes and the number of threads.

A few long pairs are cut into pieces, which the threads share. Otherwise a thread takes whole pairs, and holds all of a
pair's scores if they fit its workspace. Short sentences, and pairs too long for that, go through the scores in blocks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks

from fastproto.backends import cpp
from fastproto.ops import long_attention

_LEAST_TOKENS = 48  # on each side, for packing the factors of a product to pay
_MOST_WORKSPACE = 1 << 23  # numbers, for one thread


def _fits_whole(query: Tensor, support: Tensor) -> bool:
    """Backward has six matrices of scores, and may copy the tokens and their gradients."""
    Tq, D = query.shape[-2:]
    Ts = support.shape[-2]
    if min(Tq, Ts) < _LEAST_TOKENS or 6 * Tq * Ts + 2 * (Tq + Ts) * D > _MOST_WORKSPACE:
        return False
    # Only the kernels that go in blocks use the instructions for bfloat16.
    return not (query.dtype == support.dtype == torch.bfloat16 and {"BF16", "AMX"} & set(cpp.extensions))


def _is_saving_memory() -> bool:
    """Whether saved tensors have hooks, as in activation checkpointing. PyTorch then refuses to disable them."""
    try:
        with disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def _room_for_scores(query: Tensor, support: Tensor, output: Tensor) -> Tensor | None:
    """The scores are kept for backward only if they are no larger than the inputs."""
    dtype = torch.promote_types(output.dtype, torch.float32)
    shape = torch.Size((*output.shape[:-1], support.shape[-2]))
    if shape.numel() * dtype.itemsize > query.nbytes + support.nbytes or _is_saving_memory():
        return None
    return output.new_empty(shape, dtype=dtype)


def forward(args: Sequence[Any], outputs: Sequence[Tensor], save: bool) -> list[Tensor | None] | None:
    """Returns the scores in a list, from which backward takes them, so that they do not live as long as the graph."""
    *inputs, scale = args
    query, support = inputs[:2]
    grid = long_attention.grid_for(outputs[0].shape, support.shape[-2])
    if long_attention.can_share_forward(grid, query, support):
        long_attention.forward(inputs, outputs, scale, grid)
    elif _fits_whole(query, support):
        scores = _room_for_scores(query, support, outputs[0]) if save else None
        cpp.launch("whole_attention.forward", (*inputs, *outputs, scores), scale)
        return [scores]
    else:
        cpp.launch("cross_attention.forward", (*inputs, *outputs), scale)
    return None


def backward(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: Any) -> list[Tensor]:
    *inputs, scale = args
    query, support = inputs[:2]
    results = [x.new_empty(x.shape) if need else None for x, need in zip((query, support), needs, strict=False)]
    grid = long_attention.grid_for(grads[0].shape, support.shape[-2])
    if grid != long_attention.UNCUT:
        long_attention.backward(inputs, grads, results, scale, grid)
    elif _fits_whole(query, support):
        cpp.launch("whole_attention.backward", (*inputs, *grads, saved.pop() if saved else None, *results), scale)
    else:
        cpp.launch("cross_attention.backward", (*inputs, *grads, *results), scale)
    return [x for x in results if x is not None]
