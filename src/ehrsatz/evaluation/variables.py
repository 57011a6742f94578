"""Per-patient histograms of every variable, so that the histogram of any group of patients is one sum."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl
from scipy import sparse

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compute_offsets
from ehrsatz.cohort import PATIENT
from ehrsatz.constraints.time_axis import TIME
from ehrsatz.evaluation.combined_cohorts import DATE, VALUE, CombinedCohorts
from ehrsatz.evaluation.metrics import compute_hellinger_distance
from ehrsatz.evaluation.patient_features import CATEGORICAL_TYPES, build_count_matrix, iter_static_features
from ehrsatz.statistics.binning import fit_bins

MAX_BINS = 20
MISSING, OTHER = "missing", "other"
_BIN_SAMPLE_SIZE = 200_000


@dataclass(frozen=True)
class Variable:
    name: str
    source: str
    group: str  # patient, value, length, gap or calendar
    labels: list[str]  # the last is always MISSING
    counts: sparse.csr_array  # shape (patients, bins)
    edges: Array | None = None  # inner bin edges of a numeric variable


class VariableHistograms:
    def __init__(self, combined: CombinedCohorts) -> None:
        self.all = [variable for variable in _iter_variables(combined) if variable]
        self._counts = sparse.hstack(
            [sparse.csr_array((len(combined), 0)), *(variable.counts for variable in self.all)], "csr"
        )
        self._starts = compute_offsets([len(variable.labels) for variable in self.all])

    def compute_histograms(self, patient_indices: Array) -> list[Array]:
        totals = np.asarray(self._counts[patient_indices].sum(0), float)
        return [totals[start:stop] for start, stop in pairwise(self._starts)]

    def compute_distances(self, reference: list[Array], patient_indices: Array) -> Array:
        return np.array(
            [
                compute_hellinger_distance(*pair)
                for pair in zip(reference, self.compute_histograms(patient_indices), strict=True)
            ]
        )


def _iter_variables(combined: CombinedCohorts) -> Iterator[Variable | None]:
    all_patients = combined.patients[PATIENT]
    for feature, values in iter_static_features(combined):
        yield _build_numeric_variable(combined, feature.name, feature.source, "patient", all_patients, values)
    for column in combined.get_columns(combined.schema.patients, *CATEGORICAL_TYPES):
        yield _build_categorical_variable(combined, column, column, "patient", combined.patients, column)
    for table_name, rows in combined.events.items():
        row_patients = rows[PATIENT]
        if row_patients.filter(row_patients < combined.train_count).n_unique() < combined.min_patients:
            continue
        row_counts = pl.Series(np.bincount(row_patients.to_numpy(), minlength=len(combined)))
        yield _build_numeric_variable(
            combined, f"{table_name}: rows a patient", table_name, "length", all_patients, row_counts
        )
        if TIME in rows.columns:
            steps = rows.select(PATIENT, TIME).drop_nulls().unique(maintain_order=True)
            gaps = steps.with_columns(pl.col(TIME).diff().over(PATIENT)).drop_nulls()
            yield _build_numeric_variable(
                combined, f"{table_name}: gap between times", table_name, "gap", gaps[PATIENT], gaps[TIME]
            )
            yield _build_numeric_variable(combined, f"{table_name}: time", table_name, "gap", row_patients, rows[TIME])
        if DATE in rows.columns:
            yield _build_numeric_variable(
                combined, f"{table_name}: year", table_name, "calendar", row_patients, rows[DATE]
            )
        for column in combined.get_columns(table_name, *CATEGORICAL_TYPES):
            yield _build_categorical_variable(combined, f"{table_name}.{column}", table_name, "value", rows, column)
        for series_name, series in combined.iter_series(table_name):
            yield _build_numeric_variable(combined, series_name, table_name, "value", series[PATIENT], series[VALUE])


def _build_numeric_variable(
    combined: CombinedCohorts, name: str, source: str, group: str, patients: pl.Series, values: pl.Series
) -> Variable | None:
    """Bin `values` by edges fitted to the training patients. Outer bins are open, so no extreme value is an edge."""
    patient_indices, numbers = patients.to_numpy(), values.cast(pl.Float64).to_numpy()
    train_rows = np.flatnonzero(patient_indices < combined.train_count)
    train_rows = train_rows[:: 1 + len(train_rows) // _BIN_SAMPLE_SIZE]
    bins = fit_bins(numbers[train_rows], patient_indices[train_rows], combined.min_patients, MAX_BINS)
    if bins is None:
        return None
    edges = bins.lower_bounds[1:]
    if np.array_equal(bins.lower_bounds, bins.upper_bounds):
        labels, bin_indices = [format_number(value) for value in bins.lower_bounds], bins.find_bins(numbers)
    else:
        inner_labels = [
            format_number(low) if high - low < 1.5 * bins.step else f"{format_number(low)} to <{format_number(high)}"
            for low, high in pairwise(edges)
        ]
        labels = (
            [f"<{format_number(edges[0])}", *inner_labels, f"≥{format_number(edges[-1])}"] if len(edges) else ["any"]
        )
        bin_indices = np.searchsorted(edges - bins.step / 2, numbers)
    counts = build_count_matrix(
        patient_indices, np.where(np.isnan(numbers), len(labels), bin_indices), (len(combined), len(labels) + 1)
    )
    return Variable(name, source, group, [*labels, MISSING], counts, edges)


def _build_categorical_variable(
    combined: CombinedCohorts, name: str, source: str, group: str, rows: pl.DataFrame, column: str
) -> Variable | None:
    releasable_values = combined.get_releasable_values(rows, column)[:MAX_BINS]
    if not releasable_values:
        return None
    bin_indices = (
        rows[column]
        .cast(pl.Enum(releasable_values), strict=False)
        .to_physical()
        .fill_null(len(releasable_values))
        .to_numpy()
    )
    counts = build_count_matrix(
        rows[PATIENT].to_numpy(),
        bin_indices + rows[column].is_null().to_numpy(),
        (len(combined), len(releasable_values) + 2),
    )
    return Variable(name, source, group, [*releasable_values, OTHER, MISSING], counts)


def format_number(number: float, significant_digits: int = 6) -> str:
    return np.format_float_positional(number + 0.0, significant_digits, fractional=False, trim="-")
