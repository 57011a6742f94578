"""Finding the few columns of a matrix that determine a target exactly, with the simplest coefficients that do."""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ehrsatz.arrays import Array

_MAX_TERM_COUNT, _MIN_ROWS_PER_TERM = 40, 4
_MIN_F_STATISTIC, _MIN_T_STATISTIC = 4, 5
_MAX_UNEXPLAINED, _MAX_FINAL_UNEXPLAINED = 0.5, 0.03  # fractions of the variance, with and without the wrong rows
_TRIMMED_FRACTION = 0.04
_ERROR_MULTIPLES = (30, 6, 2, 0.5, 0.05)  # of a coefficient's standard error, by which rounding may move it
_MAX_DENOMINATOR = 12
_MIN_PAIR_CORRELATION, _MAX_PAIR_COUNT = 0.5, 10_000


class Design:
    """Candidate terms, shape (rows, terms), with their correlations, which all targets in these rows share."""

    def __init__(self, values: Array) -> None:
        self.values, self._standardized = values, _standardize(values)
        self._correlations = self._standardized.T @ self._standardized
        pairs = np.argwhere(np.triu(abs(self._correlations) > _MIN_PAIR_CORRELATION, 1))
        self._pairs = pairs[abs(self._correlations[*pairs.T]) < 1 - 1e-9][:_MAX_PAIR_COUNT].T

    def _find_best_pair(self, covariances: Array, is_allowed: Array) -> list[int]:
        """Return two correlated terms that explain most of the target, as in a difference, where neither does alone."""
        first, second = self._pairs[:, is_allowed[self._pairs].all(0)]
        correlations = self._correlations[first, second]
        explained = covariances[first] ** 2 + (covariances[second] - correlations * covariances[first]) ** 2 / (
            1 - correlations**2
        )
        if explained.max(initial=0) < 1 - _MAX_UNEXPLAINED / 2:
            return []
        best = np.argmax(explained >= explained.max() - 1e-9)
        return [int(first[best]), int(second[best])]

    def select_terms(self, target: Array, is_allowed: Array) -> tuple[list[int], float]:
        """Run forward selection. Return the terms' indices, and the fraction of variance that they leave."""
        covariances, unexplained = _standardize(target) @ self._standardized, 1.0
        variances, indices = self._correlations.diagonal() * is_allowed, list[int]()
        factors = np.zeros((min(_MAX_TERM_COUNT, len(target) // _MIN_ROWS_PER_TERM), len(variances)))
        preferences = np.linspace(1 + 1e-7, 1, len(variances))  # of two equal terms, the first is taken
        # Without an exact single term, forward selection would start with a worse one than either of a pair.
        pair = self._find_best_pair(covariances, is_allowed) * bool(max(covariances**2 * is_allowed) < 1 - 1e-9)
        for rank in range(len(factors)):
            gains = np.where(variances > 1e-9, covariances**2 / variances.clip(1e-9), 0)
            best = pair[rank] if rank < len(pair) else int((gains * preferences).argmax())
            is_weak = rank >= len(pair) and gains[best] * len(target) < _MIN_F_STATISTIC * unexplained
            if is_weak or unexplained < 1e-13:
                break
            deviation = variances[best] ** 0.5
            factors[rank] = (self._correlations[best] - factors[:rank, best] @ factors[:rank]) / deviation
            covariances = covariances - covariances[best] / deviation * factors[rank]
            variances, unexplained = variances - factors[rank] ** 2, unexplained - gains[best]
            indices.append(best)
        return indices, unexplained


class LinearFit(NamedTuple):
    indices: list[int]  # of the terms
    values: Array  # (rows, terms), without the wrong rows
    target: Array
    coefficients: Array  # the last is the intercept
    errors: Array

    @property
    def residual_deviation(self) -> float:
        return float(np.std(self.target - self.values @ self.coefficients[:-1]))

    def iterate_roundings(self, *, is_logarithmic: bool) -> Iterator[tuple[list[float], float]]:
        """Yield ever less rounded coefficients, each with its intercept or, for logarithms, with its factor."""
        for multiple in _ERROR_MULTIPLES:
            pairs = zip(self.coefficients[:-1], self.errors[:-1], strict=True)
            coefficients = [find_simplest_number(value, multiple * error) for value, error in pairs]
            residuals = self.target - self.values @ coefficients
            intercept, margin = residuals.mean(), multiple * (residuals.std() / len(residuals) ** 0.5 + 1e-10)
            if is_logarithmic:
                yield coefficients, find_simplest_number(np.exp(intercept), np.exp(intercept) * margin)
                continue
            # Without an intercept, the coefficients are known more exactly.
            if abs(self.coefficients[-1]) < _ERROR_MULTIPLES[1] * self.errors[-1]:
                pairs = zip(*_solve(self.values, self.target), strict=True)
                yield [find_simplest_number(value, multiple * error) for value, error in pairs], 0.0
            yield coefficients, find_simplest_number(intercept, margin)


def fit_sparse_model(design: Design, target: Array, is_allowed: Array) -> LinearFit | None:
    """Return the regression of `target` on the allowed terms that it needs, if they explain nearly all of it."""
    indices, unexplained = design.select_terms(target, is_allowed)
    if not indices or unexplained > _MAX_UNEXPLAINED:
        return None
    ones, is_kept = np.ones((len(target), 1)), np.ones(len(target), bool)
    for _ in range(3):  # a wrong row can hide another
        values = np.hstack([design.values[:, indices], ones])
        residuals = abs(target - values @ _solve(values[is_kept], target[is_kept])[0])
        is_kept = residuals <= np.quantile(residuals, 1 - _TRIMMED_FRACTION) + 1e-9
    if np.mean(residuals[is_kept] ** 2) > 5 * _MAX_FINAL_UNEXPLAINED * target[is_kept].var():
        return None
    values, target = design.values[is_kept], target[is_kept]
    indices, unexplained = Design(values).select_terms(target, is_allowed)
    while indices and unexplained <= _MAX_FINAL_UNEXPLAINED:
        coefficients, errors = _solve(np.hstack([values[:, indices], ones[is_kept]]), target)
        t_statistics = abs(coefficients[:-1]) / errors[:-1]
        if t_statistics.min() >= _MIN_T_STATISTIC:
            return LinearFit(indices, values[:, indices], target, coefficients, errors)
        del indices[t_statistics.argmin()]
    return None


def find_simplest_number(value: float, margin: float) -> float:
    """Return a number within `margin` of `value`: 0, or one that has few digits, or whose inverse or fraction has."""
    if abs(value) <= margin:
        return 0.0
    for digit_count in range(1, 10):
        fractions = [float(Fraction(value).limit_denominator(_MAX_DENOMINATOR))] * bool(
            digit_count == 2 and abs(value) < 10
        )
        for candidate in (*fractions, float(f"{value:.{digit_count}g}"), 1 / float(f"{1 / value:.{digit_count}g}")):
            if abs(candidate - value) <= margin:
                return candidate
    return float(f"{value:.9g}")


def _standardize(values: Array) -> Array:
    """Center each column and scale it to length 1. A constant column becomes 0."""
    centered = values - values.mean(0)
    norms = np.linalg.norm(centered, axis=0)
    standardized: Array = centered / np.where(norms > 1e-9, norms, np.inf)
    return standardized


def _solve(values: Array, target: Array) -> tuple[Array, Array]:
    """Return the least squares coefficients and their standard errors, which allow for floating-point error."""
    norms = np.linalg.norm(values, axis=0).clip(1e-12)
    inverse = np.linalg.pinv(values / norms) / norms[:, None]
    coefficients = inverse @ target
    deviation = np.linalg.norm(target - values @ coefficients) / max(len(target) - len(norms), 1) ** 0.5
    return coefficients, (deviation + 1e-9 * abs(target).max() + 1e-30) * np.linalg.norm(inverse, axis=1) + 1e-300
