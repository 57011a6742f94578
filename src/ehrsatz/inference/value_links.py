"""Link a column to a table without patients by its values alone, where the names say nothing."""

from collections.abc import Iterator, Mapping

import polars as pl

from ehrsatz.cohort.column import Column
from ehrsatz.cohort.evidence import Evidence
from ehrsatz.cohort.schema import Schema, Table
from ehrsatz.core.messages import log_warning
from ehrsatz.identifiers.texts import redact_name
from ehrsatz.inference import name_patterns
from ehrsatz.inference.dictionary_tables import describes_persons
from ehrsatz.inference.key_matching import fold_name
from ehrsatz.inference.key_profile import MIN_INCLUDED_FRACTION, is_key_like
from ehrsatz.inference.persons import cast_to_text

_MIN_VALUE_COUNT, _MIN_COUNTER_LENGTH = 3, 8


def link_by_values(
    schema: Schema,
    declared: Schema,
    frames: Mapping[str, pl.LazyFrame],
    samples: dict[str, pl.DataFrame],
    evidence: Evidence,
) -> dict[str, dict[str, pl.Series]]:
    """Link each table that nothing refers to yet by its first column. Return those keys, by table and column."""
    linked_keys = {}
    for table_name, table in schema.tables.items():
        is_decided = table.defines or table.constant_row or table.links or table_name in declared.tables
        if table_name in schema.linked_tables or (is_decided and not _is_declared_target(table_name, schema, declared)):
            continue
        key = table.defines or next(iter(table.columns))
        codes = cast_to_text(frames[table_name].select(key)).collect().to_series()
        if (
            len(codes) < _MIN_VALUE_COUNT
            or codes.n_unique() < len(codes)
            or table.columns[key].type in ("date", "timestamp")
        ):
            continue
        for source_table, name, fraction in _find_referring_columns(key, codes, schema, declared, samples):
            column = schema.tables[source_table].columns[name]
            if column.type == "integer":
                column.type = "label" if describes_persons(table_name, schema, frames) else "code"
            column.references, table.defines, linked_keys[table_name] = table_name, key, {key: codes}
            evidence.add(source_table, name, f"refers to {table_name}: {fraction:.0%} of its values are in {key}")
        # Nothing says that such a table describes codes, and not people, so only its keys leave.
        declared_columns = declared.tables.get(table_name, Table()).columns
        withheld = [name for name in table.columns if name != key and name not in declared_columns]
        if table_name in linked_keys and withheld:
            for name in withheld:
                table.columns[name].drop = True
            log_warning(
                f"{redact_name(table_name)} comes back with only its first column. If the others describe codes, "
                "give each the type `category` in a schema."
            )
    return linked_keys


def _is_declared_target(table_name: str, schema: Schema, declared: Schema) -> bool:
    """Return whether the schema names a table's key, and no column refers to it yet."""
    columns = (column for name in schema.linked_tables for column in schema.tables[name].columns.values())
    is_referenced = any(column.references == table_name for column in columns)
    table = declared.tables.get(table_name, Table())
    return (
        not is_referenced
        and not (table.constant_row or table.links)
        and (bool(table.defines) or not table.is_field_set("defines"))
    )


def _find_referring_columns(
    key: str, codes: pl.Series, schema: Schema, declared: Schema, samples: dict[str, pl.DataFrame]
) -> Iterator[tuple[str, str, float]]:
    numbers = codes.cast(pl.Int64, strict=False)
    is_counter = not numbers.has_nulls() and not (numbers > 2 * len(codes)).any()
    for table_name, rows in samples.items():
        table = schema.tables[table_name]
        for name in table.get_columns_of_type("code", "category", "label", "integer"):
            column, declared_column = (
                table.columns[name],
                declared.tables.get(table_name, Table()).columns.get(name, Column()),
            )
            if (
                column.references
                or column.mixed
                or declared_column.is_field_set("references")
                or declared_column.type == "integer"
            ):
                continue
            values = rows[name].drop_nulls().unique().cast(pl.String)
            match_count = int(values.is_in(codes.implode()).sum())
            if match_count < max(_MIN_VALUE_COUNT, MIN_INCLUDED_FRACTION * len(values)):
                continue
            is_same_name = fold_name(name) == fold_name(key) and not name_patterns.is_generic_key_name(key)
            if is_counter:  # any small number is among its values
                has_key_role = column.type == "label" or name_patterns.is_key_name(name) or name.lower().endswith("_by")
                is_distinctive = has_key_role and match_count == len(values) >= max(
                    _MIN_COUNTER_LENGTH, 0.8 * len(codes)
                )
            else:
                is_distinctive = (
                    codes.to_frame().select(is_key_like(pl.first()).all()).item() or match_count >= len(codes) / 2
                )
            if is_same_name or is_distinctive:
                yield table_name, name, match_count / len(values)
