"""The choice of a regression's predictors, by score tests in the selection sample."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.evaluation.disclosure import count_smallest_cell
from ehrsatz.evaluation.effects.samples import REAL, SELECTION, Samples
from ehrsatz.evaluation.effects.variables import Variable, Variables
from ehrsatz.evaluation.influence import compute_null_residuals

Family = Literal["linear", "logistic", "survival", "cohort", "risk window"]

MIN_Z = 2.5  # of an association in the selection sample
MAX_Z = 6  # all stronger associations are drawn equally often
ASSOCIATED_COUNT, RANDOM_COUNT = 3, 2  # predictors of each kind in one regression
MAX_CORRELATION = 0.8  # above this, two variables are taken to be one
MAX_ATTEMPTS = 12  # for each kind of predictor


@dataclass(frozen=True)
class Regression:
    family: Family
    response_name: str
    terms: list[Variable]
    x: Array  # shape (rows, terms); complete cases only
    responses: list[Array]  # [y], or [time, event]
    patient_rows: Array  # for each row, an index into `Samples.patient_indices`; a patient may have two rows

    @property
    def model(self) -> str:
        return "cox" if len(self.responses) == 2 else self.family


def draw_by_strength(z_scores: Array, rng: np.random.Generator) -> Array:
    """Return all indices in a random order that favors large `z_scores`."""
    return np.argsort(-4 * np.log(np.abs(z_scores).clip(1e-3, MAX_Z)) - rng.gumbel(size=len(z_scores)))


class PredictorChooser:
    """Chooses predictors among `candidates`, whose rows belong to `patient_rows`. No pair is chosen twice."""

    def __init__(self, candidates: Variables, patient_rows: Array, samples: Samples, rng: np.random.Generator) -> None:
        self._candidates, self._patient_rows, self._samples, self._rng = candidates, patient_rows, samples, rng
        self._is_selection, self._is_real = (samples.labels[patient_rows] == label for label in (SELECTION, REAL))
        values = candidates.values[self._is_selection]
        means = np.nansum(values, 0) / np.maximum(np.isfinite(values).sum(0), 1)
        self._centered = np.nan_to_num(values - means).astype(np.float32)
        self._squared = self._centered**2
        self._norms = np.sqrt(self._squared.sum(0)) + 1e-9
        self._used_pairs: set[frozenset[str]] = set()

    def choose_regression(
        self,
        family: Family,
        response: Variable,
        responses: list[Array],
        excluded_groups: Collection[str] = (),
        exposure: tuple[Variable, Array] | None = None,
    ) -> Regression | None:
        """Return a regression on predictors that are associated with `responses` and on random ones, or None.

        `exposure` is a term to include in any case, if enough patients support it.
        """
        is_complete = np.isfinite(responses).all(0)
        if (is_complete & self._is_selection).sum() < 4 * self._samples.min_selection_count:
            return None
        z_scores, correlations = self._compute_associations(responses, is_complete)
        terms, columns, indices = [], [], list[int]()
        if exposure and self._is_supported([exposure[1]], responses[-1], is_complete):
            terms, columns = [exposure[0]], [exposure[1]]
        groups = {response.group, *excluded_groups}
        is_distinct = np.abs(correlations) < MAX_CORRELATION
        associated = [index for index in draw_by_strength(z_scores, self._rng) if abs(z_scores[index]) >= MIN_Z]
        for order, count in ((associated, ASSOCIATED_COUNT), (self._rng.permutation(len(z_scores)), RANDOM_COUNT)):
            final_count, attempt_count = len(terms) + count, 0
            for index in order:
                if len(terms) == final_count or attempt_count == MAX_ATTEMPTS:
                    break
                variable = self._candidates.columns[index]
                pair = frozenset([response.group, variable.group])
                if variable.group in groups or pair in self._used_pairs or not is_distinct[index]:
                    continue
                attempt_count += 1
                column = self._candidates.values[:, index]
                has_values = is_complete & np.isfinite(column)
                # Further missing values can shrink the cells of the earlier terms.
                checked_columns = [column] if has_values.sum() == is_complete.sum() else [column, *columns]
                if (
                    2 * has_values.sum() >= is_complete.sum()
                    and not self._is_collinear(index, indices)
                    and self._is_supported(checked_columns, responses[-1], has_values)
                ):
                    terms, columns, indices = [*terms, variable], [*columns, column], [*indices, index]
                    is_complete = has_values
                    groups.add(variable.group)
                    self._used_pairs.add(pair)
            if not terms:
                return None
        return Regression(
            family,
            response.name,
            terms,
            np.column_stack(columns)[is_complete].astype(float),
            [values[is_complete].astype(float) for values in responses],
            self._patient_rows[is_complete],
        )

    def _compute_associations(self, responses: list[Array], is_complete: Array) -> tuple[Array, Array]:
        """Return each candidate's score test and correlation. The test's variance is robust, as codes are rare."""
        residuals = np.zeros(len(self._centered), np.float32)
        residuals[is_complete[self._is_selection]] = compute_null_residuals(
            *(values[is_complete & self._is_selection] for values in responses)
        )
        scores = residuals @ self._centered
        return (
            scores / np.sqrt(residuals**2 @ self._squared + 1e-9),
            scores / self._norms / (np.linalg.norm(residuals) + 1e-9),
        )

    def _is_collinear(self, index: int, other_indices: list[int]) -> bool:
        products = self._centered[:, index] @ self._centered[:, other_indices]
        return bool(np.any(np.abs(products) >= MAX_CORRELATION * self._norms[index] * self._norms[other_indices]))

    def _is_supported(self, columns: list[Array], response: Array, is_complete: Array) -> bool:
        return all(
            count_smallest_cell(column[mask], response[mask]) >= min_count
            for mask, min_count in (
                (is_complete & self._is_selection, self._samples.min_selection_count),
                (is_complete & self._is_real, self._samples.min_real_count),
            )
            for column in columns
        )
