"""Each patient's sums, over a table's rows, of products of two variables: what a regression by visit depends on."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy import sparse

from ehrsatz.arrays.operations import Array
from ehrsatz.arrays.token_sequences import TokenSequences, Vocabulary, resolve_same_tokens


@dataclass(frozen=True)
class RowProducts:
    """A row's variable is the sum of the values of its own and its patient's static tokens, less the center."""

    entry_tokens: Array = field(default_factory=partial(np.zeros, 0, np.int64))
    entry_variables: Array = field(default_factory=partial(np.zeros, 0, np.int64))
    entry_values: Array = field(default_factory=partial(np.zeros, 0, np.float32))
    centers: Array = field(default_factory=partial(np.zeros, 0, np.float32))  # (variables,)
    tables: Array = field(default_factory=partial(np.zeros, 0, np.int64))  # (variables,) whose rows have each
    pairs: Array = field(default_factory=partial(np.zeros, (0, 2), np.int64))  # of variables of one table

    def compute_rows(self, sequences: TokenSequences, vocabulary: Vocabulary, table: int) -> tuple[Array, Array]:
        """Return the patient of each row of `table`, and that table's centered variables, shape (rows, variables)."""
        feature, token = sequences.feature, resolve_same_tokens(sequences, vocabulary)[0]
        shape = len(vocabulary.token_feature), len(self.centers)
        values = sparse.csr_array((self.entry_values, (self.entry_tokens, self.entry_variables)), shape)
        values, token_ids = values[:, self.tables == table], vocabulary.token_offsets[feature] + token
        is_type, patients = feature == vocabulary.event_type_feature, sequences.get_patient_indices()
        type_tables = np.array([*(event_type.table_index for event_type in vocabulary.record_spec.event_types), -1])
        is_start = type_tables[np.where(is_type, token, -1)] == table
        is_static = np.isin(feature, vocabulary.static_features)
        is_in_row = is_start[np.maximum.accumulate(np.where(is_type, np.arange(len(token)), 0))] & ~is_static

        def sum_values(indices: Array, mask: Array, count: int) -> Array:
            ones = np.ones(mask.sum(), np.float32)
            sums: Array = (
                sparse.csr_array((ones, (indices[mask], token_ids[mask])), (count, shape[0])) @ values
            ).toarray()
            return sums

        rows = sum_values(np.cumsum(is_start) - 1, is_in_row, int(is_start.sum()))
        rows += sum_values(patients, is_static, len(sequences))[patients[is_start]]
        return patients[is_start], rows - self.centers[self.tables == table]

    def compute_sums(self, sequences: TokenSequences, vocabulary: Vocabulary) -> Array:
        """Return shape (pairs, patients)."""
        sums, pair_tables = np.zeros((len(self.pairs), len(sequences)), np.float32), self.tables[self.pairs[:, 0]]
        for table in np.unique(pair_tables).tolist():
            patients, rows = self.compute_rows(sequences, vocabulary, table)
            columns, positions = np.ascontiguousarray(rows.T), np.cumsum(self.tables == table) - 1
            for index in np.flatnonzero(pair_tables == table):
                sums[index] = np.bincount(patients, columns[positions[self.pairs[index]]].prod(0), len(sequences))
        return sums
