"""From lines to rows, by Python's CSV parser."""

import csv
import warnings
from collections import deque
from collections.abc import Iterable, Iterator

from fastproto.data import limits
from fastproto.data.formats.tables.rows import Row
from fastproto.data.source import DataError, PathLike

NO_SEPARATOR = "\x1f"  # for a file with one column


class CsvRows:
    """All rows but the blank ones. `width` is the table's number of columns, if that is known.

    Files with tabs or with one column are often written with no quoting at all, so there a line whose quotes do not
    parse is taken as it stands. Two stray quotes can also make one valid row out of several. That shows when each of
    its lines would be a whole row: with tabs they are then read as such, and otherwise a warning names them.
    """

    def __init__(self, path: PathLike, lines: Iterable[str], separator: str, width: int | None = None) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), limits.TEXT))
        self.path = path
        self.separator = separator
        self.width = width
        self.unread = iter(lines)
        self.put_back: deque[str] = deque()
        self.taken: list[str] = []  # the lines of the row that is being parsed
        self.number = 1  # of the first of those
        self.has_warned = False
        self.reader = self._new_reader()

    def __iter__(self) -> Iterator[Row]:
        while (cells := self._next_cells()) is not None:
            is_empty_text = self.separator == NO_SEPARATOR and bool(self.taken[0].strip())
            if is_empty_text or any(map(str.strip, cells)):
                yield Row(f"line {self.number}", cells)
            self.number += len(self.taken)
            self.taken.clear()

    def _new_reader(self) -> Iterator[list[str]]:
        def feed() -> Iterator[str]:
            while line := self.put_back.popleft() if self.put_back else next(self.unread, ""):
                self.taken.append(line)
                yield line

        return csv.reader(feed(), delimiter=self.separator, strict=True, skipinitialspace=True)

    def _next_cells(self) -> list[str] | None:
        try:
            cells = next(self.reader, None)
        except csv.Error as error:
            if self.separator in ("\t", NO_SEPARATOR):
                return self._first_line_alone()
            raise DataError(
                f"{self.path}, line {self.number}: not valid CSV ({error}); a quote in a quoted cell must be doubled"
            ) from None
        if cells is None:
            return None
        if '"' not in self.taken[0] and self.separator != " ":  # the parser drops the spaces that start a cell
            return self._split(self.taken[0])
        if len(self.taken) > 1 and self._are_whole_rows():
            if self.separator == "\t":
                self._warn("are read as separate rows, although quotes would make them one")
                return self._first_line_alone()
            self._warn("are read as one row, since a quote opens on the first and closes on the last")
        return cells

    def _split(self, line: str) -> list[str]:
        return line.rstrip("\n").split(self.separator)

    def _are_whole_rows(self) -> bool:
        widths = {len(self._split(line)) for line in self.taken if line.strip()}
        return widths == {self.width}

    def _first_line_alone(self) -> list[str]:
        self.put_back.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]
        self.reader = self._new_reader()
        return self._split(self.taken[0])

    def _warn(self, what: str) -> None:
        if not self.has_warned:
            last = self.number + len(self.taken) - 1
            warnings.warn(
                f"{self.path}, lines {self.number} to {last} {what}; check any others like them", stacklevel=2
            )
        self.has_warned = True
