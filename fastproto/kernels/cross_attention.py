"""Attention in both directions between two sequences.

A program owns BA tokens of side A and streams side B past them. Where A fits one tile, as a sentence does, the same
scores give B's attention too; otherwise a second launch swaps the sides. Blocks of padding are skipped.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.functions import softmax_step
from fastproto.kernels.launch import cdiv, launch, roomy
from fastproto.kernels.products import dot, dot_options, masks_for_dot
from fastproto.kernels.tiles import kept, load, load_kept, size, span, store, view, work

BA, BB, BK, BD = 64, 16, 16, 128  # BK features at a time go into a score, and BD come out of a program
SQUARE = 32  # BA and BB in backward


@triton.jit
def _dots(
    left: tl.tuple, right: tl.tuple, i: tl.tensor, j: tl.tensor, keep_i: tl.tensor, keep_j: tl.tensor, D: tl.tensor,
    ACC: tl.constexpr, IN: tl.constexpr, PRECISION: tl.constexpr, BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The dot products of rows i (a column of indices) and rows j (a row of them); masked rows read as zeros."""
    total = tl.zeros((i.shape[0], j.shape[1]), ACC)
    for step in range(tl.cdiv(D, BK)):
        d = span(step, BK)
        rows, columns = load_kept(left, (i, d[None, :]), keep_i, IN), load_kept(right, (j, d[:, None]), keep_j, IN)
        total = dot(rows, columns, total, PRECISION)
    return total


@triton.jit
def _pair_dots(
    left: tl.tuple, right: tl.tuple, i: tl.tensor, j: tl.tensor, keep_i: tl.tensor, keep_j: tl.tensor, D: tl.tensor,
    ACC: tl.constexpr, IN: tl.constexpr, PRECISION: tl.constexpr, BK: tl.constexpr, SWAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`_dots`, computed the other way round with SWAP. A score must have the same bits from either side, or its
    weight would not fit the denominator that the other side found."""
    if SWAP:
        result = tl.trans(
            _dots(right, left, tl.trans(j), tl.trans(i), tl.trans(keep_j), tl.trans(keep_i), D, ACC, IN, PRECISION, BK)
        )
    else:
        result = _dots(left, right, i, j, keep_i, keep_j, D, ACC, IN, PRECISION, BK)
    return result


@triton.jit
def _attend(
    grid: tl.tuple, A: tl.tuple, B: tl.tuple, MaskA: tl.tuple, MaskB: tl.tuple, OutA: tl.tuple,
    OutB: tl.tuple, factor: tl.float64, ACC: tl.constexpr, IN: tl.constexpr, PRECISION: tl.constexpr,
    BA: tl.constexpr, BB: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    tile, b, _, _, _ = work(grid)
    D, scale = size(A, 1), tl.full((1, 1), factor, ACC)
    across = tl.cdiv(D, BD)
    i, d = span(tile // across, BA)[:, None], span(tile % across, BD)[None, :]
    own, other, keep_i = view(A, grid, b), view(B, grid, b), kept(MaskA, grid, b, (i,), size(A, 0))
    top, total, result = tl.full((BA, 1), float("-inf"), ACC), tl.zeros((BA, 1), ACC), tl.zeros((BA, BD), ACC)
    seen = tl.zeros((1, 1), tl.int32)
    for step in tl.range(tl.cdiv(size(B, 0), BB), disable_licm=True):
        j = span(step, BB)
        keep_j = kept(MaskB, grid, b, (j,), size(B, 0))
        reverse = tl.zeros((BB, BD), ACC)
        if tl.max(keep_j.to(tl.int32)) + tl.max(keep_i.to(tl.int32)) == 2:
            seen += 1
            scores = scale * _dots(own, other, i, j[None, :], keep_i, keep_j[None, :], D, ACC, IN, PRECISION, BK)
            top, shrink, weights = softmax_step(top, scores, keep_j[None, :], 1)
            total = total * shrink + tl.sum(weights, 1, keep_dims=True)
            result = dot(weights, load_kept(other, (j[:, None], d), keep_j[:, None], IN), result * shrink, PRECISION)
            if size(A, 0) <= BA:
                back = softmax_step(tl.full((1, BB), float("-inf"), ACC), scores, keep_i, 0)[2]
                back /= tl.sum(back, 0, keep_dims=True)
                reverse = dot(tl.trans(back), load_kept(own, (i, d), keep_i, IN), reverse, PRECISION)
        if size(A, 0) <= BA:
            store(view(OutB, grid, b), (j[:, None], d), tl.where(keep_j[:, None], reverse, 0))
    store(view(OutA, grid, b), (i, d), tl.where(keep_i & (seen > 0), result / total, 0))


@triton.jit
def _statistics(
    grid: tl.tuple, A: tl.tuple, B: tl.tuple, MaskA: tl.tuple, MaskB: tl.tuple, GradA: tl.tuple,
    Out: tl.tuple, factor: tl.float64, ACC: tl.constexpr, IN: tl.constexpr, SWAP: tl.constexpr,
    PRECISION: tl.constexpr, BA: tl.constexpr, BB: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """For each token of A: its largest score, its denominator, and the weighted mean of its weights' gradients."""
    tile, b, _, _, _ = work(grid)
    D, scale, i = size(A, 1), tl.full((1, 1), factor, ACC), span(tile, BA)[:, None]
    own, other, keep_i = view(A, grid, b), view(B, grid, b), kept(MaskA, grid, b, (i,), size(A, 0))
    top, total, drift = tl.full((BA, 1), float("-inf"), ACC), tl.zeros((BA, 1), ACC), tl.zeros((BA, 1), ACC)
    for step in range(tl.cdiv(size(B, 0), BB)):
        j = span(step, BB)[None, :]
        keep_j = kept(MaskB, grid, b, (j,), size(B, 0))
        if tl.max(keep_j.to(tl.int32)) + tl.max(keep_i.to(tl.int32)) == 2:
            scores = scale * _pair_dots(own, other, i, j, keep_i, keep_j, D, ACC, IN, PRECISION, BK, SWAP)
            grads = _pair_dots(view(GradA, grid, b), other, i, j, keep_i, keep_j, D, ACC, IN, PRECISION, BK, SWAP)
            top, shrink, weights = softmax_step(top, scores, keep_j, 1)
            total = total * shrink + tl.sum(weights, 1, keep_dims=True)
            drift = drift * shrink + tl.sum(weights * grads, 1, keep_dims=True)
    out = view(Out, grid, b)
    store(out, (i, i * 0), top)
    store(out, (i, i * 0 + 1), total)
    store(out, (i, i * 0 + 2), drift / total)


@triton.jit
def _weights_and_slopes(
    statistics: tl.tuple, index: tl.tensor, scores: tl.tensor, grads: tl.tensor, keep: tl.tensor, ACC: tl.constexpr
) -> tl.tuple:
    """One direction's weights, and its part of the scores' gradient."""
    top, total = load(statistics, (index, index * 0), ACC), load(statistics, (index, index * 0 + 1), ACC)
    # The inner `where` keeps the scale's product out of an FMA, so the score has the bits that `top` came from.
    weights = tl.where(keep, tl.exp(tl.where(keep, scores, top) - top) / total, 0)
    return weights, tl.where(keep, weights * (grads - load(statistics, (index, index * 0 + 2), ACC)), 0)


@triton.jit
def _gradient(
    grid: tl.tuple, A: tl.tuple, B: tl.tuple, MaskA: tl.tuple, MaskB: tl.tuple, GradA: tl.tuple,
    GradB: tl.tuple, StatisticsA: tl.tuple, StatisticsB: tl.tuple, Out: tl.tuple, factor: tl.float64,
    ACC: tl.constexpr, IN: tl.constexpr, SWAP: tl.constexpr, PRECISION: tl.constexpr, BA: tl.constexpr,
    BB: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    tile, first, last, first_step, last_step = work(grid)
    D, scale = size(A, 1), tl.full((1, 1), factor, ACC)
    across = tl.cdiv(D, BD)
    i, d = span(tile // across, BA)[:, None], span(tile % across, BD)[None, :]
    total = tl.zeros((BA, BD), ACC)
    for b in range(first, last):
        own, other, keep_i = view(A, grid, b), view(B, grid, b), kept(MaskA, grid, b, (i,), size(A, 0))
        own_grad, other_grad = view(GradA, grid, b), view(GradB, grid, b)
        for step in tl.range(first_step, last_step, disable_licm=True):
            rows = span(step, BB)
            keep_rows = kept(MaskB, grid, b, (rows,), size(B, 0))
            if tl.max(keep_rows.to(tl.int32)) + tl.max(keep_i.to(tl.int32)) == 2:
                j, keep_j = rows[None, :], keep_rows[None, :]
                scores = scale * _pair_dots(own, other, i, j, keep_i, keep_j, D, ACC, IN, PRECISION, BK, SWAP)
                grads = _pair_dots(own_grad, other, i, j, keep_i, keep_j, D, ACC, IN, PRECISION, BK, SWAP)
                slopes = _weights_and_slopes(view(StatisticsA, grid, b), i, scores, grads, keep_i & keep_j, ACC)[1]
                grads = _pair_dots(own, other_grad, i, j, keep_i, keep_j, D, ACC, IN, PRECISION, BK, SWAP)
                weights, more = _weights_and_slopes(view(StatisticsB, grid, b), j, scores, grads, keep_i & keep_j, ACC)
                index, keep = (rows[:, None], d), keep_rows[:, None]
                # The slopes stay in float32: they cancel, and may be beyond float16's range.
                term = dot(
                    scale * (slopes + more), load_kept(other, index, keep, ACC), tl.zeros((BA, BD), ACC), PRECISION
                )
                total += tl.where(keep_i, dot(weights, load_kept(other_grad, index, keep, IN), term, PRECISION), 0)
    store(view(Out, grid, first), (i, d), total)


def _options(query: Tensor, support: Tensor, scale: float, rows: int = BA, columns: int = BB) -> dict[str, Any]:
    options = dot_options(query, support)
    width = min(BD, BD * 1024 // (rows * options["IN"].primitive_bitwidth))  # what the registers hold
    return {"factor": scale, **options, "BA": rows, "BB": columns, "BK": BK, "BD": width, **roomy(8)}


def forward(
    query: Tensor, support: Tensor, query_mask: Tensor | None, support_mask: Tensor | None,
    out_query: Tensor, out_support: Tensor, scale: float,
) -> None:  # fmt: skip
    both = zip((query, support), masks_for_dot(query, query_mask, support_mask), (out_query, out_support), strict=True)
    sides = sorted(both, key=lambda side: side[0].shape[-2])
    options = _options(query, support, scale)
    for (a, mask_a, out_a), (b, mask_b, out_b) in [sides] if sides[0][0].shape[-2] <= BA else [sides, sides[::-1]]:
        inputs, tiles = (
            [(a, 2), (b, 2), (mask_a, 1), (mask_b, 1)],
            cdiv(a.shape[-2], BA) * cdiv(a.shape[-1], options["BD"]),
        )
        launch(_attend, inputs, [(out_a, 2), (out_b, 2)], tiles, **options)


def backward(
    query: Tensor, support: Tensor, query_mask: Tensor | None, support_mask: Tensor | None,
    grad_out_query: Tensor, grad_out_support: Tensor, grad_query: Tensor | None, grad_support: Tensor | None,
    scale: float,
) -> None:  # fmt: skip
    options, dtype = _options(query, support, scale, SQUARE, SQUARE), torch.promote_types(query.dtype, torch.float32)
    xs, masks, grads = (
        (query, support),
        masks_for_dot(query, query_mask, support_mask),
        (grad_out_query, grad_out_support),
    )
    statistics = [grad.new_empty(*grad.shape[:-1], 3, dtype=dtype) for grad in grads]

    def inputs(a: int, b: int) -> list[tuple[Tensor | None, int]]:
        return [(xs[a], 2), (xs[b], 2), (masks[a], 1), (masks[b], 1), (grads[a], 2)]

    for a, b in [(0, 1), (1, 0)]:
        launch(_statistics, inputs(a, b), [(statistics[a], 2)], cdiv(xs[a].shape[-2], SQUARE), SWAP=a > b, **options)
    for a, b, out in [(0, 1, grad_query), (1, 0, grad_support)]:
        operands = [*inputs(a, b), (grads[b], 2), (statistics[a], 2), (statistics[b], 2)]
        tiles = cdiv(xs[a].shape[-2], SQUARE) * cdiv(query.shape[-1], options["BD"])
        launch(_gradient, operands, [(out, 2)], tiles, cdiv(xs[b].shape[-2], SQUARE), SWAP=a > b, **options)
