"""Validate an extract and its schema. Each check yields its problems, so that one error can list them all."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from itertools import chain

import polars as pl

from ehrsatz.cohort import conversion
from ehrsatz.cohort.column import CATEGORICAL_TYPES, DATE_TYPES, NUMERIC_TYPES
from ehrsatz.cohort.schema import CohortStudy, Schema, Table
from ehrsatz.core.messages import Problem, format_count, format_list

ROLE_TYPES = {
    "time": NUMERIC_TYPES + DATE_TYPES,
    "end": NUMERIC_TYPES + DATE_TYPES,
    "rank": ("integer",),
    "kind": CATEGORICAL_TYPES,
}
_ROW_NUMBER = "__row"


def check_declared_names(declared: Schema, frames: Mapping[str, pl.LazyFrame]) -> Iterator[Problem]:
    for table_name in dict.fromkeys(filter(None, [declared.patients, declared.visits, *declared.tables])):
        if table_name not in frames:
            yield Problem(
                "the schema names a table that the data lacks", suggest_name(table_name, list(frames)), table_name
            )
            continue
        table, column_names = declared.tables.get(table_name, Table()), frames[table_name].collect_schema().names()
        role_columns = [
            table.key,
            table.visit,
            table.time,
            table.end,
            table.rank,
            table.kind,
            table.defines,
            table.parent,
            table.row_key,
            *table.key_scope,
            *table.unique,
            *table.links,
            *table.statics,
        ]
        for column_name in filter(None, [*role_columns, *chain(*table.lists.values()), *table.columns]):
            if column_name not in column_names:
                yield Problem(
                    "the schema names a column that the table lacks",
                    suggest_name(column_name, column_names),
                    table_name,
                    column_name,
                )


def suggest_name(name: str, valid_names: list[str]) -> str:
    """Return a remedy that gives the closest match to `name`, or else lists `valid_names`."""
    close_matches = get_close_matches(name.lower(), [valid_name.lower() for valid_name in valid_names], 1)
    name_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    return (
        f"Perhaps it means {name_by_lowercase[close_matches[0]]}"
        if close_matches
        else f"Use one of {format_list(valid_names, 20)}"
    )


def check_primary_keys(schema: Schema, frames: Mapping[str, pl.LazyFrame]) -> Iterator[Problem]:
    """Check for null or duplicate keys in the patient table and the visit table."""
    if schema.patients and schema.patient_table.key:
        yield from _check_key(schema.patients, schema.patient_table.key_columns, frames[schema.patients], "patient")
    if schema.visits and (visit := (table := schema.tables[schema.visits]).visit):
        scope = table.key_columns if table.columns[visit].restarts else []
        yield from _check_key(schema.visits, [*scope, visit], frames[schema.visits], "visit")


def _check_key(table_name: str, columns: list[str], frame: pl.LazyFrame, entity: str) -> Iterator[Problem]:
    parts = [conversion.convert_to_key(pl.col(name), frame.collect_schema()[name]) for name in columns]
    column_name, key = columns[-1], parts[-1]
    is_first = (pl.struct(parts) if len(parts) > 1 else key).is_first_distinct()
    checks = {
        "no key": (key.is_null(), f"Give every {entity} a key, or remove those rows"),
        "the key of an earlier row": (key.is_not_null() & ~is_first, f"Keep one row for each {entity}"),
    }
    for description, (condition, remedy) in checks.items():
        row_numbers = frame.with_row_index(_ROW_NUMBER, 1).filter(condition).select(_ROW_NUMBER).collect().to_series()
        if len(row_numbers):
            yield Problem(
                f"{format_count(len(row_numbers), 'row')} with {description}",
                remedy,
                table_name,
                column_name,
                row_numbers[0],
            )


def check_role_types(schema: Schema) -> Iterator[Problem]:
    """Check that each column with a role has a type that the role allows."""
    roles = [
        (table_name, role, getattr(schema.tables[table_name], role), ROLE_TYPES[role])
        for table_name in schema.event_tables
        for role in ROLE_TYPES
    ]
    roles += [
        (schema.patients or "", "follow_up", column_name, NUMERIC_TYPES + DATE_TYPES)
        for column_name in schema.follow_up
    ]
    roles += [(schema.patients or "", "index_date", schema.index_date, DATE_TYPES)]
    modeled_types = NUMERIC_TYPES + DATE_TYPES + CATEGORICAL_TYPES
    roles += [(schema.patients or "", "outcome", schema.outcome and schema.outcome.column, modeled_types)]
    roles += [
        (schema.patients or "", "quasi_identifiers", column_name, modeled_types)
        for column_name in schema.quasi_identifiers
    ]
    for analysis_name, analysis in schema.analyses.items():
        if isinstance(analysis, CohortStudy):  # `conditions` checks its statements
            continue
        analysis_columns = [*analysis.predictors, analysis.time, analysis.outcome and analysis.outcome.column]
        # A name with a dot may be one of the report's summaries of an event table, which the report checks.
        roles += [
            (schema.patients or "", analysis_name, column_name, modeled_types)
            for column_name in analysis_columns
            if column_name and "." not in column_name
        ]
    for table_name, role, column_name, types in roles:
        if column_name is not None and column_name not in schema.tables.get(table_name, Table()).get_columns_of_type(
            *types
        ):
            cause = f"`{role}` must be a column of this table that is not dropped and has the type {' or '.join(types)}"
            yield Problem(
                cause, f"Change the column's `type`, or `{role}`, in the schema", table_name or None, column_name
            )


def check_table_shapes(schema: Schema) -> Iterator[Problem]:
    for table_name, table in schema.tables.items():
        checks = {
            "`statics` needs a single event table with a patient key": table.statics
            and (schema.patients or len(schema.event_tables) > 1 or not table.key or table.key in table.statics),
            "`single` needs a patient table with a key": table.single
            and not (schema.patient_table.key and table.key and table_name != schema.patients),
            "`lists` is for the patient table or the visit table": table.lists
            and table_name != schema.patients
            and schema.visits not in (None, table_name),
        }
        yield from (
            Problem(cause, "Remove it from the schema", table_name)
            for cause, has_failed in checks.items()
            if has_failed
        )


def check_list_columns(declared: Schema, keys: list[tuple[str, str]]) -> Iterator[Problem]:
    for table_name, table in declared.tables.items():
        list_columns = list(chain(*table.lists.values()))
        if (
            not all(table.lists.values())
            or len(set(list_columns)) < len(list_columns)
            or any((table_name, name) in keys for name in list_columns)
        ):
            yield Problem(
                "each entry of `lists` needs columns that are not keys and are listed only once",
                "Correct it in the schema",
                table_name,
            )
