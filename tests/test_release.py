"""Test that private text is never released, and that the scan blocks the output if a protection is disabled."""

import logging
import zipfile
from dataclasses import replace

import numpy as np
import polars as pl
import pyreadstat
import pytest
import xlsxwriter
from helpers import make_date, read_csv_as_strings, write_csv_tables
from hypothesis import given
from hypothesis import strategies as st

import ehrsatz
from ehrsatz.inference import column_types, key_columns, key_ranges, table_links
from ehrsatz.io.formats import delimited_sample
from ehrsatz.io.formulas import escape_formulas, unescape_formulas
from ehrsatz.pipeline import fitting, synthesis
from ehrsatz.preparation import selection
from ehrsatz.release import Screening
from ehrsatz.statistics import estimation

PATIENT_COUNT = 150
CODES = ["I10", "E11.9", "J18.9"]
NAME, RARE_DISEASE = "Margaret Ashworth", "Fabry"


def sample_values(values, row_count=PATIENT_COUNT, seed=0):
    return [values[index] for index in np.random.default_rng(seed).integers(len(values), size=row_count)]


def make_patients(**columns):
    keys = {"patient_id": range(1, PATIENT_COUNT + 1)}
    return pl.DataFrame(keys | {"age": sample_values(range(30, 80)), "sex": sample_values("FM", seed=1)} | columns)


def make_visits(key_name):
    """Return a table of visits in which the only person with `RARE_DISEASE` has 40 rows."""
    persons = make_patients(dob=[make_date(-9000 - 97 * index) for index in range(PATIENT_COUNT)]).drop(
        "age", "patient_id"
    )
    diagnoses = [RARE_DISEASE, *sample_values(["Asthma", "Gout"], PATIENT_COUNT - 1, 2)]
    persons = persons.with_columns(diagnosis=pl.Series(diagnoses))
    persons = persons.insert_column(0, pl.Series(key_name, [f"QX{81000 + index}" for index in range(PATIENT_COUNT)]))
    rows = persons[[0] * 38 + [*range(PATIENT_COUNT)] * 2]
    return rows.with_columns(weight=pl.Series(sample_values(range(50, 110), len(rows))))


def read_all_text(directory):
    """Return the names and the decompressed contents of the files below `directory`."""
    texts = []
    for path in (path for path in directory.rglob("*") if path.is_file()):
        texts += [str(path.relative_to(directory)), path.read_bytes().decode(errors="replace")]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                texts += [archive.read(member).decode(errors="replace") for member in archive.namelist()]
    return "\n".join(texts)


def synthesize(tmp_path, schema=None, report=False):
    cohort = ehrsatz.read(tmp_path / "real", schema)
    return ehrsatz.synthesize(cohort, tmp_path / "output", model="independent", seed=0, report=report)


def write_rare_category(directory):
    write_csv_tables(directory, patients=make_patients(diagnosis=[RARE_DISEASE] * 6 + ["Gout"] * (PATIENT_COUNT - 6)))
    return RARE_DISEASE


def write_surname_category(directory):
    write_csv_tables(
        directory,
        patients=make_patients(x1=sample_values(["Okafor", "Kowalski", "Lindqvist", "Nakamura", "Fernandez"])),
    )
    return "Kowalski"


def write_surnames_under_clinical_header(directory):
    write_csv_tables(
        directory, patients=make_patients(sign=sample_values(["Nyström", "Lindgren", "Åkesson", "Bergström"]))
    )
    return "Lindgren"


def write_korean_staff(directory):
    write_csv_tables(directory, patients=make_patients(담당의=sample_values(["김민준", "이서연", "박지훈"])))
    return "이서연"


def write_answers_with_names(directory):
    questions = ["smoker"] * PATIENT_COUNT + ["witness"] * PATIENT_COUNT
    answers = sample_values(["never", "former"]) + sample_values([NAME, "Peter Kowalski", "Maria Fernandez"])
    rows = {"patient_id": [*range(1, PATIENT_COUNT + 1)] * 2, "question": questions, "answer": answers}
    write_csv_tables(directory, patients=make_patients(), answers=rows)
    return "Ashworth"


def write_patient_table_like_dictionary(directory):
    deaths = {
        "code": CODES,
        "description": ["found at home", "ward seven", "collapsed at Tesco"],
        "date": [make_date(1)] * 3,
    }
    write_csv_tables(directory, patients=make_patients(code=sample_values(CODES)), deaths=deaths)
    return "Tesco"


def write_dictionary_with_contacts(directory):
    contacts = ["a.brandvold@example.org", "b.okoro@example.org", "c.weiss@example.org"]
    codes = {"code": CODES, "description": ["Hypertension", "Diabetes", "Pneumonia"], "lead": contacts}
    write_csv_tables(directory, patients=make_patients(code=sample_values(CODES)), codes=codes)
    return "brandvold"


def write_dictionary_with_rare_code(directory):
    codes = {"code": [*CODES, "E75.21"], "description": ["Hypertension", "Diabetes", "Pneumonia", RARE_DISEASE]}
    write_csv_tables(directory, patients=make_patients(code=["E75.21", *sample_values(CODES)[1:]]), codes=codes)
    return RARE_DISEASE


def write_headerless_table(directory):
    rows = make_patients(dob=[make_date(-9000 - 97 * index) for index in range(PATIENT_COUNT)])
    write_csv_tables(directory, patients=rows.write_csv(include_header=False))
    return f"1,{rows[0, 1]},{rows[0, 2]},{make_date(-9000)}"


def write_title_with_name(directory):
    write_csv_tables(directory, patients=f"Family study,Index case: {NAME},2024-05-01\n" + make_patients().write_csv())
    return "Ashworth"


def write_example_header_row(directory):
    header, _, body = make_patients(weight=sample_values(range(50, 99))).write_csv().partition("\n")
    write_csv_tables(directory, patients=f"{header}\ne.g. 4418290,e.g. 54,e.g. female,e.g. 71\n{body}")
    return "4418290"


def write_hidden_and_notes_sheets(directory):
    directory.mkdir()
    with xlsxwriter.Workbook(directory / "study.xlsx") as workbook:
        make_patients().write_excel(workbook, "patients")
        workbook.add_worksheet("Notes").write_column(0, 0, [f"{NAME} withdrew consent", "Checked in May"])
        hidden_sheet = workbook.add_worksheet("key")
        hidden_sheet.write_row(0, 0, [1, NAME, 4418290])
        hidden_sheet.hide()
    return "Ashworth"


def write_unknown_person_key(directory):
    write_csv_tables(directory, visits=make_visits("folio"))
    return RARE_DISEASE


def write_row_key_beside_person_key(directory):
    write_csv_tables(directory, visits=make_visits("folio").with_row_index("patient_id"))
    return RARE_DISEASE


def write_composite_person_key(directory):
    number = pl.col("folio").str.slice(2).cast(int) - 81000
    rows = make_visits("folio").select(
        centre_no=number // 15, seq=number % 15, birth_year=pl.col("dob").dt.year(), sex="sex", diagnosis="diagnosis"
    )
    write_csv_tables(directory, visits=rows)
    return RARE_DISEASE


def write_merged_cells(directory):
    rows = make_visits("folio").sort("folio")
    write_csv_tables(
        directory,
        visits=rows.with_columns(pl.when(pl.col("folio").is_first_distinct()).then(pl.col("folio", "sex", "dob"))),
    )
    return RARE_DISEASE


def write_person_as_column_name(directory):
    write_csv_tables(directory, patients=make_patients(**{f"relative of {NAME}": sample_values([0, 1])}))
    return "Ashworth"


def write_pivoted_staff(directory):
    surgeons = {
        f"surgeon_{name}": sample_values([0, 1], seed=len(name)) for name in ("Okafor", "Kowalski", "Fernandez")
    }
    write_csv_tables(directory, patients=make_patients(**surgeons))
    return "Kowalski"


def write_rare_code_as_column_name(directory):
    flags = {"I10.0": sample_values([0, 1]), "E75.21": [1] + [0] * (PATIENT_COUNT - 1)}
    write_csv_tables(directory, patients=make_patients(weight=sample_values(np.arange(50, 99, 0.5)), **flags))
    return "E75.21"


def write_name_as_file_name(directory):
    write_csv_tables(directory, **{f"family of {NAME}": make_patients()})
    return "Ashworth"


def write_file_for_each_patient(directory):
    write_csv_tables(directory, patients=make_patients(patient_id=range(4418290, 4418290 + PATIENT_COUNT)))
    for key in range(4418290, 4418293):
        write_csv_tables(directory / "vitals", **{f"vitals_{key}": {"patient_id": [key] * 3, "pulse": [70, 80, 90]}})
    return "4418291"


def write_bracketed_note(directory):
    write_csv_tables(
        directory, patients=make_patients(weight=["[refused by ashworth]", *map(str, sample_values(range(50, 99))[1:])])
    )
    return "ashworth"


def write_variable_label_with_name(directory):
    directory.mkdir()
    labels = {"age": "Age (estimated for Mrs Ashworth)"}
    pyreadstat.write_dta(make_patients().to_pandas(), directory / "patients.dta", column_labels=labels)
    return "Ashworth"


LEAKY_EXTRACTS = [
    function
    for name, function in list(globals().items())
    if name.startswith("write_") and function.__module__ == __name__
]


@pytest.mark.parametrize("write_extract", LEAKY_EXTRACTS)
def test_private_text_is_in_no_output_model_or_log(tmp_path, caplog, write_extract):
    secret = write_extract(tmp_path / "real")
    assert secret in read_all_text(tmp_path / "real")
    with caplog.at_level(logging.INFO, "ehrsatz"):
        result = synthesize(tmp_path)
    result.model.save(tmp_path / "output" / "model.ehrsatz")
    model_tables = [table.write_csv() for table in result.model.tables.values()]
    assert secret not in "\n".join([read_all_text(tmp_path / "output"), caplog.text, *model_tables])
    assert len(result.cohort) >= 0.9 * PATIENT_COUNT


def disable_threshold(monkeypatch):
    original_fit = synthesis.fit_training_split
    monkeypatch.setattr(
        synthesis,
        "fit_training_split",
        lambda cohort, options, *arguments: original_fit(cohort, replace(options, min_patients=1), *arguments),
    )


def disable_identifier_detection(monkeypatch):
    monkeypatch.setattr(column_types, "detect_identifier", lambda *_: None)


def disable_screening(monkeypatch):
    monkeypatch.setattr(fitting, "screen_cohort", lambda cohort, _: Screening(cohort, {}, []))


def disable_dictionary_check(monkeypatch):
    monkeypatch.setattr(table_links, "describes_persons", lambda *_: False)


def disable_dictionary_filter(monkeypatch):
    original_function = estimation.release_tables
    monkeypatch.setattr(
        estimation,
        "release_tables",
        lambda raw_tables, *arguments: (
            original_function(raw_tables, *arguments) | {"codes": raw_tables["codes"].collect()}
        ),
    )


def disable_header_check(monkeypatch):
    monkeypatch.setattr(delimited_sample, "is_data_row", lambda *_: False)


def disable_person_counting(monkeypatch):
    monkeypatch.setattr(key_columns, "find_person_columns", lambda _: [])
    monkeypatch.setattr(selection, "find_duplicate_patients", lambda _: None)


def disable_new_keys(monkeypatch):
    monkeypatch.setattr(key_ranges, "_choose_key_range", lambda *_: {"first_key": 1})


@pytest.mark.parametrize(
    ("disable_protection", "write_extract"),
    [
        (disable_threshold, write_rare_category),
        (disable_identifier_detection, write_surname_category),
        (disable_identifier_detection, write_korean_staff),
        (disable_screening, write_person_as_column_name),
        (disable_screening, write_rare_code_as_column_name),
        (disable_screening, write_name_as_file_name),
        (disable_screening, write_dictionary_with_contacts),
        (disable_screening, write_bracketed_note),
        (disable_screening, write_variable_label_with_name),
        (disable_dictionary_check, write_patient_table_like_dictionary),
        (disable_dictionary_filter, write_dictionary_with_rare_code),
        (disable_header_check, write_headerless_table),
        (disable_person_counting, write_row_key_beside_person_key),
        (disable_new_keys, write_rare_category),
    ],
)
def test_scan_withholds_output_when_a_protection_is_disabled(tmp_path, monkeypatch, disable_protection, write_extract):
    secret = write_extract(tmp_path / "real")
    disable_protection(monkeypatch)
    with pytest.raises(ehrsatz.PrivacyError, match="release scan") as error:
        synthesize(tmp_path)
    assert secret not in str(error.value)
    assert [path.name for path in tmp_path.iterdir()] == ["real"]


def test_scan_reads_the_report(tmp_path, monkeypatch):
    write_rare_category(tmp_path / "real")
    original_write = ehrsatz.Report.write_files

    def write_report_with_rare_value(report, directory):
        original_write(report, directory)
        html_path = directory / "report.html"
        html_path.write_text(html_path.read_text(encoding="utf-8") + f"<p>{RARE_DISEASE}</p>", encoding="utf-8")

    monkeypatch.setattr(ehrsatz.Report, "write_files", write_report_with_rare_value)
    with pytest.raises(ehrsatz.PrivacyError, match=r"in report\.html"):
        synthesize(tmp_path, report=True)


def test_eponyms_and_non_identifying_categories_are_kept(tmp_path):
    categories = {
        "race": ["White", "Black", "Asian"],
        "x1": ["Hodgkin", "Whipple", "Crohn", "Parkinson"],
        "referred_by": ["Self", "Family Doctor"],
        "residence": ["urban", "rural"],
    }
    columns = {name: sample_values(values, seed=len(name)) for name, values in categories.items()}
    write_csv_tables(tmp_path / "real", patients=make_patients(time_in_hospital=sample_values(range(1, 5)), **columns))
    synthesize(tmp_path)
    rows = read_csv_as_strings(tmp_path / "output", "patients")
    assert {name: set(rows[name]) for name in categories} == {name: set(values) for name, values in categories.items()}
    assert set(rows["time_in_hospital"]) == {"1", "2", "3", "4"}


def test_scan_counts_distinct_patients_across_whitespace_variants(tmp_path):
    drainage = {"patient_id": sorted([*range(1, 31)] * 4), "amount": ["Scant", "Scant ", " Scant", " Scant "] * 30}
    write_csv_tables(tmp_path / "real", patients=make_patients(), drainage=drainage)
    assert set(synthesize(tmp_path).cohort["drainage"]["amount"]) == {"Scant"}


def test_public_names_are_kept(tmp_path):
    write_person_as_column_name(tmp_path / "real")
    synthesize(tmp_path, {"public": [f"relative of {NAME}"]})
    assert f"relative of {NAME}" in read_csv_as_strings(tmp_path / "output", "patients").columns


def test_synthesize_rejects_columns_named_after_patients(tmp_path):
    series = {
        name: sample_values(range(60, 99), seed=len(name)) for name in (NAME, "Peter Kowalski", "Maria Fernandez")
    }
    write_csv_tables(tmp_path / "real", pulse={"date": list(map(make_date, range(PATIENT_COUNT)))} | series)
    with pytest.raises(ehrsatz.InputError, match="named after patients") as error:
        synthesize(tmp_path)
    assert "Ashworth" not in str(error.value)


def test_formulas_in_cells_and_headers_are_escaped(tmp_path):
    write_csv_tables(
        tmp_path / "real", patients=make_patients(**{"=A1": sample_values(["+SUM(B1)", "-B2+1", "+", "-ve"])})
    )
    synthesize(tmp_path)
    assert set(read_csv_as_strings(tmp_path / "output", "patients")["'=A1"]) == {"'+SUM(B1)", "'-B2+1", "+", "-ve"}


@given(st.lists(st.text("=+-@ a1(", min_size=1), min_size=1))
def test_escaping_formulas_is_invertible(cells):
    frame = pl.DataFrame({"cell": cells})
    escaped = escape_formulas(frame)
    assert not escaped["cell"].str.contains(r"^\s*[=@]").any()
    assert unescape_formulas(escaped).equals(frame)
