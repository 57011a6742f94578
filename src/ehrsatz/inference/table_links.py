"""Infer what the keys to tables without patients refer to: a dictionary or a staff table."""

from collections.abc import Mapping

import polars as pl

from ehrsatz.cohort import conversion
from ehrsatz.cohort.column import Column
from ehrsatz.cohort.evidence import Evidence
from ehrsatz.cohort.limits import MIN_COHORT_SIZE
from ehrsatz.cohort.linking import PATIENT
from ehrsatz.cohort.schema import Schema, Table
from ehrsatz.inference import name_patterns
from ehrsatz.inference.dictionary_tables import describes_persons, is_relabeled, list_referring_columns
from ehrsatz.inference.key_profile import is_key_like
from ehrsatz.inference.value_links import link_by_values

_GENERIC_WORDS = {"id", "key", "code", "cd", "no", "num", "number", "d", "dim"}
_MIN_DISTINCT_FRACTION = 0.7
_MIN_DESCRIPTION_LENGTH = 5  # a shorter column may be a flag, which cannot hold OTHER


def infer_links(
    schema: Schema,
    declared: Schema,
    frames: Mapping[str, pl.LazyFrame],
    samples: dict[str, pl.DataFrame],
    evidence: Evidence,
) -> None:
    lookup_keys = {}
    for table_name in [table_name for table_name in frames if table_name not in schema.linked_tables]:
        table, declared_table = schema.tables[table_name], declared.tables.get(table_name, Table())
        if describes_persons(table_name, schema, frames):
            _withhold_rows(table)
        elif not declared_table.is_field_set("defines") or table.defines:
            lookup_keys[table_name] = _collect_lookup_keys(schema.tables[table_name], frames[table_name])
    for table_name, rows in samples.items():
        table = schema.tables[table_name]
        for column_name, column in table.columns.items():
            declared_column = declared.tables.get(table_name, Table()).columns.get(column_name, Column())
            if column.drop or declared_column.is_field_set("references"):
                continue
            is_foreign_key = (
                column.type in ("label", "identifier")
                and name_patterns.is_key_name(column_name)
                and not declared_column.is_field_set("type")
            )
            if _is_group_key(table_name, column_name, rows, schema, declared_column):
                table.columns[column_name] = Column(type="key", groups_rows=True, title=column.title)
                evidence.get_reasons(table_name, column_name)[:] = ["a key: each value groups some rows of one patient"]
            elif is_foreign_key and _compute_single_patient_fraction(rows, column_name) > (
                0.9 if name_patterns.is_staff_or_site_name(column_name) else 0.5
            ):
                column.type = "key" if _is_order_number(table_name, column_name, rows, schema) else "identifier"
            elif column.type in ("code", "label") or column_name == table.kind:
                _link_to_dictionary(schema, column_name, column, rows[column_name], lookup_keys)
    lookup_keys |= link_by_values(schema, declared, frames, samples, evidence)
    for table_name, columns in lookup_keys.items():
        if (table := schema.tables[table_name]).defines:
            if not declared.tables.get(table_name, Table()).is_field_set("complete"):
                table.complete = _has_every_code(table_name, columns[table.defines], schema, samples)
            if table.complete and not is_relabeled(table_name, schema):
                _require_descriptions(table, frames[table_name])


def _is_group_key(table_name: str, column_name: str, rows: pl.DataFrame, schema: Schema, declared: Column) -> bool:
    """Return whether a column names episodes that have no table: each value is one patient's, who may have several."""
    table = schema.tables[table_name]
    column, roles = table.columns[column_name], (table.key, table.visit, table.row_key, *table.key_scope)
    if table_name == schema.patients or column_name in roles or column.referenced_tables or column.shared_by_time:
        return False
    is_named = name_patterns.is_key_name(column_name) or name_patterns.is_visit_key_name(column_name)
    types = ("key", "label", "identifier", "code", "category", *["integer"] * is_named)
    if column.type not in types or (declared.is_field_set("type") and declared.type != "key"):
        return False
    cells = rows[column_name]
    if cells.has_nulls() or not max(
        MIN_COHORT_SIZE, 1.02 * rows[PATIENT].n_unique()
    ) < cells.n_unique() < _MIN_DISTINCT_FRACTION * len(rows):
        return False
    is_serial = cells.head(200).to_frame().select(is_key_like(pl.first().cast(pl.String)).all()).item()
    return bool(is_serial) and _compute_single_patient_fraction(rows, column_name) >= 0.98


def _is_order_number(table_name: str, column_name: str, rows: pl.DataFrame, schema: Schema) -> bool:
    """Return whether every event has a key of its own or nearly so, which a new row number can stand for."""
    return (
        table_name != schema.patients
        and schema.tables[table_name].columns[column_name].required
        and rows[column_name].n_unique() >= max(_MIN_DISTINCT_FRACTION * len(rows), 2 * rows[PATIENT].n_unique())
    )


def _withhold_rows(table: Table) -> None:
    """Keep nothing of a table that describes persons. A complete dictionary still lists the keys that are used."""
    table.links, table.defines = [], table.defines if table.complete else None
    for name, column in table.columns.items():
        column.drop |= bool(table.defines) and name != table.defines


def _has_every_code(table_name: str, codes: pl.Series, schema: Schema, samples: dict[str, pl.DataFrame]) -> bool:
    return not is_relabeled(table_name, schema) and all(
        samples[name][column_name].cast(pl.String).is_in(codes.implode()).all()
        for name, column_name in list_referring_columns(table_name, schema)
        if column_name in samples[name]
    )


def _require_descriptions(table: Table, frame: pl.LazyFrame) -> None:
    """Mark a dictionary's columns of words that have no null, so that an added row fills them too."""
    names = table.get_columns_of_type("category", "text", "identifier")
    texts = {name: pl.col(name).cast(pl.String) for name in names if not frame.collect_schema()[name].is_nested()}
    is_filled = frame.select(
        ~text.has_nulls() & (text.str.len_chars().max() >= _MIN_DESCRIPTION_LENGTH) for text in texts.values()
    )
    for column in is_filled.collect():
        table.columns[column.name].required = bool(column.item())


def _compute_single_patient_fraction(rows: pl.DataFrame, column_name: str) -> float:
    """Return the fraction of a column's distinct values that exactly one patient has."""
    pairs = rows.select(PATIENT, column_name).drop_nulls()
    patient_counts = pairs.unique()[column_name].value_counts()["count"]
    return float((patient_counts == 1).sum()) / len(patient_counts) if len(patient_counts) > 1 else 0.0


def _collect_lookup_keys(table: Table, frame: pl.LazyFrame) -> dict[str, pl.Series]:
    """Return the values of each candidate lookup key of an unlinked table, by column name."""
    dtypes = frame.collect_schema()
    named_columns = (
        name
        for name in dtypes
        if name_patterns.is_code_name(name)
        or name_patterns.is_key_name(name)
        or name_patterns.is_staff_or_site_name(name)
    )
    candidates = (
        [table.defines]
        if table.defines
        else [name for name in named_columns if not name_patterns.is_row_key_name(name)]
    )
    codes_by_column = {
        name: frame.select(cast_code_to_text(name, dtypes[name])).collect().to_series().drop_nulls()
        for name in candidates
    }
    return {
        name: codes for name, codes in codes_by_column.items() if table.defines or codes.n_unique() > 0.5 * len(codes)
    }


def cast_code_to_text(column_name: str, dtype: pl.DataType) -> pl.Expr:
    return (
        conversion.convert_to_key(pl.col(column_name), dtype)
        if dtype.is_float()
        else conversion.convert_to_text(pl.col(column_name), dtype)
    )


def _link_to_dictionary(
    schema: Schema,
    column_name: str,
    column: Column,
    used_codes: pl.Series,
    lookup_keys: dict[str, dict[str, pl.Series]],
) -> None:
    """Make `column` reference the dictionary in `lookup_keys` that has the most of `used_codes`, if any matches."""

    def extract_stems(text: str) -> set[str]:
        return {word.removesuffix("s") for word in name_patterns.normalize_name(text).split("_")} - _GENERIC_WORDS

    used_codes, candidates = used_codes.drop_nulls().cast(pl.String).unique(), []
    for table_name, columns in lookup_keys.items():
        for key, dictionary_codes in columns.items():
            # Small numbers overlap by chance, so the names have to agree as well.
            names_match = extract_stems(column_name) & (extract_stems(key) or extract_stems(table_name)) or (
                not extract_stems(key) and name_patterns.is_code_name(key) and name_patterns.is_code_name(column_name)
            )
            match_fraction = used_codes.is_in(dictionary_codes.implode()).sum() / max(len(used_codes), 1)
            if names_match and match_fraction >= 0.2 and schema.tables[table_name].defines in (None, key):
                candidates.append(
                    (
                        match_fraction,
                        any(map(name_patterns.is_description_name, schema.tables[table_name].columns)),
                        table_name,
                        key,
                    )
                )
    if candidates:
        *_, column.references, key = max(candidates, key=lambda candidate: candidate[:2])
        schema.tables[column.references].defines = key
