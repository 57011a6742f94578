"""Test that models and schemas of every released format still load with unchanged behavior.

The files in `stored/` are fitted on simulated patients and never change. Run this file to add a new format's directory.
"""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from test_constraints import make_moves, make_node_counts
from test_derived_columns import DOSE_FORMULAS, assert_column_equals, make_dose_tables

import ehrsatz
from ehrsatz.cohort.schema_yaml import to_yaml
from ehrsatz.pipeline.migrations import FORMAT_VERSION
from ehrsatz.simulation import simulate_registry

STORED_DIRECTORY = Path(__file__).parent / "stored"
SMALL_SETTINGS = {
    "autoregressive": {},
    "medwgan": {"latent": 8, "critic_widths": "8", "pretrain_epochs": 300, "refresh_batches": 5},
    "rtsgan": {"width": 8, "layers": 2, "gan_steps": 20},
    "independent": {},
}


def compute_column_statistics(model):
    """Sample from `model` and return, for each column, the mean of the per-patient sums and its standard error."""
    cohort, statistics = model.sample(1500, seed=0), {}
    for name in cohort:
        for column in cohort[name].drop("patient_id"):
            is_text = column.dtype == pl.String
            values = column.str.len_chars() + column.str.contains("[aFI]") if is_text else column.to_physical()
            sums = (
                cohort[name].with_columns(total=values.cast(float)).group_by("patient_id").agg(pl.sum("total"))["total"]
            )
            sums = sums.extend_constant(0.0, len(cohort) - len(sums))
            statistics[f"{name}.{column.name}"] = [round(sums.mean(), 4), round(sums.std() / len(sums) ** 0.5, 4)]
    return statistics


def test_each_format_version_has_stored_directory():
    assert {directory.name for directory in STORED_DIRECTORY.iterdir()} == {
        f"format-{index + 1}" for index in range(FORMAT_VERSION)
    }


@pytest.mark.parametrize(
    "path", sorted(STORED_DIRECTORY.glob("*/*.ehrsatz")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_stored_model_reproduces_column_statistics(path, tmp_path):
    ehrsatz.load(path).save(tmp_path / "again")
    model, expected = ehrsatz.load(tmp_path / "again"), json.loads(path.with_suffix(".json").read_text())
    actual = compute_column_statistics(model)
    assert (actual.keys(), list(model.schema.rules)) == (expected.keys(), ["dates"])
    assert [
        name
        for name, (mean, standard_error) in expected.items()
        if abs(actual[name][0] - mean) > 5 * standard_error + 1e-3
    ] == []


@pytest.mark.parametrize(
    "path", sorted(STORED_DIRECTORY.glob("*/constraints/*.ehrsatz")), ids=lambda path: path.parts[-3]
)
def test_stored_model_enforces_its_constraints(path):
    synthetic = ehrsatz.load(path).sample(300, seed=0)
    patients, moves = synthetic["patients"], synthetic["moves"]
    assert (patients["positive"] <= patients["examined"]).all()
    assert patients.filter((pl.col("sex") == "F") | (pl.col("age") < 50))["psa"].count() == 0 < patients["psa"].count()
    assert patients["move_count"].sum() == len(moves) > 300
    assert (
        moves.group_by("patient_id").agg(pl.col("event").str.join(" "))["event"].str.contains("^in (move )*out$").all()
    )


@pytest.mark.parametrize("path", sorted(STORED_DIRECTORY.glob("*/formulas/*.ehrsatz")), ids=lambda path: path.parts[-3])
def test_stored_model_computes_its_formulas(path):
    synthetic = ehrsatz.load(path).sample(300, seed=0)
    doses = synthetic["doses"].join(synthetic["patients"], "patient_id").sort("patient_id", "date", maintain_order=True)
    for name, expression in DOSE_FORMULAS.items():
        assert_column_equals(doses, name, expression, 0.0101)
    assert_column_equals(doses, "last_amount", pl.col("amount").last().over("patient_id"))


@pytest.mark.parametrize("path", sorted(STORED_DIRECTORY.glob("*/schema.yaml")), ids=lambda path: path.parent.name)
def test_stored_schema_loads_with_same_roles_and_rules(path, tmp_path):
    ehrsatz.write(simulate_registry(100), tmp_path / "extract")
    schema = ehrsatz.read(tmp_path / "extract", path).schema
    assert (schema.index_date, schema.outcome.column, schema.tables["surgery"].end) == (
        "diagnosis_date",
        "died",
        "discharge_date",
    )
    assert schema.tables["pathology"].columns["histology"].drop
    assert schema.rules == {"dates": "nothing after death_date"}


def store_constrained_model(directory):
    rng = np.random.default_rng(0)
    moves, is_tested = make_moves(rng), (pl.col("sex") == "M") & (pl.col("age") >= 50)
    patients = make_node_counts(rng).with_columns(
        psa=pl.when(is_tested).then(pl.col("examined") % 9 + 0.5), move_count=moves["patient_id"].unique_counts()
    )
    directory.mkdir()
    cohort = ehrsatz.Cohort.from_frames(patients=patients, moves=moves)
    ehrsatz.fit(cohort, model="independent", seed=0).save(directory / "independent.ehrsatz")


def store_formula_model(directory):
    directory.mkdir()
    cohort = ehrsatz.Cohort.from_frames(**make_dose_tables(np.random.default_rng(0)))
    ehrsatz.fit(cohort, model="independent", seed=0).save(directory / "independent.ehrsatz")


if __name__ == "__main__":
    declared_schema = {
        "rules": {"dates": "nothing after death_date"},
        "tables": {"pathology": {"columns": {"histology": "drop"}}},
    }
    cohort = ehrsatz.Cohort.from_frames(declared_schema, **simulate_registry(100).raw_tables)
    (directory := STORED_DIRECTORY / f"format-{FORMAT_VERSION}").mkdir(parents=True)
    (directory / "schema.yaml").write_text(to_yaml(cohort.schema))
    for name, settings in SMALL_SETTINGS.items():
        (model := ehrsatz.fit(cohort, model=name, seed=0, epochs=20, settings=settings)).save(
            directory / f"{name}.ehrsatz"
        )
        (directory / f"{name}.json").write_text(json.dumps(compute_column_statistics(model)) + "\n")
    store_constrained_model(directory / "constraints")
    store_formula_model(directory / "formulas")
