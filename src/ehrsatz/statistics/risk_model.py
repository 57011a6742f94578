"""A lightly penalized regression of the outcome on covariates: Cox if there is a follow-up, and otherwise logistic."""

import numpy as np
from scipy import optimize
from scipy.special import expit

from ehrsatz.arrays import Array

_RIDGE_PENALTY = 1.0  # per squared coefficient of a covariate with unit variance
_MAX_ITERATIONS = 60


def fit_risk_model(covariates: Array, events: Array, follow_ups: Array | None) -> tuple[float, Array, Array]:
    """Return the intercept, the coefficients, and the cumulative hazards as `Moments` has them.

    Args:
        covariates: Shape (covariates, patients).
        events: 0 or 1 for each patient.
        follow_ups: Binned, so that an event is taken to lie in the middle of those with the same value.
    """
    means, scales = covariates.mean(1), covariates.std(1).clip(0.05)
    standardized = (covariates - means[:, None]) / scales[:, None]
    times, time_indices = np.unique(0 * events if follow_ups is None else follow_ups, return_inverse=True)
    event_counts = np.bincount(time_indices, events)

    def compute_hazards(log_risks: Array) -> tuple[Array, Array]:
        """Return the number at risk, and Breslow's cumulative hazard, at each of `times`."""
        totals = np.bincount(time_indices, np.exp(log_risks))
        at_risk = totals[::-1].cumsum()[::-1] - totals / 2
        return at_risk, (event_counts / at_risk).cumsum() - event_counts / at_risk / 2

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        coefficients = parameters[1:]
        log_risks = (coefficients.astype(np.float32) @ standardized + parameters[0]).clip(-30, 30)
        if follow_ups is None:
            loss, expected = np.logaddexp(0, log_risks).sum(), expit(log_risks)
        else:
            at_risk, hazards = compute_hazards(log_risks)
            loss, expected = event_counts @ np.log(at_risk), hazards[time_indices] * np.exp(log_risks)
        loss += _RIDGE_PENALTY / 2 * coefficients @ coefficients - events @ log_risks
        errors = (expected - events).astype(np.float32)
        gradient = np.append(errors.sum(), standardized @ errors + _RIDGE_PENALTY * coefficients)
        return loss / len(events), gradient / len(events)

    start, options = np.zeros(1 + len(covariates)), {"maxiter": _MAX_ITERATIONS}
    parameters = optimize.minimize(compute_loss, start, method="L-BFGS-B", jac=True, options=options).x
    coefficients = parameters[1:] / scales
    intercept = parameters[0] - coefficients @ means
    return intercept, coefficients, np.stack([times, compute_hazards(coefficients @ covariates + intercept)[1]])
