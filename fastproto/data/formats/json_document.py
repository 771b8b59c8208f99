"""A table as one JSON value: a list of rows; any orientation of pandas'; splits; or each label's texts."""

import itertools
import json
import logging
from collections.abc import Iterator
from typing import Any

from fastproto.data.formats import fewrel
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.tables.cells import preview
from fastproto.data.formats.tables.columns import reads_like_text
from fastproto.data.formats.tables.header import is_code
from fastproto.data.formats.tables.names import PLAINEST_NAMES, is_one_of, is_usual_name, plain
from fastproto.data.formats.tables.records import Record, examples_of_records, numbered
from fastproto.data.formats.tables.rows import Row, examples_of_pairs, examples_of_table
from fastproto.data.source import DataError, PathLike

_USUAL_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test"}
_MOST_COLUMNS = 50  # of a table in which none has a usual name

Lists = dict[str, list[Any]]


def recognises(file: DataFile) -> bool:
    return file.starts_like_json


def is_plain(file: DataFile) -> bool:
    """The first lines are valid as far as they go."""
    if not file.starts_like_json:
        return False
    top = "".join(file.top).rstrip()
    try:
        json.loads(top)
    except json.JSONDecodeError as error:
        return error.pos == len(top)
    except (ValueError, RecursionError):
        return False
    return True


def read(file: DataFile) -> Iterator[Any]:
    path = file.path
    options = file.options
    document = file.document
    if fewrel.recognises(file):
        return iter(fewrel.read(file))
    if isinstance(document, list):
        return examples_of_records(path, numbered(document), options)
    if not isinstance(document, dict) or not document:
        raise DataError(f"{path} holds no examples")
    records = _records_from_pandas(document, options)
    if records is not None:
        return examples_of_records(path, records, options)
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if lists.keys() >= {"columns", "data"}:  # pandas' orientation "split"
        rows = (Row(place, cells if isinstance(cells, list) else [cells]) for place, cells in numbered(lists["data"]))
        return examples_of_table(path, list(map(preview, lists["columns"])), rows, options)
    if len(lists) == len(document) and _are_columns(lists, options):
        return _read_columns(path, lists, options)
    holds_rows = any(rows and isinstance(rows[0], list | dict) for rows in lists.values())
    if holds_rows or options.splits or (lists and set(map(plain, lists)) <= _USUAL_SPLITS):
        return _read_splits(path, lists, options)
    if len(lists) < len(document):
        other = next(key for key in document if key not in lists)
        raise DataError(f"{path}: {other!r} must be a list of texts or of rows")
    return _read_classes(path, lists, options)


def _records_from_pandas(document: dict[str, Any], options: ReadOptions) -> Iterator[Record] | None:
    """The rows of the orientations "table", "index" and "columns", and of a Series; None for any other document."""
    is_series = document.keys() == {"name", "index", "data"}
    if (is_series or document.keys() == {"schema", "data"}) and isinstance(document["data"], list):
        return numbered(document["data"])
    values = list(document.values())
    if all(map(str.isdecimal, document)) and all(isinstance(value, str | None) for value in values):
        return numbered(values)
    if not all(isinstance(value, dict) for value in values):
        return None
    inner_keys = list(dict.fromkeys(key for value in values for key in value))
    if _likeness_to_names(inner_keys, options) > _likeness_to_names(list(document), options):
        return numbered(values)
    return numbered({name: column.get(key) for name, column in document.items()} for key in inner_keys)


def _likeness_to_names(keys: list[str], options: ReadOptions) -> tuple[bool, bool]:
    """Of a table's two axes, the columns have usual names, or at least are not numbered."""
    has_name = any(is_usual_name(key) or options.is_given_name(key) for key in keys[:1000])
    return has_name, not all(any(map(str.isdigit, key)) for key in keys)


def _are_columns(lists: Lists, options: ReadOptions) -> bool:
    """The alternative is that each key is a class or a split, and then every list holds texts or rows."""
    if any(map(options.is_given_name, lists)) and len(set(map(len, lists.values()))) == 1:
        return True
    if any(is_one_of(key, PLAINEST_NAMES) for key in lists):
        return len(lists) <= 2 or len(set(map(len, lists.values()))) == 1
    if len(set(map(len, lists.values()))) > 1 or set(map(plain, lists)) <= _USUAL_SPLITS:
        return False
    if all(map(is_usual_name, lists)):
        return True
    flat = [list(map(preview, x[:1000])) for x in lists.values() if x and not isinstance(x[0], list | dict)]
    return len(lists) <= _MOST_COLUMNS and any(map(_are_ids_or_labels, flat)) and any(map(reads_like_text, flat))


def _are_ids_or_labels(values: list[str]) -> bool:
    return not reads_like_text(values) and (all(map(is_code, values)) or len(set(values)) < len(values))


def _read_columns(path: PathLike, columns: Lists, options: ReadOptions) -> Iterator[Any]:
    lengths = {name: len(cells) for name, cells in columns.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(f"{path}: the columns differ in length: {lengths}")
    rows = itertools.starmap(Row, numbered(zip(*columns.values(), strict=True)))
    return examples_of_table(path, list(columns), rows, options)


def _read_splits(path: PathLike, splits: Lists, options: ReadOptions) -> Iterator[Any]:
    chosen, options = options.chosen_parts(path, splits)
    records = itertools.chain.from_iterable(numbered(splits[name], f"split {name!r}, ") for name in chosen)
    return examples_of_records(path, records, options)


def _read_classes(path: PathLike, classes: Lists, options: ReadOptions) -> Iterator[Any]:
    logging.getLogger("fastproto").info(f"{path}: each key is a label, and its list holds the texts")
    for label, texts in classes.items():
        if not texts:
            raise DataError(f"{path}: class {label!r} must be a list of one or more sentences")
    rows = (
        Row(place, [text, label])
        for label, texts in classes.items()
        for place, text in numbered(texts, f"class {label!r}, ")
    )
    return examples_of_pairs(path, rows, options)
