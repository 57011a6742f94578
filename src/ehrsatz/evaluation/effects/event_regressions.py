"""Cox regressions of the onset of one event type within a risk window after the onset of another."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.evaluation.disclosure import count_smallest_cell
from ehrsatz.evaluation.effects.predictors import MIN_Z, PredictorChooser, Regression, draw_by_strength
from ehrsatz.evaluation.effects.samples import REAL, SELECTION, Samples
from ehrsatz.evaluation.effects.variables import Onsets, Variable, Variables
from ehrsatz.evaluation.variables import format_number

CALENDAR_WINDOWS = (1, 7, 30, 90, 365, 1825)  # days
SHORTER_WINDOW_FRACTION = 0.8  # the shortest window with this fraction of the largest z-score is used


class EventPair(NamedTuple):
    """An exposure and an outcome, as columns of `Onsets.times`, with the counts that chose them."""

    exposure: int
    outcome: int
    window: float
    comparator: int | None  # another event type of the exposure's table, which the outcome also follows
    later_count: int  # outcomes in the selection sample in the next window of the same length


def find_event_pairs(onsets: Onsets, samples: Samples, rng: np.random.Generator) -> list[EventPair]:
    """For each outcome, draw an exposure and a window in which it is more frequent than in the next such window."""
    times, windows = onsets.times[samples.labels == SELECTION], _list_windows(onsets, samples)
    tables, pairs = np.array([event_type.table for event_type in onsets.event_types]), []
    edges = np.unique([0, *windows, *2 * windows])
    for outcome in rng.permutation(len(tables)):
        outcome_rows = times[np.isfinite(times[:, outcome])]
        delays = outcome_rows[:, [outcome]] - outcome_rows
        rows, exposures = np.nonzero((delays > 0) & (delays <= edges[-1]))
        bins = np.searchsorted(edges, delays[rows, exposures]) * len(tables) + exposures
        cumulative = np.bincount(bins, minlength=len(edges) * len(tables)).reshape(len(edges), -1).cumsum(0)
        counts = cumulative[np.searchsorted(edges, windows)]  # shape (windows, exposures)
        later_counts = cumulative[np.searchsorted(edges, 2 * windows)] - counts
        is_frequent = counts >= 2 * samples.min_selection_count
        z_scores = is_frequent * (counts - later_counts) / np.sqrt(np.maximum(counts + later_counts, 1))
        max_z_scores = z_scores.max(0)
        if not len(candidates := np.flatnonzero(max_z_scores >= MIN_Z)):
            continue
        exposure = candidates[draw_by_strength(max_z_scores[candidates], rng)[0]]
        window_index = np.argmax(z_scores[:, exposure] >= SHORTER_WINDOW_FRACTION * max_z_scores[exposure])
        comparators = np.flatnonzero(is_frequent[window_index] & (tables == tables[exposure]))
        comparators = comparators[comparators != exposure]
        comparator = max(comparators, key=z_scores[window_index].__getitem__, default=None)
        pairs.append(
            EventPair(exposure, outcome, windows[window_index], comparator, later_counts[window_index, exposure])
        )
    return pairs


def _list_windows(onsets: Onsets, samples: Samples) -> Array:
    """Return the window lengths. Off the calendar the unit is unknown, so they follow the spread of the onsets."""
    if onsets.is_calendar:
        return np.array(CALENDAR_WINDOWS, float)
    times = onsets.times[samples.labels == SELECTION]
    spread = np.ptp(np.quantile(times[np.isfinite(times)], [0.05, 0.95])) if np.isfinite(times).any() else 0
    magnitude = 10.0 ** np.floor(np.log10(spread or 1))
    windows: Array = magnitude * np.array([0.003, 0.01, 0.03, 0.1, 0.3, 1])
    return windows


def iter_cohort_regressions(
    pairs: list[EventPair], statics: Variables, onsets: Onsets, samples: Samples, rng: np.random.Generator
) -> Iterator[Regression]:
    """Yield new-user cohort studies, adjusted for patient columns and prior events.

    A patient enters at the first exposure or comparator, unless both start together or the outcome came earlier.
    """
    for pair in pairs:
        arms = [pair.exposure] if pair.comparator is None else [pair.exposure, pair.comparator]
        arm_times = onsets.times[:, arms]
        entry = arm_times.min(1)
        entry[(arm_times == entry[:, None]).sum(1) > 1] = np.inf
        patient_rows, responses = _follow_patients(onsets, pair, entry)
        names = [onsets.event_types[arm].name for arm in arms]
        outcome = onsets.event_types[pair.outcome]
        response_name = f"{outcome.name} within {_format_window(onsets, pair)} of {' or '.join(names)}"
        is_exposed = (arm_times[:, 0] == entry)[patient_rows].astype(float)
        candidates = onsets.add_history(statics, patient_rows, entry[patient_rows])
        if regression := PredictorChooser(candidates, patient_rows, samples, rng).choose_regression(
            "cohort",
            outcome._replace(name=response_name),
            responses,
            names,
            (onsets.event_types[pair.exposure], is_exposed) if len(arms) > 1 else None,
        ):
            yield regression


def iter_window_regressions(pairs: list[EventPair], onsets: Onsets, samples: Samples) -> Iterator[Regression]:
    """Yield comparisons of the outcome's hazard in the risk window with its hazard in the next such window."""
    for pair in pairs:
        if pair.later_count < samples.min_selection_count:
            continue
        (first_rows, first_responses), (later_rows, later_responses) = (
            _follow_patients(onsets, pair, onsets.times[:, pair.exposure] + offset) for offset in (0, pair.window)
        )
        patient_rows = np.concatenate([first_rows, later_rows])
        is_first = np.repeat([1.0, 0.0], [len(first_rows), len(later_rows)])
        responses = [np.concatenate(parts) for parts in zip(first_responses, later_responses, strict=True)]
        is_real = samples.labels[patient_rows] == REAL
        if count_smallest_cell(is_first[is_real], responses[1][is_real]) >= samples.min_real_count:
            name = f"the first {_format_window(onsets, pair)} after {onsets.event_types[pair.exposure].name}"
            outcome_name, term = onsets.event_types[pair.outcome].name, Variable(name, name, "", True)
            yield Regression("risk window", outcome_name, [term], is_first[:, None], responses, patient_rows)


def _follow_patients(onsets: Onsets, pair: EventPair, entry: Array) -> tuple[Array, list[Array]]:
    """Return the patients who are at risk at the time `entry`, and their [time, event] within the window."""
    patient_rows = np.flatnonzero(entry < np.minimum(onsets.times[:, pair.outcome], onsets.end))
    delay = onsets.times[patient_rows, pair.outcome] - entry[patient_rows]
    time = np.minimum(np.minimum(delay, pair.window), onsets.end[patient_rows] - entry[patient_rows])
    return patient_rows, [time, (delay == time).astype(float)]


def _format_window(onsets: Onsets, pair: EventPair) -> str:
    number = format_number(pair.window)
    return f"{number} {'day' if onsets.is_calendar else 'time unit'}{'s' * (number != '1')}"
