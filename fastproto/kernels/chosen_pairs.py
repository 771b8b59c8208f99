"""The gradients of distances or dot products between each query and the k vectors that it chose.

Those vectors are called prototypes here. Both kernels gather rows, and so are bound by memory.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.common.batch import LAYOUT, Batch, new_gradient
from fastproto.kernels.common.indexing import element_of, load_columns, place_of_gradient, store_gradient
from fastproto.kernels.common.pieces import cdiv
from fastproto.kernels.tiles import tiles


@triton.constexpr_function
def _input(name: str) -> int:
    return {"query": 0, "prototypes": 1, "scores": 2}[name]


@triton.jit(do_not_specialize=[*LAYOUT, "Grad", "Indices", "Q", "N", "k"])
def _query_gradient(
    Query: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor, Grad: tl.tensor, Indices: tl.tensor,
    GradQuery: tl.tensor, middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, N: tl.tensor,
    k: tl.tensor, D: tl.constexpr, PRODUCT: tl.constexpr, GAPS: tl.constexpr, ACC: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns some features of one query, and gathers its k classes."""
    number, _, q, d = place_of_gradient(Q, 1, D, 1, BLOCK_D)
    batch = (number, middle, inner, varies)
    query = load_columns(Query + (element_of(batch, _input("query")) * Q + q) * D, d, D, BLOCK_D).to(ACC)
    Prototypes += element_of(batch, _input("prototypes")) * N * D
    if Scores is not None:
        Scores += element_of(batch, _input("scores")) * N * D
    first = (number.to(tl.int64) * Q + q) * k
    total = tl.zeros((1, BLOCK_D), tl.float64)
    for place in range(k):
        n = tl.load(Indices + first + place)
        prototype = load_columns(Prototypes + n * D, d, D, BLOCK_D, n >= 0 if GAPS else None).to(ACC)
        pull = tl.load(Grad + first + place) * (prototype if PRODUCT else query - prototype)
        if Scores is not None:
            pull *= load_columns(Scores + n * D, d, D, BLOCK_D).to(ACC)
        total += pull
    store_gradient(GradQuery, number, 0, 1, q, Q, d, total if PRODUCT else 2 * total, D)


@triton.jit(do_not_specialize=[*LAYOUT, "Q", "N", "k"])
def _class_gradients(
    Query: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor, SortedGrad: tl.tensor, SortedQueries: tl.tensor,
    Starts: tl.tensor, GradPrototypes: tl.tensor, GradScores: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, N: tl.tensor, k: tl.tensor,
    D: tl.constexpr, PRODUCT: tl.constexpr, ACC: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns some features of one class, and gathers the queries that chose it. They may be all of them."""
    number, _, n, d = place_of_gradient(N, 1, D, 1, BLOCK_D)
    batch = (number, middle, inner, varies)
    Query += element_of(batch, _input("query")) * Q * D
    SortedGrad += number.to(tl.int64) * Q * k
    SortedQueries += number.to(tl.int64) * Q * k
    Starts += number.to(tl.int64) * (N + 1) + n
    start = tl.load(Starts)
    stop = tl.load(Starts + 1)
    prototype = load_columns(
        Prototypes + (element_of(batch, _input("prototypes")) * N + n) * D, d, D, BLOCK_D, start < stop
    ).to(ACC)
    gaps = tl.zeros((1, BLOCK_D), tl.float64)
    squares = tl.zeros((1, BLOCK_D), tl.float64)
    for place in range(start, stop):
        gap = load_columns(Query + tl.load(SortedQueries + place) * D, d, D, BLOCK_D).to(ACC)
        if not PRODUCT:
            gap -= prototype
        weighted_gap = tl.load(SortedGrad + place) * gap
        gaps += weighted_gap
        squares += weighted_gap * gap

    if Scores is not None:
        gaps *= load_columns(
            Scores + (element_of(batch, _input("scores")) * N + n) * D, d, D, BLOCK_D, start < stop
        ).to(ACC)
    if GradPrototypes is not None:
        store_gradient(GradPrototypes, number, 0, 1, n, N, d, gaps if PRODUCT else -2 * gaps, D)
    if GradScores is not None:
        store_gradient(GradScores, number, 0, 1, n, N, d, squares, D)


def pair_gradients(
    batch: Batch, needs: Sequence[bool], query: Tensor, prototypes: Tensor, scores: Tensor | None, grad: Tensor,
    indices: Tensor, is_product: bool = False, has_gaps: bool = False,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """`grad` and `indices` are (..., Q, k). With `has_gaps`, an index may be −1, and its gradient is then 0."""
    Q, D = query.shape[-2:]
    N = prototypes.shape[-2]
    k = indices.shape[-1]
    options = tiles("chosen_pairs", prototypes)
    programs_a_row = batch.size * cdiv(D, options["BLOCK_D"])
    sizes = (*batch.layout, Q, N, k, D, is_product)
    grad_query = new_gradient(batch, query, 2) if needs[0] else None
    grad_prototypes = new_gradient(batch, prototypes, 2) if needs[1] else None
    grad_scores = new_gradient(batch, prototypes, 2) if needs[2] else None
    if needs[0]:
        _query_gradient[(programs_a_row * Q,)](
            query, prototypes, scores, grad, indices, grad_query, *sizes, has_gaps, **options
        )
    if needs[1] or needs[2]:
        # Sorting the choices by class lets each class sum its own, in a fixed order and without atomics.
        classes, order = indices.view(batch.size, Q * k).sort(stable=True)
        starts = torch.searchsorted(
            classes, torch.arange(N + 1, device=query.device).expand(batch.size, -1).contiguous()
        )
        sorted_grad = grad.view(batch.size, Q * k).gather(1, order)
        _class_gradients[(programs_a_row * N,)](
            query, prototypes, scores, sorted_grad, order // k, starts, grad_prototypes, grad_scores, *sizes, **options
        )
    return grad_query, grad_prototypes, grad_scores
