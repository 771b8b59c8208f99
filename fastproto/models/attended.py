"""What Proto-HATT and HAPN share: prototypes that depend on the query, and a distance that depends on the class."""

import functools
from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastproto.devices import chunk_size
from fastproto.models import pruning
from fastproto.models.checks import check_features
from fastproto.models.feature_attention import FeatureAttention
from fastproto.models.head import Head
from fastproto.models.hull import HullBound
from fastproto.models.model import Encoded, Model
from fastproto.models.prepared import PreparedClasses, joined, map_query, numbers_of_a_class, rows_of
from fastproto.models.prototypes import MeanPrototypes, kept_shots, shot_weights
from fastproto.ops.attended_sqdist import attended_sqdist

_QUERIES_AT_ONCE, _BOUNDS_AT_ONCE = 1024, 1 << 24
# Pruning reads its bounds back, and so waits for a GPU. There it is kept for searches this many times as large.
_WORTH_A_WAIT = 1024


class Keyed(NamedTuple):
    """Vectors, with the projections that instance attention compares."""

    vectors: Tensor
    keys: Tensor


class AttentionHead(Head):
    project: nn.Linear | None  # None without instance attention
    features: FeatureAttention | None
    pair_cost: float  # how many times dearer a query and a class are in `compare_pairs` and its gathers
    least_pairs: int  # fewer queries × classes are not worth pruning

    @abstractmethod
    def compare(self, query_keys: Tensor, keys: Tensor) -> Tensor:
        """The logits of each query's attention to each shot: (..., Q, D), (..., N, K, D) → (..., Q, N, K)."""

    def compare_pairs(self, query_keys: Tensor, keys: Tensor) -> Tensor:
        """`compare`, for a long batch of single queries."""
        return self.compare(query_keys, keys)

    def attend(
        self, support: Tensor, mask: Tensor | None, source: Tensor | None = None, keys: Tensor | None = None
    ) -> PreparedClasses:
        """`prepare`, with the feature scores taken from `source`, and the support's keys if they are known."""
        support, mask = self.checked(support, mask)
        source = support if source is None else self.checked(source, mask)[0]
        scores = None if self.features is None else self.features(source, mask)
        if self.project is None:
            return MeanPrototypes(support, mask, scores)
        return AttendedPrototypes(self, Keyed(support, self.project(support) if keys is None else keys), mask, scores)


class AttendedPrototypes(PreparedClasses):
    """Its queries may come with their keys."""

    def __init__(self, head: AttentionHead, support: Keyed, mask: Tensor | None, feature_scores: Tensor | None) -> None:
        self.head, self.support, self.mask, self.feature_scores = head, support, mask, feature_scores
        self.count, self.shots, self.compare = (
            support.vectors.shape[-3],
            max(1, support.vectors.shape[-2]),
            head.compare,
        )
        self.shot_numbers = numbers_of_a_class(support.vectors, (mask, 2), (feature_scores, 2))
        self._bound: HullBound | None = None

    def keyed(self, query: Tensor | Keyed) -> Keyed:
        if isinstance(query, Keyed):
            return query
        check_features("query", query, self.support.vectors.shape[-1])
        assert self.head.project is not None
        return Keyed(query, self.head.project(query))

    def __call__(self, query: Tensor | Keyed) -> Tensor:
        vectors, keys = self.keyed(query)
        logits = self.compare(keys, self.support.keys)
        return -attended_sqdist(vectors, self.support.vectors, logits, self.feature_scores, self.mask)

    def attention(self, query: Tensor | Keyed) -> Tensor:
        logits = self.compare(self.keyed(query).keys, self.support.keys)
        return shot_weights(logits, kept_shots(self.support.vectors, self.mask))

    def split(self, query: Tensor | Keyed, size: int) -> Any:
        return map(Keyed, *(x.split(size, -2) for x in self.keyed(query)))

    def select(self, classes: Tensor) -> "AttendedPrototypes":
        mask, scores = (None if x is None else rows_of(x, classes) for x in (self.mask, self.feature_scores))
        chosen = AttendedPrototypes(self.head, map_query(lambda x: rows_of(x, classes), self.support), mask, scores)
        chosen.compare = self.head.compare_pairs
        return chosen

    def search(self, query: Tensor | Keyed, k: int) -> tuple[Tensor, Tensor]:
        """Among many classes, scores only those that the distance to their shots' affine hull does not rule out."""
        query = self.keyed(query)
        shape, device = query.vectors.shape[:-1], query.vectors.device
        least_pairs = self.head.least_pairs * (1 if device.type == "cpu" else _WORTH_A_WAIT)
        if (
            torch.compiler.is_compiling()
            or not self.shot_numbers
            or len(shape) == 0
            or self.count < 8 * (k + 1) * self.head.pair_cost
            or shape.numel() * self.count < least_pairs
        ):
            return super().search(query, k)
        size = max(1, chunk_size(min(_QUERIES_AT_ONCE, _BOUNDS_AT_ONCE // self.count), device))
        parts = list(self.split(map_query(lambda x: x.flatten(0, -2), query), size))
        return self.with_gradient(query, *(x.view(*shape, k) for x in joined(lambda x: self._pruned(x, k), parts)))

    def _pruned(self, query: Keyed, k: int) -> tuple[Tensor, Tensor]:
        self._bound = self._bound or HullBound(self.support.vectors, self.mask, self.feature_scores)
        return pruning.search(
            self._bound(query.vectors),
            k,
            functools.partial(self.pairs, query),
            lambda rows: PreparedClasses.search(self, map_query(lambda x: x[rows], query), k),
            self.head.pair_cost,
        )


class AttentionModel(Model):
    """A sentence is encoded as its vector and then, unless that is the same, the vector for the feature scores."""

    head: AttentionHead
    vectors = 1  # how many that makes; `for_reuse` adds the key

    def for_reuse(self, encoded: Encoded) -> Encoded:
        return encoded if self.head.project is None else (*encoded, self.head.project(encoded[0]))

    def prepare_encoded(self, support: Encoded, support_mask: Tensor | None = None) -> PreparedClasses:
        source = support[1] if self.vectors > 1 else None
        return self.head.attend(support[0], support_mask, source, *support[self.vectors :])

    def as_query(self, encoded: Encoded) -> Tensor | Keyed:
        return Keyed(encoded[0], encoded[-1]) if len(encoded) > self.vectors else encoded[0]
