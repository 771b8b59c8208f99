"""Checks of a head's settings. Each returns a plain Python value, which a checkpoint can record."""

import math
from numbers import Integral, Real
from typing import Any


def positive(name: str, value: Any, most: float = math.inf) -> float:
    if not _is_finite(value) or not 0 < value <= most:
        limit = "" if most == math.inf else f" of at most {most}"
        raise ValueError(f"{name} must be a positive number{limit}, got {value!r}")
    return float(value)


def at_least(name: str, value: Any, least: float) -> float:
    if not _is_finite(value) or value < least:
        raise ValueError(f"{name} must be a number of at least {least}, got {value!r}")
    return float(value)


def count(name: str, value: Any) -> int:
    if not _is_finite(value) or not isinstance(value, Integral) or int(value) < 0:
        raise ValueError(f"{name} must be a whole number of at least 0, got {value!r}")
    return int(value)


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return value


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
