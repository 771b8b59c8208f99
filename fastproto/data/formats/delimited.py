"""CSV and its kin: finds the separator, and whether the file is a table at all."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastproto.data.formats.csv_rows import NO_SEPARATOR, CsvRows
from fastproto.data.formats.file import PROSE_EXTENSIONS, TABLE_EXTENSIONS, DataFile
from fastproto.data.formats.tables.header import Evidence, find_header, is_code, take_header
from fastproto.data.formats.tables.one_column import examples_of_one_column, is_plain_name
from fastproto.data.formats.tables.rows import Row, examples_of_table
from fastproto.data.formats.tables.rulers import is_ruler
from fastproto.data.source import DataError

_SEPARATORS = "\t,;|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)  # Excel's convention
_COMMENTED_JSON = re.compile(r'(?:#|//).*\n\s*(?:\{|\[\s*(?:$|["{\[]))|```')


class _Trial(NamedTuple):
    """How the top of a file reads with one separator."""

    separator: str
    rows: list[Row]  # from the likeliest header down
    evidence: Evidence  # that the first of them is a header

    @property
    def width(self) -> int:
        return len(self.rows[0].cells)

    @property
    def fit(self) -> float:
        """The share of the rows that are as wide as the first."""
        return sum(len(row.cells) == self.width for row in self.rows) / len(self.rows)


def recognises(file: DataFile) -> bool:
    is_commented_json = _COMMENTED_JSON.match("\n".join(file.filled_top[:2]))
    return bool(is_commented_json or _as_table(file) or is_plain_name(file.filled_top[0].strip('"'), file.options))


def is_plain(file: DataFile) -> bool:
    """It has a header of usual names. JSON behind a comment counts too, since `read` has the message for that."""
    if _COMMENTED_JSON.match("\n".join(file.filled_top[:2])):
        return True
    table = _as_table(file)
    return table is not None and table.evidence == Evidence.SURE


def read(file: DataFile) -> Iterator[Any]:
    path = file.path
    options = file.options
    if _COMMENTED_JSON.match("\n".join(file.filled_top[:2])):
        raise DataError(f"{path} starts with a code fence or a comment, {file.filled_top[0][:30]!r}; delete such lines")
    table = _as_table(file)
    lines = itertools.chain(_top(file), itertools.islice(file.lines, len(file.top), None))
    if table is None:
        return examples_of_one_column(path, iter(CsvRows(path, lines, NO_SEPARATOR, options, width=1)), options)
    names, rows = take_header(path, iter(CsvRows(path, lines, table.separator, options, table.width)), options)
    return examples_of_table(path, names, rows, options)


def _top(file: DataFile) -> list[str]:
    """The first lines, in which one that states the separator is made blank."""
    top = list(file.top)
    if _stated_separator(file):
        top[next(i for i, line in enumerate(top) if line.strip())] = "\n"
    return top


def _stated_separator(file: DataFile) -> str | None:
    stated = _SEPARATOR_LINE.fullmatch(next(line for line in file.top if line.strip()))
    return stated and stated[1]


def _as_table(file: DataFile) -> _Trial | None:
    """The best way to part the cells, or None if the file has one column."""
    stated = file.options.delimiter or _stated_separator(file)
    trials = [trial for separator in stated or _SEPARATORS if (trial := _try(file, separator))]
    if not stated:
        trials = [trial for trial in trials if _is_table(trial, file)]
    return max(trials, key=lambda trial: (trial.evidence >= Evidence.NAMED, trial.fit, trial.evidence), default=None)


def _try(file: DataFile, separator: str) -> _Trial | None:
    rows = []
    with contextlib.suppress(DataError):  # the top may end inside a quoted cell, or the separator is another
        for row in CsvRows(file.path, _top(file), separator, file.options):
            if not is_ruler(row.cells):
                rows.append(row)
    if not any(len(row.cells) > 1 for row in rows):
        return None
    position, evidence = find_header(rows, file.options)
    has_title = position > 0 and not evidence
    if has_title and 2 * sum(len(row.cells) > 1 for row in rows) <= len(rows):  # a comma in a list of texts
        return None
    trial = _Trial(separator, rows[position:], evidence)
    return trial if trial.width > 1 else None


def _is_table(trial: _Trial, file: DataFile) -> bool:
    """Commas occur in sentences too, so queries are a table only on evidence."""
    if trial.evidence == Evidence.SURE:
        return True
    if file.options.labelled:
        return trial.evidence >= Evidence.NAMED or trial.fit > 0.5 or all(len(row.cells) > 1 for row in trial.rows)
    is_like_a_sentence = trial.separator != "\t" and any(cell.startswith(" ") for cell in trial.rows[0].cells)
    if file.extension in PROSE_EXTENSIONS and trial.separator != "\t":
        return trial.fit >= 0.9 and bool(trial.evidence) and not is_like_a_sentence
    if trial.evidence >= Evidence.NAMED and not is_like_a_sentence:
        return True
    has_ids = all(len(row.cells) > 1 and is_code(row.cells[0]) for row in trial.rows[1:])
    return trial.fit >= 0.9 or (has_ids and file.extension in TABLE_EXTENSIONS)
