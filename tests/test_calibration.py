"""Tests that the default model keeps effect sizes, risk windows and the calendar."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import fit_and_sample, make_cohort

import ehrsatz

COVARIATES = ["age", "smoker", "marker"]


def make_trial(rng, patient_count=500):
    age, smoker = rng.normal(60, 10, patient_count).round(), rng.integers(2, size=patient_count)
    marker = (rng.normal(size=patient_count) + smoker / 2).round(1)
    times = rng.exponential(1000 / np.exp(0.04 * (age - 60) + 0.5 * smoker + 0.3 * marker))
    censoring = rng.uniform(300, 2000, patient_count)
    columns = {"age": age, "smoker": smoker, "marker": marker, "died": (times < censoring) * 1}
    return pl.DataFrame(
        {"patient_id": range(patient_count), **columns, "futime": np.ceil(np.minimum(times, censoring))}
    )


def fit_cox(patients):
    return sm.PHReg(patients["futime"].to_numpy(), patients[COVARIATES].to_numpy(), patients["died"].to_numpy()).fit()


def test_cox_coefficients_match_even_after_little_training(rng):
    real = make_trial(rng)
    expected, actual = fit_cox(real), fit_cox(fit_and_sample(make_cohort(patients=real), 3000, epochs=4)["patients"])
    assert (expected.params / expected.bse).min() > 3
    np.testing.assert_allclose(actual.params / expected.bse, expected.params / expected.bse, atol=0.7)


def test_association_within_visits_matches_even_after_little_training(rng):
    ids = np.repeat(np.arange(600), rng.integers(1, 6, 600))
    severity, days = rng.normal(50, 10, len(ids)).round(), rng.integers(0, 900, len(ids))
    is_admitted = rng.random(len(ids)) < 1 / (1 + np.exp((50 - severity) / 12))
    real = pl.DataFrame({"patient_id": ids, "day": days, "severity": severity, "admitted": is_admitted * 1})
    synthetic = fit_and_sample(make_cohort(patients={"patient_id": range(600)}, visits=real), 2000, epochs=3)["visits"]
    expected, actual = (rows.select(pl.corr("severity", "admitted")).item() for rows in (real, synthetic))
    assert actual == pytest.approx(expected, abs=0.05)


def test_model_file_hides_a_group_below_min_patients(rng):
    """Of the patients with the first flag, 3 or 8 lack the second. The two models store the same joint count."""
    joint_counts = []
    for exception_count in (3, 8):
        first, second = np.arange(400) < 60, (np.arange(400) >= exception_count) & (np.arange(400) < 150)
        cohort = make_cohort(patients={"patient_id": range(400), "first": first, "second": second})
        moments = ehrsatz.fit(cohort, model="independent", seed=0).generator.census.moments
        joint_counts.append(400 * moments.means[moments.tolerances > 0])
    assert joint_counts[0] == pytest.approx([60 - 5.5]) == joint_counts[1]


def test_treatment_follows_its_diagnosis_and_visits_keep_office_hours(rng):
    workdays = [day for day in range(700) if day % 7 < 5]
    rows = []
    for patient_id in range(500):
        for index in rng.choice(len(workdays) - 5, rng.integers(1, 4), replace=False):
            code = rng.choice(["infection", "checkup", "sprain"])
            steps = [(index, code), *[(index + rng.integers(1, 3), "antibiotic")] * bool(code == "infection")]
            for day_index, name in steps:
                delay = timedelta(days=workdays[day_index], minutes=int(rng.integers(32, 68)) * 15)
                rows.append((patient_id, datetime(2020, 1, 6) + delay, str(name)))
    real = pl.DataFrame(rows, ["patient_id", "time", "code"], orient="row").sort("patient_id", "time")
    events = fit_and_sample(make_cohort(events=real))["events"].sort("patient_id", "time")
    assert events["time"].dt.hour().is_between(8, 16).mean() > 0.98
    assert (events["time"].dt.minute() % 15 == 0).mean() > 0.98
    assert (events["time"].dt.weekday() <= 5).mean() > 0.98
    last_infection = pl.when(code="infection").then("time").forward_fill().over("patient_id")
    lags = events.with_columns(lag=pl.col("time") - last_infection).filter(code="antibiotic")["lag"]
    assert len(lags) == pytest.approx(len(real.filter(code="antibiotic")), rel=0.15)
    assert (lags < timedelta(days=5)).fill_null(False).mean() > 0.9
