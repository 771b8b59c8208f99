"""Turns the description of a model, as any release stored it in a checkpoint or a classifier, into today's.

Format 1 knew only the CNN, and did not describe it apart from the model. Formats 1 and 2 lack the model's structure.
A pretrained encoder gained settings within format 3, so a description is known by its keys and not by its number.
"""

from typing import Any

import torch

from fastproto.checkpoint.structure import Structure, class_name, structure_of
from fastproto.models import MODELS
from fastproto.models.encoders.base import ENCODERS
from fastproto.models.registry import CNN_SETTINGS

_PRETRAINED_BEFORE_ITS_SETTINGS = {"revision": None, "whole_pipeline": False, "pooling": "own"}


def migrated_description(stored: dict[str, Any]) -> dict[str, Any]:
    """Today's description comes back as it is."""
    description: dict[str, Any] = {"built_with": None, **stored}
    if "encoder" not in stored:
        description["encoder"] = {"kind": "cnn", **{name: stored["settings"][name] for name in CNN_SETTINGS}}
    if description["encoder"]["kind"] == "pretrained":
        description["encoder"] = _PRETRAINED_BEFORE_ITS_SETTINGS | description["encoder"]
    if "structure" not in stored:
        description["built_with"] = stored["settings"]
        description["structure"] = _classes_of(description)
    return description


def _classes_of(description: dict[str, Any]) -> Structure:
    """Those formats held only fastproto's own models, whose modules follow from the name and the ablations."""
    encoder = {"class": class_name(ENCODERS[description["encoder"]["kind"]])}
    if description["model"] is None:
        return {"": encoder}
    kind: Any = MODELS[description["model"]]
    with torch.device("meta"):
        model = kind(1, **{name: description["settings"][name] for name in kind.ablations})
    return {path: {"class": module["class"]} for path, module in structure_of(model).items()} | {"encoder": encoder}
