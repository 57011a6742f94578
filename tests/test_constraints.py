"""Tests of discovered constraints. They use the `independent` model, which obeys none of them by itself."""

import numpy as np
import polars as pl
import pytest
from helpers import fit_and_sample, make_cohort, make_date

import ehrsatz
from ehrsatz.evaluation.runner import run_metrics
from ehrsatz.pipeline.inspection import list_constraints

PATIENT_COUNT = 400


def make_patients(rng, **columns):
    table = {"patient_id": np.arange(PATIENT_COUNT) + 20_001, "sex": rng.choice(["F", "M"], PATIENT_COUNT)}
    return pl.DataFrame(table | {"age": rng.integers(20, 90, PATIENT_COUNT)} | columns)


def make_dates(days):
    return pl.Series([None if np.isnan(day) else make_date(day) for day in np.asarray(days, float)])


def make_visits(rng):
    """Build one to four visits for each patient, at least 20 days apart."""
    patients = np.repeat(np.arange(PATIENT_COUNT) + 20_001, rng.integers(1, 5, PATIENT_COUNT))
    visits = pl.DataFrame({"patient_id": patients, "gap": rng.integers(20, 200, len(patients))})
    days = visits.select(pl.col("gap").cum_sum().over("patient_id")).to_series()
    return visits.select(visit_id=pl.int_range(pl.len()) + 70_001, patient_id="patient_id", day=make_dates(days))


def synthesize_tables(schema=None, model="independent", **tables):
    return fit_and_sample(make_cohort(schema, **tables), model=model)


def make_node_counts(rng):
    examined = rng.integers(1, 40, PATIENT_COUNT)
    return make_patients(rng, examined=examined, positive=rng.binomial(examined, rng.random(PATIENT_COUNT)))


def test_ordered_counts_stay_ordered_and_keep_their_means(rng):
    real = make_node_counts(rng)
    synthetic = synthesize_tables(patients=real)["patients"]
    assert synthetic["positive"].is_between(0, synthetic["examined"]).all()
    assert synthetic["positive", "examined"].mean().row(0) == pytest.approx(
        real["positive", "examined"].mean().row(0), rel=0.15
    )


def test_chain_of_dates_stays_ordered_across_missing_links(rng):
    days = rng.integers(0, 900, (PATIENT_COUNT, 1)) + rng.integers(1, 30, (PATIENT_COUNT, 3)).cumsum(1)
    days = np.where(rng.random(days.shape) < 0.3, np.nan, days)
    real = make_patients(rng, **{name: make_dates(column) for name, column in zip("cab", days.T, strict=True)})
    synthetic = synthesize_tables(patients=real)["patients"]
    for first, second in ("ca", "cb", "ab"):
        is_ordered = (synthetic[first] <= synthetic[second]).drop_nulls()
        assert len(is_ordered) > 100
        assert is_ordered.all()


@pytest.mark.parametrize("rules", [[], ["first_time <= last_time", "if recurred = 0 then first_time = last_time"]])
def test_censored_time_equals_follow_up_without_changing_the_event_rate(rng, rules):
    last_time, event_time = rng.integers(1, 200, (2, PATIENT_COUNT))
    real = make_patients(
        rng, first_time=np.minimum(last_time, event_time), recurred=(event_time < last_time) * 1, last_time=last_time
    )
    synthetic = synthesize_tables({"rules": rules}, patients=real)
    rows = synthetic["patients"]
    assert (rows["first_time"] <= rows["last_time"]).all()
    assert rows.filter(recurred=0).select((pl.col("first_time") == pl.col("last_time")).all()).item()
    assert rows["recurred"].mean() == pytest.approx(real["recurred"].mean(), abs=0.07)
    assert not any(synthetic.provenance.get("redrawn", {}).values())


def test_age_and_its_group_follow_from_the_dates(rng):
    seen = rng.integers(0, 900, PATIENT_COUNT)
    real = make_patients(rng, born=make_dates(seen - rng.integers(7000, 30_000, PATIENT_COUNT)), seen=make_dates(seen))
    as_number = {name: pl.col(name).dt.strftime("%Y%m%d").cast(pl.Int64) for name in ("born", "seen")}
    age = (as_number["seen"] - as_number["born"]) // 10_000
    band = pl.when(age < 40).then(pl.lit("young")).when(age < 65).then(pl.lit("middle")).otherwise(pl.lit("old"))
    synthetic = synthesize_tables(patients=real.with_columns(age=age, band=band))["patients"]
    assert synthetic.equals(synthetic.with_columns(age=age, band=band))


def test_measurement_appears_only_where_real_ones_do(rng):
    is_tested = (pl.col("sex") == "M") & (pl.col("age") >= 50)
    real = make_patients(rng, psa=rng.gamma(2, 2, PATIENT_COUNT).round(1)).with_columns(pl.when(is_tested).then("psa"))
    synthetic = synthesize_tables(patients=real)["patients"]
    assert synthetic["psa"].count() > 20
    assert synthetic.filter(~is_tested)["psa"].count() == 0


def test_totals_and_counts_summarize_their_rows(rng):
    visits = make_visits(rng)
    charges = visits["visit_id", "patient_id"].sample(3000, with_replacement=True, seed=0)
    charges = charges.with_columns(amount=rng.integers(5, 500, 3000))

    def add_summaries(patients, visits, charges):
        totals = dict(charges.group_by("visit_id").agg(pl.sum("amount")).iter_rows())
        counts = dict(visits["patient_id"].value_counts().iter_rows())
        return {
            "patients": patients.with_columns(
                attendances=pl.col("patient_id").replace_strict(counts, default=0, return_dtype=pl.Int64)
            ),
            "visits": visits.with_columns(billed=pl.col("visit_id").replace_strict(totals, default=0)),
        }

    synthetic = synthesize_tables(**add_summaries(make_patients(rng), visits, charges), charges=charges)
    for name, expected in add_summaries(synthetic["patients"], synthetic["visits"], synthetic["charges"]).items():
        assert synthetic[name].equals(expected)


def test_value_is_constant_within_a_visit_and_a_code_occurs_once(rng):
    visits = make_visits(rng)
    edition = rng.choice(["old", "new"], len(visits))
    codes = pl.Series([rng.choice(list("abcdefgh"), 4, replace=False).tolist() for _ in edition])
    findings = visits.select("visit_id", edition=edition, code=codes).explode("code")
    rows = synthesize_tables(patients=make_patients(rng), visits=visits, findings=findings)["findings"]
    assert len(rows) > 1000
    assert rows["visit_id", "edition"].n_unique() == rows["visit_id"].n_unique()
    assert rows["visit_id", "code"].n_unique() == len(rows)


def make_moves(rng):
    rows = []
    for patient in range(PATIENT_COUNT):
        rooms = rng.permutation(["north", "south", "east", "west"])[: rng.integers(1, 4)].tolist()
        steps = zip(["in", *["move"] * (len(rooms) - 1), "out"], [None, *rooms], [*rooms, None], strict=True)
        rows += [(patient + 20_001, make_date(patient + 3 * index), *step) for index, step in enumerate(steps)]
    return pl.DataFrame(rows, ["patient_id", "day", "event", "source", "target"], orient="row")


def test_states_follow_real_transitions_and_carry_their_values(rng):
    moves = synthesize_tables(patients=make_patients(rng), moves=make_moves(rng))["moves"]
    sequences = moves.group_by("patient_id").agg(pl.col("event").str.join(" "))["event"]
    assert len(sequences) > PATIENT_COUNT / 2
    assert sequences.str.contains("^in (move )*out$").all()
    assert moves["source"].equals(moves.select(pl.col("target").shift().over("patient_id")).to_series())
    assert not (moves["source"] == moves["target"]).any()


def test_named_mother_is_a_synthetic_woman(rng):
    real = make_patients(rng)
    mothers = rng.choice(real[:200].filter(sex="F")["patient_id"], 200).tolist()
    synthetic = synthesize_tables(patients=real.with_columns(mother=pl.Series([None] * 200 + mothers)))["patients"]
    assert synthetic["mother"].count() == pytest.approx(200, abs=35)
    assert set(
        synthetic.drop_nulls("mother").join(synthetic, left_on="mother", right_on="patient_id")["sex_right"]
    ) == {"F"}


def test_unenforced_constraint_is_neither_listed_nor_obeyed(rng):
    real, statement = make_node_counts(rng), "positive <= examined"
    assert list_constraints(make_cohort(patients=real)) == [statement]
    cohort = make_cohort({"unenforced": [statement]}, patients=real)
    synthetic = fit_and_sample(cohort, model="independent")["patients"]
    assert list_constraints(cohort) == []
    assert (synthetic["positive"] > synthetic["examined"]).any()


def test_independent_columns_have_no_constraint(rng):
    columns = {
        f"number_{letter}": rng.gamma(3, 10 * index + 1, PATIENT_COUNT).round()
        for index, letter in enumerate("abcdefghij")
    }
    columns |= {
        f"class_{letter}": rng.choice(["x", "y", "z", None], PATIENT_COUNT, p=[0.6, 0.2, 0.1, 0.1]).tolist()
        for letter in "abcdefghij"
    }
    assert list_constraints(make_cohort(patients=make_patients(rng, **columns))) == []


def test_constraints_survive_saving(rng, tmp_path):
    real = make_node_counts(rng).with_columns(note_count=pl.when(pl.col("sex") == "F").then(pl.col("age") % 2))
    model = ehrsatz.fit(make_cohort(patients=real), model="independent", seed=0)
    model.save(tmp_path / "model")
    assert ehrsatz.load(tmp_path / "model").sample(seed=1)["patients"].equals(model.sample(seed=1)["patients"])


@pytest.mark.parametrize(("fault", "expected"), [(None, "pass"), ("shuffled column", "fail"), ("wrong key", "fail")])
def test_validity_verdict(rng, fault, expected):
    def make_tables(first_key):
        visits = make_visits(rng).with_columns(pl.col("patient_id") + first_key)
        drugs = visits["visit_id", "patient_id"].sample(900, with_replacement=True, seed=0)
        patients = make_node_counts(rng).with_columns(pl.col("patient_id") + first_key)
        return {"patients": patients, "visits": visits, "drugs": drugs.with_columns(drug=rng.choice(list("abc"), 900))}

    train, holdout, other = (make_tables(first_key) for first_key in (0, 1000, 2000))
    if fault == "shuffled column":
        other["patients"] = other["patients"].with_columns(pl.col("positive").shuffle(0))
    elif fault == "wrong key":
        other["drugs"] = other["drugs"].with_columns(pl.col("visit_id").shuffle(0))
    cohorts = [make_cohort(**tables) for tables in (train, other, holdout)]
    results = run_metrics(*cohorts, min_patients=11, full=False, seed=0, only=["constraints", "keys"])
    assert results.verdicts["validity"] == expected


def test_result_in_two_units_agrees_for_each_test(rng):
    tests = rng.choice(["pulse", "height", "weight"], 3000, p=[0.9, 0.05, 0.05])
    original = pl.Series(rng.normal(70, 8, 3000).round(1))
    factor = pl.col("test").replace_strict({"pulse": 1.0, "height": 2.54, "weight": 0.4536})
    real = pl.DataFrame({"patient_id": np.arange(3000) % PATIENT_COUNT, "test": tests, "original": original})
    synthetic = synthesize_tables(vitals=real.with_columns(standard=(pl.col("original") * factor).round(1)))["vitals"]
    assert synthetic["test"].n_unique() == 3
    assert synthetic.select((pl.col("original") * factor - pl.col("standard")).abs().max()).item() < 0.2


def test_rare_code_becomes_one_that_occurs_in_the_patients_sex(rng):
    patients = make_patients(rng)
    common = pl.when(sex="M").then(pl.lit("Z85.46")).otherwise(pl.lit("Z85.3"))
    rare = pl.format("Z85.8{}", pl.int_range(pl.len()) // 5)
    codes = patients.select("patient_id", icd10_code=pl.when(pl.int_range(pl.len()) < 50).then(rare).otherwise(common))
    synthetic = synthesize_tables(model="autoregressive", patients=patients, diagnoses=pl.concat([codes, codes]))
    pairs = synthetic["diagnoses"].join(synthetic["patients"], on="patient_id")["sex", "icd10_code"].unique()
    assert set(pairs.rows()) == {("M", "Z85.46"), ("F", "Z85.3")}
