"""Infer a complete schema from raw tables and the user's declared schema."""

from collections.abc import Mapping

import polars as pl

from ehrsatz.cohort import normalization
from ehrsatz.cohort.blocks import iterate_columns
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES, Column
from ehrsatz.cohort.evidence import Evidence
from ehrsatz.cohort.limits import check_cardinality, check_rows_per_patient, check_table_size
from ehrsatz.cohort.linking import PATIENT, Linker
from ehrsatz.cohort.schema import Outcome, Schema, Table
from ehrsatz.core.messages import Problem, format_count, log_warning, raise_if_problems
from ehrsatz.inference import cell_validation, column_roles, event_roles, name_patterns, table_shapes, validation
from ehrsatz.inference.column_types import ValueFrequencies, infer_column, infer_list_separator
from ehrsatz.inference.foreign_keys import (
    assign_row_keys,
    describe_row_key,
    infer_foreign_keys,
    infer_patient_references,
)
from ehrsatz.inference.key_columns import KeyFinder, Keys
from ehrsatz.inference.key_profile import KeyProfile
from ehrsatz.inference.key_ranges import assign_key_ranges
from ehrsatz.inference.spellings import resolve_spellings
from ehrsatz.inference.table_links import infer_links

_INFERENCE_SAMPLE_SIZE = 8_000_000  # cells per table


def infer_schema(frames: Mapping[str, pl.LazyFrame], declared: Schema, evidence: Evidence | None = None) -> Schema:
    """Return `declared` completed from `frames`, and add the reasons to `evidence`.

    Raises one `InputError` that lists every problem found.
    """
    raise_if_problems(
        [
            *validation.check_declared_names(declared, frames),
            *(problem for item in frames.items() for problem in check_table_size(*item)),
        ]
    )
    problems: list[Problem] = []
    profile, evidence = KeyProfile(frames), evidence or Evidence()
    keys = KeyFinder(profile, declared, evidence, problems).find_keys()
    visit_table, visit_keys = keys.parent_keys.visit_table, keys.parent_keys.visit_keys
    raise_if_problems(list(validation.check_list_columns(declared, [*keys.patient_keys.items(), *visit_keys.items()])))
    schema = declared.model_copy(update={"patients": keys.patient_table, "visits": visit_table, "tables": {}})
    for table_name, frame in frames.items():
        schema.tables[table_name] = _infer_table(table_name, frame, declared, keys, evidence, problems)
    problems += resolve_spellings(schema, declared, frames, evidence)
    problems += validation.check_primary_keys(schema, frames)
    if reference_problems := list(assign_row_keys(schema, keys, profile)):
        raise_if_problems([*problems, *reference_problems])
    linker = Linker(frames, schema) if schema.linked_tables else None
    unlinked_counts = {
        table_name: _count_unlinked_rows(table_name, schema, linker, problems)
        for table_name in schema.event_tables
        if linker
    }
    raise_if_problems(problems)
    assert linker is not None

    raise_if_problems(
        [
            problem
            for table_name in schema.event_tables
            for problem in check_rows_per_patient(
                table_name, schema.tables[table_name].key, linker.attach_patients(table_name)
            )
        ]
    )
    infer_foreign_keys(schema, declared, linker, evidence)
    linker = Linker(frames, schema)
    samples = _sample_tables(linker, schema)
    infer_links(schema, declared, frames, samples, evidence)
    infer_patient_references(schema, declared, profile, evidence)
    assign_key_ranges(schema, profile)
    _infer_event_roles(schema, declared, samples, linker, evidence)
    normalized_schema = schema
    if not normalization.is_normalized(schema):
        normalized_frames, normalized_schema = normalization.normalize_tables(frames, schema)
        samples = _sample_tables(Linker(normalized_frames, normalized_schema), normalized_schema)
    _infer_patient_roles(normalized_schema, declared, samples)
    for role in ("index_date", "follow_up", "quasi_identifiers", "outcome"):
        setattr(schema, role, getattr(normalized_schema, role))
    for table_name in schema.linked_tables:
        for column_name, column in schema.tables[table_name].columns.items():
            for message in cell_validation.find_coerced_cells(table_name, column_name, column, frames[table_name]):
                log_warning(message)
    for table_name, row_count in unlinked_counts.items():
        if row_count:
            log_warning(f"{table_name}: left out {format_count(row_count, 'row')} whose patient is unknown.")
    return schema


def _sample_tables(linker: Linker, schema: Schema) -> dict[str, pl.DataFrame]:
    """Collect the rows from which roles are inferred. A large event table is subsampled by patient."""
    samples = {}
    for table_name in schema.linked_tables:
        rows = linker.parse_table(table_name)
        max_row_count = max(_INFERENCE_SAMPLE_SIZE // len(schema.tables[table_name].columns), len(linker.patient_keys))
        samples[table_name] = rows.filter(
            pl.col(PATIENT) % -(-max(linker.get_row_count(table_name), 1) // max_row_count) == 0
        ).collect()
    return samples


def _infer_table(
    table_name: str,
    frame: pl.LazyFrame,
    declared: Schema,
    keys: Keys,
    evidence: Evidence,
    problems: list[Problem],
) -> Table:
    """Infer a table's columns. Append to `problems` in place."""
    declared_table = declared.tables.get(table_name, Table())
    parent_keys, link = keys.parent_keys, keys.parent_keys.parents.get(table_name)
    table = declared_table.model_copy(update={"key": keys.patient_keys.get(table_name), "columns": {}})
    table.visit, table.key_scope = parent_keys.visit_keys.get(table_name), keys.key_scopes.get(table_name, [])
    table.parent = link.column if link else None if table.key or table.visit else table.parent
    is_patient_table = table_name == keys.patient_table
    is_linked = is_patient_table or bool(table.key or table.visit or table.parent)
    dtypes = frame.collect_schema()
    # A list belongs to a patient or to a visit, so an event table can have one only if it may be the visit table.
    allows_lists = is_patient_table or (is_linked and parent_keys.visit_table in (None, table_name))
    if allows_lists and not declared_table.is_field_set("lists"):
        table.lists = table_shapes.find_numbered_lists(frame)
    list_by_column: dict[str, tuple[str, ValueFrequencies]] = {}
    for stem, list_columns in table.lists.items():
        parts = [ValueFrequencies.from_column(frame, name, dtypes[name]) for name in list_columns]
        list_by_column |= dict.fromkeys(list_columns, (stem, ValueFrequencies.merge(parts)))
    for column_name, dtype, column_frame in iterate_columns(frame):
        declared_column = declared_table.columns.get(column_name, Column())
        if column_name in (table.key, table.visit, table.parent):
            column = table.columns[column_name] = Column(type="key", title=declared_column.title)
            column.restarts = column_name == table.visit and parent_keys.visit_keys_restart
            if column_name == table.parent:
                column.references = link.parent_table if link else declared_column.references
                column.references_by = declared_column.references_by
            if declared_column.drop:
                remedy = "Remove `drop`: the real keys are never learnt or copied"
                problems.append(
                    Problem("a key cannot be dropped, as the tables join by it", remedy, table_name, column_name)
                )
            continue
        declared_column = declared_column.model_copy(update={"missing": [*declared.missing, *declared_column.missing]})
        frequencies = ValueFrequencies.from_column(column_frame, column_name, dtype)
        reasons = evidence.get_reasons(table_name, column_name) if is_linked else []
        reasons += ["the type is given"] * declared_column.is_field_set("type")
        if declared_column.referenced_tables and not declared_column.is_field_set("type") and is_linked:
            is_event_key = all(
                name in (*keys.patient_keys, *parent_keys.visit_keys, *parent_keys.parents)
                for name in declared_column.referenced_tables
            )
            declared_column = declared_column.model_copy(update={"type": "key"} if is_event_key else {})
        for patient_link in keys.other_patient_keys:
            if (patient_link.table, patient_link.column) == (table_name, column_name):
                declared_column = Column(type="identifier").apply_overrides(declared_column)
                reasons.append(f"names a patient: {patient_link.describe()}")
        if not declared_column.is_field_set("type") and column_name not in table.key_scope:
            is_first = column_name == next(iter(dtypes))
            if reason := describe_row_key(table_name, column_name, frequencies, is_patient_table, is_first):
                declared_column = declared_column.model_copy(update={"type": "key"})
                reasons.append(f"a row key: {reason}")
        skip_separator = (
            declared_column.is_field_set("separator")
            or declared_column.is_field_set("type")
            or column_name in list_by_column
            or name_patterns.is_identifier_name(column_name)
        )
        if allows_lists and not skip_separator:
            declared_column = declared_column.model_copy(
                update={"separator": infer_list_separator(column_name, frequencies, dtype)}
            )
        if column_name in list_by_column or declared_column.separator:
            column = table_shapes.infer_list_item_column(
                *list_by_column.get(column_name, (column_name, frequencies)), declared_column
            )
            column.type, column.mixed = "code" if column.type in NUMERIC_TYPES else column.type, False
        else:
            column = infer_column(
                column_name, frequencies, dtype, declared_column, is_patient_table=is_patient_table, evidence=reasons
            )
            column.type = "text" if dtype.is_nested() else column.type
        table.columns[column_name] = column
        if is_linked:
            is_list_item = column_name in list_by_column or column.separator
            if not (is_list_item or declared_column.is_field_set("required")):
                has_nulls = frequencies.null_count or frequencies.texts.is_in(column.missing).any()
                column.required = frequencies.row_count > 0 and not (has_nulls or declared_column.missing)
            problems += check_cardinality(table_name, column_name, column, len(frequencies.texts))
            problems += cell_validation.find_unparsable_cells(
                table_name, column_name, column, column_frame, frequencies.texts
            )
    return table


def _count_unlinked_rows(table_name: str, schema: Schema, linker: Linker, problems: list[Problem]) -> int:
    row_count, unlinked_count = (
        linker.attach_patients(table_name).select(pl.len(), pl.col(PATIENT).null_count()).collect().row(0)
    )
    if row_count and unlinked_count == row_count:
        remedy = "Check that the keys have the same format in all tables, or name the right column as `key` in a schema"
        table = schema.tables[table_name]
        problems.append(
            Problem(
                "none of its keys belongs to a known patient",
                remedy,
                table_name,
                table.key or table.visit or table.parent,
            )
        )
    return int(unlinked_count)


def _infer_event_roles(
    schema: Schema, declared: Schema, samples: dict[str, pl.DataFrame], linker: Linker, evidence: Evidence
) -> None:
    role_finders = {"time": event_roles.infer_time_column, "end": event_roles.infer_end_column}
    role_finders |= {"rank": event_roles.infer_rank_column, "kind": event_roles.infer_event_type_column}
    visit_table = schema.visits
    for table_name in schema.event_tables:
        table, declared_table, rows = (
            schema.tables[table_name],
            declared.tables.get(table_name, Table()),
            samples[table_name],
        )
        if not (schema.patients or declared_table.is_field_set("statics")) and len(schema.event_tables) == 1:
            roles = (declared_table.time, declared_table.kind)
            static_columns = table_shapes.find_static_columns(table_name, table, rows, linker.parse_table(table_name))
            table.statics = [name for name in static_columns if name not in roles]
            for name in table.statics:
                evidence.add(table_name, name, "a field of the patient: it is constant within each")
            table.statics += [name for name in table.key_scope if name not in table.statics]
        if (
            any(normalization.iterate_code_lists(table)) and (visit_table := visit_table or table_name) != table_name
        ):  # there is one visit table at most
            table.lists = {}
            for column in table.columns.values():
                column.separator = None
        moved_columns = {
            *table.statics,
            *(name for _, columns in normalization.iterate_code_lists(table) for name in columns),
        }
        event_table = table.model_copy(
            update={"columns": {name: column for name, column in table.columns.items() if name not in moved_columns}}
        )
        for role, find_column in role_finders.items():
            if not declared_table.is_field_set(role):
                column_name, reason = find_column(event_table, rows) or (None, "")
                setattr(table, role, column_name)
                setattr(event_table, role, column_name)
                if column_name:
                    evidence.add(table_name, column_name, f"the {role}: {reason}")
        if (
            table_name == schema.visits
            and not declared_table.is_field_set("time")
            and event_roles.has_own_clocks(table, rows)
        ):
            evidence.add(table_name, table.time or "", "but a patient's visits overlap, so times restart in each")
            table.time = table.end = None
        if not declared_table.is_field_set("unique"):
            table.unique = table_shapes.find_unique_columns(table, rows)
        if (
            schema.patient_table.key
            and table_name != visit_table
            and not (table.row_key or table.foreign_keys)
            and not any(map(declared_table.is_field_set, ("single", "time", "kind")))
        ):
            table.single = table_shapes.is_one_to_one(table_name, table, rows, len(samples[schema.patients or ""]))
        if table.single:
            table.non_null_columns = [
                name for name, column in table.columns.items() if column.is_modeled and not rows[name].has_nulls()
            ]
    raise_if_problems(list(validation.check_table_shapes(schema)))


def _infer_patient_roles(schema: Schema, declared: Schema, samples: dict[str, pl.DataFrame]) -> None:
    if schema.patients and not declared.is_field_set("index_date"):
        has_event_dates = any(schema.tables[name].get_columns_of_type(*DATE_TYPES) for name in schema.event_tables)
        schema.index_date = column_roles.infer_index_date(
            schema.patient_table, samples[schema.patients], has_event_dates
        )
    dropped_columns = [name for name, column in schema.patient_table.columns.items() if column.drop]
    schema.quasi_identifiers = [name for name in schema.quasi_identifiers if name not in dropped_columns]
    raise_if_problems(list(validation.check_role_types(schema)))
    if not declared.is_field_set("follow_up"):
        schema.follow_up = column_roles.infer_follow_up(schema, samples)
    if not schema.patients:
        return
    table, patients = schema.patient_table, samples[schema.patients]
    if not declared.is_field_set("quasi_identifiers"):
        schema.quasi_identifiers = column_roles.infer_quasi_identifiers(table, schema.index_date)
    if not declared.is_field_set("outcome"):
        schema.outcome = column_roles.infer_outcome(table, patients)
    if schema.outcome and schema.outcome.event is None:
        schema.outcome = Outcome(
            column=schema.outcome.column, event=column_roles.infer_event_value(patients[schema.outcome.column])
        )
