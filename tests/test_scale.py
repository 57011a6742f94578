"""Test sharding, spilling to disk and multi-process runs, with the size thresholds patched to small values."""

import errno
import gc
import os
import subprocess
import sys
import tempfile

import numpy as np
import polars as pl
import pytest
from helpers import (
    fit_and_sample,
    make_clinic_tables,
    make_cohort,
    read_csv_as_strings,
    read_directory_bytes,
    write_csv_tables,
)

import ehrsatz
from ehrsatz.cohort import blocks
from ehrsatz.cohort import cohort as cohorts
from ehrsatz.core import spill
from ehrsatz.io.formats import delimited
from ehrsatz.models import MODELS
from ehrsatz.simulation import simulate_registry


@pytest.fixture
def spill_directory(monkeypatch, tmp_path):
    """Lower the memory and block thresholds so that tables spill to disk, and return the temporary directory."""
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    monkeypatch.setattr(spill, "MAX_IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(blocks, "BLOCK_CELLS", 1)
    monkeypatch.setattr(delimited, "TEXT_BLOCK_SIZE", 9000)
    return directory


@pytest.fixture
def shard_directory(spill_directory, monkeypatch):
    """Also lower the shard size, and return `spill_directory`."""
    monkeypatch.setattr(cohorts, "SHARD_CELLS", 5000)
    return spill_directory


def test_blockwise_read_equals_in_memory_read(tmp_path, request):
    tables = make_clinic_tables(600)
    tables["labs"] = tables["labs"].with_columns(comment=pl.lit('over two\nlines, "quoted"'))
    expected = ehrsatz.read(input_directory := write_csv_tables(tmp_path / "data", **tables))
    request.getfixturevalue("spill_directory")
    actual = ehrsatz.read(input_directory)
    assert actual.schema == expected.schema
    assert all(actual[name].equals(expected[name]) for name in tables)


def test_blockwise_read_error_reports_absolute_row_number(tmp_path, spill_directory):
    text = "id,age\n" + "".join(f"{index},50\n" for index in range(4000)) + "4000,50,extra\n"
    with pytest.raises(ehrsatz.InputError, match="row 4001"):
        ehrsatz.read(write_csv_tables(tmp_path / "data", patients=text))


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_spilled_sample_output_equals_in_memory_output(tmp_path, request, file_format):
    model = ehrsatz.fit(make_cohort(**make_clinic_tables()), model="independent", seed=0)
    ehrsatz.write(model.sample(9000, seed=0), tmp_path / "held", format=file_format)
    request.getfixturevalue("spill_directory")
    ehrsatz.write(model.sample(9000, seed=0), tmp_path / "streamed", format=file_format)
    read_table = getattr(pl, f"read_{file_format}")
    assert read_table(tmp_path / "held" / f"labs.{file_format}").equals(
        read_table(tmp_path / "streamed" / f"labs.{file_format}")
    )


def test_min_patients_counts_across_shards(shard_directory, caplog):
    patient_count = 1500
    codes = ["common"] * patient_count
    codes[:21] = ["eleven"] * 11 + ["ten"] * 10  # consecutive patients are assigned to different shards
    descriptions = [f"the {code}" for code in codes]
    flags = (np.arange(patient_count) < 11).astype(int)
    cohort = make_cohort(
        patients={"id": np.arange(patient_count), "flag": flags},
        events={"id": np.arange(patient_count), "code": codes, "name": descriptions},
    )
    assert len(cohort.split_into_shards()) > 3
    synthetic = fit_and_sample(cohort, 8000, model="independent")
    assert set(synthetic["events"]["code"]) == {"common", "eleven"}
    assert set(synthetic["patients"]["flag"]) == {0, 1}
    assert "left out 10 rows" in caplog.text


@pytest.mark.parametrize("model_name", MODELS)
def test_sharded_fit_succeeds_and_removes_temporary_files(model_name, shard_directory):
    cohort = make_cohort(**make_clinic_tables(400))
    assert len(cohort.split_into_shards()) > 2
    settings = {"pretrain_epochs": 1, "refresh_batches": 2} if model_name.startswith("med") else {}
    synthetic = fit_and_sample(cohort, model=model_name, epochs=1, settings=settings)
    assert set(synthetic["diagnoses"]["code"]) <= set(cohort["diagnoses"]["code"])
    assert len(synthetic["diagnoses"]) > 100
    assert not [file for file in shard_directory.rglob("*") if file.is_file()]


def test_sharded_fit_matches_unsharded_row_counts_and_null_fractions(monkeypatch):
    cohort = simulate_registry(900)
    unsharded_sample = fit_and_sample(cohort, 3000, model="independent")
    monkeypatch.setattr(cohorts, "SHARD_CELLS", 50_000)
    assert len(cohort.split_into_shards()) > 1
    sharded_sample = fit_and_sample(cohort, 3000, model="independent")
    for name in cohort:
        assert len(sharded_sample[name]) == pytest.approx(len(unsharded_sample[name]), rel=0.15)
        null_fractions = [
            np.divide(sample[name].null_count().row(0), len(sample[name]))
            for sample in (sharded_sample, unsharded_sample)
        ]
        assert null_fractions[0] == pytest.approx(null_fractions[1], abs=0.06)


def test_full_disk_raises_input_error_and_removes_temporary_files(shard_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(spill.pickle, "dump", raise_disk_full)
    with pytest.raises(ehrsatz.InputError, match=r"cannot keep working copies in .*TMPDIR"):
        fit_and_sample(make_cohort(**make_clinic_tables(400)), model="independent")
    gc.collect()
    assert not list(shard_directory.iterdir())


def run_two_processes(*arguments, script="from ehrsatz.cli import main; main()"):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", "--no-python", sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)


@pytest.mark.slow
def test_distributed_fit_resumes_after_kill_and_samples_one_output(tmp_path):
    input_directory, model_path = write_csv_tables(tmp_path / "data", **make_clinic_tables(400)), tmp_path / "model"
    fit_arguments = "fit", input_directory, "-o", model_path, "--seed", 1, "--epochs", 4
    crash_script = (
        "import os; from ehrsatz.training import trainer; from ehrsatz.cli import main; run_epoch = trainer._run_epoch;"
        "trainer._run_epoch = lambda phase, state, *args: "
        "os._exit(9) if (state.epoch, os.getenv('RANK')) == (2, '1') else run_epoch(phase, state, *args);"
        "main()"
    )
    assert run_two_processes(*fit_arguments, script=crash_script).returncode
    assert not model_path.exists()
    resumed = run_two_processes(*fit_arguments, "--resume")
    assert (resumed.returncode, "afresh" in resumed.stderr, resumed.stdout.count("Wrote")) == (0, False, 1)
    single_process_model = ehrsatz.fit(ehrsatz.read(input_directory), seed=1, epochs=4)
    scores = [
        [entry["score"] for entry in model.metadata.history["Training"]]
        for model in (ehrsatz.load(model_path), single_process_model)
    ]
    assert scores[0] == pytest.approx(scores[1], rel=0.01)

    assert run_two_processes("sample", model_path, "-o", tmp_path / "out", "-n", 501).returncode == 0
    patients = read_csv_as_strings(tmp_path / "out", "patients")
    assert len(patients) == patients["id"].n_unique() == 501
    assert len(patients.drop("id").unique()) > 490
    assert sorted(read_directory_bytes(tmp_path / "out")) == [
        "diagnoses.csv",
        "ehrsatz.json",
        "labs.csv",
        "patients.csv",
    ]
