"""What fitting a classifier decides from held-out examples: the head, the scale of its logits, and when to reject."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastproto.arguments import argument
from fastproto.classifier.calibration import Scale, scale_of
from fastproto.classifier.probabilities import Softmax, fit_softmax
from fastproto.models.untrained import CANDIDATES, Untrained
from fastproto.scoring.held_out import HeldOut, Shots, leave_out

MOST_SHOTS_FOR_RIDGE = 8000  # padding at most doubles them
# On vectors of unit length, another head must beat the ridge by this much. A smaller lead is mostly luck, and the ridge
# is the best at telling queries of no class, and at classes with few examples.
_RIDGES_HEAD_START = 0.02
_QUANTILES = 4000
_WEAKEST = 5


@dataclass(frozen=True)
class Calibration:
    """What held-out examples showed. With none, the scale is a guess."""

    scale: Scale
    count: int = 0
    accuracy: float | None = None
    weakest: Sequence[dict[str, Any]] = ()  # each with its label, its recall, and the label that it is most taken for
    best_logits: Sequence[float] = ()  # of the examples, or of evenly spaced ones among them; ascending
    softmax: Softmax | None = None  # where there were enough examples to fit more than the scale's sharpness

    def log_probabilities(self, logits: Tensor) -> Tensor:
        return (self.softmax or Softmax(self.scale.sharpness)).log_probabilities(logits)

    def threshold(self, false_rejects: float | None) -> float:
        """A new query of a known class has a best logit below this with about that chance."""
        if not false_rejects:
            return -math.inf
        rank = math.floor(false_rejects * (len(self.best_logits) + 1))
        if rank == 0:
            needed = math.ceil(1 / false_rejects) - 1
            raise ValueError(
                f"{argument('false_rejects', false_rejects)} needs {needed} held-out examples, "
                f"and there are {len(self.best_logits)}; raise it, or calibrate on more labelled rows"
            )
        return self.best_logits[rank - 1]


@dataclass(frozen=True)
class Decisions:
    head: str
    uses_names: bool
    calibration: Calibration
    # Where the held-out examples came from: "examples", by leave-one-out; "tuning", which left them out at first; or
    # "given". Only the first can be had again, so the others outlast a change of the examples.
    origin: str = "examples"

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Decisions":
        calibration = fields["calibration"] | {"scale": Scale(*map(float, fields["calibration"]["scale"]))}
        calibration["best_logits"] = list(map(float, calibration["best_logits"]))
        if calibration.get("softmax") is not None:
            calibration["softmax"] = Softmax(*map(float, calibration["softmax"]))
        return cls(fields["head"], fields["uses_names"], Calibration(**calibration), fields["origin"])


def choose_among_all_heads(model: Untrained, shots: Shots) -> tuple[Untrained, HeldOut | None]:
    """The head that gets most held-out examples right, and its results."""
    may_use_ridge = len(shots.classes) <= MOST_SHOTS_FOR_RIDGE
    names = [*CANDIDATES, *["ridge"] * may_use_ridge]
    results = {name: leave_out(model.with_head(name), shots) for name in names}
    merits = {name: 0.0 if held_out is None else held_out.accuracy for name, held_out in results.items()}
    if may_use_ridge and _have_unit_length(model.vectors_in(shots.encoded)):
        merits["ridge"] += _RIDGES_HEAD_START
    best = max(merits, key=merits.__getitem__)
    return model.with_head(best), results[best]


def _have_unit_length(vectors: Tensor) -> bool:
    return bool(((vectors.float().norm(dim=-1) - 1).abs() < 0.01).all())


def calibration_of(held_out: HeldOut, labels: Sequence[Any], scale: Scale | None = None) -> Calibration:
    """By default the scale and the probabilities are fitted too."""
    best_logits = torch.maximum(held_out.true, held_out.wrong[:, 0]).sort().values
    if len(best_logits) > _QUANTILES:
        best_logits = best_logits[torch.arange(1, _QUANTILES + 1) * (len(best_logits) + 1) // (_QUANTILES + 1) - 1]
    softmax = None
    if scale is None:
        was_scored = held_out.true.isfinite()  # a shortlist may have missed the class
        true, wrong = held_out.true[was_scored], held_out.wrong[was_scored]
        scale = scale_of(true, wrong)._replace(recall=float(was_scored.double().mean()))
        softmax = fit_softmax(true, wrong)
    weakest = _weakest(held_out, labels)
    return Calibration(scale, len(held_out.true), held_out.accuracy, weakest, best_logits.tolist(), softmax)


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
            weakest.append({"label": labels[number], "recall": recall, "taken_for": labels[commonest_rival]})
    return weakest
