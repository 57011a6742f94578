"""Writing SPSS, Stata and SAS transport files. Only the labels of values that occur are written."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import polars as pl

from ehrsatz.cohort import Cohort, Storage, Table
from ehrsatz.cohort.storage import ColumnStorage, unescape_column_name, unescape_column_names
from ehrsatz.core.messages import format_list, log_warning
from ehrsatz.io.formats import xport
from ehrsatz.io.formats.statistical_dates import Package
from ehrsatz.io.formats.statistical_reader import FILE_LABEL, MEMBER_NAME, PACKAGES, format_numbers
from ehrsatz.io.protocols import RejectedTable, Writer, WrittenTable
from ehrsatz.io.wide_tables import iter_output_blocks, scan_typed_table

_MAX_EXACT_INTEGER = 2**53  # these formats store large numbers as doubles
_MAX_STATA_LONG = 2_147_483_620
_STATA_VERSION = 14  # the oldest with UTF-8, which every later release opens
_TAG_PATTERNS: dict[Package, str] = {"Stata": r"^\.[A-Za-z]$", "SAS": r"^\.[A-Za-z_]$"}


class StatisticalWriter(Writer):
    def write_tables(
        self, cohort: Cohort, tables: Mapping[str, Storage], path: Path
    ) -> list[WrittenTable | RejectedTable]:
        import pyreadstat

        results: list[WrittenTable | RejectedTable] = []
        for table_name, storage in tables.items():
            frame = pl.concat(iter_output_blocks(cohort, scan_typed_table(cohort, table_name)))
            try:
                _FileWriter(frame, table_name, cohort.schema.tables[table_name], storage, path).write_file()
            except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError) as error:
                path.unlink(missing_ok=True)
                results.append(RejectedTable(table_name, f"{path.suffix.lower()} cannot store it ({error})"))
            else:
                results.append(WrittenTable(table_name, path))
        return results


class _FileWriter:
    """Converts one table to pyreadstat's arguments, in which columns have their unescaped names."""

    def __init__(self, frame: pl.DataFrame, table_name: str, table: Table, storage: Storage, path: Path) -> None:
        self.table_name, self.storage, self.path = table_name, storage, path
        self.package = PACKAGES[path.suffix.lower()]
        is_same_package = PACKAGES.get(PurePosixPath(storage.file or "").suffix.lower()) == self.package
        self.tags: dict[str, pl.Series] = {}
        self.titles = [table.columns[name].title if name in table.columns else None for name in frame.columns]
        self.labels: dict[str, dict[Any, str]] = {}
        self.variables: dict[str, ColumnStorage] = {}  # only if the input's package is the output's
        series, unmarked_names = [], []
        for values in frame:
            name, variable = unescape_column_name(values.name), storage.variables.get(values.name, ColumnStorage())
            values = _convert_values(values, self.package)
            labels = table.columns[values.name].labels if values.name in table.columns else {}
            labels = labels | {code: label for code, label in variable.user_missing.items() if label}
            used_codes = set(format_numbers(values.unique())) if labels or variable.user_missing else set()
            if variable.is_tagged and self.package in _TAG_PATTERNS:
                is_tag = values.str.contains(_TAG_PATTERNS[self.package])
                self.tags[name] = pl.select(pl.when(is_tag).then(values)).to_series()
                values = values.cast(pl.Float64, strict=False)
            elif not is_same_package and not used_codes.isdisjoint(variable.user_missing):
                unmarked_names.append(name)
            parsed_labels = ((self._parse_code(code, values), labels[code]) for code in sorted(used_codes & {*labels}))
            self.labels[name] = {code: label for code, label in parsed_labels if code is not None}
            if is_same_package:
                self.variables[name] = variable
            series.append(values)
        if unmarked_names:
            log_warning(
                f"{table_name}: the user-missing values of {format_list(unmarked_names)} are written as values."
            )
        self.labels = {name: labels for name, labels in self.labels.items() if labels}
        self.frame = pl.DataFrame(series)

    def _parse_code(self, code: str, values: pl.Series) -> Any:
        """Return the key of a value label or a user-missing value, or None if the format cannot label it."""
        if not values.dtype.is_numeric():
            return code if values.dtype == pl.String and self.package == "SPSS" else None
        if re.match(_TAG_PATTERNS["SAS"], code):
            return code[1].lower() if code[1].isalpha() else None
        number = float(code)
        return int(number) if number.is_integer() else None if self.package == "Stata" else number

    def write_file(self) -> None:
        import pyreadstat

        frame = unescape_column_names(self.frame)
        # A string's format is its width, which the writer sets.
        numeric_names = {name for name, dtype in frame.schema.items() if dtype != pl.String}
        options: dict[str, Any] = {
            "file_label": self.storage.metadata.get(FILE_LABEL, ""),
            "column_labels": self.titles,
            "variable_format": {
                name: variable.display_format
                for name, variable in self.variables.items()
                if variable.display_format and name in numeric_names
            },
        }
        if self.package == "SPSS":
            measures = {name: variable.measure for name, variable in self.variables.items() if variable.measure}
            options |= {"variable_measure": measures, "missing_ranges": self._list_missing_ranges(frame)}
            options |= {"compress": self.path.suffix.lower() == ".zsav"}
            pyreadstat.write_sav(frame, str(self.path), variable_value_labels=self.labels, **options)
        elif self.package == "Stata":
            letters = {name: tags.str.slice(1).str.to_lowercase() for name, tags in self.tags.items() if tags.count()}
            frame = frame.with_columns(
                pl.Series(name, [tag or number for tag, number in zip(tags, frame[name], strict=True)], pl.Object)
                for name, tags in letters.items()
            )
            options |= {"missing_user_values": {name: sorted({*tags} - {None}) for name, tags in letters.items()}}
            options |= {"version": _STATA_VERSION}
            pyreadstat.write_dta(frame, str(self.path), variable_value_labels=self.labels, **options)
        else:
            self._write_transport_file(frame, options)

    def _list_missing_ranges(self, frame: pl.DataFrame) -> dict[str, list[Any]]:
        ranges = {}
        for name, variable in self.variables.items():
            codes = [self._parse_code(code, frame[name]) for code in variable.user_missing]
            if variable.missing_range and frame[name].dtype.is_numeric():
                low, high = map(float, variable.missing_range)
                codes = [{"lo": low, "hi": high}, *(code for code in codes if not low <= code <= high)]
            if codes:
                ranges[name] = codes
        return ranges

    def _write_transport_file(self, frame: pl.DataFrame, options: dict[str, Any]) -> None:
        """Write version 5, which regulators require, unless the input was version 8 or the table exceeds its limits."""
        import pyreadstat

        is_valid_name = re.fullmatch(r"[A-Za-z_]\w{0,31}", self.table_name, re.ASCII)
        member_name = self.storage.metadata.get(MEMBER_NAME, self.table_name.upper() if is_valid_name else "DATASET")
        fits = xport.fits_version_5(self.frame, member_name, self.titles)
        if self.storage.format_version == 5 and not fits:
            log_warning(f"{self.table_name} is written as XPT version 8: a name, label or cell is too long for 5.")
        version: Literal[5, 8] = 5 if fits and self.storage.format_version != 8 else 8
        pyreadstat.write_xport(frame, str(self.path), table_name=member_name, file_format_version=version, **options)
        if self.tags and len(frame):
            metadata = pyreadstat.read_xport(str(self.path), metadataonly=True, output_format="dict")[1]
            xport.write_tags(self.path, metadata.variable_storage_width, len(frame), self.tags)


def _convert_values(values: pl.Series, package: Package) -> pl.Series:
    """Cast `values` to a type that the formats store without loss."""
    if values.dtype.is_integer():
        magnitudes = values.cast(pl.Int128).abs()
        if (magnitudes > _MAX_EXACT_INTEGER).any():
            values = values.cast(pl.String)
        elif package == "Stata" and (magnitudes <= _MAX_STATA_LONG).all():
            return values.cast(pl.Int32)
    if values.dtype in (pl.String, pl.Categorical, pl.Enum):
        return values.cast(pl.String).fill_null("")  # these formats store a null string as an empty one
    if isinstance(values.dtype, pl.Datetime):
        return values.dt.replace_time_zone(None)
    return values.cast(pl.Int32) if values.dtype == pl.Boolean else values
