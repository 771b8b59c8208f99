"""Leave-one-out for the ridge head, which scores all folds from one factorisation."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastproto.devices import upload
from fastproto.models import Model, RidgeHead
from fastproto.models.batches import first_tensor
from fastproto.models.model import Encoded
from fastproto.models.search.topk import best_of
from fastproto.models.untrained import Untrained
from fastproto.scoring.class_rows import ClassRows
from fastproto.scoring.encoding import rows_of
from fastproto.scoring.support_set import SupportSet


class ScoredAlready(SupportSet):
    """Stands for a fold's support set. Each query is encoded as its logits."""

    def __init__(self, logits: Tensor) -> None:
        self.device = logits.device
        self.size = self.count = self.largest_k = logits.shape[1]

    def logits(self, query: Encoded) -> Tensor:
        return first_tensor(query)

    def topk(self, query: Encoded, k: int) -> tuple[Tensor, Tensor]:
        return best_of(self.logits(query), k)

    def logits_for(self, query: Encoded, classes: Tensor) -> Tensor:
        return self.logits(query).gather(1, upload(classes, self.device).unsqueeze(1)).flatten()


def gains_by_one_factorisation(model: Model, count: int, kept: Sequence[Tensor]) -> bool:
    """For folds that each keep these of `count` rows. Factorising costs the cube of the rows."""
    if not isinstance(model, Untrained) or type(model.head) is not RidgeHead:
        return False
    if sum(len(rows) ** 3 for rows in kept) <= count**3:
        return False
    times_kept = torch.cat(list(kept)).bincount(minlength=count)
    return int(times_kept.min()) >= len(kept) - 1


def logits_of_folds(
    model: Model, encoded: Encoded, classes: Tensor, kept: Sequence[Tensor], held_out: Sequence[Tensor]
) -> Iterator[Tensor]:
    """For each fold, the logits that its `held_out` rows get from its `kept` ones."""
    assert isinstance(model.head, RidgeHead)
    # Rows and classes go in the order that a support set gives them, so that the head can use its solution again.
    groups = ClassRows(torch.arange(len(classes)), classes).groups
    order = torch.cat([group.rows[group.mask] for group in groups])
    place_of_row = order.argsort()
    place_of_class = torch.cat([group.classes for group in groups]).argsort()
    everything = torch.ones(len(classes), dtype=torch.bool)
    left_out = [everything.index_fill(0, place_of_row[rows], False).nonzero().flatten() for rows in kept]
    vectors = model.vectors_in(rows_of(encoded, order))
    found = model.head.leave_out(vectors, place_of_class[classes[order]], left_out)
    for logits, places, rows in zip(found, left_out, held_out, strict=True):
        asked = torch.searchsorted(places, place_of_row[rows])
        yield logits[upload(asked, logits.device)][:, upload(place_of_class, logits.device)]
