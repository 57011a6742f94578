"""Tests of the constraints of MIMIC's database definition, on a small invented extract."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from helpers import round_trip_csv, write_csv_tables
from standard_helpers import assert_resolves, assert_written_schema_reads_alike, synthesize_csv

PATIENT_COUNT, ROW_COUNT = 60, 360


def make_tables(rng):
    subjects, row_ids = np.arange(PATIENT_COUNT) + 10_000_000, np.arange(ROW_COUNT)
    admitted = [datetime(2150, 1, 1) + timedelta(days=int(day)) for day in rng.integers(0, 900, PATIENT_COUNT)]
    keys = {"subject_id": np.repeat(subjects, 6), "hadm_id": np.repeat(subjects, 6) + 10_000_000}
    times = [str(admitted[index // 6] + timedelta(hours=1 + index % 6 // 2)) for index in range(ROW_COUNT)]
    codes = np.where(row_ids % 3, "4019", [f"{100 + index}1" for index in row_ids])
    items = np.where(row_ids % 5, 50983, 51000 + row_ids)
    return {
        "patients": {"subject_id": subjects, "gender": rng.choice(["F", "M"], PATIENT_COUNT)},
        "admissions": {"subject_id": subjects, "hadm_id": subjects + 10_000_000, "admittime": map(str, admitted)},
        "diagnoses_icd": keys | {"seq_num": row_ids % 6 + 1, "icd_code": codes, "icd_version": 9},
        "d_icd_diagnoses": {"icd_code": ["4019", "4019", "1001"], "icd_version": [9, 10, 9], "long_title": "Disease"},
        "drgcodes": keys | {"drg_type": "APR", "drg_code": "720", "drg_severity": rng.integers(1, 5, ROW_COUNT)},
        "labevents": keys | {"specimen_id": row_ids // 2 + 70_000_000, "itemid": items, "charttime": times},
        "d_labitems": {"itemid": np.unique(items), "label": [f"Analyte {item}" for item in np.unique(items)]},
        "pharmacy": keys | {"pharmacy_id": row_ids + 5_000_000, "starttime": times, "poe_id": row_ids + 900_000},
        "prescriptions": keys
        | {"pharmacy_id": row_ids + 5_000_000, "starttime": times, "drug_type": "MAIN", "drug": "Heparin"},
    }


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return synthesize_csv(tmp_path_factory.mktemp("mimic"), **make_tables(np.random.default_rng(0)))


def test_replacements_of_rare_codes_are_in_the_dictionaries(output):
    assert set(output["d_labitems"].rows()) == {("50983", "Analyte 50983"), ("0", "OTHER")}
    assert_resolves(output["labevents"], "itemid", output["d_labitems"])
    assert output["d_icd_diagnoses"].rows() == [("4019", "9", "Disease"), ("OTHER", "9", "OTHER")]


def test_order_and_specimen_keys_satisfy_their_constraints(output):
    prescriptions, labs = output["prescriptions"], output["labevents"]
    assert_resolves(prescriptions, ["subject_id", "pharmacy_id"], output["pharmacy"])
    assert prescriptions["pharmacy_id"].count() == prescriptions["pharmacy_id"].n_unique() == len(prescriptions)
    assert labs["specimen_id"].count() == len(labs) > labs["specimen_id"].n_unique()
    assert labs.n_unique(["specimen_id", "subject_id", "charttime"]) == labs["specimen_id"].n_unique()


def test_written_schema_gives_the_same_reading(rng, tmp_path):
    assert_written_schema_reads_alike(write_csv_tables(tmp_path / "real", **make_tables(rng)), tmp_path)


def test_required_order_number_is_numbered_afresh_in_any_extract(rng, tmp_path):
    orders = {
        "patient_id": np.arange(ROW_COUNT) // 6,
        "order_id": np.arange(ROW_COUNT) * 5 // 6 + 1000,
        "drug": "Heparin",
    }
    synthetic = round_trip_csv(tmp_path, orders=orders)["orders"]
    assert synthetic["order_id"].count() == len(synthetic)
    assert synthetic["order_id"].cast(pl.Int64).min() >= 10_000
