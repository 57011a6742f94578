"""Tests of Excel, SPSS, Stata, SAS and Parquet files, nested directories and extra header rows."""

import zipfile

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pyreadstat
import pytest
import xlsxwriter
from helpers import fit_and_sample, make_clinic_tables, make_cohort, make_date, run_cli, write_csv_tables

import ehrsatz


def make_clinic_tables_with_dates():
    tables = make_clinic_tables()
    tables["patients"] = tables["patients"].with_columns(
        born=pl.Series([make_date(-9000 - 31 * n) for n in range(120)])
    )
    return tables


@pytest.mark.parametrize("format", ["xlsx", "sav", "dta", "xpt"])
def test_format_reads_like_csv_and_round_trips(tmp_path, format):
    ehrsatz.write(make_cohort(**make_clinic_tables_with_dates()), tmp_path / "real", format=format)
    cohort, expected = (
        ehrsatz.read(tmp_path / "real"),
        ehrsatz.read(write_csv_tables(tmp_path / "clean", **make_clinic_tables_with_dates())),
    )
    assert all(cohort.parse_table(name).collect().equals(expected.parse_table(name).collect()) for name in expected)
    ehrsatz.write(fit_and_sample(cohort, model="independent"), tmp_path / "out")
    assert {file.name for file in (tmp_path / "out").iterdir()} == {
        "ehrsatz.json",
        *(f"{name}.{format}" for name in expected),
    }
    assert set(ehrsatz.read(tmp_path / "out")["diagnoses"]["code"]) == set(expected["diagnoses"]["code"])


def test_xlsx_sheets_become_tables_and_strings_stay_literal(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx", {"strings_to_formulas": False}) as workbook:
        patients, labs = workbook.add_worksheet("Patients"), workbook.add_worksheet("Labs")
        workbook.add_worksheet("Blank")
        patients.write(0, 0, "Our registry")
        patients.write_row(2, 0, ["id", "result", "weight"])
        labs.write_row(0, 0, ["id", "value"])
        for index in range(60):
            patients.write_row(3 + index, 0, [index + 1, ["=1+1", "http://x"][index % 2], 60.5 + index])
            labs.write_row(1 + index, 0, [index // 2 + 1, index])
    options = "--model", "independent", "--no-report", "--seed", 0
    assert run_cli("synthesize", tmp_path / "book.xlsx", "-o", tmp_path / "out", *options).returncode == 0
    synthetic = ehrsatz.read(tmp_path / "out")
    assert (set(synthetic), set(synthetic["Patients"]["result"])) == ({"Patients", "Labs"}, {"=1+1", "http://x"})
    with zipfile.ZipFile(tmp_path / "out" / "book.xlsx") as archive:
        assert not any(
            xml_fragment in archive.read("xl/worksheets/sheet1.xml") for xml_fragment in (b"<f>", b"hyperlink")
        )


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_labels_round_trip_except_for_rare_values(tmp_path, suffix):
    write_file, read_file = (getattr(pyreadstat, f"{operation}_{suffix}") for operation in ("write", "read"))
    frame = pl.DataFrame({"id": np.arange(91), "job": [1, 2, 40] * 30 + [9]})
    labels = {"job": {1: "nurse", 2: "clerk", 40: "farmer", 9: "astronaut"}}
    write_file(
        frame, str(tmp_path / f"p.{suffix}"), column_labels=["Number", "Occupation"], variable_value_labels=labels
    )
    model = ehrsatz.fit(ehrsatz.read(tmp_path / f"p.{suffix}"), model="independent")
    model.save(tmp_path / "model")
    ehrsatz.write(model.sample(), tmp_path / "out")
    metadata = read_file(str(tmp_path / "out" / f"p.{suffix}"), output_format="polars")[1]
    assert metadata.column_labels == ["Number", "Occupation"]
    assert metadata.variable_value_labels == {"job": {1: "nurse", 2: "clerk", 40: "farmer"}}
    assert b"astronaut" not in (tmp_path / "model").read_bytes()


def test_write_falls_back_to_csv_with_warning_for_unsupported_table(tmp_path, caplog):
    ehrsatz.write(make_cohort(patients={"id": [1, 2], "body mass": [20.5, 31]}), tmp_path / "out", format="sav")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["patients.csv"]
    assert "written as CSV" in caplog.text


@pytest.mark.parametrize("suffix", ["xlsx", "sav", "dta", "xpt", "sas7bdat"])
def test_read_rejects_corrupt_file(tmp_path, suffix):
    (tmp_path / f"patients.{suffix}").write_bytes(b"PK not what it says" * 50)
    with pytest.raises(ehrsatz.InputError, match="cannot read patients"):
        ehrsatz.read(tmp_path)


@pytest.mark.parametrize("format", ["csv", "tsv.gz", "parquet", "xlsx", "sav", "dta", "xpt"])
def test_read_rejects_truncated_file(tmp_path, format):
    ehrsatz.write(make_cohort(labs=make_clinic_tables()["labs"]), tmp_path / "data", format=format)
    original_bytes = (file := tmp_path / "data" / f"labs.{format}").read_bytes()
    file.write_bytes(
        original_bytes[: original_bytes.index(b"\n", 2000) + 5 if format == "csv" else len(original_bytes) // 2 + 1]
    )
    with pytest.raises(ehrsatz.InputError, match=r"cut off|is complete"):
        ehrsatz.read(file)


def test_parquet_dictionary_omits_rare_values(tmp_path):
    jobs = pl.Series(["nurse", "clerk"] * 30 + ["astronaut"])
    frame = pl.DataFrame({"id": range(61), "a": jobs.cast(pl.Categorical), "b": jobs.cast(pl.Enum(jobs.unique()))})
    frame.write_parquet(tmp_path / "p.parquet")
    ehrsatz.write(fit_and_sample(ehrsatz.read(tmp_path / "p.parquet"), model="independent"), tmp_path / "out")
    table = pq.read_table(tmp_path / "out" / "p.parquet")
    assert [sorted(table[column_name].chunk(0).dictionary.to_pylist()) for column_name in "ab"] == [
        ["clerk", "nurse"]
    ] * 2


def test_nested_directories_and_partitioned_table_round_trip(tmp_path):
    tables, input_directory = make_clinic_tables(), tmp_path / "real"
    write_csv_tables(input_directory / "core", patients=tables["patients"])
    for lab_name in ("hb", "sodium"):
        write_csv_tables(
            input_directory / "labs" / f"test={lab_name}",
            **{"part-0": tables["labs"].filter(test=lab_name).drop("test")},
        )
    cohort = ehrsatz.read(input_directory)
    assert cohort["labs"]["test"].value_counts().sort("test").equals(tables["labs"]["test"].value_counts().sort("test"))
    ehrsatz.write(fit_and_sample(cohort, model="independent"), input_directory / "out")
    assert sorted(
        file.relative_to(input_directory / "out").as_posix() for file in (input_directory / "out").rglob("*.csv")
    ) == [
        "core/patients.csv",
        "labs/part-0.csv",
    ]
    assert len(ehrsatz.read(input_directory)) == 120
    with pytest.raises(ehrsatz.InputError, match="would replace the input"):
        ehrsatz.write(cohort, input_directory / "core", force=True)


def test_extra_header_rows_and_null_strings_round_trip(tmp_path):
    rows = "".join(f"{n},{50 + n},{['F', 'M', '{0}'][n % 3]},{['{0}', 170][n % 5 > 0]}\n" for n in range(60))
    headers = "id,weight,sex,height\nNumber,Body weight,Sex at birth,Body height\n,kg,,cm\n"
    expected = ehrsatz.read(write_csv_tables(tmp_path / "clean", patients="id,weight,sex,height\n" + rows.format("")))
    cohort = ehrsatz.read(write_csv_tables(tmp_path / "saved", patients=headers + rows.format("[Not Available]")))
    assert cohort["patients"].equals(expected["patients"])
    ehrsatz.write(fit_and_sample(cohort, model="independent"), tmp_path / "out")
    text = (tmp_path / "out" / "patients.csv").read_text()
    assert text.startswith(headers)
    assert "[Not Available]" in text


def test_non_numeric_first_row_is_not_parsed_as_header(tmp_path):
    rows = "".join(f"P{n},{n}.5,{n + 9}\n" for n in range(40))
    assert len(ehrsatz.read(write_csv_tables(tmp_path, patients="id,a,b\nP99,<0.1,unknown\n" + rows))) == 41
