"""Shared inputs of the logit kernels: priors, biases, scratch buffers and a vectorizable exponential."""

from typing import NamedTuple

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compiled_loop
from ehrsatz.arrays.token_sequences import COPY, FIRST_BIN, ON_PHASE
from ehrsatz.arrays.token_statistics import TokenStatistics
from ehrsatz.models.autoregressive.compiled_vocabulary import NONE, CompiledVocabulary
from ehrsatz.models.autoregressive.pair_logits import PairIndex, create_pair_index

# Basis functions that correct a numeric feature's logits: radial ones, and an indicator for each end bin.
BASIS_COUNT = 12
KERNEL_COUNT = 2
f32 = np.float32

# Rows of `LogitWorkspace.scratch`. Each mixture kernel has two more: its density at each bin, and the bin's distance
# from its center. The backward pass overwrites LOGITS with their gradient.
TOKEN_WEIGHTS, LOGITS, PROBABILITIES, MIXTURE, FIRST_KERNEL_ROW = range(5)


class Biases(NamedTuple):
    """The parameters that the logit kernels read, or their gradients."""

    token: Array  # (tokens,)
    history: Array  # (history_bias_count,)
    pair: Array  # (associated pairs,)
    event_time: Array  # (event time biases + 1,): cumulative sum of their weights


class LogitWorkspace(NamedTuple):
    """Constants and scratch buffers of the logit kernels."""

    log_prior: Array  # (tokens,)
    basis_functions: Array
    pairs: PairIndex
    scratch: Array  # (rows, largest feature size)


def create_workspace(vocab: CompiledVocabulary, token_statistics: TokenStatistics) -> LogitWorkspace:
    features, token_counts = vocab.features, token_statistics.token_counts
    token_features = np.repeat(np.arange(len(features)), features["size"])
    prior = (token_counts + 1e-3) / np.bincount(token_features, token_counts + 1e-3)[token_features]
    # Divide by the initial mixture, so that a numeric feature starts at its empirical distribution, including the
    # tails.
    sharpness = np.exp(-1.0 - np.arange(KERNEL_COUNT))[:, None]
    prior /= (sharpness * (1 + (sharpness * vocab.normal_scores) ** 2) ** -3).sum(0) / sharpness.sum()
    prior[features["first_token"][features["source"] != NONE] + COPY] = 5
    if vocab.period:
        prior[features[vocab.gap_feature]["first_token"] + ON_PHASE] = 1
    type_prior = prior[features[vocab.event_type_feature]["first_token"] :][: vocab.stop_token + 1]
    # Convert to odds per step. STOP gets the mass left after every event type is rejected.
    if vocab.has_unordered_types:
        type_prior /= max(type_prior[-1], 1e-6)
        type_prior[:-1] = type_prior[:-1].clip(max=3)
    basis_functions = _build_basis_functions(max(1, int((features["size"] * features["is_numeric"]).max()) - FIRST_BIN))
    scratch = np.zeros((FIRST_KERNEL_ROW + 2 * KERNEL_COUNT, features["size"].max()), f32)
    return LogitWorkspace(
        np.log(prior).astype(f32), basis_functions, create_pair_index(token_statistics, vocab.group_count), scratch
    )


def _build_basis_functions(max_bins: int) -> Array:
    """Return the basis function values, shape (max_bins + 1, BASIS_COUNT, max_bins), indexed first by bin count."""
    basis_functions, radial_count = np.zeros((max_bins + 1, BASIS_COUNT, max_bins), f32), BASIS_COUNT - 2
    for bin_count in range(1, max_bins + 1):
        distances = (np.linspace(0, 1, radial_count)[:, None] - np.linspace(0, 1, bin_count)) * min(
            radial_count, bin_count
        )
        basis_functions[bin_count, :radial_count, :bin_count] = (
            np.exp(-(distances**2) / 2.5) * (abs(distances) < 6) * min(bin_count / radial_count, 1)
        )
        basis_functions[bin_count, [-2, -1], [0, bin_count - 1]] = 2
    return basis_functions


@compiled_loop
def fast_exp(x: np.float32) -> np.float32:
    """Approximate exp(x) by a Taylor series of exp(x / 128), squared 7 times. Unlike `math.exp`, it vectorizes."""
    y = min(max(x, f32(-30)), f32(30)) * f32(1 / 128)
    y = y * (f32(1) + y * (f32(1 / 2) + y * (f32(1 / 6) + y * (f32(1 / 24) + y * f32(1 / 120)))))
    y = f32(1) + y
    for _ in range(7):
        y *= y
    return y


@compiled_loop
def find_max(values: Array) -> np.float32:
    maximum = f32(-1e30)
    for index in range(len(values)):
        maximum = max(maximum, values[index])
    return maximum
