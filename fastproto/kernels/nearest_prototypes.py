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
from fastproto.kernels.common.batch import LAYOUT, Batch, Launchers, new_gradient, workspace
from fastproto.kernels.common.indexing import (
    divide,
    element_of,
    load_columns,
    place_of_gradient,
    row_pointers,
    rows_inside,
    store_gradient,
)
from fastproto.kernels.common.pieces import cdiv, cut
from fastproto.kernels.common.products import half_dot, split
from fastproto.kernels.tiles import tiles
from fastproto.kernels.weighted_sqdist import SUMS, add_sums, add_term
from fastproto.reference import smallest

# The two lengths of the list of the best, which is in registers.
FEW_SLOTS = 8
MOST_SLOTS = 32


@triton.jit
def _rough_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a bᵀ from two bfloat16 parts of each. Every term is right to 3 · 2⁻¹⁴ of its size."""
    a_high, a_low = split(a)
    b_high, b_low = split(b)
    total = half_dot(a_low.to(tl.bfloat16), tl.trans(b_high), total)
    total = half_dot(a_high, tl.trans(b_low.to(tl.bfloat16)), total)
    return half_dot(a_high, tl.trans(b_high), total)


@triton.jit
def _lower_bounds(
    Query: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor, Centre: tl.tensor,
    D: tl.constexpr, ACC: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Σ z x² − 2 Σ z x y + Σ z y² for the centred query x and prototype y, less a margin for every rounding.

    The sizes of the terms that go through tensor cores add up to at most 2 S, where S = Σ |z| (x² + y²). Their bfloat16
    parts lose under 2⁻¹¹ S, and their 6 D truncating additions under 24 D · 2⁻²⁴ S. The centring, the other sums and
    the exact distance itself lose under (8 D + 512) · 2⁻²⁴ S. Lowering each z by MARGIN |z| subtracts MARGIN · S.
    """
    MARGIN: tl.constexpr = 2.0**-11 + (32 * D + 512) * 2.0**-24
    TINY: tl.constexpr = 2.0**-100  # more than any one operation loses by underflow
    HUGE: tl.constexpr = 1e30  # beyond this, the exact sum may overflow where the bound did not
    total = tl.zeros((Query.shape[0], Prototypes.shape[0]), tl.float32)
    query_terms = tl.zeros((Query.shape[0], BLOCK_D), tl.float32)
    class_terms = tl.zeros((Prototypes.shape[0], BLOCK_D), tl.float32)
    for d in range(0, D, BLOCK_D):
        centre = load_columns(Centre, d, D, BLOCK_D).to(ACC)
        x = (load_columns(Query, d, D, BLOCK_D).to(ACC) - centre).to(tl.float32)
        y = (load_columns(Prototypes, d, D, BLOCK_D).to(ACC) - centre).to(tl.float32)
        if Scores is None:
            total = _rough_dot(x, y, total)
            query_terms += x * x
            class_terms += y * y
        else:
            z = load_columns(Scores, d, D, BLOCK_D).to(tl.float32)
            slack = MARGIN * tl.abs(z) + TINY
            total = _rough_dot(x, z * y, total)
            total = _rough_dot(-0.5 * x * x, z - slack, total)
            class_terms += (z - slack) * y * y - slack * 2.0**-80
    if Scores is None:
        squares = (1 - MARGIN) * (tl.sum(query_terms, 1)[:, None] + tl.sum(class_terms, 1)[None, :])
    else:
        squares = tl.sum(class_terms, 1)[None, :]
    bounds = squares - 2 * total - D * TINY
    return tl.where(tl.abs(bounds) < HUGE, bounds, float("-inf"))


@triton.jit
def _exact_distances(
    Query: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor, wanted: tl.tensor, D: tl.constexpr, ACC: tl.constexpr
) -> tl.tensor:
    """From each query to one class of its own."""
    sums = tl.zeros((Query.shape[0], SUMS), ACC)
    for d in tl.range(0, D, SUMS, loop_unroll_factor=2):
        query = load_columns(Query, d, D, SUMS, wanted).to(ACC)
        prototypes = load_columns(Prototypes, d, D, SUMS, wanted).to(ACC)
        scores = None if Scores is None else load_columns(Scores, d, D, SUMS, wanted).to(ACC)
        sums = add_term(sums, query, prototypes, scores)
    return add_sums(sums)


@triton.jit
def _rank(distances: tl.tensor) -> tl.tensor:
    """What distances are ordered by: NaN comes first."""
    return tl.where(distances != distances, float("-inf"), distances)


@triton.jit
def _worst(best: tl.tensor, classes: tl.tensor, in_use: tl.tensor) -> tl.tuple:
    """The rank and the class of the entry that a better one would replace."""
    rank = tl.max(tl.where(in_use, _rank(best), float("-inf")), 1, keep_dims=True)
    return rank, tl.max(tl.where(in_use & (_rank(best) == rank), classes, -1), 1, keep_dims=True)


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
    Query = row_pointers(Query + element_of(batch, 0) * Q * D, q, Q, D, BLOCK_Q)
    Prototypes += (element_of(batch, 1) * N + start) * D
    if Scores is not None:
        Scores += (element_of(batch, 2) * N + start) * D

    # The list is not sorted. It starts with classes past the end, at an infinite distance.
    slots = tl.arange(0, SLOTS)[None, :]
    best = tl.full((BLOCK_Q, SLOTS), float("inf"), ACC)
    classes = tl.broadcast_to(length + slots, (BLOCK_Q, SLOTS))
    worst, worst_class = _worst(best, classes, slots < k)
    columns = tl.arange(0, BLOCK_N)[None, :]
    for first in tl.range(0, length, BLOCK_N, disable_licm=True):
        ScoreRows = None if Scores is None else row_pointers(Scores, first, length, D, BLOCK_N)
        PrototypeRows = row_pointers(Prototypes, first, length, D, BLOCK_N)
        bounds = _lower_bounds(Query, PrototypeRows, ScoreRows, Prototypes, D, ACC, BLOCK_D)
        bounds = tl.where(inside & (columns < length - first), bounds, float("inf"))
        lowest = tl.min(bounds, 1, keep_dims=True)
        wanted = (lowest <= worst) & (lowest < float("inf"))
        while tl.max(wanted.to(tl.int32)) > 0:  # every query measures its most promising class
            column = tl.min(tl.where(bounds == lowest, columns, BLOCK_N), 1, keep_dims=True)
            n = first + column
            offsets = n.to(tl.int64) * D
            distance = _exact_distances(
                Query, Prototypes + offsets, None if Scores is None else Scores + offsets, wanted, D, ACC
            )
            is_better = (_rank(distance) < worst) | ((_rank(distance) == worst) & (n < worst_class))
            replaced = wanted & is_better & (classes == worst_class)
            best = tl.where(replaced, distance, best)
            classes = tl.where(replaced, n, classes)
            worst, worst_class = _worst(best, classes, slots < k)
            bounds = tl.where(columns == column, float("inf"), bounds)
            lowest = tl.min(bounds, 1, keep_dims=True)
            wanted = (lowest <= worst) & (lowest < float("inf"))

    places = ((number.to(tl.int64) * Q + q + tl.arange(0, BLOCK_Q)[:, None]) * pieces + piece) * k
    left = tl.broadcast_to(slots < k, (BLOCK_Q, SLOTS))
    for taken in range(k):  # the worst goes to the last place, and so on
        worst, worst_class = _worst(best, classes, left)
        is_worst = classes == worst_class
        tl.store(Distances + places + k - 1 - taken, tl.sum(tl.where(is_worst, best, 0), 1, keep_dims=True), inside)
        tl.store(Indices + places + k - 1 - taken, start + worst_class, inside)
        left &= ~is_worst


@triton.jit(do_not_specialize=[*LAYOUT, "Grad", "Indices", "Q", "N", "k"])
def _query_gradient(
    Query: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor, Grad: tl.tensor, Indices: tl.tensor,
    GradQuery: tl.tensor, middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, N: tl.tensor,
    k: tl.tensor, D: tl.constexpr, ACC: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns some features of one query, and gathers its k classes."""
    number, _, q, d = place_of_gradient(Q, 1, D, 1, BLOCK_D)
    batch = (number, middle, inner, varies)
    query = load_columns(Query + (element_of(batch, 0) * Q + q) * D, d, D, BLOCK_D).to(ACC)
    Prototypes += element_of(batch, 1) * N * D
    if Scores is not None:
        Scores += element_of(batch, 2) * N * D
    first = (number.to(tl.int64) * Q + q) * k
    total = tl.zeros((1, BLOCK_D), tl.float64)
    for place in range(k):
        n = tl.load(Indices + first + place)
        pull = tl.load(Grad + first + place) * (query - load_columns(Prototypes + n * D, d, D, BLOCK_D).to(ACC))
        if Scores is not None:
            pull *= load_columns(Scores + n * D, d, D, BLOCK_D).to(ACC)
        total += pull
    store_gradient(GradQuery, number, 0, 1, q, Q, d, 2 * total, D)


@triton.jit(do_not_specialize=[*LAYOUT, "Q", "N", "k"])
def _class_gradients(
    Query: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor, SortedGrad: tl.tensor, SortedQueries: tl.tensor,
    Starts: tl.tensor, GradPrototypes: tl.tensor, GradScores: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, N: tl.tensor, k: tl.tensor,
    D: tl.constexpr, ACC: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns some features of one class, and gathers the queries that chose it. They may be all of them."""
    number, _, n, d = place_of_gradient(N, 1, D, 1, BLOCK_D)
    batch = (number, middle, inner, varies)
    Query += element_of(batch, 0) * Q * D
    SortedGrad += number.to(tl.int64) * Q * k
    SortedQueries += number.to(tl.int64) * Q * k
    Starts += number.to(tl.int64) * (N + 1) + n
    start = tl.load(Starts)
    stop = tl.load(Starts + 1)
    prototype = load_columns(Prototypes + (element_of(batch, 1) * N + n) * D, d, D, BLOCK_D, start < stop).to(ACC)
    gaps = tl.zeros((1, BLOCK_D), tl.float64)
    squares = tl.zeros((1, BLOCK_D), tl.float64)
    for place in range(start, stop):
        gap = load_columns(Query + tl.load(SortedQueries + place) * D, d, D, BLOCK_D).to(ACC) - prototype
        weighted_gap = tl.load(SortedGrad + place) * gap
        gaps += weighted_gap
        squares += weighted_gap * gap

    if Scores is not None:
        gaps *= load_columns(Scores + (element_of(batch, 2) * N + n) * D, d, D, BLOCK_D, start < stop).to(ACC)
    if GradPrototypes is not None:
        store_gradient(GradPrototypes, number, 0, 1, n, N, d, -2 * gaps, D)
    if GradScores is not None:
        store_gradient(GradScores, number, 0, 1, n, N, d, squares, D)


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
    Q, D = query.shape[-2:]
    N = prototypes.shape[-2]
    k = slots.shape[-1]
    options = tiles("search_backward", prototypes)
    programs_a_row = batch.size * cdiv(D, options["BLOCK_D"])
    sizes = (*batch.layout, Q, N, k, D)
    grad_query = new_gradient(batch, query, 2) if needs[0] else None
    grad_prototypes = new_gradient(batch, prototypes, 2) if needs[1] else None
    grad_scores = new_gradient(batch, prototypes, 2) if needs[2] else None
    if needs[0]:
        _query_gradient[(programs_a_row * Q,)](query, prototypes, scores, grad, indices, grad_query, *sizes, **options)
    if needs[1] or needs[2]:
        # Sorting the choices by class lets each class sum its own, in a fixed order and without atomics.
        classes, order = indices.view(batch.size, Q * k).sort(stable=True)
        starts = torch.searchsorted(
            classes, torch.arange(N + 1, device=query.device).expand(batch.size, -1).contiguous()
        )
        sorted_grad = grad.view(batch.size, Q * k).gather(1, order)
        _class_gradients[(programs_a_row * N,)](
            query, prototypes, scores, sorted_grad, order // k, starts, grad_prototypes, grad_scores, *sizes, **options
        )
    return grad_query, grad_prototypes, grad_scores, None


nearest_prototypes = Launchers((2, 2, 2, 1), _forward, _backward)
