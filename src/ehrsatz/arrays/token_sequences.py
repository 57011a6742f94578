"""Conversion between `Records` and token sequences.

A patient's sequence starts with one token per static feature and one per count feature (an approximate row count).
Each step is then a gap token, followed by rows until STOP; a row is an event type token and one token per feature of
that type. END in place of a gap ends the sequence. Untimed rows form a first step that has no gap token.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from ehrsatz.arrays.bins import Bins
from ehrsatz.arrays.layout import RecordSpec
from ehrsatz.arrays.operations import Array, compute_offsets, concatenate_ranges, find_run_starts
from ehrsatz.arrays.records import COPIED, REPEAT, Records, get_value_features

# The special tokens of a numeric feature. A categorical feature has only MISSING.
MISSING = END = 0
SAME = 1  # exactly the patient's previous value
TO_ZERO = 1  # a gap that ends exactly at time 0
TO_LIMIT = 2  # exactly the end of follow-up, or of the calendar
# A model may substitute these two for a bin token. `TokenSequences` store the bin token itself.
COPY = 3  # exactly the patient's latest value of `source_feature`
ON_PHASE = 3  # a gap that ends at the next time with the patient's dominant phase
FIRST_BIN = 4

# Adjacent bins are merged into about this many token groups, or more if `min_group_fraction` is small.
GROUPS_PER_FEATURE = 12


class Vocabulary:
    """Assigns an index to every feature, token and token group of a `RecordSpec`.

    Three features follow those of the spec: the event type, the first step's time and the gap. A token is one possible
    value of one feature; the last event type token is STOP. A patient's history stores token groups: coarsened tokens.
    """

    def __init__(self, spec: RecordSpec) -> None:
        self.record_spec, timeline = spec, spec.timeline
        self.event_type_feature, self.start_feature, self.gap_feature = range(
            len(spec.features), len(spec.features) + 3
        )
        self.stop_token, self.static_features = len(spec.event_types), [*spec.static_features, *spec.count_features]
        time_bins = [timeline.start, timeline.gap] if timeline else [None, None]
        self.bins: list[Bins | None] = [*(feature.bins for feature in spec.features), None, *time_bins]
        category_counts = [*(feature.value_count + 1 for feature in spec.features), self.stop_token + 1, 1, 1]
        self.is_numeric = np.array([bins is not None for bins in self.bins])
        self.feature_sizes = np.array(
            [FIRST_BIN + len(b) if b else n for b, n in zip(self.bins, category_counts, strict=True)]
        )
        self.token_offsets = compute_offsets(self.feature_sizes)
        self.token_feature = np.repeat(np.arange(len(self.feature_sizes)), self.feature_sizes)

        scores = [
            _compute_normal_scores(bins) if bins else np.zeros(size)
            for bins, size in zip(self.bins, self.feature_sizes, strict=True)
        ]
        min_fractions = [*(feature.min_group_fraction for feature in spec.features), 1.0, 1.0, 1.0]
        token_groups = list(map(_assign_token_groups, self.bins, scores, min_fractions, strict=True))
        group_offsets = compute_offsets([feature_groups[-1] + 1 for feature_groups in token_groups])
        self.normal_score = np.concatenate(scores).astype(np.float32)
        self.token_group = (np.concatenate(token_groups) + group_offsets[self.token_feature]).astype(np.int32)
        self.group_feature = np.repeat(np.arange(len(self.feature_sizes)), np.diff(group_offsets))


def _compute_normal_scores(bins: Bins) -> Array:
    """Return each token's standard normal quantile at the middle of its bin, or 0 for a special token."""
    return np.concatenate([np.zeros(FIRST_BIN), ndtri(np.cumsum(bins.probabilities) - bins.probabilities / 2)])


def _assign_token_groups(bins: Bins | None, scores: Array, min_fraction: float) -> Array:
    """Return the group of each token of one feature, numbered from 0."""
    if not bins:
        return np.arange(len(scores))
    group = np.floor((scores[FIRST_BIN:] + 2.4) / 4.8 * GROUPS_PER_FEATURE).clip(0, GROUPS_PER_FEATURE - 1)
    group += (np.cumsum(bins.probabilities) - bins.probabilities / 2) // min_fraction
    group[[0, -1]] += (bins.lower_bounds == bins.upper_bounds)[[0, -1]] * [-1, 1]
    group = np.arange(len(group)) if len(group) <= GROUPS_PER_FEATURE else np.unique(group, return_inverse=True)[1]
    return np.concatenate([np.arange(FIRST_BIN), FIRST_BIN + group])


@dataclass(frozen=True)
class TokenSequences:
    """The concatenated token sequences of several patients."""

    patient_offsets: Array  # (patients + 1,) offsets into the other arrays
    feature: Array
    token: Array  # index within its feature
    # The exact value where the timeline depends on it: the origin, the end, and the time at which a gap ends.
    # COPIED for a row's number that equals its source feature's, and otherwise NaN.
    value: Array

    def __len__(self) -> int:
        return len(self.patient_offsets) - 1

    @classmethod
    def concatenate(cls, parts: list[TokenSequences]) -> TokenSequences:
        patient_offsets = compute_offsets(np.concatenate([np.diff(part.patient_offsets) for part in parts]))
        arrays = zip(*((part.feature, part.token, part.value) for part in parts), strict=True)
        return cls(patient_offsets, *map(np.concatenate, arrays))

    def select_patients(self, patient_indices: Array) -> TokenSequences:
        lengths = np.diff(self.patient_offsets)[patient_indices]
        positions = concatenate_ranges(self.patient_offsets[patient_indices], lengths)
        return TokenSequences(
            compute_offsets(lengths), self.feature[positions], self.token[positions], self.value[positions]
        )

    def estimated_size(self) -> int:
        return sum(array.nbytes for array in vars(self).values())

    def get_patient_indices(self) -> Array:
        """Return the patient index of each token."""
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.patient_offsets))


def compute_time_limits(spec: RecordSpec, origin: Array, end: Array) -> Array:
    """Return each patient's latest permitted time, in ticks."""
    calendar_limit = np.inf if spec.calendar_end is None else np.nan_to_num(spec.calendar_end - origin, nan=np.inf)
    limit: Array = np.where(np.isnan(end), calendar_limit, end)
    if spec.timeline:
        limit = spec.timeline.to_ticks(np.minimum(limit, spec.timeline.max_time))
    return limit


def sample_origin_and_end(spec: RecordSpec, static_ids: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Sample each patient's exact origin and end of follow-up from the bins in `static_ids` (patients, features)."""

    def sample_feature(feature: int | None, max_values: Array | None) -> Array:
        if feature is None or (bins := spec.features[feature].bins) is None:
            return np.full(len(static_ids), np.nan)
        value_ids = static_ids[:, spec.static_features.index(feature)]
        return np.where(value_ids > 0, bins.sample_values((value_ids - 1).clip(0), rng, max_values), np.nan)

    origin = sample_feature(spec.origin_feature, None)
    calendar_limit = None if spec.calendar_end is None else np.nan_to_num(spec.calendar_end - origin, nan=np.inf)
    return origin, sample_feature(spec.end_feature, calendar_limit)


def tokenize_records(records: Records, vocabulary: Vocabulary) -> TokenSequences:
    spec, patient_count, row_patient = vocabulary.record_spec, len(records), records.patient_index
    is_timed = ~np.isnan(records.time)
    starts_step = is_timed & find_run_starts(row_patient, records.time)
    ends_step = is_timed & np.append(find_run_starts(row_patient, records.time)[1:], True)[: len(row_patient)]
    widths = spec.get_row_widths()[records.event_type]

    # Compute the token positions first: static features, untimed rows, their STOP, the steps, and END.
    row_sizes = starts_step + 1 + widths + ends_step
    row_totals = np.bincount(row_patient, row_sizes, patient_count).astype(np.int64)
    starts = compute_offsets(
        len(vocabulary.static_features) + spec.has_untimed_rows + row_totals + (spec.timeline is not None)
    )
    first_row = starts[:-1] + len(vocabulary.static_features)
    row_positions = (first_row - compute_offsets(row_totals)[:-1])[row_patient] + compute_offsets(row_sizes)[:-1]
    type_positions = row_positions + (is_timed & spec.has_untimed_rows) + starts_step
    feature = np.full(starts[-1], vocabulary.event_type_feature, np.int32)
    token = np.full(starts[-1], vocabulary.stop_token, np.int32)
    value = np.full(starts[-1], np.nan)

    def write_tokens(positions: Array, features: Array, value_ids: Array) -> None:
        feature[positions] = features
        is_bin = vocabulary.is_numeric[features] & (value_ids > 0)
        token[positions] = np.where(is_bin, value_ids - 1 + FIRST_BIN, value_ids)

    static_positions = starts[:-1, None] + np.arange(len(spec.static_features))
    write_tokens(static_positions, np.array(spec.static_features, np.int32)[None], records.static_value_ids)
    count_index = np.array(
        [-1 if event.count_feature_index is None else event.count_feature_index for event in spec.event_types], int
    )[records.event_type]
    for index, count_feature in enumerate(spec.count_features):
        row_counts = np.bincount(row_patient[count_index == index], minlength=patient_count)
        if bins := vocabulary.bins[count_feature]:
            write_tokens(
                starts[:-1] + len(spec.static_features) + index, np.array(count_feature), 1 + bins.find_bins(row_counts)
            )
    token[type_positions] = records.event_type
    value_positions = concatenate_ranges(type_positions + 1, widths)
    write_tokens(value_positions, get_value_features(records.event_type, spec), records.value_ids)
    token[value_positions[records.repeat_flags == REPEAT]] = SAME
    value[value_positions[records.repeat_flags == COPIED]] = COPIED
    for static_feature, exact_values in ((spec.origin_feature, records.origin), (spec.end_feature, records.end)):
        if static_feature is not None:
            value[static_positions[:, spec.static_features.index(static_feature)]] = exact_values
    if spec.end_feature is not None and spec.calendar_end is not None:
        ends_with_calendar = records.origin + records.end == spec.calendar_end
        token[static_positions[ends_with_calendar, spec.static_features.index(spec.end_feature)]] = TO_LIMIT

    if timeline := spec.timeline:
        step_patient, time = row_patient[starts_step], timeline.to_ticks(records.time[starts_step])
        gap_positions, is_first = type_positions[starts_step] - 1, find_run_starts(step_patient)
        gaps = np.diff(time, prepend=0)
        feature[gap_positions] = np.where(is_first, vocabulary.start_feature, vocabulary.gap_feature)
        token[gap_positions] = FIRST_BIN + np.where(
            is_first, timeline.start.find_bins(time), timeline.gap.find_bins(gaps)
        )
        # A single-valued bin determines the time exactly, so a regular series needs neither TO_LIMIT nor TO_ZERO.
        is_inexact = ~is_first & (timeline.gap.lower_bounds < timeline.gap.upper_bounds)[timeline.gap.find_bins(gaps)]
        is_at_limit = time == compute_time_limits(spec, records.origin, records.end)[step_patient]
        token[gap_positions[is_inexact & is_at_limit]] = TO_LIMIT
        token[gap_positions[is_inexact & (time == 0)]] = TO_ZERO
        value[gap_positions] = time
        step_counts = np.bincount(step_patient, minlength=patient_count)
        feature[starts[1:] - 1] = np.where(step_counts, vocabulary.gap_feature, vocabulary.start_feature)
        token[starts[1:] - 1] = END
    return TokenSequences(starts, feature, token, value)


def resolve_same_tokens(sequences: TokenSequences, vocabulary: Vocabulary) -> tuple[Array, Array]:
    """Return the tokens with each SAME replaced by the bin token that it repeats, and a mask of the replacements."""
    feature, token = sequences.feature, sequences.token.copy()
    is_number = vocabulary.is_numeric[feature] & (feature < vocabulary.event_type_feature)
    is_same = is_number & (token == SAME)
    positions = np.flatnonzero(is_number & (token != MISSING))
    # A patient's first value of a feature is never SAME, so the forward fill does not cross patients or features.
    positions = positions[np.argsort(feature[positions], kind="stable")]
    source = np.maximum.accumulate(np.where(is_same[positions], 0, np.arange(len(positions))))
    token[positions] = token[positions[source]]
    return token, is_same


def detokenize_records(sequences: TokenSequences, vocabulary: Vocabulary) -> Records:
    spec, feature, token_patient = vocabulary.record_spec, sequences.feature, sequences.get_patient_indices()
    token, is_same = resolve_same_tokens(sequences, vocabulary)
    value_ids = np.where(
        vocabulary.is_numeric[feature] & (token != MISSING), np.maximum(token + 1 - FIRST_BIN, 1), token
    )
    static_positions = sequences.patient_offsets[:-1, None] + np.arange(len(spec.static_features))
    origin, end = (
        np.full(len(sequences), np.nan)
        if static_feature is None
        else sequences.value[static_positions[:, spec.static_features.index(static_feature)]]
        for static_feature in (spec.origin_feature, spec.end_feature)
    )
    type_positions = np.flatnonzero((feature == vocabulary.event_type_feature) & (token != vocabulary.stop_token))
    row_patient, event_type = token_patient[type_positions], token[type_positions]
    value_positions = concatenate_ranges(type_positions + 1, spec.get_row_widths()[event_type])
    time = np.full(len(type_positions), np.nan)
    if spec.timeline:
        last_gap = np.maximum.accumulate(np.where(feature > vocabulary.event_type_feature, np.arange(len(feature)), -1))
        gap_positions = last_gap[type_positions]
        is_timed = gap_positions >= sequences.patient_offsets[row_patient]
        time[is_timed] = spec.timeline.from_ticks(sequences.value[gap_positions[is_timed]])
    flags = (REPEAT * is_same[value_positions] + COPIED * (sequences.value[value_positions] == COPIED)).astype(np.int8)
    return Records(
        value_ids[static_positions], origin, end, row_patient, time, event_type, value_ids[value_positions], flags
    )
