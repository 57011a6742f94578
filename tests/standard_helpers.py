"""Helpers for the tests of data standards."""

import polars as pl
from helpers import write_csv_tables

import ehrsatz
from ehrsatz.io import write_schema
from ehrsatz.pipeline.fitting import prepare_release


def synthesize_directory(directory, output_directory):
    """Fit all the patients in `directory`, write and scan the output, and return the real and synthetic cohorts."""
    real = ehrsatz.read(directory)
    synthetic = ehrsatz.fit(real, model="independent", seed=0).sample(seed=0)
    written = ehrsatz.io.write_tables(synthetic, output_directory)
    prepare_release(real, 11, None)[1].scan_directory(output_directory, written)
    return real, synthetic


def synthesize_csv(tmp_path, **tables):
    """Return the synthetic version of CSV `tables` with every cell a string, by lower-case table and column names."""
    synthesize_directory(write_csv_tables(tmp_path / "real", **tables), tmp_path / "synthetic")
    return {
        name.lower(): pl.read_csv(tmp_path / "synthetic" / f"{name}.csv", infer_schema=False).rename(str.lower)
        for name in tables
    }


def assert_written_schema_reads_alike(directory, tmp_path):
    schema = ehrsatz.read(directory).schema
    write_schema(schema, tmp_path / "schema.yaml")
    assert ehrsatz.read(directory, tmp_path / "schema.yaml").schema.model_dump() == schema.model_dump()


def assert_resolves(rows, columns, parents, parent_columns=None):
    """Assert that some of `rows` have a value in `columns`, and that each such value is in `parents`."""
    keys = rows.select(columns).drop_nulls()
    assert len(keys) > 0
    assert keys.join(parents, left_on=columns, right_on=parent_columns or columns, how="anti").is_empty()
