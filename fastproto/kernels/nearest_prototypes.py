"""The k smallest weighted distances of each query, with the very bits that `weighted_sqdist` gives.

Tensor cores give a lower bound for each distance in a tile. Only a class whose bound does not exceed the query's k-th
best distance so far is then measured exactly. Backward reads the chosen classes alone.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels import weighted_sqdist
from fastproto.kernels.chosen_pairs import pair_gradients
from fastproto.kernels.common.batch import LAYOUT, Batch, Launchers, workspace
from fastproto.kernels.common.best_list import rank, worst_entry
from fastproto.kernels.common.indexing import (
    divide,
    element_of,
    row_pointers,
    rows_inside,
)
from fastproto.kernels.common.pieces import cdiv, cut
from fastproto.kernels.distance_screen import exact_distances, lower_bounds
from fastproto.kernels.tiles import tiles
from fastproto.reference import smallest

# The two lengths of the list of the best, which is in registers.
FEW_SLOTS = 8
MOST_SLOTS = 32


@triton.constexpr_function
def _input(name: str) -> int:
    return {"query": 0, "prototypes": 1, "scores": 2}[name]


@triton.jit(do_not_specialize=[*LAYOUT, "Q", "N", "k", "pieces", "piece_length"])
def _search(
    Query: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor, Distances: tl.tensor, Indices: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, N: tl.tensor, k: tl.tensor,
    pieces: tl.tensor, piece_length: tl.tensor, D: tl.constexpr, SLOTS: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a tile of the queries, and finds their best in one piece of the classes: (Q, pieces, k)."""
    rest, query_tile = divide(tl.program_id(0), tl.cdiv(Q, BLOCK_Q))
    number, piece = divide(rest, pieces)
    batch = (number, middle, inner, varies)
    q = query_tile * BLOCK_Q
    start = piece * piece_length
    length = tl.minimum(piece_length, N - start).to(tl.int32)
    inside = rows_inside(q, Q, BLOCK_Q)
    Query = row_pointers(Query + element_of(batch, _input("query")) * Q * D, q, Q, D, BLOCK_Q)
    Prototypes += (element_of(batch, _input("prototypes")) * N + start) * D
    if Scores is not None:
        Scores += (element_of(batch, _input("scores")) * N + start) * D

    # The list is not sorted. It starts with classes past the end, at an infinite distance.
    slots = tl.arange(0, SLOTS)[None, :]
    best = tl.full((BLOCK_Q, SLOTS), float("inf"), ACC)
    classes = tl.broadcast_to(length + slots, (BLOCK_Q, SLOTS))
    worst, worst_class = worst_entry(best, classes, slots < k)
    columns = tl.arange(0, BLOCK_N)[None, :]
    for first in tl.range(0, length, BLOCK_N, disable_licm=True):
        ScoreRows = None if Scores is None else row_pointers(Scores, first, length, D, BLOCK_N)
        PrototypeRows = row_pointers(Prototypes, first, length, D, BLOCK_N)
        bounds = lower_bounds(Query, PrototypeRows, ScoreRows, Prototypes, D, ACC, BLOCK_D)
        bounds = tl.where(inside & (columns < length - first), bounds, float("inf"))
        lowest = tl.min(bounds, 1, keep_dims=True)
        wanted = (lowest <= worst) & (lowest < float("inf"))
        while tl.max(wanted.to(tl.int32)) > 0:  # every query measures its most promising class
            column = tl.min(tl.where(bounds == lowest, columns, BLOCK_N), 1, keep_dims=True)
            n = first + column
            offsets = n.to(tl.int64) * D
            distance = exact_distances(
                Query, Prototypes + offsets, None if Scores is None else Scores + offsets, wanted, D, ACC
            )
            is_better = (rank(distance) < worst) | ((rank(distance) == worst) & (n < worst_class))
            replaced = wanted & is_better & (classes == worst_class)
            best = tl.where(replaced, distance, best)
            classes = tl.where(replaced, n, classes)
            worst, worst_class = worst_entry(best, classes, slots < k)
            bounds = tl.where(columns == column, float("inf"), bounds)
            lowest = tl.min(bounds, 1, keep_dims=True)
            wanted = (lowest <= worst) & (lowest < float("inf"))

    places = ((number.to(tl.int64) * Q + q + tl.arange(0, BLOCK_Q)[:, None]) * pieces + piece) * k
    left = tl.broadcast_to(slots < k, (BLOCK_Q, SLOTS))
    for taken in range(k):  # the worst goes to the last place, and so on
        worst, worst_class = worst_entry(best, classes, left)
        is_worst = classes == worst_class
        tl.store(Distances + places + k - 1 - taken, tl.sum(tl.where(is_worst, best, 0), 1, keep_dims=True), inside)
        tl.store(Indices + places + k - 1 - taken, start + worst_class, inside)
        left &= ~is_worst


def _forward(
    batch: Batch, query: Tensor, prototypes: Tensor, scores: Tensor | None, slots: Tensor, distances: Tensor,
    indices: Tensor,
) -> None:  # fmt: skip
    Q, D = query.shape[-2:]
    N = prototypes.shape[-2]
    k = slots.shape[-1]
    if k > MOST_SLOTS:
        return _from_all_distances(batch, query, prototypes, scores, distances, indices)
    options = tiles("search" if scores is None else "weighted_search", prototypes)
    programs = batch.size * cdiv(Q, options["BLOCK_Q"])
    pieces = cut(N, programs * options["num_warps"], options["BLOCK_N"], longest=1 << 30)
    found = distances, indices
    if pieces.number > 1:
        shape = (*batch.shape, Q, pieces.number * k)
        found = distances.new_empty(shape), indices.new_empty(shape)
    _search[(programs * pieces.number,)](
        query, prototypes, scores, *found, *batch.layout, Q, N, k, *pieces, D,
        FEW_SLOTS if k <= FEW_SLOTS else MOST_SLOTS, **options,
    )  # fmt: skip
    if pieces.number > 1:
        best, places = smallest(found[0], k)
        distances.copy_(best)
        torch.gather(found[1], -1, places, out=indices)


def _from_all_distances(
    batch: Batch, query: Tensor, prototypes: Tensor, scores: Tensor | None, distances: Tensor, indices: Tensor
) -> None:
    """For a k too large for registers: sorts the distances to one block of classes after another into the best."""
    N = prototypes.shape[-2]
    k = distances.shape[-1]
    step = 8 * cdiv(max(k, workspace(query.device) // distances.shape[:-1].numel()), 8)
    best = distances[..., :0]
    classes = indices[..., :0]
    for start in range(0, N, step):
        stop = min(N, start + step)
        block = distances.new_empty(*distances.shape[:-1], stop - start)
        block_scores = None if scores is None else scores[..., start:stop, :].contiguous()
        weighted_sqdist.forward(batch, query, prototypes[..., start:stop, :].contiguous(), block_scores, block)
        block_classes = torch.arange(start, stop, device=query.device).expand(block.shape)
        best, places = smallest(torch.cat([best, block], -1), k)
        classes = torch.cat([classes, block_classes], -1).gather(-1, places)
    distances.copy_(best)
    indices.copy_(classes)


def _backward(
    batch: Batch, needs: Sequence[bool], query: Tensor, prototypes: Tensor, scores: Tensor | None, slots: Tensor,
    grad: Tensor, indices: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    return *pair_gradients(batch, needs, query, prototypes, scores, grad, indices), None


nearest_prototypes = Launchers((2, 2, 2, 1), _forward, _backward)
