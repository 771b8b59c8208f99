"""Σ_h tanh(A |s − q| + P (s ⊙ q) + u_q + u_s)_h. A tile is one query against BM of the N × K shots.

The pair features are made in registers and go straight into the products.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.chunks import AXES, in_chunks
from fastproto.kernels.functions import tanh, tanh_slope
from fastproto.kernels.launch import Operand, cdiv, launch, roomy, shots_of, sum_into
from fastproto.kernels.products import dot, precision
from fastproto.kernels.tiles import load, size, span, store, view, work

BM, BH, BD, BK = 32, 64, 64, 16  # BK terms at a time go into a product


@triton.jit
def _hidden(
    grid: tl.tuple, Query: tl.tuple, Support: tl.tuple, GapWeights: tl.tuple, ProductWeights: tl.tuple,
    QueryTerms: tl.tuple, ShotTerms: tl.tuple, Grad: tl.tuple, Out: tl.tuple, ACC: tl.constexpr,
    PRECISION: tl.constexpr, BM: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Without Grad, the scores, stepping through H. With it, a tile of the gradient of what tanh takes."""
    tile, b, _, first_block, last_block = work(grid)
    H = size(GapWeights, 0)
    if Grad is not None:
        first_block = tile % tl.cdiv(H, BH)
        last_block, tile = first_block + 1, tile // tl.cdiv(H, BH)
    across = tl.cdiv(size(Support, 0), BM)
    q, m = tile // across, span(tile % across, BM)[:, None]
    query, support, out = view(Query, grid, b), view(Support, grid, b), view(Out, grid, b)
    gap_weights, product_weights = view(GapWeights, grid, b), view(ProductWeights, grid, b)
    scores = tl.zeros((BM, BH), ACC)
    for block in range(first_block, last_block):
        h = span(block, BH)[None, :]
        hidden = load(view(QueryTerms, grid, b), (q, h), ACC) + load(view(ShotTerms, grid, b), (m, h), ACC)
        for step in range(tl.cdiv(size(Query, 1), BK)):
            d = span(step, BK)
            x, s = load(query, (q, d[None, :]), ACC), load(support, (m, d[None, :]), ACC)
            hidden = dot(tl.abs(s - x), load(gap_weights, (h, d[:, None]), ACC), hidden, PRECISION)
            hidden = dot(s * x, load(product_weights, (h, d[:, None]), ACC), hidden, PRECISION)
        if Grad is None:
            scores += tl.where(h < H, tanh(hidden), 0)
        else:
            store(out, (q, m, h), load(view(Grad, grid, b), (q, m), ACC) * tanh_slope(hidden))
    if Grad is None:
        store(out, (q, m), tl.sum(scores, 1, keep_dims=True))


@triton.jit
def _vector_gradient(
    grid: tl.tuple, Query: tl.tuple, Support: tl.tuple, GapWeights: tl.tuple, ProductWeights: tl.tuple,
    Slopes: tl.tuple, Out: tl.tuple, ACC: tl.constexpr, OF: tl.constexpr, PRECISION: tl.constexpr, BM: tl.constexpr,
    BH: tl.constexpr, BD: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """The query's gradient steps through the shots; the support's steps through the queries."""
    tile, first, last, first_step, last_step = work(grid)
    across = tl.cdiv(size(Query, 1), BD)
    row, d = tile // across, span(tile % across, BD)[None, :]
    total = tl.zeros((BM, BD), ACC)
    for b in range(first, last):
        slopes, gap_weights, product_weights = (
            view(Slopes, grid, b),
            view(GapWeights, grid, b),
            view(ProductWeights, grid, b),
        )
        for step in tl.range(first_step, last_step, disable_licm=True):  # hoisted addresses would spill
            q, m = row if OF == "query" else step, span(step if OF == "query" else row, BM)[:, None]
            gaps, products = tl.zeros((BM, BD), ACC), tl.zeros((BM, BD), ACC)
            for block in range(tl.cdiv(size(GapWeights, 0), BK)):
                h = span(block, BK)
                part = load(slopes, (q, m, h[None, :]), ACC)
                gaps = dot(part, load(gap_weights, (h[:, None], d), ACC), gaps, PRECISION)
                products = dot(part, load(product_weights, (h[:, None], d), ACC), products, PRECISION)
            x, s = load(view(Query, grid, b), (q, d), ACC), load(view(Support, grid, b), (m, d), ACC)
            gaps = tl.where(s == x, 0, tl.where(s < x, -gaps, gaps))
            total += tl.where(m < size(Support, 0), products * s - gaps if OF == "query" else products * x + gaps, 0)
    if OF == "query":
        store(view(Out, grid, first), (row, d), tl.sum(total, 0, keep_dims=True))
    else:
        store(view(Out, grid, first), (span(row, BM)[:, None], d), total)


@triton.jit
def _weight_gradient(
    grid: tl.tuple, Query: tl.tuple, Support: tl.tuple, Slopes: tl.tuple, Out: tl.tuple,
    ACC: tl.constexpr, OF: tl.constexpr, PRECISION: tl.constexpr, BM: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr,
    BK: tl.constexpr,
) -> None:  # fmt: skip
    tile, first, last, first_step, last_step = work(grid)
    across = tl.cdiv(size(Query, 1), BD)
    h, d, blocks = (
        span(tile // across, BH)[:, None],
        span(tile % across, BD)[None, :],
        tl.cdiv(size(Support, 0), BM),
    )
    total = tl.zeros((BH, BD), ACC)
    for b in range(first, last):
        query, support, slopes = view(Query, grid, b), view(Support, grid, b), view(Slopes, grid, b)
        for step in range(first_step, last_step):
            q, m = step // blocks, span(step % blocks, BM)
            x, s = load(query, (q, d), ACC), load(support, (m[:, None], d), ACC)
            part = load(slopes, (q, m[None, :], h), ACC)
            total = dot(part, tl.abs(s - x) if OF == "gaps" else s * x, total, PRECISION)
    store(view(Out, grid, first), (h, d), total)


def _ranked(operands: Sequence[Tensor]) -> list[Operand]:
    pairs = zip(operands, AXES, strict=False)
    return [shots_of(x) if axes[0] == "N" else (x.flatten(-2) if axes == "QNK" else x, 2) for x, axes in pairs]


def _options(query: Tensor, support: Tensor) -> dict[str, Any]:
    """The scores of half-precision inputs are float32, and as accurate."""
    width = BD if torch.float32 in (query.dtype, support.dtype) else BD // 2  # the others take more registers
    tile = {"BM": BM, "BH": BH, "BD": width, "BK": BK, **roomy(8)}
    return {"PRECISION": precision(query, support, split="bf16x6"), **tile}


def forward(*operands: Tensor) -> None:
    (*inputs, out), (Q, N, K) = _ranked(operands), operands[-1].shape[-3:]
    tiles, steps = Q * cdiv(N * K, BM), cdiv(operands[2].shape[-2], BH)
    launch(_hidden, [*inputs, (None, 2)], [out], tiles, steps, 1, **_options(*operands[:2]))


def _backward_of_chunk(*operands: Any) -> None:
    inputs, results, options = _ranked(operands), _ranked(operands[len(AXES) :]), _options(*operands[:2])
    grad, (grad_query_terms, grad_shot_terms) = operands[len(AXES) - 1], operands[-2:]
    (Q, N, K), (H, D) = grad.shape[-3:], operands[2].shape[-2:]
    shots, units, features, slopes = (
        cdiv(N * K, BM),
        cdiv(H, BH),
        cdiv(D, options["BD"]),
        grad.new_empty(*grad.shape, H),
    )
    kept = slopes.flatten(-3, -2), 3
    launch(_hidden, inputs, [kept], Q * shots * units, **options)
    launch(_vector_gradient, [*inputs[:4], kept], [results[0]], Q * features, shots, 2, OF="query", **options)
    launch(_vector_gradient, [*inputs[:4], kept], [results[1]], shots * features, Q, 2, OF="support", **options)
    options["BM"] = BK  # here the shots are the terms of the product
    for result, of in zip(results[2:4], ("gaps", "products"), strict=True):
        launch(_weight_gradient, [*inputs[:2], kept], [result], units * features, Q * cdiv(N * K, BK), OF=of, **options)
    for terms, summed in [(grad_query_terms, (-3, -2)), (grad_shot_terms, (-4,))]:
        if terms is not None:
            sum_into(terms, slopes, summed)


def backward(*operands: Any) -> None:
    in_chunks(_backward_of_chunk, operands)
