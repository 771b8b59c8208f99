"""The table that `suggest` writes for someone to fill in, and how it is read back after a spreadsheet has had it.

It is known by its columns `row`, `suggested` and `label`, which the table of `audit` has too.
"""

import base64
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from fastproto.data.examples import Embedded, Example, ImageFile
from fastproto.data.formats.options import ColumnNames, ReadOptions
from fastproto.data.formats.tables.cells import Faulty, as_string, is_missing, preview
from fastproto.data.formats.tables.names import plain
from fastproto.data.formats.tables.splits import SPLIT
from fastproto.data.images import image_file
from fastproto.data.source import DataError, PathLike
from fastproto.data.tokenizer import ENTITY_TAG
from fastproto.data.writing import KeptText
from fastproto.settings.evaluation import AnswerConfig

SUGGESTED = ("suggested", "suggested_2", "suggested_3")
_IMAGE = "image checksum"  # beside it, the text is an image's path
_VECTOR = re.compile(r"float32:(\d+):([A-Za-z0-9+/=]*)")  # a spreadsheet would round numbers, or split them
# A spreadsheet would turn such a text into a number, a date or a truth value.
_CONVERTED = r"\s*(?i:true|false|[-+(]?[$€£]?[.,]?\d[\d\s.,:/%$€£)e+-]*(?:[ap]m)?)\s*\Z"
_GUARDED = re.compile(rf"'(?=\s*[=+\-@]|[\t\r]|{_CONVERTED})")
_NUMBER = re.compile(r"[+-]?\d+(?:\.\d+)?")


def sheet_row(number: int, query: Any, labels: Sequence[Any], probabilities: Sequence[float]) -> dict[str, Any]:
    row: dict[str, Any] = {"row": number, "text": _with_entities(query)}
    for name, label, probability in zip(SUGGESTED, labels, probabilities, strict=False):
        row |= {name: label, name.replace("suggested", "probability"): round(probability, 4)}
    row["label"] = ""
    if isinstance(query, Embedded) and query.vector.ndim == 1:
        row["vector"] = f"float32:{len(query.vector)}:{base64.b64encode(query.vector.astype('<f4').tobytes()).decode()}"
    if isinstance(query, ImageFile):
        row[_IMAGE.replace(" ", "_")] = _checksum(query)
    return row


def _checksum(image: ImageFile) -> str:
    return f"sha256:{image.digest[:8].hex()}"


def _with_entities(query: Any) -> str:
    if not isinstance(query, Example) or not query.head or not query.tail or ENTITY_TAG.search(query.as_written()):
        return query.as_written()
    tokens = list(query.tokens)
    for (start, stop), tag in [(query.head, "e1"), (query.tail, "e2")]:
        tokens[start] = f"<{tag}>{tokens[start]}"
        tokens[stop - 1] += f"</{tag}>"
    return " ".join(tokens)


def with_kept_cells(row: dict[str, Any], cells: dict[str, Any]) -> dict[str, Any]:
    """They follow the text. One whose name would mean something when the sheet is read gets the prefix input_."""
    result = {name: row[name] for name in ("row", "text")}
    for name, cell in cells.items():
        while plain(name) in map(plain, [*row, *result, "vector", _IMAGE, SPLIT]):
            name = f"input_{name}"
        result[name] = KeptText(cell) if isinstance(cell, str) else cell
    return result | row


def for_spreadsheets(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Guards texts and labels with an apostrophe, as the writer does formulas. Excel knows UTF-8 only by its mark."""

    def guarded(name: str, cell: Any) -> Any:
        is_at_risk = name in ("text", *SUGGESTED) and isinstance(cell, str) and re.match(_CONVERTED, cell)
        return f"'{cell}" if is_at_risk and not re.fullmatch(r"0|[1-9]\d{0,10}", cell) else cell

    is_ascii = all(str(x).isascii() for row in rows for pair in row.items() for x in pair)
    first = "row" if is_ascii else "\ufeffrow"
    return [{first if name == "row" else name: guarded(name, cell) for name, cell in row.items()} for row in rows]


def is_sheet(names: Sequence[str]) -> bool:
    return {"row", "suggested", "label"} <= set(map(plain, names))


def read_sheet(
    path: PathLike, names: Sequence[str], rows: Iterable[Any], options: ReadOptions
) -> tuple[list[Any], ReadOptions]:
    """The `Row`s that were filled in, as they were written; and options that choose the sheet's own columns."""
    columns = list(map(plain, names))
    rows = [row._replace(cells=list(map(_as_it_was, row.cells))) for row in rows]
    options = _with_own_columns(path, columns, options)
    if not options.labelled or plain(str(options.label_column or "label")) != "label":
        return rows, options
    label = columns.index("label")
    suggested = [i for i, name in enumerate(columns) if name in map(plain, SUGGESTED)]
    classes = {preview(row.cells[i]) for row in rows for i in suggested if i < len(row.cells)}
    filled = [row for row in rows if label < len(row.cells) and _names_a_class(row.cells[label], classes)]
    if not filled:
        raise DataError(f"{path} has nothing in its column 'label'; fill in some rows, and save it")
    if len(filled) < len(rows):
        logging.getLogger("fastproto").info(f"{path}: passed over {len(rows) - len(filled)} rows whose label is empty")
    _restore_numbers(filled, label, classes)
    return filled, options


def lists_images(names: Sequence[str]) -> bool:
    return {"text", _IMAGE} <= set(map(plain, names))


def images_of_sheet(path: PathLike, names: Sequence[str], rows: Iterable[Any], labelled: bool) -> Iterator[ImageFile]:
    """Each file must still be the one that was suggested."""
    for row in rows:
        cells = dict(zip(map(plain, names), row.cells, strict=False))
        try:
            label = as_string(cells.get("label"), "label").strip() if labelled else ""
            image = image_file(as_string(cells.get("text"), "text"), label)
        except ValueError as error:
            raise DataError(f"{path}, {row.place}: {error}") from None
        if preview(cells.get(_IMAGE)) != _checksum(image):
            raise DataError(f"{path}, {row.place}: {image.text} is not the image that was suggested")
        yield image


def _with_own_columns(path: PathLike, columns: list[str], options: ReadOptions) -> ReadOptions:
    """A column's number, or a name that the sheet lacks, was given for the user's own tables."""
    own = ColumnNames("text", "label", "vector" if "vector" in columns else None)
    options = replace(options, remembered=own, on_columns=None)
    named = {"text": options.text_columns, "label": [options.label_column], "vector": [options.vector_column]}
    for role, wanted in named.items():
        if role in columns and any(name is not None and plain(str(name)) not in columns for name in wanted):
            logging.getLogger("fastproto").info(f"{path} is a table to fill in, so its own column {role!r} is read")
            unnamed: dict[str, Any] = {f"{role}_column": None}
            options = replace(options, **unnamed)
    return options


def _names_a_class(cell: Any, classes: set[str]) -> bool:
    """The words with which a classifier rejects count as an empty cell, unless they are one of its classes."""
    if not isinstance(cell, str):
        return not is_missing(cell)
    return bool(cell.strip()) and (cell.strip() in classes or cell.strip().lower() != AnswerConfig.reject_label)


def _as_it_was(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    if vector := _VECTOR.fullmatch(cell.strip()):
        try:
            return np.frombuffer(base64.b64decode(vector[2]), "<f4").reshape(int(vector[1]))
        except ValueError:
            return Faulty("has been cut short")
    return cell[1:] if _GUARDED.match(cell) else cell


def _restore_numbers(rows: list[Any], label: int, classes: set[str]) -> None:
    """Where someone typed the class 007, a spreadsheet saves 7."""
    spellings: dict[Decimal, list[str]] = {}
    for name in filter(_NUMBER.fullmatch, classes):
        spellings.setdefault(Decimal(name), []).append(name)
    for row in rows:
        typed = preview(row.cells[label])
        if _NUMBER.fullmatch(typed) and len(found := spellings.get(Decimal(typed), [])) == 1:
            row.cells[label] = found[0]
