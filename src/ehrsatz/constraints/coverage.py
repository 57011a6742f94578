"""Periods that cover the rows of other tables without a key between them: enrolment, observation."""

from dataclasses import replace
from typing import Self

import polars as pl
from pydantic import BaseModel

from ehrsatz.cohort import PATIENT
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION, TableRows, Violations, get_min_surprisal
from ehrsatz.constraints.context import list_parent_links
from ehrsatz.constraints.time_axis import DAY, Frames

_MAX_PERIODS_PER_PATIENT = 5  # on average; a table with more has events of its own


class Coverage(BaseModel, frozen=True, extra="forbid"):
    """Each time in `covered_table` lies in one of the patient's periods. After decoding, the nearest is extended."""

    covered_table: str

    @classmethod
    def discover(cls, data: TableRows, tables: Frames) -> list[Self]:
        schema, table, patient_count = data.schema, data.table, data.rows[PATIENT].n_unique()
        is_linked = any(data.name in list_parent_links(schema, name) for name in tables)
        if data.name not in data.time_axis.tables or not table.end or is_linked or table.visit or table.foreign_keys:
            return []
        if len(data.rows) > _MAX_PERIODS_PER_PATIENT * patient_count or data.time_axis.visit_start is not None:
            return []
        coverages = []
        for name in (name for name in data.time_axis.tables if name != data.name and name in tables):
            if not data.rows[PATIENT].is_in(tables[name][PATIENT].implode()).any():
                continue
            coverage, time = cls(covered_table=name), schema.tables[name].time or ""
            rows = tables[name].select(PATIENT, time).gather_every(1 + len(tables[name]) // 50_000)
            is_outside = coverage._find_nearest(data, {name: rows})["is_outside"]
            if is_outside.sum() <= (1 - MIN_CONFORMING_FRACTION) * is_outside.count():
                by_chance = coverage._find_nearest(data, {name: rows.with_columns(pl.col(time).shuffle(0))})
                expected = by_chance.filter("is_outside")[PATIENT].n_unique()
                coverages += [coverage] * (expected >= max(2 * get_min_surprisal(len(tables) ** 2), data.min_support))
        return coverages

    def _find_nearest(self, data: TableRows, tables: Frames) -> pl.DataFrame:
        """Return each covered row's `time`, the `index` of its nearest period, and whether it `is_outside` that."""
        time, start, end = pl.col("time"), pl.col("start"), pl.col("end").fill_null(float("inf"))
        is_by_day = data.time_axis.is_calendar and not data.get_column(data.table.end or "").has_time_of_day
        times = pl.col(data.schema.tables[self.covered_table].time or "")
        rows = tables[self.covered_table].select(PATIENT, time=times // DAY * DAY if is_by_day else times)
        periods = data.rows.select(PATIENT, start=data.table.time, end=data.table.end).with_row_index()
        pairs = rows.with_row_index("row").join(periods, PATIENT, "left")
        pairs = pairs.with_columns(distance=pl.max_horizontal(start - time, time - end, 0)).sort(
            "row", "distance", "index"
        )
        is_outside = pl.when(time.is_not_null()).then((pl.col("distance") > 0) | start.is_null())
        return pairs.unique("row", keep="first", maintain_order=True).with_columns(is_outside=is_outside)

    def extend_periods(self, data: TableRows, tables: Frames) -> TableRows:
        if self.covered_table not in tables:
            return data
        limits = self._find_nearest(data, tables).group_by("index").agg(low=pl.min("time"), high=pl.max("time"))
        limits = data.rows.select(index=pl.row_index()).join(limits, "index", "left", maintain_order="left")
        start, end = data.table.time or "", data.table.end or ""
        return data.with_columns(
            pl.min_horizontal(start, limits["low"]).alias(start),
            pl.when(pl.col(end).is_not_null()).then(pl.max_horizontal(end, limits["high"])).alias(end),
        )

    def _describe(self, data: TableRows) -> str:
        time = replace(data, name=self.covered_table).format_name(data.schema.tables[self.covered_table].time or "")
        start, end = (data.format_name(name or "") for name in (data.table.time, data.table.end))
        return f"{time} is within some {start} to {end}"

    def find_violations(self, data: TableRows, tables: Frames) -> Violations:
        """The result has an element for each row of `covered_table`."""
        return {self._describe(data): self._find_nearest(data, tables)["is_outside"]}
