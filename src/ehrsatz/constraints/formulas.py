"""Numbers that follow from other columns: a value given twice, a total, a body mass index, a length of stay."""

import operator
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import permutations
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from ehrsatz.cohort.column import DATE_TYPES, NON_NUMERIC_SUFFIX, NUMERIC_TYPES
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION, Invariant, TableRows, Violations
from ehrsatz.constraints.terms import MAX_DATE_COLUMNS, Term, list_class_columns
from ehrsatz.constraints.time_axis import DAY
from ehrsatz.inference import name_patterns

MIN_AGREEMENT = 0.97  # fraction of rows
MIN_ROW_COUNT = 20
_SAMPLE_ROW_COUNT, _MAX_NUMERIC_COLUMNS = 2000, 60
_DURATION_UNITS = {DAY: "1 day", 3600: "1 hour", 60: "1 minute", 7 * DAY: "7 days", 365.25 * DAY: "365.25 days"}


class Formula(Invariant, frozen=True):
    """A number that is computed from other columns, so that only whether it is null is modeled."""

    column: str
    # The last five subtract `start`: exactly, in whole units, in calendar days, in birthdays, or in days with no day 0.
    operation: Literal["sum", "product", "copy", "year", "month", "day", "span", "whole", "dates", "age", "study_day"]
    operand: str = ""  # unless the operation is a sum or a product
    start: str | None = None
    terms: dict[str, float] = {}  # each term's coefficient in a sum, or its exponent in a product
    inputs: dict[str, Term] = {}  # the terms that are not columns
    denominator: str | None = None  # a column or one of `inputs` that a sum is divided by
    divisor: float = 1
    offset: float = 0
    is_floored: bool = False
    fills_nulls: bool = False  # a missing term counts as 0
    tolerance: float = 0  # for terms that were rounded after the computation; relative for a product
    is_partial: bool = False  # the column also has values where a term is missing, so it stays in the model
    is_non_negative: bool = False

    @classmethod
    def discover(cls, data: TableRows) -> list[Self]:
        """Find the copies, date parts and durations. `formula_search` finds the sums and products."""
        rows, targets, formulas = data.rows, list_formula_targets(data)[:_MAX_NUMERIC_COLUMNS], dict[str, Self]()
        numbers = [name for name in data.table.get_columns_of_type(*NUMERIC_TYPES) if name != data.table.rank]
        numbers = [name for name in numbers if rows[name].drop_nulls().n_unique() > 2][:_MAX_NUMERIC_COLUMNS]
        dates = data.table.get_columns_of_type(*DATE_TYPES)[:MAX_DATE_COLUMNS]
        rows = rows[list(dict.fromkeys([*targets, *numbers, *dates, *data.context_columns]))]
        for name in sorted(targets, key=lambda name: data.table.columns[name].mixed)[::-1]:
            if any(name in formula.list_inputs() for formula in formulas.values()):
                continue
            sample = data.with_rows(rows.drop_nulls(name).gather_every(1 + rows[name].count() // _SAMPLE_ROW_COUNT))
            operands = [other for other in numbers if other != name and other not in formulas]
            candidates = [cls(column=name, **fields) for fields in _list_candidates(sample, name, operands)]
            scores = cls.measure_agreement(candidates, sample, counts_missing=True)
            best = candidates[scores.index(max(scores))] if scores and max(scores) >= MIN_AGREEMENT else None
            if best and (confirmed := best.confirm(data)):
                formulas[name] = confirmed
        return list(formulas.values())

    @staticmethod
    def measure_agreement(formulas: Sequence[Formula], data: TableRows, *, counts_missing: bool = False) -> list[float]:
        """Return the fraction of rows that agree with each of `formulas`, which share a column.

        With `counts_missing`, a row in which a formula has no value disagrees.
        """
        if not formulas:
            return []
        # Agreement must also hold beyond the mode, or a column of mostly zeros passes for a copy of another.
        is_not_mode = pl.col(formulas[0].column) != data.rows[formulas[0].column].drop_nulls().mode().min()
        scores = []
        for index, formula in enumerate(formulas):
            is_match = ~formula.differs(data).fill_null(True) if counts_missing else ~formula.differs(data)
            means = (mask.mean().fill_null(0) for mask in (is_match, is_match.filter(is_not_mode)))
            scores.append(pl.min_horizontal(means).alias(str(index)))
        return list(data.rows.select(scores).row(0))

    def confirm(self, data: TableRows) -> Self | None:
        """Return the formula with the flags that all real rows show, or None if they do not support it."""
        cells, differs = data.rows[self.column], data.evaluate(self.differs(data))
        is_informative = ~differs & (cells != cells.drop_nulls().mode().min())
        if not data.has_support(is_informative) or differs.count() < MIN_ROW_COUNT:
            return None
        # A term that few patients have would give away their values in its coefficient.
        values = {name: data.evaluate(self._evaluate_term(data, name).fill_null(0)) for name in self.terms}
        terms = {
            name: weight
            for name, weight in self.terms.items()
            if data.has_support(~differs & (values[name] != values[name].mode().min()))
        }
        if len(terms) < len(self.terms):
            inputs = {name: term for name, term in self.inputs.items() if name in (*terms, self.denominator)}
            reduced = self.model_copy(update={"terms": terms, "inputs": inputs})
            is_obeyed = bool(terms) and self.measure_agreement([reduced], data)[0] >= MIN_AGREEMENT
            return reduced.confirm(data) if is_obeyed else None
        # Most rows of one class may differ, as those of a test in other units, or of a free plan, do.
        for name in [*filter(None, [data.table.kind]), *list_class_columns(data)] if data.has_support(differs) else ():
            rates = data.rows.select(name, __differs=differs).select(pl.col("__differs").mean().over(name))
            if data.has_support(differs & (rates.to_series() > 0.5)):
                return None
        is_partial = differs.count() < MIN_AGREEMENT * cells.count()
        is_non_negative = (cells < 0).sum() <= (1 - MIN_CONFORMING_FRACTION) ** 2 * cells.count()
        return self.model_copy(update={"is_partial": is_partial, "is_non_negative": is_non_negative})

    def list_inputs(self) -> list[str]:
        terms = [*self.terms, *filter(None, [self.denominator])]
        names = (self.inputs[name].list_inputs() if name in self.inputs else [name] for name in terms)
        return [*filter(None, [self.operand, self.start]), *(name for group in names for name in group)]

    def encode(self, data: TableRows) -> TableRows:
        """Leave 1 wherever the formula is right about whether the value is null, and null elsewhere."""
        is_explained = pl.col(self.column).is_not_null() | self.evaluate(data).is_null()
        return data if self.is_partial else data.with_columns(pl.when(is_explained).then(1.0).alias(self.column))

    def enforce(self, data: TableRows) -> TableRows:
        column, is_null = data.table.columns[self.column], pl.col(self.column).is_null()
        data = self._replace_negative_operands(data)
        value = (self.evaluate(data) - self._get_rounding_shift(data)).round(column.decimals, "half_away_from_zero")
        value = value.fill_null(pl.col(self.column)) if self.is_partial else value
        data = data.with_columns(pl.when(~is_null).then(value + 0.0).alias(self.column))
        # Where a number is given twice, text appears only in place of a missing number.
        is_mixed_copy = self.operation == "copy" and column.mixed
        return data.with_columns(pl.when(is_null).then(self.column + NON_NUMERIC_SUFFIX)) if is_mixed_copy else data

    def _replace_negative_operands(self, data: TableRows) -> TableRows:
        """Give a row whose sum would be negative, which no real one is, the numbers of a nearby row."""
        if not self.is_non_negative or min(self.terms.values(), default=0) >= 0 or self.operation != "sum":
            return data
        value, index = self.evaluate(data).round(data.get_column(self.column).decimals), pl.int_range(pl.len())
        donor = pl.when(value >= 0).then(index).forward_fill().backward_fill()
        is_negative = (value < 0) & pl.col(self.column).is_not_null()
        names = [name for name in self.terms if name in data.table.columns and name not in data.axis_columns]
        if len(names) < len(self.terms) or not data.evaluate(is_negative).any():
            return data
        return data.copy_values(data.evaluate(pl.when(is_negative).then(donor).fill_null(index)).to_numpy(), names)

    def find_violations(self, data: TableRows) -> Violations:
        return {f"{data.format_name(self.column)} = {self._describe(data)}": data.evaluate(self.differs(data))}

    def _describe(self, data: TableRows) -> str:
        def describe_term(name: str) -> str:
            return self.inputs[name].describe(data) if name in self.inputs else data.format_name(name)

        suffix = f" / {describe_term(self.denominator)}" if self.denominator else ""
        terms = [(describe_term(name) + suffix, weight) for name, weight in self.terms.items()]
        operand, start = data.format_name(self.operand), data.format_name(self.start or self.operand)
        right_sides = {
            "sum": " + ".join(_format_multiple(name, weight) for name, weight in sorted(terms, key=lambda t: t[1] < 0)),
            "product": _format_multiple(
                " * ".join(name if weight == 1 else f"{name} ^ {weight:g}" for name, weight in terms), 1 / self.divisor
            ),
            "copy": operand,
            "age": f"whole years from {start} to {operand}",
            "study_day": f"study day of {operand} from {start}",
        }
        text = right_sides.get(self.operation, f"{operand} - {start}" if self.start else f"{self.operation}({operand})")
        text = f"({text}) / {_DURATION_UNITS[self.divisor]}" if self.divisor in _DURATION_UNITS and self.start else text
        text = f"{text}{f' + {self.offset:g}' * bool(self.offset)}".replace("+ -", "- ")
        return f"floor({text})" if self.is_floored or self.operation == "whole" else text

    def differs(self, data: TableRows) -> pl.Expr:
        cells, half_step = pl.col(self.column), 10.0 ** -data.get_column(self.column).decimals / 2
        tolerance = self.tolerance * (cells - self.offset).abs() if self.operation == "product" else self.tolerance
        error = (self.evaluate(data) - self._get_rounding_shift(data) - cells).abs()
        return error > half_step * (1 + 1e-7) + tolerance + 1e-9 * cells.abs()

    def _get_rounding_shift(self, data: TableRows) -> float:
        """Return what to subtract so that rounding to the nearest value rounds down."""
        return 0.49999 * 10.0 ** -data.get_column(self.column).decimals * self.is_floored

    def _evaluate_term(self, data: TableRows, name: str) -> pl.Expr:
        return self.inputs[name].evaluate(data) if name in self.inputs else pl.col(name)

    def evaluate(self, data: TableRows) -> pl.Expr:
        """Return the value before rounding."""
        value = pl.col(self.operand)
        terms = [self._evaluate_term(data, name) for name in self.terms]
        weighted = zip(
            (term.fill_null(0) if self.fills_nulls else term for term in terms), self.terms.values(), strict=True
        )
        if self.operation in ("year", "month", "day"):
            date_part: pl.Expr = getattr(pl.from_epoch(value.cast(pl.Int64)).dt, self.operation)()
            return date_part.cast(pl.Float64)
        if self.operation == "sum":
            value = reduce(operator.add, (term * coefficient for term, coefficient in weighted))
            if self.denominator:
                value = pl.when((denominator := self._evaluate_term(data, self.denominator)) != 0).then(
                    value / denominator
                )
        elif self.operation == "product":
            value = reduce(operator.mul, (term**exponent for term, exponent in weighted)) / self.divisor
            value = pl.when(value.is_finite()).then(value)
        elif self.start:
            start = pl.col(self.start)
            days = value // DAY - start // DAY
            differences = {
                "dates": days,
                "study_day": days + (days >= 0),
                "age": (_number_date(value) - _number_date(start)) // 10_000,
            }
            value = differences.get(self.operation, (value - start) / self.divisor)
        return (value.floor() if self.operation == "whole" else value) + self.offset


def list_formula_targets(data: TableRows) -> list[str]:
    """Return the numbers that a formula may set: not flags, and none with a role or another constraint."""
    table = data.table
    excluded = {table.time, table.end, table.rank, *data.schema.follow_up, *data.derived_columns}
    names = [name for name in table.get_columns_of_type(*NUMERIC_TYPES) if name not in excluded]
    return [
        name
        for name in names
        if data.rows[name].count() >= MIN_ROW_COUNT and data.rows[name].drop_nulls().n_unique() > 2
    ]


def _format_multiple(text: str, factor: float) -> str:
    if abs(factor) == 1:
        return text if factor > 0 else f"-{text}"
    if len(f"{1 / abs(factor):.9g}") < len(f"{abs(factor):.9g}"):
        return f"{'-' * (factor < 0)}{text} / {1 / abs(factor):.9g}"
    return f"{factor:.9g} * {text}"


def _number_date(seconds: pl.Expr) -> pl.Expr:
    """Return each date as the number YYYYMMDD."""
    date = pl.from_epoch(seconds.cast(pl.Int64)).dt
    return date.year() * 10_000.0 + date.month() * 100.0 + date.day()


def _list_candidates(data: TableRows, name: str, numbers: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the fields of each copy, date part and duration that column `name` could be."""
    parent_dates = [other for other, column in data.context_columns.items() if column.type in DATE_TYPES]
    dates = [*data.table.get_columns_of_type(*DATE_TYPES)[:MAX_DATE_COLUMNS], *parent_dates]
    is_often_equal = data.rows.select(pl.col(numbers) == pl.col(name)).mean().row(0) if numbers else ()
    for other, fraction in zip(numbers, is_often_equal, strict=True):
        yield from [{"operation": "copy", "operand": other}] * bool(fraction and fraction >= MIN_AGREEMENT)
    parts = [part for part in ("year", "month", "day") if part in name.lower()]
    yield from ({"operation": part, "operand": date} for date in dates for part in parts)
    offsets = [other for other in numbers if other in data.axis_columns or name_patterns.is_time_name(other)]
    for end, start in _find_correlated_differences(data.rows, name, offsets[:MAX_DATE_COLUMNS]):
        yield from ({"operation": "span", "operand": end, "start": start, "offset": offset} for offset in (0, 1))
    for end, start in _find_correlated_differences(data.rows, name, dates):
        make_duration = partial[dict[str, Any]](dict, operand=end, start=start)
        yield from (make_duration(operation="dates", offset=offset) for offset in (0, 1))
        yield from (make_duration(operation=operation) for operation in ("age", "study_day"))
        for operation in ("span", "whole"):
            yield from (make_duration(operation=operation, divisor=unit) for unit in _DURATION_UNITS)


def _find_correlated_differences(rows: pl.DataFrame, name: str, times: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each (end, start) among `times` whose difference orders the rows nearly as column `name` does."""
    columns = {other: rows[other].to_numpy() for other in (name, *times)}
    order = np.argsort(columns[name], kind="stable")
    lower_half, upper_half = order[: len(order) // 2], order[len(order) - len(order) // 2 :]
    is_distinct = columns[name][upper_half] > columns[name][lower_half]
    for end, start in permutations(times, 2):
        difference = columns[end] - columns[start]
        if np.sum((difference[upper_half] > difference[lower_half])[is_distinct]) >= 0.9 * is_distinct.sum():
            yield end, start
