"""Test how dates are read and written back."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from helpers import fit_and_sample, make_cohort, read_csv_as_strings, round_trip_csv, write_csv_tables
from hypothesis import given, settings
from hypothesis import strategies as st

import ehrsatz
from ehrsatz.io import write_schema

DAYS = [date(2015, 1, 1) + timedelta(days=int(day)) for day in np.random.default_rng(0).integers(0, 2000, 300)]


def read_cells(cells, column_name="seen", schema=None, **other_columns):
    """Return the parsed values of a patient column with the raw `cells`."""
    cohort = make_cohort(schema, patients={"id": range(len(cells)), column_name: cells, **other_columns})
    return cohort.parse_table("patients").collect()[column_name].to_list()


def synthesize_cells(tmp_path, cells, column_name="seen"):
    return round_trip_csv(tmp_path, n=1000, patients={"id": range(len(cells)), column_name: cells})["patients"][
        column_name
    ]


def test_partial_dates_keep_the_rate_of_each_precision(tmp_path):
    cells = [f"{day}T10:15"[: (4, 7, 10, 10, 16)[index % 5]] for index, day in enumerate(DAYS)]
    assert read_cells(cells)[:2] == [datetime(DAYS[0].year, 7, 1), datetime(DAYS[1].year, DAYS[1].month, 15)]
    lengths = synthesize_cells(tmp_path, cells).str.len_chars()
    assert [(lengths == length).mean() for length in (4, 7, 10, 16)] == pytest.approx([0.2, 0.2, 0.4, 0.2], abs=0.05)


def test_placeholders_and_words_among_dates_come_back(tmp_path):
    patterns = ["%d-%b-%Y", "%d-%b-%Y", "UN-%b-%Y", "UN-UNK-%Y", "ongoing"]
    cells = [day.strftime(patterns[index % 5]).upper() for index, day in enumerate(DAYS)]
    synthetic = synthesize_cells(tmp_path, cells).drop_nulls().str.replace_all(r"\d", "0")
    assert {"UN-UNK-0000", "UN-JUL-0000", "00-JUL-0000", "ONGOING"} <= set(synthetic)


@pytest.mark.parametrize(
    ("pattern", "month_names", "expected_regex"),
    [
        ("{0.day} {1} {0.year}", "janv. févr. mars avr. mai juin juil. août sept. oct. nov. déc.", r"\d\d? \S+ \d{4}"),
        ("{0:%d}-{1}-{0.year}", "ENE FEB MAR ABR MAY JUN JUL AGO SEP OCT NOV DIC", r"\d\d-\w+-\d{4}"),
        ("{0.year}年{0.month}月{0.day}日", "", r"\d{4}年[1-9]\d?月[1-9]\d?日"),
    ],
)
def test_dates_in_other_languages_round_trip(tmp_path, pattern, month_names, expected_regex):
    names = month_names.split() or [""] * 12
    cells = [pattern.format(day, names[day.month - 1]) for day in DAYS]
    assert read_cells(cells) == DAYS
    synthetic = synthesize_cells(tmp_path, cells)
    assert synthetic.str.contains(f"^{expected_regex}$").all() and synthetic.str.contains_any(names).all()


@settings(max_examples=12, derandomize=True)
@given(
    st.sampled_from(["%y-%m-%d", "%d/%m/%y", "%m-%d-%Y", "%d%b%Y", "%A, %B %d, %Y", "%Y. %m. %d.", "%Y년 %m월 %d일"]),
    st.integers(-6000, 1000),
)
def test_date_patterns_parse_as_the_dates(pattern, day_offset):
    days = [day + timedelta(days=day_offset) for day in DAYS]
    assert read_cells([day.strftime(pattern) for day in days]) == days


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1st May 2019", "22nd March 2018"], [date(2019, 5, 1), date(2018, 3, 22)]),
        (["令和元年5月1日", "平成30年3月22日"], [date(2019, 5, 1), date(2018, 3, 22)]),
    ],
)
def test_ordinals_and_era_years(cells, expected):
    assert read_cells(cells) == expected


@pytest.mark.parametrize("pattern", ["%Y-%m", "%m/%Y", "%B %Y"])
def test_year_month_column_is_a_date(pattern):
    assert read_cells([day.strftime(pattern) for day in DAYS]) == [day.replace(day=1) for day in DAYS]


@pytest.mark.parametrize("cells", [["2009-10", "2010-11", "2011-12"], ["1/1000", "1/4000", "1/8000"]])
def test_financial_years_and_titres_are_not_months(cells):
    assert read_cells(cells * 20) == cells * 20


def test_serial_dates_need_a_date_name_or_date_text(tmp_path):
    serials = [str((day - date(1899, 12, 30)).days) for day in DAYS]
    assert read_cells(serials, "visit_date") == DAYS
    assert read_cells([*serials[:200], *map(str, DAYS[200:])], "x") == DAYS
    assert read_cells(serials, "income") == list(map(int, serials))
    assert synthesize_cells(tmp_path, serials, "visit_date").cast(pl.Int64).is_between(42_000, 44_100).all()


@pytest.mark.parametrize(("winter", "summer"), [("+10:00", "+10:00"), ("Z", "+01:00"), ("+1100", "+1000")])
def test_utc_offsets_follow_the_season_and_times_stay_local(tmp_path, winter, summer):
    cells = [f"{day}T09:30:00{summer if 4 <= day.month <= 9 else winter}" for day in DAYS]
    assert {timestamp.hour for timestamp in read_cells(cells)} == {9}
    synthetic = synthesize_cells(tmp_path, cells)
    assert {cell[19:] for cell in synthetic if cell[5:7] in ("01", "12")} == {winter}
    assert {cell[19:] for cell in synthetic if cell[5:7] in ("06", "07")} == {summer}


def shift_years(days, first_year, year_count):
    return [day.replace(day=min(day.day, 28), year=first_year + index % year_count) for index, day in enumerate(days)]


@pytest.mark.parametrize(("first_year", "year_count"), [(1940, 50), (1912, 20), (1921, 94), (2005, 10)])
def test_two_digit_birth_years_precede_the_other_dates(first_year, year_count):
    births = shift_years(DAYS, first_year, year_count)
    columns = {"dob": births, "seen": DAYS}
    cohort = make_cohort(patients={name: [f"{day:%d/%m/%y}" for day in days] for name, days in columns.items()})
    assert cohort["patients"].to_dict(as_series=False) == columns


def test_two_digit_years_are_contiguous_in_a_round_window():
    days = shift_years(DAYS, 1953, 60)
    cohort = make_cohort(patients={"id": range(300), "operated": [f"{day:%d-%b-%y}" for day in days]})
    assert cohort["patients"]["operated"].to_list() == days
    assert cohort.schema.patient_table.columns["operated"].first_year == 1950


def test_constant_day_outranks_the_order_of_other_columns():
    births = [day.replace(day=1) for day in shift_years(DAYS, 1940, 40)]
    assert read_cells([f"{day:%m/%d/%Y}" for day in births], "dob", other=[f"{day:%d/%m/%Y}" for day in DAYS]) == births


def test_day_order_follows_from_the_order_within_rows():
    days = [day.replace(day=day.day % 12 + 1) for day in DAYS]
    later_cells = [f"{day + timedelta(days=index % 20):%d/%m/%Y}" for index, day in enumerate(days)]
    assert read_cells([f"{day:%m/%d/%Y}" for day in days], later=later_cells) == days


def test_day_order_is_not_borrowed_if_days_stay_low_beyond_chance():
    cells = [f"{day.replace(day=day.day % 12 + 1):%m/%d/%Y}" for day in DAYS]
    with pytest.raises(ehrsatz.InputError, match=r"format: '%d/%m/%Y'.*format: '%m/%d/%Y'"):
        read_cells(cells, other=[f"{day:%d/%m/%Y}" for day in DAYS[::-1]])


TIMESTAMPS = [datetime(day.year, day.month, day.day, index % 24, index * 7 % 60) for index, day in enumerate(DAYS)]


@pytest.mark.parametrize(
    "pattern", ["%Y%m%d", "%Y%m%d.0", "%d%m%Y", "%-d%m%Y", "%m%d%Y", "%y%m%d", "%d%m%y", "%Y%m", "%Y%m%d%H%M%S"]
)
def test_compact_dates_need_no_date_name(pattern):
    values = read_cells([*(timestamp.strftime(pattern) for timestamp in TIMESTAMPS), "0", "00000000", "99999999"], "x")
    assert [value.strftime(pattern) for value in values[:-3]] == [value.strftime(pattern) for value in TIMESTAMPS]
    assert values[-3:] == [None] * 3


def test_compact_dates_keep_their_spelling_and_dtype():
    columns = {"a": "%-d%m%Y", "b": "%Y%m%d%H%M"}
    patients = {name: [int(value.strftime(pattern)) for value in TIMESTAMPS] for name, pattern in columns.items()}
    synthetic = fit_and_sample(make_cohort(patients={"id": range(300), **patients}), model="independent")
    cells = synthetic.raw_tables["patients"].collect()
    assert {datetime.strptime(f"{cell:08}", "%d%m%Y").year for cell in cells["a"]} <= set(range(2015, 2021))
    assert cells["b"].is_between(2014_00_00_00_00, 2021_00_00_00_00).sum() == 300


def test_record_numbers_and_amounts_are_not_compact_dates():
    rng = np.random.default_rng(0)
    columns = {
        "serial": range(20190101, 20190401),
        "daily_counter": [f"{day:%Y%m%d}{index % 9 + 1:04}" for index, day in enumerate(DAYS)],
        "random_suffix": [f"{day:%Y%m%d}{rng.integers(10_000):04}" for day in DAYS],
        "short_suffix": [f"{day:%y%m%d}{index % 30 + 1:02}" for index, day in enumerate(DAYS)],
        "site_counter": [f"{2010 + index // 50}{index // 10 % 5 + 1:02}{index % 10 + 1:02}" for index in range(300)],
        "amount": rng.integers(100_000, 300_000, 300),
    }
    cohort = make_cohort(patients={"id": range(300), **columns})
    assert not cohort.schema.patient_table.get_columns_of_type("date", "timestamp")


def test_placeholder_dates_come_back_at_their_rate(tmp_path):
    patients = {
        "open": ["12/31/9999" if index % 2 else f"{day:%m/%d/%Y}" for index, day in enumerate(DAYS)],
        "epoch": [("1900-01-01 00:00:00", None, str(day), str(day))[index % 4] for index, day in enumerate(DAYS)],
        "rare": ["31DEC2999" if index < 3 else f"{day:%d%b%Y}".upper() for index, day in enumerate(DAYS)],
    }
    real_directory = write_csv_tables(tmp_path / "real", patients={"id": range(300), **patients})
    cohort = ehrsatz.read(real_directory)
    ehrsatz.synthesize(cohort, tmp_path / "out", model="independent", report=False, seed=0)
    synthetic = read_csv_as_strings(tmp_path / "out", "patients")
    assert synthetic["open"].eq_missing("12/31/9999").mean() == pytest.approx(0.5, abs=0.1)
    assert synthetic["epoch"].eq_missing("1900-01-01 00:00:00").mean() == pytest.approx(0.25, abs=0.1)
    assert set(synthetic["epoch"].drop_nulls().str.head(2)) == {"19", "20"} and synthetic["epoch"].null_count() > 40
    write_schema(cohort.schema, tmp_path / "schema.yaml")
    assert ehrsatz.read(real_directory, tmp_path / "schema.yaml").schema.model_dump() == cohort.schema.model_dump()


def test_placeholder_dates_come_back_in_a_typed_column():
    days = [(date(9999, 12, 31), None, day)[index % 3] for index, day in enumerate(DAYS)]
    synthetic = fit_and_sample(make_cohort(patients={"id": range(300), "x": days}), model="independent")["patients"]
    assert synthetic["x"].eq_missing(date(9999, 12, 31)).mean() == pytest.approx(1 / 3, abs=0.1)


def test_dates_truncated_to_a_shifted_year_are_not_placeholders():
    days = [date(2100 + index % 15, 1, 1) for index in range(300)]
    assert read_cells(list(map(str, days))) == days


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y%m%d%H%M%S+0100",
        "%Y%m%d %H%M",
        "%d-%b-%y %I.%M.%S.000000 %p",
        "%b %e %Y %l:%M%p",
        "%a %b %e %H:%M:%S %Y",
        "%Y-%m-%d-%H.%M.%S.000000",
        "%d.%m.%Y %H:%M CET",
    ],
)
def test_timestamps_of_database_exports(pattern):
    assert read_cells(pl.Series(TIMESTAMPS).dt.to_string(pattern), "x") == TIMESTAMPS
