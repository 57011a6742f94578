"""Statistics and distances, as pure functions of arrays."""

from collections.abc import Callable

import numpy as np
from scipy import sparse, stats

from ehrsatz.arrays import Array
from ehrsatz.core.results import Estimate


def compute_hellinger_distance(real: Array, other: Array) -> float:
    """Return the distance between two count histograms: 0 for equal proportions, 1 for disjoint support."""
    if not real.sum() or not other.sum():
        return float(bool(real.sum()) != bool(other.sum()))
    return float(np.sqrt(max(0.0, 1 - np.sqrt(real / real.sum() * other / other.sum()).sum())))


def compute_rmse(first: Array, second: Array) -> float:
    return float(np.sqrt(np.mean((first - second) ** 2)))


def compute_correlation(first: Array, second: Array) -> float:
    """Return the correlation coefficient (CC). Where it is undefined, return 1 for equal vectors and otherwise 0."""
    if len(first) < 2 or not np.ptp(first) or not np.ptp(second):
        return float(np.allclose(first, second))
    return float(np.corrcoef(first, second)[0, 1])


def compute_column_means(matrix: sparse.csr_array) -> Array:
    means: Array = np.bincount(matrix.indices, matrix.data, matrix.shape[1]) / max(matrix.shape[0], 1)
    return means


def binarize(matrix: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array((np.ones_like(matrix.data), matrix.indices, matrix.indptr), matrix.shape)


def compute_ks_statistics(real: sparse.csr_array, other: sparse.csr_array) -> Array:
    """Return each column's two-sample Kolmogorov-Smirnov statistic, keeping the count matrices sparse."""
    columns = np.concatenate([real.indices, other.indices])
    values = np.concatenate([real.data, other.data])
    weights = np.repeat([other.shape[0], -real.shape[0]], [real.nnz, other.nnz])  # integers, so that sums are exact
    order = np.lexsort((-values, columns))
    columns, values, cumulative = columns[order], values[order], np.cumsum(weights[order])
    cdf_differences = np.abs(cumulative - np.append(0, cumulative)[np.searchsorted(columns, columns)])
    is_last_tie = np.append((np.diff(columns) != 0) | (np.diff(values) != 0), True)[: len(columns)]
    statistics = np.zeros(real.shape[1])
    np.maximum.at(statistics, columns[is_last_tie], cdf_differences[is_last_tie])
    statistics /= real.shape[0] * other.shape[0]
    return statistics


def compute_ks_pass_rate(real: sparse.csr_array, other: sparse.csr_array) -> float:
    """Return the fraction of columns whose two-sample test gives p > 0.05 (Baowaly et al. 2019)."""
    effective_size = round(real.shape[0] * other.shape[0] / (real.shape[0] + other.shape[0]))
    return float(np.mean(compute_ks_statistics(real, other) < stats.kstwo.isf(0.05, max(effective_size, 1))))


def find_association_rules(presence: sparse.csr_array, support: float, confidence: float) -> set[tuple[int, int]]:
    """Return the column pairs (a, b) of a binary matrix with P(a, b) >= `support` and P(b | a) >= `confidence`."""
    min_count = support * presence.shape[0]
    patient_counts = np.bincount(presence.indices, minlength=presence.shape[1])
    frequent = np.flatnonzero(patient_counts >= min_count)
    pair_counts = (presence[:, frequent].T @ presence[:, frequent]).tocoo()
    antecedents, consequents = frequent[pair_counts.row], frequent[pair_counts.col]
    keep_mask = (
        (antecedents != consequents)
        & (pair_counts.data >= min_count)
        & (pair_counts.data >= confidence * patient_counts[antecedents])
    )
    return set(zip(antecedents[keep_mask].tolist(), consequents[keep_mask].tolist(), strict=True))


def compute_scaled_propensity_mse(probabilities: Array) -> float:
    """Score a classifier of a 1:1 mix of real and synthetic patients: 0 at chance level, 1 for perfect separation."""
    return float(np.mean((probabilities - 0.5) ** 2) / 0.25)


def compute_f1(y_true: Array, y_pred: Array) -> float:
    """Return the F1 score of boolean arrays, or 0 where it is undefined.

    This runs for every code and classifier, and `sklearn.metrics.f1_score` is about 150 times slower.
    """
    return float(2 * (y_true & y_pred).sum() / max(y_true.sum() + y_pred.sum(), 1))


def estimate_auc(positive_scores: Array, negative_scores: Array) -> Estimate:
    """Estimate the probability that a positive score exceeds a negative one, with DeLong's interval.

    `sklearn.metrics.roc_auc_score` gives no interval, and is 2 to 4 times slower in the loops over features.
    """
    ranks = stats.rankdata(np.concatenate([positive_scores, negative_scores]))
    positive_placements = (ranks[: len(positive_scores)] - stats.rankdata(positive_scores)) / len(negative_scores)
    negative_placements = (ranks[len(positive_scores) :] - stats.rankdata(negative_scores)) / len(positive_scores)
    standard_error = np.sqrt(
        positive_placements.var() / max(len(positive_scores) - 1, 1)
        + negative_placements.var() / max(len(negative_scores) - 1, 1)
    )
    return Estimate.from_standard_error(float(positive_placements.mean()), float(standard_error), upper_bound=1)


def estimate_proportion(flags: Array) -> Estimate:
    """Estimate the proportion of true `flags`. Wilson's interval remains valid for a count of zero."""
    if not len(flags):
        return Estimate(value=0, low=0, high=1)
    test = stats.binomtest(int(np.sum(flags)), len(flags))
    low, high = test.proportion_ci(method="wilson")
    return Estimate(value=test.statistic, low=low, high=high)


def estimate_by_bootstrap(
    statistic: Callable[..., float], samples: tuple[Array, ...], resample_count: int, rng: np.random.Generator
) -> Estimate:
    """Estimate `statistic(*samples)` with a paired percentile bootstrap interval, widened to include the value."""
    value = float(statistic(*samples))
    if len(samples[0]) < 2:
        return make_exact_estimate(value)
    low, high = stats.bootstrap(
        samples, statistic, n_resamples=resample_count, vectorized=False, paired=True, method="percentile", rng=rng
    ).confidence_interval
    return Estimate(value=value, low=min(low, value), high=max(high, value))


def estimate_mean(values: Array, lower_bound: float = 0) -> Estimate:
    return Estimate.from_standard_error(
        float(np.mean(values)), float(np.std(values) / np.sqrt(max(len(values) - 1, 1))), lower_bound
    )


def make_exact_estimate(value: float) -> Estimate:
    return Estimate(value=value, low=value, high=value)
