"""Excel workbooks, through openpyxl. Sheets count as splits."""

import warnings
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastproto.data.formats.file import DataFile
from fastproto.data.formats.tables.cells import Faulty, preview
from fastproto.data.formats.tables.header import take_header
from fastproto.data.formats.tables.one_column import examples_of_one_column
from fastproto.data.formats.tables.rows import Row, examples_of_table
from fastproto.data.source import DataError, check_unpacked

_WIDEST_GAP = 26  # empty columns


class _SparseRow(NamedTuple):
    number: int
    cells: dict[int, Any]  # the filled ones, by their columns from 0


Sheets = dict[str, list[_SparseRow]]


def recognises(file: DataFile) -> bool:
    start = file.source.start
    return start.startswith(b"PK\x03\x04") and (b"xl/workbook" in start or b"xl/worksheets" in start)


def read(file: DataFile) -> Iterator[Any]:
    sheets = _read_sheets(file)
    chosen, options = file.options.chosen_parts(file.path, sheets, "sheets")
    for name in chosen:
        place = f"{file.path}, sheet {name!r}" if len(sheets) > 1 else file.path
        rows = _as_table(sheets[name])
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
    cells = (cell for rows in sheets.values() for row in rows for cell in row.cells.values())
    check_unpacked(
        file.path, sum(len(cell) for cell in cells if isinstance(cell, str))
    )  # a repeated text is stored once
    return {name: rows for name, rows in sheets.items() if rows}


def _rows(values: Any, formulas: Any, skipped: int) -> Iterator[_SparseRow]:
    values.reset_dimensions()  # some programs state too small a size, which would hide rows
    formulas.reset_dimensions()
    both = zip(filter(None, values.iter_rows()), filter(None, formulas.iter_rows()), strict=True)
    for value_row, formula_row in both:
        present = [(x, y) for x, y in zip(value_row, formula_row, strict=True) if y.value is not None]
        cells = {cell.column - 1: value for cell, y in present if _is_filled(value := _value(cell, y))}
        if cells and present[0][0].row > skipped:
            yield _SparseRow(present[0][0].row, cells)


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


def _as_table(rows: list[_SparseRow]) -> list[Row]:
    """A sheet with one filled column is a list of texts, wherever that column is.

    Other columns keep their numbers, except that a wide gap is narrowed, so that one far cell does not widen every row.
    """
    filled = sorted({i for row in rows for i in row.cells})
    kept = filled
    if len(filled) > 1:
        kept = sorted({i for column in filled for i in range(max(column - _WIDEST_GAP, 0), column + 1)})
    return [Row(f"row {row.number}", list(map(row.cells.get, kept))) for row in rows]
