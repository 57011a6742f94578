"""Features as float columns in [0, 1]: a number is min-max scaled, a category is one-hot, and a flag is one column."""

from collections.abc import Sequence

import numpy as np

from ehrsatz.arrays.layout import FeatureSpec
from ehrsatz.arrays.operations import Array, compute_offsets

NUMBER, FLAG, CATEGORY = range(3)


class Columns:
    """Converts between value ids and columns. A feature index refers to `features`; value id 0 means missing."""

    def __init__(self, features: Sequence[FeatureSpec]) -> None:
        self.features = features
        self.types = np.array([FLAG if f.value_count <= 2 else NUMBER if f.bins else CATEGORY for f in features], int)
        self.value_counts = np.array([feature.value_count for feature in features], int)
        widths = np.where(self.types == CATEGORY, self.value_counts, 1)
        self.column_offsets, self.column_feature = compute_offsets(widths), np.repeat(np.arange(len(features)), widths)
        self.width = len(self.column_feature)
        self._level_offsets = compute_offsets(self.value_counts)
        levels = map(_compute_levels, features, self.types, strict=True)
        self._levels = np.concatenate([np.zeros(0), *levels]).astype(np.float32)

    def encode(self, feature: Array, value_ids: Array) -> tuple[Array, Array]:
        """Return the column index and column value for each pair of feature index and non-zero value id."""
        column = self.column_offsets[feature] + (self.types[feature] == CATEGORY) * (value_ids - 1)
        return column, self._levels[self._level_offsets[feature] + value_ids - 1]

    def decode(self, values: Array) -> Array:
        """Convert (rows, width) column values to the nearest (rows, features) value ids."""
        value_ids = np.empty((len(values), len(self.features)), np.int32)
        for feature, feature_type in enumerate(self.types):
            block = values[:, self.column_offsets[feature] : self.column_offsets[feature + 1]]
            levels = self._levels[self._level_offsets[feature] : self._level_offsets[feature + 1]]
            midpoints = (levels[1:] + levels[:-1]) / 2
            value_ids[:, feature] = 1 + (
                block.argmax(1) if feature_type == CATEGORY else np.searchsorted(midpoints, block[:, 0])
            )
        return value_ids

    def encode_dense(self, value_ids: Array) -> Array:
        """Invert `decode`. The columns of a missing value are zero."""
        values = np.zeros((len(value_ids), self.width), np.float32)
        row, feature = np.nonzero(value_ids)
        column, value = self.encode(feature, value_ids[row, feature])
        values[row, column] = value
        return values


def _compute_levels(feature: FeatureSpec, feature_type: int) -> Array:
    """Return the column value for each non-zero value id of `feature`."""
    if feature_type == NUMBER and feature.bins:
        centers = (feature.bins.lower_bounds + feature.bins.upper_bounds) / 2
        scaled: Array = (centers - centers[0]) / (centers[-1] - centers[0])
        return scaled
    return np.ones(feature.value_count) if feature_type == CATEGORY else np.arange(feature.value_count, dtype=float)
