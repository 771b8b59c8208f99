"""fastText's lines: a text, and a word `__label__NAME` before, in or after it."""

import re
from collections.abc import Iterator
from typing import Any

from fastproto.data.formats.file import DataFile
from fastproto.data.formats.tables.rows import Row, examples_of_pairs

_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s?")


def recognises(file: DataFile) -> bool:
    """With a comma in it, the word is a row of a CSV file."""
    match = _LABEL.search(file.filled_top[0])
    return file.options.header and match is not None and "," not in match[1].rstrip(",")


def is_plain(file: DataFile) -> bool:
    """Most lines have a label."""
    return recognises(file) and 2 * sum(_LABEL.search(line) is not None for line in file.filled_top) > len(
        file.filled_top
    )


def read(file: DataFile) -> Iterator[Any]:
    def row(place: str, line: str) -> Row:
        labels = _LABEL.findall(line)
        return Row(place, [_LABEL.sub("", line), labels if len(labels) > 1 else "".join(labels)])

    return examples_of_pairs(file.path, (row(place, line) for place, line in file.filled_lines()), file.options)
