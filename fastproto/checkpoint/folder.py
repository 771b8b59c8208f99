"""The files of a checkpoint.

`checkpoint.json` names the other files, whose names hold their checksums. It is replaced last and in one step, so
the folder holds the old checkpoint or the new one, whenever a write stops.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from fastproto.arguments import argument
from fastproto.checkpoint.errors import CheckpointError, reporting_damage
from fastproto.checkpoint.migrations import migrated_description
from fastproto.data.drafts import draft_of
from fastproto.data.source import PathLike
from fastproto.data.writing import replacing

FORMAT = "fastproto-checkpoint"
VERSION = 3
MANIFEST = "checkpoint.json"
_PART = re.compile(r"(weights|state)-[0-9a-f]{16}\.safetensors|vocabulary-[0-9a-f]{16}\.json")
_DRAFT = re.compile(rf"\.({_PART.pattern}|checkpoint\.json)\.[0-9a-f]{{8}}\.partial")  # left by a killed process

Tensors = dict[str, torch.Tensor]


class Contents(NamedTuple):
    description: dict[str, Any]  # of the model, with the record of its training
    weights: Tensors
    words: list[str]
    state: Tensors | None = None  # what an unfinished run resumes from


def to_json(value: Any, indent: int | None = None) -> str:
    """NumPy's numbers are written as Python's."""

    def plain(x: Any) -> Any:
        if isinstance(x, np.generic):
            return x.item()
        raise TypeError(f"a checkpoint can record only numbers, strings, lists and dicts, and {x!r} is none of them")

    return json.dumps(value, indent=indent, default=plain)


def storable(tensors: Tensors) -> Tensors:
    """Dense copies on the CPU: safetensors refuses tensors that share memory."""
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"a checkpoint holds only tensors, and the model's {name} is a {type(x).__name__}")
    return {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}


def check_destination(folder: PathLike, overwrite: bool) -> None:
    """Raises now what saving would raise after a night's training."""
    folder = Path(folder)
    if (folder / MANIFEST).exists() and not overwrite:
        raise FileExistsError(
            f"{folder} already holds a checkpoint; {argument('overwrite', True)} replaces it, and "
            f"{argument('resume', True)} continues it"
        )
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise NotADirectoryError(f"cannot write a checkpoint to {folder}: {existing} is not a folder")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise OSError(f"cannot write a checkpoint to {folder}: {error.strerror}") from None


def write_folder(folder: Path, contents: Contents) -> None:
    """A new folder appears only when it is whole."""
    if folder.is_dir():
        return _write_files(folder, contents)
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(folder)
    draft.mkdir()
    try:
        _write_files(draft, contents)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_files(folder: Path, contents: Contents) -> None:
    like = folder / MANIFEST  # a part's name changes with its content, and its permissions must not

    def write_part(part: str, suffix: str, content: bytes) -> str:
        name = f"{part}-{_checksum(content)}.{suffix}"
        earlier = next(folder.glob(f"{part}-*.{suffix}"), like)
        with replacing(folder / name, "wb", earlier) as file:
            file.write(content)
        return name

    files = {
        "weights": write_part("weights", "safetensors", safetensors.torch.save(contents.weights)),
        "vocabulary": write_part("vocabulary", "json", json.dumps(contents.words).encode()),
    }
    if contents.state is not None:
        files["state"] = write_part("state", "safetensors", safetensors.torch.save(contents.state))
    manifest = {"format": FORMAT, "format_version": VERSION, "files": files, **contents.description}
    with replacing(folder / MANIFEST, "wb") as file:
        file.write(to_json(manifest, indent=2).encode() + b"\n")
    for path in folder.iterdir():
        is_outdated = _PART.fullmatch(path.name) and path.name not in files.values()
        if is_outdated or _DRAFT.fullmatch(path.name):
            path.unlink()


def read_folder(folder: Path, with_state: bool = False) -> Contents:
    manifest = read_manifest(folder)
    with reporting_damage(folder):
        files = manifest["files"]
        words = json.loads(_read_part(folder, files["vocabulary"]))
        weights = safetensors.torch.load(_read_part(folder, files["weights"]))
        state = safetensors.torch.load(_read_part(folder, files["state"])) if with_state and "state" in files else None
    return Contents(manifest, weights, words, state)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise CheckpointError(f"{folder} is not a checkpoint: {problem}")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"the checkpoint {folder} is damaged: {MANIFEST} is not valid JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CheckpointError(f"{folder} is not a checkpoint: its {MANIFEST} was not written by fastproto")
    if manifest.get("format_version") not in range(1, VERSION + 1):
        raise CheckpointError(
            f"the checkpoint {folder} has format version {manifest.get('format_version')!r}, and this fastproto "
            f"reads up to version {VERSION}; upgrade fastproto"
        )
    with reporting_damage(folder):
        return migrated_description(manifest)


def _read_part(folder: Path, name: str) -> bytes:
    if not _PART.fullmatch(name) or not (folder / name).is_file():
        raise ValueError(f"{name!r} is missing")
    content = (folder / name).read_bytes()
    if _checksum(content) not in name:
        raise ValueError(f"{name} was cut short or changed")
    return content
