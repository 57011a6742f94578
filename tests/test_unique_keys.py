"""Tests of the columns that occur together at most once for a patient, and of keys that restart."""

import numpy as np
import polars as pl
from helpers import fit_and_sample, make_cohort, make_date
from standard_helpers import synthesize_csv

PATIENT_COUNT, ROW_COUNT = 60, 240


def make_tables(rng):
    days = np.sort(rng.choice(900, (PATIENT_COUNT, 4)))
    visits = {"patient_id": np.arange(ROW_COUNT) // 4 + 1, "date": map(make_date, days.ravel())}
    return {
        "patients": pl.DataFrame({"patient_id": np.arange(PATIENT_COUNT) + 1, "sex": ["F", "M"] * 30}),
        "visits": pl.DataFrame(visits),
    }


def test_unique_key_to_the_previous_row_removes_no_rows(rng):
    tables = make_tables(rng)
    tables["visits"] = tables["visits"].with_columns(id=np.arange(ROW_COUNT) + 1, previous=np.arange(ROW_COUNT))
    previous = {"type": "key", "references": "visits"}
    schema = {"tables": {"visits": {"row_key": "id", "unique": "previous", "columns": {"previous": previous}}}}
    assert len(fit_and_sample(make_cohort(schema, **tables), model="independent")["visits"]) > 2 * PATIENT_COUNT


def test_unique_time_is_compared_as_it_is_written(rng, caplog):
    tables = make_tables(rng)
    hours = pl.duration(hours=pl.Series(rng.integers(0, 24, ROW_COUNT)))
    tables["calls"] = tables["visits"].with_columns(pl.col("date").cast(pl.Datetime) + hours)
    cohort = make_cohort({"tables": {"visits": {"unique": "date"}}}, **tables)
    visits = fit_and_sample(cohort, 2000, model="independent")["visits"]
    assert visits.n_unique() == len(visits)
    assert "no row to refer to: visits" in caplog.text


def test_visit_numbers_pass_the_release_scan(rng, tmp_path):
    tables = make_tables(rng)
    tables["visits"] = tables["visits"].with_columns(visit_no=np.arange(ROW_COUNT) % 4 + 1)
    tables["drugs"] = pl.concat([tables["visits"].drop("date")] * 2).with_columns(drug=pl.lit("heparin"))
    assert {"1", "2"} <= set(synthesize_csv(tmp_path, **tables)["drugs"]["visit_no"])
