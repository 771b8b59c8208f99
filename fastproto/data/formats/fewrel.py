"""FewRel's JSON: {label: [{"tokens": [...], "h": [name, id, [[positions], ...]], "t": ...}, ...]}."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastproto.data.examples import Example, Span
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.options import ReadOptions
from fastproto.data.text import DataError, PathLike


def recognises(file: DataFile, options: ReadOptions) -> bool:
    """Its rows have tokens or entities, and no label of their own."""
    if not file.starts_like_json or not isinstance(file.document, dict):
        return False
    first_rows = [rows[0] for rows in file.document.values() if isinstance(rows, list) and rows]
    return any(isinstance(row, dict) and row.keys() & {"tokens", "h"} and "label" not in row for row in first_rows)


def read(file: DataFile, options: ReadOptions) -> list[Example]:
    path = file.path
    options.check_splits(path, [])
    examples = []
    for label, rows in file.document.items():
        if not isinstance(rows, list) or not rows:
            raise DataError(f"{path}: class {label!r} must be a list of one or more sentences")
        for number, row in enumerate(rows, 1):
            try:
                examples.append(_example(row, label))
            except ValueError as error:
                raise DataError(f"{path}, class {label!r}, sentence {number}: {error}") from None
    return examples


def _example(row: Any, label: str) -> Example:
    tokens = row.get("tokens") if isinstance(row, dict) else None
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        raise ValueError('expected an object whose "tokens" is a list of strings')
    example = Example(tuple(map(str.strip, tokens)), label, _span(row, "h"), _span(row, "t"))
    # FewRel has a few tokens of white space alone. Without them a sentence reads the same in every format.
    words = [i for i, token in enumerate(example.tokens) if token]
    return example if len(words) == len(tokens) else example.keeping(words)


def _span(row: dict[str, Any], key: str) -> Span | None:
    """An entity's first mention."""
    match row.get(key):
        case None:
            return None
        case [_, _, [[*positions], *_]] if positions and all(map(_is_whole, positions)):
            return int(min(positions)), int(max(positions)) + 1
    raise ValueError(f'"{key}" must be [name, id, [[token positions], ...]], with whole numbers for positions')


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | float) and value % 1 == 0


def write_fewrel(path: PathLike, examples: Iterable[Example]) -> None:
    classes: dict[str, list[dict[str, Any]]] = {}
    for example in examples:
        row: dict[str, Any] = {"tokens": example.tokens}
        for key, span in [("h", example.head), ("t", example.tail)]:
            if span:
                row[key] = [" ".join(example.tokens[slice(*span)]), "", [list(range(*span))]]
        classes.setdefault(example.label, []).append(row)
    Path(path).write_text(json.dumps(classes), encoding="utf-8")
