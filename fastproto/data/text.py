"""The one place where a user's file becomes text: encodings, line ends and JSON."""

import codecs
import io
import itertools
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import IO, Any

from fastproto.data import limits

PathLike = str | os.PathLike[str]

_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_ARCHIVES = {b"\x1f\x8b": "a gzip file", b"PK\x03\x04": "a zip archive", b"\xfd7zXZ": "an xz file"}
_DOUBLE_BYTES = re.compile(rb"[\xa1-\xfe]{6}|[\xb0-\xfe][\xa1-\xfe]{3}")  # no Western word has such a run of accents
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


class DataError(ValueError):
    """A file cannot be read. The message names it, and the line where there is one."""


class NumberAsWritten(float):
    """A number that prints as it was written, so that the label 1.10 stays 1.10."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def printable(text: str) -> str:
    """Control characters from a user's file must not reach a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _encoding(path: PathLike, start: bytes) -> str:
    for magic, kind in _ARCHIVES.items():
        if start.startswith(magic):
            workbook = str(path).lower().endswith((".xlsx", ".ods"))
            raise DataError(f"{path} is " + ("a workbook; save it as CSV" if workbook else f"{kind}; unpack it first"))
    return next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), "utf-8")


def _lines_within_limit(path: PathLike, file: IO[str]) -> Iterator[str]:
    """The file's lines. One that is too long is refused before more of it is read."""
    for number in itertools.count(1):
        limit = limits.LINE
        line = file.readline(limit + 1)
        if len(line) > limit and line[-1] != "\n" and "\0" not in line:
            if line[:1000].lstrip("\ufeff \t").startswith(("{", "[")):
                line += file.readline(limits.JSON_LINE - limit)
                limit = limits.JSON_LINE
            if len(line) > limit and line[-1] != "\n":
                raise DataError(f"{path}, line {number} is longer than the limit of {limit:,} characters")
        if not line:
            return
        yield line


def read_lines(path: PathLike) -> Iterator[str]:
    """The lines of a file in UTF-8, UTF-16 or UTF-32 with a mark, or Windows-1252, with any line ends, streamed."""
    warned = False
    with open(path, "rb") as file:
        encoding = _encoding(path, file.peek(8))
        decoded = io.TextIOWrapper(file, encoding, "surrogateescape")
        try:
            for number, line in enumerate(_lines_within_limit(path, decoded), 1):
                if "\0" in line:
                    raise DataError(
                        f"{path}, line {number}: this is binary data, or UTF-16 without a byte-order mark; "
                        "save it as UTF-8 text"
                    )
                if not line.isascii() and _NOT_UTF8.search(line):
                    raw = line.encode("utf-8", "surrogateescape")
                    if _DOUBLE_BYTES.search(raw):
                        raise DataError(
                            f"{path}, line {number} is not UTF-8, and looks like GBK, EUC-KR or another national "
                            "encoding; save it as UTF-8"
                        )
                    line = raw.decode("cp1252")
                    if not warned:
                        warnings.warn(f"{path}, line {number} is not UTF-8; reading it as Windows-1252", stacklevel=2)
                    warned = True
                yield line.lstrip("\ufeff")  # files that were joined have marks in the middle too
        except UnicodeDecodeError as error:
            raise DataError(f"{path} is not valid {encoding.upper()} text ({error.reason}); save it as UTF-8") from None


def first_and_all(path: PathLike) -> tuple[str, Iterator[str]]:
    """The first line that is not blank, stripped, and all the lines. The file is read once, so it may be a pipe."""
    lines = read_lines(path)
    seen = []
    for line in lines:
        seen.append(line)
        if line.strip():
            return line.strip(), itertools.chain(seen, lines)
    raise DataError(f"{path} is empty")


def parse_json(path: PathLike, lines: Iterable[str], first_line: int = 1, number: type = NumberAsWritten) -> Any:
    """`first_line` is where the lines stand in the file, and `number` is the type of numbers with a point."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise DataError(f"{path}: the key {key!r} occurs twice in one object, and one value would be lost")
            result[key] = value
        return result

    try:
        return json.loads("".join(lines), object_pairs_hook=without_repeats, parse_float=number)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path}, line {error.lineno + first_line - 1}, column {error.colno}: not valid JSON ({error.msg})"
        ) from None
    except RecursionError:
        raise DataError(f"{path}: the JSON is nested too deeply") from None
    except DataError:
        raise
    except ValueError:  # Python's own limit
        raise DataError(f"{path}: the JSON holds a whole number of thousands of digits") from None
