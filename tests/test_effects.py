"""Test the regressions that the report chooses from the data, and the utility verdict that rests on them."""

import json
import re

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import make_cohort

import ehrsatz
from ehrsatz.evaluation import influence
from ehrsatz.evaluation.runner import run_metrics

MARKUP = "<b>flag</b>"


def simulate_tables(seed, patient_count=2000, effect=1.0, timing_effect=1.0):
    """Simulate patients whose associations scale with `effect`, and whose event hazards with `timing_effect`."""
    rng, ids = np.random.default_rng(seed), np.arange(patient_count) + 100_000 * seed
    patients = {"id": ids}
    for index in range(6):
        value = rng.normal(size=patient_count)
        patients[f"x{index}"] = value.round(3)
        patients[f"y{index}"] = (0.4 * effect * value + rng.normal(size=patient_count)).round(3)
        flag_name = f"flag{index}" if index else MARKUP
        patients[flag_name] = (rng.logistic(size=patient_count) < 0.8 * effect * value - 0.5).astype(int)
    events = []
    for index in range(6):
        has_history, start = rng.random(patient_count) < 0.4, rng.integers(1000, 9000, patient_count)
        delay = np.ceil(rng.exponential(400 * np.exp(-1.2 * timing_effect * has_history))).astype(int)
        events += [
            pl.DataFrame({"id": ids, "time": 0, "code": f"history{index}"}).filter(has_history),
            pl.DataFrame({"id": ids, "time": start, "code": f"drug{index}"}),
            pl.DataFrame({"id": ids, "time": start + delay, "code": f"reaction{index}"}).filter(delay < 700),
        ]
    return {"patients": pl.DataFrame(patients), "events": pl.concat(events, how="vertical_relaxed")}


def evaluate_effects(train, synthetic, holdout, min_patients=11):
    train = make_cohort({"outcome": None}, **train)
    synthetic, holdout = (
        ehrsatz.Cohort({name: table.lazy() for name, table in tables.items()}, train.schema)
        for tables in (synthetic, holdout)
    )
    return run_metrics(train, synthetic, holdout, min_patients=min_patients, full=False, seed=0, only=["effects"])


TRAIN, HOLDOUT = simulate_tables(1), simulate_tables(2, 600)


@pytest.fixture(scope="module")
def independent_results():
    return evaluate_effects(TRAIN, simulate_tables(3), HOLDOUT)


def test_independent_sample_passes_without_outcome(independent_results):
    slope = independent_results.figures["effect_slope"].synthetic
    assert independent_results.verdicts["utility"] == "pass"
    assert 0.85 < slope.low < 1 < slope.high < 1.15
    assert {f"effect_slope_{name}" for name in ("linear", "logistic", "cohort")} <= independent_results.figures.keys()


@pytest.mark.parametrize(
    ("effect", "expected_word"), [(0.4, "weaker"), pytest.param(1.9, "stronger", marks=pytest.mark.slow)]
)
def test_scaled_effects_fail(effect, expected_word):
    results = evaluate_effects(TRAIN, simulate_tables(3, effect=effect, timing_effect=effect), HOLDOUT)
    assert results.verdicts["utility"] == "fail"
    assert expected_word in results.reasons["utility"][0]


def test_lost_event_hazards_are_flagged_in_their_family():
    figures = evaluate_effects(TRAIN, simulate_tables(3, timing_effect=0), HOLDOUT).figures
    assert figures["effect_slope_cohort"].verdict in ("warn", "fail")
    assert figures["effect_slope_cohort"].synthetic.high < 0.7  # the effects of the drugs themselves remain
    assert figures["effect_slope_linear"].verdict == "pass"


def test_weak_effects_among_many_columns_are_not_shrunk_by_selection():
    def simulate_weak_effects(seed):
        rng = np.random.default_rng(seed)
        values = (0.28 * rng.normal(size=(1000, 1)) + rng.normal(size=(1000, 40))).round(3)
        return {"patients": pl.DataFrame(values).with_columns(id=np.arange(1000) + 10_000 * seed)}

    # The correlations have z = 2.3, so those that are significant in one sample are overestimated by about half.
    slope = evaluate_effects(*map(simulate_weak_effects, (1, 2, 3))).figures["effect_slope"].synthetic
    assert slope.low < 1 < slope.high


def test_data_without_effects_is_inconclusive():
    table_sets = [{"patients": simulate_tables(seed, effect=0)["patients"]} for seed in (1, 2, 3)]
    assert evaluate_effects(*table_sets).verdicts["utility"] == "inconclusive"


def test_small_synthetic_sample_is_inconclusive():
    assert evaluate_effects(TRAIN, simulate_tables(3, 40), HOLDOUT).verdicts["utility"] == "inconclusive"


def test_event_that_ends_follow_up_is_found_without_outcome():
    def simulate_survival(seed):
        rng, patients = np.random.default_rng(seed), simulate_tables(seed)["patients"]
        time = rng.exponential(1000 * np.exp(-0.5 * patients.select(pl.sum_horizontal("^x.$")).to_numpy()[:, 0]))
        return {"patients": patients.with_columns(futime=np.ceil(time.clip(0, 900)), ended=(time < 900).astype(int))}

    (section,) = evaluate_effects(*map(simulate_survival, (1, 2, 3))).sections
    (plot,) = (chart for chart in section.charts if "survival" in chart.title)
    assert {row.response for row in plot.rows} == {"ended"}


def test_coefficient_with_cell_below_min_patients_is_not_shown():
    def add_pair(tables, shared_count):
        """Add two columns that are both 1 for `shared_count` patients."""
        index, half = pl.int_range(pl.len()), len(tables["patients"]) // 2
        columns = {"first": (index < half + shared_count).cast(int), "second": (index >= half).cast(int)}
        columns["first"] *= index >= 100
        return {"patients": tables["patients"].select("id", "^[xy].$", **columns)}

    def list_pairs(shared_count):
        train, holdout = add_pair(TRAIN, shared_count), add_pair(HOLDOUT, 100)
        (section,) = evaluate_effects(train, train, holdout, min_patients=30).sections
        return [{row.response, row.term} for chart in section.charts for row in chart.rows]

    assert {"first", "second"} in list_pairs(30)
    assert {"first", "second"} not in list_pairs(29)


def test_forest_plot_is_rendered_with_escaped_names(independent_results):
    report = ehrsatz.Report(independent_results)
    html, charts = report.to_html(), json.loads(json.dumps(report.to_dict()))["sections"][0]["charts"]
    assert html.count('class="intervals"') == sum(len(chart["rows"]) for chart in charts) > 10
    assert "&lt;b&gt;flag" in html
    assert MARKUP not in html
    assert all(0 <= float(position) <= 100 for position in re.findall(r"left:(.*?)%", html.partition("<body>")[2]))


def test_influence_functions_match_robust_standard_errors_of_statsmodels(rng):
    x = rng.normal(size=(300, 2))
    y, time = x[:, 0] + rng.normal(size=300) * (1 + x[:, 1] ** 2), rng.exponential(np.exp(-x[:, 0]))
    event = (y > 0).astype(float)
    linear = sm.OLS(y, sm.add_constant(x)).fit(cov_type="HC0")
    logistic = sm.Logit(event, sm.add_constant(x)).fit(disp=0, cov_type="HC0")
    actual = influence.compute_linear_influence(x, y, linear.params[1:])
    assert np.linalg.norm(actual, axis=0) == pytest.approx(linear.bse[1:], rel=1e-3)
    actual = influence.compute_logistic_influence(x, event, logistic.params[1:], 0)
    assert np.linalg.norm(actual, axis=0) == pytest.approx(logistic.bse[1:], rel=1e-3)
    cox = sm.PHReg(time, x, event).fit().params
    actual = influence.compute_cox_influence(x, time, event, cox, 0)
    expected = [cox - sm.PHReg(*(np.delete(a, row, 0) for a in (time, x, event))).fit().params for row in range(4)]
    assert actual[:4] == pytest.approx(np.array(expected), rel=0.1, abs=2e-4)
