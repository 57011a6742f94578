"""Tell measurements from numeric codes by their distribution."""

import numpy as np
import polars as pl

from ehrsatz.inference.value_frequencies import TEXT, ValueFrequencies

_MIN_DISTINCT_VALUES = 20
_MIN_TAIL_RATIO = 1.3  # of the width of the outermost tenth of the rows to that of the next tenth


def is_bell_shaped(numbers: ValueFrequencies) -> bool:
    """Return whether adjacent values are about equally frequent, and the values thin out at both ends.

    A code's frequency is unrelated to its neighbor's, and codes that are numbered in turn have no lower tail.
    """
    rows = numbers.counts.group_by(value=TEXT.cast(pl.Float64, strict=False)).agg(pl.sum("row_count"))
    values, row_counts = (column.to_numpy() for column in rows.drop_nulls().sort("value"))
    if len(values) < _MIN_DISTINCT_VALUES:
        return False
    gaps = np.diff(values)
    adjacent_pair_count = (row_counts[:-1] * row_counts[1:])[gaps < 1.5 * gaps.min()].sum()
    equal_pair_count = (row_counts * (row_counts - 1)).sum()  # a smooth distribution has as many as adjacent pairs
    if adjacent_pair_count < 5 or equal_pair_count > 2 * adjacent_pair_count:
        return False
    fractions = [0.01, 0.1, 0.19, 0.81, 0.9, 0.99]
    widths = np.diff(np.quantile(values, fractions, weights=row_counts, method="inverted_cdf"))
    has_tails = widths[0] > _MIN_TAIL_RATIO * widths[1] and widths[4] > _MIN_TAIL_RATIO * widths[3]
    return bool(has_tails and widths[2] < 0.52 * widths.sum())  # 0.38 if normal, and 0.63 if uniform
