"""The variables that a chosen regression may use: patient columns, summaries of series, codes and onset times."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT
from ehrsatz.constraints.time_axis import END, TIME, infer_time_axis
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.evaluation.effects.samples import REAL, Samples
from ehrsatz.evaluation.patient_features import Feature

MAX_VARIABLES = {"static": 150, "series": 80, "code": 200}  # by role; the most frequently present are used
MAX_EVENT_TYPES = 150
MIN_PRESENT_FRACTION = 0.3
WINSORIZED_FRACTION = 0.01  # at each end


class Variable(NamedTuple):
    name: str
    group: str  # a regression has one variable of each group, such as the levels of a column
    table: str  # the event table, or "" for a patient column
    is_binary: bool  # otherwise its unit is one standard deviation of the real patients


@dataclass(frozen=True)
class Variables:
    columns: list[Variable]
    values: Array  # shape (patients, variables); NaN where missing

    def select_columns(self, mask: list[bool]) -> Variables:
        indices = np.flatnonzero(mask)
        return Variables([self.columns[index] for index in indices], self.values[:, indices])


@dataclass(frozen=True)
class Onsets:
    """The first time of each event type, on the time axis."""

    event_types: list[Variable]
    times: Array  # shape (patients, event types); infinite if the event never occurs
    end: Array  # the end of follow-up; infinite if unknown
    is_calendar: bool

    def add_history(self, variables: Variables, patient_rows: Array, entry: Array) -> Variables:
        """Return the `patient_rows` of `variables`, and whether each event type has occurred by the time `entry`."""
        history = [event_type._replace(name=f"prior {event_type.name}") for event_type in self.event_types]
        return Variables(
            variables.columns + history,
            np.hstack([variables.values[patient_rows], self.times[patient_rows] <= entry[:, None]]),
        )


def build_variables(context: EvaluationContext, samples: Samples) -> Variables:
    columns, values = [], [np.zeros((len(samples.labels), 0), np.float32)]
    is_real, code_names = samples.labels == REAL, set(context.code_names)
    for feature, column in [*_iter_numeric_columns(context, samples), *_iter_indicator_columns(context, samples)]:
        real_values = np.sort(column[is_real & np.isfinite(column)])
        tail_count = max(samples.min_patients - 1, int(WINSORIZED_FRACTION * len(real_values)))
        if len(real_values) <= max(2 * tail_count, MIN_PRESENT_FRACTION * len(samples.real)):
            continue
        is_binary = np.count_nonzero(np.diff(real_values)) == 1
        low, high = real_values[[0, -1] if is_binary else [tail_count, -1 - tail_count]]
        if low == high:
            continue
        scale = high - low if is_binary else real_values.clip(low, high).std(dtype=float)
        values.append(((column.clip(low, high) - low) / scale).astype(np.float32))
        table_name = "" if feature.role == "static" else feature.source
        columns.append(Variable(feature.name, _get_group(feature, code_names), table_name, bool(is_binary)))
    return Variables(columns, np.column_stack(values))


def _get_group(feature: Feature, code_names: set[str]) -> str:
    """Return the patient column, the event type or the series that `feature` describes."""
    if feature.role != "series":
        return feature.source if feature.role == "static" else feature.name
    series_name = feature.name.rpartition(".")[0]
    event_type = series_name.rpartition(".")[0]  # if the table has several numeric columns
    return event_type if series_name not in code_names and event_type in code_names else series_name


def _iter_numeric_columns(context: EvaluationContext, samples: Samples) -> Iterator[tuple[Feature, Array]]:
    features, values = context.patient_features.numeric_features, context.patient_features.numeric_values
    for role, suffixes in (("static", ("",)), ("series", (".first", ".mean"))):
        indices = [
            index for index, feature in enumerate(features) if feature.role == role and feature.name.endswith(suffixes)
        ]
        missing_counts = np.isnan(values[np.ix_(samples.real, np.array(indices, int))]).sum(0)
        for position in np.argsort(missing_counts, kind="stable")[: MAX_VARIABLES[role]]:
            yield features[indices[position]], values[samples.patient_indices, indices[position]]


def _iter_indicator_columns(context: EvaluationContext, samples: Samples) -> Iterator[tuple[Feature, Array]]:
    """Yield category levels, and the presence of codes. A table's event type stands for its other code columns."""
    features = context.patient_features.count_features
    counts = context.patient_features.counts[samples.patient_indices][:, : len(features)]
    patient_counts = np.bincount(counts[np.flatnonzero(samples.labels == REAL)].indices, minlength=len(features))
    secondary_prefixes = tuple(
        f"{table_name}.{column_name}."
        for table_name, table in context.schema.tables.items()
        if table.kind
        for column_name in table.columns
    )
    for role in ("static", "code"):
        indices = [
            index
            for index in np.argsort(-patient_counts, kind="stable")
            if features[index].role == role and not features[index].name.startswith(secondary_prefixes)
        ][: MAX_VARIABLES[role]]
        indicators = (counts[:, np.array(indices, int)] > 0).toarray(order="F").astype(np.float32)
        for index, indicator in zip(indices, indicators.T, strict=True):
            if role == "static":
                is_missing = context.combined.patients[features[index].source].is_null().to_numpy()
                indicator[is_missing[samples.patient_indices]] = np.nan
            yield features[index], indicator


def build_onsets(context: EvaluationContext, samples: Samples) -> Onsets:
    """Find the onsets of the most frequent event types. A table without an event type column is one type."""
    combined, schema = context.combined, context.schema
    time_axis = infer_time_axis(schema, combined.events)
    real_patients, used_patients = (
        pl.Series(indices, dtype=pl.UInt32).implode() for indices in (samples.real, samples.patient_indices)
    )
    frames = [pl.DataFrame(schema={PATIENT: pl.UInt32, "name": pl.String, TIME: pl.Float64, "table": pl.String})]
    for table_name in time_axis.tables:
        rows, event_type_column = combined.events[table_name], schema.tables[table_name].kind
        if TIME not in rows.columns:
            continue
        has_event_type = event_type_column in combined.get_columns(table_name, "category", "code", "boolean")
        name = f"{table_name}." + pl.col(event_type_column or "") if has_event_type else pl.lit(table_name)
        frames.append(
            rows.filter(pl.col(PATIENT).is_in(used_patients))
            .select(PATIENT, TIME, name=name)
            .drop_nulls()
            .group_by(PATIENT, "name")
            .agg(pl.col(TIME).min().cast(pl.Float64))
            .with_columns(table=pl.lit(table_name))
        )
    onsets = pl.concat(frames)
    event_types = (
        onsets.filter(pl.col(PATIENT).is_in(real_patients))
        .group_by("table", "name")
        .len()
        .filter(pl.col("len") >= samples.min_real_count)
        .sort("len", "table", "name", descending=[True, False, False])
        .head(MAX_EVENT_TYPES)
        .with_row_index("column")
    )
    onsets = onsets.join(event_types, on=["table", "name"])
    unique_patients, patient_rows = np.unique(samples.patient_indices, return_inverse=True)
    times = np.full((len(unique_patients), len(event_types)), np.inf)
    times[np.searchsorted(unique_patients, onsets[PATIENT]), onsets["column"].to_numpy()] = onsets[TIME].to_numpy()
    end = combined.patients[END].fill_null(np.inf) if END in combined.patients else np.full(len(combined), np.inf)
    return Onsets(
        [Variable(name, name, table_name, True) for table_name, name in event_types.select("table", "name").rows()],
        times[patient_rows],
        np.asarray(end, float)[samples.patient_indices],
        time_axis.is_calendar,
    )
