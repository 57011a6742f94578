"""Normalization of an extract to a patient table with event tables, and its inverse.

Codes in several columns, or listed in a cell, become an event table. Static columns that a long table repeats on every
row become a patient table. A composite patient key becomes one column. A one-to-one table is joined to the
patient table. `form_rows` splits a table of forms. These steps move raw cells, so no cell is reformatted.
"""

from collections.abc import Iterator, Mapping

import polars as pl

from ehrsatz.cohort import conversion, form_rows
from ehrsatz.cohort.column import DATE_TYPES, Column
from ehrsatz.cohort.linking import PATIENT, Linker
from ehrsatz.cohort.patient_references import list_patient_references, replace_patient_references
from ehrsatz.cohort.schema import Schema, Table

RawTables = dict[str, pl.LazyFrame]
RANK, ROW_KEY, ITEM = "__rank", "__row_key", "code"


def is_normalized(schema: Schema) -> bool:
    return not list_patient_references(schema) and not any(
        table.key_scope or table.statics or table.single or table.forms or any(iterate_code_lists(table))
        for table in schema.tables.values()
    )


def iterate_code_lists(table: Table) -> Iterator[tuple[str, list[str]]]:
    """Yield the name and the column names of each list of codes in `table`."""
    yield from table.lists.items()
    yield from (
        (column_name, [column_name])
        for column_name, column in table.columns.items()
        if column.separator and column.is_modeled
    )


def normalize_tables(raw_tables: Mapping[str, pl.LazyFrame], schema: Schema) -> tuple[RawTables, Schema]:
    frames, schema = dict(raw_tables), schema.model_copy(deep=True)
    if list_patient_references(schema):
        replace_patient_references(frames, schema)
    if any(table.key_scope for table in schema.tables.values()):
        _replace_composite_keys(frames, schema)
    for name in schema.event_tables:
        if schema.tables[name].statics:
            _extract_statics(frames, schema, name)
        elif schema.tables[name].forms:
            form_rows.split_forms(frames, schema, name)
    for name in schema.linked_tables:
        for list_name, columns in list(iterate_code_lists(schema.tables[name])):
            _unpack_list(frames, schema, name, list_name, columns)
    for name in schema.event_tables:
        if schema.tables[name].single:
            _join_one_to_one(frames, schema, name)
    return frames, schema


def denormalize_tables(
    tables: dict[str, pl.DataFrame], normalized_schema: Schema, original_schema: Schema
) -> dict[str, pl.DataFrame]:
    """Invert `normalize_tables`. Keys must have the same format in all `tables`."""
    tables = dict(tables)
    for name in (name for name, table in original_schema.tables.items() if table.single):
        tables[name] = _split_one_to_one(
            tables[normalized_schema.patients or ""],
            normalized_schema.patient_table.key or "",
            name,
            original_schema.tables[name],
        )
    for name, table in original_schema.tables.items():
        for list_name, columns in iterate_code_lists(table):
            parent_table = normalized_schema.patients or "" if columns[0] in table.statics else name
            tables[parent_table] = _pack_list(
                tables[parent_table],
                tables[f"{parent_table}.{list_name}"],
                normalized_schema,
                parent_table,
                columns,
                table,
            )
    for name, table in original_schema.tables.items():
        if table.statics:
            tables[name] = tables[name].join(
                tables[normalized_schema.patients or ""], on=table.key, maintain_order="left"
            )
        elif table.forms:
            is_split = original_schema.linked_tables == [name]
            patients = tables[normalized_schema.patients or ""] if is_split else None
            tables[name] = form_rows.merge_forms(tables[name], patients, table)
        elif table.key_scope and original_schema.patients not in (None, name):
            root = original_schema.patient_table
            names = dict(zip(table.key_columns, root.key_columns, strict=True))
            scopes = tables[original_schema.patients or ""].select(**names)
            scopes = scopes.with_columns(pl.col(table.key or "").cast(tables[name][table.key or ""].dtype))
            tables[name] = tables[name].join(scopes, on=table.key, maintain_order="left")
    return {name: tables[name].select(list(table.columns)) for name, table in original_schema.tables.items()}


def _get_presence_column(name: str) -> str:
    return f"{name} (has a row)"


def _replace_composite_keys(frames: RawTables, schema: Schema) -> None:
    """Replace each patient key with the patient's index. Only the first table keeps the columns of the key's scope."""
    linker = Linker(dict(frames), schema.model_copy(deep=True))
    for name in schema.linked_tables:
        if key := (table := schema.tables[name]).key:
            dtype = pl.Int64 if frames[name].collect_schema()[key].is_numeric() else pl.String
            repeated_columns = table.key_scope if name != schema.linked_tables[0] else []
            rows = linker.attach_patients(name).with_columns(pl.col(PATIENT).cast(dtype).alias(key))
            frames[name], table.key_scope = rows.drop(PATIENT, *repeated_columns), []
            table.columns = {key: column for key, column in table.columns.items() if key not in repeated_columns}


def _extract_statics(frames: RawTables, schema: Schema, name: str) -> None:
    table, parent_table = schema.tables[name], "patients" if "patients" not in frames else f"{name}.patients"
    key = table.key or ""
    linked = Linker(frames, schema).attach_patients(name).drop_nulls(PATIENT)
    frames[parent_table] = linked.group_by(PATIENT).agg(pl.col(key, *table.statics).first()).sort(PATIENT).drop(PATIENT)
    frames[name] = frames[name].drop(table.statics)
    columns = {key: table.columns[key]} | {column_name: table.columns.pop(column_name) for column_name in table.statics}
    lists = {
        list_name: table.lists.pop(list_name)
        for list_name, list_columns in list(table.lists.items())
        if list_columns[0] in table.statics
    }
    schema.tables[parent_table] = Table(key=key, columns=columns, lists=lists)
    schema.patients, table.statics = parent_table, []


def _join_one_to_one(frames: RawTables, schema: Schema, name: str) -> None:
    linker, parent_table, table = Linker(frames, schema), schema.patients or "", schema.tables[name]
    renamed = {column_name: f"{name}.{column_name}" for column_name in table.columns if column_name != table.key}
    rows = linker.attach_patients(name).unique(PATIENT, keep="first").select(PATIENT, *renamed).rename(renamed)
    merged = linker.attach_patients(parent_table).join(
        rows.with_columns(pl.lit(True).alias(_get_presence_column(name))), on=PATIENT, how="left", maintain_order="left"
    )
    frames[parent_table] = merged.drop(PATIENT).with_columns(pl.col(_get_presence_column(name)).fill_null(False))
    del frames[name], schema.tables[name]
    schema.tables[parent_table].columns[_get_presence_column(name)] = Column(type="boolean")
    schema.tables[parent_table].columns |= {
        new_name: table.columns[column_name].model_copy(update={"required": False})
        for column_name, new_name in renamed.items()
    }


def _split_one_to_one(patients: pl.DataFrame, key: str, name: str, table: Table) -> pl.DataFrame:
    """Extract the one-to-one table `name` from `patients`.

    A sampled row may be partly null. Its required dates decide whether it exists, and its other required columns are
    filled from an adjacent row.
    """
    rows = patients.select(
        _get_presence_column(name),
        **{column_name: key if column_name == table.key else f"{name}.{column_name}" for column_name in table.columns},
    )
    null_values = {
        column_name: table.columns[column_name].null_value
        for column_name in table.non_null_columns
        if table.columns[column_name].null_value and rows[column_name].dtype == pl.String
    }
    rows = rows.with_columns(
        pl.col(column_name).replace(null_value, None) for column_name, null_value in null_values.items()
    )
    date_columns = [
        column_name
        for column_name in table.non_null_columns
        if column_name in table.get_columns_of_type(*DATE_TYPES) and rows[column_name].count()
    ]
    rows = rows.with_columns(
        pl.col(column_name).forward_fill().backward_fill()
        for column_name in table.non_null_columns
        if column_name not in date_columns
    )
    return rows.drop_nulls(date_columns) if date_columns else rows.filter(_get_presence_column(name))


def _unpack_list(frames: RawTables, schema: Schema, name: str, list_name: str, columns: list[str]) -> None:
    """Move a list to a new event table. If `name` is an event table, it becomes the visit table of the new one."""
    table, role = schema.tables[name], "key" if name == schema.patients else "visit"
    if getattr(table, role) is None:
        frames[name] = frames[name].with_columns(pl.int_range(1, pl.len() + 1).alias(ROW_KEY))
        setattr(table, role, ROW_KEY)
        table.columns[ROW_KEY] = Column(type="key")
    schema.visits = name if role == "visit" else schema.visits
    link_column, dtypes, item_column = getattr(table, role), frames[name].collect_schema(), table.columns[columns[0]]
    texts = [
        conversion.parse_column(column_name, table.columns[column_name], dtypes[column_name]).cast(pl.String)
        for column_name in columns
    ]
    items = texts[0].str.split(item_column.separator) if item_column.separator else pl.concat_list(texts)
    rows = (
        frames[name].select(link_column, items.alias(ITEM)).explode(ITEM).with_columns(pl.col(ITEM).str.strip_chars())
    )
    rows = rows.filter(pl.col(ITEM) != "").with_columns((pl.int_range(pl.len()).over(link_column) + 1).alias(RANK))
    frames[f"{name}.{list_name}"], frames[name] = rows, frames[name].drop(columns)
    item_column = item_column.model_copy(update={"separator": None, "null_value": ""})
    item_table_columns = {link_column: table.columns[link_column], ITEM: item_column, RANK: Column(type="integer")}
    schema.tables[f"{name}.{list_name}"] = Table.model_validate(
        {role: link_column, "rank": RANK, "kind": ITEM, "columns": item_table_columns}
    )
    table.lists.pop(list_name, None)
    table.columns = {column_name: column for column_name, column in table.columns.items() if column_name not in columns}


def _pack_list(
    rows: pl.DataFrame,
    items: pl.DataFrame,
    normalized_schema: Schema,
    parent_table: str,
    columns: list[str],
    table: Table,
) -> pl.DataFrame:
    link_column = (
        normalized_schema.tables[parent_table].key
        if parent_table == normalized_schema.patients
        else normalized_schema.tables[parent_table].visit
    )
    item_lists = items.drop_nulls(ITEM).group_by(link_column, maintain_order=True).agg(pl.col(ITEM).alias(RANK))
    rows, cells = rows.join(item_lists, on=link_column, how="left", maintain_order="left"), []
    for index, column_name in enumerate(columns):
        separator, null_value = table.columns[column_name].separator, table.columns[column_name].null_value
        cell = pl.col(RANK).list.join(separator) if separator else pl.col(RANK).list.get(index, null_on_oob=True)
        cells.append((cell.fill_null(null_value) if null_value else cell).alias(column_name))
    return rows.with_columns(cells).drop(RANK)
