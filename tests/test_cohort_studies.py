"""Test cohort studies against independent computations with pandas and statsmodels."""

import logging

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import ehrsatz
from ehrsatz.cohort.schema_yaml import from_yaml, to_yaml
from ehrsatz.evaluation.runner import run_metrics

STUDY = {
    "exposure": "drugs.drug = new",
    "comparator": "drugs.drug = old",
    "outcome": "diagnoses.code = bleed",
    "risk_window": "between 1 and 90 days",
    "covariates": {"ulcer": "has ulcer", "age": "year(entry) - birth_year", "female": "sex = F"},
}


def simulate_tables(seed, patient_count=900):
    """Simulate repeated prescriptions and diagnoses, which fall before, inside and after the risk window."""
    rng, ids = np.random.default_rng(seed), np.arange(patient_count) + 10_000 * seed
    start_days = rng.integers(0, 1500, patient_count)

    def draw_events(row_count, column_name, values, day_range):
        indices = rng.integers(0, patient_count, row_count)
        dates = pd.to_datetime(start_days[indices] + rng.integers(*day_range, row_count), unit="D", origin="2015-01-01")
        return pd.DataFrame({"id": ids[indices], "date": dates.date, column_name: rng.choice(values, row_count)})

    patients = {
        "id": ids,
        "sex": rng.choice(["F", "M", None], patient_count, p=[0.47, 0.47, 0.06]),
        "birth_year": rng.integers(1940, 1990, patient_count),
        "last_contact": pd.to_datetime(start_days + rng.integers(10, 300, patient_count), unit="D", origin="2015").date,
    }
    return {
        "patients": pd.DataFrame(patients),
        "drugs": draw_events(2 * patient_count, "drug", ["new", "old"], (0, 20)),
        "diagnoses": draw_events(3 * patient_count, "code", ["bleed", "ulcer"], (-100, 140)),
    }


TABLES = simulate_tables(1)


def make_study_cohort(tables=TABLES, **changes):
    return ehrsatz.Cohort.from_frames({"follow_up": "last_contact", "analyses": {"study": STUDY | changes}}, **tables)


def run_study(train, holdout, synthetic=None):
    options = {"min_patients": 11, "full": False, "seed": 0, "only": ["own_analyses"]}
    return run_metrics(train, synthetic or train, holdout, **options).sections[0]


def run_simulated_study(**changes):
    return run_study(make_study_cohort(**changes), make_study_cohort(simulate_tables(2, 200)))


def parse_ratios(section):
    """Return the real estimate and its interval for each term."""
    return np.array(
        [row[1].replace("(", "").replace(")", "").replace("to", "").split() for row in section.tables[1].rows], float
    )


def compute_ratios(fit, term_count):
    return np.exp(np.column_stack([fit.params, fit.conf_int()]))[:term_count]


def build_expected_cohort():
    patients, drugs, diagnoses = TABLES["patients"].set_index("id"), TABLES["drugs"], TABLES["diagnoses"]
    starts = pd.to_datetime(drugs.date).groupby([drugs.id, drugs.drug]).min().unstack()
    starts = starts[starts.new != starts.old]
    entry = starts.min(axis=1)
    days = (pd.to_datetime(diagnoses.date) - diagnoses.id.map(entry)).dt.days
    cohort = pd.DataFrame({"exposed": starts.new == entry})
    cohort["ulcer"] = cohort.index.isin(diagnoses.id[(diagnoses.code == "ulcer") & (days <= 0)])
    cohort["age"], cohort["female"] = entry.dt.year - patients.birth_year, patients.sex.map({"F": 1, "M": 0})
    cohort["delay"] = days[(diagnoses.code == "bleed") & (days >= 1)].groupby(diagnoses.id).min()
    cohort["follow_up"] = (pd.to_datetime(patients.last_contact) - entry).dt.days
    cohort["prior_bleed"] = cohort.index.isin(diagnoses.id[(diagnoses.code == "bleed") & (days <= 0)])
    return cohort.dropna(subset="female").fillna({"delay": np.inf}).astype(float)


def test_logistic_study_matches_statsmodels():
    cohort = build_expected_cohort()
    fit = sm.Logit(cohort.delay <= 90, cohort.iloc[:, :4].assign(intercept=1.0)).fit(disp=0)
    section = run_simulated_study(model="logistic")
    assert parse_ratios(section) == pytest.approx(compute_ratios(fit, 4), rel=0.006)
    exposed = cohort[cohort.exposed == 1]
    counts = [len(exposed), (exposed.delay <= 90).sum()]
    assert section.tables[0].rows[0] == ["Exposure", *(5 * round(count / 5) for count in counts), *counts]


def test_cox_study_with_criterion_matches_statsmodels():
    cohort = build_expected_cohort().query("follow_up >= 1 and prior_bleed == 0")
    time = cohort[["delay", "follow_up"]].min(axis=1).clip(upper=90)
    fit = sm.PHReg(time, cohort.iloc[:, :4], cohort.delay == time, ties="efron").fit()
    section = run_simulated_study(include="not has bleed", exposure="has new and birth_year > 0", outcome="has bleed")
    assert parse_ratios(section) == pytest.approx(compute_ratios(fit, 4), rel=0.006)


def test_study_of_patient_columns_matches_statsmodels(rng):
    time = rng.integers(1, 900, 600)
    patients = pd.DataFrame({"id": range(600), "arm": rng.choice(list("ABC"), 600), "futime": time})
    patients["died"] = (rng.random(600) < 0.5).astype(int)
    study = {"exposure": "arm = A", "comparator": "arm = B", "outcome": "died = 1", "risk_window": "between 0 and 500"}
    cohort = ehrsatz.Cohort.from_frames({"analyses": {"trial": study}}, patients=patients)
    rows = patients[:400].query("arm != 'C'")
    x, event = (rows[["arm"]] == "A").astype(float), rows.died * (rows.futime <= 500)
    fit = sm.PHReg(rows.futime.clip(upper=500), x, event, ties="efron").fit()
    section = run_study(cohort.select_patients(np.arange(400)), cohort.select_patients(np.arange(400, 600)))
    assert parse_ratios(section) == pytest.approx(compute_ratios(fit, 1), rel=0.006)


def test_rows_without_time_take_the_time_of_their_visit():
    def move_dates_to_visits(tables):
        diagnoses = tables["diagnoses"].assign(visit_id=lambda rows: rows.index + 500_000)
        return tables | {"visits": diagnoses[["id", "visit_id", "date"]], "diagnoses": diagnoses.drop(columns="date")}

    schema = {"visits": "visits", "follow_up": "last_contact", "analyses": {"study": STUDY}}
    train, holdout = (
        ehrsatz.Cohort.from_frames(schema, **move_dates_to_visits(tables))
        for tables in (TABLES, simulate_tables(2, 200))
    )
    assert run_study(train, holdout).tables[1].rows == run_simulated_study().tables[1].rows


def test_covariate_and_arm_below_min_patients_are_not_shown():
    section = run_simulated_study(covariates={"oldest": "birth_year = 1940", "female": "sex = F"})
    assert [row[0] for row in section.tables[1].rows] == ["exposure against comparator", "female"]
    assert "not adjusted for oldest" in section.notes[1]
    section = run_simulated_study(exposure="drugs.drug = new and birth_year = 1940")
    assert (section.tables, section.figures) == ([], [])
    assert "study was not run: each arm needs 11" in section.notes[1]


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"exposure": "drugs.drgu = new"}, "'study', at exposure: drugs.drgu is neither a column"),
        ({"comparator": "drugs.drug ="}, "at comparator: expected a column or a value"),
        ({"outcome": "birth_year"}, "at outcome: birth_year is neither a condition nor a date column"),
        ({"outcome": None}, "study > cohort study > outcome"),
        ({"model": "linear"}, "cohort study > model: input should be 'logistic' or 'cox'"),
        ({"risk_window": "90"}, "at risk_window: '90' is not a range"),
        ({"risk_window": "between 90 and 1 days"}, "0 <= start <= end must hold, got 90 and 1"),
        ({"covariates": ["sex"]}, "at covariates > sex: sex is neither a condition nor a numeric column"),
        ({"covariates": ["drugs.date"]}, "several values of date"),
        ({"covariates": ["year(birth_year)"]}, "needs a date"),
        ({"covariates": ["year(" * 50]}, "nested more than 20 levels"),
    ],
)
def test_invalid_study_is_rejected_before_fitting(changes, expected_message):
    with pytest.raises(ehrsatz.InputError, match=expected_message):
        ehrsatz.fit(make_study_cohort(simulate_tables(1, 60), **changes), model="independent")


def test_exposure_without_patients_logs_warning(caplog):
    with caplog.at_level(logging.WARNING, "ehrsatz"):
        ehrsatz.select(make_study_cohort(exposure="has nwe"))
    assert "no patient has the exposure" in caplog.text


@pytest.mark.slow
def test_study_survives_yaml_and_model_file(tmp_path):
    cohort = make_study_cohort(simulate_tables(1, 100))
    assert from_yaml(to_yaml(cohort.schema)).analyses == cohort.schema.analyses
    ehrsatz.fit(cohort, model="independent", seed=0).save(tmp_path / "model.ehrsatz")
    assert ehrsatz.load(tmp_path / "model.ehrsatz").sample(20, seed=0).schema.analyses == cohort.schema.analyses


@pytest.mark.slow
def test_omop_study_matches_statsmodels(public_data):
    directory = public_data / "layouts" / "omop-gibleed"
    study = {
        "model": "logistic",
        "exposure": "drug_concept_id = 1118084",
        "comparator": "drug_concept_id = 1124300",
        "outcome": "condition_concept_id = 192671",
        "risk_window": "between 1 and 90 days",
        "covariates": ["condition_concept_id = 4027663", "year(entry) - year_of_birth", "gender_concept_id = 8532"],
    }
    cohort = ehrsatz.read(directory, {"analyses": {"bleeding": study}})
    train, holdout = cohort.split(0.95, seed=0)
    persons, drugs, conditions = (
        train[name].to_pandas().rename(columns=str.lower)
        for name in ("person", "drug_exposure", "condition_occurrence")
    )
    drugs = drugs[drugs.drug_concept_id.astype(int).isin([1118084, 1124300])]
    drugs, persons = (
        drugs.sort_values("drug_exposure_start_date").groupby("person_id").first(),
        persons.set_index("person_id"),
    )
    onsets = conditions.groupby([conditions.condition_concept_id.astype(int), "person_id"]).condition_start_date.min()
    bleed, ulcer = (
        (onsets[code].reindex(drugs.index) - drugs.drug_exposure_start_date).dt.days for code in (192671, 4027663)
    )
    x = pd.DataFrame({"celecoxib": drugs.drug_concept_id.astype(int) == 1118084, "ulcer": ulcer <= 0})
    x["age"], x["female"] = (
        drugs.drug_exposure_start_date.dt.year - persons.year_of_birth,
        persons.gender_concept_id.astype(int) == 8532,
    )
    fit = sm.Logit(bleed.between(1, 90), x.assign(intercept=1).astype(float)).fit(disp=0)
    assert parse_ratios(run_study(train, holdout, holdout)) == pytest.approx(compute_ratios(fit, 4), rel=0.006)
