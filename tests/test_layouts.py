"""Tests of public extracts in their native layouts. All models share the encoding, so these use the fastest."""

import json
from pathlib import Path

import duckdb
import meds
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from helpers import make_date, round_trip_csv

import ehrsatz


@pytest.fixture
def synthesize_layout(public_data, tmp_path):
    def synthesize(layout):
        real = ehrsatz.read(public_data / "layouts" / layout)
        synthetic = ehrsatz.fit(real, model="independent", seed=0).sample(seed=0)
        ehrsatz.write(synthetic, tmp_path / "out")
        for name, table in real.schema.tables.items():
            assert synthetic.raw_tables[name].collect_schema() == real.raw_tables[name].collect_schema()
            private_columns = (
                table.get_columns_of_type("key", "identifier", "text", "label")
                if name in real.schema.linked_tables
                else []
            )
            for column_name in private_columns:
                synthetic_values, real_values = (
                    cohort.raw_tables[name].collect()[column_name].drop_nulls().cast(pl.String)
                    for cohort in (synthetic, real)
                )
                assert set(synthetic_values) & set(real_values) <= {"0", table.columns[column_name].null_value}, (
                    name,
                    column_name,
                )
        return tmp_path / "out"

    return synthesize


def create_scalar_query_function(directory):
    connection = duckdb.connect()
    for file in directory.rglob("*.csv.gz"):
        connection.read_csv(str(file), sample_size=-1).create(file.name.split(".")[0])
    return lambda sql: connection.sql(sql).fetchall()[0][0]


def test_mimic_iii_output_preserves_keys_lookups_and_dates(synthesize_layout):
    run_query = create_scalar_query_function(synthesize_layout("mimic3-demo"))
    assert (
        run_query("select count(*) from diagnoses_icd join admissions using (subject_id, hadm_id)")
        == run_query("select count(*) from diagnoses_icd")
        > 0
    )
    assert run_query("select count(*) from diagnoses_icd join d_icd_diagnoses using (icd9_code)") > 0
    assert run_query("select count(*) from d_labitems anti join labevents using (itemid)") == 0
    assert 130 < run_query("select avg(valuenum) from labevents where itemid = 50983 and valueuom = 'mEq/L'") < 145
    assert run_query("select count(*) from admissions where dischtime < admittime") == 0
    assert (
        50
        < run_query("select median(date_diff('year', dob, admittime)) from admissions join patients using (subject_id)")
        < 90
    )


def test_mimic_iv_output_preserves_icd_versions_and_derived_columns(synthesize_layout):
    output_directory = synthesize_layout("mimic4-demo")
    run_query = create_scalar_query_function(output_directory)
    assert (output_directory / "icu" / "icustays.csv.gz").exists()
    assert run_query("select count(*) from diagnoses_icd where icd_code = 'I10' and icd_version = 10") > 0
    assert (
        run_query("select count(*) from diagnoses_icd where (icd_code, icd_version) in (('I10', 9), ('4019', 10))") == 0
    )
    assert run_query("select count(*) - count(icd_version) from diagnoses_icd") == 0
    assert run_query("select count(*) - count(distinct pharmacy_id) from prescriptions") == 0
    assert run_query("select count(*) - count(micro_specimen_id) from microbiologyevents") == 0
    assert run_query("select max(abs(los - epoch(outtime - intime) / 86400)) from icustays") < 1e-4
    assert (
        run_query("select median(abs(year(admittime) - anchor_year)) from admissions join patients using (subject_id)")
        < 6
    )


def load_omop_tables(directory, field_list_path):
    """Load the tables under the types, lengths and constraints of a field list, and check each foreign key."""
    fields = pl.read_csv(field_list_path).with_columns(pl.all().str.to_lowercase().str.strip_chars('"')).rows()
    connection, files = duckdb.connect(), {path.name.split(".")[0]: path for path in directory.glob("*.csv.gz")}
    for table_name, path in files.items():
        definitions = [
            f'"{name}" {"varchar" if datatype.startswith("varchar") else datatype}'
            + f' check (length("{name}") <= {datatype[8:-1]})' * datatype[8:-1].isdigit()
            + " not null" * (is_required == "yes")
            + " primary key" * (is_primary_key == "yes")
            for table, name, is_required, datatype, is_primary_key, *_ in fields
            if table == table_name
        ]
        connection.execute(f"create table {table_name} ({', '.join(definitions)})")
        connection.execute(f"insert into {table_name} by name from read_csv('{path}', all_varchar=true, header=true)")
    person_tables = {table for table, name, *_ in fields if name == "person_id"}
    for table, name, *_, parent, key in fields:
        if {table, parent} <= files.keys():
            condition = f"child.{name} = parent.{key}"
            condition += " and child.person_id = parent.person_id" * ({table, parent} <= person_tables)
            query = f"select count(child.{name}) from {table} child anti join {parent} parent on {condition}"
            assert connection.sql(query).fetchall() == [(0,)], (table, name)
    return lambda sql: connection.sql(sql).fetchall()[0][0]


@pytest.mark.slow
def test_all_omop_5_4_tables_load_under_their_constraints(synthesize_layout, public_data):
    run_query = load_omop_tables(synthesize_layout("omop-all-tables"), public_data / "specs" / "omop-5.4-fields.csv")
    for table_name in (
        "cost",
        "fact_relationship",
        "episode_event",
        "note_nlp",
        "cohort",
        "concept_ancestor",
        "domain",
    ):
        assert run_query(f"select count(*) from {table_name}") > 0


def test_omop_output_satisfies_cdm_constraints(synthesize_layout, public_data):
    run_query = load_omop_tables(synthesize_layout("omop-gibleed"), public_data / "specs" / "omop-5.3-fields.csv")
    in_period = "condition_start_date between observation_period_start_date and observation_period_end_date"
    assert (
        run_query(f"select avg(({in_period})::int) from condition_occurrence join observation_period using (person_id)")
        > 0.99
    )
    assert run_query("select count(*) from person where year_of_birth != year(birth_datetime)") == 0
    assert run_query("select cdm_source_abbreviation || cdm_version from cdm_source") == "syntheticv5.3.1"


@pytest.mark.slow
def test_meds_output_validates_against_meds_schemas(synthesize_layout):
    output_directory = synthesize_layout("meds-demo")
    shards = [pq.read_table(file) for file in sorted((output_directory / meds.data_subdirectory).rglob("*.parquet"))]
    codes, splits = (
        pq.read_table(output_directory / path) for path in (meds.code_metadata_filepath, meds.subject_splits_filepath)
    )
    for shard in shards:
        meds.DataSchema.validate(shard)
    meds.CodeMetadataSchema.validate(codes)
    meds.SubjectSplitSchema.validate(splits)
    meds.DatasetMetadataSchema.validate(json.loads((output_directory / meds.dataset_metadata_filepath).read_text()))
    events = [pl.from_arrow(shard) for shard in shards]
    assert all(
        shard_events.equals(shard_events.sort("subject_id", "time", maintain_order=True)) for shard_events in events
    )
    assert (
        sorted(key for shard_events in events for key in shard_events["subject_id"].unique())
        == splits["subject_id"].to_pylist()
    )
    assert set(codes["code"].to_pylist()) == set(pl.concat(events)["code"])


@pytest.mark.slow
def test_sdtm_output_has_unique_sequence_numbers_and_results_by_test(synthesize_layout):
    run_query = create_scalar_query_function(synthesize_layout("sdtm-pilot"))
    for domain in ("ae", "ds", "ex", "vs"):
        assert run_query(f"select count(*) - count(distinct (usubjid, {domain}seq)) from {domain}") == 0
    assert 36 < run_query("select avg(vsstresn) from vs where vstestcd = 'TEMP'") < 38


def test_wide_discharge_code_columns_fill_from_first(synthesize_layout):
    run_query = create_scalar_query_function(synthesize_layout("nhds-wide"))
    assert run_query("select count(*) from discharges where dx02 is not null and dx01 is null") == 0
    assert run_query("select count(*) from discharges where '4019' in (dx01, dx02, dx03, dx04)") > 0


def test_tcga_layout_round_trips_and_example_schema_selects_patients(synthesize_layout, public_data):
    patients = pl.read_csv(
        synthesize_layout("tcga-coad") / "clinical_patient_coad.csv.gz",
        skip_rows_after_header=2,
        null_values=["[Not Available]", "[Not Applicable]"],
        infer_schema_length=None,
    )
    assert (len(patients), patients["weight_kg_at_diagnosis"].dtype) == (459, pl.Float64)
    schema_path = Path(__file__).parents[1] / "examples" / "tcga-coad.yaml"
    assert 400 < len(ehrsatz.select(ehrsatz.read(public_data / "layouts" / "tcga-coad", schema_path)).cohort) < 459


def test_omop_5_4_round_trips_with_deaths_providers_notes_and_empty_tables(tmp_path, rng):
    person_ids, visit_person_ids = np.arange(1, 201), np.repeat(np.arange(1, 201), 3)
    visit_dates = [make_date(day_offset) for day_offset in rng.integers(0, 900, 600)]
    visits = {"visit_occurrence_id": np.arange(600) + 2 * 10**9, "person_id": visit_person_ids}
    tables = {
        "person": {
            "person_id": person_ids,
            "gender_concept_id": [8507, 8532] * 100,
            "year_of_birth": rng.integers(1930, 2000, 200),
        },
        "visit_occurrence": visits
        | {
            "visit_concept_id": 9202,
            "visit_start_date": visit_dates,
            "visit_end_date": visit_dates,
            "provider_id": visit_person_ids % 3 + 1,
        },
        "visit_detail": visits
        | {"visit_detail_id": range(600), "visit_detail_concept_id": 9202, "visit_detail_start_date": visit_dates},
        "note": visits
        | {"note_id": range(600), "note_date": visit_dates, "note_class_concept_id": 1, "note_text": "Zebulon is well"},
        "death": {
            "person_id": person_ids[:50],
            "death_date": [make_date(900 + n) for n in range(50)],
            "cause_concept_id": range(1, 51),
        },
        "provider": {"provider_id": [1, 2, 3], "provider_name": ["Zebulon"] * 3, "year_of_birth": 1970},
        "specimen": "specimen_id,person_id,specimen_concept_id,specimen_date\n",
        "cost": "cost_id,cost_event_id,total_cost\n",
    }
    synthetic = round_trip_csv(tmp_path, **tables)
    assert (synthetic["specimen"].shape, synthetic["cost"].shape) == ((0, 4), (0, 3))
    assert set(synthetic["note"]["note_text"]) == {"removed"}
    assert (synthetic["death"]["person_id"].is_unique().all(), set(synthetic["death"]["cause_concept_id"])) == (
        True,
        {"0"},
    )
    assert set(synthetic["provider"].rows()) == {
        (key, None, None) for key in synthetic["visit_occurrence"]["provider_id"]
    }
    assert set(synthetic["visit_detail"]["visit_occurrence_id"]) <= set(
        synthetic["visit_occurrence"]["visit_occurrence_id"]
    )
    assert synthetic["visit_occurrence"]["visit_occurrence_id"].cast(pl.Int32).is_unique().all()


def test_schema_inference_ignores_header_case(public_data):
    lowercase_cohort = ehrsatz.read(public_data / "layouts" / "mimic3-demo")
    uppercase_cohort = ehrsatz.Cohort.from_frames(
        **{name: frame.rename(str.upper) for name, frame in lowercase_cohort.raw_tables.items()}
    )
    assert repr(uppercase_cohort).lower() == repr(lowercase_cohort).lower()
