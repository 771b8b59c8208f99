"""Weighted squared distances: from differences, or for a large call from matrix products of centred vectors.

With x and y measured from the queries' mean, the distance is Σ z x² + Σ z y² − 2 Σ z x y. Its error is a few roundings
of the first two terms. So a distance of at least half their sum has kept its digits, and only the other pairs, which
are *close*, are measured from differences. Equal vectors and numbers that are not finite are always among them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto.eager.chunks import Chunks, numbers_at_once
from fastproto.eager.common import Passes, in_chunks, may_take_shortcut
from fastproto.reference.dtypes import widened

_LEAST_ROWS = 8  # on each side, for a product to gain
_ROWS_FOR_CENTRE = 64
_MOST_CLOSE = 1 / 16  # the share of the pairs beyond which measuring all of them is quicker than picking those out

Gradients = Sequence[Tensor | None]


def _from_differences(query: Tensor, prototypes: Tensor, scores: Tensor | None) -> Tensor:
    squares = (widened(query).unsqueeze(-2) - widened(prototypes).unsqueeze(-3)).square_()
    return (squares if scores is None else squares * scores.unsqueeze(-3)).sum(-1)


def _gradients_from_differences(
    needs: Sequence[bool], query: Tensor, prototypes: Tensor, scores: Tensor | None, grad: Tensor
) -> Gradients:
    differences = widened(query).unsqueeze(-2) - widened(prototypes).unsqueeze(-3)
    pulls = differences * grad.unsqueeze(-1)
    grad_scores = (pulls * differences).sum(-3) if needs[2] else None
    if scores is not None:
        pulls.mul_(scores.unsqueeze(-3))
    return pulls.sum(-2).mul_(2) if needs[0] else None, pulls.sum(-3).mul_(-2) if needs[1] else None, grad_scores


_INPUTS = ("Q D", "N D", "N D")
_DIFFERENCES = Chunks(_INPUTS, ("Q N",), "Q N", lambda Q, N, D: Q * N * D)
_PRODUCTS = Chunks(_INPUTS, ("Q N",), "Q N", lambda Q, N, D: max(Q * N, Q * D, N * D), room=2)
_BY_DIFFERENCES = in_chunks(_DIFFERENCES, _from_differences, _gradients_from_differences)


def _centre_of(vectors: Tensor) -> Tensor:
    """Their mean, rounded to a power of two below their spread, so that integers stay exact and keep their ties."""
    sample = vectors[..., :: -(-vectors.shape[-2] // _ROWS_FOR_CENTRE), :].nan_to_num(0, 0, 0)
    mean = sample.mean(-2, keepdim=True)
    spread = (sample - mean).square_().mean((-2, -1), keepdim=True).sqrt_()
    step = spread.log2_().floor_().sub_(1).exp2_()
    rounded = (mean / step).round_().mul_(step)
    return rounded.where(rounded.isfinite(), sample[..., :1, :])


class _Expansion:
    """The distances of one chunk by products, and its close pairs; `close` is None if there are too many."""

    def __init__(self, query: Tensor, prototypes: Tensor, scores: Tensor | None, shape: torch.Size) -> None:
        self.inputs = [x.expand(*shape[:-2], -1, -1) for x in (query, prototypes, scores) if x is not None]
        centre = _centre_of(widened(query))
        self.x = x = query - centre
        self.y = y = prototypes - centre
        self.z = z = None if scores is None else widened(scores)
        self.zy = y if z is None else z * y
        # Half of Σ z x² + Σ z y².
        of_queries = x.square().sum(-1, keepdim=True).mul_(0.5) if z is None else x.square().mul_(0.5) @ z.mT
        self.half = of_queries + (self.zy * y).sum(-1).mul_(0.5).unsqueeze(-2)
        self.excess = torch.sub(self.half, x @ self.zy.mT, alpha=2).expand(shape)  # the distance less that half
        self.close = self._close_pairs()

    def _close_pairs(self) -> tuple[Tensor, ...] | None:
        """Most rows have none, and their extremes tell so."""
        rows = (~((self.excess.amin(-1) > 0) & self.excess.amax(-1).isfinite())).nonzero(as_tuple=True)
        excess = self.excess[rows]
        is_close = ~((excess > 0) & (excess < torch.inf))
        if is_close.sum() > _MOST_CLOSE * self.excess.numel():
            return None
        which, columns = is_close.nonzero(as_tuple=True)
        return *(index[which] for index in rows), columns

    def close_pairs(self) -> Iterator[tuple[Any, Any, Any, list[Any]]]:
        """Some of them at a time: their places among the pairs, the queries and the classes, and their own inputs."""
        assert self.close is not None
        size = max(1, numbers_at_once(self.x) // self.x.shape[-1])
        for start in range(0, len(self.close[0]), size):
            *batch, queries, classes = pairs = tuple(index[start : start + size] for index in self.close)
            places = (*batch, queries), (*batch, classes), (*batch, classes)
            vectors = [x[place].unsqueeze(-2) for x, place in zip(self.inputs, places, strict=False)]
            yield pairs, *places[:2], [*vectors, None][:3]


def _fill_by_products(query: Tensor, prototypes: Tensor, scores: Tensor | None, out: Tensor) -> None:
    expansion = _Expansion(query, prototypes, scores, out.shape)
    if expansion.close is None:
        return _BY_DIFFERENCES.forward((query, prototypes, scores), [out], False)
    torch.add(expansion.excess, expansion.half, out=out)
    for pairs, _, _, vectors in expansion.close_pairs():
        out[pairs] = _from_differences(*vectors).flatten()


def _gradients_by_products(
    needs: Sequence[bool], query: Tensor, prototypes: Tensor, scores: Tensor | None, grad: Tensor
) -> Gradients:
    expansion = _Expansion(query, prototypes, scores, grad.shape)
    if expansion.close is None or not (expansion.half.amax().isfinite() and grad.sum().isfinite()):
        wide = [x if x is None else widened(x) for x in (query, prototypes, scores)]
        found = iter(_BY_DIFFERENCES.backward(wide, [grad], needs, None))
        return [next(found) if need else None for need in needs]

    x, y, z = expansion.x, expansion.y, expansion.z
    far = grad.clone(memory_format=torch.contiguous_format)
    far[expansion.close] = 0
    gradients: list[Tensor | None] = [None] * 3
    if needs[0]:
        gradients[0] = (x * (far.sum(-1, keepdim=True) if z is None else far @ z)).sub_(far @ expansion.zy).mul_(2)
    if needs[1] or needs[2]:
        towards_queries = far.mT @ x
        pulls = (y * far.sum(-2).unsqueeze(-1)).sub_(towards_queries)
        gradients[1] = 2 * pulls if z is None else pulls.mul(z).mul_(2)
        gradients[2] = (far.mT @ x.square()).addcmul_(y, pulls.sub_(towards_queries)) if needs[2] else None
    for pairs, queries, classes, vectors in expansion.close_pairs():
        terms = _gradients_from_differences(needs, *vectors, grad[pairs].view(-1, 1, 1))  # type: ignore[call-arg]
        for total, places, term in zip(gradients, (queries, classes, classes), terms, strict=True):
            if total is not None and term is not None:
                total.index_put_(places, term.squeeze(-2), accumulate=True)
    return gradients


def takes_products(query: Tensor, prototypes: Tensor, scores: Tensor | None, pairs: int) -> bool:
    """With scores of both signs, a distance is a difference of sums anyway, and nothing would show a loss of digits."""
    if min(query.shape[-2], prototypes.shape[-2]) < _LEAST_ROWS:
        return False
    return may_take_shortcut(query, pairs * query.shape[-1]) and (scores is None or bool(scores.amin() >= 0))


def fill(inputs: Sequence[Any], out: Tensor, by_products: bool) -> None:
    if by_products:
        _PRODUCTS.fill(_fill_by_products, inputs, [out])
    else:
        _BY_DIFFERENCES.forward(inputs, [out], False)


def gradients(inputs: Sequence[Any], grad: Tensor, needs: Sequence[bool], by_products: bool) -> list[Tensor]:
    if by_products:
        return _PRODUCTS.backward(_gradients_by_products, inputs, [grad], needs)
    return _BY_DIFFERENCES.backward(inputs, [grad], needs, None)


def _forward(args: Sequence[Any], outputs: Sequence[Tensor], save: bool) -> None:
    query, prototypes, scores = args
    fill(args, outputs[0], takes_products(query, prototypes, scores, outputs[0].numel()))


def _backward(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: None) -> list[Tensor]:
    query, prototypes, scores = args
    return gradients(args, grads[0], needs, takes_products(query, prototypes, scores, grads[0].numel()))


PASSES = Passes(_forward, _backward)
