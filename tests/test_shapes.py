"""Test wide, list and long table layouts, derived columns, visits and lookup tables."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from helpers import fit_and_sample, make_cohort, make_date, read_directory_bytes, round_trip_csv, write_csv_tables
from hypothesis import given
from hypothesis import strategies as st

import ehrsatz
from ehrsatz.cohort import limits, normalization

CODES = ["0389", "4019", "25000", "V5861", "4280", "5849", "2724"]
START_TIME = datetime(2020, 1, 1)
parametrize_models = pytest.mark.parametrize("model", ["independent", "autoregressive"])


def sample_code_lists(rng, patient_count):
    return [list(rng.choice(CODES, rng.integers(0, 5), replace=False)) for _ in range(patient_count)]


def make_code_columns(code_lists, null_value=None):
    """Return `code_lists` as the columns dx01 to dx05, padded with `null_value`."""
    return {f"dx{index + 1:02}": [[*codes, *[null_value] * 5][index] for codes in code_lists] for index in range(5)}


@given(st.lists(st.lists(st.sampled_from(CODES), max_size=5), min_size=1, max_size=12), st.booleans())
def test_normalization_round_trips(code_lists, has_visits):
    stays = pl.DataFrame(
        {"id": np.arange(len(code_lists)) // (1 + has_visits), **make_code_columns(code_lists)},
        schema_overrides=dict.fromkeys(make_code_columns([]), pl.String),
    )
    stays = stays.with_columns(items=pl.Series([";".join(codes) or None for codes in code_lists], dtype=pl.String))
    table_schema = {
        "key": "id",
        "lists": {"dx": list(make_code_columns([]))},
        "columns": {"items": {"type": "code", "separator": ";"}},
    }
    cohort = make_cohort({"tables": {"stays": table_schema}}, stays=stays)
    normalized_tables = {name: frame.collect() for name, frame in cohort.normalized.raw_tables.items()}
    assert len(normalized_tables["stays.dx"]) == len(normalized_tables["stays.items"]) == sum(map(len, code_lists))
    assert normalization.denormalize_tables(normalized_tables, cohort.normalized.schema, cohort.schema)["stays"].equals(
        stays
    )


@pytest.mark.parametrize("patient_ids", [range(300), np.arange(300) // 2], ids=["patients", "stays"])
def test_numbered_code_columns_are_modeled_as_one_list(tmp_path, rng, patient_ids):
    code_lists = sample_code_lists(rng, 300)
    code_lists[0] = ["4019", "4280", "2724", "5849", "0389"]
    synthetic = round_trip_csv(
        tmp_path,
        model="autoregressive",
        stays={"id": patient_ids, **make_code_columns(code_lists, "-----"), "beds": [9] * 300},
    )["stays"]
    has_code = synthetic.select(pl.col("^dx.*$") != "-----").to_numpy()
    assert synthetic.columns == ["id", *make_code_columns([]), "beds"]
    assert set(synthetic["dx01"]) == {*CODES, "-----"}
    assert (has_code[:, 1:] <= has_code[:, :-1]).all()
    assert has_code.sum(1).mean() == pytest.approx(2, abs=0.4)


def test_list_cell_is_modeled_per_code(tmp_path, rng):
    code_lists = sample_code_lists(rng, 200)
    code_lists[0].append("Q99999")
    cells = round_trip_csv(tmp_path, patients={"id": range(200), "codes": ["; ".join(codes) for codes in code_lists]})[
        "patients"
    ]
    assert set(cells["codes"].drop_nulls().str.split("; ").explode()) == set(CODES)
    synthetic = fit_and_sample(make_cohort(patients={"id": range(200), "codes": code_lists}), model="independent")[
        "patients"
    ]
    assert set(synthetic["codes"].explode().drop_nulls()) == set(CODES)


@parametrize_models
def test_long_table_static_columns_are_constant_per_patient(tmp_path, rng, model):
    patient_indices = np.repeat(np.arange(100), 4)
    rows = {
        "patient": patient_indices,
        "sex": rng.choice(["F", "M"], 100)[patient_indices],
        "born": [make_date(-9000 - 70 * value) for value in patient_indices],
    }
    rows |= {
        "date": [make_date(value) for value in rng.integers(0, 900, 400)],
        "weight": rng.normal(70, 9, 400).round(1),
    }
    synthetic = round_trip_csv(tmp_path, model=model, visits=rows)["visits"]
    assert synthetic.columns == list(rows)
    assert synthetic.select("patient", "sex", "born").n_unique() == synthetic["patient"].n_unique() == 100


@parametrize_models
def test_one_to_one_table_has_at_most_one_row_per_patient(rng, model):
    death = {"id": range(60), "date": [make_date(400 + 9 * day_offset) for day_offset in range(60)]}
    visits = {
        "id": np.repeat(np.arange(150), 3),
        "date": [make_date(day_offset) for day_offset in rng.integers(0, 400, 450)],
    }
    synthetic = fit_and_sample(
        make_cohort(patients={"id": range(150), "sex": ["F", "M"] * 75}, death=death, seen=visits), model=model
    )
    assert synthetic["death"]["id"].is_unique().all()
    assert 35 < len(synthetic["death"]) < 85
    assert (
        not synthetic["seen"]
        .join(synthetic["death"], on="id")
        .select((pl.col("date") > pl.col("date_right")).any())
        .item()
    )


@parametrize_models
def test_start_stop_intervals_remain_contiguous(rng, model):
    stops = rng.integers(5, 200, (120, 4)).cumsum(1)
    rows = {
        "id": np.repeat(np.arange(120), 4),
        "tstart": np.hstack([0 * stops[:, :1], stops[:, :-1]]).ravel(),
        "tstop": stops.ravel(),
    }
    synthetic = fit_and_sample(make_cohort(spells=rows | {"dose": rng.integers(1, 9, 480)}), model=model)["spells"]
    assert (synthetic["tstop"] >= synthetic["tstart"]).all()
    assert synthetic.select((pl.col("tstop") == pl.col("tstart").shift(-1).over("id")).mean()).item() == 1


def make_hospital_tables(rng, patient_count=150):
    """Build tables with non-overlapping stays, where 90% of the `labs` rows are timed within their stay."""
    patient_indices = np.repeat(np.arange(patient_count), rng.integers(1, 4, patient_count))
    admission_times = [
        START_TIME + timedelta(days=int(40 * (index % 4) + 400 * (index // 4 % 3)), minutes=int(rng.integers(20_000)))
        for index in range(len(patient_indices))
    ]
    stays = pl.DataFrame(
        {"subject_id": patient_indices, "hadm_id": np.arange(len(patient_indices)) + 500, "admittime": admission_times}
    )
    stays = stays.with_columns(
        dischtime=pl.col("admittime") + pl.duration(minutes=pl.Series(rng.integers(600, 15_000, len(patient_indices))))
    )
    stays = stays.with_columns(
        admit_date=pl.col("admittime").dt.date(),
        los=(pl.col("dischtime").dt.date() - pl.col("admittime").dt.date()).dt.total_days(),
        provider_id=rng.integers(1, 5, len(patient_indices)),
    )
    labs = stays[np.repeat(np.arange(len(patient_indices)), 5)]
    stay_fractions = np.where(rng.random(len(labs)) < 0.9, rng.random(len(labs)), 1.1)
    item_ids = rng.choice([50001, 50002, 50003], len(labs))
    item_ids[0] = 50009
    lab_values = rng.normal(item_ids % 10 * 20, 3).round(1)
    lab_values[rng.random(len(labs)) < 0.15] = np.nan
    labs = labs.select(
        "subject_id",
        "hadm_id",
        charttime=(
            pl.col("admittime") + (pl.col("dischtime") - pl.col("admittime")) * pl.Series(stay_fractions)
        ).dt.truncate("1m"),
        itemid=item_ids,
        unit=np.array(["g/L", "mmol/L", "U/L"])[item_ids % 3],
        value=np.where(np.isnan(lab_values), np.where(item_ids == 50001, "NEG", "<0.1"), lab_values.astype(str)),
        valuenum=pl.Series(lab_values, nan_to_null=True),
    )
    items = {
        "itemid": [50001, 50002, 50003, 50009],
        "label": ["Albumin", "Sodium", "Lipase", "Unicorn"],
        "uses": [7, 8, 9, 1],
    }
    staff = {"provider_id": range(1, 6), "called": [f"Zebulon {index}" for index in range(5)]}
    return {
        "patients": {"subject_id": range(patient_count), "sex": ["F", "M"] * (patient_count // 2)},
        "stays": stays,
        "labs": labs,
        "d_items": items,
        "providers": staff,
    }


@pytest.fixture(scope="module", params=["independent", "autoregressive"])
def hospital_output(request, tmp_path_factory):
    """Return the synthetic tables by name, and under "directory" the path that contains `model` and `out`."""
    directory = tmp_path_factory.mktemp("ward")
    ehrsatz.fit(
        ehrsatz.read(write_csv_tables(directory / "real", **make_hospital_tables(np.random.default_rng(0)))),
        model=request.param,
        seed=0,
    ).save(directory / "model")
    ehrsatz.write(ehrsatz.load(directory / "model").sample(400, seed=0), directory / "out")
    return {
        name: pl.read_csv(directory / "out" / f"{name}.csv", try_parse_dates=True, infer_schema_length=None)
        for name in make_hospital_tables(np.random.default_rng(0))
    } | {"directory": directory}


def test_visits_do_not_overlap_and_contain_their_rows(hospital_output):
    stays, labs = (
        hospital_output["stays"],
        hospital_output["labs"].join(hospital_output["stays"], on=["subject_id", "hadm_id"]),
    )
    assert len(labs) == len(hospital_output["labs"])
    assert (stays["dischtime"] > stays["admittime"]).all()
    assert not stays.select((pl.col("admittime").shift(-1).over("subject_id") < pl.col("dischtime")).any()).item()
    assert 0.83 < labs["charttime"].is_between(labs["admittime"], labs["dischtime"]).mean() < 0.99  # 0.9 in the input


def test_derived_columns_remain_consistent(hospital_output):
    stays, labs = hospital_output["stays"], hospital_output["labs"]
    assert (stays["admit_date"] == stays["admittime"].dt.date()).all()
    assert (stays["los"] == (stays["dischtime"].dt.date() - stays["admit_date"]).dt.total_days()).all()
    assert set(labs.select("itemid", "unit").rows()) == {(50001, "g/L"), (50002, "mmol/L"), (50003, "U/L")}
    assert labs["value"].cast(pl.Float64, strict=False).equals(labs["valuenum"])
    assert set(labs.filter(pl.col("valuenum").is_null())["value"].drop_nulls()) == {"NEG", "<0.1"}


def test_lookup_tables_contain_only_referenced_rows(hospital_output):
    assert hospital_output["d_items"].rows() == [
        (50001, "Albumin", None),
        (50002, "Sodium", None),
        (50003, "Lipase", None),
    ]
    assert set(hospital_output["providers"].rows()) == {(key, None) for key in hospital_output["stays"]["provider_id"]}
    assert min(hospital_output["stays"]["provider_id"]) > 5
    model = ehrsatz.load(hospital_output["directory"] / "model")
    blobs = [
        *read_directory_bytes(hospital_output["directory"] / "out").values(),
        (hospital_output["directory"] / "model").read_bytes(),
        str(model.tables).encode(),
    ]
    assert not [secret for secret in (b"Unicorn", b"50009", b"Zebulon") for blob in blobs if secret in blob]


def test_foreign_key_to_event_table_resolves(rng):
    tables = make_hospital_tables(rng)
    tables["units"] = tables["stays"].select(
        "subject_id", "hadm_id", icustay_id=pl.col("hadm_id") + 7000, intime="admittime"
    )
    tables["labs"] = tables["labs"].with_columns(
        icustay_id=pl.when(pl.col("itemid") > 50001).then(pl.col("hadm_id") + 7000)
    )
    synthetic = fit_and_sample(make_cohort(**tables))
    referencing_rows = synthetic["labs"].drop_nulls("icustay_id")
    assert (
        len(referencing_rows.join(synthetic["units"], on=["subject_id", "icustay_id"]))
        == len(referencing_rows)
        > 0.4 * len(synthetic["labs"])
    )


def test_no_ages_are_sampled_between_real_and_shifted_ranges(rng):
    ages = np.concatenate([rng.integers(18, 90, 500), 300 + rng.integers(0, 9, 14)])
    synthetic = fit_and_sample(make_cohort(patients={"id": range(514), "age": ages}), 5000, model="independent")[
        "patients"
    ]["age"]
    assert not synthetic.is_between(100, 290).any()


def test_key_matching_normalizes_case_whitespace_and_leading_zeros(tmp_path):
    write_csv_tables(tmp_path, patients="id\nAb 1\nAb 2\n007\n", labs="id,value\nAB1,1\n ab 2,2\n7,3\n7,4\n")
    assert ehrsatz.read(tmp_path).parse_table("labs").collect().to_series().to_list() == [0, 1, 2, 2]
    write_csv_tables(tmp_path, patients="id\nab\nAB\n", labs="id,value\nAB,1\nAB,2\nab,2\n")
    assert ehrsatz.read(tmp_path).parse_table("labs").collect().to_series().to_list() == [1, 1, 0]


def test_fit_warns_when_most_codes_are_rare(rng, caplog):
    codes = {
        "id": np.repeat(np.arange(100), 8),
        "code": [f"A{code_number:04}" for code_number in rng.integers(0, 400, 800)],
    }
    ehrsatz.fit(make_cohort(codes=codes), model="independent")
    assert "most codes are too rare to release in codes.code" in caplog.text


@pytest.mark.parametrize(
    ("limit_name", "message"),
    [
        ("MAX_COLUMNS", "columns, and the limit"),
        ("MAX_DISTINCT_VALUES", "different values"),
        ("MAX_ROWS_PER_PATIENT", "one patient has 4 rows"),
        ("MAX_CELL_BYTES", "row 2: the cell is longer"),
    ],
)
def test_input_exceeding_size_limit_is_rejected(monkeypatch, limit_name, message):
    monkeypatch.setattr(limits, limit_name, 3)
    with pytest.raises(ehrsatz.InputError, match=message):
        make_cohort(events={"id": [1, 1, 1, 1, 2], "code": ["a", "bbbb", "c", "d", "e"], "x": 1, "y": 2})
