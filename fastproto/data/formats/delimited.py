"""CSV and its kin: finds the separator and the header, and streams the records."""

import csv
import itertools
import logging
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from fastproto.data import limits
from fastproto.data.examples import Example
from fastproto.data.formats.file import JSON_START, DataFile
from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.table import Row, examples_of_table
from fastproto.data.text import DataError, PathLike

_LINES_TO_GUESS_BY = 200
_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # for a file with one column
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)  # Excel's convention


class _Record(NamedTuple):
    line: int  # that it starts on
    cells: list[str]


class _Guess(NamedTuple):
    """How a file reads with one separator."""

    separator: str
    header: int | None  # the position of the header among the records; None for a text on each line
    fit: float = 0  # the share of records that are as wide as the header
    has_usual_names: bool = False


def recognises(file: DataFile, options: ReadOptions) -> bool:
    """Any text can be read as a table."""
    return True


def has_columns(first_line: str) -> bool:
    """Whether a file that may be a plain list of labels is a table after all."""
    cells = re.split(f"[{_SEPARATORS}]", first_line)
    names_a_column = any(ReadOptions().is_column_name(cell.strip('" ')) for cell in cells)
    return len(cells) > 1 and ("\t" in first_line or names_a_column)


def read(file: DataFile, options: ReadOptions) -> Iterator[Example | None]:
    path = file.path
    is_commented_json = file.first_line.startswith(("//", "#")) and JSON_START.match(file.second_line)
    if file.first_line.startswith("```") or is_commented_json:
        raise DataError(f"{path} starts with a code fence or a comment, {file.first_line[:30]!r}; delete such lines")
    start = list(itertools.islice(file.lines, _LINES_TO_GUESS_BY))
    separators = _SEPARATORS
    first = next((i for i, line in enumerate(start) if line.strip()), 0)
    if stated := _SEPARATOR_LINE.fullmatch(start[first]):
        separators = stated[1]
        start[first] = "\n"
    guess = _best_guess(path, start, separators, options)
    records = _records(path, itertools.chain(start, file.lines), guess.separator)
    names, records = _take_header(path, records, guess.header if options.header else None)
    if len(names) == 1 and not options.labelled:  # a name given for the support file's column need not be here too
        options = replace(options, text_column=None)
    return examples_of_table(path, names, (Row(f"line {line}", cells) for line, cells in records), options)


def _take_header(path: PathLike, records: Iterator[_Record], header: int | None) -> tuple[list[str], Iterator[_Record]]:
    """The names of the columns, which are their numbers if there is no header, and the records below it."""
    top = list(itertools.islice(records, (header or 0) + 1))
    if not top:
        raise DataError(f"{path} holds no rows")
    if header is None:
        return [str(number) for number, _ in enumerate(top[0].cells, 1)], itertools.chain(top, records)
    if header > 0:
        logging.getLogger("fastproto").info(
            f"{path}: the header is on line {top[-1].line}; what is above it is not read"
        )
    return top[-1].cells, records


def _best_guess(path: PathLike, start: list[str], separators: str, options: ReadOptions) -> _Guess:
    """A file of queries that shows no sign of being a table has a text on each line."""
    guesses = [_guess(start, separator, options) for separator in separators]
    best = max(guesses, key=lambda guess: guess.fit + guess.has_usual_names)
    if best.has_usual_names:
        return best
    for position, record in enumerate(_sample(start, _NO_SEPARATOR)[:3]):
        if options.is_column_name(record.cells[0]):
            return _Guess(_NO_SEPARATOR, position)
    is_prose = str(path).lower().endswith(".txt") and best.separator != "\t"
    if not options.labelled and (best.fit < 0.9 or is_prose):
        return _Guess(_NO_SEPARATOR, None)
    return best


def _guess(start: list[str], separator: str, options: ReadOptions) -> _Guess:
    """The header is the first row with the usual name of a column, or else the first of the most common width."""
    rows = [record.cells for record in _sample(start, separator)]
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    if not widths:
        return _Guess(separator, 0)
    common_width = max(widths, key=lambda width: (widths[width], width))
    filled = [i for i, cells in enumerate(rows[:20]) if sum(map(bool, cells)) > 1]
    full_width = [i for i in filled if len(rows[i]) == common_width]

    def names_columns(i: int) -> bool:
        """A usual name below rows that look like data is data too. Two such names outweigh up to four rows."""
        usual_names = sum(map(options.is_column_name, rows[i]))
        rows_above = sum(j < i for j in full_width)
        return usual_names > 0 and rows_above <= (4 if usual_names > 1 else 0)

    named = list(filter(names_columns, filled))
    header = (named or full_width or filled or [0])[0]
    fit = sum(len(cells) == len(rows[header]) for cells in rows[header:]) / len(rows)
    return _Guess(separator, header, fit, bool(named))


def _sample(lines: list[str], separator: str) -> list[_Record]:
    found = []
    try:
        for record in _records("", lines, separator):
            found.append(record)
    except DataError:  # the sample may end inside a quoted cell, or the separator is another
        pass
    return found


def _records(path: PathLike, lines: Iterable[str], separator: str) -> Iterator[_Record]:
    """All records but the blank ones.

    Tab-separated files are often written with no quoting at all. So there a line is taken as it stands if its quotes do
    not parse, or would swallow another whole row.
    """
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE))
    may_be_unquoted = separator in ("\t", _NO_SEPARATOR)
    unread = iter(lines)
    put_back: deque[str] = deque()
    taken: list[str] = []  # the lines of the record that is being parsed

    def feed() -> Iterator[str]:
        while line := put_back.popleft() if put_back else next(unread, ""):
            taken.append(line)
            yield line

    def new_reader() -> Iterator[list[str]]:
        return csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=True)

    reader = new_reader()
    number = 1
    while True:
        try:
            cells = next(reader, None)
            if may_be_unquoted and len(taken) > 1 and 0 < taken[0].count(separator) == taken[1].count(separator):
                raise csv.Error
        except csv.Error as error:
            if not may_be_unquoted:
                raise DataError(
                    f"{path}, line {number}: not valid CSV ({error}); a quote inside a quoted cell must be doubled"
                ) from None
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0].split(separator)
            reader = new_reader()
        if cells is None:
            return
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield _Record(number, cells)
        number += len(taken)
        taken.clear()
