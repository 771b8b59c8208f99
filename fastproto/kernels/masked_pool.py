"""Maximum and mean over the kept tokens.

A thread owns 16 bytes of features and walks the tokens, so the loop needs no shuffle and no barrier. For training,
forward saves each maximum's token and the count of tokens, and backward never reads x.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.common.batch import LAYOUT, Batch, Launchers, accumulator, new_gradient
from fastproto.kernels.common.indexing import divide, element_of, kept, load_columns, store_columns
from fastproto.kernels.common.pieces import cdiv, cut, unused
from fastproto.kernels.tiles import tiles
from fastproto.reference import first_maximum

SHORTEST_PIECE = 64  # tokens


@triton.constexpr_function
def _input(name: str) -> int:
    return {"x": 0, "mask": 1}[name]


@triton.jit(do_not_specialize=[*LAYOUT, "Mask", "T", "pieces", "piece_length"])
def _pool(
    X: tl.tensor, Mask: tl.tensor, Out: tl.tensor, Partial: tl.tensor, Winner: tl.tensor, Count: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, T: tl.tensor, pieces: tl.tensor, piece_length: tl.tensor,
    D: tl.constexpr, MAX: tl.constexpr, MEAN: tl.constexpr,
    ACC: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """A whole sequence's result goes to Out. A piece's maximum, sum and count go to Partial, as three rows."""
    row, feature_tile = divide(tl.program_id(0), tl.cdiv(D, BLOCK_D))
    number, piece = divide(row, pieces)
    batch = (number, middle, inner, varies)
    d = feature_tile * BLOCK_D
    start = piece * piece_length
    length = tl.minimum(piece_length, T - start)
    X += (element_of(batch, _input("x")) * T + start) * D
    if Mask is not None:
        Mask += element_of(batch, _input("mask")) * T + start

    top = tl.full((1, BLOCK_D), float("-inf"), ACC)
    winner = tl.full((1, BLOCK_D), -1, tl.int32)
    total = tl.zeros((1, BLOCK_D), ACC)
    count = 0
    # The walk goes backward, so that of equal maxima, or of NaNs, the first token has the last word.
    for step in range(tl.cdiv(length, UNROLL)):
        last = length - 1 - step * UNROLL
        keeps: tl.tuple = ()
        tokens: tl.tuple = ()
        for i in tl.static_range(UNROLL):
            keeps += (kept(Mask if Mask is None else Mask + last, -i, last >= i),)
        for i in tl.static_range(UNROLL):
            tokens += (load_columns(X + last.to(tl.int64) * D + -i * D, d, D, BLOCK_D, keeps[i]),)
        for i in tl.static_range(UNROLL):
            x = tokens[i].to(ACC)
            wins = keeps[i] & ((x >= top) | (x != x))
            top = tl.where(wins, x, top)
            winner = tl.where(wins, last - i, winner)
            total += x
            count += keeps[i].to(tl.int32)

    row = row.to(tl.int64)
    if pieces == 1:
        Out += row * (MAX + MEAN) * D
        if MAX:
            store_columns(Out, d, tl.where(count > 0, top, 0), D)
        if MEAN:
            store_columns(Out + MAX * D, d, total / tl.maximum(count, 1).to(ACC), D)
    else:
        Partial += row * 3 * D
        if MAX:
            store_columns(Partial, d, top, D)
        if MEAN:
            store_columns(Partial + D, d, total, D)
        store_columns(Partial + 2 * D, d, tl.zeros((1, BLOCK_D), ACC) + count, D)
    if Winner is not None:
        store_columns(Winner + row * D, d, start + winner, D)
    if Count is not None:
        tl.store(Count + row, count, feature_tile == 0)


@triton.jit(do_not_specialize=[*LAYOUT, "Mask", "T"])
def _spread(
    Mask: tl.tensor, Grad: tl.tensor, Winner: tl.tensor, Count: tl.tensor, GradX: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, T: tl.tensor,
    D: tl.constexpr, MAX: tl.constexpr, MEAN: tl.constexpr,
    ACC: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """Every kept token gets its share of the mean's gradient, and a winner gets the maximum's too."""
    row, feature_tile = divide(tl.program_id(0), tl.cdiv(D, BLOCK_D))
    number, token_tile = divide(row, tl.cdiv(T, BLOCK_T))
    d = feature_tile * BLOCK_D
    start = token_tile * BLOCK_T
    length = tl.minimum(BLOCK_T, T - start)
    if Mask is not None:
        Mask += element_of((number, middle, inner, varies), _input("mask")) * T + start
    number = number.to(tl.int64)
    Grad += number * (MAX + MEAN) * D
    GradX += (number * T + start) * D

    share = tl.zeros((1, BLOCK_D), ACC)
    if MEAN:
        share = load_columns(Grad + MAX * D, d, D, BLOCK_D).to(ACC) / tl.maximum(tl.load(Count + number), 1).to(ACC)
    if MAX:
        winners_share = (share + load_columns(Grad, d, D, BLOCK_D).to(ACC)).to(GradX.dtype.element_ty)
        winner = load_columns(Winner + number * D, d, D, BLOCK_D) - start
    share = share.to(GradX.dtype.element_ty)
    for first in range(0, length, UNROLL):
        keeps: tl.tuple = ()
        for i in tl.static_range(UNROLL):
            keeps += (kept(Mask if Mask is None else Mask + first, i, first + i < length),)
        for i in tl.static_range(UNROLL):
            gradient = tl.where(keeps[i], share, tl.zeros_like(share))
            if MAX:
                gradient = tl.where(winner == first + i, winners_share, gradient)
            store_columns(GradX + tl.cast(first, tl.int64) * D + i * D, d, gradient, D, first + i < length)


class Saved(NamedTuple):
    winners: Tensor | None  # (batch, D), the first token that reaches each maximum; −1 if none is kept
    counts: Tensor | None  # (batch), the kept tokens


def _forward(
    with_max: bool, with_mean: bool, batch: Batch, x: Tensor, mask: Tensor | None, out: Tensor, save: bool
) -> Saved:
    T, D = x.shape[-2:]
    options = tiles("masked_pool", x)
    programs = batch.size * cdiv(D, options["BLOCK_D"])
    pieces = cut(T, programs, SHORTEST_PIECE)
    wide = accumulator(x.dtype)
    index = torch.int32 if T < 1 << 31 else torch.int64
    partial = unused(x.device, wide) if pieces.number == 1 else x.new_empty(batch.size, pieces.number, 3, D, dtype=wide)
    winners = x.new_empty(batch.size, pieces.number, D, dtype=index) if save and with_max else None
    counts = x.new_empty(batch.size, pieces.number, dtype=index) if save and with_mean else None
    _pool[(programs * pieces.number,)](
        x, mask, out, partial, winners, counts, *batch.layout, T, *pieces, D, with_max, with_mean, **options
    )
    if pieces.number == 1:
        return Saved(winners, counts)

    tops, totals, piece_counts = partial.unbind(2)
    results = out.view(batch.size, -1, D)
    if with_max:
        results[:, 0], best_piece = first_maximum(tops, piece_counts > 0)
        winners = None if winners is None else winners.gather(1, best_piece.unsqueeze(1))
    if with_mean:
        results[:, -1] = totals.sum(1) / piece_counts.sum(1).clamp(min=1)
        counts = None if counts is None else counts.sum(1, dtype=index)
    return Saved(winners, counts)


def new_token_gradient(batch: Batch, x: Tensor) -> Tensor:
    """Room for the gradient of x. Writing it is most of backward's time, so it is in x's dtype unless it is summed."""
    T, D = x.shape[-2:]
    is_broadcast = x.shape[:-2].numel() < batch.size
    return new_gradient(batch, x, 2) if is_broadcast else x.new_empty(*batch.shape, T, D)


def _backward(
    with_max: bool, with_mean: bool, batch: Batch, needs: Sequence[bool],
    x: Tensor, mask: Tensor | None, grad: Tensor, saved: Saved,
) -> tuple[Tensor, None]:  # fmt: skip
    T, D = x.shape[-2:]
    options = tiles("masked_pool_backward", x)
    grad_x = new_token_gradient(batch, x)
    programs = batch.size * cdiv(T, options["BLOCK_T"]) * cdiv(D, options["BLOCK_D"])
    _spread[(programs,)](mask, grad, *saved, grad_x, *batch.layout, T, D, with_max, with_mean, **options)
    return grad_x, None


def _launchers(with_max: bool, with_mean: bool) -> Launchers:
    forward = functools.partial(_forward, with_max, with_mean)
    backward = functools.partial(_backward, with_max, with_mean)
    return Launchers((2, 1), forward, backward, saves=True)


masked_max_pool = _launchers(with_max=True, with_mean=False)
masked_avg_pool = _launchers(with_max=False, with_mean=True)
masked_max_avg_pool = _launchers(with_max=True, with_mean=True)
