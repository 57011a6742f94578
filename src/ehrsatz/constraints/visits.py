"""Rows that belong to a visit.

A row takes its visit's time if it has none. It names its visit by an offset from the latest visit to have started, so
keys are never modeled and always join.
"""

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT, Schema
from ehrsatz.constraints.intervals import compute_real_end, compute_sampled_end, get_end_column
from ehrsatz.constraints.time_axis import DAY, TIME, Frames, TimeAxis
from ehrsatz.constraints.time_bounds import restore_time_of_day

VISIT_OFFSET = "__link"  # a row's visit, counted from the latest to have started; suffixed if that visit has ended
_AFTER_VISIT_SUFFIX = "+"
_KEY, _START, _STOP, _INDEX = "__visit", "__visit_start", "__visit_stop", "__visit_index"


def find_restarting_times(schema: Schema, axis: TimeAxis, events: Frames) -> pl.DataFrame | None:
    """Return the `PATIENT` and `TIME` of the visits' rows if times restart in each visit or are absent, else None."""
    visits, children = _split_visit_tables(schema, events)
    times, extents = _measure_extents(visits, children)
    ordered = extents.drop_nulls().sort(PATIENT, "first")
    overlap_fraction = ordered.select((pl.col("first") < pl.col("last").shift().over(PATIENT)).mean()).item() or 0
    may_restart = not axis.is_calendar and not schema.follow_up and set(axis.tables) <= set(children)
    return times if (may_restart and overlap_fraction > 0.5) or not axis.tables else None


def link_visits(schema: Schema, axis: TimeAxis, events: Frames) -> Frames:
    """Return the tables with `VISIT_OFFSET` in place of each visit key."""
    visit_table = schema.visits or ""
    if visit_table not in events:
        return events
    visits, children = _split_visit_tables(schema, events)
    if visit_table not in axis.tables:
        visits, children = _assign_visit_times(visits, children, schema, axis)
    visits = visits.sort(PATIENT, TIME, *filter(None, [schema.tables[visit_table].rank]), maintain_order=True)
    visits = visits.with_columns(pl.int_range(pl.len()).over(PATIENT).alias(_INDEX))
    has_end = get_end_column(visit_table, schema, axis)
    stop = compute_real_end(visit_table, schema, axis) if has_end else pl.lit(None, pl.Float64)
    bounds = visits.select(PATIENT, _KEY, _INDEX, pl.col(TIME).alias(_START), stop.alias(_STOP))
    for name, rows in children.items():
        rows = rows.join(bounds, on=[PATIENT, _KEY], how="left", maintain_order="left")
        if name not in axis.tables:
            rows = rows.with_columns(pl.col(_START).alias(TIME))
        elif axis.is_calendar and not schema.tables[name].columns[schema.tables[name].time or ""].has_time_of_day:
            # A row that has only the date of its admission does not precede it.
            is_same_day = (pl.col(_START) - pl.col(TIME)).is_between(0, DAY, "left")
            rows = rows.with_columns(pl.when(is_same_day).then(_START).otherwise(TIME).alias(TIME))
        offset = (pl.col(_INDEX) - pl.Series(_find_latest_visit(rows, visits))).cast(pl.String)
        offset += (
            pl.when(name in axis.tables, pl.col(TIME) > pl.col(_STOP))
            .then(pl.lit(_AFTER_VISIT_SUFFIX))
            .otherwise(pl.lit(""))
        )
        children[name] = rows.with_columns(offset.alias(VISIT_OFFSET)).drop(_KEY, _INDEX, _START, _STOP)
    return events | children | {visit_table: visits.drop(_KEY, _INDEX)}


def _split_visit_tables(schema: Schema, events: Frames) -> tuple[pl.DataFrame, Frames]:
    """Return the visit table and the tables that refer to it, each with its visit key named `_KEY`."""
    children = {name: rows.rename({key: _KEY}) for name, rows in events.items() if (key := schema.tables[name].visit)}
    return children.pop(schema.visits or ""), children


def _measure_extents(visits: pl.DataFrame, children: Frames) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the times of all rows that have a visit, and the `first` and `last` of them for each of `visits`."""
    times = pl.concat([rows.select(PATIENT, _KEY, TIME) for rows in (visits, *children.values())]).drop_nulls()
    extents = times.group_by(PATIENT, _KEY).agg(first=pl.col(TIME).min(), last=pl.col(TIME).max())
    return times, visits.select(PATIENT, _KEY).join(extents, on=[PATIENT, _KEY], how="left", maintain_order="left")


def _assign_visit_times(
    visits: pl.DataFrame, children: Frames, schema: Schema, axis: TimeAxis
) -> tuple[pl.DataFrame, Frames]:
    """Give each visit the time of its first row or, if times restart, a time after the previous visit."""
    _, extents = _measure_extents(visits, children)
    if (first_time := axis.visit_start) is None:
        return visits.with_columns(extents["first"].alias(TIME)), children
    durations = (extents["last"].fill_null(first_time) - first_time).clip(0) + axis.visit_gap
    start = pl.col(TIME).cum_sum().over(PATIENT, order_by=schema.tables[schema.visits or ""].rank) - pl.col(TIME)
    visits = visits.with_columns(durations.alias(TIME)).with_columns(start.round(9))
    starts = visits.select(PATIENT, _KEY, pl.col(TIME).alias(_START))
    for name in axis.tables:
        rows = children[name].join(starts, on=[PATIENT, _KEY], how="left", maintain_order="left")
        children[name] = rows.with_columns(((pl.col(TIME) - first_time).clip(0) + pl.col(_START)).round(9)).drop(_START)
    return visits, children


def _find_latest_visit(rows: pl.DataFrame, visits: pl.DataFrame) -> Array:
    """Return, for each row, the index within its patient of the latest visit to have started, or -1."""
    merged = pl.concat([frame.select(PATIENT, TIME, started=pl.lit(frame is visits)) for frame in (visits, rows)])
    ordered = merged.with_row_index().sort(PATIENT, TIME, "index")
    counts = ordered.with_columns(pl.col("started").cum_sum().over(PATIENT)).sort("index")["started"]
    return counts.to_numpy()[len(visits) :].astype(np.int64) - 1


def resolve_visit_indices(rows: pl.DataFrame, visits: pl.DataFrame, offsets: pl.Series) -> pl.Series:
    """Return each row's index into `visits`, which are sorted, or null if it has no visit."""
    patients, visit_patients = rows[PATIENT].to_numpy(), visits[PATIENT].to_numpy()
    start, stop = np.searchsorted(visit_patients, patients), np.searchsorted(visit_patients, patients, "right")
    steps = offsets.cast(pl.String).str.strip_suffix(_AFTER_VISIT_SUFFIX).cast(pl.Int64).fill_null(0).to_numpy()
    indices = (start + _find_latest_visit(rows, visits) + steps).clip(start, stop - 1)
    return pl.Series(indices).set(offsets.is_null() | pl.Series(start == stop), None)


def rescale_times_to_visit(
    rows: pl.DataFrame,
    visit_indices: pl.Series,
    visits: pl.DataFrame,
    schema: Schema,
    axis: TimeAxis,
    *,
    keeps_time_of_day: bool,
) -> pl.DataFrame:
    """Compress the times of rows that should lie within their visit and pass its end."""
    visit_table = schema.visits or ""
    if get_end_column(visit_table, schema, axis) not in visits.columns:
        return rows
    bounds = visits.select(pl.col(TIME).alias(_START), compute_sampled_end(visit_table, schema, axis).alias(_STOP))
    joined = rows.with_columns(*(column.gather(visit_indices) for column in bounds), visit_indices.alias(_INDEX))
    elapsed, duration = pl.col(TIME) - pl.col(_START), (pl.col(_STOP) - pl.col(_START)).clip(0)
    offset = pl.col(VISIT_OFFSET)
    is_within = ~offset.str.ends_with(_AFTER_VISIT_SUFFIX) & ((elapsed > 0) | ~offset.str.contains("^[1-9]"))
    max_elapsed = elapsed.filter(is_within).max().over(_INDEX)
    # The rows before the knee keep their time of day.
    knee = pl.min_horizontal(duration * 0.9, 2 * duration - max_elapsed).clip(0)
    compressed = knee + (elapsed - knee) * (duration - knee) / (max_elapsed - knee)
    fitted = pl.when((max_elapsed > duration) & (elapsed > knee)).then(compressed).otherwise(elapsed.clip(0))
    if keeps_time_of_day:
        fitted = restore_time_of_day(elapsed, fitted, pl.lit(0.0), duration)
    time = pl.when(is_within & duration.is_not_null()).then(pl.col(_START) + fitted).otherwise(TIME)
    return joined.with_columns(time.alias(TIME)).select(rows.columns)
