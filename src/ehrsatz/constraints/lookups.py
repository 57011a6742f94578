"""Text that follows from other text: a code's description, a test's unit, a concept's source value."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import polars as pl

from ehrsatz.constraints.base import Invariant, TableRows, Violations

MIN_PURITY = 0.99  # fraction of a key's rows that have one value
MIN_EXPLAINED_ROWS = 20  # that the column's mode would get wrong
_SAMPLE_ROW_COUNT, _MAX_KEY_COLUMNS = 5000, 30


class Lookup(Invariant, frozen=True):
    """A column that is a function of `key_column`. It is modeled only in rows whose key is not in `values`."""

    column: str
    key_column: str
    values: dict[str, str | None] = {}
    default: str | None = None  # for a row that is left without a value, if no real row is

    @classmethod
    def discover(cls, data: TableRows, value_counts: Mapping[str, int] | None = None) -> list[Self]:
        """Return the pairs of columns, without `values`: those are subject to the privacy threshold.

        A key has more distinct values than its column, going by `value_counts` if they are given.
        """
        table, rows = data.table, data.rows.gather_every(1 + len(data.rows) // _SAMPLE_ROW_COUNT)
        names = table.get_columns_of_type("category", "code", "boolean")
        counts = value_counts or {name: data.rows[name].n_unique() for name in names}
        names = sorted(names, key=lambda name: (name != table.kind, -counts[name]))
        value_ids = {name: rows[name].rank("dense").fill_null(0).to_numpy().astype(int) for name in names}
        lookups = []
        for index, name in enumerate(names):
            keys = names[: min(index, _MAX_KEY_COLUMNS)]
            gains = {key: count_explained_rows(value_ids[key], value_ids[name]) for key in keys}
            if gains and gains[best_key := max(gains, key=gains.__getitem__)] >= MIN_EXPLAINED_ROWS:
                lookups.append(cls(column=name, key_column=best_key))
        return [lookup for lookup in lookups if lookup._describe(data) not in data.schema.unenforced]

    def encode(self, data: TableRows) -> TableRows:
        return data.with_columns(pl.when(~self._has_known_key()).then(self.column))

    def enforce(self, data: TableRows) -> TableRows:
        key = pl.col(self.key_column).cast(pl.String)
        lookup_value = key.replace_strict(self.values, default=None, return_dtype=pl.String)
        sampled = pl.coalesce(pl.col(self.column).cast(pl.String), pl.lit(self.default, pl.String))
        return data.with_columns(
            pl.when(self._has_known_key()).then(lookup_value).otherwise(sampled).alias(self.column)
        )

    def find_violations(self, data: TableRows) -> Violations:
        expected = pl.col(self.key_column).replace_strict(self.values, default=None, return_dtype=pl.String)
        differs = pl.when(self._has_known_key()).then(expected.ne_missing(pl.col(self.column)))
        return {self._describe(data): data.evaluate(differs)}

    def _describe(self, data: TableRows) -> str:
        return f"{data.format_name(self.column)} follows from {data.format_name(self.key_column)}"

    def _has_known_key(self) -> pl.Expr:
        return pl.col(self.key_column).cast(pl.String).is_in(list(self.values)).fill_null(False)


def count_explained_rows(key_ids: np.ndarray, value_ids: np.ndarray) -> int:
    """Return how many more rows the key predicts than the mode does, or 0 unless it predicts nearly all of them."""
    has_repeated_key = (key_ids > 0) & (np.bincount(key_ids)[key_ids] >= 5)
    key_ids, value_ids = key_ids[has_repeated_key], value_ids[has_repeated_key]
    if not len(key_ids):
        return 0
    pair_ids, row_counts = np.unique(key_ids * (value_ids.max() + 1) + value_ids, return_counts=True)
    correct_counts = np.zeros(key_ids.max() + 1, int)
    np.maximum.at(correct_counts, pair_ids // (value_ids.max() + 1), row_counts)
    key_errors, mode_errors = len(key_ids) - correct_counts.sum(), len(key_ids) - np.bincount(value_ids).max()
    return int(mode_errors - key_errors) if key_errors <= (1 - MIN_PURITY) * mode_errors else 0
