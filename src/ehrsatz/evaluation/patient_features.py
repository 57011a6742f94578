"""One feature row per patient: numeric features in a dense matrix, code and category counts in a sparse one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl
from scipy import sparse

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.constraints.time_axis import DAY, END, ORIGIN, TIME
from ehrsatz.evaluation.combined_cohorts import DAYS_PER_YEAR, VALUE, CombinedCohorts, to_decimal_year
from ehrsatz.inference import name_patterns

CATEGORICAL_TYPES = ("category", "code", "boolean")


@dataclass(frozen=True)
class Feature:
    name: str
    source: str  # a patient column, or an event table
    role: Literal["static", "follow-up", "length", "timing", "series", "code"]


@dataclass(frozen=True)
class PatientFeatures:
    numeric_values: Array  # shape (patients, features); NaN where missing
    numeric_features: list[Feature]
    counts: sparse.csr_array  # one column for each value that any real patient has
    count_features: list[Feature]  # the leading, releasable columns of `counts`; the others have no name
    fingerprints: Array  # equal for patients whose whole records are equal

    def get_count_columns(self, role: str) -> Array:
        return np.flatnonzero([feature.role == role for feature in self.count_features])


def compute_patient_features(combined: CombinedCohorts) -> PatientFeatures:
    numeric_columns = [
        (feature, column.cast(pl.Float32).to_numpy()) for feature, column in _iter_numeric_features(combined)
    ]
    numeric_columns = [
        (feature, column)
        for feature, column in numeric_columns
        if np.isfinite(column[: combined.train_count]).sum() >= combined.min_patients
    ]
    matrix = np.column_stack([np.zeros((len(combined), 0), np.float32), *(column for _, column in numeric_columns)])

    releasable_blocks, rare_blocks, features = [sparse.csr_array((len(combined), 0), dtype=np.float32)], [], []
    for table_name in combined.schema.linked_tables:
        is_static = table_name == combined.schema.patients
        rows = combined.patients if is_static else combined.events[table_name]
        for column in combined.get_columns(table_name, *CATEGORICAL_TYPES):
            releasable_values = combined.get_releasable_values(rows, column)
            real_values = rows.filter(pl.col(PATIENT) < combined.real_count)[column].drop_nulls().unique().sort()
            counts = count_values(
                rows,
                column,
                [*releasable_values, *real_values.filter(~real_values.is_in(releasable_values))],
                len(combined),
            )
            releasable_blocks.append(counts[:, : len(releasable_values)])
            rare_blocks.append(counts[:, len(releasable_values) :])
            if is_static:
                features += [Feature(f"{column} = {value}", column, "static") for value in releasable_values]
            else:
                prefix = table_name if column == combined.schema.tables[table_name].kind else f"{table_name}.{column}"
                features += [Feature(f"{prefix}.{value}", table_name, "code") for value in releasable_values]
    counts = sparse.hstack(releasable_blocks + rare_blocks, "csr")
    return PatientFeatures(
        matrix, [feature for feature, _ in numeric_columns], counts, features, _compute_fingerprints(combined)
    )


def count_values(rows: pl.DataFrame, column: str, values: list[str], patient_count: int) -> sparse.csr_array:
    value_indices = rows[column].cast(pl.Enum(values), strict=False).to_physical()
    is_known = value_indices.is_not_null()
    return build_count_matrix(
        rows[PATIENT].filter(is_known).to_numpy(),
        value_indices.filter(is_known).to_numpy(),
        (patient_count, len(values)),
    )


def build_count_matrix(patient_indices: Array, column_indices: Array, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array(
        (np.ones(len(column_indices), np.float32), (patient_indices.astype(np.int32), column_indices.astype(np.int32))),
        shape,
    )


def iter_static_features(combined: CombinedCohorts) -> Iterator[tuple[Feature, pl.Series]]:
    """Yield numeric patient columns. A birth date becomes an age, the index date a year, and other dates days."""
    schema, patients = combined.schema, combined.patients
    for column in combined.get_columns(schema.patients, *NUMERIC_TYPES, *DATE_TYPES):
        name, value, values = column, pl.col(column), patients[column]
        if schema.patient_table.columns[column].type in DATE_TYPES:
            if column == schema.index_date or patients.select((value == pl.col(ORIGIN)).all()).item():
                name, value = f"{column} (year)", to_decimal_year(value)
            elif name_patterns.is_birth_name(column):
                name, value = f"{column} (as age)", ((pl.col(ORIGIN) - value) / DAY / DAYS_PER_YEAR).round(1)
            else:
                name, value = f"{column} (days)", (value - pl.col(ORIGIN)) / DAY
            values = patients.select(value).to_series()
        yield Feature(name, column, "follow-up" if column in schema.follow_up else "static"), values


def _iter_numeric_features(combined: CombinedCohorts) -> Iterator[tuple[Feature, pl.Series]]:
    def aggregate_by_patient(rows: pl.DataFrame, /, **aggregations: pl.Expr) -> pl.DataFrame:
        aggregated = rows.group_by(PATIENT).agg(**aggregations)
        return (
            combined.patients.select(PATIENT)
            .join(aggregated, on=PATIENT, how="left", maintain_order="left")
            .drop(PATIENT)
        )

    yield from iter_static_features(combined)
    for table_name, rows in combined.events.items():
        if rows.filter(pl.col(PATIENT) < combined.train_count)[PATIENT].n_unique() < combined.min_patients:
            continue
        event_type_column = combined.schema.tables[table_name].kind
        repeat_aggregation = {"repeats": pl.len() - pl.col(event_type_column).n_unique()} if event_type_column else {}
        for column in aggregate_by_patient(rows, rows=pl.len(), **repeat_aggregation).fill_null(0):
            yield Feature(f"{table_name}.{column.name}", table_name, "length"), column
        if TIME in rows.columns:
            time = pl.col(TIME).drop_nulls().unique(maintain_order=True)
            timing = aggregate_by_patient(
                rows,
                steps=time.len(),
                first_time=time.min(),
                last_time=time.max(),
                mean_gap=time.diff().mean(),
                gap_sd=time.diff().std(),
            )
            yield from ((Feature(f"{table_name}.{column.name}", table_name, "timing"), column) for column in timing)
            if END in combined.patients.columns:
                yield (
                    Feature(f"{table_name}.time_left", table_name, "follow-up"),
                    combined.patients[END] - timing["last_time"],
                )
        value = pl.col(VALUE)
        aggregations = {
            "count": pl.len(),
            "mean": value.mean(),
            "sd": value.std(),
            "min": value.min(),
            "max": value.max(),
        }
        aggregations |= {"first": value.first(), "last": value.last(), "step": value.diff().abs().mean()}
        for series_name, series in combined.iter_series(table_name):
            for column in aggregate_by_patient(series.drop_nulls(VALUE), **aggregations).with_columns(
                pl.col("count").fill_null(0)
            ):
                yield Feature(f"{series_name}.{column.name}", table_name, "series"), column


def _compute_fingerprints(combined: CombinedCohorts) -> Array:
    """Sum the row hashes of each patient, so that the result does not depend on row order."""
    fingerprints = np.zeros(len(combined), np.uint64)
    for seed, rows in enumerate([combined.patients.drop(ORIGIN, END, strict=False), *combined.events.values()]):
        normalized_rows = rows.with_columns(pl.lit(seed).alias(PATIENT), pl.col(pl.Float64).round(9) + 0.0)
        np.add.at(fingerprints, rows[PATIENT].to_numpy(), normalized_rows.hash_rows().to_numpy())
    return fingerprints
