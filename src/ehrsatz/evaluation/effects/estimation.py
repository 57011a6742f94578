"""Fits of the chosen regressions to each sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.evaluation import influence, regression
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.evaluation.effects import event_regressions, patient_regressions
from ehrsatz.evaluation.effects.predictors import Family, PredictorChooser, Regression
from ehrsatz.evaluation.effects.samples import REAL, SELECTION, SYNTHETIC, Samples
from ehrsatz.evaluation.effects.variables import Variable, build_onsets, build_variables

RIDGE_PENALTY = 0.04  # a prior standard deviation of 5, which bounds a log ratio under separation
MAX_NUMERIC_EFFECT = 2.5  # for one standard deviation; beyond it, the response is a threshold on the term
COHORT_ATTEMPT_FACTOR = 3  # event pairs that are tried for each requested cohort study


@dataclass(frozen=True)
class Coefficient:
    value: float
    standard_error: float  # from the model's information matrix
    influence: Array  # each patient's first-order contribution to the estimation error

    @property
    def robust_standard_error(self) -> float:
        return float(np.linalg.norm(self.influence))


@dataclass(frozen=True)
class Effect:
    """One term of one regression, as estimated in each of the `Samples`."""

    family: Family
    regression_index: int
    response_name: str
    term: Variable
    selection: Coefficient
    real: Coefficient
    synthetic: Coefficient


def estimate_effects(context: EvaluationContext, samples: Samples, regressions_per_family: int) -> list[Effect]:
    """Choose up to `regressions_per_family` regressions of each `Family`, and fit them.

    The choice depends on the size of `samples.synthetic`, and never on its values.
    """
    effects = []
    for index, chosen in enumerate(_iter_regressions(context, samples, regressions_per_family)):
        fits = [_fit_sample(chosen, samples, label) for label in (SELECTION, REAL, SYNTHETIC)]
        if any(
            not term.is_binary and abs(coefficient.value) > MAX_NUMERIC_EFFECT
            for term, coefficient in zip(chosen.terms, fits[SELECTION], strict=True)
        ):
            continue
        effects += [
            Effect(chosen.family, index, chosen.response_name, term, *coefficients)
            for term, *coefficients in zip(chosen.terms, *fits, strict=True)
        ]
    return effects


def _iter_regressions(context: EvaluationContext, samples: Samples, count: int) -> Iterator[Regression]:
    variables, onsets, rng = build_variables(context, samples), build_onsets(context, samples), context.create_rng()
    chooser = PredictorChooser(variables, np.arange(len(samples.labels)), samples, rng)
    pairs = event_regressions.find_event_pairs(onsets, samples, rng)
    outcome_column = context.schema.outcome and context.schema.outcome.column  # not known at entry
    statics = variables.select_columns(
        [not column.table and column.group != outcome_column for column in variables.columns]
    )
    for regressions in (
        patient_regressions.iter_cross_sectional_regressions(chooser, variables, "logistic", rng),
        patient_regressions.iter_cross_sectional_regressions(chooser, variables, "linear", rng),
        patient_regressions.iter_survival_regressions(context, samples, variables, onsets, rng),
        event_regressions.iter_cohort_regressions(
            pairs[: COHORT_ATTEMPT_FACTOR * count], statics, onsets, samples, rng
        ),
        event_regressions.iter_window_regressions(pairs, onsets, samples),
    ):
        yield from islice(regressions, count)


def _fit_sample(chosen: Regression, samples: Samples, label: int) -> list[Coefficient]:
    """Return a coefficient for each term. It is 0 if the sample has no variation in the response."""
    mask = samples.labels[chosen.patient_rows] == label
    x, responses = chosen.x[mask], [values[mask] for values in chosen.responses]
    if len(x) < 2 or not np.ptp(responses[-1]):
        fit = regression.RegressionFit(np.zeros(x.shape[1]), np.full(x.shape[1], np.inf))
        row_influence = np.zeros_like(x)
    elif chosen.model == "linear":
        fit = regression.fit_linear(x, responses[0])
        row_influence = influence.compute_linear_influence(x, responses[0], fit.coefficients)
    elif chosen.model == "logistic":
        fit = regression.fit_logistic(x, responses[0], RIDGE_PENALTY)
        row_influence = influence.compute_logistic_influence(x, responses[0], fit.coefficients, RIDGE_PENALTY)
    else:
        time, event = responses
        fit = regression.fit_cox(x, time, event, RIDGE_PENALTY)
        row_influence = influence.compute_cox_influence(x, time, event, fit.coefficients, RIDGE_PENALTY)
    start, stop = np.searchsorted(samples.labels, [label, label + 1])
    patient_rows = chosen.patient_rows[mask] - start
    return [
        Coefficient(float(value), float(error), np.bincount(patient_rows, column, stop - start).astype(np.float32))
        for value, error, column in zip(*fit, row_influence.T, strict=True)
    ]
