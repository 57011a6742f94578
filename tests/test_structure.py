"""Test that samples preserve schedules, patients without events, date order, visit links and dtypes."""

from datetime import datetime, timedelta
from decimal import Decimal
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from helpers import fit_and_sample, make_cohort, make_date, round_trip_csv

import ehrsatz
from ehrsatz.simulation import simulate_registry


@pytest.mark.parametrize("schedule", [[0, 30, 90, 180, 365], list(range(0, 700, 7))])
def test_fixed_schedule_is_reproduced_exactly(schedule, rng):
    times = np.tile(schedule, 60)
    visits = {
        "id": np.repeat(np.arange(60), len(schedule)),
        "day": times,
        "weight": rng.normal(70, 9, len(times)).round(),
    }
    synthetic = fit_and_sample(make_cohort(visits=visits), epochs=3)["visits"]
    assert synthetic.group_by("id").agg("day")["day"].to_list() == [schedule] * 60


def test_schedule_is_preserved_with_missed_visits(rng):
    visits = pl.DataFrame({"id": np.repeat(np.arange(200), 5), "day": [0, 30, 90, 180, 365] * 200})
    synthetic = fit_and_sample(make_cohort(visits=visits.filter(rng.random(1000) < 0.7)))["visits"]
    assert set(synthetic["day"]) == {0, 30, 90, 180, 365}
    assert len(synthetic) == pytest.approx(700, rel=0.1)


def test_fraction_of_patients_without_events_is_preserved(rng):
    patient_indices = np.repeat(np.arange(200), 2)
    labs = {"id": patient_indices, "time": rng.integers(0, 99, 400), "value": rng.random(400).round(2)}
    synthetic = fit_and_sample(make_cohort(patients={"id": np.arange(500)}, labs=labs), 2000)
    assert synthetic["labs"]["id"].n_unique() / 2000 == pytest.approx(0.4, abs=0.05)


def test_fraction_of_null_times_is_preserved(rng):
    time = pl.Series(rng.integers(0, 99, 900)).scatter(np.arange(0, 900, 5), None)
    synthetic = fit_and_sample(
        make_cohort(labs={"id": np.repeat(np.arange(300), 3), "time": time, "test": ["hb"] * 900})
    )["labs"]
    assert synthetic["time"].is_null().mean() == pytest.approx(0.2, abs=0.06)


def test_registry_dates_are_consistent():
    synthetic = fit_and_sample(simulate_registry(600), epochs=4)
    patients = synthetic["patients"]
    assert (patients["death_date"].is_not_null() == (patients["died"] == 1)).all()
    assert (patients["death_date"] == patients["last_contact_date"]).all()
    assert (patients["birth_date"] < patients["diagnosis_date"]).all()
    assert patients["last_contact_date"].max().year == 2022
    therapy = synthetic["chemotherapy"].join(patients, on="patient_id")
    assert len(therapy) > 100
    ordered_columns = ["diagnosis_date", "start_date", "end_date", "last_contact_date"]
    assert all((therapy[earlier] <= therapy[later]).all() for earlier, later in pairwise(ordered_columns))


def test_follow_up_in_days_bounds_dated_events(rng):
    diagnosis_days, survival_days = rng.integers(0, 900, 200), rng.integers(10, 700, 200)
    patient_indices = np.repeat(np.arange(200), 3)
    patients = {
        "id": np.arange(200),
        "diagnosis_date": list(map(make_date, diagnosis_days)),
        "survival_days": survival_days,
    }
    visits = {
        "id": patient_indices,
        "date": list(
            map(make_date, diagnosis_days[patient_indices] + rng.integers(0, survival_days[patient_indices] + 1))
        ),
    }
    synthetic = fit_and_sample(make_cohort(patients=patients, visits=visits), epochs=2)
    joined_rows = synthetic["visits"].join(synthetic["patients"], on="id")
    assert (
        (joined_rows["date"] - joined_rows["diagnosis_date"])
        .dt.total_days()
        .is_between(0, joined_rows["survival_days"])
        .all()
    )


@pytest.mark.parametrize(
    ("date_format", "expected_regex"),
    [
        ("%d/%m/%Y", r"\d\d/\d\d/\d{4}"),
        ("%-m/%-d/%Y", r"[1-9]\d?/[1-9]\d?/\d{4}"),
        ("%d-%b-%Y", r"\d\d-[A-Z][a-z]{2}-\d{4}"),
        ("%Y%m%d", r"20\d{6}"),
        ("%Y-%m-01", r"\d{4}-\d\d-01"),
        ("%Y-%m-%dT%H:%M:%SZ", r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ"),
        ("%d.%m.%Y %H:%M", r"\d\d\.\d\d\.\d{4} \d\d:\d\d"),
        ("%Y-%m-%d 00:00:00", r"\d{4}-\d\d-\d\d 00:00:00"),
    ],
)
def test_date_format_is_preserved(tmp_path, rng, date_format, expected_regex):
    timestamps = pl.Series(
        [datetime(2015, 1, 1) + timedelta(seconds=int(seconds)) for seconds in rng.integers(0, 10**8, 300)]
    )
    synthetic = round_trip_csv(
        tmp_path, visits={"id": np.arange(300) // 3, "date": timestamps.dt.to_string(date_format)}
    )
    assert synthetic["visits"]["date"].str.contains(f"^{expected_regex}$").all()
    assert synthetic["visits"]["date"].null_count() == 0


def test_parquet_dtypes_are_preserved(tmp_path, rng):
    timestamps = [datetime(2020, 1, 1) + timedelta(minutes=int(minutes)) for minutes in rng.integers(0, 10**6, 100)]
    patients = pl.DataFrame(
        {
            "person_id": pl.Series(np.arange(100), dtype=pl.Int32),
            "weight": pl.Series(rng.normal(70, 9, 100).round(1), dtype=pl.Float32),
            "pulse": pl.Series([72.0, None, 80.0, 64.0] * 25),
            "cost": pl.Series([Decimal("1.50"), Decimal("2.25")] * 50),
            "smoker": [True, False] * 50,
            "arm": pl.Series(["a", "b"] * 50, dtype=pl.Categorical),
            "enrolled": pl.Series(timestamps, dtype=pl.Datetime("ns"))
            .dt.replace_time_zone("UTC")
            .dt.convert_time_zone("Europe/Oslo"),
            "race_concept_id": pl.Series([8527] * 85 + list(range(9000, 9015)), dtype=pl.UInt16),
            "scans": [[1, 2]] * 100,
        }
    )
    patients.write_parquet(tmp_path / "patients.parquet")
    ehrsatz.fit(ehrsatz.read(tmp_path), model="independent").save(tmp_path / "model.ehrsatz")
    ehrsatz.write(ehrsatz.load(tmp_path / "model.ehrsatz").sample(500, seed=0), tmp_path / "out")
    synthetic = pl.read_parquet(tmp_path / "out" / "patients.parquet")
    assert synthetic.schema == patients.schema
    assert synthetic["weight"].cast(pl.String).str.contains(r"^\d+\.\d$").all()
    assert [set(synthetic[name]) for name in ("pulse", "race_concept_id", "scans")] == [
        {72, 80, 64, None},
        {8527, 0},
        {None},
    ]
    assert set(synthetic["cost"]) == set(patients["cost"])
    assert synthetic["enrolled"].null_count() == 0


def sample_stays(rng, patient_count=150):
    """Return the patient index and the id of each stay, with 1 to 3 stays per patient."""
    patient_indices = np.repeat(np.arange(patient_count), rng.integers(1, 4, patient_count))
    return patient_indices, np.arange(len(patient_indices)) + 5000


def test_child_rows_link_to_their_visit(rng):
    patient_indices, stay_ids = sample_stays(rng)
    is_urgent = rng.random(len(patient_indices)) < 0.5
    admission_dates = list(map(make_date, rng.permutation(3000)[: len(patient_indices)]))
    admissions = {
        "subject_id": patient_indices,
        "hadm_id": stay_ids,
        "admitted": admission_dates,
        "type": np.where(is_urgent, "urgent", "planned"),
    }
    diagnoses = {
        "hadm_id": stay_ids.repeat(2),
        "seq_num": [1, 2] * len(patient_indices),
        "icd_code": np.where(is_urgent, "I21", "M16").repeat(2),
    }
    synthetic = fit_and_sample(
        make_cohort(patients={"subject_id": np.arange(150)}, admissions=admissions, diagnoses=diagnoses)
    )
    joined_rows = synthetic["diagnoses"].join(synthetic["admissions"], on="hadm_id")
    assert synthetic["admissions"]["hadm_id"].is_unique().all()
    assert len(joined_rows) == len(synthetic["diagnoses"]) > 400
    assert ((joined_rows["type"] == "urgent") == (joined_rows["icd_code"] == "I21")).mean() > 0.97
    assert (joined_rows["seq_num"] <= 2).mean() > 0.97


def test_visit_relative_times_are_preserved(rng):
    patient_indices, stay_ids = sample_stays(rng)
    vitals = {
        "stay_id": stay_ids.repeat(4),
        "hour": [0, 2, 4, 6] * len(patient_indices),
        "pulse": rng.integers(50, 120, 4 * len(patient_indices)),
    }
    synthetic = fit_and_sample(
        make_cohort(
            stays={"stay_id": stay_ids, "patient_id": patient_indices, "unit": ["icu"] * len(patient_indices)},
            vitals=vitals,
        )
    )
    assert synthetic["stays"]["patient_id"].n_unique() == 150
    assert synthetic["vitals"]["stay_id"].is_in(synthetic["stays"]["stay_id"].implode()).all()
    assert synthetic["vitals"]["hour"].is_in([0, 2, 4, 6]).mean() > 0.95
