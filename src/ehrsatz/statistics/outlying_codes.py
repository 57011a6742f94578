"""Detection of codes such as -9 and 999 that lie apart from the bulk of a numeric column."""

import re

import numpy as np

from ehrsatz.arrays import Array

# 77, 88, 99, 97, 996, 999.9, 9990, 1111, 666, -1 to -9 and their longer negative forms.
_CODE_PATTERN = re.compile(r"-?(9+\d|9{2,}0+|77+|88+|(\d)\2{2,})(\.[789]+)?|-\d|-\d{2,}0|0|9\.9+")
_TAIL_LENGTH = 10  # the distinct values at each end of the bulk that show its spacing there
_MAX_CANDIDATES = 200  # distinct values at each end that are tested


def find_outlying_codes(values: Array, row_counts: Array, step: float) -> Array:
    """Return a mask of the codes among the ascending distinct `values`, which are multiples of `step`.

    A code has a code's digits, and a gap separates it from every other value but a few outliers.
    """
    is_candidate = np.zeros(len(values), bool)
    for index in {*range(len(values))[:_MAX_CANDIDATES], *range(len(values))[-_MAX_CANDIDATES:]}:
        is_candidate[index] = _CODE_PATTERN.fullmatch(f"{values[index] * step:.12g}") is not None
    ordinary, cumulative_counts = values[~is_candidate], np.cumsum(row_counts[~is_candidate])
    if not is_candidate.any() or len(ordinary) < 2:
        return np.zeros(len(values), bool)
    first, last = np.searchsorted(cumulative_counts, np.multiply([0.01, 0.99], cumulative_counts[-1]))
    bulk, candidates = ordinary[first : last + 1], values[is_candidate]
    if len(bulk) < 2:
        return np.zeros(len(values), bool)
    tails = np.where(candidates < bulk[0], np.ptp(bulk[:_TAIL_LENGTH]), np.ptp(bulk[-_TAIL_LENGTH:]))
    # A candidate may continue the ordinary values, as 97 and 99 do after 95, so a gap counts from the nearest of those.
    neighbors = np.searchsorted(ordinary, candidates)
    gaps = np.minimum(
        *(np.abs(candidates - ordinary[(neighbors + shift).clip(0, len(ordinary) - 1)]) for shift in (-1, 0))
    )
    distances = np.maximum(bulk[0] - candidates, candidates - bulk[-1])
    gaps = np.minimum(gaps, _find_widest_gaps(values, bulk[0], bulk[-1])[is_candidate])
    is_repeated = row_counts[is_candidate] >= 3
    is_far = distances > np.ptp(bulk) * np.where(is_repeated, 0.5, 2)
    is_isolated = is_repeated & (gaps > np.maximum(tails / 2, 3))
    is_candidate[is_candidate] = is_far | is_isolated
    # Zero alone is a value, such as a dose that was not given.
    return is_candidate & values[is_candidate].any()


def _find_widest_gaps(values: Array, low: float, high: float) -> Array:
    """Return the widest gap between each of `values` and [`low`, `high`], so that a run such as -1 to -9 has none."""
    gaps_above = np.diff(values, prepend=values[0]) * (values > high)
    gaps_below = np.diff(values, append=values[-1]) * (values < low)
    widest_gaps: Array = np.maximum.accumulate(gaps_above) + np.maximum.accumulate(gaps_below[::-1])[::-1]
    return widest_gaps
