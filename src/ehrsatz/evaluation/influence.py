"""Residuals and influence functions of regressions.

An influence matrix has the shape of `x`. Its row for a patient approximates the change in the coefficients that the
patient causes, so the covariance of any two coefficients, even of different models, is a sum over patients.
"""

import numpy as np
from scipy import optimize, special

from ehrsatz.arrays import Array


def compute_null_residuals(*responses: Array) -> Array:
    """Return the residuals of a model without predictors. `responses` is (y,), or (time, event) for martingales."""
    if len(responses) == 1:
        residuals: Array = responses[0] - responses[0].mean()
        return residuals
    time, event = responses
    time_index = np.unique(time, return_inverse=True)[1]
    hazard = np.bincount(time_index, event) / _sum_risk_sets(np.bincount(time_index))
    martingales: Array = event - np.cumsum(hazard)[time_index]
    return martingales


def compute_linear_influence(x: Array, y: Array, coefficients: Array) -> Array:
    x = x - x.mean(0)
    return _solve_scores(x * (y - y.mean() - x @ coefficients)[:, None], x.T @ x, 1e-9)


def compute_logistic_influence(x: Array, y: Array, coefficients: Array, penalty: float) -> Array:
    """`y` must have both 0 and 1."""
    logits = x @ coefficients
    bound = np.abs(logits).max() + 30
    intercept = optimize.brentq(lambda value: special.expit(logits + value).mean() - y.mean(), -bound, bound, xtol=1e-4)
    probabilities = special.expit(logits + intercept)
    weights = probabilities * (1 - probabilities)
    x = x - np.average(x, 0, weights)
    return _solve_scores(x * (y - probabilities)[:, None], (x.T * weights) @ x, penalty)


def compute_cox_influence(x: Array, time: Array, event: Array, coefficients: Array, penalty: float) -> Array:
    """Use the score residuals of Lin and Wei (1989), with Breslow's handling of ties."""
    x, time_index = x - x.mean(0), np.unique(time, return_inverse=True)[1]
    relative_risk = np.exp(np.clip(x @ coefficients, -30, 30))
    risk_sums = _sum_risk_sets(np.bincount(time_index, relative_risk))
    weighted_sums = np.column_stack([np.bincount(time_index, relative_risk * column) for column in x.T])
    risk_means = _sum_risk_sets(weighted_sums) / risk_sums[:, None]
    event_counts = np.bincount(time_index, event)
    hazard = event_counts / risk_sums
    exposure = relative_risk * np.cumsum(hazard)[time_index]
    scores = (
        event[:, None] * (x - risk_means[time_index])
        - exposure[:, None] * x
        + relative_risk[:, None] * np.cumsum(hazard[:, None] * risk_means, 0)[time_index]
    )
    return _solve_scores(scores, (x.T * exposure) @ x - (risk_means.T * event_counts) @ risk_means, penalty)


def _sum_risk_sets(sums_by_time: Array) -> Array:
    return np.cumsum(sums_by_time[::-1], 0)[::-1]


def _solve_scores(scores: Array, information: Array, penalty: float) -> Array:
    influence: Array = scores @ np.linalg.pinv(information + penalty * np.eye(len(information)), hermitian=True)
    return influence
