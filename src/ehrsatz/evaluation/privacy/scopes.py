"""The sets of synthetic patients that an attack is run on: the whole release and, if it has replicates, each alone.

Chance matches grow with the number of replicates, and can hide a leak in one of them. Attacking each alone finds that
leak, but multiplies the tests. So the scopes divide each significance level among them (a weighted Bonferroni
correction), and the bound on false failures does not depend on the number of replicates. A result that fails only
without the correction is a warning, so a replicate that would fail alone never passes among others.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from ehrsatz.arrays import Array
from ehrsatz.core.results import MetricResult, Thresholds
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.evaluation.privacy.replicate_union import ReplicateUnion

_ALARM_SEVERITIES: dict[str | None, int] = {"warn": 1, "fail": 2}


class Scope(NamedTuple):
    label: str  # for the title of a result; empty for the whole release
    synthetic: Array  # patient indices into `EvaluationContext.combined`
    alpha_fraction: float  # of each significance level

    def apply_thresholds(
        self, result: MetricResult, thresholds: Thresholds, failure_message: str, p_value: float
    ) -> MetricResult:
        """Return `result` with the verdict of its uncorrected `p_value` in this scope."""
        corrected = result.apply_thresholds(thresholds, failure_message, p_value / self.alpha_fraction)
        uncorrected = result.apply_thresholds(thresholds, failure_message, p_value)
        is_downgraded = uncorrected.verdict == "fail" and corrected.verdict != "fail"
        return corrected.model_copy(update={"verdict": "warn"}) if is_downgraded else corrected


def list_scopes(context: EvaluationContext) -> list[Scope]:
    """Return the scope of the whole release, followed by one for each replicate if there are several."""
    cohort = context.input_cohorts[2]
    if not isinstance(cohort, ReplicateUnion) or len(cohort.replicates) == 1:
        return [Scope("", context.synthetic, 1)]
    union_indices = context.synthetic - context.combined.real_count
    return [
        Scope("", context.synthetic, 1 / 2),
        *(
            Scope(
                f"replicate {number} alone",
                context.synthetic[(start <= union_indices) & (union_indices < stop)],
                1 / 2 / len(cohort.replicates),
            )
            for number, (start, stop) in enumerate(pairwise(cohort.offsets), 1)
        ),
    ]


def select_worst_result(scoped_results: Iterable[tuple[Scope, MetricResult]]) -> MetricResult:
    """Return the first result, which is the whole release's, unless another raises a more severe alarm."""
    scope, result = max(scoped_results, key=lambda pair: _ALARM_SEVERITIES.get(pair[1].verdict, 0))
    return result.model_copy(update={"title": f"{result.title} ({scope.label})"}) if scope.label else result
