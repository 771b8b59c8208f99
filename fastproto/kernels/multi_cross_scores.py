"""Σ_h tanh(A |s − q| + P (s ⊙ q) + u_q + u_s)_h. A tile is one query against BM of the N × K shots.

The pair features are made in registers and go straight into the products. Every gradient needs the slopes of tanh,
which cost a forward pass, so the backward works through the pairs in chunks and keeps one chunk's slopes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.functions import dot, tanh, tanh_slope
from fastproto.kernels.launch import Operand, cdiv, dot_precision, launch
from fastproto.kernels.tiles import load, size, span, store, view, work

BM, BH, BD = 32, 64, 32
SLOPES_AT_ONCE = 1 << 23


@triton.jit
def _hidden(
    grid: tl.tuple, Query: tl.tuple, Support: tl.tuple, GapWeights: tl.tuple, ProductWeights: tl.tuple,
    QueryTerms: tl.tuple, ShotTerms: tl.tuple, Grad: tl.tuple, Out: tl.tuple, ACC: tl.constexpr,
    PRECISION: tl.constexpr, BM: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """Without Grad, the scores. With it, the gradient of what tanh takes, (Q, N, K, H)."""
    tile, b, _, _, _ = work(grid)
    K, H = size(Support, 1), size(GapWeights, 0)
    across = tl.cdiv(size(Support, 0) * K, BM)
    q, m = tile // across, span(tile % across, BM)[:, None]
    n, k = m // K, m % K
    query, support, out = view(Query, grid, b), view(Support, grid, b), view(Out, grid, b)
    gap_weights, product_weights = view(GapWeights, grid, b), view(ProductWeights, grid, b)
    scores = tl.zeros((BM, BH), ACC)
    for block in range(tl.cdiv(H, BH)):
        h = span(block, BH)[None, :]
        hidden = load(view(QueryTerms, grid, b), (q, h), ACC) + load(view(ShotTerms, grid, b), (n, k, h), ACC)
        for step in range(tl.cdiv(size(Query, 1), BD)):
            d = span(step, BD)
            x, s = load(query, (q, d[None, :]), ACC), load(support, (n, k, d[None, :]), ACC)
            hidden = dot(tl.abs(s - x), load(gap_weights, (h, d[:, None]), ACC), hidden, PRECISION)
            hidden = dot(s * x, load(product_weights, (h, d[:, None]), ACC), hidden, PRECISION)
        if Grad is None:
            scores += tl.where(h < H, tanh(hidden), 0)
        else:
            store(out, (q, n, k, h), load(view(Grad, grid, b), (q, n, k), ACC) * tanh_slope(hidden))
    if Grad is None:
        store(out, (q, n, k), tl.sum(scores, 1, keep_dims=True))


@triton.jit
def _vector_gradient(
    grid: tl.tuple, Query: tl.tuple, Support: tl.tuple, GapWeights: tl.tuple, ProductWeights: tl.tuple,
    Slopes: tl.tuple, Out: tl.tuple, ACC: tl.constexpr, OF: tl.constexpr, PRECISION: tl.constexpr, BM: tl.constexpr,
    BH: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """The query's gradient steps through the shots; the support's steps through the queries."""
    tile, first, last, first_step, last_step = work(grid)
    K, across = size(Support, 1), tl.cdiv(size(Query, 1), BD)
    row, d = tile // across, span(tile % across, BD)[None, :]
    total = tl.zeros((BM, BD), ACC)
    for b in range(first, last):
        slopes, gap_weights, product_weights = (
            view(Slopes, grid, b),
            view(GapWeights, grid, b),
            view(ProductWeights, grid, b),
        )
        for step in range(first_step, last_step):
            q, m = row if OF == "query" else step, span(step if OF == "query" else row, BM)[:, None]
            gaps, products = tl.zeros((BM, BD), ACC), tl.zeros((BM, BD), ACC)
            for block in range(tl.cdiv(size(GapWeights, 0), BH)):
                h = span(block, BH)
                part = load(slopes, (q, m // K, m % K, h[None, :]), ACC)
                gaps = dot(part, load(gap_weights, (h[:, None], d), ACC), gaps, PRECISION)
                products = dot(part, load(product_weights, (h[:, None], d), ACC), products, PRECISION)
            x, s = load(view(Query, grid, b), (q, d), ACC), load(view(Support, grid, b), (m // K, m % K, d), ACC)
            gaps = tl.where(s == x, 0, tl.where(s < x, -gaps, gaps))
            total += tl.where(
                m < size(Support, 0) * K, products * s - gaps if OF == "query" else products * x + gaps, 0
            )
    if OF == "query":
        store(view(Out, grid, first), (row, d), tl.sum(total, 0, keep_dims=True))
    else:
        own = span(row, BM)[:, None]
        store(view(Out, grid, first), (own // K, own % K, d), total)


@triton.jit
def _weight_gradient(
    grid: tl.tuple, Query: tl.tuple, Support: tl.tuple, Slopes: tl.tuple, Out: tl.tuple,
    ACC: tl.constexpr, OF: tl.constexpr, PRECISION: tl.constexpr, BM: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    tile, first, last, first_step, last_step = work(grid)
    K, across = size(Support, 1), tl.cdiv(size(Query, 1), BD)
    h, d, blocks = (
        span(tile // across, BH)[:, None],
        span(tile % across, BD)[None, :],
        tl.cdiv(size(Support, 0) * K, BM),
    )
    total = tl.zeros((BH, BD), ACC)
    for b in range(first, last):
        query, support, slopes = view(Query, grid, b), view(Support, grid, b), view(Slopes, grid, b)
        for step in range(first_step, last_step):
            q, m = step // blocks, span(step % blocks, BM)
            x, s = load(query, (q, d), ACC), load(support, (m[:, None] // K, m[:, None] % K, d), ACC)
            part = load(slopes, (q, m[None, :] // K, m[None, :] % K, h), ACC)
            total = dot(part, tl.abs(s - x) if OF == "gaps" else s * x, total, PRECISION)
    store(view(Out, grid, first), (h, d), total)


# The trailing axes of each input, and then of the output.
_AXES = ("QD", "NKD", "HD", "HD", "QH", "NKH", "QNK")


def _ranked(operands: Sequence[Tensor]) -> list[Operand]:
    return [(x, len(axes)) for x, axes in zip(operands, _AXES, strict=True)]


def _options(x: Tensor) -> dict[str, Any]:
    return {"PRECISION": dot_precision(x), "BM": BM, "BH": BH, "BD": BD, "num_stages": 1}


def forward(*operands: Tensor) -> None:
    (*inputs, out), (Q, N, K) = _ranked(operands), operands[-1].shape[-3:]
    launch(_hidden, [*inputs, (None, 3)], [out], Q * cdiv(N * K, BM), **_options(operands[0]))


def _chunks(shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Blocks of `shape` with at most `most` elements, or one."""
    sizes = list(shape)
    while math.prod(sizes) > max(most, 1):
        longest = sizes.index(max(sizes))
        sizes[longest] = cdiv(sizes[longest], 2)
    pairs = zip(shape, sizes, strict=True)
    return itertools.product(*([slice(i, i + step) for i in range(0, full, step)] for full, step in pairs))


def _part(x: Tensor, axes: str, chunk: tuple[slice, ...]) -> Tensor:
    """What an operand holds of a chunk of (..., Q, N, K)."""
    own = dict(zip("QNK", chunk[-3:], strict=True))
    cuts = [*chunk[:-3], *(own.get(axis, slice(None)) for axis in axes)][-x.dim() :]
    return x[tuple(cut if extent > 1 else slice(None) for cut, extent in zip(cuts, x.shape, strict=True))]


def _chunk_gradients(operands: Sequence[Tensor], needs: Sequence[bool]) -> Iterator[Tensor]:
    """The gradients that are needed, in order, in float32 or wider."""
    inputs, options, grad = _ranked(operands), _options(operands[0]), operands[-1]
    (Q, N, K), (H, D) = grad.shape[-3:], operands[2].shape[-2:]
    shots, features, slopes = cdiv(N * K, BM), cdiv(D, BD), grad.new_empty(*grad.shape, H)
    launch(_hidden, inputs, [(slopes, 4)], Q * shots, **options)
    launches = [
        (_vector_gradient, inputs[:4], "query", Q * features, shots),
        (_vector_gradient, inputs[:4], "support", shots * features, Q),
        (_weight_gradient, inputs[:2], "gaps", cdiv(H, BH) * features, Q * shots),
        (_weight_gradient, inputs[:2], "products", cdiv(H, BH) * features, Q * shots),
    ]
    for i, (kernel, reads, of, tiles, steps) in enumerate(launches):
        if needs[i]:
            out = grad.new_empty(operands[i].shape)
            launch(kernel, [*reads, (slopes, 4)], [(out, len(_AXES[i]))], tiles, steps, OF=of, **options)
            yield out
    for i, summed in [(4, (-3, -2)), (5, (-4,))]:
        if needs[i]:
            yield slopes.sum(summed).sum_to_size(operands[i].shape)


def backward(*operands: Any) -> None:
    given, results = operands[: len(_AXES)], operands[len(_AXES) :]
    grad, H = given[-1], given[2].shape[-2]
    wanted = [(x, axes) for x, axes in zip(results, _AXES, strict=False) if x is not None]
    totals = [x.zero_() if x.dtype == grad.dtype else torch.zeros_like(x, dtype=grad.dtype) for x, _ in wanted]
    for chunk in _chunks(grad.shape, SLOPES_AT_ONCE // H):
        parts = [_part(x, axes, chunk) for x, axes in zip(given, _AXES, strict=True)]
        gradients = _chunk_gradients(parts, [x is not None for x in results])
        for total, (_, axes), gradient in zip(totals, wanted, gradients, strict=True):
            _part(total, axes, chunk).add_(gradient)
    for total, (x, _) in zip(totals, wanted, strict=True):
        x.copy_(total)
