"""Parquet, through pyarrow."""

from collections.abc import Iterator
from typing import Any

from fastproto.data import limits
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.tables.arrow import ROWS_A_BATCH, examples_of_batches
from fastproto.data.source import DataError, check_unpacked

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 12, "FLOAT": 4, "DOUBLE": 8, "BYTE_ARRAY": 4}


def recognises(file: DataFile) -> bool:
    """A text could start with the same four letters, but not go on with the control character that follows them."""
    return file.source.start.startswith(b"PAR1\x15")


def read(file: DataFile) -> Iterator[Any]:
    library = file.library("pyarrow.parquet")
    damage = (file.library("pyarrow").ArrowException, OSError, ValueError, OverflowError)
    try:
        with library.ParquetFile(file.path) as table:
            _check_size(file, table.metadata)
            batches = table.iter_batches(ROWS_A_BATCH)
            yield from examples_of_batches(file.path, table.schema_arrow, batches, file.options)
    except DataError:
        raise
    except damage as error:
        raise DataError(f"{file.path} is damaged, or is no Parquet file: {error}") from None


def _check_size(file: DataFile, metadata: Any) -> None:
    """Refuses a file that unpacks to too much, without unpacking it."""
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    columns = [metadata.schema.column(i) for i in range(metadata.num_columns)]
    size = sum(_width(column) * group.column(i).num_values for group in groups for i, column in enumerate(columns))
    check_unpacked(file.path, max(size, sum(group.total_byte_size for group in groups), 8 * metadata.num_rows))
    for i, column in enumerate(columns):
        if column.physical_type == "BYTE_ARRAY":
            for strings in _strings_of(file, column.path, [group.column(i) for group in groups]):
                size += _bytes_in(strings)
                check_unpacked(file.path, size)


def _width(column: Any) -> int:
    """The bytes of one value. For a string, they are those of its offset."""
    return _WIDTHS.get(column.physical_type, column.length)


def _strings_of(file: DataFile, path: str, chunks: list[Any]) -> Iterator[Any]:
    """One column's arrays. A string that repeats is stored once, and here it also stays so in memory."""
    has_deltas = any(encoding.startswith("DELTA") for chunk in chunks for encoding in chunk.encodings)
    with file.library("pyarrow.parquet").ParquetFile(
        file.path, read_dictionary=None if has_deltas else [path]
    ) as table:
        for group, chunk in enumerate(chunks):
            rows = table.metadata.row_group(group).num_rows
            if has_deltas:  # which cannot be read as a dictionary; no string is longer than its chunk
                rows = min(rows, limits.UNPACKED // max(chunk.total_uncompressed_size, 1))
            for batch in table.iter_batches(max(rows, 1), row_groups=[group], columns=[path]):
                yield from batch.columns


def _bytes_in(array: Any) -> int:
    """The length of all strings in an array, at any depth, with each repeat counted."""
    from pyarrow import compute, types

    array = getattr(array, "storage", array)
    if types.is_dictionary(array.type):
        lengths = compute.binary_length(array.dictionary).take(array.indices)
        return compute.sum(lengths).as_py() or 0
    if types.is_struct(array.type):
        return sum(map(_bytes_in, array.flatten()))
    return _bytes_in(array.values) if types.is_nested(array.type) else array.nbytes
