"""Linear, logistic and Cox regression with standard errors, and the Kaplan-Meier estimator."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

from ehrsatz.arrays import Array
from ehrsatz.core.results import Z95

_RIDGE_PENALTY = 1e-3  # negligible, but keeps estimates finite when a predictor separates the outcomes


class RegressionFit(NamedTuple):
    coefficients: Array
    standard_errors: Array

    @property
    def significant_signs(self) -> Array:
        """1 or -1 where the 95% interval lies wholly above or below zero, else 0."""
        return np.where(np.abs(self.coefficients) > Z95 * self.standard_errors, np.sign(self.coefficients), 0)


def fit_linear(x: Array, y: Array) -> RegressionFit:
    """Fit least squares to `x` of shape (patients, predictors). The intercept is not returned."""
    from statsmodels.regression.linear_model import OLS  # slow to import

    row_count, predictor_count = x.shape
    # The extra rows are a ridge penalty of 1e-9. It gives a constant or collinear predictor a very large standard
    # error, where the pseudoinverse alone would give it a small one.
    design = np.vstack([x - x.mean(0), np.sqrt(1e-9) * np.eye(predictor_count)])
    result = OLS(np.append(y - y.mean(), np.zeros(predictor_count)), design, hasconst=False).fit()
    variance = np.sum(result.resid[:row_count] ** 2) / max(row_count - predictor_count - 1, 1)
    return RegressionFit(result.params, np.sqrt(variance * np.diag(result.normalized_cov_params)))


def fit_logistic(x: Array, y: Array, penalty: float = _RIDGE_PENALTY) -> RegressionFit:
    """Fit log odds to `x` of shape (patients, predictors). The intercept is not returned."""
    from statsmodels.discrete.discrete_model import Logit  # slow to import

    # `Logit.fit` has no ridge penalty, so it diverges under separation and raises for a constant predictor.
    model = Logit(y > 0, np.column_stack([x - x.mean(0), np.ones(len(x))]), hasconst=True, check_rank=False)
    with np.errstate(over="ignore"):  # in exp(-logit), where the probability is correctly 0
        fit = _maximize_likelihood(lambda beta: (model.score(beta), -model.hessian(beta)), x.shape[1] + 1, penalty)
    return RegressionFit(fit.coefficients[:-1], fit.standard_errors[:-1])


def fit_cox(x: Array, time: Array, event: Array, penalty: float = _RIDGE_PENALTY) -> RegressionFit:
    """Fit a proportional hazards model to `x` of shape (patients, predictors), with Efron's handling of ties.

    statsmodels' `PHReg` is 60 to 100 times slower, and a report fits each model about 30 times.
    """
    order = np.argsort(-time, kind="stable")
    x, time, event = (x - x.mean(0))[order], time[order], event[order].astype(bool)
    # Rows are in descending time, so a risk set is all rows up to the last one with that time.
    time_index = np.unique(-time, return_inverse=True)[1]
    event_index, time_count = time_index[event], time_index.max() + 1
    tie_fraction = (np.arange(len(event_index)) - np.searchsorted(event_index, event_index)) / np.bincount(
        event_index, minlength=time_count
    )[event_index]

    def compute_derivatives(beta: Array) -> tuple[Array, Array]:
        relative_risk = np.exp(np.clip(x @ beta, -30, 30))
        weighted_terms = relative_risk[:, None] * np.column_stack([np.ones(len(x)), x])
        tied_sums = np.add.reduceat(weighted_terms * event[:, None], np.searchsorted(time_index, np.arange(time_count)))
        risk_sums = (
            np.cumsum(weighted_terms, 0)[np.searchsorted(time_index, event_index, "right") - 1]
            - tie_fraction[:, None] * tied_sums[event_index]
        )
        risk_means = risk_sums[:, 1:] / risk_sums[:, :1]
        hazard, tie_correction = (
            np.bincount(event_index, numerator / risk_sums[:, 0], time_count) for numerator in (1, tie_fraction)
        )
        exposure = relative_risk * (np.cumsum(hazard[::-1])[::-1][time_index] - event * tie_correction[time_index])
        return x[event].sum(0) - risk_means.sum(0), (x.T * exposure) @ x - risk_means.T @ risk_means

    return _maximize_likelihood(compute_derivatives, x.shape[1], penalty)


def _maximize_likelihood(
    compute_derivatives: Callable[[Array], tuple[Array, Array]], coefficient_count: int, penalty: float
) -> RegressionFit:
    """Run damped Newton-Raphson with a ridge penalty. `compute_derivatives` returns the score and the information."""
    beta = np.zeros(coefficient_count)
    for _ in range(50):
        score, information = compute_derivatives(beta)
        covariance = np.linalg.pinv(information + penalty * np.eye(coefficient_count), hermitian=True)
        step = covariance @ (score - penalty * beta)
        beta += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-6:
            break
    return RegressionFit(beta, np.sqrt(np.abs(np.diag(covariance))))


def compute_interval_overlap(first: RegressionFit, second: RegressionFit) -> Array:
    """Return the mean fraction of each 95% interval that the other covers (Karr et al. 2006): 1 if equal."""
    low = np.maximum(*(fit.coefficients - Z95 * fit.standard_errors for fit in (first, second)))
    high = np.minimum(*(fit.coefficients + Z95 * fit.standard_errors for fit in (first, second)))
    overlaps: Array = np.mean(
        [(high - low).clip(0) / (2 * Z95 * fit.standard_errors + 1e-12) for fit in (first, second)], axis=0
    )
    return overlaps


def estimate_survival(time: Array, event: Array, query_times: Array) -> Array:
    """Return the survival probability just before each of `query_times`."""
    if not event.any():
        return np.ones(len(query_times))
    curve = stats.ecdf(stats.CensoredData.right_censored(time, event == 0)).sf
    survival: Array = curve.evaluate(np.nextafter(query_times, -np.inf))
    return survival
