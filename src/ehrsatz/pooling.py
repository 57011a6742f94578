"""Combining rules: one estimate and confidence interval from the same analysis of several synthetic replicates."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ehrsatz.core.messages import InputError, Problem, format_count, format_list, raise_if_problems

FloatArray = NDArray[np.float64]
ScalarOrVector = float | FloatArray


@dataclass(frozen=True)
class PooledEstimate:
    """The result of `pool_estimates`. Each field is a float, or a vector if each replicate gave a vector."""

    estimate: ScalarOrVector
    standard_error: ScalarOrVector
    degrees_of_freedom: ScalarOrVector  # of the reference t distribution; infinite for the normal distribution

    def confidence_interval(self, level: float = 0.95) -> tuple[ScalarOrVector, ScalarOrVector]:
        """Return the lower and upper bounds of the two-sided interval for the population value."""
        from scipy.special import stdtrit  # importing SciPy takes longer than the rest of this module

        if not _is_number_between(level, 0, 1):
            raise InputError(Problem(f"level must be > 0 and < 1, got {level!r}", "Pass 0.95 for a 95% interval"))
        half_width = stdtrit(self.degrees_of_freedom, (1 + level) / 2) * self.standard_error
        return _unwrap_scalar(self.estimate - half_width), _unwrap_scalar(self.estimate + half_width)


def pool_estimates(estimates: ArrayLike, variances: ArrayLike, *, n_real: int, n_synthetic: int) -> PooledEstimate:
    """Pool the results of one analysis that was run on each of m replicates.

    With u the mean of `variances` and b the sample variance of `estimates`, the variance of the mean estimate is
    u * n_synthetic / n_real + b / m, with a t reference distribution (Reiter 2003). For m = 1 it is
    u * (n_synthetic / n_real + 1), with a normal one (Raab, Nowok and Dibben 2016). Neither corrects bias.

    Args:
        estimates: One scalar or vector per replicate, on a scale where it is about normal, such as log odds.
        variances: The squared standard errors of `estimates`, in the same shape.
        n_real: The number of real patients that the generator was fitted to, without the holdout.
        n_synthetic: The number of patients in one replicate. The output's `ehrsatz.json` has both counts.
    """
    raise_if_problems(
        [
            Problem(f"{name} must be a number > 0, got {count!r}", f"Pass {name} from the output's ehrsatz.json")
            for name, count in {"n_real": n_real, "n_synthetic": n_synthetic}.items()
            if not _is_number_between(count, 0, np.inf)
        ]
    )
    estimate_array, variance_array = (
        _convert_to_array("estimates", estimates),
        _convert_to_array("variances", variances),
    )
    if estimate_array.shape != variance_array.shape:
        cause = f"estimates has shape {estimate_array.shape}, but variances has shape {variance_array.shape}"
        raise InputError(Problem(cause, "Pass one squared standard error for each estimate"))
    if (variance_array < 0).any():
        cause = f"variances is negative at replicate index {_list_replicate_indices(variance_array < 0)}"
        raise InputError(Problem(cause, "Pass the estimates first, and their squared standard errors second"))
    _check_labels(estimates, variances)

    replicate_count, within_variance = len(estimate_array), variance_array.mean(0)
    real_sample_variance = within_variance * n_synthetic / n_real  # of the same analysis of the real patients
    if replicate_count == 1:
        synthesis_variance, degrees_of_freedom = within_variance, np.full_like(within_variance, np.inf)
    else:
        synthesis_variance = estimate_array.var(0, ddof=1) / replicate_count
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            variance_ratio = np.where(synthesis_variance > 0, real_sample_variance / synthesis_variance, np.inf)
            degrees_of_freedom = (replicate_count - 1) * (1 + variance_ratio) ** 2
    return PooledEstimate(
        estimate=_unwrap_scalar(estimate_array.mean(0)),
        standard_error=_unwrap_scalar(np.sqrt(real_sample_variance + synthesis_variance)),
        degrees_of_freedom=_unwrap_scalar(degrees_of_freedom),
    )


def _convert_to_array(name: str, values: ArrayLike) -> FloatArray:
    """Return the parameter `name` as a finite array of shape (replicates,) or (replicates, coefficients)."""
    try:
        array = np.atleast_1d(np.asarray(values, np.float64))
    except TypeError, ValueError:
        cause = f"{name} must be a list of numbers, or of numeric vectors of one length"
        raise InputError(Problem(cause, "Fit the same terms to each replicate, even if one lacks a category")) from None
    if not array.size:
        raise InputError(Problem(f"{name} is empty", "Pass one scalar or vector per replicate"))
    if array.ndim > 2:
        cause = f"{name} has {format_count(array.ndim, 'dimension')}"
        raise InputError(
            Problem(cause, "Pass one scalar or vector per replicate: of a covariance matrix, its diagonal")
        )
    if not np.isfinite(array).all():
        cause = f"{name} is missing or infinite at replicate index {_list_replicate_indices(~np.isfinite(array))}"
        raise InputError(Problem(cause, "Check that the analysis converged there, or simplify it"))
    return array


def _check_labels(*arguments: ArrayLike) -> None:
    """Raise `InputError` if pandas vectors differ in their labels, as coefficients are matched by position."""
    labels = [
        list(vector.keys())
        for vectors in arguments
        if isinstance(vectors, list | tuple)
        for vector in vectors
        if hasattr(vector, "keys")
    ]
    if different_labels := next((other for other in labels if other != labels[0]), None):
        cause = f"the vectors have different labels: {labels[0]} and {different_labels}"
        raise InputError(Problem(cause, "Fit the same terms to each replicate, in the same order"))


def _list_replicate_indices(mask: NDArray[np.bool_]) -> str:
    return format_list(map(str, np.unique(np.nonzero(mask)[0])))


def _is_number_between(value: object, lower_bound: float, upper_bound: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and lower_bound < float(value) < upper_bound


def _unwrap_scalar(values: ScalarOrVector) -> ScalarOrVector:
    return values if np.ndim(values) else float(values)
