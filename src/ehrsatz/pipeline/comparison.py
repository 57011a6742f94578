"""Evaluation of any generator's tables, and comparison of several models."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ehrsatz.cohort import Cohort
from ehrsatz.cohort.arguments import check_cohort_types
from ehrsatz.core.messages import InputError, Problem, raise_if_problems
from ehrsatz.core.parameters import DEFAULT_MIN_PATIENTS, check_minimum
from ehrsatz.evaluation.runner import run_metrics
from ehrsatz.inference.conform import conform_cohort
from ehrsatz.models import MODELS
from ehrsatz.pipeline.fitting import apply_selection, fit_training_split, split_holdout
from ehrsatz.pipeline.options import FitOptions
from ehrsatz.preparation import select
from ehrsatz.release import ReleaseScanner, screen_cohort
from ehrsatz.report import Comparison, ComparisonEntry, Report


def evaluate(
    train: Cohort,
    synthetic: Cohort,
    *,
    holdout: Cohort,
    full: bool = False,
    min_patients: int = DEFAULT_MIN_PATIENTS,
    seed: int = 0,
) -> Report:
    """Evaluate `synthetic` against its generator's training patients (`train`) and other real patients (`holdout`).

    `full` predicts every code instead of a sample of codes, and adds the slowest metrics.
    """
    check_cohort_types(train=train, synthetic=synthetic, holdout=holdout)
    raise_if_problems(check_minimum(1, min_patients=min_patients) + check_minimum(0, seed=seed))
    screening = screen_cohort(train, min_patients)
    screening.log_messages()
    synthetic, holdout = screening.rename_tables(synthetic), screening.rename_tables(holdout)
    return Report(
        run_metrics(screening.cohort, synthetic, holdout, min_patients=min_patients, full=full, seed=seed % 2**32)
    )


def compare(
    cohort: Cohort,
    models: Sequence[str] = tuple(MODELS),
    *,
    holdout: Cohort | None = None,
    also: Mapping[str, Cohort] | None = None,
    full: bool = False,
    **options: Any,
) -> Comparison:
    """Fit each of `models` to the same 80% of `cohort`, and evaluate it on the rest. `options` are those of `fit`.

    With a `holdout`, fit to the whole `cohort`. `also` may then hold, by name, other generators' output for it.
    """
    shared_options, also = FitOptions(**options), also or {}
    check_cohort_types(
        cohort=cohort,
        **({} if holdout is None else {"holdout": holdout}),
        **{f"also[{name!r}]": tables for name, tables in also.items()},
    )
    options_per_model = [replace(shared_options, model=name) for name in dict.fromkeys(models)]
    raise_if_problems(list(_check_comparison(models, also, holdout)))
    screening = screen_cohort(apply_selection(cohort, None), shared_options.min_patients)
    screening.log_messages()
    scanner = ReleaseScanner(cohort, shared_options.min_patients, screening)
    holdout = (
        None if holdout is None else screening.rename_tables(select(conform_cohort(holdout.raw_tables, cohort)).cohort)
    )
    train, holdout_split, fit_seed, sample_seed = split_holdout(screening.cohort, shared_options.seed, holdout=holdout)
    evaluate_cohort = partial(
        run_metrics, train, holdout=holdout_split, full=full, min_patients=shared_options.min_patients, seed=0
    )
    # Evaluate external tables first, so that invalid ones fail before any fit.
    external_entries = {
        name: ComparisonEntry(evaluate_cohort(screening.rename_tables(tables))) for name, tables in also.items()
    }
    entries, failures = {}, {}
    for model_options in options_per_model:
        try:
            start_time = time.perf_counter()
            model = fit_training_split(train, replace(model_options, seed=fit_seed), scanner)
            fit_end_time = time.perf_counter()
            synthetic = model.sample(seed=sample_seed)
        except InputError as error:  # one unsupported model must not discard the other results
            failures[model_options.model] = error
            continue
        seconds = fit_end_time - start_time, time.perf_counter() - fit_end_time
        entries[model_options.model] = ComparisonEntry(evaluate_cohort(synthetic), *seconds)
    if not entries and not external_entries:
        raise next(iter(failures.values()))
    return Comparison(entries | external_entries, {name: str(error) for name, error in failures.items()})


def _check_comparison(models: Sequence[str], also: Mapping[str, Cohort], holdout: Cohort | None) -> Iterator[Problem]:
    if not models and not also:
        yield Problem("the list of models is empty", "Pass model names, such as autoregressive and independent")
    if also and holdout is None:
        cause = "another generator's tables can only be evaluated on patients that it never saw"
        yield Problem(
            cause, "Run `ehrsatz split`, train the generator on train/, and pass holdout/ with --holdout (holdout=)"
        )
    for name in sorted(set(models) & set(also)):
        yield Problem(
            f"a built-in model and an external generator are both named {name}", "Use another name in --also (also=)"
        )
