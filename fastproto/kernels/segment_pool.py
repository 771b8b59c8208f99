"""The mean, sum or maximum of each class's rows.

A thread owns 16 bytes of features and gathers a piece of one class's rows. The host does not know how large the
classes are, so each gets the same number of pieces, and a small class leaves most of its own empty.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.common.batch import LAYOUT, Batch, Launchers, accumulator, workspace
from fastproto.kernels.common.grouping import sort_rows
from fastproto.kernels.common.indexing import divide, element_of, flag, kept, load_columns, store_columns
from fastproto.kernels.common.pieces import WARPS_TO_FILL_A_GPU, cdiv, unused
from fastproto.kernels.masked_pool import new_token_gradient
from fastproto.kernels.tiles import tiles
from fastproto.reference import first_maximum

SHORTEST_PIECE = tl.constexpr(64)  # rows


@triton.constexpr_function
def _input(name: str) -> int:
    return {"x": 0, "labels": 1}[name]


@triton.jit(do_not_specialize=[*LAYOUT, "Order", "Bounds", "S", "N", "pieces"])
def _pool(
    X: tl.tensor, Order: tl.tensor, Bounds: tl.tensor, Out: tl.tensor, Partial: tl.tensor, Winner: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, S: tl.tensor, N: tl.tensor, pieces: tl.tensor,
    D: tl.constexpr, REDUCE: tl.constexpr, ACC: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """A whole class's result goes to Out, and a piece's to Partial."""
    place, feature_tile = divide(tl.program_id(0), tl.cdiv(D, BLOCK_D))
    rest, piece = divide(place, pieces)
    number, n = divide(rest, N)
    batch = (number, middle, inner, varies)
    d = feature_tile * BLOCK_D
    Bounds += element_of(batch, _input("labels")) * (N + 1) + n
    count = (tl.load(Bounds + 1) - tl.load(Bounds)).to(tl.int32)
    piece_length = tl.maximum(tl.cdiv(count, pieces), SHORTEST_PIECE)
    length = tl.minimum(piece_length, count - piece * piece_length)
    Order += element_of(batch, _input("labels")) * S + tl.load(Bounds) + piece * piece_length
    X += element_of(batch, _input("x")) * S * D

    top = tl.full((1, BLOCK_D), float("-inf"), ACC)
    winner = tl.full((1, BLOCK_D), -1, tl.int32)
    total = tl.zeros((1, BLOCK_D), tl.float64)  # a piece may be of any length
    # The walk goes backward, so that of equal maxima, or of NaNs, the first row has the last word.
    for step in range(tl.cdiv(length, UNROLL)):
        last = length - 1 - step * UNROLL
        rows: tl.tuple = ()
        for i in tl.static_range(UNROLL):
            row = tl.load(Order + tl.maximum(last - i, 0))
            rows += (load_columns(X + row * D, d, D, BLOCK_D, last >= i),)
        run = tl.zeros((1, BLOCK_D), ACC)
        for i in tl.static_range(UNROLL):
            x = rows[i].to(ACC)
            wins = flag(last >= i) & ((x >= top) | (x != x))
            top = tl.where(wins, x, top)
            winner = tl.where(wins, last - i, winner)
            run += x
        total += run

    offset = place.to(tl.int64) * D
    if REDUCE == "max":
        pooled = tl.where(winner >= 0, top, 0)
        store_columns(Winner + offset, d, tl.load(Order + winner, winner >= 0, other=-1), D)
    else:
        pooled = total.to(ACC)
    if REDUCE == "mean":
        pooled /= tl.maximum(count, 1).to(ACC)
    if pieces == 1:
        store_columns(Out + offset, d, pooled, D)
    else:
        store_columns(Partial + offset, d, pooled, D)


@triton.jit(do_not_specialize=[*LAYOUT, "Labels", "S", "N"])
def _spread(
    Labels: tl.tensor, Grad: tl.tensor, Winner: tl.tensor, GradX: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, S: tl.tensor, N: tl.tensor,
    D: tl.constexpr, ACC: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """Each row gets its class's gradient; after a maximum, only where it won."""
    rest, feature_tile = divide(tl.program_id(0), tl.cdiv(D, BLOCK_D))
    number, row_tile = divide(rest, tl.cdiv(S, BLOCK_S))
    d = feature_tile * BLOCK_D
    start = row_tile * BLOCK_S
    length = tl.minimum(BLOCK_S, S - start)
    Labels += element_of((number, middle, inner, varies), _input("labels")) * S + start
    number = number.to(tl.int64)
    GradX += (number * S + start) * D

    for first in range(0, length, UNROLL):
        gradients: tl.tuple = ()
        for i in tl.static_range(UNROLL):
            label = tl.load(Labels + first + i, kept(None, i, first + i < length), other=-1)
            offset = (number * N + label) * D
            gradient = load_columns(Grad + offset, d, D, BLOCK_D, label >= 0)
            if Winner is not None:
                wins = load_columns(Winner + offset, d, D, BLOCK_D, label >= 0) == start + first + i
                gradient = tl.where(wins, gradient, tl.zeros_like(gradient))
            gradients += (gradient,)
        for i in tl.static_range(UNROLL):
            store_columns(GradX + tl.cast(first, tl.int64) * D + i * D, d, gradients[i], D, first + i < length)


class Saved(NamedTuple):
    winners: Tensor | None  # (batch, N, D), the first row that reaches each maximum, or −1
    bounds: Tensor


def _forward(batch: Batch, x: Tensor, labels: Tensor, slots: Tensor, out: Tensor, reduce: str, save: bool) -> Saved:
    S, D = x.shape[-2:]
    N = slots.shape[-1]
    options = tiles("segment_pool", x)
    order, bounds = sort_rows(labels, N)
    programs_a_class = batch.size * cdiv(D, options["BLOCK_D"])
    # Enough pieces for one class to fill the GPU, while their results stay far smaller than the input.
    wanted = min(WARPS_TO_FILL_A_GPU // programs_a_class, S // SHORTEST_PIECE.value)
    pieces = max(1, min(wanted, S // (8 * N), workspace(x.device) // out.numel()))
    shape = (batch.size, N, pieces, D)
    wide = accumulator(x.dtype)
    partial = unused(x.device, wide) if pieces == 1 else x.new_empty(shape, dtype=wide)
    winners = x.new_empty(shape, dtype=torch.int32 if S < 1 << 31 else torch.int64) if reduce == "max" else None
    _pool[(programs_a_class * N * pieces,)](
        x, order, bounds, out, partial, winners, *batch.layout, S, N, pieces, D, reduce, **options
    )
    if pieces > 1:
        if winners is None:
            pooled = partial.sum(-2)
        else:
            pooled, best_piece = first_maximum(partial, winners >= 0)
            winners = winners.gather(-2, best_piece.unsqueeze(-2))
        out.view_as(pooled).copy_(pooled)
    return Saved(winners, bounds)


def _backward(
    batch: Batch, needs: Sequence[bool], x: Tensor, labels: Tensor, slots: Tensor, grad: Tensor, reduce: str,
    saved: Saved,
) -> tuple[Tensor, None, None]:  # fmt: skip
    S, D = x.shape[-2:]
    options = tiles("segment_pool_backward", x)
    grad_x = new_token_gradient(batch, x)
    if reduce == "mean":
        grad = (grad.to(accumulator(x.dtype)) / saved.bounds.diff().clamp(min=1).unsqueeze(-1)).to(grad_x.dtype)
    programs = batch.size * cdiv(S, options["BLOCK_S"]) * cdiv(D, options["BLOCK_D"])
    _spread[(programs,)](labels, grad, saved.winners, grad_x, *batch.layout, S, slots.shape[-1], D, **options)
    return grad_x, None, None


segment_pool = Launchers((2, 1, 1), _forward, _backward, saves=True)
