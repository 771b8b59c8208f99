"""The maximum over each segment's tokens of ReLU(conv1d(x)), and the token that it comes from.

The convolution is a sum of W products, each with the tokens shifted by one more place, and a tile of its result never
leaves the registers. The kernels read the weight as (D, W, E), so that a filter's row for one shift is contiguous.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.common.batch import LAYOUT, Batch, Launchers, accumulator, new_gradient
from fastproto.kernels.common.indexing import (
    divide,
    element_of,
    flag,
    kept,
    load_columns,
    place_of_gradient,
    row_pointers,
    rows_inside,
    store_gradient,
)
from fastproto.kernels.common.pieces import Pieces, cdiv, cut, unused
from fastproto.kernels.common.products import CONV_SWITCH, dot, mask_for_dot, precision
from fastproto.kernels.tiles import tiles

SHORTEST_PIECE = 8  # sentences, in the weight's gradient


@triton.constexpr_function
def _input(name: str) -> int:
    return {"x": 0, "weight": 1, "bias": 2, "mask": 3, "segments": 4}[name]


@triton.jit
def _is_token(Mask: tl.tensor, t: tl.tensor, T: tl.tensor) -> tl.tensor:
    return kept(Mask, t, (t >= 0) & (t < T))


@triton.jit
def _raise_maxima(
    tops: tl.tuple, winners: tl.tuple, bits: tl.tensor, Segments: tl.tensor, first: tl.tensor, T: tl.tensor
) -> tl.tuple:
    """Each segment's maxima and their tokens, after one more tile of states. Segments may be None, for one of all."""
    offsets = tl.arange(0, bits.shape[1])[None, :]
    new_tops: tl.tuple = ()
    new_winners: tl.tuple = ()
    for p in tl.static_range(len(tops)):
        own = bits
        if Segments is not None:
            own = tl.where(_is_token(Segments + p * T.to(tl.int64), first + offsets, T), bits, 0)
        tile_top = tl.max(own, 1)
        tile_winner = tl.min(tl.where(own == tile_top[:, None], offsets, bits.shape[1]), 1)
        new_winners += (tl.where(tile_top > tops[p], first + tile_winner, winners[p]),)
        new_tops += (tl.maximum(tops[p], tile_top),)
    return new_tops, new_winners


@triton.jit(do_not_specialize=[*LAYOUT, "Bias", "Mask", "Segments", "T", "pieces", "piece_length"])
def _convolve_and_pool(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Mask: tl.tensor, Segments: tl.tensor, Out: tl.tensor,
    Partial: tl.tensor, Winner: tl.tensor, middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, T: tl.tensor,
    pieces: tl.tensor, piece_length: tl.tensor, D: tl.constexpr, E: tl.constexpr, W: tl.constexpr, P: tl.constexpr,
    PRECISION: tl.constexpr, ACC: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a tile of the filters. A whole sequence's maxima go to Out, and a piece's to Partial."""
    row, filter_tile = divide(tl.program_id(0), tl.cdiv(D, BLOCK_D))
    number, piece = divide(row, pieces)
    batch = (number, middle, inner, varies)
    d = filter_tile * BLOCK_D
    start = piece * piece_length
    filters = d + tl.arange(0, BLOCK_D)
    X += element_of(batch, _input("x")) * T * E
    Weight = row_pointers(Weight + element_of(batch, _input("weight")) * D * W * E, d, D, W * E, BLOCK_D)
    bias = tl.zeros((BLOCK_D,), ACC)
    if Bias is not None:
        bias = tl.load(Bias + element_of(batch, _input("bias")) * D + filters, filters < D).to(ACC)
    if Mask is not None:
        Mask += element_of(batch, _input("mask")) * T
    if Segments is not None:
        Segments += element_of(batch, _input("segments")) * P * T

    # After ReLU the states are ordered as their bits are, with NaN above all, so the maximum is taken of the bits.
    BITS: tl.constexpr = tl.int64 if ACC.primitive_bitwidth == 64 else tl.int32
    tops = (tl.zeros((BLOCK_D,), BITS),) * P
    winners = (tl.full((BLOCK_D,), -1, tl.int64),) * P
    offsets = tl.arange(0, BLOCK_T)
    for first in tl.range(start, tl.minimum(T, start + piece_length), BLOCK_T, disable_licm=True):
        states = tl.zeros((BLOCK_D, BLOCK_T), ACC)
        for step in range(W * tl.cdiv(E, BLOCK_E)):
            w, embedding_tile = divide(step, tl.cdiv(E, BLOCK_E))
            e = embedding_tile * BLOCK_E
            shifted = first + w - (W - 1) // 2
            Tokens = X + tl.cast(shifted, tl.int64) * E + offsets[:, None] * E
            tokens = load_columns(Tokens, e, E, BLOCK_E, _is_token(Mask, shifted + offsets[:, None], T))
            states = dot(load_columns(Weight + w * E, e, E, BLOCK_E), tl.trans(tokens), states, PRECISION)
        states += bias[:, None]
        is_off = (states <= 0) | ~_is_token(Mask, first + offsets[None, :], T)
        bits = tl.where(is_off, 0, tl.abs(states).to(BITS, bitcast=True))
        tops, winners = _raise_maxima(tops, winners, bits, Segments, first, T)

    for p in tl.static_range(P):
        places = (row.to(tl.int64) * P + p) * D + filters
        tl.store(Winner + places, winners[p], filters < D)
        if pieces == 1:
            tl.store(Out + places, tops[p].to(ACC, bitcast=True), filters < D)
        else:
            tl.store(Partial + places, tops[p].to(ACC, bitcast=True), filters < D)


@triton.jit(do_not_specialize=[*LAYOUT, "Mask", "T"])
def _token_gradient(
    Weight: tl.tensor, Mask: tl.tensor, Grad: tl.tensor, Winner: tl.tensor, GradX: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, T: tl.tensor,
    D: tl.constexpr, E: tl.constexpr, W: tl.constexpr, P: tl.constexpr,
    PRECISION: tl.constexpr, ACC: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    """A product with the one-hot winners, since adding each filter to its own window would take atomics."""
    number, _, first, e = place_of_gradient(T, 1, E, BLOCK_T, BLOCK_E)
    batch = (number, middle, inner, varies)
    Weight += element_of(batch, _input("weight")) * D * W * E
    Grad += number.to(tl.int64) * P * D
    Winner += number.to(tl.int64) * P * D
    offsets = tl.arange(0, BLOCK_T)[:, None]

    total = tl.zeros((BLOCK_T, BLOCK_E), ACC)
    for d in range(0, D, BLOCK_D):
        grads: tl.tuple = ()
        window_starts: tl.tuple = ()
        for p in tl.static_range(P):
            winner = load_columns(Winner + p * D, d, D, BLOCK_D)
            grad = load_columns(Grad + p * D, d, D, BLOCK_D)
            grads += (tl.where(winner >= 0, grad, tl.zeros_like(grad)),)
            window_starts += ((winner - first).to(first.dtype) - (W - 1) // 2,)
        Filters = Weight + tl.cast(d, tl.int64) * W * E + tl.arange(0, BLOCK_D)[:, None] * W * E
        # Unrolled, this makes the outer loop the innermost. The compiler then fetches all its loads ahead into shared
        # memory: a tile of the weight for each shift, and a row for each segment. So only a few are unrolled.
        for w in (tl.static_range if W <= 7 and P <= 4 else tl.range)(W):
            one_hot = tl.where(window_starts[0] == offsets - w, grads[0], tl.zeros_like(grads[0]))
            for p in tl.static_range(1, P):
                one_hot = one_hot.to(ACC) + tl.where(window_starts[p] == offsets - w, grads[p].to(ACC), 0)
            weight = load_columns(Filters + w * E, e, E, BLOCK_E, rows_inside(d, D, BLOCK_D))
            total = dot(one_hot, weight, total, PRECISION)

    if Mask is not None:
        total = tl.where(_is_token(Mask + element_of(batch, _input("mask")) * T, first + offsets, T), total, 0)
    store_gradient(GradX, number, 0, 1, first, T, e, total, E)


@triton.jit(do_not_specialize=[*LAYOUT, "Mask", "T", "sentences", "piece_length"])
def _filter_gradients(
    X: tl.tensor, Mask: tl.tensor, Grad: tl.tensor, Winner: tl.tensor, GradWeight: tl.tensor, GradBias: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, T: tl.tensor, sentences: tl.tensor, piece_length: tl.tensor,
    D: tl.constexpr, E: tl.constexpr, W: tl.constexpr, P: tl.constexpr, ACC: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns some of the weight's D × W rows, and gathers their winning tokens from a piece of the batch."""
    piece, _, first, e = place_of_gradient(D * W, 1, E, BLOCK_ROWS, BLOCK_E)
    filters, shifts = divide(first + tl.arange(0, BLOCK_ROWS)[:, None], W)
    start = piece * piece_length

    total = tl.zeros((BLOCK_ROWS, BLOCK_E), ACC)
    grad_bias = tl.zeros((BLOCK_ROWS, 1), ACC)
    for number in range(start, tl.minimum(sentences, start + piece_length)):
        batch = (number, middle, inner, varies)
        for p in range(P):
            places = (tl.cast(number, tl.int64) * P + p) * D + filters
            winner = tl.load(Winner + places, filters < D, other=-1)
            grad = tl.load(Grad + places, winner >= 0, other=0.0).to(ACC)
            t = winner + shifts - (W - 1) // 2
            keep = (winner >= 0) & _is_token(
                Mask if Mask is None else Mask + element_of(batch, _input("mask")) * T, t, T
            )
            total += grad * load_columns(X + (element_of(batch, _input("x")) * T + t) * E, e, E, BLOCK_E, keep).to(ACC)
            grad_bias += grad
    store_gradient(GradWeight, piece, 0, 1, first, D * W, e, total, E)
    tl.store(GradBias + piece.to(tl.int64) * D + filters, grad_bias, (filters < D) & (shifts == 0) & flag(e == 0))


def _by_shift(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """(..., D, E, W) → (..., D, W, E)."""
    return (weight if weight.dtype == dtype else weight.to(dtype)).mT.contiguous()


def _forward(
    batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, segments: Tensor | None,
    out: Tensor, winners: Tensor,
) -> None:  # fmt: skip
    T = x.shape[-2]
    P = 1 if segments is None else segments.shape[-2]
    D, E, W = weight.shape[-3:]
    dtype = out.dtype
    options = tiles("conv_max_pool", out)
    programs = batch.size * cdiv(D, options["BLOCK_D"])
    pieces = cut(T, programs * options["num_warps"], options["BLOCK_T"], longest=T)
    tops = unused(x.device, accumulator(dtype))
    piece_winners = winners
    if pieces.number > 1:
        tops = x.new_empty(batch.size, pieces.number, P * D, dtype=tops.dtype)
        piece_winners = winners.new_empty(tops.shape)
    _convolve_and_pool[(programs * pieces.number,)](
        x if x.dtype == dtype else x.to(dtype), _by_shift(weight, dtype), bias, mask_for_dot(mask, x),
        mask_for_dot(segments, x), out, tops, piece_winners, *batch.layout, T, *pieces, D, E, W, P,
        precision(dtype, CONV_SWITCH), **options,
    )  # fmt: skip
    if pieces.number > 1:
        top, best_piece = tops.max(1, keepdim=True)  # the first of equal maxima
        out.view_as(top).copy_(top)
        torch.gather(piece_winners, 1, best_piece, out=winners.view_as(top))


def _backward(
    batch: Batch, needs: Sequence[bool], x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    segments: Tensor | None, grad: Tensor, winners: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    T = x.shape[-2]
    P = 1 if segments is None else segments.shape[-2]
    D, E, W = weight.shape[-3:]
    grad_x = None
    if needs[0]:
        options = tiles("conv_token_gradient", grad)
        grad_x = new_gradient(batch, x, 2)
        _token_gradient[(batch.size * cdiv(T, options["BLOCK_T"]) * cdiv(E, options["BLOCK_E"]),)](
            _by_shift(weight, grad.dtype), mask, grad, winners, grad_x,
            *batch.layout, T, D, E, W, P, precision(grad.dtype, CONV_SWITCH), **options,
        )  # fmt: skip
    if not (needs[1] or needs[2]):
        return grad_x, None, None, None, None

    options = tiles("conv_filter_gradients", x)
    programs = cdiv(D * W, options["BLOCK_ROWS"]) * cdiv(E, options["BLOCK_E"])
    is_mapped = weight.dim() > 3 or (bias is not None and bias.dim() > 1)  # under vmap, each sample has its own
    pieces = Pieces(batch.size, 1) if is_mapped else cut(batch.size, programs * options["num_warps"], SHORTEST_PIECE)
    leading = batch.shape if is_mapped else (pieces.number,)
    grad_weight = x.new_empty(*leading, D, W, E, dtype=accumulator(x.dtype))
    grad_bias = grad_weight.new_empty(*leading, D)
    _filter_gradients[(programs * pieces.number,)](
        x, mask, grad, winners, grad_weight, grad_bias, *batch.layout, T, batch.size, pieces.length, D, E, W, P,
        **options,
    )  # fmt: skip
    if not is_mapped:
        grad_weight = grad_weight.sum(0)
        grad_bias = grad_bias.sum(0)
    return grad_x, grad_weight.mT.contiguous(), grad_bias, None, None


def _forward_unsegmented(batch: Batch, *operands: Any) -> None:
    x, weight, bias, mask, out, winners = operands
    _forward(batch, x, weight, bias, mask, None, out, winners)


def _backward_unsegmented(batch: Batch, needs: Sequence[bool], *operands: Any) -> tuple[Tensor | None, ...]:
    x, weight, bias, mask, grad, winners = operands
    return _backward(batch, needs, x, weight, bias, mask, None, grad, winners)[:4]


conv_max_pool = Launchers((2, 3, 1, 1), _forward_unsegmented, _backward_unsegmented, summed=(1, 2))
conv_max_pool_segments = Launchers((2, 3, 1, 1, 2), _forward, _backward, summed=(1, 2))
