"""Test that each metric passes an independent real sample and detects the fault that it targets."""

import json

import numpy as np
import polars as pl
import pytest
from helpers import make_clinic_tables, make_cohort, make_date

import ehrsatz
from ehrsatz.evaluation.runner import run_metrics
from ehrsatz.io import read_conformed

PATIENT_COUNT = 1500
CODES = np.array([f"C{number:02}" for number in range(30)])
ANALYSES = {
    "weight": {"model": "linear", "outcome": "weight", "predictors": ["sex", "age"]},
    "death": {"model": "logistic", "predictors": ["age", "diagnoses.C00", "labs.crp.mean"]},
    "time": {"model": "cox", "predictors": ["age", "region"]},
}


def simulate_hospital(seed, patient_count=PATIENT_COUNT):
    """Simulate tables in which age and latent conditions determine the codes, lab values and survival."""
    rng, ids = np.random.default_rng(seed), np.arange(patient_count) + 10_000 * seed
    is_male, age, has_condition = (
        rng.random(patient_count) < 0.5,
        rng.integers(20, 90, patient_count),
        rng.random((patient_count, 6)) < 0.25,
    )
    death_days = np.ceil(rng.exponential(3000 * np.exp(-(age - 55) / 20 - has_condition[:, 0])))
    follow_up_days, index_days = (
        np.minimum(death_days, rng.integers(500, 4000, patient_count)).astype(int),
        rng.integers(0, 2000, patient_count),
    )
    patient_indices, code_indices = np.nonzero(
        rng.random((patient_count, 30)) < np.where(has_condition.repeat(5, axis=1), 0.8, 0.02)
    )
    lab_patient_indices = np.repeat(np.arange(patient_count), 1 + rng.poisson(2, patient_count))
    lab_days = index_days[lab_patient_indices] + rng.integers(0, follow_up_days[lab_patient_indices] + 1)
    labs = {
        "id": ids[lab_patient_indices].repeat(2),
        "date": list(
            map(
                make_date,
                np.minimum(
                    lab_days.repeat(2) + np.tile([0, 1], len(lab_days)),
                    (index_days + follow_up_days)[lab_patient_indices].repeat(2),
                ),
            )
        ),
        "test": ["crp", "sodium"] * len(lab_patient_indices),
        "value": rng.normal(
            np.column_stack([20 + 15 * has_condition[lab_patient_indices, 0], np.full(len(lab_patient_indices), 140)]),
            4,
        )
        .ravel()
        .round(1),
    }
    patients = {
        "id": ids,
        "name": [f"Person {patient_id}" for patient_id in ids],
        "sex": np.where(is_male, "M", "F"),
        "age": age,
        "region": rng.choice(["north", "south", "isles"], patient_count, p=[0.5, 0.42, 0.08]),
        "weight": np.where(rng.random(patient_count) < 0.1, np.nan, rng.normal(65 + 15 * is_male, 8).round(1)),
        "index_date": list(map(make_date, index_days)),
        "futime": follow_up_days,
        "died": (death_days <= follow_up_days).astype(int),
        "discharge": np.where(death_days <= follow_up_days, "morgue", "home"),
    }
    tables = {
        "patients": patients,
        "labs": labs,
        "diagnoses": {"id": ids[patient_indices], "code": CODES[code_indices]},
    }
    return {name: pl.DataFrame(table, nan_to_null=True) for name, table in tables.items()}


TRAIN, HOLDOUT, INDEPENDENT = simulate_hospital(1), simulate_hospital(2), simulate_hospital(3)


def evaluate_tables(tables, *metric_names, train=TRAIN, holdout=HOLDOUT, full=False):
    train_cohort = make_cohort({"analyses": ANALYSES} if train is TRAIN else None, **train)
    return run_metrics(
        train_cohort,
        make_cohort(**tables),
        make_cohort(**holdout),
        min_patients=11,
        full=full,
        seed=0,
        only=metric_names,
    )


def replace_columns(table_name, **columns):
    return INDEPENDENT | {table_name: INDEPENDENT[table_name].with_columns(**columns)}


def append_copies(copy_count, target=INDEPENDENT, source=TRAIN):
    """Return the `target` tables with the rows of the first `copy_count` patients of `source` appended."""
    copied_ids = source["patients"]["id"].head(copy_count).implode()
    return {name: pl.concat([target[name], source[name].filter(pl.col("id").is_in(copied_ids))]) for name in target}


def shuffle_columns(*column_names):
    return {name: pl.col(name).shuffle(seed) for seed, name in enumerate(column_names)}


COPIES = {name: table.with_columns(pl.col("id") + 900_000) for name, table in TRAIN.items()}
SHUFFLED_CODES = replace_columns("diagnoses", **shuffle_columns("code"))
SHUFFLED_OUTCOME = replace_columns("patients", **shuffle_columns("died", "age"))
COLLAPSED_CODES = replace_columns(
    "diagnoses", code=pl.when(pl.col("code") < "C15").then("code").otherwise(pl.lit("C00"))
)
SHIFTED_SUBGROUP_WEIGHT = replace_columns("patients", weight=pl.col("weight") + 60 * (pl.col("region") == "isles"))
SHIFTED_WEIGHT = replace_columns("patients", weight=pl.col("weight") + 40)


@pytest.fixture(scope="module")
def baseline_results():
    return evaluate_tables(INDEPENDENT)


def test_independent_sample_passes_all_metrics(baseline_results):
    assert set(baseline_results.verdicts.values()) == {"pass"}
    assert not [key for key, figure in baseline_results.figures.items() if figure.verdict in ("warn", "fail")]
    assert [section.key for section in baseline_results.sections if section.not_run] == ["clinical_rules", "recurrent"]
    assert all(
        estimate.low <= estimate.value <= estimate.high
        for figure in baseline_results.figures.values()
        for estimate in (figure.synthetic, figure.real)
    )


# (metric name, faulty tables, result keys that must warn or fail, result keys without a verdict whose value must be
# worse than the baseline's confidence interval)
FAULT_CASES = [
    ("detector", SHIFTED_WEIGHT, ["detector_auc"], []),
    ("values", SHIFTED_WEIGHT, ["hellinger_worst", "hellinger_mean"], []),
    ("missingness", replace_columns("patients", weight=None), ["missing_error"], []),
    ("correlations", SHUFFLED_CODES, ["correlation_rmse", "correlations_lost"], []),
    (
        "dimensions",
        COLLAPSED_CODES,
        ["prevalence_error", "all_zero_share"],
        ["prevalence_cc", "prevalence_rmse", "average_cc", "average_rmse", "ks_share", "all_zero_count"],
    ),
    ("rules", SHUFFLED_CODES, ["rule_recall"], []),
    ("rules", COLLAPSED_CODES, [], ["rule_precision"]),
    (
        "lengths",
        INDEPENDENT | {"labs": INDEPENDENT["labs"].unique("id", keep="first")},
        ["timing_mean", "timing_worst"],
        [],
    ),
    (
        "calendar",
        replace_columns("labs", date=pl.col("date").dt.offset_by("-9y")),
        ["calendar_mean", "calendar_worst"],
        [],
    ),
    ("sequences", replace_columns("labs", **shuffle_columns("test")), ["sequence"], []),
    ("subgroups", SHIFTED_SUBGROUP_WEIGHT, ["subgroup"], []),
    ("propensity", SHIFTED_WEIGHT, [], ["propensity_mse"]),
    ("prediction", SHUFFLED_OUTCOME, ["tstr_auc"], ["trts_auc"]),
    ("curves", replace_columns("patients", died=pl.col("died") * (pl.col("id") % 3 == 0)), ["survival_gap"], []),
    ("hazards", SHUFFLED_OUTCOME, ["cox_error"], []),
    (
        "forest",
        replace_columns("patients", age=110 - pl.col("age")),
        ["forest_c_index"],
        ["forest_brier", "forest_ibs"],
    ),
    (
        "own_analyses",
        replace_columns("patients", **shuffle_columns("sex", "age")),
        [f"analysis_{name}_error" for name in ANALYSES],
        ["analysis_weight_agreement"],
    ),
    (
        "dimension_wise",
        SHUFFLED_CODES,
        ["code_auc_lost"],
        [f"{name}_f1_rmse" for name in ("logistic", "forest", "svm")],
    ),
    ("copies", append_copies(75), ["near_copies", "unique_copies"], ["exact_copies"]),
    ("membership", COPIES, ["member_auc", "member_tpr", "unusual_auc", "unusual_tpr"], []),
    ("attributes", COPIES, ["attribute_accuracy"], []),
    ("identifiers", replace_columns("patients", name=TRAIN["patients"]["name"]), ["identifiers"], []),
    ("quasi_identifiers", COPIES, ["unique_combinations"], []),
    ("closest_records", COPIES, [], ["dcr_mean", "dcr_median", "dcr_5th", "dcr_zero"]),
    ("presence", COPIES, [], ["presence_sensitivity"]),
    ("attribute", COPIES, [], ["attribute_sensitivity"]),
]


@pytest.mark.parametrize(
    ("metric_name", "tables", "flagged_keys", "degraded_keys"), FAULT_CASES, ids=[case[0] for case in FAULT_CASES]
)
def test_metric_detects_injected_fault(baseline_results, metric_name, tables, flagged_keys, degraded_keys):
    figures = evaluate_tables(tables, metric_name).figures
    assert all(figures[key].verdict in ("warn", "fail") for key in flagged_keys)
    assert not flagged_keys or figures[flagged_keys[0]].verdict == (
        "fail" if not figures[flagged_keys[0]].limits or figures[flagged_keys[0]].limits.fail else "warn"
    )
    for key in degraded_keys:
        faulty, baseline = figures[key].synthetic, baseline_results.figures[key].synthetic
        assert faulty.value > baseline.high if figures[key].better == "lower" else faulty.value < baseline.low, key


def test_detector_and_subgroup_reasons_name_faulty_column():
    results = evaluate_tables(SHIFTED_SUBGROUP_WEIGHT, "subgroups")
    assert "region = isles" in results.reasons["fidelity"][0]
    assert "weight" in evaluate_tables(SHIFTED_WEIGHT, "detector").reasons["fidelity"][0]


def test_outcome_leakage_columns_are_excluded_and_listed(baseline_results):
    (section,) = (section for section in baseline_results.sections if section.key == "prediction")
    assert "discharge, futime" in section.notes[1]
    assert 0.7 < baseline_results.figures["tstr_auc"].real.value < 0.95


def test_shadow_attack_succeeds_only_with_realistic_synthetic_data(baseline_results):
    constant_outcome_result = evaluate_tables(replace_columns("patients", died=0), "shadow_models").figures[
        "shadow_auc"
    ]
    assert constant_outcome_result.synthetic.value < 0.56 < baseline_results.figures["shadow_auc"].synthetic.low


def test_embedding_separates_shifted_patients(baseline_results):
    def compute_coverage(results):
        (chart,) = (chart for section in results.sections for chart in section.charts if chart.type == "map")
        point_counts = [
            sum(x_min <= x < x_max and y_min <= y < y_max for x, y in chart.points)
            for x_min, y_min, x_max, y_max, _ in chart.boxes
        ]
        return np.minimum(point_counts, [box[4] for box in chart.boxes]).sum() / len(chart.points)

    assert (
        compute_coverage(baseline_results)
        > 0.75
        > 0.4
        > compute_coverage(evaluate_tables(replace_columns("labs", value=pl.col("value") + 40), "embedding"))
    )


@pytest.mark.slow
def test_recurrent_tstr_detects_inverted_outcome_in_full_mode():
    subsets = [
        {name: table.filter(pl.col("id") % 10_000 < 500) for name, table in source_tables.items()}
        for source_tables in (TRAIN, HOLDOUT)
    ]
    tables = replace_columns("patients", died=1 - pl.col("died"))
    figures = evaluate_tables(tables, "recurrent", train=subsets[0], holdout=subsets[1], full=True).figures
    assert [figure.real.value > 0.7 and figure.synthetic.value < 0.4 for figure in figures.values()] == [True, True]


def test_membership_attack_detects_partial_copy():
    assert evaluate_tables(append_copies(120), "membership").figures["member_tpr"].verdict == "fail"


@pytest.mark.parametrize("patient_count", [24, 200, PATIENT_COUNT])
def test_few_near_copies_fail_at_each_cohort_size(patient_count):
    train, holdout, independent = (
        simulate_hospital(4, patient_count),
        simulate_hospital(5, patient_count // 4),
        simulate_hospital(6, patient_count),
    )
    perturbed = train | {"labs": train["labs"].with_columns(pl.col("value") + 0.2)}
    options = {"train": train, "holdout": holdout}
    assert evaluate_tables(append_copies(6, independent, perturbed), "copies", **options).verdicts["privacy"] == "fail"
    assert evaluate_tables(independent, "copies", **options).verdicts["privacy"] == "pass"


def test_small_holdout_or_powerless_attack_is_inconclusive(rng):
    assert (
        evaluate_tables(INDEPENDENT, "membership", holdout=simulate_hospital(7, 60)).verdicts["privacy"]
        == "inconclusive"
    )
    train, holdout, independent = (
        {"patients": {"id": np.arange(500) + 500 * index, "arm": rng.choice(["a", "b"], 500)}} for index in range(3)
    )
    results = evaluate_tables(independent, train=train, holdout=holdout)
    assert results.verdicts["privacy"] == "inconclusive"
    assert "planted" in results.reasons["privacy"][0]


@pytest.mark.parametrize("holdout", [append_copies(1, HOLDOUT), append_copies(200, HOLDOUT, COPIES)])
def test_holdout_overlapping_training_data_is_rejected(holdout):
    with pytest.raises(ehrsatz.InputError, match="holdout overlaps"):
        evaluate_tables(INDEPENDENT, "copies", holdout=holdout)


@pytest.mark.slow
def test_single_repeated_patient_fails_fidelity_with_reason():
    ids = pl.DataFrame({"id": np.arange(500)})
    results = evaluate_tables(
        {name: ids.join(table.filter(id=30_000).drop("id"), how="cross") for name, table in INDEPENDENT.items()}
    )
    assert results.verdicts["fidelity"] == "fail"
    assert "The same few patients are repeated over and over." in results.reasons["fidelity"]


def test_few_lost_code_correlations_fail_fidelity(rng):
    def make_tables(first_id, shuffle=False):
        has_code = rng.random((2000, 50)) < 0.08
        has_code[:, 1:6:2] = has_code[:, 0:6:2]
        patient_indices, code_indices = np.nonzero(rng.permuted(has_code, axis=0) if shuffle else has_code)
        return {
            "patients": {"id": np.arange(2000) + first_id},
            "events": {"id": patient_indices + first_id, "code": [f"K{code_index}" for code_index in code_indices]},
        }

    assert (
        evaluate_tables(
            make_tables(0, True), "correlations", "detector", train=make_tables(0), holdout=make_tables(5000)
        ).verdicts["fidelity"]
        == "fail"
    )


def test_report_is_invariant_to_external_file_formatting(tmp_path):
    train, holdout, independent = (
        make_cohort(
            **{
                name: table.with_columns(pl.col("id") + 1000 * seed)
                for name, table in make_clinic_tables(seed=seed).items()
            }
        )
        for seed in range(3)
    )
    (tmp_path / "odd").mkdir()
    for name in independent:
        reformatted = independent[name].with_columns(pl.col(pl.Int64).cast(pl.Float64), extra=1)
        reformatted.select(reformatted.columns[::-1]).rename(str.upper).write_csv(
            tmp_path / "odd" / f"{name.upper()}.tsv", separator="\t"
        )
    expected, actual = (
        ehrsatz.evaluate(train, synthetic, holdout=holdout).to_dict()
        for synthetic in (independent, read_conformed(tmp_path / "odd", train))
    )
    assert json.dumps(expected) == json.dumps(actual)


@pytest.mark.parametrize(
    ("case", "fidelity", "privacy"),
    [("fresh", "pass", "pass"), ("leak", None, "fail"), ("shuffled", "fail", "pass")],
)
@pytest.mark.slow
def test_verdicts_on_real_discharges(public_data, case, fidelity, privacy):
    train, holdout, independent = (
        ehrsatz.read(public_data / "nhds-codes" / part) for part in ("train", "holdout", "fresh")
    )
    independent_tables, copies = (
        {name: independent[name] for name in independent},
        {name: train[name].with_columns(id="9999" + pl.col("id")) for name in train},
    )
    tables = {
        "fresh": independent_tables,
        "leak": append_copies(len(train) // 20, independent_tables, copies),
        "shuffled": independent_tables
        | {"diagnoses": independent_tables["diagnoses"].with_columns(**shuffle_columns("code"))},
    }[case]
    # Run only the metrics that determine these verdicts: the others account for most of the run time.
    metric_names = (
        "detector values lengths correlations dimensions rules " * bool(fidelity) + "copies membership attributes"
    )
    options = {"min_patients": 11, "full": False, "seed": 0, "only": metric_names.split()}
    verdicts = run_metrics(train, make_cohort(**tables), holdout, **options).verdicts
    assert (verdicts["fidelity"] if fidelity else None, verdicts["privacy"]) == (fidelity, privacy)
