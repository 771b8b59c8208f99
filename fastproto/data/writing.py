"""Writes rows as CSV, TSV or JSON lines, to a file that appears only when it is whole."""

import csv
import json
import os
import re
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fastproto.arguments import argument
from fastproto.data.text import PathLike, printable

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d*\.?\d*")


def draft_of(path: Path) -> Path:
    """A hidden name beside `path`, for a file that is still being written."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def replacing(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Opens a draft, which takes the place of `path` in one step if nothing goes wrong."""
    draft = draft_of(path)
    try:
        with draft.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if error.filename == str(draft):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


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


def _write(file: IO[str], rows: Iterable[Mapping[str, Any]], suffix: str) -> int:
    writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",", lineterminator="\n")
    count = 0
    for count, row in enumerate(rows, 1):
        if suffix in (".jsonl", ".ndjson"):
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
        elif suffix == ".json":
            file.write(("[" if count == 1 else ",\n") + json.dumps(row, ensure_ascii=False))
        else:
            if count == 1:
                writer.writerow(row.keys())
            writer.writerow([_as_text(x, file.isatty()) for x in row.values()])
    if suffix == ".json":
        file.write("]\n")
    return count


def write_rows(path: PathLike | None, rows: Iterable[Mapping[str, Any]]) -> int:
    """The name's ending picks the format; no path means CSV on standard output. Returns the number of rows."""
    if path is None:
        return _write(sys.stdout, rows, ".csv")
    path = Path(path)
    is_stream = path.exists() and not path.is_file()  # a pipe or a device, which cannot be replaced
    options: dict[str, Any] = {"encoding": "utf-8", "newline": ""}
    with path.open("w", **options) if is_stream else replacing(path.resolve(), "w", **options) as file:
        return _write(file, rows, path.suffix.lower())
