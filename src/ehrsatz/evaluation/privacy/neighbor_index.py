"""Nearest-neighbor search over a few dense features and many sparse codes."""

from dataclasses import dataclass

import numpy as np
from joblib import Parallel, delayed
from scipy import sparse
from threadpoolctl import threadpool_limits

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compiled

_PAIRS_PER_BLOCK = 4_000_000


@dataclass(frozen=True)
class NeighborIndex:
    """Patients as points in Euclidean space: the columns of `dense`, then those of `codes`."""

    dense: Array
    codes: sparse.csr_array

    def find_nearest(self, queries: Array, candidates: Array) -> tuple[Array, Array]:
        """Return distances and indices, each (queries, 2), of the two nearest `candidates` other than the query."""
        dense, inverted_index = np.ascontiguousarray(self.dense[candidates].T), self.codes[candidates].T.tocsr()
        squared_norms = (np.einsum("ij,ij->j", dense, dense) + inverted_index.multiply(inverted_index).sum(0)).astype(
            np.float32
        )
        postings = (
            inverted_index.indptr.astype(np.uint64),
            inverted_index.indices.astype(np.uint32),
            inverted_index.data,
        )
        candidate_index = np.full(len(self.dense), -1)
        candidate_index[candidates] = np.arange(len(candidates))

        def search_block(block: Array) -> Array:
            query_codes = self.codes[block]
            return _find_two_nearest(
                self.dense[block] @ dense,
                squared_norms,
                candidate_index[block],
                query_codes.indptr.astype(np.int64),
                query_codes.indices.astype(np.int64),
                query_codes.data,
                *postings,
            )

        blocks = np.array_split(queries, 1 + len(queries) * len(candidates) // _PAIRS_PER_BLOCK)
        with threadpool_limits(1):
            neighbors = candidates[
                np.concatenate(Parallel(-1, "threading")(delayed(search_block)(block) for block in blocks))
            ]
        # Recompute the distances: dot products lose precision for the small ones, which matter most.
        return np.column_stack([self.compute_distances(queries, column) for column in neighbors.T]), neighbors

    def append_copies(self, patient_indices: Array) -> tuple[NeighborIndex, Array]:
        """Return an index with duplicates of `patient_indices` appended, and the indices of the duplicates."""
        extended = NeighborIndex(
            np.vstack([self.dense, self.dense[patient_indices]]),
            sparse.vstack([self.codes, self.codes[patient_indices]], "csr"),
        )
        return extended, len(self.dense) + np.arange(len(patient_indices))

    def compute_distances(self, first: Array, second: Array) -> Array:
        differences = self.codes[first] - self.codes[second]
        distances: Array = np.sqrt(
            ((self.dense[first] - self.dense[second]) ** 2).sum(1) + differences.multiply(differences).sum(1)
        )
        return distances


@compiled
def _find_two_nearest(
    products: Array,
    squared_norms: Array,
    self_indices: Array,
    query_starts: Array,
    query_codes: Array,
    query_weights: Array,
    posting_starts: Array,
    posting_candidates: Array,
    posting_weights: Array,
) -> Array:
    """Return the indices of each query's two nearest candidates, skipping `self_indices`.

    `products` (queries, candidates) holds the dense part of the dot products. The sparse part is added in place from
    each code's posting list, so its cost is proportional to the non-zero entries.
    """
    nearest = np.zeros((len(products), 2), np.int64)
    for query in range(len(products)):
        product = products[query]
        for query_entry in range(query_starts[query], query_starts[query + 1]):
            weight = query_weights[query_entry]
            for posting in range(
                posting_starts[query_codes[query_entry]], posting_starts[query_codes[query_entry] + 1]
            ):
                product[posting_candidates[posting]] += weight * posting_weights[posting]
        best_distance, second_distance = np.float32(np.inf), np.float32(np.inf)
        for candidate in range(len(squared_norms)):
            distance = squared_norms[candidate] - product[candidate] - product[candidate]
            if distance < second_distance and candidate != self_indices[query]:
                if distance < best_distance:
                    best_distance, second_distance, nearest[query, 0], nearest[query, 1] = (
                        distance,
                        best_distance,
                        candidate,
                        nearest[query, 0],
                    )
                else:
                    second_distance, nearest[query, 1] = distance, candidate
    return nearest
