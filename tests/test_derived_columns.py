"""Tests of formulas, decision tables, aggregates and periods, under the `independent` model, which learns none."""

import numpy as np
import polars as pl
import pytest
from helpers import fit_and_sample, make_cohort, make_date
from polars import col

from ehrsatz.pipeline.inspection import list_constraints

COUNT = 300


def make_patients(rng, **columns):
    return pl.DataFrame({"patient_id": np.arange(COUNT) + 5001, "age": rng.integers(20, 90, COUNT)} | columns)


def make_events(rng, max_count=5):
    """Build 1 to `max_count` rows for each patient, on increasing dates."""
    ids = np.repeat(np.arange(COUNT) + 5001, rng.integers(1, max_count + 1, COUNT))
    days = pl.DataFrame({"id": ids, "gap": rng.integers(9, 90, len(ids))}).select(col("gap").cum_sum().over("id"))
    return pl.DataFrame(
        {"patient_id": ids, "date": [make_date(day + ids[i] % 300) for i, day in enumerate(days["gap"])]}
    )


def synthesize_tables(**tables):
    return fit_and_sample(make_cohort(**tables), model="independent")


def assert_column_equals(table, name, expression, tolerance=1e-9):
    errors = table.select((col(name) - expression).abs()).to_series().drop_nulls()
    assert len(errors) > 100
    assert errors.max() <= tolerance


ITEMS = [f"item{index}x" for index in range(12)]
HEIGHT, WEIGHT = col("height"), col("weight")
ROW_FORMULAS = {
    "long_sum": (pl.sum_horizontal(ITEMS), 0),
    "fractions": (WEIGHT / 3 + 2 * HEIGHT / 3 - 12, 1),
    "surface_area": ((HEIGHT * WEIGHT / 3600).sqrt(), 2),
    "percent_change": (100 * (col("later_weight") - WEIGHT) / WEIGHT, 1),
    "ratio_of_sum": (60 * (col("item0x") + col("item1x")) / HEIGHT, 2),
    "score": (col("item0x") + 2 * (col("age") >= 70) + 3 * (col("smoker") == "current"), 0),
}


@pytest.mark.parametrize("name", ROW_FORMULAS)
def test_formula_holds_although_a_few_real_rows_are_wrong(name, rng):
    expression, decimals = ROW_FORMULAS[name]
    weights = rng.normal(80, 14, COUNT).round(1)
    real = make_patients(rng, result=0.0, height=rng.normal(170, 9, COUNT).round(), weight=weights).with_columns(
        later_weight=(weights * rng.uniform(0.8, 1.1, COUNT)).round(1),
        smoker=rng.choice(["current", "never"], COUNT),
        **{item: rng.integers(0, 5, COUNT) for item in ITEMS},
    )
    real = real.with_columns(result=(expression.cast(pl.Float64).round(decimals) + 7 * (pl.row_index() < 2)))
    assert_column_equals(synthesize_tables(patients=real)["patients"], "result", expression, 0.5001 * 10**-decimals)


def test_percentages_add_up_and_none_is_negative(rng):
    parts = rng.multinomial(100, rng.dirichlet([2, 4, 3, 1], COUNT))
    synthetic = synthesize_tables(patients=make_patients(rng, **dict(zip("abcd", parts.T, strict=True))))["patients"]
    assert_column_equals(synthetic, "a", 100 - col("b") - col("c") - col("d"))
    assert synthetic.select(pl.min_horizontal(*"abcd").min()).item() >= 0


def test_formula_has_no_term_that_one_patient_determines(rng):
    real = make_patients(rng, drugs=rng.integers(100, 900, COUNT), room=rng.integers(100, 900, COUNT))
    real = real.with_columns(transplant=(pl.row_index() == 0).cast(pl.Int64))
    real = real.with_columns(cost=col("drugs") + col("room") + 7391 * col("transplant"))
    assert [text for text in list_constraints(make_cohort(patients=real)) if " = " in text] == ["cost = drugs + room"]


def test_sum_counts_a_missing_fee_as_zero(rng):
    fees = {
        name: pl.Series(rng.integers(5, 300, COUNT)).set(pl.Series(rng.random(COUNT) < 0.3), None) for name in "abc"
    }
    real = make_patients(rng, **fees).with_columns(billed=pl.sum_horizontal(*"abc"))
    assert_column_equals(synthesize_tables(patients=real)["patients"], "billed", pl.sum_horizontal(*"abc"))


def test_class_with_its_own_rule_keeps_its_values(rng):
    count = 1000
    real = pl.DataFrame(
        {"patient_id": range(count), "units": rng.integers(1, 40, count), "price": rng.integers(5, 90, count)}
    )
    real = real.with_columns(plan=pl.when(pl.row_index() < 25).then(pl.lit("free")).otherwise(pl.lit("paying")))
    real = real.with_columns(paid=col("units") * col("price") * (col("plan") == "paying"))
    assert len(synthesize_tables(patients=real)["patients"].filter(plan="free", paid=0)) > 10


def test_parent_column_that_a_child_reads_keeps_its_range(rng):
    patients, items = make_patients(rng, rate=rng.integers(5, 60, COUNT)), make_events(rng)
    items = items.join(patients["patient_id", "rate"], "patient_id").with_columns(units=rng.integers(1, 30, len(items)))
    items = items.select("patient_id", "date", "units", cost=col("units") * col("rate"))
    totals = items.group_by("patient_id").agg(total_units=pl.sum("units"), total_cost=pl.sum("cost"))
    synthetic = synthesize_tables(patients=patients.join(totals, "patient_id").sort("patient_id"), items=items)
    assert synthetic["patients"]["rate"].is_between(5, 59).all()


def test_formula_bounds_another_column(rng):
    real = make_patients(rng, left=rng.integers(0, 20, COUNT), right=rng.integers(1, 20, COUNT))
    real = real.with_columns(examined=col("left") + col("right"))
    synthetic = synthesize_tables(patients=real.with_columns(positive=rng.binomial(real["examined"], 0.8)))["patients"]
    assert_column_equals(synthetic, "examined", col("left") + col("right"))
    assert (synthetic["positive"] <= synthetic["examined"]).all()


DOSE_FORMULAS = {
    "per_kg": (col("amount") / col("mass")).round(2),
    "given": col("amount").cum_sum().over("patient_id"),
    "number_on_side": pl.int_range(1, pl.len() + 1).over("patient_id", "side"),
}


def make_dose_tables(rng):
    patients, doses = make_patients(rng, mass=rng.normal(70, 12, COUNT).round(1)), make_events(rng)
    doses = doses.with_columns(amount=rng.integers(20, 400, len(doses)), side=rng.choice(["L", "R"], len(doses)))
    doses = doses.join(patients["patient_id", "mass"], "patient_id").sort("patient_id", "date")
    last_amounts = doses.group_by("patient_id", maintain_order=True).last()["amount"]
    return {
        "patients": patients.with_columns(last_amount=last_amounts),
        "doses": doses.with_columns(**DOSE_FORMULAS).drop("mass"),
    }


def test_formulas_read_the_patient_and_the_earlier_rows(rng):
    synthetic = synthesize_tables(**make_dose_tables(rng))
    rows = synthetic["doses"].join(synthetic["patients"], "patient_id").sort("patient_id", "date", maintain_order=True)
    for name, expression in DOSE_FORMULAS.items():
        assert_column_equals(rows, name, expression, 0.0101)


def test_result_follows_from_the_other_results_of_its_day(rng):
    days = make_events(rng, max_count=3)
    days = days.with_columns(hb=rng.normal(13, 2, len(days)).round(1), rbc=rng.normal(4.6, 0.6, len(days)).round(2))
    days = days.with_columns(mch=(10 * col("hb") / col("rbc")).round(1), urea=rng.gamma(5, 1, len(days)).round(1))
    labs = days.unpivot(index=["patient_id", "date"], variable_name="test").sample(fraction=0.95, seed=0)
    synthetic = fit_and_sample(make_cohort(patients=make_patients(rng), labs=labs), epochs=2)["labs"]
    wide = synthetic.pivot("test", index=["patient_id", "date"], aggregate_function="first")
    assert_column_equals(wide, "mch", 10 * col("hb") / col("rbc"), 0.0501)


def test_first_event_time_is_the_least_of_its_causes(rng):
    real = make_patients(rng, relapse=rng.integers(1, 900, COUNT), rejection=rng.integers(1, 900, COUNT))
    synthetic = synthesize_tables(patients=real.with_columns(earliest=pl.min_horizontal("relapse", "rejection")))
    assert_column_equals(synthetic["patients"], "earliest", pl.min_horizontal("relapse", "rejection"))


def test_stage_follows_from_three_classes(rng):
    stage = pl.when(col("m") == "M1").then(4).when(col("n") == "N1").then(3).when(col("t") == "T2").then(2).otherwise(1)
    classes = {
        name: rng.choice([f"{name.upper()}{grade}" for grade in grades], COUNT)
        for name, grades in {"t": "12", "n": "01", "m": "001"}.items()
    }
    real = make_patients(rng, **classes).with_columns(stage="stage " + stage.cast(pl.String))
    synthetic = synthesize_tables(patients=real)["patients"]
    assert synthetic.select(col("stage") == "stage " + stage.cast(pl.String)).to_series().all()


def test_patient_columns_summarize_some_of_their_rows(rng):
    labs = make_events(rng)
    labs = labs.with_columns(
        level=rng.gamma(4, 2, len(labs)).round(1), setting=rng.choice(["ward", "clinic", "home"], len(labs))
    )
    summaries = {
        "first_ward_date": col("date").filter(col("setting") == "ward").min(),
        "latest_setting": col("setting").last(),
        "ever_high": pl.when(col("level").max() >= 12).then(pl.lit("current")).otherwise(pl.lit("never")),
        "home_count": (col("setting") == "home").sum().cast(pl.Int64),
    }
    patients = make_patients(rng).join(labs.group_by("patient_id").agg(**summaries), "patient_id").sort("patient_id")
    synthetic = synthesize_tables(patients=patients, labs=labs)
    expected = synthetic["labs"].sort("date", maintain_order=True).group_by("patient_id").agg(**summaries)
    actual = synthetic["patients"].join(expected, "patient_id", "semi").select(expected.columns)
    assert len(actual) > 200
    assert actual.sort("patient_id").rows() == expected.sort("patient_id").rows()


def test_claims_lie_in_a_period_of_enrolment(rng):
    claims = make_events(rng)
    margins = [pl.duration(days=pl.Series(rng.integers(0, 60, COUNT))) for _ in range(2)]
    periods = claims.group_by("patient_id", maintain_order=True).agg(start_date=pl.min("date"), end_date=pl.max("date"))
    periods = periods.with_columns(col("start_date") - margins[0], col("end_date") + margins[1])
    synthetic = synthesize_tables(patients=make_patients(rng), claims=claims, enrolment=periods)
    rows = synthetic["claims"].join(synthetic["enrolment"], "patient_id")
    assert len(rows) > 500
    assert rows["date"].is_between(rows["start_date"], rows["end_date"]).all()


def test_inclusive_periods_tile_and_the_last_is_open(rng):
    end = col("start_date").shift(-1).over("patient_id") - pl.duration(days=1)
    history = make_events(rng).rename({"date": "start_date"}).with_columns(end_date=end)
    synthetic = synthesize_tables(patients=make_patients(rng), history=history)["history"].sort(
        "patient_id", "start_date"
    )
    assert synthetic["end_date"].count() > 100
    assert synthetic["end_date"].equals(synthetic.select(end).to_series())


def test_courses_keep_their_pauses_and_only_the_last_is_open(rng):
    courses = make_events(rng).rename({"date": "start_date"})
    next_start = col("start_date").shift(-1).over("patient_id")
    last_end = pl.when(pl.Series(rng.random(len(courses)) < 0.5)).then(col("start_date") + pl.duration(days=40))
    pauses = pl.duration(days=pl.Series(rng.integers(2, 8, len(courses))))
    courses = courses.with_columns(end_date=pl.coalesce(next_start - pauses, last_end))
    synthetic = synthesize_tables(patients=make_patients(rng), courses=courses)["courses"].sort(
        "patient_id", "start_date"
    )
    earlier = synthetic.with_columns(pause=(next_start - col("end_date")).dt.total_days()).filter(
        next_start.is_not_null()
    )
    assert earlier["end_date"].null_count() == 0
    assert earlier["pause"].median() == pytest.approx(4.5, abs=1.5)


def test_bounded_score_stays_on_its_scale(rng):
    before = rng.integers(20, 96, COUNT)
    real = make_patients(rng, before=before, after=np.minimum(before + rng.integers(0, 40, COUNT), 100))
    synthetic = synthesize_tables(patients=real)["patients"]
    assert synthetic["after"].is_between(synthetic["before"], 100).all()


def test_treatment_and_its_dose_need_a_high_enough_score(rng):
    scores = rng.gamma(2, 8, COUNT).round(1)
    is_treated = (scores >= 10) & (rng.random(COUNT) < 0.6)
    doses = pl.Series(rng.uniform(4, 16, COUNT).round(1)).set(pl.Series(~is_treated), None)
    real = make_patients(rng, score=scores, treated=is_treated * 1, dose=doses)
    synthetic = synthesize_tables(patients=real)["patients"]
    assert (synthetic["dose"].is_not_null() == (synthetic["treated"] == 1)).all()
    assert synthetic.filter(treated=1)["score"].min() >= 9


def test_correlated_columns_have_no_formula_or_decision_table(rng):
    latent = rng.normal(size=(COUNT, 1)) + 0.3 * rng.normal(size=(COUNT, 12))
    numbers = {f"number{index}x": (50 + 10 * latent[:, index]).round() for index in range(6)}
    flags = {f"flag{index}x": (latent[:, index] > 0).astype(int) for index in range(6, 12)}
    statements = list_constraints(make_cohort(patients=make_patients(rng, **numbers, **flags)))
    assert [text for text in statements if not text.startswith("if ")] == []
