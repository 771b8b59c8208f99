"""Reads JSON objects or lists as the rows of a table."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.tables.cells import is_tokens, preview
from fastproto.data.formats.tables.columns import are_phrases, reads_like_text
from fastproto.data.formats.tables.header import Evidence, find_header
from fastproto.data.formats.tables.rows import ROWS_TO_JUDGE_BY, Row, examples_of_table
from fastproto.data.formats.tables.splits import SPLIT
from fastproto.data.source import DataError, PathLike


class Record(NamedTuple):
    place: str  # for messages, as in "row 7"
    value: Any


def numbered(values: Iterable[Any], within: str = "") -> Iterator[Record]:
    return (Record(f"{within}row {number}", value) for number, value in enumerate(values, 1))


def examples_of_records(path: PathLike, records: Iterable[Record], options: ReadOptions) -> Iterator[Any]:
    """The columns of objects are their keys, and those of lists are numbered. A bare string is a text."""
    records = iter(records)
    sample = list(itertools.islice(records, ROWS_TO_JUDGE_BY))
    if not sample:
        raise DataError(f"{path} holds no rows")
    records = itertools.chain(sample, records)
    first = sample[0].value
    if isinstance(first, dict) and "meta_train" in first:
        raise DataError(f"{path} holds FewRel's test episodes (meta_train, meta_test), which cannot be read yet")
    if isinstance(first, dict):
        names = list(dict.fromkeys(key for _, value in sample if isinstance(value, dict) for key in value))
        return examples_of_table(path, names, _rows_of_objects(path, records, names), options)

    rows = _rows_of_lists(path, records)
    top = list(_rows_of_lists(path, sample))
    if options.header and len(top[0].cells) > 1 and find_header(top, options) == (0, Evidence.SURE):
        return examples_of_table(path, list(map(preview, next(rows).cells)), rows, options)
    names = [str(number) for number, _ in enumerate(top[0].cells, 1)]
    is_text_known = _starts_with_text(top, options)
    return examples_of_table(path, names, rows, options, text_column=0 if is_text_known else None)


def _rows_of_objects(path: PathLike, records: Iterable[Record], names: list[str]) -> Iterator[Row]:
    for place, value in records:
        if not isinstance(value, dict):
            raise DataError(f"{path}, {place}: expected an object like the first row")
        if SPLIT in value and SPLIT not in names:
            raise DataError(f"{path}, {place} has a split, and the first rows have none; give one to every row")
        yield Row(place, list(map(value.get, names)))


def _rows_of_lists(path: PathLike, records: Iterable[Record]) -> Iterator[Row]:
    for place, value in records:
        if isinstance(value, dict):
            raise DataError(f"{path}, {place}: expected a list like the first row")
        yield Row(place, value if isinstance(value, list) else [value])


def _starts_with_text(rows: list[Row], options: ReadOptions) -> bool:
    """A row of one string is a text, and a row of two is a text and a label, unless only the second reads like text."""
    width = len(rows[0].cells)
    if width not in (1, 2) or not any(
        isinstance(row.cells[0], str) or is_tokens(row.cells[0]) for row in rows if row.cells
    ):
        return False
    if width == 1:
        return True
    if options.text_column is not None or options.label_column is not None:
        return False
    firsts, seconds = ([preview(row.cells[i]) for row in rows if len(row.cells) == 2] for i in range(2))
    if any(isinstance(cell, list) for cell in rows[0].cells[1:]) and not options.labelled:
        return False
    return are_phrases(firsts) or not (are_phrases(seconds) and reads_like_text(seconds))
