"""Σ_d z_nd (q_d − c_nd)², and its gradients, all from differences.

Matrix products would be quicker, but they lose the digits of a pair that is close and far from the others, and leave
equal vectors with a gradient that is not 0.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.common.batch import LAYOUT, Batch, Launchers, new_gradient
from fastproto.kernels.common.indexing import (
    divide,
    element_of,
    flag,
    load_wide,
    place_of_gradient,
    row_pointers,
    rows_inside,
    store_gradient,
)
from fastproto.kernels.common.pieces import cdiv, cut
from fastproto.kernels.tiles import tiles

# A distance is this many running sums, of every sixteenth feature, which `add_sums` then adds in a fixed order. So its
# bits depend neither on its neighbours nor on the tile sizes, and the search finds the very same number.
SUMS = tl.constexpr(16)
SHORTEST_PIECE = 16  # rows of the other side, in backward


@triton.constexpr_function
def _input(name: str) -> int:
    return {"query": 0, "prototypes": 1, "scores": 2}[name]


@triton.jit
def add_term(sums: tl.tensor, query: tl.tensor, prototype: tl.tensor, scores: tl.tensor) -> tl.tensor:
    gap = query - prototype
    return tl.fma(gap if scores is None else scores * gap, gap, sums)


@triton.jit
def add_sums(sums: tl.tensor) -> tl.tensor:
    """(rows, SUMS) → (rows, 1), pair by pair."""
    for _ in tl.static_range(4):
        sums = tl.sum(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)), 2)
    return sums


@triton.jit
def _add_features(
    sums: tl.tuple, Query: tl.tensor, queries: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor, d: tl.tensor,
    END: tl.constexpr, D: tl.constexpr, ACC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Adds the terms of SUMS features, from d on and before END, to each query's sums."""
    prototypes = load_wide(Prototypes, d, END, SUMS, ACC)
    scores = None if Scores is None else load_wide(Scores, d, END, SUMS, ACC)
    updated: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        query = load_wide(Query + tl.minimum(i, queries - 1) * D, d, END, SUMS, ACC)
        updated += (add_term(sums[i], query, prototypes, scores),)
    return updated


@triton.jit
def distance_columns(
    Query: tl.tensor, queries: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor,
    D: tl.constexpr, ACC: tl.constexpr, BLOCK_Q: tl.constexpr, UNROLL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each of BLOCK_Q queries, of which `queries` exist, its distances to a column of prototypes."""
    sums = (tl.zeros((Prototypes.shape[0], SUMS), ACC),) * BLOCK_Q
    WHOLE: tl.constexpr = D // SUMS * SUMS  # these features need no mask
    for d in tl.range(0, WHOLE, SUMS, loop_unroll_factor=UNROLL):
        sums = _add_features(sums, Query, queries, Prototypes, Scores, d, WHOLE, D, ACC)
    if WHOLE < D:
        sums = _add_features(sums, Query, queries, Prototypes, Scores, WHOLE, D, D, ACC)
    columns: tl.tuple = ()
    for i in tl.static_range(BLOCK_Q):
        columns += (add_sums(sums[i]),)
    return columns


@triton.jit(do_not_specialize=[*LAYOUT, "Q", "N"])
def _distances(
    Query: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor, Out: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, N: tl.tensor, D: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_N: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """The threads share out the classes and the sums, and each one keeps all of the program's queries in registers."""
    rest, query_tile = divide(tl.program_id(0), tl.cdiv(Q, BLOCK_Q))
    number, class_tile = divide(rest, tl.cdiv(N, BLOCK_N))
    batch = (number, middle, inner, varies)
    q = query_tile * BLOCK_Q
    n = class_tile * BLOCK_N
    Query += (element_of(batch, _input("query")) * Q + q) * D
    Prototypes = row_pointers(Prototypes + element_of(batch, _input("prototypes")) * N * D, n, N, D, BLOCK_N)
    if Scores is not None:
        Scores = row_pointers(Scores + element_of(batch, _input("scores")) * N * D, n, N, D, BLOCK_N)

    columns = distance_columns(Query, Q - q, Prototypes, Scores, D, ACC, BLOCK_Q, UNROLL)
    Out += (number.to(tl.int64) * Q + q) * N + n + tl.arange(0, BLOCK_N)[:, None]
    for i in tl.static_range(BLOCK_Q):
        tl.store(Out, columns[i], rows_inside(n, N, BLOCK_N) & flag(q + i < Q))
        Out += N


@triton.jit(do_not_specialize=[*LAYOUT, "Grad", "Q", "N", "pieces", "piece_length"])
def _query_gradient(
    Query: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor, Grad: tl.tensor, GradQuery: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, N: tl.tensor,
    pieces: tl.tensor, piece_length: tl.tensor, D: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps a tile of the queries in registers while its piece of the classes goes by."""
    number, piece, q, d = place_of_gradient(Q, pieces, D, BLOCK_Q, BLOCK_D)
    batch = (number, middle, inner, varies)
    start = piece * piece_length
    query = load_wide(
        row_pointers(Query + element_of(batch, _input("query")) * Q * D, q, Q, D, BLOCK_Q), d, D, BLOCK_D, ACC
    )
    Prototypes += (element_of(batch, _input("prototypes")) * N + start) * D
    if Scores is not None:
        Scores += (element_of(batch, _input("scores")) * N + start) * D
    Grad = row_pointers(Grad + number.to(tl.int64) * Q * N + start, q, Q, N.to(tl.int64), BLOCK_Q)

    total = tl.zeros((BLOCK_Q, BLOCK_D), ACC)
    for _ in tl.range(tl.minimum(piece_length, N - start), loop_unroll_factor=UNROLL):
        pull = query - load_wide(Prototypes, d, D, BLOCK_D, ACC)
        if Scores is not None:
            pull *= load_wide(Scores, d, D, BLOCK_D, ACC)
            Scores += D
        total += tl.load(Grad) * pull
        Prototypes += D
        Grad += 1
    store_gradient(GradQuery, number, piece, pieces, q, Q, d, 2 * total, D)


@triton.jit(do_not_specialize=[*LAYOUT, "Grad", "Q", "N", "pieces", "piece_length"])
def _class_gradients(
    Query: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor, Grad: tl.tensor,
    GradPrototypes: tl.tensor, GradScores: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, N: tl.tensor,
    pieces: tl.tensor, piece_length: tl.tensor, D: tl.constexpr,
    ACC: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps a tile of the prototypes in registers while its piece of the queries goes by."""
    number, piece, n, d = place_of_gradient(N, pieces, D, BLOCK_N, BLOCK_D)
    batch = (number, middle, inner, varies)
    start = piece * piece_length
    Query += (element_of(batch, _input("query")) * Q + start) * D
    Prototypes = row_pointers(Prototypes + element_of(batch, _input("prototypes")) * N * D, n, N, D, BLOCK_N)
    prototypes = load_wide(Prototypes, d, D, BLOCK_D, ACC)
    Grad += (number.to(tl.int64) * Q + start) * N + n
    inside = rows_inside(n, N, BLOCK_N)

    gaps = tl.zeros((BLOCK_N, BLOCK_D), ACC)
    squares = tl.zeros((BLOCK_N, BLOCK_D), ACC)
    for _ in tl.range(tl.minimum(piece_length, Q - start), loop_unroll_factor=UNROLL):
        gap = load_wide(Query, d, D, BLOCK_D, ACC) - prototypes
        weighted_gap = tl.load(Grad + tl.arange(0, BLOCK_N)[:, None], inside) * gap
        gaps += weighted_gap
        squares += weighted_gap * gap
        Query += D
        Grad += N

    if Scores is not None:
        Scores = row_pointers(Scores + element_of(batch, _input("scores")) * N * D, n, N, D, BLOCK_N)
        gaps *= load_wide(Scores, d, D, BLOCK_D, ACC)
    if GradPrototypes is not None:
        store_gradient(GradPrototypes, number, piece, pieces, n, N, d, -2 * gaps, D)
    if GradScores is not None:
        store_gradient(GradScores, number, piece, pieces, n, N, d, squares, D)


def forward(batch: Batch, query: Tensor, prototypes: Tensor, scores: Tensor | None, out: Tensor) -> None:
    Q, D = query.shape[-2:]
    N = prototypes.shape[-2]
    options = tiles("distances", prototypes)
    programs = batch.size * cdiv(Q, options["BLOCK_Q"]) * cdiv(N, options["BLOCK_N"])
    _distances[(programs,)](query, prototypes, scores, out, *batch.layout, Q, N, D, **options)


def _backward(
    batch: Batch, needs: Sequence[bool], query: Tensor, prototypes: Tensor, scores: Tensor | None, grad: Tensor
) -> tuple[Tensor | None, ...]:
    Q, D = query.shape[-2:]
    N = prototypes.shape[-2]
    inputs = (query, prototypes, scores, grad)
    grad_query = grad_prototypes = grad_scores = None
    if needs[0]:
        options = tiles("distances_query_gradient", query)
        programs = batch.size * cdiv(Q, options["BLOCK_Q"]) * cdiv(D, options["BLOCK_D"])
        pieces = cut(N, programs, SHORTEST_PIECE)
        grad_query = new_gradient(batch, query, 2, pieces.number)
        _query_gradient[(programs * pieces.number,)](*inputs, grad_query, *batch.layout, Q, N, *pieces, D, **options)
    if needs[1] or needs[2]:
        options = tiles("distances_class_gradients", prototypes)
        programs = batch.size * cdiv(N, options["BLOCK_N"]) * cdiv(D, options["BLOCK_D"])
        pieces = cut(Q, programs, SHORTEST_PIECE)
        grad_prototypes = new_gradient(batch, prototypes, 2, pieces.number) if needs[1] else None
        grad_scores = new_gradient(batch, prototypes, 2, pieces.number) if needs[2] else None
        _class_gradients[(programs * pieces.number,)](
            *inputs, grad_prototypes, grad_scores, *batch.layout, Q, N, *pieces, D, **options
        )
    return grad_query, grad_prototypes, grad_scores


weighted_sqdist = Launchers((2, 2, 2), forward, _backward)
