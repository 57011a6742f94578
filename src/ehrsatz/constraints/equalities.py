"""Columns that are equal under a condition: a censored time and the follow-up, a fatal stay's end and the death."""

import math
from typing import Literal, Self

import numpy as np
import polars as pl

from ehrsatz.cohort.column import CATEGORICAL_TYPES, DATE_TYPES, NUMERIC_TYPES
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION, Invariant, TableRows, Violations, get_min_surprisal
from ehrsatz.constraints.orders import are_comparable, sample_quantities
from ehrsatz.constraints.states import State, build_indicators, list_states
from ehrsatz.constraints.time_axis import DAY, round_values

_MAX_PAIR_COUNT, MAX_CONDITIONS = 50, 4
_SAMPLE_ROW_COUNT = 20_000


class Equality(Invariant, frozen=True):
    """`column` equals `source` in the rows of `condition`. A date and a timestamp are compared by the day."""

    family: Literal["equality"] = "equality"
    column: str
    source: str
    condition: State
    requires_source: bool = False  # where the condition holds, `source` is a parent's value and is never missing

    @classmethod
    def discover(cls, data: TableRows, generation_order: list[str] | None = None) -> list[Self]:
        """Of two columns, the one that is later in `generation_order` is set. Those that it omits come first."""
        pairs = _find_often_equal_pairs(data)
        if not pairs:
            return []
        data = data.with_rows(data.rows.gather_every(1 + len(data.rows) // _SAMPLE_ROW_COUNT))
        names = data.table.get_columns_of_type(*CATEGORICAL_TYPES, *NUMERIC_TYPES, *DATE_TYPES)
        states = [state for name in names if name not in data.derived_columns for state in list_states(data, name)]
        indicators, equalities = build_indicators(data, states), []
        min_surprisal = get_min_surprisal(len(pairs) * len(states))
        positions = {name: index for index, name in enumerate(generation_order or [], 1)}
        for pair in pairs:
            fixed = {name: name in data.derived_columns or name in data.context_columns for name in pair}
            source, name = sorted(pair, key=lambda name: (not fixed[name], positions.get(name, 0)))
            # The end of follow-up can only follow a column that is computed after the events.
            is_end = name == data.table.end or (name in data.schema.follow_up and source in data.derived_columns)
            if fixed[name] or (name in data.axis_columns and not is_end):
                continue
            differs = data.evaluate(_differ(data, name, source))
            is_open, is_unequal = differs.is_not_null().to_numpy().copy(), differs.fill_null(False).to_numpy()
            if is_unequal.sum() <= (1 - MIN_CONFORMING_FRACTION) * is_open.sum() and data.has_support(~differs):
                equalities.append(cls(column=name, source=source, condition=State(name, None, is_negated=True)))
                continue
            surprisal_per_row = -math.log(max(1 - is_unequal.sum() / max(is_open.sum(), 1), 1e-9))
            is_obeyed = indicators[is_unequal].sum(0) <= (1 - MIN_CONFORMING_FRACTION) * indicators[is_open].sum(0)
            is_obeyed &= np.array([state.column not in pair for state in states], bool)
            for _ in range(MAX_CONDITIONS * bool(states)):
                counts = indicators[is_open].sum(0) * is_obeyed
                mask = indicators[:, counts.argmax()] & is_open
                if counts.max() * surprisal_per_row < min_surprisal or not data.has_support(pl.Series(mask)):
                    break
                lacks_source = indicators[:, counts.argmax()] & data.rows[source].is_null().to_numpy()
                requires_source = (
                    source in data.context_columns and data.rows[source].has_nulls() and not lacks_source.any()
                )
                equalities.append(
                    cls(column=name, source=source, condition=states[counts.argmax()], requires_source=requires_source)
                )
                is_open &= ~mask
        # A copy follows its source, and so can obey no other equality.
        copies = {item.column: item for item in equalities[::-1] if item.condition.column == item.column}
        return [item for item in equalities if copies.get(item.column, item) is item]

    def list_inputs(self) -> list[str]:
        return [self.source]

    def enforce(self, data: TableRows) -> TableRows:
        value, source = pl.col(self.column), pl.col(self.source)
        if data.get_column(self.column).has_time_of_day and not data.get_column(self.source).has_time_of_day:
            source += value % DAY
        # An end is not moved before its start.
        is_possible = source >= pl.col(data.table.time or "") if self.column == data.table.end else True
        is_wrong = self.condition.evaluate(data) & _differ(data, self.column, self.source) & is_possible
        value = pl.when(is_wrong).then(round_values(source, data.get_column(self.column))).otherwise(value)
        return data.with_columns(value.alias(self.column))

    def find_violations(self, data: TableRows) -> Violations:
        equation = f"{data.format_name(self.column)} = {data.format_name(self.source)}"
        differs = _differ(data, self.column, self.source)
        differs = differs | pl.col(self.source).is_null() if self.requires_source else differs
        differs = pl.when(self.condition.evaluate(data)).then(differs)
        return {f"if {self.condition.describe(data)} then {equation}": data.evaluate(differs)}


def _differ(data: TableRows, first: str, second: str) -> pl.Expr:
    columns = data.get_column(first), data.get_column(second)
    has_partial_dates = any(column.mixed and column.type in DATE_TYPES for column in columns)
    if has_partial_dates or columns[0].has_time_of_day != columns[1].has_time_of_day:
        return pl.col(first) // DAY != pl.col(second) // DAY
    return (pl.col(first) - pl.col(second)).abs() > 1e-9


def _find_often_equal_pairs(data: TableRows) -> list[tuple[str, str]]:
    """Return the pairs of quantities that are equal far more often than by chance."""
    names = [*data.list_quantities(), *data.context_columns]
    if len(names) < 2:
        return []
    is_date = [data.get_column(name).type in DATE_TYPES for name in names]
    values, shuffled = (np.where(is_date, sample // DAY, sample) for sample in sample_quantities(data, names))
    pairs = {}
    for index, name in enumerate(names[: len(names) - len(data.context_columns)]):
        counts, expected = ((values[:, [index]] == sample[:, index + 1 :]).sum(0) for sample in (values, shuffled))
        for other in np.flatnonzero(counts >= 3 * expected + data.min_support):
            if are_comparable(data, name, other_name := names[index + 1 + other]):
                pairs[name, other_name] = counts[other] - expected[other]
    return sorted(pairs, key=pairs.__getitem__, reverse=True)[:_MAX_PAIR_COUNT]
