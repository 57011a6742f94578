"""Tests of CDISC SDTM, on a small invented trial."""

import numpy as np
import polars as pl
import pyreadstat
import pytest
from helpers import make_date, write_csv_tables
from standard_helpers import assert_resolves, assert_written_schema_reads_alike, synthesize_csv, synthesize_directory

SUBJECT_COUNT, ROW_COUNT = 60, 240
STUDY = {"STUDYID": "ABC-20417"}


def make_domains(rng):
    subjects = [f"ABC-20417-{700 + index % 3}-{1001 + index}" for index in range(SUBJECT_COUNT)]
    starts, indices = rng.integers(0, 300, SUBJECT_COUNT), np.arange(ROW_COUNT)
    rows = STUDY | {"USUBJID": np.repeat(subjects, 4)}
    dates = [str(make_date(starts[index // 4] + 14 * (index % 4 // 2))) for index in indices]
    onsets = [date[:7] if index % 5 == 0 else date for index, date in enumerate(dates)]
    results = np.where(indices % 2, rng.normal(98, 1, ROW_COUNT), rng.normal(170, 9, ROW_COUNT))
    domains = {
        "dm": STUDY
        | {"DOMAIN": "DM", "USUBJID": subjects, "SUBJID": [subject[-4:] for subject in subjects]}
        | {"RFSTDTC": [str(make_date(day)) for day in starts], "SITEID": [subject[-8:-5] for subject in subjects]}
        | {"SEX": rng.choice(["F", "M"], SUBJECT_COUNT), "ARMCD": ["RESCUE", *rng.choice(["PBO", "ACT"], 59)]},
        "vs": rows
        | {"DOMAIN": "VS", "VSSEQ": indices % 4 + 1.0, "VSTESTCD": ["HEIGHT", "TEMP"] * 120, "VSDTC": dates}
        | {"VSORRES": [f"{result:05.1f}" for result in results], "VISITNUM": indices % 4 // 2 + 1.0},
        "ae": rows
        | {"DOMAIN": "AE", "AESEQ": indices % 4 + 1.0, "AESTDTC": onsets}
        | {"AEDECOD": rng.choice(["HEADACHE", "NAUSEA"], ROW_COUNT)},
        "suppae": rows
        | {"RDOMAIN": "AE", "IDVAR": "AESEQ", "IDVARVAL": (indices % 4 + 1).astype(str), "QNAM": "AETRTEM"}
        | {"QVAL": rng.choice(["Y", "N"], ROW_COUNT)},
        "suppdm": STUDY
        | {"RDOMAIN": "DM", "USUBJID": subjects, "IDVAR": "", "IDVARVAL": "", "QNAM": "ITT", "QVAL": "Y"},
        "relrec": rows | {"IDVAR": ["AESEQ", "VSSEQ"] * 120, "IDVARVAL": (indices % 4 + 1).astype(str)},
        "ta": STUDY | {"DOMAIN": "TA", "ARMCD": ["PBO", "ACT", "RESCUE"], "TAETORD": 1.0, "ETCD": ["A", "B", "C"]},
        "te": STUDY | {"DOMAIN": "TE", "ETCD": ["A", "B", "C"], "ELEMENT": ["Placebo", "Active", "Rescue"]},
        "tv": STUDY | {"DOMAIN": "TV", "VISITNUM": [1.0, 2.0], "VISIT": ["BASELINE", "WEEK 2"], "VISITDY": [1.0, 15.0]},
        "ts": STUDY | {"DOMAIN": "TS", "TSSEQ": 1.0, "TSPARMCD": ["SSTDTC", "ACTSUB"], "TSVAL": ["2020-01-03", "60"]},
    }
    return {name: pl.DataFrame(table) for name, table in domains.items()}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return synthesize_csv(tmp_path_factory.mktemp("sdtm"), **make_domains(np.random.default_rng(0)))


def test_domains_keep_their_keys_results_and_partial_dates(output):
    assert output["dm"]["subjid"].n_unique() == len(output["dm"]) == SUBJECT_COUNT
    for name in ("vs", "ae"):
        rows = output[name]
        assert_resolves(rows, ["studyid", "usubjid"], output["dm"])
        assert (
            rows.select(pl.col(f"{name}seq").cast(float) == pl.int_range(pl.len()).over("usubjid") + 1)
            .to_series()
            .all()
        )
    assert output["vs"].filter(vstestcd="TEMP")["vsorres"].cast(float).is_between(90, 105).all()
    assert set(output["ae"]["aestdtc"].str.len_chars()) == {7, 10}


def test_supplemental_qualifiers_refer_to_one_record_each(output):
    events = output["ae"].with_columns(pl.col("aeseq").str.strip_suffix(".0"))
    assert_resolves(output["suppae"], ["usubjid", "idvarval"], events, ["usubjid", "aeseq"])
    assert_resolves(output["relrec"].filter(idvar="AESEQ"), ["usubjid", "idvarval"], events, ["usubjid", "aeseq"])
    for name in ("suppae", "suppdm"):
        assert output[name].n_unique(["usubjid", "idvarval", "qnam"]) == len(output[name]) > 20


def test_trial_design_keeps_the_released_arms_and_visits(output):
    assert output["ta"].rows() == [("ABC-20417", "TA", "PBO", "1.0", "A"), ("ABC-20417", "TA", "ACT", "1.0", "B")]
    assert output["te"]["element"].to_list() == ["Placebo", "Active"]
    assert output["tv"]["visitdy"].to_list() == ["1.0", "15.0"]
    assert output["ts"].is_empty()


def test_written_schema_gives_the_same_reading(rng, tmp_path):
    assert_written_schema_reads_alike(write_csv_tables(tmp_path / "real", **make_domains(rng)), tmp_path)


def test_transport_files_keep_their_labels(rng, tmp_path):
    labels = {
        "USUBJID": "Unique Subject Identifier",
        "STUDYID": "Study Identifier",
        "SUBJID": "Subject Identifier for the Study",
    }
    labels |= {"VSTESTCD": "Vital Signs Test Short Name", "QNAM": "Qualifier Variable Name", "VISIT": "Visit Name"}
    (tmp_path / "real").mkdir()
    domains = make_domains(rng)
    for name, rows in domains.items():
        options = {"table_name": name.upper(), "column_labels": [labels.get(column) for column in rows.columns]}
        pyreadstat.write_xport(rows, tmp_path / "real" / f"{name}.xpt", file_format_version=5, **options)
    synthesize_directory(tmp_path / "real", tmp_path / "synthetic")
    for name, real_rows in domains.items():
        rows, metadata = pyreadstat.read_xport(tmp_path / "synthetic" / f"{name}.xpt", output_format="polars")
        assert metadata.column_labels == [labels.get(column) for column in real_rows.columns]
        assert name == "ts" or (rows.schema == real_rows.schema and set(rows["STUDYID"]) == {"ABC-20417"})
