"""Which row names the columns, in formats that do not say so: delimited text and spreadsheets."""

import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from fastproto.arguments import argument
from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.tables.cells import preview
from fastproto.data.formats.tables.names import PLAINEST_NAMES, is_one_of, is_usual_name, listed, plain, words_of
from fastproto.data.formats.tables.rows import ROWS_TO_JUDGE_BY, Row
from fastproto.data.formats.tables.rulers import is_ruler
from fastproto.data.source import DataError, PathLike

_MOST_TITLE_ROWS = 20
_MOST_WIDE_TITLE_ROWS = 4
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")

Cells = Sequence[str]


class Evidence(IntEnum):
    """That a row is the header."""

    NONE = 0
    LIKELY = 1  # it differs from the rows below it
    NAMED = 2  # it has a name that is hardly ever data
    SURE = 3  # it has two usual names, or one that the user gave


class Header(NamedTuple):
    position: int  # among the rows
    evidence: Evidence


def find_header(rows: Sequence[Row], options: ReadOptions) -> Header:
    """The best candidate among a table's first rows. Rows above it are titles."""
    table = [[preview(cell) for cell in row.cells] for row in rows]
    candidates = [i for i, cells in enumerate(table[:_MOST_TITLE_ROWS]) if not _is_title(cells, options)] or [0]
    first = candidates[0]
    best = Header(first, _evidence(table[first], table[first + 1 :], options))
    for position in candidates[1 : 1 + _MOST_WIDE_TITLE_ROWS]:
        cells, *below = table[position:]
        is_wider = _filled(cells) > _filled(table[first])
        evidence = _evidence(cells, below, options) if best.evidence < Evidence.NAMED or is_wider else Evidence.NONE
        if evidence >= max(best.evidence, Evidence.NAMED if is_wider else Evidence.SURE):
            is_below_data = any(_filled(above) > 1 and _recurs(above, below) for above in table[:position])
            return best if is_below_data else Header(position, evidence)
    return best


def take_header(path: PathLike, rows: Iterator[Row], options: ReadOptions) -> tuple[list[str], Iterator[Row]]:
    """The names of the columns, which are their numbers if there is no header, and the rows of data."""
    top = [row for row in itertools.islice(rows, ROWS_TO_JUDGE_BY) if not is_ruler(row.cells)]
    if not top:
        raise DataError(f"{path} holds no rows")
    position, evidence = find_header(top, options)
    place = top[position].place
    names = [preview(cell) for cell in top[position].cells]
    no_header = options.argument("header", False)
    is_for_another_file = "header" in options.shared and evidence >= Evidence.NAMED
    if not options.header and not is_for_another_file:
        if evidence and "header" in options.shared:
            raise DataError(
                f"{path}, {place} looks like a header, and {argument('header', False)} applies to every file. If it is "
                f"one, give the text's name as {options.argument('text_column')}; if no file has one, also pass "
                f"{argument(options.shared['header'], False)}"
            )
        return [str(number) for number, _ in enumerate(top[0].cells, 1)], itertools.chain(top, rows)
    if not evidence:
        raise DataError(
            f"{path}, {place}: nothing shows that {listed(names)} are names of columns. If they are, give the text's "
            f"as {options.argument('text_column')}; if the row is data, pass {no_header}"
            + ("" if options.labelled else f"; if each line is one text, pass {options.argument('format', 'lines')}")
        )
    if evidence == Evidence.LIKELY:
        warnings.warn(f"{path}, {place} is taken as the header; if it is data, pass {no_header}", stacklevel=2)
    if position > 0:
        warnings.warn(f"{path}: the header is on {place}; what is above it is not read", stacklevel=2)
    return names, _without_repeats(path, names, itertools.chain(top[position + 1 :], rows))


def _without_repeats(path: PathLike, names: list[str], rows: Iterator[Row]) -> Iterator[Row]:
    """Files that were joined have their header again in the middle."""
    header = list(map(plain, names))
    for row in rows:
        may_be_header = len(names) > 1 and plain(str(row.cells[0] or "")[:200]) == header[0]
        if may_be_header and [plain(preview(cell)) for cell in row.cells] == header:
            warnings.warn(f"{path}, {row.place} repeats the header, and is left out", stacklevel=2)
        else:
            yield row


def is_code(cell: str) -> bool:
    """One word with a digit in it, such as an id or a date."""
    return " " not in cell and any(map(str.isdigit, cell))


def _filled(cells: Cells) -> int:
    return sum(map(bool, cells))


def _is_title(cells: Cells, options: ReadOptions) -> bool:
    return _filled(cells) < 2 and not any(is_usual_name(cell) or options.is_given_name(cell) for cell in cells)


def _columns(cells: Cells, below: Sequence[Cells]) -> list[list[str]]:
    """What stands under each cell. Files that were joined repeat their header, which does not count."""
    others = [row for row in below if row != cells]
    return [[row[i] for row in others if i < len(row) and row[i]] for i in range(len(cells))]


def _recurs(cells: Cells, below: Sequence[Cells]) -> bool:
    return any(cell in column for cell, column in zip(cells, _columns(cells, below), strict=True))


def _evidence(cells: Cells, below: Sequence[Cells], options: ReadOptions) -> Evidence:
    names = {plain(cell) for cell in cells if is_usual_name(cell)}
    has_plain_name = any(is_one_of(name, PLAINEST_NAMES) for name in names)
    if any(map(options.is_given_name, cells)) or (has_plain_name and len(names) > 1):
        return Evidence.SURE
    filled = list(filter(None, cells))
    if filled == [str(number) for number in range(len(filled))] and len(filled) > 1:  # pandas' default names
        return Evidence.LIKELY
    if _recurs(cells, below):
        return Evidence.NONE
    if len(names) > 1:
        return Evidence.SURE
    most_words = max(len(cell.split()) for cell in cells)
    if has_plain_name:
        return Evidence.NAMED if most_words <= 3 else Evidence.LIKELY
    if most_words > 4 or any(_NUMBER.fullmatch(cell) or cell.endswith((".", "?", "!")) for cell in filled):
        return Evidence.NONE
    has_compound_name = any(word in PLAINEST_NAMES for cell in filled if " " not in cell for word in words_of(cell))
    is_likely = has_compound_name or (names and most_words <= 2) or _differs_from_data(cells, below)
    return Evidence.LIKELY if is_likely else Evidence.NONE


def _differs_from_data(cells: Cells, below: Sequence[Cells]) -> bool:
    """A word stands over a column of codes. Or one stands over values that repeat, and is written unlike them."""
    pairs = [(cell, column) for cell, column in zip(cells, _columns(cells, below), strict=True) if column]
    if any(not is_code(cell) and sum(map(is_code, column)) >= 0.75 * len(column) for cell, column in pairs):
        return True
    return any(2 * len(set(column)) <= len(column) and _stands_out(cell, column) for cell, column in pairs)


def _stands_out(cell: str, column: list[str]) -> bool:
    def shape(text: str) -> tuple[bool, bool]:
        return " " in text, text[:1].isupper()

    return shape(cell) not in set(map(shape, column))
