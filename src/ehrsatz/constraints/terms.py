"""The operands of a formula that are not columns: a duration, an indicator, or a function of the earlier rows."""

from collections.abc import Iterator
from itertools import combinations
from typing import Literal

import numpy as np
import polars as pl
from pydantic import BaseModel

from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.column import CATEGORICAL_TYPES, DATE_TYPES, ColumnType
from ehrsatz.constraints.base import TableRows, format_value
from ehrsatz.constraints.context import list_parent_links
from ehrsatz.constraints.states import State, list_states
from ehrsatz.constraints.time_axis import DAY

MAX_DATE_COLUMNS = 8
_MAX_CLASS_COUNT, _MAX_INDICATOR_COUNT = 8, 120
_MAX_THRESHOLD_COLUMNS, _MAX_THRESHOLD_COUNT = 8, 20
_MAX_WINDOW_COLUMNS, _MAX_CLASS_SCOPES = 16, 2
_WINDOW_METHODS = {"previous": "shift", "first": "first", "cumulative": "cum_sum", "total": "sum"}


class Term(BaseModel, frozen=True, extra="forbid"):
    function: Literal["days", "equals", "at_least", "previous", "first", "cumulative", "total", "row_number"]
    columns: list[str] = []  # the end and the start for "days", none for "row_number", and otherwise one
    value: str | float | None = None  # for "equals" and "at_least"
    scope: str | None = None  # the column, beside the patient, whose rows a window function reads

    @property
    def is_indicator(self) -> bool:
        return self.function in ("equals", "at_least")

    @property
    def is_window(self) -> bool:
        return self.function in (*_WINDOW_METHODS, "row_number")

    def list_inputs(self) -> list[str]:
        return [*self.columns, *filter(None, [self.scope])]

    def evaluate(self, data: TableRows) -> pl.Expr:
        cells = [pl.col(name) for name in self.columns]
        if self.function == "days":
            if all(data.get_column(name).has_time_of_day for name in self.columns):
                return (cells[0] - cells[1]) / DAY
            return cells[0] // DAY - cells[1] // DAY
        if self.function == "equals":
            return State(self.columns[0], self.value).evaluate(data).cast(pl.Float64)
        if self.function == "at_least":
            return (cells[0] >= self.value).cast(pl.Float64)
        if self.function == "row_number":
            value = pl.int_range(1, pl.len() + 1).cast(pl.Float64)
        else:
            value = getattr(cells[0], _WINDOW_METHODS[self.function])()
        return value.over(PATIENT, *filter(None, [self.scope]), order_by=data.get_time())

    def describe(self, data: TableRows) -> str:
        names = [data.format_name(name) for name in self.columns]
        if self.function == "days":
            return f"({' - '.join(names)})"
        if self.is_indicator:
            return f"({names[0]} {'=' if self.function == 'equals' else '>='} {format_value(self.value or 0)})"
        scope = f" by {data.format_name(self.scope)}" if self.scope else ""
        return f"{self.function}({names[0] if names else data.name}{scope})"


def list_terms(data: TableRows, numbers: list[str]) -> Iterator[Term]:
    """Yield the terms that a formula of this table may have. `numbers` are the numeric columns that it may read."""
    own_dates = data.table.get_columns_of_type(*DATE_TYPES)[:MAX_DATE_COLUMNS]
    parent_dates = [name for name, column in data.context_columns.items() if column.type in DATE_TYPES]
    for start, end in combinations([*parent_dates[:MAX_DATE_COLUMNS], *own_dates], 2):
        if end in own_dates:
            is_forward = data.evaluate(pl.col(end) >= pl.col(start)).mean() != 0
            yield Term(function="days", columns=[end, start] if is_forward else [start, end])

    classes = list_class_columns(data)
    states = [state for name in classes for state in list_states(data, name) if state.value is not None]
    for state in states[:_MAX_INDICATOR_COUNT]:
        yield Term(function="equals", columns=[state.column], value=state.value)
    own_numbers = [name for name in numbers if name in data.table.columns]
    for name in [name for name in own_numbers if not data.is_discrete(name)][:_MAX_THRESHOLD_COLUMNS]:
        yield from (Term(function="at_least", columns=[name], value=cut) for cut in _list_thresholds(data, name))

    if data.name != data.schema.patients and data.rows[PATIENT].is_duplicated().any():
        links = list_parent_links(data.schema, data.name).values()
        for scope in dict.fromkeys([None, *links, *classes[:_MAX_CLASS_SCOPES]]):
            yield Term(function="row_number", scope=scope)
            for name in own_numbers[:_MAX_WINDOW_COLUMNS]:
                for function in _WINDOW_METHODS:
                    yield Term.model_validate({"function": function, "columns": [name], "scope": scope})


def list_class_columns(data: TableRows, *other_types: ColumnType) -> list[str]:
    """Return the categorical columns, and those of `other_types`, that have only a few values."""
    names = [name for name in data.table.get_columns_of_type(*CATEGORICAL_TYPES, *other_types) if name in data.rows]
    names = [name for name in names if name not in (*data.axis_columns, *data.derived_columns)]
    names = [name for name in names if data.table.columns[name].type != "label"]
    return [name for name in names if 1 < data.rows[name].drop_nulls().n_unique() <= _MAX_CLASS_COUNT]


def _list_thresholds(data: TableRows, name: str) -> list[float]:
    """Return evenly spaced round numbers that have at least `min_support` patients on each side."""
    extremes = data.rows.group_by(PATIENT).agg(low=pl.min(name), high=pl.max(name)).drop_nulls()
    if len(extremes) < 2 * (rank := max(data.min_support, 1)):
        return []
    low, high = np.sort(extremes["low"])[rank - 1], np.sort(extremes["high"])[-rank]
    steps = (factor * 10.0**power for power in range(-data.get_column(name).decimals, 12) for factor in (1, 5))
    step = next((step for step in steps if high - low <= step * _MAX_THRESHOLD_COUNT), np.inf)
    return [round(index * step, 9) for index in range(int(low // step) + 1, int(high // step) + 1)]
