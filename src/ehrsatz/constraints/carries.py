"""Values that are carried to a patient's next row: the ward that a transfer leaves, the days since a visit."""

from itertools import permutations
from typing import Literal, Self

import numpy as np
import polars as pl

from ehrsatz.arrays.operations import find_run_starts
from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.constraints.base import (
    MIN_CONFORMING_FRACTION,
    Invariant,
    TableRows,
    Violations,
    get_min_surprisal,
)
from ehrsatz.constraints.orders import are_comparable
from ehrsatz.constraints.time_axis import DAY

_MAX_CARRY_COLUMNS, _SAMPLE_ROW_COUNT = 40, 5000
_MIN_AGREEMENT = 0.97  # one wrong or missing row breaks two links


class Carry(Invariant, frozen=True):
    """`column` is the previous row's `source` or, with a `divisor`, the change in `source` since that row."""

    family: Literal["carry"] = "carry"
    column: str
    source: str
    divisor: float | None = None
    is_null_at_start: bool = False  # otherwise a patient's first row keeps its sampled value
    scope: str | None = None  # the visit key, if each visit starts anew

    @classmethod
    def discover(cls, data: TableRows) -> list[Self]:
        visit = data.table.visit if data.name != data.schema.visits else None
        return cls._discover_in_scope(data, None) or (cls._discover_in_scope(data, visit) if visit else [])

    @classmethod
    def _discover_in_scope(cls, data: TableRows, scope: str | None) -> list[Self]:
        table, time, groups = data.table, data.get_time(), [PATIENT, *filter(None, [scope])]
        if time is None or len(data.rows) < data.rows.n_unique(groups) + 2 * data.min_support:
            return []
        rows = data.rows.filter(pl.col(PATIENT) % (1 + len(data.rows) // _SAMPLE_ROW_COUNT) == 0)
        rows = rows.sort(*groups, time, maintain_order=True)
        names = [name for name, column in table.columns.items() if column.is_modeled and column.type != "label"]
        names = [name for name in names if rows[name].n_unique() > 2][:_MAX_CARRY_COLUMNS]
        fixed = {*data.derived_columns, *data.axis_columns}
        candidates = []
        for name, source in permutations(names, 2):
            if name not in fixed and rows[name].dtype == rows[source].dtype:
                is_number = rows[name].dtype != pl.String and data.get_column(name).type not in DATE_TYPES
                candidates += [cls(column=name, source=source)] * are_comparable(data, name, source)
                # The change in a number is a `Formula`, which may also be solved for a running total.
                is_interval = is_number and data.get_column(source).type in DATE_TYPES
                candidates += [cls(column=name, source=source, divisor=DAY)] * is_interval
        # Comparing with NumPy on the sorted sample rejects nearly all candidates cheaply.
        is_later = ~find_run_starts(rows.select(pl.struct(groups).rle_id()).to_series().to_numpy())
        values = {
            name: (rows[name].hash() if rows[name].dtype == pl.String else rows[name]).to_numpy() for name in names
        }
        carries: dict[str, Self] = {}
        for carry in candidates:
            value, source_value = values[carry.column], values[carry.source]
            previous = np.roll(source_value, 1)
            expected = previous if carry.divisor is None else np.round((source_value - previous) / carry.divisor, 6)
            is_match = ((value == expected) | (value != value) & (expected != expected))[is_later]
            # A column that equals its source in the same row, as two constant ones do, is a copy instead.
            is_informative = ((value != source_value) & (value == expected) & (value != np.roll(value, 1)))[is_later]
            is_carry = (
                is_match.mean() >= _MIN_AGREEMENT
                and is_informative.sum() >= get_min_surprisal(len(candidates)) + data.min_support
            )
            if (
                is_carry
                and carry.source not in carries
                and carry.column not in {other.source for other in carries.values()}
            ):
                first_cells = rows[carry.column].filter(~is_later)
                is_null = first_cells.null_count() >= MIN_CONFORMING_FRACTION * len(first_cells)
                carries.setdefault(carry.column, carry.model_copy(update={"is_null_at_start": is_null, "scope": scope}))
        return list(carries.values())

    def _evaluate(self, data: TableRows) -> pl.Expr:
        source, time, groups = pl.col(self.source), data.get_time(), [PATIENT, *filter(None, [self.scope])]
        previous = source.shift()
        value = previous if self.divisor is None else ((source - previous) / self.divisor).round(6)
        first_value = pl.when(not self.is_null_at_start).then(self.column)
        return pl.when(pl.int_range(pl.len()) == 0).then(first_value).otherwise(value).over(groups, order_by=time)

    def enforce(self, data: TableRows) -> TableRows:
        return data.with_columns(self._evaluate(data).alias(self.column))

    def find_violations(self, data: TableRows) -> Violations:
        source = data.format_name(self.source)
        value = f"previous({source})" if self.divisor is None else f"{source} - previous({source})"
        differs = self._evaluate(data).ne_missing(pl.col(self.column))
        scope = f" in each {data.format_name(self.scope)}" if self.scope else ""
        return {f"{data.format_name(self.column)} = {value}{scope}": data.evaluate(differs)}
