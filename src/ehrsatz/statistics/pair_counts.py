"""Co-occurrence counts of token groups, computed a block at a time.

A table with 2,000 columns has 400 million pairs of token groups, so the whole matrix of counts is never stored.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import sparse

from ehrsatz.arrays import Array
from ehrsatz.core.spill import SpillList

_BLOCK_ENTRY_COUNT = 8_000_000  # bounds the nonzero counts of one block
_DENSE_SPEEDUP = 300  # the multiplications that BLAS does in the time that a sparse product takes for one

type CountMatrix = Array | sparse.csr_array


@dataclass(frozen=True)
class _Incidence:
    first: sparse.csr_array  # (token groups, units)
    second: sparse.csr_array  # (units, token groups)
    second_features: sparse.csr_array  # (units, features)

    def estimated_size(self) -> int:
        return sum(matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes for matrix in vars(self).values())


@dataclass(frozen=True)
class PairBlock:
    """The counts of `first_groups` with every second group. The methods take and return indices into `first_groups`."""

    first_groups: Array
    pair_counts: CountMatrix  # (first groups, token groups)
    feature_counts: CountMatrix  # (first groups, features): units with any second token of the feature

    def get_pair_counts(self, rows: Array, second_groups: Array) -> Array:
        return _to_dense(self.pair_counts[rows][:, second_groups])

    def get_feature_counts(self, rows: Array) -> Array:
        return _to_dense(self.feature_counts[rows])

    def get_max_feature_counts(self, rows: Array) -> Array:
        return _to_dense(self.feature_counts[rows].max(0)).ravel()

    def find_frequent(self, min_count: int) -> tuple[Array, Array, Array]:
        """Return the rows, second groups and counts of the pairs that at least `min_count` units have."""
        if isinstance(self.pair_counts, np.ndarray):
            indices = np.flatnonzero(self.pair_counts >= min_count)
            return *np.divmod(indices, self.pair_counts.shape[1]), self.pair_counts.ravel()[indices]
        entries = self.pair_counts.tocoo()
        is_frequent = entries.data >= min_count
        return entries.row[is_frequent], entries.col[is_frequent], entries.data[is_frequent]


class PairCounts:
    """Counts of the units (patients or rows) that have a first token group and a second one, summed over shards."""

    def __init__(self, group_feature: Array) -> None:
        self.group_feature, group_count = group_feature, len(group_feature)
        entries = np.ones(group_count, np.int32), (np.arange(group_count), group_feature)
        self._group_to_feature = sparse.csr_array(entries)
        self.unit_count = 0
        self.first_counts, self.second_counts = np.zeros((2, group_count))
        self.feature_counts = np.zeros(self._group_to_feature.shape[1])  # units with any second token of a feature
        self._product_counts = np.zeros(group_count)  # the multiplications that each first group's counts take
        self._shards = SpillList[_Incidence]()

    def add(self, first: sparse.csr_array, second: sparse.csr_array) -> None:
        """Add two incidence matrices of shape (units, token groups)."""
        shard = _Incidence(first.T.tocsr(), second, (second @ self._group_to_feature).sign())
        self._shards.append(shard)
        self.unit_count += first.shape[0]
        self.first_counts += first.sum(0)
        self.second_counts += second.sum(0)
        self.feature_counts += shard.second_features.sum(0)
        self._product_counts += shard.first @ np.diff(second.indptr).astype(float)

    def iterate_blocks(self, min_count: float) -> Iterator[PairBlock]:
        """Yield the counts of the first groups that at least `min_count` units have, in ascending order."""
        groups, group_count = np.flatnonzero(self.first_counts >= min_count), len(self.group_feature)
        if not len(groups):
            return
        block_indices = np.cumsum(np.minimum(self._product_counts[groups], group_count)) // _BLOCK_ENTRY_COUNT
        for first_groups in np.split(groups, np.flatnonzero(np.diff(block_indices)) + 1):
            cell_count = len(first_groups) * group_count
            is_dense = (
                cell_count <= 2 * _BLOCK_ENTRY_COUNT
                and cell_count * self.unit_count <= _DENSE_SPEEDUP * self._product_counts[first_groups].sum()
            )
            multiply = _multiply_dense if is_dense else operator.matmul
            shard_counts = (
                (multiply(first, shard.second), multiply(first, shard.second_features))
                for shard in self._shards
                for first in [shard.first[first_groups]]
            )
            pair_counts, feature_counts = next(shard_counts)
            for shard_pair_counts, shard_feature_counts in shard_counts:
                pair_counts, feature_counts = pair_counts + shard_pair_counts, feature_counts + shard_feature_counts
            yield PairBlock(first_groups, pair_counts, feature_counts)


def _multiply_dense(first: sparse.csr_array, second: sparse.csr_array) -> Array:
    """Return `first @ second`. The units are taken in chunks, whose counts are exact in float32."""
    chunk_size = max(_BLOCK_ENTRY_COUNT // max(first.shape[0], second.shape[1]), 1)
    products = (
        (
            first[:, start : start + chunk_size].astype(np.float32).toarray()
            @ second[start : start + chunk_size].astype(np.float32).toarray()
        ).astype(np.int32)
        for start in range(0, max(second.shape[0], 1), chunk_size)
    )
    counts: Array = reduce(operator.iadd, products)
    return counts


def _to_dense(matrix: CountMatrix) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
