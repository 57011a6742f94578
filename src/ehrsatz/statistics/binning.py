"""Bins that enough patients share, with round edges and no patient's extreme."""

import math
from itertools import pairwise

import numpy as np

from ehrsatz.arrays import Array, Bins
from ehrsatz.arrays.operations import compute_offsets, find_round_number, find_run_starts
from ehrsatz.statistics.outlying_codes import find_outlying_codes

MAX_BINS = 64
MAX_DISCRETE_VALUES = 20  # up to here a column is a scale or a set of labels, and no value between its own is sampled

Interval = tuple[float, float, float]  # lower bound and upper bound in grid steps, and row count


def fit_bins(values: Array, patients: Array, min_patients: int, max_bins: int = MAX_BINS) -> Bins | None:
    """Bin `values`, of which `patients` gives the owners. Return None if too few patients have a finite value."""
    is_finite = np.isfinite(values)
    values, patients = values[is_finite], patients[is_finite]
    if len(np.unique(patients)) < min_patients:
        return None
    step = _find_grid_step(values)
    histogram = _Histogram(steps := np.round(values / step), patients, min_patients)
    bins = _bin_around_codes(histogram, steps, patients, step, max_bins) or _bin_values(
        histogram, steps, patients, max_bins
    )
    low, high, row_counts = zip(*(interval for intervals in bins for interval in intervals), strict=True)
    weight = [float(f"{row_count / len(values):.3g}") for row_count in row_counts]
    return Bins(step=step, interval_counts=list(map(len, bins)), low=list(low), high=list(high), weight=weight)


def fit_row_count_bins(row_counts: Array, min_patients: int) -> Bins:
    """Bin each patient's row count.

    A few long records hold many of a table's rows, so the last bin extends far enough to keep its mean. It excludes
    the three longest records.
    """
    bins = fit_bins(row_counts.astype(float), np.arange(len(row_counts)), min_patients)
    assert bins is not None
    low, high, limit = bins.lower_bounds[-1], bins.upper_bounds[-1], np.sort(row_counts)[max(-4, -len(row_counts))]
    target = min(2 * row_counts[row_counts >= low].clip(max=2 * limit).mean() - low, limit) / bins.step
    if target * bins.step <= high:
        return bins
    last_start = len(bins.low) - bins.interval_counts[-1]
    return Bins(
        step=bins.step,
        interval_counts=[*bins.interval_counts[:-1], 1],
        low=[*bins.low[:last_start], min(bins.low[last_start:])],
        high=[
            *bins.high[:last_start],
            find_round_number(max(0.85 * target, high / bins.step), target, near=target) // 1,
        ],
        weight=[*bins.weight[:last_start], sum(bins.weight[last_start:])],
    )


def find_frequent_values(values: Array, patients: Array, min_patients: int) -> Array:
    """Return the exact values that enough patients have, in ascending order."""
    histogram = _Histogram(values, patients, min_patients)
    frequent_values: Array = histogram.values[histogram.is_frequent]
    return frequent_values


def _bin_values(histogram: _Histogram, values: Array, patients: Array, max_bins: int) -> list[list[Interval]]:
    if histogram.is_discrete:
        return _bin_by_nearest_frequent(histogram)
    bins = []
    for cluster in _split_at_gap(histogram, values, patients):
        limits = cluster.find_safe_range()
        edges = _merge_sparse_bins(cluster, _propose_edges(cluster, *limits, max_bins))
        bins += [_split_bin(cluster, start, stop, limits) for start, stop in pairwise(edges)]
    return bins


def _bin_around_codes(
    histogram: _Histogram, values: Array, patients: Array, step: float, max_bins: int
) -> list[list[Interval]] | None:
    """Bin the values without their outlying codes, and give each frequent code a bin. Return None if there are none.

    A rare code counts towards the nearest frequent one on its side of the bulk, and is otherwise left out.
    """
    if (
        histogram.is_discrete
        or not (is_code := find_outlying_codes(histogram.values, histogram.row_counts, step)).any()
    ):
        return None
    is_bulk = ~np.isin(values, histogram.values[is_code])
    bulk = _Histogram(values[is_bulk], patients[is_bulk], histogram.min_patients)
    has_bulk = bulk.patient_count >= histogram.min_patients
    bins = _bin_values(bulk, values[is_bulk], patients[is_bulk], max_bins) if has_bulk else []
    median = np.median(values[is_bulk])
    for is_side in (histogram.values < median, histogram.values > median):
        is_side_code = np.isin(values, histogram.values[is_code & is_side])
        if (is_code & is_side & histogram.is_frequent).any():
            bins += _bin_by_nearest_frequent(
                _Histogram(values[is_side_code], patients[is_side_code], histogram.min_patients)
            )
    bins.sort(key=min)
    is_ordered = all(max(high for _, high, _ in left) < min(right)[0] for left, right in pairwise(bins))
    return bins if is_ordered else None


def _find_grid_step(values: Array) -> float:
    """Return the coarsest step of which nearly all values are multiples, such as 0.1, 5, or a day in seconds."""
    distinct, row_counts = np.unique(values, return_counts=True)
    magnitude = np.quantile(np.abs(values), 0.9) or np.abs(distinct).max() or 1.0
    max_decimals = 12 - math.ceil(math.log10(magnitude))  # beyond this, floats cannot count steps exactly
    for decimals in range(min(0, max_decimals), max_decimals + 1):
        scaled = distinct * 10.0**decimals
        is_integer = (np.abs(scaled - np.round(scaled)) <= 1e-14 * np.abs(scaled) + 1e-9) & (np.abs(scaled) < 2**53)
        is_integer &= (np.round(scaled) != 0) | (distinct == 0)
        if row_counts[is_integer].sum() >= 0.97 * len(values):
            return float(max(1, np.gcd.reduce(np.round(scaled[is_integer]).astype(np.int64))) * 10.0**-decimals)
    return 10.0**-max_decimals


class _Histogram:
    """The distinct values in ascending order, with their row counts and their patients."""

    def __init__(self, values: Array, patients: Array, min_patients: int) -> None:
        order = np.lexsort((patients, values))
        values, patients = values[order], patients[order]
        is_new_pair = find_run_starts(values, patients)
        self.min_patients = min_patients
        self.values, self.row_counts = np.unique(values, return_counts=True)
        self._pair_values, self._pair_patients = values[is_new_pair], patients[is_new_pair]
        patient_counts = np.diff(np.append(np.flatnonzero(find_run_starts(self._pair_values)), len(self._pair_values)))
        self.is_frequent = patient_counts >= min_patients
        self._is_pair_frequent = np.repeat(self.is_frequent, patient_counts)
        self.patient_count = len(np.unique(self._pair_patients))

    @property
    def is_discrete(self) -> bool:
        """Return whether the values are a scale or a set of labels, between which nothing is sampled."""
        has_frequent_majority = self.row_counts[self.is_frequent].sum() >= self.row_counts.sum() / 2
        return bool(len(self.values) <= MAX_DISCRETE_VALUES and has_frequent_majority)

    def meets_min_patients(self, start: float, stop: float, *, rare_only: bool = False) -> bool:
        """Return whether enough patients have a value in [`start`, `stop`)."""
        pairs = slice(*np.searchsorted(self._pair_values, [start, stop]))
        patients = (
            self._pair_patients[pairs][~self._is_pair_frequent[pairs]] if rare_only else self._pair_patients[pairs]
        )
        return any(len(np.unique(part)) >= self.min_patients for part in (patients[: 50 * self.min_patients], patients))

    def find_safe_range(self) -> tuple[float, float]:
        """Return round limits that `min_patients` patients reach or pass; in a very small group, a third of them."""
        min_rank = max(1, min(self.min_patients, self.patient_count // 3))
        max_rank = max(min_rank, min(min_rank + min_rank // 2, (self.patient_count + 1) // 2))
        limits = []
        for direction in (1, -1):
            values, patients = self._pair_values[::direction], self._pair_patients[::direction]
            extremes = values[np.sort(np.unique(patients, return_index=True)[1])]  # each patient's, outermost first
            outer, inner = extremes[min_rank - 1], extremes[max_rank - 1]
            is_frequent = self.is_frequent[np.searchsorted(self.values, outer)]
            limits.append(
                float(outer) if is_frequent else find_round_number(min(outer, inner), max(outer, inner), near=outer)
            )
        return min(limits), max(limits)


def _split_at_gap(histogram: _Histogram, values: Array, patients: Array) -> list[_Histogram]:
    """Split at a wide gap, as between true ages and those shifted by centuries, so that nothing is sampled in it."""
    lower_limit, upper_limit = histogram.find_safe_range()
    gaps = np.diff(histogram.values.clip(lower_limit, upper_limit), append=upper_limit)
    edge = histogram.values[gaps.argmax()] + 1
    is_wide = gaps.max() > max((upper_limit - lower_limit) / 2, 2)
    if is_wide and histogram.meets_min_patients(-np.inf, edge) and histogram.meets_min_patients(edge, np.inf):
        return [
            _Histogram(values[mask], patients[mask], histogram.min_patients) for mask in (values < edge, values >= edge)
        ]
    return [histogram]


def _bin_by_nearest_frequent(histogram: _Histogram) -> list[list[Interval]]:
    values = histogram.values[histogram.is_frequent]
    row_counts = np.bincount(np.searchsorted((values[1:] + values[:-1]) / 2, histogram.values), histogram.row_counts)
    return [[(value, value, row_count)] for value, row_count in zip(values, row_counts, strict=True)]


def _propose_edges(histogram: _Histogram, lower_limit: float, upper_limit: float, max_bins: int) -> list[float]:
    """Return round quantiles, denser in the tails and in sparse ranges, with a bin for each dominant value."""
    values, row_counts, total = histogram.values, histogram.row_counts, histogram.row_counts.sum()
    quantiles = (compute_offsets(row_counts)[:-1] + row_counts / 2) / total
    initial_bin_count = int(np.clip(2.2 * (total * histogram.patient_count) ** 0.21, 4, max_bins))
    # A spike at a limit has a cause, such as a limit of detection or a sensor that reads zero.
    neighbor_counts = np.where(values == lower_limit, np.roll(row_counts, -1), np.roll(row_counts, 1))
    is_spike = np.isin(values, [lower_limit, upper_limit]) & (row_counts > 3 * neighbor_counts)
    linear_positions = (values.clip(lower_limit, upper_limit) - lower_limit) / (upper_limit + 1 - lower_limit)
    positions = 0.8 * np.arccos(1 - 2 * quantiles) / np.pi + 0.2 * linear_positions
    for bin_count in range(initial_bin_count, 0, -1):
        is_dominant = histogram.is_frequent & (is_spike | (row_counts >= total / bin_count))
        starts = np.flatnonzero(
            find_run_starts(np.floor(positions * bin_count)) | is_dominant | np.roll(is_dominant, 1)
        )
        if len(starts) <= max_bins:
            break
    edges = set()
    for previous_start, start, next_start in zip(starts, starts[1:], [*starts[2:], len(values)], strict=False):
        if is_dominant[start] or is_dominant[start - 1]:
            edges.add(values[start] if is_dominant[start] else values[start - 1] + 1)
        else:
            low, high = values[start - 1 - (start - previous_start) // 3] + 1, values[start + (next_start - start) // 3]
            edges.add(find_round_number(low, high, near=values[start]))
    return [lower_limit, *sorted(edge for edge in edges if lower_limit < edge <= upper_limit), upper_limit + 1]


def _merge_sparse_bins(histogram: _Histogram, edges: list[float]) -> list[float]:
    merged = [edges[0]]
    for edge in edges[1:-1]:
        if histogram.meets_min_patients(merged[-1], edge) and histogram.meets_min_patients(edge, edges[-1]):
            merged.append(edge)
    return [*merged, edges[-1]]


def _split_bin(histogram: _Histogram, start: float, stop: float, limits: tuple[float, float]) -> list[Interval]:
    """Return one bin's frequent values, and a range for the rest. Values beyond `limits` count towards the end bins."""
    lower_limit, upper_limit = limits
    bounds = [-np.inf if start == lower_limit else start, np.inf if stop > upper_limit else stop]
    indices = slice(*np.searchsorted(histogram.values, bounds))
    values, row_counts = histogram.values[indices], histogram.row_counts[indices]
    is_inside = (values >= start) & (values < stop)
    is_frequent = histogram.is_frequent[indices] & is_inside
    points = [
        (value, value, float(rows)) for value, rows in zip(values[is_frequent], row_counts[is_frequent], strict=True)
    ]
    total, rare_total = float(row_counts.sum()), float(row_counts[~is_frequent].sum())

    def build_range(covered: Array, weight: float) -> Interval:
        unit = 10.0 ** math.floor(math.log10(max(covered[-1] - covered[0], 1)))
        return max(start, covered[0] // unit * unit), min(stop - 1, (covered[-1] // unit + 1) * unit - 1), weight

    if rare_total and histogram.meets_min_patients(start, stop, rare_only=True):
        return [*points, build_range(values[is_inside & ~is_frequent], rare_total)]
    if points and (rare_total <= total / 3 or is_inside.sum() == len(points)):
        return [(low, high, rows * total / (total - rare_total)) for low, high, rows in points]
    return [(start, stop - 1, total)] if is_inside.sum() < 2 else [build_range(values[is_inside], total)]
