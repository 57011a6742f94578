"""Decide which tables without a patient key can be dictionaries, and find the columns that refer to one."""

import re
from collections.abc import Mapping

import polars as pl

from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.cohort.schema import Schema
from ehrsatz.inference import name_patterns
from ehrsatz.inference.persons import sample_as_text

# Dates of a code, and not of a person.
_VALIDITY_DATE = re.compile(r"valid|effective|releas|version|retire|expir|updat|modif|creat|gultig|vigen|since")
_MIN_KEY_LENGTH = 5  # shorter values equal a key by chance


def list_referring_columns(table_name: str, schema: Schema) -> list[tuple[str, str]]:
    """Return the (table, column) pairs that refer to `table_name`."""
    return [
        (name, column_name)
        for name in schema.linked_tables
        for column_name, column in schema.tables[name].columns.items()
        if column.references == table_name
    ]


def is_relabeled(table_name: str, schema: Schema) -> bool:
    """Return whether `table_name` lists staff or sites, whose keys are replaced."""
    referring_columns = list_referring_columns(table_name, schema)
    return any(schema.tables[name].columns[column_name].type == "label" for name, column_name in referring_columns)


def describes_persons(table_name: str, schema: Schema, frames: Mapping[str, pl.LazyFrame]) -> bool:
    """Return whether an unlinked table has a person's key or date, so that its rows must not be released."""
    table = schema.tables[table_name]
    # A study's name looks like a record number, but the patients' tables have it as a category.
    categories = schema.tables[schema.linked_tables[0]].get_columns_of_type("category")
    record_numbers = set(filter(_is_record_number, table.columns)) - set(categories)
    if record_numbers or any(map(name_patterns.is_person_key_name, table.columns)):
        return True
    rows = sample_as_text(frames[table_name], None)
    date_columns = [name for name in table.get_columns_of_type(*DATE_TYPES) if rows[name].count()]
    if any(not _VALIDITY_DATE.search(name_patterns.normalize_name(name)) for name in date_columns):
        return True
    return _has_patient_identifiers(rows, schema, frames)


def _is_record_number(column_name: str) -> bool:
    return name_patterns.is_record_number_name(column_name) and not name_patterns.is_staff_or_site_name(column_name)


def _has_patient_identifiers(rows: pl.DataFrame, schema: Schema, frames: Mapping[str, pl.LazyFrame]) -> bool:
    """Return whether most values of some column of `rows` are keys or record numbers of the patients."""
    root_table_name = schema.linked_tables[0]
    root_table = schema.tables[root_table_name]
    patients = sample_as_text(
        frames[root_table_name].select(root_table.get_columns_of_type("key", "identifier")), root_table.key
    )
    identifiers = pl.concat(
        [pl.Series([], dtype=pl.String), *(column for column in patients if column.n_unique() > 0.9 * len(column))]
    )
    identifiers = identifiers.filter(identifiers.str.len_chars() >= _MIN_KEY_LENGTH).implode()
    return any(column.drop_nulls().is_in(identifiers).sum() > 0.5 * column.count() for column in rows)
