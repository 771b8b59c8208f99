"""Attention in both directions from one matrix of scores.

A program finds a tile of the scores once, and then walks the features for each side's result, so the cost is linear
in D. Sentences fit in one tile. For longer sequences a program goes through a rectangle of tiles, and keeps the running
softmax-weighted means in memory, as FlashAttention keeps them in registers.

A tile's rows are the support's tokens, and its columns are the query's. The helpers work for the side that is along
the rows of what they are given, so the query's side gets them transposed. The loops over tiles forbid the compiler to
hoist what does not change in them (LICM), since the hoisted addresses would not fit in the registers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.common.arithmetic import inverse_or_zero, softmax_shift
from fastproto.kernels.common.batch import LAYOUT, Batch, Launchers, accumulator, new_gradient
from fastproto.kernels.common.indexing import divide, element_of, flag, kept, load_columns, store_columns
from fastproto.kernels.common.pieces import LONGEST_SUM, Pieces, cdiv, cut, merge_softmax, unused
from fastproto.kernels.common.products import MATMUL_SWITCH, dot, mask_for_dot, precision
from fastproto.kernels.tiles import tiles

SIZES = (
    *LAYOUT, "QueryMask", "SupportMask", "Tq", "Ts",
    "query_pieces", "query_piece_length", "support_pieces", "support_piece_length",
)  # fmt: skip


class Tokens(NamedTuple):
    """A tile of one side's tokens. The last three are columns."""

    first: Any  # int64
    offsets: Any  # from the first
    inside: Any
    keep: Any


@triton.constexpr_function
def _input(name: str) -> int:
    return {"query": 0, "support": 1, "query_mask": 2, "support_mask": 3}[name]


@triton.jit
def _tokens(Mask: tl.tensor, element: tl.tensor, first: tl.tensor, T: tl.tensor, BLOCK: tl.constexpr) -> Tokens:
    offsets = tl.arange(0, BLOCK)[:, None]
    inside = offsets < T - first
    keep = kept(Mask if Mask is None else Mask + element * T + first, offsets, inside)
    return Tokens(tl.cast(first, tl.int64), offsets, inside, keep)


@triton.jit
def _rows(Matrix: tl.tensor, tokens: Tokens, WIDTH: tl.constexpr) -> tl.tensor:
    return Matrix + tokens.first * WIDTH + tokens.offsets * WIDTH


@triton.jit
def _products(
    X: tl.tensor, rows: Tokens, Y: tl.tensor, columns: Tokens,
    D: tl.constexpr, PRECISION: tl.constexpr, ACC: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of X Yᵀ."""
    total = tl.zeros((rows.keep.shape[0], columns.keep.shape[0]), ACC)
    for d in range(0, D, BLOCK_D):
        x = load_columns(_rows(X, rows, D), d, D, BLOCK_D, rows.keep)
        y = load_columns(_rows(Y, columns, D), d, D, BLOCK_D, columns.keep)
        total = dot(x, tl.trans(y), total, PRECISION)
    return total


@triton.jit
def _masked_scores(products: tl.tensor, scale: tl.tensor, rows: Tokens, columns: Tokens) -> tl.tensor:
    return tl.where(rows.keep & tl.trans(columns.keep), products * scale, float("-inf"))


@triton.jit
def _running_softmax(scores: tl.tensor, Statistics: tl.tensor, rows: Tokens, is_later: tl.tensor) -> tl.tuple:
    """Updates each row's largest score and denominator. Returns this tile's weights, and the earlier tiles'."""
    Top = _rows(Statistics, rows, 2)
    old_top = tl.load(Top, rows.inside & flag(is_later), other=float("-inf"))
    old_total = tl.load(Top + 1, rows.inside & flag(is_later), other=0.0)
    top = tl.maximum(old_top, tl.max(scores, 1, keep_dims=True))
    shift = softmax_shift(top)
    terms = tl.exp(scores - shift)
    old_total *= tl.exp(old_top - shift)
    total = old_total + tl.sum(terms, 1, keep_dims=True)
    tl.debug_barrier()  # several threads read each statistic, and one writes it
    tl.store(Top, top, rows.inside)
    tl.store(Top + 1, total, rows.inside)
    inverse = inverse_or_zero(total)
    return terms * inverse, old_total * inverse


@triton.jit
def _add_weighted_sum(
    Out: tl.tensor, rows: Tokens, old_share: tl.tensor, is_later: tl.tensor, weights: tl.tensor, Values: tl.tensor,
    columns: Tokens, D: tl.constexpr, PRECISION: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Out ← old_share · Out + weights · Values. Without `old_share`, Out is only written."""
    for d in range(0, D, BLOCK_D):
        values = load_columns(_rows(Values, columns, D), d, D, BLOCK_D, columns.keep)
        total = dot(weights, values, tl.zeros((weights.shape[0], BLOCK_D), weights.dtype), PRECISION)
        if old_share is not None:
            total += old_share * load_columns(_rows(Out, rows, D), d, D, BLOCK_D, rows.keep & flag(is_later))
        store_columns(_rows(Out, rows, D), d, tl.where(rows.keep, total, 0), D, rows.inside)


@triton.jit
def _attend(
    scores: tl.tensor, rows: Tokens, columns: Tokens, Values: tl.tensor, Out: tl.tensor, Means: tl.tensor,
    Statistics: tl.tensor, is_only: tl.tensor, is_later: tl.tensor,
    D: tl.constexpr, PRECISION: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Where the other side has only this tile, the result goes to Out. Otherwise it joins the running Means."""
    weights, old_share = _running_softmax(scores, Statistics, rows, is_later)
    if is_only:
        _add_weighted_sum(Out, rows, None, is_later, weights, Values, columns, D, PRECISION, BLOCK_D)
    else:
        _add_weighted_sum(Means, rows, old_share, is_later, weights, Values, columns, D, PRECISION, BLOCK_D)


@triton.jit
def _place(query_pieces: tl.tensor, support_pieces: tl.tensor, Tq: tl.tensor, Ts: tl.tensor) -> tl.tuple:
    """The program's element and pieces, and the rows at which its parts of a (batch, pieces, T, ·) tensor begin."""
    rest, support_piece = divide(tl.program_id(0), support_pieces)
    number, query_piece = divide(rest, query_pieces)
    query_row = (number.to(tl.int64) * support_pieces + support_piece) * Tq
    support_row = (number.to(tl.int64) * query_pieces + query_piece) * Ts
    return number, query_piece, support_piece, query_row, support_row


@triton.jit(do_not_specialize=SIZES)
def _attention(
    Query: tl.tensor, Support: tl.tensor, QueryMask: tl.tensor, SupportMask: tl.tensor,
    QueryOut: tl.tensor, QueryMeans: tl.tensor, QueryStatistics: tl.tensor,
    SupportOut: tl.tensor, SupportMeans: tl.tensor, SupportStatistics: tl.tensor,
    scale: tl.float64, middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Tq: tl.tensor, Ts: tl.tensor,
    query_pieces: tl.tensor, query_piece_length: tl.tensor, support_pieces: tl.tensor, support_piece_length: tl.tensor,
    D: tl.constexpr, PRECISION: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_OUT: tl.constexpr,
) -> None:  # fmt: skip
    number, query_piece, support_piece, query_row, support_row = _place(query_pieces, support_pieces, Tq, Ts)
    batch = (number, middle, inner, varies)
    Query += element_of(batch, _input("query")) * Tq * D
    Support += element_of(batch, _input("support")) * Ts * D
    query_start = query_piece * query_piece_length
    support_start = support_piece * support_piece_length
    factor = tl.full((), scale, ACC)
    for q in tl.range(query_start, tl.minimum(Tq, query_start + query_piece_length), BLOCK_Q, disable_licm=True):
        for s in tl.range(
            support_start, tl.minimum(Ts, support_start + support_piece_length), BLOCK_S, disable_licm=True
        ):
            query = _tokens(QueryMask, element_of(batch, _input("query_mask")), q, Tq, BLOCK_Q)
            support = _tokens(SupportMask, element_of(batch, _input("support_mask")), s, Ts, BLOCK_S)
            products = _products(Support, support, Query, query, D, PRECISION, ACC, BLOCK_D)
            scores = _masked_scores(products, factor, support, query)
            _attend(
                scores, support, query, Query, SupportOut + support_row * D, SupportMeans + support_row * D,
                SupportStatistics + support_row * 2, Tq <= BLOCK_Q, q > query_start, D, PRECISION, BLOCK_OUT,
            )  # fmt: skip
            _attend(
                tl.trans(scores), query, support, Support, QueryOut + query_row * D, QueryMeans + query_row * D,
                QueryStatistics + query_row * 2, Ts <= BLOCK_S, s > support_start, D, PRECISION, BLOCK_OUT,
            )  # fmt: skip
            tl.debug_barrier()  # the next tile reads what this one wrote


@triton.jit
def _add_to_mean_pull(
    scores: tl.tensor, pulls: tl.tensor, rows: Tokens, Means: tl.tensor, Statistics: tl.tensor, is_later: tl.tensor
) -> None:
    weights, old_share = _running_softmax(scores, Statistics, rows, is_later)
    mean = tl.sum(weights * pulls, 1, keep_dims=True)
    mean += old_share * tl.load(_rows(Means, rows, 1), rows.inside & flag(is_later), other=0.0)
    tl.debug_barrier()
    tl.store(_rows(Means, rows, 1), mean, rows.inside)


@triton.jit(do_not_specialize=SIZES)
def _statistics(
    Query: tl.tensor, Support: tl.tensor, QueryMask: tl.tensor, SupportMask: tl.tensor,
    GradAttendedQuery: tl.tensor, GradAttendedSupport: tl.tensor,
    QueryMeans: tl.tensor, QueryStatistics: tl.tensor, SupportMeans: tl.tensor, SupportStatistics: tl.tensor,
    scale: tl.float64, middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Tq: tl.tensor, Ts: tl.tensor,
    query_pieces: tl.tensor, query_piece_length: tl.tensor, support_pieces: tl.tensor, support_piece_length: tl.tensor,
    D: tl.constexpr, PRECISION: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_OUT: tl.constexpr,
) -> None:  # fmt: skip
    """Finds both softmaxes, and under each the mean of the pulls, which are the gradients of its weights.

    FlashAttention takes that mean from the saved result. Its rounding then differs from that of the pulls, from which
    it is subtracted, and far from the origin nothing else is left of the difference.
    """
    number, query_piece, support_piece, query_row, support_row = _place(query_pieces, support_pieces, Tq, Ts)
    batch = (number, middle, inner, varies)
    Query += element_of(batch, _input("query")) * Tq * D
    Support += element_of(batch, _input("support")) * Ts * D
    GradAttendedQuery += number.to(tl.int64) * Tq * D
    GradAttendedSupport += number.to(tl.int64) * Ts * D
    query_start = query_piece * query_piece_length
    support_start = support_piece * support_piece_length
    factor = tl.full((), scale, ACC)
    for q in tl.range(query_start, tl.minimum(Tq, query_start + query_piece_length), BLOCK_Q, disable_licm=True):
        for s in tl.range(
            support_start, tl.minimum(Ts, support_start + support_piece_length), BLOCK_S, disable_licm=True
        ):
            query = _tokens(QueryMask, element_of(batch, _input("query_mask")), q, Tq, BLOCK_Q)
            support = _tokens(SupportMask, element_of(batch, _input("support_mask")), s, Ts, BLOCK_S)
            products = _products(Support, support, Query, query, D, PRECISION, ACC, BLOCK_D)
            scores = _masked_scores(products, factor, support, query)
            pulls = _products(GradAttendedSupport, support, Query, query, D, PRECISION, ACC, BLOCK_D)
            _add_to_mean_pull(
                scores, pulls, support, SupportMeans + support_row, SupportStatistics + support_row * 2, q > query_start
            )
            pulls = _products(Support, support, GradAttendedQuery, query, D, PRECISION, ACC, BLOCK_D)
            _add_to_mean_pull(
                tl.trans(scores), tl.trans(pulls), query, QueryMeans + query_row, QueryStatistics + query_row * 2,
                s > support_start,
            )  # fmt: skip
            tl.debug_barrier()


@triton.jit
def _softmax_backward(
    scores: tl.tensor, pulls: tl.tensor, rows: Tokens, Means: tl.tensor, Statistics: tl.tensor
) -> tl.tuple:
    """The weights, and the gradient that reaches the scores through them."""
    top = tl.load(_rows(Statistics, rows, 2), rows.keep, other=0.0)
    total = tl.load(_rows(Statistics, rows, 2) + 1, rows.keep, other=0.0)
    weights = tl.exp(scores - softmax_shift(top)) * inverse_or_zero(total)
    gradient = weights * (pulls - tl.load(_rows(Means, rows, 1), rows.keep, other=0.0))
    return weights, tl.where(scores == float("-inf"), 0, gradient)


@triton.jit
def _add_gradient(
    Gradient: tl.tensor, rows: Tokens, is_later: tl.tensor, grad_scores: tl.tensor, Other: tl.tensor,
    weights: tl.tensor, GradAttendedOther: tl.tensor, columns: Tokens,
    D: tl.constexpr, PRECISION: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A token acts through the scores, and as a value in the other side's result."""
    for d in range(0, D, BLOCK_D):
        total = load_columns(_rows(Gradient, rows, D), d, D, BLOCK_D, rows.keep & flag(is_later))
        other = load_columns(_rows(Other, columns, D), d, D, BLOCK_D, columns.keep)
        grad_attended_other = load_columns(_rows(GradAttendedOther, columns, D), d, D, BLOCK_D, columns.keep)
        own = dot(grad_scores, other, tl.zeros_like(total), PRECISION)
        own = dot(weights, grad_attended_other, own, PRECISION)
        store_columns(_rows(Gradient, rows, D), d, tl.where(rows.keep, total + own, 0), D, rows.inside)


@triton.jit(do_not_specialize=SIZES)
def _gradients(
    Query: tl.tensor, Support: tl.tensor, QueryMask: tl.tensor, SupportMask: tl.tensor,
    GradAttendedQuery: tl.tensor, GradAttendedSupport: tl.tensor,
    QueryMeans: tl.tensor, QueryStatistics: tl.tensor, SupportMeans: tl.tensor, SupportStatistics: tl.tensor,
    GradQuery: tl.tensor, GradSupport: tl.tensor,
    scale: tl.float64, middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Tq: tl.tensor, Ts: tl.tensor,
    query_pieces: tl.tensor, query_piece_length: tl.tensor, support_pieces: tl.tensor, support_piece_length: tl.tensor,
    D: tl.constexpr, PRECISION: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_OUT: tl.constexpr,
) -> None:  # fmt: skip
    number, query_piece, support_piece, query_row, support_row = _place(query_pieces, support_pieces, Tq, Ts)
    batch = (number, middle, inner, varies)
    number = number.to(tl.int64)
    Query += element_of(batch, _input("query")) * Tq * D
    Support += element_of(batch, _input("support")) * Ts * D
    GradAttendedQuery += number * Tq * D
    GradAttendedSupport += number * Ts * D
    query_start = query_piece * query_piece_length
    support_start = support_piece * support_piece_length
    factor = tl.full((), scale, ACC)
    for q in tl.range(query_start, tl.minimum(Tq, query_start + query_piece_length), BLOCK_Q, disable_licm=True):
        for s in tl.range(
            support_start, tl.minimum(Ts, support_start + support_piece_length), BLOCK_S, disable_licm=True
        ):
            query = _tokens(QueryMask, element_of(batch, _input("query_mask")), q, Tq, BLOCK_Q)
            support = _tokens(SupportMask, element_of(batch, _input("support_mask")), s, Ts, BLOCK_S)
            products = _products(Support, support, Query, query, D, PRECISION, ACC, BLOCK_D)
            scores = _masked_scores(products, factor, support, query)
            pulls = _products(GradAttendedSupport, support, Query, query, D, PRECISION, ACC, BLOCK_D)
            support_weights, through_support = _softmax_backward(
                scores, pulls, support, SupportMeans + number * Ts, SupportStatistics + number * Ts * 2
            )
            pulls = _products(Support, support, GradAttendedQuery, query, D, PRECISION, ACC, BLOCK_D)
            query_weights, through_query = _softmax_backward(
                tl.trans(scores), tl.trans(pulls), query, QueryMeans + number * Tq, QueryStatistics + number * Tq * 2
            )
            grad_scores = factor * (through_support + tl.trans(through_query))
            if GradSupport is not None:
                _add_gradient(
                    GradSupport + support_row * D, support, q > query_start, grad_scores, Query,
                    tl.trans(query_weights), GradAttendedQuery, query, D, PRECISION, BLOCK_OUT,
                )  # fmt: skip
            if GradQuery is not None:
                _add_gradient(
                    GradQuery + query_row * D, query, s > support_start, tl.trans(grad_scores), Support,
                    tl.trans(support_weights), GradAttendedSupport, support, D, PRECISION, BLOCK_OUT,
                )  # fmt: skip
            tl.debug_barrier()


def _rectangles(batch: Batch, Tq: int, Ts: int, options: dict[str, Any]) -> tuple[Pieces, Pieces]:
    """Cuts both sides about equally often, since each piece of one side costs a partial result for the other."""
    warps = batch.size * options["num_warps"]
    query_block = options["BLOCK_Q"]
    support_block = options["BLOCK_S"]
    likely_query_pieces = min(cdiv(Tq, query_block), 16)
    support = cut(Ts, warps * likely_query_pieces, support_block, LONGEST_SUM * support_block, least=4)
    query = cut(Tq, warps * support.number, query_block, LONGEST_SUM * query_block, least=4)
    return query, support


def _operands(
    query: Tensor, support: Tensor, query_mask: Tensor | None, support_mask: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor | None, ...]:
    if query.dtype != support.dtype:
        query = query.to(dtype)
        support = support.to(dtype)
    return query, support, mask_for_dot(query_mask, query), mask_for_dot(support_mask, query)


def _forward(
    batch: Batch, query: Tensor, support: Tensor, query_mask: Tensor | None, support_mask: Tensor | None,
    query_out: Tensor, support_out: Tensor, scale: float,
) -> None:  # fmt: skip
    Tq, D = query.shape[-2:]
    Ts = support.shape[-2]
    options = tiles("cross_attention", query_out)
    query_pieces, support_pieces = _rectangles(batch, Tq, Ts, options)
    wide = accumulator(query_out.dtype)
    nothing = unused(query.device, wide)
    query_means = support_means = nothing
    if Ts > options["BLOCK_S"]:
        query_means = query.new_empty(batch.size, support_pieces.number, Tq, D, dtype=wide)
    if Tq > options["BLOCK_Q"]:
        support_means = query.new_empty(batch.size, query_pieces.number, Ts, D, dtype=wide)
    query_side = query_out, query_means, query.new_empty(batch.size, support_pieces.number, Tq, 2, dtype=wide)
    support_side = support_out, support_means, query.new_empty(batch.size, query_pieces.number, Ts, 2, dtype=wide)
    _attention[(batch.size * query_pieces.number * support_pieces.number,)](
        *_operands(query, support, query_mask, support_mask, query_out.dtype), *query_side, *support_side,
        scale, *batch.layout, Tq, Ts, *query_pieces, *support_pieces, D, precision(query_out.dtype, MATMUL_SWITCH),
        **options,
    )  # fmt: skip
    for out, means, statistics in (query_side, support_side):
        if means is not nothing:
            out.copy_(merge_softmax(means, statistics)[0].view_as(out))


def _backward(
    batch: Batch, needs: Sequence[bool], query: Tensor, support: Tensor, query_mask: Tensor | None,
    support_mask: Tensor | None, grad_attended_query: Tensor, grad_attended_support: Tensor, scale: float,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    Tq, D = query.shape[-2:]
    Ts = support.shape[-2]
    dtype = grad_attended_query.dtype
    options = tiles("cross_attention_backward", grad_attended_query)
    query_pieces, support_pieces = _rectangles(batch, Tq, Ts, options)
    grid = (batch.size * query_pieces.number * support_pieces.number,)
    inputs = (*_operands(query, support, query_mask, support_mask, dtype), grad_attended_query, grad_attended_support)
    sizes = (scale, *batch.layout, Tq, Ts, *query_pieces, *support_pieces, D, precision(dtype, MATMUL_SWITCH))

    wide = accumulator(dtype)
    query_side = [query.new_empty(batch.size, support_pieces.number, Tq, width, dtype=wide) for width in (1, 2)]
    support_side = [query.new_empty(batch.size, query_pieces.number, Ts, width, dtype=wide) for width in (1, 2)]
    _statistics[grid](*inputs, *query_side, *support_side, *sizes, **options)

    grad_query = new_gradient(batch, query, 2, support_pieces.number) if needs[0] else None
    grad_support = new_gradient(batch, support, 2, query_pieces.number) if needs[1] else None
    softmaxes = (*merge_softmax(*query_side), *merge_softmax(*support_side))
    _gradients[grid](*inputs, *softmaxes, grad_query, grad_support, *sizes, **options)
    return grad_query, grad_support, None, None


cross_attention = Launchers((2, 2, 1, 1), _forward, _backward)
