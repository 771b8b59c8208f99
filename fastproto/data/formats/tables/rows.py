"""From the rows of a table, in any format, to examples."""

import itertools
import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fastproto.data import limits
from fastproto.data.examples import Embedded, Example
from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.relations import Layout, layout_of, refuse_unplaced_entities
from fastproto.data.formats.tables.cells import as_string, as_vector, is_list, is_tokens, joined_text, preview
from fastproto.data.formats.tables.columns import Columns, choose_columns, find_column, with_remembered_columns
from fastproto.data.formats.tables.label_sheet import images_of_sheet, is_sheet, lists_images, read_sheet
from fastproto.data.formats.tables.names import plain
from fastproto.data.formats.tables.rulers import is_ruler
from fastproto.data.formats.tables.splits import SPLIT, in_chosen_splits
from fastproto.data.source import DataError, PathLike
from fastproto.data.tokenizer import example_of, example_of_tokens

ROWS_TO_JUDGE_BY = 1000


class Row(NamedTuple):
    place: str  # for messages, as in "line 7"
    cells: Sequence[Any]


class WithCells(NamedTuple):
    """A query, and the cells of its row that are to be kept, by their columns' names."""

    query: Any
    cells: dict[str, Any]


def examples_of_table(
    path: PathLike, names: list[str], rows: Iterable[Row], options: ReadOptions, text_column: int | None = None
) -> Iterator[Any]:
    """An example for each wanted row. `text_column` is the position of the text, if the format tells it."""
    rows = _without_rulers(rows) if len(names) > 1 else iter(rows)
    if is_sheet(names):
        filled, options = read_sheet(path, names, rows, options)
        if lists_images(names):
            return images_of_sheet(path, names, filled, options.labelled)
        rows = iter(filled)
    sample = list(itertools.islice(rows, ROWS_TO_JUDGE_BY))
    if not sample:
        raise DataError(f"{path} has a header and no rows")
    options = with_remembered_columns(path, names, options)
    records = [dict(zip(names, row.cells, strict=False)) for row in sample]
    layout = layout_of(records, options)
    if layout is not None:
        text_column = next(names.index(key) for key in layout.TEXT_KEYS if key in names)
    columns = choose_columns(path, names, [row.cells for row in sample], options, text_column)
    if layout is None and columns.vector is None:
        refuse_unplaced_entities(path, records, [names[i] for i in columns.texts], options)
    converter = _Converter(
        path, names, columns, None if options.ignore_entities else layout, options.allows_empty_queries
    )
    wanted = _wanted(path, names, columns, itertools.chain(sample, rows), options)
    if not options.keep_columns:
        return map(converter.convert, wanted)
    kept = [find_column(path, names, name, options.argument("keep_columns")) for name in options.keep_columns]
    return (WithCells(converter.convert(row), {names[i]: _as_kept(row.cells[i]) for i in kept}) for row in wanted)


def _as_kept(cell: Any) -> Any:
    """Whole numbers stay numbers, and all else becomes text."""
    if type(cell) is int:
        return cell
    try:
        return as_string(cell, "cell")
    except ValueError:  # a list, an object or a spreadsheet's error
        return (
            json.dumps(cell, ensure_ascii=False, default=str) if is_list(cell) or type(cell) is dict else preview(cell)
        )


def examples_of_pairs(path: PathLike, rows: Iterable[Row], options: ReadOptions) -> Iterator[Any]:
    """For formats without columns. Each row is a text and, unless it is a query, a label."""
    converter = _Converter(path, ["text", "label"], Columns(texts=(0,), label=1 if options.labelled else None))
    options.check_splits(path, [])
    return map(converter.convert, rows)


def _without_rulers(rows: Iterable[Row]) -> Iterator[Row]:
    return (row for i, row in enumerate(rows) if not is_ruler(row.cells, is_under_header=i == 0))


def _wanted(
    path: PathLike, names: list[str], columns: Columns, rows: Iterable[Row], options: ReadOptions
) -> Iterator[Row]:
    """The rows of the chosen splits, each as wide as the header."""
    fitted = (row if len(row.cells) == len(names) else _fitted(path, row, len(names)) for row in rows)
    split = next((i for i, name in enumerate(names) if plain(name) == SPLIT), None)
    is_read = split in (*columns.texts, columns.label, columns.vector)  # the user may classify by that very column
    if split is None or (is_read and not options.splits):
        options.check_splits(path, [])
        return fitted
    return in_chosen_splits(path, ((row.place, preview(row.cells[split]), row) for row in fitted), options)


def _fitted(path: PathLike, row: Row, width: int) -> Row:
    if any(map(preview, row.cells[width:])):
        raise DataError(
            f"{path}, {row.place}: {len(row.cells)} cells, where the header has {width}; put quotes round a text "
            "that holds the separator"
        )
    return Row(row.place, [*row.cells, *[None] * (width - len(row.cells))])


class _Converter:
    """Turns rows into examples."""

    def __init__(
        self,
        path: PathLike,
        names: list[str],
        columns: Columns,
        layout: Layout | None = None,
        allows_empty_queries: bool = True,
    ) -> None:
        self.path = path
        self.names = names
        self.columns = columns
        self.layout = layout
        self.allows_empty_queries = allows_empty_queries
        self.vector_size: int | None = None

    def convert(self, row: Row) -> Example | Embedded | None:
        """A query with an empty text gives None."""
        try:
            example = self._example(row.cells)
        except ValueError as error:
            raise DataError(f"{self.path}, {row.place}: {error}") from None
        if example is None:
            warnings.warn(f"{self.path}, {row.place}: the text is empty, so the row gets no label", stacklevel=2)
        return example

    def _example(self, cells: Sequence[Any]) -> Example | Embedded | None:
        columns = self.columns
        label = "" if columns.label is None else as_string(cells[columns.label], "label").strip()
        text = cells[columns.texts[0]] if len(columns.texts) == 1 else joined_text(cells[i] for i in columns.texts)
        example: Example | Embedded | None
        if columns.vector is not None:
            caption = " ".join(text) if is_tokens(text) else as_string(text, "text")
            example = Embedded(self._vector(cells[columns.vector]), label, caption if caption.strip() else None)
        elif self.layout is not None:
            example = self.layout.example(dict(zip(self.names, cells, strict=False)), label)
        else:
            example = _sentence(text, label)
        is_labelled = columns.label is not None
        if example is None and (is_labelled or not self.allows_empty_queries):
            raise ValueError("the text is empty; fill in or delete the row")
        if is_labelled and not label:
            raise ValueError("the label is empty; fill in or delete the row")
        return example

    def _vector(self, cell: Any) -> Any:
        vector = as_vector(cell)
        self.vector_size = self.vector_size or len(vector)
        if vector.shape != (self.vector_size,):
            raise ValueError(f"the vector has {vector.size} numbers, where the first has {self.vector_size}")
        return vector


def _sentence(cell: Any, label: str) -> Example | None:
    if not isinstance(cell, str) and is_tokens(cell):
        return example_of_tokens(list(cell), label)
    text = as_string(cell, "text")
    if len(text) > limits.TEXT:
        raise ValueError(f"the text is longer than the limit of {limits.TEXT:,} characters")
    return example_of(text, label) if text.strip() else None
