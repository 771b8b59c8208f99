"""Which queries a classifier rejects: those like no class, and those whose class it is too unsure of."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.arguments import argument
from fastproto.classifier.calibration import Calibration, check_enough_held_out, held_out_needed

_SHORTFALL = 0.015  # below the target accuracy, that the held-out examples must rule out
_Z = 1.645  # with 95% confidence, on one side


class Aims(NamedTuple):
    """What the user asks of rejecting. None and 0 ask nothing."""

    false_rejects: float | None = None
    target_accuracy: float | None = None

    def checked(self) -> "Aims":
        for name, share in self._asdict().items():
            if share is not None and not 0 <= share < 1:
                raise ValueError(f"{argument(name)} must be a share, from 0 to below 1; got {share}")
        return self

    @property
    def least_held_out(self) -> int:
        """With fewer examples, not even a classifier that is always right could show that it meets them."""
        for_accuracy = math.ceil(_answers_needed(self.target_accuracy, torch.ones(()))) if self.target_accuracy else 0
        return max(held_out_needed(self.false_rejects), for_accuracy)


class Rejection(NamedTuple):
    least_logit: float = -math.inf
    least_probability: float = 0.0
    answered: float | None = None  # the share of the held-out examples, if there is a target accuracy

    def rejects(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        """By the figures of each query's best class."""
        return (logits < self.least_logit) | (probabilities < self.least_probability)


def rejection_for(calibration: Calibration, aims: Aims) -> Rejection:
    """Raises if the held-out examples are too few for the aims, or show that they cannot be met."""
    least_logit = calibration.threshold(aims.false_rejects)
    target = aims.target_accuracy
    if not target:
        return Rejection(least_logit)
    answers = calibration.answer_table
    check_enough_for(aims, len(answers))
    probabilities, _, are_right = answers[answers[:, 1] >= least_logit].T
    counts = torch.arange(1, len(are_right) + 1)
    accuracies = are_right.cumsum(0) / counts
    is_cut = torch.cat([probabilities.diff() != 0, torch.tensor([True])])  # no threshold parts equal probabilities
    is_on_target = is_cut & (accuracies >= target)
    if not is_on_target.any():
        raise ValueError(
            f"{argument('target_accuracy', target)} is out of reach: even the surest answers to the {len(answers)} "
            "held-out examples are right less often; lower it, or add examples"
        )
    shortages = (_answers_needed(target, accuracies) / counts).masked_fill(~is_on_target, math.inf)
    if shortages.min() > 1:
        raise _too_few_for(target, f"about {math.ceil(len(answers) * shortages.min())}", len(answers))
    count = int(counts[shortages <= 1].max())
    least_probability = float(probabilities[count - 1]) if count < len(counts) else 0.0
    return Rejection(least_logit, least_probability, count / len(answers))


def check_enough_for(aims: Aims, count: int) -> None:
    """`count` is the number of held-out examples."""
    check_enough_held_out(aims.false_rejects, count)
    if aims.target_accuracy and count < aims.least_held_out:
        raise _too_few_for(aims.target_accuracy, f"at least {aims.least_held_out}", count)


def _too_few_for(target: float, needed: str, count: int) -> ValueError:
    return ValueError(
        f"{argument('target_accuracy', target)} needs {needed} held-out examples, and there are {count}; lower it, "
        "or calibrate on that many further labelled rows"
    )


def _answers_needed(target: float, accuracies: Tensor) -> Tensor:
    """So many answers of each accuracy put the lower end of Wilson's interval within the shortfall of the target."""
    lowest = max(target - _SHORTFALL, target / 2)
    return _Z**2 * lowest * (1 - lowest) / (accuracies - lowest) ** 2
