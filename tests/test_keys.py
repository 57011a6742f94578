"""Tests of key inference by values, and of the keys in the output."""

import numpy as np
import polars as pl
import pytest
from helpers import fit_and_sample, make_cohort, make_date, round_trip_csv, write_csv_tables

import ehrsatz
from ehrsatz.io import write_schema

PATIENT_COUNT = 150
TESTS_BY_SAMPLE_TYPE = {"blood": ["sodium", "glucose"], "urine": ["ph", "protein"]}


def make_patients(rng, key="patient_id"):
    return {
        key: np.arange(1, PATIENT_COUNT + 1),
        "sex": rng.choice(["F", "M"], PATIENT_COUNT),
        "age": rng.integers(20, 90, PATIENT_COUNT),
    }


def make_nested_tables(rng):
    """Build patients, visits, samples and results, in which each table names only its parent by a counter from 1."""
    visits, samples, results = [], [], []
    for patient in range(1, PATIENT_COUNT + 1):
        for day in sorted(rng.choice(900, rng.integers(1, 4), replace=False)):
            visits.append((len(visits) + 1, patient, make_date(day)))
            for sample_type in rng.choice(list(TESTS_BY_SAMPLE_TYPE), rng.integers(1, 3), replace=False):
                samples.append((len(samples) + 1, len(visits), str(sample_type)))
                for test in TESTS_BY_SAMPLE_TYPE[sample_type]:
                    results.append((len(results) + 1, len(samples), test, round(rng.normal(20 * len(test), 2), 1)))
    return {
        "patients": pl.DataFrame(make_patients(rng)),
        "visits": pl.DataFrame(visits, ["visit_id", "patient_id", "visit_date"], orient="row"),
        "samples": pl.DataFrame(samples, ["sample_id", "visit_id", "sample_type"], orient="row"),
        "results": pl.DataFrame(results, ["result_id", "sample_id", "test", "value"], orient="row"),
    }


def test_table_three_steps_from_the_patient_keeps_its_rows_and_parent_types(rng):
    tables = make_nested_tables(rng)
    synthetic = fit_and_sample(make_cohort(**tables), 400)
    results = synthetic["results"].join(synthetic["samples"], on="sample_id", validate="m:1")
    assert len(results) == len(synthetic["results"])
    assert len(results) / 400 == pytest.approx(len(tables["results"]) / PATIENT_COUNT, rel=0.2)
    assert all(test in TESTS_BY_SAMPLE_TYPE[kind] for test, kind in results["test", "sample_type"].iter_rows())
    assert synthetic["samples"]["visit_id"].is_in(synthetic["visits"]["visit_id"].implode()).all()


@pytest.mark.parametrize("names", ["unrelated", "id"])
def test_keys_are_found_whatever_their_names(rng, names):
    tables, renamed = make_nested_tables(rng), {}
    for index, rows in enumerate(tables.values()):
        new_names = [f"q{chr(97 + index)}{chr(97 + position)}" for position in range(rows.width)]
        new_names[0] = "id" if names == "id" else new_names[0]
        renamed[f"t{chr(97 + index)}"] = rows.rename(dict(zip(rows.columns, new_names, strict=True)))
    cohort = make_cohort(**renamed)
    assert len(cohort) == PATIENT_COUNT
    first_patient = cohort.select_patients(np.array([0]))
    visit_ids = tables["visits"].filter(patient_id=1)["visit_id"]
    sample_ids = tables["samples"].filter(pl.col("visit_id").is_in(visit_ids.implode()))["sample_id"]
    assert first_patient["td"]["qdb"].unique().sort().to_list() == sample_ids.to_list()


def test_written_schema_gives_the_same_reading(rng, tmp_path):
    cohort = ehrsatz.read(write_csv_tables(tmp_path / "real", **make_nested_tables(rng)))
    write_schema(cohort.schema, tmp_path / "schema.yaml")
    assert ehrsatz.read(tmp_path / "real", tmp_path / "schema.yaml").schema.model_dump() == cohort.schema.model_dump()
    assert "100% of its values are in samples.sample_id" in str(cohort.evidence)


def test_dictionary_with_a_counter_is_not_linked_to_patients(rng):
    tables = make_nested_tables(rng)
    wards = {"id": np.arange(1, 41), "floor": rng.integers(1, 40, 40), "title": [f"ward {n}" for n in range(40)]}
    assert "wards" not in make_cohort(**tables, wards=wards).schema.linked_tables


def test_two_columns_that_both_name_patients_are_a_question(rng):
    grafts = {name: rng.permutation(PATIENT_COUNT)[:100] * 37 + 5000 for name in ("giver", "taker")}
    patients = make_patients(rng) | {"patient_id": np.arange(PATIENT_COUNT) * 37 + 5000}
    with pytest.raises(ehrsatz.InputError, match=r"key: 'giver'.* or .*key: 'taker'"):
        make_cohort(patients=patients, grafts=grafts)
    cohort = make_cohort({"tables": {"grafts": {"key": "taker"}}}, patients=patients, grafts=grafts)
    assert cohort.schema.tables["grafts"].columns["giver"].type == "identifier"


def test_patient_numbers_that_restart_at_each_site_are_distinct_patients(rng, tmp_path):
    patients = make_patients(rng) | {"patient_id": np.arange(PATIENT_COUNT) % 50 + 1}
    patients = pl.DataFrame({"region": np.repeat(["north", "south", "east"], 50)} | patients)
    labs = patients["region", "patient_id"][np.repeat(np.arange(PATIENT_COUNT), 3)]
    labs = labs.with_columns(day=np.tile([0, 7, 30], PATIENT_COUNT), hb=rng.normal(13, 1, len(labs)).round(1))
    assert len(make_cohort(patients=patients, labs=labs)) == PATIENT_COUNT
    synthetic = round_trip_csv(tmp_path, patients=patients, labs=labs)
    assert synthetic["labs"].columns == labs.columns
    assert (
        len(synthetic["labs"].join(synthetic["patients"], on=["region", "patient_id"])) == len(synthetic["labs"]) > 300
    )


def test_visit_numbers_that_restart_for_each_patient_join(rng):
    visit_counts = rng.integers(1, 4, PATIENT_COUNT)
    visits = pl.DataFrame({"patient_id": np.repeat(np.arange(1, PATIENT_COUNT + 1), visit_counts)})
    visits = visits.with_columns(nth=pl.int_range(pl.len()).over("patient_id") + 1)
    visits = visits.with_columns(date=pl.Series(map(make_date, visits["nth"] * 100 + rng.choice(90, len(visits)))))
    drugs = visits["patient_id", "nth"].sample(800, with_replacement=True, seed=0)
    drugs = drugs.with_columns(drug=rng.choice(["aspirin", "heparin", "insulin"], 800))
    cohort = make_cohort(patients=make_patients(rng), visits=visits, drugs=drugs)
    synthetic = fit_and_sample(cohort, model="independent")
    numbers = synthetic["visits"].select(pl.col("nth") == pl.int_range(pl.len()).over("patient_id") + 1)
    assert numbers["nth"].all()
    assert len(synthetic["drugs"].join(synthetic["visits"], on=["patient_id", "nth"])) == len(synthetic["drugs"]) > 400


def test_key_to_the_previous_row_stays_one(rng):
    tables = make_nested_tables(rng)
    tables["visits"] = tables["visits"].with_columns(vorher=pl.col("visit_id").shift().over("patient_id"))
    visits = fit_and_sample(make_cohort(**tables), model="independent")["visits"]
    assert visits["vorher"].count() > 50
    assert visits["vorher"].equals(visits.select(pl.col("visit_id").shift().over("patient_id")).to_series())


def test_polymorphic_key_refers_to_the_table_that_its_row_names(rng):
    tables = make_nested_tables(rng)
    parts = [tables[name].select(item=f"{name[:-1]}_id", domain=pl.lit(name)) for name in ("visits", "samples")]
    tables["costs"] = pl.concat(parts).with_columns(amount=pl.int_range(pl.len()) * 7 % 100)
    reference = {"column": "domain", "tables": {"visits": "visits", "samples": "samples"}}
    schema = {"tables": {"costs": {"parent": "item", "columns": {"item": {"references_by": reference}}}}}
    synthetic = fit_and_sample(make_cohort(schema, **tables), model="independent")
    for name in ("visits", "samples"):
        items = synthetic["costs"].filter(domain=name)["item"]
        assert items.is_in(synthetic[name][f"{name[:-1]}_id"].implode()).all()
        assert items.n_unique() == len(items) > 50


def test_event_log_is_grouped_by_its_case_and_not_by_its_row_key(rng):
    cases = np.repeat(np.arange(PATIENT_COUNT), 4)
    days = rng.choice(2000, PATIENT_COUNT)[cases] + np.tile(np.arange(4), PATIENT_COUNT)
    log = {
        "qa": [f"X{case:x}7" for case in cases],
        "qb": np.tile(list("abcd"), PATIENT_COUNT),
        "qc": map(make_date, days),
    }
    log = pl.DataFrame(log).sort("qc").with_row_index("id")
    assert len(make_cohort(log=log)) == PATIENT_COUNT


def test_clock_and_event_type_are_found_by_their_values(rng):
    row_count = 6 * PATIENT_COUNT
    tests = rng.choice(3, row_count)
    labs = {
        "patient_id": np.repeat(np.arange(1, PATIENT_COUNT + 1), 6),
        "qa": rng.choice(list("uvwxyz"), row_count),
        "qb": np.array(["hb", "na", "crp"])[tests],
        "qc": (np.array([13, 140, 50])[tests] + rng.normal(0, 2, row_count)).round(1),
        "qd": rng.integers(1, 40, (PATIENT_COUNT, 6)).cumsum(1).ravel(),
    }
    table = make_cohort(patients=make_patients(rng), labs=labs).schema.tables["labs"]
    assert (table.time, table.kind) == ("qd", "qb")


def test_required_column_without_releasable_values_gets_its_default(rng):
    patients = make_patients(rng) | {"surname": [f"Name{index}" for index in range(PATIENT_COUNT)]}
    schema = {"tables": {"patients": {"columns": {"surname": {"default": "removed"}}}}}
    synthetic = fit_and_sample(make_cohort(schema, patients=patients), model="independent")
    assert set(synthetic["patients"]["surname"]) == {"removed"}


def test_visit_of_a_rare_type_keeps_its_rows(rng, caplog):
    tables = make_nested_tables(rng)
    visit_types = pl.when(pl.col("patient_id") <= 5).then(pl.lit("home")).otherwise(pl.lit("clinic"))
    tables["visits"] = tables["visits"].with_columns(visit_type=visit_types)
    ehrsatz.fit(make_cohort(**tables), model="independent", seed=0)
    assert "left out" not in caplog.text


def test_round_trip_names_a_column_whose_spelling_is_lost(rng, caplog):
    patients = make_patients(rng) | {"seen": [f"{make_date(day):%d.%m.%Y}" for day in rng.choice(900, PATIENT_COUNT)]}
    ehrsatz.fit(make_cohort(patients=patients), model="independent", seed=0)
    assert "Encoding and decoding" not in caplog.text
    schema = {"tables": {"patients": {"columns": {"seen": {"type": "date", "format": ["%Y-%m-%d", "%d.%m.%Y"]}}}}}
    ehrsatz.fit(make_cohort(schema, patients=patients), model="independent", seed=0)
    assert "changes patients.seen: its values are spelled differently" in caplog.text


def test_unnamed_pair_of_columns_that_tables_share_is_the_patient_key(rng):
    enrolled = pl.DataFrame({"qa": np.repeat([1, 2, 3], 50), "qb": np.tile(np.arange(1, 51), 3)})
    enrolled = enrolled.with_columns(qc=rng.integers(20, 90, PATIENT_COUNT))
    events = (
        enrolled["qa", "qb"].sample(500, with_replacement=True, seed=0).with_columns(qd=rng.choice(list("xyz"), 500))
    )
    assert len(make_cohort(ta=enrolled, tb=events)) == PATIENT_COUNT


def test_key_spelled_differently_joins_tables_without_a_patient_table(rng):
    drugs = {"LopNr": np.repeat(np.arange(100), 3), "drug": rng.choice(list("abc"), 300)}
    tests = {"lopnr": np.repeat(np.arange(10, 120), 2), "test": rng.choice(list("xyz"), 220)}
    assert len(make_cohort(drugs=drugs, tests=tests)) == 120


def test_episode_key_without_a_table_groups_rows_of_one_patient(rng):
    episodes = np.repeat(np.arange(2 * PATIENT_COUNT), 3)
    log = {"patient_id": episodes // 2 + 1, "qa": [f"E{episode:05}" for episode in episodes]}
    log |= {"qb": np.tile(list("abc"), 2 * PATIENT_COUNT), "day": list(map(make_date, np.arange(len(episodes))))}
    rows = fit_and_sample(make_cohort(patients=make_patients(rng), log=log), model="independent")["log"]
    assert PATIENT_COUNT < rows["qa"].n_unique() == rows["patient_id", "qa"].n_unique() < 0.6 * len(rows)


def test_tables_without_patients_are_linked_by_values_and_release_no_staff_name(rng):
    codes, badges = [2143, 1270, 4594, 8811], np.arange(5001, 5009)
    labs = {"patient_id": np.repeat(np.arange(1, PATIENT_COUNT + 1), 4), "qa": np.tile(codes, PATIENT_COUNT)}
    labs["qb"] = rng.choice(badges, 4 * PATIENT_COUNT)
    terms = {"qc": codes, "qd": ["sodium", "potassium", "urea", "albumin"]}
    team = {"qe": badges, "qf": [f"Xylo Qwert{letter}" for letter in "abcdefgh"]}
    tables = {"patients": make_patients(rng), "labs": labs, "ta": terms, "tb": team}
    synthetic = fit_and_sample(make_cohort(**tables), model="independent")
    assert dict(synthetic["ta"].iter_rows()) == dict.fromkeys(codes)
    described = fit_and_sample(
        make_cohort({"tables": {"ta": {"columns": {"qd": "category"}}}}, **tables), model="independent"
    )
    assert dict(described["ta"].iter_rows()) == dict(zip(*terms.values(), strict=True))
    assert set(synthetic["labs"]["qb"]) == set(synthetic["tb"]["qe"])
    assert synthetic["tb"]["qf"].count() == 0


def test_birth_date_under_an_unknown_name_is_not_the_index_date(rng):
    days = {"qa": rng.integers(-30_000, -7000, PATIENT_COUNT), "qb": rng.integers(0, 700, PATIENT_COUNT)}
    patients = make_patients(rng) | {name: list(map(make_date, values)) for name, values in days.items()}
    assert make_cohort(patients=patients).schema.index_date == "qb"
