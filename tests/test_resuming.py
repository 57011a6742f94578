"""Test that an interrupted fit resumes from its checkpoint with the same result as an uninterrupted fit."""

import os
import stat
import subprocess
import sys

import pytest
from helpers import make_clinic_tables, make_cohort, run_cli, write_csv_tables

import ehrsatz
from ehrsatz.models import MODELS
from ehrsatz.training import checkpoints, trainer

ITERATIVE_MODELS = [name for name in MODELS if name != "independent"]


def get_fit_options(model_name):
    settings = {"pretrain_epochs": 3, "refresh_batches": 5, "monitor_every": 2} if model_name.startswith("med") else {}
    return {"model": model_name, "epochs": 5, "settings": settings}


def fit_until_interrupted(monkeypatch, cohort, checkpoint_directory, checkpoint_count, **options):
    """Run a fit that raises `KeyboardInterrupt` directly after saving `checkpoint_count` checkpoints."""
    save_calls, original_save = [], checkpoints.save

    def save_then_interrupt(*arguments):
        original_save(*arguments)
        save_calls.append(1)
        if len(save_calls) == checkpoint_count:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "_CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(checkpoints, "save", save_then_interrupt)
        with pytest.raises(KeyboardInterrupt):
            ehrsatz.fit(cohort, checkpoints=checkpoint_directory, **options)


@pytest.mark.parametrize("checkpoint_count", [2, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model_name", ITERATIVE_MODELS)
def test_resumed_fit_equals_uninterrupted_fit(model_name, checkpoint_count, tmp_path, monkeypatch):
    cohort, checkpoint_directory = make_cohort(**make_clinic_tables()), tmp_path / "partial"
    fit_until_interrupted(monkeypatch, cohort, checkpoint_directory, checkpoint_count, **get_fit_options(model_name))
    if os.name == "posix":
        assert stat.S_IMODE(checkpoint_directory.stat().st_mode) == 0o700
    epoch_calls, original_run_epoch = [], trainer._run_epoch
    monkeypatch.setattr(
        trainer, "_run_epoch", lambda *arguments: epoch_calls.append(1) or original_run_epoch(*arguments)
    )
    resumed = ehrsatz.fit(cohort, checkpoints=checkpoint_directory, resume=True, **get_fit_options(model_name))
    assert len(epoch_calls) == sum(map(len, resumed.metadata.history.values())) - checkpoint_count
    resumed.save(tmp_path / "resumed")
    ehrsatz.fit(cohort, seed=resumed.metadata.seed, **get_fit_options(model_name)).save(tmp_path / "uninterrupted")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "uninterrupted").read_bytes()
    assert not checkpoint_directory.exists()


def test_fit_resumes_from_mid_epoch_checkpoint(tmp_path, monkeypatch):
    cohort, checkpoint_directory = make_cohort(**make_clinic_tables(600)), tmp_path / "partial"
    monkeypatch.setattr(trainer, "_MID_EPOCH_INTERVAL_SECONDS", 0)
    fit_until_interrupted(monkeypatch, cohort, checkpoint_directory, 3, epochs=1, seed=0)
    position = checkpoints.load(checkpoint_directory / "training.checkpoint")[0]
    assert (position["epoch"], position["steps"]) == (0, 3)
    ehrsatz.fit(cohort, checkpoints=checkpoint_directory, resume=True, epochs=1, seed=0).save(tmp_path / "resumed")
    ehrsatz.fit(cohort, epochs=1, seed=0).save(tmp_path / "uninterrupted")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "uninterrupted").read_bytes()


def test_fit_rejects_checkpoint_directory_with_unrelated_files(tmp_path):
    with pytest.raises(ehrsatz.InputError, match=r"notes\.csv"):
        ehrsatz.fit(
            make_cohort(**make_clinic_tables()), checkpoints=write_csv_tables(tmp_path / "mine", notes="a\n1\n")
        )
    assert [file.name for file in (tmp_path / "mine").iterdir()] == ["notes.csv"]


def test_output_lock_rejects_concurrent_job(tmp_path, monkeypatch):
    input_directory, original_save, second_job_results = (
        write_csv_tables(tmp_path / "data", **make_clinic_tables()),
        checkpoints.save,
        [],
    )

    def save_then_run_second_job(*arguments):
        original_save(*arguments)
        second_job_results[:] = second_job_results or [
            run_cli("synthesize", input_directory, "-o", tmp_path / "out", "--force")
        ]

    monkeypatch.setattr(checkpoints, "save", save_then_run_second_job)
    ehrsatz.synthesize(ehrsatz.read(input_directory), tmp_path / "out", report=False, epochs=2, seed=0)
    assert (second_job_results[0].returncode, "another job is working on" in second_job_results[0].stderr) == (2, True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data", "out"]


def test_resume_rejects_changed_data_or_options(tmp_path, monkeypatch):
    cohort, checkpoint_directory = make_cohort(**make_clinic_tables()), tmp_path / "partial"
    fit_until_interrupted(monkeypatch, cohort, checkpoint_directory, 1, epochs=3)
    with pytest.raises(ehrsatz.InputError, match="epochs changed"):
        ehrsatz.fit(cohort, checkpoints=checkpoint_directory, resume=True, epochs=4)
    with pytest.raises(ehrsatz.InputError, match="data or its schema changed"):
        ehrsatz.fit(make_cohort(**make_clinic_tables(seed=1)), checkpoints=checkpoint_directory, resume=True, epochs=3)
    assert any(checkpoint_directory.glob("*.checkpoint"))


@pytest.mark.parametrize("command", [pytest.param(["fit"], marks=pytest.mark.slow), ["synthesize", "--no-report"]])
def test_cli_resumes_after_process_kill(command, tmp_path):
    arguments = [
        *command,
        write_csv_tables(tmp_path / "data", **make_clinic_tables()),
        "--seed",
        "1",
        "--epochs",
        "4",
        "-o",
    ]
    script = (
        "import os; from ehrsatz.training import checkpoints; from ehrsatz.cli import main;"
        "save = checkpoints.save; checkpoints.save = lambda *args: (save(*args), os._exit(9)); main()"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, *arguments, tmp_path / "a"], capture_output=True).returncode == 9
    )
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.partial", "data"]
    resumed = run_cli(*arguments, tmp_path / "a", "--resume")
    assert (resumed.returncode, "afresh" in resumed.stderr) == (0, False)
    run_cli(*arguments, tmp_path / "b")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a", "b", "data"]
    resumed_path, uninterrupted_path = (tmp_path / name / ("" if command == ["fit"] else "labs.csv") for name in "ab")
    assert resumed_path.read_bytes() == uninterrupted_path.read_bytes()
