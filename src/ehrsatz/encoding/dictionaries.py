"""The tables without patients, reduced to the rows that sampled patients refer to."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import polars as pl

from ehrsatz.cohort import Schema, Table, conversion
from ehrsatz.cohort.column import OTHER
from ehrsatz.constraints.time_axis import Frames
from ehrsatz.encoding.required_values import apply_defaults
from ehrsatz.inference import name_patterns
from ehrsatz.inference.dictionary_tables import is_relabeled, list_referring_columns
from ehrsatz.inference.table_links import cast_code_to_text


def select_closure(
    frames: Mapping[str, pl.LazyFrame],
    codes: Mapping[str, set[str]],
    schema: Schema,
    complete_rows: Callable[[str, pl.DataFrame, set[str]], pl.DataFrame] = lambda _, rows, __: rows,
) -> Frames:
    """Return each dictionary's rows for its `codes`, and in turn the rows that those refer to.

    A table with `links` keeps the rows whose linked codes are all kept for another reason, so it adds none of them.
    `complete_rows` gets a table's name, its selected rows and its needed codes, and may add to the rows.
    """
    needed_codes = defaultdict(set, {name: set(values) for name, values in codes.items()})
    kept_codes = defaultdict[str, set[str]](set)
    selected: Frames = {}
    code_counts: dict[str, list[int]] = {}  # at each table's last selection
    is_changed = True
    while is_changed:
        is_changed = False
        for name, table in schema.tables.items():
            if not table.is_dictionary or name in schema.linked_tables:
                continue
            allowed_codes = {table.defines: needed_codes[name]} if table.defines else {}
            allowed_codes |= {key: kept_codes[table.columns[key].references or ""] for key in table.links}
            if (counts := list(map(len, allowed_codes.values()))) == code_counts.get(name):
                continue
            is_changed, code_counts[name] = True, counts
            rows = filter_by_codes(frames[name], allowed_codes)
            selected[name] = complete_rows(name, rows.collect(), needed_codes[name])
            kept_codes[name] = collect_codes(selected[name], table.defines) if table.defines else set()
            for target, values in iterate_references(selected[name], table):
                needed_codes[target] |= values
    return selected


def filter_by_codes(rows: pl.LazyFrame, codes_by_column: Mapping[str, set[str]]) -> pl.LazyFrame:
    dtypes = rows.collect_schema()
    return rows.filter(
        cast_code_to_text(name, dtypes[name]).is_in(list(codes)) for name, codes in codes_by_column.items()
    )


def iterate_references(rows: pl.DataFrame, table: Table) -> Iterator[tuple[str, set[str]]]:
    """Yield each dictionary that `rows` refer to, with the codes."""
    for name, column in table.columns.items():
        if column.references:
            yield column.references, collect_codes(rows, name)


def collect_codes(rows: pl.DataFrame, column_name: str) -> set[str]:
    return set(rows.select(cast_code_to_text(column_name, rows[column_name].dtype)).to_series().drop_nulls().unique())


def select_used_rows(templates: Frames, tables: Mapping[str, pl.LazyFrame], schema: Schema) -> Frames:
    """Return the tables without patients, as they go with the sampled `tables`."""
    unlinked = {name: templates[name] for name in schema.tables if name not in schema.linked_tables}
    codes = defaultdict[str, set[str]](set)
    for name, rows in unlinked.items():
        if (table := schema.tables[name]).defines:
            entries = _collect_used_entries(name, tables, schema)
            codes[name] |= set(entries[table.defines])
            is_complete = table.complete or is_relabeled(name, schema)
            if entries.width > 1:
                rows = rows.filter(pl.struct(_cast_to_codes(rows, entries)).is_in(entries.to_struct().implode()))
            unlinked[name] = _add_missing_rows(rows, entries, table) if is_complete else rows
        elif table.constant_row:
            for target, values in iterate_references(rows, table):
                codes[target] |= values

    def complete_rows(name: str, rows: pl.DataFrame, needed_codes: set[str]) -> pl.DataFrame:
        if (table := schema.tables[name]).complete and table.defines:
            rows = _add_missing_rows(rows, pl.Series(table.defines, sorted(needed_codes), pl.String).to_frame(), table)
        rows = apply_defaults(rows, table)
        row_keys = (key for key in rows.columns if name_patterns.is_row_key_name(key) and key != table.defines)
        return rows.with_columns((pl.int_range(pl.len()) + 1).cast(rows[key].dtype).alias(key) for key in row_keys)

    frames = {name: rows.lazy() for name, rows in unlinked.items()}
    return unlinked | select_closure(frames, codes, schema, complete_rows)


def _collect_used_entries(table_name: str, tables: Mapping[str, pl.LazyFrame], schema: Schema) -> pl.DataFrame:
    """Return the distinct codes that refer to a dictionary, with their ICD versions if all tables give them."""
    table, references = schema.tables[table_name], list_referring_columns(table_name, schema)
    versions = [
        version
        for version in filter(name_patterns.is_icd_version_name, table.columns)
        if references and all(version in tables[name].collect_schema() for name, _ in references)
    ]
    key_columns = list(dict.fromkeys([table.defines or "", *versions[:1]]))
    entries = [pl.DataFrame(schema=dict.fromkeys(key_columns, pl.String))]
    for name, column_name in references:
        cells = tables[name].select(pl.col(column_name).alias(key_columns[0]), *key_columns[1:]).unique().collect()
        entries.append(cells.select(_cast_to_codes(cells, cells)))
    return pl.concat(entries).drop_nulls().unique().sort(key_columns)


def _cast_to_codes(rows: pl.DataFrame, entries: pl.DataFrame) -> list[pl.Expr]:
    """Return the columns of `rows` that `entries` has, as text: a code, then optionally its version."""
    key, *versions = entries.columns
    return [
        cast_code_to_text(key, rows[key].dtype),
        *(conversion.convert_to_key(pl.col(name), rows[name].dtype) for name in versions),
    ]


def _add_missing_rows(rows: pl.DataFrame, entries: pl.DataFrame, table: Table) -> pl.DataFrame:
    """Append a row for each of `entries` that `rows` lack: a new label, or the code that replaces the rare ones."""
    missing = entries.join(rows.select(_cast_to_codes(rows, entries)), entries.columns, "anti", maintain_order="left")
    cells = {
        name: pl.lit(OTHER) for name, column in table.columns.items() if column.required and column.default is None
    }
    cells |= {name: pl.col(name) for name in entries.columns}
    missing = missing.with_columns(
        conversion.cast_to_raw_dtype(text, rows[name].dtype).alias(name) for name, text in cells.items()
    )
    return pl.concat([rows, missing], how="diagonal")
