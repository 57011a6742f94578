"""Tests of the rows around a table's data, of unquoted text, and of reserved column names."""

import gzip
import tempfile
from pathlib import Path

import polars as pl
import pytest
import xlsxwriter
from helpers import fit_and_sample, make_cohort, write_csv_tables
from hypothesis import given, settings
from hypothesis import strategies as st

import ehrsatz
from ehrsatz.io import write_schema

HEADER = ["id", "sex", "age", "weight"]
ROWS = [[str(100 + index), "FM"[index % 2], str(20 + index), f"{60 + index}.5"] for index in range(40)]
FOOTERS = [
    [[], ["(40 rows affected)"], [], ["Completion time: 2024-05-01T10:00:00"]],
    [["(40 rows)"]],
    [["40 rows selected."]],
    [["Source: the registry", " 2024"], ["Confidential"]],
    [["Total", "", "1580", "3200"], ["Mean", "", "39.5", "80"]],
    [["合計", "", "1580", "3200"]],
]
INSERTS = [HEADER, ["--", "---", "---", "------"], ["Page 2 of 3"], ["Subtotal", "", "1", "2"]]
RESERVED_NAMES = ["*", "[*]", "^x$", "^.*$", "__time", "age__remark"]


def join_rows(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def read_text(directory, text, name="patients.csv", schema=None):
    (Path(directory) / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return ehrsatz.read(Path(directory) / name, schema)


def assert_has_clean_rows(cohort):
    cells = cohort.raw_tables["patients"].collect().select(pl.all().str.strip_chars())
    assert (cells.columns, list(map(list, cells.rows()))) == (HEADER, ROWS)


@settings(max_examples=15)
@given(
    st.sampled_from(FOOTERS),
    st.dictionaries(st.integers(1, 39), st.sampled_from(INSERTS), max_size=3),
    st.sampled_from([("patients.csv", ","), ("patients.csv", ";"), ("patients.tsv.gz", "\t"), ("patients.xlsx", "")]),
)
def test_footers_and_inserted_rows_are_skipped(footer, inserts, file):
    body = [item for index, row in enumerate(ROWS) for item in ([inserts[index], row] if index in inserts else [row])]
    rows, (name, separator) = [HEADER, *body, *footer], file
    with tempfile.TemporaryDirectory() as directory:
        if separator:
            assert_has_clean_rows(read_text(directory, join_rows(rows, separator), name))
            return
        with xlsxwriter.Workbook(Path(directory) / name) as book:
            sheet = book.add_worksheet()
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
        assert_has_clean_rows(ehrsatz.read(directory))


def format_markdown(rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


@pytest.mark.parametrize(
    ("text", "expected_warning"),
    [
        *((join_rows([HEADER, *ROWS, *footer]).rstrip(), "of notes or totals") for footer in FOOTERS[1:3]),
        (join_rows([HEADER, INSERTS[1], *ROWS]), "1 row of dashes"),
        (join_rows([HEADER, ["----+-----+----"], *ROWS, ["(40 rows)"]], " | "), "1 row of dashes"),
        (f"```csv\n{join_rows([HEADER, *ROWS])}```", "1 row of dashes or backticks"),
        (f"# Patients\n\n{format_markdown([HEADER, [':---:'] * 4, *ROWS])}\nEnd of table\n", "1 row of notes"),
        (f"+--+---+\n{format_markdown([HEADER])}+--+---+\n{format_markdown(ROWS)}+--+---+\n", "2 rows of dashes"),
        (join_rows([HEADER, ["", "", "-", "kg"], *ROWS]), "as further headers"),
        (join_rows([HEADER, ["", "", "y", "kg"], *ROWS[:9], HEADER, ["", "", "y", "kg"], *ROWS[9:]]), "repeated"),
    ],
    ids=range(9),
)
def test_tool_output_reads_like_clean_file_with_warning(tmp_path, caplog, text, expected_warning):
    assert_has_clean_rows(read_text(tmp_path, text))
    assert expected_warning in caplog.text


@pytest.mark.parametrize("last_row", [["140"], ["A17", "", "", ""], ["ABC", "F", "50", "60.5"]])
def test_last_patient_with_sparse_row_or_unusual_key_is_kept(tmp_path, last_row):
    assert len(read_text(tmp_path, join_rows([HEADER, *ROWS, last_row]))) == 41


def test_sparse_rows_with_rare_label_shape_are_kept(tmp_path):
    rows = [["Sodium", key, "1", "140", "mmol/L", "N"] for key, *_ in ROWS * 2]
    rows[5:5] = [["Chest X-ray", "101", "2"], ["Total", "102", "2", "3", "g", "N"]]
    cohort = read_text(tmp_path, join_rows([["test", "id", "day", "value", "unit", "flag"], *rows]))
    assert len(cohort["patients"]) == len(rows)


def test_footer_below_labels_with_spaces_is_skipped(tmp_path):
    rows = [[f"Ward {key}", *cells] for key, *cells in ROWS]
    assert len(read_text(tmp_path, join_rows([["ward", *HEADER[1:]], *rows, ["Exported on 1 May 2024"]]))) == 40


def test_row_split_by_unquoted_line_break_is_rejected(tmp_path):
    with pytest.raises(ehrsatz.InputError, match="row 3: this row continues on the next line"):
        read_text(tmp_path, join_rows([HEADER, *ROWS[:2], ["102", "not\nstated", "22", "62.5"], *ROWS[3:]]))
    short_rows = [row[: 2 + index % 2] for index, row in enumerate(ROWS[:30])]
    assert len(read_text(tmp_path, join_rows([HEADER, *ROWS[30:], *short_rows[::2], *short_rows[1::2]]))) == 40


def test_space_separated_table_requires_declared_separator(tmp_path):
    with pytest.raises(ehrsatz.InputError, match="separated by spaces"):
        read_text(tmp_path, join_rows([HEADER, *ROWS], " "))
    schema = {"tables": {"patients": {"separator": " "}}}
    assert_has_clean_rows(read_text(tmp_path, join_rows([HEADER, *ROWS], " "), schema=schema))


def test_txt_file_is_read_if_named(tmp_path):
    assert_has_clean_rows(read_text(tmp_path, join_rows([HEADER, *ROWS], "\t"), "patients.txt"))
    with pytest.raises(ehrsatz.InputError, match="name its table in a schema"):
        ehrsatz.read(tmp_path)
    assert_has_clean_rows(ehrsatz.read(tmp_path, {"tables": {"patients": {}}}))


@settings(max_examples=10)
@given(st.lists(st.text('a",', min_size=1, max_size=4), max_size=3), st.sampled_from(['5" x', '"A" b', '"a', 'a"']))
def test_unquoted_tsv_round_trips(cells, malformed_cell):
    rows = [[str(index), cell, "1"] for index, cell in enumerate([*cells, malformed_cell, "b"])]
    text = join_rows([["id", "device", "count"], *rows], "\t")
    with tempfile.TemporaryDirectory() as directory:
        cohort = read_text(directory, text)
        assert list(map(list, cohort.raw_tables["patients"].collect().rows())) == rows
        ehrsatz.write(cohort, Path(directory) / "out")
        assert (Path(directory) / "out" / "patients.csv").read_text() == text


def test_unquoted_tsv_passes_release_scan(tmp_path):
    rows = [[*row, ['"Long" cast', '2" tube'][index % 2]] for index, row in enumerate(ROWS)]
    cohort = read_text(tmp_path, join_rows([[*HEADER, "device"], *rows], "\t"))
    ehrsatz.synthesize(cohort, tmp_path / "out", model="independent", report=False, seed=0)
    lines = (tmp_path / "out" / "patients.csv").read_text().splitlines()
    assert {line.split("\t")[-1] for line in lines[1:]} == {'"Long" cast', '2" tube'}


def make_reserved_table(rng):
    return {"__patient": range(60), "age": rng.integers(20, 90, 60)} | {
        name: rng.choice([1, 2], 60) for name in RESERVED_NAMES
    }


@pytest.mark.parametrize("format", ["csv", "parquet", "xlsx"])
def test_reserved_column_names_round_trip(tmp_path, rng, format):
    table = make_reserved_table(rng)
    ehrsatz.write(make_cohort(patients=table), tmp_path / "real", format=format)
    ehrsatz.synthesize(ehrsatz.read(tmp_path / "real"), tmp_path / "out", model="independent", report=False, seed=0)
    read_file = {
        "csv": pl.read_csv,
        "parquet": pl.read_parquet,
        "xlsx": lambda path: pl.read_excel(path, has_header=False),
    }
    output = read_file[format](tmp_path / "out" / f"patients.{format}")
    assert list(output.row(0) if format == "xlsx" else output.columns) == list(table)
    assert set(map(int, output.row(-1)[2:])) <= {1, 2}


def test_schema_accepts_reserved_column_names(tmp_path, rng):
    directory = write_csv_tables(tmp_path / "real", patients=make_reserved_table(rng))
    schema = {"outcome": {"column": "*", "event": 1}, "tables": {"patients": {"columns": {"^x$": "drop"}}}}
    write_schema(ehrsatz.read(directory, schema).schema, tmp_path / "schema.yaml")
    ehrsatz.write(
        fit_and_sample(ehrsatz.read(directory, tmp_path / "schema.yaml"), model="independent"), tmp_path / "out"
    )
    rows = pl.read_csv(tmp_path / "out" / "patients.csv").rows(named=True)
    assert [name for name in rows[0] if all(row[name] is None for row in rows)] == ["^x$"]
