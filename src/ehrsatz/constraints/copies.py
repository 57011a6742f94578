"""Numbers that repeat another feature's: a test under two names, or an admission weight that is also charted."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import iterate_groups
from ehrsatz.arrays.records import COPIED
from ehrsatz.constraints.base import Constraint

MIN_PATIENT_COUNT = 20
MIN_COPIED_FRACTION = 0.5  # of the values that could be copies
_SAMPLE_CELL_COUNT, _MAX_SOURCE_COUNT = 100_000, 100


@dataclass(frozen=True)
class CellValues:
    """The exact numbers of a shard. Every array but `statics` has one entry for each cell of `Records`."""

    statics: dict[int, Array]  # by feature: one value for each patient
    patients: Array
    features: Array
    values: Array  # NaN where a cell is not a number
    repeats: Array  # 0, REPEAT or COPIED

    @cached_property
    def indices_by_feature(self) -> dict[int, Array]:
        return dict(iterate_groups(self.features))

    @cached_property
    def _previous_indices(self) -> Array:
        """For each cell, the index of its patient's previous number in the same feature, or -1."""
        previous = np.full(len(self.features), -1)
        for indices in self.indices_by_feature.values():
            indices = indices[~np.isnan(self.values[indices])]
            has_same_patient = self.patients[indices[1:]] == self.patients[indices[:-1]]
            previous[indices[1:]] = np.where(has_same_patient, indices[:-1], -1)
        return previous

    def find_latest(self, source: int, cell_indices: Array, *, only_new: bool = False) -> Array:
        """Return the patient's latest number in feature `source` before each cell, or NaN.

        With `only_new`, that number must also come after the previous number of the cell's own feature.
        """
        lower_bound = self._previous_indices[cell_indices] if only_new else -1
        if source in self.statics:
            return np.where(lower_bound < 0, self.statics[source][self.patients[cell_indices]], np.nan)
        indices = self.indices_by_feature.get(source, np.zeros(0, int))
        indices = np.append(0, indices[~np.isnan(self.values[indices])])
        positions = np.searchsorted(indices[1:], cell_indices)
        latest = indices[positions]
        is_valid = (positions > 0) & (self.patients[latest] == self.patients[cell_indices]) & (latest > lower_bound)
        return np.where(is_valid, self.values[latest], np.nan)


class Copy(Constraint[CellValues], frozen=True):
    """A feature that often has exactly the latest number of `source`. Its methods update the arrays in place."""

    feature: int
    source: int

    @classmethod
    def discover(cls, data: CellValues) -> list[Self]:
        """No feature copies one that has a source itself."""
        indices = np.flatnonzero(~np.isnan(data.values) & (data.repeats == 0))
        indices = indices[:: 1 + len(indices) // _SAMPLE_CELL_COUNT]
        features, values = data.features[indices], data.values[indices]
        cell_counts = np.bincount(features)
        shuffled = np.random.default_rng(0).permutation(len(indices))  # within each feature, to measure chance
        shuffled[np.argsort(features, kind="stable")] = shuffled[np.argsort(features[shuffled], kind="stable")]
        sources = [*data.statics, *np.argsort(-cell_counts, kind="stable")[: np.count_nonzero(cell_counts)]]
        candidates = []
        for source in sources[:_MAX_SOURCE_COUNT]:
            latest = data.find_latest(source, indices, only_new=True)
            possible_counts, match_counts, expected_match_counts = (
                np.bincount(features, mask)
                for mask in (~np.isnan(latest), latest == values, latest == values[shuffled])
            )
            min_counts = np.maximum(MIN_COPIED_FRACTION * possible_counts, 4 * expected_match_counts)
            for feature in np.flatnonzero((match_counts >= min_counts) & (match_counts > 0)):
                matches = indices[(features == feature) & (latest == values)]
                if len(np.unique(data.patients[matches])) >= MIN_PATIENT_COUNT:
                    candidates.append((-match_counts[feature] / cell_counts[feature], int(feature), int(source)))
        source_of: dict[int, int] = {}
        for _, target, origin in sorted(candidates):
            if target != origin and not {target, origin} & source_of.keys() and target not in source_of.values():
                source_of[target] = origin
        return [cls(feature=target, source=origin) for target, origin in source_of.items()]

    def encode(self, data: CellValues) -> CellValues:
        indices = data.indices_by_feature.get(self.feature, np.zeros(0, int))
        data.repeats[indices[data.find_latest(self.source, indices, only_new=True) == data.values[indices]]] = COPIED
        return data

    def enforce(self, data: CellValues) -> CellValues:
        indices = data.indices_by_feature.get(self.feature, np.zeros(0, int))
        indices = indices[(data.repeats[indices] == COPIED) & ~np.isnan(data.values[indices])]
        data.values[indices] = data.find_latest(self.source, indices)
        return data
