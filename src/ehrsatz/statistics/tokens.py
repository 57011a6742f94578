"""How often each token occurs, which pairs never do, and which are associated.

A softmax gives everything some probability, so a network alone would sometimes sample a pregnant man. No medical
knowledge is needed to prevent that: the data shows which pairs never occur although chance would often produce them.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from ehrsatz.arrays import Array, Records, RecordSpec
from ehrsatz.arrays.token_sequences import TokenSequences, Vocabulary, resolve_same_tokens, tokenize_records
from ehrsatz.arrays.token_statistics import TokenStatistics
from ehrsatz.statistics.pair_counts import PairBlock, PairCounts

# An unseen pair is forbidden if chance would produce it at least this often.
MIN_EXPECTED_PATIENTS = 6  # chance leaves such a pair unseen one time in 400
MIN_EXPECTED_ROWS = 10  # a patient's rows are correlated, so rows are weaker evidence
MIN_EXPECTED_IN_CODE_RANGE = 20  # and so are neighboring codes
MIN_ASSOCIATION_DEVIANCE = 12  # chance exceeds it one time in 2,000
MAX_ASSOCIATED_PAIRS = 150_000
_MAX_COMMON_GROUPS = 2000  # whose pairs are tested for being rarer than `min_patients`
_CHUNK_CELL_COUNT = 4_000_000


def compute_token_statistics(layout: RecordSpec, shards: Iterable[Records], min_patients: int) -> TokenStatistics:
    vocabulary, type_count = Vocabulary(layout), len(layout.event_types)
    token_counts = np.zeros(len(vocabulary.token_group), np.int64)
    row_counts, patient_counts = np.zeros((2, 2 * type_count), np.int64)  # by event type: untimed, then timed
    negative_time_counts = np.zeros(type_count)
    in_patient, in_row = PairCounts(vocabulary.group_feature), PairCounts(vocabulary.group_feature)
    for records in shards:
        sequences = tokenize_records(records, vocabulary)
        token_counts += np.bincount(
            vocabulary.token_offsets[sequences.feature] + sequences.token, minlength=len(token_counts)
        )
        type_indices = ~np.isnan(records.time) * type_count + records.event_type
        row_counts += np.bincount(type_indices, minlength=2 * type_count)
        type_patient_pairs = np.unique(type_indices * len(records) + records.patient_index)
        patient_counts += np.bincount(type_patient_pairs // len(records), minlength=2 * type_count)
        negative_time_counts += np.bincount(records.event_type[records.time < 0], minlength=type_count)
        patient_groups, row_groups, row_choices = _build_incidence_matrices(sequences, vocabulary)
        in_patient.add(patient_groups, patient_groups)
        in_row.add(row_groups, row_choices)

    patient_parts: list[Array] = []
    associations = _Associations(in_patient, vocabulary, min_patients)
    for block in in_patient.iterate_blocks(min(MIN_EXPECTED_PATIENTS, min_patients)):
        patient_parts += _find_forbidden_pairs(in_patient, block, MIN_EXPECTED_PATIENTS)
        patient_parts += _find_forbidden_code_ranges(in_patient, block, vocabulary)
        associations.add(block)
    row_pairs = _sort_pairs(
        pairs
        for block in in_row.iterate_blocks(MIN_EXPECTED_ROWS)
        for pairs in _find_forbidden_pairs(in_row, block, MIN_EXPECTED_ROWS)
    )
    features = vocabulary.group_feature[row_pairs]
    return TokenStatistics(
        token_counts=token_counts,
        event_row_counts=row_counts.reshape(2, -1),
        event_patient_counts=patient_counts.reshape(2, -1),
        forbidden_before_origin=_find_types_without_negative_times(
            layout, negative_time_counts, row_counts[type_count:]
        ),
        forbidden_patient_pairs=_sort_pairs(patient_parts),
        forbidden_row_pairs=row_pairs[
            (features[:, 0] != features[:, 1]) | (features[:, 0] == vocabulary.event_type_feature)
        ],
        associated_pairs=np.unique(associations.pairs, axis=0),
    )


def _build_incidence_matrices(
    sequences: TokenSequences, vocabulary: Vocabulary
) -> tuple[sparse.csr_array, sparse.csr_array, sparse.csr_array]:
    """Return the token groups of each patient, of each row, and of each row's fields with the next event type."""

    def build_matrix(units: Array, mask: Array, unit_count: int) -> sparse.csr_array:
        entries = np.ones(mask.sum(), np.int32), (units[mask], token_groups[mask])
        return sparse.csr_array(entries, (unit_count, len(vocabulary.group_feature))).sign()

    features, sequence_starts = (
        sequences.feature,
        sequences.patient_offsets[:-1][np.diff(sequences.patient_offsets) > 0],
    )
    token_groups = vocabulary.token_group[
        vocabulary.token_offsets[features] + resolve_same_tokens(sequences, vocabulary)[0]
    ]
    is_event_type, starts_row = features == vocabulary.event_type_feature, features >= vocabulary.event_type_feature
    is_stop = is_event_type & (sequences.token == vocabulary.stop_token)
    starts_row[sequence_starts] = True
    rows, row_count = np.cumsum(starts_row, dtype=np.int32) - 1, int(starts_row.sum())
    is_in_row = ~np.isin(features, vocabulary.static_features) & ~is_stop
    follows_row = is_event_type & np.roll(is_in_row, 1)
    follows_row[sequence_starts] = False
    return (
        build_matrix(
            sequences.get_patient_indices(), (features <= vocabulary.event_type_feature) & ~is_stop, len(sequences)
        ),
        build_matrix(rows, is_in_row, row_count),
        build_matrix(
            rows - follows_row, (is_in_row & (features < vocabulary.event_type_feature)) | follows_row, row_count
        ),
    )


def _sort_pairs(parts: Iterable[Array]) -> Array:
    pairs = np.concatenate([np.zeros((0, 2), np.int32), *parts], dtype=np.int32)
    return pairs[np.argsort(pairs[:, 0], kind="stable")]


def _find_forbidden_pairs(counts: PairCounts, block: PairBlock, min_expected: float) -> Iterator[Array]:
    """Yield the pairs that no unit has, although at least `min_expected` would under independence."""
    features, first_counts = counts.group_feature, counts.first_counts[block.first_groups]
    probabilities = counts.second_counts / np.maximum(counts.feature_counts, 1)[features]
    candidates = np.flatnonzero(first_counts >= min_expected)
    levels = np.ceil(np.log2(first_counts[candidates]))
    # First groups of similar frequency share the second groups that can reach `min_expected` with them.
    for level_rows in (candidates[levels == level] for level in np.unique(levels)):
        max_expected = block.get_max_feature_counts(level_rows)[features] * probabilities
        second_groups = np.flatnonzero(max_expected >= min_expected)
        for rows in np.array_split(level_rows, 1 + len(level_rows) * len(second_groups) // _CHUNK_CELL_COUNT):
            expected = block.get_feature_counts(rows)[:, features[second_groups]] * probabilities[second_groups]
            is_forbidden = (expected >= min_expected) & (block.get_pair_counts(rows, second_groups) == 0)
            first_indices, second_indices = np.nonzero(is_forbidden)
            yield np.stack([block.first_groups[rows[first_indices]], second_groups[second_indices]], 1)


def _find_forbidden_code_ranges(counts: PairCounts, block: PairBlock, vocabulary: Vocabulary) -> Iterator[Array]:
    """Yield (static, code) pairs for runs of neighboring codes, such as those of pregnancy, each too rare to test."""
    event_types, first_group = (
        vocabulary.record_spec.event_types,
        vocabulary.token_group[vocabulary.token_offsets[vocabulary.event_type_feature]],
    )
    is_static = np.isin(vocabulary.group_feature[block.first_groups], vocabulary.record_spec.static_features)
    static_rows = np.flatnonzero(is_static & (counts.first_counts[block.first_groups] >= MIN_EXPECTED_IN_CODE_RANGE))
    for table in {event_type.table_index for event_type in event_types}:
        by_code = sorted(
            (event_type.code_sort_index, first_group + index)
            for index, event_type in enumerate(event_types)
            if event_type.table_index == table and event_type.code_sort_index is not None
        )
        code_groups = np.array([group for _, group in by_code], np.int32)
        for row in static_rows if by_code else ():
            static, is_unseen = block.first_groups[row], block.get_pair_counts(np.array([row]), code_groups)[0] == 0
            run_indices = np.cumsum(~is_unseen)
            expected = is_unseen * counts.first_counts[static] * counts.second_counts[code_groups] / counts.unit_count
            forbidden = code_groups[
                is_unseen & (np.bincount(run_indices, expected)[run_indices] >= MIN_EXPECTED_IN_CODE_RANGE)
            ]
            yield np.stack([np.full_like(forbidden, static), forbidden], 1)


def _find_types_without_negative_times(layout: RecordSpec, negative_time_counts: Array, timed_counts: Array) -> Array:
    tables = np.array([event_type.table_index for event_type in layout.event_types], int)
    expected = np.bincount(tables, timed_counts) * negative_time_counts.sum() / max(timed_counts.sum(), 1)
    mask: Array = ((np.bincount(tables, negative_time_counts) == 0) & (expected >= MIN_EXPECTED_ROWS))[tables]
    return mask


class _Associations:
    """The token group pairs whose Poisson deviance from independence is at least `MIN_ASSOCIATION_DEVIANCE`.

    Beyond `MAX_ASSOCIATED_PAIRS`, those with the greatest deviance are retained.
    """

    def __init__(self, counts: PairCounts, vocabulary: Vocabulary, min_patients: int) -> None:
        self._counts, self._min_patients = counts, min_patients
        patient_counts, features = counts.first_counts, vocabulary.group_feature
        is_static = np.isin(features, vocabulary.static_features)
        self._is_eligible = (is_static | ~vocabulary.is_numeric[features]) & (patient_counts >= min_patients)
        # A pair that is rare, or absent, can only be significant if both of its groups are common.
        min_product = MIN_ASSOCIATION_DEVIANCE / 2 * counts.unit_count
        common = np.flatnonzero(patient_counts * patient_counts.max(initial=0) >= min_product)
        self._common_groups = common[np.argsort(-patient_counts[common], kind="stable")[:_MAX_COMMON_GROUPS]]
        self.pairs, self._deviances = np.zeros((0, 2), np.int32), np.zeros(0)

    def add(self, block: PairBlock) -> None:
        rows, second_groups, observed = block.find_frequent(self._min_patients)
        self._add_candidates(block.first_groups[rows], second_groups, observed)

        rows = np.flatnonzero(np.isin(block.first_groups, self._common_groups))
        first_groups, second_groups = block.first_groups[rows], self._common_groups
        observed = block.get_pair_counts(rows, second_groups)
        expected = self._compute_expected(first_groups[:, None], second_groups)
        first_indices, second_indices = indices = np.nonzero((observed < self._min_patients) & (observed < expected))
        self._add_candidates(first_groups[first_indices], second_groups[second_indices], observed[indices])

    def _compute_expected(self, first_groups: Array, second_groups: Array) -> Array:
        patient_counts = self._counts.first_counts
        expected: Array = patient_counts[first_groups] * patient_counts[second_groups] / self._counts.unit_count
        return expected

    def _add_candidates(self, first_groups: Array, second_groups: Array, observed: Array) -> None:
        expected = self._compute_expected(first_groups, second_groups)
        # The deviance is at most twice Pearson's statistic, which needs no logarithm.
        indices = np.flatnonzero(2 * (observed - expected) ** 2 >= (MIN_ASSOCIATION_DEVIANCE - 1e-6) * expected)
        pairs = np.stack([first_groups[indices], second_groups[indices]], 1, dtype=np.int32)
        observed, expected = observed[indices], expected[indices]
        deviances = 2 * (xlogy(observed, observed / expected) - observed + expected)
        deviances *= self._is_eligible[pairs].all(1) & (pairs[:, 0] != pairs[:, 1])
        is_associated = deviances >= MIN_ASSOCIATION_DEVIANCE
        pairs = np.concatenate([self.pairs, pairs[is_associated]])
        deviances = np.concatenate([self._deviances, deviances[is_associated]])
        strongest = np.argsort(-deviances, kind="stable")[:MAX_ASSOCIATED_PAIRS]
        self.pairs, self._deviances = pairs[strongest], deviances[strongest]
