"""Reads data files of any known format."""

import itertools
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from fastproto.data import embeddings, json_tables
from fastproto.data.columns import Layout, texts_and_labels
from fastproto.data.delimited import table
from fastproto.data.examples import Example
from fastproto.data.fewrel import is_fewrel, parse_fewrel
from fastproto.data.semeval import is_semeval, parse_semeval
from fastproto.data.text import DataError, PathLike, first_and_all, parse_json
from fastproto.data.words import example_of

_JSON = re.compile(r'\{|\[\s*(?:$|["{\[\]]|-?[\d.]+\s*(?:,|\]$))')  # and not a text such as "[urgent] ..."


def read_examples(
    *paths: PathLike,
    text_column: str | None = None,
    label_column: str | None = None,
    split: str | None = None,
    header: bool = True,
) -> list[Any]:
    """The labelled rows of these files, pooled. The content tells the format, not the name.

    Texts come as `Example` and ready-made vectors as `Embedded`. Columns that are not named are guessed where that is
    plain, and the guess goes to the logger `fastproto`. `split` may join several names by commas.
    """
    return read_with(Layout(text_column, label_column, split, header), *paths)


def read_with(layout: Layout, *paths: PathLike) -> list[Any]:
    spellings: dict[str, str] = {}

    def respelt(example: Any) -> Any:
        """An accent may be one character or two. Labels that differ in that alone take the first one's spelling."""
        label = spellings.setdefault(unicodedata.normalize("NFC", example.label), example.label)
        if label == example.label:
            return example
        return replace(example, label=label) if isinstance(example, Example) else example._replace(label=label)

    return [respelt(example) for path in paths for example in _stream(path, layout)]


def stream_queries(path: PathLike, layout: Layout) -> Iterator[Any]:
    """A file's rows, which need no label, with None for an empty text. A fault in its start is raised at once."""
    rows = _stream(path, replace(layout, labelled=False))
    return itertools.chain([next(rows)], rows)


def _stream(path: PathLike, layout: Layout) -> Iterator[Any]:
    if embeddings.kind_of(path):
        layout.check_splits(path, [])
        rows: Iterable[Any] = embeddings.read_embedded(path, layout.labelled)
    else:
        rows = _parse(path, first_and_all(path)[1], layout)
    empty = True
    for row in rows:
        empty = False
        yield row
    if empty:
        raise DataError(f"{path} holds no sentences")


def _opening(lines: Iterator[str]) -> tuple[str, str, Iterator[str]]:
    """The first two lines that are not blank, and all the lines."""
    lines, ahead = itertools.tee(lines)
    filled = filter(None, map(str.strip, ahead))
    return next(filled), next(filled, ""), lines


def _parse(path: PathLike, lines: Iterator[str], layout: Layout) -> Iterable[Example | None]:
    first, second, lines = _opening(lines)
    if _JSON.match(first):
        if json_tables.is_record(first) and (second or first[0] == "{"):
            return _examples(path, json_tables.of_lines(path, lines, layout))
        document = parse_json(path, lines)
        if not is_fewrel(document):
            return _examples(path, json_tables.of_document(path, document, layout))
        layout.check_splits(path, [])
        return parse_fewrel(path, document)
    if first.startswith("```") or (first.startswith(("//", "#")) and _JSON.match(second)):
        raise DataError(f"{path} starts with a code fence or a comment, {first[:30]!r}; delete such lines")
    if is_semeval(first, second) and layout.header:
        layout.check_splits(path, [])
        return parse_semeval(path, lines)
    names, records = table(path, lines, layout.is_known, layout.header, may_be_plain=not layout.labelled)
    rows = ((f"line {number}", cells) for number, cells in records)
    if len(names) == 1 and not layout.labelled:  # a name given for the support file's column need not be here too
        layout = replace(layout, text_column=None)
    return _examples(path, texts_and_labels(path, names, rows, layout))


def _examples(path: PathLike, rows: Iterable[tuple[str, str, str]]) -> Iterator[Example | None]:
    for place, text, label in rows:
        if not text:
            warnings.warn(f"{path}, {place}: the text is empty, so the row gets no label", stacklevel=2)
        try:
            example = example_of(text, label) if text else None
        except ValueError as error:
            raise DataError(f"{path}, {place}: {error}") from None
        yield example


def labels_of_file(path: PathLike) -> set[str]:
    """Of a data file, a JSON list of labels, or a file with a label a line."""
    if embeddings.kind_of(path):
        return {example.label for example in read_examples(path)}
    first, second, lines = _opening(first_and_all(path)[1])
    held = list(lines)
    if first[0] == "[" and _JSON.match(first) and not (second and json_tables.is_record(first)):
        document = parse_json(path, held)
        if all(isinstance(label, str | int) for label in document):
            return {str(label).strip() for label in document}
    names = re.split("[\t,;|]", first)
    is_table = len(names) > 1 and ("\t" in first or any(Layout().is_known(name.strip('" ')) for name in names))
    if _JSON.match(first) or is_semeval(first, second) or is_table:
        return {example.label for example in _parse(path, iter(held), Layout()) if example}
    return {line.strip() for line in held} - {""}
