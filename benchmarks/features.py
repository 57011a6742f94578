"""Time each feature through the API and the CLI, on a simulated registry at two sizes."""

import argparse
import logging
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measuring import print_header, print_row, time_call, time_cli

import ehrsatz
from ehrsatz.evaluation.runner import METRICS
from ehrsatz.models import MODELS
from ehrsatz.simulation import simulate_registry

FORMATS = ("csv", "csv.gz", "parquet", "xlsx", "sav", "dta", "xpt")
RULES_SCHEMA_PATH = Path(__file__).parents[1] / "examples" / "registry.yaml"
CONDITIONS = ["sex = F", "stage = IV"]


def iterate_jobs(work_directory):
    """Yield each job's label, API callable and CLI arguments. Later jobs use the output of earlier ones."""
    input_directory, output_arguments, model_path = (
        work_directory / "csv",
        ("-o", work_directory / "out", "--force"),
        work_directory / "model",
    )
    real, seed_arguments = ehrsatz.read(input_directory), ("--seed", 0)
    for file_format in FORMATS:
        yield (
            f"Read {file_format}",
            partial(ehrsatz.read, work_directory / file_format),
            ("inspect", work_directory / file_format),
        )
    prepare_arguments = "prepare", input_directory, "--schema", RULES_SCHEMA_PATH, *output_arguments
    yield (
        "Select by ten rules",
        lambda: ehrsatz.select(ehrsatz.read(input_directory, RULES_SCHEMA_PATH)),
        prepare_arguments,
    )
    for name in reversed(MODELS):  # fit the default model last, so that later jobs use its model file
        settings = {"pretrain_epochs": 1} if name.startswith("med") else {}
        fit_arguments = (
            "fit",
            input_directory,
            "-o",
            model_path,
            "--model",
            name,
            "--epochs",
            1,
            *(f"--set={item}=1" for item in settings),
        )
        call = partial(ehrsatz.fit, real, model=name, epochs=1, seed=0, settings=settings)
        yield f"Fit {name}, one epoch", call, (*fit_arguments, "--force", *seed_arguments)
        yield (
            f"Sample {name}",
            lambda: ehrsatz.load(model_path).sample(seed=0),
            ("sample", model_path, *output_arguments, *seed_arguments),
        )
    where_arguments = (
        "sample",
        model_path,
        *output_arguments,
        *seed_arguments,
        *(f"--where={item}" for item in CONDITIONS),
    )
    yield (
        "Sample where one in ten qualifies",
        lambda: ehrsatz.load(model_path).sample(seed=0, where=CONDITIONS),
        where_arguments,
    )
    ehrsatz.fit(ehrsatz.read(input_directory, RULES_SCHEMA_PATH), epochs=1, seed=0).save(model_path, force=True)
    yield (
        "Sample under nine rules",
        lambda: ehrsatz.load(model_path).sample(seed=0),
        ("sample", model_path, *output_arguments, *seed_arguments),
    )
    for name, cohort in zip(("train", "holdout"), real.split(seed=0), strict=True):
        ehrsatz.write(cohort, work_directory / name)
    train, synthetic, holdout = (ehrsatz.read(work_directory / name) for name in ("train", "out", "holdout"))
    evaluate_arguments = (
        "evaluate",
        work_directory / "train",
        work_directory / "out",
        "--holdout",
        work_directory / "holdout",
        "-o",
        work_directory / "report",
    )
    yield "Report", lambda: ehrsatz.evaluate(train, synthetic, holdout=holdout), evaluate_arguments


def instrument_metrics(metric_seconds):
    """Record each metric's latest run time in `metric_seconds`. Cached work counts toward its first user."""

    def add_timer(metric):
        def run_timed(context):
            start_time = time.perf_counter()
            try:
                return metric.compute(context)
            finally:
                metric_seconds[metric.title] = time.perf_counter() - start_time

        return metric._replace(compute=run_timed)

    for metrics in METRICS.values():
        metrics[:] = map(add_timer, metrics)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, nargs=2, default=(2000, 20_000))
    patient_counts, timings, metric_seconds = parser.parse_args().patients, {}, {}
    logging.disable(logging.WARNING)
    instrument_metrics(metric_seconds)
    for patient_count in patient_counts:
        with tempfile.TemporaryDirectory() as directory:
            work_directory, real = Path(directory), simulate_registry(patient_count, seed=patient_count)
            for file_format in FORMATS:
                ehrsatz.write(real, work_directory / file_format, format=file_format)
            for label, call, command in iterate_jobs(work_directory):
                cli_seconds = time_cli(*command)[0]
                if patient_count == patient_counts[0]:
                    call()  # warm-up, to exclude import time
                timings.setdefault(label, []).append(f"{time_call(call)[0]:.2f} / {cli_seconds:.1f}")
                print(patient_count, label, timings[label][-1], file=sys.stderr)
        for label, seconds in metric_seconds.items():
            timings.setdefault(f"Of the report: {label}", []).append(f"{seconds:.2f}")
    print(f"--help: {min(time_cli('--help')[0] for _ in range(3)):.2f} s")
    print_header("Seconds: API / command", *(f"{patient_count:,} patients" for patient_count in patient_counts))
    for label, cells in timings.items():
        print_row(label, *cells)


if __name__ == "__main__":
    main()
