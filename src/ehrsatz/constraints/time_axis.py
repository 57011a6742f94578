"""The one axis on which all of a patient's times lie, counted from that patient's origin."""

from collections.abc import Collection

import polars as pl
from pydantic import BaseModel

from ehrsatz.arrays.calendar import DAY as DAY
from ehrsatz.cohort import PATIENT, Column, Schema
from ehrsatz.cohort.column import DATE_TYPES

Frames = dict[str, pl.DataFrame]

# Columns that exist only between the cohort and the arrays.
TIME = "__time"  # a row's time on the axis
ORIGIN = "__origin"  # the calendar date that is a patient's time 0, in seconds
END = "__end"  # the end of follow-up, on the axis


class TimeAxis(BaseModel, frozen=True, extra="forbid"):
    is_calendar: bool = False  # if so, time is in seconds; otherwise it keeps the unit of its columns
    tables: list[str] = []  # those whose time column is on the axis
    visit_start: float | None = None  # if times restart in each visit, the earliest such time
    visit_gap: float = 1  # if times restart in each visit, the time that is inserted between two visits


def infer_time_axis(schema: Schema, event_tables: Collection[str]) -> TimeAxis:
    """Use the calendar if any event has a date. A time column that is off the axis is modeled as a number."""
    tables = schema.tables
    time_types = {name: tables[name].columns[time].type for name in event_tables if (time := tables[name].time)}
    dated_tables = [name for name, time_type in time_types.items() if time_type in DATE_TYPES]
    has_dates = any(
        tables[name].get_columns_of_type(*DATE_TYPES) for name in filter(None, [schema.patients, *event_tables])
    )
    is_calendar = bool(dated_tables) or (has_dates and not time_types)
    return TimeAxis(is_calendar=is_calendar, tables=dated_tables or list(time_types))


def convert_dates_to_seconds(rows: pl.DataFrame) -> pl.DataFrame:
    date_columns = [name for name, dtype in rows.schema.items() if dtype.is_temporal()]
    return rows.with_columns(pl.col(date_columns).cast(pl.Datetime("us")).dt.epoch("s").cast(pl.Float64))


def convert_seconds_to_dates(seconds: pl.Expr, column: Column) -> pl.Expr:
    timestamp = (seconds.round().cast(pl.Int64) * 1_000_000).cast(pl.Datetime("us"))
    unit = {"year": "1y", "month": "1mo", "day": "1d", "minute": "1m", "second": "1s"}[column.resolution]
    # Months differ in length, so a date that is meant as the first of one may fall just before it.
    timestamp = timestamp.dt.round(unit) if column.resolution in ("year", "month") else timestamp.dt.truncate(unit)
    return timestamp.dt.date() if column.type == "date" else timestamp


def round_values(values: pl.Expr, column: Column) -> pl.Expr:
    """Round numbers, or dates as seconds, as the output's cells will be."""
    if column.type not in DATE_TYPES:
        return values.round(column.decimals)
    return convert_seconds_to_dates(values, column).cast(pl.Datetime("us")).dt.epoch("s").cast(pl.Float64)


def add_origin_and_end(schema: Schema, axis: TimeAxis, patients: pl.DataFrame, events: Frames) -> pl.DataFrame:
    """Return `patients` with an `ORIGIN` if there are dates, and an `END` if follow-up is on the axis."""
    date_columns = schema.patient_table.get_columns_of_type(*DATE_TYPES)
    if date_columns or any(schema.tables[name].get_columns_of_type(*DATE_TYPES) for name in events):
        event_dates = [
            events[name].select(PATIENT, pl.col(column_name).alias(ORIGIN))
            for name in events
            for column_name in schema.tables[name].get_columns_of_type(*DATE_TYPES)
            if column_name == schema.tables[name].time or not (axis.is_calendar and axis.tables)
        ]
        all_dates = pl.concat([patients.select(PATIENT, pl.lit(None, pl.Float64).alias(ORIGIN)), *event_dates])
        patients = patients.join(all_dates.group_by(PATIENT).min(), on=PATIENT, how="left", maintain_order="left")
        sources = [*filter(None, [schema.index_date]), ORIGIN, *filter(date_columns.__contains__, schema.follow_up)]
        has_origin = patients.select(pl.coalesce(sources).count()).item()
        origin = pl.coalesce(sources if has_origin else date_columns or [ORIGIN])
        patients = patients.with_columns(origin.fill_null(origin.median() // DAY * DAY).fill_null(0).alias(ORIGIN))
    ends = [_compute_end(column_name, schema, axis) for column_name in list_end_columns(schema, axis)]
    return patients.with_columns(pl.min_horizontal(ends).alias(END)) if ends else patients


def list_end_columns(schema: Schema, axis: TimeAxis) -> list[str]:
    """Return the follow-up columns that bound the axis."""
    date_columns = [name for name in schema.follow_up if schema.patient_table.columns[name].type in DATE_TYPES]
    numeric_columns = [name for name in schema.follow_up if name not in date_columns]
    return (date_columns if axis.is_calendar else []) or (numeric_columns if axis.tables else [])


def _compute_end(column_name: str, schema: Schema, axis: TimeAxis) -> pl.Expr:
    """Return a follow-up column as a time on the axis. On a calendar, a number is taken as days."""
    column = schema.patient_table.columns[column_name]
    if not axis.is_calendar:
        return pl.col(column_name)
    time_columns = [schema.tables[name].columns[schema.tables[name].time or ""] for name in axis.tables]
    # A patient whose follow-up ends on a date can still have events later that day.
    rest_of_day = DAY - 1 if any(time.has_time_of_day for time in time_columns) and not column.has_time_of_day else 0
    if column.type in DATE_TYPES:
        return pl.col(column_name) - pl.col(ORIGIN) + rest_of_day
    return pl.col(column_name) * DAY + (rest_of_day and rest_of_day - pl.col(ORIGIN) % DAY)


def join_origin_and_end(rows: pl.DataFrame, patients: pl.DataFrame) -> pl.DataFrame:
    column_names = [name for name in (ORIGIN, END) if name in patients.columns and name not in rows.columns]
    return rows.with_columns(patients[name].gather(rows[PATIENT]) for name in column_names)


def add_times(
    table_name: str, schema: Schema, axis: TimeAxis, rows: pl.DataFrame, patients: pl.DataFrame
) -> pl.DataFrame:
    """Return `rows` with `TIME` in place of the time column, without those after the end of follow-up."""
    rows, time = join_origin_and_end(rows, patients), schema.tables[table_name].time
    if table_name not in axis.tables or time is None:
        return rows.with_columns(pl.lit(None, pl.Float64).alias(TIME))
    rows = rows.with_columns((pl.col(time) - (pl.col(ORIGIN) if axis.is_calendar else 0.0)).alias(TIME)).drop(time)
    return rows.filter(~(rows[TIME] > rows[END]).fill_null(False)) if END in rows.columns else rows
