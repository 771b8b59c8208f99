"""Carries columns of the queries' file, such as ids, over to the rows of results."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fastproto.data.formats.tables.rows import WithCells
from fastproto.data.writing import KeptText

Row = dict[str, Any]


def with_kept_columns(queries: Iterable[WithCells], answer: Callable[[Iterator[Any]], Iterable[Row]]) -> Iterator[Row]:
    """`answer` gives a row for each query, in order. A kept column whose name it uses too gets the prefix input_."""
    waiting: collections.deque[Row] = collections.deque()

    def bare_queries() -> Iterator[Any]:
        for query, cells in queries:
            waiting.append(cells)
            yield query

    def joined(row: Row) -> Row:
        kept: Row = {}
        for name, cell in waiting.popleft().items():
            while name in row or name in kept:
                name = f"input_{name}"
            kept[name] = KeptText(cell) if isinstance(cell, str) else cell
        return kept | row

    return map(joined, answer(bare_queries()))
