"""Test schema inference, file parsing and the errors for invalid input."""

import gzip
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import make_clinic_tables, make_cohort, make_date, write_csv_tables
from hypothesis import given
from hypothesis import strategies as st

import ehrsatz
from ehrsatz.io import write_schema

CANONICAL_CSV = "id,seen,weight,smoker,ward\n1,2020-03-14,70.5,yes,a\n2,2020-04-01,,no,b\n3,2021-12-25,81.25,no,a\n"


def get_read_problems(directory, schema=None):
    with pytest.raises(ehrsatz.InputError) as error_info:
        ehrsatz.read(directory, schema)
    return error_info.value.problems


def test_table_role_inference(tmp_path):
    schema = ehrsatz.read(write_csv_tables(tmp_path, **make_clinic_tables())).schema
    roles = {name: (table.key, table.time, table.rank, table.kind) for name, table in schema.tables.items()}
    assert roles["labs"] == ("id", "time", None, "test")
    assert roles["diagnoses"] == ("id", None, "seq", "code")
    assert (schema.patients, schema.follow_up) == ("patients", ["futime"])


@pytest.mark.parametrize(
    ("column_name", "cells", "expected"),
    [
        ("pulse", ["72", "NA", "-3"], "integer"),
        ("dose", ["1.5", "2", "1e-3"], "decimal"),
        ("stage", ["1", "2", "3a"], "category"),
        ("reason", ["0389", "4019", "250"], "code"),
        ("icd9_code", ["4019", "250", "486"], "code"),
        ("smoker", ["Yes", "no", "NO"], "boolean"),
        ("seen", ["14 Mar 2020", "2020-03-15", ""], "date"),
        ("seen", ["2020-03-14 09:30", "2020-03-15 10:00", ""], "timestamp"),
        ("ssn", ["1", "2", "3"], "identifier"),
        ("provider_id", ["1", "2", "2"], "label"),
        ("note", ["well", "unwell", "well"], "text"),
    ],
)
def test_column_type_inference(column_name, cells, expected):
    assert (
        make_cohort(patients={"id": [1, 2, 3], column_name: cells}).schema.tables["patients"].columns[column_name].type
        == expected
    )


def test_key_inference_with_different_column_names():
    labs = {"id": [1, 2, 3, 4], "PatientID": [3, 3, 1, 1]}
    schema = make_cohort(patients={"id": [1, 2, 3]}, labs=labs, drugs={"patient": [2, 2]}).schema
    assert {name: table.key for name, table in schema.tables.items()} == {
        "patients": "id",
        "labs": "PatientID",
        "drugs": "patient",
    }


def test_key_and_follow_up_inference_without_recognized_names(rng):
    follow_up_days, patient_indices = rng.integers(10, 900, 100), np.repeat(np.arange(100), 4)
    patients = {"lopnr": np.arange(100), "height": rng.integers(1000, 1100, 100), "slutt": follow_up_days}
    schema = make_cohort(
        folk=patients, lab={"lopnr": patient_indices, "time": rng.integers(0, follow_up_days[patient_indices])}
    ).schema
    assert (schema.patients, schema.tables["lab"].key, schema.follow_up) == ("folk", "lopnr", ["slutt"])


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace(",", ";").replace(".", ","),
        CANONICAL_CSV.replace(",", ", "),
        CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", ",,\n"),
        CANONICAL_CSV.replace("\n2", "\n\n   \n,,,,\n2"),
        "\ufeff" + CANONICAL_CSV,
        "Clinic extract,,,,\nMade in May\n\n" + CANONICAL_CSV,
        CANONICAL_CSV + "Total,,151.75,,\n",
        CANONICAL_CSV.replace(",,", ",N/A,").replace("yes", "YES"),
        CANONICAL_CSV.replace("2020-03-14", "14/03/2020")
        .replace("2020-04-01", "1/4/2020")
        .replace("2021-12-25", "25/12/2021"),
    ],
)
def test_csv_variants_parse_like_canonical_csv(tmp_path, text):
    expected, actual = (
        ehrsatz.read(write_csv_tables(tmp_path / name, patients=csv_text))["patients"]
        for name, csv_text in {"a": CANONICAL_CSV, "b": text}.items()
    )
    assert actual.with_columns(pl.col("id", "ward").str.strip_chars()).equals(expected)
    assert expected["weight"].to_list() == [70.5, None, 81.25]


CELL_STRATEGIES = {
    "whole": st.integers(-(10**6), 10**6),
    "weight": st.floats(-1e6, 1e6).map(lambda value: round(value, 3) + 0.0),
    "seen": st.integers(-30_000, 9000).map(make_date),
    "code": st.text('ab09,;"\n.', min_size=1, max_size=6).map(lambda text: f"c{text}c"),
}


@given(
    st.lists(
        st.fixed_dictionaries({name: st.none() | strategy for name, strategy in CELL_STRATEGIES.items()}),
        min_size=1,
        max_size=20,
    ),
    st.sampled_from(["csv", "csv.gz", "tsv", "tsv.gz", "parquet"]),
)
def test_values_round_trip_in_each_format(rows, file_format):
    table = pl.DataFrame(rows).with_row_index("id")
    with tempfile.TemporaryDirectory() as directory:
        ehrsatz.write(make_cohort(patients=table), Path(directory) / "out", format=file_format)
        assert ehrsatz.read(Path(directory) / "out")["patients"].drop("id").rows(named=True) == rows


def test_ambiguous_dates_require_declared_format_or_unambiguous_column(tmp_path):
    write_csv_tables(tmp_path, patients="id,born\n1,03/04/1950\n2,05/06/1960\n")
    (problem,) = get_read_problems(tmp_path)
    assert "format: '%d/%m/%Y'" in problem.remedy
    month_first_schema = {"tables": {"patients": {"columns": {"born": {"format": "%m/%d/%Y"}}}}}
    assert ehrsatz.read(tmp_path, month_first_schema)["patients"]["born"][0].month == 3
    write_csv_tables(tmp_path, visits="id,date\n1,12/25/2020\n1,12/26/2020\n")
    assert ehrsatz.read(tmp_path)["patients"]["born"][0].month == 3


def test_input_error_lists_table_column_and_row_of_each_problem(tmp_path):
    patients = "id,age\n" + "".join(f"{min(row, 39)},{'old' if row == 7 else row}\n" for row in range(1, 41))
    visits = "id,date\n" + "".join(f"1,2020-02-{row:02}\n" for row in range(1, 31))
    write_csv_tables(tmp_path, patients=patients, visits=visits, labs="id,value\n1,2\n1,2,3\n", empty="")
    (tmp_path / "drugs.csv.gz").write_bytes(gzip.compress(b"id,drug\n1,a\n" * 99)[:-9])
    (tmp_path / "wards.csv").write_bytes("id,ward\n1,Süd\n".encode("cp1252"))
    problems = get_read_problems(tmp_path, {"tables": {"patients": {"columns": {"age": "integer"}}}})
    assert {(problem.table, problem.column, problem.row) for problem in problems} == {
        ("patients", "age", 7),
        ("patients", "id", 40),
        ("visits", "date", 30),
        ("labs", None, 2),
        *((name, None, None) for name in ("empty", "drugs", "wards")),
    }
    remedy = next(problem.remedy for problem in problems if problem.table == "wards")
    assert "{wards: {encoding: NAME}}" in remedy and "cp932 (Japanese)" in remedy


def test_declared_text_encoding_round_trips(tmp_path):
    (tmp_path / "patients.csv").write_bytes("id,ward\n1,Süd\n".encode("cp1252"))
    ehrsatz.write(ehrsatz.read(tmp_path, {"tables": {"patients": {"encoding": "cp1252"}}}), tmp_path / "copy")
    assert (tmp_path / "copy" / "patients.csv").read_bytes() == (tmp_path / "patients.csv").read_bytes()


def test_read_rejects_tables_without_matching_keys(tmp_path):
    (problem,) = get_read_problems(write_csv_tables(tmp_path / "a", patients="id\n1\n2\n", labs="id,value\n8,1\n8,2\n"))
    assert "none of its keys" in problem.cause
    (problem,) = get_read_problems(write_csv_tables(tmp_path / "b", first="a\n1\n", second="b\n1\n"))
    assert "which patient" in problem.cause


def test_schema_yaml_round_trips_and_accepts_edits(tmp_path):
    tables = make_clinic_tables()
    tables["patients"] = tables["patients"].with_columns(
        **{"no": 1, "2020": 2.5, "a: b": pl.lit("x"), "null": make_date(3)}
    )
    input_directory, schema_path = write_csv_tables(tmp_path / "data", **tables), tmp_path / "schema.yaml"
    inferred_schema = ehrsatz.read(input_directory).schema
    write_schema(inferred_schema, schema_path)
    assert ehrsatz.read(input_directory, schema_path).schema.model_dump() == inferred_schema.model_dump()

    edits = {"age: integer": "age: drop", "died: integer": "died: category", "follow_up: [futime]": "follow_up: []"}
    for old_text, new_text in edits.items():
        schema_path.write_text(schema_path.read_text().replace(old_text, new_text))
    cohort = ehrsatz.read(input_directory, schema_path)
    synthetic = ehrsatz.fit(cohort, model="independent").sample()["patients"]
    assert (cohort.schema.follow_up, synthetic["age"].count(), set(synthetic["died"])) == ([], 0, {"0", "1"})


@pytest.mark.parametrize(
    ("schema_yaml", "message"),
    [
        ("tables: {lab: {time: time}}", "Perhaps it means labs"),
        ("tables: {labs: {columns: {Value: drop}}}", "Perhaps it means value"),
        ("tables: {labs: {columns: {value: number}}}", "labs > columns > value > type"),
        ("tables: {labs: {when: time}}", "no such setting"),
        ("tables: {labs: {time: test}}", "`time` must be"),
        ("tables: {labs: {columns: {test: integer}}}", "row 1: .* is not a whole number"),
        ("tables: {labs: {columns: {id: drop}}}", "key cannot be dropped"),
        ("follow_up: sex", "`follow_up` must be"),
        ("tables: [", "not YAML"),
        ("version: 2", "version"),
    ],
)
def test_invalid_schema_error_message(tmp_path, schema_yaml, message):
    (tmp_path / "schema.yaml").write_text(schema_yaml)
    with pytest.raises(ehrsatz.InputError, match=message):
        ehrsatz.read(write_csv_tables(tmp_path / "data", **make_clinic_tables()), tmp_path / "schema.yaml")


def test_semicolon_wins_tie_with_commas_in_header_and_decimals(tmp_path):
    rows = "".join(f"{index};{60 + index},5;1,{50 + index}\n" for index in range(40))
    cohort = ehrsatz.read(write_csv_tables(tmp_path, patients="id;weight, kg;height, m\n" + rows))
    assert cohort["patients"].row(0, named=True) == {"id": "0", "weight, kg": 60.5, "height, m": 1.5}


def test_table_name_keeps_inner_text_that_resembles_a_suffix(tmp_path):
    assert list(ehrsatz.read(write_csv_tables(tmp_path, **{"labs.saved": {"id": range(40)}}))) == ["labs.saved"]


def test_numbered_array_files_are_rejected(tmp_path):
    for index in (1, 2):
        np.save(tmp_path / f"{index}.npy", np.eye(40, dtype=int))
    with pytest.raises(ehrsatz.InputError, match="array"):
        ehrsatz.read(tmp_path)


def test_schema_accepts_flow_mapping_without_space_after_colon(tmp_path):
    (tmp_path / "schema.yaml").write_text("{missing:[-1]}")
    directory = write_csv_tables(tmp_path / "data", patients={"id": range(40), "age": [-1, 50] * 20})
    assert ehrsatz.read(directory, tmp_path / "schema.yaml")["patients"]["age"].null_count() == 20
