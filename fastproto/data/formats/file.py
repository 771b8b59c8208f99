"""A data file or folder, as the formats see it."""

import functools
import importlib
import itertools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from fastproto.data.formats.options import ReadOptions
from fastproto.data.source import DataError, PathLike, Source
from fastproto.data.text import first_and_all, parse_json, read_lines

LINES_TO_JUDGE_BY = 200
PROSE_EXTENSIONS = (".txt", ".text", ".in")
TABLE_EXTENSIONS = (".csv", ".tsv", ".tab")

_JSON_START = re.compile(r'\{\s*(?:"|\}|$)|\[\s*(?:$|["{\[\]])')  # and not a text such as "[urgent] ..."
_JSON_NUMBERS = re.compile(r"\[\s*-?[\d.]+\s*(?:,|\]$)")


class _Text(NamedTuple):
    top: list[str]
    lines: Iterator[str]


class DataFile:
    """The file is read once, so it may be a pipe. Any format may look at its start, and only one may use `lines`."""

    def __init__(self, path: PathLike, options: ReadOptions) -> None:
        self.path = path
        self.options = options
        self.source = Source(path)
        self.is_folder = os.path.isdir(path)
        self.extension = Path(Path(path).name.lower().removesuffix(".gz")).suffix

    @functools.cached_property
    def _text(self) -> _Text:
        remedy = f"save it as UTF-8, or name its {self.options.argument('encoding')}"
        lines = self._skipping(read_lines(self.source, self.options.encoding, remedy))
        lines = first_and_all(self.path, lines)[1]
        top = []
        filled = 0
        for line in lines:
            top.append(line)
            filled += not line.isspace()
            if filled == LINES_TO_JUDGE_BY:
                break
        return _Text(top, itertools.chain(top, lines))

    def _skipping(self, lines: Iterator[str]) -> Iterator[str]:
        """The skipped lines turn blank, so that the others keep their numbers."""
        count = self.options.skip_rows
        if count:
            logging.getLogger("fastproto").info(f"{self.path}: everything above line {count + 1} is skipped")
        return itertools.chain(("\n" for _ in itertools.islice(lines, count)), lines)

    @property
    def top(self) -> list[str]:
        """The first lines."""
        return self._text.top

    @functools.cached_property
    def filled_top(self) -> list[str]:
        """The first lines that are not blank, stripped."""
        return list(filter(None, map(str.strip, self.top)))

    @property
    def lines(self) -> Iterator[str]:
        return self._text.lines

    def filled_lines(self) -> Iterator[tuple[str, str]]:
        """Each line that is not blank, without its line end, after its place for messages."""
        return ((f"line {number}", line.rstrip("\n")) for number, line in enumerate(self.lines, 1) if line.strip())

    @property
    def starts_like_json(self) -> bool:
        first = self.filled_top[0]
        is_named_as_text = self.extension in PROSE_EXTENSIONS + TABLE_EXTENSIONS
        return bool(_JSON_START.match(first) or (_JSON_NUMBERS.match(first) and not is_named_as_text))

    @functools.cached_property
    def document(self) -> Any:
        """The whole file as one JSON value. This uses up `lines`."""
        return parse_json(self.path, self.lines)

    def library(self, module: str) -> ModuleType:
        """Imports the optional library that this file needs."""
        try:
            return importlib.import_module(module)
        except ImportError:
            raise DataError(
                f"{self.path} needs an extra: pip install 'fastproto-torch[formats]', or '.[formats]' in a checkout"
            ) from None
