"""Tests of the evaluation metrics against SciPy, scikit-learn, scikit-survival and known values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score

from ehrsatz.evaluation import metrics, regression
from ehrsatz.evaluation.privacy.neighbor_index import NeighborIndex
from ehrsatz.evaluation.utility.codes import predict_codes
from ehrsatz.evaluation.utility.survival import compute_survival_scores

seeds = st.integers(0, 10**6)


def test_hellinger_matches_known_values():
    assert metrics.compute_hellinger_distance(np.array([1, 3]), np.array([2, 6])) == pytest.approx(0, abs=1e-7)
    assert metrics.compute_hellinger_distance(np.array([1, 0]), np.array([0, 5])) == 1
    assert metrics.compute_hellinger_distance(np.array([1, 1]), np.array([1, 0])) == pytest.approx(
        (1 - 0.5**0.5) ** 0.5
    )


@given(seeds)
def test_kolmogorov_smirnov_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    first_sample, second_sample = rng.poisson(rng.random(9), (120, 9)), rng.poisson(rng.random(9), (80, 9))
    first_sample[:, 0] = second_sample[:, 0] = second_sample[:, 1] = 0
    expected, matrices = (
        stats.ks_2samp(first_sample, second_sample, method="asymp"),
        (sparse.csr_array(first_sample), sparse.csr_array(second_sample)),
    )
    assert metrics.compute_ks_statistics(*matrices) == pytest.approx(expected.statistic)
    assert metrics.compute_ks_pass_rate(*matrices) == np.mean(expected.pvalue > 0.05)


@given(seeds)
def test_auc_f1_correlation_and_proportion_match_sklearn_and_scipy(seed):
    rng = np.random.default_rng(seed)
    labels, scores = rng.permutation(60) < 20, rng.integers(0, 6, 60)
    assert metrics.estimate_auc(scores[labels], scores[~labels]).value == pytest.approx(roc_auc_score(labels, scores))
    assert metrics.compute_f1(labels, scores > 3) == pytest.approx(f1_score(labels, scores > 3))
    assert metrics.compute_correlation(labels * 1.0, scores) == pytest.approx(stats.pearsonr(labels * 1.0, scores)[0])
    proportion, expected_interval = (
        metrics.estimate_proportion(scores > 3),
        stats.binomtest(int((scores > 3).sum()), 60).proportion_ci(method="wilson"),
    )
    assert (proportion.low, proportion.high) == pytest.approx(tuple(expected_interval), abs=1e-4)


def test_auc_confidence_interval_has_nominal_coverage(rng):
    true_auc = stats.norm.cdf(1 / 2**0.5)
    estimates = [metrics.estimate_auc(rng.normal(1, 1, 80), rng.normal(0, 1, 200)) for _ in range(400)]
    assert np.mean([estimate.low <= true_auc <= estimate.high for estimate in estimates]) == pytest.approx(
        0.95, abs=0.03
    )


def test_association_rules_are_directional():
    presence_matrix = sparse.csr_array(np.array([[1, 1, 0]] * 2 + [[0, 1, 0]] * 7 + [[1, 1, 1]]))
    assert metrics.find_association_rules(presence_matrix, 0.2, 0.5) == {(0, 1)}


def test_scaled_propensity_mse_ranges_from_zero_to_one():
    assert [
        metrics.compute_scaled_propensity_mse(np.array(propensities)) for propensities in ([0.5, 0.5], [0, 1.0])
    ] == [0, 1]


def test_linear_and_logistic_regression_match_scipy_and_sklearn(rng):
    x = rng.normal(size=(500, 3))
    y = x @ [1, 0, -0.5] + rng.normal(size=500)
    linear_fit, expected = regression.fit_linear(x[:, :1], y), stats.linregress(x[:, 0], y)
    assert (linear_fit.coefficients[0], linear_fit.standard_errors[0]) == pytest.approx(
        (expected.slope, expected.stderr)
    )
    expected_coefficients = LogisticRegression(C=1e9, tol=1e-10).fit(x, y > 0).coef_[0]
    assert regression.fit_logistic(x, y > 0).coefficients == pytest.approx(expected_coefficients, abs=1e-3)
    exposure, outcome = (
        np.repeat([1.0, 1, 0, 0], contingency_counts := [30, 70, 10, 90]),
        np.repeat([1, 0, 1, 0], contingency_counts),
    )
    assert regression.fit_logistic(exposure[:, None], outcome).standard_errors[0] == pytest.approx(
        np.sqrt((1 / np.array(contingency_counts)).sum()), rel=1e-3
    )


@pytest.fixture
def survival_data(rng):
    x = rng.normal(size=(400, 2))
    death_time, censoring_time = np.ceil(rng.exponential(8 * np.exp(-x @ [0.7, 0]))), np.ceil(rng.exponential(15, 400))
    return x, np.minimum(death_time, censoring_time), death_time <= censoring_time


def test_cox_and_kaplan_meier_match_sksurv_and_scipy(survival_data):
    x, time, event = survival_data
    cox = pytest.importorskip("sksurv.linear_model").CoxPHSurvivalAnalysis(ties="efron")
    expected = cox.fit(x, pytest.importorskip("sksurv.util").Surv.from_arrays(event, time)).coef_
    assert regression.fit_cox(x, time, event).coefficients == pytest.approx(expected, abs=1e-4)
    expected_curve, evaluation_times = (
        stats.ecdf(stats.CensoredData.right_censored(time, ~event)).sf,
        np.array([1.5, 4.5, 20.5]),
    )
    assert regression.estimate_survival(time, event, evaluation_times) == pytest.approx(
        expected_curve.evaluate(evaluation_times)
    )


def test_cox_standard_errors_match_bootstrap(survival_data, rng):
    bootstrap_coefficients = [
        regression.fit_cox(*(array[indices] for array in survival_data)).coefficients
        for indices in rng.integers(400, size=(300, 400))
    ]
    assert regression.fit_cox(*survival_data).standard_errors == pytest.approx(
        np.std(bootstrap_coefficients, axis=0), rel=0.2
    )


def test_survival_scores_for_perfect_and_constant_predictions(survival_data):
    _, time, _ = survival_data
    outcomes = pytest.importorskip("sksurv.util").Surv.from_arrays(time < 10, time.clip(max=10))
    assert compute_survival_scores(outcomes, outcomes, 1.0 * (np.arange(10) < time[:, None])) == pytest.approx(
        (1, 0, 0)
    )
    assert compute_survival_scores(outcomes, outcomes, np.full((400, 10), 0.5)) == pytest.approx((0.5, 0.25, 0.25))


def test_interval_overlap_for_identical_shifted_and_disjoint_intervals():
    reference_fit = regression.RegressionFit(np.zeros(3), np.ones(3))
    assert regression.compute_interval_overlap(
        reference_fit, regression.RegressionFit(np.array([0, 1.96, 9]), np.ones(3))
    ) == pytest.approx([1, 0.5, 0])


def test_sparse_logistic_regression_f1_matches_dense(rng):
    latent_factors = rng.random((900, 3)) < 0.3
    counts = rng.poisson(0.05 + 1.5 * np.repeat(latent_factors, 3, axis=1))
    expected = [
        f1_score(
            counts[600:, j] > 0,
            LogisticRegression()
            .fit(np.delete(counts[:600], j, 1), counts[:600, j] > 0)
            .predict(np.delete(counts[600:], j, 1)),
        )
        for j in range(9)
    ]
    actual = predict_codes("logistic", sparse.csr_array(counts[:600]), sparse.csr_array(counts[600:]), np.arange(9))[0]
    assert actual == pytest.approx(expected)
    assert min(expected) > 0.4


@given(seeds)
def test_nearest_neighbors_match_brute_force_search(seed):
    rng = np.random.default_rng(seed)
    dense, codes = (
        rng.normal(size=(50, seed % 3)).astype(np.float32),
        (rng.poisson(0.5, (50, 9)) * rng.random(9)).astype(np.float32),
    )
    distances = cdist(*[np.hstack([dense, codes])] * 2) + np.diag([np.inf] * 50)
    actual = NeighborIndex(dense, sparse.csr_array(codes)).find_nearest(np.arange(30), np.arange(20, 50))[0]
    assert actual == pytest.approx(np.sort(distances[:30, 20:])[:, :2], abs=1e-3)
