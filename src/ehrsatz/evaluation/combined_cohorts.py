"""Training, holdout and synthetic patients in one set of tables, with times in days from each patient's origin."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from ehrsatz.arrays.operations import compute_offsets
from ehrsatz.cohort import PATIENT, Cohort, Schema
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.constraints.time_axis import (
    DAY,
    END,
    ORIGIN,
    TIME,
    add_origin_and_end,
    convert_dates_to_seconds,
    infer_time_axis,
)
from ehrsatz.statistics.features import find_per_type_columns

DATE = "__date"  # the event's date, as a decimal year
VALUE = "value"
COMPARED_TYPES = (
    *NUMERIC_TYPES,
    *DATE_TYPES,
    "category",
    "code",
    "boolean",
)  # labels are renamed, and so cannot be compared
DAYS_PER_YEAR = 365.25
MAX_SERIES_PER_COLUMN = 48  # further event types are compared as codes only


@dataclass(frozen=True)
class CombinedCohorts:
    schema: Schema
    patients: pl.DataFrame
    events: dict[str, pl.DataFrame]  # sorted by patient and time
    train_count: int  # the training patients have the lowest indices
    real_count: int  # training plus holdout patients; the synthetic patients follow
    min_patients: int

    def __len__(self) -> int:
        return len(self.patients)

    def get_columns(self, table_name: str | None, *types: str) -> list[str]:
        """Return the columns of `types`, except the time and rank. A `table_name` of None means the patient table."""
        table = self.schema.tables[table_name] if table_name else self.schema.patient_table
        has_time = table_name in self.events and TIME in self.events[table_name].columns
        return [
            column_name
            for column_name in table.get_columns_of_type(*types)
            if column_name != table.rank and not (has_time and column_name == table.time)
        ]

    def get_releasable_values(self, rows: pl.DataFrame, column: str) -> list[str]:
        """Return the values that at least `min_patients` training patients have, most frequent first."""
        values = pl.DataFrame([rows[PATIENT], rows[column].alias(VALUE)])  # a query on a wide table plans slowly
        groups = values.filter(pl.col(PATIENT) < self.train_count).drop_nulls(VALUE).group_by(VALUE)
        counts = groups.agg(patient_count=pl.col(PATIENT).n_unique()).filter(
            pl.col("patient_count") >= self.min_patients
        )
        return counts.sort(["patient_count", "value"], descending=[True, False])["value"].to_list()

    def iter_series(self, table_name: str) -> Iterator[tuple[str, pl.DataFrame]]:
        """Yield the name and rows (`PATIENT`, `TIME` if any, `VALUE`) of each numeric variable of an event table."""
        rows, event_type_column = self.events[table_name], self.schema.tables[table_name].kind
        numeric_columns = self.get_columns(table_name, *NUMERIC_TYPES, *DATE_TYPES)
        per_type_columns = find_per_type_columns(
            rows.filter(pl.col(PATIENT) < self.train_count), event_type_column, numeric_columns
        )
        for column in numeric_columns:
            values = rows.select(PATIENT, *[TIME] * (TIME in rows.columns), pl.col(column).alias(VALUE))
            if event_type_column and column in per_type_columns:
                event_types = self.get_releasable_values(rows.drop_nulls(column), event_type_column)[
                    :MAX_SERIES_PER_COLUMN
                ]
                partitions = (
                    values.with_columns(event_type=rows[event_type_column])
                    .filter(pl.col("event_type").is_in(event_types))
                    .partition_by("event_type", as_dict=True)
                )
                suffix = f".{column}" * (
                    len(numeric_columns) > 1 or column in self.get_columns(table_name, *DATE_TYPES)
                )
                yield from (
                    (f"{table_name}.{event_type}{suffix}", partitions[event_type,].drop("event_type"))
                    for event_type in event_types
                )
            elif (
                values.filter(pl.col(PATIENT) < self.train_count).drop_nulls(VALUE)[PATIENT].n_unique()
                >= self.min_patients
            ):
                yield f"{table_name}.{column}", values


def combine_cohorts(train: Cohort, holdout: Cohort, synthetic: Cohort, min_patients: int) -> CombinedCohorts:
    schema, cohorts = train.schema, (train, holdout, synthetic)
    starts = compute_offsets([len(cohort) for cohort in cohorts]).tolist()

    def concat_table(table_name: str) -> pl.DataFrame:
        table = schema.tables[table_name]
        casts = (
            pl.col(table.get_columns_of_type(*NUMERIC_TYPES)).cast(pl.Float64),
            pl.col(table.get_columns_of_type("boolean")).cast(pl.String),
        )
        parts = [
            cohort.parse_table(table_name)
            .select(pl.col(PATIENT) + start, *table.get_columns_of_type(*COMPARED_TYPES))
            .with_columns(casts)
            .collect()
            for cohort, start in zip(cohorts, starts, strict=False)
        ]
        return pl.concat(map(convert_dates_to_seconds, parts))

    events = {table_name: concat_table(table_name) for table_name in schema.event_tables}
    all_patients = pl.select(pl.int_range(starts[-1], dtype=pl.UInt32).alias(PATIENT))
    time_axis = infer_time_axis(schema, events)
    patients = add_origin_and_end(
        schema, time_axis, concat_table(schema.patients) if schema.patients else all_patients, events
    )
    for table_name, rows in events.items():
        table, origin = schema.tables[table_name], patients[ORIGIN].gather(rows[PATIENT]) if ORIGIN in patients else 0
        is_dated = table_name in time_axis.tables and time_axis.is_calendar
        start = pl.col(table.time) if is_dated and table.time else origin
        rows = rows.with_columns(
            (pl.col(column_name) - start) / DAY
            for column_name in table.get_columns_of_type(*DATE_TYPES)
            if column_name != table.time
        )
        if table.time and (is_dated or table.time in table.get_columns_of_type(*NUMERIC_TYPES)):
            time = pl.col(table.time)
            rows = rows.with_columns(((time - origin) / DAY if is_dated else time).alias(TIME))
            rows = rows.with_columns([to_decimal_year(time).alias(DATE)] * is_dated)
        sort_columns = [TIME] * (TIME in rows.columns) + [table.rank] * bool(table.rank)
        events[table_name] = rows.sort(PATIENT, *filter(None, sort_columns), maintain_order=True)
    if END in patients.columns and time_axis.is_calendar:
        patients = patients.with_columns(pl.col(END) / DAY)
    return CombinedCohorts(schema, patients, events, starts[1], starts[2], min_patients)


def to_decimal_year(seconds: pl.Expr) -> pl.Expr:
    return (1970 + seconds / DAY / DAYS_PER_YEAR).round(3)
