"""Tables in which every visit has a row, as every admission has a diagnosis."""

from typing import Self

import polars as pl
from pydantic import BaseModel

from ehrsatz.cohort import PATIENT
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION, TableRows, Violations
from ehrsatz.constraints.time_axis import TIME, Frames

_MIN_VISIT_COUNT = 100


class RequiredRows(BaseModel, frozen=True, extra="forbid"):
    """A constraint on the visit table: each of its rows has at least one in `table`."""

    table: str

    @classmethod
    def discover(cls, data: TableRows, tables: Frames) -> list[Self]:
        if data.name != data.schema.visits or len(data.rows) < _MIN_VISIT_COUNT:
            return []
        candidates = [cls(table=name) for name in tables if name != data.name and data.schema.tables[name].visit]
        max_count = (1 - MIN_CONFORMING_FRACTION) * len(data.rows)
        return [item for item in candidates if item._find_empty_visits(data, tables).sum() <= max_count]

    def _find_empty_visits(self, data: TableRows, tables: Frames) -> pl.Series:
        keys = [PATIENT, data.table.visit or ""]
        used = tables[self.table].select(PATIENT, pl.col(data.schema.tables[self.table].visit or "").alias(keys[1]))
        used = used.unique().with_columns(__is_used=True)
        return data.rows.select(keys).join(used, on=keys, how="left", maintain_order="left")["__is_used"].is_null()

    def find_violations(self, data: TableRows, tables: Frames) -> Violations:
        statement = f"count({self.table}) >= 1 in each {data.format_name(data.table.visit or '')}"
        return {statement: self._find_empty_visits(data, tables)}


def fill_empty_visits(
    rows: pl.DataFrame, visit_indices: pl.Series, visits: pl.DataFrame, min_count: int
) -> tuple[pl.DataFrame, pl.Series]:
    """Give each of the sampled `visits` without rows those of its patient's nearest visit, shifted to its own time.

    A visit with fewer than `min_count` rows counts as empty, and loses them. Return the rows, in order of time,
    and the index of each one's visit.
    """
    index = pl.col("__visit_index")
    rows = rows.with_columns(__visit_index=visit_indices).filter(index.is_null() | (pl.len().over(index) >= min_count))
    visits = visits.select(PATIENT, TIME, __target=pl.int_range(pl.len()).cast(visit_indices.dtype))
    is_used = pl.col("__target").is_in(rows["__visit_index"].implode())
    donors = visits.with_columns(
        pl.when(is_used).then(source).forward_fill().backward_fill().over(PATIENT).alias(name)
        for name, source in (("__visit_index", "__target"), ("__start", TIME))
    ).filter(~is_used)
    donors = donors.select("__visit_index", "__target", __shift=(pl.col(TIME) - pl.col("__start")).fill_null(0))
    copies = rows.join(donors, on="__visit_index", maintain_order="left_right")
    if not copies.is_empty():
        copies = copies.with_columns(pl.col(TIME) + pl.col("__shift"), __visit_index="__target")
        rows = pl.concat([rows, copies.select(rows.columns)]).sort(PATIENT, TIME, maintain_order=True)
    return rows.drop("__visit_index"), rows["__visit_index"]
