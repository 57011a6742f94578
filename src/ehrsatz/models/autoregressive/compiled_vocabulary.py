"""A `Vocabulary` as arrays and scalars that Numba kernels can read."""

from typing import NamedTuple

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.arrays.calendar import DAY, CalendarProfile
from ehrsatz.arrays.operations import compute_offsets, make_struct_dtype
from ehrsatz.arrays.token_sequences import FIRST_BIN, Vocabulary
from ehrsatz.arrays.token_statistics import TokenStatistics

NONE = -1
NUMERIC_HEAD, EVENT_TYPE_HEAD = 0, 1
_HEAD_WIDTH = 192  # small categorical features share an output head up to this width, to save matrix products
# Each optimizer step updates every weight. Beyond these limits, rarer codes share heads and embeddings, and have only
# their own biases.
_MAX_HEADS, _MAX_EMBEDDINGS = 40, 8000

# The logit of a token that occurred earlier in a patient gets a history bias for each bucket that its history is in.
NUMERIC_BUCKETS, UNTIMED_BUCKETS, TIMED_BUCKETS, RATE_BUCKETS = 16, 16, 128, 155
TRIGGER_BUCKETS = 8
STOP_BUCKETS = 19 * 16  # an equal number follows for moving to a later table

# The embedding sums that can be network inputs.
STATIC_SUM, LATEST_SUM, AGGREGATE_SUM, DECAYED_SUM, PREVIOUS_STEP_SUM, STEP_SUM, ROW_SUM = range(7)

_FEATURE = make_struct_dtype(
    first_token=int,  # global id of the feature's first token
    size=int,
    is_numeric=bool,
    is_static=bool,
    accumulates=bool,  # its tokens add to `LATEST_SUM` instead of replacing the previous token
    is_visit_duration=bool,
    source=int,  # the feature that a COPY token copies from, or NONE
    head=int,  # the output head that computes its logits
    head_offset=int,  # index of its first logit in that head
)
_TOKEN = make_struct_dtype(
    group=int,
    embedding_index=int,  # shared within a token group
    lower_bound=float,
    upper_bound=float,
    bias_offset=int,  # index of its first history bias
)
_EVENT_TYPE = make_struct_dtype(
    **dict.fromkeys(("table", "count_feature_index", "min_next_type", "next_table_start"), int),
    **dict.fromkeys(("features_start", "features_stop"), int),
    profile_index=int,  # of the calendar profile for the step after a row of this type
)
_TRIGGER = make_struct_dtype(
    cause=int, effect=int, min_lag=float, max_lag=float, rate_ratio=float, is_exclusive=bool, bias_offset=int
)
_CALENDAR_CYCLE = 28 * 365 + 7  # days after which weekdays and months repeat together, but for a day in some centuries


class CompiledVocabulary(NamedTuple):
    # Indices of special features; NONE if the `RecordSpec` has no such feature.
    event_type_feature: int
    start_feature: int
    gap_feature: int
    origin_feature: int
    end_feature: int
    stop_token: int  # the last token of the event type feature

    features: Array
    tokens: Array
    normal_scores: Array  # (tokens,)
    event_types: Array
    is_unordered: Array  # (event types + 1,): 1 if the table's rows are a set, stored in event type order
    row_features: Array
    static_features: Array
    count_features: Array
    counted_types: Array  # the event types that have their own count feature
    waiting_types: Array  # those of `counted_types` whose waiting times are inputs of the network
    sum_indices: Array  # for each `*_SUM`, its index among the network's input sums, or NONE
    schedule: Array
    triggers: Array
    cumulative_day_weights: Array  # over one cycle of the calendar
    cumulative_time_weights: Array  # (calendar profiles, minutes of a day + 1)

    group_count: int
    embedding_count: int
    history_bias_count: int
    bucket_count: int  # history buckets of a categorical token
    has_unordered_types: bool
    has_untimed_rows: bool
    has_timeline: bool
    has_calendar: bool
    calendar_end: float
    min_time: float
    max_time: float
    min_gap: float
    time_scale: float  # one fifth of the timeline's range
    time_bin_count: int  # bins of the timeline for the event time bias
    period: float  # of regular events, such as hourly charting or weekly clinics; 0 if there are none


def compile_vocabulary(
    vocabulary: Vocabulary, token_statistics: TokenStatistics, *, has_waiting_times: bool
) -> CompiledVocabulary:
    record_spec, timeline = vocabulary.record_spec, vocabulary.record_spec.timeline
    min_gap, time_scale = 1.0, 1.0
    if timeline:
        min_gap = timeline.gap.step
        time_scale = max(
            min_gap, float(timeline.to_ticks(np.array(timeline.max_time)) - timeline.start.lower_bounds[0]) / 5
        )
    bucket_count = TIMED_BUCKETS if timeline else UNTIMED_BUCKETS
    features = _build_features(vocabulary)
    event_types = _build_event_types(vocabulary)
    tokens, history_bias_count = _build_tokens(vocabulary, features, bucket_count)
    tokens["embedding_index"] = _assign_embeddings(vocabulary, token_statistics.token_counts)
    ranked_tables = event_types["table"][event_types["min_next_type"] != np.arange(len(event_types))]
    triggers = np.zeros(len(token_statistics.triggers), _TRIGGER)
    for name, values in zip(_TRIGGER.names or (), token_statistics.triggers.T, strict=False):
        triggers[name] = values
    triggers["bias_offset"] = history_bias_count + TRIGGER_BUCKETS * np.arange(len(triggers))
    profiles = record_spec.calendar.step_profiles if record_spec.calendar else [CalendarProfile()]
    counted_types = np.flatnonzero((event_types["count_feature_index"] != NONE) & (not record_spec.enforce_counts))
    return CompiledVocabulary(
        event_type_feature=vocabulary.event_type_feature,
        start_feature=vocabulary.start_feature,
        gap_feature=vocabulary.gap_feature,
        origin_feature=NONE if record_spec.origin_feature is None else record_spec.origin_feature,
        end_feature=NONE if record_spec.end_feature is None else record_spec.end_feature,
        stop_token=vocabulary.stop_token,
        features=features,
        tokens=tokens,
        normal_scores=vocabulary.normal_score,
        event_types=event_types,
        is_unordered=np.append(~np.isin(event_types["table"], ranked_tables), 0).astype(np.float32),
        row_features=np.array(
            [feature for event_type in record_spec.event_types for feature in event_type.features], np.int64
        ),
        static_features=np.array(vocabulary.static_features, np.int64),
        count_features=np.array(record_spec.count_features, np.int64),
        counted_types=counted_types,
        waiting_types=counted_types[: len(counted_types) * has_waiting_times],
        sum_indices=_assign_sum_indices(vocabulary),
        schedule=np.array(timeline.schedule if timeline else [], float),
        triggers=triggers,
        cumulative_day_weights=np.append(0, profiles[0].get_day_weights(np.arange(_CALENDAR_CYCLE)).cumsum()),
        cumulative_time_weights=np.array([profile.compute_time_cdf(np.arange(0, DAY + 1, 60)) for profile in profiles]),
        group_count=len(vocabulary.group_feature),
        embedding_count=int(tokens["embedding_index"].max()) + 1,
        history_bias_count=history_bias_count + TRIGGER_BUCKETS * len(triggers),
        bucket_count=bucket_count,
        has_unordered_types=not np.isin(event_types["table"], ranked_tables).all(),
        has_untimed_rows=record_spec.has_untimed_rows,
        has_timeline=timeline is not None,
        has_calendar=record_spec.has_calendar_steps,
        calendar_end=np.inf if record_spec.calendar_end is None else record_spec.calendar_end,
        min_time=float(timeline.start.lower_bounds[0]) if timeline else 0.0,
        max_time=timeline.max_time if timeline else np.inf,
        min_gap=min_gap,
        time_scale=time_scale,
        time_bin_count=int(
            np.clip(
                token_statistics.token_counts[vocabulary.token_offsets[vocabulary.gap_feature] :].sum() // 150, 16, 2048
            )
        ),
        period=_infer_period(vocabulary, token_statistics.token_counts),
    )


def _infer_period(vocabulary: Vocabulary, token_counts: Array) -> float:
    """Return the frequent exact gap that covers the most total time, or 0 if there is none."""
    if not (bins := vocabulary.bins[vocabulary.gap_feature]):
        return 0.0
    gap_counts = token_counts[vocabulary.token_offsets[vocabulary.gap_feature] + FIRST_BIN :]
    is_common = (
        (bins.lower_bounds == bins.upper_bounds)
        & (bins.lower_bounds > 2 * bins.step)
        & (gap_counts > 0.05 * gap_counts.sum())
    )
    return float(bins.lower_bounds[np.argmax(gap_counts * bins.lower_bounds * is_common)]) if is_common.any() else 0.0


def _build_features(vocabulary: Vocabulary) -> Array:
    """Build the feature table. Numeric features share a head, event types have one, and others are packed into more."""
    record_spec, features = vocabulary.record_spec, np.zeros(len(vocabulary.feature_sizes), _FEATURE)
    features["first_token"] = vocabulary.token_offsets[:-1]
    features["size"] = vocabulary.feature_sizes
    features["is_numeric"] = vocabulary.is_numeric
    features["accumulates"][: vocabulary.start_feature] = [
        *(feature.is_subcode for feature in record_spec.features),
        True,
    ]
    if not (record_spec.timeline and record_spec.timeline.schedule):
        features["is_visit_duration"][: vocabulary.event_type_feature] = [
            feature.is_visit_duration for feature in record_spec.features
        ]
    features["is_static"][vocabulary.static_features] = True
    sources = [NONE if feature.source_feature is None else feature.source_feature for feature in record_spec.features]
    features["source"] = sources + [NONE] * 3
    features["head"][vocabulary.event_type_feature], head, head_width = EVENT_TYPE_HEAD, EVENT_TYPE_HEAD, _HEAD_WIDTH
    for feature in np.flatnonzero(~vocabulary.is_numeric[: vocabulary.event_type_feature]):
        if head_width + vocabulary.feature_sizes[feature] > _HEAD_WIDTH:
            head, head_width = EVENT_TYPE_HEAD + 1 + (head - EVENT_TYPE_HEAD) % _MAX_HEADS, 0
        features["head"][feature], features["head_offset"][feature] = head, head_width
        head_width += vocabulary.feature_sizes[feature]
    return features


def _build_tokens(vocabulary: Vocabulary, features: Array, bucket_count: int) -> tuple[Array, int]:
    """Return the token table and the number of history biases.

    The bins of a numeric feature share their biases, as do the subcodes of an event type.
    """
    tokens, token_features = np.zeros(len(vocabulary.token_group), _TOKEN), features[vocabulary.token_feature]
    tokens["group"] = vocabulary.token_group
    for feature, bins in enumerate(vocabulary.bins):
        if bins:
            bin_tokens = tokens[vocabulary.token_offsets[feature] + FIRST_BIN : vocabulary.token_offsets[feature + 1]]
            bin_tokens["lower_bound"], bin_tokens["upper_bound"] = bins.lower_bounds, bins.upper_bounds
    is_shared = token_features["is_numeric"] | (
        token_features["accumulates"] & (vocabulary.token_feature != vocabulary.event_type_feature)
    )
    bias_token = np.where(is_shared, token_features["first_token"], np.arange(len(tokens)))
    bias_counts = np.where(token_features["is_numeric"], NUMERIC_BUCKETS, bucket_count) * (
        bias_token == np.arange(len(tokens))
    )
    if not vocabulary.record_spec.enforce_counts:
        counted_types = [
            index
            for index, event_type in enumerate(vocabulary.record_spec.event_types)
            if event_type.count_feature_index is not None
        ]
        bias_counts[vocabulary.token_offsets[vocabulary.event_type_feature] + np.array(counted_types, int)] += (
            RATE_BUCKETS
        )
    bias_counts[np.isin(vocabulary.token_feature, vocabulary.static_features)] = 0
    bias_counts[vocabulary.token_offsets[vocabulary.event_type_feature] + vocabulary.stop_token] = 2 * STOP_BUCKETS
    tokens["bias_offset"] = compute_offsets(bias_counts)[bias_token]
    return tokens, int(bias_counts.sum())


def _assign_embeddings(vocabulary: Vocabulary, token_counts: Array) -> Array:
    """Return each token's embedding index. The rarest codes share that of their feature's missing value."""
    rank = np.argsort(np.argsort(-token_counts, kind="stable"))
    is_shared = (
        (rank >= _MAX_EMBEDDINGS)
        & ~vocabulary.is_numeric[vocabulary.token_feature]
        & (vocabulary.token_feature != vocabulary.event_type_feature)
    )
    token_groups = np.where(
        is_shared, vocabulary.token_group[vocabulary.token_offsets[vocabulary.token_feature]], vocabulary.token_group
    )
    return np.unique(token_groups, return_inverse=True)[1]


def _build_event_types(vocabulary: Vocabulary) -> Array:
    specs = vocabulary.record_spec.event_types
    event_types = np.zeros(vocabulary.stop_token, _EVENT_TYPE)
    feature_offsets = compute_offsets(vocabulary.record_spec.get_row_widths())
    event_types["table"] = [spec.table_index for spec in specs]
    event_types["min_next_type"] = [spec.min_next_type for spec in specs]
    event_types["count_feature_index"] = [
        NONE if spec.count_feature_index is None else spec.count_feature_index for spec in specs
    ]
    event_types["next_table_start"] = np.searchsorted(event_types["table"], event_types["table"], "right")
    event_types["features_start"], event_types["features_stop"] = feature_offsets[:-1], feature_offsets[1:]
    if calendar := vocabulary.record_spec.calendar:
        event_types["profile_index"][list(calendar.times_after)] = 1 + np.arange(len(calendar.times_after))
    return event_types


def _assign_sum_indices(vocabulary: Vocabulary) -> Array:
    has_timeline, has_ranked_rows = vocabulary.record_spec.timeline is not None, vocabulary.record_spec.has_ranked_rows
    is_used = np.array(
        [
            len(vocabulary.static_features) > 0,
            vocabulary.stop_token > 0,
            has_timeline,
            has_timeline,
            has_timeline or has_ranked_rows,
            has_timeline,
            True,
        ]
    )
    sum_indices = np.where(is_used, np.cumsum(is_used) - 1, NONE)
    sum_indices[AGGREGATE_SUM] = sum_indices[AGGREGATE_SUM if has_timeline else LATEST_SUM]
    return sum_indices
