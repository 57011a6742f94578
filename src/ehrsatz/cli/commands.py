"""The commands. Each imports what it needs when it runs, so that `--help` and small jobs start quickly."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import ehrsatz
from ehrsatz.cli import arguments as args
from ehrsatz.core.messages import InputError, Problem, format_count, raise_if_problems
from ehrsatz.core.parameters import DEFAULT_MIN_PATIENTS, DEFAULT_TRAIN_FRACTION
from ehrsatz.models import DEFAULT_MODEL, MODELS
from ehrsatz.pipeline.options import FitOptions
from ehrsatz.training import distributed

if TYPE_CHECKING:
    from ehrsatz.cohort import Cohort
    from ehrsatz.pipeline.synthesis import Synthesis

app = typer.Typer(
    help="Point it at a patient extract; get the same tables filled with invented patients.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which hold patient data
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"ehrsatz {version('ehrsatz')}")
        raise typer.Exit


@app.callback()
def _check_global_options(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    if distributed.is_torchrun_job() and context.invoked_subcommand not in ("fit", "sample"):
        raise InputError(Problem("only fit and sample support multiple processes", "Run this command without torchrun"))


def _read_cohort(
    data: Path, schema: Path | None, output: Path | None, force: bool, min_patients: int | None = None
) -> Cohort:
    """Validate `output` before any other work, then read `data` and print a summary of the cohort.

    A command whose output is for release passes `min_patients`, so that only screened names are printed.
    """
    from ehrsatz.io import check_output
    from ehrsatz.release import screen_cohort

    if output:
        check_output(output, force=force, inputs=[data, schema])
    cohort = ehrsatz.read(data, schema)
    print(cohort if min_patients is None else screen_cohort(cohort, min_patients).cohort, flush=True)
    return cohort


def _print_synthesis(result: Synthesis, output: Path, *, has_replicates: bool = False) -> None:
    if result.report:
        print(result.report)
    report_note = f" The report is {output / 'report.html'}." if result.report else ""
    replicate_note = f"{format_count(len(result.replicates), 'replicate')} of " if has_replicates else ""
    print(f"Wrote {replicate_note}{format_count(len(result.cohort), 'synthetic patient')} to {output}.{report_note}")
    if has_replicates:
        print(
            "Analyse each replicate, and combine the results with ehrsatz.pool_estimates(estimates, variances, "
            f"n_real={result.n_real}, n_synthetic={result.n_synthetic})."
        )


@app.command()
def demo(output: args.OutputDirectory, seed: args.Seed = None, force: args.Force = False) -> None:
    """Simulate a cancer registry, and run `synthesize` on it."""
    from ehrsatz.io import check_output
    from ehrsatz.simulation import simulate_registry

    check_output(output, force=force)
    cohort = simulate_registry()
    print(f"This colorectal cancer registry is simulated: no real person is in it.\n{cohort}", flush=True)
    _print_synthesis(ehrsatz.synthesize(cohort, output, seed=seed, force=force), output)


@app.command()
def synthesize(
    data: args.DataPath,
    output: args.OutputDirectory,
    n: args.PatientCount = None,
    share: args.TrainFraction = DEFAULT_TRAIN_FRACTION,
    replicates: Annotated[
        int | None,
        Option(
            metavar="M",
            help="Fit M models, and write a data set from each to replicate-01/ and so on, for pooled confidence "
            "intervals. -n and --time-limit apply to each.",
        ),
    ] = None,
    no_report: Annotated[bool, Option("--no-report", help="Only check for copies of real patients.")] = False,
    schema: args.SchemaFile = None,
    seed: args.Seed = None,
    model: args.ModelName = DEFAULT_MODEL,
    epochs: args.Epochs = None,
    time_limit: args.TimeLimit = None,
    min_patients: args.MinPatients = DEFAULT_MIN_PATIENTS,
    device: args.Device = "auto",
    settings: args.Settings = None,
    resume: args.Resume = False,
    force: args.Force = False,
) -> None:
    """Hold out 20% of the patients, fit a model to the rest, and write synthetic patients with a report."""
    from ehrsatz.pipeline.replicate_plan import check_replicate_count

    options = FitOptions(model, seed, epochs, time_limit, min_patients, device, args.parse_settings(settings))
    raise_if_problems(check_replicate_count(replicates))
    cohort = _read_cohort(data, schema, output, force, min_patients)
    result = ehrsatz.synthesize(
        cohort,
        output,
        n=n,
        share=share,
        replicates=replicates,
        report=not no_report,
        force=force,
        resume=resume,
        **vars(options),
    )
    _print_synthesis(result, output, has_replicates=replicates is not None)


@app.command()
def inspect(
    data: Annotated[Path, Argument(help="An extract, or a model file.", show_default=False)],
    output: Annotated[Path | None, Option("--output", "-o", help="Write the schema to this YAML file.")] = None,
    plots: Annotated[Path | None, Option(help="Write the statistics, with their curves, to this directory.")] = None,
    schema: args.SchemaFile = None,
    force: args.Force = False,
) -> None:
    """Show the inferred schema and code statistics of an extract, or the training log of a model."""
    from ehrsatz.io import check_output, write_schema
    from ehrsatz.pipeline.inspection import is_model_file, list_constraints, summarize_codes
    from ehrsatz.preparation import propose_orderings

    for output_path in filter(None, (output, plots)):
        check_output(output_path, force=force, inputs=[data, schema])
    if is_model_file(data):
        print(model := ehrsatz.load(data))
        effective_schema, summary, proposals = model.schema, model.training_log(), []
    else:
        cohort = _read_cohort(data, schema, None, force)
        effective_schema, summary, proposals = cohort.schema, summarize_codes(cohort), propose_orderings(cohort)
        print(f"\nThe evidence for this reading:\n{cohort.evidence}")
        if statements := list_constraints(cohort):
            print("\nConstraints that the output will obey, unless listed as `unenforced`:", *statements, sep="\n  ")
    if text := str(summary):
        print(f"\n{text}")
    if proposals:
        print("\nOrderings that hold in the data, which the schema's `rules` can enforce:", *proposals, sep="\n  ")
    if output:
        write_schema(effective_schema, output, proposals, force=force)
        print(f"Wrote the schema to {output}. Correct it, and pass it with --schema.")
    if plots:
        summary.save(plots, force=force)
        print(f"The curves are in {plots / 'report.html'}.")


@app.command()
def prepare(
    data: args.DataPath,
    output: args.OutputDirectory,
    categories: Annotated[
        bool, Option("--categories", help="Truncate ICD codes to their three-character categories.")
    ] = False,
    e_codes: Annotated[int, Option(help="Characters that an ICD-9 E code keeps: 4 or 3.")] = 4,
    matrix: Annotated[str | None, Option(metavar="count|binary", help="Aggregate the codes to a matrix.")] = None,
    schema: args.SchemaFile = None,
    format: args.Format = None,
    force: args.Force = False,
) -> None:
    """Select patients by the schema's criteria and rules, reduce codes, or make a matrix. The result is real data."""
    from ehrsatz.pipeline.preparing import prepare_cohort

    cohort = _read_cohort(data, schema, output, force)
    prepared, summary = prepare_cohort(
        cohort, output, categories=categories, e_codes=e_codes, matrix=matrix, format=format, force=force
    )
    print(f"{summary or ''}\nWrote {format_count(len(prepared), 'real patient')} to {output}.".lstrip())


@app.command()
def split(
    data: args.DataPath,
    output: args.OutputDirectory,
    share: args.TrainFraction = DEFAULT_TRAIN_FRACTION,
    schema: args.SchemaFile = None,
    seed: args.Seed = None,
    force: args.Force = False,
) -> None:
    """Split the real patients into train/ and holdout/."""
    from ehrsatz.io import write_atomically, write_tables

    train, holdout = _read_cohort(data, schema, output, force).split(share, seed=seed)
    with write_atomically(output, force=force) as staging_directory:
        write_tables(train, staging_directory / "train")
        write_tables(holdout, staging_directory / "holdout")
    print(f"Wrote {len(train):,} real patients to {output / 'train'} and {len(holdout):,} to {output / 'holdout'}.")


@app.command()
def fit(
    data: args.DataPath,
    output: Annotated[Path, Option("--output", "-o", help="The model file to write.", show_default=False)],
    schema: args.SchemaFile = None,
    seed: args.Seed = None,
    model: args.ModelName = DEFAULT_MODEL,
    epochs: args.Epochs = None,
    time_limit: args.TimeLimit = None,
    min_patients: args.MinPatients = DEFAULT_MIN_PATIENTS,
    device: args.Device = "auto",
    settings: args.Settings = None,
    resume: args.Resume = False,
    force: args.Force = False,
) -> None:
    """Fit a model to an extract and save it. `ehrsatz inspect MODEL` shows the training log."""
    from ehrsatz.pipeline.fitting import fit_to_file

    options = FitOptions(model, seed, epochs, time_limit, min_patients, device, args.parse_settings(settings))
    with distributed.init_process_group():
        cohort = (
            _read_cohort(data, schema, output, force, min_patients)
            if distributed.is_main_process()
            else ehrsatz.read(data, schema)
        )
        seed = fit_to_file(cohort, options, output, resume=resume, force=force).metadata.seed
        if distributed.is_main_process():
            print(f"Wrote the {model} model to {output} (seed {seed}). Protect it like the real data.")


@app.command()
def sample(
    model: Annotated[Path, Argument(help="A file that `ehrsatz fit` wrote.", show_default=False)],
    output: args.OutputDirectory,
    n: args.PatientCount = None,
    seed: args.Seed = None,
    where: Annotated[
        list[str] | None, Option(metavar="CONDITION", help="Such as 'sex = F', 'age between 40 and 60' or 'has I10'.")
    ] = None,
    format: args.Format = None,
    device: Annotated[str, Option(help="The sampling device: cpu or cuda. auto is the CPU.")] = "auto",
    force: args.Force = False,
) -> None:
    """Sample synthetic patients from a saved model."""
    from ehrsatz.io import check_format, check_output

    check_format(format)
    with distributed.init_process_group():
        if distributed.is_main_process():
            check_output(output, force=force, inputs=[model])
        fitted_model = ehrsatz.load(model)
        synthetic = fitted_model.sample(n, seed=seed, where=where or (), device=device)
        if distributed.is_main_process():
            ehrsatz.write(synthetic, output, format=format, force=force)
            count_text = format_count(n or fitted_model.metadata.patient_count, "synthetic patient")
            print(f"Wrote {count_text} to {output}. Their privacy has not been evaluated.")


@app.command()
def evaluate(
    train: Annotated[Path, Argument(help="The real patients that the generator was trained on.", show_default=False)],
    synthetic: Annotated[Path, Argument(help="Any generator's tables.", show_default=False)],
    holdout: Annotated[Path, Option(help="Real patients that were excluded from training.", show_default=False)],
    output: args.OutputDirectory,
    schema: args.SchemaFile = None,
    full: args.Full = False,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 unless all four verdicts are a pass.")] = False,
    min_patients: Annotated[
        int, Option(help="Suppress statistics of fewer real patients than this.")
    ] = DEFAULT_MIN_PATIENTS,
    force: args.Force = False,
) -> None:
    """Report on the fidelity, utility, privacy and validity of synthetic tables."""
    from ehrsatz.io import check_output, read_conformed

    check_output(output, force=force, inputs=[synthetic, holdout])
    real = _read_cohort(train, schema, output, force, min_patients)
    synthetic_cohort, holdout_cohort = read_conformed(synthetic, real), read_conformed(holdout, real)
    report = ehrsatz.evaluate(real, synthetic_cohort, holdout=holdout_cohort, full=full, min_patients=min_patients)
    report.save(output, force=force)
    print(f"{report}\nThe report is {output / 'report.html'}.")
    if strict and set(report.verdicts.values()) != {"pass"}:
        raise typer.Exit(1)


@app.command()
def compare(
    data: args.DataPath,
    output: args.OutputDirectory,
    models: Annotated[str, Option(help="Comma-separated model names.")] = ",".join(MODELS),
    holdout: Annotated[Path | None, Option(help="Real patients to evaluate on, instead of 20% of DATA.")] = None,
    also: Annotated[
        list[str] | None,
        Option(metavar="NAME=DIRECTORY", help="The output of another generator trained on DATA. Needs --holdout."),
    ] = None,
    schema: args.SchemaFile = None,
    full: args.Full = False,
    seed: args.Seed = None,
    epochs: args.Epochs = None,
    time_limit: args.TimeLimit = None,
    min_patients: args.MinPatients = DEFAULT_MIN_PATIENTS,
    device: args.Device = "auto",
    force: args.Force = False,
) -> None:
    """Fit several models to one split, and compare them in one report."""
    from ehrsatz.io import check_output, read_conformed

    model_names = [name.strip() for name in models.split(",") if name.strip()]
    options = {"seed": seed, "epochs": epochs, "time_limit": time_limit, "min_patients": min_patients, "device": device}
    directories = {name: Path(directory) for name, directory in args.parse_pairs("--also", also).items()}
    check_output(output, force=force, inputs=[holdout, *directories.values()])
    real = _read_cohort(data, schema, output, force, min_patients)
    holdout_cohort = read_conformed(holdout, real) if holdout else None
    external_cohorts = {name: read_conformed(directory, real) for name, directory in directories.items()}
    comparison = ehrsatz.compare(real, model_names, holdout=holdout_cohort, also=external_cohorts, full=full, **options)
    comparison.save(output, force=force)
    print(f"{comparison}\nThe report is {output / 'report.html'}.")
