"""Prepared support whose prototypes are the means of the shots."""

import copy
import math

import torch
from torch import Tensor

from fastproto.models.checks import check_features
from fastproto.models.prepared import PreparedClasses, numbers_of_a_class, rows_of
from fastproto.ops.masked_pool import masked_avg_pool
from fastproto.ops.nearest_prototypes import nearest_prototypes
from fastproto.ops.weighted_sqdist import weighted_sqdist

_MANY_CLASSES = 256  # from here on, searching beats scoring them all


def kept_shots(support: Tensor, mask: Tensor | None) -> Tensor:
    """(..., 1, N, K)."""
    return (support.new_ones(support.shape[:-1], dtype=torch.bool) if mask is None else mask).unsqueeze(-3)


class MeanPrototypes(PreparedClasses):
    def __init__(self, support: Tensor, mask: Tensor | None, feature_scores: Tensor | None = None) -> None:
        self.count, self.keep = support.shape[-3], kept_shots(support, mask)
        self.prototypes, self.feature_scores = masked_avg_pool(support, mask), feature_scores
        self.shot_numbers = numbers_of_a_class(support, (mask, 2), (feature_scores, 2))
        self.present = None if mask is None and support.shape[-2] else self.keep.any(-1)

    def __call__(self, query: Tensor) -> Tensor:
        logits = -weighted_sqdist(query, self.prototypes, self.feature_scores)
        return logits if self.present is None else torch.where(self.present, logits, -math.inf)

    def search(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        prototypes, scores = self.prototypes, self.feature_scores
        tracked = torch.is_grad_enabled() and any(
            getattr(x, "requires_grad", False) for x in (query, prototypes, scores)
        )
        if self.count < _MANY_CLASSES or (self.present is not None and tracked):
            return super().search(query, k)
        prototypes, scores = self._searched()
        distances, classes = nearest_prototypes(query, prototypes, k, scores)
        return -distances, classes

    def _searched(self) -> tuple[Tensor, Tensor | None]:
        """The prototypes and scores, with the classes that have no shot infinitely far away."""
        prototypes, scores = self.prototypes, self.feature_scores
        if self.present is None or (prototypes.is_cpu and self.present.all()):
            return prototypes, scores
        return torch.where(self.present.mT, prototypes, math.inf), None if scores is None else scores.where(
            self.present.mT, 1
        )

    def select(self, classes: Tensor) -> "MeanPrototypes":
        chosen = copy.copy(self)
        chosen.count, chosen.keep = classes.shape[-1], self.keep[0][classes].unsqueeze(-3)
        chosen.prototypes, chosen.present = rows_of(self.prototypes, classes), chosen.keep.any(-1)
        chosen.feature_scores = None if self.feature_scores is None else rows_of(self.feature_scores, classes)
        return chosen

    def attention(self, query: Tensor) -> Tensor:
        check_features("query", query, self.prototypes.shape[-1])
        weights = self.keep.to(torch.promote_types(query.dtype, torch.float32))
        return weights / weights.sum(-1, keepdim=True).clamp(min=1) + weights.new_zeros(*query.shape[:-1], 1, 1)


def shot_weights(logits: Tensor, keep: Tensor) -> Tensor:
    """Softmax over the kept shots; zeros for a class that has none."""
    return torch.where(keep, logits, torch.finfo(logits.dtype).min).softmax(-1) * keep
