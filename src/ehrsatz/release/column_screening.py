"""Column names that are data: a patient's name, or a condition that too few patients have."""

import re
from collections import Counter, defaultdict

import polars as pl

from ehrsatz.cohort import PATIENT, Cohort, Table, conversion
from ehrsatz.cohort.blocks import select_in_batches
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.cohort.conversion import MISSING_PATTERN
from ehrsatz.identifiers.column_names import is_person_key
from ehrsatz.identifiers.columns import are_names
from ehrsatz.identifiers.person_names import classify_name
from ehrsatz.identifiers.texts import (
    contains_clinical_condition,
    has_record_number,
    identifies_person,
    may_identify_person,
)
from ehrsatz.inference import name_patterns

_NEGATIVE = r"(?i)^(0|0\.0+|false|f|no|n|nein|non|nee|não|нет)$"
_POSITIVE = r"(?i)^(1|1\.0+|true|t|yes|y|x|ja|oui|si|sí|sim|да)$"
_MIN_INDICATOR_COUNT = 3  # columns of a pivoted variable
_MIN_SERIES_COUNT = 3


def find_person_named_columns(column_names: list[str]) -> list[str]:
    """Return the column names that name a person. Weak evidence counts where many columns have it."""
    probable_names = [name for name in column_names if may_identify_person(name)]
    if len(probable_names) >= max(2, 0.3 * len(column_names)):
        return probable_names
    return [name for name in probable_names if identifies_person(name)]


def find_pivoted_names(table: Table) -> list[str]:
    """Return the columns of each group such as `surgeon_Okafor`, `surgeon_Berg` whose suffixes are identifiers."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for column_name in table.get_columns_of_type(*NUMERIC_TYPES, "boolean", "category", "label", "identifier"):
        if match := re.fullmatch(r"(.+?)[_.:=] ?(?=[^\W\d_a-z])(.+)", column_name):
            groups[match[1]][match[2]] = column_name
    return [
        name
        for prefix, name_by_suffix in groups.items()
        if len(name_by_suffix) > 1 and are_names(prefix, list(name_by_suffix))
        for name in name_by_suffix.values()
    ]


def find_misplaced_headers(cohort: Cohort, table_name: str, min_patients: int) -> list[str]:
    """Return the nearly empty columns whose name may be the first entry of a list that stands beside the table."""
    column_names = [
        name
        for name in cohort.schema.tables[table_name].get_columns_of_type(
            "category", "code", "identifier", "text", "label"
        )
        if may_identify_person(name) or sum(map(str.isdigit, name)) > 6 or classify_name(name).value > 0.5
    ]
    patient_counts = count_positive_patients(cohort, table_name, column_names)
    return [name for name in column_names if 0 < patient_counts[name] < min_patients]


def find_patient_series(table: Table) -> list[str]:
    """Return the columns of a table without a key, if each is one patient's series, under a surname or a number."""
    first_column_name, first_column = next(iter(table.columns.items()))
    is_time_series = first_column.type in DATE_TYPES or name_patterns.is_time_offset_name(first_column_name)
    numeric_columns = [name for name in table.get_columns_of_type(*NUMERIC_TYPES) if name != first_column_name]
    if is_time_series and len(numeric_columns) >= _MIN_SERIES_COUNT and are_names("", numeric_columns):
        return numeric_columns
    patterns = {
        name: re.sub(r"\d+", "#", name) for name in table.get_columns_of_type(*NUMERIC_TYPES) if re.search(r"\d", name)
    }
    pattern, column_count = next(iter(Counter(patterns.values()).most_common(1)), ("", 0))
    if column_count < max(_MIN_SERIES_COUNT, 2 / 3 * len(table.columns)):
        return []
    series = [name for name in patterns if patterns[name] == pattern]
    is_person = is_person_key(f"{pattern} id") or name_patterns.is_record_number_name(pattern)
    is_serial = all(map(has_record_number, series)) or re.fullmatch(r"[A-Z]{1,3}-?#", pattern)
    return series if is_person or (is_time_series and is_serial) else []


def find_rare_condition_columns(cohort: Cohort, table_name: str, min_patients: int) -> list[str]:
    """Return the columns whose presence shows that a few patients have a condition.

    Pivoting a list of codes makes a column for each code that occurs, so its name is a value like any other. The
    columns of a form exist whoever fills them in: they have a third state, or one of them is negative throughout.
    """
    table = cohort.schema.tables[table_name]
    column_names = table.get_columns_of_type(*NUMERIC_TYPES, "boolean", "category", "code")
    frame = cohort.raw_tables[table_name]
    dtypes = frame.collect_schema()
    # A column that fewer than `min_patients` patients have is nearly constant.
    texts = {name: conversion.convert_to_text(pl.col(name), dtypes[name]) for name in column_names}
    state_counts = select_in_batches(frame, (pl.col(name).n_unique() for name in column_names))
    indicators = [name for name in column_names if state_counts[name].item() <= 2 and _is_indicator(frame, texts[name])]
    is_pivot = len(indicators) >= _MIN_INDICATOR_COUNT and all(state_counts[name].item() == 2 for name in indicators)
    candidates = [
        name
        for name in column_names
        if contains_clinical_condition(name) or (is_pivot and name in indicators and not _is_form_field(name))
    ]
    patient_counts = count_positive_patients(cohort, table_name, candidates)
    return [name for name in candidates if 0 < patient_counts[name] < min_patients]


def count_positive_patients(cohort: Cohort, table_name: str, column_names: list[str]) -> dict[str, int]:
    """Return, for each column, the number of patients with a cell that is neither missing nor negative."""
    if not column_names:
        return {}
    dtypes = cohort.raw_tables[table_name].collect_schema()
    texts = {name: conversion.convert_to_text(pl.col(name), dtypes[name]) for name in column_names}
    counts = [
        pl.col(PATIENT).filter(~text.str.contains(f"{_NEGATIVE}|{MISSING_PATTERN}")).n_unique().alias(name)
        for name, text in texts.items()
    ]
    return select_in_batches(cohort.attach_patients(table_name), counts).row(0, named=True)


def _is_indicator(frame: pl.LazyFrame, text: pl.Expr) -> bool:
    states = frame.select(text.drop_nulls().unique()).collect().to_series()
    return len(states) > 0 and bool(states.str.contains(f"{_NEGATIVE}|{_POSITIVE}").all())


def _is_form_field(column_name: str) -> bool:
    """Return whether the name is that of a fixed field: a numbered option, a flag, a death or the sex."""
    patterns = (
        name_patterns.is_death_name,
        name_patterns.is_outcome_name,
        name_patterns.is_sex_name,
        name_patterns.is_quantity_name,
    )
    return re.search(r"(?<!\d)\d{1,2}$", column_name) is not None or any(pattern(column_name) for pattern in patterns)
