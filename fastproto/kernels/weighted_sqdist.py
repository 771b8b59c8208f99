"""Σ_d z_nd (q_d − c_nd)². Tiles are (query, class, feature), summed over one axis once, after the loop."""

import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.launch import cdiv, launch, roomy
from fastproto.kernels.tiles import load, size, span, store, view, work

BQ, BN, BD = 16, 8, 32
TILE = {"BQ": BQ, "BN": BN, "BD": BD}


@triton.jit
def distances(
    grid: tl.tuple, b: tl.tensor, Query: tl.tuple, Prototypes: tl.tuple, Scores: tl.tuple, q: tl.tensor, n: tl.tensor,
    ACC: tl.constexpr, BQ: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    query, prototypes = view(Query, grid, b), view(Prototypes, grid, b)
    total = tl.zeros((BQ, BN, BD), ACC)
    for step in range(tl.cdiv(size(Query, 1), BD)):
        d = span(step, BD)[None, None, :]
        difference = load(query, (q, d), ACC) - load(prototypes, (n, d), ACC)
        if Scores is None:
            total += difference * difference
        else:
            total += load(view(Scores, grid, b), (n, d), ACC) * difference * difference
    return tl.sum(total, 2, keep_dims=True)


@triton.jit
def _distances(
    grid: tl.tuple, Query: tl.tuple, Prototypes: tl.tuple, Scores: tl.tuple, Out: tl.tuple,
    ACC: tl.constexpr, BQ: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    tile, b, _, _, _ = work(grid)
    across = tl.cdiv(size(Prototypes, 0), BN)
    q, n = span(tile // across, BQ)[:, None, None], span(tile % across, BN)[None, :, None]
    store(view(Out, grid, b), (q, n), distances(grid, b, Query, Prototypes, Scores, q, n, ACC, BQ, BN, BD))


@triton.jit
def _gradient(
    grid: tl.tuple, Query: tl.tuple, Prototypes: tl.tuple, Scores: tl.tuple, Grad: tl.tuple, Out: tl.tuple,
    ACC: tl.constexpr, OF: tl.constexpr, BQ: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """The query's gradient steps through the classes; the other two step through the queries."""
    tile, first, last, first_step, last_step = work(grid)
    across = tl.cdiv(size(Query, 1), BD)
    row, d = tile // across, span(tile % across, BD)[None, None, :]
    total = tl.zeros((BQ, BN, BD), ACC)
    for b in range(first, last):
        query, prototypes, grad = view(Query, grid, b), view(Prototypes, grid, b), view(Grad, grid, b)
        for step in range(first_step, last_step):
            q = span(row if OF == "query" else step, BQ)[:, None, None]
            n = span(step if OF == "query" else row, BN)[None, :, None]
            difference = load(query, (q, d), ACC) - load(prototypes, (n, d), ACC)
            term = load(grad, (q, n), ACC) * difference
            if OF == "scores":
                term *= difference
            elif Scores is not None:
                term *= load(view(Scores, grid, b), (n, d), ACC)
            total += tl.where((q < size(Grad, 0)) & (n < size(Grad, 1)), term, 0)
    out = view(Out, grid, first)
    if OF == "query":
        store(out, (span(row, BQ)[:, None, None], d), 2 * tl.sum(total, 1, keep_dims=True))
    else:
        store(out, (span(row, BN)[None, :, None], d), (1 if OF == "scores" else -2) * tl.sum(total, 0, keep_dims=True))


def forward(query: Tensor, prototypes: Tensor, scores: Tensor | None, out: Tensor) -> None:
    Q, N = out.shape[-2:]
    launch(_distances, [(query, 2), (prototypes, 2), (scores, 2)], [(out, 2)], cdiv(Q, BQ) * cdiv(N, BN), **TILE)


def backward(
    query: Tensor, prototypes: Tensor, scores: Tensor | None, grad: Tensor,
    grad_query: Tensor | None, grad_prototypes: Tensor | None, grad_scores: Tensor | None,
) -> None:  # fmt: skip
    inputs = [(query, 2), (prototypes, 2), (scores, 2), (grad, 2)]
    options = TILE | roomy(4) | {"BQ": BQ * 4 // grad.element_size()}  # float64 takes twice the registers
    (Q, N), features = grad.shape[-2:], cdiv(query.shape[-1], BD)
    queries, classes = cdiv(Q, options["BQ"]), cdiv(N, BN)
    launch(_gradient, inputs, [(grad_query, 2)], queries * features, classes, OF="query", **options)
    launch(_gradient, inputs, [(grad_prototypes, 2)], classes * features, queries, OF="prototypes", **options)
    launch(_gradient, inputs, [(grad_scores, 2)], classes * features, queries, OF="scores", **options)
