"""Read arbitrary tables with the schema of a real cohort, so that the two can be compared."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from ehrsatz.cohort import conversion, numbers
from ehrsatz.cohort.blocks import iterate_columns
from ehrsatz.cohort.cohort import Cohort
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES, Column
from ehrsatz.cohort.schema import Schema, get_table_alias
from ehrsatz.core.messages import InputError, Problem, format_list, log_warning
from ehrsatz.identifiers.texts import redact_name
from ehrsatz.inference.schema_inference import infer_schema

_ROLE_FIELDS = {"key", "visit", "time", "end", "rank", "kind", "lists", "statics", "single"}
_ROLE_FIELDS |= {"key_scope", "parent", "row_key", "unique", "forms"}


def conform_cohort(frames: Mapping[str, pl.LazyFrame], real: Cohort) -> Cohort:
    """Return `frames` as a cohort with the roles and types of `real`.

    Text formats are inferred again. A missing table or column is treated as empty.
    """
    schema = real.schema
    frames_by_name = {table_name.lower(): frame for table_name, frame in frames.items()}
    if len(frames_by_name) == len(schema.linked_tables) == 1:  # one file needs no particular name
        frames_by_name = {schema.linked_tables[0].lower(): next(iter(frames_by_name.values()))}
    for table_name in schema.tables:  # screening may have renamed it
        if (
            table_name.lower() not in frames_by_name
            and (alias := get_table_alias(schema, table_name)) in frames_by_name
        ):
            frames_by_name[table_name.lower()] = frames_by_name.pop(alias)
    root_table = schema.patients or schema.event_tables[0]
    if root_table.lower() not in frames_by_name:
        raise InputError(
            Problem(
                f"this table is missing from the tables to compare ({format_list(frames)})",
                "Name the tables as in the real data",
                root_table,
            )
        )

    raw_tables, tables, missing_names = {}, {}, []
    for table_name in schema.linked_tables:
        table = schema.tables[table_name]
        frame = frames_by_name.get(table_name.lower(), real.raw_tables[table_name].clear())
        name_by_lowercase = {name.lower(): name for name in frame.collect_schema()}
        missing_columns = [name for name in table.columns if name.lower() not in name_by_lowercase]
        missing_names += (
            [redact_name(table_name)]
            if table_name.lower() not in frames_by_name
            else [redact_name(f"{table_name}.{name}") for name in missing_columns]
        )
        null_literal = pl.lit(None, pl.String)
        raw_tables[table_name] = frame.with_columns(
            (null_literal if name in missing_columns else pl.col(name_by_lowercase[name.lower()])).alias(name)
            for name in table.columns
        ).select(list(table.columns))
        columns = {
            name: _build_declared_column(table.columns[name], column_frame, name)
            for name, _, column_frame in iterate_columns(raw_tables[table_name])
        }
        tables[table_name] = table.model_dump(include=_ROLE_FIELDS) | {"columns": columns}
    if missing_names:
        log_warning(f"Missing from the tables being compared, and treated as empty: {format_list(missing_names)}.")
    if extra_tables := [
        table_name
        for table_name in frames
        if table_name.lower() in frames_by_name.keys() - {table_name.lower() for table_name in schema.tables}
    ]:
        log_warning(
            f"Not compared, as the training data has no such table: {format_list(map(redact_name, extra_tables))}."
        )
    declared = Schema.model_validate(schema.model_dump(exclude={"tables", "storage"}) | {"tables": tables})
    return Cohort(raw_tables, infer_schema(raw_tables, declared))


def _build_declared_column(column: Column, frame: pl.LazyFrame, column_name: str) -> dict[str, Any]:
    """Return the type of the real `column`, and its spelling too if that parses the cells of `frame`."""
    declared = column.model_dump(include={"type", "drop", "missing", "system", "mixed", "separator", "references"})
    declared["references_by"] = column.references_by
    dtype, text = frame.collect_schema()[column_name], pl.col("text")
    if column.type not in (*NUMERIC_TYPES, *DATE_TYPES) or dtype.is_temporal():
        return declared
    cell = conversion.mask_missing(conversion.convert_to_text(pl.col(column_name), dtype), column)
    texts = frame.select(text=cell.drop_nulls().unique()).filter(text.str.contains(r"\d")).collect()
    if column.type in DATE_TYPES:
        if column.format and texts.select(conversion.parse_date_text(text, column).is_not_null().all()).item():
            declared |= column.model_dump(include={"format", "first_year", "month_names", "era_names"})
        return declared
    value = numbers.parse_number_text(text, column)
    is_same_spelling = (
        dtype == pl.String and texts.select(value.count() >= numbers.parse_number(text, ".").count()).item()
    )
    if column.decimal_mark == "," and not column.notation:  # a generator that parsed the numbers writes a point
        is_same_spelling &= not texts["text"].str.contains(r"^-?\d+\.\d+$").any()
    if is_same_spelling:
        declared |= column.model_dump(include={"decimal_mark", "notation", "format"}, exclude_none=True)
    fraction = (value if is_same_spelling else numbers.parse_number(text, ".")) % 1
    if column.type == "integer" and texts.select((fraction > 0).any()).item():
        declared["type"] = "decimal"  # some generators do not round
    return declared
