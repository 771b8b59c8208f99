"""Reads Arrow's batches as a table, for Parquet files and Hugging Face data sets."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.tables.cells import Faulty
from fastproto.data.formats.tables.rows import Row, examples_of_table
from fastproto.data.source import PathLike

ROWS_A_BATCH = 256
_NO_CLASS = Faulty("is missing: its number names no class, as in the test split of many data sets")


def examples_of_batches(path: PathLike, schema: Any, batches: Iterable[Any], options: ReadOptions) -> Iterator[Any]:
    class_names = _class_names(schema)

    def rows() -> Iterator[Row]:
        number = 0
        for batch in batches:
            columns = [
                _cells(column, class_names.get(name)) for name, column in zip(schema.names, batch.columns, strict=True)
            ]
            for cells in zip(*columns, strict=True):
                number += 1
                yield Row(f"row {number}", cells)

    return examples_of_table(path, schema.names, rows(), options)


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """Hugging Face stores a label as a number, and the names of the classes beside the table."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {column: dict(enumerate(x["names"])) for column, x in features.items() if "names" in x}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def _cells(column: Any, class_names: dict[int, str] | None) -> Iterable[Any]:
    from pyarrow import types

    item_type = getattr(column.type, "value_type", None)
    if item_type is not None and types.is_floating(item_type) and not types.is_dictionary(column.type):
        return column.to_numpy(zero_copy_only=False)  # an array a row, where lists would take an object a number
    if class_names is not None and types.is_integer(column.type):
        return [class_names.get(number, _NO_CLASS) for number in column.to_pylist()]
    return column.to_pylist()
