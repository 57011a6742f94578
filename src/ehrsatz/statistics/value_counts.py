"""How many patients have each table and each text, counted over all shards before any is encoded."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT, Cohort
from ehrsatz.cohort.column import CATEGORICAL_TYPES, NON_NUMERIC_SUFFIX

_MAX_COUNTED_RECORDS = 1_000_000


class ValueCounts:
    """No patient is in two shards, so the shards' counts add up."""

    def __init__(self, shards: Iterable[Cohort]) -> None:
        self.total_patient_count = 0
        self.patient_counts: Counter[str] = Counter()  # with a row, by table
        self.non_null_columns: set[tuple[str, str]] = set()  # (table, column)
        self._value_counts: dict[tuple[str, str], pl.DataFrame] = {}
        self._row_counts: dict[str, list[Array]] = defaultdict(list)
        for shard in shards:
            for table_name in shard.schema.linked_tables:
                self._add_table(shard, table_name)
            self.total_patient_count += len(shard)

    def _add_table(self, shard: Cohort, table_name: str) -> None:
        table = shard.schema.tables[table_name]
        cell_counts = shard.raw_tables[table_name].select(pl.all().count()).collect().row(0, named=True)
        self.non_null_columns |= {(table_name, name) for name, cell_count in cell_counts.items() if cell_count}
        non_numeric_columns = [
            name + NON_NUMERIC_SUFFIX for name, column in table.columns.items() if column.mixed and column.is_modeled
        ]
        text_columns = [*table.get_columns_of_type(*CATEGORICAL_TYPES), *non_numeric_columns]
        rows = shard.parse_table(table_name).select(PATIENT, pl.col(text_columns).cast(pl.String)).collect()
        row_counts = np.bincount(rows[PATIENT].to_numpy(), minlength=len(shard))
        self.patient_counts[table_name] += int(np.count_nonzero(row_counts))
        if self.total_patient_count < _MAX_COUNTED_RECORDS:
            self._row_counts[table_name].append(row_counts)
        for name in text_columns:
            counts = count_patients(rows, name)
            earlier_counts = self._value_counts.get((table_name, name), counts.clear())
            self._value_counts[table_name, name] = pl.concat([earlier_counts, counts]).group_by("value").sum()

    def get_counts(self, table_name: str, column_name: str) -> pl.DataFrame:
        """Return the column's distinct texts, as `count_patients` does."""
        return self._value_counts[table_name, column_name]

    def get_row_counts(self, table_name: str) -> Array:
        """Return each patient's number of rows, for about the first million patients."""
        return np.concatenate(self._row_counts[table_name])


def count_patients(rows: pl.DataFrame, column_name: str) -> pl.DataFrame:
    """Return each distinct `value` of a column with its `patient_count`."""
    pairs = rows.select(PATIENT, value=pl.col(column_name)).drop_nulls()
    return pairs.group_by("value").agg(patient_count=pl.col(PATIENT).n_unique())
