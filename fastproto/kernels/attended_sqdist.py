"""Σ_d z_nd gap_d², where gap = Σ_k w_k (q − s_nk) and w is the softmax of the logits.

The loop over the shots is unrolled, so the sum over them stays within a thread, and their weights are found once,
outside the loop over D. Registers hold the weights of HELD shots; a class with more loops over the rest.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.common.arithmetic import inverse_or_zero, softmax_shift
from fastproto.kernels.common.batch import LAYOUT, Batch, Launchers, accumulator, new_gradient
from fastproto.kernels.common.indexing import (
    divide,
    element_of,
    flag,
    kept,
    load_wide,
    place_of_gradient,
    row_pointers,
    rows_inside,
    store_columns,
    store_gradient,
)
from fastproto.kernels.common.pieces import cdiv, cut
from fastproto.kernels.tiles import tiles

MOST_HELD = 10  # shots
SHORTEST_PIECE = 16  # rows of the other side, in backward


@triton.constexpr_function
def _input(name: str) -> int:
    return {"query": 0, "support": 1, "logits": 2, "scores": 3, "mask": 4}[name]


@triton.jit
def _softmax(Logits: tl.tensor, Mask: tl.tensor, K: tl.constexpr, ACC: tl.constexpr) -> tl.tuple:
    """Each query's shift and inverse denominator, and whether the class has a shot at all."""
    top = tl.full(Logits.shape, float("-inf"), ACC)
    present = tl.full((), False, tl.int1)
    for k in range(K):
        keep = kept(Mask, k, k < K)
        top = tl.maximum(top, tl.load(Logits + k, keep, other=float("-inf")).to(ACC))
        present |= keep
    shift = softmax_shift(top)
    total = tl.zeros(Logits.shape, ACC)
    for k in range(K):
        total += tl.exp(tl.load(Logits + k, kept(Mask, k, k < K), other=float("-inf")).to(ACC) - shift)
    return (shift, inverse_or_zero(total)), present


@triton.jit
def _weight(Source: tl.tensor, softmax: tl.tuple, Mask: tl.tensor, k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Shot k's weight for each query. Source holds the logits, or, without `softmax`, the finished weights."""
    if softmax is None:
        weight = tl.load(Source + k, flag(k < K), other=0.0)
    else:
        shift, inverse = softmax
        logit = tl.load(Source + k, kept(Mask, k, k < K), other=float("-inf"))
        weight = tl.exp(logit.to(shift.dtype) - shift) * inverse
    return weight


@triton.jit
def _weights(
    Source: tl.tensor, softmax: tl.tuple, Mask: tl.tensor, first: tl.tensor, K: tl.constexpr, HELD: tl.constexpr
) -> tl.tuple:
    weights: tl.tuple = ()
    for i in tl.static_range(HELD):
        weights += (_weight(Source, softmax, Mask, first + i, K),)
    return weights


@triton.jit
def _shots(
    Shots: tl.tensor, Mask: tl.tensor, first: tl.tensor, d: tl.tensor, K: tl.constexpr, D: tl.constexpr,
    HELD: tl.constexpr, ACC: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Features of HELD shots from `first` on. A masked shot reads as zeros."""
    shots: tl.tuple = ()
    for i in tl.static_range(HELD):
        keep = kept(Mask, first + i, first + i < K)
        shots += (load_wide(Shots + tl.cast(first + i, tl.int64) * D, d, D, BLOCK_D, ACC, keep),)
    return shots


@triton.jit
def _gap(
    query: tl.tensor, shots: tl.tuple, weights: tl.tuple, Shots: tl.tensor, Source: tl.tensor, softmax: tl.tuple,
    Mask: tl.tensor, d: tl.tensor, K: tl.constexpr, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`shots` and `weights` are those of the first shots. Any others are read here."""
    gap = weights[0] * (query - shots[0])
    for i in tl.static_range(1, len(shots)):
        gap += weights[i] * (query - shots[i])
    for k in range(len(shots), K):
        shot = _shots(Shots, Mask, k, d, K, D, 1, query.dtype, query.shape[1])[0]
        gap += _weight(Source, softmax, Mask, k, K) * (query - shot)
    return gap


@triton.jit(do_not_specialize=[*LAYOUT, "Logits", "Mask", "Q", "N"])
def _distances(
    Query: tl.tensor, Shots: tl.tensor, Logits: tl.tensor, Scores: tl.tensor, Mask: tl.tensor, Out: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, N: tl.tensor,
    K: tl.constexpr, D: tl.constexpr, HELD: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a tile of the queries and one class, and walks the features."""
    rest, query_tile = divide(tl.program_id(0), tl.cdiv(Q, BLOCK_Q))
    number, n = divide(rest, N)
    batch = (number, middle, inner, varies)
    q = query_tile * BLOCK_Q
    Query = row_pointers(Query + element_of(batch, _input("query")) * Q * D, q, Q, D, BLOCK_Q)
    Shots += (element_of(batch, _input("support")) * N + n) * K * D
    Logits = row_pointers(
        Logits + (element_of(batch, _input("logits")) * Q * N + n) * K, q, Q, N.to(tl.int64) * K, BLOCK_Q
    )
    if Scores is not None:
        Scores += (element_of(batch, _input("scores")) * N + n) * D
    if Mask is not None:
        Mask += (element_of(batch, _input("mask")) * N + n) * K

    softmax, present = _softmax(Logits, Mask, K, ACC)
    weights = _weights(Logits, softmax, Mask, 0, K, HELD)
    total = tl.zeros((BLOCK_Q, BLOCK_D), ACC)
    for d in tl.range(0, D, BLOCK_D, loop_unroll_factor=UNROLL):
        query = load_wide(Query, d, D, BLOCK_D, ACC)
        shots = _shots(Shots, Mask, 0, d, K, D, HELD, ACC, BLOCK_D)
        gap = _gap(query, shots, weights, Shots, Logits, softmax, Mask, d, K, D)
        total += gap * (gap if Scores is None else gap * load_wide(Scores, d, D, BLOCK_D, ACC))

    Out = row_pointers(Out + number.to(tl.int64) * Q * N + n, q, Q, N.to(tl.int64), BLOCK_Q)
    tl.store(Out, tl.where(present, tl.sum(total, 1, keep_dims=True), float("inf")), rows_inside(q, Q, BLOCK_Q))


@triton.jit(do_not_specialize=[*LAYOUT, "Logits", "Mask", "Grad", "Q", "N"])
def _logit_gradient(
    Query: tl.tensor, Shots: tl.tensor, Logits: tl.tensor, Scores: tl.tensor, Mask: tl.tensor, Grad: tl.tensor,
    Weights: tl.tensor, GradLogits: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, N: tl.tensor,
    K: tl.constexpr, D: tl.constexpr, HELD: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a tile of the queries and HELD shots of a class.

    It leaves Weights for the next launch, as (N, Q, K + 1): each pair's weights, and then its distance's gradient.
    """
    rest, query_tile = divide(tl.program_id(0), tl.cdiv(Q, BLOCK_Q))
    rest, group = divide(rest, tl.cdiv(K, HELD))
    number, n = divide(rest, N)
    batch = (number, middle, inner, varies)
    q = query_tile * BLOCK_Q
    first = group * HELD
    Query = row_pointers(Query + element_of(batch, _input("query")) * Q * D, q, Q, D, BLOCK_Q)
    Shots += (element_of(batch, _input("support")) * N + n) * K * D
    Logits = row_pointers(
        Logits + (element_of(batch, _input("logits")) * Q * N + n) * K, q, Q, N.to(tl.int64) * K, BLOCK_Q
    )
    if Scores is not None:
        Scores += (element_of(batch, _input("scores")) * N + n) * D
    if Mask is not None:
        Mask += (element_of(batch, _input("mask")) * N + n) * K
    pair = (number.to(tl.int64) * Q + q + tl.arange(0, BLOCK_Q)[:, None]) * N + n
    inside = rows_inside(q, Q, BLOCK_Q)

    Weights += ((number.to(tl.int64) * N + n) * Q + q + tl.arange(0, BLOCK_Q)[:, None]) * (K + 1)
    softmax, present = _softmax(Logits, Mask, K, ACC)
    grad = tl.load(Grad + pair, inside & flag(present), other=0.0)
    tl.store(Weights + K, grad, inside & flag(group == 0))
    weights = _weights(Logits, softmax, Mask, 0, K, HELD)
    own_weights = _weights(Logits, softmax, Mask, first, K, HELD)
    for i in tl.static_range(HELD):
        tl.store(Weights + first + i, own_weights[i], inside & flag(first + i < K))

    if GradLogits is not None:
        sums = (tl.zeros((BLOCK_Q, BLOCK_D), ACC),) * HELD
        for d in tl.range(0, D, BLOCK_D, loop_unroll_factor=UNROLL):
            query = load_wide(Query, d, D, BLOCK_D, ACC)
            shots = _shots(Shots, Mask, 0, d, K, D, HELD, ACC, BLOCK_D)
            gap = _gap(query, shots, weights, Shots, Logits, softmax, Mask, d, K, D)
            pull = gap if Scores is None else gap * load_wide(Scores, d, D, BLOCK_D, ACC)
            own_shots = _shots(Shots, Mask, first, d, K, D, HELD, ACC, BLOCK_D)
            updated: tl.tuple = ()
            for i in tl.static_range(HELD):
                updated += (sums[i] + pull * (query - own_shots[i] - gap),)
            sums = updated
        for i in tl.static_range(HELD):
            gradient = 2 * grad * own_weights[i] * tl.sum(sums[i], 1, keep_dims=True)
            gradient = tl.where(kept(Mask, first + i, first + i < K), gradient, 0)
            tl.store(GradLogits + pair * K + first + i, gradient, inside & flag(first + i < K))


@triton.jit
def _has_shot(Mask: tl.tensor, K: tl.constexpr, HELD: tl.constexpr) -> tl.tensor:
    present = tl.full((), False, tl.int1)
    for first in range(0, K, HELD):
        for i in tl.static_range(HELD):
            present |= kept(Mask, first + i, first + i < K)
    return flag(present)


@triton.jit
def _query_gradient(
    program: tl.tensor, Query: tl.tensor, Shots: tl.tensor, Scores: tl.tensor, Mask: tl.tensor,
    Weights: tl.tensor, GradQuery: tl.tensor, layout: tl.tuple, Q: tl.tensor, N: tl.tensor,
    pieces: tl.tensor, piece_length: tl.tensor, K: tl.constexpr, D: tl.constexpr, HELD: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps a tile of the queries in registers while its piece of the classes goes by."""
    number, piece, q, d = place_of_gradient(Q, pieces, D, BLOCK_Q, BLOCK_D, program)
    batch = (number, layout[0], layout[1], layout[2])
    start = piece * piece_length
    query = load_wide(
        row_pointers(Query + element_of(batch, _input("query")) * Q * D, q, Q, D, BLOCK_Q), d, D, BLOCK_D, ACC
    )
    Shots += (element_of(batch, _input("support")) * N + start) * K * D
    if Scores is not None:
        Scores += (element_of(batch, _input("scores")) * N + start) * D
    if Mask is not None:
        Mask += (element_of(batch, _input("mask")) * N + start) * K
    Weights += ((number.to(tl.int64) * N + start) * Q + q) * (K + 1)
    offsets = tl.arange(0, BLOCK_Q)[:, None] * (K + 1)  # past the last query, they read numbers that are not used

    total = tl.zeros((BLOCK_Q, BLOCK_D), ACC)
    for _ in range(tl.minimum(piece_length, N - start)):
        Rows = Weights + offsets
        shots = _shots(Shots, Mask, 0, d, K, D, HELD, ACC, BLOCK_D)
        pull = _gap(query, shots, _weights(Rows, None, Mask, 0, K, HELD), Shots, Rows, None, Mask, d, K, D)
        if Scores is not None:
            pull *= load_wide(Scores, d, D, BLOCK_D, ACC, _has_shot(Mask, K, HELD))
            Scores += D
        total += tl.load(Rows + K) * pull
        Shots += K * D
        Weights += Q.to(tl.int64) * (K + 1)
        if Mask is not None:
            Mask += K
    store_gradient(GradQuery, number, piece, pieces, q, Q, d, 2 * total, D)


@triton.jit
def _class_gradients(
    program: tl.tensor, Query: tl.tensor, Shots: tl.tensor, Scores: tl.tensor, Mask: tl.tensor,
    Weights: tl.tensor, GradShots: tl.tensor, GradScores: tl.tensor, layout: tl.tuple, Q: tl.tensor, N: tl.tensor,
    pieces: tl.tensor, piece_length: tl.tensor, K: tl.constexpr, D: tl.constexpr, HELD: tl.constexpr,
    ACC: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps HELD shots of one class in registers while its piece of the queries goes by."""
    rest, group = divide(program, tl.cdiv(K, HELD))
    number, piece, n, d = place_of_gradient(N, pieces, D, 1, BLOCK_D, rest)
    batch = (number, layout[0], layout[1], layout[2])
    start = piece * piece_length
    first = group * HELD
    Query += (element_of(batch, _input("query")) * Q + start) * D
    Shots += (element_of(batch, _input("support")) * N + n) * K * D
    if Mask is not None:
        Mask += (element_of(batch, _input("mask")) * N + n) * K
    Weights += ((number.to(tl.int64) * N + n) * Q + start) * (K + 1)

    shots = _shots(Shots, Mask, 0, d, K, D, HELD, ACC, BLOCK_D)
    gaps = (tl.zeros((1, BLOCK_D), ACC),) * HELD
    squares = tl.zeros((1, BLOCK_D), ACC)
    for _ in tl.range(tl.minimum(piece_length, Q - start), loop_unroll_factor=UNROLL):
        query = load_wide(Query, d, D, BLOCK_D, ACC)
        gap = _gap(query, shots, _weights(Weights, None, Mask, 0, K, HELD), Shots, Weights, None, Mask, d, K, D)
        pull = tl.load(Weights + K) * gap
        squares += pull * gap
        own_weights = _weights(Weights, None, Mask, first, K, HELD)
        updated: tl.tuple = ()
        for i in tl.static_range(HELD):
            updated += (gaps[i] + own_weights[i] * pull,)
        gaps = updated
        Query += D
        Weights += K + 1

    row = (number.to(tl.int64) * pieces + piece) * N + n
    if GradShots is not None:
        factor = tl.full((1, BLOCK_D), -2, ACC)
        if Scores is not None:
            factor *= load_wide(Scores + (element_of(batch, _input("scores")) * N + n) * D, d, D, BLOCK_D, ACC)
        for i in tl.static_range(HELD):
            gradient = tl.where(kept(Mask, first + i, first + i < K), factor * gaps[i], 0)
            store_columns(GradShots + (row * K + first + i) * D, d, gradient, D, first + i < K)
    if GradScores is not None:
        store_columns(GradScores + row * D, d, tl.where(_has_shot(Mask, K, HELD), squares, 0), D, group == 0)


@triton.jit(
    do_not_specialize=[
        *LAYOUT, "Mask", "Q", "N", "query_programs",
        "class_pieces", "class_piece_length", "query_pieces", "query_piece_length",
    ]
)  # fmt: skip
def _vector_gradients(
    Query: tl.tensor, Shots: tl.tensor, Scores: tl.tensor, Mask: tl.tensor, Weights: tl.tensor,
    GradQuery: tl.tensor, GradShots: tl.tensor, GradScores: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, N: tl.tensor, query_programs: tl.tensor,
    class_pieces: tl.tensor, class_piece_length: tl.tensor, query_pieces: tl.tensor, query_piece_length: tl.tensor,
    K: tl.constexpr, D: tl.constexpr, HELD: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """One launch for both sides: the first programs work for the queries, and the others for the classes."""
    program = tl.program_id(0)
    layout = (middle, inner, varies)
    if program >= query_programs:
        _class_gradients(
            program - query_programs, Query, Shots, Scores, Mask, Weights, GradShots, GradScores,
            layout, Q, N, query_pieces, query_piece_length, K, D, HELD, ACC, BLOCK_D, UNROLL,
        )  # fmt: skip
    elif GradQuery is not None:
        _query_gradient(
            program, Query, Shots, Scores, Mask, Weights, GradQuery,
            layout, Q, N, class_pieces, class_piece_length, K, D, HELD, ACC, BLOCK_Q, BLOCK_D,
        )  # fmt: skip


def _forward(
    batch: Batch, query: Tensor, support: Tensor, logits: Tensor, scores: Tensor | None, mask: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    Q = query.shape[-2]
    N, K, D = support.shape[-3:]
    options = tiles("attended_distances", support)
    programs = batch.size * N * cdiv(Q, options["BLOCK_Q"])
    _distances[(programs,)](
        query, support, logits, scores, mask, out, *batch.layout, Q, N, K, D, min(K, MOST_HELD), **options
    )


def _backward(
    batch: Batch, needs: Sequence[bool], query: Tensor, support: Tensor, logits: Tensor, scores: Tensor | None,
    mask: Tensor | None, grad: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    Q = query.shape[-2]
    N, K, D = support.shape[-3:]
    held = min(K, MOST_HELD)
    groups = batch.size * N * cdiv(K, held)

    spare_rows = tiles("attended_vector_gradients", support)["BLOCK_Q"]  # so that it may read whole tiles
    weights = grad.new_empty(batch.size * N * Q + spare_rows, K + 1, dtype=accumulator(grad.dtype))
    options = tiles("attended_logit_gradient", support)
    grad_logits = new_gradient(batch, logits, 3) if needs[2] else None
    _logit_gradient[(groups * cdiv(Q, options["BLOCK_Q"]),)](
        query, support, logits, scores, mask, grad, weights, grad_logits, *batch.layout, Q, N, K, D, held, **options
    )

    options = tiles("attended_vector_gradients", support)
    feature_tiles = cdiv(D, options["BLOCK_D"])
    query_tiles = batch.size * cdiv(Q, options["BLOCK_Q"]) * feature_tiles
    class_pieces = cut(N, query_tiles, SHORTEST_PIECE)
    query_pieces = cut(Q, groups * feature_tiles, SHORTEST_PIECE)
    grad_query = new_gradient(batch, query, 2, class_pieces.number) if needs[0] else None
    grad_support = new_gradient(batch, support, 3, query_pieces.number) if needs[1] else None
    grad_scores = new_gradient(batch, scores, 2, query_pieces.number) if needs[3] and scores is not None else None
    query_programs = query_tiles * class_pieces.number if needs[0] else 0
    class_programs = groups * feature_tiles * query_pieces.number if needs[1] or needs[3] else 0
    if query_programs or class_programs:
        _vector_gradients[(query_programs + class_programs,)](
            query, support, scores, mask, weights, grad_query, grad_support, grad_scores,
            *batch.layout, Q, N, query_programs, *class_pieces, *query_pieces, K, D, held, **options,
        )  # fmt: skip
    return grad_query, grad_support, grad_logits, grad_scores, None


attended_sqdist = Launchers((2, 3, 3, 2, 2), _forward, _backward)
