"""The private op learns k from the length of a tensor, and its backward reads the k chosen classes alone."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto import reference
from fastproto.ops.op import Op, checked, is_direct, register_composite, runs_cpp
from fastproto.ops.signature import Input, Signature

_NUMBERS_AT_ONCE = 1 << 20  # in backward
_QUERIES_A_THREAD, _CLASSES_A_THREAD = 32, 2048


def _too_few(sizes: Mapping[str, int]) -> str | None:
    return (
        f"k must be from 0 to the number of prototypes, {sizes['N']}; got {sizes['k']}"
        if sizes["k"] > sizes["N"]
        else None
    )


def _formula(query: Tensor, prototypes: Tensor, scores: Tensor | None, slots: Tensor) -> tuple[Tensor, Tensor]:
    distances = reference.weighted_sqdist(query, prototypes, scores)
    shape = torch.broadcast_shapes(distances.shape[:-2], slots.shape[:-1])
    return reference.smallest(distances.expand(*shape, -1, -1), slots.shape[-1])


def _gradients(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor]:
    """For the C++ back end, in plain PyTorch: a block of features and of pairs at a time, summed in float64."""
    (query, *_), (grad, classes) = args, grads
    queries = torch.arange(query.shape[-2], device=query.device).unsqueeze(-1)

    def rows_of(x: Tensor, index: Tensor) -> Tensor:
        starts = torch.arange(math.prod(x.shape[:-2]), device=x.device).view(*x.shape[:-2], 1, 1) * x.shape[-2]
        return (starts + index).expand(classes.shape).flatten()

    inputs = [x for x in args[:3] if x is not None]
    rows, grad = list(map(rows_of, inputs, (queries, classes, classes))), grad.reshape(-1, 1)
    results = [x.new_empty(x.shape) if need else None for x, need in zip(inputs, needs, strict=False)]
    width = max(1, min(query.shape[-1], _NUMBERS_AT_ONCE // max(math.prod(x.shape[:-1]) for x in inputs)))
    for start in range(0, query.shape[-1], width):
        blocks = [x[..., start : start + width].flatten(0, -2) for x in inputs]
        sums = [
            None if y is None else torch.zeros_like(x, dtype=torch.float64)
            for x, y in zip(blocks, results, strict=True)
        ]
        for g, *chosen in zip(*(x.split(_NUMBERS_AT_ONCE // 4 // width + 1) for x in (grad, *rows)), strict=True):
            q, c, *z = (x.index_select(0, index).double() for x, index in zip(blocks, chosen, strict=True))
            pull = 2 * g * (q - c) * (z[0] if z else 1)
            for total, index, term in zip(sums, chosen, (pull, -pull, g * (q - c).square()), strict=False):
                if total is not None:
                    total.index_add_(0, index, term)
        for result, total in zip(results, sums, strict=True):
            if result is not None and total is not None:
                result.flatten(0, -2)[:, start : start + width] = total
    return [x for x in results if x is not None]


_INPUTS = (Input("query", "Q D"), Input("prototypes", "N D"), Input("feature_scores", "N D", optional=True))
_SIGNATURE = Signature("nearest_prototypes", _INPUTS, ("Q N",))
_SLOTS = Input("slots", "k", is_mask=True)
OP = Op(
    Signature("_nearest_prototypes", (*_INPUTS, _SLOTS), ("Q k", "Q k"), widens=True, positions=1, objection=_too_few),
    _formula,
    gradients=_gradients,
)


def nearest_prototypes(
    query: Tensor, prototypes: Tensor, k: int = 1, feature_scores: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The k smallest of `weighted_sqdist` for each query, without the Q × N matrix.

    Args:
        query: (..., Q, D).
        prototypes: (..., N, D).
        k: at most N.
        feature_scores: (..., N, D), of any sign.

    Returns:
        The distances and the int64 indices, each (..., Q, k), nearest first. The lowest index wins a tie, and a NaN
        distance comes first. Distances of half-precision inputs are float32.
    """
    tensors = query, prototypes, feature_scores
    *queries, N = checked(_SIGNATURE, tensors).shapes[0]
    if not isinstance(k, int | torch.SymInt):
        if not hasattr(k, "__index__"):
            raise TypeError(f"nearest_prototypes: k must be an integer, got {type(k).__name__}")
        k = operator.index(k)
    if k < 0 or k > N:
        raise ValueError(f"nearest_prototypes: k must be from 0 to the number of prototypes, {N}; got {k}")
    slots = torch.empty(k, dtype=torch.bool, device=query.device)
    if not torch.compiler.is_compiling() and runs_cpp(query) and is_direct(tensors):
        busy = math.prod(queries[:-1]) * -(-queries[-1] // _QUERIES_A_THREAD)
        pieces = min(-(-torch.get_num_threads() // max(busy, 1)), N // max(_CLASSES_A_THREAD, k))
        if pieces > 1:
            return _in_pieces(query, prototypes, feature_scores, slots, pieces)
    return OP(*tensors, slots)


def _in_pieces(
    query: Tensor, prototypes: Tensor, scores: Tensor | None, slots: Tensor, pieces: int
) -> tuple[Tensor, Tensor]:
    """Too few queries to keep every thread busy: the threads share out the classes instead."""
    size, rest = divmod(prototypes.shape[-2], pieces)
    body = [x if x is None else x[..., rest:, :].unflatten(-2, (pieces, size)) for x in (prototypes, scores)]
    distances, indices = OP(query.unsqueeze(-3), *body, slots)
    indices = indices + rest + size * torch.arange(pieces).view(-1, 1, 1)
    first = OP(query, *(x if x is None else x[..., :rest, :] for x in (prototypes, scores)), slots[:rest])
    distances, indices = (
        torch.cat([x, y.movedim(-3, -2).flatten(-2)], -1) for x, y in zip(first, (distances, indices), strict=True)
    )
    distances, places = reference.smallest(distances, len(slots))
    return distances, indices.gather(-1, places)


register_composite(
    _SIGNATURE,
    nearest_prototypes,
    "(Tensor query, Tensor prototypes, SymInt k=1, Tensor? feature_scores=None) -> (Tensor, Tensor)",
)
