"""Decide whether the mark in numbers such as 7,350 or 1.234 is a decimal mark or a thousands separator."""

from collections.abc import Iterator

import polars as pl

from ehrsatz.cohort.column import NUMERIC_TYPES, Column
from ehrsatz.cohort.conversion import MISSING_PATTERN, mask_missing
from ehrsatz.core.messages import Problem
from ehrsatz.inference.column_types import infer_column
from ehrsatz.inference.number_formats import NumberReading, convert_digits, read_numbers
from ehrsatz.inference.spelling_context import SpellingContext, format_schema_line
from ehrsatz.inference.value_frequencies import TEXT, ValueFrequencies

_MARK_NAMES = {".": "point", ",": "comma"}
_NUMBER_FIELDS = ("type", "decimal_mark", "decimals", "padding", "paddings", "width", "notation")


def resolve_decimal_marks(context: SpellingContext) -> Iterator[Problem]:
    """Give each ambiguous column the decimal mark of the other columns, or else the one that the separator implies."""
    ambiguous: dict[str, dict[str, tuple[ValueFrequencies, NumberReading]]] = {}
    settled_marks: dict[str, set[str]] = {}  # by table
    dtypes = {table_name: context.frames[table_name].collect_schema() for table_name in context.schema.linked_tables}
    for table_name, name, column in context.iterate_columns(*NUMERIC_TYPES):
        has_separator = column.notation and column.notation.thousands_separator in _MARK_NAMES
        if dtypes[table_name][name] != pl.String or not (column.decimals or has_separator):
            continue
        if column.decimal_mark == "." and (column.decimals == 3 or column.type == "integer"):
            frequencies = ValueFrequencies.from_column(context.frames[table_name], name, pl.String())
            values = frequencies.filter(mask_missing(TEXT, column).is_not_null() & ~TEXT.str.contains(MISSING_PATTERN))
            declared = context.get_declared_column(table_name, name)
            reading = read_numbers(convert_digits(values)[1], pl.String(), declared, is_patient_table=False)
            if reading.ambiguous_mark:
                ambiguous.setdefault(table_name, {})[name] = frequencies, reading
                continue
        settled_marks.setdefault(table_name, set()).add(column.decimal_mark)

    for table_name, columns in ambiguous.items():
        other_marks = settled_marks.get(table_name) or set().union(*settled_marks.values())
        storage = context.declared.storage.get(table_name)
        readings = [reading for _, reading in columns.values()]
        if len(other_marks) == 1:
            decimal_mark, source = next(iter(other_marks)), "the other columns"
        else:
            decimal_mark, source = (
                _infer_from_separator(storage.separator if storage else None, readings),
                "the file's separator",
            )
        for name, (frequencies, reading) in columns.items():
            if not decimal_mark:
                yield _describe_ambiguity(table_name, name, reading.ambiguous_mark or "")
                continue
            if decimal_mark == "," or reading.ambiguous_mark == ",":
                context.evidence.add(table_name, name, f"decimal {_MARK_NAMES[decimal_mark]}, going by {source}")
            if decimal_mark == ",":
                _apply_decimal_comma(context, table_name, name, frequencies)


def _infer_from_separator(separator: str | None, readings: list[NumberReading]) -> str:
    """Return the decimal mark of a table whose numbers are all ambiguous, or "" if both fit."""
    comma_readings = [reading for reading in readings if reading.ambiguous_mark == ","]
    if separator == ";":
        return "," if comma_readings else ""
    if not comma_readings:
        return "."
    # Amounts vary in their thousands. A measurement such as pH may have been saved with a quoted decimal comma.
    has_narrow_range = any(reading.frequencies.texts.str.head(-3).n_unique() <= 2 for reading in comma_readings)
    return "." if separator == "," and not has_narrow_range else ""


def _apply_decimal_comma(context: SpellingContext, table_name: str, name: str, frequencies: ValueFrequencies) -> None:
    column: Column = context.schema.tables[table_name].columns[name]
    declared = context.get_declared_column(table_name, name).model_copy(
        update={"decimal_mark": ",", "missing": column.missing}
    )
    inferred = infer_column(
        name, frequencies, pl.String(), declared, is_patient_table=table_name == context.schema.patients
    )
    for field in _NUMBER_FIELDS:
        setattr(column, field, getattr(inferred, field))


def _describe_ambiguity(table_name: str, column_name: str, mark: str) -> Problem:
    decimal_line, thousands_line = (
        format_schema_line(table_name, column_name, f"decimal_mark: '{decimal_mark}'")
        for decimal_mark in (mark, "." if mark == "," else ",")
    )
    cause = f"the {_MARK_NAMES[mark]} before the last three digits could be a decimal mark or a thousands separator"
    remedy = f"Say which in a schema: {decimal_line} for decimals, or {thousands_line} for thousands"
    return Problem(cause, remedy, table_name, column_name)
