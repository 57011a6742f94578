"""The first step of decoding: from value ids to text, and from bins to numbers drawn within them."""

import numpy as np
import polars as pl

from ehrsatz.arrays import Array, Records
from ehrsatz.arrays.records import REPEAT, get_value_features
from ehrsatz.cohort import PATIENT
from ehrsatz.constraints import CellValues
from ehrsatz.constraints.time_axis import END, ORIGIN, TIME, Frames, join_origin_and_end
from ehrsatz.encoding.encoder import iterate_fields
from ehrsatz.encoding.spec import Encoding, Field


def sample_values(records: Records, encoding: Encoding, rng: np.random.Generator) -> Frames:
    """Return the modeled tables as a prepared shard has them: times on the axis, and dates as offsets."""
    patients = _sample_patients(records, encoding, rng)
    table_indices = np.array([event_type.table_index for event_type in encoding.layout.event_types], int)[
        records.event_type
    ]
    keep_mask = _limit_row_counts(records, table_indices, encoding, rng)
    numbers = _sample_numbers(records, patients, encoding, rng)
    tables = {}
    for index, name in enumerate(encoding.row_count_bins):
        row_indices = np.flatnonzero(keep_mask & (table_indices == index))
        tables[name] = join_origin_and_end(_build_events(name, records, row_indices, numbers, encoding, rng), patients)
    patient_table = encoding.normalized_schema.patients
    return tables | ({patient_table: patients} if patient_table else {})


def _sample_field(field: Field, value_ids: Array, rng: np.random.Generator) -> pl.Series:
    if not field.bins:
        return pl.Series(field.column, [None, *field.choices], pl.String).gather(value_ids)
    values = np.where(value_ids > 0, field.bins.sample_values(np.maximum(value_ids - 1, 0), rng), np.nan)
    return pl.Series(field.column, values, nan_to_null=True)


def _sample_patients(records: Records, encoding: Encoding, rng: np.random.Generator) -> pl.DataFrame:
    columns = [pl.Series(PATIENT, np.arange(len(records), dtype=np.uint32))]
    for field in (encoding.fields[index] for index in encoding.static_fields):
        if field.column in (ORIGIN, END):
            exact_values = records.origin if field.column == ORIGIN else records.end
            columns.append(pl.Series(field.column, exact_values, nan_to_null=True))
        elif field.feature is None:
            columns.append(_sample_field(field, np.ones(len(records), int), rng))
        else:
            columns.append(
                _sample_field(
                    field, records.static_value_ids[:, encoding.layout.static_features.index(field.feature)], rng
                )
            )
    return pl.DataFrame(columns)


def _limit_row_counts(records: Records, table_indices: Array, encoding: Encoding, rng: np.random.Generator) -> Array:
    """Return a mask of the rows to keep. A record longer than any releasable one gets a length from the last bin."""
    keep_mask = np.ones(len(records.event_type), bool)
    for index, (name, bins) in enumerate(encoding.row_count_bins.items()):
        is_in_table = (table_indices == index) & keep_mask
        row_counts = np.bincount(records.patient_index[is_in_table], minlength=len(records))
        long_counts = bins.sample_values(np.full(3 * len(records), len(bins) - 1), rng).reshape(3, -1).max(0)
        max_counts = np.where(row_counts > bins.upper_bounds[-1], long_counts, row_counts)
        is_excess = np.cumsum(is_in_table) > (np.cumsum(row_counts) - row_counts + max_counts)[records.patient_index]
        is_visit_table = name == encoding.normalized_schema.visits  # a visit is removed with its rows
        keep_mask &= ~(is_excess & (is_in_table | is_visit_table))
    return keep_mask


def _sample_numbers(records: Records, patients: pl.DataFrame, encoding: Encoding, rng: np.random.Generator) -> Array:
    """Return the exact number of each cell, or NaN."""
    layout, static_fields = encoding.layout, (encoding.fields[index] for index in encoding.static_fields)
    statics = {
        field.feature: patients[field.column].to_numpy()
        for field in static_fields
        if field.bins and field.feature is not None
    }
    cell_patients = np.repeat(records.patient_index, layout.get_row_widths()[records.event_type])
    values = np.full(len(cell_patients), np.nan)
    cells = CellValues(
        statics, cell_patients, get_value_features(records.event_type, layout), values, records.repeat_flags
    )
    copies = {copy.feature: copy for copy in encoding.list_copies()}
    for feature in sorted(cells.indices_by_feature, key=copies.__contains__):  # sources first
        if bins := layout.features[feature].bins:
            indices = cells.indices_by_feature[feature]
            indices = indices[records.value_ids[indices] > 0]
            values[indices] = bins.sample_values(records.value_ids[indices] - 1, rng)
            if feature in copies:
                copies[feature].enforce(cells)
            last_drawn = np.maximum.accumulate(
                np.where(records.repeat_flags[indices] == REPEAT, 0, np.arange(len(indices)))
            )
            values[indices] = values[indices[last_drawn]]
    return values


def _build_events(
    table_name: str, records: Records, row_indices: Array, numbers: Array, encoding: Encoding, rng: np.random.Generator
) -> pl.DataFrame:
    event_types, first_cells = records.event_type[row_indices], records.get_value_offsets(encoding.layout)[row_indices]
    parts: dict[str, list[tuple[Array, pl.Series]]] = {}
    for field, indices, cell_offsets in iterate_fields(encoding, table_name, event_types):
        if field.feature is None:
            values = _sample_field(field, np.ones(len(indices), int), rng)
        elif field.bins:
            values = pl.Series(field.column, numbers[first_cells[indices] + cell_offsets], nan_to_null=True)
        else:
            values = _sample_field(field, records.value_ids[first_cells[indices] + cell_offsets], rng)
        parts.setdefault(field.column, []).append((indices, values))
    columns = {
        PATIENT: pl.Series(records.patient_index[row_indices], dtype=pl.UInt32),
        TIME: pl.Series(records.time[row_indices], dtype=pl.Float64, nan_to_null=True),
    }
    if type_column := encoding.normalized_schema.tables[table_name].kind:
        type_values = pl.Series([event_type.value for event_type in encoding.event_types], dtype=pl.String)
        columns[type_column] = type_values.gather(event_types)
    for name, column_parts in parts.items():
        values = pl.concat([values for _, values in column_parts])
        column = columns.get(name, values.clear(len(row_indices)))
        columns[name] = column.scatter(np.concatenate([indices for indices, _ in column_parts]), values)
    return pl.DataFrame(columns)
