"""Infer each event table's row key, and the keys by which rows refer to other rows of the same patient."""

from collections.abc import Iterator

import polars as pl

from ehrsatz.cohort import conversion
from ehrsatz.cohort.column import Column
from ehrsatz.cohort.evidence import Evidence
from ehrsatz.cohort.limits import MIN_COHORT_SIZE
from ehrsatz.cohort.linking import PATIENT, Linker
from ehrsatz.cohort.schema import Schema, Table
from ehrsatz.core.messages import Problem
from ehrsatz.inference import name_patterns
from ehrsatz.inference.key_columns import Keys
from ehrsatz.inference.key_profile import MIN_INCLUDED_FRACTION, KeyProfile, is_key_like, is_named_after
from ehrsatz.inference.persons import sample_as_text
from ehrsatz.inference.value_frequencies import TEXT, ValueFrequencies

_SAMPLE_CELL_COUNT = 1_000_000
_MIN_DISTINCTIVE_KEY = 10_000
_MIN_UNNAMED_MATCHES = 20  # distinct values that confirm a foreign key whose name says nothing


def describe_row_key(
    table_name: str, column_name: str, frequencies: ValueFrequencies, is_patient_table: bool, is_first: bool
) -> str | None:
    """Return why a column is its table's row key, or None. A patient's second key is a record number instead."""
    normalize_name = name_patterns.normalize_name
    if not is_patient_table and normalize_name(column_name) == f"{normalize_name(table_name)}_id":
        return "it is named after the table"
    is_unique = not frequencies.null_count and len(frequencies.texts) == frequencies.row_count > 1
    if not is_unique or name_patterns.is_identifier_name(column_name):
        return None
    if name_patterns.is_row_key_name(column_name):
        return "it is unique, and the name suggests a row number"
    if is_patient_table or name_patterns.is_person_key_name(column_name) or name_patterns.is_code_name(column_name):
        return None
    if name_patterns.is_key_name(column_name) or name_patterns.is_visit_key_name(column_name):
        return "it is unique, and the name suggests a key"
    if (
        frequencies.row_count < MIN_COHORT_SIZE
        or name_patterns.is_time_name(column_name)
        or name_patterns.is_answer_name(column_name)
    ):
        return None
    numbers = frequencies.texts.cast(pl.Int64, strict=False)
    if numbers.has_nulls():
        is_serial = is_first and frequencies.get_fraction(is_key_like(TEXT)) == 1
    else:
        is_serial = 2 * len(numbers) > numbers.cast(pl.Float64).to_frame().select(TEXT.max() - TEXT.min()).item()
    return f"its {frequencies.row_count:,} values are distinct serial numbers" if is_serial else None


def assign_row_keys(schema: Schema, keys: Keys, profile: KeyProfile) -> Iterator[Problem]:
    """Set the `row_key` of each table that a foreign key refers to, and yield each reference that is invalid."""
    for link in keys.parent_keys.parents.values():
        _set_row_key(schema, link.parent_table, link.parent_column)
    for table_name in schema.event_tables:
        table = schema.tables[table_name]
        if table.parent and not table.columns[table.parent].referenced_tables:
            remedy = "Name that table in the schema, as the column's `references`"
            yield Problem("its values are not keys of any table that has patients", remedy, table_name, table.parent)
        for key in table.foreign_keys:
            for target in table.columns[key].referenced_tables:
                if target in schema.event_tables and not schema.get_row_key(target):
                    own_keys = _list_own_keys(schema.tables[target]) or profile.list_unique_columns(target)
                    if row_key := next((name for name in own_keys if name != schema.tables[target].key), None):
                        _set_row_key(schema, target, row_key)
                if target not in schema.event_tables or not schema.get_row_key(target):
                    remedy = "Refer to an event table, and name its key in the schema as `row_key`"
                    yield Problem(f"it refers to {target}, which has no row key", remedy, table_name, key)
        if table_name in _list_ancestors(schema, table_name):
            yield Problem("its `parent` leads back to it", "Refer to a table that leads to a patient key", table_name)


def _list_ancestors(schema: Schema, table_name: str) -> list[str]:
    ancestors: list[str] = []
    pending = [table_name]
    while pending:
        if (table := schema.tables.get(pending.pop())) and table.parent:
            targets = [name for name in table.columns[table.parent].referenced_tables if name not in ancestors]
            ancestors, pending = ancestors + targets, pending + targets
    return ancestors


def _list_own_keys(table: Table) -> list[str]:
    """Return the key columns that number the table's rows, with a bare row number last."""
    links = {table.key, table.visit, *table.foreign_keys}
    return sorted(
        (name for name in table.get_columns_of_type("key") if name not in links), key=name_patterns.is_row_key_name
    )


def _set_row_key(schema: Schema, table_name: str, column_name: str) -> None:
    table = schema.tables[table_name]
    if table_name != schema.visits and not table.row_key:
        table.row_key = column_name
        table.columns[column_name] = table.columns[column_name].model_copy(update={"type": "key", "mixed": False})


def infer_foreign_keys(schema: Schema, declared: Schema, linker: Linker, evidence: Evidence) -> None:
    """Make a foreign key of each column whose values are row keys of the same patient, in any event table."""
    row_keys = {
        name: [key] if (key := schema.get_row_key(name)) else _list_own_keys(schema.tables[name])[:1]
        for name in schema.event_tables
    }
    if not any(row_keys.values()):
        return
    candidates = {name: _list_candidates(schema, declared, name, row_keys[name]) for name in schema.event_tables}
    if not any(candidates.values()):
        return
    cell_count = sum(linker.get_row_count(name) * len(row_keys[name] + candidates[name]) for name in candidates)
    stride = min(1 + cell_count // _SAMPLE_CELL_COUNT, 1 + len(linker.patient_keys) // MIN_COHORT_SIZE)
    parents, children = (_sample_cells(linker, columns, stride) for columns in (row_keys, candidates))
    # A key that several rows share, such as an order's number, names none of them.
    parents = parents.filter(
        pl.struct(PATIENT, "value").is_unique().mean().over("table", "column") >= MIN_INCLUDED_FRACTION
    )
    sizes = children.group_by("table", "column").agg(
        value_count=pl.struct(PATIENT, "value").n_unique(), cell_count=pl.len()
    )
    matches = children.unique().join(parents.unique(), on=[PATIENT, "value"], suffix="_parent")
    counts = matches.group_by("table", "column", "table_parent", "column_parent").len("value")
    links = counts.join(sizes, on=["table", "column"]).sort("value", "table_parent", descending=[True, False])
    for link in sorted(links.iter_rows(), key=lambda link: not is_named_after(*link[1:4])):
        table_name, name, target, row_key, match_count, value_count, cell_count = link
        is_named = is_named_after(name, target, row_key)
        table, fraction = schema.tables[table_name], match_count / value_count
        # Tables with parallel rows have equal counters, so a unique column needs a name that proposes the link.
        is_distinctive = match_count >= _MIN_UNNAMED_MATCHES and (value_count < cell_count or target == table_name)
        is_confirmed = fraction >= (0.5 if is_named else MIN_INCLUDED_FRACTION) and (is_named or is_distinctive)
        is_free = not table.columns[name].referenced_tables and name != table.row_key
        is_free &= (table_name, name) != (target, row_key)
        if is_confirmed and is_free and not name_patterns.is_row_key_name(row_key):
            old = table.columns[name]
            table.columns[name] = Column(type="key", references=target, required=old.required, title=old.title)
            table.columns[name].restarts = schema.tables[target].columns[row_key].restarts
            _set_row_key(schema, target, row_key)
            evidence.get_reasons(table_name, name)[:] = [
                f"a foreign key: {fraction:.0%} of its values are the same patient's {target}.{row_key}"
            ]


def infer_patient_references(schema: Schema, declared: Schema, profile: KeyProfile, evidence: Evidence) -> None:
    """Mark each column of the patient table whose values are the keys of other patients."""
    table_name, table = schema.patients or "", schema.patient_table
    if not table.key or table.key_scope:
        return
    keys = profile.get_distinct_keys(table_name, table.key)[0]
    # Any small number is one of a counter's values, so then the name has to suggest a key.
    are_distinctive = not (keys.cast(pl.Int64, strict=False) < _MIN_DISTINCTIVE_KEY).any()
    for name in table.get_columns_of_type("identifier", "label", "integer"):
        declared_column = declared.tables.get(table_name, Table()).columns.get(name, Column())
        if declared_column.is_field_set("references") or declared_column.type not in ("text", "identifier"):
            continue
        if name_patterns.is_staff_or_site_name(name) or not (are_distinctive or name_patterns.is_relative_name(name)):
            continue
        values = profile.get_distinct_keys(table_name, name)[0]
        if (
            len(values) >= _MIN_UNNAMED_MATCHES
            and (fraction := int(values.is_in(keys.implode()).sum()) / len(values)) >= MIN_INCLUDED_FRACTION
        ):
            pairs = sample_as_text(profile.frames[table_name].select(table.key, name), None)
            if (pairs[table.key] == pairs[name]).sum() < 0.1 * pairs[name].count():
                table.columns[name] = table.columns[name].model_copy(
                    update={"type": "identifier", "references": table_name, "mixed": False}
                )
                evidence.get_reasons(table_name, name)[:] = [
                    f"names another patient: {fraction:.0%} of its values are keys"
                ]


def _list_candidates(schema: Schema, declared: Schema, table_name: str, row_keys: list[str]) -> list[str]:
    table, declared_table = schema.tables[table_name], declared.tables.get(table_name, Table())
    list_columns = {name for names in table.lists.values() for name in names}
    return [
        name
        for name in table.get_columns_of_type("key", "label", "identifier", "integer", "code")
        if name not in (table.key, table.visit, table.row_key, *table.key_scope) and name not in list_columns
        if not (table.columns[name].referenced_tables or name_patterns.is_row_key_name(name))
        if not (name in row_keys and (is_named_after(name, table_name, "") or name_patterns.is_generic_key_name(name)))
        if (column := declared_table.columns.get(name, Column())).type == "key" or not column.is_field_set("type")
        if not column.is_field_set("references")
    ]


def _sample_cells(linker: Linker, columns: dict[str, list[str]], stride: int) -> pl.DataFrame:
    """Return the `table`, `column`, `PATIENT` and normalized `value` of `columns`, for every `stride`-th patient."""
    parts = []
    for table_name, names in columns.items():
        if names:
            rows = linker.attach_patients(table_name).filter(pl.col(PATIENT) % stride == 0)
            dtypes = rows.collect_schema()
            rows = rows.select(
                PATIENT, *(conversion.convert_to_key(pl.col(name), dtypes[name]).alias(name) for name in names)
            )
            cells = rows.unpivot(index=PATIENT, variable_name="__column", value_name="__value").drop_nulls()
            value = conversion.normalize_key(pl.col("__value"))
            parts.append(cells.select(PATIENT, table=pl.lit(table_name), column="__column", value=value).collect())
    return pl.concat(parts)
