"""Tests that the default model preserves derived values, exclusions, periodicity and long-range dependencies."""

import numpy as np
import polars as pl
import pytest
from helpers import fit_and_sample, make_cohort
from scipy.special import expit

PATIENT_COUNT = 1000
PREGNANCY_CODES = [str(code) for code in range(640, 660)]


@pytest.fixture(scope="module")
def real():
    rng, patient_indices = np.random.default_rng(0), np.arange(PATIENT_COUNT)
    is_female, in_rare_group, is_exposed = (
        patient_indices % 5 > 0,
        patient_indices % 25 == 1,
        rng.random(PATIENT_COUNT) < 0.3,
    )
    height, weight = rng.normal(170, 9, PATIENT_COUNT).round(), rng.normal(75, 12, PATIENT_COUNT).round(1)
    subscores = {name: rng.integers(1, 6, PATIENT_COUNT) for name in ("eyes", "verbal", "motor")}
    patients = {
        "id": patient_indices,
        "sex": np.where(is_female, "F", "M"),
        "group": np.where(in_rare_group, "rare", "usual"),
        "height": height,
        "weight": weight,
        "bmi": (1e4 * weight / height**2).round(1),
        **subscores,
        "total": sum(subscores.values()),
        "died": (rng.random(PATIENT_COUNT) < np.where(in_rare_group, 0.85, 0.1)).astype(int),
    }
    hdl = pl.DataFrame(
        {"id": patient_indices.repeat(2), "time": rng.integers(100, 3000, 2 * PATIENT_COUNT), "test": "hdl"}
    )
    hdl = hdl.unique(["id", "time"], maintain_order=True)
    hdl = hdl.with_columns(value=rng.normal(50, 12, len(hdl)).round(1))
    fibrosis_patients = patient_indices[rng.random(PATIENT_COUNT) < np.where(is_exposed, 0.8, 0.05)]
    events = [
        pl.DataFrame({"id": event_patients, "time": rng.integers(*day_range, len(event_patients)), "event": event})
        for event_patients, day_range, event in (
            (patient_indices[is_exposed], (0, 90), "radiation"),
            (fibrosis_patients, (3100, 3600), "fibrosis"),
        )
    ]
    # Each code alone is too rare to infer that it is forbidden for male patients.
    pregnant_patients = rng.permutation(patient_indices[is_female])[: 12 * len(PREGNANCY_CODES)]
    codes = {
        "id": [*patient_indices, *pregnant_patients],
        "code": [*rng.choice(["401", "786"], PATIENT_COUNT), *PREGNANCY_CODES * 12],
    }
    labs = pl.concat([hdl, hdl.with_columns(test=pl.lit("chol"))])
    return make_cohort(patients=patients, labs=labs, history=pl.concat(events), diagnoses=codes)


@pytest.fixture(scope="module")
def synthetic(real):
    return fit_and_sample(real, 4 * PATIENT_COUNT, epochs=10)


def test_derived_columns_satisfy_their_formulas(synthetic):
    patients = synthetic["patients"]
    assert (patients["total"] == patients["eyes"] + patients["verbal"] + patients["motor"]).all()
    assert ((patients["bmi"] - 1e4 * patients["weight"] / patients["height"] ** 2).abs() < 0.051).all()


def test_duplicated_lab_values_remain_equal(synthetic):
    hdl, chol = (synthetic["labs"].filter(test=name) for name in ("hdl", "chol"))
    joined = hdl.join(chol, on=["id", "time"])
    assert len(joined) > 0.98 * len(hdl)
    assert (joined["value"] == joined["value_right"]).mean() > 0.99


def test_rare_sex_specific_codes_preserve_exclusion_and_prevalence(synthetic):
    pregnancy_rows = (
        synthetic["diagnoses"].filter(pl.col("code").is_in(PREGNANCY_CODES)).join(synthetic["patients"], on="id")
    )
    assert set(pregnancy_rows["sex"]) == {"F"}
    assert len(pregnancy_rows) == pytest.approx(4 * 12 * len(PREGNANCY_CODES), rel=0.15)
    assert set(pregnancy_rows["code"]) == set(PREGNANCY_CODES)


def test_long_range_event_dependency_is_preserved(synthetic):
    is_exposed, has_fibrosis = (
        synthetic["patients"]["id"].is_in(synthetic["history"].filter(event=event)["id"].implode())
        for event in ("radiation", "fibrosis")
    )
    assert has_fibrosis.filter(is_exposed).mean() > 0.65
    assert has_fibrosis.filter(~is_exposed).mean() < 0.12


def test_small_subgroup_outcome_rate_is_preserved(real, synthetic):
    expected, actual = (cohort["patients"].filter(group="rare")["died"].mean() for cohort in (real, synthetic))
    assert actual == pytest.approx(expected, abs=0.15)


def test_long_series_preserve_periodicity_and_outcome_correlation():
    rng, patient_count, hour_count = np.random.default_rng(0), 300, 100
    baseline, minute_offset = rng.normal(0, 1, patient_count), rng.integers(0, 60, patient_count)
    patient_indices, time = (
        np.arange(patient_count).repeat(hour_count),
        (minute_offset[:, None] + 60 * np.arange(hour_count)).ravel(),
    )
    pulse = pl.DataFrame({"id": patient_indices, "time": time, "test": "pulse"})
    pulse = pulse.with_columns(
        value=(80 + 10 * baseline[patient_indices] + rng.normal(0, 10, len(patient_indices))).round()
    )
    oxygen = pulse.filter(rng.random(len(patient_indices)) < 0.1)
    oxygen = oxygen.with_columns(pl.col("time") + rng.integers(1, 60, len(oxygen)), test=pl.lit("oxygen"))
    patients = {"id": np.arange(patient_count), "died": (rng.random(patient_count) < expit(3 * baseline)).astype(int)}
    synthetic = fit_and_sample(make_cohort(patients=patients, series=pl.concat([pulse, oxygen])), epochs=3)
    phase = pl.col("time") % 60
    patient_statistics = (
        synthetic["series"]
        .filter(test="pulse")
        .group_by("id")
        .agg(steady=(phase == phase.mode().first()).mean(), level=pl.mean("value"))
    )
    assert patient_statistics["steady"].median() > 0.9
    assert patient_statistics.join(synthetic["patients"], on="id").select(pl.corr("level", "died")).item() > 0.5


def test_required_table_and_joint_row_counts_are_preserved():
    rng, patient_count = np.random.default_rng(0), 1500
    uses_short_form = rng.random(patient_count) < 0.4  # always at its limit of 3 diagnoses and 2 procedures
    counts = {
        "diagnoses": np.where(uses_short_form, 3, rng.choice([1, 2, 4, 5], patient_count)),
        "procedures": np.where(uses_short_form, 2, rng.choice([0, 1, 3], patient_count)),
    }
    tables = {
        name: pl.DataFrame(
            {"id": np.arange(patient_count).repeat(row_counts), "code": rng.choice(PREGNANCY_CODES, row_counts.sum())}
        )
        for name, row_counts in counts.items()
    }
    ranked_tables = {
        name: rows.with_columns(seq=pl.int_range(pl.len()).over("id") + 1) for name, rows in tables.items()
    }
    synthetic = fit_and_sample(make_cohort(**ranked_tables), 5000)
    diagnosis_counts, procedure_counts = (synthetic[name].group_by("id").len(name) for name in counts)
    joint_counts = diagnosis_counts.join(procedure_counts, on="id", how="full").fill_null(0)
    assert (len(diagnosis_counts), len(joint_counts)) == (5000, 5000)
    assert (joint_counts.filter(diagnoses=3)["procedures"] == 2).mean() > 0.85


def test_zero_readings_co_occur_across_columns():
    rng, row_count = np.random.default_rng(0), 9000
    is_valid, systolic = rng.random(row_count) > 0.012, rng.normal(120, 20, row_count).round()
    diastolic = (systolic / 2 + rng.normal(10, 8, row_count)).round()
    readings = {"id": np.arange(row_count) // 3, "systolic": systolic * is_valid, "diastolic": diastolic * is_valid}
    synthetic = fit_and_sample(make_cohort(readings=readings | {"time": np.arange(row_count) % 3}), 10_000)["readings"]
    assert (synthetic.filter(systolic=0)["diastolic"] == 0).mean() > 0.8
