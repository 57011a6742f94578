"""The mask of invalid tokens in sampling. The network learns to avoid nearly all of them; the mask removes the rest."""

from typing import Any, NamedTuple

import numpy as np

from ehrsatz.arrays import Array, RecordSpec
from ehrsatz.arrays.operations import compiled_step, compute_offsets
from ehrsatz.arrays.token_sequences import COPY, END, ON_PHASE, SAME, TO_LIMIT, TO_ZERO, Vocabulary
from ehrsatz.arrays.token_statistics import TokenStatistics
from ehrsatz.models.autoregressive.compiled_vocabulary import NONE, CompiledVocabulary
from ehrsatz.models.autoregressive.state import State

# Relative deviation allowed from a count feature, so that the network chooses the exact end of a sequence.
_COUNT_TOLERANCE = 0.15
PATIENT_SCOPE, ROW_SCOPE = range(2)  # how long a token group stays masked


class TokenMask(NamedTuple):
    token_occurs: Array  # (tokens,)
    type_occurs: Array  # (2, event types): in untimed rows, in timed rows
    forbidden_before_origin: Array
    forbidden_offsets: Array  # (scopes, groups + 1): the range of `forbidden_groups` that each token group masks
    forbidden_groups: Array
    scope_ids: Array  # (batch, scopes): incremented for each new patient or row
    masked_ids: Array  # (batch, scopes, groups): a group is masked while this equals its scope id
    enforce_counts: Array  # (count features, 2): whether untimed, or timed, rows must continue until the count is met
    count_quantiles: Array  # (batch,): where enforced row counts lie within their bins, or NaN for anywhere
    # Indexed by the previous event type (last element: none). A greater token would skip a required table.
    max_type: Array
    min_untimed_rows: int
    min_steps: int
    max_rows: int


def create_token_mask(vocabulary: Vocabulary, token_statistics: TokenStatistics, batch_size: int) -> TokenMask:
    group_count = len(vocabulary.group_feature)
    record_spec = vocabulary.record_spec
    pair_lists = (token_statistics.forbidden_patient_pairs, token_statistics.forbidden_row_pairs)
    forbidden_offsets = np.array(
        [compute_offsets(np.bincount(pairs[:, 0], minlength=group_count)) for pairs in pair_lists]
    )
    forbidden_offsets[ROW_SCOPE] += len(pair_lists[PATIENT_SCOPE])
    timed_tables = [
        event_type.table_index
        for event_type, row_count in zip(record_spec.event_types, token_statistics.event_row_counts[1], strict=True)
        if row_count
    ]
    return TokenMask(
        token_statistics.token_counts > 0,
        token_statistics.event_row_counts > 0,
        token_statistics.forbidden_before_origin & (not (record_spec.timeline and record_spec.timeline.schedule)),
        forbidden_offsets,
        np.concatenate([pairs[:, 1] for pairs in pair_lists]),
        np.ones((batch_size, 2), np.int32),
        np.zeros((batch_size, 2, group_count), np.int32),
        record_spec.enforce_counts
        & (np.isin(np.arange(len(record_spec.count_features)), timed_tables)[:, None] == [False, True]),
        np.full(batch_size, np.nan),
        _get_max_types(record_spec),
        record_spec.min_untimed_rows,
        record_spec.timeline.min_steps if record_spec.timeline else 0,
        record_spec.max_rows,
    )


def _get_max_types(record_spec: RecordSpec) -> Array:
    tables = np.array([event_type.table_index for event_type in record_spec.event_types], int)
    required = np.intersect1d(record_spec.required_tables, tables)
    last_types = np.append(np.searchsorted(tables, required, "right") - 1, len(tables))
    max_types: Array = last_types[np.searchsorted(required, np.append(tables, NONE), "right")]
    return max_types


@compiled_step
def _get_token_group(vocab: CompiledVocabulary, state: State, batch_index: int, token: int) -> int:
    feature = state.patients[batch_index].feature
    if token == SAME and vocab.features[feature].is_numeric and feature < vocab.event_type_feature:
        token = state.history[batch_index, feature].last_token
    return int(vocab.tokens[vocab.features[feature].first_token + token].group)


@compiled_step
def update_mask(vocab: CompiledVocabulary, state: State, mask: TokenMask, batch_index: int, token: int) -> None:
    """Mask the token groups that never co-occur with `token`. Call before `observe_token`."""
    group = _get_token_group(vocab, state, batch_index, token)
    mask.scope_ids[batch_index, ROW_SCOPE] += state.patients[batch_index].feature >= vocab.event_type_feature
    for scope in range(2):
        for index in range(mask.forbidden_offsets[scope, group], mask.forbidden_offsets[scope, group + 1]):
            mask.masked_ids[batch_index, scope, mask.forbidden_groups[index]] = mask.scope_ids[batch_index, scope]


@compiled_step
def is_token_allowed(
    vocab: CompiledVocabulary, state: State, mask: TokenMask, batch_index: int, token: int, strict: bool
) -> bool:
    """Return whether `token` passes the mask. Without `strict`, reject only tokens that cannot be decoded."""
    patient_state = state.patients[batch_index]
    token_id = vocab.features[patient_state.feature].first_token + token
    at_max_rows = patient_state.row_count >= mask.max_rows
    is_allowed = mask.token_occurs[token_id] or (token == COPY and vocab.features[patient_state.feature].source != NONE)
    if patient_state.feature == vocab.event_type_feature:
        if token < vocab.stop_token:
            is_allowed = mask.type_occurs[min(patient_state.step_count, 1), token] and not at_max_rows
            is_allowed &= not (strict and patient_state.time < 0 and mask.forbidden_before_origin[token])
            is_allowed &= not (strict and _is_outside_window(vocab, state, batch_index, token))
            if strict and is_allowed and vocab.event_types[token].count_feature_index != NONE:
                is_allowed = _is_below_count(state, mask, batch_index, vocab.event_types[token].count_feature_index)
        elif strict and not patient_state.step_count:
            is_allowed = patient_state.row_count >= mask.min_untimed_rows and not _has_missing_rows(
                vocab, state, mask, batch_index
            )
        is_allowed &= not strict or patient_state.step_count > 0 or token <= mask.max_type[patient_state.event_type]
    elif patient_state.feature > vocab.event_type_feature:
        has_missing_rows = strict and _has_missing_rows(vocab, state, mask, batch_index)
        at_max_rows |= strict and _has_all_rows(vocab, state, mask, batch_index)
        if token == END:
            is_allowed = (
                at_max_rows or not strict or (patient_state.step_count >= mask.min_steps and not has_missing_rows)
            )
        else:
            is_allowed = (
                (is_allowed or token == ON_PHASE)
                and not at_max_rows
                and (token != TO_ZERO or patient_state.time < 0 <= patient_state.time_limit)
            )
            is_allowed &= token != TO_LIMIT or patient_state.time < patient_state.time_limit
            if has_missing_rows and patient_state.feature == vocab.gap_feature:  # leave time for the remaining rows
                is_allowed &= (
                    token >= ON_PHASE
                    and vocab.tokens[token_id].lower_bound < (patient_state.time_limit - patient_state.time) / 3
                )
    if strict and is_allowed:
        group = _get_token_group(vocab, state, batch_index, token)
        for scope in range(2):
            is_allowed &= mask.masked_ids[batch_index, scope, group] != mask.scope_ids[batch_index, scope]
    return bool(is_allowed)


@compiled_step
def _is_outside_window(vocab: CompiledVocabulary, state: State, batch_index: int, event_type: int) -> bool:
    """Return whether `event_type` occurs only within a window after its cause, and the current step is not in one."""
    patient_state, tolerance = state.patients[batch_index], vocab.min_gap / 2
    for index in range(len(vocab.triggers) if patient_state.step_count else 0):
        trigger, elapsed = vocab.triggers[index], patient_state.time - state.trigger_times[batch_index, index].cause
        if trigger.is_exclusive and trigger.effect == event_type and elapsed > 0:
            return not trigger.min_lag - tolerance <= elapsed <= trigger.max_lag + tolerance
    return False


@compiled_step
def _has_missing_rows(vocab: CompiledVocabulary, state: State, mask: TokenMask, batch_index: int) -> bool:
    """Return whether an enforced row count is unmet and the current token could end those rows."""
    is_timed = 1 if state.patients[batch_index].feature > vocab.event_type_feature else 0
    for index in range(len(vocab.count_features)):
        row_count = state.row_counts[batch_index, index]
        min_count = _get_count_limit(row_count, mask.count_quantiles[batch_index], row_count.lower_bound)
        if mask.enforce_counts[index, is_timed] and row_count.observed < (1 - _COUNT_TOLERANCE) * min_count:
            return True
    return False


@compiled_step
def _has_all_rows(vocab: CompiledVocabulary, state: State, mask: TokenMask, batch_index: int) -> bool:
    """Return whether row counts are enforced, and no table with timed rows may have another."""
    for index in range(len(vocab.count_features)):
        if mask.enforce_counts[index, 1] and _is_below_count(state, mask, batch_index, index):
            return False
    return not np.isnan(mask.count_quantiles[batch_index])


@compiled_step
def _is_below_count(state: State, mask: TokenMask, batch_index: int, count_index: int) -> bool:
    row_count = state.row_counts[batch_index, count_index]
    max_count = _get_count_limit(row_count, mask.count_quantiles[batch_index], row_count.upper_bound)
    return bool(row_count.observed + 1 <= (1 + _COUNT_TOLERANCE) * max_count)


@compiled_step
def _get_count_limit(row_count: Any, quantile: float, default: float) -> float:
    """Return the count at `quantile` of the sampled bin. A record that may use the whole bin drifts to its limits."""
    count = row_count.lower_bound + np.floor(quantile * (row_count.upper_bound + 1 - row_count.lower_bound))
    return default if np.isnan(quantile) else float(count)
