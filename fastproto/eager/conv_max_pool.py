"""The convolution as one matrix product with each token's window, and each segment's first maximum."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from fastproto.eager.chunks import Chunks
from fastproto.eager.common import Passes, as_column, as_keys, first_maxima, in_chunks, kept_or_zero, weight_gradient
from fastproto.reference.dtypes import widened


def _windows(x: Tensor, keep: Tensor | None, W: int) -> Tensor:
    """(..., T, E) → (..., T, W · E)."""
    padded = functional.pad(kept_or_zero(widened(x), keep), (0, 0, (W - 1) // 2, W // 2))
    E = x.shape[-1]
    return padded.flatten(-2).unfold(-1, W * E, E).contiguous()


def _filters(weight: Tensor) -> Tensor:
    """(..., D, E, W) → (..., D, W · E)."""
    return widened(weight).mT.flatten(-2)


def _maxima(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, segments: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The maxima and their tokens, each (..., P, D)."""
    keep = as_column(mask)
    states = _windows(x, keep, weight.shape[-1]) @ _filters(weight).mT
    if bias is not None:
        states = states + bias.unsqueeze(-2)
    states = states.relu_().unsqueeze(-3)
    # No state is negative, so a token outside the segment may count as 0, which has no winner.
    pooled = as_column(segments)
    if keep is not None:
        pooled = keep.unsqueeze(-3) if pooled is None else pooled & keep.unsqueeze(-3)
    tops, winners = first_maxima(kept_or_zero(as_keys(states), pooled), -2)
    is_off = tops == 0
    maxima = states.expand(*winners.shape[:-2], -1, -1).gather(-2, winners).masked_fill_(is_off, 0)
    return maxima.squeeze(-2), winners.masked_fill_(is_off, -1).squeeze(-2)


def _gradients(
    needs: Sequence[bool], x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, segments: Tensor | None,
    grad: Tensor, winners: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    T, E = x.shape[-2:]
    D, _, W = weight.shape[-3:]
    keep = as_column(mask)
    filters = _filters(weight)
    grad = kept_or_zero(widened(grad), winners >= 0)
    grad_states = grad.new_zeros(*grad.shape[:-2], T, D).scatter_add_(-2, winners.clamp(min=0), grad)
    grad_x = grad_weight = None
    if needs[0]:
        of_windows = (grad_states @ filters).unflatten(-1, (W, E))
        padded = grad.new_zeros(*of_windows.shape[:-3], T + W - 1, E)
        for shift, of_tokens in enumerate(of_windows.unbind(-2)):
            padded.narrow(-2, shift, T).add_(of_tokens)
        grad_x = kept_or_zero(padded.narrow(-2, (W - 1) // 2, T), keep)
    if needs[1]:
        grad_weight = weight_gradient(grad_states, _windows(x, keep, W), filters).unflatten(-1, (W, E)).mT
    return grad_x, grad_weight, grad.sum(-2) if needs[2] else None


def _forward_unsegmented(args: Sequence[Any], outputs: Sequence[Tensor], save: bool) -> None:
    SEGMENTS.forward([*args, None], [y.unsqueeze(-2) for y in outputs], save)


def _backward_unsegmented(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], _: None) -> list[Tensor]:
    return SEGMENTS.backward([*args, None], [grad.unsqueeze(-2) for grad in grads], needs, None)


_INPUTS = ("T E", "D E W", "D", "T", "P T")
_CHUNKS = Chunks(_INPUTS, ("P D", "P D"), "P D", lambda T, E, D, W, P: T * max(P * D, W * E))
SEGMENTS = in_chunks(_CHUNKS, _maxima, _gradients)
PASSES = Passes(_forward_unsegmented, _backward_unsegmented)
