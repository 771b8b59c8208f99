"""What the kernels of class_scores and maxsim share: the scores of a tile of queries and shots."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.common.batch import accumulator
from fastproto.kernels.common.indexing import element_of, load_columns, row_pointers
from fastproto.kernels.common.products import MATMUL_SWITCH, dot, precision
from fastproto.kernels.tiles import tiles
from fastproto.kernels.weighted_sqdist import distance_columns


class Vectors(NamedTuple):
    """The first arguments of each kernel. The lengths are None unless the metric is the cosine."""

    query: Tensor
    shots: Tensor
    query_lengths: Tensor | None
    shot_lengths: Tensor | None


def lengths_of(x: Tensor) -> Tensor:
    """A zero vector counts as infinitely long, which makes its cosines and its gradient 0."""
    lengths = torch.linalg.vector_norm(x, dim=-1, dtype=accumulator(x.dtype))
    return lengths.masked_fill_(lengths == 0, torch.inf)


def vectors_of(query: Tensor, shots: Tensor, metric: str) -> Vectors:
    dtype = torch.promote_types(query.dtype, shots.dtype)
    query = query.to(dtype)
    shots = shots.to(dtype)
    if metric == "cosine":
        return Vectors(query, shots, lengths_of(query), lengths_of(shots))
    return Vectors(query, shots, None, None)


def options_for(query: Tensor, metric: str, screens: bool) -> dict[str, Any]:
    """A kernel's constants. For distances, BLOCK_D is the number of unrolled steps unless the kernel screens them."""
    kernel = "class_products"
    if metric == "sqdist":
        kernel = "class_search" if screens else "class_distances"
    constants = {"D": query.shape[-1], "METRIC": metric, "PRECISION": precision(query.dtype, MATMUL_SWITCH)}
    return constants | tiles(kernel, query)


@triton.constexpr_function
def input_place(name: str) -> int:
    return {"query": 0, "shots": 1, "labels": 2}[name]


@triton.jit
def tile_of_scores(
    vectors: tl.tuple, batch: tl.tuple, q: tl.tensor, rows: tl.tensor, Q: tl.tensor, S: tl.tensor, scale: tl.tensor,
    D: tl.constexpr, METRIC: tl.constexpr, PRECISION: tl.constexpr, ACC: tl.constexpr, BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """scale · similarity, for the queries from q on and the shots whose numbers `rows` holds."""
    Query, Shots, QueryLengths, ShotLengths = vectors
    Query += element_of(batch, input_place("query")) * Q * D
    Shots += (element_of(batch, input_place("shots")) * S + rows[:, None]) * D
    total = tl.zeros((BLOCK_Q, rows.shape[0]), ACC)
    if METRIC == "sqdist":
        columns = distance_columns(Query + q.to(tl.int64) * D, Q - q, Shots, None, D, ACC, BLOCK_Q, BLOCK_D)
        for i in tl.static_range(BLOCK_Q):
            total = tl.where(tl.arange(0, BLOCK_Q)[:, None] == i, -tl.trans(columns[i]), total)
    else:
        Query = row_pointers(Query, q, Q, D, BLOCK_Q)
        for d in range(0, D, BLOCK_D):
            shots = load_columns(Shots, d, D, BLOCK_D)
            total = dot(load_columns(Query, d, D, BLOCK_D), tl.trans(shots), total, PRECISION)
    if METRIC == "cosine":
        total *= 1 / tl.load(row_pointers(QueryLengths + element_of(batch, input_place("query")) * Q, q, Q, 1, BLOCK_Q))
        total *= 1 / tl.load(ShotLengths + element_of(batch, input_place("shots")) * S + rows[None, :])
    return scale * total
