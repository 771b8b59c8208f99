"""Prepared support whose prototypes are the means of the shots."""

import math

import torch
from torch import Tensor

from fastproto.models.head import PreparedClasses, check_features
from fastproto.ops.masked_pool import masked_avg_pool
from fastproto.ops.weighted_sqdist import weighted_sqdist


def kept_shots(support: Tensor, mask: Tensor | None) -> Tensor:
    """(..., 1, N, K)."""
    return (support.new_ones(support.shape[:-1], dtype=torch.bool) if mask is None else mask).unsqueeze(-3)


class MeanPrototypes(PreparedClasses):
    def __init__(self, support: Tensor, mask: Tensor | None, feature_scores: Tensor | None = None) -> None:
        self.count, self.keep = support.shape[-3], kept_shots(support, mask)
        self.prototypes, self.feature_scores = masked_avg_pool(support, mask), feature_scores
        self.present = None if mask is None and support.shape[-2] else self.keep.any(-1)

    def __call__(self, query: Tensor) -> Tensor:
        logits = -weighted_sqdist(query, self.prototypes, self.feature_scores)
        return logits if self.present is None else torch.where(self.present, logits, -math.inf)

    def attention(self, query: Tensor) -> Tensor:
        check_features("query", query, self.prototypes.shape[-1])
        weights = self.keep.to(torch.promote_types(query.dtype, torch.float32))
        return weights / weights.sum(-1, keepdim=True).clamp(min=1) + weights.new_zeros(*query.shape[:-1], 1, 1)


def shot_weights(logits: Tensor, keep: Tensor) -> Tensor:
    """Softmax over the kept shots; zeros for a class that has none."""
    return torch.where(keep, logits, torch.finfo(logits.dtype).min).softmax(-1) * keep
