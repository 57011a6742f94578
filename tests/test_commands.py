"""Tests of the command-line interface and of atomic output writes."""

import json
import os
import signal
import subprocess
import sys

import polars as pl
import pytest
import safetensors.numpy
from helpers import (
    fit_and_sample,
    make_clinic_tables,
    make_cohort,
    read_csv_as_strings,
    read_directory_bytes,
    run_cli,
    write_csv_tables,
)

import ehrsatz

requires_posix = pytest.mark.skipif(os.name != "posix", reason="requires signals, terminals and resource limits")


@pytest.fixture
def input_directory(tmp_path):
    return write_csv_tables(tmp_path / "data", **make_clinic_tables())


def test_demo_reports_that_data_is_simulated(tmp_path):
    result = run_cli("demo", "-o", tmp_path / "demo", "--seed", 0)
    assert result.returncode == 0
    assert "simulated" in result.stdout
    assert len(read_csv_as_strings(tmp_path / "demo", "patients")) == 2000


def test_synthesize_preserves_patient_count_and_hides_progress_when_piped(input_directory, tmp_path):
    result = run_cli("synthesize", input_directory, "-o", tmp_path / "out", "--epochs", 2, "--seed", 0)
    assert result.returncode == 0
    assert len(read_csv_as_strings(tmp_path / "out", "patients")) == 120
    assert "%" not in result.stderr
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data", "out"]


def test_fit_shows_progress_and_remaining_time_on_tty(input_directory, tmp_path):
    result = run_cli("fit", input_directory, "-o", tmp_path / "model", "--epochs", 2, TTY_COMPATIBLE="1", TERM="xterm")
    assert "Training" in result.stderr
    assert "left" in result.stderr


def test_synthesize_accepts_30_patients_before_holdout_split(tmp_path):
    assert len(ehrsatz.synthesize(make_cohort(**make_clinic_tables(30)), tmp_path / "out", seed=0).cohort) == 30


def test_synthesize_evaluates_small_cohort_with_larger_holdout(tmp_path):
    report = ehrsatz.synthesize(
        make_cohort(**make_clinic_tables(400)), tmp_path / "out", share=0.7, model="independent", seed=0
    ).report
    assert (report.results.patients["holdout"], report.figures["control"].verdict) == (120, "pass")


def test_inspect_prints_summary_and_writes_commented_schema(input_directory, tmp_path):
    result = run_cli("inspect", input_directory, "-o", tmp_path / "schema.yaml")
    assert "120 patients in 3 tables; follow-up ends at futime" in result.stdout
    assert "# when a row happened" in (tmp_path / "schema.yaml").read_text()


def test_split_preserves_cell_values(input_directory, tmp_path):
    assert run_cli("split", input_directory, "-o", tmp_path / "parts", "--seed", 0).returncode == 0
    for name in make_clinic_tables():
        train, holdout = (
            read_csv_as_strings(tmp_path / "parts" / split_name, name) for split_name in ("train", "holdout")
        )
        assert sorted(train.rows() + holdout.rows()) == sorted(read_csv_as_strings(input_directory, name).rows())
        assert not set(train["id"]) & set(holdout["id"])


def test_cli_reports_invalid_options_without_traceback(input_directory, tmp_path):
    result = run_cli("fit", input_directory, "-o", tmp_path / "model", "--epochs", 0, "--model", "gpt")
    assert result.returncode == 2
    assert result.stderr.startswith("Error: 2 problems:")
    assert "Traceback" not in result.stderr


def test_overwriting_existing_output_requires_force(input_directory, tmp_path):
    existing_output = write_csv_tables(tmp_path / "out", old="a\n1\n")
    assert "--force" in run_cli("split", input_directory, "-o", existing_output).stderr
    assert list(read_directory_bytes(existing_output)) == ["old.csv"]
    assert run_cli("split", input_directory, "-o", existing_output, "--force").returncode == 0
    assert sorted(file.name for file in existing_output.iterdir()) == ["holdout", "train"]


@pytest.mark.parametrize("output", [".", "..", "labs.csv", "../data/../data"])
def test_synthesize_rejects_output_path_that_overwrites_input(input_directory, output):
    original_contents = read_directory_bytes(input_directory)
    with pytest.raises(ehrsatz.InputError, match="would replace the input"):
        ehrsatz.synthesize(ehrsatz.read(input_directory), input_directory / output, force=True)
    assert read_directory_bytes(input_directory) == original_contents


@requires_posix
@pytest.mark.parametrize("fault", ["full disk", "interrupt", "terminate"])
def test_failed_write_preserves_existing_output_and_removes_temporary_files(input_directory, tmp_path, fault):
    stop_signal = signal.SIGINT if fault == "interrupt" else signal.SIGTERM
    fault_injection = f"polars.DataFrame.write_csv = lambda *a, **k: signal.raise_signal({stop_signal.value})"
    if fault == "full disk":
        fault_injection = "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    script = f"import polars, resource, signal; from ehrsatz.cli import main; {fault_injection}; main()"
    existing_output = write_csv_tables(tmp_path / "out", old="a\n1\n")
    result = subprocess.run(
        [sys.executable, "-Bc", script, "split", input_directory, "-o", existing_output, "--force"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == (2 if fault == "full disk" else 130)
    assert "Traceback" not in result.stderr
    assert list(read_directory_bytes(existing_output)) == ["old.csv"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data", "out"]


@pytest.mark.parametrize("patched_function", ["polars.DataFrame.write_csv", "pathlib.Path.rename"])
def test_write_cleans_up_after_killed_process(input_directory, tmp_path, patched_function):
    """Patching `Path.rename` exits after the existing output is renamed to a backup, before the new one is moved in."""
    fault_injection = (
        f"original = {patched_function}; {patched_function} = lambda *a, **k: (original(*a, **k), os._exit(9))"
    )
    script = f"import os, pathlib, polars; from ehrsatz.cli import main; {fault_injection}; main()"
    existing_output = write_csv_tables(tmp_path / "out", old="a\n1\n")
    result = subprocess.run(
        [sys.executable, "-c", script, "split", input_directory, "-o", existing_output, "--force"], capture_output=True
    )
    assert result.returncode == 9
    with pytest.raises(ehrsatz.InputError, match="exists"):
        ehrsatz.write(cohort := ehrsatz.read(input_directory), existing_output)
    assert list(read_directory_bytes(existing_output)) == ["old.csv"]
    ehrsatz.write(cohort, existing_output, force=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data", "out"]


def test_load_rejects_corrupt_or_newer_model_file(tmp_path):
    model_path = tmp_path / "model"
    ehrsatz.fit(make_cohort(**make_clinic_tables()), epochs=1).save(model_path)
    original_bytes = model_path.read_bytes()
    bit_flipped_bytes = original_bytes[:-5000] + bytes([original_bytes[-5000] ^ 1]) + original_bytes[-4999:]
    for corrupt_bytes in (
        original_bytes[: len(original_bytes) // 2],
        original_bytes[:-1],
        bit_flipped_bytes,
        b"",
        b"\x80\x04pickle",
    ):
        model_path.write_bytes(corrupt_bytes)
        with pytest.raises(ehrsatz.InputError, match="cut off or damaged"):
            ehrsatz.load(model_path)
    model_path.write_bytes(safetensors.numpy.save({}, {"ehrsatz": json.dumps({"format": 99})}))
    with pytest.raises(ehrsatz.InputError, match="Upgrade ehrsatz"):
        ehrsatz.load(model_path)


def test_import_succeeds_without_numba_cache_directory():
    script = (
        "import numba.core.caching as c; c.CacheImpl._locator_classes = []; import ehrsatz.models.autoregressive,"
        "ehrsatz.evaluation.runner"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == ""


def test_write_escapes_spreadsheet_formulas(tmp_path):
    patients = pl.DataFrame({"id": range(90), "result": ["=cmd()", "-ve", "+"] * 30, "change": [-1.5] * 90})
    ehrsatz.write(fit_and_sample(make_cohort(patients=patients), model="independent"), tmp_path / "out")
    synthetic = read_csv_as_strings(tmp_path / "out", "patients")
    assert (set(synthetic["result"]), set(synthetic["change"])) == ({"'=cmd()", "-ve", "+"}, {"-1.5"})
