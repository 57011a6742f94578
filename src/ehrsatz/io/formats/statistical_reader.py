"""Reading SPSS, Stata and SAS files, with their labels, display formats and user-missing values."""

from pathlib import Path
from typing import Any

import polars as pl

from ehrsatz.cohort import Column, Storage
from ehrsatz.cohort.storage import ColumnStorage, escape_column_name
from ehrsatz.core.messages import InputError, Problem, log_warning
from ehrsatz.identifiers.texts import redact_name
from ehrsatz.io.formats import xport
from ehrsatz.io.formats.statistical_dates import Package, decode_temporal
from ehrsatz.io.protocols import COMMON_ENCODINGS, ParsedTable, Reader

PACKAGES: dict[str, Package] = {".sav": "SPSS", ".zsav": "SPSS", ".dta": "Stata", ".xpt": "SAS", ".sas7bdat": "SAS"}
CATALOG_SUFFIX = ".sas7bcat"
MEMBER_NAME, FILE_LABEL = "member", "label"  # keys of `Storage.metadata`
_READ_FUNCTIONS = {".dta": "read_dta", ".xpt": "read_xport", ".sas7bdat": "read_sas7bdat"}  # otherwise read_sav
_DTYPES = {"string": pl.String, "float": pl.Float32, "double": pl.Float64}  # the other types are integers


class StatisticalReader(Reader):
    def read_table(self, path: Path, sheet: str | None, table_name: str, declared: Storage) -> ParsedTable:
        package, is_transport = PACKAGES[path.suffix.lower()], path.suffix.lower() == ".xpt"
        storage = Storage(
            is_typed=True, format_version=xport.read_version(path) if is_transport else None, variables={}
        )
        cells, metadata = _read_cells(path, table_name, declared)
        file_texts = {MEMBER_NAME: metadata.table_name, FILE_LABEL: metadata.file_label}
        storage.metadata = {key: text for key, text in file_texts.items() if text}
        tags = _read_transport_tags(path, cells, metadata) if is_transport else {}
        series, columns = [], {}
        for name in metadata.column_names:
            variable = ColumnStorage(display_format=metadata.original_variable_types.get(name))
            variable.measure = metadata.variable_measure.get(name)
            dtype = _DTYPES.get(metadata.readstat_variable_types[name], pl.Int64)
            column_cells = cells.pop(name)
            if name in metadata.missing_user_values:  # such a column has letters among its numbers
                tags[name] = pl.Series([f".{cell}" if isinstance(cell, str) else None for cell in column_cells])
                column_cells = [None if isinstance(cell, str) else cell for cell in column_cells]
            values = pl.Series(escape_column_name(name), column_cells, dtype, strict=False)
            missing_codes = _list_user_missing(values, metadata.missing_ranges.get(name, []), variable)
            if dtype == pl.String:
                values = values.set(values.str.strip_chars() == "", None)
            elif (temporal := decode_temporal(values, variable.display_format or "", package)) is not None:
                is_coded = format_numbers(values).is_in(missing_codes).fill_null(False)
                if name in tags or is_coded.any():
                    log_warning(f"{redact_name(table_name)}.{name}: its user-missing dates are read as plain missing.")
                values, missing_codes = pl.select(pl.when(~is_coded).then(temporal)).to_series().alias(values.name), []
                variable.missing_range = None
            elif name in tags:
                values, variable.is_tagged = format_numbers(values).fill_null(tags[name]), True
                missing_codes = tags[name].drop_nulls().unique().sort().to_list()
            labels = _format_labels(metadata.variable_value_labels.get(name, {}), is_numeric=dtype != pl.String)
            variable.user_missing = {code: labels.get(code) for code in missing_codes}
            # A measurement whose only labels are those of user-missing values is not a code.
            has_value_labels = bool(labels.keys() - set(missing_codes))
            title = metadata.column_names_to_labels.get(name)
            columns[values.name] = Column(title=title, labels=labels if has_value_labels else {})
            storage.variables[values.name] = variable
            series.append(values)
        return ParsedTable(pl.DataFrame(series).lazy(), storage, columns)


def format_numbers(values: pl.Series) -> pl.Series:
    """Return `values` as the text by which labels and user-missing values are keyed: 999.0 is "999"."""
    return values if values.dtype == pl.String else values.cast(pl.String).str.strip_suffix(".0")


def _read_cells(path: Path, table_name: str, declared: Storage) -> tuple[dict[str, list[Any]], Any]:
    """Return each column's cells, and pyreadstat's metadata. Raise `OSError` if the file is unreadable."""
    import pyreadstat

    suffix = path.suffix.lower()
    options: dict[str, Any] = {} if suffix == ".xpt" else {"user_missing": True}
    encoding = None if declared.encoding == "utf-8" else declared.encoding  # by default, the one that the file names
    read_file = getattr(pyreadstat, _READ_FUNCTIONS.get(suffix, "read_sav"))
    catalogs = sorted(path.parent.glob(f"*{CATALOG_SUFFIX}")) if suffix == ".sas7bdat" else []
    try:
        cells, metadata = read_file(
            str(path), output_format="dict", disable_datetime_conversion=True, encoding=encoding, **options
        )
        for catalog in catalogs:
            catalog_labels = pyreadstat.read_sas7bcat(str(catalog), output_format="dict")[1].value_labels
            for name, format_name in metadata.variable_to_label.items():
                if format_name in catalog_labels:
                    metadata.variable_value_labels[name] = catalog_labels[format_name]
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        if isinstance(error, UnicodeError) or "encoding" in str(error):
            remedy = (
                f"Name its encoding in a schema: `tables: {{{table_name}: {{encoding: NAME}}}}`. {COMMON_ENCODINGS}"
            )
            raise InputError(Problem(f"its text is not {declared.encoding}", remedy, table_name)) from None
        raise OSError(error) from None
    return cells, metadata


def _read_transport_tags(path: Path, cells: dict[str, list[Any]], metadata: Any) -> dict[str, pl.Series]:
    numeric_names = [name for name, dtype in metadata.readstat_variable_types.items() if dtype != "string"]
    row_count = len(next(iter(cells.values()), []))
    return xport.read_tags(path, metadata.variable_storage_width, row_count, numeric_names)


def _list_user_missing(values: pl.Series, ranges: list[dict[str, Any]], variable: ColumnStorage) -> list[str]:
    """Return SPSS's discrete user-missing values, and the `values` in its range, which is stored in `variable`."""
    codes = []
    for bounds in ranges:
        if bounds["lo"] == bounds["hi"]:
            codes += format_numbers(pl.Series([bounds["lo"]])).to_list()
        else:
            variable.missing_range = str(bounds["lo"]), str(bounds["hi"])
            in_range = values.filter(values.is_between(bounds["lo"], bounds["hi"]))
            codes += format_numbers(in_range.unique().sort()).to_list()
    return codes


def _format_labels(labels: dict[Any, str], *, is_numeric: bool) -> dict[str, str]:
    if not is_numeric:
        return {str(value): label for value, label in labels.items()}
    return {
        f".{value}" if isinstance(value, str) else str(value).removesuffix(".0"): label
        for value, label in labels.items()
    }
