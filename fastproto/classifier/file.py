"""A saved `FewShotClassifier`: one safetensors file.

Its metadata, which is limited to 100 MB, holds only the format, its version and a checksum of all tensors. All else
that is no tensor is JSON, whose bytes are the tensor `state`. For each example, the tensor `classes` gives its place
in the state's list of labels, `rows` its row, and `identities` its two digests. The unlabelled rows are in
`pool.*`, the digests of what was fine-tuned on in `tuned_on`, and the files of a bundled encoder in `bundle.*`.
"""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from fastproto.checkpoint import Checkpoint, CheckpointError
from fastproto.checkpoint.errors import reporting_damage
from fastproto.checkpoint.folder import Tensors, storable, to_json
from fastproto.classifier import bundle, migrations
from fastproto.classifier.calibration import Calibration
from fastproto.classifier.contents import Contents, Tuning
from fastproto.classifier.decisions import Decisions
from fastproto.classifier.labels import label_array
from fastproto.classifier.pool import Pool
from fastproto.data.formats.options import ColumnNames
from fastproto.data.source import PathLike
from fastproto.data.writing import replacing
from fastproto.models import Model
from fastproto.models.batches import tensors_of
from fastproto.scoring.identity import Identities
from fastproto.scoring.resolving import ModelChoice, place

FORMAT = "fastproto-classifier"
VERSION = 5  # migrations.py lists the earlier ones
PARAMETERS = ("shortlist", "false_rejects", "keep_texts", "target_accuracy", "bundle")  # stored as they are


class SavedClassifier(NamedTuple):
    contents: Contents  # when it is read, its encodings are bare tensors in the order of their fields
    decisions: Decisions | None  # None if an early file has none
    parameters: dict[str, Any]  # those of the classifier that the source does not tell
    solved: Tensors  # by the head, so that it need not be fitted again


def write_classifier(path: PathLike, saved: SavedClassifier) -> None:
    contents = saved.contents
    description, weights = contents.source.describe()
    packed = bundle.packed(contents.source.model, saved.parameters["bundle"])
    if packed:
        weights = {name: x for name, x in weights.items() if name not in packed.weights}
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
        "column_names": None if contents.feature_names is None else contents.feature_names.tolist(),
        "columns": contents.columns._asdict(),
        "rows_given": contents.rows_given,
        "reads_whole": contents.reads_whole,
        "tuning": contents.tuning and dataclasses.asdict(contents.tuning.calibration),
        "bundle": packed and packed.record,
    }
    tensors = storable({f"encoded.{i}": x for i, x in enumerate(tensors_of(contents.encoded))})
    tensors |= {f"weights.{name}": x for name, x in weights.items()}
    tensors["classes"] = torch.from_numpy(classes)
    tensors["rows"] = torch.tensor(contents.known_rows)
    tensors["identities"] = torch.from_numpy(np.stack(contents.known_identities))
    tensors |= storable({f"solved.{name}": x for name, x in saved.solved.items()})
    if contents.pool:
        tensors |= storable(
            {"pool.vectors": contents.pool.vectors, "pool.digests": torch.tensor(contents.pool.digests)}
        )
    if contents.tuning:
        tensors["tuned_on"] = torch.tensor(contents.tuning.digests)
    if packed:
        tensors |= {f"bundle.{name}": x for name, x in packed.files.items()}
    tensors["state"] = torch.frombuffer(bytearray(to_json(state).encode()), dtype=torch.uint8)
    metadata = {"fastproto": to_json({"format": FORMAT, "format_version": VERSION, "sha256": _checksum(tensors)})}
    with replacing(Path(path), "wb") as file:
        file.write(safetensors.torch.save(tensors, metadata))


def _checksum(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name, x in sorted(tensors.items()):
        digest.update(f"{name} {x.dtype} {tuple(x.shape)}".encode())
        if x.numel():
            digest.update(x.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _with_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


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
    has_checksum = "sha256" in metadata or metadata["format_version"] >= 5
    if has_checksum and metadata.get("sha256") != _checksum(tensors):
        raise CheckpointError(f"the classifier {path} is damaged: its content does not match its checksum")
    with reporting_damage(path):
        state, tensors = migrations.migrated(metadata, tensors)
        description, words = state["source"], state["vocabulary"]
    weights = _with_prefix(tensors, "weights.")
    encoder = choice.encoder
    if state["bundle"]:
        with reporting_damage(path):
            bundled, own_weights = bundle.unpacked(
                state["bundle"], _with_prefix(tensors, "bundle."), description["encoder"]
            )
        weights |= own_weights
        encoder = bundled if encoder is None and not isinstance(choice.model, Model) else encoder
    source = Checkpoint.rebuild(path, description, weights, words, encoder, choice.model)
    place(source.model, choice.device, choice.precision)
    with reporting_damage(path):
        count = sum(name.startswith("encoded.") for name in tensors)
        encoded = tuple(tensors[f"encoded.{i}"].to(source.model.encoder.device) for i in range(count))
        are_strings = np.dtype(state["label_dtype"]).kind in "UO" and state["labels"]
        labels = label_array(state["labels"]) if are_strings else np.array(state["labels"], dtype=state["label_dtype"])
        labels = labels[_checked_classes(tensors["classes"].numpy(), len(labels))]
        if {x.shape[:1] for x in encoded} != {labels.shape}:
            raise ValueError("its labels do not fit its examples")
        if state["texts"] is not None and len(state["texts"]) != len(labels):
            raise ValueError("its texts do not fit its examples")
        identities = Identities(*tensors["identities"].numpy()) if "identities" in tensors else None
        rows = tensors["rows"].numpy()
        if {x.shape for x in (rows, *(identities or ()))} != {labels.shape}:
            raise ValueError("its rows or identities do not fit its examples")
        contents = Contents(
            source,
            encoded,
            labels,
            state["texts"],
            dict(state["descriptions"]),
            identities,
            rows,
            rows_given=int(state["rows_given"]),
            columns=_columns_of(**state["columns"]),
            feature_names=state["column_names"] and np.array(state["column_names"], dtype=object),
            reads_whole=state["reads_whole"],
            pool=_pool_of(tensors),
        )
        parameters = {name: state["parameters"][name] for name in ("model", *PARAMETERS)}
        parameters["keep_texts"] |= contents.holds_tokens
        decisions = migrations.decisions_of(state, contents)
        if state["tuning"]:
            tuning: Tuning | None = Tuning(tensors["tuned_on"].numpy(), Calibration.from_json(state["tuning"]))
        else:
            tuning = migrations.tuning_of(contents, decisions)
        contents = dataclasses.replace(contents, tuning=tuning)
        return SavedClassifier(contents, decisions, parameters, _with_prefix(tensors, "solved."))


def _columns_of(text: Any = None, label: str | None = None, vector: str | None = None) -> ColumnNames:
    """JSON has made a list of several text columns."""
    return ColumnNames(tuple(text) if isinstance(text, list) else text, label, vector)


def _pool_of(tensors: Tensors) -> Pool | None:
    if "pool.vectors" not in tensors:
        return None
    pool = Pool(tensors["pool.vectors"], tensors["pool.digests"].numpy())
    if pool.vectors.shape != (*pool.digests.shape, tensors["encoded.0"].shape[-1]):
        raise ValueError("its unlabelled rows do not fit its examples")
    return pool


def _checked_classes(classes: np.ndarray, count: int) -> np.ndarray:
    if classes.dtype.kind != "i" or not ((classes >= 0) & (classes < count)).all():
        raise ValueError("its examples' classes do not fit its labels")
    return classes
