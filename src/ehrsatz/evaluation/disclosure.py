"""Disclosure control for statistics of real patients: the report is shared with the data, so it is protected too."""

from itertools import product

import numpy as np

from ehrsatz.arrays import Array

ROUNDING_STEP = 5


def round_patient_counts(counts: Array, min_patients: int) -> Array:
    """Round to `ROUNDING_STEP`, so that the difference of two large counts cannot reveal a small group."""
    if min_patients <= 1:
        return counts
    return np.where(counts > 0, np.maximum(np.round(counts / ROUNDING_STEP) * ROUNDING_STEP, min_patients), 0)


def compute_protected_fractions(row_counts: Array, patient_counts: Array, min_patients: int) -> list[float | None]:
    """Return each bin's fraction of the rows, or None for a bin below `min_patients`, even an empty one.

    The rows of suppressed bins are added to the largest bin, so that subtraction cannot recover them.
    """
    is_releasable = patient_counts >= min_patients
    merged_counts = row_counts * is_releasable
    merged_counts[merged_counts.argmax()] += row_counts[~is_releasable].sum()
    fractions = np.minimum(round_patient_counts(merged_counts, min_patients) / row_counts.sum(), 1)
    return [
        float(f"{fraction:.3g}") if visible else None
        for fraction, visible in zip(fractions, is_releasable, strict=True)
    ]


def is_split_releasable(group_sizes: Array, patient_count: int, min_patients: int) -> Array:
    """Return whether each group and its complement both have at least `min_patients` patients."""
    is_releasable: Array = (group_sizes >= min_patients) & (patient_count - group_sizes >= min_patients)
    return is_releasable


def count_smallest_cell(predictor: Array, response: Array) -> int:
    """Return the size of the smallest group of rows that a coefficient of `response` on `predictor` describes.

    A variable that has one value in at least half of the rows splits them in two, so two such variables form a 2x2
    table. Any other variable splits nothing.
    """

    def split_rows(values: Array) -> list[Array]:
        is_median = values == np.quantile(values, 0.5, method="lower")
        return [is_median, ~is_median] if 2 * is_median.sum() >= len(values) else [np.ones(len(values), bool)]

    if not len(predictor):
        return 0
    return min(int(np.sum(first & second)) for first, second in product(split_rows(predictor), split_rows(response)))
