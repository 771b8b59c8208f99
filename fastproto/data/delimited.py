"""CSV and its kin: finds the separator and the header, and streams the records."""

import csv
import itertools
import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator

from fastproto.data import limits
from fastproto.data.text import DataError, PathLike

Record = tuple[int, list[str]]  # the line that it starts on, and its cells

SAMPLE = 200  # lines that the separator and the header are judged by
_SEPARATORS = "\t,;|"
_NONE = "\x1f"  # the separator of a file with one column
_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)


def records(path: PathLike, lines: Iterable[str], separator: str, first: int = 1) -> Iterator[Record]:
    """All but the blank ones. Tab-separated files are often written with no quoting at all, so there a line whose
    quotes do not parse, or would swallow other whole rows, is taken as it stands."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE))
    source, again, taken, number = iter(lines), deque[str](), list[str](), first

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(source, ""):
            taken.append(line)
            yield line

    def reader() -> Iterator[list[str]]:
        return csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=True)

    rows, unquoted = reader(), separator in "\t" + _NONE
    while True:
        try:
            cells = next(rows, None)
            if unquoted and len(taken) > 1 and 0 < taken[0].count(separator) == taken[1].count(separator):
                raise csv.Error
        except csv.Error as error:
            if not unquoted:
                raise DataError(
                    f"{path}, line {number}: not valid CSV ({error}); a quote inside a quoted cell must be doubled"
                ) from None
            again.extendleft(reversed(taken[1:]))
            cells, taken[1:], rows = taken[0].split(separator), [], reader()
        if cells is None:
            return
        if any(cells := [cell.strip() for cell in cells]):
            yield number, cells
        number += len(taken)
        taken.clear()


def _sampled(lines: list[str], separator: str) -> list[Record]:
    found = []
    try:
        for record in records("", lines, separator):
            found.append(record)
    except DataError:  # the sample may end inside a quoted cell, or the separator is another
        pass
    return found


def _header(sample: list[Record], is_known: Callable[[str], bool]) -> tuple[int, float]:
    """Which record is the header, and how well the sample fits this separator."""
    widths = Counter(len(cells) for _, cells in sample if len(cells) > 1)
    if not widths:
        return 0, 0
    width = max(widths, key=lambda width: (widths[width], width))
    full = [i for i, (_, cells) in enumerate(sample[:20]) if sum(map(bool, cells)) > 1]
    named = [i for i in full if any(map(is_known, sample[i][1]))]
    alike = [i for i in full if len(sample[i][1]) == width]
    # A known name further down than two rows of data is data too.
    named = [i for i in named if sum(j < i for j in alike) <= (4 if sum(map(is_known, sample[i][1])) > 1 else 0)]
    at = (named or alike or full or [0])[0]
    fit = sum(len(cells) == len(sample[at][1]) for _, cells in sample[at:]) / len(sample)
    return at, fit + bool(named)


def table(
    path: PathLike, lines: Iterable[str], is_known: Callable[[str], bool], has_header: bool, may_be_plain: bool
) -> tuple[list[str], Iterator[Record]]:
    """The names of the columns, which are their numbers if there is no header, and the rows.

    With `may_be_plain`, a file that shows no sign of being a table is one text a line.
    """
    lines = iter(lines)
    start, separators = list(itertools.islice(lines, SAMPLE)), _SEPARATORS
    first = next(i for i, line in enumerate(start) if line.strip()) if any(map(str.strip, start)) else 0
    if hint := _HINT.fullmatch(start[first]):
        separators, start[first] = hint[1], "\n"
    judged = {separator: _header(_sampled(start, separator), is_known) for separator in separators}
    separator = max(judged, key=lambda separator: judged[separator][1])
    (at, fit), lines = judged[separator], itertools.chain(start, lines)
    alone = next((i for i, (_, cells) in enumerate(_sampled(start, _NONE)[:3]) if is_known(cells[0])), None)
    if fit <= 1 and alone is not None:
        at, separator = alone, _NONE
    elif may_be_plain and (fit < 0.9 or (fit <= 1 and str(path).lower().endswith(".txt") and separator != "\t")):
        at, separator, has_header = 0, _NONE, False
    rows = records(path, lines, separator)
    above = list(itertools.islice(rows, at + 1 if has_header else 1))
    if not above:
        raise DataError(f"{path} holds no rows")
    if not has_header:
        return [str(i) for i in range(1, len(above[0][1]) + 1)], itertools.chain(above, rows)
    if at:
        logging.getLogger("fastproto").info(
            f"{path}: the header is on line {above[-1][0]}; what is above it is not read"
        )
    return above[-1][1], rows
