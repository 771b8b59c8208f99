"""A support set from flat rows, whose classes may differ greatly in size."""

import functools
from typing import Any

import torch
from torch import Tensor

from fastproto.models import Model, PreparedClasses
from fastproto.models.model import Encoded
from fastproto.models.prepared import best_of, map_query, rows_of

_NUMBERS_AT_ONCE = 1 << 22


class Grouped:
    """Classes of about one size are prepared together, so padding at most doubles the memory.

    Args:
        encoded: every row.
        rows: those that make the support set.
        classes: the class of each of those, from 0 up; none is empty.
    """

    def __init__(
        self, model: Model, encoded: Encoded, rows: Tensor, classes: Tensor, shortlist: int | None = None
    ) -> None:
        self.model, self.encoded = model, encoded
        sizes, rows = classes.bincount(), rows[classes.argsort(stable=True)]
        self.count, starts = len(sizes), sizes.cumsum(0) - sizes
        # A shortlist is drawn from all classes at once.
        self.group = (sizes.double().log2().ceil() * (shortlist is None)).unique(return_inverse=True)[1]
        self.members = [(self.group == g).nonzero()[:, 0] for g in range(int(self.group.max()) + 1)]
        self.place = torch.empty_like(sizes)
        self.rows, groups = [], []
        for members in self.members:
            self.place[members] = torch.arange(len(members), device=rows.device)
            slots = torch.arange(int(sizes[members].max()), device=rows.device)
            mask = slots < sizes[members, None]
            self.rows.append(rows[starts[members, None] + slots * mask])  # padding repeats the first shot
            groups.append((tuple(rows_of(x, self.rows[-1]) for x in encoded), None if mask.all() else mask))
        self.parts: list[PreparedClasses] = model.prepare_groups(groups, shortlist)
        self.most = min(self.count, shortlist or self.count)  # that `topk` gives

    def logits(self, query: Encoded) -> Tensor:
        logits = torch.cat([part(self.model.as_query(query)) for part in self.parts], -1)
        return logits[:, torch.cat(self.members).argsort()]

    def topk(self, query: Encoded, k: int) -> tuple[Tensor, Tensor]:
        found = [part.topk(self.model.as_query(query), min(k, part.count)) for part in self.parts]
        classes, order = torch.cat([members[x] for members, (_, x) in zip(self.members, found, strict=True)], -1).sort()
        logits, places = best_of(torch.cat([x for x, _ in found], -1).gather(-1, order), k)
        return logits, classes.gather(-1, places)

    def explain(self, query: Encoded, classes: Tensor) -> tuple[Tensor, Tensor]:
        """For one class a query: its logit, and the row of the shot that weighs most; of equal weights, the nearest."""
        logits, heaviest = torch.empty(len(classes), device=classes.device), torch.empty_like(classes)
        for g, (part, rows) in enumerate(zip(self.parts, self.rows, strict=True)):
            size = max(1, _NUMBERS_AT_ONCE // (rows.shape[1] * self.encoded[0][0].numel()))
            for some in filter(len, (self.group[classes] == g).nonzero()[:, 0].split(size)):
                places = self.place[classes[some]]
                chosen = part.select(places[:, None])
                asked: Any = map_query(functools.partial(rows_of, index=some[:, None]), self.model.as_query(query))
                logits[some], weights = chosen(asked).flatten().float(), chosen.attention(asked)[:, 0, 0]
                if query[0].dim() == 2:
                    gaps = (rows_of(self.encoded[0], rows[places]) - query[0][some, None]).square().sum(-1)
                    weights = -gaps.masked_fill(weights < weights.amax(-1, keepdim=True), torch.inf)
                heaviest[some] = rows[places, weights.argmax(-1)]
        return logits, heaviest
