"""The two kinds of prepared support: prototypes that are means, and prototypes that depend on the query."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastproto.models.head import PreparedClasses, check_features
from fastproto.ops.attended_sqdist import attended_sqdist
from fastproto.ops.masked_pool import masked_avg_pool
from fastproto.ops.weighted_sqdist import weighted_sqdist


def _kept(support: Tensor, mask: Tensor | None) -> Tensor:
    """(..., 1, N, K)."""
    return (support.new_ones(support.shape[:-1], dtype=torch.bool) if mask is None else mask).unsqueeze(-3)


class MeanPrototypes(PreparedClasses):
    def __init__(self, support: Tensor, mask: Tensor | None, feature_scores: Tensor | None = None) -> None:
        self.count, self.keep = support.shape[-3], _kept(support, mask)
        self.prototypes, self.feature_scores = masked_avg_pool(support, mask), feature_scores
        self.present = None if mask is None and support.shape[-2] else self.keep.any(-1)

    def __call__(self, query: Tensor) -> Tensor:
        logits = -weighted_sqdist(query, self.prototypes, self.feature_scores)
        return logits if self.present is None else torch.where(self.present, logits, -math.inf)

    def attention(self, query: Tensor) -> Tensor:
        check_features("query", query, self.prototypes.shape[-1])
        weights = self.keep.to(torch.promote_types(query.dtype, torch.float32))
        return weights / weights.sum(-1, keepdim=True).clamp(min=1) + weights.new_zeros(*query.shape[:-1], 1, 1)


class AttendedPrototypes(PreparedClasses):
    """`score` maps queries (..., Q, D) to the logits of their attention to the shots, (..., Q, N, K)."""

    def __init__(
        self, support: Tensor, mask: Tensor | None, feature_scores: Tensor | None, score: Callable[[Tensor], Tensor]
    ) -> None:
        self.count = support.shape[-3]
        self.support, self.mask, self.feature_scores, self.score = support, mask, feature_scores, score

    def _logits(self, query: Tensor) -> Tensor:
        check_features("query", query, self.support.shape[-1])
        return self.score(query)

    def __call__(self, query: Tensor) -> Tensor:
        return -attended_sqdist(query, self.support, self._logits(query), self.feature_scores, self.mask)

    def attention(self, query: Tensor) -> Tensor:
        return shot_weights(self._logits(query), _kept(self.support, self.mask))


def shot_weights(logits: Tensor, keep: Tensor) -> Tensor:
    """Softmax over the kept shots; zeros for a class that has none."""
    return torch.where(keep, logits, torch.finfo(logits.dtype).min).softmax(-1) * keep
