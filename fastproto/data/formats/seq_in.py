"""A folder with the files `seq.in` and `label`, whose lines are the texts and their labels. Or a folder of such."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastproto.data.formats.file import DataFile
from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.tables.rows import Row, examples_of_pairs
from fastproto.data.source import DataError, PathLike

TEXTS = "seq.in"
LABELS = "label"


def folder_of(path: PathLike) -> Path | None:
    """The folder, if `path` is one of the two files in it."""
    path = Path(path)
    is_part = path.name in (TEXTS, LABELS) and all(path.with_name(name).is_file() for name in (TEXTS, LABELS))
    return path.parent if is_part else None


def _splits(folder: Path) -> dict[str, Path]:
    return {path.parent.name: path.parent for path in sorted(folder.glob(f"*/{TEXTS}"))}


def recognises(file: DataFile) -> bool:
    return Path(file.path, TEXTS).exists() or bool(_splits(Path(file.path)))


def read(file: DataFile) -> Iterator[Any]:
    folder = Path(file.path)
    options = file.options
    splits = _splits(folder)
    if (folder / TEXTS).exists() or not splits:
        return _read_folder(folder, options)
    chosen, options = options.chosen_parts(folder, splits)
    return itertools.chain.from_iterable(_read_folder(splits[name], options) for name in chosen)


def _read_folder(folder: Path, options: ReadOptions) -> Iterator[Any]:
    if options.labelled and not (folder / LABELS).exists():
        raise DataError(f"{folder} has no file named {LABELS}, so its texts have no labels")
    texts = DataFile(folder / TEXTS, options).lines
    labels = DataFile(folder / LABELS, options).lines if options.labelled else iter([])
    pairs = enumerate(itertools.zip_longest(texts, labels, fillvalue=""), 1)
    rows = (
        Row(f"line {number}", [text.rstrip("\n"), label]) for number, (text, label) in pairs if (text + label).strip()
    )
    return examples_of_pairs(folder, rows, options)
