"""PyTorch's own convolution, on the sentences as they lie in memory, and each segment's first maximum."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastproto.eager.chunks import Chunks
from fastproto.eager.common import Passes, as_column, first_maxima, kept_or_zero
from fastproto.reference.dtypes import widened


def _as_images(x: Tensor) -> Tensor:
    """(..., T, E) → (sentences, E, 1, T). With the channels last, that is no copy."""
    return widened(x).reshape(-1, 1, *x.shape[-2:]).permute(0, 3, 1, 2)


def _as_tokens(images: Tensor, leading: Sequence[int]) -> Tensor:
    return images.squeeze(2).mT.reshape(*leading, images.shape[-1], -1)


def _as_filters(weight: Tensor) -> Tensor:
    D, E, W = weight.shape[-3:]
    return widened(weight).reshape(D, E, 1, W)


def _maxima(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, segments: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The maxima and their tokens, each (..., P, D)."""
    keep = as_column(mask)
    x = kept_or_zero(x, keep)
    bias = None if bias is None else widened(bias).flatten()
    images = functional.conv2d(_as_images(x), _as_filters(weight), bias, padding=(0, weight.shape[-1] // 2))
    states = _as_tokens(images, x.shape[:-2])[..., None, -x.shape[-2] :, :]  # an even window gives one state too many
    # ReLU can wait until after the maximum. A token outside the segment counts as 0, which has no winner.
    pooled = as_column(segments)
    if keep is not None:
        pooled = keep.unsqueeze(-3) if pooled is None else pooled & keep.unsqueeze(-3)
    tops, winners = first_maxima(kept_or_zero(states, pooled))
    return tops.relu().squeeze(-2), winners.masked_fill_(tops <= 0, -1).squeeze(-2)


def _gradients(
    needs: Sequence[bool], x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, segments: Tensor | None,
    grad: Tensor, winners: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    T = x.shape[-2]
    D, _, W = weight.shape[-3:]
    leading = grad.shape[:-2]
    keep = as_column(mask)
    grad = kept_or_zero(widened(grad), winners >= 0)
    spare = 1 - W % 2
    grad_states = grad.new_zeros(*leading, T + spare, D).scatter_add_(-2, winners.clamp(min=0) + spare, grad)
    of_images = _as_images(grad_states)
    images = _as_images(kept_or_zero(x, keep).expand(*leading, -1, -1))
    filters = _as_filters(weight)
    grad_images, grad_filters, _ = torch.ops.aten.convolution_backward(
        of_images, images, filters, None, (1, 1), (0, W // 2), (1, 1), False, (0, 0), 1, (*needs[:2], False)
    )
    grad_x = kept_or_zero(_as_tokens(grad_images, leading), keep) if needs[0] else None
    return grad_x, grad_filters.squeeze(2) if needs[1] else None, grad.sum(-2) if needs[2] else None


_INPUTS = ("T E", "D E W", "D", "T", "P T")
_SHARED = Chunks(_INPUTS, ("P D", "P D"), "P D", lambda T, E, D, W, P: T * max(P * D, E), room=2)
_ONE_BY_ONE = Chunks(_INPUTS, _SHARED.outputs, "", lambda **_: 1 << 62)


def _chunks(args: Sequence[Any]) -> Chunks:
    """Under vmap each sample may have its own filters, and a convolution takes only one set."""
    _, weight, bias, *_ = args
    return _SHARED if weight.dim() == 3 and (bias is None or bias.dim() == 1) else _ONE_BY_ONE


def _forward(args: Sequence[Any], outputs: Sequence[Tensor], save: bool) -> None:
    _chunks(args).forward(_maxima, args, outputs)


def _backward(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: None) -> list[Tensor]:
    return _chunks(args).backward(_gradients, args, grads, needs)


SEGMENTS = Passes(_forward, _backward)
PASSES = Passes(
    lambda args, outputs, save: _forward([*args, None], [y.unsqueeze(-2) for y in outputs], save),
    lambda args, grads, needs, saved: _backward([*args, None], [y.unsqueeze(-2) for y in grads], needs, saved),
)
