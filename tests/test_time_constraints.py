"""Tests of the constraints on rows within visits and records, under the `independent` model."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from helpers import fit_and_sample, make_cohort

import ehrsatz
from ehrsatz.pipeline.inspection import list_constraints

START = datetime(2020, 1, 6)


def make_stay_tables():
    """Return stays of several days. Each has moves from "in" to "out", which comes within an hour of the discharge."""
    rng, stays, moves = np.random.default_rng(0), [], []
    for stay_id in range(450):
        patient_id, admitted = stay_id // 3, START + timedelta(days=stay_id % 3 * 90 + rng.random() * 60)
        admitted = admitted.replace(second=0, microsecond=0)
        discharged = (admitted + timedelta(days=int(rng.integers(2, 15)))).replace(hour=int(rng.integers(10, 17)))
        stays.append((patient_id, stay_id + 5000, admitted, discharged))
        minutes = (discharged - admitted) // timedelta(minutes=1)
        offsets = [0, *sorted(rng.integers(1, minutes - 60, rng.integers(3))), minutes + rng.integers(-50, 50)]
        steps = ["in", *["move"] * (len(offsets) - 2), "out"]
        for offset, step in zip(offsets, steps, strict=True):
            moves.append((patient_id, stay_id + 5000, admitted + timedelta(minutes=int(offset)), step))
    return {
        "patients": {"patient_id": range(150), "sex": rng.choice(["F", "M"], 150)},
        "admissions": pl.DataFrame(stays, ["patient_id", "visit_id", "admittime", "dischtime"], orient="row"),
        "moves": pl.DataFrame(moves, ["patient_id", "visit_id", "time", "step"], orient="row"),
    }


@pytest.fixture(scope="module")
def synthetic_stays():
    return fit_and_sample(make_cohort(**make_stay_tables()), 400, model="independent")


def test_last_row_stays_within_its_margin_of_the_discharge(synthetic_stays):
    moves = synthetic_stays["moves"].join(synthetic_stays["admissions"], on="visit_id").filter(step="out")
    assert len(moves) > 400
    assert (moves["time"] - moves["dischtime"]).abs().max() <= timedelta(hours=1)


def test_every_visit_has_its_sequence_of_rows(synthetic_stays):
    moves, admissions = synthetic_stays["moves"], synthetic_stays["admissions"]
    steps = moves.sort("time", maintain_order=True).group_by("visit_id").agg(pl.col("step").str.join(" "))["step"]
    assert steps.str.contains("^in (move )*out$").all()
    assert len(steps) == len(admissions.join(moves, on="patient_id", how="semi"))


def test_discharges_keep_their_time_of_day(synthetic_stays):
    assert synthetic_stays["admissions"]["dischtime"].dt.hour().is_between(10, 16).mean() > 0.85


def make_event_records(rng):
    """Build records that start with a birth. Half of them end with a death."""
    rows = []
    for patient_id in range(120):
        days = np.sort(rng.choice(np.arange(1, 3000), 15, replace=False))
        codes = ["born", *(f"test{code}" for code in rng.integers(40, size=14)), "died" if patient_id % 2 else "test0"]
        rows += [
            (patient_id, START + timedelta(days=int(day)), code) for day, code in zip([0, *days], codes, strict=True)
        ]
    return pl.DataFrame(rows, ["patient_id", "time", "code"], orient="row")


def test_birth_and_death_bound_a_record_with_many_codes(rng):
    cohort = make_cohort(events=make_event_records(rng))
    assert "exactly once(events.code = 'born')" in list_constraints(cohort)
    events = fit_and_sample(cohort, model="independent")["events"]
    time, is_death = pl.col("time"), pl.col("code") == "died"
    records = events.group_by("patient_id").agg(
        births=(pl.col("code") == "born").sum(),
        deaths=is_death.sum(),
        rows_before_birth=(time < time.filter(pl.col("code") == "born").min()).sum(),
        rows_after_death=(time > time.filter(is_death).min()).sum(),
    )
    assert records.drop("patient_id").max().row(0) == (1, 1, 0, 0)
    assert records["births"].min() == 1


def test_stray_deaths_do_not_exceed_the_real_fraction(rng):
    model = ehrsatz.fit(make_cohort(events=make_event_records(rng)), model="independent", seed=0)
    birth, death = events = model.encoding.constraints["events"].boundary_events
    assert death.patient_fraction == 0.5
    assert model.sample(400, seed=0)["events"].filter(code="died").height > 120
    # With a lower real fraction, this model overrates deaths as a network fitted to a few long records does.
    events[:] = birth, death.model_copy(update={"patient_fraction": 0.075})
    assert model.sample(400, seed=0)["events"].filter(code="died").height == 30


def test_pair_with_a_rare_ratio_stays_a_pair(rng):
    systolic = rng.integers(100, 180, 600)
    diastolic = (systolic * np.where(np.arange(600) < 9, 0.2, rng.uniform(0.55, 0.7, 600))).astype(int)
    values = [f"{high}/{low}" for high, low in zip(systolic, diastolic, strict=True)] + [
        *map(str, rng.integers(50, 120, 900))
    ]
    vitals = {"patient_id": np.arange(1500) % 300, "test": ["pressure"] * 600 + ["weight"] * 900, "value": values}
    synthetic = fit_and_sample(make_cohort(vitals=vitals), 1000, model="independent")["vitals"]
    assert synthetic.filter(test="pressure")["value"].str.contains(r"^\d+/\d+$").all()
