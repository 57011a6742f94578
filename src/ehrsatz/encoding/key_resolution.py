"""Give each sampled row its visit and its parents, and remove the rows that have none."""

from collections.abc import Callable, Mapping

import polars as pl

from ehrsatz.cohort import PATIENT, Schema
from ehrsatz.constraints.foreign_keys import SAMPLED_TIME, VISIT, ForeignKey
from ehrsatz.constraints.required_rows import RequiredRows, fill_empty_visits
from ehrsatz.constraints.time_axis import TIME, Frames
from ehrsatz.constraints.visits import VISIT_OFFSET, rescale_times_to_visit, resolve_visit_indices
from ehrsatz.encoding.spec import Encoding


def number_rows(schema: Schema, table_name: str, earlier_row_counts: Mapping[str, int]) -> pl.Expr:
    """Return the value of a table's row key, which continues from the earlier shards or restarts in each patient."""
    index, column = pl.int_range(pl.len()), schema.tables[table_name].columns[schema.get_row_key(table_name) or ""]
    return index.over(PATIENT) if column.restarts else index + earlier_row_counts[table_name]


class KeyResolver:
    """Replaces the visit key, the row key and the foreign keys of one shard's tables with row numbers.

    The result is `tables`. `enforce` gets each table's name, its rows once they have parents, and the foreign keys that
    are resolved only later. It may remove rows.
    """

    def __init__(
        self,
        tables: Frames,
        encoding: Encoding,
        earlier_row_counts: Mapping[str, int],
        enforce: Callable[[str, pl.DataFrame, list[str]], pl.DataFrame],
    ) -> None:
        self.tables, self._enforce = dict(tables), enforce
        self._encoding, self._schema = encoding, encoding.normalized_schema
        self._earlier_row_counts = earlier_row_counts
        self._resolved_tables: set[str] = set()
        names = [name for name in self._schema.sort_by_references() if name in tables]
        deferred_keys = [(name, key) for name in names for key in self._resolve_table(name)]
        for name, key in deferred_keys:  # all rows are numbered by now, so none can be removed
            self.tables[name] = self._resolve_foreign_key(name, key, self.tables[name])
        for name in names:
            self._restart_times(name)

    def _resolve_table(self, name: str) -> list[str]:
        """Resolve and number a table's rows. Return its foreign keys to itself and to tables that are still to come."""
        table, rows = self._schema.tables[name], self.tables[name]
        rows = rows.with_columns(pl.col(TIME).alias(SAMPLED_TIME), pl.lit(None, pl.Int64).alias(VISIT))
        if table.visit and name != self._schema.visits:
            rows = self._resolve_visit(name, rows)
        deferred_keys = []
        for key in table.foreign_keys:
            column = table.columns[key]
            if self._resolved_tables.issuperset(filter(self.tables.__contains__, column.referenced_tables)):
                rows = self._resolve_foreign_key(name, key, rows)
                rows = rows.drop_nulls(key) if column.required or key == table.parent else rows
            else:
                deferred_keys.append(key)
        rows = self._enforce(name, rows, deferred_keys)
        if row_key := self._schema.get_row_key(name):
            number, index = number_rows(self._schema, name, self._earlier_row_counts), pl.int_range(pl.len())
            rows = rows.with_columns(number.alias(row_key), *[index.alias(VISIT)] * (name == self._schema.visits))
        self.tables[name] = rows
        self._resolved_tables.add(name)
        return deferred_keys

    def _resolve_visit(self, name: str, rows: pl.DataFrame) -> pl.DataFrame:
        """Give each row its visit's index as `VISIT`, that visit's key, and a time within it."""
        table, visit_table, axis = self._schema.tables[name], self._schema.visits or "", self._encoding.time_axis
        if visit_table not in self.tables or VISIT_OFFSET not in rows.columns:
            rows = rows.with_columns(pl.lit(None, pl.Int64).alias(table.visit or ""))
        else:
            visits = self.tables[visit_table]
            indices = resolve_visit_indices(rows, visits, rows[VISIT_OFFSET])
            if RequiredRows(table=name) in self._encoding.constraints[visit_table].required_rows:
                sequences = self._encoding.constraints[name].sequences
                min_count = max((sequence.get_min_length() for sequence in sequences if sequence.scope), default=1)
                rows, indices = fill_empty_visits(rows, indices, visits, min_count)
                rows = rows.with_columns(pl.col(TIME).alias(SAMPLED_TIME))
            if name in axis.tables:
                rows = rescale_times_to_visit(
                    rows, indices, visits, self._schema, axis, keeps_time_of_day=self._encoding.keeps_time_of_day(name)
                )
            keys = visits[self._schema.get_row_key(visit_table) or ""].gather(indices)
            rows = rows.with_columns(indices.alias(VISIT), keys.alias(table.visit or ""))
            if name in axis.tables and axis.visit_start is None:
                rows = rows.sort(PATIENT, TIME, maintain_order=True)
        is_optional = table.key and name not in self._encoding.tables_requiring_visit
        return rows if is_optional else rows.drop_nulls(table.visit)

    def _resolve_foreign_key(self, name: str, key: str, rows: pl.DataFrame) -> pl.DataFrame:
        table = self._schema.tables[name]
        column, pattern = table.columns[key], self._encoding.constraints[name].foreign_keys.get(key, ForeignKey())
        is_set = pl.lit(True) if column.required or key == table.parent else pl.col(key).is_not_null()
        keys = pl.Series(key, [None], pl.Int64).new_from_index(0, len(rows))
        times = rows[TIME].clone()
        for target in filter(self.tables.__contains__, column.referenced_tables):
            parents = self.tables[target]
            parent_keys = parents[row_key] if (row_key := self._schema.get_row_key(target)) else None
            if column.references == name:
                return rows.with_columns(rows[row_key or ""].gather(pattern.find_neighbors(rows, key)).alias(key))
            if parent_keys is None:  # a model of format 1 does not name the row key, which is the row number
                parent_keys = pl.int_range(len(parents), eager=True) + self._earlier_row_counts[target]
            row_indices = rows.with_row_index().filter(is_set, column.get_target() == target)["index"]
            indices = pattern.find_parents(rows[row_indices], parents, self._schema, name, target)
            keys.scatter(row_indices, parent_keys.gather(indices))
            if key == table.parent:  # a row moves with a parent that was fitted into its visit
                shifts = (parents[TIME] - parents[SAMPLED_TIME]).gather(indices).fill_null(0)
                times.scatter(row_indices, times.gather(row_indices) + shifts)
        return rows.with_columns(keys, times)

    def _restart_times(self, name: str) -> None:
        """Count each row's time from the start of its visit, if real times restart in each visit."""
        visit_table, visit_start = self._schema.visits or "", self._encoding.time_axis.visit_start
        if visit_start is not None and self._schema.tables[name].visit and name != visit_table:
            rows = self.tables[name]
            starts = self.tables.get(visit_table, rows.clear())[TIME].gather(rows[VISIT])
            self.tables[name] = rows.with_columns(pl.col(TIME) - starts + visit_start)
