"""The formula of late interaction."""

import math

import torch
from torch import Tensor

from fastproto.reference.by_class import METRICS, check_choice, class_scores
from fastproto.reference.dtypes import widened


def maxsim(
    query: Tensor,
    support: Tensor,
    query_mask: Tensor | None = None,
    support_mask: Tensor | None = None,
    *,
    metric: str = "dot",
    k: int = 1,
) -> Tensor:
    """(..., Q, Tq, D), (..., N, Ts, D), (..., Q, Tq), (..., N, Ts) → (..., Q, N)."""
    check_choice("maxsim", "metric", metric, METRICS)
    keep_query, keep_support = (
        x.new_ones(x.shape[-3:-1], dtype=torch.bool) if mask is None else mask.bool()
        for x, mask in [(query, query_mask), (support, support_mask)]
    )
    tokens = torch.where(keep_query.unsqueeze(-1), widened(query), 0).flatten(-3, -2)
    of_tokens = class_scores(tokens, support, None, keep_support, metric=metric, reduce="topk", k=k)
    totals = torch.where(keep_query.unsqueeze(-1), of_tokens.unflatten(-2, query.shape[-3:-1]), 0).sum(-2)
    return torch.where(keep_support.any(-1).unsqueeze(-2), totals, -math.inf)
