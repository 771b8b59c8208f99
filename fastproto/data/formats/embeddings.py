"""Ready-made vectors or maps: an .npz or safetensors file with `embeddings`, `labels` and more, or a bare .npy."""

import json
import tokenize
import zipfile
import zlib
from typing import NamedTuple

import numpy as np
import safetensors

from fastproto.data.examples import EmbeddedRows, Examples, Labels, selected
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.tables.cells import as_string, is_missing
from fastproto.data.formats.tables.splits import SPLIT, in_chosen_splits
from fastproto.data.lazy_rows import UNUSABLE, ArrayRows, feature_rows, first_unusable
from fastproto.data.source import DataError, PathLike, check_unpacked

_WANTED = ("embeddings", "labels", "texts", SPLIT)
# NumPy parses an array's header as Python, and trusts the shape that it gives, so damage shows in many ways.
_DAMAGE = (ValueError, EOFError, MemoryError, RuntimeError, SyntaxError, TypeError, OverflowError, tokenize.TokenError)
_DAMAGE += (OSError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)  # type: ignore[assignment]


class _Content(NamedTuple):
    names: list[str]  # of all arrays in the file
    arrays: dict[str, np.ndarray]  # the wanted ones


def _container_of(file: DataFile) -> str | None:
    start = file.source.start[:512]
    if start.startswith(b"PK\x03\x04"):
        return "npz" if b".npy" in start else None
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    return "safetensors" if start[4:9] == b"\0\0\0\0{" else None


def recognises(file: DataFile) -> bool:
    return _container_of(file) is not None


def read(file: DataFile) -> Examples:
    path = file.path
    labelled = file.options.labelled
    if labelled and _container_of(file) == "npy":
        raise DataError(f"{path} is a bare .npy array, which has no labels; save an .npz with embeddings and labels")
    names, arrays = _load(file)
    for name in ["embeddings", "labels"] if labelled else ["embeddings"]:
        if name not in arrays:
            raise DataError(f"{path} has no array {name!r}; it has {', '.join(map(repr, names[:20]))}")
    features = _finite_features(path, arrays["embeddings"])
    count = len(features)
    labels = _names(path, "label", arrays["labels"], count) if labelled else Labels([""], np.zeros(count, np.int64))
    texts = _strings(path, "text", arrays["texts"], count).as_array() if "texts" in arrays else None
    rows = _wanted_rows(file, arrays.get(SPLIT), count)
    if labelled and len(unlabelled := np.intersect1d(labels.rows_among({""}), rows)):
        raise DataError(f"{path}, row {unlabelled[0] + 1}: the label is empty")
    return selected(EmbeddedRows(features, labels, texts), rows)


def _wanted_rows(file: DataFile, splits: np.ndarray | None, count: int) -> np.ndarray:
    if splits is None:
        file.options.check_splits(file.path, [])
        return np.arange(count)
    # One name stands for the whole file.
    names = _names(file.path, SPLIT, np.broadcast_to(splits, count) if splits.ndim == 0 else splits, count)
    rows = ((f"row {row + 1}", name, row) for row, name in enumerate(names.as_array()))
    return np.fromiter(in_chosen_splits(file.path, rows, file.options), np.int64)


def _load(file: DataFile) -> _Content:
    path = file.path
    container = _container_of(file)
    if container is None:
        raise DataError(f"{path} is damaged, or is no .npz, .npy or safetensors file")
    try:
        return {"npz": _load_npz, "npy": _load_npy, "safetensors": _load_safetensors}[container](path)
    except DataError:
        raise
    except _DAMAGE as error:
        if "pickle" in str(error):
            raise DataError(
                f"{path} holds Python objects, which are never unpickled; save labels as np.array(labels, dtype=str)"
            ) from None
        raise DataError(f"{path} is damaged: {error}") from None


def _load_npy(path: PathLike) -> _Content:
    return _Content(["embeddings"], {"embeddings": np.load(path, allow_pickle=False)})


def _load_npz(path: PathLike) -> _Content:
    with np.load(path, allow_pickle=False) as file:
        wanted = [entry for entry in file.zip.infolist() if entry.filename.removesuffix(".npy") in _WANTED]
        check_unpacked(path, sum(entry.file_size for entry in wanted))
        return _Content(file.files, {name: file[name] for name in _WANTED if name in file})


def _load_safetensors(path: PathLike) -> _Content:
    """The format has no strings, so labels, texts and splits may be JSON lists in the metadata."""
    with safetensors.safe_open(path, "pt") as file:
        names = list(file.keys())
        metadata = file.metadata() or {}
        if SPLIT in metadata and not metadata[SPLIT].lstrip().startswith("["):  # one name, for the whole file
            metadata[SPLIT] = json.dumps(metadata[SPLIT])
        arrays = {name: np.array(json.loads(metadata[name]), dtype=object) for name in _WANTED[1:] if name in metadata}
        for name in set(_WANTED).intersection(names):
            tensor = file.get_tensor(name)
            arrays[name] = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    return _Content(names, arrays)


def _finite_features(path: PathLike, array: np.ndarray) -> ArrayRows:
    try:
        features = feature_rows(array, "embeddings")
    except ValueError as error:
        raise DataError(f"{path}: {error}") from None
    row = first_unusable(features)
    if row is not None:
        raise DataError(f"{path}, row {row + 1}: the embedding {UNUSABLE}")
    return features


def _names(path: PathLike, role: str, array: np.ndarray, count: int) -> Labels:
    strings = _strings(path, role, array, count)
    return strings.renamed([name.strip() for name in strings.names])


def _strings(path: PathLike, role: str, array: np.ndarray, count: int) -> Labels:
    if array.shape not in ((count,), (count, 1)):
        raise DataError(f"{path}: {role}s must have one entry for each of {count} embeddings, got {array.shape}")
    is_plain = array.dtype.kind in "iufbUS"  # JSON's values may be lists, which cannot be compared
    values = Labels.of(array.ravel()) if is_plain else Labels(array.ravel().tolist(), np.arange(count))
    strings = []
    for number, value in enumerate(values.names):
        try:
            strings.append(as_string(value, role) if is_missing(value) or isinstance(value, bytes) else str(value))
        except ValueError as error:
            raise DataError(f"{path}, row {(values.numbers == number).argmax() + 1}: {error}") from None
    return values.renamed(strings)
