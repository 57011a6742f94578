"""Token weights (unnormalized probabilities) of a numeric feature, and their gradient."""

import math
from typing import Any

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compiled_loop
from ehrsatz.arrays.token_sequences import END, FIRST_BIN, ON_PHASE, SAME, TO_LIMIT, TO_ZERO
from ehrsatz.models.autoregressive.calendar_weights import compute_calendar_weight
from ehrsatz.models.autoregressive.compiled_vocabulary import NUMERIC_BUCKETS, CompiledVocabulary
from ehrsatz.models.autoregressive.event_time_logits import compute_event_time_weight
from ehrsatz.models.autoregressive.logit_workspace import (
    BASIS_COUNT,
    FIRST_KERNEL_ROW,
    KERNEL_COUNT,
    LOGITS,
    MIXTURE,
    PROBABILITIES,
    TOKEN_WEIGHTS,
    Biases,
    LogitWorkspace,
    f32,
    fast_exp,
    find_max,
)

# L2 penalty on outputs whose common offset does not affect the loss; they would otherwise drift and lose precision.
OUTPUT_PENALTY = 1e-3

_NEW_MIN, _NEW_MAX, _OUTSIDE, _JUMP, _LARGE_JUMP, DEVIATION_COUNT = range(6)  # the deviation features

# Offsets in a numeric query's output, which starts with one gate per history bucket.
_SPECIAL = NUMERIC_BUCKETS
_OVERFLOW = _SPECIAL + FIRST_BIN
_BASIS = _OVERFLOW + 1
_DEVIATION = _BASIS + BASIS_COUNT
_KERNEL = _DEVIATION + DEVIATION_COUNT
_CENTER, _LAST, _MOVING_AVERAGE, _MEAN, _SHARPNESS, _WEIGHT, _PER_KERNEL = range(7)
NUMERIC_OUTPUT_COUNT = _KERNEL + KERNEL_COUNT * _PER_KERNEL


@compiled_loop
def _get_kernel_parameters(query: Any, output: Array, kernel: int) -> tuple[np.float32, np.float32, np.float32]:
    """Return the center, sharpness and weight of mixture kernel number `kernel`."""
    parameters = output[_KERNEL + kernel * _PER_KERNEL :]
    last_term = (parameters[_LAST] + 0.2) * query.last_score
    history_term = last_term + (parameters[_MOVING_AVERAGE] + 0.2) * query.moving_average
    center = parameters[_CENTER] + history_term + (parameters[_MEAN] + 0.2) * query.mean
    sharpness = fast_exp(f32(min(max(2 * parameters[_SHARPNESS] - 1 - kernel, -5.0), 4.0)))
    return f32(min(max(center, -20.0), 20.0)), sharpness, fast_exp(f32(min(max(parameters[_WEIGHT], -8.0), 8.0)))


@compiled_loop
def _compute_deviation_features(
    query: Any, score: np.float32
) -> tuple[np.float32, np.float32, np.float32, np.float32, np.float32]:
    """Return how `score` deviates from the patient's earlier values.

    The features are: new minimum, new maximum, distance outside their range, jump size, and large jump.
    """
    below, above = query.min_score - score, score - query.max_score
    jump = min(abs(score - query.last_score) * query.inverse_volatility, f32(6))
    outside = min(max(max(below, above), f32(0)), f32(2))
    return f32(below > 0), f32(above > 0), outside, jump * f32(0.4), min(max(jump - f32(2), f32(0)), f32(1))


@compiled_loop
def compute_numeric_weights(
    vocab: CompiledVocabulary, workspace: LogitWorkspace, biases: Biases, query: Any, output: Array
) -> float:
    """Write the token weights to the scratch buffer, and return their sum.

    A bin's weight is the product of the prior, the basis and deviation corrections, and a heavy-tailed kernel mixture
    around the predicted values.
    """
    feature, scratch = vocab.features[query.feature], workspace.scratch
    bin_count, scores = feature.size - FIRST_BIN, vocab.normal_scores[feature.first_token + FIRST_BIN :]
    logits, probabilities, mixture = scratch[LOGITS, FIRST_BIN:], scratch[PROBABILITIES], scratch[MIXTURE]
    for basis_index in range(BASIS_COUNT):
        basis, coefficient = workspace.basis_functions[bin_count, basis_index], output[_BASIS + basis_index]
        for b in range(bin_count):
            logits[b] += coefficient * basis[b]
    new_min, new_max, outside, jump, large_jump = output[_DEVIATION : _DEVIATION + DEVIATION_COUNT]
    for b in range(bin_count if query.inverse_volatility else 0):
        deviation = _compute_deviation_features(query, scores[b])
        logits[b] += (
            new_min * deviation[_NEW_MIN]
            + new_max * deviation[_NEW_MAX]
            + outside * deviation[_OUTSIDE]
            + jump * deviation[_JUMP]
            + large_jump * deviation[_LARGE_JUMP]
        )
    for b in range(bin_count):
        mixture[b] = 0
    for kernel in range(KERNEL_COUNT):
        center, sharpness, weight = _get_kernel_parameters(query, output, kernel)
        densities, distances = scratch[FIRST_KERNEL_ROW + 2 * kernel], scratch[FIRST_KERNEL_ROW + 2 * kernel + 1]
        for b in range(bin_count):
            distances[b] = (scores[b] - center) * sharpness
            cauchy = f32(1) / (f32(1) + distances[b] * distances[b])
            densities[b] = weight * sharpness * cauchy * cauchy * cauchy
            mixture[b] += densities[b]
    max_logit = find_max(logits[:bin_count])
    for b in range(bin_count):
        probabilities[b] = fast_exp(logits[b] - max_logit) * mixture[b]
    if query.feature > vocab.event_type_feature:
        for b in range(bin_count):
            gap = vocab.tokens[feature.first_token + FIRST_BIN + b]
            probabilities[b] *= compute_event_time_weight(
                vocab, biases.event_time, query.time, query.time_left, gap.lower_bound, gap.upper_bound
            )
            if vocab.has_calendar:
                probabilities[b] *= compute_calendar_weight(
                    vocab,
                    query.profile_index,
                    query.calendar_time + gap.lower_bound,
                    query.calendar_time + gap.upper_bound,
                )
    normalizer = f32(0)
    for b in range(bin_count):
        normalizer += probabilities[b]
    token_weights, overflow_mass = scratch[TOKEN_WEIGHTS], 0.0
    for b in range(bin_count):
        probabilities[b] /= normalizer
        token_weights[FIRST_BIN + b] = probabilities[b]

    # Mass past the time limit is censored, so it moves to the overflow token.
    for token in range(max(query.tokens_stop - 1, FIRST_BIN), feature.size):
        token_weights[token] *= _get_fraction_in_limit(query, token)
        overflow_mass += probabilities[token - FIRST_BIN] - token_weights[token]
    for token in range(FIRST_BIN):
        token_weights[token] = fast_exp(scratch[LOGITS, token] + f32(2) * output[_SPECIAL + token])
    token_weights[SAME] *= query.value_count > 0 or query.feature == vocab.gap_feature
    # TO_ZERO requires that no event precedes time 0.
    if query.feature == vocab.gap_feature and query.time < 0:
        token_weights[TO_ZERO] *= _get_mass_past_zero(vocab, query, probabilities)[1]
    token_weights[ON_PHASE] *= query.allows_exact_token
    token_weights[_get_overflow_token(vocab, query)] += overflow_mass * fast_exp(output[_OVERFLOW])
    total = f32(0)
    for token in range(feature.size):
        total += token_weights[token]
    return float(total)


@compiled_loop
def _get_mass_past_zero(vocab: CompiledVocabulary, query: Any, probabilities: Array) -> tuple[int, float]:
    """Return the first gap bin that can reach time 0 (or else the last bin), and the probability from it onward."""
    feature = vocab.features[vocab.gap_feature]
    first_bin = feature.size - FIRST_BIN - 1
    total = 1e-20 + probabilities[first_bin]
    while first_bin and vocab.tokens[feature.first_token + FIRST_BIN + first_bin - 1].upper_bound >= -query.time:
        first_bin -= 1
        total += probabilities[first_bin]
    return first_bin, total


@compiled_loop
def _get_fraction_in_limit(query: Any, token: int) -> float:
    return (
        1.0 if token < query.tokens_stop - 1 else float(query.last_bin_fraction) if token < query.tokens_stop else 0.0
    )


@compiled_loop
def _get_overflow_token(vocab: CompiledVocabulary, query: Any) -> int:
    return TO_LIMIT if query.feature == vocab.end_feature else END


@compiled_loop
def backpropagate_numeric(
    vocab: CompiledVocabulary,
    workspace: LogitWorkspace,
    query: Any,
    output: Array,
    total: float,
    target_token: int,
    loss_weight: float,
    grad_output: Array,
) -> None:
    """Write the loss gradient to the LOGITS scratch row and to `grad_output`."""
    feature = vocab.features[query.feature]
    scratch = workspace.scratch
    overflow_token = _get_overflow_token(vocab, query)
    bin_count = feature.size - FIRST_BIN
    token_weights = scratch[TOKEN_WEIGHTS]
    probabilities = scratch[PROBABILITIES]
    grad_logits = scratch[LOGITS, FIRST_BIN:]
    overflow_weight = fast_exp(output[_OVERFLOW])
    grad_overflow_token = loss_weight / total - (
        loss_weight / token_weights[overflow_token] if target_token == overflow_token else 0
    )
    overflow_mass = f32(0)
    grad_inside = f32(loss_weight / total)
    grad_overflow = f32(grad_overflow_token * overflow_weight)
    for b in range(bin_count):  # without the normalization, whose term is subtracted below
        grad_logits[b] = grad_inside * token_weights[FIRST_BIN + b] + grad_overflow * (
            probabilities[b] - token_weights[FIRST_BIN + b]
        )
        overflow_mass += probabilities[b] - token_weights[FIRST_BIN + b]
    grad_output[_OVERFLOW] = grad_overflow * overflow_mass
    if target_token >= FIRST_BIN:
        grad_logits[target_token - FIRST_BIN] -= loss_weight
    if query.feature == vocab.gap_feature and query.time < 0:
        first_bin, mass_past_zero = _get_mass_past_zero(vocab, query, probabilities)
        grad_zero = token_weights[TO_ZERO] * loss_weight / total - loss_weight * (target_token == TO_ZERO)
        for b in range(first_bin, bin_count):
            grad_logits[b] += grad_zero * probabilities[b] / mass_past_zero
    grad_sum = f32(0)
    for b in range(bin_count):
        grad_sum += grad_logits[b]
    for b in range(bin_count):
        grad_logits[b] -= grad_sum * probabilities[b]
    for token in range(FIRST_BIN):
        grad_special = token_weights[token] * loss_weight / total - loss_weight * (token == target_token)
        scratch[LOGITS, token] = grad_special - grad_output[_OVERFLOW] * (token == overflow_token)
        grad_output[_SPECIAL + token] = 2 * scratch[LOGITS, token]

    for basis_index in range(BASIS_COUNT):
        basis, grad_coefficient = workspace.basis_functions[bin_count, basis_index], f32(0)
        for b in range(bin_count):
            grad_coefficient += grad_logits[b] * basis[b]
        grad_output[_BASIS + basis_index] = grad_coefficient + OUTPUT_PENALTY * output[_BASIS + basis_index]
    grad_min = grad_max = grad_outside = grad_jump = grad_large_jump = f32(0)
    scores = vocab.normal_scores[feature.first_token + FIRST_BIN :]
    for b in range(bin_count if query.inverse_volatility else 0):
        deviation, grad = _compute_deviation_features(query, scores[b]), grad_logits[b]
        grad_min = grad_min + grad * deviation[_NEW_MIN]
        grad_max = grad_max + grad * deviation[_NEW_MAX]
        grad_outside = grad_outside + grad * deviation[_OUTSIDE]
        grad_jump = grad_jump + grad * deviation[_JUMP]
        grad_large_jump = grad_large_jump + grad * deviation[_LARGE_JUMP]
    for index, grad in enumerate((grad_min, grad_max, grad_outside, grad_jump, grad_large_jump)):
        grad_output[_DEVIATION + index] = grad
    mixture = scratch[MIXTURE]
    for kernel in range(KERNEL_COUNT):
        densities, distances = scratch[FIRST_KERNEL_ROW + 2 * kernel], scratch[FIRST_KERNEL_ROW + 2 * kernel + 1]
        grad_weight = grad_center = grad_width = f32(0)
        for b in range(bin_count):
            grad_component = grad_logits[b] * (densities[b] / mixture[b])
            slope = grad_component * f32(6) * distances[b] / (f32(1) + distances[b] * distances[b])
            grad_weight = grad_weight + grad_component
            grad_center = grad_center + slope
            grad_width = grad_width + slope * distances[b]
        grad_kernel = grad_output[_KERNEL + kernel * _PER_KERNEL :]
        sharpness = _get_kernel_parameters(query, output, kernel)[1]
        grad_kernel[_CENTER] = grad_center * sharpness
        grad_kernel[_WEIGHT] = grad_weight
        grad_kernel[_SHARPNESS] = 2 * (grad_weight - grad_width)
        grad_kernel[_LAST] = grad_kernel[_CENTER] * query.last_score
        grad_kernel[_MOVING_AVERAGE] = grad_kernel[_CENTER] * query.moving_average
        grad_kernel[_MEAN] = grad_kernel[_CENTER] * query.mean
        # Zero the gradient of a clamped value unless it points back into the valid range.
        if (sharpness > math.exp(3.99) and grad_kernel[_SHARPNESS] < 0) or (
            sharpness < math.exp(-4.99) and grad_kernel[_SHARPNESS] > 0
        ):
            grad_kernel[_SHARPNESS] = 0
        log_weight = output[_KERNEL + kernel * _PER_KERNEL + _WEIGHT]
        grad_kernel[_WEIGHT] = grad_weight * (abs(log_weight) < 8) + OUTPUT_PENALTY * log_weight
