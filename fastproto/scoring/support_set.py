"""A support set from flat rows, whose classes may differ greatly in size."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto.models import Model, PreparedClasses
from fastproto.models.batches import first_tensor, map_tensors, select_rows
from fastproto.models.heads.base import ClassGroup
from fastproto.models.model import Encoded
from fastproto.models.search.topk import best_of
from fastproto.ops.weighted_sqdist import weighted_sqdist

_NUMBERS_AT_ONCE = 1 << 22
_MANY_SHOTS = 64  # from here on, a step for each class costs less than a copy of it for each query


class _Group(NamedTuple):
    """Classes of about one size."""

    classes: Tensor  # (N), in ascending order
    rows: Tensor  # (N, K), each shot's row; padding repeats a class's first shot
    prepared: PreparedClasses


class _Part(NamedTuple):
    """Some queries, each with one class."""

    queries: Tensor  # (Q), their numbers
    asked: Any  # the queries, as `prepared` takes them
    prepared: PreparedClasses
    shots: Tensor  # (Q, K), the rows of each one's class; (1, K) if all have the same
    pick: Callable[[Tensor], Tensor]  # takes each query's own class from a result of `prepared`


class SupportSet:
    """Classes of about one size are prepared together, if the model allows it, so padding at most doubles the memory.

    Args:
        encoded: every row.
        rows: those that make the support set.
        classes: the class of each of those, from 0 up; none is empty.
    """

    def __init__(
        self, model: Model, encoded: Encoded, rows: Tensor, classes: Tensor, shortlist: int | None = None
    ) -> None:
        self.model = model
        self.encoded = encoded
        self.rows = rows
        sizes = classes.bincount()
        self.count = len(sizes)
        self.largest_k = min(self.count, shortlist or self.count)
        is_grouped = model.takes_groups and shortlist is None  # a shortlist is drawn from all classes at once
        size_bands = sizes.double().log2().ceil() if is_grouped else torch.zeros_like(sizes)
        bands, self.group_of_class = size_bands.unique(return_inverse=True)
        members = [(self.group_of_class == number).nonzero().flatten() for number in range(len(bands))]

        rows_by_class = rows[classes.argsort(stable=True)]
        starts = sizes.cumsum(0) - sizes
        shot_rows = []
        unprepared = []
        for some in members:
            slots = torch.arange(int(sizes[some].max()), device=rows.device)
            mask = slots < sizes[some, None]
            shot_rows.append(rows_by_class[starts[some, None] + slots * mask])
            unprepared.append(ClassGroup(select_rows(encoded, shot_rows[-1]), None if mask.all() else mask))
        self.groups = list(map(_Group, members, shot_rows, model.prepare_groups(unprepared, shortlist)))

    def logits(self, query: Encoded) -> Tensor:
        if len(self.groups) == 1:
            return self.groups[0].prepared(self.model.as_query(query))
        logits = torch.cat([group.prepared(self.model.as_query(query)) for group in self.groups], -1)
        return logits[:, torch.cat([group.classes for group in self.groups]).argsort()]

    def topk(self, query: Encoded, k: int) -> tuple[Tensor, Tensor]:
        if len(self.groups) == 1:
            return self.groups[0].prepared.topk(self.model.as_query(query), k)
        found_logits = []
        found_classes = []
        for group in self.groups:
            logits, places = group.prepared.topk(self.model.as_query(query), min(k, len(group.classes)))
            found_logits.append(logits)
            found_classes.append(group.classes[places])
        classes, order = torch.cat(found_classes, -1).sort()  # so that the lowest class wins a tie
        logits, places = best_of(torch.cat(found_logits, -1).gather(-1, order), k)
        return logits, classes.gather(-1, places)

    def logits_for(self, query: Encoded, classes: Tensor) -> Tensor:
        """Each query's logit for its one class."""
        logits = torch.empty(len(classes), device=classes.device)
        for part in self._parts(query, classes):
            logits[part.queries] = part.pick(part.prepared(part.asked)).float()
        return logits

    def heaviest_shots(self, query: Encoded, classes: Tensor) -> Tensor:
        """For one class of each query, the row of the shot that weighs most. Of equal weights, the nearest wins."""
        heaviest = torch.empty_like(classes)
        for part in self._parts(query, classes):
            weights = part.pick(part.prepared.attention(part.asked))
            vectors = self.model.vectors_in(select_rows(query, part.queries))
            if vectors.dim() == 2:
                shots = self.model.vectors_in(select_rows(self.encoded, part.shots))
                distances = weighted_sqdist(vectors.view(len(shots), -1, vectors.shape[1]), shots).flatten(0, 1)
                weights = -distances.masked_fill(weights != weights.amax(-1, keepdim=True), torch.inf)
            rows = part.shots.expand(len(weights), -1)
            heaviest[part.queries] = rows.gather(1, weights.argmax(-1, keepdim=True)).flatten()
        return heaviest

    def explain(self, query: Encoded, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Both of those."""
        return self.logits_for(query, classes), self.heaviest_shots(query, classes)

    def _parts(self, query: Encoded, classes: Tensor) -> Iterator[_Part]:
        """Pairs each query with its class, in parts of bounded memory."""
        numbers_a_row = first_tensor(self.encoded)[0].numel()
        has_tokens = first_tensor(self.encoded).dim() > 2
        for number, group in enumerate(self.groups):
            N, K = group.rows.shape
            queries = (self.group_of_class[classes] == number).nonzero().flatten()
            places = torch.searchsorted(group.classes, classes[queries])
            if group.prepared.can_select and K >= _MANY_SHOTS:
                size = max(1, _NUMBERS_AT_ONCE // (K * (numbers_a_row if has_tokens else 4)))
                for place in places.unique().view(-1, 1):
                    for some in queries[places == place].split(size):
                        yield self._one_class(group, query, some, place)
            elif len(queries):
                size = max(1, _NUMBERS_AT_ONCE // (K * numbers_a_row * (1 if group.prepared.can_select else N)))
                for some, their_places in zip(queries.split(size), places.split(size), strict=True):
                    yield self._own_classes(group, query, some, their_places)

    def _one_class(self, group: _Group, query: Encoded, queries: Tensor, place: Tensor) -> _Part:
        """The queries share one copy of a large class."""
        asked = map_tensors(lambda x: x.unsqueeze(0), self.model.as_query(select_rows(query, queries)))
        return _Part(queries, asked, group.prepared.select(place[:, None]), group.rows[place], lambda x: x[0, :, 0])

    def _own_classes(self, group: _Group, query: Encoded, queries: Tensor, places: Tensor) -> _Part:
        """Each query gets a copy of its class, or else all classes are scored."""
        asked = self.model.as_query(select_rows(query, queries))
        shots = group.rows[places]
        if not group.prepared.can_select:
            each = torch.arange(len(places), device=places.device)
            return _Part(queries, asked, group.prepared, shots, lambda x: x[each, places])
        asked = map_tensors(lambda x: x.unsqueeze(1), asked)
        return _Part(queries, asked, group.prepared.select(places[:, None]), shots, lambda x: x[:, 0, 0])
