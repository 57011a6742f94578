"""A logit bias for each associated pair of token groups.

Embedding sums share statistical strength between codes, but cannot isolate an effect of two specific codes. So a
group's first occurrence also adds directly to the logits of its associated groups. Forbidden groups get a large
negative logit in training too, so that the network learns the distribution of the remaining tokens.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compiled_step, compute_offsets
from ehrsatz.arrays.token_statistics import TokenStatistics

PAIR_BIAS_SCALE, FORBIDDEN_LOGIT = 2.0, -15.0


class PairIndex(NamedTuple):
    associated_offsets: Array  # (groups + 1,): each token group's range in `associated_groups`
    associated_groups: Array
    forbidden_offsets: Array
    forbidden_groups: Array


def create_pair_index(token_statistics: TokenStatistics, group_count: int) -> PairIndex:
    pair_lists = (token_statistics.associated_pairs, token_statistics.forbidden_patient_pairs)
    csr_arrays = (
        (compute_offsets(np.bincount(pairs[:, 0], minlength=group_count)), pairs[:, 1].astype(np.uint32))
        for pairs in pair_lists
    )
    return PairIndex(*chain(*csr_arrays))


@compiled_step
def add_pair_biases(pairs: PairIndex, weights: Array, group: int, pair_logits: Array) -> None:
    """Update `pair_logits`, shape (groups,), for the first occurrence of `group`."""
    associated = pairs.associated_groups[pairs.associated_offsets[group] : pairs.associated_offsets[group + 1]]
    group_weights = weights[pairs.associated_offsets[group] :]
    for index in range(len(associated)):
        pair_logits[associated[index]] += np.float32(PAIR_BIAS_SCALE) * group_weights[index]
    for index in range(pairs.forbidden_offsets[group], pairs.forbidden_offsets[group + 1]):
        pair_logits[pairs.forbidden_groups[index]] = FORBIDDEN_LOGIT


@compiled_step
def accumulate_pair_gradients(
    pairs: PairIndex, grad_weights: Array, group: int, grad_pair_logits: Array, sign: float
) -> None:
    """Add `sign` times the running sum `grad_pair_logits` to the gradients of the pair biases of `group`.

    A bias's gradient is that sum at the end of the window minus the sum at the group's first occurrence.
    """
    associated = pairs.associated_groups[pairs.associated_offsets[group] : pairs.associated_offsets[group + 1]]
    grad_group_weights = grad_weights[pairs.associated_offsets[group] :]
    for index in range(len(associated)):
        grad_group_weights[index] += np.float32(PAIR_BIAS_SCALE * sign) * grad_pair_logits[associated[index]]
