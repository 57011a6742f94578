"""The search for a table's sums and products, over its numbers, its parents' numbers and the terms of `terms`."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.column import NUMERIC_TYPES
from ehrsatz.constraints.base import TableRows
from ehrsatz.constraints.dependencies import Dependencies
from ehrsatz.constraints.formulas import MIN_AGREEMENT, MIN_ROW_COUNT, Formula
from ehrsatz.constraints.sparse_regression import Design, LinearFit, fit_sparse_model
from ehrsatz.constraints.terms import Term, list_terms

_MAX_COLUMN_COUNT, _SAMPLE_CELL_COUNT, _MAX_FIT_ROWS, _MAX_CACHED_DESIGNS = 300, 600_000, 600, 8
_MAX_NULL_PATTERNS, _MAX_DENOMINATOR_COUNT = 2, 25
_MAX_FULL_SEARCH_COLUMNS = 100  # with more numbers, each target gets one sum and one plain product
_MAX_SCORE_VALUES = 40  # only an integer with no more values can be a sum of indicators
_PRODUCT_OFFSETS = (0, 100, 1, -100, -1)  # a change in percent, or as a fraction, is a ratio and one of these
PRODUCT_TOLERANCE = 0.015  # relative; a product's factors may have been rounded after it was computed
_MIN_SPREAD = 5  # of a target, in the tolerances that such rounding needs
_SIMPLE_POWERS = frozenset(sign * power for sign in (1, -1) for power in (0.5, 1, 2, 3))
_MAX_COEFFICIENT_DIGITS = 5  # in a formula of several terms; longer ones are fitted to a few rows
_TERM_PREFIX = "__term:"


class _Candidate(NamedTuple):
    """Of the columns that one equation ties together, the least candidate is the one to compute."""

    is_inexact: bool
    risk: float  # that independent operands give a value that no real row has
    is_partial: bool
    negative_position: int
    formula: Formula


def search_formulas(
    data: TableRows, targets: Sequence[str], dependencies: Dependencies, *, has_terms: bool = True
) -> list[Formula]:
    """Return a formula for each of `targets` that has one, and add it to `dependencies`. A formula may read another.

    Without `has_terms`, the operands are only columns.
    """
    columns = {**data.table.columns, **data.context_columns}
    numbers = [name for name in data.rows.columns if name in columns and columns[name].type in NUMERIC_TYPES]
    numbers = [name for name in numbers if name != data.table.rank][:_MAX_COLUMN_COUNT]
    targets = [name for name in targets if name in numbers and not columns[name].mixed]
    if not targets:
        return []
    stride = 1 + len(data.rows) * len(numbers) // _SAMPLE_CELL_COUNT
    sample = data.with_rows(data.rows.filter(pl.col(PATIENT) % stride == 0))
    search = _Search(data, sample, numbers, list(list_terms(sample, numbers)) if has_terms else [], dependencies)
    candidates = {name: search.find_best(name) for name in targets}
    formulas = []
    while remaining := [candidate for candidate in candidates.values() if candidate]:
        formula = min(remaining, key=lambda candidate: candidate[:-1]).formula
        formulas.append(formula)
        search.accept(formula)
        del candidates[formula.column]
        for name, candidate in candidates.items():
            if candidate and name in dependencies.collect(candidate.formula.list_inputs()):
                candidates[name] = search.find_best(name)
    return formulas


class _Search:
    def __init__(
        self, data: TableRows, sample: TableRows, numbers: list[str], terms: list[Term], dependencies: Dependencies
    ) -> None:
        self._data, self._sample, self._dependencies = data, sample, dependencies
        self._terms = {f"{_TERM_PREFIX}{index}": term for index, term in enumerate(terms)}
        self._names = [*numbers, *self._terms]
        self._inputs = [[name] for name in numbers] + [term.list_inputs() for term in self._terms.values()]
        cells = (term.evaluate(sample).alias(name) for name, term in self._terms.items())
        self._values = sample.rows.select(*map(pl.col, numbers), *cells).to_numpy().astype(float)
        self._is_missing = ~np.isfinite(self._values)
        self._is_indicator, self._is_window = (
            np.array([False] * len(numbers) + [getattr(term, flag) for term in self._terms.values()])
            for flag in ("is_indicator", "is_window")
        )
        self._is_wide = len(numbers) > _MAX_FULL_SEARCH_COLUMNS
        self._designs: dict[tuple[bytes, bool], tuple[Array, Design]] = {}
        free = [name for name in numbers if name in sample.table.columns and name not in sample.axis_columns]
        self._shuffled = sample.with_columns(*(pl.col(name).shuffle(seed) for seed, name in enumerate(free)))

    def accept(self, formula: Formula) -> None:
        self._dependencies.add(formula.column, formula.list_inputs())
        self._shuffled = self._shuffled.with_columns(formula.evaluate(self._shuffled).alias(formula.column))

    def find_best(self, name: str) -> _Candidate | None:
        position, column = self._names.index(name), self._data.get_column(name)
        dependents = self._dependencies.list_dependents(name)
        is_allowed = np.array([dependents.isdisjoint(inputs) for inputs in self._inputs])
        is_present = ~self._is_missing[:, position]
        is_score = not column.decimals and len(np.unique(self._values[is_present, position])) <= _MAX_SCORE_VALUES
        is_allowed &= is_score | ~self._is_indicator
        for rows in self._iterate_row_sets(is_present, is_allowed):
            proposals = chain(
                self._propose_sums(position, rows, is_allowed),
                self._propose_products(position, rows, is_allowed),
                self._propose_ratios(position, rows, is_allowed),
            )
            for formulas in sorted(proposals, key=lambda formulas: bool(formulas and formulas[0].tolerance)):
                if formula := self._select_formula(formulas):
                    risk = round(self._measure_risk(formula), 1)
                    return _Candidate(bool(formula.tolerance), risk, formula.is_partial, -position, formula)
        return None

    def _iterate_row_sets(self, is_present: Array, is_allowed: Array) -> Iterator[Array]:
        """Yield the indices of rows that have the target: of all, then of those that also have some optional terms."""
        if not is_present.any():
            return
        null_fractions = self._is_missing[is_present].mean(0)
        optional = np.flatnonzero(is_allowed & (null_fractions > 0) & (null_fractions < 0.8))
        by_fraction = optional[np.unique(null_fractions[optional].round(2), return_index=True)[1]]
        masks = [is_present, *(is_present & ~self._is_missing[:, by_fraction[:_MAX_NULL_PATTERNS]].T)]
        if len(by_fraction) > 1:
            masks.append(is_present & ~self._is_missing[:, optional[null_fractions[optional] < 0.3]].any(1))
        for mask in masks[:1] if self._is_wide else masks:
            if mask.sum() >= MIN_ROW_COUNT:
                yield np.flatnonzero(mask)[:: 1 + mask.sum() // _MAX_FIT_ROWS]

    def _fit(self, rows: Array, target: Array, is_allowed: Array, *, is_logarithmic: bool) -> LinearFit | None:
        """Regress `target` on the terms. A missing term counts as 0 in a sum, and rules a factor out."""
        key = rows.tobytes(), is_logarithmic
        if key not in self._designs:
            values, is_usable = np.nan_to_num(self._values[rows], posinf=0, neginf=0), np.ones(len(self._names), bool)
            if is_logarithmic:
                is_usable = ((values > 0).mean(0) >= MIN_AGREEMENT) & ~self._is_indicator & ~self._is_window
                values = np.log(np.where(values > 0, values, 1)[:, is_usable])
            if len(self._designs) >= _MAX_CACHED_DESIGNS:
                self._designs.clear()
            self._designs[key] = np.flatnonzero(is_usable), Design(values)
        indices, design = self._designs[key]
        fit = fit_sparse_model(design, target, is_allowed[indices]) if is_allowed[indices].any() else None
        return fit._replace(indices=indices[fit.indices].tolist()) if fit else None

    def _propose_sums(self, position: int, rows: Array, is_allowed: Array) -> Iterator[list[Formula]]:
        name, target = self._names[position], self._values[rows, position]
        fit = self._fit(rows, target, is_allowed, is_logarithmic=False)
        # A function of one class or of one number's range is a lookup or a range rule.
        if not fit or (self._is_indicator[fit.indices].all() and len({*self._list_inputs(fit)}) == 1):
            return
        step = self._get_step(position)
        tolerance = float(f"{abs(fit.coefficients[:-1]) @ [self._get_step(index) for index in fit.indices] / 2:.2g}")
        may_be_inexact = fit.target.std() >= _MIN_SPREAD * (tolerance + step / 2)
        if fit.residual_deviation > 0.4 * step + 0.6 * tolerance * may_be_inexact:  # more than rounding explains
            return
        variants = [
            self._build_formula(name, "sum", fit, coefficients, offset=offset, is_floored=is_floored)
            for is_floored in (False, True)
            for coefficients, offset in fit._replace(
                target=fit.target + step / 2 * is_floored,
                coefficients=np.append(fit.coefficients[:-1], fit.coefficients[-1] + step / 2 * is_floored),
            ).iterate_roundings(is_logarithmic=False)
        ]
        if self._is_missing[rows][:, fit.indices].any(1).mean() > 1 - MIN_AGREEMENT:
            yield [formula.model_copy(update={"fills_nulls": True}) for formula in variants]
        yield variants
        if may_be_inexact:
            yield [formula.model_copy(update={"tolerance": tolerance}) for formula in variants]

    def _propose_products(self, position: int, rows: Array, is_allowed: Array) -> Iterator[list[Formula]]:
        name, values = self._names[position], self._values[rows, position]
        for offset in _PRODUCT_OFFSETS[:1] if self._is_wide else _PRODUCT_OFFSETS:
            sign = 1 if offset <= 0 else -1
            differences = sign * (values - offset)
            is_positive = differences > 0
            if is_positive.mean() < (MIN_AGREEMENT if offset else 0.3) or is_positive.sum() < MIN_ROW_COUNT:
                continue
            target = np.log(differences[is_positive])
            if target.std() < 2 * PRODUCT_TOLERANCE:
                continue
            fit = self._fit(rows[is_positive], target, is_allowed, is_logarithmic=True)
            rounding_error = self._get_step(position) * np.mean(differences[is_positive] ** -2.0) ** 0.5
            if fit and fit.residual_deviation <= 0.6 * PRODUCT_TOLERANCE + 0.4 * rounding_error:
                variants = [
                    self._build_formula(name, "product", fit, exponents, offset=offset, divisor=sign / factor)
                    for exponents, factor in fit.iterate_roundings(is_logarithmic=True)
                    if factor
                ]
                yield variants
                if target.std() >= _MIN_SPREAD * PRODUCT_TOLERANCE:
                    # Within a tolerance, fractional powers would approximate any smooth function.
                    variants = [item for item in variants if set(item.terms.values()) <= _SIMPLE_POWERS]
                    yield [formula.model_copy(update={"tolerance": PRODUCT_TOLERANCE}) for formula in variants]

    def _propose_ratios(self, position: int, rows: Array, is_allowed: Array) -> Iterator[list[Formula]]:
        """Yield sums over one term, such as a change per day. Only a decimal is tried."""
        name, step, is_plain = self._names[position], self._get_step(position), ~self._is_indicator & ~self._is_window
        is_positive = (self._values[rows] > 0).mean(0) >= MIN_AGREEMENT
        indices = np.flatnonzero(is_allowed & is_plain & is_positive)
        for index in indices if step < 1 and len(indices) <= _MAX_DENOMINATOR_COUNT else ():
            denominators, key = np.nan_to_num(self._values[rows, index]), self._names[index]
            is_numerator = is_allowed & is_plain & (np.arange(len(is_plain)) != index)
            fit = self._fit(rows, self._values[rows, position] * denominators, is_numerator, is_logarithmic=False)
            if fit and len(fit.indices) > 1 and fit.residual_deviation <= 0.4 * step * np.mean(denominators**2) ** 0.5:
                roundings = fit.iterate_roundings(is_logarithmic=False)
                yield [self._build_formula(name, "sum", fit, weights, denominator=key) for weights, _ in roundings]

    def _build_formula(self, name: str, operation: Any, fit: LinearFit, weights: list[float], **fields: Any) -> Formula:
        terms = {self._names[index]: weight for index, weight in sorted(zip(fit.indices, weights, strict=True))}
        inputs: dict[str, Term] = {
            term: self._terms[term] for term in (*terms, fields.get("denominator", "")) if term in self._terms
        }
        return Formula(column=name, operation=operation, terms=terms, inputs=inputs, **fields)

    def _list_inputs(self, fit: LinearFit) -> Iterator[str]:
        return chain.from_iterable(self._inputs[index] for index in fit.indices)

    def _get_step(self, index: int) -> float:
        """Return the unit to which a term was rounded, or 0 if it is exact."""
        is_column = self._names[index] not in self._terms
        is_count = is_column and self._sample.is_discrete(self._names[index])
        return 10.0 ** -self._data.get_column(self._names[index]).decimals if is_column and not is_count else 0.0

    def _select_formula(self, formulas: list[Formula]) -> Formula | None:
        """Return the variant that most rows agree with, the first of equals, if the whole table confirms it."""
        formulas = list(
            {formula.model_dump_json(): formula for formula in formulas if _has_simple_terms(formula)}.values()
        )
        scores = Formula.measure_agreement(formulas, self._sample)
        if not scores or max(scores) < MIN_AGREEMENT:
            return None
        return formulas[scores.index(max(scores))].confirm(self._data)

    def _measure_risk(self, formula: Formula) -> float:
        real, step = self._sample.rows[formula.column], self._get_step(self._names.index(formula.column))
        sampled, exact = (
            data.evaluate(formula.evaluate(data)).drop_nulls().to_numpy() for data in (self._shuffled, self._sample)
        )
        if not len(sampled):
            return 1.0
        is_outside = (sampled < np.nanmin(real) - step) | (sampled > np.nanmax(real) + step)
        is_negative = formula.is_non_negative & (sampled < -step / 2)
        sampled_off_grid, real_off_grid = (
            np.mean(abs(values / step - np.rint(values / step)) > 0.2) if step else 0 for values in (sampled, exact)
        )
        return float(is_outside.mean() + 2 * is_negative.mean() + max(sampled_off_grid - real_off_grid, 0))


def _has_simple_terms(formula: Formula) -> bool:
    def is_short(value: float) -> bool:
        return math.isclose(float(f"{value:.{_MAX_COEFFICIENT_DIGITS}g}"), value)

    weights = formula.terms.values()
    return all(weights) and (
        len(weights) == 1 or all(is_short(w) or is_short(1 / w) or is_short(3 * w) for w in weights)
    )
