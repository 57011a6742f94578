import json
import os
import subprocess
import sys
from datetime import date, timedelta

import numpy as np
import polars as pl

import ehrsatz


def make_date(day_offset):
    return date(2020, 1, 1) + timedelta(days=int(day_offset))


def make_cohort(schema=None, **tables):
    return ehrsatz.Cohort.from_frames(schema, **{name: pl.DataFrame(table) for name, table in tables.items()})


def fit_and_sample(cohort, n=None, **options):
    return ehrsatz.fit(cohort, seed=0, **options).sample(n, seed=0)


def write_csv_tables(directory, **tables):
    """Write each table to `directory/NAME.csv` and return `directory`. A string table is written verbatim."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        text = table if isinstance(table, str) else pl.DataFrame(table).write_csv()
        (directory / f"{name}.csv").write_text(text, encoding="utf-8", newline="")
    return directory


def read_csv_as_strings(directory, name):
    return pl.read_csv(directory / f"{name}.csv", infer_schema=False)


def round_trip_csv(tmp_path, schema=None, n=None, model="independent", **tables):
    """Write `tables` as CSV, fit, sample and write, then return the synthetic CSV tables with every cell a string."""
    cohort = ehrsatz.read(write_csv_tables(tmp_path / "real", **tables), schema)
    ehrsatz.write(fit_and_sample(cohort, n, model=model), tmp_path / "synthetic")
    return {name: read_csv_as_strings(tmp_path / "synthetic", name) for name in tables}


def run_cli(*arguments, **environment):
    command = [sys.executable, "-m", "ehrsatz", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)


def run_cli_batch(commands, **environment):
    """Run several CLI commands in one subprocess, because process startup takes longer than a small job."""
    script = (
        "import json, sys; from ehrsatz.cli import app; [app(a, standalone_mode=False) for a in json.load(sys.stdin)]"
    )
    commands_json, env = json.dumps([list(map(str, command)) for command in commands]), os.environ | environment
    return subprocess.run(
        [sys.executable, "-c", script], input=commands_json, capture_output=True, text=True, env=env, check=True
    )


def read_directory_bytes(directory):
    return {file.name: file.read_bytes() for file in sorted(directory.iterdir())}


def make_clinic_tables(patient_count=120, seed=0):
    """Build a small extract with static columns, a follow-up time, timestamped measurements and ranked codes."""
    rng = np.random.default_rng(seed)
    futime = rng.integers(30, 900, patient_count)
    lab_patient_indices = np.repeat(np.arange(patient_count), rng.poisson(3, patient_count))
    lab_names = rng.choice(["hb", "sodium"], len(lab_patient_indices))
    diagnosis_patient_indices = np.repeat(np.arange(patient_count), rng.integers(1, 4, patient_count))
    return {
        "patients": pl.DataFrame(
            {
                "id": np.arange(1, patient_count + 1),
                "sex": rng.choice(["F", "M"], patient_count),
                "age": rng.integers(20, 90, patient_count),
                "futime": futime,
                "died": (rng.random(patient_count) < 0.3).astype(int),
            }
        ),
        "labs": pl.DataFrame(
            {
                "id": lab_patient_indices + 1,
                "time": rng.integers(0, futime[lab_patient_indices]),
                "test": lab_names,
                "value": np.where(
                    lab_names == "hb",
                    rng.normal(13, 1.5, len(lab_patient_indices)),
                    rng.normal(140, 3, len(lab_patient_indices)),
                ).round(1),
            }
        ),
        "diagnoses": pl.DataFrame(
            {
                "id": diagnosis_patient_indices + 1,
                "seq": 0,
                "code": rng.choice(["0389", "4019", "25000", "V5861", "4280"], len(diagnosis_patient_indices)),
            }
        ).with_columns(seq=pl.int_range(pl.len()).over("id") + 1),
    }
