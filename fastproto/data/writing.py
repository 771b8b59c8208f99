"""Writes rows as CSV, TSV or JSON lines, to a file that appears only when it is whole."""

import csv
import errno
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fastproto.arguments import argument
from fastproto.data.drafts import drafting
from fastproto.data.source import PathLike
from fastproto.data.text import printable

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_NUMBER = re.compile(r"[+-]?\d*(?:\.\d*)?")
# One word with a letter in it. A call, a link to another program and a sum all need other characters.
_INERT_ID = re.compile(r"[+\-@](?=[\d.\-]*[^\W\d])[\w.\-]+")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class KeptText(str):
    """A cell that is copied from the input, and that the user may join on."""


@contextmanager
def naming_if_full(path: PathLike) -> Iterator[None]:
    """The system's error for a full disk names no file, so this adds `path` to it."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno in _NO_ROOM:
            error.filename = str(path)
        raise


@contextmanager
def replacing(path: Path, mode: str, like: Path | None = None, **options: Any) -> Iterator[IO[Any]]:
    """Opens a draft, which takes the place of `path` in one step if nothing goes wrong.

    A link is followed. The draft has the permissions of the file that it replaces, or else those of `like`.
    """
    target = path.resolve()
    with naming_if_full(path), drafting(target, shown_as=path) as draft:
        with draft.open(mode, **options) as file:
            copy_permissions(target if target.exists() else like, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)


def copy_permissions(old: Path | None, new: Path) -> None:
    """The mode, and the group and owner as far as this user may set them."""
    if old is None or not old.exists():
        return
    if hasattr(os, "chown"):
        status = old.stat()
        with suppress(OSError):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    with suppress(OSError):  # some file systems have no modes
        shutil.copymode(old, new)


def is_stream(path: PathLike) -> bool:
    """A pipe or a device, which cannot be replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def check_new(path: PathLike, overwrite: bool) -> None:
    """Raises now what writing to `path` would raise after the work is done."""
    if os.path.isdir(path):
        raise IsADirectoryError(f"{path} is a folder; name a file")
    if os.path.isfile(path) and not overwrite:
        raise FileExistsError(f"{path} exists; {argument('overwrite', True)} replaces it")
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {Path(path).parent}")


def _as_text(value: Any, terminal: bool) -> Any:
    """A spreadsheet would run a cell that starts like a formula, and a terminal would obey control characters."""
    if not isinstance(value, str):
        return value
    if isinstance(value, KeptText) and _INERT_ID.fullmatch(value):
        return value
    value = printable(value) if terminal else value
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def _as_json(row: Mapping[str, Any]) -> str:
    """Characters that some programs take for line ends are escaped, as are those that UTF-8 cannot hold."""
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(row, ensure_ascii=False))


class _EndingInLineFeeds:
    """Python's CSV writer quotes a carriage return only if rows end in one, so it ends them so, and this drops it."""

    def __init__(self, file: IO[str]) -> None:
        self.file = file

    def write(self, row: str) -> int:
        return self.file.write(row.removesuffix("\r\n") + "\n")


def _write(file: IO[str], rows: Iterable[Mapping[str, Any]], suffix: str, flush: bool) -> int:
    writer = csv.writer(_EndingInLineFeeds(file), delimiter="\t" if suffix == ".tsv" else ",")
    is_terminal = file.isatty()
    count = 0
    for count, row in enumerate(rows, 1):
        if suffix in (".jsonl", ".ndjson"):
            file.write(_as_json(row) + "\n")
        elif suffix == ".json":
            file.write(("[" if count == 1 else ",\n") + _as_json(row))
        else:
            if count == 1:
                writer.writerow([_as_text(name, is_terminal) for name in row])
            writer.writerow([_as_text(x, is_terminal) for x in row.values()])
        if flush:
            file.flush()
    if suffix == ".json":
        file.write("]\n" if count else "[]\n")
    return count


def write_rows(path: PathLike | None, rows: Iterable[Mapping[str, Any]], flush: bool = False) -> int:
    """The name's ending picks the format; no path means CSV on standard output. Returns the number of rows.

    With `flush`, a reader gets each row at once.
    """
    with text_file(path) as file:
        return _write(file, rows, ".csv" if path is None else Path(path).suffix.lower(), flush)


@contextmanager
def text_file(path: PathLike | None) -> Iterator[IO[str]]:
    """Opens UTF-8 for writing, or standard output if there is no path. A regular file appears only when it is whole."""
    if path is None:
        with naming_if_full("standard output"):
            yield sys.stdout
            sys.stdout.flush()
    elif is_stream(path):
        with naming_if_full(path), open(path, "w", encoding="utf-8", newline="") as stream:
            yield stream
    else:
        with replacing(Path(path), "w", encoding="utf-8", newline="") as file:
            yield file


def write_text(path: PathLike | None, text: str) -> None:
    """No path means standard output."""
    with text_file(path) as file:
        file.write(text)
