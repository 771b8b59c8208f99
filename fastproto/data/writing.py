"""Writes rows as CSV, TSV or JSON lines, to a file that appears only when it is whole."""

import csv
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from fastproto.arguments import argument
from fastproto.data.source import PathLike
from fastproto.data.text import printable

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_NUMBER = re.compile(r"[+-]?\d*\.?\d*")


def draft_of(path: Path) -> Path:
    """A hidden name beside `path`, for a file that is still being written."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def replacing(path: Path, mode: str, like: Path | None = None, **options: Any) -> Iterator[IO[Any]]:
    """Opens a draft, which takes the place of `path` in one step if nothing goes wrong.

    A link is followed. The draft has the permissions of the file that it replaces, or else those of `like`.
    """
    target = path.resolve()
    draft = draft_of(target)
    try:
        with draft.open(mode, **options) as file:
            copy_permissions(target if target.exists() else like, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.filename == str(draft):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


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
    count = 0
    for count, row in enumerate(rows, 1):
        if suffix in (".jsonl", ".ndjson"):
            file.write(_as_json(row) + "\n")
        elif suffix == ".json":
            file.write(("[" if count == 1 else ",\n") + _as_json(row))
        else:
            if count == 1:
                writer.writerow(row.keys())
            writer.writerow([_as_text(x, file.isatty()) for x in row.values()])
        if flush:
            file.flush()
    if suffix == ".json":
        file.write("]\n" if count else "[]\n")
    return count


def write_rows(path: PathLike | None, rows: Iterable[Mapping[str, Any]], flush: bool = False) -> int:
    """The name's ending picks the format; no path means CSV on standard output. Returns the number of rows.

    With `flush`, a reader gets each row at once.
    """
    if path is None:
        return _write(sys.stdout, rows, ".csv", flush)
    with text_file(path) as file:
        return _write(file, rows, Path(path).suffix.lower(), flush)


def text_file(path: PathLike) -> AbstractContextManager[IO[str]]:
    """Opens UTF-8 for writing. Unless it is a pipe or a device, it appears only when it is whole."""
    options: dict[str, Any] = {"encoding": "utf-8", "newline": ""}
    return Path(path).open("w", **options) if is_stream(path) else replacing(Path(path), "w", **options)


def write_text(path: PathLike | None, text: str) -> None:
    """No path means standard output."""
    with nullcontext(sys.stdout) if path is None else text_file(path) as file:
        file.write(text)
