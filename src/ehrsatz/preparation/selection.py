"""Cohort selection: inclusion criteria, then clinical rules, with the patients that each step excludes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import Cohort
from ehrsatz.cohort.arguments import check_cohort_types
from ehrsatz.cohort.linking import KEY_SEPARATOR
from ehrsatz.conditions import ConditionEvaluator, parse_statement
from ehrsatz.conditions.cohort_study import check_cohort_studies
from ehrsatz.conditions.syntax import DAYS_PER_UNIT, BooleanOp, Compare
from ehrsatz.core.messages import InputError, Problem
from ehrsatz.core.parameters import DEFAULT_MIN_PATIENTS
from ehrsatz.inference.duplicates import find_duplicate_patients
from ehrsatz.rules import compile_rules, find_rule_violations

MAX_HISTOGRAM_MONTHS = 24


@dataclass(frozen=True, repr=False)
class Selection:
    """The result of `select`. Every field describes real patients."""

    cohort: Cohort  # the remaining patients
    attrition: pl.DataFrame  # step, removed, remaining, failing (counted over all patients)
    left_out: pl.DataFrame  # patient, step: a row for each step that a patient fails
    delays: dict[str, pl.DataFrame]  # for each criterion on a duration: monthly and cumulative patient counts

    def __repr__(self) -> str:
        return "\n".join(
            f"{step}: {removed:,} removed, {remaining:,} remain"
            for step, removed, remaining, _ in self.attrition.rows()
        )


def select(cohort: Cohort) -> Selection:
    """Keep the patients who meet the schema's `include` criteria and violate none of its `rules`.

    A person who has several keys is kept under the first, so that thresholds count persons.
    """
    check_cohort_types(cohort=cohort)
    check_cohort_studies(cohort)
    schema, evaluator = cohort.schema, ConditionEvaluator(cohort)
    exclusion_masks = [
        (name, ~match_mask) for name, match_mask in evaluator.find_matches(schema.include, "the criterion").items()
    ]
    exclusion_masks += find_rule_violations(cohort, schema.rules, compile_rules(cohort, DEFAULT_MIN_PATIENTS)).items()
    if duplicates := find_duplicate_patients(cohort):
        exclusion_masks.append(duplicates)
    keep_mask, steps = np.ones(len(cohort), bool), [("All patients", 0, len(cohort), 0)]
    for name, exclusion_mask in exclusion_masks:
        steps.append(
            (
                name,
                int(np.sum(keep_mask & exclusion_mask)),
                int(np.sum(keep_mask & ~exclusion_mask)),
                int(exclusion_mask.sum()),
            )
        )
        keep_mask &= ~exclusion_mask
        if not keep_mask.any():
            raise InputError(
                Problem(f"no patient is left after {name!r}", "Check its spelling, and that it is not inverted")
            )
    exclusions = [
        pl.DataFrame(
            {"patient": cohort.patient_keys.filter(exclusion_mask).str.replace_all(KEY_SEPARATOR, " / "), "step": name}
        )
        for name, exclusion_mask in exclusion_masks
    ]
    return Selection(
        cohort if keep_mask.all() else cohort.select_patients(np.flatnonzero(keep_mask)),
        pl.DataFrame(steps, ["step", "removed", "remaining", "failing"], orient="row"),
        pl.concat([pl.DataFrame(schema={"patient": pl.String, "step": pl.String}), *exclusions]),
        {name: _count_by_month(days) for name, days in _iterate_durations(evaluator)},
    )


def _iterate_durations(evaluator: ConditionEvaluator) -> Iterator[tuple[str, Array]]:
    for name, text in evaluator.schema.include.items():
        predicate = parse_statement(text)
        predicate = predicate.predicates[0] if isinstance(predicate, BooleanOp) else predicate
        if isinstance(predicate, Compare) and (days := evaluator.compute_durations(predicate.left)) is not None:
            yield name, days


def _count_by_month(days: Array) -> pl.DataFrame:
    """Count patients by month, as in Kim's histogram. Month 1 is days 0 to 30, so month 3 ends with day 90."""
    month = np.ceil(days[days >= 0] / DAYS_PER_UNIT["month"]).clip(1, MAX_HISTOGRAM_MONTHS + 1).astype(int)
    patient_counts = np.bincount(month, minlength=7)[1:]
    labels = [
        str(number) if number <= MAX_HISTOGRAM_MONTHS else "later" for number in range(1, len(patient_counts) + 1)
    ]
    return pl.DataFrame(
        {
            "month": [*labels, "negative", "unknown"],
            "patients": [*patient_counts.tolist(), int(np.sum(days < 0)), int(np.isnan(days).sum())],
            "so_far": [*patient_counts.cumsum().tolist(), None, None],
        }
    )
