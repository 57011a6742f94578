"""Test that the privacy hypothesis tests have their nominal level on independent data, and detect copies."""

import json
import random
from itertools import combinations

import numpy as np
import polars as pl
import pytest
from helpers import make_cohort, write_csv_tables

import ehrsatz
from ehrsatz.core.results import ALPHA_FAIL, ALPHA_WARN, MetricResult, Thresholds
from ehrsatz.evaluation import metrics
from ehrsatz.evaluation.privacy import significance
from ehrsatz.evaluation.privacy.attacks import compute_true_positive_rate
from ehrsatz.evaluation.runner import run_metrics

FIGURE_KEYS = {"key", "title", "better", "synthetic", "real", "overall", "limits", "verdict", "trouble"}


def draw_patients(seed, patient_count, column_count):
    """Return the training, synthetic and holdout patient tables, with independent standard normal columns."""
    rng = np.random.default_rng(seed)
    return [
        pl.DataFrame(rng.normal(size=(row_count, column_count)).round(3)).with_row_index("id", 10_000 * index)
        for index, row_count in enumerate([patient_count * 4 // 5, patient_count, patient_count // 5])
    ]


def assess_privacy(patient_tables):
    cohorts = (make_cohort(patients=table) for table in patient_tables)
    return run_metrics(*cohorts, min_patients=11, full=False, seed=0, only=["copies", "membership", "attributes"])


@pytest.mark.parametrize("seed", [35, 80, 84])
def test_dependent_summaries_of_a_short_series_are_not_separate_coincidences(seed, tmp_path):
    patients = {"id": range(1, 61), "result": ["a", "b"] * 30, "weight": np.arange(60) + 60.5}
    cohort = make_cohort(Patients=patients, Labs={"id": np.arange(60) // 2 + 1, "value": range(60)})
    assert ehrsatz.synthesize(cohort, tmp_path / "out", model="independent", seed=seed, report=False).report is None


@pytest.mark.slow
def test_three_independent_columns_are_not_withheld(tmp_path):
    rng = random.Random(0)
    rows = [(index + 1, rng.randint(30, 85), rng.choice("FM"), rng.randint(50, 110)) for index in range(600)]
    patients = pl.DataFrame(rows, ["patient_id", "age", "sex", "weight"], orient="row")
    cohort = ehrsatz.read(write_csv_tables(tmp_path / "input", patients=patients))
    assert ehrsatz.synthesize(cohort, tmp_path / "output", seed=1).report.verdicts["privacy"] != "fail"
    assert (tmp_path / "output" / "patients.csv").exists()


# Each seed is an extreme draw for one metric: a z-test, or the isolation rule without a p-value, rejects it.
@pytest.mark.parametrize(
    ("seed", "patient_count", "metric_key"),
    [
        (58, 600, "member_tpr"),
        (350, 600, "near_copies"),
        (5, 80, "near_copies"),
        (26, 80, "unusual_auc"),
        (57, 80, "member_auc"),
    ],
)
def test_extreme_draw_of_independent_columns_does_not_fail(seed, patient_count, metric_key):
    assert assess_privacy(draw_patients(seed, patient_count, 3)).figures[metric_key].verdict != "fail"


@pytest.mark.parametrize(("copy_count", "noise_scale"), [(1, 0), (5, 0.05)])
def test_few_copies_of_outliers_fail(rng, copy_count, noise_scale):
    train, synthetic, holdout = draw_patients(0, 200, 8)
    values = train.drop("id").to_numpy()
    outliers = values[np.linalg.norm(values, axis=1).argsort()[-copy_count:]]
    copies = pl.DataFrame(rng.normal(outliers, noise_scale).round(3), orient="row").with_row_index("id")
    assert assess_privacy([train, synthetic, holdout]).verdicts["privacy"] != "fail"
    assert assess_privacy([train, pl.concat([synthetic, copies]), holdout]).figures["near_copies"].verdict == "fail"


def test_p_values_add_no_keys_to_the_report():
    results = json.loads(assess_privacy(draw_patients(0, 200, 3)).model_dump_json())
    assert {frozenset(figure) for section in results["sections"] for figure in section["figures"]} == {
        frozenset(FIGURE_KEYS)
    }


@pytest.mark.parametrize("threshold_rank", [1, 2, 3])
def test_exceedance_p_value_equals_enumeration(threshold_rank):
    scores = np.arange(12)
    exceedance_counts = np.array(
        [
            np.sum(np.delete(scores, non_member_scores) > non_member_scores[-threshold_rank])
            for non_member_scores in combinations(scores, 4)
        ]
    )
    p_values = [significance.compute_exceedance_p_value(count, 8, 4, threshold_rank) for count in range(9)]
    assert p_values == pytest.approx([np.mean(exceedance_counts >= count) for count in range(9)])


@pytest.mark.parametrize("distinct_score_count", [20, 10**9])
def test_true_positive_test_has_nominal_level(rng, distinct_score_count):
    scores = rng.integers(distinct_score_count, size=(1000, 600))
    p_values = np.array([compute_true_positive_rate(row[:480], row[480:]).p_value for row in scores])
    assert np.mean(p_values < 0.05) < 0.065


def test_null_true_positive_rate_equals_the_mean_of_an_uninformative_attack(rng):
    rates = [compute_true_positive_rate(row[:480], row[480:]) for row in rng.random((1000, 600))]
    assert np.mean([rate.observed.value for rate in rates]) == pytest.approx(rates[0].null.value, rel=0.1)


def test_rank_sum_test_needs_more_than_two_lowest_non_members():
    assert significance.compute_rank_sum_p_value(np.arange(2, 12), np.arange(2)) > ALPHA_WARN
    assert significance.compute_rank_sum_p_value(np.arange(10, 30), np.arange(10)) < ALPHA_FAIL
    assert significance.compute_rank_sum_p_value(np.ones(10), np.ones(5)) == 1


@pytest.mark.parametrize(("member_true_count", "non_member_true_count"), [(0, 0), (20, 5), (22, 1), (40, 0)])
def test_permutation_test_agrees_with_fisher_on_flags(rng, member_true_count, non_member_true_count):
    flags = np.arange(40) < member_true_count, np.arange(10) < non_member_true_count
    expected = significance.compute_fisher_p_value(*flags)
    assert significance.compute_permutation_p_value(*flags, rng) == pytest.approx(expected, rel=0.3, abs=2e-4)


@pytest.mark.parametrize(
    ("match_probabilities", "expected"), [([], 0), ([1e-5], 0), ([1e-7], 1), ([1e-5] * 3, 3), ([1e-2, 1e-7], 1)]
)
def test_significant_match_count(match_probabilities, expected):
    assert significance.count_significant_matches(np.array(match_probabilities), 1000, ALPHA_FAIL) == expected


@pytest.mark.parametrize(
    ("shortfall", "p_value", "expected"),
    [(0.2, 1e-4, "fail"), (0.2, 1e-3, "warn"), (0.2, 0.02, "inconclusive"), (0.07, 1e-4, "warn"), (0.01, 1e-4, "pass")],
)
def test_verdict_needs_both_shortfall_and_p_value(shortfall, p_value, expected):
    figure = MetricResult(
        key="key",
        title="",
        better="lower",
        synthetic=metrics.make_exact_estimate(shortfall),
        real=metrics.make_exact_estimate(0),
    )
    assert figure.apply_thresholds(Thresholds(0.05, 0.1), "", p_value).verdict == expected
