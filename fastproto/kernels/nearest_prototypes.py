"""The k smallest weighted distances. A program keeps a few queries' best in registers while its classes go by.

The classes are cut into pieces where the queries alone would not fill a GPU, and the pieces' lists are merged. A k
above BK takes further rounds, each of which looks only past the last result.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.launch import ENOUGH_PROGRAMS, LEAST_STEPS, cdiv, launch, roomy
from fastproto.kernels.tiles import load, size, span, store, view, work
from fastproto.kernels.weighted_sqdist import BD, BN, distances
from fastproto.reference import smallest

BQ, BK = 8, 16


@triton.jit
def _key(distance: tl.tensor) -> tl.tensor:
    return tl.where(distance == distance, distance, float("-inf"))


@triton.jit
def _search(
    grid: tl.tuple, Query: tl.tuple, Prototypes: tl.tuple, Scores: tl.tuple, Last: tl.tuple, LastClass: tl.tuple,
    Best: tl.tuple, BestClass: tl.tuple,
    ACC: tl.constexpr, BQ: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """An empty slot holds +inf and a class of N or more."""
    tile, b, _, _, _ = work(grid)
    N, pieces = size(Prototypes, 0), size(Best, 1)
    piece, steps = tile % pieces, tl.cdiv(N, BN)
    q, slot = span(tile // pieces, BQ)[:, None, None], tl.arange(0, BK)[None, :, None]
    last, last_class = _key(load(view(Last, grid, b), (q,), ACC)), load(view(LastClass, grid, b), (q,), tl.int64)
    best, classes = tl.full((BQ, BK, 1), float("inf"), ACC), tl.zeros((BQ, BK, 1), tl.int64) + N + slot
    for step in range(steps * piece // pieces, steps * (piece + 1) // pieces):
        n = span(step, BN)[None, :, None]
        found = distances(grid, b, Query, Prototypes, Scores, q, n, ACC, BQ, BN, BD)
        key = _key(found)
        wanted = (n < N) & ((key > last) | ((key == last) & (n > last_class)))
        if tl.max((wanted & (key <= tl.max(_key(best), 1, keep_dims=True))).to(tl.int32)) > 0:
            for j in range(BN):
                this = n == step * BN + j
                new = tl.sum(tl.where(this, found, 0), 1, keep_dims=True)
                worst = tl.max(_key(best), 1, keep_dims=True)
                loser = tl.max(tl.where(_key(best) == worst, classes, -1), 1, keep_dims=True)
                enters = tl.max((this & wanted).to(tl.int32), 1, keep_dims=True) > 0
                leaves = enters & ((_key(new) < worst) | (loser >= N)) & (classes == loser)
                best, classes = tl.where(leaves, new, best), tl.where(leaves, step * BN + j, classes)
    store(view(Best, grid, b), (q, piece, slot), best)
    store(view(BestClass, grid, b), (q, piece, slot), classes)


def forward(
    query: Tensor, prototypes: Tensor, scores: Tensor | None, _: Tensor, out: Tensor, out_classes: Tensor
) -> None:
    *batch, Q, k = out.shape
    tiles = cdiv(Q, BQ)
    pieces = max(1, min(ENOUGH_PROGRAMS // (math.prod(batch) * tiles), prototypes.shape[-2] // (BN * LEAST_STEPS)))
    best, classes = (x.new_empty(*batch, Q, pieces, BK) for x in (out, out_classes))
    last, last_class = out.new_full((*batch, Q), -torch.inf), out_classes.new_full((*batch, Q), -1)
    for first in range(0, k, BK):
        inputs = [(query, 2), (prototypes, 2), (scores, 2), (last, 1), (last_class, 1)]
        launch(_search, inputs, [(best, 3), (classes, 3)], tiles * pieces, BQ=BQ, BN=BN, BD=BD, BK=BK, **roomy(8))
        in_order, order = classes.flatten(-2).sort()
        found, places = smallest(best.flatten(-2).gather(-1, order), min(BK, k - first))
        out[..., first : first + BK], out_classes[..., first : first + BK] = found, in_order.gather(-1, places)
        last, last_class = found[..., -1].clone(), in_order.gather(-1, places[..., -1:]).squeeze(-1)
