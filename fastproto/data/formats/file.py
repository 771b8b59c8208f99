"""A data file, as the formats see it."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastproto.data.text import PathLike, first_and_all, parse_json

JSON_START = re.compile(r'\{|\[\s*(?:$|["{\[\]]|-?[\d.]+\s*(?:,|\]$))')  # and not a text such as "[urgent] ..."


class _Text(NamedTuple):
    first_line: str
    second_line: str
    lines: Iterator[str]


class DataFile:
    """The file is opened on first use and read once, so it may be a pipe. Any number of formats may look at its start.

    `first_line` and `second_line` are the first two that are not blank, stripped. Only one format may use `lines`.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = path

    @functools.cached_property
    def _text(self) -> _Text:
        lines, ahead = itertools.tee(first_and_all(self.path)[1])
        filled = filter(None, map(str.strip, ahead))
        return _Text(next(filled), next(filled, ""), lines)

    @property
    def first_line(self) -> str:
        return self._text.first_line

    @property
    def second_line(self) -> str:
        return self._text.second_line

    @property
    def lines(self) -> Iterator[str]:
        return self._text.lines

    @property
    def starts_like_json(self) -> bool:
        return JSON_START.match(self.first_line) is not None

    @functools.cached_property
    def document(self) -> Any:
        """The whole file as one JSON value. This uses up `lines`."""
        return parse_json(self.path, self.lines)
