"""JSON and JSON lines as tables."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from fastproto.data.columns import Layout, Row, plain, texts_and_labels
from fastproto.data.text import DataError, PathLike, parse_json

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test"}


def is_record(line: str) -> bool:
    """Whether a line is one whole row, and not a whole document."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    cells = list(value.values()) if isinstance(value, dict) else value
    return isinstance(cells, list) and any(isinstance(cell, str) for cell in cells)


def _cell(value: Any) -> str:
    """A list or an object reads as empty, so it is never taken for a text or a label."""
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None or isinstance(value, list | dict) or value != value:
        return ""
    # JSON can hold half of a surrogate pair, which no encoding can write.
    return str(value).strip().encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _of_records(path: PathLike, records: Iterable[tuple[str, Any]], layout: Layout) -> Iterator[tuple[str, str, str]]:
    records = iter(records)
    sample = list(itertools.islice(records, 100))
    if not sample:
        raise DataError(f"{path} holds no rows")
    keyed = isinstance(sample[0][1], dict)
    if keyed:
        names = list(dict.fromkeys(key for _, record in sample if isinstance(record, dict) for key in record))
    else:
        names = [str(i + 1) for i in range(len(sample[0][1]) if isinstance(sample[0][1], list) else 1)]
        if len(names) == 2 and layout.text_column is None and layout.label_column is None:
            layout = replace(layout, text_column="1", label_column="2")

    def rows() -> Iterator[Row]:
        for place, record in itertools.chain(sample, records):
            if isinstance(record, dict) != keyed:
                raise DataError(f"{path}, {place}: expected {'an object' if keyed else 'a list'} like the first row")
            cells = map(record.get, names) if keyed else record if isinstance(record, list) else [record]
            yield place, list(map(_cell, cells))

    return texts_and_labels(path, names, rows(), replace(layout, header=False))


def of_lines(path: PathLike, lines: Iterable[str], layout: Layout) -> Iterator[tuple[str, str, str]]:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    return _of_records(path, ((f"line {n}", parse_json(path, [line.rstrip()], n)) for n, line in filled), layout)


def _numbered(records: Iterable[Any], where: str = "") -> Iterator[tuple[str, Any]]:
    return ((f"{where}row {number}", record) for number, record in enumerate(records, 1))


def of_document(path: PathLike, document: Any, layout: Layout) -> Iterator[tuple[str, str, str]]:
    """A list of rows; or an object of splits, of columns, or of each label's texts."""
    if isinstance(document, list):
        return _of_records(path, _numbered(document), layout)
    if not isinstance(document, dict) or not document:
        raise DataError(f"{path} holds no sentences")
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    nested = [key for key, rows in lists.items() if rows and isinstance(rows[0], list | dict)]
    if nested or layout.splits or (lists and set(map(plain, lists)) <= _SPLITS):
        layout.check_splits(path, lists)
        if len(lists) > 1 and not layout.splits:
            raise DataError(f"{path} has the splits {', '.join(list(lists)[:20])}; choose with {layout.split_flag}")
        chosen = [key for key in lists if not layout.splits or plain(key) in layout.splits]
        records = itertools.chain.from_iterable(_numbered(lists[key], f"split {key!r}, ") for key in chosen)
        return _of_records(path, records, replace(layout, split=None))
    if all(isinstance(value, dict) for value in document.values()):  # as pandas writes a table
        index = dict.fromkeys(key for column in document.values() for key in column)
        lists = {name: list(map(column.get, index)) for name, column in document.items()}
    elif len(lists) < len(document):
        odd = next(key for key in document if key not in lists)
        raise DataError(f"{path}: {odd!r} must be a list of texts or of rows")
    if sum(map(layout.is_known, lists)) >= 1 + layout.labelled or lists.keys() != document.keys():
        columns = itertools.zip_longest(*lists.values())
        return _of_records(path, _numbered(dict(zip(lists, cells, strict=True)) for cells in columns), layout)
    logging.getLogger("fastproto").info(f"{path}: each key is a label, and its list holds the texts")
    empty = next((label for label, texts in lists.items() if not texts), None)
    if empty is not None:
        raise DataError(f"{path}: class {empty!r} must be a list of one or more sentences")
    pairs = (
        (place, [text, key]) for key, texts in lists.items() for place, text in _numbered(texts, f"class {key!r}, ")
    )
    return _of_records(path, pairs, replace(layout, text_column=None, label_column=None))
