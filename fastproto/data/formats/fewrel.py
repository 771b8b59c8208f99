"""FewRel's JSON: an object from each label to its sentences."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastproto.data.examples import Example
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.relations import fewrel as layout
from fastproto.data.formats.relations import refuse_unplaced_entities
from fastproto.data.source import DataError, PathLike
from fastproto.data.writing import replacing


def recognises(file: DataFile) -> bool:
    """Its rows have tokens or entities, and no label of their own."""
    if not file.starts_like_json or not isinstance(file.document, dict):
        return False
    first_rows = [rows[0] for rows in file.document.values() if isinstance(rows, list) and rows]
    objects = [row for row in first_rows if isinstance(row, dict)]
    return any(row.keys() & {"tokens", "h"} and not row.keys() & {"label", "relation"} for row in objects)


def read(file: DataFile) -> list[Example]:
    path = file.path
    file.options.check_splits(path, [])
    if not isinstance(file.document, dict):
        raise DataError(f"{path} must hold an object from each label to its sentences")
    examples = []
    for label, rows in file.document.items():
        if not isinstance(rows, list) or not rows or not label.strip():
            raise DataError(f"{path}: class {label!r} must have a name, and a list of one or more sentences")
        unmarked = [row for row in rows if isinstance(row, dict) and "h" not in row]
        refuse_unplaced_entities(f"{path}, class {label!r}", unmarked, "tokens", file.options)
        for number, row in enumerate(rows, 1):
            try:
                examples.append(layout.example(row if isinstance(row, dict) else {}, label))
            except ValueError as error:
                raise DataError(f"{path}, class {label!r}, sentence {number}: {error}") from None
    return examples


def fewrel_row(example: Example) -> dict[str, Any]:
    row: dict[str, Any] = {"tokens": list(example.tokens)}
    for key, span in [("h", example.head), ("t", example.tail)]:
        if span:
            row[key] = [" ".join(example.tokens[slice(*span)]), "", [list(range(*span))]]
    return row


def fewrel_json(examples: Iterable[Example]) -> str:
    classes: dict[str, list[dict[str, Any]]] = {}
    for example in examples:
        classes.setdefault(example.label, []).append(fewrel_row(example))
    return json.dumps(classes)


def write_fewrel(path: PathLike, examples: Iterable[Example]) -> None:
    with replacing(Path(path), "w", encoding="utf-8") as file:
        file.write(fewrel_json(examples))
