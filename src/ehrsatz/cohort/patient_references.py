"""A patient column that names another patient, such as the mother.

Two things are modeled: whether a patient names anyone, and how many patients name this one. The output pairs them at
random, so a named patient has the traits of real ones, but is not otherwise related to the patient who names them.
"""

from collections.abc import Mapping

import numpy as np
import polars as pl

from ehrsatz.cohort import conversion
from ehrsatz.cohort.column import Column
from ehrsatz.cohort.schema import Schema


def list_patient_references(schema: Schema) -> list[str]:
    table = schema.patient_table
    return [
        name for name in table.get_columns_of_type("identifier") if table.columns[name].references == schema.patients
    ]


def replace_patient_references(frames: dict[str, pl.LazyFrame], schema: Schema) -> None:
    """Replace each such column with a flag and a count, in `frames` and `schema`."""
    table, frame = schema.patient_table, frames[schema.patients or ""]
    dtypes = frame.collect_schema()
    for name in list_patient_references(schema):
        key, reference = (
            conversion.convert_to_key(pl.col(column), dtypes[column]) for column in (table.key or "", name)
        )
        reference = conversion.mask_missing(reference, table.columns[name])
        counts = frame.group_by(reference.alias("__reference")).agg(
            pl.len().cast(pl.Int64).alias(_get_count_column(name))
        )
        frame = frame.with_columns(reference.is_not_null().alias(name), key.alias("__reference"))
        frame = frame.join(counts, on="__reference", how="left", maintain_order="left").drop("__reference")
        table.columns |= {name: Column(type="boolean"), _get_count_column(name): Column(type="integer")}
    frames[schema.patients or ""] = frame


def restore_patient_references(
    patients: pl.DataFrame, schema: Schema, dtypes: Mapping[str, pl.DataType]
) -> pl.DataFrame:
    """Invert `replace_patient_references`. `schema` and `dtypes` are those from before it."""
    rng, keys = np.random.default_rng(0), patients[schema.patient_table.key or ""]
    for name in list_patient_references(schema):
        sources = patients[name].fill_null(False).arg_true().to_numpy()
        slots = rng.permutation(
            np.repeat(np.arange(len(patients)), patients[_get_count_column(name)].fill_null(0).clip(0))
        )
        indices = pl.Series([None], dtype=pl.Int64).new_from_index(0, len(patients))
        if len(slots):
            targets = np.resize(slots, len(sources))
            indices.scatter(sources[targets != sources], targets[targets != sources])
        cells = keys.gather(indices).cast(dtypes[name], strict=False).alias(name)
        null_value = schema.patient_table.columns[name].null_value
        patients = patients.with_columns(
            cells.fill_null(null_value) if null_value and cells.dtype == pl.String else cells
        )
    return patients


def _get_count_column(name: str) -> str:
    return f"{name} (times named)"
