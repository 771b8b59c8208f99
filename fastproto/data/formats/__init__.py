"""The table of file formats.

A format is a module with two functions. `recognises(file)` says whether a `DataFile`'s content is of this format, and
`read(file)` gives its examples in order, with None for a query whose text is empty. A text format may also have
`is_plain(file)`, which says that the content leaves no doubt, and so outweighs the extension of another format.
"""

import os
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, Protocol

from fastproto.data.formats import (
    class_folders,
    delimited,
    embeddings,
    fasttext,
    fewrel,
    image,
    image_folders,
    json_document,
    json_lines,
    lines,
    parquet,
    rasa,
    semeval,
    seq_in,
    xlsx,
)
from fastproto.data.formats.file import TABLE_EXTENSIONS, DataFile
from fastproto.data.source import DataError


class Reader(Protocol):
    def recognises(self, file: DataFile) -> bool: ...

    def read(self, file: DataFile) -> Iterable[Any]: ...


class Format(NamedTuple):
    reader: Reader
    kind: Literal["folder", "binary", "text"]
    extensions: tuple[str, ...] = ()  # those that tell this format
    is_plain: Callable[[DataFile], bool] | None = None


FORMATS = {
    "seq-in": Format(seq_in, "folder"),
    "images": Format(image_folders, "folder"),
    "folders": Format(class_folders, "folder"),
    "vectors": Format(embeddings, "binary", (".npz", ".npy", ".safetensors")),
    "image": Format(image, "binary", image.EXTENSIONS),
    "parquet": Format(parquet, "binary", (".parquet", ".pq")),
    "xlsx": Format(xlsx, "binary", (".xlsx", ".xlsm")),
    "jsonl": Format(json_lines, "text", (".jsonl", ".ndjson"), json_lines.recognises),
    "fewrel": Format(fewrel, "text"),
    "json": Format(json_document, "text", (".json",), json_document.is_plain),
    "rasa": Format(rasa, "text", (".yml", ".yaml"), rasa.recognises),
    "semeval": Format(semeval, "text", (), semeval.is_plain),
    "fasttext": Format(fasttext, "text", (), fasttext.is_plain),
    "csv": Format(delimited, "text", TABLE_EXTENSIONS, delimited.is_plain),
    "lines": Format(lines, "text"),
}
_OTHER_NAMES = {"txt": "lines", "tacred": "json", "opennre": "jsonl"}
_NOT_READ = {
    b"PK\x03\x04": "a zip archive or an OpenDocument file; unpack it, or save it as XLSX or CSV",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office file; save it as XLSX or CSV",
    b"\xfd7zXZ": "an xz file; unpack it first",
    b"BZh91AY": "a bzip2 file; unpack it first",
    b"\x28\xb5\x2f\xfd": "a Zstandard file; unpack it first",
    b"ARROW1\0": "an Arrow file; save it as Parquet",
    b"%PDF-": "a PDF document; save its texts as a table",
    **{b"\x80" + bytes([protocol]): "a pickle, which is never opened; save it as Parquet" for protocol in range(2, 6)},
}


def format_of(file: DataFile) -> Format:
    """The format that the user named, or else the one that the content and the extension tell."""
    if file.options.format is not None:
        chosen = _named(file)
    elif file.is_folder:
        chosen = next(found for found in FORMATS.values() if found.kind == "folder" and found.reader.recognises(file))
    else:
        chosen = _of_file(file)
    _check_applies(chosen, file)
    return chosen


def _named(file: DataFile) -> Format:
    """A format's extension serves as its name too."""
    name = str(file.options.format).lower().lstrip(".")
    name = _OTHER_NAMES.get(name, name)
    for own_name, found in FORMATS.items():
        if name == own_name or f".{name}" in found.extensions:
            return found
    raise ValueError(f"{file.options.argument('format')} must be one of {', '.join(FORMATS)}; got {name!r}")


def _of_file(file: DataFile) -> Format:
    """Only content that is plainly of another format outweighs the extension, as JSON lines in a .json do."""
    for found in FORMATS.values():
        if found.kind == "binary" and found.reader.recognises(file):
            return found
    for signature, problem in _NOT_READ.items():
        if file.source.start.startswith(signature):
            raise DataError(f"{file.path} is {problem}")
    if file.options.separator is not None:
        return FORMATS["csv"]
    text_formats = [found for found in FORMATS.values() if found.kind == "text"]
    by_extension = next((found for found in FORMATS.values() if file.extension in found.extensions), None)
    if by_extension is None:
        return next(found for found in text_formats if found.reader.recognises(file))
    for found in text_formats:
        fits = found.reader.recognises if found is by_extension else found.is_plain
        if fits is not None and fits(file):
            return found
    return by_extension


def _check_applies(chosen: Format, file: DataFile) -> None:
    """An option that would have no effect was probably meant for another file."""
    options = file.options
    if file.is_folder != (chosen.kind == "folder") and os.path.exists(file.path):
        kind = "a folder" if file.is_folder else "no folder"
        raise DataError(f"{file.path} is {kind}, so {options.argument('format', options.format)} does not apply")
    if chosen.kind == "binary" and not os.path.isfile(file.path) and file.source.start:
        raise DataError(f"{file.path} is in a binary format, which cannot be read from a pipe")
    applies = {
        "separator": chosen.reader is delimited,
        "quoting": chosen.reader is delimited,
        "skip_rows": chosen.kind == "text" or chosen.reader is xlsx,
        "encoding": chosen.kind != "binary" and chosen.reader is not image_folders,
    }
    for option, has_effect in applies.items():
        if getattr(options, option) and not has_effect:
            raise DataError(f"{options.argument(option)} does not apply to the format of {file.path}")
