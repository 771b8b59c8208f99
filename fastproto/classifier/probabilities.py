"""Turns logits into probabilities that are right about as often as they claim.

One temperature is not enough for many classes. A query that is only faintly like its class has small logits throughout,
and softmax then doubts it too much, while it trusts the others too far.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

_CLASSES_IN_SPREAD = 32
_GAP_POWERS = (1.0, 1.5, 2.0)
_SPREAD_POWERS = (1.0, 0.6, 0.3, 0.0)
_LEAST_MISTAKES = 20  # fewer cannot tell those powers apart
_HALVINGS = 10  # of the range in which the factor lies


class Softmax(NamedTuple):
    """A class's probability is in proportion to exp(−factor · (gap / spread)^gap_power · spread^spread_power).

    Its gap is how far its logit lies below the query's best, and the spread is the mean gap of the best classes.
    With both powers at 1, that is softmax with a temperature. No powers change the order of the classes.
    """

    factor: float
    gap_power: float = 1.0
    spread_power: float = 1.0

    def log_probabilities(self, logits: Tensor) -> Tensor:
        if self.gap_power == self.spread_power == 1:
            return (logits.double() * self.factor).log_softmax(-1)
        costs = _costs(*_gaps_and_spread(logits.double()), self.gap_power, self.spread_power)
        return (-self.factor * costs).log_softmax(-1)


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
