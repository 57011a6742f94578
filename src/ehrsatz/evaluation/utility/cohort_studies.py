"""The design matrix and the patient counts of a cohort study, in the real and the synthetic patients."""

from typing import NamedTuple

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.cohort.schema import CohortStudy
from ehrsatz.conditions.cohort_study import build_study_data
from ehrsatz.core.messages import format_list
from ehrsatz.core.results import Cell, NotApplicable, Table
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.evaluation.disclosure import count_smallest_cell, round_patient_counts

EXPOSURE_TERM = "exposure against comparator"


class StudyDesign(NamedTuple):
    terms: dict[str, Array]  # for every patient of `CombinedCohorts`; NaN for those who are not in the study
    responses: list[Array]  # [outcome], or [time, outcome] for "cox"
    counts: Table
    notes: list[str]


def build_study_design(context: EvaluationContext, name: str, study: CohortStudy) -> StudyDesign:
    """Build the design from complete cases, without covariates whose coefficients would describe too few patients."""
    parts = [build_study_data(cohort, name, study) for cohort in context.input_cohorts]
    is_member, is_exposed, has_outcome, time = (
        np.concatenate([getattr(part, field) for part in parts])
        for field in ("is_member", "is_exposed", "has_outcome", "time")
    )
    covariates = {key: np.concatenate([part.covariates[key] for part in parts]) for key in study.covariates}

    def is_releasable(values: Array, is_included: Array) -> bool:
        indices = context.train[(is_included & np.isfinite(values))[context.train]]
        return count_smallest_cell(values[indices], has_outcome[indices]) >= context.min_patients

    # A covariate's missing values shrink the cells of the others, so the second pass tests the complete cases.
    covariates = {key: values for key, values in covariates.items() if is_releasable(values, is_member)}
    is_complete = np.all([is_member, *map(np.isfinite, covariates.values())], axis=0)
    covariates = {key: values for key, values in covariates.items() if is_releasable(values, is_complete)}
    if not is_releasable(is_exposed.astype(float), is_complete):
        raise NotApplicable(
            f"each arm needs {context.min_patients} training patients with the outcome, and as many without it"
        )
    rows: list[list[Cell]] = []
    for arm_name, is_in_arm in (("Exposure", is_exposed), ("Comparator", ~is_exposed)):
        real, synthetic = (
            np.array([mask[indices].sum() for mask in (is_complete & is_in_arm, is_complete & is_in_arm & has_outcome)])
            for indices in (context.train, context.synthetic)
        )
        rows.append([arm_name, *round_patient_counts(real, context.min_patients).tolist(), *synthetic.tolist()])
    columns = ["Arm", "Real patients", "With the outcome", "Synthetic patients", "With the outcome"]
    omitted = [key for key in study.covariates if key not in covariates]
    note = f"{name} is not adjusted for {format_list(omitted)}, as a coefficient would describe too few patients."
    return StudyDesign(
        {EXPOSURE_TERM: np.where(is_complete, is_exposed, np.nan)} | covariates,
        [*[time] * (study.model == "cox"), has_outcome.astype(float)],
        Table(title="Patients", columns=columns, rows=rows),
        [note] * bool(omitted),
    )
