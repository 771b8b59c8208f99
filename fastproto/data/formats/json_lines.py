"""JSON lines: an object, a list or a string on each line."""

import json
from collections.abc import Iterator
from typing import Any

from fastproto.data.formats.file import DataFile
from fastproto.data.formats.tables.cells import is_vector
from fastproto.data.formats.tables.records import Record, examples_of_records
from fastproto.data.text import parse_json


def recognises(file: DataFile) -> bool:
    """The first line is one whole value. If it is the only line, it must be a row, and not a whole table."""
    if not file.starts_like_json:
        return False
    first, *others = file.filled_top
    is_too_long_for_a_row = not others and len(first) > 1 << 20  # which saves parsing a large document twice
    try:
        value = None if is_too_long_for_a_row else json.loads(first)
    except (ValueError, RecursionError):
        return False
    return bool(others) or (isinstance(value, dict) and _is_one_row(value, file.extension))


def _is_one_row(value: dict[str, Any], extension: str) -> bool:
    cells = list(value.values())
    holds_rows = any(isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in cells)
    if holds_rows or value.keys() >= {"index", "data"} or all(map(str.isdecimal, value)):  # the last two are pandas'
        return False
    has_entities = ("h" in value or "subj_start" in value) and not isinstance(value.get("text"), list)
    is_lone_vector = extension != ".json" and any(map(is_vector, cells)) and len(cells) == 1
    return has_entities or is_lone_vector or any(isinstance(cell, str | int | float) for cell in cells)


def read(file: DataFile) -> Iterator[Any]:
    records = (
        Record(f"line {number}", parse_json(file.path, [line.rstrip()], number))
        for number, line in enumerate(file.lines, 1)
        if line.strip()
    )
    return examples_of_records(file.path, records, file.options)
