"""Regression tests for bugs reported against other generators, each with a minimal reproducing input."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import (
    fit_and_sample,
    make_cohort,
    make_date,
    read_csv_as_strings,
    round_trip_csv,
    run_cli,
    write_csv_tables,
)

import ehrsatz


def test_code_strings_round_trip_verbatim(tmp_path):
    codes = ["0389", "389", "038.9", "250.00", "250.0", "NA"]
    synthetic = round_trip_csv(tmp_path, model="autoregressive", diagnoses={"id": np.arange(180), "code": codes * 30})
    assert set(synthetic["diagnoses"]["code"]) == set(codes)


def test_row_counts_are_preserved_after_loading_in_new_process(tmp_path):
    patient_indices = np.repeat(np.arange(150), np.tile([0, 3, 50], 50))
    input_directory = write_csv_tables(
        tmp_path / "real",
        patients={"id": np.arange(150)},
        diagnoses={"id": patient_indices, "code": ["I10"] * len(patient_indices)},
    )
    ehrsatz.fit(ehrsatz.read(input_directory), seed=0).save(tmp_path / "model")
    assert run_cli("sample", tmp_path / "model", "-o", tmp_path / "out", "--seed", 0).returncode == 0
    row_counts = read_csv_as_strings(tmp_path / "out", "diagnoses")["id"].value_counts()["count"]
    assert row_counts.max() == 50
    assert row_counts.is_in([3, 50]).mean() > 0.6


def test_female_only_code_is_never_sampled_for_males(rng):
    sex = rng.choice(["F", "M"], 600)
    code = np.where((sex == "F") & (rng.random(600) < 0.3), "O80", rng.choice(["I10", "E11"], 600))
    patients = {"id": np.arange(600), "age": rng.integers(18, 50, 600), "sex": sex}
    synthetic = fit_and_sample(make_cohort(patients=patients, diagnoses={"id": np.arange(600), "code": code}), 5000)
    patients_with_code = synthetic["diagnoses"].filter(code="O80").join(synthetic["patients"], on="id")
    assert len(patients_with_code) > 300
    assert set(patients_with_code["sex"]) == {"F"}


def test_numeric_precision_is_preserved(tmp_path, rng):
    pulse = pl.Series(rng.integers(50, 120, 300)).scatter(np.arange(0, 300, 4), None)
    dose = [f"{value:.2f}" for value in rng.uniform(1, 9, 300)]
    patients = {"id": np.arange(300), "pulse": pulse, "temperature": rng.normal(37, 0.6, 300).round(1), "dose": dose}
    synthetic = round_trip_csv(tmp_path, patients=patients)["patients"]
    assert synthetic["pulse"].drop_nulls().str.contains(r"^\d+$").all()
    assert 0.15 < synthetic["pulse"].is_null().mean() < 0.35
    assert synthetic["temperature"].str.contains(r"^\d\d\.\d$").all()
    assert synthetic["dose"].str.contains(r"^\d\.\d\d$").all()


@pytest.mark.parametrize("model", ["autoregressive", "independent"])
def test_null_and_constant_columns_are_preserved(tmp_path, model):
    patients = {
        "id": np.arange(100),
        "blank": [None] * 100,
        "arm": ["A"] * 100,
        "dose": [5] * 100,
        "flag": ["x", None] * 50,
    }
    synthetic = round_trip_csv(tmp_path, model=model, patients=patients)["patients"]
    assert [set(synthetic[column]) for column in synthetic.columns[1:]] == [{None}, {"A"}, {"5"}, {"x", None}]


def test_declared_sentinel_is_parsed_as_null(tmp_path):
    schema = {"tables": {"patients": {"columns": {"pressure": {"missing": [-1]}}}}}
    synthetic = round_trip_csv(tmp_path, schema, patients={"id": np.arange(150), "pressure": [75, 80, -1] * 50})
    assert set(synthetic["patients"]["pressure"]) == {"75", "80", "-1"}
    assert ehrsatz.read(tmp_path / "real", schema)["patients"]["pressure"].null_count() == 50


def test_shuffled_stays_are_sampled_in_chronological_order(rng):
    patient_indices, admission_days = np.repeat(np.arange(200), 3), rng.integers(0, 1000, 600)
    stays = {
        "id": patient_indices,
        "discharge_date": [make_date(day_offset) for day_offset in admission_days + rng.integers(0, 15, 600)],
        "admission_date": [make_date(day_offset) for day_offset in admission_days],
    }
    synthetic = fit_and_sample(make_cohort(stays=pl.DataFrame(stays).sample(fraction=1, shuffle=True, seed=0)))["stays"]
    assert (synthetic["discharge_date"] - synthetic["admission_date"]).dt.total_days().is_between(0, 14).all()
    assert synthetic.equals(synthetic.sort("id", "admission_date", maintain_order=True))


def test_sample_is_independent_of_pandas_index(rng):
    frame = pd.DataFrame({"id": np.arange(80), "age": rng.integers(20, 90, 80), "sex": rng.choice(["F", "M"], 80)})
    frames = [frame, frame.set_axis(rng.permutation(80) + 500), frame.set_axis([7] * 80), frame.set_index("id")]
    outputs = [
        fit_and_sample(ehrsatz.Cohort.from_frames(patients=patients), epochs=2)["patients"] for patients in frames
    ]
    assert all(output.equals(outputs[0]) for output in outputs)


def test_event_order_and_delay_are_preserved_across_tables(rng):
    diagnosis_days = rng.integers(0, 700, 400)
    tables = {
        "drugs": {
            "id": np.arange(400),
            "date": list(map(make_date, diagnosis_days + rng.integers(1, 4, 400))),
            "drug": ["statin"] * 400,
        },
        "diagnoses": {"id": np.arange(400), "date": list(map(make_date, diagnosis_days)), "code": ["I21"] * 400},
    }
    synthetic = fit_and_sample(make_cohort(patients={"id": np.arange(400)}, **tables))
    joined = synthetic["drugs"].join(synthetic["diagnoses"], on="id")
    assert len(joined) > 390
    assert (joined["date"] - joined["date_right"]).dt.total_days().is_between(1, 3).all()


def test_informative_missingness_is_preserved(rng):
    died = rng.random(1000) < 0.3
    lactate = np.where(rng.random(1000) < np.where(died, 0.9, 0.1), rng.uniform(1, 8, 1000).round(1), np.nan)
    synthetic = fit_and_sample(make_cohort(patients={"id": np.arange(1000), "lactate": lactate, "died": died}), 4000)[
        "patients"
    ]
    non_null_fractions = dict(synthetic.group_by("died").agg(pl.col("lactate").is_not_null().mean()).iter_rows())
    assert non_null_fractions[True] > 0.8
    assert non_null_fractions[False] < 0.17


def test_single_event_file_round_trips(tmp_path, rng):
    patient_indices = np.repeat(np.arange(100), rng.integers(1, 6, 100))
    events = {
        "patient": patient_indices,
        "date": list(map(make_date, rng.integers(0, 700, len(patient_indices)))),
        "code": rng.choice(["I10", "E11"], len(patient_indices)),
    }
    write_csv_tables(tmp_path, events=events)
    ehrsatz.write(fit_and_sample(ehrsatz.read(tmp_path / "events.csv")), tmp_path / "out")
    synthetic = read_csv_as_strings(tmp_path / "out", "events")
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["ehrsatz.json", "events.csv"]
    assert synthetic.columns == ["patient", "date", "code"]
    assert synthetic["patient"].n_unique() == 100
    assert "2020-01-01" <= synthetic["date"].min() <= synthetic["date"].max() <= str(make_date(700))


def test_dropped_row_counts_are_logged(caplog):
    patient_indices = np.concatenate([np.repeat(np.arange(100), 2), [555], np.zeros(498, int)])
    visits = {"id": patient_indices, "time": np.concatenate([[1, 2] * 100, [5000], np.arange(3, 501)])}
    patients = {"id": np.arange(100), "futime": np.append(499, np.arange(600, 699))}
    fit_and_sample(make_cohort(patients=patients, visits=visits), model="independent")
    assert "1 row whose patient is unknown" in caplog.text
    assert "1 row dated after the end of follow-up" in caplog.text
    assert "399 rows of 1 patient with over 100 rows" in caplog.text


def measure_peak_memory(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_high_cardinality_codes_are_not_densified(rng):
    codes = (rng.random(200_000) ** 4 * 70_000).astype(int) + 100_000
    cohort = make_cohort(events={"id": np.repeat(np.arange(20_000), 10), "code": codes.astype(str)})
    synthetic, peak_bytes = measure_peak_memory(lambda: fit_and_sample(cohort, 500, epochs=1))
    assert len(synthetic["events"]) == pytest.approx(5000, rel=0.05)
    assert peak_bytes < 20_000 * len(set(codes)) / 2  # under 0.5 bytes per (patient, code) pair


def test_long_record_does_not_pad_other_records(rng):
    patient_indices = np.append(np.repeat(np.arange(1000), 5), np.full(50_000, 1000))
    events = {
        "id": patient_indices,
        "time": rng.integers(0, 100_000, len(patient_indices)),
        "code": rng.choice(["A", "B"], len(patient_indices)),
    }
    synthetic, peak_bytes = measure_peak_memory(lambda: fit_and_sample(make_cohort(events=events), epochs=2))
    assert synthetic["events"]["id"].value_counts()["count"].max() == 5
    assert peak_bytes < 1001 * 50_000 * 4
