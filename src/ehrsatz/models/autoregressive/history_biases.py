"""A query's bias terms: one for each way in which a token relates to the patient's history."""

import math
from typing import Any

from ehrsatz.arrays.operations import compiled_step
from ehrsatz.models.autoregressive.compiled_vocabulary import (
    NONE,
    RATE_BUCKETS,
    STOP_BUCKETS,
    TIMED_BUCKETS,
    CompiledVocabulary,
)
from ehrsatz.models.autoregressive.query_batch import MAX_BIASED_TOKENS, QueryBatch
from ehrsatz.models.autoregressive.state import State, get_step_mask, narrow_mask

# An event type's waiting time buckets follow its rate buckets: one block each for its first, second and later rows.
_WAIT_OFFSET = 82
_WAIT_BUCKETS = (RATE_BUCKETS - _WAIT_OFFSET) // 3
_LAST_BIN_BUCKET = 12  # first bucket for a numeric feature's previous bin
# An event type's further buckets and gates; for a range, its first index.
_MATCH_BUCKET, _LAG_GATE, _NEXT_TABLE_GATE, _INTERVAL_BUCKET, _RATE_GATE, WAIT_GATE = 64, 94, 95, 96, 120, 126


@compiled_step
def restrict_event_types(vocab: CompiledVocabulary, patient_state: Any, query: Any, query_batch: QueryBatch) -> None:
    """Set the range of valid event types, and add the bias terms for STOP and for the later tables."""
    table = 0
    if patient_state.event_type != NONE:
        query.tokens_start = vocab.event_types[patient_state.event_type].min_next_type
        table = min(vocab.event_types[patient_state.event_type].table, 1)
        query.condition_index = (
            len(vocab.features) + patient_state.event_type if vocab.has_timeline else patient_state.feature
        )
    query.tokens_stop -= patient_state.step_count > 0 and patient_state.rows_in_step == 0  # a step has at least one row
    # Index the STOP bias by the row counts of the previous and current tables: source forms cap both.
    previous_bucket = (
        17 + table
        if patient_state.step_count
        else min(patient_state.rows_in_step - patient_state.rows_in_table + table, 16)
    )
    bias_index = (
        vocab.tokens[vocab.features[patient_state.feature].first_token + vocab.stop_token].bias_offset
        + 16 * previous_bucket
        + min(patient_state.rows_in_table, 15)
    )
    add_bias_term(query_batch, vocab.stop_token, bias_index, vocab.bucket_count - 1, 1.0)
    if vocab.stop_token and vocab.event_types[max(patient_state.event_type, 0)].next_table_start < vocab.stop_token:
        query.next_table_start = vocab.event_types[max(patient_state.event_type, 0)].next_table_start
        gate_index = _NEXT_TABLE_GATE if vocab.has_timeline else vocab.bucket_count - 2
        add_bias_term(query_batch, query.next_table_start, bias_index + STOP_BUCKETS, gate_index, 1.0)


@compiled_step
def add_bias_term(query_batch: QueryBatch, token: int, bias_index: int, gate_index: int, weight: float) -> None:
    term = query_batch.bias_terms[query_batch.term_count[0]]
    term.token, term.bias_index, term.gate_index, term.weight = token, bias_index, gate_index, weight
    term.group = NONE
    query_batch.term_count[0] += 1


@compiled_step
def _add_bucket_bias(query_batch: QueryBatch, token: int, bias_offset: int, bucket: int) -> None:
    add_bias_term(query_batch, token, bias_offset + bucket, bucket, 1.0)


@compiled_step
def add_numeric_biases(vocab: CompiledVocabulary, state: State, batch_index: int, query_batch: QueryBatch) -> None:
    """Add a bias term for each bin that occurred earlier: a patient's values and gaps tend to repeat."""
    patient_state = state.patients[batch_index]
    feature, feature_history = vocab.features[patient_state.feature], state.history[batch_index, patient_state.feature]
    bias_offset = vocab.tokens[feature.first_token].bias_offset
    bin_counts = state.bin_counts[batch_index, feature.first_token :]
    for token in range(feature.size if feature_history.count else 0):
        count = bin_counts[token]
        if count:
            frequency_level = (
                (10 * count > feature_history.count)
                + (4 * count > feature_history.count)
                + (2 * count > feature_history.count)
            )
            bucket = (
                _LAST_BIN_BUCKET + (count > 1)
                if token == feature_history.last_token
                else 4 * ((count > 1) + (count > 3)) + frequency_level
            )
            _add_bucket_bias(query_batch, token, bias_offset, bucket)


@compiled_step
def add_category_biases(
    vocab: CompiledVocabulary, state: State, batch_index: int, tokens_start: int, query_batch: QueryBatch
) -> None:
    """Add bias terms for the frequency and recency of each token that occurred earlier.

    An event type also gets terms for its elapsed time relative to its mean interval, and for its occurrence in the
    matching earlier steps.
    """
    patient_state, entries = state.patients[batch_index], state.entries[batch_index]
    feature_history = state.history[batch_index, patient_state.feature]
    first_token = vocab.features[patient_state.feature].first_token
    matching_step_mask = patient_state.matching_step_mask
    index = feature_history.first_entry
    remaining_tokens = MAX_BIASED_TOKENS
    while index and remaining_tokens:
        entry, index = entries[index], entries[index].next
        token, count, elapsed = int(entry.token), entry.count, patient_state.time - entry.last_time
        if token < tokens_start:
            continue
        bias_offset, remaining_tokens = vocab.tokens[first_token + token].bias_offset, remaining_tokens - 1
        if not patient_state.step_count:
            bucket = min(count - 1, 6) * 2 + (token == feature_history.last_token)
            _add_bucket_bias(query_batch, token, bias_offset, bucket)
            continue
        recency_level = (
            int(token == feature_history.last_token)
            if entry.last_step == patient_state.step_count
            else _get_log_bucket(elapsed / vocab.time_scale)
        )
        bucket = 16 * ((count > 1) + (count > 6) + (count > 21)) + recency_level
        _add_bucket_bias(query_batch, token, bias_offset, bucket)
        if patient_state.feature != vocab.event_type_feature or entry.last_step == patient_state.step_count:
            continue
        if matching_step_mask:
            step_mask = get_step_mask(entry, patient_state.step_count)
            match_count, hit_count = count_bits(matching_step_mask), count_bits(matching_step_mask & step_mask)
            hit_level = (
                (hit_count > 0)
                + (3 * hit_count > match_count)
                + (3 * hit_count > 2 * match_count)
                + (hit_count == match_count)
            )
            support_level = (match_count > 1) + (match_count > 5)
            in_last_match = matching_step_mask & -matching_step_mask & step_mask != 0
            bucket = _MATCH_BUCKET + 10 * support_level + 2 * hit_level + in_last_match
            _add_bucket_bias(query_batch, token, bias_offset, bucket)
            matching_step_mask = (
                narrow_mask(matching_step_mask, ~step_mask) if vocab.is_unordered[token] else matching_step_mask
            )
        if entry.mean_interval:
            ratio = elapsed / entry.mean_interval
            level = (
                (ratio > 0.2)
                + (ratio > 0.45)
                + (ratio > 0.7)
                + (ratio > 0.9)
                + (ratio > 1.2)
                + (ratio > 2)
                + (ratio > 4)
            )
            last_interval_level = (elapsed > entry.last_interval - vocab.min_gap / 2) + (
                elapsed > entry.last_interval + vocab.min_gap / 2
            )
            _add_bucket_bias(query_batch, token, bias_offset, _INTERVAL_BUCKET + 3 * level + last_interval_level)


@compiled_step
def add_rate_biases(
    vocab: CompiledVocabulary, state: State, batch_index: int, tokens_start: int, query_batch: QueryBatch
) -> None:
    """Add bias terms for each event type that has a count feature.

    They depend on the rate needed to reach the count, the elapsed time relative to that rate, and the waiting time.
    """
    patient_state, first_token = state.patients[batch_index], vocab.features[vocab.event_type_feature].first_token
    duration = max(patient_state.time_limit - patient_state.start_time, 0.0) + vocab.min_gap
    for event_type in vocab.counted_types:
        if event_type < tokens_start or not patient_state.step_count:
            continue
        row_count = state.row_counts[batch_index, vocab.event_types[event_type].count_feature_index]
        bucket = 80
        gate_index = 0
        bias_offset = vocab.tokens[first_token + event_type].bias_offset + TIMED_BUCKETS
        if row_count.observed < row_count.upper_bound:
            interval = (max(patient_state.time_limit - patient_state.time, 0.0) + vocab.min_gap) / max(
                (row_count.lower_bound + row_count.upper_bound) / 2 - row_count.observed, 0.4
            )
            elapsed = patient_state.time - (row_count.last_time if row_count.observed else vocab.min_time)
            interval_ratio = (
                patient_state.time - (row_count.last_time if row_count.observed else patient_state.start_time)
            ) / interval
            wait_bucket = min(max(int(elapsed / (5 * vocab.time_scale) * _WAIT_BUCKETS), 0), _WAIT_BUCKETS - 1)
            bias_index = bias_offset + _WAIT_OFFSET + wait_bucket + _WAIT_BUCKETS * min(int(row_count.observed), 2)
            add_bias_term(query_batch, event_type, bias_index, WAIT_GATE, 1.0)
            log_rate_ratio = math.log(duration / interval / (row_count.lower_bound + row_count.upper_bound) * 2)
            add_bias_term(
                query_batch, event_type, bias_offset + RATE_BUCKETS - 1, _LAG_GATE, min(max(log_rate_ratio, -2.0), 4.0)
            )
            level = (interval_ratio > 0.3) + (interval_ratio > 0.7) + (interval_ratio > 1.2) + (interval_ratio > 3)
            gate_index = 1 + level
            bucket = (
                10 * (_get_log_bucket(interval / vocab.time_scale / 1.5) // 2)
                + 2 * level
                + (row_count.observed < row_count.lower_bound)
            )
        add_bias_term(
            query_batch, event_type, bias_offset + bucket + (row_count.upper_bound == 0), _RATE_GATE + gate_index, 1.0
        )


@compiled_step
def _get_log_bucket(ratio: float) -> int:
    """Return a bucket from 2 to 15 for `ratio`; successive buckets differ by a factor of sqrt(2)."""
    level, squared = 2, ratio * ratio * 512
    for power in (8, 4, 2, 1):
        if squared >= 2 ** (power - 1):
            level, squared = level + power, squared / 2**power
    return min(level, 15)


@compiled_step
def count_bits(bits: int) -> int:
    count = 0
    while bits:
        bits, count = bits & (bits - 1), count + 1
    return count
