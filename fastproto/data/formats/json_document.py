"""A table as one JSON value: a list of rows; or an object of splits, of columns, or of each label's texts."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from fastproto.arguments import argument
from fastproto.data.examples import Example
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.json_records import Record, examples_of_records
from fastproto.data.formats.options import ReadOptions, plain
from fastproto.data.text import DataError, PathLike

_USUAL_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test"}

Lists = dict[str, list[Any]]


def recognises(file: DataFile, options: ReadOptions) -> bool:
    return file.starts_like_json


def read(file: DataFile, options: ReadOptions) -> Iterator[Example | None]:
    path = file.path
    document = file.document
    if isinstance(document, list):
        return examples_of_records(path, _numbered(document), options)
    if not isinstance(document, dict) or not document:
        raise DataError(f"{path} holds no sentences")
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    holds_rows = any(rows and isinstance(rows[0], list | dict) for rows in lists.values())
    if holds_rows or options.splits or (lists and set(map(plain, lists)) <= _USUAL_SPLITS):
        return _read_splits(path, lists, options)
    if all(isinstance(value, dict) for value in document.values()):  # as pandas writes a table
        index = dict.fromkeys(key for column in document.values() for key in column)
        lists = {name: list(map(column.get, index)) for name, column in document.items()}
    elif len(lists) < len(document):
        other = next(key for key in document if key not in lists)
        raise DataError(f"{path}: {other!r} must be a list of texts or of rows")
    if sum(map(options.is_column_name, lists)) >= (2 if options.labelled else 1):
        rows = (dict(zip(lists, cells, strict=True)) for cells in itertools.zip_longest(*lists.values()))
        return examples_of_records(path, _numbered(rows), options)
    return _read_classes(path, lists, options)


def _numbered(values: Iterable[Any], within: str = "") -> Iterator[Record]:
    return (Record(f"{within}row {number}", value) for number, value in enumerate(values, 1))


def _read_splits(path: PathLike, splits: Lists, options: ReadOptions) -> Iterator[Example | None]:
    options.check_splits(path, splits)
    if len(splits) > 1 and not options.splits:
        names = ", ".join(list(splits)[:20])
        raise DataError(f"{path} has the splits {names}; choose with {argument(options.split_argument)}")
    chosen = [name for name in splits if not options.splits or plain(name) in options.splits]
    records = itertools.chain.from_iterable(_numbered(splits[name], f"split {name!r}, ") for name in chosen)
    return examples_of_records(path, records, replace(options, split=None))


def _read_classes(path: PathLike, classes: Lists, options: ReadOptions) -> Iterator[Example | None]:
    logging.getLogger("fastproto").info(f"{path}: each key is a label, and its list holds the texts")
    for label, texts in classes.items():
        if not texts:
            raise DataError(f"{path}: class {label!r} must be a list of one or more sentences")
    records = (
        Record(place, [text, label])
        for label, texts in classes.items()
        for place, text in _numbered(texts, f"class {label!r}, ")
    )
    return examples_of_records(path, records, replace(options, text_column=None, label_column=None))
