"""Test the content and disclosure control of the HTML and JSON reports, and how commands handle verdicts."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from helpers import make_clinic_tables, make_cohort, read_directory_bytes, run_cli, write_csv_tables

import ehrsatz
from ehrsatz.core.results import NotApplicable
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.evaluation.fidelity import embedding
from ehrsatz.evaluation.runner import run_metrics
from ehrsatz.evaluation.utility import analyses, outcome
from ehrsatz.pipeline import synthesis

SCRIPT_MARKUP = "<script>alert(1)</script>"


def make_table_sets(patient_count=200):
    """Return three samples of tables. In the first (training), one patient has unique values and three a null `sex`."""
    table_sets = []
    for seed in range(3):
        tables = {
            name: table.with_columns(pl.col("id") + 10_000 * seed)
            for name, table in make_clinic_tables(patient_count, seed).items()
        }
        tables["patients"] = tables["patients"].with_columns(
            pl.Series("<b>ward</b>", [SCRIPT_MARKUP, "plain"] * (patient_count // 2))
        )
        table_sets.append(tables)
    is_first_row, train = pl.int_range(pl.len()) == 0, table_sets[0]
    sex = pl.when(is_first_row).then(pl.lit("unicorn")).when(pl.col("id") > 4).then("sex")
    train["patients"] = train["patients"].with_columns(sex=sex, age=pl.when(is_first_row).then(98_765).otherwise("age"))
    train["diagnoses"] = train["diagnoses"].with_columns(
        code=pl.when(is_first_row).then(pl.lit("Q99999")).otherwise("code")
    )
    return table_sets


@pytest.fixture(scope="module")
def report():
    train, holdout, _ = (make_cohort(**tables) for tables in make_table_sets())
    return ehrsatz.evaluate(train, train, holdout=holdout)  # worst case: the synthetic data is the training data


def test_report_omits_values_unique_to_one_patient(report):
    for text in (report.to_html(), json.dumps(report.to_dict())):
        assert not re.search(r"unicorn|Q99999|98,?765\b", text)
    assert "anonym" not in report.to_html().lower()


def test_real_chart_values_cover_min_patients(report):
    sections, patients = {section.key: section for section in report.results.sections}, make_table_sets()[0]["patients"]
    static_charts = [chart for chart in sections["values"].charts if chart.title in patients.columns]
    assert len(static_charts) == 5
    assert all(fraction is None or fraction * 200 >= 10.99 for chart in static_charts for fraction in chart.real)
    assert min(sections["dimensions"].charts[0].real) * 200 >= 11
    assert min(box[4] for box in sections["embedding"].charts[0].boxes) >= 11
    step_times = [time for time, _ in sections["curves"].charts[0].lines["Real"]]
    assert np.histogram(patients.filter(died=1)["futime"], [*step_times, np.inf])[0].min() >= 11


def test_suppressed_count_is_not_recoverable_by_subtraction(report):
    (sex_chart,) = (chart for section in report.results.sections for chart in section.charts if chart.title == "sex")
    reported_counts = [round(fraction * 200, 6) for fraction in sex_chart.real if fraction]
    assert (len(reported_counts), sum(reported_counts)) == (2, 200)
    assert all(patient_count % 5 == 0 for patient_count in reported_counts)


def test_map_boxes_are_not_split_below_min_patients(rng):
    # Reported counts are raised to the minimum, so count the points in each box instead.
    cells = rng.integers(0, 32, (300, 2))
    boxes = np.array(embedding._split_box(cells, [0, 0], [32, 32], 11))[:, :4] * 32
    point_counts = [((cells >= box[:2]) & (cells < box[2:])).all(1).sum() for box in boxes]
    assert (len(point_counts) > 10, sum(point_counts), min(point_counts) >= 11) == (True, 300, True)


@pytest.fixture(scope="module")
def small_group_sections():
    """Return the report sections, by key, for 200 training patients with several groups below `min_patients`."""
    cohorts = []
    for offset in (0, 1000):
        ids = np.arange(200) + offset
        patients = {"id": ids, "sex": ["F"] * 197 + ["M"] * 3, "cost": [*range(199), 10**6]}
        patients["ward"] = ["a"] * 103 + ["b"] * 97
        patients["score"] = np.arange(200) + offset  # the holdout must not repeat the training records
        code_ids = {"A": ids[:197], "B": ids[:196], "C": ids[:63], "D": ids[:42], "UNICORN": ids[:1].repeat(30)}
        events = pl.concat(pl.DataFrame({"id": group, "code": code}) for code, group in code_ids.items())
        events = events.with_columns(seq=pl.int_range(pl.len()).over("id") + 1)
        cohorts.append(make_cohort({"rules": ["cost < 197"]}, patients=patients, diagnoses=events))
    train, holdout = cohorts
    metric_names = ["baseline", "values", "dimensions", "sequences", "subgroups", "clinical_rules"]
    results = run_metrics(train, train, holdout, min_patients=11, full=False, seed=0, only=metric_names)
    return {section.key: section for section in results.sections}


def test_code_in_many_rows_of_one_patient_is_not_named(small_group_sections):
    (chart,) = (chart for chart in small_group_sections["values"].charts if chart.title == "diagnoses.code")
    assert set(chart.labels) - {"other"} == {"A", "B", "C", "D"}


def test_code_prevalences_are_rounded_and_omit_small_complements(small_group_sections):
    chart = small_group_sections["dimensions"].charts[0]
    assert dict(zip(chart.labels, chart.real, strict=True)) == {"diagnoses.C": 65 / 200, "diagnoses.D": 40 / 200}


def test_pair_and_subgroup_fractions_are_rounded_and_omit_small_complements(small_group_sections):
    pairs, groups = (small_group_sections[key].tables[0].rows for key in ("sequences", "subgroups"))
    assert [row[1] for row in pairs] == ["32.5%", "20.0%"]
    assert [row[:2] for row in groups] == [["ward = a", "52.5%"], ["ward = b", "47.5%"]]


def test_baseline_mean_excludes_extreme_values(small_group_sections):
    (row,) = (row for row in small_group_sections["baseline"].tables[0].rows if row[0] == "cost")
    assert row[2].startswith("99.5 ")


def test_rule_violations_by_too_few_real_patients_are_not_shown(small_group_sections):
    (figure,) = small_group_sections["clinical_rules"].figures
    assert (figure.synthetic.value, figure.real.value) == (3 / 200, 0)


def build_sparse_context(holdout_count=100):
    """Build a context in which 10 of 100 training patients have `rare_value`, `rare_flag`, `dose` and `transplants`."""
    cohorts = []
    for seed, patient_count in enumerate([100, holdout_count]):
        rng, ids = np.random.default_rng(seed), np.arange(patient_count) + 1000 * seed
        is_rare = np.arange(patient_count) < 10
        rare_values = pl.Series(np.where(is_rare, rng.integers(1, 99, patient_count), np.nan), nan_to_null=True)
        patients = {"id": ids, "age": rng.integers(20, 90, patient_count), "rare_value": rare_values}
        patients["rare_flag"] = is_rare.astype(int)
        labs = pl.DataFrame({"id": ids, "value": rng.integers(1, 99, patient_count), "dose": rare_values})
        tables = {"labs": pl.concat([labs] * 2), "transplants": {"id": ids[is_rare].repeat(3), "organ": "liver"}}
        cohorts.append(make_cohort({"outcome": "rare_flag"}, patients=patients, **tables))
    return EvaluationContext(*cohorts, cohorts[0], min_patients=11, full=False, seed=0)


def test_features_and_variables_omit_data_below_min_patients():
    context = build_sparse_context()
    names = " ".join(item.name for item in [*context.features, *context.variables.all])
    assert [name for name in ("labs.value", "rare_value", "dose", "transplants") if name in names] == ["labs.value"]


def test_models_of_too_few_patients_are_not_reported():
    context = build_sparse_context()
    terms = analyses.build_terms(context, ["age", "rare_flag"])
    assert terms.names == ["age"]
    with pytest.raises(NotApplicable, match="fewer than 11 training patients have the outcome"):
        outcome.build_prediction_task(context)
    with pytest.raises(NotApplicable, match="too few training patients"):
        analyses.compare_fits(context, "risk", "logistic", terms, [context.combined.patients["rare_flag"].to_numpy()])


def test_holdout_below_min_patients_is_not_described():
    with pytest.raises(NotApplicable, match="need 11 patients each"):
        build_sparse_context(holdout_count=10).get_matched_size()


def test_html_escapes_user_text_and_loads_no_external_resources(report):
    html = report.to_html()
    assert "&lt;script&gt;alert(1)" in html
    assert not re.search(r"<script|<b>ward|<img|<link|https?:|url\(", html)
    assert "<script" not in report._repr_html_()


def test_html_orders_verdicts_before_recommendations_and_charts(report):
    html = report.to_html()
    expected_order = [
        "Privacy: fail",
        "Do not share",
        "What to do about privacy",
        "What a pass does and does not show",
        "<svg",
    ]
    assert sorted(expected_order, key=html.index) == expected_order
    assert "Calendar time: events have no dates" in html


@pytest.mark.parametrize("viewport_width", [360, 1300])
def test_html_fits_viewport_width_in_browser(report, tmp_path, viewport_width):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("Chromium is not installed")
    (tmp_path / "page.html").write_text(report.to_html(), encoding="utf-8")
    probe_script = "p = this.contentDocument; document.title = [p.documentElement.scrollWidth, p.scripts.length, "
    probe_script += "p.querySelector('svg').clientHeight]"
    (tmp_path / "screen.html").write_text(
        f'<title></title><iframe src="page.html" width="{viewport_width}" onload="{probe_script}"></iframe>'
    )
    browser_flags = [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    browser_flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        "--headless",
        *browser_flags,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--allow-file-access-from-files",
        "--dump-dom",
    ]
    dom = subprocess.run(
        [*command, (tmp_path / "screen.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    scroll_width, script_count, chart_height = map(int, re.search(r"<title>(.*)</title>", dom)[1].split(","))
    assert (scroll_width <= viewport_width, script_count, chart_height > 200) == (True, 0, True)


@pytest.mark.slow
def test_evaluate_exit_code_on_failed_verdict_depends_on_strict(tmp_path):
    train, holdout, _ = (
        write_csv_tables(tmp_path / str(index), **tables) for index, tables in enumerate(make_table_sets())
    )
    command = ["evaluate", train, train, "--holdout", holdout, "-o", tmp_path / "report", "--force"]
    assert [run_cli(*command, *strict_flags).returncode for strict_flags in ([], ["--strict"])] == [0, 1]
    assert json.loads((tmp_path / "report" / "report.json").read_text())["verdicts"]["privacy"] == "fail"


@pytest.mark.parametrize("with_report", [True, False])
def test_synthesize_withholds_tables_of_copying_model(tmp_path, monkeypatch, with_report):
    def fit_copying_model(train, *arguments):
        class CopyingModel(ehrsatz.Model):
            def sample(self, n, seed):
                return ehrsatz.Cohort(train.raw_tables, train.schema, {"synthetic": True})

        return CopyingModel(**vars(original_fit(train, replace(arguments[0], model="independent"), *arguments[1:])))

    original_fit = synthesis.fit_training_split
    monkeypatch.setattr(synthesis, "fit_training_split", fit_copying_model)
    with pytest.raises(ehrsatz.PrivacyError, match="withheld"):
        ehrsatz.synthesize(make_cohort(**make_clinic_tables(40)), tmp_path / "out", report=with_report, seed=0)
    files = read_directory_bytes(tmp_path / "out")
    assert list(files) == ["ehrsatz.json", "report.html", "report.json"]
    assert json.loads(files["ehrsatz.json"])["privacy"] == "fail"
    assert b"The tables were withheld" in files["report.html"]


@pytest.mark.parametrize(("with_report", "expected_verdict"), [(True, "inconclusive"), (False, "not evaluated")])
def test_small_cohort_privacy_verdict_is_not_pass(tmp_path, with_report, expected_verdict):
    ehrsatz.synthesize(
        make_cohort(**make_clinic_tables()), tmp_path / "out", n=3, report=with_report, model="independent", seed=0
    )
    files = read_directory_bytes(tmp_path / "out")
    assert json.loads(files["ehrsatz.json"])["privacy"] == expected_verdict
    assert (b"This is not a pass" in files.get("report.html", b"")) == with_report


def test_compare_command_reports_each_model(tmp_path):
    result = run_cli(
        "compare",
        write_csv_tables(tmp_path / "data", **make_clinic_tables()),
        "--models",
        "autoregressive,independent",
        "-o",
        tmp_path / "out",
    )
    assert result.returncode == 0
    models = json.loads((tmp_path / "out" / "report.json").read_text())["models"]
    assert list(models) == ["autoregressive", "independent"]
    assert all({"verdicts", "fit_seconds", "sample_seconds"} <= model.keys() for model in models.values())
    assert "<th>independent</th>" in (tmp_path / "out" / "report.html").read_text()


def test_compare_includes_external_cohort_and_skips_inapplicable_model():
    train, holdout = make_cohort(patients=make_clinic_tables(300)["patients"].select("id", "age", "futime")).split(
        seed=0
    )
    external_cohort = make_cohort(patients=train["patients"].with_columns(pl.col("age").shuffle(0)))
    with pytest.raises(ehrsatz.InputError, match="never saw"):
        ehrsatz.compare(train, ["independent"], also={"mine": external_cohort})
    comparison = ehrsatz.compare(
        train, ["medgan", "independent"], holdout=holdout, also={"<mine>": external_cohort}, seed=0
    )
    assert (list(comparison.to_dict()["models"]), list(comparison.not_run)) == (["independent", "<mine>"], ["medgan"])
    assert "<th>&lt;mine&gt;</th>" in comparison.to_html()
    assert "medgan was not run" in comparison.to_html()


def test_contents_section_groups_released_columns():
    tables = make_clinic_tables(200)
    tables["patients"] = tables["patients"].with_columns(surname="Name " + pl.col("id").cast(str))
    train, holdout = make_cohort(**tables).split(seed=0)
    report = ehrsatz.evaluate(train, ehrsatz.fit(train, model="independent", seed=0).sample(seed=0), holdout=holdout)
    (contents_table,) = next(section.tables for section in report.results.sections if section.key == "contents")
    assert {group: names for table, group, names in contents_table.rows if table == "patients (160 rows)"} == {
        "Categories and codes": "sex",
        "Empty": "surname",
        "Keys": "id",
        "Numbers": "age, futime, died",
    }
