"""Exact search that scores only the classes whose lower bound can still win."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastproto.models.prepared import best_of


def search(
    bounds: Tensor,
    k: int,
    score_pairs: Callable[[Tensor, Tensor], Tensor],
    score_all: Callable[[Tensor], tuple[Tensor, Tensor]],
    pair_cost: float,
) -> tuple[Tensor, Tensor]:
    """The k best logits of each query, and their classes.

    Args:
        bounds: (Q, N); no logit is above minus its bound. They are used up.
        score_pairs: the logits of a list of queries and a list of classes, pair by pair.
        score_all: the result for a list of queries, by scoring every class.
        pair_cost: how many times dearer a pair is in `score_pairs`.
    """
    Q, N = bounds.shape
    lowest, promising = bounds.topk(min(N, 8 * k + 15), largest=False)
    logits = torch.full_like(lowest, -math.inf)
    limit = lowest.new_full((Q, 1), math.inf)  # the k-th smallest distance so far
    # Each round doubles, and lowers the limit. A query that the first leaves with most classes stops there.
    start, end, hopeless = 0, k + 1, torch.zeros_like(limit, dtype=torch.bool)
    while start < lowest.shape[1]:
        rows, places = ((lowest[:, start:end] <= limit) & ~hopeless).nonzero().unbind(1)
        if len(rows) == 0:
            break
        logits[rows, start + places] = score_pairs(rows, promising[rows, start + places]).to(logits.dtype)
        limit = -logits.nan_to_num(math.inf, math.inf, -math.inf).topk(k).values[:, -1:]
        limit = torch.where(limit == -math.inf, math.inf, limit)
        if start == 0:
            hopeless = (bounds <= limit).sum(1, keepdim=True) > N * max(0.5, 1 / pair_cost)
        start, end = end, 2 * end + 1

    classes, order = promising.sort()
    values, places = best_of(logits.gather(1, order), k)
    classes = classes.gather(1, places)
    (unsettled,) = ((lowest[:, -1:] <= limit) | hopeless).squeeze(1).nonzero().unbind(1)
    if len(unsettled) == 0:
        return values, classes
    left = (bounds[unsettled] <= limit[unsettled]).scatter_(1, promising[unsettled], False)
    dear = hopeless[unsettled, 0] | (left.sum(1) > N / pair_cost)
    if dear.any():
        found, classes[unsettled[dear]] = score_all(unsettled[dear])
        values[unsettled[dear]] = found.to(values.dtype)
    rest, left = unsettled[~dear], left[~dear]
    if len(rest):
        table = bounds[: len(rest)].fill_(-math.inf).scatter_(1, promising[rest], logits[rest])
        rows, columns = left.nonzero().unbind(1)
        table[rows, columns] = score_pairs(rest[rows], columns).to(table.dtype)
        values[rest], classes[rest] = best_of(table, k)
    return values, classes
