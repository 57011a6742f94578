"""The privacy-protected histogram of a numeric feature."""

from functools import cached_property

import numpy as np
from pydantic import BaseModel

from ehrsatz.arrays.operations import Array, compute_offsets


class Bins(BaseModel, extra="forbid"):
    """Ordered bins on a grid. A model predicts the bin, and the value is sampled from that bin's intervals.

    An interval is one value or a range with rounded bounds, and covers at least `min_patients` patients.
    """

    step: float  # grid resolution
    interval_counts: list[int]  # number of intervals in each bin
    low: list[float]  # inclusive bounds of each interval, in multiples of `step`
    high: list[float]
    weight: list[float]  # unnormalized probability of each interval

    def __len__(self) -> int:
        return len(self.interval_counts)

    @cached_property
    def _interval_offsets(self) -> Array:
        return compute_offsets(self.interval_counts)

    @cached_property
    def _interval_arrays(self) -> tuple[Array, Array, Array]:
        return np.array(self.low), np.array(self.high), np.concatenate([[0], np.cumsum(self.weight)])

    @cached_property
    def lower_bounds(self) -> Array:
        return np.minimum.reduceat(self.low, self._interval_offsets[:-1]) * self.step

    @cached_property
    def upper_bounds(self) -> Array:
        return np.maximum.reduceat(self.high, self._interval_offsets[:-1]) * self.step

    @cached_property
    def probabilities(self) -> Array:
        probabilities: Array = np.add.reduceat(self.weight, self._interval_offsets[:-1]) / sum(self.weight)
        return probabilities

    @cached_property
    def means(self) -> Array:
        midpoints, starts = np.add(self.low, self.high) / 2 * self.step, self._interval_offsets[:-1]
        means: Array = np.add.reduceat(midpoints * self.weight, starts) / np.add.reduceat(self.weight, starts)
        return means

    def find_bins(self, values: Array) -> Array:
        """Return the index of the bin that contains each value, or of the nearest bin if none does."""
        return np.searchsorted((self.upper_bounds[:-1] + self.lower_bounds[1:]) / 2, values)

    def sample_values(self, bin_indices: Array, rng: np.random.Generator, max_values: Array | None = None) -> Array:
        """Sample one value from each of `bin_indices`, no greater than the corresponding element of `max_values`."""
        low, high, cumulative = self._interval_arrays
        start, stop = self._interval_offsets[bin_indices], self._interval_offsets[bin_indices + 1]
        interval = np.searchsorted(cumulative, rng.uniform(cumulative[start], cumulative[stop]), "right") - 1
        interval = interval.clip(start, stop - 1)
        steps = np.floor(rng.uniform(low[interval], high[interval] + 1))
        if max_values is not None:
            max_steps = np.floor(max_values / self.step + 1e-6)
            exceeding = np.flatnonzero(steps > max_steps)
            min_steps = np.minimum(
                np.round(self.lower_bounds[bin_indices[exceeding]] / self.step), max_steps[exceeding]
            )
            steps[exceeding] = np.floor(rng.uniform(min_steps, max_steps[exceeding] + 1))
        values: Array = steps * self.step
        return values
