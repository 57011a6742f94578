"""The prior weight of a gap by where it lands on the calendar, and exact times that follow the same weights."""

import math

import numpy as np

from ehrsatz.arrays import Array, Bins
from ehrsatz.arrays.calendar import DAY, MIN_WEIGHT, CalendarProfile
from ehrsatz.arrays.operations import compiled_loop, iterate_groups
from ehrsatz.models.autoregressive.compiled_vocabulary import CompiledVocabulary


@compiled_loop
def compute_calendar_weight(vocab: CompiledVocabulary, profile_index: int, start: float, stop: float) -> float:
    """Return the mean weight of the epoch seconds from `start` to `stop`, both included."""
    stop += vocab.min_gap
    total = _integrate_weights(vocab, profile_index, stop) - _integrate_weights(vocab, profile_index, start)
    return max(total * DAY / (stop - start), MIN_WEIGHT)


@compiled_loop
def _integrate_weights(vocab: CompiledVocabulary, profile_index: int, seconds: float) -> float:
    days, times = vocab.cumulative_day_weights, vocab.cumulative_time_weights[profile_index]
    day = math.floor(seconds / DAY)
    cycle, day_index = divmod(day, len(days) - 1)
    position = (seconds - day * DAY) / DAY * (len(times) - 1)
    index = min(max(int(position), 0), len(times) - 2)
    fraction = times[index] + (times[index + 1] - times[index]) * (position - index)
    return float(cycle * days[-1] + days[day_index] + (days[day_index + 1] - days[day_index]) * fraction)


def redraw_candidates(
    profiles: list[CalendarProfile],
    profile_indices: Array,
    starts: Array,
    gaps: Array,
    bins: Bins,
    max_gaps: Array,
    rng: np.random.Generator,
) -> Array:
    """Give each of `gaps` (rows, candidates) a time of day within its bin, in place, and return their weights.

    The other arrays have one element per row. `starts` are the epoch seconds from which the gaps count.
    """
    weights, bin_indices = np.empty(gaps.shape), bins.find_bins(gaps)
    lower, upper = bins.lower_bounds[bin_indices], np.minimum(bins.upper_bounds[bin_indices], max_gaps[:, None])
    lower, upper = np.minimum(lower, gaps), np.maximum(upper, gaps)
    for index, rows in iterate_groups(profile_indices):
        start = starts[rows, None]
        seconds, weights[rows] = profiles[index].redraw_times(
            start + gaps[rows], start + lower[rows], start + upper[rows], rng
        )
        gaps[rows] = seconds - start
    return weights
