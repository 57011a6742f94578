"""Spreadsheet workbooks, with one table per sheet."""

import io
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from ehrsatz.cohort import Cohort, Column, Storage, conversion
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.cohort.storage import unescape_column_name
from ehrsatz.core.messages import InputError, Problem, format_list, log_warning
from ehrsatz.identifiers.texts import redact_name
from ehrsatz.io.formats.delimited import parse_delimited
from ehrsatz.io.protocols import Format, ParsedTable, Reader, RejectedTable, Writer, WrittenTable
from ehrsatz.io.wide_tables import iter_output_blocks, scan_typed_table

if TYPE_CHECKING:
    from fastexcel import ExcelReader

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_ROWS, MAX_COLUMNS = 1_048_570, 16_384  # a sheet's capacity, excluding header rows
_MAX_SHEET_NAME_LENGTH, _MAX_CELL_LENGTH = 31, 32_767
_MAX_EXACT_INTEGER = 10**15 - 1  # Excel keeps 15 digits
# The text that the reader gives for a number, a date or a boolean.
_TYPED_CELL_PATTERN = r"(?i)^(-?[\d.]+(e-?\d+)?|\d{4}-\d\d-\d\d( [\d:.]+)?|true|false)$"
_MIN_DATE = date(1900, 3, 1)  # Excel represents earlier dates incorrectly


class WorkbookReader(Reader):
    def list_sheets(self, path: Path, declared_names: Collection[str]) -> list[str]:
        """Return the nonempty sheets. A hidden sheet is included only if it is among the `declared_names`."""
        with _open_workbook(path) as book:
            sheets = [book.load_sheet(name, header_row=None, dtypes="string", n_rows=50) for name in book.sheet_names]
            sheets = [sheet for sheet in sheets if not sheet.to_polars().is_empty()]
        hidden = [sheet.name for sheet in sheets if sheet.visible != "visible" and sheet.name not in declared_names]
        if hidden:
            log_warning(
                f"Not read, as they are hidden sheets: {format_list(map(redact_name, hidden))}. To read one, "
                "name it in a "
                "schema: `tables: {SHEET: {}}`."
            )
        return [sheet.name for sheet in sheets if sheet.name not in hidden]

    def read_table(self, path: Path, sheet: str | None, table_name: str, declared: Storage) -> ParsedTable:
        """Parse the sheet as CSV, so that titles, blank rows and totals are handled as in a delimited file."""
        if sheet is None:
            cause = f"{path.name} is named like one part of a table, but workbooks cannot be read as parts"
            raise InputError(Problem(cause, "Rename it, or save it as CSV", table_name))
        cells = _convert_temporal_cells(_restore_numbers(read_sheets(path, [sheet])[sheet], path, sheet, table_name))
        options = Storage(separator=",", header=declared.header)
        return parse_delimited(iter([cells.write_csv(include_header=False)]), table_name, options)


class WorkbookWriter(Writer):
    def write_tables(
        self, cohort: Cohort, tables: Mapping[str, Storage], path: Path
    ) -> list[WrittenTable | RejectedTable]:
        results: list[WrittenTable | RejectedTable] = []
        sheets = {}
        for table_name, storage in tables.items():
            frame = pl.concat(iter_output_blocks(cohort, scan_typed_table(cohort, table_name)))
            cell_lengths = frame.select(pl.col(pl.String).str.len_chars().max())
            if len(frame) > MAX_ROWS or frame.width > MAX_COLUMNS:
                results.append(RejectedTable(table_name, "it is too large for a sheet"))
                continue
            if any((lengths > _MAX_CELL_LENGTH).any() for lengths in cell_lengths):
                results.append(RejectedTable(table_name, f"a cell has more than {_MAX_CELL_LENGTH:,} characters"))
                continue
            sheet_name = storage.sheet or re.sub(r"[][:*?/\\']", "_", table_name)[:_MAX_SHEET_NAME_LENGTH]
            sheets[sheet_name] = _iterate_columns(frame, cohort, table_name, storage)
            column_names = frame.columns if storage.header is False else None
            results.append(WrittenTable(table_name, path, sheet_name, column_names=column_names))
        if sheets:
            _write_workbook(sheets, path)
        return results


XLSX = Format("Excel", WorkbookReader(), WorkbookWriter())
READ_ONLY_WORKBOOK = Format("Excel", WorkbookReader())


@contextmanager
def _open_workbook(path: Path) -> Iterator[ExcelReader]:
    import fastexcel

    try:
        yield fastexcel.read_excel(path)
    except fastexcel.FastExcelError as error:
        cause = f"cannot read {path.name}: {str(error).splitlines()[0]}"
        raise InputError(Problem(cause, "Check that it is complete and has no password, or save it again")) from None


def read_sheets(path: Path, sheet_names: Sequence[str] = ()) -> dict[str, pl.DataFrame]:
    """Return the cells of the named sheets, or of every sheet, as strings."""
    with _open_workbook(path) as book:
        return {
            name: book.load_sheet(name, header_row=None, dtypes="string").to_polars()
            for name in sheet_names or book.sheet_names
        }


def _restore_numbers(cells: pl.DataFrame, path: Path, sheet: str, table_name: str) -> pl.DataFrame:
    """Reread the small numbers, which `cells` has rounded to 9 decimals, and warn of integers that the file rounded."""
    small_pattern, long_pattern = r"^-?0\.000\d{6}$|^-?0\.00000\d+$", r"^-?\d{16,}$"
    if not cells.select(pl.any_horizontal(pl.all().str.contains(f"{small_pattern}|{long_pattern}").any())).item():
        return cells
    with _open_workbook(path) as book:
        numbers = book.load_sheet(sheet, header_row=None, dtypes="float").to_polars()
        # Only a numeric cell converts to a boolean.
        is_number = book.load_sheet(sheet, header_row=None, dtypes="boolean").to_polars().select(pl.all().is_not_null())
    for index, texts in enumerate(cells):
        is_small = is_number[texts.name] & numbers[texts.name].abs().is_between(0, 1e-3, closed="none")
        cells = cells.with_columns(numbers[texts.name].cast(pl.String).zip_with(is_small.fill_null(False), texts))
        if (is_number[texts.name] & texts.str.contains(long_pattern)).any():
            log_warning(
                f"{redact_name(table_name)}: column {index + 1} has numbers of more than 15 digits, which a "
                "spreadsheet rounds. If they are codes or keys, export them again as text."
            )
    return cells


def _convert_temporal_cells(cells: pl.DataFrame) -> pl.DataFrame:
    """Remove the placeholder date of a time of day, and the midnight of the dates in a column with no other time."""
    cells = cells.with_columns(pl.all().str.replace(r"^1899-12-3[01] (\d\d:\d\d:\d\d)", "${1}"))
    time_of_day_pattern = r"^\d{4}-\d\d-\d\d [0:.]*[1-9]"
    date_only_names = {name for name in cells.columns if not cells[name].str.contains(time_of_day_pattern).any()}
    return cells.with_columns(pl.col(date_only_names).str.replace(r"^(\d{4}-\d\d-\d\d) 00:00:00$", "${1}"))


def _iterate_columns(
    frame: pl.DataFrame, cohort: Cohort, table_name: str, storage: Storage
) -> Iterator[tuple[list[Any], str | None]]:
    """Yield each column's header cells and values, and the number format of its dates."""
    columns, raw_table = cohort.schema.tables[table_name].columns, cohort.raw_tables[table_name].collect()
    for index, values in enumerate(frame):
        header = [] if storage.header is False else [unescape_column_name(values.name)]
        header_cells = [*header, *(row[index] for row in storage.headers)]
        cells = values.to_list()
        if values.name in columns and not storage.is_typed and raw_table[values.name].dtype == pl.String:
            values, cells = _convert_cells(values, raw_table[values.name], columns[values.name], bool(storage.sheet))
        date_format = {pl.Date: "yyyy-mm-dd", pl.Datetime: "yyyy-mm-dd hh:mm:ss"}.get(values.dtype.base_type())
        if not _is_storable(values):
            cells, date_format = [None if cell is None else str(cell) for cell in cells], None
        yield [*header_cells, *cells], date_format


def _convert_cells(
    values: pl.Series, texts: pl.Series, column: Column, is_from_sheet: bool
) -> tuple[pl.Series, list[Any]]:
    """Return a column's typed values, and its cells: those values, or raw text such as Yes or <0.1."""
    if column.type in ("key", "label", "code"):
        is_integer = texts.str.contains(r"^(0|[1-9]\d{0,14})$").all() and column.system != "icd"
        values = texts.cast(pl.Int64) if is_integer else texts
    elif column.type in (*NUMERIC_TYPES, *DATE_TYPES) and column.mixed:
        is_plain = conversion.extract_non_numeric(texts.name, column, pl.String()).is_null()
        value = conversion.parse_column(texts.name, column, pl.String())
        values = texts.to_frame().select(pl.when(is_plain).then(value)).to_series()
    # What was text in a sheet stays text.
    is_typed = texts.str.contains(_TYPED_CELL_PATTERN if is_from_sheet or column.type == "boolean" else "")
    cells = zip(values, texts, is_typed, strict=True)
    return values, [value if keep_type and value is not None else text for value, text, keep_type in cells]


def _is_storable(values: pl.Series) -> bool:
    """Return whether a sheet can hold `values` in their own type, without rounding."""
    if values.dtype.is_integer() or values.dtype.is_decimal():
        return (values.cast(pl.Float64).abs() <= _MAX_EXACT_INTEGER).all()
    if values.dtype in (pl.Date, pl.Datetime):
        return (values.cast(pl.Date) >= _MIN_DATE).all()
    return not (values.dtype.is_nested() or values.dtype in (pl.Binary, pl.Time, pl.Duration, pl.Object))


def _write_workbook(sheets: Mapping[str, Iterator[tuple[list[Any], str | None]]], path: Path) -> None:
    """Write each sheet's columns. No string is converted to a formula or a URL."""
    import xlsxwriter

    options = {"strings_to_formulas": False, "strings_to_urls": False, "remove_timezone": True, "in_memory": True}
    with xlsxwriter.Workbook(stream := io.BytesIO(), options) as book:
        book.set_properties({"created": datetime(2000, 1, 1)})  # a fixed timestamp, for reproducible bytes
        for sheet_name, columns in sheets.items():
            sheet = book.add_worksheet(sheet_name)
            for column_index, (cells, date_format) in enumerate(columns):
                cell_format = book.add_format({"num_format": date_format}) if date_format else None
                width = max(len(str(cells[0])) if cells else 0, len(date_format or ""), 8) + 2
                sheet.set_column(column_index, column_index, width)
                for row_index, cell in enumerate(cells):
                    if isinstance(cell, str) or (isinstance(cell, float) and not math.isfinite(cell)):
                        sheet.write_string(row_index, column_index, str(cell))
                    elif cell is not None:
                        sheet.write(row_index, column_index, cell, cell_format)
    path.write_bytes(stream.getbuffer())
