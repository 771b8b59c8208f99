"""The weighted distance to the attended prototype. Tiles are (shot, query, feature), of one class at a time.

As in the C++ kernel, query minus prototype is summed as Σ_k a_k (q − s_k).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.functions import softmax_step
from fastproto.kernels.launch import cdiv, launch, roomy
from fastproto.kernels.tiles import kept, load, load_kept, size, span, store, view, work

BK, BQ, BD = 8, 8, 64


@triton.jit
def _softmax(
    logits: tl.tuple, Mask: tl.tuple, grid: tl.tuple, b: tl.tensor, q: tl.tensor, n: tl.tensor, K: tl.tensor,
    ACC: tl.constexpr, BK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each query's largest logit and softmax denominator in class n, and whether the class has a shot."""
    top, total, shots = tl.full(q.shape, float("-inf"), ACC), tl.zeros(q.shape, ACC), tl.zeros((1, 1, 1), tl.int32)
    for step in range(tl.cdiv(K, BK)):
        k = span(step, BK)[:, None, None]
        keep = kept(Mask, grid, b, (n, k), K)
        top, shrink, weights = softmax_step(top, load(logits, (q, n, k), ACC), keep, 0)
        total = total * shrink + tl.sum(weights, 0, keep_dims=True)
        shots += tl.sum(keep.to(tl.int32), 0, keep_dims=True)
    return top, total, shots > 0


@triton.jit
def _attend(
    support: tl.tuple, logits: tl.tuple, Mask: tl.tuple, grid: tl.tuple, b: tl.tensor, x: tl.tensor, q: tl.tensor,
    n: tl.tensor, k: tl.tensor, d: tl.tensor, K: tl.tensor, softmax: tl.tuple, ACC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The weights of shots k and the queries' differences from them, both 0 where masked, and the mask."""
    keep = kept(Mask, grid, b, (n, k), K)
    weights = tl.where(keep, tl.exp(load(logits, (q, n, k), ACC) - softmax[0]) / softmax[1], 0)
    return weights, tl.where(keep, x - load_kept(support, (n, k, d), keep, ACC), 0), keep


@triton.jit
def _difference(
    support: tl.tuple, logits: tl.tuple, Mask: tl.tuple, grid: tl.tuple, b: tl.tensor, x: tl.tensor, q: tl.tensor,
    n: tl.tensor, d: tl.tensor, K: tl.tensor, softmax: tl.tuple, ACC: tl.constexpr, BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros(x.shape, ACC)
    for step in range(tl.cdiv(K, BK)):
        k = span(step, BK)[:, None, None]
        weights, to_shots, _ = _attend(support, logits, Mask, grid, b, x, q, n, k, d, K, softmax, ACC)
        total += tl.sum(weights * to_shots, 0, keep_dims=True)
    return total


@triton.jit
def _distances(
    grid: tl.tuple, Query: tl.tuple, Support: tl.tuple, Logits: tl.tuple, Scores: tl.tuple, Mask: tl.tuple,
    Out: tl.tuple, ACC: tl.constexpr, BK: tl.constexpr, BQ: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    tile, b, _, _, _ = work(grid)
    N, K = size(Support, 0), size(Support, 1)
    q, n = span(tile // N, BQ)[None, :, None], tile % N
    query, support, logits = view(Query, grid, b), view(Support, grid, b), view(Logits, grid, b)
    softmax = _softmax(logits, Mask, grid, b, q, n, K, ACC, BK)
    total = tl.zeros((1, BQ, BD), ACC)
    for step in range(tl.cdiv(size(Query, 1), BD)):
        d = span(step, BD)[None, None, :]
        difference = _difference(support, logits, Mask, grid, b, load(query, (q, d), ACC), q, n, d, K, softmax, ACC, BK)
        if Scores is None:
            total += difference * difference
        else:
            total += load(view(Scores, grid, b), (n, d), ACC) * difference * difference
    store(view(Out, grid, b), (q, n), tl.where(softmax[2], tl.sum(total, 2, keep_dims=True), float("inf")))


@triton.jit
def _place(
    tile: tl.tensor, step: tl.tensor, N: tl.tensor, K: tl.tensor, D: tl.tensor, OF: tl.constexpr, BK: tl.constexpr,
    BD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile numbers (shot, query, class, feature). The axis that a gradient lacks is the one it steps through."""
    features, shots = tl.cdiv(D, BD), tl.cdiv(K, BK)
    if OF == "query":
        place = 0, tile // features, step, tile % features
    elif OF == "support":
        place = tile // features % shots, step, tile // features // shots, tile % features
    elif OF == "logits":
        place = tile % shots, tile // shots // N, tile // shots % N, step
    else:
        place = 0, step, tile // features, tile % features
    return place


@triton.jit
def _gradient(
    grid: tl.tuple, Query: tl.tuple, Support: tl.tuple, Logits: tl.tuple, Scores: tl.tuple, Mask: tl.tuple,
    Grad: tl.tuple, Out: tl.tuple, ACC: tl.constexpr, OF: tl.constexpr, BK: tl.constexpr, BQ: tl.constexpr,
    BD: tl.constexpr,
) -> None:  # fmt: skip
    tile, first, last, first_step, last_step = work(grid)
    N, K, D = size(Support, 0), size(Support, 1), size(Support, 2)
    total = tl.zeros((BK if OF == "support" or OF == "logits" else 1, BQ, BD), ACC)
    for b in range(first, last):
        query, support, logits = view(Query, grid, b), view(Support, grid, b), view(Logits, grid, b)
        for step in tl.range(first_step, last_step, disable_licm=True):
            shots, queries, n, features = _place(tile, step, N, K, D, OF, BK, BD)
            n = tl.cast(n, tl.int64)
            q, d = span(queries, BQ)[None, :, None], span(features, BD)[None, None, :]
            x, softmax = load(query, (q, d), ACC), _softmax(logits, Mask, grid, b, q, n, K, ACC, BK)
            difference = _difference(support, logits, Mask, grid, b, x, q, n, d, K, softmax, ACC, BK)
            term = load(view(Grad, grid, b), (q, n), ACC) * difference
            counts = softmax[2] & (q < size(Query, 0)) & (d < D)
            if OF == "scores":
                term *= difference
            elif Scores is None:
                term *= 2
            else:
                term *= 2 * load(view(Scores, grid, b), (n, d), ACC)
            if OF == "support" or OF == "logits":
                k = span(shots, BK)[:, None, None]
                weights, to_shots, keep = _attend(support, logits, Mask, grid, b, x, q, n, k, d, K, softmax, ACC)
                share = -weights if OF == "support" else weights * (to_shots - difference)
                total += tl.where(counts & keep, term * share, 0)
            else:
                total += tl.where(counts, term, 0)
    _store_gradient(view(Out, grid, first), total, _place(tile, first_step, N, K, D, OF, BK, BD), OF, BK, BQ, BD)


@triton.jit
def _store_gradient(
    out: tl.tuple, total: tl.tensor, place: tl.tuple, OF: tl.constexpr, BK: tl.constexpr, BQ: tl.constexpr,
    BD: tl.constexpr,
) -> None:  # fmt: skip
    k, q = span(place[0], BK)[:, None, None], span(place[1], BQ)[None, :, None]
    n, d = place[2], span(place[3], BD)[None, None, :]
    if OF == "query":
        store(out, (q, d), total)
    elif OF == "support":
        store(out, (n, k, d), tl.sum(total, 1, keep_dims=True))
    elif OF == "logits":
        store(out, (q, n, k), tl.sum(total, 2, keep_dims=True))
    else:
        store(out, (n, d), tl.sum(total, 1, keep_dims=True))


def _options(query: Tensor) -> dict[str, Any]:
    return {"BK": BK, "BQ": BQ, "BD": BD // 2 if query.dtype == torch.float64 else BD, **roomy(8)}


def forward(
    query: Tensor, support: Tensor, logits: Tensor, scores: Tensor | None, mask: Tensor | None, out: Tensor
) -> None:
    inputs = [(query, 2), (support, 3), (logits, 3), (scores, 2), (mask, 2)]
    launch(_distances, inputs, [(out, 2)], cdiv(out.shape[-2], BQ) * out.shape[-1], **_options(query))


def backward(
    query: Tensor, support: Tensor, logits: Tensor, scores: Tensor | None, mask: Tensor | None, grad: Tensor,
    grad_query: Tensor | None, grad_support: Tensor | None, grad_logits: Tensor | None, grad_scores: Tensor | None,
) -> None:  # fmt: skip
    inputs = [(query, 2), (support, 3), (logits, 3), (scores, 2), (mask, 2), (grad, 2)]
    (Q, N, K), options = logits.shape[-3:], _options(query)
    queries, shots, features = cdiv(Q, BQ), cdiv(K, BK), cdiv(query.shape[-1], options["BD"])
    launch(_gradient, inputs, [(grad_query, 2)], queries * features, N, OF="query", **options)
    launch(_gradient, inputs, [(grad_support, 3)], N * shots * features, queries, OF="support", **options)
    launch(_gradient, inputs, [(grad_logits, 3)], queries * N * shots, features, OF="logits", **options)
    launch(_gradient, inputs, [(grad_scores, 2)], N * features, queries, OF="scores", **options)
