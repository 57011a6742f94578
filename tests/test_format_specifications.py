"""Tests of what each format's specification has beyond a plain table: versions, labels, missing codes and precision."""

from datetime import date, time

import numpy as np
import polars as pl
import pyreadstat
import pytest
import xlsxwriter
from helpers import make_cohort, write_csv_tables

import ehrsatz

LONG_INTEGERS = [12345678901234561, 12345678901234562, 12345678901234563, 12345678901234564]


def synthesize_file(path, schema=None):
    """Return the synthetic counterpart of the file `path`. The model is saved beside it."""
    result = ehrsatz.synthesize(
        ehrsatz.read(path, schema), path.parent / "out", model="independent", report=False, seed=0
    )
    result.model.save(path.parent / "model")
    return path.parent / "out" / path.name


def copy_file(path, format=None):
    ehrsatz.write(ehrsatz.read(path), path.parent / "copy", format=format)
    return path.parent / "copy" / (f"{path.stem}.{format}" if format else path.name)


def test_xpt_keeps_version_member_labels_and_string_types(tmp_path, rng):
    frame = pl.DataFrame(
        {"ID": np.arange(60.0), "DTHFL": ["Y", "N"] * 30, "RFSTDTC": ["2020-03-14", "2021-04-15"] * 30}
    )
    labels = ["Identifier", "Death flag", "Start date"]
    options = {"table_name": "DM", "file_label": "Demographics", "column_labels": labels, "file_format_version": 5}
    pyreadstat.write_xport(frame, str(tmp_path / "dm.xpt"), **options)
    output = synthesize_file(tmp_path / "dm.xpt")
    synthetic, metadata = pyreadstat.read_xport(str(output), output_format="polars")
    assert output.read_bytes().startswith(b"HEADER RECORD*******LIBRARY ")
    assert (metadata.table_name, metadata.file_label, metadata.column_labels) == ("DM", "Demographics", labels)
    assert (synthetic.schema, set(synthetic["DTHFL"])) == (frame.schema, {"Y", "N"})


def test_xpt_special_missing_values_round_trip(tmp_path):
    path = tmp_path / "p.xpt"
    pyreadstat.write_xport(pl.DataFrame({"ID": [1.0, 2, 3, 4], "DOSE": [1.5, None, None, None]}), str(path))
    path.write_bytes(path.read_bytes().replace(b"." + bytes(7), b"R" + bytes(7), 1))
    for file in (path, copy_file(path)):
        assert ehrsatz.read(file).raw_tables["p"].collect()["DOSE"].to_list() == ["1.5", ".R", None, None]


def test_xpt_with_several_members_is_rejected(tmp_path):
    pyreadstat.write_xport(pl.DataFrame({"ID": [1.0, 2]}), str(path := tmp_path / "p.xpt"))
    path.write_bytes(path.read_bytes() + path.read_bytes()[240:])
    with pytest.raises(ehrsatz.InputError, match="several datasets"):
        ehrsatz.read(path)


def test_spss_user_missing_values_round_trip_except_rare_ones(tmp_path, rng):
    weights = [*rng.integers(50, 110, 79).tolist(), *[999] * 40, 998]
    frame = pl.DataFrame({"id": range(120), "smokes": [1, 2, 8, 9] * 30, "weight": weights})
    labels = {"smokes": {1: "daily", 2: "never", 8: "refused", 9: "unknown"}, "weight": {999: "not weighed"}}
    pyreadstat.write_sav(
        frame,
        str(tmp_path / "p.sav"),
        variable_value_labels=labels | {"weight": {999: "not weighed", 998: "amputee"}},
        missing_ranges={"smokes": [{"lo": 7, "hi": float("inf")}], "weight": [998, 999]},
        variable_measure={"smokes": "nominal"},
        file_label="Collected by Dr. Margaret Okafor",
    )
    output = synthesize_file(tmp_path / "p.sav")
    synthetic, metadata = pyreadstat.read_sav(str(output), user_missing=True, output_format="polars")
    assert metadata.variable_value_labels == labels
    assert metadata.missing_ranges == {"smokes": [{"lo": 7, "hi": float("inf")}], "weight": [{"lo": 999, "hi": 999}]}
    assert (set(synthetic["smokes"]), metadata.variable_measure["smokes"]) == ({1, 2, 8, 9}, "nominal")
    assert set(synthetic.filter(pl.col("weight") > 150)["weight"]) == {999}
    for file in (output, tmp_path / "model"):
        assert not any(text in file.read_bytes() for text in (b"amputee", b"Okafor"))


def test_stata_tagged_missing_values_round_trip_except_rare_ones(tmp_path, rng):
    weights = [*rng.uniform(50, 110, 79).round(1).tolist(), *["a", "b"] * 20, "c"]
    columns = {"smokes": [1.0, 2.0, "a"] * 40, "weight": weights}
    frame = pl.DataFrame([pl.Series("id", range(120)), *(pl.Series(*item, pl.Object) for item in columns.items())])
    labels = {"smokes": {1: "daily", 2: "never", "a": "refused"}, "weight": {"a": "refused", "b": "not asked"}}
    pyreadstat.write_dta(
        frame,
        str(tmp_path / "p.dta"),
        variable_value_labels=labels | {"weight": labels["weight"] | {"c": "amputee"}},
        missing_user_values={"smokes": ["a"], "weight": ["a", "b", "c"]},
    )
    output = synthesize_file(tmp_path / "p.dta")
    metadata = pyreadstat.read_dta(str(output), user_missing=True, output_format="dict")[1]
    assert metadata.variable_value_labels == labels
    assert metadata.missing_user_values == {"smokes": ["a"], "weight": ["a", "b"]}
    assert b"amputee" not in (tmp_path / "model").read_bytes()


@pytest.mark.parametrize(
    ("suffix", "display_format", "number"),
    [("dta", "%tdDD/NN/CCYY", 21975.0), ("xpt", "MONYY7.", 21975.0), ("sav", "MOYR8", 159750 * 86400.0)],
)
def test_dates_are_recognized_by_display_format(tmp_path, suffix, display_format, number):
    write_file, read_file = (
        getattr(pyreadstat, f"{verb}_{suffix.replace('xpt', 'xport')}") for verb in ("write", "read")
    )
    frame = pl.DataFrame({"id": [1.0, 2], "seen": [number, None]})
    write_file(frame, str(path := tmp_path / f"p.{suffix}"), variable_format={"seen": display_format})
    assert ehrsatz.read(path)["p"]["seen"].to_list() == [date(2020, 3, 1), None]
    copy, metadata = read_file(str(copy_file(path)), output_format="polars", disable_datetime_conversion=True)
    assert (copy["seen"][0], metadata.original_variable_types["seen"]) == (frame["seen"][0], display_format)


@pytest.mark.parametrize("format", ["csv", "parquet", "xlsx", "sav", "dta", "xpt"])
def test_17_digit_integers_survive_conversion(tmp_path, format):
    write_csv_tables(tmp_path, p={"id": range(8), "finding": LONG_INTEGERS * 2})
    cells = ehrsatz.read(copy_file(tmp_path / "p.csv", format)).raw_tables["p"].collect()
    assert cells["finding"].cast(pl.Int64).to_list() == LONG_INTEGERS * 2


def test_parquet_string_columns_stay_strings(tmp_path):
    frame = pl.DataFrame({"id": [1, 2], "smoker": ["Yes", "No"], "dose": ["1.50", "2"]})
    frame.write_parquet(tmp_path / "p.parquet")
    assert pl.read_parquet(copy_file(tmp_path / "p.parquet")).equals(frame)


def test_matrix_file_metadata_omits_rare_codes(tmp_path, rng):
    counts = {f"I{code}": rng.integers(0, 2, 60) for code in range(10, 70)} | {"Q99": [1] + [0] * 59}
    pyreadstat.write_dta(pl.DataFrame(counts), str(tmp_path / "matrix.dta"))
    synthesize_file(tmp_path / "matrix.dta", {"tables": {"matrix": {"matrix": True}}})
    assert b"Q99" not in (tmp_path / "model").read_bytes()


@pytest.mark.parametrize("format", ["xlsx", "sav", "dta", "xpt"])
def test_table_without_rows_round_trips(tmp_path, format):
    write_csv_tables(tmp_path, p="id,sex\n")
    assert ehrsatz.read(copy_file(tmp_path / "p.csv", format))["p"].shape == (0, 2)


def test_parquet_partition_values_are_decoded(tmp_path):
    for index, partition in enumerate(["year=2020/ward=A%2FB", "year=2021/ward=__HIVE_DEFAULT_PARTITION__"]):
        pl.DataFrame({"id": [index]}).write_parquet(tmp_path / "p" / partition / "0.parquet", mkdir=True)
    assert ehrsatz.read(tmp_path).raw_tables["p"].collect().rows() == [(0, "A/B", 2020), (1, None, 2021)]


def write_workbook(path, rows):
    with xlsxwriter.Workbook(path, {"default_date_format": "hh:mm"}) as book:
        sheet = book.add_worksheet()
        for index, row in enumerate(rows):
            sheet.write_row(index, 0, row)


def test_workbook_cells_keep_their_text_and_types(tmp_path):
    rows = [[index + 1, ["Yes", "No"][index % 2], index % 3 == 0, ["N/A", 1, 2][index % 3]] for index in range(90)]
    write_workbook(tmp_path / "p.xlsx", [["id", "smoker", "flag", "dose"], *rows])
    output = pl.read_excel(synthesize_file(tmp_path / "p.xlsx"), schema_overrides={"dose": pl.String})
    assert (set(output["smoker"]), set(output["flag"])) == ({"Yes", "No"}, {True, False})
    assert set(output["dose"]) == {"N/A", "1", "2"}


def test_workbook_small_numbers_times_and_rounded_integers(tmp_path, caplog):
    rows = [["id", "titre", "drawn", "finding"], [1, 1.23e-10, time(8, 30), 1e16], [2, 1.23456e-7, time(9), 2e16]]
    write_workbook(tmp_path / "p.xlsx", rows)
    cohort = ehrsatz.read(tmp_path / "p.xlsx")
    assert cohort["p"]["titre"].to_list() == [1.23e-10, 1.23456e-7]
    assert cohort.raw_tables["p"].collect()["drawn"].to_list() == ["08:30:00", "09:00:00"]
    assert "column 4 has numbers of more than 15 digits" in caplog.text


@pytest.mark.parametrize(
    ("column_name", "codes", "expected"),
    [
        ("dx9", ["E11.9", "I10", "E119"], ["E11", "I10", "E11"]),
        ("dx9", ["E119", "E785", "E840"], ["E11", "E78", "E84"]),
        ("dx", ["E11.9", "401.9", "250.00"], ["E11", "401", "250"]),
        ("icd10", ["E8490", "4019", "25000"], ["E849", "401", "250"]),
    ],
)
def test_icd_version_follows_values_and_not_column_name(column_name, codes, expected):
    schema = {"tables": {"p": {"columns": {column_name: {"type": "code", "system": "icd"}}}}}
    cohort = ehrsatz.reduce_codes(make_cohort(schema, p={"id": [1, 2, 3], column_name: codes}))
    assert cohort["p"][column_name].to_list() == expected
