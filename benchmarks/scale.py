"""Measure each command's time and memory by input size. Large inputs are simulated, or sampled from a fitted model."""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from measuring import print_header, print_row, time_cli


def time_forced_cli(*arguments):
    return time_cli(*arguments, "--force")


def get_or_sample_input(options, patient_count):
    """Return a cached directory of `patient_count` patients, sampled from a model of the benchmark's train/."""
    model_path, directory = options.work / "source.ehrsatz", options.work / f"data-{patient_count}"
    if not model_path.exists():
        time_forced_cli("fit", options.directory / "train", "-o", model_path, "--seed", 0)
    if not directory.exists():
        time_forced_cli("sample", model_path, "-o", directory, "-n", patient_count, "--seed", patient_count)
        (directory / "ehrsatz.json").unlink()
    return directory


def benchmark_scaling(options):
    """Time each command at two patient counts, a factor of 10 apart, with the same number of epochs."""
    patient_counts, work_directory, usage = (options.patients // 10, options.patients), options.work, {}
    for patient_count in patient_counts:
        input_path, model_path, split_directory, output_directory = (
            get_or_sample_input(options, patient_count),
            work_directory / "model",
            work_directory / "parts",
            work_directory / "out",
        )
        commands = {
            "inspect": ["inspect", input_path],
            "prepare": ["prepare", input_path, "-o", output_directory, "--categories"],
            "split": ["split", input_path, "-o", split_directory, "--seed", 0],
            "fit --epochs 1": ["fit", split_directory / "train", "-o", model_path, "--epochs", 1, "--seed", 0],
            "sample": ["sample", model_path, "-o", output_directory, "--seed", 0],
            "evaluate": [
                "evaluate",
                split_directory / "train",
                output_directory,
                "--holdout",
                split_directory / "holdout",
                "-o",
                work_directory / "report",
            ],
        }
        usage[patient_count] = {name: time_forced_cli(*command) for name, command in commands.items()}
    print_header("Command", *(f"{patient_count:,} patients" for patient_count in patient_counts), "Ratio")
    for name in commands:
        small_usage, large_usage = (usage[patient_count][name] for patient_count in patient_counts)
        print_row(
            f"`{name}`",
            *("{:.1f} s, {:.1f} GB".format(*size_usage) for size_usage in (small_usage, large_usage)),
            f"{large_usage[0] / small_usage[0]:.1f}",
        )


def benchmark_synthesize(options):
    seconds, memory = time_forced_cli(
        "synthesize", get_or_sample_input(options, options.patients), "-o", options.work / "out", "--seed", 0
    )
    print_row(f"`synthesize`, {options.patients:,} patients", f"{seconds:.0f} s", f"{memory:.1f} GB")


def benchmark_largest_cohort(options):
    patient_count, model_path = 10 * options.patients, options.work / "model"
    fit_usage = time_forced_cli(
        "fit",
        get_or_sample_input(options, patient_count),
        "-o",
        model_path,
        "--time-limit",
        options.time_limit,
        "--seed",
        0,
    )
    print_row(
        f"`fit --time-limit {options.time_limit}`, {patient_count:,} patients",
        f"{fit_usage[0]:.0f} s",
        f"{fit_usage[1]:.1f} GB",
    )
    sample_usage = time_forced_cli("sample", model_path, "-o", options.work / "out", "--seed", 0)
    print_row("`sample`, as many", f"{sample_usage[0]:.0f} s", f"{sample_usage[1]:.1f} GB")


def benchmark_skewed_inputs(options):
    """Time `fit` and `sample` on a fixed row count, varying the code cardinality and the rows per patient."""
    rng, row_count = np.random.default_rng(0), 1_000_000
    uniform_ids = np.arange(row_count) // 10
    cases = {
        "1,000 codes": (uniform_ids, 1000),
        "70,000 codes": (uniform_ids, 70_000),
        "1,000 codes, and one patient with 50,000 of the rows": (np.maximum(uniform_ids - 5000, 0), 1000),
    }
    for name, (patient_ids, code_count) in cases.items():
        input_path, model_path = options.work / "skewed.csv", options.work / "model"
        codes = pl.Series(rng.integers(0, code_count, row_count)).cast(pl.String).str.zfill(6)
        pl.DataFrame({"id": patient_ids, "day": rng.integers(0, 100, row_count) * 30, "code": codes}).write_csv(
            input_path
        )
        fit_usage, sample_usage = (
            time_forced_cli("fit", input_path, "-o", model_path, "--epochs", 1),
            time_forced_cli("sample", model_path, "-o", options.work / "out"),
        )
        print_row(
            f"`fit --epochs 1` and `sample`, a million rows: {name}",
            f"{fit_usage[0]:.0f} + {sample_usage[0]:.0f} s",
            f"{max(fit_usage[1], sample_usage[1]):.1f} GB",
        )


BENCHMARKS = {
    "scaling": benchmark_scaling,
    "synthesize": benchmark_synthesize,
    "largest_cohort": benchmark_largest_cohort,
    "skewed_inputs": benchmark_skewed_inputs,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="benchmark directory whose train/ is the source of the inputs")
    parser.add_argument("--work", type=Path, required=True, help="working directory; existing inputs are reused")
    parser.add_argument("--patients", type=int, default=500_000, help="one tenth of the largest patient count")
    parser.add_argument("--time-limit", type=int, default=300, help="seconds for fitting the largest cohort")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for benchmark_name in options.only:
        BENCHMARKS[benchmark_name](options)
