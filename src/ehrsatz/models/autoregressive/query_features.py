"""The scalar features of a query, and its range of valid bins."""

import math
from typing import Any

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compiled_step
from ehrsatz.arrays.token_sequences import FIRST_BIN
from ehrsatz.models.autoregressive.compiled_vocabulary import (
    NONE,
    CompiledVocabulary,
)
from ehrsatz.models.autoregressive.history_biases import (
    add_category_biases,
    add_numeric_biases,
    add_rate_biases,
    count_bits,
    restrict_event_types,
)
from ehrsatz.models.autoregressive.query_batch import QueryBatch
from ehrsatz.models.autoregressive.state import State
from ehrsatz.models.autoregressive.trigger_biases import add_trigger_biases

# Indices of the scalar features. Saved weights depend on these positions.
# History of the queried feature.
_HAS_HISTORY, _LOG_VALUE_COUNT, _TIME_SINCE_VALUE = range(3)
# Running statistics of a numeric feature's normal scores.
_LAST_SCORE, _MOVING_AVERAGE, _MEAN_SCORE, _MIN_SCORE, _MAX_SCORE, _LAST_CHANGE = range(3, 9)
_LOG_VOLATILITY, _LOG_VARIANCE, _REPEAT_FRACTION, _REPEAT_RATE, _ABS_RESIDUAL = range(9, 14)
# Position on the timeline.
_LOG_TIME_LEFT, _TIME_LEFT, _TIME, _LOG_TIME, _IS_TIME_ZERO, _LOG_STEP_COUNT, _LOG_MEAN_GAP = range(14, 21)
# The patient's most frequent event type.
_TOP_IN_STEP, _TOP_ELAPSED, _TOP_INTERVAL, _TOP_INTERVAL_RATIO, _TOP_FREQUENCY = range(21, 26)
# Row and step counts.
_LOG_ROWS_PER_STEP, _LOG_MATCHING_STEPS, _LOG_ROWS_IN_STEP, _LOG_ROW_COUNT = range(26, 30)
# The current visit. Each index starts a pair: before the visit's end, after it.
_VISIT_STATUS, _VISIT_END_DISTANCE = 30, 32
# Rows remaining according to the count features.
_LOG_REMAINING_ROWS, _REMAINING_FRACTION, _NO_ROWS_REMAINING, _TIME_PER_REMAINING_ROW = range(34, 38)
# The dominant phase.
_PHASE_STRENGTH, _IS_ON_PHASE, _PERIODS_TO_PHASE, _TIME_TO_PHASE, _PHASE_PAST_LIMIT = range(38, 43)
# Whether the source feature has a newer value for COPY.
_HAS_NEW_SOURCE = 43
_SCALAR_COUNT, _ROW_ONE_HOT_SIZE, _STEP_ONE_HOT_SIZE = 44, 16, 4
QUERY_FEATURE_COUNT = _SCALAR_COUNT + _ROW_ONE_HOT_SIZE + _STEP_ONE_HOT_SIZE
_WAITING_TIME, _WAITING_RATIO, _WAITING_FEATURE_COUNT = range(3)  # for each of `waiting_types`


def count_scalars(vocab: CompiledVocabulary) -> int:
    """Return the number of inputs that follow the embedding sums: the waiting features, then the query's own."""
    return _WAITING_FEATURE_COUNT * len(vocab.waiting_types) + QUERY_FEATURE_COUNT


def count_conditions(vocab: CompiledVocabulary) -> int:
    """Return the number of distinct values of `condition_index`."""
    return len(vocab.features) + (vocab.stop_token if vocab.has_timeline else 0)


@compiled_step
def compute_features(
    vocab: CompiledVocabulary, state: State, batch_index: int, query_batch: QueryBatch, row: int
) -> None:
    """Fill `row` of `query_batch` with the query, scalar features and bias terms for the patient's next token."""
    patient_state, query = state.patients[batch_index], query_batch.queries[row]
    feature = vocab.features[patient_state.feature]
    feature_history = state.history[batch_index, patient_state.feature]
    scalars = query_batch.inputs[row, -QUERY_FEATURE_COUNT:]
    query.feature = patient_state.feature
    query.condition_index = patient_state.feature
    query.value_count = feature_history.count
    query.time = patient_state.time
    query.calendar_time = patient_state.origin + patient_state.time
    query.profile_index = (
        vocab.event_types[patient_state.event_type].profile_index if patient_state.feature == vocab.gap_feature else 0
    )
    query.tokens_start = 0
    query.tokens_stop = feature.size
    query.last_bin_fraction = 1.0
    query.terms_start = query_batch.term_count[0]
    query.time_left = min(patient_state.time_limit - patient_state.time, 1e300)
    _compute_progress_features(vocab, state, batch_index, scalars)
    if feature_history.count:
        scalars[_HAS_HISTORY] = 1
        scalars[_LOG_VALUE_COUNT] = math.log(1 + feature_history.count) / 2
        scalars[_TIME_SINCE_VALUE] = _scale_time(vocab, patient_state.time - feature_history.last_time)
        if feature.is_numeric:
            _compute_series_features(feature_history, query, scalars)
    if patient_state.feature == vocab.event_type_feature:
        restrict_event_types(vocab, patient_state, query, query_batch)
        add_rate_biases(vocab, state, batch_index, query.tokens_start, query_batch)
    elif patient_state.feature > vocab.event_type_feature or patient_state.feature == vocab.end_feature:
        _restrict_bins(vocab, feature, patient_state.time_limit - patient_state.time, query)
    query.allows_exact_token = (
        patient_state.feature == vocab.gap_feature and patient_state.next_phase_time <= patient_state.time_limit
    )
    if feature.source != NONE:
        source_history = state.history[batch_index, feature.source]
        query.allows_exact_token = scalars[_HAS_NEW_SOURCE] = (
            source_history.last_position > feature_history.last_position
        )
        # A first value is likely to be near its source, even if not a copy.
        if source_history.count and not feature_history.count:
            query.last_score = query.moving_average = scalars[_LAST_SCORE] = vocab.normal_scores[
                vocab.features[feature.source].first_token + source_history.last_token
            ]
    if feature.is_numeric:
        add_numeric_biases(vocab, state, batch_index, query_batch)
    else:
        add_category_biases(vocab, state, batch_index, query.tokens_start, query_batch)
    if patient_state.feature >= vocab.event_type_feature:
        add_trigger_biases(vocab, state, batch_index, query, query_batch)
        _compute_waiting_features(vocab, state, batch_index, query_batch.inputs[row, :-QUERY_FEATURE_COUNT])
    query.terms_stop = query_batch.term_count[0]


@compiled_step
def _compute_waiting_features(vocab: CompiledVocabulary, state: State, batch_index: int, inputs: Array) -> None:
    """Write, at the end of `inputs`, how long each event type that still has rows to come has been absent.

    A step has to be placed for an overdue test before the biases of event types can choose that test.
    """
    patient_state = state.patients[batch_index]
    time_left = max(patient_state.time_limit - patient_state.time, 0.0) + vocab.min_gap
    for index in range(len(vocab.waiting_types) if patient_state.step_count else 0):
        row_count = state.row_counts[batch_index, vocab.event_types[vocab.waiting_types[index]].count_feature_index]
        if row_count.observed < row_count.upper_bound:
            elapsed = patient_state.time - (row_count.last_time if row_count.observed else patient_state.start_time)
            remaining_count = max((row_count.lower_bound + row_count.upper_bound) / 2 - row_count.observed, 0.4)
            features = inputs[len(inputs) - _WAITING_FEATURE_COUNT * (index + 1) :]
            features[_WAITING_TIME] = 0.2 + math.sqrt(max(elapsed, 0.0) / vocab.time_scale) / 2
            ratio = max(elapsed, 0.0) * remaining_count / time_left
            features[_WAITING_RATIO] = 2 * ratio / (1 + ratio)


@compiled_step
def _compute_series_features(feature_history: Any, query: Any, scalars: Array) -> None:
    count = feature_history.count
    query.last_score = feature_history.last_score
    query.moving_average = feature_history.moving_average
    query.mean = feature_history.mean * count / (count + 0.5)
    query.min_score = feature_history.min_score
    query.max_score = feature_history.max_score
    query.inverse_volatility = count / (feature_history.total_variation + 0.5)
    scalars[_LAST_SCORE] = query.last_score
    scalars[_MOVING_AVERAGE] = query.moving_average
    scalars[_MEAN_SCORE] = query.mean
    scalars[_MIN_SCORE] = feature_history.min_score
    scalars[_MAX_SCORE] = feature_history.max_score
    scalars[_LAST_CHANGE] = feature_history.last_change
    scalars[_LOG_VOLATILITY] = math.log((feature_history.total_variation + 0.5) / count) / 2
    scalars[_LOG_VARIANCE] = math.log((feature_history.squared_deviations + 0.2) / count) / 3
    scalars[_REPEAT_FRACTION] = feature_history.repeat_count / max(count - 1, 1)
    scalars[_REPEAT_RATE] = feature_history.repeat_rate
    scalars[_ABS_RESIDUAL] = abs(feature_history.last_score - feature_history.moving_average)


@compiled_step
def _compute_progress_features(vocab: CompiledVocabulary, state: State, batch_index: int, scalars: Array) -> None:
    """Write the features that describe the position in the patient's sequence."""
    patient_state = state.patients[batch_index]
    time = patient_state.time
    time_left = patient_state.time_limit - patient_state.time
    visit_time_left = patient_state.visit_end - patient_state.time
    if vocab.has_timeline and patient_state.feature != vocab.end_feature and time_left < np.inf:
        scalars[_LOG_TIME_LEFT] = _scale_time(vocab, time_left)
        scalars[_TIME_LEFT] = min(max(time_left, 0.0) / vocab.time_scale, 6.0) / 2
    if patient_state.step_count:
        scalars[_TIME] = min(max(time / vocab.time_scale, -6.0), 6.0) / 2
        scalars[_LOG_TIME] = math.copysign(_scale_time(vocab, abs(time)), time)
        scalars[_IS_TIME_ZERO] = time == 0
        scalars[_LOG_STEP_COUNT] = math.log(1 + patient_state.step_count) / 2
        scalars[_LOG_MEAN_GAP] = _scale_time(vocab, (time - patient_state.start_time) / patient_state.step_count)
        top_entry = state.entries[batch_index, patient_state.top_type_entry]
        scalars[_TOP_IN_STEP] = top_entry.last_step == patient_state.step_count
        scalars[_TOP_ELAPSED] = _scale_time(vocab, time - top_entry.last_time)
        scalars[_TOP_INTERVAL] = _scale_time(vocab, float(top_entry.mean_interval))
        scalars[_TOP_INTERVAL_RATIO] = min(
            (time - top_entry.last_time) / (top_entry.mean_interval + vocab.min_gap), 3.0
        )
        scalars[_TOP_FREQUENCY] = min(top_entry.count / patient_state.step_count, 2.0)
        scalars[_LOG_ROWS_PER_STEP] = math.log((1 + patient_state.row_count) / patient_state.step_count)
        scalars[_PHASE_STRENGTH] = patient_state.phase_strength * (2 * (patient_state.on_phase_mask & 1) - 1)
        scalars[_IS_ON_PHASE] = patient_state.on_phase_mask & 1
        if patient_state.next_phase_time > time:
            scalars[_PERIODS_TO_PHASE] = (patient_state.next_phase_time - time) / vocab.period
            scalars[_TIME_TO_PHASE] = _scale_time(vocab, patient_state.next_phase_time - time)
            scalars[_PHASE_PAST_LIMIT] = patient_state.next_phase_time > patient_state.time_limit
        scalars[_LOG_MATCHING_STEPS] = math.log(1 + count_bits(patient_state.matching_step_mask)) / 2
    scalars[_LOG_ROWS_IN_STEP] = math.log(1 + patient_state.rows_in_step) / 2
    scalars[_LOG_ROW_COUNT] = math.log(1 + patient_state.row_count) / 3
    if visit_time_left < np.inf:
        has_ended = 1 if visit_time_left < 0 else 0
        scalars[_VISIT_STATUS + has_ended] = 1
        scalars[_VISIT_END_DISTANCE + has_ended] = _scale_time(vocab, abs(visit_time_left))
    remaining_rows, expected_rows = patient_state.remaining_rows, patient_state.expected_rows
    if expected_rows:
        scalars[_LOG_REMAINING_ROWS] = math.log(1 + remaining_rows) / 2
        scalars[_REMAINING_FRACTION] = remaining_rows / expected_rows
        scalars[_NO_ROWS_REMAINING] = remaining_rows == 0
        scalars[_TIME_PER_REMAINING_ROW] = (
            _scale_time(vocab, time_left / (remaining_rows + 1)) if time_left < np.inf else 0
        )
    scalars[_SCALAR_COUNT + min(patient_state.rows_in_table, _ROW_ONE_HOT_SIZE - 1)] = 1
    scalars[_SCALAR_COUNT + _ROW_ONE_HOT_SIZE + min(patient_state.step_count, _STEP_ONE_HOT_SIZE - 1)] = 1


@compiled_step
def _scale_time(vocab: CompiledVocabulary, time: float) -> float:
    """Map a duration to a log scale on which the timeline's range is 2."""
    return 2 * math.log(1 + max(time, 0.0) / vocab.min_gap) / math.log(1 + 5 * vocab.time_scale / vocab.min_gap)


@compiled_step
def _restrict_bins(vocab: CompiledVocabulary, feature: Any, time_left: float, query: Any) -> None:
    """Exclude the bins that start after `time_left`."""
    while (
        query.tokens_stop > FIRST_BIN
        and vocab.tokens[feature.first_token + query.tokens_stop - 1].lower_bound > time_left + 1e-9
    ):
        query.tokens_stop -= 1
    last_bin = vocab.tokens[feature.first_token + query.tokens_stop - 1]
    if query.tokens_stop > FIRST_BIN and last_bin.upper_bound > time_left:
        query.last_bin_fraction = (max(time_left - last_bin.lower_bound, 0.0) + vocab.min_gap) / (
            last_bin.upper_bound - last_bin.lower_bound + vocab.min_gap
        )
