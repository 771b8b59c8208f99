"""Checks of what the layouts find in a row."""

from numbers import Real
from typing import Any

from fastproto.data.formats.tables.cells import is_list


def is_whole(value: Any) -> bool:
    return isinstance(value, int | float | Real) and not isinstance(value, bool) and value % 1 == 0


def as_list(value: Any) -> Any:
    """A DataFrame that was read from Parquet holds arrays where JSON has lists."""
    return list(value) if is_list(value) else value
