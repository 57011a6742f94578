"""Rows that have a start and an end, such as stays. They overlap only where the model says that they do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from ehrsatz.cohort import PATIENT, Schema
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION, Invariant, TableRows, Violations
from ehrsatz.constraints.orders import Order, align_bound
from ehrsatz.constraints.terms import list_class_columns
from ehrsatz.constraints.time_axis import DAY, ORIGIN, TIME, TimeAxis
from ehrsatz.constraints.time_bounds import TimeBound

INTERVAL_RELATION = "__fit"  # whether a row ends "before", "at" or "after" the start of its table's next row
_MAX_OVERLAP_FRACTION = 0.02
_MIN_GAP_COUNT = 50
_MAX_SCOPE_COUNT, _MAX_SHARE_COUNT = 3, 20


class IntervalRelation(Invariant, frozen=True):
    """The rows of a table follow one another, so each row's relation to the next is modeled."""

    default: Literal["at", "before"]  # for a last row, and for rows that meet exactly
    comparison: Literal["=", ">="] | None = None  # of a row's start with the previous end, if real rows all obey one
    min_gap: float = 0  # between rows that meet: one unit of time, if an end is inclusive
    scope: str | None = None  # a class, such as the drug, if only rows of the same class follow one another
    has_open_end: bool = False  # the end is null in each patient's last row, and in no other
    is_closed_before_last: bool = False  # only a patient's last row may have a null end
    # Means of equal shares of the patients' first gap to a next row, if that varies much less than a duration does.
    typical_gaps: list[float] = []

    @classmethod
    def discover(cls, data: TableRows) -> list[Self]:
        """Apply to the visits, and to any table whose rows rarely overlap. Others, such as drugs, are concurrent."""
        if not has_intervals(data):
            return []
        for scope in [None, *dict.fromkeys(filter(None, [data.table.kind, *list_class_columns(data)]))][
            : 1 + _MAX_SCOPE_COUNT
        ]:
            gaps = cls(default="before", scope=scope)._compute_gaps(data)
            is_sequential = (gaps < 0).sum() <= _MAX_OVERLAP_FRACTION * gaps.count()
            if data.name == data.schema.visits or (is_sequential and (not scope or gaps.count() >= _MIN_GAP_COUNT)):
                break
        else:
            return []
        min_count = max(MIN_CONFORMING_FRACTION * gaps.count(), _MIN_GAP_COUNT)
        unit = get_time_unit(data)
        min_gap = unit * ((gaps >= unit).sum() >= min_count)
        gaps -= min_gap
        comparison = "=" if (gaps == 0).sum() >= min_count else ">=" if (gaps >= 0).sum() >= min_count else None
        default = "at" if 2 * (gaps == 0).sum() > gaps.count() else "before"  # else they meet by chance
        relation = cls.model_validate(
            {"default": default, "comparison": comparison, "min_gap": min_gap, "scope": scope}
        )
        if comparison:
            relation = relation.model_copy(update=relation._describe_ends(data, gaps))
        return [] if relation._describe(data) in data.schema.unenforced else [relation]

    def _describe_ends(self, data: TableRows, gaps: pl.Series) -> dict[str, Any]:
        """Return the fields that say which rows have no end, and how far the others end from the next row."""
        is_last, is_open = data.evaluate(self._is_last(TIME)), data.rows[data.table.end or ""].is_null()
        max_errors = (1 - MIN_CONFORMING_FRACTION) * len(is_open)
        has_open_end = (is_last != is_open).sum() <= max_errors
        is_closed = (is_open & ~is_last).sum() <= (1 - MIN_CONFORMING_FRACTION) * int((~is_last).sum())
        is_closed &= int(is_open.sum()) >= _MIN_GAP_COUNT / 2 and not has_open_end
        durations = data.evaluate(compute_real_end(data.name, data.schema, data.time_axis) - pl.col(TIME))
        rows = data.rows.select(PATIENT, gap=gaps).filter(pl.col("gap") > 0)
        first_gaps, unit = rows.unique(PATIENT, keep="first")["gap"].sort().to_numpy(), get_time_unit(data)
        share_count = min(len(first_gaps) // (2 * max(data.min_support, 1)), _MAX_SHARE_COUNT)
        typical_gaps = []
        # A timestamp keeps its sampled time of day.
        if (
            share_count > 1
            and unit in (1, DAY)
            and np.std(rows["gap"].to_numpy()) < np.nanstd(durations.to_numpy()) / 2
        ):
            shares = np.array_split(first_gaps, share_count)
            typical_gaps = [float(round(share.mean() / unit) * unit) for share in shares]
        return {"has_open_end": has_open_end, "is_closed_before_last": is_closed, "typical_gaps": typical_gaps}

    def _get_latest_end(self, start: str, order_by: list[str]) -> pl.Expr:
        """Return the end at which a row meets the next one, in the unit of column `start`."""
        return pl.col(start).shift(-1).over(PATIENT, *filter(None, [self.scope]), order_by=order_by) - self.min_gap

    def _is_last(self, start: str) -> pl.Expr:
        return self._get_latest_end(start, [start]).is_null()

    def _compute_gaps(self, data: TableRows) -> pl.Series:
        end = compute_real_end(data.name, data.schema, data.time_axis)
        return data.evaluate((self._get_latest_end(TIME, [TIME]) - end).round(9))

    def encode(self, data: TableRows) -> TableRows:
        gaps = self._compute_gaps(data)
        relation = pl.when(gaps > 0).then(pl.lit("before")).when(gaps < 0).then(pl.lit("after"))
        return data.with_columns(relation.otherwise(pl.lit(self.default)).alias(INTERVAL_RELATION))

    def enforce(self, data: TableRows) -> TableRows:
        """Shorten or extend each duration to agree with its relation. The end column holds durations here."""
        if INTERVAL_RELATION not in data.rows.columns or not data.table.end:
            return data
        available, duration = (self._get_latest_end(TIME, [TIME]) - pl.col(TIME)).round(9), pl.col(data.table.end or "")
        relation = pl.col(INTERVAL_RELATION)
        must_end_at_next_start = (relation == "at") | ((relation == "before") & (duration > available))
        must_end_at_next_start &= available.is_not_null() & duration.is_not_null()
        # A row with a positive duration cannot start with the next one and not overlap it.
        has_no_room = (available < 0) | ((available == 0) & (duration > 0) & (not self.min_gap))
        rows = data.rows.filter(~(must_end_at_next_start & has_no_room).fill_null(False))
        resolved = pl.when(must_end_at_next_start).then(available).otherwise(duration)
        if self.typical_gaps:  # the next start says more about a row's end than its sampled duration does
            ranks = np.random.default_rng(len(rows)).random(len(rows)) * len(self.typical_gaps) - 0.5
            unit = get_time_unit(data)
            gaps = pl.Series(np.interp(ranks, range(len(self.typical_gaps)), self.typical_gaps) // unit * unit)
            is_followed = (relation == "before") & (available > gaps) & duration.is_not_null()
            resolved = pl.when(is_followed).then(available - gaps).otherwise(resolved)
        if self.has_open_end or self.is_closed_before_last:  # now, so that the null patterns follow
            resolved = pl.when(available.is_not_null() | (not self.has_open_end)).then(resolved.fill_null(available))
        return replace(data, rows=rows.with_columns(resolved.alias(data.table.end or "")))

    def list_time_bounds(self, data: TableRows, orders: Sequence[Order]) -> list[TimeBound]:
        """Return the bounds on a row's start that follow from the lower bounds of the previous row's end."""
        end, keys = data.table.end or "", [PATIENT, *filter(None, [self.scope])]
        names = [name for order in orders if order.column == end and self.comparison for name in order.lower]
        bounds = (align_bound(data, name, end, is_upper=False) for name in names if name in data.context_columns)
        return [
            TimeBound(
                False, pl.when(pl.col(end).is_not_null()).then(bound + self.min_gap).shift().over(keys, order_by=TIME)
            )
            for bound in bounds
        ]

    def clip_ends(self, data: TableRows) -> TableRows:
        """End each decoded row by the next one's start, which other constraints may have moved."""
        start, end = data.table.time or "", data.table.end or ""
        if not end:  # a model of format 1 has a relation for every table
            return data
        next_start = self._get_latest_end(start, [start, end]).clip(lower_bound=pl.col(start))
        relation = pl.col(INTERVAL_RELATION) if INTERVAL_RELATION in data.rows.columns else pl.lit("after")
        must_meet, must_precede = (
            (relation == "at") | (self.comparison == "="),
            (relation != "after") | bool(self.comparison),
        )
        is_wrong = (must_meet & (pl.col(end) < next_start)) | (must_precede & (pl.col(end) > next_start))
        if self.is_closed_before_last:
            is_wrong |= pl.col(end).is_null()
        if self.has_open_end:
            is_wrong |= pl.col(end).is_null() | self._is_last(start)
            next_start = pl.when(~self._is_last(start)).then(self._get_latest_end(start, [start]))
        return data.with_columns(pl.when(is_wrong).then(next_start).otherwise(end).alias(end))

    def find_violations(self, data: TableRows) -> Violations:
        if not self.comparison:
            return {}
        start, end = data.table.time or "", data.table.end or ""
        gap = (self._get_latest_end(start, [start, end]) - pl.col(end)).round(9)
        violations = {self._describe(data): data.evaluate(gap != 0 if self.comparison == "=" else gap < 0)}
        if self.has_open_end:
            statement = f"{data.format_name(end)} is missing exactly in the last row"
            violations[statement] = data.evaluate(self._is_last(start) != pl.col(end).is_null())
        if self.is_closed_before_last:
            statement = f"{data.format_name(end)} is missing only in the last row"
            violations[statement] = data.evaluate(pl.when(~self._is_last(start)).then(pl.col(end).is_null()))
        return violations

    def _describe(self, data: TableRows) -> str:
        start, end = (data.format_name(name or "") for name in (data.table.time, data.table.end))
        previous = f"previous({end}{f' by {data.format_name(self.scope)}' if self.scope else ''})"
        if self.min_gap and self.comparison == "=":
            unit = {DAY: " day", 60: " minute"}.get(int(self.min_gap), "")
            return f"{start} = {previous} + 1{unit}"
        return f"{start} {'>' if self.min_gap else self.comparison} {previous}"


def has_intervals(data: TableRows) -> bool:
    """Return whether the rows have a start on the axis, and an end of the same resolution."""
    arguments = data.name, data.schema, data.time_axis
    return bool(get_end_column(*arguments)) and not _ends_on_date(*arguments)


def get_time_unit(data: TableRows) -> float:
    """Return the step of the time column, by which an inclusive end precedes the next start, or 0 if it has none."""
    start = data.get_column(data.table.time or "")
    return {"day": DAY, "minute": 60}.get(start.resolution, 0) if start.type in DATE_TYPES else start.type == "integer"


def get_end_column(table_name: str, schema: Schema, axis: TimeAxis) -> str | None:
    """Return the column with a row's end, if its start is on the axis."""
    table = schema.tables[table_name]
    return table.end if table_name in axis.tables and table.end not in schema.follow_up else None


def compute_real_end(table_name: str, schema: Schema, axis: TimeAxis) -> pl.Expr:
    """Return a row's end on the axis, from an absolute end column. A date lasts to its last second."""
    end = pl.col(schema.tables[table_name].end or "")
    return end - pl.col(ORIGIN) + (DAY - 1) * _ends_on_date(table_name, schema, axis) if axis.is_calendar else end


def compute_sampled_end(table_name: str, schema: Schema, axis: TimeAxis) -> pl.Expr:
    """Return a row's end on the axis, from an end column that holds durations."""
    end = pl.col(TIME) + pl.col(schema.tables[table_name].end or "")
    return end + DAY - 1 - (pl.col(TIME) + pl.col(ORIGIN)) % DAY if _ends_on_date(table_name, schema, axis) else end


def _ends_on_date(table_name: str, schema: Schema, axis: TimeAxis) -> bool:
    """Return whether the end is a date while the start has a time of day."""
    table = schema.tables[table_name]
    return (
        axis.is_calendar
        and table.columns[table.time or ""].has_time_of_day
        and not table.columns[table.end or ""].has_time_of_day
    )
