"""Σ_t softmax(logits)_t x_t over the kept tokens. Tiles are (token, feature)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.functions import softmax_step
from fastproto.kernels.launch import broadcast, cdiv, launch
from fastproto.kernels.tiles import kept, load, load_kept, size, span, store, view, work

BT, BD = 16, 64


@triton.jit
def _softmax(
    logits: tl.tuple, Mask: tl.tuple, grid: tl.tuple, b: tl.tensor, T: tl.tensor, ACC: tl.constexpr, BT: tl.constexpr
) -> tl.tuple:
    """The largest kept logit, and the denominator."""
    top, total = tl.full((1, 1), float("-inf"), ACC), tl.zeros((1, 1), ACC)
    for step in range(tl.cdiv(T, BT)):
        t = span(step, BT)[:, None]
        top, shrink, weights = softmax_step(top, load(logits, (t,), ACC), kept(Mask, grid, b, (t,), T), 0)
        total = total * shrink + tl.sum(weights, 0, keep_dims=True)
    return top, total


@triton.jit
def _pool(
    grid: tl.tuple, X: tl.tuple, Logits: tl.tuple, Mask: tl.tuple, Out: tl.tuple,
    ACC: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    tile, b, _, _, _ = work(grid)
    T, d, x, logits = size(X, 0), span(tile, BD)[None, :], view(X, grid, b), view(Logits, grid, b)
    top, denominator = _softmax(logits, Mask, grid, b, T, ACC, BT)
    total = tl.zeros((BT, BD), ACC)
    for step in range(tl.cdiv(T, BT)):
        t = span(step, BT)[:, None]
        keep = kept(Mask, grid, b, (t,), T)
        total += tl.where(keep, tl.exp(load(logits, (t,), ACC) - top) / denominator, 0) * load_kept(
            x, (t, d), keep, ACC
        )
    store(view(Out, grid, b), (d,), tl.sum(total, 0, keep_dims=True))


@triton.jit
def _dots(
    grid: tl.tuple, X: tl.tuple, Mask: tl.tuple, Grad: tl.tuple, Dots: tl.tuple,
    ACC: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of each weight."""
    tile, b, _, _, _ = work(grid)
    t, x, grad = span(tile, BT)[:, None], view(X, grid, b), view(Grad, grid, b)
    keep, total = kept(Mask, grid, b, (t,), size(X, 0)), tl.zeros((BT, BD), ACC)
    for step in range(tl.cdiv(size(X, 1), BD)):
        d = span(step, BD)[None, :]
        total += load_kept(x, (t, d), keep, ACC) * load(grad, (d,), ACC)
    store(view(Dots, grid, b), (t,), tl.sum(total, 1, keep_dims=True))


@triton.jit
def _weigh(
    grid: tl.tuple, Logits: tl.tuple, Mask: tl.tuple, Dots: tl.tuple, Weights: tl.tuple, GradLogits: tl.tuple,
    ACC: tl.constexpr, BT: tl.constexpr,
) -> None:  # fmt: skip
    """Each batch element's weights and, given their gradients, the gradient of its logits."""
    _, b, _, _, _ = work(grid)
    T, logits = size(Logits, 0), view(Logits, grid, b)
    top, denominator = _softmax(logits, Mask, grid, b, T, ACC, BT)
    mean = tl.zeros((1, 1), ACC)
    for sweep in tl.static_range(1 if Dots is None else 2):
        for step in range(tl.cdiv(T, BT)):
            t = span(step, BT)[:, None]
            keep = kept(Mask, grid, b, (t,), T)
            weights = tl.where(keep, tl.exp(load(logits, (t,), ACC) - top) / denominator, 0)
            if sweep == 0:
                store(view(Weights, grid, b), (t,), weights)
            if Dots is not None:
                terms = tl.where(keep, weights * (load(view(Dots, grid, b), (t,), ACC) - (mean if sweep else 0)), 0)
                if sweep == 0:
                    mean += tl.sum(terms, 0, keep_dims=True)
                else:
                    store(view(GradLogits, grid, b), (t,), terms)


@triton.jit
def _spread(
    grid: tl.tuple, Weights: tl.tuple, Mask: tl.tuple, Grad: tl.tuple, GradX: tl.tuple,
    ACC: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    tile, first, last, _, _ = work(grid)
    across = tl.cdiv(size(GradX, 1), BD)
    t, d = span(tile // across, BT)[:, None], span(tile % across, BD)[None, :]
    total = tl.zeros((BT, BD), ACC)
    for b in range(first, last):
        term = load(view(Weights, grid, b), (t,), ACC) * load(view(Grad, grid, b), (d,), ACC)
        total += tl.where(kept(Mask, grid, b, (t,), size(GradX, 0)), term, 0)
    store(view(GradX, grid, first), (t, d), total)


def forward(x: Tensor, logits: Tensor, mask: Tensor | None, out: Tensor) -> None:
    launch(_pool, [(x, 2), (logits, 1), (mask, 1)], [(out, 1)], cdiv(x.shape[-1], BD), BT=BT, BD=BD)


def backward(
    x: Tensor, logits: Tensor, mask: Tensor | None, grad: Tensor, grad_x: Tensor | None, grad_logits: Tensor | None
) -> None:
    T, D = x.shape[-2:]
    batch, dtype = broadcast([(grad, 1)]), torch.promote_types(x.dtype, torch.float32)
    weights = x.new_empty(*batch, T, dtype=dtype)
    dots, each = (None, None) if grad_logits is None else (torch.empty_like(weights), torch.empty_like(weights))
    launch(_dots, [(x, 2), (mask, 1), (grad, 1)], [(dots, 1)], cdiv(T, BT), BT=BT, BD=BD)
    launch(_weigh, [(logits.expand_as(weights), 1), (mask, 1), (dots, 1)], [(weights, 1), (each, 1)], 1, BT=BT)
    launch(_spread, [(weights, 1), (mask, 1), (grad, 1)], [(grad_x, 2)], cdiv(T, BT) * cdiv(D, BD), BT=BT, BD=BD)
    if grad_logits is not None and each is not None:
        grad_logits.copy_(each.sum_to_size(grad_logits.shape))
