"""A text on each line, taken exactly as it stands. Such a file has no labels, so it serves for queries."""

from collections.abc import Iterator
from typing import Any

from fastproto.data.formats.file import DataFile
from fastproto.data.formats.tables.columns import no_labels
from fastproto.data.formats.tables.rows import Row, examples_of_pairs


def recognises(file: DataFile) -> bool:
    """Any text has lines."""
    return True


def read(file: DataFile) -> Iterator[Any]:
    if file.options.labelled:
        raise no_labels(file.path, file.options)
    return examples_of_pairs(file.path, (Row(place, [line]) for place, line in file.filled_lines()), file.options)
