"""Tests of the OMOP common data model, on small invented extracts."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from helpers import fit_and_sample, make_date, write_csv_tables
from standard_helpers import assert_resolves, assert_written_schema_reads_alike, synthesize_csv

import ehrsatz

PERSON_COUNT, VISIT_COUNT = 60, 180
COMMON, RARE, UNUSED, DRUG_DOMAIN, ENGLISH = 201826, 4099216, 7654321, 13, 4180186


def make_clinical_tables(rng):
    persons, row_ids = np.repeat(np.arange(1, PERSON_COUNT + 1), 3), np.arange(1, VISIT_COUNT + 1)
    dates = [make_date(day) for day in np.sort(rng.integers(0, 900, (PERSON_COUNT, 3))).ravel()]
    visits = {"person_id": persons, "visit_occurrence_id": row_ids}
    return {
        "person": {
            "person_id": np.arange(1, PERSON_COUNT + 1),
            "gender_concept_id": [8507, 8532] * (PERSON_COUNT // 2),
            "year_of_birth": rng.integers(1930, 2000, PERSON_COUNT),
            "location_id": np.arange(1, PERSON_COUNT + 1),
        },
        "visit_occurrence": visits
        | {"visit_concept_id": 9202, "visit_start_date": dates, "provider_id": row_ids % 3 + 1},
        "condition_occurrence": visits
        | {
            "condition_occurrence_id": row_ids,
            "condition_concept_id": [RARE, DRUG_DOMAIN, *[COMMON] * (VISIT_COUNT - 2)],
            "condition_start_date": dates,
            "visit_detail_id": 0,
        },
        "cost": {
            "cost_id": row_ids,
            "cost_event_id": row_ids,
            "cost_domain_id": rng.choice(["Visit", "Condition"], VISIT_COUNT),
            "drg_source_value": [f"{n:03}" for n in rng.integers(0, 900, 40)] + ["470"] * (VISIT_COUNT - 40),
        },
        "provider": {"provider_id": [1, 2, 3], "provider_name": ["Zebulon Okafor", "Ada Berg", "Li Wei"]},
        "location": {"location_id": np.arange(1, PERSON_COUNT + 1), "city": "Salem"},
    }


def make_vocabulary_tables():
    concepts = [COMMON, RARE, UNUSED, DRUG_DOMAIN, ENGLISH, 8507, 8532]
    return {
        "concept": {
            "concept_id": concepts,
            "concept_name": ["Diabetes", "Progeria", "Scurvy", "Drug", "English", "Male", "Female"],
            "domain_id": ["Drug", "Condition", "Observation", *["Drug"] * 4],
            "valid_start_date": "19700101",
        },
        "domain": {
            "domain_id": ["Drug", "Condition", "Observation"],
            "domain_name": ["Drug", "Condition", "Observation"],
            "domain_concept_id": DRUG_DOMAIN,
        },
        "concept_ancestor": {
            "ancestor_concept_id": [COMMON, COMMON, RARE, 8507],
            "descendant_concept_id": [COMMON, RARE, COMMON, COMMON],
            "min_levels_of_separation": [0, 1, 1, 2],
        },
        "concept_synonym": {
            "concept_id": [COMMON, RARE],
            "concept_synonym_name": ["High blood sugar", "Premature aging"],
            "language_concept_id": ENGLISH,
        },
    }


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    tables = make_clinical_tables(np.random.default_rng(0)) | make_vocabulary_tables()
    upper_case_tables = {name.upper(): pl.DataFrame(table).rename(str.upper) for name, table in tables.items()}
    return synthesize_csv(tmp_path_factory.mktemp("omop"), **upper_case_tables)


def test_cost_refers_to_the_table_that_its_domain_names(output):
    for domain, table in {"Visit": "visit_occurrence", "Condition": "condition_occurrence"}.items():
        assert_resolves(output["cost"].filter(cost_domain_id=domain), "cost_event_id", output[table], f"{table}_id")
    assert output["cost"]["drg_source_value"].str.len_chars().max() == 3


def test_vocabulary_keeps_the_closure_of_the_used_concepts(output):
    concepts = output["concept"]
    assert set(concepts["concept_id"].cast(int)) == {COMMON, DRUG_DOMAIN, ENGLISH, 8507, 8532, 9202, 0}
    assert concepts.null_count().sum_horizontal().item() == output["domain"].null_count().sum_horizontal().item() == 0
    assert set(output["domain"]["domain_id"]) == {"Drug", "Condition", "Visit", "Metadata"}
    assert_resolves(output["domain"], "domain_concept_id", concepts, "concept_id")


def test_link_tables_keep_only_rows_about_used_concepts(output):
    assert output["concept_ancestor"].cast(pl.Int64).rows() == [(COMMON, COMMON, 0), (8507, COMMON, 2)]
    assert output["concept_synonym"]["concept_synonym_name"].to_list() == ["High blood sugar"]


def test_staff_and_locations_keep_only_new_keys(output):
    assert_resolves(output["visit_occurrence"], "provider_id", output["provider"])
    assert_resolves(output["person"], "location_id", output["location"])
    assert output["provider"]["provider_name"].count() == output["location"]["city"].count() == 0
    assert output["provider"]["provider_id"].cast(int).min() > 3


def test_vocabulary_of_only_the_cohorts_concepts_shows_no_rare_one(rng, tmp_path):
    tables = make_clinical_tables(rng) | make_vocabulary_tables()
    tables["concept"] = pl.DataFrame(tables["concept"]).filter(pl.col("concept_id") != ENGLISH)
    tables["concept"] = tables["concept"].with_columns(valid_start_date=make_date(0))
    for name in ("visit_occurrence", "cost", "provider", "location"):
        del tables[name]
    (tmp_path / "real").mkdir()
    for name, table in tables.items():
        pl.DataFrame(table).write_parquet(tmp_path / "real" / f"{name}.parquet")
    concepts = fit_and_sample(ehrsatz.read(tmp_path / "real"), model="independent")["concept"]
    assert concepts.filter(concept_id=DRUG_DOMAIN).row(0) == (DRUG_DOMAIN, "OTHER", "Metadata", date(1970, 1, 1))
    assert concepts.filter(concept_id=COMMON)["concept_name"].item() == "Diabetes"


def test_keys_to_absent_tables_do_not_stop_the_reading(rng, tmp_path):
    tables = make_clinical_tables(rng)
    relationships = {"domain_concept_id_1": 56, "fact_id_1": [1, 2], "domain_concept_id_2": 56, "fact_id_2": [3, 4]}
    del tables["visit_occurrence"], tables["provider"]
    directory = write_csv_tables(tmp_path / "real", **tables, fact_relationship=relationships)
    assert ehrsatz.read(directory).schema.linked_tables == ["person", "condition_occurrence", "cost"]
    assert_written_schema_reads_alike(directory, tmp_path)
