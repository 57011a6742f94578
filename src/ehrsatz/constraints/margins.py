"""Times that stay within a margin of a parent's start or end, in all rows or in those of one class.

Systems have different clocks, so an intensive care stay may end some hours after its admission does, but not days. A
lower and an upper margin together tie a row to its reference, as a discharge row is to the end of the admission.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Literal, Self

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.column import CATEGORICAL_TYPES, DATE_TYPES
from ehrsatz.constraints.base import Invariant, TableRows, Violations, get_min_surprisal
from ehrsatz.constraints.context import list_context_columns
from ehrsatz.constraints.orders import Order, align_bound, are_comparable
from ehrsatz.constraints.states import State, build_indicators, list_states
from ehrsatz.constraints.time_axis import DAY, round_values
from ehrsatz.constraints.time_bounds import TimeBound, build_time_bounds

_MARGIN_HOURS = (0, 1, 6, 24, 48)
_MIN_CONFORMING_FRACTION = 0.97
_MAX_CLASS_COUNT, _MAX_CONDITIONS = 12, 3
_MIN_CHANCE_RATIO = 5  # of the violations that the other rows' rate would give, to the observed ones
_SAMPLE_ROW_COUNT = 20_000


class Margin(Invariant, frozen=True):
    """`column` is at most `hours` past `reference`, on the given side, in the rows of `condition`."""

    column: str
    reference: str
    side: Literal["before", "after"]
    hours: int
    condition: State | None = None

    @classmethod
    def discover(cls, data: TableRows, orders: Sequence[Order] = ()) -> list[Self]:
        """Find the margins of the row's time and end that `orders` do not imply."""
        table, data = data.table, data.with_rows(data.rows.gather_every(1 + len(data.rows) // _SAMPLE_ROW_COUNT))
        names = [name for name in (table.time, table.end) if name and table.columns[name].type in DATE_TYPES]
        pairs = [pair for pair in product(names, _list_references(data)) if are_comparable(data, *pair)]
        if not pairs:
            return []
        classes = [
            name
            for name in table.get_columns_of_type(*CATEGORICAL_TYPES)
            if name in data.rows and data.rows[name].n_unique() <= _MAX_CLASS_COUNT
        ]
        states = [state for name in classes for state in list_states(data, name) if state.value is not None]
        implied = {(order.column, bound, "before") for order in orders for bound in order.lower}
        implied |= {(order.column, bound, "after") for order in orders for bound in order.upper}
        candidates = [
            cls.model_validate({"column": name, "reference": reference, "side": side, "hours": 0})
            for (name, reference), side in product(pairs, ("before", "after"))
            if (name, reference, side) not in implied
        ]
        indicators, min_surprisal = build_indicators(data, states), get_min_surprisal(len(candidates) * len(states))
        return [margin for item in candidates for margin in item._fit_margins(data, states, indicators, min_surprisal)]

    def _fit_margins(
        self, data: TableRows, states: list[State], indicators: Array, min_surprisal: float
    ) -> Iterator[Self]:
        """Yield the narrowest margin of all rows, and narrower ones for a few classes."""
        excess = data.evaluate(self._measure_excess(data)).to_numpy() / 3600
        is_open, max_hours = ~np.isnan(excess), np.inf
        has_times = data.get_column(self.column).has_time_of_day and data.get_column(self.reference).has_time_of_day
        margins = [hours for hours in _MARGIN_HOURS if has_times or hours % 24 == 0]
        obeyed = [
            hours for hours in margins if (excess > hours).sum() <= (1 - _MIN_CONFORMING_FRACTION) * is_open.sum()
        ]
        # A margin that few rows come near, as between a birth and a death, constrains nothing.
        if obeyed and data.has_support(pl.Series(excess > -7 * 24)):
            yield self.model_copy(update={"hours": (max_hours := obeyed[0])})
        for hours in (hours for hours in margins if hours < max_hours and states):
            for _ in range(_MAX_CONDITIONS):
                is_violation = is_open & (excess > hours)
                counts, violation_counts = indicators[is_open].sum(0), indicators[is_violation].sum(0)
                expected = counts * (is_violation.sum() - violation_counts) / np.maximum(is_open.sum() - counts, 1)
                expected *= violation_counts <= (1 - _MIN_CONFORMING_FRACTION) * counts
                best = expected.argmax()
                patient_count = data.rows[PATIENT].filter(is_open & indicators[:, best]).n_unique()
                surprisal = (
                    (expected[best] - _MIN_CHANCE_RATIO * violation_counts[best]) * patient_count / max(counts[best], 1)
                )
                if surprisal < min_surprisal or patient_count < data.min_support:
                    break
                yield self.model_copy(update={"hours": hours, "condition": states[best]})
                is_open &= ~indicators[:, best]

    def _get_bound(self, data: TableRows) -> pl.Expr:
        return align_bound(data, self.reference, self.column, is_upper=self.side == "after")

    def _measure_excess(self, data: TableRows) -> pl.Expr:
        return (pl.col(self.column) - self._get_bound(data)) * (1 if self.side == "after" else -1)

    def _is_violated(self, data: TableRows) -> pl.Expr:
        applies = self.condition.evaluate(data) if self.condition else True
        return pl.when(applies).then(self._measure_excess(data) > self.hours * DAY / 24)

    def list_time_bounds(self, data: TableRows) -> list[TimeBound]:
        reference = pl.when(self.condition.evaluate(data) if self.condition else True).then(self._get_bound(data))
        return build_time_bounds(data, self.column, TimeBound(self.side == "after", reference, self.hours * DAY / 24))

    def enforce(self, data: TableRows) -> TableRows:
        """Move a violating value to the reference itself, where the real values are densest."""
        bound = round_values(self._get_bound(data), data.get_column(self.column))
        return data.with_columns(pl.when(self._is_violated(data)).then(bound).otherwise(self.column).alias(self.column))

    def find_violations(self, data: TableRows) -> Violations:
        names = [data.format_name(name) for name in (self.column, self.reference)]
        lower, upper = names if self.side == "after" else names[::-1]
        statement = f"{lower} - {upper} <= {self.hours} hours" if self.hours else f"{lower} <= {upper}"
        condition = f"if {self.condition.describe(data)} then " if self.condition else ""
        return {condition + statement: data.evaluate(self._is_violated(data))}


def _list_references(data: TableRows) -> list[str]:
    """Return the context columns that are a parent's start or end."""
    schema, references = data.schema, []
    for alias, (table_name, name) in list_context_columns(schema, data.name).items():
        table = schema.tables[table_name]
        roles = [schema.index_date, *schema.follow_up] if table_name == schema.patients else [table.time, table.end]
        if name in roles and table.columns[name].type in DATE_TYPES and alias in data.rows:
            references.append(alias)
    return references
