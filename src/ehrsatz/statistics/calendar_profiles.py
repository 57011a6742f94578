"""Estimating where origins, steps and other date columns fall on the calendar."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ehrsatz.arrays import Array, Records, RecordSpec
from ehrsatz.arrays.calendar import DAY, Calendar, CalendarProfile, get_months, get_weekdays
from ehrsatz.arrays.operations import find_run_starts, iterate_groups
from ehrsatz.cohort import PATIENT
from ehrsatz.constraints import TableRows
from ehrsatz.constraints.calendar_times import find_anchors
from ehrsatz.statistics.binning import fit_bins

_MIN_Z_SCORE = 4  # of a class of times, for a pattern to be kept
_MAX_PREVIOUS_TYPES, _MIN_STEPS_PER_TYPE = 24, 200
_MAX_ROW_COUNT = 200_000


def estimate_calendar(layout: RecordSpec, records: Records, min_patients: int) -> Calendar | None:
    """Return the calendar of a shard's patients, or None if they have no dates."""
    if layout.origin_feature is None:
        return None
    origins = _estimate_profile(records.origin, np.arange(len(records)), min_patients)
    if not layout.has_calendar_steps:
        return Calendar(origins=origins, steps=CalendarProfile())
    patients, times = records.patient_index[:_MAX_ROW_COUNT], records.time[:_MAX_ROW_COUNT]
    starts = np.flatnonzero(find_run_starts(patients, times) & ~np.isnan(times) & (times != 0))
    seconds, patients = records.origin[patients[starts]] + times[starts], patients[starts]
    steps = _estimate_profile(seconds, patients, min_patients)

    follows_step = (records.patient_index[starts - 1] == patients) & ~np.isnan(records.time[starts - 1]) & (starts > 0)
    groups = list(iterate_groups(np.where(follows_step & bool(steps.times), records.event_type[starts - 1], -1)))
    times_after = {
        event_type: bins
        for event_type, indices in sorted(groups, key=lambda group: -len(group[1]))[:_MAX_PREVIOUS_TYPES]
        if len(indices) >= _MIN_STEPS_PER_TYPE and len(np.unique(patients[indices])) >= 4 * min_patients
        if (bins := fit_bins(seconds[indices] % DAY, patients[indices], min_patients))
    }
    return Calendar(origins=origins, steps=steps, times_after=times_after)


def _estimate_profile(seconds: Array, patients: Array, min_patients: int) -> CalendarProfile:
    days, times = np.divmod(seconds, DAY)
    uniform_days = np.random.default_rng(0).integers(0, 28 * 365 + 7, len(days))
    weekdays, months = (
        _estimate_weights(get_classes(days), get_classes(uniform_days), class_count, patients, min_patients)
        for get_classes, class_count in ((get_weekdays, 7), (get_months, 12))
    )
    bins = fit_bins(times, patients, min_patients) if times.any() else None
    return CalendarProfile(times=bins, weekdays=weekdays, months=months)


def estimate_column_profiles(data: TableRows, names: list[str]) -> Iterator[tuple[str, CalendarProfile]]:
    """Yield the profile of each real date column whose pattern does not follow from an earlier date and an offset.

    Args:
        names: The date columns that are off the time axis, in the order of decoding.
    """
    data = data.with_rows(data.rows.head(_MAX_ROW_COUNT))
    for index, name in enumerate(names):
        rows = pl.DataFrame([data.rows[PATIENT], data.rows[name], find_anchors(data, name, names[:index])])
        patients, seconds, anchors = (column.to_numpy() for column in rows.drop_nulls().filter(pl.nth(1) != pl.nth(2)))
        if data.get_column(name).resolution in ("year", "month") or len(np.unique(patients)) < data.min_support:
            continue
        expected = anchors + np.random.default_rng(0).permutation(seconds - anchors)
        has_times = data.get_column(name).has_time_of_day and _differs(
            _classify_times(seconds), _classify_times(expected), patients
        )
        weekdays = _estimate_weights(
            get_weekdays(seconds // DAY), get_weekdays(expected // DAY), 7, patients, data.min_support
        )
        times = fit_bins(seconds % DAY, patients, data.min_support) if has_times else None
        if times or weekdays:
            yield name, CalendarProfile(times=times, weekdays=weekdays)


def _classify_times(seconds: Array) -> Array:
    """Return each time's three-hour period, with separate classes for whole quarters of an hour."""
    classes: Array = (seconds % DAY // 10_800 * 2 + (seconds % 900 == 0)).astype(np.int64)
    return classes


def _differs(classes: Array, expected_classes: Array, patients: Array) -> bool:
    """Return whether some class is more frequent in one array than in the other, in a test paired by patient."""
    class_count = 1 + int(max(classes.max(initial=0), expected_classes.max(initial=0)))
    cells, cell_count = patients.astype(np.int64) * class_count, (int(patients.max(initial=0)) + 1) * class_count
    differences = np.subtract(*(np.bincount(cells + ids, minlength=cell_count) for ids in (classes, expected_classes)))
    differences = differences.reshape(-1, class_count)
    # Capping a patient's weight keeps a few long records from hiding a pattern.
    weighted = differences / np.sqrt(np.bincount(patients, minlength=len(differences)).clip(1))[:, None]
    return bool((weighted.sum(0) ** 2 > _MIN_Z_SCORE**2 * (weighted**2).sum(0)).any())


def _estimate_weights(
    classes: Array, expected_classes: Array, class_count: int, patients: Array, min_patients: int
) -> list[float]:
    """Return each class's relative frequency, or nothing if it is as expected. Rare classes share one value."""
    if not _differs(classes, expected_classes, patients):
        return []
    patient_counts = np.bincount(
        np.unique(patients.astype(np.int64) * class_count + classes) % class_count, minlength=class_count
    )
    row_counts, is_rare = np.bincount(classes, minlength=class_count).astype(float), patient_counts < min_patients
    has_rare_support = len(np.unique(patients[is_rare[classes]])) >= min_patients
    row_counts[is_rare] = row_counts[is_rare].mean() if has_rare_support else 0
    return [float(f"{count / row_counts.mean():.2g}") for count in row_counts] if row_counts.any() else []
