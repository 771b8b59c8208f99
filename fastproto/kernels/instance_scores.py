"""Σ_d tanh(q_d s_nkd), with the N × K shots numbered as one list of M.

The formula is the same from both sides, so one backward kernel gives either gradient. It finds the slopes twice; to
share them, it would have to write a partial gradient for every tile of the other side.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.common.arithmetic import tanh, tanh_slope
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

SHORTEST_PIECE = 8  # rows of the other side, in backward


@triton.constexpr_function
def _input(name: str) -> int:
    return {"query": 0, "support": 1}[name]


@triton.jit(do_not_specialize=[*LAYOUT, "Q", "M"])
def _scores(
    Query: tl.tensor, Shots: tl.tensor, Out: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, M: tl.tensor, D: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """The threads share out the shots and the features, and each one keeps a sum for all of the program's queries."""
    rest, query_tile = divide(tl.program_id(0), tl.cdiv(Q, BLOCK_Q))
    number, shot_tile = divide(rest, tl.cdiv(M, BLOCK_M))
    batch = (number, middle, inner, varies)
    q = query_tile * BLOCK_Q
    m = shot_tile * BLOCK_M
    Query += (element_of(batch, _input("query")) * Q + q) * D
    Shots = row_pointers(Shots + element_of(batch, _input("support")) * M * D, m, M, D, BLOCK_M)

    sums = (tl.zeros((BLOCK_M, BLOCK_D), ACC),) * BLOCK_Q
    for d in range(0, D, BLOCK_D):
        shots = load_wide(Shots, d, D, BLOCK_D, ACC)
        updated: tl.tuple = ()
        for i in tl.static_range(BLOCK_Q):
            query = load_wide(Query + i * D, d, D, BLOCK_D, ACC, q + i < Q)
            updated += (sums[i] + tanh(query * shots),)
        sums = updated

    Out += (number.to(tl.int64) * Q + q) * M + m + tl.arange(0, BLOCK_M)[:, None]
    for i in tl.static_range(BLOCK_Q):
        tl.store(Out, tl.sum(sums[i], 1, keep_dims=True), rows_inside(m, M, BLOCK_M) & flag(q + i < Q))
        Out += M


@triton.jit(do_not_specialize=[*LAYOUT, "Grad", "rows", "others", "pieces", "piece_length"])
def _gradient(
    Own: tl.tensor, Other: tl.tensor, Grad: tl.tensor, GradOwn: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, rows: tl.tensor, others: tl.tensor,
    pieces: tl.tensor, piece_length: tl.tensor, D: tl.constexpr, SIDE: tl.constexpr,
    ACC: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps a tile of one side in registers while its piece of the other goes by. SIDE is its place."""
    number, piece, first, d = place_of_gradient(rows, pieces, D, BLOCK_ROWS, BLOCK_D)
    batch = (number, middle, inner, varies)
    start = piece * piece_length
    Own = row_pointers(Own + element_of(batch, SIDE) * rows * D, first, rows, D, BLOCK_ROWS)
    own = load_wide(Own, d, D, BLOCK_D, ACC)
    Other += (element_of(batch, 1 - SIDE) * others + start) * D
    Grad += number.to(tl.int64) * rows * others
    if _input("query") == SIDE:
        Grad = row_pointers(Grad + start, first, rows, others.to(tl.int64), BLOCK_ROWS)
    else:
        Grad = row_pointers(Grad + start.to(tl.int64) * rows, first, rows, 1, BLOCK_ROWS)

    total = tl.zeros((BLOCK_ROWS, BLOCK_D), ACC)
    for _ in tl.range(tl.minimum(piece_length, others - start), loop_unroll_factor=UNROLL):
        other = load_wide(Other, d, D, BLOCK_D, ACC)
        total += tl.load(Grad) * other * tanh_slope(own * other)
        Other += D
        Grad += 1 if _input("query") == SIDE else rows
    store_gradient(GradOwn, number, piece, pieces, first, rows, d, total, D)


_QUERY = _input("query")
_SUPPORT = _input("support")


def _forward(batch: Batch, query: Tensor, support: Tensor, out: Tensor) -> None:
    Q, N, K = out.shape[-3:]
    options = tiles("instance_scores", support)
    programs = batch.size * cdiv(Q, options["BLOCK_Q"]) * cdiv(N * K, options["BLOCK_M"])
    _scores[(programs,)](query, support, out, *batch.layout, Q, N * K, query.shape[-1], **options)


def _gradient_of(batch: Batch, side: int, own: Tensor, other: Tensor, grad: Tensor, rows: int, others: int) -> Tensor:
    D = own.shape[-1]
    options = tiles("instance_scores_backward", own)
    programs = batch.size * cdiv(rows, options["BLOCK_ROWS"]) * cdiv(D, options["BLOCK_D"])
    pieces = cut(others, programs, SHORTEST_PIECE)
    gradient = new_gradient(batch, own, instance_scores.ranks[side], pieces.number)
    _gradient[(programs * pieces.number,)](
        own, other, grad, gradient, *batch.layout, rows, others, *pieces, D, side, **options
    )
    return gradient


def _backward(
    batch: Batch, needs: Sequence[bool], query: Tensor, support: Tensor, grad: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    Q, N, K = grad.shape[-3:]
    grad_query = _gradient_of(batch, _QUERY, query, support, grad, Q, N * K) if needs[0] else None
    grad_support = _gradient_of(batch, _SUPPORT, support, query, grad, N * K, Q) if needs[1] else None
    return grad_query, grad_support


instance_scores = Launchers((2, 3), _forward, _backward)
