"""The end-to-end workflow: split, fit, sample, evaluate and write."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ehrsatz.cohort import Cohort
from ehrsatz.cohort.arguments import check_cohort_types
from ehrsatz.core.messages import PrivacyError, raise_if_problems
from ehrsatz.core.parameters import DEFAULT_TRAIN_FRACTION, check_minimum
from ehrsatz.io import check_output, write_atomically, write_provenance, write_tables
from ehrsatz.io.reading import PathName
from ehrsatz.io.replicate_directories import list_replicate_names
from ehrsatz.pipeline.fitting import fit_training_split, prepare_release, split_holdout
from ehrsatz.pipeline.model import Model
from ehrsatz.pipeline.options import FitOptions
from ehrsatz.pipeline.release_report import evaluate_release
from ehrsatz.pipeline.replicate_plan import ReplicatePlan, check_replicate_count, plan_replicates, track_replicates
from ehrsatz.pipeline.replicate_store import ReplicateStore
from ehrsatz.pipeline.resuming import get_checkpoint_directory, use_checkpoint_directory
from ehrsatz.release import ReleaseScanner
from ehrsatz.report import Report

_PER_REPLICATE_PROVENANCE_KEYS = ("redrawn", "repaired")


@dataclass(frozen=True)
class Synthesis:
    cohort: Cohort  # the first replicate
    report: Report | None
    model: Model  # of the first replicate
    replicates: Sequence[Cohort]
    n_real: int  # the number of training patients
    n_synthetic: int  # the number of patients in each replicate


def synthesize(
    cohort: Cohort,
    output: PathName,
    *,
    n: int | None = None,
    share: float = DEFAULT_TRAIN_FRACTION,
    replicates: int | None = None,
    report: bool = True,
    force: bool = False,
    resume: bool = False,
    **options: Any,
) -> Synthesis:
    """Fit a model to the fraction `share` of `cohort`, and write `n` synthetic patients to the directory `output`.

    The other patients are the report's holdout. `n` defaults to `len(cohort)`, and `options` are those of `fit`.
    If the privacy verdict is "fail", only the report is written and `PrivacyError` is raised. Copy detection runs even
    with `report=False`. If the release scan finds real text in the output, nothing is written.

    With `replicates`, that many models are fitted to the same patients, and `n` patients of each are written to
    `output`/replicate-01 and so on, for `pool_estimates`. `time_limit` applies to each fit. One report covers all
    replicates, and they are released or withheld together.
    """
    check_cohort_types(cohort=cohort)
    fit_options, output = FitOptions(**options), Path(output)
    raise_if_problems(check_minimum(1, n=n) + check_replicate_count(replicates))
    replicate_count = None if replicates is None else int(replicates)  # JSON rejects a NumPy integer
    check_output(output, force=force, inputs=[cohort.source])
    cohort, scanner = prepare_release(cohort, fit_options.min_patients, output)
    checkpoint_directory, n = get_checkpoint_directory(output), n or len(cohort)
    with use_checkpoint_directory(
        checkpoint_directory, cohort, fit_options, resume=resume, train_fraction=share, replicate_count=replicate_count
    ) as fit_options:
        train, holdout, fit_seed, sample_seed = split_holdout(cohort, fit_options.seed, share)
        plans = plan_replicates(ReplicatePlan(fit_seed, sample_seed, checkpoint_directory), replicate_count)
        model, cohorts = _fit_and_sample(train, fit_options, scanner, plans, n)
        final_report = evaluate_release(train, cohorts, holdout, fit_options.min_patients, report=report)
        cohorts.update_provenance(_describe_verdicts(final_report))
        if replicate_count:
            cohorts.update_provenance({"replicates": replicate_count, "n_real": len(train), "n_synthetic": n})
        _write_output(cohorts, final_report, scanner, output, has_replicates=bool(replicate_count), force=force)
    return Synthesis(cohorts[0], final_report, model, cohorts, len(train), n)


def _fit_and_sample(
    train: Cohort, options: FitOptions, scanner: ReleaseScanner, plans: list[ReplicatePlan], n: int
) -> tuple[Model, ReplicateStore]:
    """Run each of `plans`. Return the first model, and `n` patients of each. The other models are freed."""
    cohorts = ReplicateStore()

    def run_plan(plan: ReplicatePlan) -> Model:
        plan.checkpoint_directory.mkdir(exist_ok=True)
        model = fit_training_split(train, replace(options, seed=plan.fit_seed), scanner, plan.checkpoint_directory)
        cohorts.append(model.sample(n, seed=plan.sample_seed))
        return model

    with track_replicates(len(plans)) as set_progress:
        first_model = run_plan(plans[0])
        for plan in plans[1:]:
            set_progress(len(cohorts) / len(plans))
            run_plan(plan)
    return first_model, cohorts


def _describe_verdicts(final_report: Report | None) -> dict[str, Any]:
    """Return the provenance entries that record the evaluation."""
    if final_report is None:
        return {"privacy_notes": ["No copies of training patients were found. No other attack was run."]}
    return {
        "privacy": final_report.verdicts["privacy"],
        "privacy_notes": final_report.results.reasons["privacy"],
        "verdicts": final_report.verdicts,
        "tables_withheld": final_report.withheld,
    }


def _write_output(
    cohorts: Sequence[Cohort],
    final_report: Report | None,
    scanner: ReleaseScanner,
    output: Path,
    *,
    has_replicates: bool,
    force: bool,
) -> None:
    is_withheld, provenance = bool(final_report and final_report.withheld), cohorts[0].provenance or {}
    if has_replicates:
        provenance = {key: value for key, value in provenance.items() if key not in _PER_REPLICATE_PROVENANCE_KEYS}
        provenance["patients"] = provenance["replicates"] * provenance["n_synthetic"]
    with write_atomically(output, force=force) as staging_directory:
        staging_directory.mkdir()
        if final_report:
            final_report.write_files(staging_directory)
        if is_withheld or has_replicates:
            write_provenance(provenance, staging_directory)
            scanner.scan_directory(staging_directory, [])
        if not is_withheld:
            # Each replicate is scanned alone, which bounds the scan's memory.
            names = list_replicate_names(len(cohorts)) if has_replicates else [""]
            for name, cohort in zip(names, cohorts, strict=True):
                scanner.scan_directory(staging_directory / name, write_tables(cohort, staging_directory / name))
    if final_report and is_withheld:
        reasons = " ".join(final_report.results.reasons["privacy"])
        raise PrivacyError(f"Privacy failed, so the tables were withheld. {reasons} See {output / 'report.html'}.")
