"""The gradients of class_scores.

After a sum of the k best, only the winning pairs count, and they are gathered. After a log-sum-exp every pair counts:
a kernel finds the scores of a chunk of the queries again, and two products spread their gradients over the vectors.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.chosen_pairs import pair_gradients
from fastproto.kernels.class_similarity import Vectors, options_for, tile_of_scores, vectors_of
from fastproto.kernels.common.batch import LAYOUT, Batch, new_gradient, workspace
from fastproto.kernels.common.indexing import divide, rows_inside
from fastproto.kernels.common.pieces import cdiv
from fastproto.kernels.weighted_sqdist import weighted_sqdist

Gradients = tuple[Tensor | None, Tensor | None]


@triton.jit(do_not_specialize=[*LAYOUT, "QueryLengths", "ShotLengths", "Q", "S", "first", "count"])
def _scores(
    Query: tl.tensor, Shots: tl.tensor, QueryLengths: tl.tensor, ShotLengths: tl.tensor, Scores: tl.tensor,
    scale: tl.float64, middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, S: tl.tensor,
    first: tl.tensor, count: tl.tensor, D: tl.constexpr, METRIC: tl.constexpr, PRECISION: tl.constexpr,
    ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Scores, (count, S), gets those of the queries from `first` on."""
    rest, shot_tile = divide(tl.program_id(0), tl.cdiv(S, BLOCK_S))
    number, query_tile = divide(rest, tl.cdiv(count, BLOCK_Q))
    batch = (number, middle, inner, varies)
    q = query_tile * BLOCK_Q
    rows = shot_tile * BLOCK_S + tl.arange(0, BLOCK_S)
    factor = tl.full((), scale, ACC)
    scores = tile_of_scores(
        (Query, Shots, QueryLengths, ShotLengths), batch, first + q, tl.minimum(rows, S - 1).to(tl.int64), Q, S, factor,
        D, METRIC, PRECISION, ACC, BLOCK_Q, BLOCK_D,
    )  # fmt: skip

    queries = q + tl.arange(0, BLOCK_Q)[:, None]
    inside = rows_inside(q, count, BLOCK_Q) & (rows[None, :] < S)
    tl.store(Scores + (number.to(tl.int64) * count + queries) * S + rows[None, :], scores, inside)


def as_compared(vectors: Vectors) -> tuple[Tensor, Tensor]:
    """The queries and the shots; for the cosine, at unit length."""
    query, shots, query_lengths, shot_lengths = vectors
    if query_lengths is None or shot_lengths is None:
        return query, shots
    return query / query_lengths.unsqueeze(-1), shots / shot_lengths.unsqueeze(-1)


def _spread(weights: Tensor, query: Tensor, shots: Tensor, metric: str, needs: Sequence[bool]) -> Gradients:
    """From the gradients of all similarities. With `out=`, autocast leaves a product alone."""
    if metric == "sqdist":
        inputs = [x.expand(*weights.shape[:-2], -1, -1) for x in (query, shots)]
        gradients = weighted_sqdist.wide_gradients([*inputs, None], [weights.neg_()], (), [*needs[:2], False], None)
        return gradients[0], gradients[1]
    grad_query = torch.matmul(weights, shots, out=weights.new_empty(0)) if needs[0] else None
    grad_shots = torch.matmul(weights.mT, query, out=weights.new_empty(0)) if needs[1] else None
    return grad_query, grad_shots


def _logsumexp_gradients(
    batch: Batch, needs: Sequence[bool], vectors: Vectors, compared: tuple[Tensor, Tensor], labels: Tensor,
    grad: Tensor, scale: float, metric: str, statistics: Tensor,
) -> Gradients:  # fmt: skip
    Q = grad.shape[-2]
    S = labels.shape[-1]
    options = options_for(vectors.query, metric, screens=False)
    query = compared[0].to(grad.dtype)
    shots = torch.where(labels.unsqueeze(-1) >= 0, compared[1].to(grad.dtype), 0)
    grad_query = new_gradient(batch, query, 2) if needs[0] else None
    grad_shots = None
    _, totals = statistics.unbind(-1)
    is_dropped = labels.unsqueeze(-2) < 0
    factors = scale * grad / totals
    classes = labels.clamp(min=0).unsqueeze(-2)
    step = max(1, workspace(grad.device) // (2 * batch.size * S))
    for first in range(0, Q, step):
        count = min(step, Q - first)
        weights = grad.new_empty(*batch.shape, count, S)
        programs = batch.size * cdiv(count, options["BLOCK_Q"]) * cdiv(S, options["BLOCK_S"])
        _scores[(programs,)](*vectors, weights, scale, *batch.layout, Q, S, first, count, **options)
        columns = classes.expand(weights.shape)
        # The largest scores are found again, since a huge one may round otherwise than it did in forward.
        tops = weights.new_full((*batch.shape, count, grad.shape[-1]), -torch.inf)
        tops.scatter_reduce_(-1, columns, weights.masked_fill_(is_dropped, -torch.inf), "amax")
        weights.sub_(tops.gather(-1, columns)).exp_()
        weights.mul_(factors.narrow(-2, first, count).gather(-1, columns)).masked_fill_(is_dropped, 0)
        for_queries, for_shots = _spread(weights, query.narrow(-2, first, count), shots, metric, needs)
        if grad_query is not None and for_queries is not None:
            grad_query.narrow(-2, first, count).copy_(for_queries)
        grad_shots = for_shots if grad_shots is None or for_shots is None else grad_shots.add_(for_shots)
    return grad_query, grad_shots


def undo_normalising(gradient: Tensor | None, unit: Tensor, lengths: Tensor | None) -> None:
    if gradient is not None and lengths is not None:
        gradient.addcmul_(unit, (gradient * unit).sum(-1, keepdim=True), value=-1).div_(lengths.unsqueeze(-1))


def backward(
    batch: Batch, needs: Sequence[bool], query: Tensor, shots: Tensor, labels: Tensor, slots: Tensor, grad: Tensor,
    scale: float, metric: str, reduce: str, k: int, saved: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    vectors = vectors_of(query, shots, metric)
    compared = as_compared(vectors)
    if reduce == "logsumexp":
        gradients = _logsumexp_gradients(batch, needs, vectors, compared, labels, grad, scale, metric, saved)
    else:
        weights = torch.where(saved >= 0, grad.unsqueeze(-1) * (-scale if metric == "sqdist" else scale), 0)
        pairs = weights.flatten(-2), saved.flatten(-2)
        gradients = pair_gradients(
            batch, [*needs[:2], False], *compared, None, *pairs, is_product=metric != "sqdist", has_gaps=True
        )[:2]
    grad_query, grad_shots = gradients
    undo_normalising(grad_query, compared[0], vectors.query_lengths)
    undo_normalising(grad_shots, compared[1], vectors.shot_lengths)
    if grad_shots is not None:
        grad_shots.masked_fill_(labels.unsqueeze(-1) < 0, 0)
    return grad_query, grad_shots, None, None
