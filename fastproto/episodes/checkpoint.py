"""A trained model on disk: a folder of JSON and safetensors files. It names a pretrained encoder, and holds all else.

`checkpoint.json` names the other files, whose names hold their checksums. It is replaced last and in one step, so
the folder holds the old checkpoint or the new one, whenever a write stops.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fastproto.data import Vocabulary
from fastproto.data.text import PathLike
from fastproto.data.writing import draft_of, replacing
from fastproto.models import MODELS, Model, PretrainedEncoder, VectorEncoder
from fastproto.models.untrained import Untrained

FORMAT, VERSION = "fastproto-checkpoint", 2  # a model on the CNN needs nothing of version 2, and is written as 1
MANIFEST = "checkpoint.json"
_PART = re.compile(r"(weights|state)-[0-9a-f]{16}\.safetensors|vocabulary-[0-9a-f]{16}\.json")
_DRAFT = re.compile(rf"\.({_PART.pattern}|checkpoint\.json)\.[0-9a-f]{{8}}\.partial")  # left by a killed process
_DAMAGE = (KeyError, TypeError, ValueError, OverflowError, RuntimeError, safetensors.SafetensorError)
Tensors = dict[str, torch.Tensor]


class CheckpointError(ValueError):
    """A folder holds no checkpoint that this version can read."""


@dataclass
class Checkpoint:
    model: Model
    vocabulary: Vocabulary
    training: dict[str, Any] = field(default_factory=dict)  # how it was trained, and on which classes

    def save(
        self, folder: PathLike, overwrite: bool = False, *, state: Tensors | None = None, weights: Tensors | None = None
    ) -> None:
        """Writes atomically. Files in the folder that are no part of a checkpoint stay as they are.

        An unfinished run adds the `state` that it would resume from, and may store other `weights` than the model's.
        """
        folder = Path(folder)
        check_destination(folder, overwrite)
        if folder.is_dir():
            return self._write(folder, state, weights)
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = draft_of(folder)
        draft.mkdir()
        try:
            self._write(draft, state, weights)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _write(self, folder: Path, state: Tensors | None, weights: Tensors | None) -> None:
        description, own = self.describe()
        files = {}
        for part, suffix, content in [
            ("weights", "safetensors", safetensors.torch.save(weights or own)),
            ("vocabulary", "json", json.dumps(self.vocabulary.words).encode()),
            *([] if state is None else [("state", "safetensors", safetensors.torch.save(state))]),
        ]:
            files[part] = f"{part}-{_checksum(content)}.{suffix}"
            with replacing(folder / files[part], "wb") as file:
                file.write(content)
        manifest = {
            "format": FORMAT,
            "format_version": VERSION if description.keys() & {"encoder", "head"} else 1,
            "files": files,
            **description,
        }
        with replacing(folder / MANIFEST, "wb") as file:
            file.write(json.dumps(manifest, indent=2).encode() + b"\n")
        for path in folder.iterdir():
            if _DRAFT.fullmatch(path.name) or (_PART.fullmatch(path.name) and path.name not in files.values()):
                path.unlink()

    def describe(self) -> tuple[dict[str, Any], Tensors]:
        """What `rebuild` needs: plain data, and the weights."""
        description: dict[str, Any] = {}
        model: Model | None = self.model
        if isinstance(model, Untrained):
            description["head"], model = None if model.is_open else model.name, model.source
        if self.model.encoder.kind != "cnn":
            description["encoder"] = {"kind": self.model.encoder.kind, **self.model.encoder.settings}
        description |= {"model": model and model.name, "settings": model and model.settings, "training": self.training}
        weights = {} if model is None else model.state_dict()
        return description, storable(weights)

    @classmethod
    def rebuild(
        cls,
        where: PathLike,
        description: dict[str, Any],
        weights: Tensors,
        words: Any,
        encoder: str | None,
    ) -> "Checkpoint":
        with reading(where):
            stored = dict(description.get("encoder", {"kind": "cnn"}))
            kind = stored.pop("kind")
            build: Any = {"cnn": None, "vectors": VectorEncoder, "pretrained": PretrainedEncoder}[kind]
        if encoder is not None and kind != "pretrained":
            raise ValueError(f"{where} was not made with a pretrained encoder, so --encoder does not apply")
        # A pretrained encoder that is missing or has changed says so itself, and is no damage.
        with reading(where, (TypeError,) if kind == "pretrained" else _DAMAGE):
            given: list[Any] = [] if build is None else [build(**stored | ({"name": encoder} if encoder else {}))]
        with reading(where):
            vocabulary = Vocabulary(words)
            if description["model"] is None:
                (model,), _ = given, description["head"]
            else:
                with torch.device("meta"):  # nothing is allocated on the settings' word alone
                    model = MODELS[description["model"]](*given, **description["settings"])
                model.load_state_dict({name: x.clone() for name, x in weights.items()}, assign=True)
                if not given and len(vocabulary) != model.settings["vocabulary_size"]:
                    raise ValueError("the vocabulary does not fit the weights")
            model = Untrained(model, description["head"]) if "head" in description else model
            return cls(model.eval(), vocabulary, dict(description["training"]))

    @classmethod
    def load(cls, folder: PathLike, encoder: str | None = None) -> "Checkpoint":
        """The model comes on the CPU, in evaluation mode. `encoder` says where its pretrained encoder has moved to."""
        folder = Path(folder)
        manifest = _read_manifest(folder)
        with reading(folder):
            words = json.loads(_read_part(folder, manifest["files"]["vocabulary"]))
            weights = safetensors.torch.load(_read_part(folder, manifest["files"]["weights"]))
        return cls.rebuild(folder, manifest, weights, words, encoder)


def storable(tensors: Tensors) -> Tensors:
    """Dense copies on the CPU: safetensors refuses tensors that share memory."""
    return {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}


def read_state(folder: Path) -> Tensors | None:
    """What an unfinished run would resume from."""
    manifest = _read_manifest(folder)
    with reading(folder):
        name = manifest["files"].get("state")
        return None if name is None else safetensors.torch.load(_read_part(folder, name))


@contextmanager
def reading(where: PathLike, errors: tuple[type[Exception], ...] = _DAMAGE) -> Iterator[None]:
    try:
        yield
    except errors as error:
        detail = f"unknown or missing {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise CheckpointError(f"the checkpoint {where} is damaged: {detail[:300]}") from None


def check_destination(folder: PathLike, overwrite: bool) -> None:
    """Raises now what saving would raise after a night's training."""
    folder = Path(folder)
    if (folder / MANIFEST).exists() and not overwrite:
        raise FileExistsError(
            f"{folder} already holds a checkpoint; --overwrite (overwrite=True) replaces it, and --resume continues it"
        )
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise NotADirectoryError(f"cannot write a checkpoint to {folder}: {existing} is not a folder")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise OSError(f"cannot write a checkpoint to {folder}: {error.strerror}") from None


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise CheckpointError(f"{folder} is not a checkpoint: {problem}")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"the checkpoint {folder} is damaged: {MANIFEST} is not valid JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CheckpointError(f"{folder} is not a checkpoint: its {MANIFEST} was not written by fastproto")
    if manifest.get("format_version") not in (1, VERSION):
        raise CheckpointError(
            f"the checkpoint {folder} has format version {manifest.get('format_version')!r}, and this fastproto "
            f"reads up to version {VERSION}; upgrade fastproto"
        )
    return manifest


def _read_part(folder: Path, name: str) -> bytes:
    if not _PART.fullmatch(name) or not (folder / name).is_file():
        raise ValueError(f"{name!r} is missing")
    content = (folder / name).read_bytes()
    if _checksum(content) not in name:
        raise ValueError(f"{name} was cut short or changed")
    return content
