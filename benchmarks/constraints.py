"""Count the constraints found in real data and in the same data with shuffled columns, and time their discovery.

Shuffling permutes each column of each table on its own, except keys, so a constraint found afterwards is false.
"""

import argparse
import logging
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
from measuring import print_header, print_row, time_call

import ehrsatz
from ehrsatz.pipeline.inspection import list_constraints
from ehrsatz.statistics import preprocessing_parameters


def shuffle_columns(cohort):
    tables = dict(cohort.raw_tables)
    for name in cohort.schema.linked_tables:
        columns = [
            column_name for column_name, column in cohort.schema.tables[name].columns.items() if column.is_modeled
        ]
        tables[name] = (
            tables[name]
            .with_columns(pl.col(column).shuffle(seed) for seed, column in enumerate(columns))
            .collect()
            .lazy()
        )
    return ehrsatz.Cohort(tables, cohort.schema)


def make_wide_cohort(patient_count=2000, column_count=500):
    rng = np.random.default_rng(0)
    columns = {"patient_id": np.arange(patient_count)}
    for index in range(column_count // 2):
        is_present = pl.Series(rng.random(patient_count) > rng.choice([0, 0.3]))
        numbers = pl.Series(rng.gamma(3, rng.uniform(1, 50), patient_count).round(1))
        columns[f"number{index}x"] = numbers.set(~is_present, None)
        columns[f"class{index}x"] = rng.choice(list("abcd"), patient_count, p=[0.6, 0.25, 0.1, 0.05])
    return ehrsatz.Cohort.from_frames(patients=pl.DataFrame(columns))


def measure_discovery_fraction(cohort):
    durations, discover = [], preprocessing_parameters.discover_constraints

    def time_discovery(*arguments):
        seconds, result = time_call(lambda: discover(*arguments))
        durations.append(seconds)
        return result

    with mock.patch.object(preprocessing_parameters, "discover_constraints", time_discovery):
        fit_seconds, _ = time_call(lambda: ehrsatz.fit(cohort, seed=0))
    return sum(durations) / fit_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="*")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print_header("Data", "Constraints", "After shuffling", "Discovery, of a fit's time")
    cohorts = {"500 independent columns": make_wide_cohort()} | {
        path: ehrsatz.read(path) for path in options.directories
    }
    for name, cohort in cohorts.items():
        counts = [len(list_constraints(data)) for data in (cohort, shuffle_columns(cohort.normalized))]
        print_row(name, *counts, f"{measure_discovery_fraction(cohort):.0%}")


if __name__ == "__main__":
    main()
