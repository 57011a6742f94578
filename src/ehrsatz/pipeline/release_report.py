"""The one report on everything that a run of `synthesize` releases."""

from collections.abc import Sequence

from ehrsatz.cohort import Cohort
from ehrsatz.core.results import Results
from ehrsatz.evaluation.privacy.replicate_union import ReplicateUnion
from ehrsatz.evaluation.runner import METRICS, run_metrics
from ehrsatz.inference.conform import conform_cohort
from ehrsatz.report import Report


def evaluate_release(
    train: Cohort, replicates: Sequence[Cohort], holdout: Cohort, min_patients: int, *, report: bool
) -> Report | None:
    """Return the report on `replicates`. If `report` is false, return it only if copies are found.

    The privacy metrics see all replicates. The others see the first, as the replicates are identically distributed
    and an analysis runs on one at a time.
    """

    def run_selected_metrics(synthetic: Cohort, keys: Sequence[str] = ()) -> Results:
        return run_metrics(train, synthetic, holdout, min_patients=min_patients, full=False, seed=0, only=keys)

    release = replicates[0] if len(replicates) == 1 else _build_union(replicates, train)
    if not report and run_selected_metrics(release, ["copies"]).verdicts["privacy"] not in ("warn", "fail"):
        return None
    if len(replicates) == 1:
        results = run_selected_metrics(release)
    else:
        other_keys = [metric.key for area in METRICS if area != "privacy" for metric in METRICS[area]]
        results = _merge_results(
            run_selected_metrics(release, [metric.key for metric in METRICS["privacy"]]),
            run_selected_metrics(replicates[0], other_keys),
            len(replicates),
        )
    return Report(results, withheld=results.verdicts["privacy"] == "fail")


def _build_union(replicates: Sequence[Cohort], train: Cohort) -> ReplicateUnion:
    """Conform each replicate here: `run_metrics` would reject the union's repeated keys."""
    return ReplicateUnion((conform_cohort(replicate.raw_tables, train) for replicate in replicates), train.schema)


def _merge_results(privacy_results: Results, other_results: Results, replicate_count: int) -> Results:
    """Combine the results in report order. Each area's first section gets a note of the replicates that it covers."""
    sections = []
    for area in METRICS:
        if area == "privacy":
            results = privacy_results
            note = (
                f"The attacks see all {replicate_count} replicates together, and also each alone. "
                "A figure is for all together, unless its title says otherwise."
            )
        else:
            results, note = other_results, f"{area.title()} is measured on the first of {replicate_count} replicates."
        area_sections = [section for section in results.sections if section.area == area]
        if first_section := next((section for section in area_sections if not section.not_run), None):
            first_section.notes = [note, *first_section.notes]
        sections += area_sections
    return other_results.model_copy(
        update={
            "verdicts": other_results.verdicts | {"privacy": privacy_results.verdicts["privacy"]},
            "reasons": other_results.reasons | {"privacy": privacy_results.reasons["privacy"]},
            "patients": privacy_results.patients,
            "sections": sections,
        }
    )
