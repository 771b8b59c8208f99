"""A support set from flat rows, whose classes may differ greatly in size."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.models import Model, PreparedClasses
from fastproto.models.batches import first_tensor, map_tensors, select_rows
from fastproto.models.heads.base import ClassGroup
from fastproto.models.model import Encoded
from fastproto.models.search.topk import best_of

_NUMBERS_AT_ONCE = 1 << 22


class _Group(NamedTuple):
    """Classes of about one size."""

    classes: Tensor  # (N), in ascending order
    rows: Tensor  # (N, K), each shot's row; padding repeats a class's first shot
    prepared: PreparedClasses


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

    def explain(self, query: Encoded, classes: Tensor) -> tuple[Tensor, Tensor]:
        """For one class of each query: its logit, and the row of the shot that weighs most in it."""
        logits = torch.empty(len(classes), device=classes.device)
        heaviest = torch.empty_like(classes)
        numbers_a_row = first_tensor(self.encoded)[0].numel()
        for number, group in enumerate(self.groups):
            N, K = group.rows.shape
            numbers_a_query = K * (numbers_a_row if group.prepared.can_select else N * numbers_a_row)
            queries = (self.group_of_class[classes] == number).nonzero().flatten()
            for some in filter(len, queries.split(max(1, _NUMBERS_AT_ONCE // numbers_a_query))):
                places = torch.searchsorted(group.classes, classes[some])
                asked = select_rows(query, some)
                logits[some], weights = self._logit_and_weights(group.prepared, asked, places)
                shots = group.rows[places]
                heaviest[some] = shots.gather(1, self._heaviest(weights, asked, shots)).flatten()
        return logits, heaviest

    def _logit_and_weights(self, prepared: PreparedClasses, query: Encoded, places: Tensor) -> tuple[Tensor, Tensor]:
        """Of each query for its one class: (Q) and (Q, K)."""
        asked = self.model.as_query(query)
        if prepared.can_select:
            chosen = prepared.select(places[:, None])
            asked = map_tensors(lambda x: x.unsqueeze(1), asked)
            return chosen(asked).flatten().float(), chosen.attention(asked)[:, 0, 0]
        each = torch.arange(len(places), device=places.device)
        return prepared(asked)[each, places].float(), prepared.attention(asked)[each, places]

    def _heaviest(self, weights: Tensor, query: Encoded, shots: Tensor) -> Tensor:
        """The position (Q, 1) of each query's heaviest shot. Of equal weights, the nearest shot wins."""
        is_heaviest = weights == weights.amax(-1, keepdim=True)
        vectors = self.model.vectors_in(query)
        if vectors.dim() != 2:
            return weights.argmax(-1, keepdim=True)
        gaps = self.model.vectors_in(select_rows(self.encoded, shots)) - vectors.unsqueeze(1)
        return gaps.square().sum(-1).masked_fill(~is_heaviest, torch.inf).argmin(-1, keepdim=True)
