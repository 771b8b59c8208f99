"""The one place where a user's file becomes text: lines, and JSON."""

import io
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import IO, Any

from fastproto.arguments import argument
from fastproto.data import limits
from fastproto.data.source import DataError, PathLike, Source

# The encodings in common use. With all that chardet knows, it often takes a short Western file for a rare one.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS += ["cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "koi8-r"]
_ENCODINGS += ["gb18030", "big5", "cp932", "euc-jp", "cp949"]
_UNDECODED = re.compile("[\udc80-\udcff]")


class NumberAsWritten(float):
    """A number that prints as it was written, so that the label 1.10 stays 1.10."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def printable(text: str) -> str:
    """Control characters from a user's file must not reach a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def read_lines(file: PathLike | Source, encoding: str | None = None, remedy: str | None = None) -> Iterator[str]:
    """The lines of a file, streamed. Every line end becomes a line feed.

    Args:
        encoding: by default chardet's choice.
        remedy: what messages advise if the encoding is wrong.
    """
    source = file if isinstance(file, Source) else Source(file)
    path = source.path
    remedy = remedy or f"save it as UTF-8, or name its {argument('encoding')}"
    if encoding is None:
        import chardet  # here, so that the models and the bench run without it

        found = chardet.detect(source.start, max_bytes=limits.START, include_encodings=_ENCODINGS)["encoding"]
        encoding = "utf-8" if found in (None, "ascii") else str(found)
        if not encoding.lower().startswith("utf"):
            warnings.warn(f"{path} is read as {encoding}; if that is wrong, {remedy}", stacklevel=2)
    try:
        decoded = io.TextIOWrapper(source.stream(), encoding, "surrogateescape")
        for number, line in enumerate(_lines_within_limit(path, decoded), 1):
            if "\0" in line or (not line.isascii() and _UNDECODED.search(line)):
                raise DataError(f"{path}, line {number} is binary data, or is not {encoding} text; {remedy}")
            yield line.lstrip("\ufeff")  # files that were joined have byte-order marks in the middle too
    except (UnicodeError, LookupError) as error:
        raise DataError(f"{path} cannot be read as {encoding} text ({error}); {remedy}") from None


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


def first_and_all(path: PathLike, lines: Iterator[str] | None = None) -> tuple[str, Iterator[str]]:
    """The first line that is not blank, stripped, and all the lines."""
    lines = lines or read_lines(path)
    for blank_lines, line in enumerate(lines):
        if line.strip():
            return line.strip(), itertools.chain(itertools.repeat("\n", blank_lines), [line], lines)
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
