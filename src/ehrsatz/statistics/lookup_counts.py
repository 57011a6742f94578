"""Filling in each lookup with the pairs of values that enough patients have."""

from collections.abc import Callable, Sequence

import polars as pl

from ehrsatz.cohort import PATIENT
from ehrsatz.constraints import Lookup, TableRows
from ehrsatz.constraints.lookups import MIN_PURITY
from ehrsatz.encoding.suppression import SuppressedTable
from ehrsatz.rules.merging import merge_lookups


class LookupCounts:
    """Counts one table's (key, value) pairs over all shards. The first rows that it gets choose the columns."""

    def __init__(
        self, wrap_rows: Callable[[str, pl.DataFrame], TableRows], table_name: str, declared: Sequence[Lookup]
    ) -> None:
        self._wrap_rows, self._table_name, self._declared = wrap_rows, table_name, declared
        self._lookups: list[Lookup] | None = None
        self._real_pairs: dict[str, pl.DataFrame] = {}  # by column; only rows whose key was kept
        self._released_pairs: dict[str, pl.DataFrame] = {}

    def add(self, table: SuppressedTable) -> None:
        real, released = table.real_rows, table.rows
        if self._lookups is None and len(real):
            value_counts = {column.name: column.n_unique() for column in released.select(pl.col(pl.String))}
            discovered = Lookup.discover(self._wrap_rows(self._table_name, real), value_counts)
            self._lookups = merge_lookups(discovered, self._declared)
        for lookup in self._lookups or []:
            pair = pl.col(lookup.key_column).alias("key"), pl.col(lookup.column).alias("value")
            groups = real.filter(real[lookup.key_column] == released[lookup.key_column]).group_by(pair)
            real_counts = groups.agg(row_count=pl.len(), patient_count=pl.col(PATIENT).n_unique())
            _accumulate(self._real_pairs, lookup.column, real_counts)
            _accumulate(self._released_pairs, lookup.column, released.group_by(pair).agg(row_count=pl.len()))

    def select_frequent(self, min_patients: int) -> list[Lookup]:
        lookups, row_count = [], pl.col("row_count")
        for lookup in self._lookups or []:
            is_pure = row_count >= MIN_PURITY * row_count.sum().over("key")
            pairs = self._real_pairs[lookup.column].filter(is_pure, pl.col("patient_count") >= min_patients)
            if values := dict(pairs.sort("key").select("key", "value").iter_rows()):
                remaining = self._released_pairs[lookup.column].filter(
                    ~pl.col("key").is_in(list(values)).fill_null(False)
                )
                totals = remaining.group_by("value").agg(row_count.sum())
                by_frequency = totals.sort(["row_count", "value"], descending=[True, False])["value"]
                default = None if by_frequency.has_nulls() else next(iter(by_frequency), None)
                lookups.append(lookup.model_copy(update={"values": values, "default": default}))
        return lookups


def _accumulate(totals: dict[str, pl.DataFrame], column_name: str, counts: pl.DataFrame) -> None:
    totals[column_name] = pl.concat([totals.get(column_name, counts.clear()), counts]).group_by("key", "value").sum()
