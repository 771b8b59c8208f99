"""The values that a cell may hold, in formats whose cells have types."""

import datetime
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastproto.data.text import NumberAsWritten


class Faulty(NamedTuple):
    """A cell that has no value. This is an error only in a column that is read."""

    problem: str  # completes "the label ..."


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | np.ndarray) and not isinstance(cell, Faulty)


def is_tokens(cell: Any) -> bool:
    return is_list(cell) and len(cell) > 0 and all(isinstance(item, str) for item in cell)


def is_vector(cell: Any) -> bool:
    return is_list(cell) and len(cell) > 0 and isinstance(cell[0], int | float | np.number)


def is_missing(cell: Any) -> bool:
    """None, and the values that do not equal themselves: NaN, and pandas' NaT and NA."""
    if isinstance(cell, str) or is_list(cell):
        return False
    return cell is None or str(cell == cell) in ("False", "<NA>")


def as_string(cell: Any, role: str) -> str:
    """A missing value gives an empty string. `role` names the cell in messages."""
    if isinstance(cell, str):
        # JSON can hold half of a surrogate pair, which no encoding can write.
        return cell if cell.isascii() else cell.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(cell, Faulty):
        raise ValueError(f"the {role} {cell.problem}")
    if is_list(cell):
        remedy = "several labels a row are not supported" if role == "label" else "expected a string"
        raise ValueError(f"the {role} is a list; {remedy}")
    if isinstance(cell, dict):
        raise ValueError(f"the {role} is an object with keys of its own; expected a string")
    if is_missing(cell):
        return ""
    if isinstance(cell, bytes):
        return cell.decode("utf-8")
    if isinstance(cell, bool | np.bool_):
        return str(cell).lower()
    if isinstance(cell, float | np.floating) and not isinstance(cell, NumberAsWritten) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return str(cell)


def joined_text(cells: Iterable[Any]) -> str:
    """One text from several cells, such as a subject and a body. Empty ones are passed over."""
    parts = (" ".join(cell) if is_tokens(cell) else as_string(cell, "text") for cell in cells)
    return " ".join(filter(None, map(str.strip, parts)))


def preview(cell: Any) -> str:
    """The start of what a cell says, for judging its column. What is no text gives an empty string."""
    if is_tokens(cell):
        cell = " ".join(cell[:50])
    try:
        return as_string(cell, "cell").strip()[:200]
    except ValueError:
        return ""


def as_vector(cell: Any) -> np.ndarray:
    if not is_vector(cell):
        raise ValueError("the vector is missing" if is_missing(cell) else "the vector must be a list of numbers")
    try:
        with np.errstate(over="ignore"):
            vector = np.array(cell, dtype=np.float32)
    except (ValueError, TypeError, OverflowError):
        raise ValueError("the vector must be a list of numbers") from None
    if not np.isfinite(vector).all():
        raise ValueError("the vector holds NaN, infinity or a missing value")
    return vector
