"""The last check before anything is shared: a search of the finished output for the raw input's private text."""

import calendar
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import polars as pl

from ehrsatz.cohort import Cohort, Schema, conversion, normalization
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.cohort.conversion import BRACKETED_NOTE, MISSING_PATTERN
from ehrsatz.cohort.units import UNIT_PATTERN
from ehrsatz.core.messages import PrivacyError, format_list
from ehrsatz.identifiers.texts import contains_clinical_condition, has_contact_or_title, identifies_person
from ehrsatz.identifiers.value_patterns import DATE_PATTERN
from ehrsatz.inference.persons import cast_to_text
from ehrsatz.io.protocols import WrittenTable
from ehrsatz.release.column_screening import count_positive_patients
from ehrsatz.release.identifier_values import find_texts_with_identifiers
from ehrsatz.release.input_texts import IS_QUANTITY, TEXT, InputTexts, extract_tokens
from ehrsatz.release.output_texts import (
    OutputTexts,
    list_json_strings,
    list_table_texts,
    make_series,
    read_output_texts,
)
from ehrsatz.release.screening import Screening, list_labels, list_storage_names

_CELL_CONSTANTS = ["other", "0", "1", "removed", *conversion.BOOLEAN_LITERALS, *conversion.BOOLEAN_LITERALS.values()]
# A word of 3 letters, 2 outside ASCII, or a code or number too long to occur in a report by chance.
_DISTINCTIVE_TOKEN = r"^(?:\p{L}{3,}|.*[^\x00-\x7f].+|.+[^\x00-\x7f]|\d{5,}(?:[1-9]\d|0[1-9]))$"
_DISTINCTIVE_CODE = TEXT.str.contains(r"\p{L}") & (TEXT.str.len_chars() > 4)
_MAX_LABEL_COUNT = 100_000  # new labels that count up from a column's `first_key`


class ReleaseScanner:
    """Searches output for identifiers, keys and rare text of a real cohort, and raises `PrivacyError` on a match.

    It uses neither the encoder's counts nor its lists of released values. Its errors never quote the match.

    Args:
        cohort: The real patients as they were read, before selection and screening.
        min_patients: Text that fewer persons have is private.
        screening: The screening of `cohort`, which says how its tables are named in the output.
    """

    def __init__(self, cohort: Cohort, min_patients: int, screening: Screening) -> None:
        self._cohort, self._min_patients, self._released_schema = cohort, min_patients, screening.cohort.schema
        self._input_names = {new_name: old_name for old_name, new_name in screening.table_names.items()}
        self._public = set(cohort.schema.public)

    @cached_property
    def _input(self) -> InputTexts:
        return InputTexts(self._cohort, self._min_patients)

    def scan_directory(self, directory: Path, written: Sequence[WrittenTable]) -> None:
        """Scan every file below `directory`: names, headers, cells, metadata and the report."""
        self._scan(read_output_texts(directory, written), "The output")

    def scan_model(self, header: Mapping[str, Any], tables: Mapping[str, pl.DataFrame]) -> None:
        """Scan the JSON `header` and the `tables` of a model file. Its other arrays hold only numbers."""
        parts = [part for table_name, rows in tables.items() for part in list_table_texts([rows], table_name)]
        self._scan([*parts, OutputTexts("document", "its header", make_series(list_json_strings(header)))], "The model")

    def _scan(self, parts: Iterable[OutputTexts], subject: str) -> None:
        matches: list[str] = []
        name_parts, tokens = list(_list_schema_names(self._released_schema)), []
        for part in parts:
            if part.kind in ("names", "column_names"):
                name_parts.append(part)
                continue
            if part.kind == "cells":
                part = self._remove_formatted_values(part)
                matches += self._match_cells(part)
            texts = (
                part.texts.to_frame("text").filter(~IS_QUANTITY)
                if part.kind == "cells"
                else part.texts.to_frame("text")
            )
            tokens.append(_tokenize(texts).to_frame().with_columns(location=pl.lit(self._locate(part))))
        matches += self._match_names(name_parts)
        matches += self._match_tokens(pl.concat(tokens), pl.concat(part.texts for part in name_parts))
        if matches:
            raise PrivacyError(
                f"{subject} was withheld, as the release scan found {format_list(dict.fromkeys(matches))}. In a "
                "schema, drop that column or give it the type `identifier`; or list text that is safe to share under "
                "`public`."
            )

    def _get_input_column(self, part: OutputTexts) -> tuple[str, str]:
        return self._input_names.get(part.table_name or "", part.table_name or ""), part.column_name or ""

    def _remove_formatted_values(self, part: OutputTexts) -> OutputTexts:
        """Remove the quantities that `IS_QUANTITY` does not know, such as "72 kg". They come from bins too."""
        table_name, column_name = self._get_input_column(part)
        table = self._cohort.schema.tables.get(table_name)
        column = table and table.columns.get(column_name)
        if not (column and column.has_custom_spelling and table_name in self._cohort.schema.linked_tables):
            return part
        is_text = conversion.parse_column("text", column, pl.String()).is_null()
        return replace(part, texts=part.texts.to_frame("text").filter(IS_QUANTITY | is_text).to_series())

    def _locate(self, part: OutputTexts) -> str:
        column_names = list(self._released_schema.tables[part.table_name].columns) if part.table_name else []
        if part.column_name in column_names:
            table_number = list(self._released_schema.tables).index(part.table_name or "") + 1
            return f"column {column_names.index(part.column_name or '') + 1} of table {table_number}"
        return part.location

    def _match_cells(self, part: OutputTexts) -> Iterator[str]:
        """Compare whole cells with the same column's identifiers, and with the rare values."""
        table_name, column_name = key = self._get_input_column(part)
        table = self._cohort.schema.tables.get(table_name)
        if table is None or column_name not in table.columns or table.constant_row:
            return
        is_null_spelling = TEXT.str.contains(MISSING_PATTERN) & ~TEXT.str.contains(f"(?i)^{BRACKETED_NOTE}$")
        declared_texts = [
            *self._public,
            *self._cohort.declared.missing,
            *self._cohort.get_declared_column(*key).missing,
        ]
        is_constant = TEXT.str.to_lowercase().is_in(_CELL_CONSTANTS) | is_null_spelling | TEXT.is_in(declared_texts)
        header_cells = [cell for row in self._cohort.schema.get_storage(table_name).headers for cell in row if cell]
        cells = part.texts.to_frame("text").filter(~is_constant, ~TEXT.is_in(header_cells))
        is_linked = table_name in self._cohort.schema.linked_tables
        if cells.is_empty() or table.columns[column_name].restarts:  # every patient counts 1, 2, 3
            return
        if key in self._input.identifier_columns and (is_linked or table.columns[column_name].type != "key"):
            real_values = cast_to_text(self._cohort.raw_tables[table_name].select(text=pl.col(column_name)).unique())
            cells = cells if is_linked else cells.filter(~TEXT.str.contains(r"^\d+$"))  # a dictionary's new row numbers
            if len(real_values.join(cells.lazy().filter(~TEXT.str.contains(MISSING_PATTERN)), "text").collect()):
                yield f"a real key or identifier in {self._locate(part)}"
            return
        is_code = key in self._input.code_columns
        cells = cells if is_code else cells.filter(~IS_QUANTITY)
        is_list = any(
            column_name in column_names and table.columns[column_name].separator
            for _, column_names in normalization.iterate_code_lists(table)
        )
        values = cells["text"].str.to_lowercase()
        if is_list:
            values = values.str.split(table.columns[column_name].separator or "").explode().str.strip_chars()
        if column_name == table.defines:
            values = values.filter(~values.is_in(self._list_implied_codes(table_name)))
        if (is_linked or is_code) and len(values) and self._input.rare.is_in(values.implode()).any():
            yield f"a value that fewer than {self._min_patients} persons have in {self._locate(part)}"
        is_exempt = self._cohort.is_declared_modeled(*key)
        if not is_exempt and any(map(has_contact_or_title, cells.filter(TEXT.str.contains("[@ .+]"))["text"])):
            yield f"a name or contact details in {self._locate(part)}"

    def _list_implied_codes(self, table_name: str) -> list[str]:
        """Return the codes that other dictionary rows refer to. Those are kept whether or not a patient has them."""
        schema = self._cohort.schema
        return [
            code.lower()
            for name, table in schema.tables.items()
            if table.is_dictionary
            for key, column in table.columns.items()
            if column.references == table_name and key not in table.links
            for code in cast_to_text(self._cohort.raw_tables[name].select(key).unique()).collect()[key].drop_nulls()
        ]

    def _match_names(self, parts: list[OutputTexts]) -> Iterator[str]:
        """Test the names of files, sheets and columns, and the labels."""
        schema = self._cohort.schema
        locations = {text: part.location for part in parts for text in part.texts if text not in self._public}
        columns = [
            (table_name, name)
            for table_name, name in self._input.identifier_columns
            if table_name in schema.linked_tables
            and (
                schema.tables[table_name].columns[name].type not in ("key", "text")
                or name == schema.tables[table_name].key
            )
            and not schema.tables[table_name].columns[name].drop
        ]
        codes = set(schema.matrix.codes if schema.matrix else [])
        with_identifiers = find_texts_with_identifiers(
            locations.keys() - codes, self._cohort.raw_tables, columns, match_surnames=False
        )
        for text, location in locations.items():
            if text in with_identifiers or identifies_person(text):
                yield f"a person's name or number in {location}"
        if self._input.rare.is_in([text.lower() for text in locations.keys() & codes]).any():
            yield f"a code that fewer than {self._min_patients} persons have in a column name"
        for table_name in schema.linked_tables:
            column_names = [name for name in schema.tables[table_name].columns if name in locations]
            if any(
                re.match(DATE_PATTERN, name)
                for name in schema.tables[table_name].get_columns_of_type(*DATE_TYPES)
                if name in column_names
            ):
                yield "a date as the name of a column of dates"
            conditions = [
                name
                for name in column_names
                if contains_clinical_condition(name) and schema.tables[table_name].columns[name].is_modeled
            ]
            patient_counts = count_positive_patients(self._cohort, table_name, conditions)
            if any(0 < patient_count < self._min_patients for patient_count in patient_counts.values()):
                yield f"a condition that fewer than {self._min_patients} persons have in a column name"

    def _match_tokens(self, tokens: pl.DataFrame, names: pl.Series) -> Iterator[str]:
        """Search the input for each of the output's `tokens` that no route of release accounts for."""
        declared = make_series(
            [*self._public, *list_json_strings(self._cohort.declared.model_dump(exclude={"include"}))]
        )
        constants = make_series(
            value for table in self._cohort.schema.tables.values() for value in table.constant_row.values()
        )
        allowed = [self._input.frequent, self._input.dictionary_tokens, _load_product_tokens()]
        allowed += [_tokenize(texts.to_frame("text")) for texts in (names, declared, constants)]
        tokens = tokens.filter(
            TEXT.str.contains(_DISTINCTIVE_TOKEN) | _DISTINCTIVE_CODE, ~TEXT.str.contains(UNIT_PATTERN)
        )
        tokens = tokens.join(pl.concat(allowed).to_frame("text"), "text", how="anti")
        for table in self._cohort.schema.tables.values():
            for first_key in {table.columns[name].first_key for name in table.get_columns_of_type("label")}:
                is_new_label = TEXT.cast(pl.Int64, strict=False).is_between(first_key, first_key + _MAX_LABEL_COUNT)
                tokens = tokens.filter(~is_new_label.fill_null(False))
        if tokens.is_empty():
            return
        for location in tokens.filter(TEXT.is_in(self._input.rare.implode()))["location"].unique().sort():
            yield f"a word that fewer than {self._min_patients} persons have in {location}"
        for table_name, column_name in self._input.identifier_columns:
            table = self._cohort.schema.tables[table_name]
            if table.columns[column_name].type != "key" or column_name == table.key:
                real_values = cast_to_text(
                    self._cohort.raw_tables[table_name].select(text=pl.col(column_name)).unique()
                )
                real_values = real_values.select(extract_tokens(TEXT)).explode("text")
                for location in (
                    tokens.lazy().join(real_values, "text", how="semi").collect()["location"].unique().sort()
                ):
                    yield f"part of a real identifier or note in {location}"


def _list_schema_names(schema: Schema) -> Iterator[OutputTexts]:
    """Yield the names that a model or a report may repeat."""
    for table_name, table in schema.tables.items():
        yield OutputTexts("names", "a table's name", make_series(list_storage_names(schema, table_name)))
        yield OutputTexts("names", "a label", make_series(list_labels(schema, table_name)))
        yield OutputTexts("column_names", "a column name", make_series(table.columns), table_name)


def _tokenize(texts: pl.DataFrame) -> pl.Series:
    # The report shortens a long label in the middle of a word.
    tokens = texts.select(extract_tokens(TEXT.str.replace_all(r"\w*…", ""))).explode("text")
    return tokens["text"].drop_nulls().unique()


@cache
def _load_product_tokens() -> pl.Series:
    """Return the tokens of the product's own constants: those in its modules and templates."""
    package = Path(__file__).parents[1]
    files = [*package.rglob("*.py"), *(package / "report" / "templates").iterdir()]
    # These quote names as examples, and write none.
    excluded = {"identifiers", "release", "simulation.py"}
    sources = [file.read_text(encoding="utf-8") for file in files if file.relative_to(package).parts[0] not in excluded]
    return _tokenize(make_series([*sources, *calendar.month_name, *calendar.month_abbr]).to_frame())
