"""Columns that never pass one another: positive and examined nodes, a chain of dates, a stay within its admission.

A bounded column is modeled as its distance from a bound, or as a fraction of the range between two.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Literal, Self

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION, Invariant, TableRows, Violations, get_min_surprisal
from ehrsatz.constraints.date_offsets import cap_date
from ehrsatz.constraints.time_axis import DAY, ORIGIN, round_values
from ehrsatz.constraints.time_bounds import TimeBound, build_time_bounds
from ehrsatz.inference import name_patterns

GAP_PREFIX = "__gap:"  # of the column that holds an encoded value until the real one is no longer needed
_SAMPLE_CELL_COUNT, _MAX_SAMPLE_ROWS = 250_000_000, 5000  # comparisons, and rows
_MIN_CHANCE_RATIO = 5  # of the violations that independent columns would have, to the observed ones
_MIN_GAP_ENCODING_RATE = 0.02  # with fewer violations by chance, clipping them is enough
_MAX_CLIPPED_RATE = 0.1
_MIN_FOLLOW_UP_SURPRISAL = 2  # an event time rarely passes the end of follow-up, so little evidence is needed
_RATIO_DECIMALS = 3


class Order(Invariant, frozen=True):
    """A column that lies between the greatest of `lower` and the least of `upper`. Null bounds are ignored."""

    family: Literal["order"] = "order"
    column: str
    lower: list[str] = []
    upper: list[str] = []
    is_non_negative: bool = False
    # What is modeled: the distance from the lower or the upper bound, the fraction of the range, or the value itself.
    encoding: Literal["lower", "upper", "ratio", "value"] = "value"
    limits: tuple[float, float] | None = None  # the releasable range of a number, which a bound plus a gap may leave
    is_capped: bool = False  # see `DateOffset`

    @classmethod
    def discover(cls, data: TableRows, formula_inputs: Mapping[str, Collection[str]] | None = None) -> list[Self]:
        """Order the columns, those that cannot be replaced first, and bound each by the ones before it.

        Args:
            formula_inputs: For each column that has a formula, all columns that it depends on, directly or not.
        """
        fixed = [*data.context_columns, *(name for name in data.list_quantities() if name in data.derived_columns)]
        free = [name for name in data.list_quantities() if name not in fixed]
        rates = dict(_find_ordered_pairs(data, [*fixed, *free], len(fixed)))
        balances = {name: sum((name == upper) - (name == lower) for lower, upper in rates) for name in free}
        axis_columns = [name for name in data.axis_columns if name in free]
        formula_inputs = formula_inputs or {}
        names = [*(name for name in fixed if name not in formula_inputs), *axis_columns]
        names = _insert_formulas(names, sorted(free, key=lambda n: (balances[n], n)), formula_inputs, rates)
        orders = []
        for index, name in enumerate(names):
            lower = [other for other in names[:index] if (other, name) in rates]
            upper = [other for other in names[:index] if (name, other) in rates]
            if (lower or upper) and name not in fixed:
                is_date = data.get_column(name).type in DATE_TYPES
                is_non_negative = not is_date and not (data.rows[name] < 0).any()
                order = cls(column=name, lower=lower, upper=upper, is_non_negative=is_non_negative)
                rate = max(rates.get(pair, 0) for other in lower + upper for pair in ((other, name), (name, other)))
                if name not in axis_columns and rate >= _MIN_GAP_ENCODING_RATE:
                    order = order.model_copy(update={"encoding": order._choose_encoding(data, rate)})
                orders.append(order)
        return orders

    def list_inputs(self) -> list[str]:
        return [*self.lower, *self.upper]

    def _choose_encoding(self, data: TableRows, chance_rate: float) -> str:
        """Return the encoding whose value depends least on the range, so that a model has least to learn."""
        column, (lower, upper) = data.get_column(self.column), self._get_bounds(data)
        if any(data.get_column(name).decimals > column.decimals for name in self.lower + self.upper):
            return "value"  # a distance would not lie on the column's grid
        rows = data.rows.drop_nulls(self.column).head(_MAX_SAMPLE_ROWS)
        width, value = upper - lower, pl.col(self.column)
        if column.type not in DATE_TYPES and chance_rate < _MAX_CLIPPED_RATE:
            bound = lower if self.lower else upper
            strengths = (
                rows.select(pl.corr(other, bound, method="spearman").abs()).item() for other in (value, value - bound)
            )
            if next(strengths) < next(strengths) / 2:
                return "value"  # the number hardly moves with its bound, so the distance would
        if rows.select(width.count()).item() < MIN_CONFORMING_FRACTION * len(rows) or not self.upper:
            return "lower" if self.lower else "upper"
        candidates = {"ratio": (value - lower) / width, "upper": upper - value, "lower": value - lower}
        correlations = rows.filter(width > 0).select(
            pl.corr(candidate, width, method="spearman").abs().fill_nan(0).fill_null(0).alias(name)
            for name, candidate in candidates.items()
        )
        return min(candidates, key=lambda name: correlations[name].item())

    def _get_bounds(self, data: TableRows) -> tuple[pl.Expr, pl.Expr]:
        lower = [align_bound(data, name, self.column, is_upper=False) for name in self.lower]
        upper = [align_bound(data, name, self.column, is_upper=True) for name in self.upper]
        null = pl.lit(None, pl.Float64)
        return pl.max_horizontal(pl.lit(0.0) if self.is_non_negative else null, *lower), pl.min_horizontal(null, *upper)

    def list_time_bounds(self, data: TableRows) -> list[TimeBound]:
        """Return the bounds on the row's time that other tables give through this order."""
        bounds = [
            TimeBound(is_upper, align_bound(data, name, self.column, is_upper=is_upper))
            for is_upper, names in ((False, self.lower), (True, self.upper))
            for name in names
            if name in data.context_columns
        ]
        return [implied for bound in bounds for implied in build_time_bounds(data, self.column, bound)]

    def _get_origin(self, data: TableRows) -> pl.Expr:
        """Return what a distance counts from where its bound is null."""
        if data.get_column(self.column).type not in DATE_TYPES:
            return pl.lit(0.0)
        has_date = data.time_axis.is_calendar and data.name in data.time_axis.tables
        origin = pl.coalesce(*[data.table.time] * has_date, ORIGIN)
        return origin if data.get_column(self.column).has_time_of_day else origin // DAY * DAY

    def encode(self, data: TableRows) -> TableRows:
        """Add the encoded value as a column with `GAP_PREFIX`. A real violation is moved to its bound."""
        if self.encoding == "value":
            return data
        (lower, upper), origin = self._get_bounds(data), self._get_origin(data)
        value = _clip(pl.col(self.column), lower, upper)
        if self.encoding == "ratio":
            ratio = pl.when(upper > lower).then((value - lower) / (upper - lower)).otherwise(value * 0)
            encoded = ratio.round(_RATIO_DECIMALS)
        else:
            encoded = value - lower.fill_null(origin) if self.encoding == "lower" else upper.fill_null(origin) - value
        return data.with_columns(encoded.round(9).alias(GAP_PREFIX + self.column))

    def enforce(self, data: TableRows) -> TableRows:
        column, value = data.get_column(self.column), pl.col(self.column)
        lower, upper = self._get_bounds(data)
        if self.encoding == "ratio":
            start = pl.coalesce(lower, upper, self._get_origin(data))
            value = start + value * (upper - lower).fill_null(0)
        elif self.encoding != "value":
            bound, sign = (lower, 1) if self.encoding == "lower" else (upper, -1)
            # A distance that passes the other bound wraps around, because clipping would pile values up there.
            distance = pl.when(value.abs() > upper - lower, upper > lower).then(value.abs() % (upper - lower))
            value = pl.coalesce(bound + sign * distance.otherwise(value.abs()), self._get_origin(data) + sign * value)
        if self.limits:
            value = value.clip(*self.limits)
        if self.is_capped:
            value = cap_date(data, value, lower + (value - lower).min())
        return data.with_columns(
            round_values(_clip(round_values(value, column), lower, upper), column).alias(self.column)
        )

    def find_violations(self, data: TableRows) -> Violations:
        pairs = [*((name, self.column) for name in self.lower), *((self.column, name) for name in self.upper)]
        return {format_order(data, *pair): data.evaluate(_compare(data, *pair)) for pair in pairs}


def _insert_formulas(
    first: list[str], free: list[str], formula_inputs: Mapping[str, Collection[str]], pairs: Collection[tuple[str, str]]
) -> list[str]:
    """Return `first`, then `free`, where a column follows each formula that bounds it and does not depend on it."""
    names = dict.fromkeys(first)

    def append_column(name: str, pending: set[str]) -> None:
        for column, inputs in formula_inputs.items() if name not in names else ():
            if ((column, name) in pairs or (name, column) in pairs) and pending.isdisjoint(inputs):
                for operand in (operand for operand in free if operand in inputs):
                    append_column(operand, pending | {operand})
                names.setdefault(column)
        names.setdefault(name)

    for name in free:
        append_column(name, {name})
    return list(names)


def format_order(data: TableRows, lower: str, upper: str) -> str:
    return f"{data.format_name(lower)} <= {data.format_name(upper)}"


def align_bound(data: TableRows, bound: str, name: str, *, is_upper: bool) -> pl.Expr:
    """Return column `bound` in the resolution of column `name`. A date and a timestamp are compared by the day."""
    column, bound_column = data.get_column(name), data.get_column(bound)
    if column.type not in DATE_TYPES or column.has_time_of_day == bound_column.has_time_of_day:
        return pl.col(bound)
    return pl.col(bound) // DAY * DAY if bound_column.has_time_of_day else pl.col(bound) + (DAY - 1) * is_upper


def are_comparable(data: TableRows, first: str, second: str) -> bool:
    """Return whether both columns are numbers, or both are dates of which neither is coarser than the other's day."""
    units = [
        column.type in DATE_TYPES and (column.resolution if column.resolution in ("year", "month") else "day")
        for column in (data.get_column(first), data.get_column(second))
    ]
    return units[0] == units[1]


def _compare(data: TableRows, lower: str, upper: str) -> pl.Expr:
    if any(column.mixed and column.type in DATE_TYPES for column in map(data.get_column, (lower, upper))):
        return pl.col(lower) // DAY > pl.col(upper) // DAY  # some cells are written without their time
    return pl.col(lower) > align_bound(data, upper, lower, is_upper=True) + 1e-9


def _clip(value: pl.Expr, lower: pl.Expr, upper: pl.Expr) -> pl.Expr:
    return value.clip(upper_bound=upper.fill_null(np.inf)).clip(lower_bound=lower.fill_null(-np.inf))


def sample_quantities(data: TableRows, names: list[str]) -> tuple[Array, Array]:
    """Return a sample of the columns, shape (rows, columns), and the same with other patients' rows in each place."""
    row_count = min(_MAX_SAMPLE_ROWS, max(500, _SAMPLE_CELL_COUNT // max(len(names), 1) ** 2))
    values = data.rows.select(names).gather_every(1 + len(data.rows) // row_count).to_numpy().astype(float)
    return values, np.random.default_rng(0).permutation(values)


def _find_ordered_pairs(data: TableRows, names: list[str], fixed_count: int) -> Iterator[tuple[tuple[str, str], float]]:
    """Yield each (lower, upper) that the rows obey, with the fraction of them that would violate it by chance."""
    if len(names) < 2 or len(names) == fixed_count:
        return
    values, shuffled = sample_quantities(data, names)
    is_date = np.array([data.get_column(name).type in DATE_TYPES for name in names])
    has_time = np.array([data.get_column(name).has_time_of_day for name in names])
    slack, is_present = (DAY - 1) * (is_date & ~has_time), ~np.isnan(values)
    pair_counts = is_present.T.astype(np.float32) @ is_present.astype(np.float32)
    min_surprisal, declared = get_min_surprisal(len(names) ** 2), set(data.schema.rules.values())
    for index, lower in enumerate(names):
        violation_counts = (values[:, [index]] > values + slack + 1e-9).sum(0)
        is_candidate = violation_counts <= 2 * (1 - MIN_CONFORMING_FRACTION) * pair_counts[index]
        is_candidate &= (pair_counts[index] > 0) & (is_date == is_date[index])
        for other in np.flatnonzero(is_candidate):
            upper = names[other]
            if other == index or max(index, int(other)) < fixed_count or not are_comparable(data, lower, upper):
                continue
            differences = values[:, index] - shuffled[:, other] - slack[other]
            chance_rate = np.sum(differences > 1e-9) / max(np.sum(~np.isnan(differences)), 1)
            expected = chance_rate * pair_counts[index, other]
            statement = format_order(data, lower, upper)
            is_follow_up = upper in data.schema.follow_up and (is_date[index] or name_patterns.is_time_name(lower))
            threshold = _MIN_FOLLOW_UP_SURPRISAL if is_follow_up and not violation_counts[other] else min_surprisal
            is_significant = expected >= threshold + _MIN_CHANCE_RATIO * violation_counts[other]
            if (is_significant or (statement in declared and expected)) and statement not in data.schema.unenforced:
                violations = data.evaluate(_compare(data, lower, upper))
                is_obeyed = violations.sum() <= (1 - MIN_CONFORMING_FRACTION) * violations.count()
                if is_obeyed and data.has_support(data.evaluate(_compare(data, upper, lower))):
                    yield (lower, upper), chance_rate
