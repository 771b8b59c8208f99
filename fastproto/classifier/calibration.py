"""Turns logits into scores, probabilities and a threshold, by what held-out examples get."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto.arguments import argument
from fastproto.models import Model
from fastproto.scoring.folds import Fold
from fastproto.scoring.held_out import HeldOut, Shots, score_folds, search_classes

_CLASSES_IN_SAMPLE = 8
_CLASSES_IN_SPREAD = 32
_GAP_POWERS = (1.0, 1.5, 2.0)
_SPREAD_POWERS = (1.0, 0.6, 0.3, 0.0)
_LEAST_MISTAKES = 20  # fewer cannot tell those powers apart
_HALVINGS = 10  # of the range in which the factor lies
_QUANTILES = 4000
_WEAKEST = 5


class Scale(NamedTuple):
    """A score is a logistic function of the logit."""

    centre: float  # the logit that scores 0.5: midway between the mean logits of the true class and the best wrong one
    slope: float

    def scores(self, logits: Tensor) -> Tensor:
        return ((logits - self.centre) * self.slope).sigmoid()


class Softmax(NamedTuple):
    """A class's probability is in proportion to exp(−factor · (gap / spread)^gap_power · spread^spread_power).

    Its gap is how far its logit lies below the query's best, and the spread is the mean gap of the best classes.
    With both powers at 1, that is softmax with a temperature. No powers change the order of the classes.

    One temperature is not enough for many classes. A query that is only faintly like its class has small logits
    throughout, and softmax then doubts it too much, while it trusts the others too far.
    """

    factor: float
    gap_power: float = 1.0
    spread_power: float = 1.0

    def log_probabilities(self, logits: Tensor) -> Tensor:
        logits = logits.double() if logits.is_cpu else logits.float()  # some devices have no float64
        if self.gap_power == self.spread_power == 1:
            return (self.factor * (logits - logits.amax(-1, keepdim=True))).log_softmax(-1)
        costs = _costs(*_gaps_and_spread(logits), self.gap_power, self.spread_power)
        return (-self.factor * costs).log_softmax(-1)


@dataclass(frozen=True)
class Calibration:
    """What held-out examples showed. With none, the scale and the softmax are guesses."""

    scale: Scale
    softmax: Softmax
    count: int = 0
    accuracy: float | None = None
    weakest: Sequence[dict[str, Any]] = ()  # each has label, recall, count, and the label it is most taken_for
    best_logits: Sequence[float] = ()  # of the examples, or of evenly spaced ones among them; ascending
    answers: Sequence[Sequence[float]] = ()  # each example's best probability and logit, and 1 if right; surest first

    @functools.cached_property
    def answer_table(self) -> Tensor:
        return torch.tensor(self.answers, dtype=torch.float64).view(-1, 3)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Calibration":
        """The opposite of `dataclasses.asdict`."""
        numbers: dict[str, Any] = {
            "scale": Scale(*map(float, fields["scale"])),
            "softmax": Softmax(*map(float, fields["softmax"])),
            "best_logits": list(map(float, fields["best_logits"])),
            "answers": [[float(p), float(logit), float(right)] for p, logit, right in fields.get("answers", ())],
        }
        return cls(**fields | numbers)

    @classmethod
    def of_sample(cls, sample: HeldOut) -> "Calibration":
        """The scale and a single temperature, with no figures."""
        return cls(scale_of(sample), _best_temperature(sample))

    def with_figures(self, held_out: HeldOut | None, labels: Sequence[Any]) -> "Calibration":
        if held_out is None:
            return self
        count = len(held_out.true)
        logits = torch.cat([held_out.true.unsqueeze(1), held_out.wrong], 1)
        probabilities = self.softmax.log_probabilities(logits).amax(1).exp()
        answers = torch.stack([probabilities, logits.amax(1), held_out.is_right], 1)
        answers = answers[probabilities.argsort(descending=True, stable=True)]
        best_logits = logits.amax(1).sort().values
        if count > _QUANTILES:
            best_logits = best_logits[torch.arange(1, _QUANTILES + 1) * (count + 1) // (_QUANTILES + 1) - 1]
        figures = count, held_out.accuracy, _weakest(held_out, labels)
        return Calibration(self.scale, self.softmax, *figures, best_logits.tolist(), answers.tolist())

    def threshold(self, false_rejects: float | None) -> float:
        """A new query of a known class has a best logit below this with about that chance."""
        if not false_rejects:
            return -math.inf
        check_enough_held_out(false_rejects, len(self.best_logits))
        return self.best_logits[max(math.floor(false_rejects * (len(self.best_logits) + 1)) - 1, 0)]

    def without_figures(self) -> "Calibration":
        return Calibration(self.scale, self.softmax, best_logits=self.best_logits, answers=self.answers)


def held_out_needed(false_rejects: float | None) -> int:
    return math.ceil(1 / false_rejects) - 1 if false_rejects else 0


def check_enough_held_out(false_rejects: float | None, count: int) -> None:
    if count < held_out_needed(false_rejects):
        remedy = "raise it, or calibrate on more labelled rows" if count else "calibrate on further labelled rows"
        raise ValueError(
            f"{argument('false_rejects', false_rejects)} needs {held_out_needed(false_rejects)} held-out examples, "
            f"and there are {count}; {remedy}"
        )


def calibration_of(held_out: HeldOut, labels: Sequence[Any]) -> Calibration:
    """From examples that were scored against every class."""
    scored = HeldOut(*(field[held_out.was_found] for field in held_out))  # a shortlist may have missed the class
    softmax = fit_softmax(scored.true, scored.wrong) or _best_temperature(scored)
    return Calibration(scale_of(scored), softmax).with_figures(held_out, labels)


def sample_for_scale(model: Model, shots: Shots, shortlist: int | None = None) -> HeldOut:
    """Fewer held-out shots, with only their best classes. Names and descriptions are held out like the examples."""
    shots = shots._replace(hints=())
    most = 100 if model.takes_shortlist else 1000  # a model that needs a shortlist is slow
    splits = shots.folds(most)
    rows = torch.arange(len(shots.classes))
    search = functools.partial(search_classes, k=max(shortlist, 2) if shortlist else _CLASSES_IN_SAMPLE)
    sample = score_folds(model, shots, splits or [Fold(rows, rows[:most])], search, shortlist)
    assert sample is not None
    if splits:
        return sample
    # Each class has one shot. It matches itself, which says nothing, so a match is taken to be one spread better.
    best_wrong = _best_wrong(sample)
    return sample._replace(true=best_wrong + best_wrong.std(correction=0) + 1e-3 * (sample.true - best_wrong).abs())


def scale_of(held_out: HeldOut) -> Scale:
    """An example's best wrong class stands for what a query outside all classes would get."""
    best_wrong = _best_wrong(held_out)
    spread = _spread(held_out)
    separation = min(max(float((held_out.true - best_wrong).mean()) / spread, 0.5), 4)
    return Scale(centre=float((held_out.true + best_wrong).mean() / 2), slope=separation / spread)


def _best_wrong(held_out: HeldOut) -> Tensor:
    """If there is only one class, it is taken to lie four deviations below the true one."""
    best_wrong = held_out.wrong[:, 0]
    return best_wrong if best_wrong.isfinite().all() else held_out.true - 4 * held_out.true.std(correction=0)


def _spread(held_out: HeldOut) -> float:
    true, best_wrong = held_out.true, _best_wrong(held_out)
    pooled_deviation = float((true.var(correction=0) + best_wrong.var(correction=0)) / 2) ** 0.5
    return max(pooled_deviation, 1e-3 * float((true - best_wrong).abs().mean()), 1e-30)


def _best_temperature(held_out: HeldOut) -> Softmax:
    """The factor with the least cross-entropy. Large ones pay a penalty, since a few examples prove little."""
    spread = _spread(held_out)
    factors = 2 ** torch.arange(-4, 4.1, 0.25, dtype=torch.float64) / spread
    true = held_out.true.unsqueeze(1)
    gaps = torch.cat([true, held_out.wrong], 1) - true
    losses = torch.stack([(factor * gaps).logsumexp(-1).sum() for factor in factors]) + factors * spread
    return Softmax(float(factors[losses.argmin()]))


def _gaps_and_spread(logits: Tensor) -> tuple[Tensor, Tensor]:
    gaps = logits.amax(-1, keepdim=True) - logits
    smallest = gaps.topk(min(_CLASSES_IN_SPREAD, gaps.shape[-1]), largest=False).values
    spread = smallest.masked_fill(smallest.isinf(), torch.nan).nanmean(-1, keepdim=True)
    return gaps, spread.clamp(min=1e-30)


def _costs(gaps: Tensor, spread: Tensor, gap_power: float, spread_power: float) -> Tensor:
    return (gaps / spread) ** gap_power * spread**spread_power


def fit_softmax(true: Tensor, wrong: Tensor) -> Softmax | None:
    """The one with the least cross-entropy, or None where the examples show too little.

    `true` (M) holds the logits of held-out examples for their own classes, and `wrong` (M, k) the best others.
    """
    if (wrong.amax(1) > true).sum() < _LEAST_MISTAKES:
        return None
    gaps, spread = _gaps_and_spread(torch.cat([true.unsqueeze(1), wrong], 1).double())
    losses = {}
    for powers in itertools.product(_GAP_POWERS, _SPREAD_POWERS):
        costs = _costs(gaps, spread, *powers)
        factor = _best_factor(costs)
        losses[Softmax(factor, *powers)] = -float((-factor * costs).log_softmax(1)[:, 0].mean())
    return min(losses, key=losses.__getitem__)


def _best_factor(costs: Tensor) -> float:
    """By bisection: at the best factor, the expected cost equals that of the true class, which is in column 0."""
    unit = float(costs[costs.isfinite()].mean())
    costs = (costs / unit).float().clamp(max=1e30)
    low, high = -4.0, 12.0  # powers of two
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        expected = ((-(2**middle) * costs).softmax(1) * costs).sum()
        if expected > costs[:, 0].sum():
            low = middle
        else:
            high = middle
    return 2 ** ((low + high) / 2) / unit


def _weakest(held_out: HeldOut, labels: Sequence[Any]) -> list[dict[str, Any]]:
    asked = held_out.truth.bincount()
    missed = held_out.truth[~held_out.is_right].bincount(minlength=len(asked))
    rates = missed.double() / asked.clamp(min=1)
    weakest = []
    for number in rates.argsort(descending=True, stable=True)[:_WEAKEST].tolist():
        rivals = held_out.rival[(held_out.truth == number) & ~held_out.is_right]
        if len(rivals):
            recall = round(1 - float(rates[number]), 4)
            commonest_rival = int(rivals.bincount().argmax())
            figures = {"recall": recall, "count": int(asked[number])}
            weakest.append({"label": labels[number], **figures, "taken_for": labels[commonest_rival]})
    return weakest
