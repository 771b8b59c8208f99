"""Parquet, through pyarrow."""

from collections.abc import Iterator
from typing import Any

from fastproto.data.formats.file import DataFile
from fastproto.data.formats.tables.arrow import ROWS_A_BATCH, examples_of_batches
from fastproto.data.source import DataError, check_unpacked


def recognises(file: DataFile) -> bool:
    """A text could start with the same four letters, but not go on with the control character that follows them."""
    return file.source.start.startswith(b"PAR1\x15")


def read(file: DataFile) -> Iterator[Any]:
    library = file.library("pyarrow.parquet")
    damage = (file.library("pyarrow").ArrowException, OSError, ValueError, OverflowError)
    try:
        with library.ParquetFile(file.path) as table:
            metadata = table.metadata
            stated_size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
            check_unpacked(file.path, max(stated_size, 8 * metadata.num_rows))
            yield from examples_of_batches(file.path, table.schema_arrow, _batches(file, table), file.options)
    except DataError:
        raise
    except damage as error:
        raise DataError(f"{file.path} is damaged, or is no Parquet file: {error}") from None


def _batches(file: DataFile, table: Any) -> Iterator[Any]:
    """A value that repeats is stored once, so the true size shows only while reading."""
    size = 0
    for batch in table.iter_batches(ROWS_A_BATCH):
        size += batch.nbytes
        check_unpacked(file.path, size)
        yield batch
