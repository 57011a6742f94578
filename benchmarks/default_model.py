"""Compare the default model, with default options, to real patients and a peer generator on each benchmark.

The scorer is a script that takes a benchmark directory and a directory of tables, and prints its metrics as JSON. The
peer is a command that takes a benchmark directory, an output directory and a training time limit in minutes, and prints
"fit N s, sample N s". Its time limit is ten times the fit time of ehrsatz.
"""

import argparse
import json
import re
import shlex
import sys
import tempfile
from pathlib import Path
from statistics import mean

from measuring import print_header, print_row, time_call, time_cli, time_command

import ehrsatz

SMALL_COHORT_SIZE = 3000  # below this patient count, each metric is the mean over three seeds
REPORTED_METRICS = {
    "detect_auc": ("Detection AUC", ".3f"),
    "correlation_rmse": ("Correlation RMSE", ".4f"),
    "code_auc": ("Code AUC", ".3f"),
    "outcome_auc": ("Outcome AUC", ".3f"),
    "member_auc": ("Membership AUC", ".3f"),
    "fit": ("Fit s", ".0f"),
    "sample": ("Sample s", ".3g"),
    "memory": ("Peak GB", ".1f"),
}


def run_scorer(scorer, directory, tables_directory):
    return json.loads(time_command(sys.executable, scorer, directory, tables_directory)[2].splitlines()[-1])


def score_real_patients(directory, scorer):
    """Score the sample in fresh/. If it is absent, score train/ and omit the correlation and membership metrics."""
    if (directory / "fresh").exists():
        return run_scorer(scorer, directory, directory / "fresh")
    return {
        key: value
        for key, value in run_scorer(scorer, directory, directory / "train").items()
        if key[:3] not in ("cor", "mem")
    }


def benchmark_default_model(directory, seed, scorer, work_directory):
    model_path, tables_directory = (
        work_directory / f"{directory.name}-autoregressive.ehrsatz",
        work_directory / directory.name,
    )
    fit_seconds, peak_memory = time_cli("fit", directory / "train", "-o", model_path, "--seed", seed, "--force")
    model = ehrsatz.load(model_path)
    model.sample(2)  # warm-up, because the peer's sampling time also excludes start-up
    sample_seconds, synthetic = time_call(lambda: model.sample(seed=seed))
    ehrsatz.write(synthetic, tables_directory, force=True)
    return run_scorer(scorer, directory, tables_directory) | {
        "fit": fit_seconds,
        "sample": sample_seconds,
        "memory": peak_memory,
    }


def benchmark_peer(directory, peer_command, default_fit_seconds, scorer, work_directory):
    tables_directory = work_directory / f"{directory.name}-peer"
    _, peak_memory, output = time_command(
        *shlex.split(peer_command), directory, tables_directory, 10 * default_fit_seconds / 60
    )
    fit_seconds, sample_seconds = map(float, re.search(r"fit ([\d.]+) s, sample ([\d.]+) s", output).groups())
    return run_scorer(scorer, directory, tables_directory) | {
        "fit": fit_seconds,
        "sample": sample_seconds,
        "memory": peak_memory,
    }


def print_metrics(directory, generator_name, metrics):
    cells = (
        format(metrics[key], format_spec) if key in metrics else ""
        for key, (_, format_spec) in REPORTED_METRICS.items()
    )
    print_row(f"`{directory.name}`", generator_name, *cells)
    print({key: round(value, 4) for key, value in metrics.items() if key not in REPORTED_METRICS}, file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scorer", type=Path, help="scoring script, such as the benchmarks' referee.py")
    parser.add_argument("directories", type=Path, nargs="+", help="benchmark directories with train/ and holdout/")
    parser.add_argument("--peer", help="command that runs the peer generator")
    parser.add_argument("--no-real", action="store_true", help="omit the result rows for real patients")
    parser.add_argument("--work", type=Path, help="directory in which to keep the models and synthetic tables")
    options = parser.parse_args()
    print_header("Benchmark", "Generator", *(column_name for column_name, _ in REPORTED_METRICS.values()))
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = options.work or Path(temporary_directory)
        for directory in options.directories:
            if not options.no_real:
                print_metrics(directory, "real", score_real_patients(directory, options.scorer))
            seeds = range(3 if len(ehrsatz.read(directory / "train")) < SMALL_COHORT_SIZE else 1)
            runs = [benchmark_default_model(directory, seed, options.scorer, work_directory) for seed in seeds]
            print_metrics(
                directory, "ehrsatz", means := {key: mean(metrics[key] for metrics in runs) for key in runs[0]}
            )
            if options.peer:
                print_metrics(
                    directory,
                    "peer",
                    benchmark_peer(directory, options.peer, means["fit"], options.scorer, work_directory),
                )


if __name__ == "__main__":
    main()
