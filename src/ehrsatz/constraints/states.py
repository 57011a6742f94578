"""The simple facts about a row that conditional constraints are made of, such as `sex = 'F'` or `psa is missing`."""

from typing import NamedTuple

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.column import DATE_TYPES, NON_NUMERIC_SUFFIX, NUMERIC_TYPES
from ehrsatz.constraints.base import TableRows, format_value

IS_FIRST, IS_LAST = "__is_first", "__is_last"  # pseudo-columns: a row's position among its patient's, by time
MAX_VALUE_STATES = 30  # per column
_MIN_ZERO_FRACTION = 0.05
_MAX_SCALE_VALUES = 8  # each grade of a short scale is a state


class State(NamedTuple):
    column: str
    value: str | float | None  # None stands for missing
    is_negated: bool = False

    def evaluate(self, data: TableRows) -> pl.Expr:
        if self.column in (IS_FIRST, IS_LAST):
            position = pl.int_range(pl.len()) if self.column == IS_FIRST else pl.len() - 1 - pl.int_range(pl.len())
            return (position == 0).over(PATIENT, order_by=data.get_time()) != self.is_negated
        cell = pl.col(self.column)
        if self.value is None:
            remark = self.column + NON_NUMERIC_SUFFIX
            is_missing = cell.is_null() & pl.col(remark).is_null() if remark in data.rows.columns else cell.is_null()
            return is_missing != self.is_negated
        cell = cell.cast(pl.String) if isinstance(self.value, str) else cell
        return (cell != self.value if self.is_negated else cell == self.value).fill_null(False)

    def describe(self, data: TableRows) -> str:
        if self.column in (IS_FIRST, IS_LAST):
            extreme = "first" if self.column == IS_FIRST else "last"
            return (
                f"{data.format_name(data.table.time or '')} {'!=' if self.is_negated else '='} {extreme}({data.name})"
            )
        if self.value is None:
            return f"{data.format_name(self.column)} is {'present' if self.is_negated else 'missing'}"
        return f"{data.format_name(self.column)} {'!=' if self.is_negated else '='} {format_value(self.value)}"


def list_states(data: TableRows, name: str) -> list[State]:
    """Return the states of a column that enough patients have."""
    cells, column, states = data.rows[name], data.table.columns[name], []
    is_quantity = column.type in DATE_TYPES or (column.type in NUMERIC_TYPES and not data.is_discrete(name))
    if cells.has_nulls():
        states += [State(name, None), State(name, None, is_negated=True)]
    if is_quantity and column.type in NUMERIC_TYPES and name not in data.axis_columns:
        has_zeros = (cells == 0).sum() >= _MIN_ZERO_FRACTION * cells.count() > 0
        states += [State(name, 0.0), State(name, 0.0, is_negated=True)] * has_zeros
    states = [state for state in states if data.has_support(data.evaluate(state.evaluate(data)))]
    is_scale = column.type == "integer" and cells.n_unique() <= _MAX_SCALE_VALUES
    if (
        (not is_quantity or is_scale)
        and column.type != "label"
        and name not in data.axis_columns
        and cells.n_unique() > 1
    ):
        counts = data.rows.group_by(value=name).agg(patient_count=pl.col(PATIENT).n_unique()).drop_nulls()
        counts = counts.filter(pl.col("patient_count") >= data.min_support)
        values = counts.sort("patient_count", "value", descending=[True, False])["value"]
        states += [State(name, value) for value in values.head(MAX_VALUE_STATES) if State(name, value) not in states]
    return states


def build_indicators(data: TableRows, states: list[State]) -> Array:
    """Return whether each row is in each state, shape (rows, states)."""
    columns = [state.evaluate(data).alias(str(index)) for index, state in enumerate(states)]
    return data.rows.select(columns).to_numpy() if columns else np.zeros((len(data.rows), 0), bool)
