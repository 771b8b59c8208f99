"""How messages name an argument, and the checks of arguments that all parts share.

A message from the library says `top_k`. The command line swaps in its own spelling, so that the same message says
`--top-k` there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any

Spelling = Callable[[str, Any], str]


def in_python(name: str, value: Any) -> str:
    return name if value is None else f"{name}={value!r}"


_spelling: ContextVar[Spelling] = ContextVar("spelling", default=in_python)


def argument(name: str, value: Any = None) -> str:
    """The argument, with a value if one is given, as the user would type it."""
    return _spelling.get()(name, value)


@contextmanager
def spelled_by(spelling: Spelling) -> Iterator[None]:
    token = _spelling.set(spelling)
    try:
        yield
    finally:
        _spelling.reset(token)


def check_at_least(least: int, **values: int) -> None:
    """Each value must be a whole number. NumPy's integers count as such."""
    for name, value in values.items():
        if not isinstance(value, Integral) or value < least:
            raise ValueError(f"{argument(name)} must be a whole number of at least {least}, got {value!r}")
