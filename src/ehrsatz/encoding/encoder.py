"""A prepared shard as arrays."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from ehrsatz.arrays import Array, Records
from ehrsatz.arrays.operations import compute_offsets, find_run_starts, iterate_groups
from ehrsatz.arrays.records import get_value_features
from ehrsatz.cohort import PATIENT, Table
from ehrsatz.constraints import CellValues
from ehrsatz.constraints.time_axis import END, ORIGIN, TIME
from ehrsatz.constraints.visits import VISIT_OFFSET
from ehrsatz.encoding.preprocessing import PreparedShard
from ehrsatz.encoding.spec import EVENT_TYPE, Encoding, Field


def encode_shard(shard: PreparedShard, encoding: Encoding) -> tuple[Records, CellValues]:
    """Return the shard as `Records`, with the exact numbers that their bins stand for."""
    layout, patients = encoding.layout, shard.patients
    static_fields = [encoding.fields[index] for index in encoding.static_fields]
    static_fields = [field for field in static_fields if field.feature is not None]
    static_ids = np.array([_find_value_ids(field, patients[field.column]) for field in static_fields], np.int32)
    origin, end = (
        patients[name].to_numpy() if feature is not None else np.full(len(patients), np.nan)
        for name, feature in ((ORIGIN, layout.origin_feature), (END, layout.end_feature))
    )

    events = assign_event_types(shard, encoding).events
    tables = {name: _sort_rows(rows, encoding.normalized_schema.tables[name]) for name, rows in events.items()}
    empty = pl.DataFrame(schema={PATIENT: pl.UInt32, TIME: pl.Float64, EVENT_TYPE: pl.Int64})
    merged = pl.concat([empty, *(rows.select(PATIENT, TIME, EVENT_TYPE) for rows in tables.values())])
    merged = merged.with_row_index().sort(PATIENT, TIME, "index")
    row_patients, event_types = (merged[name].to_numpy().astype(np.int32) for name in (PATIENT, EVENT_TYPE))
    cell_starts = compute_offsets(layout.get_row_widths()[event_types])
    first_cells = np.empty(len(merged), np.int64)  # of each row, in the order of `tables`
    first_cells[merged["index"].to_numpy()] = cell_starts[:-1]

    value_ids = np.zeros(cell_starts[-1], np.int32)
    numeric_statics = [field for field in static_fields if field.bins and field.column not in (ORIGIN, END)]
    cells = CellValues(
        statics={field.feature or 0: patients[field.column].to_numpy() for field in numeric_statics},
        patients=np.repeat(row_patients, np.diff(cell_starts)),
        features=get_value_features(event_types, layout),
        values=np.full(len(value_ids), np.nan),
        repeats=np.zeros(len(value_ids), np.int8),
    )
    for (name, rows), first_row in zip(tables.items(), compute_offsets(list(map(len, tables.values()))), strict=False):
        for field, row_indices, cell_offsets in iterate_fields(encoding, name, rows[EVENT_TYPE].to_numpy()):
            if field.feature is None:
                continue
            values, indices = (
                rows[field.column].gather(row_indices),
                first_cells[first_row + row_indices] + cell_offsets,
            )
            value_ids[indices] = _find_value_ids(field, values)
            if field.bins:
                cells.values[indices] = values.to_numpy()
                indices = indices[values.is_not_null().to_numpy()]
                steps = np.round(cells.values[indices] / field.bins.step)
                cells.repeats[indices] = ~find_run_starts(cells.patients[indices], steps, value_ids[indices])
    for copy in encoding.list_copies():
        cells = copy.encode(cells)
    static_ids, times = static_ids.reshape(-1, len(patients)).T, merged[TIME].to_numpy()
    return Records(static_ids, origin, end, row_patients, times, event_types, value_ids, cells.repeats), cells


def assign_event_types(shard: PreparedShard, encoding: Encoding) -> PreparedShard:
    """Add each row's `EVENT_TYPE`, and fit its time to the timeline. A time off a schedule joins the previous step."""
    timeline, events = encoding.layout.timeline, {}
    for name, rows in shard.events.items():
        times = rows[TIME] if timeline else rows[TIME].clear(len(rows))
        if timeline and timeline.schedule:
            ticks = timeline.to_ticks(times.fill_null(0).to_numpy()).clip(0)
            times = pl.Series(TIME, timeline.from_ticks(ticks), pl.Float64).set(times.is_null(), None)
        type_indices: dict[str, int] = {}
        last_index = 0  # rows without a value have the table's last event type
        for index, event_type in enumerate(encoding.event_types):
            if event_type.table == name:
                subcode_field, last_index = encoding.get_subcode_field(event_type), index
                values = subcode_field.choices if subcode_field else filter(None, [event_type.value])
                type_indices |= dict.fromkeys(values, index)
        type_column = encoding.normalized_schema.tables[name].kind
        events[name] = rows.with_columns(times, map_event_types(type_column, type_indices, last_index))
    return replace(shard, events=events)


def map_event_types(type_column: str | None, type_indices: dict[str, int], null_index: int) -> pl.Expr:
    # With no frequent value the mapping is empty, and `replace_strict` panics on an empty mapping.
    index = pl.col(type_column).replace_strict(type_indices) if type_column and type_indices else pl.lit(None)
    return index.cast(pl.Int64).fill_null(null_index).alias(EVENT_TYPE)


def iterate_fields(encoding: Encoding, table_name: str, event_types: Array) -> Iterator[tuple[Field, Array, Array]]:
    """Yield each field of a table, the indices into `event_types` of its rows, and its offset among their cells."""
    field_indices: dict[str, Array] = {}  # by column, then by event type
    cell_offsets: dict[str, Array] = {}
    for type_index, event_type in enumerate(encoding.event_types):
        cell_offset = 0
        for field_index in event_type.fields if event_type.table == table_name else []:
            name = encoding.fields[field_index].column
            if name not in field_indices:
                field_indices[name], cell_offsets[name] = np.full((2, len(encoding.event_types)), -1)
            field_indices[name][type_index], cell_offsets[name][type_index] = field_index, cell_offset
            cell_offset += encoding.fields[field_index].feature is not None
    for name, indices in field_indices.items():
        for field_index, row_indices in iterate_groups(indices[event_types]):
            yield encoding.fields[field_index], row_indices, cell_offsets[name][event_types[row_indices]]


def _sort_rows(rows: pl.DataFrame, table: Table) -> pl.DataFrame:
    has_visits = VISIT_OFFSET in rows.columns
    tie_breakers = (
        [*[VISIT_OFFSET] * has_visits, table.rank] if table.rank else [EVENT_TYPE, *filter(None, [table.kind])]
    )
    nulls_last = [False, False, *[True] * len(tie_breakers)]
    return rows.sort(PATIENT, TIME, *tie_breakers, nulls_last=nulls_last, maintain_order=True)


def _find_value_ids(field: Field, values: pl.Series) -> Array:
    """Return 0 for null, and otherwise 1 plus the index of the value's bin or choice."""
    if field.bins:
        return np.where(values.is_null().to_numpy(), 0, field.bins.find_bins(values.fill_null(0).to_numpy()) + 1)
    return (values.cast(pl.Enum(field.choices)).to_physical().cast(pl.Int32) + 1).fill_null(0).to_numpy()
