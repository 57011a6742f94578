"""Test that values of fewer than `min_patients` patients are absent from the sample and the model file."""

import os
import stat

import numpy as np
import polars as pl
import pytest
from helpers import fit_and_sample, make_cohort, make_date
from hypothesis import given
from hypothesis import strategies as st

import ehrsatz
from ehrsatz.cohort import Storage
from ehrsatz.statistics.binning import fit_bins, fit_row_count_bins


def sample_column(values, sample_count=3000, column_name="x", **options):
    """Fit the independent model on a patient table with one column of `values`, and return the synthetic column."""
    patients = {"id": np.arange(len(values)), column_name: values}
    return fit_and_sample(make_cohort(patients=patients), sample_count, model="independent", **options)["patients"][
        column_name
    ]


def read_model_text(path):
    """Return the model file's bytes as text, plus its tables' dtypes and cells, which Parquet compression hides."""
    tables = ehrsatz.load(path).tables.values()
    return path.read_bytes().decode("latin-1") + "".join(f"{table.schema}{table.rows()}" for table in tables)


def test_rare_categories_are_replaced_with_other_and_logged(caplog):
    assert set(sample_column(["a"] * 50 + ["b"] * 11 + ["c"] * 10 + ["d"] * 3)) == {"a", "b", "OTHER"}
    assert "Replaced 13 values that fewer than 11 patients hold: patients.x (13)" in caplog.text


def test_other_category_below_min_patients_is_suppressed():
    assert set(sample_column(["a"] * 50 + ["c"] * 10)) == {"a"}


def test_rare_case_variant_maps_to_frequent_category():
    assert set(sample_column(["Male"] * 40 + ["Female"] * 40 + ["male"] * 6 + ["FEMALE"] * 6)) == {"Male", "Female"}


def test_min_patients_option_sets_suppression_threshold():
    assert set(sample_column(["a"] * 50 + ["b"] * 12 + ["c"] * 9, min_patients=20)) == {"a", "OTHER"}
    assert set(sample_column(["a"] * 50 + ["c"], min_patients=1)) == {"a", "c"}


def test_rare_icd_code_maps_to_frequent_code_in_same_category():
    codes = sample_column(
        ["I10"] * 100 + ["E11.9"] * 20 + [f"E11.{digit}" for digit in range(8)] * 10, column_name="icd_code"
    )
    assert set(codes) == {"I10", "E11.9"}
    assert (codes == "E11.9").mean() == pytest.approx(0.5, abs=0.04)


def test_rare_number_maps_to_adjacent_value():
    assert set(sample_column([1] * 40 + [2] * 40 + [3] * 4 + [9] * 30)) == {1, 2, 9}


def test_threshold_and_split_count_distinct_patients(rng):
    stays = {
        "stay_id": np.arange(130),
        "patient_id": np.append(np.arange(100), [0] * 30),
        "ward": ["a"] * 100 + ["rare"] * 30,
    }
    diagnoses = {"stay_id": np.arange(130), "code": ["I10"] * 100 + ["Z99"] * 30}
    cohort = make_cohort(stays=stays, diagnoses=diagnoses)
    synthetic = fit_and_sample(cohort, 1000, model="independent")
    assert (set(synthetic["stays"]["ward"]), set(synthetic["diagnoses"]["code"])) == ({"a"}, {"I10"})
    train, holdout = cohort.split(seed=1)
    assert (len(train), len(holdout)) == (80, 20)
    assert not set(train["stays"]["patient_id"]) & set(holdout["stays"]["patient_id"])
    assert set(train["diagnoses"]["stay_id"]) == set(train["stays"]["stay_id"])


@given(
    st.integers(0, 10**6),
    st.integers(40, 600),
    st.sampled_from(["normal", "lognormal", "poisson", "standard_cauchy"]),
    st.integers(0, 3),
)
def test_numeric_range_excludes_ten_most_extreme_patients_per_tail(seed, patient_count, distribution, decimals):
    real = np.sort((10.0 * getattr(np.random.default_rng(seed), distribution)(size=patient_count)).round(decimals))
    synthetic = sample_column(real, 1000).to_numpy()
    assert real[10] <= synthetic.min() <= synthetic.max() <= real[-11]
    assert np.array_equal(synthetic, synthetic.round(decimals))
    assert np.quantile(real, 0.25) <= np.median(synthetic) <= np.quantile(real, 0.75)


def sample_labs(ids, **columns):
    """Fit 200 patients whose `labs` rows have these `ids` and `columns`, and return the synthetic `labs`."""
    cohort = make_cohort(patients={"id": np.arange(200)}, labs={"id": ids, **columns})
    return fit_and_sample(cohort, 2000, model="independent")["labs"]


# One row for each of patients 1 to 199, then 30 rows for patient 0.
LAB_IDS = np.append(np.arange(1, 200), [0] * 30)


@pytest.mark.parametrize(
    ("common_values", "rare_values"),
    [([1, 2] * 99 + [1], [9] * 30), (list(range(199)), list(range(200, 230)))],
    ids=["repeated value", "upper tail"],
)
def test_numbers_in_many_rows_of_one_patient_are_not_released(common_values, rare_values):
    assert sample_labs(LAB_IDS, value=common_values + rare_values)["value"].max() <= max(common_values)


def test_column_filled_in_many_rows_of_one_patient_is_empty():
    labs = sample_labs(LAB_IDS, value=np.arange(229), viral_load=[None] * 199 + list(range(30)))
    assert (labs["value"].count() > 0, labs["viral_load"].count()) == (True, 0)


def test_table_with_many_rows_of_too_few_patients_is_empty(caplog):
    cohort = make_cohort(
        patients={"id": np.arange(200)}, labs={"id": np.arange(10).repeat(30), "value": np.arange(300)}
    )
    model = ehrsatz.fit(cohort, model="independent", seed=0)
    assert (model.encoding.event_types, len(model.sample(2000, seed=0)["labs"])) == ([], 0)
    assert "labs comes back empty: fewer than 11 patients" in caplog.text


@pytest.mark.parametrize("has_schedule", [False, True])
def test_timeline_omits_the_times_and_gaps_of_one_patient(rng, has_schedule):
    times = np.tile([0, 30, 60], (400, 1)) if has_schedule else rng.integers(1, 30, (400, 3)).cumsum(1)
    times[0] = [5000, 15_000, 25_000]
    labs = {"id": np.arange(400).repeat(3), "time": times.ravel(), "value": rng.integers(0, 99, 1200)}
    model = ehrsatz.fit(make_cohort(patients={"id": np.arange(400)}, labs=labs), model="independent", seed=0)
    timeline = model.encoding.layout.timeline
    assert timeline.schedule == ([0, 30, 60] if has_schedule else [])
    assert max(timeline.start.upper_bounds[-1], timeline.gap.upper_bounds[-1], timeline.max_time) < 100


def test_rare_text_in_a_numeric_column_is_not_released():
    values = [*map(str, range(208)), *["NEG"] * 20, "unicorn"]
    labs = sample_labs(np.arange(229) % 200, value=values)
    assert set(labs["value"].str.extract(r"([A-Za-z]+)").drop_nulls()) == {"NEG"}


def test_lookup_omits_a_description_that_too_few_patients_have(tmp_path):
    # Code C has 11 patients, but only 10 have the description that fills over 99% of its rows.
    events = {
        "id": [*np.arange(200).repeat(20), 199],
        "code": ["C"] * 200 + ["A", "B"] * 1900 + ["C"],
        "description": ["unicorn"] * 200 + ["alpha", "beta"] * 1900 + ["gamma"],
    }
    model = ehrsatz.fit(make_cohort(patients={"id": np.arange(200)}, events=events), model="independent", seed=0)
    model.save(tmp_path / "model")
    assert model.encoding.constraints["events"].lookups[0].values == {"A": "alpha", "B": "beta"}
    assert "unicorn" not in read_model_text(tmp_path / "model")


def test_row_count_bins_exclude_the_three_longest_records():
    row_counts = np.array([1, 2, 3] * 60 + [4] * 16 + [30, 400, 500, 600])
    assert fit_row_count_bins(row_counts, 11).upper_bounds.max() <= 30


def test_bin_bounds_are_rounded(rng):
    values = rng.lognormal(10, 1, 500).round()
    bins = fit_bins(values, np.arange(500), 11)
    assert np.mean(bins.lower_bounds % 100 == 0) > 0.9


def test_sample_has_no_point_mass_at_range_bounds(rng):
    synthetic = sample_column(rng.lognormal(3, 1, 500).round(2), 20_000)
    assert max((synthetic == synthetic.min()).mean(), (synthetic == synthetic.max()).mean()) < 0.002


def test_outlier_dates_are_not_sampled(rng):
    dates = sample_column(
        [make_date(day_offset) for day_offset in [-20_000, 9000, *rng.integers(0, 1000, 200)]], column_name="enrolled"
    )
    assert make_date(0) <= dates.min() <= dates.max() <= make_date(1000)


def test_identifier_and_free_text_columns_are_null(rng, caplog):
    patient_count = 200
    private_columns = {
        "LastName": ["Smith", "Jones"] * 100,
        "nachname": [f"Name{index % 90}" for index in range(patient_count)],
        "mrn": np.arange(patient_count) + 10_000,
        "nhs_number": np.arange(patient_count) + 4 * 10**9,
        "reference": rng.permutation(patient_count) + 10**8,
        "contact": [f"(555) 010-{index % 5:04}" for index in range(patient_count)],
        "zip": ["02139", "02140"] * 100,
        "city": ["Leeds", "York"] * 100,
        "comments": ["doing well"] * patient_count,
        "history": [f"was seen in clinic {index} days after the fall" for index in range(patient_count)],
    }
    public_columns = {
        "region": ["north", "south"] * 100,
        "drug_name": ["a", "b"] * 100,
        "tumour_site": ["colon", "rectum"] * 100,
    }
    synthetic = fit_and_sample(
        make_cohort(patients={"id": np.arange(patient_count), **private_columns, **public_columns}), model="independent"
    )["patients"]
    assert [name for name in synthetic.columns if synthetic[name].count()] == ["id", *public_columns]
    assert all(name in caplog.text for name in private_columns)


@pytest.mark.parametrize(
    ("table_name", "values"),
    [
        ("patients", [f"Word{index % 50}" for index in range(200)]),
        ("events", [f"Word{index}" for index in range(150)] + ["Smith"] * 50),
        ("events", [f"seen on day {index // 2} after the fall" for index in range(150)] + ["Smith"] * 50),
    ],
    ids=["many categories", "mostly unique", "prose"],
)
def test_identifiers_and_free_text_are_detected_by_values_alone(table_name, values):
    tables = {"patients": {"id": np.arange(200)}, "events": {"id": np.arange(200) // 2, "code": ["I10", "E11"] * 100}}
    tables[table_name]["x"] = values
    assert fit_and_sample(make_cohort(**tables), model="independent")[table_name]["x"].count() == 0


def test_staff_and_site_pseudonyms_are_consistent_across_tables(rng, tmp_path):
    surgeon = rng.choice(["Okafor", "Lindqvist"], 300, p=[0.8, 0.2])
    patients = {"id": np.arange(300), "surgeon": surgeon, "site_id": [17, 42] * 150}
    model = ehrsatz.fit(
        make_cohort(patients=patients, operations={"id": np.arange(600) // 2, "surgeon": surgeon.repeat(2)})
    )
    model.save(tmp_path / "model")
    synthetic = model.sample(seed=0)
    assert set(synthetic["patients"]["site_id"]) == {100, 101}
    assert set(synthetic["patients"]["surgeon"]) == {"SYN1", "SYN2"}
    joined_rows = synthetic["operations"].join(synthetic["patients"], on="id")
    assert (joined_rows["surgeon"] == joined_rows["surgeon_right"]).all()
    assert "Okafor" not in read_model_text(tmp_path / "model")


@pytest.mark.parametrize(
    "keys",
    [
        pl.Series(np.arange(950, 1000)),
        pl.Series([f"{index:06}" for index in range(50)]),
        pl.Series([f"SYN{index}" for index in range(50)]),
        pl.Series(np.arange(50) + 2 * 10**9, dtype=pl.Int32),
        pl.Series(np.random.default_rng(0).integers(-(2**63), 2**63, 50)),
    ],
)
def test_synthetic_keys_preserve_dtype_and_are_disjoint_from_real_keys(keys):
    train, _ = make_cohort(patients={"id": keys, "age": np.arange(50)}).split(0.7, seed=0)
    synthetic = fit_and_sample(train, 40, model="independent")["patients"]["id"]
    assert synthetic.dtype == keys.dtype
    assert synthetic.drop_nulls().n_unique() == 40
    assert not set(synthetic) & set(keys)


def test_key_dtype_is_widened_on_overflow(caplog):
    synthetic = fit_and_sample(make_cohort(patients={"id": np.arange(50, dtype=np.uint8) + 100}), model="independent")[
        "patients"
    ]
    assert synthetic["id"].to_list() == list(range(1000, 1050))
    assert "now Int64" in caplog.text


def test_columns_and_tables_below_min_patients_are_empty(caplog):
    patients = {"id": np.arange(50), "tumour_size": [4.5] * 5 + [None] * 45}
    tables = {"transplants": {"id": np.arange(10), "organ": ["liver"] * 10}, "wards": {"ward": ["a"], "beds": [3]}}
    synthetic = fit_and_sample(make_cohort(patients=patients, **tables), model="independent")
    assert (synthetic["patients"]["tumour_size"].count(), len(synthetic["transplants"]), len(synthetic["wards"])) == (
        0,
        0,
        0,
    )
    assert synthetic["transplants"].columns == ["id", "organ"]
    assert all(name in caplog.text for name in ("tumour_size", "transplants", "wards"))


def test_model_file_omits_rare_enum_values(tmp_path):
    arm = pl.Series(["common"] * 49 + ["unicorn"], dtype=pl.Enum(["common", "unicorn"]))
    ehrsatz.fit(make_cohort(patients={"id": np.arange(50), "arm": arm}), model="independent").save(tmp_path / "model")
    model_text = read_model_text(tmp_path / "model")
    assert "common" in model_text
    assert "unicorn" not in model_text


def test_model_file_omits_rare_schema_values(tmp_path):
    wards = ["a"] * 39 + ["n/a"] * 20 + ["[zebulon ward]"]  # the last two are read as missing values
    patients = {"id": np.arange(60), "status": ["alive"] * 59 + ["unicorn"], "ward": wards}
    cohort = make_cohort({"outcome": {"column": "status", "event": "unicorn"}}, patients=patients)
    ehrsatz.fit(cohort, model="independent", seed=0).save(tmp_path / "model")
    model_text = read_model_text(tmp_path / "model")
    assert [value for value in ("alive", "unicorn", "zebulon") if value in model_text] == ["alive"]


def test_dictionary_omits_authors_and_codes_absent_from_the_sample():
    codes = [f"K{index}" for index in range(8)]
    dictionary = {"code": codes, "label": [f"Label {code}" for code in codes], "email": ["Zebulon"] * 8}
    diagnoses = {"id": np.arange(160), "code": codes * 20}
    cohort = make_cohort(patients={"id": np.arange(160)}, diagnoses=diagnoses, d_codes=dictionary)
    synthetic = fit_and_sample(cohort, 3, model="independent")
    assert set(synthetic["d_codes"]["code"]) == set(synthetic["diagnoses"]["code"]) != set()
    assert (synthetic["d_codes"]["label"].null_count(), synthetic["d_codes"]["email"].count()) == (0, 0)


@pytest.mark.skipif(os.name != "posix", reason="file modes are POSIX only")
def test_directory_of_real_tables_is_owner_only(tmp_path):
    ehrsatz.write(make_cohort(patients={"id": np.arange(50)}), tmp_path / "real")
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o700


def test_write_rejects_path_traversal_in_table_file_name(tmp_path):
    model = ehrsatz.fit(make_cohort(patients={"id": np.arange(50), "age": np.arange(50)}), model="independent")
    model.schema.storage["patients"] = Storage(file="../../escaped.csv")
    with pytest.raises(ehrsatz.InputError, match="not a plain file name"):
        ehrsatz.write(model.sample(5), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_fit_rejects_fewer_than_thirty_patients():
    with pytest.raises(ehrsatz.InputError, match=r"29 patients.*describes individuals"):
        ehrsatz.fit(make_cohort(patients={"id": np.arange(29), "age": np.arange(29)}))
