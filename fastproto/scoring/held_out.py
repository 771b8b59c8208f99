"""How a head scores examples that are not among its shots."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.models import Model
from fastproto.models.batches import select_rows, split_batch
from fastproto.models.model import Encoded
from fastproto.models.search.topk import best_of
from fastproto.scoring.encoding import refuse_nan
from fastproto.scoring.folds import Fold, folds
from fastproto.scoring.support_set import SupportSet

_RIVALS = 256  # the other classes add next to nothing to a softmax's denominator
_LOGITS_AT_ONCE = 1 << 20


class Shots(NamedTuple):
    """The rows that a head is prepared from: the examples, and after them the names and descriptions."""

    encoded: Encoded
    classes: Tensor  # from 0 to N − 1
    example_count: int
    hints: Sequence[str]  # the text of each further row


class HeldOut(NamedTuple):
    """The results of M examples."""

    truth: Tensor  # (M), the class of each
    true: Tensor  # (M), the logit of that class
    wrong: Tensor  # (M, k), the logits of the best other classes, best first
    rival: Tensor  # (M), the best other class

    @property
    def is_right(self) -> Tensor:
        best_wrong = self.wrong[:, 0]
        return (self.true > best_wrong) | ((self.true == best_wrong) & (self.truth < self.rival))

    @property
    def accuracy(self) -> float:
        return float(self.is_right.double().mean())


def joined(parts: Iterable[HeldOut]) -> HeldOut | None:
    fields = [torch.cat(field) for field in zip(*parts, strict=True)]
    return HeldOut(*fields) if fields else None


def logits_in_chunks(support: SupportSet, query: Encoded) -> Iterator[Tensor]:
    size = _LOGITS_AT_ONCE // max(support.count, len(support.rows) // 8)
    for chunk in split_batch(query, max(1, size)):
        logits = support.logits(chunk)
        refuse_nan(logits)
        yield logits


@torch.no_grad()
def score_queries(support: SupportSet, query: Encoded, truth: Tensor) -> Iterator[HeldOut]:
    for logits in logits_in_chunks(support, query):
        own, truth = truth.unsqueeze(1).tensor_split([len(logits)])
        truth = truth.flatten()
        wrong, rivals = best_of(logits.scatter(1, own, -torch.inf), min(_RIVALS, support.count))
        yield HeldOut(own.flatten(), logits.gather(1, own).flatten().double(), wrong.double(), rivals[:, 0])


@torch.no_grad()
def score_folds(model: Model, shots: Shots, splits: Iterable[Fold], shortlist: int | None = None) -> HeldOut | None:
    """The folds split the examples. Names and descriptions are shots in all of them."""
    hints = torch.arange(shots.example_count, len(shots.classes), device=shots.classes.device)
    parts: list[HeldOut] = []
    for fold in splits:
        kept = torch.cat([fold.kept, hints])
        support = SupportSet(model, shots.encoded, kept, shots.classes[kept], shortlist)
        parts += score_queries(support, select_rows(shots.encoded, fold.held_out), shots.classes[fold.held_out])
    return joined(parts)


def leave_out(model: Model, shots: Shots, shortlist: int | None = None) -> HeldOut | None:
    """Up to 4,000 examples, by leave-one-out. None if no class has one to spare."""
    enough = 100 if model.takes_shortlist else 4000  # a model that needs a shortlist is slow
    return score_folds(model, shots, folds(shots.classes[: shots.example_count], enough), shortlist)
