"""The heads of Proto-HATT and HAPN: prototypes that depend on the query, and a distance that depends on the class."""

import functools
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastproto.arguments import check_at_least
from fastproto.devices import chunk_size
from fastproto.models.batches import gather_rows, map_tensors, select_rows, split_batch
from fastproto.models.explanation import Explanation
from fastproto.models.heads.base import Head
from fastproto.models.heads.feature_attention import FeatureAttention
from fastproto.models.heads.mean import MeanPrototypes
from fastproto.models.heads.prepared import PreparedClasses, check_features, numbers_per_class, shot_weights
from fastproto.models.search import pruning
from fastproto.models.search.hull import HullBound
from fastproto.models.search.topk import search_chunks
from fastproto.ops.attended_sqdist import attended_sqdist
from fastproto.ops.instance_scores import instance_scores
from fastproto.ops.multi_cross_scores import multi_cross_scores, paired_cross_scores

_QUERIES_AT_ONCE = 1024
_BOUNDS_AT_ONCE = 1 << 24
# Pruning reads its bounds back, and so waits for a GPU. There it is kept for searches this many times as large.
_WORTH_A_WAIT = 1024


class Keyed(NamedTuple):
    """Vectors, with the projections that instance attention compares."""

    vectors: Tensor
    keys: Tensor


class AttentionHead(Head, ABC):
    transductive = False
    takes_groups = True
    has_unscaled_logits = True
    project: nn.Linear | None  # makes the keys; None without instance attention
    features: FeatureAttention | None
    pair_cost: float  # how many times more a query and a class cost when pruning scores them one by one
    least_pairs: int  # fewer queries × classes are not worth pruning

    @abstractmethod
    def compare(self, query_keys: Tensor, keys: Tensor) -> Tensor:
        """The logits of each query's attention to each shot: (..., Q, D), (..., N, K, D) → (..., Q, N, K)."""

    def compare_pairs(self, query_keys: Tensor, keys: Tensor) -> Tensor:
        """`compare`, for a long batch of single queries."""
        return self.compare(query_keys, keys)

    def prepare(
        self, support: Tensor, support_mask: Tensor | None = None, feature_support: Tensor | None = None
    ) -> PreparedClasses:
        """The feature scores come from `feature_support`, of the shape of `support`, or from `support` without it."""
        if feature_support is not None:
            check_features("feature_support", feature_support, self.dim)
            if feature_support.shape[-3:] != support.shape[-3:]:
                raise ValueError(
                    f"head: feature_support must have the shape of support, {tuple(support.shape)}, "
                    f"got {tuple(feature_support.shape)}"
                )
        return self.attend(support, support_mask, feature_support)

    def attend(
        self, support: Tensor, mask: Tensor | None, source: Tensor | None = None, keys: Tensor | None = None
    ) -> PreparedClasses:
        """`prepare`, with the feature scores taken from `source`, and the support's keys if they are known."""
        support, mask = self.checked(support, mask)
        source = support if source is None else self.checked(source, mask)[0]
        scores = None if self.features is None else self.features(source, mask)
        if self.project is None:
            return MeanPrototypes(support, mask, scores)
        keys = self.project(support) if keys is None else keys
        return AttendedPrototypes(self, Keyed(support, keys), mask, scores)


class HATTHead(AttentionHead):
    """logits = −attended_sqdist(q, S, instance_scores(g(q), g(S)), z), with g linear and z from `FeatureAttention`.

    Args:
        dim: D.
        shots: the K that the feature attention is built for. Any other K works too.
        instance_attention: off, the prototype is the mean.
        feature_attention: off, z is 1.
    """

    pair_cost = 6
    least_pairs = 1 << 15

    def __init__(self, dim: int, shots: int, instance_attention: bool = True, feature_attention: bool = True) -> None:
        super().__init__()
        check_at_least(1, dim=dim, shots=shots)
        self.dim = dim
        self.project = nn.Linear(dim, dim) if instance_attention else None
        self.features = FeatureAttention(shots) if feature_attention else None

    def compare(self, query_keys: Tensor, keys: Tensor) -> Tensor:
        return instance_scores(query_keys, keys)


class HAPNHead(AttentionHead):
    """logits = −attended_sqdist(q, S, multi_cross_scores(f(q), f(S), W, b), λ), with f linear and λ from
    `FeatureAttention`.

    Args:
        dim: D.
        shots: the K that the feature attention is built for. Any other K works too.
        hidden: H, the rows of W; D by default.
        instance_attention: off, the prototype is the mean.
        feature_attention: off, λ is 1.
    """

    pair_cost = 2
    least_pairs = 1 << 10

    def __init__(
        self,
        dim: int,
        shots: int,
        hidden: int | None = None,
        instance_attention: bool = True,
        feature_attention: bool = True,
    ) -> None:
        super().__init__()
        hidden = dim if hidden is None else hidden
        check_at_least(1, dim=dim, shots=shots, hidden=hidden)
        self.dim = dim
        self.project = nn.Linear(dim, dim) if instance_attention else None
        self.cross = nn.Linear(4 * dim, hidden) if instance_attention else None
        self.features = FeatureAttention(shots) if feature_attention else None

    def compare(self, query_keys: Tensor, keys: Tensor) -> Tensor:
        assert self.cross is not None
        return multi_cross_scores(query_keys, keys, self.cross.weight, self.cross.bias)

    def compare_pairs(self, query_keys: Tensor, keys: Tensor) -> Tensor:
        assert self.cross is not None
        return paired_cross_scores(query_keys, keys, self.cross.weight, self.cross.bias)


class AttendedPrototypes(PreparedClasses):
    """Its queries may come with their keys."""

    def __init__(self, head: AttentionHead, support: Keyed, mask: Tensor | None, feature_scores: Tensor | None) -> None:
        super().__init__(support.vectors, mask)
        self.head = head
        self.support = support
        self.mask = mask
        self.feature_scores = feature_scores
        self.compare = head.compare
        self.numbers_per_pair = max(1, support.vectors.shape[-2])
        self.numbers_per_class = numbers_per_class(support.vectors, mask, feature_scores)
        self._bound: HullBound | None = None  # made by the first search that prunes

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
        return shot_weights(logits, self.kept.unsqueeze(-3))

    def explain(self, query: Tensor | Keyed) -> Explanation:
        return Explanation(self(query), instance=self.attention(query), feature=self.feature_scores)

    def split(self, query: Tensor | Keyed, size: int) -> list[Keyed]:
        return split_batch(self.keyed(query), size, -2)

    def select(self, classes: Tensor) -> "AttendedPrototypes":
        mask = None if self.mask is None else gather_rows(self.mask, classes)
        scores = None if self.feature_scores is None else gather_rows(self.feature_scores, classes)
        chosen = AttendedPrototypes(self.head, select_rows(self.support, classes), mask, scores)
        chosen.compare = self.head.compare_pairs
        return chosen

    def search(self, query: Tensor | Keyed, k: int) -> tuple[Tensor, Tensor]:
        """Among many classes, scores only those that the distance to their shots' affine hull does not rule out."""
        query = self.keyed(query)
        if not self._is_worth_pruning(query.vectors, k):
            return super().search(query, k)
        size = max(1, chunk_size(min(_QUERIES_AT_ONCE, _BOUNDS_AT_ONCE // self.count), query.vectors.device))
        chunks = self.split(map_tensors(lambda x: x.flatten(0, -2), query), size)
        logits, classes = search_chunks(lambda chunk: self._search_with_pruning(chunk, k), chunks)
        shape = (*query.vectors.shape[:-1], k)
        return self.with_gradient(query, logits.view(shape), classes.view(shape))

    def _is_worth_pruning(self, query: Tensor, k: int) -> bool:
        if torch.compiler.is_compiling() or not self.numbers_per_class or query.dim() < 2:
            return False
        least_pairs = self.head.least_pairs * (1 if query.is_cpu else _WORTH_A_WAIT)
        return self.count >= 8 * (k + 1) * self.head.pair_cost and query.shape[:-1].numel() * self.count >= least_pairs

    def _search_with_pruning(self, query: Keyed, k: int) -> tuple[Tensor, Tensor]:
        if self._bound is None:
            self._bound = HullBound(self.support.vectors, self.mask, self.feature_scores)
        return pruning.search(
            self._bound(query.vectors),
            k,
            score_pairs=functools.partial(self.pairs, query),
            score_all=lambda rows: PreparedClasses.search(self, select_rows(query, rows), k),
            pair_cost=self.head.pair_cost,
        )
