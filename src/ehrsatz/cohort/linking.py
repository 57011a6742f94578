"""Linking of table rows to patient indices."""

from collections.abc import Mapping
from functools import cached_property

import polars as pl

from ehrsatz.cohort import conversion
from ehrsatz.cohort.blocks import BLOCK_CELLS, MIN_WIDE_TABLE_COLUMNS, count_rows, select_in_batches
from ehrsatz.cohort.schema import Schema, Table

PATIENT = "__patient"  # the patient's zero-based index in the cohort
KEY_SEPARATOR = "\x1f"  # between the parts of a composite key
_KEY, _TARGET = "__key", "__target"


class Linker:
    """Assigns an index to each patient, and joins it to the rows of any of the cohort's tables."""

    def __init__(self, frames: Mapping[str, pl.LazyFrame], schema: Schema) -> None:
        self._frames, self._schema = frames, schema
        self._patient_lookups: dict[str, pl.DataFrame] = {}
        self._parsed_tables: dict[str, tuple[Table, pl.DataFrame]] = {}  # each with the schema that parsed it
        root_tables = [schema.patients] if schema.patients else schema.event_tables
        keys = [
            self._collect_distinct_keys(name, schema.tables[name].key_columns)
            for name in root_tables
            if schema.tables[name].key
        ]
        if schema.patients and not keys:
            keys = [frames[schema.patients].select(pl.int_range(pl.len()).cast(pl.String).alias(_KEY)).collect()]
        self._normalize_patient_keys = all(map(_can_normalize_keys, keys))
        key_pairs = pl.concat(keys).select(
            _normalize_key_if(pl.col(_KEY), self._normalize_patient_keys), original_key=_KEY
        )
        self._patients = key_pairs.unique(_KEY, keep="first", maintain_order=True).with_row_index(PATIENT)

    @cached_property
    def _normalize_row_keys(self) -> bool:
        row_keys = {name: self._schema.get_row_key(name) for name in self._schema.event_tables}
        return all(
            _can_normalize_keys(self._collect_distinct_keys(name, [key])) for name, key in row_keys.items() if key
        )

    @property
    def patient_keys(self) -> pl.Series:
        return self._patients["original_key"]

    def get_row_count(self, name: str) -> int:
        return count_rows(self._frames[name])

    def attach_patients(self, name: str) -> pl.LazyFrame:
        """Return the raw table with a `PATIENT` column, which is null where the patient is unknown."""
        table, frame = self._schema.tables[name], self._frames[name]
        if not (table.key or (self._schema.visits and table.visit) or table.parent):
            return frame.with_row_index(PATIENT)
        if name not in self._patient_lookups:
            self._patient_lookups[name] = self._build_patient_lookup(name).collect()
        lookup = self._patient_lookups[name]
        link_columns = [column for column in lookup.columns if column != PATIENT]
        return frame.join(lookup.lazy(), on=link_columns, how="left", maintain_order="left", nulls_equal=True)

    def _build_patient_lookup(self, name: str) -> pl.LazyFrame:
        """Return the distinct raw cells that link the table, with their `PATIENT`. Each is normalized only once."""
        table, frame = self._schema.tables[name], self._frames[name]
        if table.key:
            key = _normalize_key_if(self._build_text_key(name, table.key_columns), self._normalize_patient_keys)
            cells = frame.select(table.key_columns).unique().with_columns(key)
            return cells.join(self._patients.lazy().drop("original_key"), on=_KEY).drop(_KEY)
        link_column = table.visit or table.parent or ""
        column = table.columns[link_column]
        targets = [self._schema.visits or ""] if table.visit else column.referenced_tables
        parents = pl.concat(
            self.attach_patients(target).select(
                self._build_row_key(target, self._schema.get_row_key(target) or ""),
                pl.lit(target).alias(_TARGET),
                PATIENT,
            )
            for target in targets
        )
        target, link_columns = pl.lit(targets[0]), [link_column]
        if reference := column.references_by:
            link_columns.append(reference.column)
            target = reference.get_target(self._build_text_key(name, [reference.column]))
        cells = frame.select(link_columns).unique()
        cells = cells.with_columns(self._build_row_key(name, link_column), target.alias(_TARGET))
        return cells.join(parents.unique([_KEY, _TARGET], keep="first"), on=[_KEY, _TARGET]).drop(_KEY, _TARGET)

    def parse_table(self, name: str) -> pl.LazyFrame:
        """Return the rows of known patients: `PATIENT`, then the parsed value of every column that is not dropped.

        A wide table that fits in one block is parsed once and cached, since planning its query dominates the time.
        """
        table, rows = self._schema.tables[name], self.attach_patients(name).filter(pl.col(PATIENT).is_not_null())
        if len(table.columns) < MIN_WIDE_TABLE_COLUMNS or len(table.columns) * self.get_row_count(name) > BLOCK_CELLS:
            return rows.select(self._list_parsers(name))
        if name not in self._parsed_tables or self._parsed_tables[name][0] != table:
            parsed = select_in_batches(rows.collect().lazy(), self._list_parsers(name))
            self._parsed_tables[name] = table.model_copy(deep=True), parsed
        return self._parsed_tables[name][1].lazy()

    def _list_parsers(self, name: str) -> list[pl.Expr]:
        dtypes, table = self._frames[name].collect_schema(), self._schema.tables[name]
        parsed = {
            column_name: conversion.parse_column(column_name, column, dtypes[column_name])
            for column_name, column in table.columns.items()
            if not column.drop
        }
        for key in filter(None, [table.visit, table.row_key, *table.foreign_keys]):
            parsed[key] = self._build_row_key(name, key).alias(key)
        non_numeric = [
            conversion.extract_non_numeric(column_name, table.columns[column_name], dtypes[column_name])
            for column_name in parsed
            if table.columns[column_name].mixed
        ]
        return [pl.col(PATIENT), *non_numeric, *parsed.values()]

    def _build_text_key(self, name: str, columns: list[str]) -> pl.Expr:
        """Return a key as text. It is null if its last column is."""
        dtypes = self._frames[name].collect_schema()
        *scope, key = (conversion.convert_to_key(pl.col(column), dtypes[column]) for column in columns)
        parts = [*(part.fill_null("") for part in scope), key]
        return (pl.concat_str(parts, separator=KEY_SEPARATOR) if scope else key).alias(_KEY)

    def _collect_distinct_keys(self, name: str, columns: list[str]) -> pl.DataFrame:
        cells = self._frames[name].select(columns).unique(maintain_order=True)
        return cells.select(self._build_text_key(name, columns)).drop_nulls().unique(maintain_order=True).collect()

    def _build_row_key(self, name: str, column: str) -> pl.Expr:
        return _normalize_key_if(self._build_text_key(name, [column]), self._normalize_row_keys)


def _can_normalize_keys(keys: pl.DataFrame) -> bool:
    """Return whether `keys` stay distinct when normalized, so that variants in other files can be matched."""
    return bool(keys.select(conversion.normalize_key(pl.col(_KEY)).n_unique()).item() == len(keys))


def _normalize_key_if(key: pl.Expr, should_normalize: bool) -> pl.Expr:
    return conversion.normalize_key(key) if should_normalize else key
