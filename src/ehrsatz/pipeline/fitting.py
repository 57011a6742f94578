"""From a cohort to a model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ehrsatz.cohort import Cohort
from ehrsatz.cohort.arguments import check_cohort_types
from ehrsatz.conditions import ConditionEvaluator
from ehrsatz.core.messages import InputError, Problem, format_count, format_list, log_warning, raise_if_problems
from ehrsatz.core.parameters import DEFAULT_MIN_PATIENTS, DEFAULT_TRAIN_FRACTION, resolve_seed
from ehrsatz.io import write_exclusions
from ehrsatz.io.reading import PathName
from ehrsatz.models import load_generator_class
from ehrsatz.pipeline.model import FitMetadata, Model, build_header
from ehrsatz.pipeline.options import FitOptions
from ehrsatz.pipeline.resuming import compute_fingerprint, get_checkpoint_directory, use_checkpoint_directory
from ehrsatz.pipeline.round_trip import find_round_trip_differences
from ehrsatz.pipeline.rule_masks import add_rule_pairs
from ehrsatz.preparation import select
from ehrsatz.release import ReleaseScanner, screen_cohort
from ehrsatz.rules import compile_rules
from ehrsatz.statistics import compute_statistics
from ehrsatz.training import distributed
from ehrsatz.training.context import Deadline, FitContext
from ehrsatz.training.devices import resolve_device


def fit(cohort: Cohort, *, checkpoints: PathName | None = None, resume: bool = False, **options: Any) -> Model:
    """Fit a model to `cohort`. With a `checkpoints` directory, a fit that was killed can be run again with `resume`.

    Options:
        model: The generator's name; "autoregressive" by default.
        seed: One seed gives one model on one machine, unless there is a time limit. Random by default.
        epochs: Passes over the data; by default the model chooses.
        time_limit: Seconds after which to stop with the best model so far.
        min_patients: Nothing that fewer patients have is modeled; 11 by default.
        device: "cpu" or "cuda"; by default, "cuda" if there is a GPU and the model trains faster on one.
        settings: A mapping of the model's own settings.
    """
    check_cohort_types(cohort=cohort)
    fit_options, checkpoint_directory = FitOptions(**options), Path(checkpoints) if checkpoints else None
    cohort, scanner = prepare_release(cohort, fit_options.min_patients, None)
    with use_checkpoint_directory(checkpoint_directory, cohort, fit_options, resume=resume) as fit_options:
        return fit_training_split(cohort, fit_options, scanner, checkpoint_directory)


def fit_to_file(cohort: Cohort, options: FitOptions, output: Path, *, resume: bool, force: bool) -> Model:
    """Fit and save a model. Several processes may call this together; the main one writes checkpoints and `output`."""
    is_main = distributed.is_main_process()
    checkpoint_directory = get_checkpoint_directory(output) if is_main else None
    cohort, scanner = prepare_release(cohort, options.min_patients, output if is_main else None)
    with use_checkpoint_directory(checkpoint_directory, cohort, options, resume=resume and is_main) as options:
        if (
            distributed.get_world_size() > 1
            and len(set(distributed.all_gather_objects(compute_fingerprint(cohort)))) > 1
        ):
            raise InputError(Problem("the processes have different data", "Give each machine the same extract"))
        options = replace(options, seed=distributed.broadcast_object(options.seed))
        model = fit_training_split(cohort, options, scanner, checkpoint_directory)
        if is_main:
            model.save(output, force=force)
    return model


def prepare_release(cohort: Cohort, min_patients: int, output: Path | None) -> tuple[Cohort, ReleaseScanner]:
    """Return the selected patients with their names screened, and the scanner for whatever is made from them."""
    screening = screen_cohort(apply_selection(cohort, output), min_patients)
    screening.log_messages()
    return screening.cohort, ReleaseScanner(cohort, min_patients, screening)


def apply_selection(cohort: Cohort, output: Path | None) -> Cohort:
    """Return the patients who meet the schema's criteria and rules. The others are listed in a file beside `output`."""
    evaluator, compiled = ConditionEvaluator(cohort), compile_rules(cohort, DEFAULT_MIN_PATIENTS)
    evaluator.find_violations({name: text for name, text in cohort.schema.rules.items() if text not in compiled})
    cause = "a rule names it, but it is never learnt"
    remedy = "Move the rule under `include`, which is for real patients"
    raise_if_problems(
        [
            Problem(cause, remedy, table_name, column_name)
            for table_name, column_name in sorted(evaluator.referenced_columns)
            if cohort.schema.tables[table_name].columns[column_name].type in ("identifier", "text")
        ]
    )
    selection = select(cohort)
    if excluded_count := len(cohort) - len(selection.cohort):
        steps = format_list((f"{step} ({n:,})" for step, n in selection.attrition["step", "removed"].rows() if n), 40)
        location = write_exclusions(selection.left_out, output) if output else "ehrsatz.select(cohort).left_out"
        log_warning(f"Left out {format_count(excluded_count, 'real patient')}: {steps}. They are listed in {location}.")
    selection.cohort.check_patient_count()
    return selection.cohort


def split_holdout(
    cohort: Cohort, seed: int | None, train_fraction: float = DEFAULT_TRAIN_FRACTION, holdout: Cohort | None = None
) -> tuple[Cohort, Cohort, int, int]:
    """Return the training set, the holdout, and seeds for fitting and sampling. A given holdout prevents a split."""
    split_seed, fit_seed, sample_seed = np.random.default_rng(resolve_seed(seed)).integers(2**53, size=3).tolist()
    splits = cohort.split(train_fraction, seed=split_seed) if holdout is None else (cohort, holdout)
    return *splits, fit_seed, sample_seed


def fit_training_split(
    cohort: Cohort, options: FitOptions, scanner: ReleaseScanner, checkpoints: Path | None = None
) -> Model:
    """Fit the training split of a cohort that was large enough before it was split, and scan the model."""
    deadline, generator_type = Deadline(options.time_limit), load_generator_class(options.model)
    if options.min_patients > len(cohort):
        patients = format_count(len(cohort), "patient")
        cause = f"min-patients is {options.min_patients}, and there are {patients} to learn from"
        raise InputError(Problem(cause, "Use a larger extract"))
    rng = np.random.default_rng(options.seed)
    statistics, shards = compute_statistics(cohort, options.min_patients, rng)
    for difference in find_round_trip_differences(cohort, statistics, shards, options.min_patients):
        log_warning(f"Encoding and decoding the real patients changes {difference}. Check how `inspect` reads it.")
    encoding, tokens = statistics.encoding, add_rule_pairs(statistics.tokens, statistics.encoding)
    if options.time_limit and deadline.get_remaining_seconds() < options.time_limit / 4:
        log_warning("Encoding the data took most of the time limit, so the model will learn little. Raise the limit.")
    settings = generator_type.Settings(**options.settings)
    device = resolve_device(options.device, prefer_cuda=generator_type.trains_faster_on_cuda)
    context = FitContext(int(rng.integers(2**62)), settings, options.epochs, deadline, device, checkpoints)
    generator = generator_type.fit(encoding.layout, tokens, shards, context)
    metadata = FitMetadata(**vars(options), patient_count=len(cohort), history=context.history)
    model = Model(metadata, encoding, statistics.schema, statistics.templates, generator)
    scanner.scan_model(build_header(model), model.tables)
    return model
