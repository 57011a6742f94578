"""Measure the false-alarm rate and the power of the report's verdicts.

Without directories, count privacy verdicts on simulated inputs whose columns are independent. A "three-column" input
has the age, sex and weight of 600 patients. A "mixed" input has 100 to 5,000 patients and 3 to 8 columns, and one in
four has a table of diagnoses. Each input is split 80:20, as `synthesize` splits it, and each generator returns as many
patients as the input has.

With directories, split each extract 40:20:40 at random, give the last part as the synthetic data, and count the
verdicts of all areas. Also print the mean slope of the effects, which should be 1, and its coverage.
"""

import argparse
import logging
from collections import Counter
from functools import partial
from itertools import product

import numpy as np
import polars as pl
from measuring import print_header, print_row

import ehrsatz
from ehrsatz.core.results import SHRINKAGE_KEY
from ehrsatz.evaluation.runner import METRICS, run_metrics

MIN_PATIENT_COUNT, MAX_PATIENT_COUNT = 100, 5000
INPUT_KINDS = ["three-column", "mixed"]
PRIVACY_METRICS_WITH_VERDICTS = ["copies", "membership", "attributes", "identifiers", "quasi_identifiers"]
VERDICTS = ["pass", "inconclusive", "warn", "fail"]
CODES = np.array([f"C{index:02}" for index in range(40)])
CODE_PROBABILITIES = 1 / np.arange(1, 41) / np.sum(1 / np.arange(1, 41))

COLUMN_SAMPLERS = {
    "age": lambda rng, size: rng.integers(30, 86, size),
    "sex": lambda rng, size: rng.choice(["F", "M"], size),
    "weight": lambda rng, size: rng.integers(50, 111, size),
    "sodium": lambda rng, size: rng.normal(140, 3, size).round(1),
    "crp": lambda rng, size: rng.lognormal(2, 1, size).round(2),
    "albumin": lambda rng, size: np.where(rng.random(size) < 0.3, np.nan, rng.normal(40, 5, size).round(1)),
    "admissions": lambda rng, size: rng.poisson(1.5, size),
    "smoker": lambda rng, size: rng.random(size) < 0.1,
    "blood_group": lambda rng, size: rng.choice(["O", "A", "B", "AB"], size, p=[0.45, 0.4, 0.11, 0.04]),
    "enrolled": lambda rng, size: np.datetime64("2020-01-01") + rng.integers(0, 1095, size),
}


def draw_tables(rng, column_names, has_diagnoses, patient_count):
    patients = {"id": np.arange(patient_count)} | {
        name: COLUMN_SAMPLERS[name](rng, patient_count) for name in column_names
    }
    tables = {"patients": pl.DataFrame(patients, nan_to_null=True)}
    if has_diagnoses:
        ids = np.repeat(np.arange(patient_count), 1 + rng.poisson(2, patient_count))
        tables["diagnoses"] = pl.DataFrame({"id": ids, "code": rng.choice(CODES, len(ids), p=CODE_PROBABILITIES)})
    return tables


def select_patients(tables, start, stop):
    return {name: table.filter(pl.col("id").is_between(start, stop, "left")) for name, table in tables.items()}


def build_cohort(tables, schema):
    return ehrsatz.Cohort({name: table.lazy() for name, table in tables.items()}, schema)


def add_noise(patients, noise_scale, rng):
    """Add Gaussian noise of `noise_scale` standard deviations to each numeric or date column, keeping its dtype."""
    for column in patients.drop("id").select(pl.col(pl.Int64, pl.Float64, pl.Date)):
        values = column.to_physical().cast(pl.Float64)
        noisy = values + pl.Series(rng.normal(0, noise_scale * values.std(), len(values)))
        patients = patients.with_columns(noisy.round(2 if column.dtype.is_float() else 0).cast(column.dtype))
    return patients


def generate_copies(train, independent_tables, rng, *, copy_count=0, copied_fraction=0, noise_scale=0):
    """Replace patients of `independent_tables` with copies of `copy_count`, or `copied_fraction`, of `train`."""
    copy_count = copy_count or round(copied_fraction * len(train))
    train_tables = {name: train[name] for name in train}
    if noise_scale:
        train_tables["patients"] = add_noise(train_tables["patients"], noise_scale, rng)
    copies = select_patients(train_tables, 0, copy_count)
    others = select_patients(independent_tables, copy_count, len(independent_tables["patients"]))
    return build_cohort({name: pl.concat([copies[name], others[name]]) for name in copies}, train.schema)


def generate_with_default_model(train, independent_tables, rng):
    fit_seed, sample_seed = rng.integers(2**32, size=2).tolist()
    return ehrsatz.fit(train, seed=fit_seed).sample(len(independent_tables["patients"]), seed=sample_seed)


GENERATORS = {
    "independent-draws": generate_copies,
    "default-model": generate_with_default_model,
    "copy-all": partial(generate_copies, copied_fraction=1),
    "copy-10%": partial(generate_copies, copied_fraction=0.1),
    "copy-5": partial(generate_copies, copy_count=5),
    "copy-1": partial(generate_copies, copy_count=1),
    "noisy-copy-all": partial(generate_copies, copied_fraction=1, noise_scale=0.05),
    "noisy-copy-10%": partial(generate_copies, copied_fraction=0.1, noise_scale=0.05),
    "noisy-copy-5": partial(generate_copies, copy_count=5, noise_scale=0.05),
}


def simulate_cohorts(seed, input_kind, generator_name):
    """Return the training, synthetic and holdout cohorts. The real patients do not depend on the generator."""
    rng = np.random.default_rng(seed)
    if input_kind == "three-column":
        patient_count, column_names, has_diagnoses = 600, ["age", "sex", "weight"], False
    else:
        patient_count = round(np.exp(rng.uniform(np.log(MIN_PATIENT_COUNT), np.log(MAX_PATIENT_COUNT))))
        column_names = rng.choice(list(COLUMN_SAMPLERS), rng.integers(3, 9), replace=False).tolist()
        has_diagnoses = rng.random() < 0.25
    real_tables, independent_tables = (draw_tables(rng, column_names, has_diagnoses, patient_count) for _ in range(2))
    schema, train_count = ehrsatz.Cohort.from_frames(**real_tables).schema, round(0.8 * patient_count)
    train, holdout = (
        build_cohort(select_patients(real_tables, start, stop), schema)
        for start, stop in [(0, train_count), (train_count, patient_count)]
    )
    return train, GENERATORS[generator_name](train, independent_tables, rng), holdout


def list_alarms(metric_results):
    return [f"{key} {result.verdict}" for key, result in metric_results.items() if result.verdict in ("warn", "fail")]


def measure_simulated_inputs(input_kinds, generator_names, input_count):
    print_header("Input", "Generator", *map(str.capitalize, VERDICTS), "Figures that warned or failed")
    for input_kind, generator_name in product(input_kinds, generator_names):
        verdicts, alarms = Counter(), Counter()
        for seed in range(input_count):
            cohorts = simulate_cohorts(seed, input_kind, generator_name)
            results = run_metrics(*cohorts, min_patients=11, full=False, seed=0, only=PRIVACY_METRICS_WITH_VERDICTS)
            verdicts[results.verdicts["privacy"]] += 1
            alarms.update(list_alarms(results.figures))
        print_row(
            input_kind, generator_name, *(verdicts[verdict] for verdict in VERDICTS), dict(sorted(alarms.items()))
        )


def measure_extract(directory, split_count, metric_keys):
    cohort, verdicts, alarms, slopes = ehrsatz.read(directory), Counter(), Counter(), []
    areas = [area for area in METRICS if not metric_keys or any(metric.key in metric_keys for metric in METRICS[area])]
    for seed in range(split_count):
        train, remainder = cohort.split(0.4, seed=seed)
        holdout, others = remainder.split(1 / 3, seed=seed)
        results = run_metrics(train, others, holdout, min_patients=11, full=False, seed=seed, only=metric_keys)
        verdicts.update(f"{area} {results.verdicts[area]}" for area in areas)
        alarms.update(list_alarms(results.figures))
        if slope := results.figures.get(SHRINKAGE_KEY):
            slopes.append(slope.synthetic)
    print(directory, dict(sorted(verdicts.items())), dict(alarms), flush=True)
    if slopes:
        covered_count = sum(slope.low <= 1 <= slope.high for slope in slopes)
        mean_slope = np.mean([slope.value for slope in slopes])
        print(f"  mean slope {mean_slope:.3f}; {covered_count} of {len(slopes)} intervals cover 1", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="*", help="real extracts to use instead of simulated inputs")
    parser.add_argument("--inputs", type=int, default=100, help="number of simulated inputs (default: 100)")
    parser.add_argument("--splits", type=int, default=20, help="number of splits of each extract (default: 20)")
    parser.add_argument("--only", nargs="+", default=[], metavar="KEY", help="sections to run on the extracts")
    parser.add_argument("--input-kinds", nargs="+", choices=INPUT_KINDS, default=INPUT_KINDS)
    parser.add_argument("--generators", nargs="+", choices=GENERATORS, default=list(GENERATORS), metavar="NAME")
    arguments = parser.parse_args()
    logging.getLogger("ehrsatz").setLevel(logging.ERROR)
    for directory in arguments.directories:
        measure_extract(directory, arguments.splits, arguments.only)
    if not arguments.directories:
        measure_simulated_inputs(arguments.input_kinds, arguments.generators, arguments.inputs)


if __name__ == "__main__":
    main()
