"""Reads JSON objects or lists as the rows of a table, for both JSON formats."""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from fastproto.data.examples import Example
from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.table import Row, examples_of_table
from fastproto.data.text import DataError, PathLike

_RECORDS_TO_FIND_KEYS_IN = 100


class Record(NamedTuple):
    place: str  # for messages, as in "row 7"
    value: Any


def examples_of_records(path: PathLike, records: Iterable[Record], options: ReadOptions) -> Iterator[Example | None]:
    """The columns of objects are their keys, and those of lists are numbered. A list of two is a text and a label."""
    records = iter(records)
    sample = list(itertools.islice(records, _RECORDS_TO_FIND_KEYS_IN))
    if not sample:
        raise DataError(f"{path} holds no rows")
    first = sample[0].value
    are_objects = isinstance(first, dict)
    if are_objects:
        names = list(dict.fromkeys(key for _, value in sample if isinstance(value, dict) for key in value))
    else:
        names = [str(number) for number, _ in enumerate(_as_list(first), 1)]
        if len(names) == 2 and options.text_column is None and options.label_column is None:
            options = replace(options, text_column="1", label_column="2")

    def rows() -> Iterator[Row]:
        for place, value in itertools.chain(sample, records):
            if isinstance(value, dict) != are_objects:
                raise DataError(
                    f"{path}, {place}: expected {'an object' if are_objects else 'a list'} like the first row"
                )
            cells = map(value.get, names) if are_objects else _as_list(value)
            yield Row(place, list(map(_cell, cells)))

    return examples_of_table(path, names, rows(), replace(options, header=False))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _cell(value: Any) -> str:
    """A list, an object, null and NaN read as empty, so they are never taken for a text or a label."""
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None or isinstance(value, list | dict) or value != value:
        return ""
    # JSON can hold half of a surrogate pair, which no encoding can write.
    return str(value).strip().encode("utf-16", "surrogatepass").decode("utf-16", "replace")
