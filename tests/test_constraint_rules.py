"""Tests of the constraints that `inspect` prints, as rules of the schema."""

import numpy as np
import polars as pl
import pytest
from era_helpers import make_era_tables
from helpers import make_cohort, make_date
from test_constraints import make_dates, make_node_counts
from test_time_constraints import make_stay_tables

import ehrsatz
from ehrsatz.evaluation.runner import run_metrics
from ehrsatz.pipeline.inspection import list_constraints


def make_registry_tables(rng):
    patients, column = make_node_counts(rng), pl.col
    seen, size = rng.integers(0, 900, len(patients)), len(patients)
    patients = patients.with_columns(
        seen=make_dates(seen),
        discharged=make_dates(seen + rng.integers(1, 60, size)),
        weight=rng.integers(50, 110, size),
        height=rng.integers(150, 200, size),
        fahrenheit=rng.normal(99, 2, size).round(1),
        site=rng.choice(list("abcdef"), size),
    )
    patients = patients.with_columns(
        stay=(column("discharged") - column("seen")).dt.total_days() + 1,
        bmi=(column("weight") / column("height") ** 2 * 10_000).round(1),
        celsius=((column("fahrenheit") - 32) / 1.8).round(1),
        region=column("site") < "c",
        psa=pl.when(sex="M").then(pl.Series(rng.gamma(2, 2, size).round(1))),
        score=column("positive") - (column("sex") == "F") + 2 * (column("age") >= 70),
        lightest=pl.min_horizontal("weight", "age"),
        band=pl.when(column("age") < 50).then(pl.lit("young")).otherwise(pl.lit("old")),
    )
    return {"patients": patients}


def make_hospital_tables(rng):
    tables = make_stay_tables()
    moves = tables["moves"].with_columns(target=rng.choice(list("abcde"), len(tables["moves"])))
    moves = moves.with_columns(source=pl.col("target").shift().over("visit_id"), fee=rng.integers(5, 500, len(moves)))
    totals = moves.group_by("visit_id").agg(billed=pl.sum("fee"))
    admissions = tables["admissions"].join(totals, on="visit_id", maintain_order="left")
    return tables | {"moves": moves, "admissions": admissions}


def make_event_tables(rng):
    rows = [
        (person, make_date(day), "born" if index == 0 else f"test{rng.integers(40)}", "xyz"[person % 3])
        for person in range(1, 151)
        for index, day in enumerate(np.sort(rng.choice(900, 6, replace=False)))
    ]
    tables = make_era_tables()
    return {name: tables[name] for name in ("person", "condition_occurrence", "condition_era")} | {
        "events": pl.DataFrame(rows, ["person_id", "time", "code", "clinic"], orient="row")
    }


@pytest.mark.parametrize(
    ("make_tables", "expected_words"),
    [
        (
            make_registry_tables,
            ["<=", "+ 1", "^ -2", "celsius", "follows from", "is missing", "age < 50", "min(", "(age >= 70)"],
        ),
        (make_hospital_tables, ["sum(", "count(", "= previous(", "> previous(", "never", "first(", "1 hours"]),
        (make_event_tables, ["eras(", "exactly once(", "= first(events)", "is constant"]),
    ],
)
def test_printed_statements_hold_by_construction_as_rules_of_a_small_cohort(rng, make_tables, expected_words):
    cohort = make_cohort(**make_tables(rng))
    statements = list_constraints(cohort)
    assert [word for word in expected_words if word not in "\n".join(statements)] == []
    schema = cohort.schema.model_copy(update={"rules": dict(zip(statements, statements, strict=True))})
    small_cohort = ehrsatz.Cohort(cohort.raw_tables, schema).select_patients(np.arange(36))
    model = ehrsatz.fit(small_cohort, model="independent", seed=0)
    rejection_rates = model.sample(seed=0).provenance["redrawn"]
    assert model.metadata.patient_count >= 34
    # A patient without any row to copy keeps an empty visit, and is drawn again.
    assert [rule for rule in statements if rejection_rates[rule] and not rule.startswith("count(")] == []


SMALL_TABLES = {
    "patients": {"id": list("abcd"), "billed": [30, 5, 8, 0], "a": [1, 2, 3, 4], "b": [3, 5, 7, 20]},
    "moves": {
        "id": list("aabbc"),
        "day": [make_date(day) for day in (2, 1, 1, 2, 1)],
        "step": ["out", "in", "in", "in", "out"],
        "source": ["x", None, None, "x", None],
        "target": ["y", "x", "y", "y", "x"],
        "fee": [10, 20, 2, 3, 7],
    },
}
SMALL_COHORT = make_cohort({"tables": {"moves": {"kind": "step"}}}, **SMALL_TABLES)


def apply_rules(rules):
    schema = SMALL_COHORT.schema.model_copy(update={"rules": {rule: rule for rule in rules}})
    return ehrsatz.select(ehrsatz.Cohort(SMALL_COHORT.raw_tables, schema)).left_out


@pytest.mark.parametrize(
    ("rule", "expected_ids"),
    [
        ("billed = sum(moves.fee)", "c"),
        ("b = 2 * a + 1", "d"),
        ("a = count(moves where moves.step = in)", "cd"),
        ("moves.fee = floor(billed / 2 + row_number(moves) / 2 - 0.25)", "ac"),
        ("once(moves.step)", "b"),
        ("exactly once(moves.step = IN)", "bc"),
        ("moves.source = previous(moves.target)", "b"),
        ("moves.target is constant in each patient", "a"),
        ("last(moves.step) in ('out')", "b"),
        ("never previous(moves.step) = 'in' and moves.step = 'out'", "a"),
    ],
)
def test_rule_excludes_exactly_its_violators(rule, expected_ids):
    assert "".join(apply_rules([rule])["patient"]) == expected_ids


@pytest.mark.parametrize(
    ("rule", "message"),
    [("once(moves.stepp)", "Perhaps it means moves.step"), ("billed = sum(moves.step)", "has another type")],
)
def test_invalid_constraint_error_message(rule, message):
    with pytest.raises(ehrsatz.InputError, match=message):
        apply_rules([rule])


def test_rule_without_evidence_survives_saving_and_is_checked_in_the_report(rng, tmp_path):
    # Discovery seeks no formula for a column with two values.
    rule, parts = "total = first_part + second_part", rng.integers(0, 2, (2, 150)) * [[0], [7]]
    patients = {"id": range(150), "first_part": parts[0], "second_part": parts[1], "total": parts.sum(0)}
    assert list_constraints(make_cohort(patients=patients)).count(rule) == 0
    train, holdout = make_cohort({"rules": [rule]}, patients=patients).split(seed=0)
    ehrsatz.fit(train, model="independent", seed=0).save(tmp_path / "model")
    synthetic = ehrsatz.load(tmp_path / "model").sample(seed=0)
    assert synthetic.provenance["redrawn"] == {rule: 0}
    faulty = make_cohort(patients=synthetic["patients"].with_columns(pl.col("total").shuffle(0)))
    results = run_metrics(train, faulty, holdout, min_patients=11, full=False, seed=0, only=["clinical_rules"])
    assert results.figures["rules_broken"].verdict == "fail"
