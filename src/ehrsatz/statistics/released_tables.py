"""The schema and the tables that a model keeps, without anything that too few patients have."""

from collections.abc import Mapping

import polars as pl

from ehrsatz.cohort import Schema, Table, conversion
from ehrsatz.cohort.column import NUMERIC_TYPES
from ehrsatz.constraints.time_axis import Frames
from ehrsatz.encoding import Encoding
from ehrsatz.encoding.dictionaries import collect_codes, filter_by_codes, iterate_references, select_closure
from ehrsatz.inference import name_patterns
from ehrsatz.inference.dictionary_tables import is_relabeled, list_referring_columns
from ehrsatz.inference.matrix import CODE_COLUMN


def release_schema(schema: Schema, encoding: Encoding) -> Schema:
    """Return `schema` without the rare values in its matrix columns, forms, labels, null spellings and outcome."""
    schema, normalized = schema.model_copy(deep=True), encoding.normalized_schema
    schema.include, schema.public, schema.unenforced = (
        {},
        [],
        [],
    )  # a criterion may name a real patient, and sampling needs neither
    if schema.matrix:
        schema.matrix = schema.matrix.select_codes(encoding.collect_choices(schema.matrix.code_table, CODE_COLUMN))
    all_choices = {text for field in encoding.fields for text in field.choices}
    all_choices.update(filter(None, (event_type.value for event_type in encoding.event_types)))
    for table_name, table in schema.tables.items():
        if table.forms:
            table.forms.forms = {name: form for name, form in table.forms.forms.items() if name in all_choices}
        for name, column in table.columns.items():
            column.missing = [column.null_value] * bool(column.null_value)
            if column.labels:
                was_moved = name not in normalized.tables.get(table_name, Table()).columns
                choices = all_choices if was_moved else encoding.collect_choices(table_name, name)
                released = choices if column.type in ("code", "category") else ()
                column.labels = {value: label for value, label in column.labels.items() if value in released}
    if schema.outcome and schema.outcome.event not in all_choices:
        column = normalized.patient_table.columns[schema.outcome.column]
        schema.outcome.event = None if column.type in ("code", "category") else schema.outcome.event
    return schema


def release_tables(raw_tables: Mapping[str, pl.LazyFrame], schema: Schema, encoding: Encoding) -> Frames:
    """Return every table's types, with no rows but the dictionaries' that the releasable codes need.

    A dictionary is often reduced to its cohort's own codes, so its other rows would show what a few patients have.
    """
    frames, codes, normalized = {}, {}, encoding.normalized_schema
    for name, table in schema.tables.items():
        # An Enum's type lists its values, rare ones too.
        rows = raw_tables[name].with_columns(pl.col(pl.Enum, pl.Categorical).cast(pl.String).cast(pl.Categorical))
        if table.constant_row:
            row = pl.LazyFrame([table.constant_row], dict.fromkeys(table.constant_row, pl.String))
            dtypes = rows.collect_schema()
            frames[name] = row.select(
                conversion.cast_to_raw_dtype(pl.col(key), dtypes[key]).alias(key) for key in dtypes
            )
        elif table.is_dictionary and name not in schema.linked_tables and not is_relabeled(name, normalized):
            frames[name] = rows.with_columns(map(pl.when(False).then, _list_withheld_columns(table)))
            references = list_referring_columns(name, normalized)
            codes[name] = {code for reference in references for code in encoding.collect_choices(*reference)}
            columns = (column for table in schema.tables.values() for column in table.columns.values())
            codes[name] |= {column.default for column in columns if column.references == name and column.default}
        else:
            frames[name] = rows.clear()
    dictionaries = select_closure(frames, codes, schema)
    if reduced_names := _find_reduced_dictionaries(dictionaries, codes, schema):
        for name in reduced_names:
            frames[name] = filter_by_codes(frames[name], {schema.tables[name].defines or "": codes[name]})
        dictionaries = select_closure(frames, codes, schema)
    return {name: dictionaries[name] if name in dictionaries else rows.collect() for name, rows in frames.items()}


def _find_reduced_dictionaries(dictionaries: Frames, codes: Mapping[str, set[str]], schema: Schema) -> set[str]:
    """Return the dictionaries that lack a code that other rows refer to.

    Such a dictionary may have only the cohort's codes, so that having any other row shows that a patient has its code.
    """
    return {
        target
        for name, rows in dictionaries.items()
        for target, values in iterate_references(rows, schema.tables[name])
        if target in codes and (key := schema.tables[target].defines)
        if values - codes[target] - collect_codes(dictionaries[target], key)
    }


def _list_withheld_columns(dictionary: Table) -> list[str]:
    """Numbers in a dictionary may be counts or extremes of the cohort, and people may be named as its authors."""
    return [
        name
        for name, column in dictionary.columns.items()
        if name != dictionary.defines and not name_patterns.is_icd_version_name(name)
        if column.drop
        or (column.type in (*NUMERIC_TYPES, "label") and not (column.verbatim or column.references))
        or name_patterns.is_row_key_name(name)
        or "/" in name
        or (name_patterns.is_identifier_name(name) and not name_patterns.is_bare_name(name))
    ]
