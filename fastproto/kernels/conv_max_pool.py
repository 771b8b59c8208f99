"""The maximum over tokens of ReLU(conv1d(x)), and its token. The states of a (token, filter) tile stay in registers."""

import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.functions import first_maximum, maximum_step
from fastproto.kernels.launch import cdiv, launch, roomy
from fastproto.kernels.products import dot, dot_options, masks_for_dot
from fastproto.kernels.tiles import kept, load, load_kept, size, span, store, view, work

BT, BD, BE = 16, 64, 32
TILE = {"BT": BT, "BD": BD, "BE": BE}


@triton.jit
def _tokens(
    grid: tl.tuple, X: tl.tuple, Mask: tl.tuple, b: tl.tensor, t: tl.tensor, e: tl.tensor, wanted: tl.tensor,
    ACC: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Zeros for tokens that are masked, unwanted or beyond either end."""
    inside, t = wanted & (t >= 0), tl.maximum(t, 0)
    return load_kept(view(X, grid, b), (t, e), inside & kept(Mask, grid, b, (t,), size(X, 0)), ACC)


@triton.jit
def _forward(
    grid: tl.tuple, X: tl.tuple, Weight: tl.tuple, Bias: tl.tuple, Mask: tl.tuple, Out: tl.tuple, Winner: tl.tuple,
    ACC: tl.constexpr, IN: tl.constexpr, PRECISION: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr, BE: tl.constexpr,
) -> None:  # fmt: skip
    tile, b, _, _, _ = work(grid)
    T, W, d, weight = size(X, 0), size(Weight, 2), span(tile, BD)[None, :], view(Weight, grid, b)
    top, winner = tl.full((BT, BD), float("-inf"), ACC), tl.zeros((BT, BD), tl.int64) + T
    for step in range(tl.cdiv(T, BT)):
        t = span(step, BT)[:, None]
        keep = kept(Mask, grid, b, (t,), T)
        if tl.max(keep.to(tl.int32)) > 0:
            states = tl.zeros((BT, BD), ACC)
            for part in range(tl.cdiv(size(X, 1), BE) * W):
                e, w = span(part // W, BE), part % W
                tokens = _tokens(grid, X, Mask, b, t + w - W // 2, e[None, :], keep, IN)
                states = dot(tokens, load(weight, (d, e[:, None], w), IN), states, PRECISION)
            top, winner = maximum_step(top, winner, states, t, keep, T)
    highest, first = first_maximum(top, winner, T)
    if Bias is not None:
        highest += load(view(Bias, grid, b), (d,), ACC)
    off = (highest <= 0) | (first == T)
    store(view(Out, grid, b), (d,), tl.where(off, 0, highest))
    store(view(Winner, grid, b), (d,), tl.where(off, -1, first))


@triton.jit
def _grad_x(
    grid: tl.tuple, Weight: tl.tuple, Mask: tl.tuple, Grad: tl.tuple, Winner: tl.tuple, GradX: tl.tuple,
    ACC: tl.constexpr, IN: tl.constexpr, PRECISION: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr, BE: tl.constexpr,
) -> None:  # fmt: skip
    """A product with the one-hot winners, since adding each filter to its own window would take atomics."""
    tile, first, last, _, _ = work(grid)
    W, across = size(Weight, 2), tl.cdiv(size(GradX, 1), BE)
    t, e = span(tile // across, BT)[:, None], span(tile % across, BE)[None, :]
    total = tl.zeros((BT, BE), ACC)
    for b in range(first, last):
        keep = kept(Mask, grid, b, (t,), size(GradX, 0))
        if tl.max(keep.to(tl.int32)) > 0:
            own = tl.zeros((BT, BE), ACC)
            for part in range(tl.cdiv(size(Weight, 0), BE) * W):
                d, w = span(part // W, BE), part % W
                winner = load(view(Winner, grid, b), (d[None, :],), tl.int64)
                grad = load_kept(view(Grad, grid, b), (d[None, :],), winner >= 0, ACC)
                weight = load(view(Weight, grid, b), (d[:, None], e, w), IN)
                own = dot(tl.where(winner + w - W // 2 == t, grad, 0), weight, own, PRECISION)
            total += tl.where(keep, own, 0)
    store(view(GradX, grid, first), (t, e), total)


@triton.jit
def _grad_weight(
    grid: tl.tuple, X: tl.tuple, Mask: tl.tuple, Grad: tl.tuple, Winner: tl.tuple, GradWeight: tl.tuple,
    ACC: tl.constexpr, BD: tl.constexpr, BE: tl.constexpr,
) -> None:  # fmt: skip
    tile, first, last, _, _ = work(grid)
    W, across = size(GradWeight, 2), tl.cdiv(size(X, 1), BE)
    w, d, e = tile % W, span(tile // W // across, BD)[:, None], span(tile // W % across, BE)[None, :]
    total = tl.zeros((BD, BE), ACC)
    for b in range(first, last):
        winner = load(view(Winner, grid, b), (d,), tl.int64)
        grad = load_kept(view(Grad, grid, b), (d,), winner >= 0, ACC)
        total += grad * _tokens(grid, X, Mask, b, winner + w - W // 2, e, winner >= 0, ACC)
    store(view(GradWeight, grid, first), (d, e, w), total)


@triton.jit
def _grad_bias(
    grid: tl.tuple, Grad: tl.tuple, Winner: tl.tuple, GradBias: tl.tuple, ACC: tl.constexpr, BD: tl.constexpr
) -> None:
    tile, first, last, _, _ = work(grid)
    d, total = span(tile, BD), tl.zeros((BD,), ACC)
    for b in range(first, last):
        total += load_kept(view(Grad, grid, b), (d,), load(view(Winner, grid, b), (d,), tl.int64) >= 0, ACC)
    store(view(GradBias, grid, first), (d,), total)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, out: Tensor, winners: Tensor) -> None:
    (mask,) = masks_for_dot(x, mask)
    inputs, outputs = [(x, 2), (weight, 3), (bias, 1), (mask, 1)], [(out, 1), (winners, 1)]
    launch(_forward, inputs, outputs, cdiv(out.shape[-1], BD), **dot_options(x, weight, out), **TILE, **roomy(4))


def backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, grad: Tensor, winners: Tensor,
    grad_x: Tensor | None, grad_weight: Tensor | None, grad_bias: Tensor | None,
) -> None:  # fmt: skip
    (mask,) = masks_for_dot(x, mask)
    T, (D, E, W), found = x.shape[-2], weight.shape[-3:], [(mask, 1), (grad, 1), (winners, 1)]
    tiles = cdiv(T, BT) * cdiv(E, BE)
    launch(_grad_x, [(weight, 3), *found], [(grad_x, 2)], tiles, **dot_options(x, weight, grad), **TILE, **roomy(4))
    launch(_grad_weight, [(x, 2), *found], [(grad_weight, 3)], cdiv(D, BD) * cdiv(E, BE) * W, BD=BD, BE=BE)
    launch(_grad_bias, found[1:], [(grad_bias, 1)], cdiv(D, BD), BD=BD)
