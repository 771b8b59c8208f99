"""The head of prototypical networks, whose prototypes are the means of the shots."""

import copy
import math

import torch
from torch import Tensor

from fastproto.models.batches import gather_rows
from fastproto.models.explanation import Explanation
from fastproto.models.heads.base import Head
from fastproto.models.heads.prepared import PreparedClasses, check_features, numbers_per_class
from fastproto.models.search.topk import best_of
from fastproto.ops.masked_pool import masked_avg_pool
from fastproto.ops.nearest_prototypes import nearest_prototypes
from fastproto.ops.quantised_prototypes import QuantisedPrototypes, is_worth_quantising
from fastproto.ops.weighted_sqdist import weighted_sqdist

_MANY_CLASSES = 256  # from here on, searching beats scoring them all


class ProtoHead(Head):
    """The logit is minus the squared distance to the mean of a class's shots."""

    transductive = False
    takes_groups = True
    has_unscaled_logits = True
    ignores_rotation = True

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return MeanPrototypes(*self.checked(support, support_mask))


class MeanPrototypes(PreparedClasses):
    quantised: QuantisedPrototypes | None = None  # made by the first search that gains by it

    def __init__(self, support: Tensor, mask: Tensor | None, feature_scores: Tensor | None = None) -> None:
        super().__init__(support, mask)
        self.prototypes = masked_avg_pool(support, mask)
        self.feature_scores = feature_scores
        self.numbers_per_class = numbers_per_class(support, mask, feature_scores)
        all_have_shots = mask is None and support.shape[-2] > 0
        self.has_shots = None if all_have_shots else self.kept.any(-1)  # (..., N)

    def __call__(self, query: Tensor) -> Tensor:
        logits = -weighted_sqdist(query, self.prototypes, self.feature_scores)
        return logits if self.has_shots is None else torch.where(self.has_shots.unsqueeze(-2), logits, -math.inf)

    def search(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        inputs = (query, self.prototypes, self.feature_scores)
        needs_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
        is_cpu = self.prototypes.is_cpu
        may_lack_shots = self.has_shots is not None and not (is_cpu and self.has_shots.all())
        # A query that is not finite would be at NaN from the classes with no shot too.
        if self.count < _MANY_CLASSES or (
            may_lack_shots and (needs_gradient or (is_cpu and not query.isfinite().all()))
        ):
            return super().search(query, k)
        if self.feature_scores is None and is_worth_quantising(query, self.prototypes):
            self.quantised = self.quantised or QuantisedPrototypes.of(self._searched(may_lack_shots)[0])
            distances, classes = self.quantised.nearest(query, k)
        else:
            prototypes, scores = self._searched(may_lack_shots)
            distances, classes = nearest_prototypes(query, prototypes, k, scores)
        if self.has_shots is None or is_cpu:
            return -distances, classes
        # Asking a GPU whether a query holds NaN would wait for it. Such a query gets the first classes with shots.
        logits_of_nan, classes_of_nan = best_of(torch.where(self.has_shots, math.nan, -math.inf).unsqueeze(-2), k)
        has_nan = query.isnan().any(-1, keepdim=True)
        return logits_of_nan.where(has_nan, -distances), classes_of_nan.where(has_nan, classes)

    def _searched(self, may_lack_shots: bool) -> tuple[Tensor, Tensor | None]:
        """The prototypes and their scores, where a class with no shot is infinitely far away."""
        if self.has_shots is None or not may_lack_shots:
            return self.prototypes, self.feature_scores
        has_shots = self.has_shots.unsqueeze(-1)
        scores = None if self.feature_scores is None else self.feature_scores.where(has_shots, 1)
        return self.prototypes.where(has_shots, math.inf), scores

    def select(self, classes: Tensor) -> "MeanPrototypes":
        chosen = copy.copy(self)
        chosen.quantised = None
        chosen.count = classes.shape[-1]
        chosen.kept = self.kept[classes]
        chosen.has_shots = chosen.kept.any(-1)
        chosen.prototypes = gather_rows(self.prototypes, classes)
        chosen.feature_scores = None if self.feature_scores is None else gather_rows(self.feature_scores, classes)
        return chosen

    def attention(self, query: Tensor) -> Tensor:
        check_features("query", query, self.prototypes.shape[-1])
        return super().attention(query)

    def explain(self, query: Tensor) -> Explanation:
        return Explanation(self(query), feature=self.feature_scores)
