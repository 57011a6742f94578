"""One-sided tests of whether training patients (members) score higher than holdout patients (non-members).

If the synthetic data is independent of the real patients, the two groups are exchangeable. Each test uses the null
distribution that follows from that alone. A z-test with a standard error estimated from each group does not hold its
level here: the holdout is small, and the statistics are skewed.
"""

import numpy as np
from scipy import stats

from ehrsatz.arrays import Array

PERMUTATION_COUNT = 10_000  # the smallest p-value is 1e-4, which must be below ALPHA_FAIL
PERMUTATION_BATCH_SIZE = 250
EARLY_STOP_COUNT = 100  # of permutations that reach the observed sum; the p-value is then above ALPHA_WARN


def compute_exceedance_p_value(
    exceedance_count: int, member_count: int, non_member_count: int, threshold_rank: int
) -> float:
    """Return the probability that `exceedance_count` or more members outscore the non-member at `threshold_rank`.

    `threshold_rank` is 1 for the highest non-member score. The null distribution is beta-binomial. The test is exact
    without ties, and conservative if members that tie with the threshold are not counted.
    """
    # Equivalently, the highest `top_count` scores include at least `exceedance_count` members.
    top_count = exceedance_count + threshold_rank - 1
    return float(stats.hypergeom.sf(exceedance_count - 1, member_count + non_member_count, member_count, top_count))


def compute_rank_sum_p_value(member_scores: Array, non_member_scores: Array) -> float:
    """Run the Mann-Whitney test that the AUC exceeds 0.5.

    It uses the variance under the null hypothesis. DeLong's estimate approaches zero when a few non-members happen to
    have the lowest scores.
    """
    if np.ptp(np.concatenate([member_scores, non_member_scores])) == 0:
        return 1.0
    test = stats.mannwhitneyu(member_scores, non_member_scores, alternative="greater", method="asymptotic")
    return float(test.pvalue)


def compute_fisher_p_value(member_flags: Array, non_member_flags: Array) -> float:
    """Run Fisher's exact test that `member_flags` are true more often than `non_member_flags`."""
    table = [[flags.sum(), len(flags) - flags.sum()] for flags in (member_flags, non_member_flags)]
    return float(stats.fisher_exact(table, "greater").pvalue)


def compute_permutation_p_value(
    member_values: Array, non_member_values: Array, rng: np.random.Generator, alpha_fraction: float = 1
) -> float:
    """Run a Monte Carlo permutation test that the mean of `member_values` exceeds that of `non_member_values`.

    A test at `alpha_fraction` of the usual significance levels needs proportionally more permutations to reach them.
    """
    values, member_count = np.concatenate([member_values, non_member_values], dtype=float), len(member_values)
    observed_sum = values[:member_count].sum() - 1e-9 * np.abs(values).sum()  # ties must survive rounding error
    batch = np.tile(values, (PERMUTATION_BATCH_SIZE, 1))
    permutation_count = extreme_count = 0
    while permutation_count < PERMUTATION_COUNT / alpha_fraction and extreme_count < EARLY_STOP_COUNT:
        rng.permuted(batch, axis=1, out=batch)
        extreme_count += int(np.sum(batch[:, :member_count].sum(1) >= observed_sum))
        permutation_count += PERMUTATION_BATCH_SIZE
    return (extreme_count + 1) / (permutation_count + 1)


def count_significant_matches(match_probabilities: Array, pair_count: int, alpha: float) -> int:
    """Return the largest k for which the k least probable matches are too many for chance, or 0 if there is none.

    `match_probabilities` has the chance probability of each match that was found among `pair_count` compared pairs.
    The number of chance matches with probability at most p is bounded by a Poisson variable of mean `pair_count` * p.
    The test for k has level `alpha` / (k (k + 1)), so the levels sum to less than `alpha`.
    """
    ranks = np.arange(1, len(match_probabilities) + 1)
    p_values = stats.poisson.sf(ranks - 1, pair_count * np.sort(match_probabilities))
    return int(ranks[p_values < alpha / (ranks * (ranks + 1))].max(initial=0))
