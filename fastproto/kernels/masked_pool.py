"""Maximum and mean over the kept tokens. Tiles are (token, feature)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.functions import first_maximum, maximum_step
from fastproto.kernels.launch import broadcast, cdiv, launch
from fastproto.kernels.tiles import kept, load, load_kept, size, span, store, view, work

BT, BD = 16, 64


@triton.jit
def _pool(
    grid: tl.tuple, X: tl.tuple, Mask: tl.tuple, Max: tl.tuple, Mean: tl.tuple, Winner: tl.tuple, Count: tl.tuple,
    ACC: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """Fills the outputs that are not None. Winner is the first token that reaches the maximum, or T if none is kept."""
    tile, b, _, _, _ = work(grid)
    T, d, x = size(X, 0), span(tile, BD)[None, :], view(X, grid, b)
    top, total = tl.full((BT, BD), float("-inf"), ACC), tl.zeros((BT, BD), ACC)
    winner, count = tl.zeros((BT, BD), tl.int64) + T, tl.zeros((BT, 1), tl.int64)
    for step in range(tl.cdiv(T, BT)):
        t = span(step, BT)[:, None]
        keep = kept(Mask, grid, b, (t,), T)
        values = load_kept(x, (t, d), keep, ACC)
        top, winner = maximum_step(top, winner, values, t, keep, T)
        total += values
        count += keep
    tokens = tl.sum(count, 0, keep_dims=True)
    highest, first = first_maximum(top, winner, T)
    if Max is not None:
        store(view(Max, grid, b), (d,), tl.where(tokens > 0, highest, 0))
    if Mean is not None:
        store(view(Mean, grid, b), (d,), tl.sum(total, 0, keep_dims=True) / tl.maximum(tokens, 1).to(ACC))
    if Winner is not None:
        store(view(Winner, grid, b), (d,), first)
    if Count is not None:
        store(view(Count, grid, b), (d,), tokens)


@triton.jit
def _spread(
    grid: tl.tuple, Mask: tl.tuple, GradMax: tl.tuple, GradMean: tl.tuple, Winner: tl.tuple, Count: tl.tuple,
    GradX: tl.tuple, ACC: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    tile, first, last, _, _ = work(grid)
    T, across = size(GradX, 0), tl.cdiv(size(GradX, 1), BD)
    t, d = span(tile // across, BT)[:, None], span(tile % across, BD)[None, :]
    total = tl.zeros((BT, BD), ACC)
    for b in range(first, last):
        if GradMax is not None:
            wins = t == load(view(Winner, grid, b), (d,), tl.int64)
            total += tl.where(wins, load(view(GradMax, grid, b), (d,), ACC), 0)
        if GradMean is not None:
            tokens = tl.maximum(load(view(Count, grid, b), (d * 0,), ACC), 1)
            total += tl.where(kept(Mask, grid, b, (t,), T), load(view(GradMean, grid, b), (d,), ACC) / tokens, 0)
    store(view(GradX, grid, first), (t, d), total)


def forward(x: Tensor, mask: Tensor | None, out_max: Tensor | None, out_mean: Tensor | None) -> None:
    outputs = [(out_max, 1), (out_mean, 1), (None, 1), (None, 1)]
    launch(_pool, [(x, 2), (mask, 1)], outputs, cdiv(x.shape[-1], BD), BT=BT, BD=BD)


def backward(x: Tensor, mask: Tensor | None, grad_max: Tensor | None, grad_mean: Tensor | None, grad_x: Tensor) -> None:
    (T, D), inputs = x.shape[-2:], [(x, 2), (mask, 1)]
    batch = broadcast(inputs)
    winner = None if grad_max is None else x.new_empty(*batch, D, dtype=torch.int64)
    count = None if grad_mean is None else x.new_empty(*batch, 1, dtype=torch.int64)
    found = [(winner, 1), (count, 1)]
    launch(_pool, inputs, [(None, 1), (None, 1), *found], 1 if winner is None else cdiv(D, BD), BT=BT, BD=BD)
    inputs = [(mask, 1), (grad_max, 1), (grad_mean, 1), *found]
    launch(_spread, inputs, [(grad_x, 2)], cdiv(T, BT) * cdiv(D, BD), BT=BT, BD=BD)
