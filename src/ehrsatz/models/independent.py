"""The baseline model: every column and every code is sampled independently from its marginal distribution."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

import numpy as np

from ehrsatz.arrays import Array, Records, RecordSpec
from ehrsatz.arrays.operations import compute_offsets, find_run_starts, iterate_groups
from ehrsatz.arrays.records import get_value_features
from ehrsatz.arrays.token_sequences import (
    END,
    FIRST_BIN,
    MISSING,
    Vocabulary,
    compute_time_limits,
    sample_origin_and_end,
)
from ehrsatz.arrays.token_statistics import TokenStatistics
from ehrsatz.models.base import Generator
from ehrsatz.training.context import FitContext


class Independent(Generator):
    """Samples from the token statistics, without training."""

    @classmethod
    def fit(cls, layout: RecordSpec, census: TokenStatistics, shards: Sequence[Records], run: FitContext) -> Self:
        return cls(layout, census, {"patients": sum(map(len, shards))}, {})

    def sample(self, count: int, rng: np.random.Generator, repairs: Counter[str]) -> Records:
        spec, vocabulary = self.layout, Vocabulary(self.layout)
        static_features = np.tile(np.array(spec.static_features, int), count)
        static_ids = self._sample_value_ids(static_features, vocabulary, rng).reshape(count, -1)
        origin, end = sample_origin_and_end(spec, static_ids, rng)
        step_patient, time = self._sample_steps(compute_time_limits(spec, origin, end), vocabulary, rng)
        rows = [self._sample_untimed_rows(count, rng), self._sample_timed_rows(step_patient, time, rng)]
        patient, time, event_type = (np.concatenate(parts) for parts in zip(*rows, strict=True))
        order = np.lexsort((event_type, np.nan_to_num(time, nan=-np.inf), patient))
        value_ids = self._sample_value_ids(get_value_features(event_type[order], spec), vocabulary, rng)
        repeat_flags = np.zeros(len(value_ids), bool)
        return Records(static_ids, origin, end, patient[order], time[order], event_type[order], value_ids, repeat_flags)

    def _get_token_counts(self, feature: int, vocabulary: Vocabulary) -> Array:
        return self.census.token_counts[vocabulary.token_offsets[feature] : vocabulary.token_offsets[feature + 1]]

    def _sample_value_ids(self, features: Array, vocabulary: Vocabulary, rng: np.random.Generator) -> Array:
        value_ids = np.zeros(len(features), np.int32)
        for feature, indices in iterate_groups(features):
            counts = self._get_token_counts(feature, vocabulary)
            if bins := vocabulary.bins[feature]:
                counts = np.append(counts[MISSING], bins.probabilities * (counts.sum() - counts[MISSING]))
            value_ids[indices] = rng.choice(len(counts), len(indices), p=counts / counts.sum())
        return value_ids

    def _sample_untimed_rows(self, patient_count: int, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Return each row's patient, time and event type. Each type keeps its prevalence and mean rows per patient."""
        patient_counts, row_counts = self.census.event_patient_counts[0], self.census.event_row_counts[0]
        observed_types = np.flatnonzero(row_counts)
        sizes = rng.binomial(patient_count, patient_counts[observed_types] / self.settings["patients"])
        patient = np.concatenate([np.zeros(0, int), *(rng.choice(patient_count, n, replace=False) for n in sizes)])
        event_type = np.repeat(observed_types, sizes)
        repeats = 1 + rng.poisson(row_counts[event_type] / patient_counts[event_type] - 1)
        patient, event_type = np.repeat(patient, repeats), np.repeat(event_type, repeats)
        if self.layout.min_untimed_rows:  # every real patient has an untimed row
            empty_patients = np.setdiff1d(np.arange(patient_count), patient)
            added_types = rng.choice(len(row_counts), len(empty_patients), p=row_counts / row_counts.sum())
            patient, event_type = np.append(patient, empty_patients), np.append(event_type, added_types)
        return patient, np.full(len(event_type), np.nan), event_type

    def _sample_steps(self, limit: Array, vocabulary: Vocabulary, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return each step's patient and time. Gaps are independent; steps after a patient's `limit` are dropped."""
        timeline = self.layout.timeline
        if timeline is None:
            return np.zeros(0, int), np.zeros(0)
        start_counts, gap_counts = (
            self._get_token_counts(f, vocabulary) for f in (vocabulary.start_feature, vocabulary.gap_feature)
        )
        step_counts = rng.geometric(gap_counts[END] / gap_counts.sum(), len(limit))
        step_counts = step_counts.clip(timeline.min_steps, self.layout.max_rows)
        has_steps = rng.random(len(limit)) * start_counts.sum() < start_counts[FIRST_BIN:].sum()
        step_counts *= has_steps | (timeline.min_steps > 0)
        patient = np.repeat(np.arange(len(limit)), step_counts)
        is_first = find_run_starts(patient)
        start = timeline.start.sample_values(
            rng.choice(len(timeline.start), len(patient), p=timeline.start.probabilities), rng, limit[patient]
        )
        gap = timeline.gap.sample_values(rng.choice(len(timeline.gap), len(patient), p=timeline.gap.probabilities), rng)
        elapsed = np.cumsum(np.where(is_first, 0, gap))
        first_step = compute_offsets(step_counts)[patient]
        time = (start[first_step] + elapsed - elapsed[first_step]).round(9)
        in_range = (time <= limit[patient]) & (time >= timeline.start.lower_bounds[0])
        return patient[in_range], timeline.from_ticks(time[in_range])

    def _sample_timed_rows(self, patient: Array, time: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Return each row's patient, time and event type, given each step's `patient` and `time`."""
        row_counts, vocabulary = self.census.event_row_counts[1], Vocabulary(self.layout)
        if not len(patient):
            return patient, time, patient
        real_step_count = sum(
            self._get_token_counts(feature, vocabulary)[END + 1 :].sum()
            for feature in (vocabulary.start_feature, vocabulary.gap_feature)
        )
        step = np.arange(len(patient)).repeat(1 + rng.poisson(row_counts.sum() / real_step_count - 1, len(patient)))
        return patient[step], time[step], rng.choice(len(row_counts), len(step), p=row_counts / row_counts.sum())
