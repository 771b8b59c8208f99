"""Excel workbooks, through openpyxl. Sheets count as splits."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fastproto.data.formats.file import DataFile
from fastproto.data.formats.tables.cells import Faulty, preview
from fastproto.data.formats.tables.header import take_header
from fastproto.data.formats.tables.names import plain
from fastproto.data.formats.tables.one_column import examples_of_one_column
from fastproto.data.formats.tables.rows import Row, examples_of_table
from fastproto.data.source import DataError, check_unpacked

Sheets = dict[str, list[Row]]


def recognises(file: DataFile) -> bool:
    start = file.source.start
    return start.startswith(b"PK\x03\x04") and (b"xl/workbook" in start or b"xl/worksheets" in start)


def read(file: DataFile) -> Iterator[Any]:
    sheets = _read_sheets(file)
    options = file.options
    chosen = list(sheets)
    if len(sheets) > 1 or set(options.splits) & set(map(plain, sheets)):  # or else a column may hold the splits
        chosen = options.chosen_splits(file.path, sheets, "sheets")
        options = replace(options, split=None)
    for name in chosen:
        place = f"{file.path}, sheet {name!r}" if len(sheets) > 1 else file.path
        rows = _without_empty_columns(sheets[name])
        if len(rows[0].cells) == 1:
            yield from examples_of_one_column(place, iter(rows), options)
        else:
            yield from examples_of_table(place, *take_header(place, iter(rows), options), options)


def _read_sheets(file: DataFile) -> Sheets:
    """The visible sheets that hold anything."""
    openpyxl = file.library("openpyxl")
    try:
        with zipfile.ZipFile(file.path) as archive:
            check_unpacked(file.path, sum(entry.file_size for entry in archive.infolist()))
        with open(file.path, "rb") as content, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it would not save
            # One view has the results of formulas, and the other shows which cells are formulas.
            values, formulas = (openpyxl.load_workbook(content, read_only=True, data_only=x) for x in (True, False))
            visible = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
            sheets = {x.title: list(_rows(x, formulas[x.title], file.options.skip_rows)) for x in visible}
    except DataError:
        raise
    except Exception as error:  # a damaged workbook can raise anything
        raise DataError(f"{file.path} is damaged, or is no XLSX workbook: {error}") from None
    return {name: rows for name, rows in sheets.items() if rows}


def _rows(values: Any, formulas: Any, skipped: int) -> Iterator[Row]:
    values.reset_dimensions()  # some programs state too small a size, which would hide rows
    formulas.reset_dimensions()
    both = enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1)
    for number, (value_row, formula_row) in itertools.islice(both, skipped, None):
        cells = list(map(_value, value_row, formula_row))
        if any(map(_is_filled, cells)):
            yield Row(f"row {number}", cells)


def _value(cell: Any, as_formula: Any) -> Any:
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e":
        return Faulty(f"is the error {cell.value}")
    if cell.value is None and as_formula.data_type == "f" and cell.data_type == "n":
        return Faulty("is a formula whose result was not saved; open the workbook and save it")
    if type(cell.value) is int and set(cell.number_format) == {"0"}:  # such as 7 that shows as 007
        return str(cell.value).zfill(len(cell.number_format))
    return unescape(cell.value) if isinstance(cell.value, str) else cell.value


def _is_filled(cell: Any) -> bool:
    return isinstance(cell, Faulty) or bool(preview(cell))


def _without_empty_columns(rows: list[Row]) -> list[Row]:
    """A sheet with one filled column is a list of texts, wherever that column is. Other columns keep their numbers."""
    filled = sorted({i for row in rows for i, cell in enumerate(row.cells) if _is_filled(cell)})
    kept = filled if len(filled) == 1 else range(filled[-1] + 1)
    return [Row(place, [cells[i] if i < len(cells) else None for i in kept]) for place, cells in rows]
