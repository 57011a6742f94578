"""Dates as offsets: an event from the patient's origin, a discharge from its admission, a death from the last contact.

Sampled dates then have an order that real ones have, and no real date is needed to produce them.
"""

from typing import Self

import numpy as np
import polars as pl

from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.constraints.base import Constraint, TableRows
from ehrsatz.constraints.time_axis import DAY, END, ORIGIN, TIME, list_end_columns
from ehrsatz.inference import name_patterns

_ORIGIN_YEAR = pl.from_epoch(pl.col(ORIGIN).cast(pl.Int64)).dt.year().cast(pl.Float64)
_MAX_NULL_REFERENCE_FRACTION = 0.02
_MAX_LATE_FRACTION = 0.01


class DateOffset(Constraint[TableRows], frozen=True):
    """A date, a year or an end time that is modeled as its offset from `reference`."""

    column: str
    reference: str  # `ORIGIN`, `TIME`, `END` or an earlier date column
    is_capped: bool = False  # it never comes after the end of follow-up

    @classmethod
    def discover(cls, data: TableRows) -> list[Self]:
        """Give each date the earlier column from which its offset varies least."""
        table, rows, is_calendar = data.table, data.rows, data.time_axis.is_calendar
        is_static, end_columns = data.name == data.schema.patients, _list_patient_end_columns(data)
        offsets = {name: cls(column=name, reference=END) for name in end_columns}
        if data.name in data.time_axis.tables and table.end and table.end in table.get_columns_of_type(*NUMERIC_TYPES):
            is_capped = END in rows.columns and not (rows[table.end] > rows[END]).any()
            offsets[table.end] = cls(column=table.end, reference=TIME, is_capped=is_capped)
        if is_static and ORIGIN in rows.columns:
            for name in filter(rows.columns.__contains__, table.get_columns_of_type("integer")):
                is_year = name_patterns.is_year_name(name) and name not in end_columns
                if is_year and _measure_spread(rows, pl.col(name) - _ORIGIN_YEAR) < _measure_spread(rows, pl.col(name)):
                    offsets[name] = cls(column=name, reference=ORIGIN)

        references = [TIME] if is_calendar and not is_static else [ORIGIN]
        if end_columns and is_calendar:
            references += [END, *(name for name in end_columns if name in table.get_columns_of_type(*DATE_TYPES))]
        date_columns = [
            name for name in table.get_columns_of_type(*DATE_TYPES) if name in rows.columns and name not in end_columns
        ]
        date_columns.sort(key=lambda name: (name not in (data.schema.index_date, table.end), -rows[name].count()))
        for name in date_columns:
            dated = rows.drop_nulls(name)
            max_null_count = _MAX_NULL_REFERENCE_FRACTION * len(dated)
            candidates = [references[0], *(ref for ref in references[1:] if dated[ref].null_count() <= max_null_count)]
            best = min(candidates, key=lambda ref: _measure_spread(dated, pl.col(name) - _locate(data, name, ref)))
            offsets[name] = cls(column=name, reference=best, is_capped=is_date_capped(data, name))
            references.append(name)
        return list(offsets.values())

    def encode(self, data: TableRows) -> TableRows:
        offset = (pl.col(self.column) - _locate(data, self.column, self.reference)).round(9)
        # A sole end of follow-up is null exactly when `END` is, which need not be learnt twice.
        return data.with_columns(offset.fill_null(0) if _list_patient_end_columns(data) == [self.column] else offset)

    def enforce(self, data: TableRows) -> TableRows:
        offset = pl.col(self.column)
        value = offset + _locate(data, self.column, self.reference)
        if self.is_capped and data.table.columns[self.column].type in NUMERIC_TYPES:
            value = value.clip(upper_bound=pl.col(END).fill_null(np.inf))
        elif self.is_capped:
            value = cap_date(data, value, value - offset + offset.min())
        if self.reference == END:
            value = pl.when(pl.col(END).is_not_null()).then(value)
        return data.with_columns(value.alias(self.column))


def is_date_capped(data: TableRows, name: str) -> bool:
    """Return whether a real date rarely comes after the end of follow-up or of the extract."""
    limit = _compute_limit(data, pl.lit(np.inf if data.calendar_end is None else data.calendar_end))
    return data.evaluate(pl.col(name) > limit).sum() <= _MAX_LATE_FRACTION * data.rows[name].count()


def cap_date(data: TableRows, value: pl.Expr, earliest: pl.Expr) -> pl.Expr:
    """Clip dates to the end of follow-up and of the extract. The latter never moves one before `earliest`."""
    if data.calendar_end is None:
        return value
    return value.clip(upper_bound=_compute_limit(data, pl.max_horizontal(earliest, data.calendar_end)))


def _list_patient_end_columns(data: TableRows) -> list[str]:
    return list_end_columns(data.schema, data.time_axis) if data.name == data.schema.patients else []


def _locate(data: TableRows, column_name: str, reference: str) -> pl.Expr:
    """Return `reference` in the unit of `column_name`. Where it is null, the row's time or the origin is used."""
    column, is_calendar = data.table.columns[column_name], data.time_axis.is_calendar
    if column.type in DATE_TYPES:
        fallbacks = [pl.col(ORIGIN) + pl.col(TIME)] if is_calendar and TIME in data.rows.columns else []
        absolute = pl.col(ORIGIN) + pl.col(reference) if reference in (TIME, END) else pl.col(reference)
        seconds = pl.coalesce(absolute, *fallbacks, ORIGIN)
        return (
            seconds if column.has_time_of_day else seconds // DAY * DAY
        )  # so that a timestamp's own date has offset 0
    if reference == END and is_calendar:
        return ((pl.col(END) + pl.col(ORIGIN) % DAY) / DAY).floor()
    return {ORIGIN: _ORIGIN_YEAR, END: pl.col(END), TIME: pl.col(TIME).fill_null(0)}[reference]


def _compute_limit(data: TableRows, calendar_end: pl.Expr) -> pl.Expr:
    """Return the earlier of `calendar_end` and the patient's end of follow-up, in seconds."""
    has_end = data.time_axis.is_calendar and END in data.rows.columns
    return pl.min_horizontal(*[pl.col(ORIGIN) + pl.col(END)] * has_end, calendar_end)


def _measure_spread(rows: pl.DataFrame, offset: pl.Expr) -> float:
    """Return the range from the 10th to the 90th percentile."""
    offsets = rows.select(offset).to_series().drop_nulls().to_numpy()
    return float(np.subtract(*np.quantile(offsets, [0.9, 0.1]))) if len(offsets) else 0.0
