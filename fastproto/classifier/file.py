"""A saved `FewShotClassifier`: one safetensors file.

Its metadata, which is limited to 100 MB, holds only the format and its version. All else that is no tensor is JSON,
whose bytes are the tensor `state`. The tensor `classes` gives each example's place in the state's list of labels.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import nn

from fastproto.checkpoint import Checkpoint, CheckpointError
from fastproto.checkpoint.errors import reporting_damage
from fastproto.checkpoint.folder import storable, to_json
from fastproto.classifier.contents import Contents
from fastproto.classifier.decisions import Decisions
from fastproto.data.source import PathLike
from fastproto.data.writing import replacing
from fastproto.models.batches import tensors_of
from fastproto.models.registry import Blueprint

FORMAT = "fastproto-classifier"
# Versions 1 and 2 have the state in the metadata, with a label for each example. 1 lacks the model's structure.
# Before version 4 there are no texts, descriptions or decisions.
VERSION = 4


class SavedClassifier(NamedTuple):
    contents: Contents  # when it is read, its encodings are bare tensors in the order of their fields
    decisions: Decisions | None  # None if they were not yet made
    is_early: bool  # as in `PreparedClassifier`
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
        "decisions": saved.decisions and saved.decisions.as_json(),
        "is_early": saved.is_early,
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


def read_classifier(path: PathLike, encoder: str | nn.Module | None, model: Blueprint) -> SavedClassifier:
    try:
        with safetensors.safe_open(path, "pt") as file:
            state = json.loads((file.metadata() or {})["fastproto"])
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        found = state["format"], state["format_version"]
    except (KeyError, TypeError, ValueError, RecursionError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} is not a saved FewShotClassifier, or is damaged: {error}") from None
    if found not in [(FORMAT, version) for version in range(1, VERSION + 1)]:
        raise CheckpointError(
            f"{path} has the format {found}, and this fastproto reads up to version {VERSION}; upgrade"
        )
    with reporting_damage(path):
        if state["format_version"] >= 3:
            state = json.loads(tensors["state"].numpy().tobytes())
        description = state["source"]
    weights = {name.removeprefix("weights."): x for name, x in tensors.items() if name.startswith("weights.")}
    source = Checkpoint.rebuild(path, description, weights, state.get("vocabulary"), encoder, model)
    with reporting_damage(path):
        encoded = [tensors[f"encoded.{i}"] for i in range(sum(name.startswith("encoded.") for name in tensors))]
        labels = np.array(state["labels"], dtype=state["label_dtype"])
        if "classes" in tensors:
            labels = labels[_checked_classes(tensors["classes"].numpy(), len(labels))]
        if {x.shape[:1] for x in encoded} != {labels.shape}:
            raise ValueError("its labels do not fit its examples")
        parameters = {name: state["parameters"][name] for name in ("model", "shortlist")}
        parameters["false_rejects"] = state["parameters"].get("false_rejects")
        names = state.get("column_names")
        texts = state.get("texts")
        if texts is not None and len(texts) != len(labels):
            raise ValueError("its texts do not fit its examples")
        contents = Contents(source, tuple(encoded), labels, texts, dict(state.get("descriptions", [])))
        decisions = Decisions.from_json(state["decisions"]) if state.get("decisions") else None
    is_early = state.get("is_early", True)
    return SavedClassifier(contents, decisions, is_early, parameters, names and np.array(names, dtype=object))


def _checked_classes(classes: np.ndarray, count: int) -> np.ndarray:
    if classes.dtype.kind != "i" or not ((classes >= 0) & (classes < count)).all():
        raise ValueError("its examples' classes do not fit its labels")
    return classes
