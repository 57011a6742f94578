"""Test inclusion criteria, clinical rules and conditional sampling."""

import json
import stat
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import make_clinic_tables, make_cohort, make_date, run_cli, write_csv_tables
from hypothesis import given, settings
from hypothesis import strategies as st

import ehrsatz
from ehrsatz.models import MODELS
from ehrsatz.preparation import propose_orderings
from ehrsatz.simulation import FAULT_NAMES, simulate_registry

REGISTRY_SCHEMA_PATH = Path(__file__).parents[1] / "examples" / "registry.yaml"
TABLES = {
    "patients": {
        "id": ["a", "b", "c", "d"],
        "sex": ["F", "M", "M", None],
        "age": [30, 70, None, 17],
        "smoker": [True, False, False, True],
        "entry date": [make_date(0), make_date(10), make_date(20), make_date(30)],
        "death_date": [None, make_date(50), None, make_date(31)],
    },
    "stays": {
        "stay_id": [1, 2, 3],
        "id": ["a", "a", "b"],
        "start": [make_date(5), make_date(200), make_date(101)],
        "end": [make_date(7), make_date(199), make_date(103)],
    },
    "diagnoses": {
        "stay_id": [1, 2, 3, 3],
        "icd": ["O80.1", "I10", "O82", "E11.9"],
        "date": [make_date(6), make_date(2), make_date(102), None],
    },
}


def get_excluded_ids(section, statement):
    """Return the concatenated ids of the patients that `statement` excludes. `section` is "rules" or "include"."""
    cohort = make_cohort({section: {"it": statement}}, **TABLES)
    return "".join(ehrsatz.select(cohort).left_out["patient"])


@pytest.mark.parametrize(
    ("rule", "expected_ids"),
    [
        ("age between 18 and 69", "bd"),
        ("AGE >= 18", "d"),
        ("age is present", "c"),
        ("sex in (f, X)", "bc"),
        ("smoker = no", "ad"),
        ("stays.start <= stays.end", "a"),
        ("nothing after death_date", "b"),
        ("diagnoses.date >= stays.start", "a"),
        ("diagnoses.date is present", "b"),
        ("first(stays) - `entry date` <= 3 months", "b"),
        ("last(stays.end, diagnoses) < 2020-06-01", "a"),
        ("count(stays) <= 1", "a"),
        ("never sex = M and has O8*", "b"),
        ("never has icd between E10 and E14", "b"),
        ("if age < 18 or sex = F then not has stays", "a"),
        ("if death_date is present then death_date > `entry date` + 1 day", "d"),
    ],
)
def test_rule_excludes_only_non_null_violations(rule, expected_ids):
    assert get_excluded_ids("rules", rule) == expected_ids


@pytest.mark.parametrize(
    ("criterion", "expected_ids"),
    [
        ("age >= 18", "cd"),
        ("icd = I10", "bcd"),
        ("has e119", "acd"),
        ("first(stays) - `entry date` between 0 and 90 days", "bcd"),
    ],
)
def test_inclusion_criterion_excludes_false_and_null_results(criterion, expected_ids):
    assert get_excluded_ids("include", criterion) == expected_ids


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("agee > 3", "Perhaps it means age"),
        ("age >", "expected a column or a value but found the end"),
        ("age > 18 years", "unit of age is unknown"),
        ("death_date > age", "is a date and age is a number"),
        ("sex > F", "no order"),
        ("stay_id = 1", "stays.stay_id or diagnoses.stay_id"),
        ("__import__('os').system('x')", "expected a comparison"),
        ("(" * 500, "nested more than"),
        ("id is missing", "no patient is left"),
    ],
)
def test_invalid_rule_error_message(rule, message):
    with pytest.raises(ehrsatz.InputError, match=message):
        get_excluded_ids("rules", rule)


RULE_TOKENS = (
    "age sex smoker death_date stays stays.end icd 1 -2.5 2020-02-02 'x' x* days first( count( ( ) , = < + - ` "
)
RULE_TOKENS += "and or not has is missing between in if then never nothing after"


@settings(max_examples=150)
@given(st.lists(st.sampled_from(RULE_TOKENS.split()), max_size=7).map(" ".join) | st.text(max_size=20))
def test_arbitrary_rule_text_evaluates_or_raises_input_error(text):
    cohort = SMALL_COHORT.select_patients(np.arange(4))
    cohort.schema = cohort.schema.model_copy(update={"rules": {"it": text}})
    try:
        assert len(ehrsatz.select(cohort).cohort) > 0
    except ehrsatz.InputError as error:
        assert "'it'" in str(error)


SMALL_COHORT = make_cohort(**TABLES)


def test_prepare_excludes_exactly_the_injected_faults(tmp_path):
    ehrsatz.write(simulate_registry(600, transfer_count=200, fault_count=10), tmp_path / "raw")
    result = run_cli("prepare", tmp_path / "raw", "--schema", REGISTRY_SCHEMA_PATH, "-o", tmp_path / "kept")
    attrition, months = json.loads((tmp_path / "kept" / "report.json").read_text())["tables"]
    removed_counts = {step: int(patient_count) for step, patient_count, *_ in attrition["rows"] if patient_count != "0"}
    assert removed_counts == {"first treated here": 200} | dict.fromkeys(FAULT_NAMES, 2)
    assert "400 patients within 3 months" in result.stdout
    assert sum(int(row[1]) for row in months["rows"]) == 600
    included, exclusions_path = ehrsatz.read(tmp_path / "kept"), tmp_path / "kept.left-out.csv"
    assert len(included) == 390
    assert set(pl.read_csv(exclusions_path)["patient"]) == set(range(1, 601)) - set(map(int, included.patient_keys))
    assert not stat.S_IMODE(exclusions_path.stat().st_mode) & 0o077


@pytest.mark.parametrize("model", MODELS)
def test_sample_satisfies_rules_for_each_model(model, caplog):
    rules = ["never sex = F and has V5861", "if died = 1 then not has 0389", "count(diagnoses) <= 3"]
    synthetic = ehrsatz.fit(
        make_cohort({"rules": rules}, **make_clinic_tables(300)), model=model, seed=0, epochs=2
    ).sample(300, seed=0)
    rows = synthetic["diagnoses"].join(synthetic["patients"], on="id")
    assert synthetic["patients"]["id"].to_list() == list(range(1000, 1300))
    assert rows.filter(sex="F", code="V5861").is_empty()
    assert rows.filter(died=1, code="0389").is_empty()
    assert rows["id"].value_counts()["count"].max() <= 3
    assert "real patients: never sex = F" in caplog.text
    assert ("Drew again" in caplog.text) == any(synthetic.provenance["redrawn"].values())


def test_autoregressive_model_masks_pair_that_independent_model_resamples():
    # The pair is too rare to be inferred as forbidden from the token statistics, so only the rule masks it.
    patients = {"id": range(400), "ward": ["x"] * 20 + ["y"] * 380}
    codes = {"id": [*range(400), *range(100, 140)], "code": ["A"] * 400 + ["B"] * 40}
    cohort = make_cohort({"rules": {"it": "never ward = x and has B"}}, patients=patients, codes=codes)
    rejection_rates = [
        ehrsatz.fit(cohort, model=model, seed=0, epochs=1).sample(4000, seed=0).provenance["redrawn"]["it"]
        for model in ("autoregressive", "independent")
    ]
    assert rejection_rates[0] == 0 < rejection_rates[1]


def test_unsatisfiable_rules_raise_input_error():
    model = ehrsatz.fit(
        make_cohort({"rules": ["age is present"]}, **make_clinic_tables()), model="medgan", seed=0, epochs=1
    )
    with pytest.raises(ehrsatz.InputError, match=r"cannot be met.*age is present"):
        model.sample()
    tables = make_clinic_tables()
    tables["patients"] = tables["patients"].with_columns(surname=pl.lit("X"))
    with pytest.raises(ehrsatz.InputError, match="never learnt"):
        ehrsatz.fit(make_cohort({"rules": ["surname is present"]}, **tables))


def test_exclusions_file_is_outside_output_directory(tmp_path):
    (tmp_path / "schema.yaml").write_text("include: [age >= 30]\nrules:\n  - futime > 40\n")
    options = "--schema", tmp_path / "schema.yaml", "--model", "independent", "--seed", 0
    assert (
        run_cli(
            "synthesize", write_csv_tables(tmp_path / "data", **make_clinic_tables()), "-o", tmp_path / "out", *options
        ).returncode
        == 0
    )
    assert (tmp_path / "out.left-out.csv").exists()
    assert not list((tmp_path / "out").glob("*left*"))
    assert "Clinical rules" in (tmp_path / "out" / "report.html").read_text()


def test_report_detects_rule_violations_in_external_cohort():
    train, holdout = make_cohort({"rules": ["labs.time <= futime"]}, **make_clinic_tables(500)).split(seed=0)
    external_tables = make_clinic_tables(500, seed=1)
    verdicts = [
        ehrsatz.evaluate(train, make_cohort(**external_tables | overrides), holdout=holdout)
        .figures["rules_broken"]
        .verdict
        for overrides in ({}, {"labs": external_tables["labs"].with_columns(pl.col("time") + 200)})
    ]
    assert verdicts == ["pass", "fail"]


def test_propose_orderings_returns_satisfied_non_redundant_orderings():
    proposals = propose_orderings(simulate_registry(400))
    assert {
        "birth_date <= diagnosis_date",
        "surgery.surgery_date <= surgery.discharge_date",
        "first(surgery.surgery_date) <= pathology.pathology_date",
    } <= set(proposals)
    assert "birth_date <= surgery.surgery_date" not in proposals
    assert "first(surgery.surgery_date) <= radiotherapy.start_date" not in proposals


def test_synthetic_dates_satisfy_undeclared_orderings():
    synthetic = ehrsatz.fit(simulate_registry(500), seed=0, epochs=4).sample(seed=0)
    rules = ["birth_date < diagnosis_date", "nothing after last_contact_date", "death_date = last_contact_date"]
    rules += ["surgery.surgery_date <= surgery.discharge_date", "first(surgery, chemotherapy) >= diagnosis_date"]
    assert ehrsatz.select(ehrsatz.Cohort.from_frames({"rules": rules}, **synthetic.raw_tables)).left_out.is_empty()


@pytest.fixture(scope="module")
def comorbidity_model():
    """Fit a model on data with P(R) = 0.005, P(C given R) = 0.9 and P(C given no R) = 0.1."""
    rng = np.random.default_rng(0)
    has_rare_code = rng.random(20_000) < 0.005
    code_masks = {
        "A": rng.random(len(has_rare_code)) < 0.7,
        "R": has_rare_code,
        "C": rng.random(len(has_rare_code)) < np.where(has_rare_code, 0.9, 0.1),
    }
    codes = pl.concat(pl.DataFrame({"id": np.flatnonzero(mask), "code": code}) for code, mask in code_masks.items())
    patients = {
        "id": range(len(has_rare_code)),
        "sex": rng.choice(["F", "M"], len(has_rare_code)),
        "age": rng.integers(20, 90, len(has_rare_code)),
    }
    return ehrsatz.fit(make_cohort(patients=patients, codes=codes), seed=0)


def test_sample_where_rare_code_returns_requested_count_with_comorbidities(comorbidity_model):
    synthetic = comorbidity_model.sample(1000, seed=0, where="has R")
    assert len(synthetic["patients"]) == len(synthetic["codes"].filter(code="R")) == 1000
    assert len(synthetic["codes"].filter(code="C")) > 750


def test_cli_combines_multiple_where_options(comorbidity_model, tmp_path):
    comorbidity_model.save(tmp_path / "model")
    run_cli(
        "sample",
        tmp_path / "model",
        "-o",
        tmp_path / "out",
        "-n",
        77,
        "--where",
        "sex=F",
        "--where",
        "age between 40 and 49",
    )
    patients = ehrsatz.read(tmp_path / "out")["patients"]
    assert (len(patients), set(patients["sex"]), set(patients["age"] // 10)) == (77, {"F"}, {4})


@pytest.mark.parametrize("condition", ["has R and age = 50", "has Z"])
def test_sample_rejects_condition_below_min_patients(comorbidity_model, condition):
    with pytest.raises(ehrsatz.InputError, match="fewer than 11 of its training patients"):
        comorbidity_model.sample(1, seed=0, where=condition)
