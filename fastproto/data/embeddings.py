"""Ready-made vectors: an .npz or safetensors file with `embeddings` and `labels`, and perhaps `texts`."""

import json
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import safetensors

from fastproto.data.limits import check_memory
from fastproto.data.text import DataError, PathLike

_NAMES = ("embeddings", "labels", "texts")
# NumPy parses an array's header as Python, and trusts the shape that it gives.
_DAMAGE = (ValueError, EOFError, MemoryError, RuntimeError, SyntaxError, TypeError, OverflowError, tokenize.TokenError)
_DAMAGE += (OSError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)  # type: ignore[assignment]


class Embedded(NamedTuple):
    """An example that is already a vector."""

    vector: np.ndarray
    label: str = ""
    text: str | None = None


def kind_of(path: PathLike) -> str | None:
    """ "npz" or "safetensors", by the content. A pipe is neither, and is left unread."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        start = file.read(512)
    if start.startswith(b"PK\x03\x04"):
        return "npz" if b".npy" in start else None
    return "safetensors" if start[4:9] == b"\0\0\0\0{" else None


def _arrays(path: PathLike) -> tuple[list[str], dict[str, Any]]:
    if kind_of(path) == "npz":
        with np.load(path, allow_pickle=False) as file:
            unpacked = sum(x.file_size for x in file.zip.infolist() if x.filename.removesuffix(".npy") in _NAMES)
            check_memory(unpacked, "unpacking it", "split it")
            return file.files, {name: file[name] for name in _NAMES if name in file}
    with safetensors.safe_open(path, "pt") as file:
        names, metadata = list(file.keys()), file.metadata() or {}
        found = {name: np.array(json.loads(metadata[name]), dtype=str) for name in _NAMES[1:] if name in metadata}
        tensors = {name: file.get_tensor(name) for name in _NAMES if name in names}
        return names, found | {name: (x.float() if x.is_floating_point() else x).numpy() for name, x in tensors.items()}


def read_embedded(path: PathLike, labelled: bool) -> Iterator[Embedded]:
    try:
        names, arrays = _arrays(path)
    except _DAMAGE as error:
        if "GB of memory" in str(error):
            raise DataError(f"{path}: {error}") from None
        if "pickle" in str(error):
            raise DataError(
                f"{path} holds Python objects, which are never unpickled; save labels as np.array(labels, dtype=str)"
            ) from None
        raise DataError(f"{path} is damaged: {error}") from None
    for name in _NAMES[: 1 + labelled]:
        if name not in arrays:
            raise DataError(f"{path} has no array {name!r}; it has {', '.join(map(repr, names[:20]))}")
    vectors = arrays.pop("embeddings")
    if vectors.ndim != 2 or vectors.size == 0 or vectors.dtype.kind not in "fiu":
        raise DataError(
            f"{path}: embeddings must be numbers of shape (rows, features), got {vectors.dtype} {vectors.shape}"
        )
    with np.errstate(over="ignore"):
        vectors = vectors.astype(np.float32, copy=False)
    finite = np.isfinite(vectors).all(1)
    if not finite.all():
        raise DataError(f"{path}, row {finite.argmin() + 1}: the embedding holds NaN or infinity")
    columns: dict[str, list[Any]] = {"labels": [""] * len(vectors), "texts": [None] * len(vectors)}
    for name, array in arrays.items():
        if array.shape not in (vectors.shape[:1], (len(vectors), 1)):
            raise DataError(
                f"{path}: {name} must have one entry for each of {len(vectors)} embeddings, got {array.shape}"
            )
        entries = array.ravel().tolist()
        columns[name] = [x.decode("utf-8", "replace") if isinstance(x, bytes) else str(x) for x in entries]
    return map(Embedded, vectors, columns["labels"], columns["texts"])
