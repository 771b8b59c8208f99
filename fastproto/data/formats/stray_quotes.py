"""Tells a cell of several lines from rows that lie between two stray quotes. Both are valid CSV."""

import itertools
import re

from fastproto.data.formats.tables.rows import ROWS_TO_JUDGE_BY

_NUMBER = re.compile(r"\d[\d.]*")
_MOST_EXTRA_WORDS = 3


class StrayQuotes:
    """Judges a table's rows in order.

    If a cell has swallowed rows, then each of its line breaks has the end of one row before it, and the start of the
    next after it. Those pieces are written as the cells of their columns are. In prose, a separator is followed by a
    space or by nothing, and then by anything.
    """

    def __init__(self, separator: str, width: int) -> None:
        self.separator = separator
        self.width = width
        self.rows_seen = 0
        self.cells_seen: set[tuple[int, str]] = set()  # in the first rows, each with its column

    def join_rows(self, lines: list[str], cells: list[str]) -> bool:
        """Whether the `lines` that were parsed as these `cells` are plainly several rows."""
        if self.rows_seen < ROWS_TO_JUDGE_BY:
            self.rows_seen += 1
            self.cells_seen.update(enumerate(cell.strip() for cell in cells))
        if len(lines) == 1:
            return False
        widths = [line.count(self.separator) + 1 for line in lines if line.strip()]
        if len(cells) != self.width or self.separator == "\t":  # the quotes are in two columns, or prose has no tabs
            return 2 * sum(width >= self.width for width in widths) > len(widths)
        first, last = (line.replace('""', "") for line in (lines[0], lines[-1]))
        is_spaced = f'{self.separator} "' in first or f'"{self.separator} ' in last
        return any(self._holds_rows(cells, column, is_spaced) for column, cell in enumerate(cells) if "\n" in cell)

    def _holds_rows(self, cells: list[str], column: int, is_spaced: bool) -> bool:
        lines = [line for line in cells[column].split("\n") if any(map(str.isalnum, line))]
        breaks = [self._parts_rows(*pair, cells, column, is_spaced) for pair in itertools.pairwise(lines)]
        return any(breaks) and 2 * sum(breaks) >= len(breaks)

    def _parts_rows(self, above: str, below: str, cells: list[str], column: int, is_spaced: bool) -> bool:
        """Whether one line ends as a row does after `column`, and the next starts as a row does before it."""
        if self.width == 1:  # any line could be a row, unless its sentence goes on
            return not above.rstrip().endswith((",", ":"))
        end = above.rsplit(self.separator, self.width - 1 - column)[1:]
        start = below.split(self.separator, column)
        if len(start) + len(end) < self.width:
            return False
        if not start[-1]:  # the cell would hold nothing in the next row
            return False
        pieces = [*start, *end]
        votes = []
        for i, piece in enumerate(map(str.strip, pieces)):
            if i != column:
                after_separator = pieces[i + 1] if i < column else pieces[i]
                is_tight = is_spaced or not after_separator.startswith(" ")
                is_known = bool(piece) and (i, piece) in self.cells_seen
                votes.append(is_known or (is_tight and _are_alike(piece, cells[i].strip())))
        return 2 * sum(votes) > len(votes)


def _are_alike(piece: str, cell: str) -> bool:
    def shape(text: str) -> tuple[bool, bool, bool]:
        return not text, bool(_NUMBER.fullmatch(text)), text.endswith((".", "?", "!", "\u3002", "\uff1f", "\uff01"))

    return shape(piece) == shape(cell) and len(piece.split()) <= len(cell.split()) + _MOST_EXTRA_WORDS
