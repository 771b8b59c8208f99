"""Exact search that scores only the classes whose lower bound can still win."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastproto.models.search.topk import best_of


def search(
    bounds: Tensor,
    k: int,
    score_pairs: Callable[[Tensor, Tensor], Tensor],
    score_all: Callable[[Tensor], tuple[Tensor, Tensor]],
    pair_cost: float,
) -> tuple[Tensor, Tensor]:
    """The k best logits of each query, and their classes.

    Args:
        bounds: (Q, N); no logit is above minus its bound. The tensor is overwritten.
        score_pairs: the logits of a list of queries and a list of classes, pair by pair.
        score_all: the result for a list of queries, by scoring every class.
        pair_cost: how many times more a pair costs in `score_pairs`.
    """
    Q, N = bounds.shape
    lowest, promising = bounds.topk(min(N, 8 * k + 15), largest=False)
    logits = torch.full_like(lowest, -math.inf)
    limit = lowest.new_full((Q, 1), math.inf)  # the k-th smallest distance so far
    bound_fails = torch.zeros_like(limit, dtype=torch.bool)  # for a query, the first round rules out too few classes

    # The most promising classes are scored in rounds. Each takes twice as many, and lowers the limit.
    start = 0
    end = k + 1
    while start < lowest.shape[1]:
        rows, places = ((lowest[:, start:end] <= limit) & ~bound_fails).nonzero().unbind(1)
        if len(rows) == 0:
            break
        logits[rows, start + places] = score_pairs(rows, promising[rows, start + places]).to(logits.dtype)
        limit = -logits.nan_to_num(math.inf, math.inf, -math.inf).topk(k).values[:, -1:]
        limit = torch.where(limit == -math.inf, math.inf, limit)
        if start == 0:
            bound_fails = (bounds <= limit).sum(1, keepdim=True) > N * max(0.5, 1 / pair_cost)
        start = end
        end = 2 * end + 1
    classes, order = promising.sort()
    values, places = best_of(logits.gather(1, order), k)
    classes = classes.gather(1, places)

    # A query is unsettled if a class beyond the promising ones could still win.
    (unsettled,) = ((lowest[:, -1:] <= limit) | bound_fails).squeeze(1).nonzero().unbind(1)
    if len(unsettled) == 0:
        return values, classes
    to_score = (bounds[unsettled] <= limit[unsettled]).scatter_(1, promising[unsettled], False)
    cheaper_to_score_all = bound_fails[unsettled, 0] | (to_score.sum(1) > N / pair_cost)
    exhaustive = unsettled[cheaper_to_score_all]
    if len(exhaustive):
        found, classes[exhaustive] = score_all(exhaustive)
        values[exhaustive] = found.to(values.dtype)
    by_pairs = unsettled[~cheaper_to_score_all]
    if len(by_pairs):
        table = bounds[: len(by_pairs)].fill_(-math.inf).scatter_(1, promising[by_pairs], logits[by_pairs])
        rows, columns = to_score[~cheaper_to_score_all].nonzero().unbind(1)
        table[rows, columns] = score_pairs(by_pairs[rows], columns).to(table.dtype)
        values[by_pairs], classes[by_pairs] = best_of(table, k)
    return values, classes
