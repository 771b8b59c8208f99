"""How a model scores examples that are not among its shots."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.devices import upload
from fastproto.models import Model
from fastproto.models.model import Encoded
from fastproto.models.search.topk import best_of
from fastproto.scoring.encoding import refuse_nan, rows_of
from fastproto.scoring.folds import Fold, folds
from fastproto.scoring.ridge_folds import ScoredAlready, gains_by_one_factorisation, logits_of_folds
from fastproto.scoring.support_set import SupportSet

MOST_HELD_OUT = 4000
_RIVALS = 256  # the other classes add next to nothing to a softmax's denominator


class Shots(NamedTuple):
    """The rows that a head is prepared from: the examples, and after them the names and descriptions."""

    encoded: Encoded
    classes: Tensor  # from 0 to N − 1, on the CPU
    hints: Sequence[str] = ()  # the text of each row that is no example
    groups: Tensor | None = None  # for each row, the first of its copies; None if each stands alone
    keys: Tensor | None = None  # for each row, its digest, which orders it in the folds; None shuffles them

    @property
    def example_count(self) -> int:
        return len(self.classes) - len(self.hints)

    def folds(self, most: int) -> list[Fold]:
        """Leave-one-out for up to so many examples. There is no fold if no class has one to spare."""
        examples = slice(self.example_count)
        groups = None if self.groups is None else self.groups[examples]
        return list(folds(self.classes[examples], most, groups, self.keys))


class HeldOut(NamedTuple):
    """The results of M examples, on the CPU. The logits are float64."""

    truth: Tensor  # (M), the class of each
    true: Tensor  # (M), the logit of that class
    wrong: Tensor  # (M, k), the logits of the best other classes, best first
    rival: Tensor  # (M), the best other class
    was_found: Tensor  # (M), false where a search or a shortlist missed the example's class

    @property
    def is_right(self) -> Tensor:
        best_wrong = self.wrong[:, 0]
        return self.was_found & ((self.true > best_wrong) | ((self.true == best_wrong) & (self.truth < self.rival)))

    @property
    def accuracy(self) -> float:
        return float(self.is_right.double().mean())


Scorer = Callable[[SupportSet, Encoded, Tensor], HeldOut]  # takes queries and their classes


def joined(parts: Iterable[HeldOut]) -> HeldOut | None:
    fields = [torch.cat(field) for field in zip(*parts, strict=True)]
    return HeldOut(*fields) if fields else None


@torch.no_grad()
def score_all_classes(support: SupportSet, query: Encoded, truth: Tensor) -> HeldOut:
    remaining = upload(truth, support.device).unsqueeze(1)
    parts = []
    for logits in support.logits_in_chunks(query):
        own, remaining = remaining.tensor_split([len(logits)])
        wrong, rivals = best_of(logits.scatter(1, own, -torch.inf), min(_RIVALS, support.count))
        parts.append((logits.gather(1, own).flatten(), wrong, rivals[:, 0]))
    true, wrong, rival = (torch.cat(field).cpu() for field in zip(*parts, strict=True))
    refuse_nan(true, wrong)
    return HeldOut(truth, true.double(), wrong.double(), rival, true.isfinite())


@torch.no_grad()
def search_classes(support: SupportSet, query: Encoded, truth: Tensor, k: int = 1) -> HeldOut:
    """Finds only the k best classes, which is far quicker among many. With one, it tells only who is right."""
    logits, found = (x.cpu() for x in support.topk(query, min(k, support.largest_k)))
    refuse_nan(logits)
    is_true = found == truth.unsqueeze(1)
    was_found = is_true.any(1)
    true = logits.double().masked_fill(~is_true, -torch.inf).amax(1)
    if k > 1:
        true = true.where(was_found, support.logits_for(query, truth).cpu())
    wrong, places = best_of(logits.double().masked_fill(is_true, -torch.inf), logits.shape[1])
    return HeldOut(truth, true, wrong, found.gather(1, places)[:, 0], was_found)


@torch.no_grad()
def score_folds(
    model: Model, shots: Shots, splits: Sequence[Fold], score: Scorer = score_all_classes, shortlist: int | None = None
) -> HeldOut | None:
    """The folds split the examples. Names and descriptions are shots in all of them."""
    hints = torch.arange(shots.example_count, len(shots.classes))
    all_kept = [torch.cat([fold.kept, hints]) for fold in splits]
    if shortlist is None and gains_by_one_factorisation(model, len(shots.classes), all_kept):
        asked = [fold.held_out for fold in splits]
        found = zip(logits_of_folds(model, shots.encoded, shots.classes, all_kept, asked), asked, strict=True)
        return joined(score(ScoredAlready(logits), (logits,), shots.classes[rows]) for logits, rows in found)

    def score_fold(fold: Fold, kept: Tensor) -> HeldOut:
        support = SupportSet(model, shots.encoded, kept, shots.classes[kept], shortlist)
        return score(support, rows_of(shots.encoded, fold.held_out), shots.classes[fold.held_out])

    return joined(map(score_fold, splits, all_kept))
