"""Queries that belong to no class of their episode, as in FewRel 2.0. A low best logit is the sign of one."""

import torch
from torch import Tensor
from torch.nn import functional

from fastproto.episodes.forms import NO_CLASS

LABEL = "none of the above"


def ranking_loss(logits: Tensor, labels: Tensor, na_queries: int) -> Tensor:
    """A logistic loss on each pair of a query with a class and one with none, of which an episode has `na_queries`.

    It asks only that the first has the higher best logit, so it fixes no threshold and needs no weights.
    """
    none_last = (labels == NO_CLASS).to(torch.uint8).argsort(dim=-1, stable=True)
    best = logits.amax(-1).gather(-1, none_last)
    known, unknown = best[..., :-na_queries], best[..., -na_queries:]
    return functional.softplus(unknown.unsqueeze(-1) - known.unsqueeze(-2)).mean()


def threshold_for(best_logits: Tensor, rate: float) -> float:
    """The logit that this share of them lie below."""
    count = best_logits.numel()
    return float(best_logits.flatten().kthvalue(min(round(rate * count) + 1, count)).values)


def with_none_first(ranked: Tensor, is_none: Tensor, none: int) -> Tensor:
    """Puts the class `none` before the best classes (..., k) of some queries (...), and drops their last."""
    shifted = functional.pad(ranked[..., :-1], (1, 0), value=none)
    return torch.where(is_none.unsqueeze(-1), shifted, ranked)
