"""The schema's clinical rules, applied to any generator's patients."""

import numpy as np

from ehrsatz.core.results import Cell, MetricOutput, MetricResult, NotApplicable, Table, Thresholds
from ehrsatz.evaluation import metrics
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.rules import compile_rules, find_rule_violations


def check_clinical_rules(context: EvaluationContext) -> MetricOutput:
    """Estimate the fraction of patients who violate any of the schema's rules."""
    if not context.schema.rules:
        raise NotApplicable("the schema has no `rules`")
    compiled = compile_rules(context.input_cohorts[0], context.min_patients)
    holdout_violations, synthetic_violations = (
        find_rule_violations(cohort, context.schema.rules, compiled) for cohort in context.input_cohorts[1:]
    )
    synthetic_flags, holdout_flags = (
        np.any(list(violations.values()), axis=0) for violations in (synthetic_violations, holdout_violations)
    )
    # Report fewer than `min_patients` real violations as zero.
    reference = metrics.estimate_proportion(holdout_flags & (holdout_flags.sum() >= context.min_patients))
    result = MetricResult(
        key="rules_broken",
        title="Patients who break a rule",
        better="lower",
        synthetic=metrics.estimate_proportion(synthetic_flags),
        real=reference,
    )
    rows: list[list[Cell]] = [
        [name, context.schema.rules[name], f"{flags.sum():,}"] for name, flags in synthetic_violations.items()
    ]
    output = MetricOutput(
        figures=[result.apply_thresholds(Thresholds(0.005, 0.1), "Some invented patients are clinically impossible.")],
        tables=[Table(title="", columns=["Rule", "", "Synthetic patients who break it"], rows=rows)],
    )
    if rejection_rates := {
        name: rate for name, rate in (context.input_cohorts[2].provenance or {}).get("redrawn", {}).items() if rate
    }:
        rates = ", ".join(f"{name} {rate:.1%}" for name, rate in rejection_rates.items())
        output.notes.append(f"Patients who broke a rule were drawn again, which shifts the distribution: {rates}.")
    return output
