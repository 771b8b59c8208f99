"""A saved `FewShotClassifier`: one safetensors file, with all that is no tensor as JSON in its metadata."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
from torch import Tensor, nn

from fastproto.data.text import PathLike
from fastproto.data.writing import replacing
from fastproto.episodes.checkpoint import Checkpoint, CheckpointError
from fastproto.episodes.checkpoint.errors import reporting_damage
from fastproto.episodes.checkpoint.folder import storable, to_json
from fastproto.models.registry import Blueprint

FORMAT = "fastproto-classifier"
VERSION = 2  # version 1 did not record the model's structure


class SavedClassifier(NamedTuple):
    source: Checkpoint
    encoded: list[Tensor]  # the examples' encodings, in the order of their fields
    labels: np.ndarray
    parameters: dict[str, Any]  # those of the classifier that the source does not tell


def write_classifier(path: PathLike, saved: SavedClassifier) -> None:
    description, weights = saved.source.describe()
    state = {
        "format": FORMAT,
        "format_version": VERSION,
        "source": description,
        "vocabulary": saved.source.vocabulary.words,
        "labels": saved.labels.tolist(),
        "label_dtype": saved.labels.dtype.str,
        "parameters": saved.parameters,
    }
    tensors = storable({f"encoded.{i}": x for i, x in enumerate(saved.encoded)})
    tensors |= {f"weights.{name}": x for name, x in weights.items()}
    with replacing(Path(path), "wb") as file:
        file.write(safetensors.torch.save(tensors, {"fastproto": to_json(state)}))


def read_classifier(path: PathLike, encoder: str | nn.Module | None, model: Blueprint) -> SavedClassifier:
    try:
        with safetensors.safe_open(path, "pt") as file:
            state = json.loads((file.metadata() or {})["fastproto"])
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        found = state["format"], state["format_version"]
        description = state["source"]
    except (KeyError, TypeError, ValueError, RecursionError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} is not a saved FewShotClassifier, or is damaged: {error}") from None
    if found not in [(FORMAT, version) for version in range(1, VERSION + 1)]:
        raise CheckpointError(
            f"{path} has the format {found}, and this fastproto reads up to version {VERSION}; upgrade"
        )
    weights = {name.removeprefix("weights."): x for name, x in tensors.items() if name.startswith("weights.")}
    source = Checkpoint.rebuild(path, description, weights, state.get("vocabulary"), encoder, model)
    with reporting_damage(path):
        encoded = [tensors[f"encoded.{i}"] for i in range(len(tensors) - len(weights))]
        labels = np.array(state["labels"], dtype=state["label_dtype"])
        if {x.shape[:1] for x in encoded} != {labels.shape}:
            raise ValueError("its labels do not fit its examples")
        parameters = {name: state["parameters"][name] for name in ("model", "shortlist")}
    return SavedClassifier(source, encoded, labels, parameters)
