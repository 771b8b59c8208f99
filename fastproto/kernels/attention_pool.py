"""Σ_t softmax(logits)_t x_t.

Forward walks the tokens as `masked_pool` does. For training it saves its result unrounded, with the softmax's maximum
and denominator, so that backward reads x once: a logit's gradient is its weight times (x_t − result) · gradient.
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
    kept,
    load_columns,
    rows_inside,
    store_columns,
)
from fastproto.kernels.common.pieces import cdiv, cut, merge_softmax, unused
from fastproto.kernels.masked_pool import SHORTEST_PIECE, new_token_gradient
from fastproto.kernels.tiles import tiles


@triton.constexpr_function
def _input(name: str) -> int:
    return {"x": 0, "logits": 1, "mask": 2}[name]


@triton.jit(do_not_specialize=[*LAYOUT, "Logits", "Mask", "T", "pieces", "piece_length", "unrounded"])
def _pool(
    X: tl.tensor, Logits: tl.tensor, Mask: tl.tensor, Out: tl.tensor, Means: tl.tensor, Statistics: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, T: tl.tensor, pieces: tl.tensor, piece_length: tl.tensor,
    unrounded: tl.tensor, D: tl.constexpr,
    ACC: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """A whole sequence's result goes to Out. With `unrounded`, each piece's goes to Means and Statistics."""
    row, feature_tile = divide(tl.program_id(0), tl.cdiv(D, BLOCK_D))
    number, piece = divide(row, pieces)
    batch = (number, middle, inner, varies)
    d = feature_tile * BLOCK_D
    start = piece * piece_length
    length = tl.minimum(piece_length, T - start)
    X += (element_of(batch, _input("x")) * T + start) * D
    Logits += element_of(batch, _input("logits")) * T + start
    if Mask is not None:
        Mask += element_of(batch, _input("mask")) * T + start

    tops = tl.full((BLOCK_T,), float("-inf"), ACC)
    for first in range(0, length, BLOCK_T):
        t = first + tl.arange(0, BLOCK_T)
        tops = tl.maximum(tops, tl.load(Logits + t, kept(Mask, t, t < length), other=float("-inf")).to(ACC))
    top = tl.max(tops)
    shift = softmax_shift(top)

    total = tl.zeros((), ACC)
    pooled = tl.zeros((1, BLOCK_D), ACC)
    for first in range(0, length, UNROLL):
        keeps: tl.tuple = ()
        tokens: tl.tuple = ()
        for i in tl.static_range(UNROLL):
            keeps += (kept(Mask if Mask is None else Mask + first, i, first + i < length),)
        for i in tl.static_range(UNROLL):
            tokens += (load_columns(X + tl.cast(first, tl.int64) * D + i * D, d, D, BLOCK_D, keeps[i]),)
        for i in tl.static_range(UNROLL):
            weight = tl.exp(tl.load(Logits + first + i, keeps[i], other=float("-inf")).to(ACC) - shift)
            total += weight
            pooled += weight * tokens[i].to(ACC)
    pooled *= inverse_or_zero(total)

    row = row.to(tl.int64)
    if pieces == 1:
        store_columns(Out + row * D, d, pooled, D)
    if unrounded != 0:
        store_columns(Means + row * D, d, pooled, D)
        tl.store(Statistics + 2 * row, top, feature_tile == 0)
        tl.store(Statistics + 2 * row + 1, total, feature_tile == 0)


@triton.jit(do_not_specialize=[*LAYOUT, "Logits", "Mask", "T"])
def _spread(
    X: tl.tensor, Logits: tl.tensor, Mask: tl.tensor, Grad: tl.tensor, Means: tl.tensor, Statistics: tl.tensor,
    GradX: tl.tensor, GradLogits: tl.tensor, Weights: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, T: tl.tensor, D: tl.constexpr,
    ACC: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a few tokens and walks the features."""
    number, token_tile = divide(tl.program_id(0), tl.cdiv(T, BLOCK_T))
    batch = (number, middle, inner, varies)
    number = number.to(tl.int64)
    start = token_tile * BLOCK_T
    t = tl.arange(0, BLOCK_T)[:, None]
    inside = rows_inside(start, T, BLOCK_T)
    if Mask is not None:
        Mask += element_of(batch, _input("mask")) * T + start
    keep = kept(Mask, t, inside)
    logits = tl.load(Logits + element_of(batch, _input("logits")) * T + start + t, keep, other=0.0).to(ACC)
    weights = tl.exp(logits - tl.load(Statistics + 2 * number)) / tl.load(Statistics + 2 * number + 1)
    Tokens = X + (element_of(batch, _input("x")) * T + start) * D + t * D

    products = tl.zeros((BLOCK_T, BLOCK_D), ACC)
    for d in range(0, D, BLOCK_D):
        grad = load_columns(Grad + number * D, d, D, BLOCK_D).to(ACC)
        if GradLogits is not None:
            x = load_columns(Tokens, d, D, BLOCK_D, keep).to(ACC)
            products += (x - load_columns(Means + number * D, d, D, BLOCK_D)) * grad
        if GradX is not None:
            store_columns(GradX + (number * T + start) * D + t * D, d, tl.where(keep, weights * grad, 0), D, inside)
    if GradLogits is not None:
        grad_logits = weights * tl.sum(products, 1, keep_dims=True)
        tl.store(GradLogits + number * T + start + t, tl.where(keep, grad_logits, 0), inside)
        tl.store(Weights + number * T + start + t, tl.where(keep, weights, 0), inside)


def _forward(
    batch: Batch, x: Tensor, logits: Tensor, mask: Tensor | None, out: Tensor, save: bool
) -> tuple[Tensor, Tensor]:
    """Returns the unrounded result (batch, D), and each softmax's maximum and denominator (batch, 2)."""
    T, D = x.shape[-2:]
    options = tiles("attention_pool", x)
    programs = batch.size * cdiv(D, options["BLOCK_D"])
    pieces = cut(T, programs, SHORTEST_PIECE)
    wide = accumulator(x.dtype)
    unrounded = save or pieces.number > 1
    means = statistics = unused(x.device, wide)
    if unrounded:
        means = x.new_empty(batch.size, pieces.number, D, dtype=wide)
        statistics = x.new_empty(batch.size, pieces.number, 2, dtype=wide)
    _pool[(programs * pieces.number,)](
        x, logits, mask, out, means, statistics, *batch.layout, T, *pieces, int(unrounded), D, **options
    )
    if pieces.number > 1:
        means, statistics = merge_softmax(means, statistics)
        out.view_as(means).copy_(means)
    return means, statistics


def _backward(
    batch: Batch, needs: Sequence[bool], x: Tensor, logits: Tensor, mask: Tensor | None, grad: Tensor,
    saved: tuple[Tensor, Tensor],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    T, D = x.shape[-2:]
    options = tiles("attention_pool_backward", x)
    grad_x = new_token_gradient(batch, x) if needs[0] else None
    grad_logits = new_gradient(batch, logits, 1) if needs[1] else None
    weights = new_gradient(batch, logits, 1) if needs[1] else None
    programs = batch.size * cdiv(T, options["BLOCK_T"])
    _spread[(programs,)](x, logits, mask, grad, *saved, grad_x, grad_logits, weights, *batch.layout, T, D, **options)
    if grad_logits is not None and weights is not None:
        # The true gradients add up to 0. What these add up to is the saved result's rounding, which would swamp the
        # gradient of a token that has nearly all the weight.
        excess = grad_logits.sum(-1, keepdim=True).nan_to_num_(0, 0, 0)
        grad_logits.addcmul_(weights, excess, value=-1)
    return grad_x, grad_logits, None


attention_pool = Launchers((2, 1, 1), _forward, _backward, saves=True)
