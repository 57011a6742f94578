"""Test small, sparse extracts, in which a split can leave a column or a table with no frequent value."""

import numpy as np
import polars as pl
from helpers import fit_and_sample, make_cohort, make_date
from hypothesis import given, settings
from hypothesis import strategies as st

FILL_FRACTIONS = st.sampled_from([0, 0.03, 0.15, 0.3, 0.6, 1])


def make_sparse_column(rng, values, row_count, fill_fraction):
    return pl.Series([values[index] for index in rng.integers(len(values), size=row_count)] + values[:1])[:-1].set(
        pl.Series(rng.random(row_count) >= fill_fraction, dtype=pl.Boolean), None
    )


@st.composite
def draw_sparse_tables(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    patient_count = draw(st.integers(40, 70))
    domains = {
        "drug": ["aspirin", "heparin", "insulin"][: draw(st.integers(1, 3))],
        "code": [f"C{number}.1" for number in range(10, 10 + draw(st.sampled_from([2, 40])))],
        "value": [round(float(value), 1) for value in rng.normal(50, 10, 30)],
        "flag": ["yes", "no"],
        "date": [make_date(number) for number in range(0, 900, 7)],
    }

    def make_table(keys):
        column_names = draw(st.lists(st.sampled_from(list(domains)), min_size=1, unique=True))
        columns = {
            name: make_sparse_column(rng, domains[name], len(keys), draw(FILL_FRACTIONS)) for name in column_names
        }
        return {"patient_id": keys, **columns}

    tables = {"patients": make_table(np.arange(patient_count)) | {"sex": rng.choice(["F", "M"], patient_count)}}
    for index in range(draw(st.integers(1, 3))):
        row_count = draw(st.sampled_from([1, 12, 16, 25, 150]))
        tables[f"events_{index}"] = make_table(rng.integers(patient_count, size=row_count))
    return tables


@settings(max_examples=20)
@given(draw_sparse_tables())
def test_every_split_can_be_fitted_and_sampled(tables):
    cohort = make_cohort(**tables)
    for seed in range(3):
        synthetic = fit_and_sample(cohort.split(seed=seed)[0], 20, model="independent")
        assert len(synthetic) == 20
        assert {name: synthetic[name].columns for name in tables} == {name: list(tables[name]) for name in tables}


def test_event_type_column_without_a_frequent_value():
    patients = {"patient_id": range(60), "age": range(20, 80)}
    drugs = {"patient_id": range(24), "drug": ["aspirin", "heparin", "insulin", *[None] * 21], "dose": [5, 10] * 12}
    cohort = make_cohort({"tables": {"drugs": {"kind": "drug"}}}, patients=patients, drugs=drugs)
    rows = fit_and_sample(cohort, 200, model="independent")["drugs"]
    assert len(rows) > 0
    assert rows["drug"].count() == 0
