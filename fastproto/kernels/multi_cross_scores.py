"""Σ_h tanh(A |s − q| + P (s ⊙ q) + u_q + u_s)_h, with the N × K shots numbered as one list of M.

A tile is BLOCK_Q queries times BLOCK_M shots. Those pairs are the rows of a product, and their features are made in
registers. Backward keeps the slopes of tanh for a chunk of the pairs, and finds every gradient from them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.devices import chunk_size
from fastproto.kernels import chunks
from fastproto.kernels.common.arithmetic import tanh, tanh_slope
from fastproto.kernels.common.batch import LAYOUT, Batch, Launchers, Tensors, accumulator, new_gradient
from fastproto.kernels.common.indexing import (
    divide,
    element_of,
    load_columns,
    place_of_gradient,
    row_pointers,
    rows_inside,
    store_columns,
    store_gradient,
)
from fastproto.kernels.common.pieces import cdiv, cut
from fastproto.kernels.common.products import MATMUL_SWITCH, dot, precision, wide_dot
from fastproto.kernels.tiles import tiles

SHORTEST_PIECE = 4  # tiles of pairs, in the weights' gradient


@triton.constexpr_function
def _input(name: str) -> int:
    return {"query": 0, "support": 1, "gap_weights": 2, "product_weights": 3, "query_terms": 4, "shot_terms": 5}[name]


@triton.jit
def _pairs(program: tl.tensor, Q: tl.tensor, M: tl.tensor, BLOCK_Q: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tuple:
    """A tile's element, first query and first shot; then each pair's offsets from them, and whether it exists."""
    rest, query_tile = divide(program, tl.cdiv(Q, BLOCK_Q))
    number, shot_tile = divide(rest, tl.cdiv(M, BLOCK_M))
    q = query_tile * BLOCK_Q
    m = shot_tile * BLOCK_M
    query_offsets, shot_offsets = divide(tl.arange(0, BLOCK_Q * BLOCK_M)[:, None], BLOCK_M)
    inside = (query_offsets < Q - q) & (shot_offsets < M - m)
    return number, q, m, tl.minimum(query_offsets, Q - 1 - q), tl.minimum(shot_offsets, M - 1 - m), inside


@triton.jit(do_not_specialize=[*LAYOUT, "Grad", "Q", "M"])
def _hidden_layer(
    Query: tl.tensor, Shots: tl.tensor, GapWeights: tl.tensor, ProductWeights: tl.tensor, QueryTerms: tl.tensor,
    ShotTerms: tl.tensor, Grad: tl.tensor, Out: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, M: tl.tensor,
    D: tl.constexpr, H: tl.constexpr, PRECISION: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Without Grad, Out gets the scores (Q, M), and a program walks all the hidden units.

    With it, Out gets the gradient of what tanh takes, (Q, M, H), and a program has one tile of them.
    """
    UNITS: tl.constexpr = H if Grad is None else BLOCK_H
    tile, unit_tile = divide(tl.program_id(0), tl.cdiv(H, UNITS))
    number, q, m, query_offsets, shot_offsets, inside = _pairs(tile, Q, M, BLOCK_Q, BLOCK_M)
    batch = (number, middle, inner, varies)
    Query = Query + (element_of(batch, _input("query")) * Q + q) * D + query_offsets * D
    Shots = Shots + (element_of(batch, _input("support")) * M + m) * D + shot_offsets * D
    GapWeights += element_of(batch, _input("gap_weights")) * H * D
    ProductWeights += element_of(batch, _input("product_weights")) * H * D
    QueryTerms = QueryTerms + (element_of(batch, _input("query_terms")) * Q + q) * H + query_offsets * H
    ShotTerms = ShotTerms + (element_of(batch, _input("shot_terms")) * M + m) * H + shot_offsets * H
    pair = (number.to(tl.int64) * Q + q + query_offsets) * M + m + shot_offsets

    scores = tl.zeros((BLOCK_Q * BLOCK_M, 1), ACC)
    for offset in tl.range(0, UNITS, BLOCK_H, disable_licm=True):
        h = unit_tile * UNITS + offset
        GapRows = row_pointers(GapWeights, h, H, D, BLOCK_H)
        ProductRows = row_pointers(ProductWeights, h, H, D, BLOCK_H)
        hidden = tl.zeros((BLOCK_Q * BLOCK_M, BLOCK_H), ACC)
        for d in range(0, D, BLOCK_D):
            query = load_columns(Query, d, D, BLOCK_D).to(ACC)
            shots = load_columns(Shots, d, D, BLOCK_D).to(ACC)
            hidden = wide_dot(tl.abs(shots - query), tl.trans(load_columns(GapRows, d, D, BLOCK_D)), hidden, PRECISION)
            hidden = wide_dot(shots * query, tl.trans(load_columns(ProductRows, d, D, BLOCK_D)), hidden, PRECISION)
        hidden += load_columns(QueryTerms, h, H, BLOCK_H) + load_columns(ShotTerms, h, H, BLOCK_H)
        if Grad is None:
            is_unit = tl.arange(0, BLOCK_H)[None, :] < H - h
            scores += tl.sum(tl.where(is_unit, tanh(hidden), 0), 1, keep_dims=True)
        else:
            store_columns(Out + pair * H, h, tl.load(Grad + pair) * tanh_slope(hidden), H, inside)
    if Grad is None:
        tl.store(Out + pair, scores, inside)


@triton.jit(do_not_specialize=[*LAYOUT, "Q", "M"])
def _vector_gradients(
    Query: tl.tensor, Shots: tl.tensor, GapWeights: tl.tensor, ProductWeights: tl.tensor, Slopes: tl.tensor,
    GradQuery: tl.tensor, GradShots: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, M: tl.tensor,
    D: tl.constexpr, H: tl.constexpr, PRECISION: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of pairs and features gives one piece of its queries' gradient, and one of its shots'."""
    tile, feature_tile = divide(tl.program_id(0), tl.cdiv(D, BLOCK_D))
    number, q, m, query_offsets, shot_offsets, inside = _pairs(tile, Q, M, BLOCK_Q, BLOCK_M)
    batch = (number, middle, inner, varies)
    d = feature_tile * BLOCK_D
    GapWeights += element_of(batch, _input("gap_weights")) * H * D
    ProductWeights += element_of(batch, _input("product_weights")) * H * D
    Slopes += ((number.to(tl.int64) * Q + q + query_offsets) * M + m + shot_offsets) * H

    grad_gaps = tl.zeros((BLOCK_Q * BLOCK_M, BLOCK_D), ACC)
    grad_products = tl.zeros((BLOCK_Q * BLOCK_M, BLOCK_D), ACC)
    for h in range(0, H, BLOCK_H):
        slopes = load_columns(Slopes, h, H, BLOCK_H)
        rows = tl.arange(0, BLOCK_H)[:, None] * D + tl.cast(h, tl.int64) * D
        is_unit = rows_inside(h, H, BLOCK_H)
        grad_gaps = wide_dot(slopes, load_columns(GapWeights + rows, d, D, BLOCK_D, is_unit), grad_gaps, PRECISION)
        weights = load_columns(ProductWeights + rows, d, D, BLOCK_D, is_unit)
        grad_products = wide_dot(slopes, weights, grad_products, PRECISION)

    query = load_columns(
        Query + (element_of(batch, _input("query")) * Q + q) * D + query_offsets * D, d, D, BLOCK_D
    ).to(ACC)
    shots = load_columns(
        Shots + (element_of(batch, _input("support")) * M + m) * D + shot_offsets * D, d, D, BLOCK_D
    ).to(ACC)
    grad_gaps = tl.where(shots == query, 0, tl.where(shots < query, -grad_gaps, grad_gaps))
    if GradQuery is not None:
        terms = tl.reshape(tl.where(inside, grad_products * shots - grad_gaps, 0), (BLOCK_Q, BLOCK_M, BLOCK_D))
        store_gradient(GradQuery, number, m // BLOCK_M, tl.cdiv(M, BLOCK_M), q, Q, d, tl.sum(terms, 1), D)
    if GradShots is not None:
        terms = tl.reshape(tl.where(inside, grad_products * query + grad_gaps, 0), (BLOCK_Q, BLOCK_M, BLOCK_D))
        store_gradient(GradShots, number, q // BLOCK_Q, tl.cdiv(Q, BLOCK_Q), m, M, d, tl.sum(terms, 0), D)


@triton.jit(do_not_specialize=[*LAYOUT, "Q", "M", "pieces", "piece_length"])
def _weight_gradients(
    Query: tl.tensor, Shots: tl.tensor, Slopes: tl.tensor, GradGapWeights: tl.tensor, GradProductWeights: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, M: tl.tensor,
    pieces: tl.tensor, piece_length: tl.tensor, D: tl.constexpr, H: tl.constexpr, PRECISION: tl.constexpr,
    ACC: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a tile of both blocks of the weight, and sums over its piece of the pairs."""
    number, piece, h, d = place_of_gradient(H, pieces, D, BLOCK_H, BLOCK_D)
    batch = (number, middle, inner, varies)
    Query += element_of(batch, _input("query")) * Q * D
    Shots += element_of(batch, _input("support")) * M * D
    Slopes += number.to(tl.int64) * Q * M * H
    start = piece * piece_length

    grad_gaps = tl.zeros((BLOCK_H, BLOCK_D), ACC)
    grad_products = tl.zeros((BLOCK_H, BLOCK_D), ACC)
    for first in range(start, tl.minimum(Q * M, start + piece_length), BLOCK_PAIRS):
        pairs = first + tl.arange(0, BLOCK_PAIRS)[:, None]  # a chunk is small enough for 32-bit offsets
        inside = pairs < Q * M
        q, m = divide(pairs, M)
        slopes = tl.trans(load_columns(Slopes + pairs * H, h, H, BLOCK_H, inside))
        query = load_columns(Query + q * D, d, D, BLOCK_D, inside).to(ACC)
        shots = load_columns(Shots + m * D, d, D, BLOCK_D, inside).to(ACC)
        grad_gaps = dot(slopes, tl.abs(shots - query), grad_gaps, PRECISION)
        grad_products = dot(slopes, shots * query, grad_products, PRECISION)
    store_gradient(GradGapWeights, number, piece, pieces, h, H, d, grad_gaps, D)
    store_gradient(GradProductWeights, number, piece, pieces, h, H, d, grad_products, D)


def _sizes(inputs: Sequence[Tensor]) -> tuple[int, int, int, int, str]:
    """Q, M, D, H, and the precision of the products."""
    query, support, weights = inputs[:3]
    N, K, D = support.shape[-3:]
    return query.shape[-2], N * K, D, weights.shape[-2], precision(query.dtype, MATMUL_SWITCH)


def _run_hidden_layer(batch: Batch, inputs: Sequence[Tensor], grad: Tensor | None, out: Tensor) -> None:
    Q, M, D, H, product_precision = _sizes(inputs)
    options = tiles("multi_cross_hidden_layer", inputs[2])
    programs = batch.size * cdiv(Q, options["BLOCK_Q"]) * cdiv(M, options["BLOCK_M"])
    if grad is not None:
        programs *= cdiv(H, options["BLOCK_H"])
    _hidden_layer[(programs,)](*inputs, grad, out, *batch.layout, Q, M, D, H, product_precision, **options)


def _forward(batch: Batch, *operands: Tensor) -> None:
    _run_hidden_layer(batch, operands[:-1], None, operands[-1])


def _backward(batch: Batch, needs: Sequence[bool], *operands: Tensor) -> list[Tensor | None]:
    *inputs, grad = operands
    query, support, weights = inputs[:3]
    Q, M, D, H, product_precision = _sizes(inputs)
    gradients: list[Tensor | None] = [None] * len(inputs)
    slopes = grad.new_empty(*grad.shape, H)
    _run_hidden_layer(batch, inputs, grad, slopes)

    if needs[0] or needs[1]:
        options = tiles("multi_cross_vector_gradients", weights)
        query_tiles = cdiv(Q, options["BLOCK_Q"])
        shot_tiles = cdiv(M, options["BLOCK_M"])
        gradients[0] = new_gradient(batch, query, 2, shot_tiles) if needs[0] else None
        gradients[1] = new_gradient(batch, support, 3, query_tiles) if needs[1] else None
        _vector_gradients[(batch.size * query_tiles * shot_tiles * cdiv(D, options["BLOCK_D"]),)](
            *inputs[:4], slopes, *gradients[:2], *batch.layout, Q, M, D, H, product_precision, **options
        )
    if needs[2] or needs[3]:
        options = tiles("multi_cross_weight_gradients", weights)
        programs = batch.size * cdiv(H, options["BLOCK_H"]) * cdiv(D, options["BLOCK_D"])
        pieces = cut(Q * M, programs * options["num_warps"], SHORTEST_PIECE * options["BLOCK_PAIRS"], least=4)
        gradients[2:4] = (new_gradient(batch, weights, 2, pieces.number) for _ in range(2))
        _weight_gradients[(programs * pieces.number,)](
            query, support, slopes, *gradients[2:4], *batch.layout, Q, M, *pieces, D, H, product_precision, **options
        )
    gradients[4] = slopes.sum((-3, -2)) if needs[4] else None
    gradients[5] = slopes.sum(-4) if needs[5] else None
    return gradients


class _InChunksOfPairs(Launchers):
    def wide_gradients(
        self, inputs: Tensors, grads: Sequence[Tensor], scalars: Sequence[float], needs: Sequence[bool], saved: Any
    ) -> list[Tensor | None]:
        given = [x for x in inputs if x is not None]
        (grad,) = grads
        H, D = given[2].shape[-2:]
        # A pair has H slopes, and fewer than D numbers in the pieces of the vectors' gradients.
        most_pairs = min(chunk_size(chunks.SLOPES_AT_ONCE, grad.device), 1 << 30) // max(H, D)
        if grad.numel() <= most_pairs:
            return super().wide_gradients(inputs, grads, scalars, needs, saved)
        totals = [
            torch.zeros(x.shape, dtype=accumulator(x.dtype), device=x.device) if need else None
            for x, need in zip(given, needs, strict=True)
        ]
        for chunk in chunks.blocks(grad.shape, most_pairs):
            # A copy starts on a 16-byte boundary, so every chunk runs the same binaries.
            parts = [chunks.part(x, axes, chunk).clone() for x, axes in zip([*given, grad], chunks.AXES, strict=True)]
            gradients = super().wide_gradients(parts[:-1], parts[-1:], scalars, needs, None)
            for total, gradient, axes in zip(totals, gradients, chunks.AXES, strict=False):
                if total is not None and gradient is not None:
                    chunks.part(total, axes, chunk).add_(gradient)
        return totals


pair_scores = _InChunksOfPairs((2, 3, 2, 2, 2, 3), _forward, _backward)
