"""The state of a partial patient sequence, and its update for each token.

Training and sampling both call `reset_state` and `observe_token`, so the network gets the same inputs in both. There is
no recurrence: the state is counts, running statistics and embedding sums.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compiled_step, make_struct_dtype
from ehrsatz.arrays.token_sequences import END, FIRST_BIN, MISSING, SAME
from ehrsatz.models.autoregressive.compiled_vocabulary import (
    AGGREGATE_SUM,
    DECAYED_SUM,
    LATEST_SUM,
    NONE,
    PREVIOUS_STEP_SUM,
    ROW_SUM,
    STATIC_SUM,
    STEP_SUM,
    CompiledVocabulary,
)
from ehrsatz.models.autoregressive.tape import (
    FIRST_OCCURRENCE,
    Tape,
    add_embedding,
    append_marker,
    clear_sum,
    combine_sums,
)
from ehrsatz.models.autoregressive.time_embeddings import count_time_embeddings, embed_time

STEP_MASK_BITS = 62  # number of recent time steps that a step mask covers, one bit each
_PHASE_COUNT = 5
_PHASE, _WEIGHT = range(2)  # last axis of `State.phases`
_DECAY = 0.85  # of `DECAYED_SUM`, per time step
# A feature's slope embeddings, each multiplied by a scalar statistic.
_VALUE, _RESIDUAL, _MEAN, _COUNT, _SPREAD, _SLOPE_COUNT = range(6)

_PATIENT = make_struct_dtype(
    origin=float,  # of the time axis, in epoch seconds
    time=float,
    start_time=float,
    time_limit=float,
    visit_end=float,  # end time of the current visit
    feature=int,  # of the next token, or NONE
    token_count=int,
    static_count=int,
    step_count=int,
    row_count=int,
    rows_in_step=int,
    rows_in_table=int,
    event_type=int,
    row_feature_index=int,
    entry_count=int,  # used elements of `State.entries`
    next_phase_time=float,  # next time with the dominant phase; NaN if the current step has that phase
    expected_rows=float,  # according to the count features
    remaining_rows=float,  # of `expected_rows`
    phase_strength=float,  # decayed fraction of steps with the dominant phase
    on_phase_mask=int,  # step mask of the steps with the dominant phase
    top_type_entry=int,  # entry index of the patient's most frequent event type
    matching_step_mask=int,  # step mask of the earlier steps that began like the current step
)
_FEATURE_HISTORY = make_struct_dtype(
    first_entry=np.int32,  # head of the feature's linked list in `State.entries`
    **dict.fromkeys(("count", "last_token", "summed_embedding", "last_position"), np.int32),
    **dict.fromkeys(("last_time", "last_score", "last_change", "moving_average", "mean"), np.float32),
    **dict.fromkeys(("squared_deviations", "min_score", "max_score"), np.float32),
    **dict.fromkeys(("total_variation", "repeat_count", "repeat_rate", "summed_score"), np.float32),
)
_TOKEN_ENTRY = make_struct_dtype(
    step_mask=int,  # bit b is set if the token occurred b steps before `last_step`
    **dict.fromkeys(("token", "next", "count", "last_step"), np.int32),
    **dict.fromkeys(("last_time", "last_interval", "mean_interval"), np.float32),
)
_ROW_COUNT = make_struct_dtype(observed=float, lower_bound=float, upper_bound=float, last_time=float)
_TRIGGER_TIMES = make_struct_dtype(cause=float, effect=float)  # of the latest rows; -inf if there is none


class State(NamedTuple):
    """Per-patient state. The first axis of every array is the batch index."""

    patients: Array
    history: Array  # (batch, features + 1); the last element stays zero
    # (batch, max_entries + 1): observed categorical and gap tokens, in one sorted linked list per feature. Entry 0
    # stays zero.
    entries: Array
    bin_counts: Array  # (batch, tokens): occurrences of each numeric token; valid only after the feature's first value
    phases: Array  # (batch, _PHASE_COUNT, 2): the most frequent recent phases (time modulo period), and their weights
    row_counts: Array  # (batch, count features)
    trigger_times: Array  # (batch, triggers)


def create_state(vocab: CompiledVocabulary, batch_size: int, max_entries: int) -> State:
    return State(
        np.zeros(batch_size, _PATIENT),
        np.zeros((batch_size, len(vocab.features) + 1), _FEATURE_HISTORY),
        np.zeros((batch_size, max_entries + 1), _TOKEN_ENTRY),
        np.zeros((batch_size, len(vocab.tokens)), np.int32),
        np.zeros((batch_size, _PHASE_COUNT, 2)),
        np.zeros((batch_size, len(vocab.count_features)), _ROW_COUNT),
        np.zeros((batch_size, len(vocab.triggers)), _TRIGGER_TIMES),
    )


def get_embedding_scales(vocab: CompiledVocabulary) -> Array:
    """Return each embedding's initial standard deviation, shape (embeddings,).

    The order is two blocks of token embeddings (occurrence, then count), each feature's slopes, and the time
    embeddings. Numeric tokens and knots start small, so that smooth effects are learned first.
    """
    sizes = 2 * vocab.embedding_count, _SLOPE_COUNT * len(vocab.features), count_time_embeddings(vocab)
    scales = np.repeat(np.array([0.2, 0.3, 0.02], np.float32), sizes)
    scales[vocab.tokens["embedding_index"][vocab.normal_scores != 0]] = 0.02
    return scales


@compiled_step
def reset_state(vocab: CompiledVocabulary, state: State, batch_index: int, tape: Tape) -> None:
    patient_state, history = state.patients[batch_index], state.history[batch_index]
    patient_state.origin = patient_state.time = 0.0
    patient_state.time_limit = np.inf
    patient_state.visit_end = np.inf
    patient_state.event_type = NONE
    patient_state.token_count = patient_state.static_count = patient_state.step_count = patient_state.row_count = 0
    patient_state.rows_in_step = patient_state.rows_in_table = 0
    patient_state.entry_count = patient_state.top_type_entry = 0
    patient_state.matching_step_mask = patient_state.on_phase_mask = 0
    patient_state.next_phase_time = np.nan
    patient_state.phase_strength = 0.0
    patient_state.expected_rows = 0.0
    patient_state.remaining_rows = 0.0
    for phase in range(_PHASE_COUNT):
        state.phases[batch_index, phase, _WEIGHT] = 0
    for index in range(len(vocab.triggers)):
        state.trigger_times[batch_index, index].cause = state.trigger_times[batch_index, index].effect = -np.inf
    for feature in range(len(vocab.features)):
        history[feature] = history[-1]
    for sum_index in vocab.sum_indices:
        clear_sum(tape, sum_index)
    patient_state.feature = (
        vocab.static_features[0] if len(vocab.static_features) else _start_events(vocab, state, batch_index)
    )


@compiled_step
def _start_events(vocab: CompiledVocabulary, state: State, batch_index: int) -> int:
    """Initialize the row counts and time limit after the static features, and return the next feature."""
    patient_state = state.patients[batch_index]
    for index in range(len(vocab.count_features)):
        feature, row_count = vocab.count_features[index], state.row_counts[batch_index, index]
        token = vocab.tokens[vocab.features[feature].first_token + state.history[batch_index, feature].last_token]
        row_count.observed, row_count.lower_bound, row_count.upper_bound = 0, token.lower_bound, token.upper_bound
        patient_state.remaining_rows = patient_state.expected_rows = (
            patient_state.expected_rows + (token.lower_bound + token.upper_bound) / 2
        )
    if vocab.has_timeline:
        time_limit = patient_state.time_limit = min(patient_state.time_limit, vocab.max_time)
        if len(vocab.schedule):
            patient_state.time_limit = -1
            for time in vocab.schedule:
                patient_state.time_limit += time <= time_limit + 1e-9
    return vocab.event_type_feature if vocab.has_untimed_rows else vocab.start_feature if vocab.has_timeline else NONE


@compiled_step
def observe_token(
    vocab: CompiledVocabulary, state: State, batch_index: int, token: int, value: float, tape: Tape
) -> None:
    """Update the state with the current feature's `token`, and advance to the next feature, or to NONE at the end."""
    patient_state, sum_indices = state.patients[batch_index], vocab.sum_indices
    feature = patient_state.feature
    if feature == vocab.event_type_feature and token == vocab.stop_token:
        patient_state.feature = (
            vocab.gap_feature if patient_state.step_count else vocab.start_feature if vocab.has_timeline else NONE
        )
    elif feature > vocab.event_type_feature and token == END:
        patient_state.feature = NONE
    else:
        if feature > vocab.event_type_feature:
            _start_step(patient_state, value, sum_indices, tape)
            embed_time(vocab, patient_state, 2 * vocab.embedding_count + _SLOPE_COUNT * len(vocab.features), tape)
            if vocab.period:
                _update_phase(vocab, patient_state, state.phases[batch_index])
        elif feature == vocab.event_type_feature:
            _start_row(vocab, state, batch_index, token, tape)
        elif patient_state.static_count < len(vocab.static_features):
            clear_sum(tape, sum_indices[ROW_SUM])
        _update_history(vocab, state, batch_index, token, tape)
        _advance_feature(vocab, state, batch_index, token, value, tape)


@compiled_step
def _start_step(patient_state: Any, time: float, sum_indices: Array, tape: Tape) -> None:
    combine_sums(tape, sum_indices[DECAYED_SUM], _DECAY, sum_indices[PREVIOUS_STEP_SUM], 2 * (1 - _DECAY))
    combine_sums(tape, sum_indices[PREVIOUS_STEP_SUM], 0.0, sum_indices[STEP_SUM], 1.0)
    combine_sums(tape, sum_indices[PREVIOUS_STEP_SUM], 1.0, sum_indices[ROW_SUM], 1.0)
    clear_sum(tape, sum_indices[STEP_SUM])
    clear_sum(tape, sum_indices[ROW_SUM])
    patient_state.time, patient_state.start_time = time, patient_state.start_time if patient_state.step_count else time
    patient_state.step_count += 1
    patient_state.rows_in_step = 0
    patient_state.rows_in_table = 0
    patient_state.event_type = NONE
    patient_state.matching_step_mask = (1 << min(patient_state.step_count, STEP_MASK_BITS)) - 2


@compiled_step
def _update_phase(vocab: CompiledVocabulary, patient_state: Any, phases: Array) -> None:
    """Update the patient's dominant phase (`time` modulo `period`) and the next time with that phase.

    A ward that charts hourly keeps its phase despite events in between.
    """
    phase = np.rint(patient_state.time / vocab.min_gap) % np.rint(vocab.period / vocab.min_gap)
    current = dominant_index = 0
    for index in range(_PHASE_COUNT):
        phases[index, _WEIGHT] *= 0.95
        current = index if phases[index, _WEIGHT] < phases[current, _WEIGHT] else current
    for index in range(_PHASE_COUNT):
        current = index if phases[index, _WEIGHT] and phases[index, _PHASE] == phase else current
    phases[current, _WEIGHT] = 1 + phases[current, _WEIGHT] * (phases[current, _PHASE] == phase)
    phases[current, _PHASE] = phase
    for index in range(_PHASE_COUNT):
        dominant_index = index if phases[index, _WEIGHT] > phases[dominant_index, _WEIGHT] else dominant_index
    ticks_to_phase = (phases[dominant_index, _PHASE] - phase) % np.rint(vocab.period / vocab.min_gap)
    patient_state.next_phase_time = patient_state.time + ticks_to_phase * vocab.min_gap if ticks_to_phase else np.nan
    patient_state.phase_strength = (
        phases[dominant_index, _WEIGHT] * 0.05 / (1 - 0.95 ** float(patient_state.step_count + 1))
    )
    patient_state.on_phase_mask = (patient_state.on_phase_mask << 1 | (ticks_to_phase == 0)) & (
        (1 << STEP_MASK_BITS) - 1
    )
    patient_state.matching_step_mask = narrow_mask(
        patient_state.matching_step_mask,
        ~patient_state.on_phase_mask if ticks_to_phase else patient_state.on_phase_mask,
    )


@compiled_step
def _start_row(vocab: CompiledVocabulary, state: State, batch_index: int, event_type: int, tape: Tape) -> None:
    patient_state = state.patients[batch_index]
    sum_indices = vocab.sum_indices
    table = vocab.event_types[event_type].table
    # The first untimed row, such as a main diagnosis, has its own sum.
    if patient_state.step_count or patient_state.rows_in_step:
        target = PREVIOUS_STEP_SUM if not patient_state.step_count and patient_state.rows_in_step == 1 else STEP_SUM
        combine_sums(tape, sum_indices[target], 1.0, sum_indices[ROW_SUM], 1.0)
    clear_sum(tape, sum_indices[ROW_SUM])
    patient_state.rows_in_table = (
        patient_state.rows_in_table + 1
        if patient_state.event_type != NONE and vocab.event_types[patient_state.event_type].table == table
        else 1
    )
    patient_state.rows_in_step += 1
    patient_state.row_count += 1
    for index in range(len(vocab.triggers) if patient_state.step_count else 0):
        if event_type == vocab.triggers[index].cause:
            state.trigger_times[batch_index, index].cause = patient_state.time
        elif event_type == vocab.triggers[index].effect:
            state.trigger_times[batch_index, index].effect = patient_state.time
    count_index = vocab.event_types[event_type].count_feature_index
    if count_index != NONE:  # embed the fraction of rows observed and the number remaining
        row_count = state.row_counts[batch_index, count_index]
        slope_offset = 2 * vocab.embedding_count + _SLOPE_COUNT * vocab.count_features[count_index]
        expected_rows = (row_count.lower_bound + row_count.upper_bound) / 2
        remaining_rows = max(expected_rows - row_count.observed, 0.0)
        mean_delta = 2 * min(remaining_rows, 1.0) / max(expected_rows, 1.0)
        count_delta = math.log((1 + remaining_rows) / max(remaining_rows, 1.0)) / 2
        add_embedding(tape, sum_indices[AGGREGATE_SUM], slope_offset + _MEAN, mean_delta)
        add_embedding(tape, sum_indices[AGGREGATE_SUM], slope_offset + _COUNT, count_delta)
        row_count.observed = row_count.observed + 1
        row_count.last_time = patient_state.time
        patient_state.remaining_rows = patient_state.remaining_rows - min(remaining_rows, 1.0)


@compiled_step
def _advance_feature(
    vocab: CompiledVocabulary, state: State, batch_index: int, token: int, value: float, tape: Tape
) -> None:
    patient_state = state.patients[batch_index]
    feature = patient_state.feature
    if vocab.features[feature].is_visit_duration and token != MISSING:
        token_id = vocab.features[feature].first_token + state.history[batch_index, feature].last_token
        patient_state.visit_end = patient_state.time + vocab.tokens[token_id].upper_bound
    if patient_state.static_count < len(vocab.static_features):
        combine_sums(tape, vocab.sum_indices[STATIC_SUM], 1.0, vocab.sum_indices[ROW_SUM], 1.0)
        if token != MISSING and feature in (vocab.origin_feature, vocab.end_feature):
            patient_state.time_limit = value if feature == vocab.end_feature else vocab.calendar_end - value
            patient_state.origin = value if feature == vocab.origin_feature else patient_state.origin
        patient_state.static_count += 1
        patient_state.feature = (
            vocab.static_features[patient_state.static_count]
            if patient_state.static_count < len(vocab.static_features)
            else _start_events(vocab, state, batch_index)
        )
    elif feature > vocab.event_type_feature:
        patient_state.feature = vocab.event_type_feature
    else:
        if feature == vocab.event_type_feature:
            patient_state.event_type, patient_state.row_feature_index = token, vocab.event_types[token].features_start
        patient_state.feature = (
            vocab.row_features[patient_state.row_feature_index]
            if patient_state.row_feature_index < vocab.event_types[patient_state.event_type].features_stop
            else vocab.event_type_feature
        )
        patient_state.row_feature_index += 1


@compiled_step
def _update_history(vocab: CompiledVocabulary, state: State, batch_index: int, token: int, tape: Tape) -> None:
    """Add `token` to the current feature's history and to the embedding sums."""
    patient_state, sum_indices = state.patients[batch_index], vocab.sum_indices
    feature, feature_history = vocab.features[patient_state.feature], state.history[batch_index, patient_state.feature]
    is_repeat = feature.is_numeric and token == SAME and patient_state.feature < vocab.event_type_feature
    token = feature_history.last_token if is_repeat else token
    token_info, score = vocab.tokens[feature.first_token + token], vocab.normal_scores[feature.first_token + token]
    group, embedding_index = token_info.group, token_info.embedding_index
    slope_offset = 2 * vocab.embedding_count + _SLOPE_COUNT * patient_state.feature
    has_value = not feature.is_numeric or token >= FIRST_BIN
    patient_state.token_count += 1
    feature_history.last_position = patient_state.token_count if has_value else feature_history.last_position
    add_embedding(tape, sum_indices[ROW_SUM], embedding_index, 1.0)
    add_embedding(tape, sum_indices[ROW_SUM], slope_offset + _VALUE, float(score))
    if patient_state.static_count < len(vocab.static_features):
        feature_history.count, feature_history.last_token = has_value, token
        append_marker(tape, FIRST_OCCURRENCE, group)
        return

    if has_value:
        occurrence_count = (
            _count_token(vocab, state, batch_index, token)
            if not feature.is_numeric or patient_state.feature > vocab.event_type_feature
            else 0
        )
        if feature.is_numeric:
            # Dense counts: a linked list of many bins would be slow to traverse.
            bin_counts = state.bin_counts[batch_index, feature.first_token :]
            for other_token in range(0 if feature_history.count else feature.size):
                bin_counts[other_token] = 0
            bin_counts[token] += 1
            _update_statistics(feature_history, score, is_repeat, slope_offset, sum_indices, tape)
        elif occurrence_count > 1:
            count_delta = math.log(occurrence_count / (occurrence_count - 1)) / 2
            add_embedding(tape, sum_indices[AGGREGATE_SUM], vocab.embedding_count + embedding_index, count_delta)
        else:
            append_marker(tape, FIRST_OCCURRENCE, group)
            add_embedding(tape, sum_indices[LATEST_SUM], embedding_index, 1.0 if feature.accumulates else 0.0)
        feature_history.count = feature_history.count + 1
        feature_history.last_token = token
        feature_history.last_time = patient_state.time
    if not feature.accumulates and embedding_index + 1 != feature_history.summed_embedding:
        add_embedding(tape, sum_indices[LATEST_SUM], embedding_index, 1.0)
        removal_weight = -1.0 if feature_history.summed_embedding else 0.0
        add_embedding(tape, sum_indices[LATEST_SUM], feature_history.summed_embedding - 1, removal_weight)
    add_embedding(tape, sum_indices[LATEST_SUM], slope_offset + _VALUE, float(score - feature_history.summed_score))
    feature_history.summed_embedding, feature_history.summed_score = embedding_index + 1, score


@compiled_step
def _update_statistics(
    feature_history: Any, score: float, is_repeat: bool, slope_offset: int, sum_indices: Array, tape: Tape
) -> None:
    """Update a numeric feature's running statistics with the normal score `score`."""
    count = feature_history.count
    deviation = score - feature_history.mean
    spread = math.sqrt(feature_history.squared_deviations / (feature_history.count + 1))
    if count:
        add_embedding(
            tape, sum_indices[ROW_SUM], slope_offset + _RESIDUAL, float(score - feature_history.moving_average)
        )
        add_embedding(tape, sum_indices[AGGREGATE_SUM], slope_offset + _COUNT, math.log((count + 1) / count) / 2)
        feature_history.last_change = score - feature_history.last_score
        feature_history.total_variation += abs(feature_history.last_change)
        feature_history.repeat_count += is_repeat
        feature_history.repeat_rate += (is_repeat - feature_history.repeat_rate) * 0.5
    else:
        feature_history.moving_average = feature_history.min_score = feature_history.max_score = score
    feature_history.last_score = score
    feature_history.min_score = min(feature_history.min_score, score)
    feature_history.max_score = max(feature_history.max_score, score)
    feature_history.moving_average += (score - feature_history.moving_average) * 0.35
    feature_history.mean += deviation / (count + 1)
    feature_history.squared_deviations += deviation * (score - feature_history.mean)
    add_embedding(tape, sum_indices[AGGREGATE_SUM], slope_offset + _MEAN, deviation / (count + 1))
    spread_delta = math.sqrt(max(feature_history.squared_deviations, 0.0) / (count + 2)) - spread
    add_embedding(tape, sum_indices[AGGREGATE_SUM], slope_offset + _SPREAD, spread_delta)


@compiled_step
def _count_token(vocab: CompiledVocabulary, state: State, batch_index: int, token: int) -> int:
    """Increment the occurrence count of `token`, and return the new count."""
    patient_state, entries = state.patients[batch_index], state.entries[batch_index]
    feature_history = state.history[batch_index, patient_state.feature]
    is_event_type = patient_state.feature == vocab.event_type_feature
    previous_index, index = 0, feature_history.first_entry
    while index and entries[index].token < token:
        if (
            is_event_type
            and entries[index].token > patient_state.event_type
            and vocab.is_unordered[entries[index].token]
        ):
            patient_state.matching_step_mask = narrow_mask(
                patient_state.matching_step_mask, ~get_step_mask(entries[index], patient_state.step_count)
            )
        previous_index, index = index, entries[index].next
    if not index or entries[index].token != token:
        patient_state.entry_count += 1
        entries[patient_state.entry_count] = entries[0]
        entries[patient_state.entry_count].token = token
        entries[patient_state.entry_count].next = index
        index = patient_state.entry_count
        if previous_index:
            entries[previous_index].next = index
        else:
            feature_history.first_entry = index
    entry = entries[index]
    if patient_state.feature >= vocab.event_type_feature:
        patient_state.matching_step_mask = narrow_mask(
            patient_state.matching_step_mask, get_step_mask(entry, patient_state.step_count)
        )
    if entry.last_step and entry.last_step < patient_state.step_count:
        entry.last_interval = patient_state.time - entry.last_time
        entry.mean_interval += (entry.last_interval - entry.mean_interval) * (0.3 if entry.mean_interval else 1.0)
    entry.step_mask = get_step_mask(entry, patient_state.step_count) | 1
    entry.last_step = patient_state.step_count
    entry.last_time = patient_state.time
    entry.count += 1
    if is_event_type and entry.count > entries[patient_state.top_type_entry].count:
        patient_state.top_type_entry = index
    return int(entry.count)


@compiled_step
def get_step_mask(entry: Any, step: int) -> int:
    """Return a mask whose bit b is set if the entry's token occurred b steps before `step`."""
    shift = step - entry.last_step
    return int((entry.step_mask & ((1 << (STEP_MASK_BITS - shift)) - 1)) << shift) if shift < STEP_MASK_BITS else 0


@compiled_step
def narrow_mask(mask: int, other_mask: int) -> int:
    """Return the intersection of the masks, or `mask` if the intersection is empty."""
    return mask & other_mask if mask & other_mask else mask
