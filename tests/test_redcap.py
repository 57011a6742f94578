"""Tests of REDCap exports, on a small invented project."""

import csv
import io

import polars as pl
import pytest
from helpers import make_date, write_csv_tables
from standard_helpers import assert_written_schema_reads_alike, synthesize_csv, synthesize_directory

import ehrsatz

EVENT, INSTRUMENT, INSTANCE = "redcap_event_name", "redcap_repeat_instrument", "redcap_repeat_instance"
RECORD_COUNT = 80
LABELS = {
    "study_no": "Study number",
    EVENT: "Event Name",
    INSTRUMENT: "Repeat Instrument",
    INSTANCE: "Repeat Instance",
    "redcap_data_access_group": "Data Access Group",
    "age": "Age",
    "symptom___1": "Symptoms (choice=Cough)",
    "symptom___2": "Symptoms (choice=Fever)",
    "intake_complete": "Complete?",
    "visit_date": "Date",
    "weight": "Weight (kg)",
    "vitals_complete": "Complete?",
    "drug_date": "Date",
    "dose": "Dose",
    "drugs_complete": "Complete?",
}


def make_export(rng):
    """Build two arms with an intake, vitals at two events, and a repeating instrument. Only arm 2 has week 8."""
    rows = []
    for record in range(1, RECORD_COUNT + 1):
        arm, start = record % 2 + 1, int(rng.integers(300))
        intake = {"age": int(rng.integers(20, 90)), "intake_complete": 2}
        intake |= {f"symptom___{number}": int(rng.integers(2)) for number in (1, 2) if record % 5}
        forms = [{EVENT: f"intake_arm_{arm}"} | intake]
        for week in (4, 8)[:arm]:
            vitals = {"visit_date": str(make_date(start + 7 * week)), "weight": round(rng.normal(80, 9), 1)}
            forms.append({EVENT: f"week_{week}_arm_{arm}", "vitals_complete": 2} | vitals)
        for instance in range(1, rng.integers(2, 5)):
            drug = {"drug_date": str(make_date(start + 60 + instance)), "dose": int(rng.integers(1, 50))}
            forms.append({EVENT: f"log_arm_{arm}", INSTRUMENT: "drugs", INSTANCE: instance, "drugs_complete": 2} | drug)
        rows += [{"study_no": record, "redcap_data_access_group": f"site_{record % 3}"} | form for form in forms]
    return pl.DataFrame(rows, infer_schema_length=None).select(list(LABELS))


def assert_valid_export(rows, real):
    layout = [name for name in (EVENT, INSTRUMENT) if name in rows.columns]
    assert rows["study_no"].n_unique() == RECORD_COUNT
    assert (
        rows.n_unique(["study_no", *layout, *[INSTANCE] * (INSTANCE in rows.columns)]) == len(rows) > 1.5 * RECORD_COUNT
    )
    assert rows.n_unique(["study_no", "redcap_data_access_group"]) == RECORD_COUNT
    assert rows["symptom___1"].is_null().equals(rows["symptom___2"].is_null())
    real_fields, fields = (
        frame.group_by(layout, maintain_order=True).agg(pl.exclude(layout).is_not_null().any())
        for frame in (real, rows)
    )
    assert set(fields.rows()) == set(real_fields.rows())
    if INSTANCE in rows.columns:
        counter = pl.int_range(1, pl.len() + 1).over("study_no", *layout)
        assert rows.drop_nulls(INSTANCE).select(pl.col(INSTANCE).cast(int) == counter).to_series().all()
    if EVENT in rows.columns:
        assert rows.select("study_no", pl.col(EVENT).str.extract(r"(?i)arm.(\d)")).n_unique() == RECORD_COUNT
        position = (
            pl.col(EVENT).str.extract(r"(intake|4|8|log)").replace_strict({"intake": 0, "4": 1, "8": 2, "log": 3})
        )
        records = rows.group_by("study_no").agg(first=position.first(), step=position.diff().min())
        assert records["first"].max() == 0 <= records["step"].min()
        dates = rows.select("study_no", date=pl.coalesce("visit_date", "drug_date")).drop_nulls()
        assert dates.equals(dates.sort("study_no", "date"))


@pytest.mark.parametrize("shape", ["events and repeats", "events", "repeats"])
def test_raw_export_keeps_its_structure(rng, tmp_path, shape):
    real = make_export(rng)
    if shape == "events":
        real = real.filter(pl.col(INSTANCE).is_null()).drop(INSTRUMENT, INSTANCE)
    elif shape == "repeats":
        real = real.filter(pl.col("weight").is_null()).drop(EVENT)
    assert_valid_export(synthesize_csv(tmp_path, export=real)["export"], real)
    assert_written_schema_reads_alike(tmp_path / "real", tmp_path)


def test_label_export_keeps_its_structure_and_repeated_labels(rng, tmp_path):
    real = (
        make_export(rng)
        .cast(pl.String)
        .with_columns(
            pl.col(EVENT).str.replace(r"_arm_(\d)", " (Arm $1: Group $1)"),
            pl.col("^symptom.*$").replace({"0": "Unchecked", "1": "Checked"}),
            pl.col("^.*_complete$").replace("2", "Complete"),
        )
    )
    text = ",".join(LABELS.values()) + "\n" + real.write_csv(include_header=False)
    synthesize_directory(write_csv_tables(tmp_path / "real", export=text), tmp_path / "synthetic")
    text = (tmp_path / "synthetic" / "export.csv").read_text()
    assert next(csv.reader(io.StringIO(text))) == list(LABELS.values())
    assert_valid_export(pl.read_csv(text.encode(), new_columns=list(LABELS), infer_schema=False), real)


def test_export_without_events_or_repeats_is_a_patient_table(rng, tmp_path):
    real = make_export(rng).drop_nulls("age").drop(EVENT, INSTRUMENT, INSTANCE)
    rows = synthesize_csv(tmp_path, export=real)["export"]
    assert rows["symptom___1"].is_null().equals(rows["symptom___2"].is_null())
    assert rows["study_no"].n_unique() == RECORD_COUNT
    assert ehrsatz.read(tmp_path / "real").schema.patients == "export"


def test_model_omits_an_event_that_too_few_records_have(rng, tmp_path):
    real = make_export(rng)
    real = pl.concat([real, real.filter(pl.col("weight") > 0).head(1).with_columns(**{EVENT: pl.lit("autopsy_arm_2")})])
    ehrsatz.fit(ehrsatz.read(write_csv_tables(tmp_path, export=real)), model="independent").save(tmp_path / "model")
    assert b"autopsy" not in (tmp_path / "model").read_bytes()
