"""Token weights (unnormalized probabilities) of a categorical feature, and their gradient."""

from typing import Any

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compiled_loop
from ehrsatz.models.autoregressive.compiled_vocabulary import CompiledVocabulary
from ehrsatz.models.autoregressive.logit_workspace import (
    LOGITS,
    MIXTURE,
    PROBABILITIES,
    TOKEN_WEIGHTS,
    LogitWorkspace,
    f32,
    fast_exp,
    find_max,
)


@compiled_loop
def compute_category_weights(vocab: CompiledVocabulary, workspace: LogitWorkspace, query: Any, output: Array) -> float:
    """Write the softmax numerators to the scratch buffer, and return their sum.

    Unordered event types use stick-breaking instead: each is accepted or rejected in turn, so that its logit is
    independent of the others.
    """
    token_weights = workspace.scratch[TOKEN_WEIGHTS]
    logits = workspace.scratch[LOGITS]
    accept_probabilities = workspace.scratch[PROBABILITIES]
    size, start, stop = vocab.features[query.feature].size, query.tokens_start, query.tokens_stop
    for token in range(size):
        logits[token] += output[token]
    max_logit = (
        f32(0)
        if query.feature == vocab.event_type_feature and vocab.has_unordered_types
        else find_max(logits[start:stop])
    )
    for token in range(size):
        token_weights[token] = fast_exp(logits[token] - max_logit) * f32((start <= token) & (token < stop))
    if query.feature == vocab.event_type_feature and vocab.has_unordered_types:
        reject_probabilities, is_unordered, remaining_mass = workspace.scratch[MIXTURE], vocab.is_unordered, 1.0
        for token in range(size):
            reject_probabilities[token] = f32(1) / (f32(1) + token_weights[token] * is_unordered[token])
            accept_probabilities[token] = f32(1) - reject_probabilities[token]
        for token in range(size):
            remaining_mass *= reject_probabilities[token]
            token_weights[token] *= remaining_mass
    total = f32(0)
    for token in range(size):
        total += token_weights[token]
    return float(total)


@compiled_loop
def backpropagate_category(
    vocab: CompiledVocabulary,
    workspace: LogitWorkspace,
    query: Any,
    total: float,
    target_token: int,
    loss_weight: float,
    grad_output: Array,
) -> None:
    """Write the loss gradient to the LOGITS scratch row and to `grad_output`."""
    token_weights = workspace.scratch[TOKEN_WEIGHTS]
    grad_logits = workspace.scratch[LOGITS]
    accept_probabilities = workspace.scratch[PROBABILITIES]
    size, scale = vocab.features[query.feature].size, f32(loss_weight / total)
    for token in range(size):
        grad_logits[token] = token_weights[token] * scale
    grad_logits[target_token] -= loss_weight
    if query.feature == vocab.event_type_feature and vocab.has_unordered_types:
        grad_prefix_sum = f32(0)  # the gradients sum to 0, so this is minus the sum over the later tokens
        for token in range(size):
            grad_logit = grad_logits[token]
            grad_logits[token] += accept_probabilities[token] * grad_prefix_sum
            grad_prefix_sum += grad_logit
    for token in range(size):
        grad_output[token] = grad_logits[token]
