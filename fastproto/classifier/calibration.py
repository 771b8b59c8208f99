"""Puts logits on a scale, by what held-out support examples get."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.models import Model
from fastproto.models.batches import select_rows
from fastproto.models.model import Encoded
from fastproto.scoring.folds import Fold, folds
from fastproto.scoring.support_set import SupportSet

_CLASSES_TO_COMPARE = 8


class Scale(NamedTuple):
    """What logits mean for one support set."""

    centre: float  # the logit that scores 0.5: midway between the mean logits of the true class and the best wrong one
    slope: float  # of the logistic function that gives the scores
    sharpness: float  # the factor on the logits under which softmax fits the held-out examples best
    recall: float  # the share of those examples whose class was among the ones scored

    def scores(self, logits: Tensor) -> Tensor:
        return ((logits.double() - self.centre) * self.slope).sigmoid()

    def score(self, logit: float) -> float:
        return float(self.scores(torch.tensor(logit, dtype=torch.float64)))


class _HeldOut(NamedTuple):
    """The logits of M held-out examples."""

    true: Tensor  # (M), of each one's own class
    wrong: Tensor  # (M, k), of its best classes, with −inf for its own
    was_scored: Tensor  # (M), whether its own class was among those


def measure_scale(model: Model, encoded: Encoded, classes: Tensor, shortlist: int | None, enough: int) -> Scale:
    """An example's best wrong class stands for what a query outside all classes would get."""
    splits = list(folds(classes, enough))
    has_single_shots_only = not splits
    if has_single_shots_only:
        everything = torch.arange(len(classes), device=classes.device)
        splits = [Fold(everything, everything[:enough])]
    parts = [_score_fold(model, encoded, classes, shortlist, fold) for fold in splits]
    true, wrong, was_scored = (torch.cat(field).double() for field in zip(*parts, strict=True))

    scale = scale_of(true, wrong, has_single_shots_only)
    return scale if has_single_shots_only else scale._replace(recall=float(was_scored.mean()))


def scale_of(true: Tensor, wrong: Tensor, has_single_shots_only: bool = False) -> Scale:
    """From the logits of held-out examples: (M) for their own classes, and (M, k) for the best others."""
    best_wrong = wrong.amax(1)
    if not best_wrong.isfinite().all():  # there is only one class
        best_wrong = true - 4 * true.std(correction=0)
    if has_single_shots_only:  # a shot matches itself, which says nothing, so a match is taken to be one spread better
        true = best_wrong + best_wrong.std(correction=0) + 1e-3 * (true - best_wrong).abs()
    margin = true - best_wrong
    pooled_deviation = float((true.var(correction=0) + best_wrong.var(correction=0)) / 2) ** 0.5
    spread = max(pooled_deviation, 1e-3 * float(margin.abs().mean()), 1e-30)
    separation = min(max(float(margin.mean()) / spread, 0.5), 4)
    return Scale(
        centre=float((true + best_wrong).mean() / 2),
        slope=separation / spread,
        sharpness=_best_sharpness(true, wrong, spread),
        recall=math.nan,
    )


def _score_fold(model: Model, encoded: Encoded, classes: Tensor, shortlist: int | None, fold: Fold) -> _HeldOut:
    support = SupportSet(model, encoded, fold.kept, classes[fold.kept], shortlist)
    query = select_rows(encoded, fold.held_out)
    truth = classes[fold.held_out]
    logits, found = support.topk(query, support.largest_k if shortlist else min(_CLASSES_TO_COMPARE, support.count))
    is_true = found == truth.unsqueeze(1)
    true_logits = support.logits_for(query, truth)
    return _HeldOut(true_logits, logits.masked_fill(is_true, -math.inf), is_true.any(1))


def _best_sharpness(true: Tensor, wrong: Tensor, spread: float) -> float:
    """The factor with the least cross-entropy. Large ones pay a penalty, since a few examples prove little."""
    factors = 2 ** torch.arange(-4, 4.1, 0.25, dtype=torch.float64, device=true.device) / spread
    gaps = torch.cat([true.unsqueeze(1), wrong], 1) - true.unsqueeze(1)
    losses = torch.stack([(factor * gaps).logsumexp(-1).sum() for factor in factors]) + factors * spread
    return float(factors[losses.argmin()])
