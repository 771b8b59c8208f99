"""A table with one column, which holds queries."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from fastproto.data.formats.options import ColumnNames, ReadOptions
from fastproto.data.formats.tables.cells import preview
from fastproto.data.formats.tables.columns import no_labels
from fastproto.data.formats.tables.names import BOOKKEEPING_NAMES, LABEL_NAMES, PLAINEST_NAMES, is_one_of, is_usual_name
from fastproto.data.formats.tables.rows import Row, examples_of_pairs
from fastproto.data.formats.tables.rulers import is_ruler
from fastproto.data.source import DataError, PathLike


def is_plain_name(cell: str, options: ReadOptions) -> bool:
    return options.is_given_name(cell) or is_one_of(cell, PLAINEST_NAMES)


def examples_of_one_column(path: PathLike, rows: Iterator[Row], options: ReadOptions) -> Iterator[Any]:
    if options.labelled:
        raise no_labels(path, options)
    top = list(itertools.islice(rows, 3))
    position = _header_position(top, options)
    if position is None:
        return examples_of_pairs(path, itertools.chain(top, rows), options)
    name = preview(top[position].cells[0])
    remedy = f"if it is a text, pass {options.argument('format', 'lines')}"
    if is_one_of(name, LABEL_NAMES + BOOKKEEPING_NAMES) and not options.is_given_name(name):
        raise DataError(f"{path}, {top[position].place}: {name!r} names a column that holds no texts; {remedy}")
    if position > 0 or not is_plain_name(name, options):
        warnings.warn(
            f"{path}: reading starts below the header {name!r}, on {top[position].place}; {remedy}", stacklevel=2
        )
    below = itertools.chain(top[position + 1 :], rows)
    queries = (row for i, row in enumerate(below) if i > 0 or not is_ruler(row.cells, is_under_header=True))
    if options.on_columns is not None:
        options.on_columns(ColumnNames(text=name))
    return examples_of_pairs(path, queries, options)


def _header_position(top: list[Row], options: ReadOptions) -> int | None:
    """The header is a name in the first row, or one that a blank row parts from a title."""
    cells = [preview(row.cells[0]) for row in top]
    if not cells or not (options.header or "header" in options.shared):
        return None
    if is_plain_name(cells[0], options) or (options.header and is_usual_name(cells[0])):
        return 0
    numbers = [int(row.place.split()[-1]) for row in top]
    after_blank = [i for i in range(1, len(top)) if numbers[i] > numbers[i - 1] + 1]
    return next((i for i in after_blank if options.header and is_plain_name(cells[i], options)), None)
