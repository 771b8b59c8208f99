"""Ready-made vectors: an .npz or safetensors file with `embeddings` and `labels`, and perhaps `texts`."""

import json
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import safetensors

from fastproto.data.examples import Embedded
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.options import ReadOptions
from fastproto.data.limits import check_memory
from fastproto.data.text import DataError, PathLike

_WANTED = ("embeddings", "labels", "texts")
# NumPy parses an array's header as Python, and trusts the shape that it gives, so damage shows in many ways.
_DAMAGE = (ValueError, EOFError, MemoryError, RuntimeError, SyntaxError, TypeError, OverflowError, tokenize.TokenError)
_DAMAGE += (OSError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)  # type: ignore[assignment]


class _Content(NamedTuple):
    names: list[str]  # of all arrays in the file
    arrays: dict[str, np.ndarray]  # the wanted ones


def _container_of(path: PathLike) -> str | None:
    """Tells "npz" and "safetensors" by their first bytes. A pipe is neither, and is left unread."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        start = file.read(512)
    if start.startswith(b"PK\x03\x04"):
        return "npz" if b".npy" in start else None
    return "safetensors" if start[4:9] == b"\0\0\0\0{" else None


def recognises(file: DataFile, options: ReadOptions) -> bool:
    return _container_of(file.path) is not None


def read(file: DataFile, options: ReadOptions) -> Iterator[Embedded]:
    path = file.path
    options.check_splits(path, [])
    names, arrays = _load(path)
    for name in ["embeddings", "labels"] if options.labelled else ["embeddings"]:
        if name not in arrays:
            raise DataError(f"{path} has no array {name!r}; it has {', '.join(map(repr, names[:20]))}")
    vectors = _finite_vectors(path, arrays["embeddings"])
    count = len(vectors)
    labels = _strings(path, "labels", arrays["labels"], count) if "labels" in arrays else [""] * count
    texts = _strings(path, "texts", arrays["texts"], count) if "texts" in arrays else [None] * count
    return map(Embedded, vectors, labels, texts)


def _load(path: PathLike) -> _Content:
    try:
        return _load_npz(path) if _container_of(path) == "npz" else _load_safetensors(path)
    except _DAMAGE as error:
        if "GB of memory" in str(error):
            raise DataError(f"{path}: {error}") from None
        if "pickle" in str(error):
            raise DataError(
                f"{path} holds Python objects, which are never unpickled; save labels as np.array(labels, dtype=str)"
            ) from None
        raise DataError(f"{path} is damaged: {error}") from None


def _load_npz(path: PathLike) -> _Content:
    with np.load(path, allow_pickle=False) as file:
        unpacked = sum(x.file_size for x in file.zip.infolist() if x.filename.removesuffix(".npy") in _WANTED)
        check_memory(unpacked, "unpacking it", "split it")
        return _Content(file.files, {name: file[name] for name in _WANTED if name in file})


def _load_safetensors(path: PathLike) -> _Content:
    """The format has no strings, so labels and texts may be JSON lists in the metadata."""
    with safetensors.safe_open(path, "pt") as file:
        names = list(file.keys())
        metadata = file.metadata() or {}
        arrays = {name: np.array(json.loads(metadata[name]), dtype=str) for name in _WANTED[1:] if name in metadata}
        for name in set(_WANTED).intersection(names):
            tensor = file.get_tensor(name)
            arrays[name] = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    return _Content(names, arrays)


def _finite_vectors(path: PathLike, array: np.ndarray) -> np.ndarray:
    if array.ndim != 2 or array.size == 0 or array.dtype.kind not in "fiu":
        raise DataError(
            f"{path}: embeddings must be numbers of shape (rows, features), got {array.dtype} {array.shape}"
        )
    with np.errstate(over="ignore"):
        vectors = array.astype(np.float32, copy=False)
    finite = np.isfinite(vectors).all(1)
    if not finite.all():
        raise DataError(f"{path}, row {finite.argmin() + 1}: the embedding holds NaN or infinity")
    return vectors


def _strings(path: PathLike, name: str, array: np.ndarray, count: int) -> list[str]:
    if array.shape not in ((count,), (count, 1)):
        raise DataError(f"{path}: {name} must have one entry for each of {count} embeddings, got {array.shape}")
    return [x.decode("utf-8", "replace") if isinstance(x, bytes) else str(x) for x in array.ravel().tolist()]
