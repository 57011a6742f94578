"""Tests of the tables that are computed as eras of another."""

import polars as pl
import pytest
from era_helpers import RARE_INGREDIENT, RARE_PRODUCT, compute_eras, make_era_tables
from helpers import make_cohort, write_csv_tables

import ehrsatz
from ehrsatz.evaluation.runner import run_metrics
from ehrsatz.pipeline.inspection import list_constraints


def assert_eras_summarize_rows(synthetic):
    for name, expected in compute_eras(synthetic["condition_occurrence"], synthetic["drug_exposure"]).items():
        assert len(expected) > 200
        assert sorted(synthetic[name].select(expected.columns).cast(expected.schema).rows()) == expected.rows()
        assert synthetic[name][f"{name}_id"].is_unique().all()


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return ehrsatz.read(write_csv_tables(tmp_path_factory.mktemp("eras"), **make_era_tables()))


def test_saved_model_computes_eras_from_all_shards_and_holds_no_rare_code(real, tmp_path, monkeypatch):
    # Fewer than `min_patients` patients of each shard have product 106, whose ingredient is 14.
    monkeypatch.setattr("ehrsatz.cohort.cohort.SHARD_CELLS", 20_000)
    monkeypatch.setattr("ehrsatz.cohort.cohort._MIN_SHARD_PATIENTS", 1)
    assert len(real.split_into_shards()) == 2
    ehrsatz.fit(real, model="independent", seed=0, min_patients=30).save(tmp_path / "model")
    model = ehrsatz.load(tmp_path / "model")
    synthetic = model.sample(seed=0)
    assert_eras_summarize_rows(synthetic)
    assert "Concept 14" in synthetic["concept"]["concept_name"]
    header = model.encoding.model_dump_json()
    assert '"14"' in header
    assert str(RARE_PRODUCT) not in header
    assert str(RARE_INGREDIENT) not in header


@pytest.mark.slow
def test_only_confirmed_and_enforced_eras_are_listed():
    tables = make_era_tables(max_gap=14)
    is_wrong = pl.col("drug_era_id") % 20 == 0
    tables["drug_era"] = tables["drug_era"].with_columns(pl.col("drug_exposure_count") + is_wrong)
    del tables["concept"], tables["concept_ancestor"]
    cohort = make_cohort({"unenforced": ["dose_era = eras(drug_exposure, 14 days)"]}, **tables)
    statements = [statement for statement in list_constraints(cohort) if "eras(" in statement]
    assert statements == ["condition_era = eras(condition_occurrence, 14 days)"]


def test_validity_verdict_fails_on_missing_eras(real):
    train, holdout = real.split(seed=0)
    faulty = ehrsatz.Cohort(real.raw_tables | {"drug_era": real.raw_tables["drug_era"].gather_every(2)}, real.schema)
    results = run_metrics(train, faulty, holdout, min_patients=11, full=False, seed=0, only=["constraints"])
    assert results.verdicts["validity"] == "fail"
    assert results.sections[0].tables[0].rows[0][:2] == ["drug_era = eras(drug_exposure, 30 days)", "0"]
