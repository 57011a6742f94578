"""The patients, exposures, outcomes and covariates of a cohort study that the schema defines."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT, Cohort
from ehrsatz.cohort.schema import CohortStudy
from ehrsatz.conditions.baseline import BaselineEvaluator
from ehrsatz.conditions.operands import Operand
from ehrsatz.conditions.syntax import (
    DAYS_PER_UNIT,
    ConditionError,
    parse_range,
    parse_statement,
    parse_value_or_statement,
)
from ehrsatz.conditions.timing import Occurrences, TimingEvaluator
from ehrsatz.core.messages import InputError, Problem, log_warning


@dataclass(frozen=True)
class StudyData:
    """Arrays of shape (patients,). Only the entries of members are meaningful."""

    is_member: Array
    is_exposed: Array
    has_outcome: Array
    time: Array  # from entry to the outcome, the end of the risk window or the end of follow-up
    covariates: dict[str, Array]  # NaN where missing


def check_cohort_studies(cohort: Cohort) -> None:
    """Raise `InputError` for a study that cannot be evaluated, so that it is known before a model is fitted."""
    for name, study in cohort.schema.analyses.items():
        if isinstance(study, CohortStudy):
            data = build_study_data(cohort, name, study)
            masks = {"exposure": data.is_exposed, "comparator": ~data.is_exposed, "outcome": data.has_outcome}
            if field := next((field for field, mask in masks.items() if not (mask & data.is_member).any()), None):
                log_warning(f"In the analysis {name[:80]!r}, no patient has the {field}. Check its spelling.")


def build_study_data(cohort: Cohort, name: str, study: CohortStudy) -> StudyData:
    """Enter each patient at the first exposure or comparator, and follow them through the risk window."""
    evaluator, occurrences = TimingEvaluator(cohort), {}
    for field in ("exposure", "comparator", "outcome"):
        with _translate_errors(name, field):
            statement = parse_value_or_statement(getattr(study, field))
            occurrences[field] = evaluator.find_occurrences(statement, at_end=field == "outcome")
    with _translate_errors(name, "outcome"):
        ends = evaluator.find_ends() if study.model == "cox" else []
        axis = _find_common_axis([*chain(*occurrences.values()), *ends] or [evaluator.find_origins()])
    with _translate_errors(name, "risk_window"):
        window_start, window_end = _parse_risk_window(study.risk_window, axis)

    def find_earliest(parts: list[Occurrences], lower_bounds: Array | None = None) -> Array:
        earliest = np.full(len(cohort), np.inf)
        for part in parts:
            times = np.floor(part.times) if axis.is_date_only else part.times
            is_before = np.isnan(times) if lower_bounds is None else times < lower_bounds[part.patient_indices] - 1e-9
            np.fmin.at(earliest, part.patient_indices[~is_before], times[~is_before])
        return earliest

    exposure_times, comparator_times = (find_earliest(occurrences[field]) for field in ("exposure", "comparator"))
    is_member = exposure_times != comparator_times  # which also excludes the patients who have neither
    entry = np.where(is_member, np.minimum(exposure_times, comparator_times), np.nan)
    delay = (find_earliest(occurrences["outcome"], entry + window_start) - entry).round(9)
    follow_up = (find_earliest(ends) - entry).round(9)
    time = np.minimum(np.minimum(delay, window_end), follow_up)
    is_member &= follow_up >= window_start

    entry_value = pl.lit(pl.Series(entry, nan_to_null=True)).gather(pl.col(PATIENT))
    baseline, covariates = BaselineEvaluator(cohort, Operand("entry", entry_value, axis.type, axis.is_date_only)), {}
    for criterion_name, text in study.include.items():
        with _translate_errors(name, f"include > {criterion_name[:80]}"):
            is_member &= baseline.evaluate_predicate(parse_statement(text))
    for covariate_name, text in study.covariates.items():
        with _translate_errors(name, f"covariates > {covariate_name[:80]}"):
            covariates[covariate_name] = baseline.compute_covariate(parse_value_or_statement(text))
    return StudyData(is_member, exposure_times < comparator_times, delay == time, time, covariates)


def _find_common_axis(parts: list[Occurrences]) -> Operand:
    """Return the type and the coarsest resolution of the times in `parts`."""
    dates = [part.time_operand for part in parts if part.time_operand.type == "date"]
    numbers = [part.time_operand for part in parts if part.time_operand.type != "date"]
    if dates and numbers:
        raise ConditionError(
            f"the time {dates[0].name} is a date and the time {numbers[0].name} is a number",
            "Use tables whose times are all dates or all numbers",
        )
    if dates:
        return max(dates, key=lambda operand: operand.is_date_only)
    return max(numbers, key=lambda operand: operand.type == "number")


def _parse_risk_window(text: str, axis: Operand) -> tuple[float, float]:
    bounds = []
    for number, unit in parse_range(text):
        if unit and axis.type == "number":
            raise ConditionError(
                f"the unit of {axis.name} is unknown", "Give the window in that unit, without naming it"
            )
        bounds.append(number * DAYS_PER_UNIT[unit or "day"])
    start, end = bounds
    if not 0 <= start <= end:
        raise ConditionError(f"0 <= start <= end must hold, got {start:g} and {end:g}", "Count both from entry")
    return start, end


@contextmanager
def _translate_errors(study_name: str, field: str) -> Iterator[None]:
    try:
        yield
    except ConditionError as error:
        cause, remedy = error.args
        raise InputError(Problem(f"in the analysis {study_name[:80]!r}, at {field}: {cause}", remedy)) from None
