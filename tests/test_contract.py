"""Contract tests that run against every registered model."""

import json
import os
import stat
import time

import numpy as np
import polars as pl
import pytest
from helpers import make_clinic_tables, make_cohort, read_directory_bytes, run_cli_batch, write_csv_tables

import ehrsatz
from ehrsatz.models import MODELS

SECRETS = ["Zebulon", "Q99999", "987654.5", "rare unicorn"]


def make_tables_with_secrets():
    tables = make_clinic_tables()
    is_first_row = pl.int_range(pl.len()) == 0
    tables["patients"] = tables["patients"].with_columns(
        surname=pl.when(is_first_row).then(pl.lit("Zebulon")).otherwise(pl.lit("Smith")),
        sex=pl.when(is_first_row).then(pl.lit("rare unicorn")).otherwise("sex"),
    )
    tables["labs"] = tables["labs"].with_columns(value=pl.when(is_first_row).then(987654.5).otherwise("value"))
    tables["diagnoses"] = tables["diagnoses"].with_columns(
        code=pl.when(is_first_row).then(pl.lit("Q99999")).otherwise("code")
    )
    return tables


@pytest.fixture(scope="module", params=MODELS)
def model_name(request):
    return request.param


@pytest.fixture(scope="module")
def model(model_name):
    return ehrsatz.fit(make_cohort(**make_tables_with_secrets()), model=model_name, seed=1, epochs=2)


@pytest.fixture(scope="module")
def synthetic(model):
    return model.sample(300, seed=1)


def test_sample_preserves_columns_and_dtypes(synthetic):
    assert {name: synthetic[name].schema for name in synthetic} == {
        name: table.schema for name, table in make_tables_with_secrets().items()
    }


def test_sample_size_is_requested_count_or_training_count(model, synthetic):
    assert len(synthetic["patients"]) == 300
    assert len(model.sample(1)) == 1
    assert len(model.sample()) == 120


def test_sampled_keys_are_new_and_have_referential_integrity(synthetic):
    keys = synthetic["patients"]["id"]
    assert keys.is_unique().all()
    assert keys.min() == 1000
    assert len(synthetic["diagnoses"]) > 0
    assert all(synthetic[name]["id"].is_in(keys.implode()).all() for name in ("labs", "diagnoses"))


def test_sampled_events_are_sorted_and_within_follow_up(synthetic):
    labs = synthetic["labs"].join(synthetic["patients"], on="id", maintain_order="left")
    assert not (labs["time"] > labs["futime"]).any()
    assert not labs.select((pl.col("time").diff().over("id") < 0).any()).item()
    rank_matches = synthetic["diagnoses"].select(pl.col("seq") == pl.int_range(pl.len()).over("id") + 1)
    assert rank_matches.to_series().all()


@pytest.fixture(scope="module")
def cli_outputs(tmp_path_factory):
    """Fit every model through the CLI under two `PYTHONHASHSEED` values, and sample in separate processes."""
    directory = tmp_path_factory.mktemp("commands")
    input_directory, log_output = write_csv_tables(directory / "real", **make_tables_with_secrets()), ""
    for hash_seed in "12":
        fit_commands = [
            [
                "fit",
                input_directory,
                "-o",
                directory / f"{model_name}{hash_seed}.model",
                "--seed",
                1,
                "--model",
                model_name,
                "--epochs",
                2,
            ]
            for model_name in MODELS
        ]
        sample_commands = [
            [
                "sample",
                directory / f"{model_name}{hash_seed}.model",
                "-o",
                directory / f"{model_name}{hash_seed}",
                "--seed",
                1,
                "-n",
                1000,
            ]
            for model_name in MODELS
        ]
        for result in (
            run_cli_batch(commands, PYTHONHASHSEED=hash_seed) for commands in (fit_commands, sample_commands)
        ):
            log_output += result.stdout + result.stderr
    return directory, log_output


def test_single_patient_values_are_absent_from_output_model_and_log(model_name, cli_outputs):
    directory, log_output = cli_outputs
    artifacts = [
        (directory / f"{model_name}1.model").read_bytes(),
        *read_directory_bytes(directory / f"{model_name}1").values(),
        log_output.encode(),
    ]
    # The model file stores its tables as compressed Parquet, so a search of its bytes does not cover them.
    artifacts += [
        str(table.rows()).encode() for table in ehrsatz.load(directory / f"{model_name}1.model").tables.values()
    ]
    assert not [secret for secret in [*SECRETS, "987654", "Smith"] for blob in artifacts if secret.encode() in blob]
    assert not pl.read_csv(directory / f"{model_name}1" / "labs.csv")["value"].cast(pl.Float64).gt(160).any()
    assert "surname" in log_output


def test_loaded_model_reproduces_sample(model, synthetic, tmp_path):
    model.save(tmp_path / "model")
    resampled = ehrsatz.load(tmp_path / "model").sample(300, seed=1)
    assert all(resampled[name].equals(synthetic[name]) for name in synthetic)
    if os.name == "posix":
        assert stat.S_IMODE((tmp_path / "model").stat().st_mode) == 0o600


def test_same_seed_gives_identical_bytes_across_processes(model_name, cli_outputs, tmp_path):
    directory, _ = cli_outputs
    ehrsatz.write(ehrsatz.load(directory / f"{model_name}1.model").sample(1000, seed=2), tmp_path / "other")
    assert (directory / f"{model_name}1.model").read_bytes() == (directory / f"{model_name}2.model").read_bytes()
    assert (
        read_directory_bytes(directory / f"{model_name}1")
        == read_directory_bytes(directory / f"{model_name}2")
        != read_directory_bytes(tmp_path / "other")
    )


def test_generated_seed_is_recorded_and_reproduces_fit(model_name):
    cohort = make_cohort(**make_clinic_tables())
    first_model = ehrsatz.fit(cohort, model=model_name, epochs=1)
    second_model = ehrsatz.fit(cohort, model=model_name, epochs=1, seed=first_model.metadata.seed)
    assert first_model.sample(seed=0)["diagnoses"].equals(second_model.sample(seed=0)["diagnoses"])


def test_time_limit_stops_training_and_returns_model(model_name, monkeypatch):
    clock_values = iter(np.arange(1e6))
    monkeypatch.setattr(time, "monotonic", lambda: float(next(clock_values)))
    model = ehrsatz.fit(make_cohort(**make_clinic_tables()), model=model_name, seed=0, epochs=100_000, time_limit=20)
    assert next(clock_values) < 100
    assert len(model.sample(5)) == 5


def test_output_metadata_declares_synthetic_data_and_omits_seed(model_name, synthetic, tmp_path):
    ehrsatz.write(synthetic, tmp_path / "out")
    text = (tmp_path / "out" / "ehrsatz.json").read_text()
    metadata = json.loads(text)
    assert (metadata["synthetic"], metadata["model"], metadata["privacy"]) == (True, model_name, "not evaluated")
    assert "seed" not in text
    assert "anonym" not in text
