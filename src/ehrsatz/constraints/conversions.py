"""A number that is another in different units: an age in years and in days, a result in original and standard units."""

from itertools import permutations
from typing import Self

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.column import CATEGORICAL_TYPES, NUMERIC_TYPES
from ehrsatz.constraints.base import Invariant, TableRows, Violations
from ehrsatz.constraints.equalities import MAX_CONDITIONS
from ehrsatz.constraints.states import State

_MIN_AGREEMENT, _MIN_COVERAGE = 0.97, 0.8  # of the rows of one class, and of all rows that have both numbers
_MIN_CORRELATION = 0.7  # of ranks within an event type; mixed units lower it
_MIN_SPREAD = 3  # the standard deviation, in tolerances
_MAX_CLASS_COUNT, _MAX_KEY_COLUMNS, _MAX_PAIR_COUNT, _SAMPLE_ROW_COUNT = 60, 6, 12, 30_000


class Conversion(Invariant, frozen=True):
    """`column` is `slope * operand + intercept`, to within `tolerance`, in the rows of `condition`."""

    column: str
    operand: str
    slope: float
    intercept: float
    tolerance: float
    condition: State | None = None

    @classmethod
    def discover(cls, data: TableRows, excluded: frozenset[str] = frozenset()) -> list[Self]:
        """Find a line for the whole table, or else for each value of one column. `excluded` columns are not set."""
        table, data = data.table, data.with_rows(data.rows.gather_every(1 + len(data.rows) // _SAMPLE_ROW_COUNT))
        names = [name for name in data.list_quantities() if table.columns[name].type in NUMERIC_TYPES]
        names = [name for name in names if name not in data.derived_columns]
        keys = [name for name in table.get_columns_of_type(*CATEGORICAL_TYPES) if table.columns[name].type != "label"]
        keys = sorted(
            (key for key in keys if 1 < data.rows[key].n_unique() <= _MAX_CLASS_COUNT),
            key=lambda key: -data.rows[key].n_unique(),
        )
        conversions: list[Self] = []
        for name, operand in _find_correlated_pairs(data, names):
            used = {other for item in conversions for other in (item.column, item.operand)}
            if name in {*used, *excluded, *data.axis_columns} or operand in {item.column for item in conversions}:
                continue
            pairs = data.rows.drop_nulls([name, operand])
            candidates = [
                cls._fit_classes(data.with_rows(pairs), name, operand, key) for key in [None, *keys[:_MAX_KEY_COLUMNS]]
            ]
            row_count, best = max(candidates, key=lambda candidate: candidate[0])
            # Equal values in a few classes are an `Equality`, which leaves the column its bounds in the others.
            is_equality = len(best) <= MAX_CONDITIONS and all((line.slope, line.intercept) == (1, 0) for line in best)
            conversions += best * (row_count >= _MIN_COVERAGE * len(pairs) and not is_equality)
        return conversions

    @classmethod
    def _fit_classes(cls, data: TableRows, name: str, operand: str, key: str | None) -> tuple[int, list[Self]]:
        """Return the number of rows that the lines explain, and a line for each class of `key` that has one."""
        steps = [10.0 ** -data.get_column(column).decimals for column in (operand, name)]
        groups = data.rows.drop_nulls(key).partition_by(key) if key else [data.rows]
        row_count, conversions = 0, []
        for rows in (rows for rows in groups if rows[PATIENT].n_unique() >= data.min_support):
            if line := _fit_line(rows[operand].to_numpy(), rows[name].to_numpy(), *steps):
                slope, intercept, tolerance, explained_count = line
                condition, row_count = State(key, rows[key][0]) if key else None, row_count + explained_count
                conversions.append(
                    cls(
                        column=name,
                        operand=operand,
                        slope=slope,
                        intercept=intercept,
                        tolerance=tolerance,
                        condition=condition,
                    )
                )
        return row_count, conversions

    def _get_expected(self, data: TableRows) -> pl.Expr:
        applies = self.condition.evaluate(data) if self.condition else True
        return pl.when(applies, pl.col(self.column).is_not_null()).then(
            self.slope * pl.col(self.operand) + self.intercept
        )

    def enforce(self, data: TableRows) -> TableRows:
        value = self._get_expected(data).round(data.get_column(self.column).decimals)
        return data.with_columns(value.fill_null(pl.col(self.column)).alias(self.column))

    def find_violations(self, data: TableRows) -> Violations:
        condition = f"if {self.condition.describe(data)} then " if self.condition else ""
        line = f"{self.slope:g} * {data.format_name(self.operand)}{f' + {self.intercept:g}' * bool(self.intercept)}"
        differs = (pl.col(self.column) - self._get_expected(data)).abs() > self.tolerance
        return {f"{condition}{data.format_name(self.column)} = {line}": data.evaluate(differs)}


def _find_correlated_pairs(data: TableRows, names: list[str]) -> list[tuple[str, str]]:
    """Return pairs of (column, operand) by descending rank correlation. Of two directions, the coarser is set first."""
    if len(names) < 2:
        return []
    rank = pl.col(names).rank() / (pl.col(names).count() + 1)
    ranks = data.rows.gather_every(1 + len(data.rows) // 2000).select(
        rank.over(data.table.kind) if data.table.kind else rank
    )
    scores = ranks.select(((pl.all() - pl.all().mean()) / pl.all().std()).fill_nan(None)).to_numpy().astype(float)
    is_present, scores = (~np.isnan(scores)).astype(float), np.nan_to_num(scores)
    norms = (scores**2).T @ is_present
    correlations = abs(scores.T @ scores) / np.sqrt(norms * norms.T + 1e-9) * (is_present.T @ is_present >= 20)
    is_first = np.triu(correlations >= _MIN_CORRELATION, 1)
    strongest = np.argwhere(is_first)[np.argsort(-correlations[is_first], kind="stable")[:_MAX_PAIR_COUNT]]
    by_coarseness = (
        sorted((names[index] for index in pair), key=lambda name: data.rows[name].n_unique()) for pair in strongest
    )
    return [(name, operand) for pair in by_coarseness for name, operand in permutations(pair)]


def _fit_line(x: Array, y: Array, x_step: float, y_step: float) -> tuple[float, float, float, int] | None:
    """Return the slope, intercept, tolerance and matching row count, if rounding explains nearly all residuals."""
    is_inlier = np.ones(len(x), bool)
    for quantile in (0.8, 0.9, 0.95):
        if np.ptp(x[is_inlier]) == 0:
            return None
        slope, intercept = np.linalg.lstsq(np.column_stack([x, np.ones(len(x))])[is_inlier], y[is_inlier])[0]
        residuals = abs(y - slope * x - intercept)
        is_inlier = residuals <= np.quantile(residuals, quantile) + 1e-9
    tolerance = float(f"{y_step + abs(slope) * x_step:.2g}")
    # Rounding keeps the line from being any patient's exact values.
    slope, intercept = float(f"{slope:.5g}"), round(intercept / y_step * 10) * y_step / 10
    match_count = int(np.sum(abs(y - slope * x - intercept) <= tolerance))
    is_line = match_count >= _MIN_AGREEMENT * len(x) and y[is_inlier].std() >= _MIN_SPREAD * tolerance
    return (slope, round(intercept, 9), tolerance, match_count) if is_line else None
