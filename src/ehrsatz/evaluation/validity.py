"""Whether any generator's records are possible: the real data's constraints, and the integrity of the keys."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy.stats import hypergeom

from ehrsatz.cohort import PATIENT, Cohort
from ehrsatz.cohort.blocks import count_rows
from ehrsatz.constraints.context import list_parent_links
from ehrsatz.core.results import Cell, MetricOutput, MetricResult, NotApplicable, Table, Thresholds
from ehrsatz.evaluation import metrics
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.statistics.violations import ConstraintChecker, ViolationCount

_MAX_CELL_COUNT = 3_000_000  # per cohort; a larger one is subsampled by patient
_THRESHOLDS = Thresholds(warn=0.005, fail=0.02)  # of the fraction of patients with a violation


def check_constraints(context: EvaluationContext) -> MetricOutput:
    cohorts = [_sample_patients(cohort) for cohort in context.cohorts]
    checker = ConstraintChecker(cohorts[0], context.min_patients)
    counts = [checker.count_violations(cohort) for cohort in cohorts]
    if not counts[0]:
        raise NotApplicable("no constraint was found in the real data")
    figures = (
        "constraints_broken",
        "Patients who violate the most violated constraint",
        "Some invented records are impossible.",
    )
    return _compare_counts(counts, list(map(len, cohorts)), context.min_patients, *figures)


def check_keys(context: EvaluationContext) -> MetricOutput:
    cohorts = context.input_cohorts
    counts = [dict(_count_key_violations(cohort)) for cohort in cohorts]
    figures = (
        "keys_broken",
        "Patients with the most frequent fault of a key",
        "Some keys of the invented tables do not join.",
    )
    if not counts[0]:
        return MetricOutput(
            figures=[_build_result(np.zeros(1, bool), np.zeros(1, bool), 1.0, *figures)],
            notes=["The data has no keys."],
        )
    return _compare_counts(counts, list(map(len, cohorts)), context.min_patients, *figures)


def _sample_patients(cohort: Cohort) -> Cohort:
    cell_count = sum(
        count_rows(cohort.raw_tables[name]) * len(cohort.schema.tables[name].columns)
        for name in cohort.schema.linked_tables
    )
    stride = min(1 + cell_count // _MAX_CELL_COUNT, 1 + len(cohort) // 1000)
    return cohort.select_patients(np.arange(0, len(cohort), stride)) if stride > 1 else cohort


def _count_key_violations(cohort: Cohort) -> Iterator[tuple[str, ViolationCount]]:
    def count_violations(patients: pl.Series, mask: pl.Series) -> ViolationCount:
        return ViolationCount(len(mask), int(mask.sum()), patients.filter(mask).unique())

    schema = cohort.schema
    if schema.patient_table.key:  # reading has rejected any duplicate
        yield (
            f"{schema.patients}.{schema.patient_table.key} is unique",
            ViolationCount(len(cohort), 0, pl.Series([], dtype=pl.UInt32)),
        )
    for name in schema.event_tables:
        table, patients = schema.tables[name], cohort.attach_patients(name).select(PATIENT).collect()[PATIENT]
        # A row without a patient counts as a patient of its own.
        orphans = patients.is_null().arg_true().head(len(cohort))
        yield f"each row of {name} has a patient", ViolationCount(len(patients), patients.null_count(), orphans)
        if (key := table.row_key) and not table.columns[key].restarts:
            rows = cohort.parse_table(name).select(PATIENT, key).collect()
            yield f"{name}.{key} is unique", count_violations(rows[PATIENT], rows[key].is_duplicated())
        links = {key: target for target, key in list_parent_links(schema, name).items() if key}
        links |= {key: name for key in table.foreign_keys if table.columns[key].references == name}
        for key, target in links.items():
            rows = cohort.parse_table(name).select(PATIENT, key).drop_nulls().collect()
            parents = (
                cohort.parse_table(target)
                .select(pl.struct(PATIENT, pl.col(schema.get_row_key(target) or "").alias(key)))
                .collect()
            )
            mask = ~rows.to_struct().is_in(parents.to_series().implode())
            yield f"{name}.{key} is a row of {target}, of the same patient", count_violations(rows[PATIENT], mask)


def _compare_counts(
    counts: list[dict[str, ViolationCount]],
    patient_counts: list[int],
    min_patients: int,
    key: str,
    title: str,
    message: str,
) -> MetricOutput:
    """Test the statement whose synthetic rate most exceeds its real one. Both lists are (train, holdout, synthetic)."""
    (train, holdout, synthetic), real_count, synthetic_count = counts, sum(patient_counts[:2]), patient_counts[2]
    rows: list[list[Cell]] = []
    results = []
    for statement in train:
        real = [train[statement], holdout[statement]]
        real_violators, violators = sum(len(count.patients) for count in real), len(synthetic[statement].patients)
        p_value = hypergeom.sf(violators - 1, real_count + synthetic_count, real_violators + violators, synthetic_count)
        # A constraint was chosen for holding in the training data, which makes its real rate too low: hence the factor.
        p_value = min(1.0, p_value * 10 * len(train))
        is_releasable = real_violators >= min_patients or not real_violators
        flags = np.arange(synthetic_count) < violators, np.arange(real_count) < real_violators * is_releasable
        results.append(_build_result(*flags, p_value, key, title, message))
        real_rate = _format_rate(sum(count.violation_count for count in real), sum(count.row_count for count in real))
        real_cell = real_rate if is_releasable else f"under {min_patients} patients"
        rows.append(
            [statement, real_cell, _format_rate(synthetic[statement].violation_count, synthetic[statement].row_count)]
        )
    severities = [
        (["pass", "warn", "fail"].index(result.verdict or "pass"), result.synthetic.value - result.real.value)
        for result in results
    ]
    order = sorted(range(len(rows)), key=severities.__getitem__, reverse=True)
    table = Table(
        title="",
        columns=["Constraint", "Real rows that violate it", "Synthetic rows that violate it"],
        rows=[rows[index] for index in order],
    )
    return MetricOutput(figures=[results[order[0]]], tables=[table])


def _build_result(
    synthetic_flags: np.ndarray, real_flags: np.ndarray, p_value: float, key: str, title: str, message: str
) -> MetricResult:
    synthetic, real = metrics.estimate_proportion(synthetic_flags), metrics.estimate_proportion(real_flags)
    result = MetricResult(key=key, title=title, better="lower", synthetic=synthetic, real=real).apply_thresholds(
        _THRESHOLDS, message, p_value
    )
    # Violations are counted exactly, so a small cohort without any is a pass.
    return result.model_copy(update={"verdict": "pass"}) if result.verdict == "inconclusive" else result


def _format_rate(violation_count: int, row_count: int) -> str:
    return f"{violation_count / row_count:.2%}" if violation_count else "0"
