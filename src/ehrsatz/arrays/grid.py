"""Conversion between `Records` and RTSGAN's (steps, features) grid with observation masks.

All tables are stacked into one series, with one step per distinct time and additional steps for repeated rows. Untimed
rows form the first steps.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from ehrsatz.arrays.bins import Bins
from ehrsatz.arrays.columns import Columns
from ehrsatz.arrays.layout import FeatureSpec, RecordSpec
from ehrsatz.arrays.operations import Array, compute_offsets, concatenate_ranges, find_run_starts
from ehrsatz.arrays.records import Records, get_value_features
from ehrsatz.arrays.token_sequences import Vocabulary, compute_time_limits, sample_origin_and_end
from ehrsatz.arrays.token_statistics import TokenStatistics


@dataclass(frozen=True)
class Series:
    """A shard of patients on the grid, stored sparsely. `Grid.build_dense_batch` densifies one batch at a time."""

    static_value_ids: Array  # (patients, static features + 1); the last column is the step count plus one
    step_offsets: Array  # (patients + 1,)
    time: Array  # (steps,) scaled to [0, 1]
    entry_offsets: Array  # (steps + 1,)
    column: Array  # (entries,) a value column, or `value_columns.width` plus a mask index
    value: Array  # (entries,)
    dropped_row_count: int  # rows that collided with another on a coarsened time grid

    @property
    def lengths(self) -> Array:
        return np.diff(self.step_offsets)


class Grid:
    """The columns and masks of a step.

    The first masks are one per observed pair of event type and timedness. One more follows for each feature that can be
    missing or that several of those pairs share; any other feature uses the mask of its event type.
    """

    def __init__(self, spec: RecordSpec, statistics: TokenStatistics, max_steps: int) -> None:
        self.record_spec, self.max_steps = spec, max(2, min(max_steps, spec.max_rows))
        vocabulary, lengths = Vocabulary(spec), list(map(float, range(self.max_steps + 1)))
        length_bins = Bins(
            step=1, interval_counts=[1] * len(lengths), low=lengths, high=lengths, weight=[1] * len(lengths)
        )
        length_feature = FeatureSpec(name="steps", value_count=len(lengths), bins=length_bins)
        self.static_columns = Columns([*(spec.features[feature] for feature in spec.static_features), length_feature])

        self.mask_is_timed, self.mask_event_type = np.nonzero(statistics.event_row_counts)
        self.event_mask_count = len(self.mask_event_type)
        self._event_mask_index = np.zeros((2, len(spec.event_types)), int)
        self._event_mask_index[self.mask_is_timed, self.mask_event_type] = np.arange(self.event_mask_count)
        feature_masks: dict[int, list[int]] = {}
        for mask, event_type in enumerate(self.mask_event_type):
            for feature in spec.event_types[event_type].features:
                feature_masks.setdefault(feature, []).append(mask)
        self.value_columns = Columns([spec.features[feature] for feature in feature_masks])
        self._grid_feature = np.zeros(len(spec.features), int)  # from an index in `spec` to one in `value_columns`
        self._grid_feature[list(feature_masks)] = np.arange(len(feature_masks))
        self._is_optional = statistics.token_counts[vocabulary.token_offsets[list(feature_masks)]] > 0
        is_shared = np.array([len(masks) > 1 for masks in feature_masks.values()], bool)
        needs_mask, event_masks = self._is_optional | is_shared, [masks[0] for masks in feature_masks.values()]
        self.feature_mask_index = np.where(
            needs_mask, self.event_mask_count + np.cumsum(needs_mask) - 1, event_masks
        ).astype(int)
        self.mask_count = self.event_mask_count + int(needs_mask.sum())
        self.feature_count = len(feature_masks) + sum(
            not spec.event_types[index].features for index in self.mask_event_type
        )
        # Two rows that would write the same columns have the same conflict group, and cannot share a step.
        shared_tables = {
            spec.event_types[self.mask_event_type[m[0]]].table_index for m in feature_masks.values() if len(m) > 1
        }
        self._conflict_group = np.array(
            [
                -1 - event.table_index if event.table_index in shared_tables else index
                for index, event in enumerate(spec.event_types)
            ],
            int,
        )

        timeline = spec.timeline
        self._min_tick = float(timeline.start.lower_bounds[0]) if timeline else 0.0
        self._tick_range = (
            max(float(timeline.to_ticks(np.array(timeline.max_time))) - self._min_tick, 1e-9) if timeline else 1
        )

    def encode_records(self, records: Records) -> Series:
        spec, is_timed = self.record_spec, ~np.isnan(records.time)
        time = np.full(len(is_timed), -1.0)
        if timeline := spec.timeline:
            ticks = timeline.to_ticks(records.time[is_timed])
            time[is_timed] = ((ticks - self._min_tick) / self._tick_range).clip(0, 1)
        rows, step, time = self._assign_steps(records, time)
        first_rows = np.unique(step, return_index=True)[1]
        lengths = np.bincount(records.patient_index[rows][first_rows], minlength=len(records))

        event_type = records.event_type[rows]
        widths = spec.get_row_widths()[event_type]
        value_ids = records.value_ids[concatenate_ranges(records.get_value_offsets(spec)[rows], widths)]
        feature = self._grid_feature[get_value_features(event_type, spec)][value_ids > 0]
        value_step = np.repeat(step, widths)[value_ids > 0]
        column, value = self.value_columns.encode(feature, value_ids[value_ids > 0])
        masks = np.concatenate(
            [self._event_mask_index[is_timed[rows].astype(int), event_type], self.feature_mask_index[feature]]
        )
        entry_step = np.concatenate([value_step, step, value_step])
        order = np.argsort(entry_step, kind="stable")
        return Series(
            np.column_stack([records.static_value_ids, lengths + 1]),
            compute_offsets(lengths),
            time[first_rows].clip(0).astype(np.float32),
            compute_offsets(np.bincount(entry_step, minlength=len(first_rows))),
            np.concatenate([column, self.value_columns.width + masks])[order].astype(np.int32),
            np.concatenate([value, np.ones(len(masks), np.float32)])[order],
            len(is_timed) - len(rows),
        )

    def _assign_steps(self, records: Records, time: Array) -> tuple[Array, Array, Array]:
        """Return the index, step and time of each retained row. A series longer than `max_steps` is coarsened."""
        patient, group = records.patient_index, self._conflict_group[records.event_type]

        def number_rows(time: Array) -> tuple[Array, Array]:
            """Return each row's rank among those with the same patient, time and conflict group, and its step."""
            order = np.lexsort((group, time, patient))
            rank = np.empty(len(order), int)
            is_first = find_run_starts(patient[order], time[order], group[order])
            rank[order] = np.arange(len(order)) - np.flatnonzero(is_first)[np.cumsum(is_first) - 1]
            time_index = np.cumsum(find_run_starts(patient, time)) - 1
            return rank, np.unique(time_index * (rank.max(initial=0) + 1) + rank, return_inverse=True)[1]

        first_rows = np.unique(number_rows(time)[1], return_index=True)[1]
        exceeds_max_steps = np.bincount(patient[first_rows], minlength=len(records)) > self.max_steps
        interval_count = self.max_steps - 2  # the untimed rows also need a step
        coarse_time = np.floor(time * interval_count) / max(interval_count, 1)
        time = np.where(exceeds_max_steps[patient] & (time > 0), coarse_time, time)
        rows = np.flatnonzero(~exceeds_max_steps[patient] | (number_rows(time)[0] == 0))
        return rows, np.unique(number_rows(time)[1][rows], return_inverse=True)[1], time[rows]

    def build_dense_batch(self, series: Series, patient_indices: Array) -> tuple[Array, Array, Array]:
        """Return values (steps, batch, columns), masks (steps, batch, masks) and times (steps, batch), zero-padded."""
        lengths, width = series.lengths[patient_indices], self.value_columns.width
        steps = concatenate_ranges(series.step_offsets[patient_indices], lengths)
        position, batch_index = concatenate_ranges(0 * lengths, lengths), np.repeat(np.arange(len(lengths)), lengths)
        sizes = np.diff(series.entry_offsets)[steps]
        entries = concatenate_ranges(series.entry_offsets[steps], sizes)
        dense = np.zeros((max(1, lengths.max()), len(lengths), width + self.mask_count), np.float32)
        dense[np.repeat(position, sizes), np.repeat(batch_index, sizes), series.column[entries]] = series.value[entries]
        time = np.zeros(dense.shape[:2], np.float32)
        time[position, batch_index] = series.time[steps]
        return dense[..., :width], dense[..., width:], time

    def count_observed_steps(self, series: Series) -> Array:
        """Return the number of steps in which each mask is set."""
        step = np.repeat(np.arange(len(series.time)), np.diff(series.entry_offsets))
        mask = series.column - self.value_columns.width
        pairs = np.unique((step * self.mask_count + mask)[mask >= 0])
        return np.bincount(pairs % max(self.mask_count, 1), minlength=self.mask_count)

    def find_regular_times(self, series: Series) -> Array | None:
        """Return each step's time if all patients are fully observed at the same evenly spaced times, else None."""
        timeline = self.record_spec.timeline
        if (
            timeline is None
            or self.record_spec.has_untimed_rows
            or not 0 < self.feature_count == len(self.value_columns.features)
        ):
            return None
        times = np.arange(self.max_steps) * timeline.gap.lower_bounds[0] / self._tick_range
        is_even = np.allclose(series.time, times[concatenate_ranges(0 * series.lengths, series.lengths)], atol=1e-6)
        is_regular = is_even and self.count_observed_steps(series).min() == len(series.time)
        return times.astype(np.float32) if is_regular else None

    def decode_records(
        self,
        static_ids: Array,
        steps: tuple[Array, Array, Array, Array],
        rng: np.random.Generator,
        repairs: Counter[str],
    ) -> Records:
        """Convert generated steps to records, and count the corrected times in `repairs`.

        `steps` holds each step's patient index, scaled time, masks and value ids, sorted by patient and time.
        """
        spec, (patient, time, observed, step_value_ids) = self.record_spec, steps
        static_ids = static_ids[:, :-1]
        origin, end = sample_origin_and_end(spec, static_ids, rng)
        step, mask = np.nonzero(observed[:, : self.event_mask_count])
        is_timed = self.mask_is_timed[mask] == 1
        ticks = np.full(len(patient), np.nan)
        if spec.timeline and len(timed := np.unique(step[is_timed])):
            limit = compute_time_limits(spec, origin, end)[patient[timed]]
            ticks[timed] = self._decode_ticks(patient[timed], time[timed], limit, spec.timeline.gap.step, repairs)
            ticks[timed] = spec.timeline.from_ticks(ticks[timed])
        row_time = np.where(is_timed, ticks[step], np.nan)
        order = np.lexsort((self.mask_event_type[mask], np.nan_to_num(row_time, nan=-np.inf), patient[step]))
        step, event_type = step[order], self.mask_event_type[mask][order]
        value_step = np.repeat(step, spec.get_row_widths()[event_type])
        feature = self._grid_feature[get_value_features(event_type, spec)]
        is_present = observed[value_step, self.feature_mask_index[feature]] | ~self._is_optional[feature]
        value_ids = step_value_ids[value_step, feature] * is_present
        repeat_flags = np.zeros(len(value_ids), bool)
        return Records(static_ids, origin, end, patient[step], row_time[order], event_type, value_ids, repeat_flags)

    def _decode_ticks(
        self, patient: Array, time: Array, limit: Array, resolution: float, repairs: Counter[str]
    ) -> Array:
        """Convert scaled times to ticks. Rescale a series that exceeds `limit`: clipping would create ties there."""
        ticks, is_first = self._min_tick + time.astype(float) * self._tick_range, find_run_starts(patient)
        series_index = np.cumsum(is_first) - 1
        start = np.minimum(ticks[is_first], limit[is_first])[series_index]
        last = np.maximum.reduceat(ticks, np.flatnonzero(is_first))[series_index]
        exceeds_limit = last > limit + resolution / 2
        repairs["times that passed the end"] += int(np.sum(ticks > limit + resolution / 2))
        rescaled = start + (ticks - start) * (limit - start) / np.maximum(last - start, 1e-9)
        ticks[exceeds_limit] = rescaled[exceeds_limit]
        ticks = np.minimum(self._min_tick + np.round((ticks - self._min_tick) / resolution) * resolution, limit)
        ticks = ticks.round(9)
        repairs["steps that tied"] += int(np.sum(~find_run_starts(patient, ticks)))
        return np.asarray(ticks)
