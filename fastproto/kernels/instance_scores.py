"""Σ_d tanh(q_d s_nkd). Tiles are (query, shot, feature), with the N × K shots numbered as one list."""

import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.functions import tanh, tanh_slope
from fastproto.kernels.launch import cdiv, launch, roomy, shots_of
from fastproto.kernels.tiles import load, size, span, store, view, work

BQ, BM, BD = 8, 8, 32
TILE = {"BQ": BQ, "BM": BM, "BD": BD}


@triton.jit
def _scores(
    grid: tl.tuple, Query: tl.tuple, Support: tl.tuple, Out: tl.tuple,
    ACC: tl.constexpr, BQ: tl.constexpr, BM: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    tile, b, _, _, _ = work(grid)
    across = tl.cdiv(size(Support, 0), BM)
    q, m = span(tile // across, BQ)[:, None, None], span(tile % across, BM)[None, :, None]
    query, support = view(Query, grid, b), view(Support, grid, b)
    total = tl.zeros((BQ, BM, BD), ACC)
    for step in range(tl.cdiv(size(Query, 1), BD)):
        d = span(step, BD)[None, None, :]
        total += tanh(load(query, (q, d), ACC) * load(support, (m, d), ACC))
    store(view(Out, grid, b), (q, m), tl.sum(total, 2, keep_dims=True))


@triton.jit
def _gradient(
    grid: tl.tuple, Query: tl.tuple, Support: tl.tuple, Grad: tl.tuple, Out: tl.tuple,
    ACC: tl.constexpr, OF: tl.constexpr, BQ: tl.constexpr, BM: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """The query's gradient steps through the shots; the support's steps through the queries."""
    tile, first, last, first_step, last_step = work(grid)
    across = tl.cdiv(size(Query, 1), BD)
    row, d = tile // across, span(tile % across, BD)[None, None, :]
    total = tl.zeros((BQ, BM, BD), ACC)
    for b in range(first, last):
        query, support, grad = view(Query, grid, b), view(Support, grid, b), view(Grad, grid, b)
        for step in range(first_step, last_step):
            q = span(row if OF == "query" else step, BQ)[:, None, None]
            m = span(step if OF == "query" else row, BM)[None, :, None]
            x, s = load(query, (q, d), ACC), load(support, (m, d), ACC)
            term = load(grad, (q, m), ACC) * tanh_slope(x * s) * (s if OF == "query" else x)
            total += tl.where((q < size(Grad, 0)) & (m < size(Grad, 1)), term, 0)
    out = view(Out, grid, first)
    if OF == "query":
        store(out, (span(row, BQ)[:, None, None], d), tl.sum(total, 1, keep_dims=True))
    else:
        store(out, (span(row, BM)[None, :, None], d), tl.sum(total, 0, keep_dims=True))


def forward(query: Tensor, support: Tensor, out: Tensor) -> None:
    Q, N, K = out.shape[-3:]
    launch(_scores, [(query, 2), shots_of(support)], [(out.flatten(-2), 2)], cdiv(Q, BQ) * cdiv(N * K, BM), **TILE)


def backward(
    query: Tensor, support: Tensor, grad: Tensor, grad_query: Tensor | None, grad_support: Tensor | None
) -> None:
    (Q, N, K), inputs = grad.shape[-3:], [(query, 2), shots_of(support), (grad.flatten(-2), 2)]
    options = TILE | roomy(4) | {"BQ": BQ * 4 // grad.element_size()}  # float64 takes twice the registers
    queries, shots, features = cdiv(Q, options["BQ"]), cdiv(N * K, BM), cdiv(query.shape[-1], BD)
    launch(_gradient, inputs, [(grad_query, 2)], queries * features, shots, OF="query", **options)
    launch(_gradient, inputs, [shots_of(grad_support)], shots * features, queries, OF="support", **options)
