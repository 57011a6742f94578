"""Event types that follow another within a window of time: a treatment its diagnosis, an adverse event its drug."""

from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from ehrsatz.arrays import Array, Records, RecordSpec
from ehrsatz.arrays.operations import find_run_starts
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION

MAX_TRIGGERS = 32
_MAX_LAG_FRACTION = 0.25  # of the mean record's duration; the network learns slower effects from the time itself
_MAX_TYPE_COUNT, _MAX_ROW_COUNT = 128, 150_000
_LAGS_PER_DOUBLING = 8  # a window's limits lie on a fixed logarithmic grid, so they are no patient's lag
_MIN_DEVIANCE, _MIN_RATE_RATIO = 40, 8  # for the fraction of steps with the effect, inside the window against outside
_MIN_EFFECT_FRACTION = 0.1  # of the effect's rows that are inside the window


def find_triggers(layout: RecordSpec, records: Records, min_patients: int) -> Array:
    """Return the strongest triggers in a shard, as `TokenStatistics.triggers` has them."""
    if not layout.timeline or len(layout.event_types) < 2:
        return np.zeros((0, 6))
    rows = np.flatnonzero(~np.isnan(records.time))[:_MAX_ROW_COUNT]
    patients, times = records.patient_index[rows], layout.timeline.to_ticks(records.time[rows])
    starts_step = find_run_starts(patients, times)
    step_patients, step_times, step_count = patients[starts_step], times[starts_step], int(starts_step.sum())
    types, steps = np.divmod(
        np.unique(records.event_type[rows].astype(np.int64) * step_count + starts_step.cumsum() - 1), max(step_count, 1)
    )
    patient_counts = np.bincount(types[find_run_starts(types, step_patients[steps])], minlength=len(layout.event_types))
    candidates = np.argsort(-patient_counts, kind="stable")[
        : min(_MAX_TYPE_COUNT, (patient_counts >= min_patients).sum())
    ]
    is_candidate = np.isin(types, candidates)
    candidates, steps = np.sort(candidates), steps[is_candidate]
    types = np.searchsorted(candidates, types[is_candidate])

    tick = layout.timeline.gap.step
    max_level = _LAGS_PER_DOUBLING * np.log2(2 + np.ptp(times if len(times) else [0]) / tick)
    limits = np.append(0, np.unique(np.floor(2 ** (np.arange(max_level + 1) / _LAGS_PER_DOUBLING)))) * tick
    gaps = np.diff(step_times)[step_patients[1:] == step_patients[:-1]]
    triggers, max_lag = [], max(_MAX_LAG_FRACTION * gaps.sum() / max(step_count - len(gaps), 1), 4 * tick)
    for cause in range(len(candidates)):
        # Each step's level is that of its lag from the latest earlier step with the cause; 0 if there is none.
        latest = np.full(step_count + 1, -1)
        latest[steps[types == cause] + 1] = steps[types == cause]
        latest = np.maximum.accumulate(latest)[:-1]
        has_cause = (latest >= 0) & (step_patients[latest] == step_patients)
        levels = (
            np.searchsorted(limits, step_times - step_times[latest] - tick / 2).clip(1, len(limits) - 1) * has_cause
        )
        counts = np.bincount(types * len(limits) + levels[steps], minlength=len(candidates) * len(limits))
        windows = _find_windows(counts.reshape(len(candidates), -1), np.bincount(levels, minlength=len(limits)))
        for effect, start, stop, deviance in windows:
            effect_steps = steps[types == effect]
            inside = effect_steps[(levels[effect_steps] > start) & (levels[effect_steps] <= stop)]
            patient_count = len(np.unique(step_patients[inside]))
            deviance *= patient_count / len(inside)  # a patient's rows are correlated
            if (
                effect != cause
                and patient_count >= min_patients
                and deviance >= _MIN_DEVIANCE
                and limits[stop] <= max_lag
            ):
                rate_ratio = len(inside) / np.sum(types == cause) / (limits[stop] - limits[start]) * gaps.mean()
                row = (
                    candidates[cause],
                    candidates[effect],
                    limits[start] + tick,
                    limits[stop],
                    float(f"{rate_ratio:.2g}"),
                )
                triggers.append(
                    _Candidate(deviance, (*row, len(inside) >= MIN_CONFORMING_FRACTION * len(effect_steps)), inside)
                )
    return _select_triggers(triggers)


class _Candidate(NamedTuple):
    deviance: float
    row: tuple[float, ...]  # of `TokenStatistics.triggers`
    steps: Array  # those with the effect inside the window


def _select_triggers(candidates: list[_Candidate]) -> Array:
    """Return the strongest candidates, without those whose steps are mostly explained by a stronger one."""
    rows, explained_steps = list[tuple[float, ...]](), dict[float, Array]()
    for candidate in sorted(candidates, key=lambda candidate: -candidate.deviance):
        explained = explained_steps.get(effect := candidate.row[1], np.zeros(0, int))
        if len(rows) < MAX_TRIGGERS and np.isin(candidate.steps, explained).mean() < 0.5:
            explained_steps[effect] = np.append(explained, candidate.steps)
            rows.append(candidate.row)
    return np.array(rows, float).reshape(-1, 6)


def _find_windows(effect_counts: Array, step_counts: Array) -> list[tuple[int, int, int, float]]:
    """Return the effect, the levels (start, stop] and the deviance of each effect's best window, if it is strong.

    Args:
        effect_counts: Steps with each effect at each level, shape (effects, levels).
        step_counts: All steps at each level.
    """
    totals, step_total = effect_counts.sum(1, keepdims=True), step_counts.sum()
    effects, steps = effect_counts.cumsum(1), np.broadcast_to(step_counts.cumsum(), effect_counts.shape)

    def compute_deviances(start: Array, stop: Array) -> Array:
        inside, size = (np.take_along_axis(a, stop, 1) - np.take_along_axis(a, start, 1) for a in (effects, steps))
        outside, other_size = totals - inside, step_total - size
        is_strong = (inside > _MIN_EFFECT_FRACTION * totals) & (inside * other_size > _MIN_RATE_RATIO * outside * size)
        log_likelihood = sum(
            xlogy(k.clip(0), k.clip(0) / n.clip(1)) for k, n in ((inside, size), (outside, other_size))
        )
        deviances: Array = 2 * (log_likelihood - xlogy(totals, totals / step_total)) * is_strong
        return deviances

    levels = np.broadcast_to(np.arange(len(step_counts)), effect_counts.shape)
    start = stop = np.zeros_like(totals)
    for _ in range(2):
        stop = compute_deviances(start, levels).argmax(1, keepdims=True)
        start = compute_deviances(levels, stop).argmax(1, keepdims=True)
    deviances = compute_deviances(start, stop)[:, 0]
    return [
        (effect, start[effect, 0], stop[effect, 0], deviances[effect])
        for effect in np.flatnonzero(deviances >= _MIN_DEVIANCE).tolist()
    ]
