"""Tables that are already in memory: a DataFrame, and a Hugging Face `Dataset` or `DatasetDict`.

They are told by their methods, so that none of their libraries has to be installed.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.tables.arrow import ROWS_A_BATCH, examples_of_batches
from fastproto.data.formats.tables.rows import Row, examples_of_table
from fastproto.data.source import DataError


def is_table(value: Any) -> bool:
    return _is_data_frame(value) or is_dataset(value)


def _is_data_frame(value: Any) -> bool:
    return hasattr(type(value), "itertuples") or hasattr(type(value), "iter_rows")  # of pandas, or of Polars


def is_dataset(value: Any) -> bool:
    return hasattr(type(value), "with_format")


def read(table: Any, options: ReadOptions) -> Iterator[Any]:
    name = f"the {type(table).__name__}"
    if _is_data_frame(table):
        return _read_data_frame(name, table, options)
    if not isinstance(table, dict):
        return _read_dataset(name, table, options)
    splits, options = options.chosen_parts(name, map(str, table))
    return itertools.chain.from_iterable(_read_dataset(f"{name}, split {x!r}", table[x], options) for x in splits)


def _read_data_frame(name: str, frame: Any, options: ReadOptions) -> Iterator[Any]:
    """A named index comes after the columns, so that they keep their numbers."""
    names = list(map(str, frame.columns))
    if hasattr(frame, "iter_rows"):
        rows = (Row(f"row {number}", cells) for number, cells in enumerate(frame.iter_rows(), 1))
        return examples_of_table(name, names, rows, options)
    levels = {i: str(x) for i, x in enumerate(frame.index.names) if x is not None and str(x) not in names}
    level_values = [frame.index.get_level_values(i).tolist() for i in levels]
    numbered = enumerate(zip(frame.itertuples(name=None), *level_values, strict=True), 1)
    rows = (Row(f"row {number} (index {row[0]!r})", [*row[1:], *keys]) for number, (row, *keys) in numbered)
    return examples_of_table(name, [*names, *levels.values()], rows, options)


def _read_dataset(name: str, dataset: Any, options: ReadOptions) -> Iterator[Any]:
    batches = dataset.with_format("arrow").iter(ROWS_A_BATCH)
    first = next(batches, None)
    if first is None:
        raise DataError(f"{name} holds no rows")
    schema = first.schema
    if dataset.features is not None:  # their metadata has the names of the classes
        schema = schema.with_metadata(dataset.features.arrow_schema.metadata)
    return examples_of_batches(name, schema, itertools.chain([first], batches), options)
