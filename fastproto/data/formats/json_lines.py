"""JSON lines: an object or a list on each line."""

import json
from collections.abc import Iterator

from fastproto.data.examples import Example
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.json_records import Record, examples_of_records
from fastproto.data.formats.options import ReadOptions
from fastproto.data.text import parse_json


def recognises(file: DataFile, options: ReadOptions) -> bool:
    """The first line must be one whole row. A list that is alone in its file is a document."""
    if not file.starts_like_json:
        return False
    try:
        value = json.loads(file.first_line)
    except (ValueError, RecursionError):
        return False
    if isinstance(value, list) and not file.second_line:
        return False
    cells = value.values() if isinstance(value, dict) else value
    return any(isinstance(cell, str) for cell in cells)


def read(file: DataFile, options: ReadOptions) -> Iterator[Example | None]:
    records = (
        Record(f"line {number}", parse_json(file.path, [line.rstrip()], number))
        for number, line in enumerate(file.lines, 1)
        if line.strip()
    )
    return examples_of_records(file.path, records, options)
