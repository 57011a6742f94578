"""Test how numbers, their units and their missing values are read and written back."""

from datetime import time

import numpy as np
import polars as pl
import pytest
from helpers import fit_and_sample, make_cohort, make_date, round_trip_csv, write_csv_tables
from hypothesis import given, settings
from hypothesis import strategies as st

import ehrsatz
from ehrsatz.io import write_schema

RNG = np.random.default_rng(0)
WEIGHTS = RNG.integers(50, 111, 400).tolist()
PH_CELLS = [f"7,{value}" for value in RNG.integers(300, 500, 400)]
AMOUNTS = RNG.integers(1000, 90_000, 400).tolist()
FULL_WIDTH = {ord("0") + digit: 0xFF10 + digit for digit in range(10)}


def make_patients(cells, **other_columns):
    return {"id": range(len(cells)), "x": cells, **other_columns}


def read_cells(cells, schema=None):
    return make_cohort(schema, patients=make_patients(cells)).parse_table("patients").collect()["x"].to_list()


def synthesize_cells(tmp_path, cells):
    return round_trip_csv(tmp_path, n=1000, patients=make_patients(cells))["patients"]["x"]


def read_delimited(tmp_path, separator, cells, schema=None, **other_columns):
    text = pl.DataFrame(make_patients(cells, **other_columns)).write_csv(separator=separator)
    return ehrsatz.read(write_csv_tables(tmp_path, patients=text), schema)["patients"]["x"][0]


@pytest.mark.parametrize(
    ("separator", "cells", "other_cell", "expected"),
    [
        (";", ["7,350", *PH_CELLS], "a", 7.35),
        (",", ["7,350", *PH_CELLS], "1,5", 7.35),
        (";", ["7.350", *(f"{amount:,}".replace(",", ".") for amount in AMOUNTS)], "1,5", 7350),
        (";", ["7.350", "950", "820", "640", "1.200"], "a", 7350),
        (",", ["7,350", *(f"{amount:,}" for amount in AMOUNTS)], "a", 7350),
        (",", ["7.350", "7.412"], "a", 7.35),
    ],
)
def test_mark_before_three_digits_is_decided_by_evidence(tmp_path, separator, cells, other_cell, expected):
    assert read_delimited(tmp_path, separator, cells, other=other_cell) == expected


@pytest.mark.parametrize(("separator", "mark"), [("\t", ","), (",", ","), (";", ".")])
def test_undecidable_mark_requires_a_schema(tmp_path, separator, mark):
    cells = [cell.replace(",", mark) for cell in ["7,350", *PH_CELLS]]
    with pytest.raises(ehrsatz.InputError, match=r"decimal_mark: '.'.* for decimals.*decimal_mark: '.'"):
        read_delimited(tmp_path, separator, cells)
    assert (
        read_delimited(tmp_path, separator, cells, {"tables": {"patients": {"columns": {"x": {"decimal_mark": mark}}}}})
        == 7.35
    )


def test_six_digit_amounts_are_not_code_lists():
    assert read_cells(["100,000.00", "250,401.50"]) == [100_000, 250_401.5]


@settings(max_examples=15, derandomize=True)
@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=8),
    st.sampled_from(["{}", "{} kg", "{}%", "${}", "{} €", "{} mmol/L", "{}歳"]),
    st.sampled_from(["-{}", "\u2212{}", "({})"]),
    st.sampled_from([{}, str.maketrans(",.", ".,"), str.maketrans(",.", " ,"), FULL_WIDTH]),
)
def test_notations_parse_as_the_clean_values(cents, template, negative, translation):
    values = [value / 100 for value in cents]
    cells = [(negative if value < 0 else "{}").format(template.format(f"{abs(value):,.2f}")) for value in values]
    assert read_cells([cell.translate(translation) for cell in cells]) == values


def test_notations_are_written_back_and_pass_the_release_scan(tmp_path):
    cells_by_regex = {
        r"\d+ kg": [f"{weight} kg" for weight in WEIGHTS],
        r"\$(\d+,)?\d{1,3}|\(\$(\d+,)?\d{1,3}\)": [
            f"${amount:,}" if amount > 30_000 else f"(${amount:,})" for amount in AMOUNTS
        ],
        r"[\uff10-\uff19]+": [str(amount % 97).translate(FULL_WIDTH) for amount in AMOUNTS],
        r"1\d\d/1?\d\d": [
            f"{weight + 60}/{weight * 3 // 4 + index % 20}" for index, weight in enumerate(WEIGHTS[::-1])
        ],
        r"(0[89]|1[0-6]):[0-5]\d": [f"{8 + amount % 9:02}:{amount % 60:02}" for amount in AMOUNTS],
        r"\d(\.\d)? mmol/L|\d{3}(\.\d)? mg/dL": [
            f"{4 + amount % 49 / 10:.1f} mmol/L" if amount % 2 else f"{100 + amount % 50} mg/dL" for amount in AMOUNTS
        ],
    }
    columns = dict(zip("abcdef", cells_by_regex.values(), strict=True))
    real_directory = write_csv_tables(tmp_path / "real", patients={"id": range(400), **columns})
    cohort = ehrsatz.read(real_directory)
    assert cohort["patients"]["a"].to_list() == WEIGHTS
    ehrsatz.synthesize(cohort, tmp_path / "out", model="independent", report=False, seed=0)
    synthetic = pl.read_csv(tmp_path / "out" / "patients.csv", infer_schema=False).drop("id")
    for cells, regex in zip(synthetic, cells_by_regex, strict=True):
        assert cells.str.contains(f"^({regex})$").sum() == len(cells) and cells.n_unique() > 30, cells
    write_schema(cohort.schema, tmp_path / "schema.yaml")
    assert ehrsatz.read(real_directory, tmp_path / "schema.yaml").schema.model_dump() == cohort.schema.model_dump()


def test_unit_stays_in_a_typed_file(tmp_path):
    ehrsatz.write(make_cohort(patients=make_patients(["72 kg", "80 kg"])), tmp_path / "out", format="parquet")
    assert pl.read_parquet(tmp_path / "out" / "patients.parquet")["x"].to_list() == ["72 kg", "80 kg"]


def test_evidence_has_counts_and_no_cell():
    evidence = str(make_cohort(patients=make_patients([f"{amount}.25" for amount in AMOUNTS])).evidence)
    assert "x: 100% of 400 values are numbers" in evidence and ".25" not in evidence


def test_pounds_among_kilograms_are_converted():
    cells = [f"{weight} kg" if index % 4 else f"{weight / 0.45359237:.0f} lb" for index, weight in enumerate(WEIGHTS)]
    assert read_cells(cells) == WEIGHTS


def test_rare_unit_on_another_scale_is_not_read_as_a_number():
    assert read_cells([*map(str, WEIGHTS), "190 lb", "210 lb"])[-2:] == [None, None]


def test_inconvertible_units_stay_with_their_event_type(tmp_path):
    units = {"glucose": "mmol/L", "sodium": "mEq/L"}
    tests = ["glucose", "sodium"] * 400
    values = [f"{WEIGHTS[index // 2] / 10 + 130 * (index % 2):.1f} {units[test]}" for index, test in enumerate(tests)]
    labs = {"id": np.arange(800) // 4, "test": tests, "value": values}
    synthetic = round_trip_csv(tmp_path, patients={"id": range(200)}, labs=labs)["labs"].drop_nulls("value")
    assert set(synthetic["value"].str.split(" ").list.last()) == set(units.values())
    is_high = synthetic["value"].str.split(" ").list.first().cast(pl.Float64) > 100
    assert is_high.equals(synthetic["test"] == "sodium")


def test_stages_with_a_letter_stay_categories():
    assert read_cells(["1", "2", "4", "4s"] * 20) == ["1", "2", "4", "4s"] * 20


def test_clock_time_is_no_follow_up_and_keeps_its_dtype():
    times = [time(8 + amount % 9, amount % 60) for amount in AMOUNTS]
    cohort = make_cohort(patients={"id": range(400), "time": times}, labs={"id": [*range(400)] * 2, "day": WEIGHTS * 2})
    assert cohort.schema.follow_up == []
    assert fit_and_sample(cohort, model="independent")["patients"]["time"].is_between(time(8), time(17)).sum() == 400


@pytest.mark.parametrize("values", [["Yes", "No"], WEIGHTS, ["a", "b", "c"], [make_date(day) for day in WEIGHTS]])
def test_frequent_answers_come_back_apart_from_blank(tmp_path, values):
    cells = [str(values[index % len(values)]) for index in range(237)]
    synthetic = synthesize_cells(tmp_path, [*cells, *["Not recorded"] * 80, *[None] * 80, *["[Lost by ward]"] * 3])
    assert synthetic.eq_missing("Not recorded").mean() == pytest.approx(0.2, abs=0.05)
    assert synthetic.null_count() > 100 and "[Lost by ward]" not in synthetic


@pytest.mark.parametrize(
    "code_counts",
    [{777: 9, 888: 14, 999: 12}, {777: 4, 888: 4, 999: 4}, {-1: 6, -9: 6, -99: 30, 9999: 11}, {0: 5, -1: 7, 996: 1}],
)
def test_no_value_is_sampled_between_the_bulk_and_outlying_codes(tmp_path, code_counts):
    codes = [code for code, count in code_counts.items() for _ in range(count)]
    synthetic = synthesize_cells(tmp_path, [*WEIGHTS, *codes]).cast(pl.Int64)
    expected = {code for code, count in code_counts.items() if count >= 11}
    assert set(synthetic.filter(~synthetic.is_between(50, 110))) == expected


@pytest.mark.parametrize("dtype", [pl.String, pl.Int64])
def test_long_integers_come_back_exactly(dtype):
    codes = pl.Series([12345678901234561, 12345678901234562, 12345678901234563, 22298006] * 30).cast(dtype)
    synthetic = fit_and_sample(make_cohort(patients=make_patients(codes)), model="independent")["patients"]["x"]
    assert set(synthetic) == set(codes)


def test_code_name_does_not_make_a_measurement_a_code():
    rng = np.random.default_rng(0)
    columns = {
        "CD4": [str(round(value)) if value > 250 else "not tested" for value in rng.normal(450, 100, 400)],
        "drg": rng.integers(1, 200, 400),
        "code": rng.choice(rng.normal(500, 100, 40).astype(int), 400),
    }
    columns = make_cohort(patients={"id": range(400), **columns}).schema.patient_table.columns
    assert [column.type for column in columns.values()] == ["key", "integer", "code", "code"]


def test_trailing_zeros_follow_the_magnitude(tmp_path):
    cells = [f"0.{weight - 20}" if index % 2 else str(weight) for index, weight in enumerate(WEIGHTS)]
    synthetic = synthesize_cells(tmp_path, cells)
    assert set(synthetic.filter(synthetic.str.starts_with("0")).str.len_chars()) == {4}
    assert not synthetic.str.ends_with(".00").any()


def test_scientific_notation_and_converted_units_pass_the_round_trip(caplog):
    weights = [f"{weight}.5 kg" if index % 2 else f"{weight * 2}lb" for index, weight in enumerate(WEIGHTS)]
    weights[1::4] = weights[::4] = [f"{weight}.5 kg" for weight in WEIGHTS[:100]]
    cohort = make_cohort(patients=make_patients([f"{amount:.2E}" for amount in AMOUNTS], weight=weights))
    ehrsatz.fit(cohort, model="independent", seed=0)
    assert "another unit" in caplog.text and "afterwards" not in caplog.text


def test_evidence_calls_only_a_declared_type_given():
    labs = {"id": np.arange(400) // 2, "row_id": range(400), "x": WEIGHTS}
    schema = {"tables": {"labs": {"columns": {"x": "integer"}}}}
    assert str(make_cohort(schema, patients={"id": range(200)}, labs=labs).evidence).count("the type is given") == 1


def test_zero_padded_measurements_and_times_keep_their_width(tmp_path):
    rng = np.random.default_rng(0)
    cells = [f"{value:06.1f}" for value in rng.normal(70, 10, 400)]
    times = [f"{8 + amount % 9:02}{amount % 60:02}{amount % 59:02}" for amount in AMOUNTS]
    synthetic = round_trip_csv(tmp_path, patients=make_patients(cells, y=times))["patients"]
    assert synthetic["x"].str.contains(r"^0\d{3}\.\d$").sum() == 400 and synthetic["x"].n_unique() > 100
    assert synthetic["y"].str.contains(r"^(0[89]|1[0-6])[0-5]\d[0-5]\d$").sum() == 400
