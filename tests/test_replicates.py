"""Tests of `synthesize` with replicates: the output, the options and the release checks."""

import json
import re
from itertools import count
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import make_clinic_tables, make_cohort, write_csv_tables

import ehrsatz
from ehrsatz.cli import app
from ehrsatz.core import spill
from ehrsatz.models.independent import Independent
from ehrsatz.training import trainer

FAST_OPTIONS = {"model": "independent", "report": False, "seed": 0}


def read_tree_bytes(directory):
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*.*")}


def read_manifest(directory):
    return json.loads((directory / "ehrsatz.json").read_text())


def replace_sample(monkeypatch, replicate_number, create_sample):
    """Make the sample of `replicate_number` be `create_sample(sample)`."""
    original_sample, numbers = ehrsatz.Model.sample, count(1)

    def sample(*arguments, **options):
        synthetic = original_sample(*arguments, **options)
        return create_sample(synthetic) if next(numbers) == replicate_number else synthetic

    monkeypatch.setattr(ehrsatz.Model, "sample", sample)


@pytest.fixture(scope="module")
def cohort():
    return make_cohort(patients=make_clinic_tables()["patients"])


def test_cli_writes_replicates_with_one_report(tmp_path, capsys):
    tables = make_clinic_tables()
    del tables["labs"]
    tables["patients"] = tables["patients"].with_columns(drugs=pl.Series(["A01;B02", "B02;C03", "A01"] * 40))
    data, output = write_csv_tables(tmp_path / "data", **tables), tmp_path / "out"
    options = ["--replicates", "2", "-n", "70", "--model", "independent", "--seed", "0"]
    app(["synthesize", str(data), "-o", str(output), *options], standalone_mode=False)
    assert "Wrote 2 replicates of 70 synthetic patients" in capsys.readouterr().out

    files = read_tree_bytes(output)
    table_files = ["diagnoses.csv", "patients.csv", "ehrsatz.json"]
    expected = [f"replicate-0{number}/{name}" for number in (1, 2) for name in table_files]
    assert set(files) == {"ehrsatz.json", "report.html", "report.json", *expected}
    assert files["replicate-01/diagnoses.csv"] != files["replicate-02/diagnoses.csv"]
    report, manifest = json.loads(files["report.json"]), read_manifest(output)
    assert report["patients"] == {"train": 96, "holdout": 24, "synthetic": 140}
    assert list(dict.fromkeys(section["area"] for section in report["sections"])) == list(report["verdicts"])
    assert (manifest["verdicts"], manifest["verdicts"]["validity"]) == (report["verdicts"], "pass")
    assert b"all 2 replicates together" in files["report.html"]
    for directory, patient_count in [(output, 140), (output / "replicate-02", 70)]:
        expected_entries = {"replicates": 2, "n_real": 96, "n_synthetic": 70, "patients": patient_count}
        assert read_manifest(directory).items() >= (expected_entries | {"privacy": "inconclusive"}).items()

    assert len(ehrsatz.read(output / "replicate-02")) == 70
    with pytest.raises(ehrsatz.InputError, match=r"holds 2 replicates.*replicate-01.*pool_estimates"):
        ehrsatz.read(output)


def test_replicates_have_own_fits_of_one_training_split(cohort, tmp_path, monkeypatch):
    fits, original_fit = [], Independent.fit

    def record_fit(layout, census, shards, run):
        fits.append((run.seed, run.deadline, shards[0].static_value_ids.tobytes()))
        return original_fit(layout, census, shards, run)

    monkeypatch.setattr(Independent, "fit", record_fit)
    result = ehrsatz.synthesize(cohort, tmp_path / "out", replicates=np.int64(3), time_limit=60, **FAST_OPTIONS)
    assert [len(set(values)) for values in zip(*fits, strict=True)] == [3, 3, 1]
    assert (len(result.replicates), result.n_real, result.n_synthetic, result.report) == (3, 96, 120, None)
    assert result.replicates[-1]["patients"].equals(pl.read_csv(tmp_path / "out" / "replicate-03" / "patients.csv"))
    assert read_manifest(tmp_path / "out")["privacy"] == "not evaluated"


def test_seed_fixes_each_replicate_whatever_the_count(cohort, tmp_path, monkeypatch):
    def synthesize_tables(replicates):
        ehrsatz.synthesize(cohort, tmp_path / "out", replicates=replicates, force=True, **FAST_OPTIONS)
        return [path.read_bytes() for path in sorted((tmp_path / "out").rglob("patients.csv"))]

    expected = synthesize_tables(None)
    assert "replicates" not in read_manifest(tmp_path / "out")
    assert synthesize_tables(1) == expected
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"ehrsatz.json", "replicate-01"}
    expected = synthesize_tables(3)
    monkeypatch.setattr(spill, "MAX_IN_MEMORY_BYTES", 100)  # the third replicate is then read back from disk
    assert synthesize_tables(4)[:3] == expected


@pytest.mark.parametrize("replicates", [0, -2, 2.5, "3", True])
def test_invalid_replicate_count_is_rejected(replicates, cohort, tmp_path):
    with pytest.raises(ehrsatz.InputError, match="replicates must be"):
        ehrsatz.synthesize(cohort, tmp_path / "out", replicates=replicates)
    assert not any(tmp_path.iterdir())


def test_warnings_are_not_repeated_for_each_fit(tmp_path, caplog):
    cohort = make_cohort(patients=make_clinic_tables()["patients"].with_columns(arm=pl.Series([*"ab" * 58, *"cccc"])))
    ehrsatz.synthesize(cohort, tmp_path / "out", replicates=2, **FAST_OPTIONS)
    assert len([message for message in caplog.messages if "arm" in message]) == 1


@pytest.mark.slow
def test_resumed_run_equals_uninterrupted_run(cohort, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    options = {"model": "medgan", "epochs": 1, "settings": {"pretrain_epochs": 1}, "report": False, "seed": 0}
    with monkeypatch.context() as patch:
        replace_sample(patch, 1, interrupt)
        with pytest.raises(KeyboardInterrupt):
            ehrsatz.synthesize(cohort, tmp_path / "resumed", replicates=2, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["resumed.partial"]
    with pytest.raises(ehrsatz.InputError, match="replicates changed"):
        ehrsatz.synthesize(cohort, tmp_path / "resumed", replicates=3, resume=True, **options)

    epoch_calls, original_run_epoch = [], trainer._run_epoch
    monkeypatch.setattr(trainer, "_run_epoch", lambda *args: epoch_calls.append(1) or original_run_epoch(*args))
    ehrsatz.synthesize(cohort, tmp_path / "resumed", replicates=2, resume=True, **options)
    resumed_epoch_count = len(epoch_calls)
    ehrsatz.synthesize(cohort, tmp_path / "uninterrupted", replicates=2, **options)
    assert len(epoch_calls) == 3 * resumed_epoch_count > 0  # the resumed run trained only the second replicate
    assert read_tree_bytes(tmp_path / "resumed") == read_tree_bytes(tmp_path / "uninterrupted")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "uninterrupted"]


def test_real_key_in_last_replicate_leaves_previous_output(cohort, tmp_path, monkeypatch):
    def use_real_keys(synthetic):
        patients = synthetic.raw_tables["patients"].with_columns(id=cohort["patients"]["id"])
        return ehrsatz.Cohort({"patients": patients}, synthetic.schema, synthetic.provenance)

    output = write_csv_tables(tmp_path / "out", previous="a\n1\n")
    replace_sample(monkeypatch, 2, use_real_keys)
    with pytest.raises(ehrsatz.PrivacyError, match="release scan found a real key"):
        ehrsatz.synthesize(cohort, output, replicates=2, force=True, **FAST_OPTIONS)
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "previous.csv"]


def test_copies_in_one_replicate_withhold_all(tmp_path, monkeypatch):
    splits, original_split = [], ehrsatz.Cohort.split
    monkeypatch.setattr(
        ehrsatz.Cohort, "split", lambda *args, **options: splits.extend(original_split(*args, **options)) or splits
    )
    replace_sample(monkeypatch, 2, lambda sample: ehrsatz.Cohort(splits[0].raw_tables, sample.schema, {}))
    cohort = make_cohort(patients=make_clinic_tables(60)["patients"])
    with pytest.raises(ehrsatz.PrivacyError, match="copies"):
        ehrsatz.synthesize(cohort, tmp_path / "out", replicates=3, **FAST_OPTIONS)
    assert {path.name for path in tmp_path.rglob("*")} == {"out", "ehrsatz.json", "report.html", "report.json"}
    assert read_manifest(tmp_path / "out").items() >= {"privacy": "fail", "tables_withheld": True}.items()


def test_manual_python_example_runs(cohort, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "studies.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    ehrsatz.synthesize(cohort, "out", replicates=2, **FAST_OPTIONS)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace := {})
    assert list(namespace["low"] < namespace["high"]) == [True] * 3
