"""Shares the cross-attention of a few long pairs among the CPU's threads, which otherwise take a pair each.

The longer sequence is cut into pieces. Its tokens need nothing from the other pieces. The shorter one's softmax runs
over all of them, so each piece gives its largest score and its sum of exponentials, and those are merged here.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto.backends import cpp

_LEAST_TOKENS = 128  # in a piece
_LEAST_PRODUCTS = 1 << 23  # of two numbers, in a piece's scores
_MOST_PACKED = 1 << 21  # as in cross_attention_forward.h
_MOST_REPEATED = 3 << 20  # numbers of the shorter side over a pair's pieces; in forward, each keeps about four copies


def launch(kernel: str, args: Sequence[Any], more: Sequence[Any]) -> None:
    """`more` are the outputs; or in backward, their gradients and the gradients to fill."""
    *inputs, scale = args
    operands = [*inputs, *more]
    is_forward = len(more) == 2
    pieces = _piece_count(more[0].shape, more[1].shape[-2], is_forward)
    if pieces < 2:
        return cpp.launch(kernel, operands, scale)
    if more[0].shape[-2] < more[1].shape[-2]:  # the operands come in twos, and the longer side must be first
        operands = [operands[position ^ 1] for position in range(len(operands))]
    with torch.no_grad():
        (_forward if is_forward else _backward)(operands, scale, pieces)


def _piece_count(query_shape: torch.Size, support_length: int, is_forward: bool) -> int:
    *leading, query_length, D = query_shape
    most = query_length * support_length * D // _LEAST_PRODUCTS
    if most < 2 or (is_forward and min(query_length, support_length) * D > _MOST_PACKED):
        return 1
    if is_forward:
        most = min(most, max(2, _MOST_REPEATED // (min(query_length, support_length) * D)))
    threads_a_pair = -(-torch.get_num_threads() // math.prod(leading))
    return min(threads_a_pair, most, max(query_length, support_length) // _LEAST_TOKENS)


def _groups(length: int, pieces: int) -> Iterator[tuple[slice, slice]]:
    """The tokens of the equal pieces, and any that are left over as one more; each with its range of piece numbers."""
    end = length - length % pieces
    yield slice(0, end), slice(0, pieces)
    if end < length:
        yield slice(end, length), slice(pieces, pieces + 1)


def _cut(x: Tensor | None, dim: int, tokens: slice, numbers: slice) -> Any:
    """A view with a further leading dimension, of pieces. `dim` is that of the tokens, from the end."""
    if x is None:
        return None
    part = x.narrow(dim, tokens.start, tokens.stop - tokens.start)
    return part.unflatten(dim, (numbers.stop - numbers.start, -1))


def _inputs_of(operands: Sequence[Any], tokens: slice, numbers: slice) -> list[Any]:
    long, short, long_mask, short_mask = operands[:4]
    masks = _cut(long_mask, -1, tokens, numbers), None if short_mask is None else short_mask.unsqueeze(-2)
    return [_cut(long, -2, tokens, numbers), short.unsqueeze(-3), *masks]


def _merged(softmaxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From (..., pieces, 2 or more, T): each token's largest score and total, and each piece's share of that total."""
    tops = softmaxes[..., 0, :]
    limits = torch.finfo(tops.dtype)
    top = tops.amax(-2, keepdim=True).clamp(min=limits.min)
    totals = softmaxes[..., 1, :] * (tops - top).exp()
    total = totals.sum(-2, keepdim=True)
    return top, total, totals / total.clamp(min=limits.tiny)


def _forward(operands: Sequence[Any], scale: float, pieces: int) -> None:
    for_long, for_short = operands[4:]
    *leading, T, D = for_short.shape
    groups = list(_groups(for_long.shape[-2], pieces))
    count = groups[-1][1].stop
    dtype = torch.promote_types(for_short.dtype, torch.float32)
    parts = for_short.new_empty(*leading, count, T, D, dtype=dtype)
    softmaxes = for_short.new_empty(*leading, count, 2, T, dtype=dtype)
    for tokens, numbers in groups:
        outputs = _cut(for_long, -2, tokens, numbers), parts[..., numbers, :, :], softmaxes[..., numbers, :, :]
        cpp.launch("cross_attention.piece", [*_inputs_of(operands, tokens, numbers), *outputs], scale)
    _, _, shares = _merged(softmaxes)
    for_short.copy_(parts.mul_(shares.unsqueeze(-1)).sum(-3))


def _backward(operands: Sequence[Any], scale: float, pieces: int) -> None:
    """A token's statistics are its largest score, its total, and the weighted mean of its weights' gradients."""
    long_grad, short_grad = operands[4:6]
    *leading, length, _ = long_grad.shape
    groups = list(_groups(length, pieces))
    dtype = torch.promote_types(long_grad.dtype, torch.float32)
    of_long = long_grad.new_empty(*leading, length, 3, dtype=dtype)
    of_parts = long_grad.new_empty(*leading, groups[-1][1].stop, 3, short_grad.shape[-2], dtype=dtype)
    for tokens, numbers in groups:
        grads = _cut(long_grad, -2, tokens, numbers), short_grad.unsqueeze(-3)
        outputs = _cut(of_long, -2, tokens, numbers).mT, of_parts[..., numbers, :, :]
        cpp.launch("cross_attention.statistics", [*_inputs_of(operands, tokens, numbers), *grads, *outputs], scale)
    top, total, shares = _merged(of_parts)
    shares = shares.double()  # an error in the mean is magnified where the scores' gradient cancels
    mean = (shares * of_parts[..., 2, :]).sum(-2, keepdim=True) / shares.sum(-2, keepdim=True).clamp(min=0.5)
    of_short = torch.cat([top, total, mean.to(dtype)], -2)
    cpp.launch("cross_attention.gradients", [*operands[:6], of_long.mT, of_short, *operands[6:]], scale)
