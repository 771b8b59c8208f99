"""A folder for each class, with a text in each file. Queries may also be files straight in one folder."""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastproto.data import limits
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.tables.names import listed
from fastproto.data.formats.tables.rows import Row, examples_of_pairs
from fastproto.data.source import DataError
from fastproto.data.text import read_lines

_LEFT_BY_SYSTEMS = ("__MACOSX", "Thumbs.db", "desktop.ini")
_NOT_ONE_TEXT = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".yml", ".yaml", ".pdf", ".docx", ".rtf")


def recognises(file: DataFile) -> bool:
    """Any folder is tried."""
    return True


def read(file: DataFile) -> Iterator[Any]:
    folder = Path(file.path)
    options = file.options
    subfolders = {path.name: path for path in entries(folder) if path.is_dir()}
    has_splits = any(path.is_dir() for subfolder in subfolders.values() for path in entries(subfolder))
    roots = [folder]
    if has_splits and options.splits:
        chosen, options = options.chosen_parts(folder, subfolders)
        roots = [subfolders[name] for name in chosen]
    return examples_of_pairs(folder, itertools.chain.from_iterable(_rows(root, options) for root in roots), options)


def entries(folder: Path) -> list[Path]:
    """Without hidden files, and those that operating systems leave."""
    return sorted(x for x in folder.iterdir() if not x.name.startswith(".") and x.name not in _LEFT_BY_SYSTEMS)


def _rows(root: Path, options: ReadOptions) -> Iterator[Row]:
    classes = [path for path in entries(root) if path.is_dir()]
    loose = [path.name for path in entries(root) if not path.is_dir()]
    if not classes and options.labelled:
        raise DataError(f"{root} has neither a folder for each class nor a seq.in; name a file in it")
    if options.labelled and loose:
        warnings.warn(f"{root}: {listed(loose)} are in no class's folder, and are not read", stacklevel=2)
    else:
        yield from (Row(f"file {name}", [_text_of(root / name, options)]) for name in loose)
    for folder in classes:
        paths = entries(folder)
        if not paths:
            warnings.warn(f"{folder} is empty, so it gives no class", stacklevel=2)
        for path in paths:
            yield Row(f"file {path.relative_to(root)}", [_text_of(path, options), folder.name])


def _text_of(path: Path, options: ReadOptions) -> str:
    if path.is_dir():
        raise DataError(
            f"{path} is a folder, where a class's texts were expected; if {path.parent.name} is a split, choose it "
            f"with {options.argument('split')}"
        )
    if Path(path.name.lower().removesuffix(".gz")).suffix in _NOT_ONE_TEXT:
        raise DataError(f"{path} is no plain text, as each file in a folder must be; if it is a table, name it itself")
    lines = []
    length = 0
    for line in read_lines(path, options.encoding):
        lines.append(line)
        length += len(line)
        if length > limits.TEXT + 1:  # which is enough for it to be refused
            break
    return "".join(lines).removesuffix("\n")
