"""Logit biases for the event time that a gap reaches, and for the time that it leaves before the end of follow-up.

They concentrate events at check-ups and before a death, as in real data. A gap bin spans several time bins and gets the
mean of their weights. The weights are stored as a cumulative sum, so that a mean takes one subtraction.
"""

import math

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compiled_kernel, compiled_loop, compiled_step
from ehrsatz.models.autoregressive.compiled_vocabulary import CompiledVocabulary

_TIME_LEFT_BINS = 64  # bins of the time left, narrower toward the end; one extra bin is for gaps past the limit


def count_event_time_biases(vocab: CompiledVocabulary) -> int:
    return vocab.time_bin_count + _TIME_LEFT_BINS + 3


@compiled_step  # fast-math would move a time that lies on the edge of a bin
def get_bin_ranges(
    vocab: CompiledVocabulary, time: float, time_left: float, lower_gap: float, upper_gap: float
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the (start, stop) bins of event time and of time left for gaps from `lower_gap` to `upper_gap`."""
    time_range, elapsed, offset = 5 * vocab.time_scale, time - vocab.min_time, vocab.time_bin_count + 1
    min_fraction = min(max((elapsed + lower_gap) / time_range, 0.0), 1.0)
    max_fraction = min(max((elapsed + upper_gap) / time_range, 0.0), 1.0)
    min_left = min(max((time_left - upper_gap) / time_range, 0.0), 1.0)
    max_left = min((time_left - lower_gap) / time_range, 1.0)
    time_left_bins = (
        (1 + int(math.sqrt(min_left) * _TIME_LEFT_BINS), 2 + int(math.sqrt(max_left) * _TIME_LEFT_BINS))
        if max_left >= 0
        else (0, 1)
    )
    time_bins = (int(min_fraction * vocab.time_bin_count), int(max_fraction * vocab.time_bin_count) + 1)
    return time_bins, (offset + time_left_bins[0], offset + time_left_bins[1])


@compiled_loop
def compute_event_time_weight(
    vocab: CompiledVocabulary, cumulative: Array, time: float, time_left: float, lower_gap: float, upper_gap: float
) -> float:
    weight = 1.0
    for start, stop in get_bin_ranges(vocab, time, time_left, lower_gap, upper_gap):
        weight *= (cumulative[stop] - cumulative[start]) / (stop - start)
    return weight


@compiled_loop
def backpropagate_event_time(
    vocab: CompiledVocabulary,
    cumulative: Array,
    time: float,
    time_left: float,
    lower_gap: float,
    upper_gap: float,
    grad_log_weight: float,
    grad_cumulative: Array,
) -> None:
    """Accumulate `grad_cumulative` from the gradient of the log of `compute_event_time_weight`."""
    for start, stop in get_bin_ranges(vocab, time, time_left, lower_gap, upper_gap):
        gradient = grad_log_weight / (cumulative[stop] - cumulative[start])
        grad_cumulative[stop] += gradient
        grad_cumulative[start] -= gradient


@compiled_kernel
def sample_exact_gaps(
    vocab: CompiledVocabulary,
    cumulative: Array,
    time: Array,
    time_left: Array,
    gaps: Array,
    prior_weights: Array,
    uniform_samples: Array,
    sampled_gaps: Array,
) -> None:
    """Fill `sampled_gaps` with one gap per row of `gaps` (rows, candidates), by its prior and event time weights."""
    for row in range(len(gaps)):
        total = 0.0
        for index in range(gaps.shape[1]):
            weight = prior_weights[row, index] * compute_event_time_weight(
                vocab, cumulative, time[row], time_left[row], gaps[row, index], gaps[row, index]
            )
            total += weight
            if uniform_samples[row, index] * total <= weight:
                sampled_gaps[row] = gaps[row, index]
