"""An approximation for a model that has no bound: score only the classes that are nearest by a cheap measure."""

import math
from typing import Any

import torch
from torch import Tensor

from fastproto.models.batches import map_tensors
from fastproto.models.heads.prepared import PreparedClasses
from fastproto.models.search.topk import best_of

_PAIRS_AT_ONCE = 256


class Shortlist(PreparedClasses):
    """For a support set and queries with no leading dimensions. A class outside a query's shortlist gets −inf.

    `cheap` ranks the classes for `summarise(query)`, and `classes` scores the first `size`.
    """

    def __init__(self, classes: PreparedClasses, cheap: PreparedClasses, summarise: Any, size: int) -> None:
        self.classes = classes
        self.cheap = cheap
        self.summarise = summarise
        self.count = classes.count
        self.size = min(size, classes.count)

    def candidates(self, query: Any) -> Tensor:
        """(Q, size), in ascending order."""
        return self.cheap.topk(self.summarise(query), self.size)[1].sort().values

    def _rescore(self, query: Any) -> tuple[Tensor, Tensor]:
        """The logits of each query's candidates, and those candidates."""
        candidates = self.candidates(query)
        step = max(1, _PAIRS_AT_ONCE // self.size)
        logits = []
        for chosen, chunk in zip(candidates.split(step), self.split(query, step), strict=True):
            one_query_each = map_tensors(lambda x: x.unsqueeze(1), chunk)
            logits.append(self.select(chosen)(one_query_each).squeeze(1))
        return torch.cat(logits), candidates

    def __call__(self, query: Any) -> Tensor:
        logits, candidates = self._rescore(query)
        return logits.new_full((len(logits), self.count), -math.inf).scatter(1, candidates, logits)

    def topk(self, query: Any, k: int = 1) -> tuple[Tensor, Tensor]:
        if not 1 <= k <= self.size:
            raise ValueError(f"k must be from 1 to the shortlist's size, {self.size}; got {k}")
        logits, candidates = self._rescore(query)
        values, places = best_of(logits, k)
        return values, candidates.gather(1, places)

    def attention(self, query: Any) -> Tensor:
        return self.classes.attention(query)

    def select(self, classes: Tensor) -> PreparedClasses:
        return self.classes.select(classes)

    def split(self, query: Any, size: int) -> Any:
        return self.classes.split(query, size)
