"""Fitting the times of a table's rows within the bounds that their parents give, without reordering or merging them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from ehrsatz.cohort import PATIENT
from ehrsatz.constraints.base import TableRows
from ehrsatz.constraints.context import list_parent_links
from ehrsatz.constraints.time_axis import DAY, ORIGIN, TIME, round_values


class TimeBound(NamedTuple):
    """A limit on the time column, in its unit. It is null in the rows to which it does not apply."""

    is_upper: bool
    reference: pl.Expr  # where a time beyond the limit goes
    margin: float = 0  # from `reference` to the limit


def build_time_bounds(data: TableRows, column: str, bound: TimeBound) -> list[TimeBound]:
    """Return what a `bound` on `column` implies for the row's time. The end column holds durations here."""
    if column == data.table.end and bound.is_upper and column not in data.schema.follow_up:
        return [bound._replace(reference=bound.reference - pl.col(column).clip(0))]
    return [bound] * (column == data.table.time)


def fit_times(data: TableRows, bounds: Sequence[TimeBound], *, keeps_time_of_day: bool) -> TableRows:
    """Return `data` with `TIME` changed by a monotone, piecewise linear map for each parent that has a violation."""
    if not bounds or data.name not in data.time_axis.tables:
        return data
    origin = pl.col(ORIGIN) if data.time_axis.is_calendar else pl.lit(0.0)
    time, null = pl.col("time"), pl.lit(None, pl.Float64)
    lower, upper = ([bound for bound in bounds if bound.is_upper == is_upper] for is_upper in (False, True))
    rows = data.rows.select(
        group=pl.struct(PATIENT, *filter(None, list_parent_links(data.schema, data.name).values())).rank("dense"),
        time=round_values(pl.col(TIME) + origin, data.get_column(data.table.time or "")),
        low=pl.max_horizontal(null, *(bound.reference - bound.margin for bound in lower)),
        high=pl.min_horizontal(null, *(bound.reference + bound.margin for bound in upper)),
        low_target=pl.max_horizontal(null, *(bound.reference for bound in lower)),
        high_target=pl.min_horizontal(null, *(bound.reference for bound in upper)),
    )
    is_early, is_late = (time < pl.col("low")).fill_null(False), (time > pl.col("high")).fill_null(False)
    violating = rows.filter((is_early | is_late).any().over("group")).drop_nulls("time")
    if violating.is_empty():
        return data
    steps = violating.group_by("group", "time").agg(pl.max("low", "low_target"), pl.min("high", "high_target"))
    steps = steps.sort("group", "time").with_columns(target=_choose_targets(is_early, is_late))
    shift = (pl.col("target") - time).interpolate_by("time").forward_fill().backward_fill()
    # A step also has the lower bounds of the earlier ones, and the upper bounds of the later ones.
    low, high = pl.col("low").cum_max().forward_fill(), pl.col("high").cum_min(reverse=True).backward_fill()
    fitted = pl.max_horizontal(pl.min_horizontal((time + shift).cum_max(), high), low)
    steps = steps.select("group", "time", "low", "high", fitted=fitted.over("group"))
    fitted = pl.max_horizontal(pl.min_horizontal("fitted", "high"), "low")
    if keeps_time_of_day:
        fitted = restore_time_of_day(time, fitted, pl.col("low"), pl.col("high"))
    steps = steps.select("group", "time", fitted=fitted)
    fitted_times = rows.join(steps, on=["group", "time"], how="left", maintain_order="left")["fitted"]
    return data.with_columns((pl.lit(fitted_times) - origin).fill_null(pl.col(TIME)).alias(TIME))


def restore_time_of_day(original: pl.Expr, fitted: pl.Expr, low: pl.Expr, high: pl.Expr) -> pl.Expr:
    """Move `original` by whole days to near `fitted`, where a day or more between the bounds allows that."""
    low, high = low.fill_null(-math.inf), high.fill_null(math.inf)
    moved = original + ((fitted - original) / DAY).round() * DAY
    moved += DAY * ((moved < low).cast(pl.Int8) - (moved > high).cast(pl.Int8)).cast(pl.Float64)
    return pl.when(high - low >= DAY, moved.is_between(low, high)).then(moved).otherwise(fitted)


def _choose_targets(is_early: pl.Expr, is_late: pl.Expr) -> pl.Expr:
    """Return the new time of each step that is a knot of the map, and null for the others.

    The knots are the step farthest past each bound, and a group's first and last steps if the others leave them room.
    """
    time = pl.col("time")
    is_earliest = is_early & (time == time.min().over("group", "low_target"))
    is_latest = is_late & (time == time.max().over("group", "high_target"))
    target = pl.when(is_earliest).then("low_target").when(is_latest).then("high_target")
    is_first = (time == time.min().over("group")) & (time < target.min().over("group"))
    is_last = (time == time.max().over("group")) & (time > target.max().over("group"))
    return target.when(is_first | is_last).then(time)
