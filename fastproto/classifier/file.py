"""A saved `FewShotClassifier`: one safetensors file.

Its metadata, which is limited to 100 MB, holds only the format and its version. All else that is no tensor is JSON,
whose bytes are the tensor `state`. The tensor `classes` gives each example's place in the state's list of labels.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from fastproto.checkpoint import Checkpoint, CheckpointError
from fastproto.checkpoint.errors import reporting_damage
from fastproto.checkpoint.folder import storable, to_json
from fastproto.classifier import migrations
from fastproto.classifier.contents import Contents
from fastproto.classifier.decisions import Decisions
from fastproto.data.source import PathLike
from fastproto.data.writing import replacing
from fastproto.models.batches import tensors_of
from fastproto.scoring.resolving import ModelChoice, place

FORMAT = "fastproto-classifier"
VERSION = 5  # migrations.py lists the earlier ones


class SavedClassifier(NamedTuple):
    contents: Contents  # when it is read, its encodings are bare tensors in the order of their fields
    decisions: Decisions | None  # None if they were not yet made
    parameters: dict[str, Any]  # those of the classifier that the source does not tell
    column_names: np.ndarray | None = None


def write_classifier(path: PathLike, saved: SavedClassifier) -> None:
    contents = saved.contents
    description, weights = contents.source.describe()
    labels, classes = np.unique(contents.labels, return_inverse=True)
    state = {
        "source": description,
        "vocabulary": contents.source.vocabulary.words,
        "labels": labels.tolist(),
        "label_dtype": contents.labels.dtype.str,
        "texts": contents.texts,
        "descriptions": list(contents.descriptions.items()),
        "decisions": saved.decisions and dataclasses.asdict(saved.decisions),
        "parameters": saved.parameters,
        "column_names": None if saved.column_names is None else saved.column_names.tolist(),
    }
    tensors = storable({f"encoded.{i}": x for i, x in enumerate(tensors_of(contents.encoded))})
    tensors |= {f"weights.{name}": x for name, x in weights.items()}
    tensors["classes"] = torch.from_numpy(classes)
    tensors["state"] = torch.frombuffer(bytearray(to_json(state).encode()), dtype=torch.uint8)
    metadata = {"fastproto": to_json({"format": FORMAT, "format_version": VERSION})}
    with replacing(Path(path), "wb") as file:
        file.write(safetensors.torch.save(tensors, metadata))


def read_classifier(path: PathLike, choice: ModelChoice) -> SavedClassifier:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads((file.metadata() or {})["fastproto"])
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        found = metadata["format"], metadata["format_version"]
    except (KeyError, TypeError, ValueError, RecursionError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} is not a saved FewShotClassifier, or is damaged: {error}") from None
    if found not in [(FORMAT, version) for version in range(1, VERSION + 1)]:
        raise CheckpointError(
            f"{path} has the format {found}, and this fastproto reads up to version {VERSION}; upgrade"
        )
    with reporting_damage(path):
        state, tensors = migrations.migrated(metadata, tensors)
        description, words = state["source"], state["vocabulary"]
    weights = {name.removeprefix("weights."): x for name, x in tensors.items() if name.startswith("weights.")}
    source = Checkpoint.rebuild(path, description, weights, words, choice.encoder, choice.model)
    place(source.model, choice.device, choice.precision)
    with reporting_damage(path):
        count = sum(name.startswith("encoded.") for name in tensors)
        encoded = tuple(tensors[f"encoded.{i}"].to(source.model.encoder.device) for i in range(count))
        labels = np.array(state["labels"], dtype=state["label_dtype"])
        labels = labels[_checked_classes(tensors["classes"].numpy(), len(labels))]
        if {x.shape[:1] for x in encoded} != {labels.shape}:
            raise ValueError("its labels do not fit its examples")
        if state["texts"] is not None and len(state["texts"]) != len(labels):
            raise ValueError("its texts do not fit its examples")
        contents = Contents(source, encoded, labels, state["texts"], dict(state["descriptions"]))
        parameters = {name: state["parameters"][name] for name in ("model", "shortlist", "false_rejects")}
        column_names = state["column_names"] and np.array(state["column_names"], dtype=object)
        return SavedClassifier(contents, migrations.decisions_of(state, contents), parameters, column_names)


def _checked_classes(classes: np.ndarray, count: int) -> np.ndarray:
    if classes.dtype.kind != "i" or not ((classes >= 0) & (classes < count)).all():
        raise ValueError("its examples' classes do not fit its labels")
    return classes
