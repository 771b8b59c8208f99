"""From lines to rows, by Python's CSV parser."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal

from fastproto.data import limits
from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.stray_quotes import StrayQuotes
from fastproto.data.formats.tables.rows import Row
from fastproto.data.source import DataError, PathLike

NO_SEPARATOR = "\x1f"  # for a file with one column


class CsvRows:
    """All rows but the blank ones. `width` is the table's number of columns, if that is known.

    Files with tabs or with one column are often written with no quoting at all, so there a line whose quotes do not
    parse is taken as it stands.
    """

    def __init__(
        self, path: PathLike, lines: Iterable[str], separator: str, options: ReadOptions, width: int | None = None
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), limits.TEXT))
        self.path = path
        self.separator = separator
        self.options = options
        self.stray_quotes = StrayQuotes(separator, width) if width and options.quoting is None else None
        self.unread = iter(lines)
        self.put_back: deque[str] = deque()
        self.taken: list[str] = []  # the lines of the row that is being parsed
        self.number = 1  # of the first of those
        self.reader = self._new_reader()

    def __iter__(self) -> Iterator[Row]:
        while (cells := self._next_cells()) is not None:
            self._check_quotes(cells)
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

        quoting: Literal[0, 3] = csv.QUOTE_NONE if self.options.quoting == "none" else csv.QUOTE_MINIMAL
        return csv.reader(feed(), delimiter=self.separator, quoting=quoting, strict=True, skipinitialspace=True)

    def _next_cells(self) -> list[str] | None:
        try:
            cells = next(self.reader, None)
        except csv.Error as error:
            if self.separator in ("\t", NO_SEPARATOR):
                return self._first_line_alone()
            raise DataError(
                f"{self.path}, line {self.number}: not valid CSV ({error}); a quote in a quoted cell must be doubled, "
                f"or {self.options.argument('quoting', 'none')} reads all quotes as text"
            ) from None
        if cells is None:
            return None
        if '"' not in self.taken[0] and self.separator != " ":  # the parser drops the spaces that start a cell
            return self._split(self.taken[0])
        return cells

    def _split(self, line: str) -> list[str]:
        return line.rstrip("\n").split(self.separator)

    def _first_line_alone(self) -> list[str]:
        self.put_back.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]
        self.reader = self._new_reader()
        return self._split(self.taken[0])

    def _check_quotes(self, cells: list[str]) -> None:
        if self.stray_quotes is not None and self.stray_quotes.join_rows(self.taken, cells):
            raise DataError(
                f"{self.path}, lines {self.number} to {self.number + len(self.taken) - 1} look like separate rows, but "
                f"quotes make them one. Pass {self.options.argument('quoting', 'none')} if quotes are part of the "
                f"texts, or {self.options.argument('quoting', 'csv')} if they enclose cells"
            )
