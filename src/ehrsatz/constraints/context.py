"""The dates and numbers of a row's patient and parent, joined to the row so that a constraint can read them."""

import polars as pl

from ehrsatz.cohort import PATIENT, Schema
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.constraints.foreign_keys import ROW_KEY
from ehrsatz.constraints.time_axis import Frames

CONTEXT_PREFIX = "__context:"
_MAX_DATE_COLUMNS, _MAX_NUMERIC_COLUMNS = 8, 16  # per parent table


def list_parent_links(schema: Schema, table_name: str) -> dict[str, str | None]:
    """Return the tables that a table's rows belong to, each with the column that links to it: None for the patient."""
    if table_name == schema.patients:
        return {}
    table = schema.tables[table_name]
    links: dict[str, str | None] = dict.fromkeys(filter(None, [schema.patients]))
    if table.visit and schema.visits and table_name != schema.visits:
        links[schema.visits] = table.visit
    for key in table.foreign_keys if table_name != schema.visits else []:
        if (target := table.columns[key].references) and target != table_name and schema.get_row_key(target):
            links.setdefault(target, key)
    return links


def list_context_columns(schema: Schema, table_name: str) -> dict[str, tuple[str, str]]:
    """Return the (table, column) of each context column, by its name."""
    table, columns = schema.tables[table_name], {}
    for parent_name in list_parent_links(schema, table_name):
        parent = schema.tables[parent_name]
        roles = [schema.index_date, *schema.follow_up] if parent_name == schema.patients else [parent.time, parent.end]
        dates = parent.get_columns_of_type(*DATE_TYPES)[:_MAX_DATE_COLUMNS]
        for name in filter(None, [*roles, *dates]):
            if table.time or table.get_columns_of_type(*DATE_TYPES):
                columns[f"{CONTEXT_PREFIX}{parent_name}.{name}"] = parent_name, name
        if set(table.get_columns_of_type(*NUMERIC_TYPES)) - {table.rank}:
            numbers = [name for name in parent.get_columns_of_type(*NUMERIC_TYPES) if name != parent.rank]
            columns |= {f"{CONTEXT_PREFIX}{parent_name}.{n}": (parent_name, n) for n in numbers[:_MAX_NUMERIC_COLUMNS]}
    return columns


def attach_context(schema: Schema, table_name: str, rows: pl.DataFrame, tables: Frames) -> pl.DataFrame:
    """Return `rows` with their context columns, from `tables`. A column of an absent table is null."""
    columns = list_context_columns(schema, table_name)
    for parent_name, link in list_parent_links(schema, table_name).items():
        aliases = {alias: name for alias, (table, name) in columns.items() if table == parent_name}
        if aliases and parent_name in tables:
            parents, keys = select_parent_keys(schema, parent_name, link, tables[parent_name], rows)
            parents = parents.hstack(tables[parent_name].select(**aliases)).unique(keys, keep="first")
            rows = rows.drop(aliases, strict=False).join(parents, on=keys, how="left", maintain_order="left")
        else:
            rows = rows.with_columns(pl.lit(None, pl.Float64).alias(alias) for alias in aliases)
    return rows


def select_parent_keys(
    schema: Schema, parent_name: str, link: str | None, parents: pl.DataFrame, rows: pl.DataFrame
) -> tuple[pl.DataFrame, list[str]]:
    """Return the keys of `parents` with the names and types that they have in the child `rows`, and those names."""
    if link is None:
        return parents.select(PATIENT), [PATIENT]
    row_key = schema.get_row_key(parent_name) or ""
    key = pl.col(row_key if row_key in parents.columns else ROW_KEY).cast(rows[link].dtype).alias(link)
    return parents.select(PATIENT, key), [PATIENT, link]


def drop_context(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.drop(name for name in rows.columns if name.startswith(CONTEXT_PREFIX))
