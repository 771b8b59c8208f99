"""The distance to each query's own prototype: from the differences to every shot, or for a large call by a product.

The product makes the prototypes of shots that are measured from their class's centre. Its error is a few roundings of
the attended shots' distance from that centre, so a chunk in which a query is far nearer than that is done again.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastproto import reference
from fastproto.eager.chunks import Chunks
from fastproto.eager.common import (
    Passes,
    as_column,
    by_autograd,
    in_chunks,
    kept_or_zero,
    may_take_shortcut,
    softmax_gradient,
)
from fastproto.reference.dtypes import widened

_NEAREST = 1 / 16  # the least share of the attended shots' squared distance from the centre that a result may be

_INPUTS = ("Q D", "N K D", "Q N K", "N D", "N K")
_DIFFERENCES = Chunks(_INPUTS, ("Q N",), "Q N", lambda Q, N, K, D: Q * N * K * D)
_PRODUCTS = Chunks(_INPUTS, ("Q N",), "Q N", lambda Q, N, K, D: N * max(Q * D, K * D, Q * K))
_BY_DIFFERENCES = in_chunks(_DIFFERENCES, reference.attended_sqdist, by_autograd(reference.attended_sqdist, 5))


class _Gaps:
    """From each query to its prototypes, (..., N, Q, D). The classes come first, since each has its own product."""

    def __init__(self, query: Tensor, support: Tensor, logits: Tensor, scores: Any, mask: Tensor | None) -> None:
        self.keep = keep = as_column(mask)
        self.present = None if keep is None else keep.any(-2, keepdim=True)
        shots = kept_or_zero(widened(support), keep)
        centre = shots.sum(-2, keepdim=True) / (shots.shape[-2] if keep is None else keep.sum(-2, True).clamp_(min=1))
        self.shots = kept_or_zero(shots - centre, keep)
        # The softmax runs down columns, which PyTorch does faster than along rows this short.
        logits = widened(logits).movedim(-3, -1)
        self.weights = logits.softmax(-2) if keep is None else logits.where(keep, -math.inf).softmax(-2)
        self.weights = kept_or_zero(self.weights, keep)
        offsets = self.weights.mT @ self.shots
        to_centre = centre - query.unsqueeze(-3)
        self.gaps = offsets.add_(to_centre) if offsets.shape == to_centre.shape else offsets + to_centre
        self.scores = None if scores is None else kept_or_zero(widened(scores).unsqueeze(-2), self.present)

    def weighted_sums(self, squares: Tensor) -> Tensor:
        """(..., N, rows, D) → (..., N, 1, rows)."""
        return squares.sum(-1).unsqueeze(-2) if self.scores is None else self.scores @ squares.mT

    def kept_their_digits(self, distances: Tensor) -> bool:
        spread = self.weighted_sums(self.shots.square()) @ self.weights
        return bool(((distances >= _NEAREST * spread) & distances.isfinite()).all())


def _distances(*inputs: Any) -> Tensor:
    gaps = _Gaps(*inputs)
    distances = gaps.weighted_sums(gaps.gaps.square_())
    if not gaps.kept_their_digits(distances):
        out = distances.new_empty(distances.squeeze(-2).mT.shape)
        _BY_DIFFERENCES.forward(inputs, [out], False)
        return out
    if gaps.present is not None:
        distances = distances.where(gaps.present, math.inf)
    return distances.squeeze(-2).mT


def _gradients(needs: Sequence[bool], *operands: Any) -> list[Tensor | None]:
    *inputs, grad = operands
    gaps = _Gaps(*inputs)
    squares = gaps.gaps.square()
    if not gaps.kept_their_digits(gaps.weighted_sums(squares)):
        wide = [widened(x) if need else x for x, need in zip(inputs, needs, strict=True)]
        found = iter(_BY_DIFFERENCES.backward(wide, [grad], needs, None))
        return [next(found) if need else None for need in needs]

    grad = kept_or_zero(grad.mT.unsqueeze(-2), gaps.present)
    pulls = gaps.gaps * (2 * grad.mT)
    if gaps.scores is not None:
        pulls.mul_(gaps.scores)
    gradients: list[Tensor | None] = [None] * 5
    gradients[0] = pulls.sum(-3).neg_() if needs[0] else None
    gradients[1] = kept_or_zero(gaps.weights @ pulls, gaps.keep) if needs[1] else None
    if needs[2]:
        of_logits = softmax_gradient(gaps.weights, gaps.shots @ pulls.mT, -2)
        gradients[2] = kept_or_zero(of_logits, gaps.keep).movedim(-1, -3)
    gradients[3] = (grad @ squares).squeeze(-2) if needs[3] else None
    return gradients


_BY_PRODUCTS = in_chunks(_PRODUCTS, _distances, _gradients)


def _passes(args: Sequence[Any], result: Tensor) -> Passes:
    query, support, _, scores, _ = args
    is_large = may_take_shortcut(query, result.numel() * support.shape[-2:].numel())
    return _BY_PRODUCTS if is_large and (scores is None or scores.amin() >= 0) else _BY_DIFFERENCES


PASSES = Passes(
    lambda args, outputs, save: _passes(args, outputs[0]).forward(args, outputs, save),
    lambda args, grads, needs, saved: _passes(args, grads[0]).backward(args, grads, needs, saved),
)
