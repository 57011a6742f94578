"""The protected distribution of timestamps over the time of day, the week and the year. Times are epoch seconds."""

from functools import cached_property

import numpy as np
from pydantic import BaseModel

from ehrsatz.arrays.bins import Bins
from ehrsatz.arrays.operations import Array

DAY = 86_400
MIN_WEIGHT = 1e-4  # relative to a uniform distribution; no time is impossible, since a record has to continue


class CalendarProfile(BaseModel, frozen=True, extra="forbid"):
    """The product of three distributions. One that is absent is uniform."""

    times: Bins | None = None  # seconds after midnight
    weekdays: list[float] = []  # relative weights, with a mean of 1; see `get_weekdays`
    months: list[float] = []

    def get_day_weights(self, days: Array) -> Array:
        weights = np.ones(np.shape(days))
        for table, get_indices in ((self.weekdays, get_weekdays), (self.months, get_months)):
            weights *= np.maximum(table, MIN_WEIGHT)[get_indices(days)] if table else 1
        return weights

    def compute_time_cdf(self, seconds: Array) -> Array:
        """Return the probability of a time of day before `seconds`, plus the number of whole days in `seconds`."""
        step = self._get_step()
        days, time = np.divmod(np.ceil(seconds / step - 1e-9) * step, DAY)
        cumulative: Array = days + np.interp(time, *self._time_knots)
        return cumulative

    def compute_time_quantiles(self, cumulative: Array) -> Array:
        """Invert `compute_time_cdf`."""
        days, probabilities = np.divmod(cumulative, 1)
        times = np.interp(probabilities, *self._time_knots[::-1])
        seconds: Array = days * DAY + np.floor(times / self._get_step()) * self._get_step()
        return seconds

    def redraw_times(self, seconds: Array, lower: Array, upper: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Draw a time of day within half a day of each of `seconds`, and from `lower` to `upper`.

        Return the new times, and the mean weight of the range that each was drawn from.
        """
        if not self.times:
            return seconds, self.get_day_weights(seconds // DAY)
        start = np.maximum(np.minimum(seconds - DAY / 2, upper - DAY + 1), lower)
        stop = np.minimum(start + DAY, upper + 1)
        start_cdf, stop_cdf = self.compute_time_cdf(start), self.compute_time_cdf(stop)
        redrawn = self.compute_time_quantiles(start_cdf + (stop_cdf - start_cdf) * rng.random(seconds.shape))
        redrawn = np.where((redrawn >= lower) & (redrawn <= upper), redrawn, seconds)
        time_weights = (stop_cdf - start_cdf) * DAY / np.maximum(stop - start, self._get_step())
        return redrawn, self.get_day_weights(redrawn // DAY) * np.maximum(time_weights, MIN_WEIGHT)

    def _get_step(self) -> float:
        return self.times.step if self.times and DAY % self.times.step == 0 else 1.0

    @cached_property
    def _time_knots(self) -> tuple[Array, Array]:
        """Return the times of day at which the density changes, and the cumulative probability at each."""
        if not self.times:
            return np.array([0, DAY]), np.array([0, 1])
        starts, stops = np.array([self.times.low, np.add(self.times.high, 1)]) * self.times.step
        knots = np.unique(np.concatenate([[0, DAY], starts, stops]).clip(0, DAY))
        densities = np.divide(self.times.weight, stops - starts) / sum(self.times.weight)
        changes = np.zeros(len(knots) + 1)
        np.add.at(changes, np.searchsorted(knots, np.append(starts, stops)), np.append(densities, -densities))
        cumulative = np.cumsum((changes.cumsum()[: len(knots) - 1].clip(0) + MIN_WEIGHT / DAY) * np.diff(knots))
        return knots, np.append(0, cumulative / cumulative[-1])


class Calendar(BaseModel, frozen=True, extra="forbid"):
    """Where a patient's origin and steps fall on the calendar."""

    origins: CalendarProfile
    steps: CalendarProfile
    times_after: dict[int, Bins] = {}  # a step's time of day, by the last event type of the previous step

    @cached_property
    def step_profiles(self) -> list[CalendarProfile]:
        """The general profile, and then one for each key of `times_after`."""
        weekdays, months = self.steps.weekdays, self.steps.months
        return [
            self.steps,
            *(CalendarProfile(times=times, weekdays=weekdays, months=months) for times in self.times_after.values()),
        ]


def get_weekdays(days: Array) -> Array:
    """Return 0 for a Thursday, as 1970-01-01 was, to 6 for a Wednesday."""
    return days.astype(np.int64) % 7


def get_months(days: Array) -> Array:
    return days.astype(np.int64).astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12
