"""Tests of code reduction, code counting and count matrix input."""

import json
import pickle
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from helpers import fit_and_sample, make_cohort, read_csv_as_strings, run_cli, write_csv_tables
from scipy import sparse

import ehrsatz
from ehrsatz.io import read_conformed
from ehrsatz.models import MODELS


@pytest.mark.parametrize(
    ("columns", "e_codes", "expected"),
    [
        ({"code": ["V3001", "E8497", "038.9", "4019", None]}, 4, ["V30", "E849", "038", "401"]),
        ({"code": ["V3001", "E8497", "038.9", "4019"]}, 3, ["V30", "E84", "038", "401"]),
        ({"code": ["E11.9", "i10", "C18.7", "0DTJ4ZZ"]}, 4, ["E11", "I10", "C18", "0DT"]),
        ({"code": ["39.61", "0331", "640"]}, 4, ["396", "033", "640"]),
        ({"icd_code": ["E8497", "E119"], "icd_version": [9, 10]}, 4, ["E849", "E11"]),
    ],
)
def test_reduce_codes_truncates_to_categories(columns, e_codes, expected):
    column_name, codes = next(iter(columns.items()))
    cohort = make_cohort(patients={"id": [1]}, events={"id": [1] * len(codes), **columns})
    assert ehrsatz.reduce_codes(cohort, e_codes=e_codes)["events"][column_name].to_list() == expected


@pytest.mark.parametrize(("matrix_type", "expected_first_cell"), [("count", "2"), ("binary", "1")])
def test_prepare_counts_diagnoses_and_procedures_separately(tmp_path, matrix_type, expected_first_cell):
    tables = {"diagnoses": "id,code\n1,3960\n1,396.1\n2,V3001\n", "procedures": "id,code\n2,3961\n"}
    run_cli(
        "prepare",
        write_csv_tables(tmp_path / "raw", patients="id\n1\n2\n3\n", **tables),
        "-o",
        tmp_path / "out",
        "--categories",
        "--matrix",
        matrix_type,
    )
    matrix = read_csv_as_strings(tmp_path / "out", "matrix")
    assert matrix.columns == ["id", "diagnoses:396", "diagnoses:V30", "procedures:396"]
    assert matrix.rows() == [("1", expected_first_cell, "0", "0"), ("2", "0", "1", "1"), ("3", "0", "0", "0")]


def test_inspect_prints_code_statistics_and_top_code_labels(tmp_path):
    diagnoses = {"id": [*range(40), *range(20), 0, 0], "icd9_code": ["4019"] * 40 + ["0389"] * 21 + ["V998"]}
    dictionary = "icd9_code,short_title\n4019,Hypertension\n0389,Septicemia\nV998,Unicorn bite\n"
    input_directory = write_csv_tables(
        tmp_path / "data", patients={"id": range(50)}, diagnoses=diagnoses, d_icd=dictionary
    )
    lines = [
        " ".join(line.split())
        for line in run_cli("inspect", input_directory, "--plots", tmp_path / "plots").stdout.splitlines()
    ]
    assert "50 patients have 3 different codes, 62 in all." in lines
    assert {"4019 40 40 80.0% Hypertension", "0389 21 20 40.0% Septicemia", "1 4 3 100.0%"} <= set(lines)
    assert "Distinct codes of a patient 0 1 1 2 2 3" in lines
    assert "Unicorn" not in "".join(lines)
    assert (tmp_path / "plots" / "report.html").read_text().count("<polyline") == 2


@pytest.fixture
def counts(rng):
    """Return a (150, 12) count matrix whose column 3 is nonzero for only one patient."""
    matrix = rng.poisson(0.3, (150, 12))
    matrix[:, 3] = np.arange(150) == 0
    return matrix


def fit_one_epoch(cohort, model):
    settings = {"pretrain_epochs": 1, "refresh_batches": 2} if model.startswith("med") else {}
    return ehrsatz.fit(cohort, model=model, seed=0, epochs=1, settings=settings)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("file_format", ["csv", "npy", "npz"])
def test_matrix_round_trips_in_input_format_without_rare_columns(tmp_path, counts, file_format, model):
    column_names, file = (
        [f"dx_{index}" if index != 3 else "unicorn" for index in range(12)],
        tmp_path / f"codes.{file_format}",
    )
    if file_format == "csv":
        pl.DataFrame(counts, column_names).with_row_index("id").write_csv(file)
    elif file_format == "npy":
        np.save(file, counts.astype(np.float32))
    else:
        sparse.save_npz(file, sparse.csc_matrix(counts.astype(np.int16)))
    fit_one_epoch(ehrsatz.read(file), model).save(tmp_path / "model")
    ehrsatz.write(ehrsatz.load(tmp_path / "model").sample(70, seed=0), tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [file.name, "ehrsatz.json"]
    assert b"unicorn" not in (tmp_path / "model").read_bytes()
    if file_format == "csv":
        synthetic = pl.read_csv(tmp_path / "out" / file.name)
        assert (synthetic.columns, set(synthetic.dtypes)) == (["id", *column_names[:3], *column_names[4:]], {pl.Int64})
        synthetic = synthetic.drop("id").to_numpy()
    else:
        synthetic = (np.load if file_format == "npy" else sparse.load_npz)(tmp_path / "out" / file.name)
        assert (type(synthetic), synthetic.dtype) == (
            (np.ndarray, np.float32) if file_format == "npy" else (sparse.csc_matrix, np.int16)
        )
        assert json.loads((tmp_path / "out" / "ehrsatz.json").read_text())["matrix_columns"] == [0, 1, 2, *range(4, 12)]
    assert synthetic.shape == (70, 11)
    assert synthetic.sum() > 0


def test_array_splits_losslessly_and_evaluation_aligns_columns(tmp_path, counts):
    np.save(tmp_path / "codes.npy", np.tile(counts[1:], (3, 1)) * (np.arange(12) < 8) + np.eye(447, 12, dtype=int))
    for name, split in zip(("train", "holdout"), ehrsatz.read(tmp_path / "codes.npy").split(seed=0), strict=True):
        ehrsatz.write(split, tmp_path / name)
    recombined = np.vstack([np.load(tmp_path / name / "codes.npy") for name in ("train", "holdout")])
    assert sorted(recombined.tolist()) == sorted(np.load(tmp_path / "codes.npy").tolist())
    train = ehrsatz.read(tmp_path / "train")
    ehrsatz.write(fit_and_sample(train, model="independent"), tmp_path / "out")
    report = ehrsatz.evaluate(
        train, read_conformed(tmp_path / "out", train), holdout=read_conformed(tmp_path / "holdout", train)
    )
    assert report.figures["prevalence_rmse"].overall < 0.05


def test_matrix_accepts_demographic_columns(tmp_path, rng):
    codes = pl.DataFrame(rng.poisson(0.2, (200, 60)), [f"c{index}" for index in range(60)])
    table = codes.select(pl.Series("age", rng.integers(0, 90, 200)), pl.all(), sex=pl.Series(["F", "M"] * 100))
    cohort = ehrsatz.read(write_csv_tables(tmp_path / "real", wide=table))
    ehrsatz.write(fit_and_sample(cohort, model="independent"), tmp_path / "out")
    assert len(cohort.schema.matrix.codes) == 60
    assert read_csv_as_strings(tmp_path / "out", "wide").columns == table.columns
    assert ehrsatz.read(tmp_path / "real", {"tables": {"wide": {"matrix": False}}}).schema.matrix is None


@pytest.mark.parametrize("file_name", ["codes.matrix", "codes.npy"])
def test_read_rejects_pickle_and_suggests_working_conversion_command(tmp_path, counts, file_name):
    (tmp_path / file_name).write_bytes(pickle.dumps(counts))
    with pytest.raises(ehrsatz.InputError, match="is a pickle") as exc_info:
        ehrsatz.read(tmp_path / file_name)
    subprocess.run([sys.executable, "-c", str(exc_info.value).split('"')[1]], cwd=tmp_path, check=True)
    assert len(ehrsatz.read(tmp_path / "matrix.npy")) == 150


@pytest.mark.parametrize(
    ("array", "message"), [([[0, 0.5]], "column 1, row 1: .* not 0.5"), ([1, 2], "patients by codes")]
)
def test_read_rejects_array_that_is_not_count_matrix(tmp_path, array, message):
    np.save(tmp_path / "codes.npy", array)
    with pytest.raises(ehrsatz.InputError, match=message):
        ehrsatz.read(tmp_path)
