"""Bias terms for the window in which one event type follows another, for both the gap and the event type."""

import math
from typing import Any

from ehrsatz.arrays.operations import compiled_step
from ehrsatz.arrays.token_sequences import END, FIRST_BIN
from ehrsatz.models.autoregressive.compiled_vocabulary import TRIGGER_BUCKETS, CompiledVocabulary
from ehrsatz.models.autoregressive.history_biases import WAIT_GATE, add_bias_term
from ehrsatz.models.autoregressive.query_batch import QueryBatch
from ehrsatz.models.autoregressive.state import State

# A trigger's buckets: five for its effect's logit, and three for the gaps while the effect is pending.
_NO_CAUSE, _TOO_EARLY, _PENDING, _REPEATED, _TOO_LATE, _GAP_INSIDE, _GAP_BEYOND, _NO_GAP = range(TRIGGER_BUCKETS)
_INSIDE_GATE, _BEYOND_GATE = 14, 15  # of a numeric query


@compiled_step
def add_trigger_biases(
    vocab: CompiledVocabulary, state: State, batch_index: int, query: Any, query_batch: QueryBatch
) -> None:
    patient_state, tolerance = state.patients[batch_index], vocab.min_gap / 2
    for index in range(len(vocab.triggers) if patient_state.step_count else 0):
        trigger, times = vocab.triggers[index], state.trigger_times[batch_index, index]
        elapsed, is_pending = patient_state.time - times.cause, times.effect <= times.cause
        if query.feature == vocab.gap_feature:
            if is_pending and elapsed < trigger.max_lag - tolerance:
                _add_gap_biases(vocab, trigger, elapsed, query_batch)
        elif trigger.effect >= query.tokens_start:
            if math.isinf(elapsed):
                bucket = _NO_CAUSE
            elif elapsed < trigger.min_lag - tolerance:
                bucket = _TOO_EARLY
            else:
                bucket = _TOO_LATE if elapsed > trigger.max_lag + tolerance else _PENDING if is_pending else _REPEATED
            add_bias_term(query_batch, trigger.effect, trigger.bias_offset + bucket, WAIT_GATE, 1.0)


@compiled_step
def _add_gap_biases(vocab: CompiledVocabulary, trigger: Any, elapsed: float, query_batch: QueryBatch) -> None:
    """Weight each bin's terms by the fractions of it that reach the window, and that pass it.

    The effect needs a step inside the window, so the patient's risk factors for it also apply to those gaps.
    """
    min_gap, max_gap, bias_offset = trigger.min_lag - elapsed, trigger.max_lag - elapsed, trigger.bias_offset
    effect_group = vocab.tokens[vocab.features[vocab.event_type_feature].first_token + trigger.effect].group
    feature = vocab.features[vocab.gap_feature]
    add_bias_term(query_batch, END, bias_offset + _NO_GAP, _BEYOND_GATE, 1.0)
    for token in range(FIRST_BIN, feature.size):
        gap = vocab.tokens[feature.first_token + token]
        width = gap.upper_bound - gap.lower_bound + vocab.min_gap
        beyond = min(max(gap.upper_bound - max_gap, 0.0) / width, 1.0)
        inside = 1 - beyond - min(max(min_gap - gap.lower_bound, 0.0) / width, 1.0)
        if inside > 1e-6:
            add_bias_term(query_batch, token, bias_offset + _GAP_INSIDE, _INSIDE_GATE, inside)
            query_batch.bias_terms[query_batch.term_count[0] - 1].group = effect_group
        elif beyond:
            add_bias_term(query_batch, token, bias_offset + _GAP_BEYOND, _BEYOND_GATE, beyond)
