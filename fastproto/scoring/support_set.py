"""A support set from flat rows, whose classes may differ greatly in size."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastproto.devices import chunk_size, upload
from fastproto.models import Model
from fastproto.models.batches import first_tensor, map_tensors, split_batch
from fastproto.models.heads.base import ClassGroup
from fastproto.models.model import Encoded
from fastproto.models.search.topk import best_of
from fastproto.ops.weighted_sqdist import weighted_sqdist
from fastproto.scoring.class_rows import ClassRows, Part
from fastproto.scoring.encoding import rows_of

_NUMBERS_AT_ONCE = 1 << 22
_LOGITS_AT_ONCE = 1 << 20


class SupportSet:
    """Classes of about one size are prepared together, if the model allows it.

    Row and class numbers are given on the CPU. Results stay on the device of `encoded`.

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
        self.device = first_tensor(encoded).device
        self.size = len(rows)
        self.count = int(classes.max()) + 1
        self.largest_k = min(self.count, shortlist or self.count)
        # A shortlist is drawn from all classes at once.
        self.class_rows = ClassRows(rows, classes, is_grouped=model.takes_groups and shortlist is None)
        groups = self.class_rows.groups
        masks = [None if group.mask.all() else upload(group.mask, self.device) for group in groups]
        shots = [rows_of(encoded, group.rows) for group in groups]
        self.prepared = model.prepare_groups(list(map(ClassGroup, shots, masks)), shortlist)
        self.members = [upload(group.classes, self.device) for group in groups]

    def logits(self, query: Encoded) -> Tensor:
        logits = [prepared(self.model.as_query(query)) for prepared in self.prepared]
        return logits[0] if len(logits) == 1 else torch.cat(logits, -1)[:, torch.cat(self.members).argsort()]

    def logits_in_chunks(self, query: Encoded) -> Iterator[Tensor]:
        size = chunk_size(_LOGITS_AT_ONCE, self.device) // max(self.count, self.size // 8)
        return map(self.logits, split_batch(query, max(1, size)))

    def topk(self, query: Encoded, k: int) -> tuple[Tensor, Tensor]:
        if len(self.prepared) == 1:
            return self.prepared[0].topk(self.model.as_query(query), k)
        found_logits = []
        found_classes = []
        for prepared, members in zip(self.prepared, self.members, strict=True):
            logits, places = prepared.topk(self.model.as_query(query), min(k, len(members)))
            found_logits.append(logits)
            found_classes.append(members[places])
        classes, order = torch.cat(found_classes, -1).sort()  # so that the lowest class wins a tie
        logits, places = best_of(torch.cat(found_logits, -1).gather(-1, order), k)
        return logits, classes.gather(-1, places)

    def logits_for(self, query: Encoded, classes: Tensor) -> Tensor:
        """Each query's logit for its one class."""
        logits = torch.empty(len(classes), device=self.device)
        for part in self._parts(classes):
            logits[upload(part.queries, self.device)] = self._of_own_class("__call__", query, part).float()
        return logits

    def heaviest_shots(self, query: Encoded, classes: Tensor) -> Tensor:
        """For one class of each query, the row of the shot that weighs most. Of equal weights, the nearest wins."""
        heaviest = torch.empty_like(classes, device=self.device)
        for part in self._parts(classes):
            rows = upload(self.class_rows.rows_of(part), self.device)
            weights = self._of_own_class("attention", query, part)
            vectors = self.model.vectors_in(rows_of(query, part.queries))
            if vectors.dim() == 2:
                shots = self.model.vectors_in(rows_of(self.encoded, rows))
                distances = weighted_sqdist(vectors.view(len(shots), -1, vectors.shape[1]), shots).flatten(0, 1)
                weights = -distances.masked_fill(weights != weights.amax(-1, keepdim=True), torch.inf)
            found = rows.take_along_dim(weights.argmax(-1, keepdim=True), 1)
            heaviest[upload(part.queries, self.device)] = found.flatten()
        return heaviest

    def _parts(self, classes: Tensor) -> Iterator[Part]:
        """Pairs each query with its class, in parts of bounded memory."""
        first = first_tensor(self.encoded)
        for part in self.class_rows.parts(classes):
            prepared = self.prepared[part.group]
            K = self.class_rows.groups[part.group].rows.shape[1]
            shares_vectors = len(part.places) == 1 and first.dim() == 2
            numbers_a_query = K * (4 if shares_vectors else first[0].numel())
            if not prepared.can_select:
                numbers_a_query += prepared.count * max(K, prepared.numbers_per_pair)
            yield from part.split(max(1, _NUMBERS_AT_ONCE // numbers_a_query))

    def _of_own_class(self, method: str, query: Encoded, part: Part) -> Tensor:
        """What a method of `PreparedClasses` gives each query for its own class. If it can, it leaves out the rest."""
        prepared = self.prepared[part.group]
        asked = self.model.as_query(rows_of(query, part.queries))
        places = upload(part.places, self.device)
        if not prepared.can_select:
            return getattr(prepared, method)(asked)[torch.arange(len(part.queries), device=self.device), places]
        asked = map_tensors(lambda x: x.unflatten(0, (len(places), -1)), asked)
        return getattr(prepared.select(places[:, None]), method)(asked)[:, :, 0].flatten(0, 1)
