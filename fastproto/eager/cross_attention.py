"""Attention in both directions. Short pairs share one matrix of scores; a long pair takes each direction in turn."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastproto.eager.chunks import Chunks, numbers_at_once
from fastproto.eager.common import Passes, as_column, kept_or_zero, softmax_gradient
from fastproto.reference.dtypes import widened

_LONGEST_COLUMN = 512  # for a softmax, since down a column PyTorch adds one term after another


class _Pairs:
    """Side 0 is the query, whose tokens are the rows of the scores, and side 1 is the support."""

    def __init__(self, query: Tensor, support: Tensor, *masks: Tensor | None, scale: float) -> None:
        keep = [as_column(mask) for mask in masks]
        self.tokens = [kept_or_zero(widened(x), own) for x, own in zip((query, support), keep, strict=True)]
        self.keep = keep
        self.active = [_both(keep[side], _any(keep[1 - side])) for side in (0, 1)]  # kept, and with something to see
        self.scale = scale
        self.scores = self.tokens[0] @ self.tokens[1].mT
        if scale != 1:
            self.scores.mul_(scale)

    def weights(self, side: int) -> Tensor:
        """Of one side's attention to the other, with that side's tokens as the rows."""
        scores = self.scores.mT if side else self.scores
        others = self.keep[1 - side]
        if others is not None:
            scores = scores.where(others.mT, -math.inf)
        spares_a_copy = side and scores.shape[-1] <= _LONGEST_COLUMN
        weights = scores.mT.softmax(-2).mT if spares_a_copy else scores.softmax(-1)
        return kept_or_zero(weights, self.active[side])

    def attended(self, side: int) -> Tensor:
        return kept_or_zero(self.weights(side) @ self.tokens[1 - side], self.active[side])

    def gradients(self, grads: Sequence[Tensor]) -> list[Tensor]:
        """Of both sides' tokens, from those of the first result or of both."""
        through_values = {}
        of_scores = []
        for side, grad in enumerate(grads):
            weights = self.weights(side)
            grad = kept_or_zero(widened(grad), self.active[side])
            through_values[1 - side] = weights.mT @ grad
            others = self.tokens[1 - side]
            grad_weights = (others @ grad.mT).mT if side else grad @ others.mT
            of_scores.append(softmax_gradient(weights, grad_weights, -1))
        total = of_scores[0].add_(of_scores[1].mT) if len(grads) == 2 else of_scores[0]
        if self.scale != 1:
            total.mul_(self.scale)
        gradients = [total @ self.tokens[1], total.mT @ self.tokens[0]]
        for side, term in through_values.items():
            gradients[side].add_(term)
        return [kept_or_zero(gradient, active) for gradient, active in zip(gradients, self.active, strict=True)]


def _any(keep: Tensor | None) -> Tensor | None:
    return None if keep is None else keep.any(-2, keepdim=True)


def _both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first & second


_INPUTS = ("A D", "B D", "A", "B")
_SHORT = Chunks(_INPUTS, ("A D", "B D"), "", lambda A, B, D: max(A * B, A * D, B * D))
_LONG = Chunks(_INPUTS, ("A D",), "A", lambda A, B, D: A * max(B, D), room=4)


def _is_long(query: Tensor, support: Tensor) -> bool:
    return query.shape[-2] * support.shape[-2] > 2 * numbers_at_once(query)


def _swapped(operands: Sequence[Any]) -> list[Any]:
    return [operands[position ^ 1] for position in range(4)]


def _forward(args: Sequence[Any], outputs: Sequence[Tensor], save: bool) -> None:
    *inputs, scale = args
    if not _is_long(*inputs[:2]):
        return _SHORT.forward(lambda *chunk: map(_Pairs(*chunk, scale=scale).attended, (0, 1)), inputs, outputs)
    for operands, output in zip((inputs, _swapped(inputs)), outputs, strict=True):
        _LONG.forward(lambda *chunk: _Pairs(*chunk, scale=scale).attended(0), operands, [output])


def _backward(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: None) -> list[Tensor]:
    *inputs, scale = args

    def gradients(_: Sequence[bool], *chunk: Any) -> list[Tensor]:
        return _Pairs(*chunk[:4], scale=scale).gradients(chunk[4:])

    if not _is_long(*inputs[:2]):
        return _SHORT.backward(gradients, inputs, grads, needs)
    wide = [*map(widened, inputs[:2]), *inputs[2:]]  # the two directions are added before they are rounded
    forwards = _LONG.backward(gradients, wide, grads[:1], needs[:4])
    backwards = _LONG.backward(gradients, _swapped(wide), grads[1:], _swapped(needs))
    dtypes = [x.dtype for x, need in zip(inputs[:2], needs, strict=False) if need]
    return [one.add_(other).to(dtype) for one, other, dtype in zip(forwards, backwards[::-1], dtypes, strict=True)]


PASSES = Passes(_forward, _backward)
