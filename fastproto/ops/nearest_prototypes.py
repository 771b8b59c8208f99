"""Exact search. The private op takes k as the length of a tensor, `slots`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto import reference
from fastproto.eager import nearest_prototypes as eager
from fastproto.eager.weighted_sqdist import fill as fill_distances
from fastproto.ops.core.integers import as_integer, slots_for
from fastproto.ops.core.op import Op, check_call, register_composite, runs_cpp
from fastproto.ops.core.signature import Input, Signature
from fastproto.ops.core.trial import Trial
from fastproto.torch_internals import can_skip_dispatcher

_QUERIES_A_THREAD = 32
_CLASSES_A_THREAD = 2048


def _check_k(sizes: Mapping[str, int]) -> str | None:
    if sizes["k"] > sizes["N"]:
        return f"k must be from 0 to the number of prototypes, {sizes['N']}; got {sizes['k']}"
    return None


def _formula(query: Tensor, prototypes: Tensor, scores: Tensor | None, slots: Tensor) -> tuple[Tensor, Tensor]:
    distances = reference.weighted_sqdist(query, prototypes, scores)
    shape = torch.broadcast_shapes(distances.shape[:-2], slots.shape[:-1])
    return reference.smallest(distances.expand(*shape, -1, -1), slots.shape[-1])


def _distances_at(args: Sequence[Any], classes: Tensor) -> Tensor:
    """A class that is named twice gets NaN."""
    query, prototypes, *_ = args
    distances = query.new_empty(*query.shape[:-1], prototypes.shape[-2])
    fill_distances(args[:3], distances, by_products=False)
    has_repeats = (classes.sort().values.diff() == 0).any(-1, keepdim=True)
    return distances.gather(-1, classes).masked_fill(has_repeats, math.nan)


_INPUTS = (Input("query", "Q D"), Input("prototypes", "N D"), Input("feature_scores", "N D", optional=True))
_SIGNATURE = Signature("nearest_prototypes", _INPUTS, ("Q N",))
_SLOTS = Input("slots", "k", is_mask=True)
OP = Op(
    Signature(
        "_nearest_prototypes", (*_INPUTS, _SLOTS), ("Q k", "Q k"), widens=True, positions=1, check_sizes=_check_k
    ),
    _formula,
    eager=eager.PASSES,
    trial=Trial({"Q": 130, "N": 260}, largest={"k": 40}, needs_bfloat16=lambda *_: True, values_at=_distances_at),
    cpp_backward=eager.PASSES.backward,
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
    slots = checked_slots(*tensors, k)
    if not torch.compiler.is_compiling() and runs_cpp(query) and can_skip_dispatcher(tensors):
        return search_in_pieces(OP, query, [prototypes, feature_scores], slots)
    return OP(*tensors, slots)


def checked_slots(query: Tensor, prototypes: Tensor, scores: Tensor | None, k: int) -> Tensor:
    """Checks the arguments, and gives a tensor of length k."""
    N = check_call(_SIGNATURE, (query, prototypes, scores)).shapes[0][-1]
    k = as_integer("nearest_prototypes", "k", k)
    if k < 0 or k > N:
        raise ValueError(f"nearest_prototypes: k must be from 0 to the number of prototypes, {N}; got {k}")
    return slots_for(k, query)


def search_in_pieces(
    search: Callable[..., tuple[Tensor, Tensor]], query: Tensor, of_classes: Sequence[Any], slots: Tensor
) -> tuple[Tensor, Tensor]:
    """`search(query, *of_classes, slots)`. With too few queries to keep every thread busy, they share out the classes.

    `of_classes` are tensors with a row for each class, or None; the first is the prototypes.
    """
    N = of_classes[0].shape[-2]
    pieces = N // max(_CLASSES_A_THREAD, len(slots))
    if pieces > 1:
        sets = max(x.shape[:-2].numel() for x in (query, *of_classes) if x is not None)
        busy_threads = sets * -(-query.shape[-2] // _QUERIES_A_THREAD)
        pieces = min(pieces, -(-torch.get_num_threads() // max(busy_threads, 1)))
    if pieces < 2:
        return search(query, *of_classes, slots)
    size, left_over = divmod(N, pieces)
    # The first few classes are searched apart, so that the others divide into equal pieces.
    others = [x if x is None else x[..., left_over:, :].unflatten(-2, (pieces, size)) for x in of_classes]
    distances, indices = search(query.unsqueeze(-3), *others, slots)
    indices = indices + torch.arange(left_over, N, size).view(-1, 1, 1)
    distances, indices = (x.movedim(-3, -2).flatten(-2) for x in (distances, indices))
    if left_over:
        first = [x if x is None else x[..., :left_over, :] for x in of_classes]
        first_distances, first_indices = search(query, *first, slots[:left_over])
        distances = torch.cat([first_distances, distances], -1)
        indices = torch.cat([first_indices, indices], -1)
    distances, places = reference.smallest(distances, len(slots))
    return distances, indices.gather(-1, places)


register_composite(
    _SIGNATURE,
    nearest_prototypes,
    "(Tensor query, Tensor prototypes, SymInt k=1, Tensor? feature_scores=None) -> (Tensor, Tensor)",
)
