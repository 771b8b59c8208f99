"""Reads data files of any known format."""

import itertools
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fastproto.data.examples import Example
from fastproto.data.formats import delimited, format_of, json_document
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.options import ReadOptions
from fastproto.data.text import DataError, PathLike


def read_examples(
    *paths: PathLike,
    text_column: str | None = None,
    label_column: str | None = None,
    split: str | None = None,
    header: bool = True,
) -> list[Any]:
    """The labelled rows of these files, pooled. The content tells the format, not the name.

    Texts come as `Example` and ready-made vectors as `Embedded`. Columns that are not named are guessed where that is
    plain, and the guess goes to the logger `fastproto`. `split` may join several names by commas.
    """
    return read_with(ReadOptions(text_column, label_column, split, header), *paths)


def read_with(options: ReadOptions, *paths: PathLike) -> list[Any]:
    spellings: dict[str, str] = {}

    def respelt(example: Any) -> Any:
        """An accent may be one character or two. Labels that differ in that alone take the first one's spelling."""
        label = spellings.setdefault(unicodedata.normalize("NFC", example.label), example.label)
        if label == example.label:
            return example
        return replace(example, label=label) if isinstance(example, Example) else example._replace(label=label)

    return [respelt(example) for path in paths for example in _stream(DataFile(path), options)]


def stream_queries(path: PathLike, options: ReadOptions) -> Iterator[Any]:
    """A file's rows, which need no label, with None for an empty text. A fault in its start is raised at once."""
    return _stream(DataFile(path), replace(options, labelled=False))


def _stream(file: DataFile, options: ReadOptions) -> Iterator[Any]:
    rows = iter(format_of(file, options).read(file, options))
    first = list(itertools.islice(rows, 1))
    if not first:
        raise DataError(f"{file.path} holds no sentences")
    return itertools.chain(first, rows)


def labels_of_file(path: PathLike) -> set[str]:
    """The labels of a data file, of a JSON list of labels, or of a file with a label on each line."""
    file = DataFile(path)
    options = ReadOptions()
    found = format_of(file, options)
    is_list = found is json_document and isinstance(file.document, list)
    if is_list and all(isinstance(label, str | int) for label in file.document):
        return {str(label).strip() for label in file.document}
    if found is delimited and not delimited.has_columns(file.first_line):
        return {line.strip() for line in file.lines} - {""}
    return {example.label for example in _stream(file, options)}
