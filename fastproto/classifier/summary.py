"""What `fastproto fit` prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastproto.arguments import argument
from fastproto.classifier.prepared import PreparedClassifier
from fastproto.classifier.rejection import Aims, rejection_for
from fastproto.data.text import printable
from fastproto.models.encoders.language import MULTILINGUAL_ENCODER
from fastproto.scoring.intervals import format_interval, wilson_interval

_SHOWN = 5
_ORIGINS = {
    "examples": "by leave-one-out",
    "tuning": "that sat out the first half of fine-tuning",
    "given": "that were given for calibration",
}


def _interval(accuracy: float, count: int) -> list[float]:
    return list(wilson_interval(round(accuracy * count), count))


def _recall(weak: dict[str, Any]) -> str:
    """Format 4 stored no count, and without one a recall says too little."""
    if "count" not in weak:
        return ""
    low, high = _interval(weak["recall"], weak["count"])
    return f"recall {weak['recall']:.0%} of {weak['count']}, {format_interval(low, high, 0)}; "


@dataclass(frozen=True)
class Summary:
    examples: int
    classes: int
    described: int  # the classes that have a description
    zero_shot: Sequence[Any]  # the labels of those that have nothing else
    encoder: str
    finetuned: bool
    head: str
    uses_names: bool
    held_out: int  # examples
    held_out_from: str  # "examples", "tuning" or "given"; or "outdated", if the figures are withheld after a change
    held_out_accuracy: float | None
    held_out_interval: Sequence[float] | None  # the ends of its 95% interval
    weakest: Sequence[dict[str, Any]]
    false_rejects: float | None
    reject_below: float | None  # the score
    target_accuracy: float | None
    least_probability: float | None  # of an answer that is not rejected
    answered: float | None  # the share of the queries of its classes that both thresholds let through
    unlabelled: int  # distinct rows
    uses_unlabelled: bool

    @classmethod
    def of(cls, prepared: PreparedClassifier, aims: Aims) -> "Summary":
        contents = prepared.contents
        decisions = prepared.decisions
        calibration = decisions.calibration
        encoder = contents.source.model.encoder
        with_examples = set(contents.labels.tolist())
        false_rejects, target_accuracy = aims
        rejection = rejection_for(calibration, aims)
        threshold = torch.tensor(rejection.least_logit, dtype=torch.float64)
        return cls(
            examples=len(contents.labels),
            classes=len(prepared.labels),
            described=len(contents.descriptions),
            zero_shot=[label for label in prepared.labels if label not in with_examples],
            encoder=encoder.display_name,
            finetuned=bool(encoder.pretrained_parameters()),
            head=decisions.head,
            uses_names=decisions.uses_names,
            held_out=calibration.count,
            held_out_from=decisions.origin,
            held_out_accuracy=calibration.accuracy,
            held_out_interval=_interval(calibration.accuracy or 0, calibration.count) if calibration.count else None,
            weakest=[row for row in calibration.weakest if {row["label"], row["taken_for"]} <= with_examples],
            false_rejects=false_rejects or None,
            reject_below=round(float(calibration.scale.scores(threshold)), 4) if false_rejects else None,
            target_accuracy=target_accuracy or None,
            least_probability=round(rejection.least_probability, 4) if target_accuracy else None,
            answered=None if decisions.origin == "outdated" else rejection.answered,
            unlabelled=len(contents.pool.digests) if contents.pool else 0,
            uses_unlabelled=decisions.uses_pool,
        )

    def __str__(self) -> str:
        accuracy = "not known, since no class has an example to spare"
        if self.held_out_interval:
            low, high = self.held_out_interval
            accuracy = f"{self.held_out_accuracy:.1%} ({format_interval(low, high)}) "
            accuracy += f"on {self.held_out} held-out examples, {_ORIGINS[self.held_out_from]}"
        zero_shot = ", ".join(map(str, self.zero_shot[:_SHOWN])) + ", ..." * (len(self.zero_shot) > _SHOWN)
        rejecting = f"scores below {self.reject_below}, to lose {self.false_rejects or 0:.1%} of in-scope queries"
        routing = f"probabilities below {self.least_probability}, " if self.least_probability else "nothing as unsure, "
        if self.answered is None:
            routing += "as before the change; how many answers are right now is not known"
        else:
            routing += "so that " if self.least_probability else "since at least "
            routing += f"{self.target_accuracy:.1%} of the answers are right; "
            routing += f"{self.answered:.1%} of in-scope queries will be answered"
        pool = f", {self.unlabelled} unlabelled rows" * bool(self.unlabelled)
        if self.held_out_from == "outdated":
            accuracy = f"not known since the classifier changed; calibrate it on new labelled rows ({argument('val')})"
            rejecting = f"scores below {self.reject_below}, as before the change; what that loses now is not known"
        sections = {
            "data": [f"{self.examples} examples, {self.classes} classes, {self.described} descriptions{pool}"],
            "zero-shot": [f"{len(self.zero_shot)} classes have no example: {zero_shot}"] * bool(self.zero_shot),
            "chose": [
                f"the head {self.head} over {self.encoder}" + ", fine-tuned" * self.finetuned,
                *["that encoder reads many languages, and not only English"] * (self.encoder == MULTILINGUAL_ENCODER),
                "each class's name as one more example" if self.uses_names else "not to use the classes' names",
                *["not " * (not self.uses_unlabelled) + "to learn from the unlabelled rows"] * bool(self.unlabelled),
            ],
            "accuracy": [accuracy],
            "weakest": [f"{x['label']} ({_recall(x)}taken for {x['taken_for']})" for x in self.weakest],
            "rejects": [rejecting] * bool(self.false_rejects) + [routing] * bool(self.target_accuracy),
        }
        lines = [f"{'' if i else title:10}{text}" for title, texts in sections.items() for i, text in enumerate(texts)]
        return "\n".join(map(printable, lines))
