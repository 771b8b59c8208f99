"""From the rows of a table, in any format, to examples."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastproto.data.examples import Example
from fastproto.data.formats.columns import choose_columns
from fastproto.data.formats.options import ReadOptions, plain
from fastproto.data.text import DataError, PathLike
from fastproto.data.tokenizer import example_of

_ROWS_TO_GUESS_BY = 1000


class Row(NamedTuple):
    place: str  # for messages, as in "line 7"
    cells: list[str]


def examples_of_table(
    path: PathLike, names: list[str], rows: Iterable[Row], options: ReadOptions
) -> Iterator[Example | None]:
    """An example for each wanted row. If splits are asked for, a column named `split` tells which rows are wanted."""
    rows = iter(rows)
    sample = list(itertools.islice(rows, _ROWS_TO_GUESS_BY))
    if not sample:
        raise DataError(f"{path} has a header and no rows")
    columns = choose_columns(path, names, [row.cells for row in sample], options)
    header = list(map(plain, names))
    may_repeat_header = options.header and len(names) > 1
    wanted_splits = options.splits
    if "split" not in header:
        options.check_splits(path, [])
    found_splits: dict[str, None] = {}
    for place, cells in itertools.chain(sample, rows):
        if any(cells[len(names) :]):
            raise DataError(
                f"{path}, {place}: {len(cells)} cells, where the header has {len(names)}; put quotes round a text "
                "that holds the separator"
            )
        cells = cells + [""] * (len(names) - len(cells))
        text = cells[columns.text]
        if may_repeat_header and plain(text) == header[columns.text] and list(map(plain, cells)) == header:
            warnings.warn(f"{path}, {place} repeats the header, and is left out", stacklevel=2)
            continue
        if wanted_splits:
            split = cells[header.index("split")]
            found_splits[split] = None
            if plain(split) not in wanted_splits:
                continue
        yield _example(path, place, text, None if columns.label is None else cells[columns.label])
    options.check_splits(path, found_splits)


def _example(path: PathLike, place: str, text: str, label: str | None) -> Example | None:
    if label is not None and not (text and label):
        raise DataError(f"{path}, {place}: the {'label' if text else 'text'} is empty; fill in or delete the row")
    if not text:
        warnings.warn(f"{path}, {place}: the text is empty, so the row gets no label", stacklevel=2)
        return None
    try:
        return example_of(text, label or "")
    except ValueError as error:
        raise DataError(f"{path}, {place}: {error}") from None
