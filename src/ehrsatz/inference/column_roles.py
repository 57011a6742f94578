"""Infer the roles of patient columns: the index date, the end of follow-up, the outcome and the quasi-identifiers."""

import re

import polars as pl

from ehrsatz.cohort.column import CATEGORICAL_TYPES, DATE_TYPES, NUMERIC_TYPES
from ehrsatz.cohort.linking import PATIENT
from ehrsatz.cohort.schema import Outcome, Schema, Table
from ehrsatz.inference import name_patterns

_MIN_BIRTH_SPREAD = 12  # years between the quartiles
MAX_LATE_EVENT_FRACTION = 0.05  # of events that are later than a follow-up column


def infer_index_date(table: Table, patients: pl.DataFrame, has_event_dates: bool) -> str | None:
    candidates = [
        name
        for name in table.get_columns_of_type(*DATE_TYPES)
        if not (
            name_patterns.is_birth_name(name)
            or name_patterns.is_follow_up_name(name)
            or name_patterns.is_end_time_name(name)
        )
        and patients[name].count() >= 0.8 * len(patients)
    ]
    # Dates that spread over decades are births, whatever their name, if the data has any other dates.
    recent = [
        name
        for name in candidates
        if _measure_spread_in_years(patients[name]) < _MIN_BIRTH_SPREAD or name_patterns.is_start_time_name(name)
    ]
    # So are dates that precede the others by a generation.
    years = {name: patients[name].dt.year().quantile(0.5) or 0 for name in recent}
    recent = [
        name
        for name in recent
        if max(years.values()) - years[name] < _MIN_BIRTH_SPREAD or name_patterns.is_start_time_name(name)
    ]
    return max(recent if recent or has_event_dates else candidates, key=name_patterns.is_start_time_name, default=None)


def _measure_spread_in_years(dates: pl.Series) -> float:
    years = dates.dt.year()
    return (years.quantile(0.75) or 0) - (years.quantile(0.25) or 0)


def infer_follow_up(schema: Schema, tables: dict[str, pl.DataFrame]) -> list[str]:
    """Return the patient columns that end follow-up.

    Almost no event is later than such a column, and it is named like an end or correlates with the last event time.
    """
    if schema.patients is None:
        return []
    table, patients = schema.patient_table, tables[schema.patients]
    time_columns = {name: time_column for name in schema.event_tables if (time_column := schema.tables[name].time)}
    date_columns = {
        name: time_column
        for name, time_column in time_columns.items()
        if schema.tables[name].columns[time_column].type in DATE_TYPES
    }
    candidates = [
        name
        for name in table.get_columns_of_type(*DATE_TYPES, *NUMERIC_TYPES)
        if (patients[name].n_unique() > 2 or not time_columns) and not table.columns[name].is_clock_time
    ]
    candidates = [name for name in candidates if name != schema.index_date and patients[name].count()]
    if not time_columns:
        named_columns = [
            name for name in candidates if name_patterns.is_follow_up_name(name) and patients[name].n_unique() > 2
        ]
        return [name for name in named_columns if table.columns[name].type in DATE_TYPES] or named_columns[:1]

    def cast_to_time_axis(name: str, frame: pl.DataFrame) -> pl.Expr:
        return pl.col(name).cast(pl.Date).cast(pl.Float64) if frame[name].dtype.is_temporal() else pl.col(name) * 1.0

    event_time_columns = (date_columns or time_columns).items()
    events = pl.concat(
        [
            tables[name].select(PATIENT, time=cast_to_time_axis(time_column, tables[name]))
            for name, time_column in event_time_columns
        ]
    )
    is_date_by_column: dict[str, bool] = {}
    for name in candidates:
        end = cast_to_time_axis(name, patients)
        if table.columns[name].type in DATE_TYPES:
            if not date_columns:
                continue
        elif date_columns:
            if not (schema.index_date and name_patterns.is_follow_up_name(name)):
                continue
            end += cast_to_time_axis(schema.index_date, patients)
        joined = events.join(patients.select(PATIENT, end=end), on=PATIENT).drop_nulls()
        if joined.is_empty() or (joined["time"] > joined["end"]).sum() > MAX_LATE_EVENT_FRACTION * len(joined):
            continue
        last_events = joined.group_by(PATIENT).agg(pl.col("time").max(), pl.col("end").first())
        is_correlated = (
            len(last_events) >= 30
            and last_events.select(pl.corr("time", "end", method="spearman").fill_nan(0)).item() > 0.5
        )
        if name_patterns.is_follow_up_name(name) or (is_correlated and not date_columns):
            is_date_by_column[name] = table.columns[name].type in DATE_TYPES
    return [name for name, is_date in is_date_by_column.items() if is_date] or sorted(
        is_date_by_column, key=name_patterns.is_follow_up_name
    )[-1:]


def infer_outcome(table: Table, patients: pl.DataFrame) -> Outcome | None:
    """Return a column of two or three values that is named like death or an outcome, or else a date of death."""
    flag_columns = [
        name
        for name in table.get_columns_of_type("integer", *CATEGORICAL_TYPES)
        if 2 <= patients[name].drop_nulls().n_unique() <= 3
    ]
    date_columns = [
        name for name in table.get_columns_of_type(*DATE_TYPES) if 0 < patients[name].null_count() < len(patients)
    ]
    candidates = [
        *filter(name_patterns.is_death_name, flag_columns),
        *filter(name_patterns.is_death_name, date_columns),
        *filter(name_patterns.is_outcome_name, flag_columns),
    ]
    return Outcome(column=candidates[0]) if candidates else None


def infer_event_value(values: pl.Series) -> str | None:
    """Return the outcome's event value: the maximum number, a text such as "dead", or the second most frequent text."""
    if values.dtype.is_temporal() or not values.count():
        return None
    if values.dtype != pl.String:
        return str(values.drop_nulls().sort().cast(pl.String)[-1])
    by_frequency = values.drop_nulls().alias("value").value_counts().sort(["count", "value"], descending=True)["value"]
    event_values = (
        value for value in by_frequency if re.search(r"(?i)^(\d:)?(dead|died|death|deceased|expired|yes|1$)", value)
    )
    return str(next(event_values, by_frequency[min(1, len(by_frequency) - 1)]))


def infer_quasi_identifiers(table: Table, index_date: str | None) -> list[str]:
    patterns = (
        name_patterns.is_sex_name,
        name_patterns.is_age_name,
        name_patterns.is_birth_name,
        name_patterns.is_demographic_name,
    )
    column_names = table.get_columns_of_type(*NUMERIC_TYPES, *DATE_TYPES, "category", "code", "boolean")
    return [name for name in column_names if name == index_date or any(pattern(name) for pattern in patterns)]
