"""What fitting a classifier decides from held-out examples: the head, the scale of its logits, and when to reject."""

import math
from dataclasses import dataclass
from typing import Any

from fastproto.classifier.calibration import Calibration
from fastproto.models.untrained import Untrained
from fastproto.scoring.head_selection import EQUAL_CANDIDATES
from fastproto.scoring.held_out import HeldOut, Shots

MOST_SHOTS_FOR_RIDGE = 8000  # padding at most doubles them
# The ridge's cost is cubic. Beyond this it would be most of a fit's time, for a lead of a few tenths of a point.
MOST_SHOTS_TO_TRY_RIDGE = 3000
# On vectors of unit length, another head must beat the ridge by this much. A smaller lead is mostly luck, and the ridge
# is the best at telling queries of no class, and at classes with few examples.
_RIDGES_HEAD_START = 0.02


@dataclass(frozen=True)
class Decisions:
    head: str
    uses_names: bool
    calibration: Calibration
    # Where the held-out examples came from: "examples", by leave-one-out; "tuning", which left them out at first; or
    # "given". It is "outdated" if the examples have changed since, and leave-one-out could not calibrate again.
    origin: str = "examples"
    uses_pool: bool = False  # the head is then the ridge

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Decisions":
        """The opposite of `dataclasses.asdict`."""
        calibration = Calibration.from_json(fields["calibration"])
        return cls(fields["head"], fields["uses_names"], calibration, fields["origin"], fields.get("uses_pool", False))


def candidates_for(model: Untrained, shots: Shots, most_for_ridge: int) -> dict[str, float]:
    """The heads to choose among, each with its head start."""
    if len(shots.classes) > most_for_ridge:
        return EQUAL_CANDIDATES
    lengths = model.vectors_in(shots.encoded).float().norm(dim=-1)
    have_unit_length = bool(((lengths - 1).abs() < 0.01).all())
    return EQUAL_CANDIDATES | {"ridge": _RIDGES_HEAD_START * have_unit_length}


def is_clearly_worse(one: HeldOut, other: HeldOut) -> bool:
    """By a sign test at two standard deviations, on the same examples."""
    losses, wins = int((other.is_right & ~one.is_right).sum()), int((one.is_right & ~other.is_right).sum())
    return losses - wins > 2 * math.sqrt(losses + wins)
