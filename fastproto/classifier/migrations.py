"""Turns the file of a classifier in any earlier format into today's.

1. The state is in the metadata, and has a label for each example.
2. The model's description has its structure. `fastproto.checkpoint.migrations` deals with that.
3. The state is a tensor, and the tensor `classes` gives each example's label. It has the names of the columns.
4. The state has texts, descriptions and a rate of false rejects, and the decisions if they had been made. `is_early`
   marks a file of formats 1 to 3 that was saved again.
5. The temperature is part of the softmax, and no longer of the scale. There are a checksum, each example's row and
   identity, the columns of the table, what the head has solved, and always the decisions. Texts are kept on request.
   Long texts are read whole. There may be a pool, a target accuracy, a record of fine-tuning and a bundled encoder.
"""

import json
from typing import Any

import numpy as np
import torch

from fastproto.checkpoint.folder import Tensors
from fastproto.classifier.calibration import Calibration, calibration_of, sample_for_scale
from fastproto.classifier.contents import Contents, Tuning, shots_of
from fastproto.classifier.decisions import Decisions
from fastproto.classifier.prepared import PreparedClassifier
from fastproto.models.untrained import Untrained, has_undecided_head
from fastproto.scoring.head_selection import choose_head
from fastproto.scoring.held_out import MOST_HELD_OUT, score_folds

State = dict[str, Any]


def migrated(metadata: State, tensors: Tensors) -> tuple[State, Tensors]:
    """The state and the tensors as today's format has them. `decisions_of` completes that once the model is built."""
    version = metadata["format_version"]
    state = metadata if version < 3 else json.loads(tensors["state"].numpy().tobytes())
    if version < 3:
        labels, classes = np.unique(state["labels"], return_inverse=True)
        state = state | {"labels": labels.tolist(), "column_names": None}
        tensors = tensors | {"classes": torch.from_numpy(classes)}
    if version < 4:
        state |= {"texts": None, "descriptions": [], "decisions": None, "is_early": True}
        state["parameters"]["false_rejects"] = None
    if version < 5:
        count = len(tensors["classes"])
        state |= {"columns": {}, "rows_given": count, "reads_whole": False}
        state["parameters"]["keep_texts"] = False  # of examples that are added; the file's own texts stay
        tensors = tensors | {"rows": torch.arange(1, count + 1)}
    if version < 5 and state["decisions"]:
        calibration = state["decisions"]["calibration"]
        centre, slope, temperature, _ = calibration["scale"]
        calibration |= {"scale": [centre, slope], "softmax": calibration.get("softmax") or [temperature]}
    state["parameters"] = {"target_accuracy": None, "bundle": False} | state["parameters"]
    return {"tuning": None, "bundle": None} | state, tensors


def tuning_of(contents: Contents, decisions: Decisions | None) -> Tuning | None:
    """A file without that record does not tell which examples were added later, so all count as learnt."""
    if not contents.is_tuned or decisions is None or decisions.origin == "examples":
        return None
    return Tuning(contents.known_identities.loose, decisions.calibration.without_figures())


def decisions_of(state: State, contents: Contents) -> Decisions | None:
    """The stored ones. Where an old file has none, and today's would differ, they are made as they were then."""
    model = contents.source.model
    if state["decisions"]:
        return Decisions.from_json(state["decisions"])
    if "is_early" not in state or not isinstance(model, Untrained):
        return None
    if state["is_early"]:
        return _early_decisions(model, contents)
    prepared = PreparedClassifier(contents, None, None, most_for_ridge=8000)
    if prepared.held_out is None:
        return prepared.decisions
    # In format 4 the scale came from all held-out examples, however many the classes.
    return Decisions(prepared.model.name, prepared.uses_names, calibration_of(prepared.held_out, prepared.labels))


def _early_decisions(model: Untrained, contents: Contents) -> Decisions:
    """Before format 4 there were no names and no ridge, and probabilities had a single temperature."""
    shots = shots_of(contents, uses_names=False)
    if has_undecided_head(model):
        model = choose_head(model, [shots]).model
    held_out = score_folds(model, shots, shots.folds(MOST_HELD_OUT))
    calibration = Calibration.of_sample(sample_for_scale(model, shots))
    return Decisions(model.name, False, calibration.with_figures(held_out, contents.classes.tolist()))
