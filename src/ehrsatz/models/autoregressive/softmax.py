"""The forward pass from network output to token weights, and the backward pass from a target token to gradients.

Each feature has its own small set of tokens, which suits loops better than matrices. The loops are kept simple enough
for the compiler to vectorize.
"""

from typing import Any

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compiled_loop
from ehrsatz.arrays.token_sequences import FIRST_BIN
from ehrsatz.models.autoregressive.category_logits import backpropagate_category, compute_category_weights
from ehrsatz.models.autoregressive.compiled_vocabulary import NONE, CompiledVocabulary
from ehrsatz.models.autoregressive.event_time_logits import backpropagate_event_time
from ehrsatz.models.autoregressive.logit_workspace import LOGITS, Biases, LogitWorkspace
from ehrsatz.models.autoregressive.numeric_logits import backpropagate_numeric, compute_numeric_weights
from ehrsatz.models.autoregressive.pair_logits import FORBIDDEN_LOGIT

HISTORY_BIAS_SCALE = 6.0  # a bias that few queries update needs larger steps


@compiled_loop
def compute_token_weights(
    vocab: CompiledVocabulary,
    workspace: LogitWorkspace,
    biases: Biases,
    query: Any,
    bias_terms: Array,
    pair_logits: Array,
    output: Array,
) -> float:
    """Write the unnormalized probabilities to `workspace.scratch[TOKEN_WEIGHTS]`, and return their sum.

    `output` starts at the query's `output_offset`; `pair_logits` has shape (groups,).
    """
    feature = vocab.features[query.feature]
    logits = workspace.scratch[LOGITS]
    log_prior = workspace.log_prior[feature.first_token :]
    token_bias = biases.token[feature.first_token :]
    for token in range(feature.size):
        logits[token] = log_prior[token] + token_bias[token]
    for index in range(query.terms_start, query.terms_stop):
        term = bias_terms[index]
        logits[term.token] += term.weight * (
            HISTORY_BIAS_SCALE * biases.history[term.bias_index] + 2 * output[term.gate_index]
        )
        if _has_pair_logit(term, pair_logits):
            logits[term.token] += term.weight * pair_logits[term.group]
    if query.next_table_start:
        term = bias_terms[query.terms_start + 1]
        later_logits = logits[query.next_table_start + 1 : vocab.stop_token]
        shared_bias = HISTORY_BIAS_SCALE * biases.history[term.bias_index] + 2 * output[term.gate_index]
        for token in range(len(later_logits)):
            later_logits[token] += shared_bias
    if feature.is_numeric:
        for token in range(feature.size * feature.is_static):
            logits[token] += pair_logits[vocab.tokens[feature.first_token + token].group]
        return compute_numeric_weights(vocab, workspace, biases, query, output)
    feature_pair_logits = pair_logits[vocab.tokens[feature.first_token].group :]
    for token in range(feature.size):
        logits[token] += feature_pair_logits[token]
    return compute_category_weights(vocab, workspace, query, output[vocab.bucket_count + feature.head_offset :])


@compiled_loop
def _has_pair_logit(term: Any, pair_logits: Array) -> bool:
    """Return whether a term adds its group's pair logit. An effect that is ruled out says nothing about the gap."""
    return bool(term.group != NONE and pair_logits[term.group] > FORBIDDEN_LOGIT / 2)


@compiled_loop
def backpropagate_tokens(
    vocab: CompiledVocabulary,
    workspace: LogitWorkspace,
    biases: Biases,
    query: Any,
    bias_terms: Array,
    pair_logits: Array,
    output: Array,
    total: float,
    target_token: int,
    loss_weight: float,
    grad_biases: Biases,
    grad_pair_logits: Array,
    grad_output: Array,
) -> None:
    """Accumulate the gradient of `-loss_weight * log p(target_token)` into the `grad_*` arguments.

    Call directly after `compute_token_weights` for the same query: this reads `workspace.scratch`.
    """
    feature = vocab.features[query.feature]
    grad_logits, grad_token_bias = workspace.scratch[LOGITS], grad_biases.token[feature.first_token :]
    if feature.is_numeric:
        backpropagate_numeric(vocab, workspace, query, output, total, target_token, loss_weight, grad_output)
        for token in range(feature.size * feature.is_static):
            grad_pair_logits[vocab.tokens[feature.first_token + token].group] += grad_logits[token]
        for token in range(FIRST_BIN, feature.size if query.feature > vocab.event_type_feature else 0):
            gap, time, time_left = vocab.tokens[feature.first_token + token], query.time, query.time_left
            grad_log_weight = grad_logits[token] + loss_weight * (token == target_token)
            backpropagate_event_time(
                vocab,
                biases.event_time,
                time,
                time_left,
                gap.lower_bound,
                gap.upper_bound,
                grad_log_weight,
                grad_biases.event_time,
            )
            if token == target_token:  # the likelihood uses the exact gap, not the target bin's mean weight
                backpropagate_event_time(
                    vocab,
                    biases.event_time,
                    time,
                    time_left,
                    query.target_gap,
                    query.target_gap,
                    -loss_weight,
                    grad_biases.event_time,
                )
    else:
        backpropagate_category(
            vocab,
            workspace,
            query,
            total,
            target_token,
            loss_weight,
            grad_output[vocab.bucket_count + feature.head_offset :],
        )
        grad_feature_pair_logits = grad_pair_logits[vocab.tokens[feature.first_token].group :]
        for token in range(feature.size):
            grad_feature_pair_logits[token] += grad_logits[token]
    for token in range(feature.size):
        grad_token_bias[token] += grad_logits[token]
    for index in range(query.terms_start, query.terms_stop):
        term = bias_terms[index]
        grad_term = term.weight * grad_logits[term.token]
        if query.next_table_start and index == query.terms_start + 1:
            for token in range(query.next_table_start + 1, vocab.stop_token):
                grad_term += grad_logits[token]
        grad_biases.history[term.bias_index] += HISTORY_BIAS_SCALE * grad_term
        grad_output[term.gate_index] += 2 * grad_term
        if _has_pair_logit(term, pair_logits):
            grad_pair_logits[term.group] += grad_term
