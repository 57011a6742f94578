"""Dates that are modeled as offsets and have a calendar of their own, such as discharges on weekday afternoons.

The sampled values are mapped to the real times of day and weekdays by rank, which moves each as little as possible, and
not at all if the model already has the pattern.
"""

from collections.abc import Callable

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.arrays.calendar import DAY, CalendarProfile
from ehrsatz.constraints.base import TableRows
from ehrsatz.constraints.time_axis import ORIGIN, TIME

_PRIOR_ROW_COUNT = 30  # with fewer rows, the sampled values are taken as uniform rather than ranked
_SHIFTS, _SHIFT_SAMPLE_SIZE = np.linspace(-0.5, 0.5, 101), 2000


def find_anchors(data: TableRows, name: str, earlier_names: list[str]) -> pl.Series:
    """Return, for each value of column `name`, the nearest of the row's time and its earlier dates."""
    has_time = data.time_axis.is_calendar and TIME in data.rows.columns
    row_time = pl.col(ORIGIN) + (pl.col(TIME).fill_null(0) if has_time else 0)
    anchor = row_time if data.get_column(name).has_time_of_day else row_time // DAY * DAY
    anchors = data.evaluate(anchor)
    for other in (data.rows[other_name] for other_name in earlier_names):
        anchors = other.zip_with(
            ((other - data.rows[name]).abs() < (anchors - data.rows[name]).abs()).fill_null(False), anchors
        )
    return anchors.alias("__anchor")


def align_durations(data: TableRows, profile: CalendarProfile) -> pl.Series:
    """Return the table's end column, which holds durations, such that the ends have the distribution of `profile`."""
    name = data.table.end or ""
    starts = find_anchors(data, name, [])
    return (align_to_calendar(starts + data.rows[name], starts, profile) - starts).alias(name)


def align_to_calendar(values: pl.Series, anchors: pl.Series, profile: CalendarProfile) -> pl.Series:
    """Return `values`, in seconds, with the distribution of `profile`. None reaches its anchor, or leaves it."""
    indices = (values != anchors).arg_true()
    seconds, anchor_seconds = values.gather(indices).to_numpy(), anchors.gather(indices).to_numpy()
    signs, jitter = np.sign(seconds - anchor_seconds), np.random.default_rng(len(indices)).random(len(indices))
    if profile.times and len(indices):
        aligned = _match_phases((seconds + jitter) / DAY, lambda ranks: profile.compute_time_quantiles(ranks) / DAY)
        seconds = _keep_side((aligned * DAY).round(), anchor_seconds, signs, DAY)
    if profile.weekdays and len(indices):
        cumulative = np.cumsum(profile.weekdays)[:-1] / sum(profile.weekdays)
        weeks = _match_phases(
            (seconds // DAY + jitter) / 7,
            lambda ranks: ranks // 1 + (np.searchsorted(cumulative, ranks % 1, "right") + 0.5) / 7,
        )
        aligned = np.floor(weeks * 7) * DAY + seconds % DAY
        seconds = np.where(np.sign(aligned - anchor_seconds) == signs, aligned, seconds)
    return values.clone().scatter(indices, seconds)


def _keep_side(seconds: Array, anchors: Array, signs: Array, period: float) -> Array:
    """Move each time that has crossed its anchor back by one `period`."""
    return np.where(np.sign(seconds - anchors) == signs, seconds, seconds + signs * period)


def _match_phases(values: Array, compute_quantiles: Callable[[Array], Array]) -> Array:
    """Transport `values`, which are in periods, to a periodic distribution, with a mean displacement near 0."""
    periods, phases = np.divmod(values, 1)
    ranks = (np.argsort(np.argsort(phases)) + 0.5 + _PRIOR_ROW_COUNT * phases) / (len(values) + _PRIOR_ROW_COUNT)
    sample = slice(_SHIFT_SAMPLE_SIZE)
    displacements = (compute_quantiles(ranks[sample] + _SHIFTS[:, None]) - phases[sample]) ** 2
    aligned: Array = periods + compute_quantiles(ranks + _SHIFTS[displacements.mean(1).argmin()])
    return aligned
