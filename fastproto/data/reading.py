"""Reads data of any known format."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastproto.data.arrays import holds_arrays, joined, rows_of_arrays, stacked
from fastproto.data.examples import Embedded, EmbeddedRows, Example, Examples
from fastproto.data.formats import delimited, format_of, frames, json_document, lines, seq_in
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.options import NO_COLUMNS, ColumnNames, ReadOptions
from fastproto.data.formats.tables.cells import as_string, is_missing
from fastproto.data.formats.tables.names import is_usual_name
from fastproto.data.formats.tables.rows import Row, WithCells, examples_of_pairs
from fastproto.data.labels import Spellings, case_variants, in_commonest_case
from fastproto.data.source import DataError, PathLike
from fastproto.data.tokenizer import example_of


def read_examples(
    *paths: Any,
    text_column: str | int | Sequence[str | int] | None = None,
    label_column: str | int | None = None,
    split: str | None = None,
    header: bool = True,
    vector_column: str | int | None = None,
    format: str | None = None,
    separator: str | None = None,
    skip_rows: int = 0,
    encoding: str | None = None,
    labelled: bool = True,
    quoting: str | None = None,
    label_case: str | None = None,
    ignore_entities: bool = False,
) -> list[Any]:
    """The rows of these files, folders, DataFrames or Hugging Face data sets, pooled.

    Texts come as `Example`, ready-made vectors as `Embedded`, and images as `ImageFile`. Columns that are not named are
    found by the rules in docs/data.md, and the choice goes to the logger `fastproto`. Nothing is unpickled.

    A single column of queries has a header only if that is a usual name, such as `text`. In labels, an accented letter
    is the same however Unicode composes it, and a non-breaking space is a space.

    Args:
        text_column: a name in any case, or a number from 1; so too `label_column` and `vector_column`. The texts of a
            list of columns are joined in that order, without the empty cells.
        split: the part to read, or several joined by commas.
        header: false if a table's first row is data.
        format: a format's name or extension, which overrides the file's extension and content. Besides the usual
            extensions, .ndjson, .pq and .xlsm are known.
        separator: the character between a table's cells.
        skip_rows: the lines at the top to pass over.
        encoding: by default chardet's choice.
        labelled: false for queries, which need no labels. An empty one in a file then comes as None.
        quoting: "csv" if a quoted cell is one cell even where its lines look like rows, or "none" if quotes are text.
        label_case: "keep" if labels that differ only in case are different classes, or "ignore" if they are one.
        ignore_entities: reads a table's texts without its columns of entities.
    """
    options = ReadOptions(
        text_column=text_column,
        label_column=label_column,
        split=split,
        header=header,
        labelled=labelled,
        vector_column=vector_column,
        format=format,
        separator=separator,
        skip_rows=skip_rows,
        encoding=encoding,
        quoting=quoting,
        label_case=label_case,
        ignore_entities=ignore_entities,
    )
    return list(read_with(options, *paths))


def read_with(options: ReadOptions, *paths: Any) -> Examples:
    """Files of labelled arrays give `EmbeddedRows`, and all others a list."""
    if not options.labelled:
        return [query for path in paths for query in _stream(path, options)]
    spellings = Spellings()
    streams = (_stream(path, options) for path in _sources(paths))
    examples = joined(*(spellings.applied_to(x if isinstance(x, EmbeddedRows) else list(x)) for x in streams))
    if options.label_case is None:
        _refuse_case_variants(paths, examples, options)
    return in_commonest_case(examples) if options.label_case == "ignore" else examples


def _refuse_case_variants(paths: Iterable[Any], examples: Examples, options: ReadOptions) -> None:
    """Such labels may be a slip of the finger, or the classes of the letters A and a."""
    variants = case_variants(examples)
    if not variants:
        return
    usual, rare = (label for label, _ in variants[0].most_common(2))
    number = next(i for i, example in enumerate(examples, 1) if example.label == rare)
    difference = "case" if usual.casefold() == rare.casefold() else "how they are typed"
    sources = ", ".join(f"the {type(path).__name__}" if frames.is_table(path) else str(path) for path in paths)
    raise DataError(
        f"{sources}: the labels {usual[:60]!r} and {rare[:60]!r} (first in example {number}) differ only in "
        f"{difference}; pass {options.argument('label_case', 'ignore')} if they are one class, or "
        f"{options.argument('label_case', 'keep')} if they are two"
    )


def stream_queries(path: PathLike, options: ReadOptions) -> Iterator[Any]:
    """A file's rows, which need no label, with None for an empty text. A fault in its start is raised at once."""
    return iter(_stream(path, replace(options, labelled=False)))


def queries_of_lines(lines: Iterable[bytes], options: ReadOptions) -> Iterator[Any]:
    """A query for each line of standard input, as soon as it has come. A blank line gives None."""

    def rows() -> Iterator[Row]:
        for number, line in enumerate(lines, 1):
            try:
                yield Row(f"line {number}", [line.decode(options.encoding or "utf-8-sig").rstrip("\r\n")])
            except (UnicodeDecodeError, LookupError) as error:
                raise DataError(f"standard input, line {number}: {error}; see {options.argument('encoding')}") from None

    if options.keep_columns or options.text_column or options.vector_column or options.format not in (None, "lines"):
        raise DataError("standard input is read as a text on each line; for a table, name a file or /dev/stdin")
    return examples_of_pairs("standard input", rows(), replace(options, labelled=False))


def _sources(paths: Iterable[Any]) -> Iterator[Any]:
    """The files `seq.in` and `label` stand for their folder, whether one or both are given."""
    folders = set()
    for path in paths:
        folder = seq_in.folder_of(path) if isinstance(path, str | os.PathLike) else None
        if folder not in folders:
            yield folder or path
        if folder is not None:
            folders.add(folder)


def _stream(path: Any, options: ReadOptions) -> Iterable[Any]:
    if frames.is_table(path):
        return frames.read(path, replace(options, allows_empty_queries=False))
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected a path, a DataFrame or a Hugging Face Dataset; got {type(path).__name__}")
    return _examples_of_file(DataFile(path, options))


def _examples_of_file(file: DataFile) -> Iterable[Any]:
    examples = format_of(file).reader.read(file)
    rows = iter(examples)
    first = list(itertools.islice(rows, 1))
    if not first:
        raise DataError(f"{file.path} holds no examples")
    if file.options.keep_columns and not isinstance(first[0], WithCells):
        raise DataError(f"{file.path} has no columns beside its texts for {file.options.argument('keep_columns')}")
    return examples if isinstance(examples, EmbeddedRows) else itertools.chain(first, rows)


def as_examples(data: Any, name: str, remembered: ColumnNames = NO_COLUMNS) -> Any:
    """What a user passed as labelled examples, checked. `name` is the argument's. Vectors come as `EmbeddedRows`."""
    if isinstance(data, EmbeddedRows):
        return data
    if holds_arrays(data):
        return rows_of_arrays(data, name)
    if frames.is_table(data):
        data = read_with(ReadOptions(remembered=remembered), data)
    elif hasattr(data, "__array__") and np.ndim(data) > 1:
        raise TypeError(f"{name} has no labels; pass the pair (features, labels)")
    if isinstance(data, str | os.PathLike):
        raise TypeError(f"{name} must be examples, not a path; read_examples reads a file")
    data = data if hasattr(data, "__len__") else list(data)
    for i, example in enumerate(data):
        if not hasattr(example, "label"):
            problem = "is missing" if is_missing(example) else f"must be an Example, got {type(example).__name__}"
            raise ValueError(f"{name}[{i}] {problem}")
        if is_missing(example.label):
            raise ValueError(f"the label of {name}[{i}] is missing")
    return stacked(data, name) if len(data) and all(isinstance(example, Embedded) for example in data) else data


def as_queries(data: Any, remembered: ColumnNames = NO_COLUMNS) -> Iterator[Example | Embedded | None]:
    """Queries may also be strings. None stands for an empty text, as it does in what a file gives."""
    if frames.is_table(data):
        return iter(_stream(data, ReadOptions(labelled=False, remembered=remembered)))
    if isinstance(data, str | os.PathLike):
        raise TypeError("queries must be examples or texts, not one string; read_examples reads a file")
    return itertools.starmap(_as_query, enumerate(data))


def _as_query(position: int, query: Any) -> Any:
    if isinstance(query, str):
        return example_of(query) if query.strip() else None
    if query is not None and not hasattr(query, "as_text"):
        problem = "is missing" if is_missing(query) else f"must be a text or an Example, got {type(query).__name__}"
        raise ValueError(f"queries[{position}] {problem}")
    return query


def labels_of_file(path: PathLike) -> set[str]:
    """The labels of a data file, of a JSON list of labels, or of a file with a label on each line."""
    file = DataFile(path, ReadOptions())
    reader = format_of(file).reader
    is_list = reader is json_document and isinstance(file.document, list)
    if is_list and all(isinstance(label, str | int | float) for label in file.document):
        return {as_string(label, "label").strip() for label in file.document}
    if reader is lines or (reader is delimited and not _has_columns(file.filled_top[0])):
        return {line.strip() for line in file.lines} - {""}
    return {example.label for example in _examples_of_file(file)}


def _has_columns(first_line: str) -> bool:
    """Labels may hold commas, as SemEval's do, so only tabs or a header make a table of them."""
    cells = [cell.strip('" ') for cell in first_line.replace(";", ",").replace("|", ",").split(",")]
    return "\t" in first_line or (len(cells) > 1 and any(map(is_usual_name, cells)))
