"""Tests of `pool_estimates`."""

import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ehrsatz


def test_several_replicates_follow_reiter():
    pooled = ehrsatz.pool_estimates([1, 2, 3], [0.4, 0.5, 0.6], n_real=400, n_synthetic=800)
    # The mean variance is 0.5, which is 1 at the real size. The variance between replicates is 1.
    assert (pooled.estimate, pooled.standard_error**2, pooled.degrees_of_freedom) == pytest.approx((2, 4 / 3, 32))
    assert pooled.confidence_interval(0.9) == pytest.approx(stats.t.interval(0.9, 32, 2, math.sqrt(4 / 3)))
    assert {type(value) for value in (*vars(pooled).values(), *pooled.confidence_interval())} == {float}


@pytest.mark.parametrize(("estimates", "variances"), [([5], [0.25]), (5, 0.25)])
def test_one_replicate_follows_raab(estimates, variances):
    pooled = ehrsatz.pool_estimates(estimates, variances, n_real=100, n_synthetic=300)
    assert (pooled.estimate, pooled.standard_error, pooled.degrees_of_freedom) == (5, 1, math.inf)
    assert pooled.confidence_interval() == pytest.approx(stats.norm.interval(0.95, 5))


@pytest.mark.parametrize("replicate_count", [1, 4])
def test_vectors_are_pooled_by_element(replicate_count, rng):
    estimates, variances = rng.random((2, replicate_count, 3))
    series_lists = [[pd.Series(row, list("abc")) for row in values] for values in (estimates, variances)]
    bounds = ehrsatz.pool_estimates(*series_lists, n_real=np.int64(80), n_synthetic=100).confidence_interval()
    expected = [
        ehrsatz.pool_estimates(*columns, n_real=80, n_synthetic=100).confidence_interval()
        for columns in zip(estimates.T, variances.T, strict=True)
    ]
    assert np.transpose(bounds) == pytest.approx(np.array(expected))


def test_zero_variances_give_finite_intervals():
    pooled = ehrsatz.pool_estimates([[1, 1, 0], [1, 1, 2]], [[4, 0, 0], [4, 0, 0]], n_real=50, n_synthetic=50)
    assert list(pooled.degrees_of_freedom) == [math.inf, math.inf, 1]
    assert pooled.confidence_interval()[1] == pytest.approx(
        [1 + 2 * stats.norm.ppf(0.975), 1, 1 + stats.t.ppf(0.975, 1)]
    )


@pytest.mark.parametrize(("replicate_count", "synthetic_count"), [(1, 100), (5, 100), (5, 25), (3, 400)])
def test_intervals_cover_population_mean(replicate_count, synthetic_count, rng):
    """Each vector element is one simulation: 100 real patients, and replicates drawn from the normal fitted to them."""
    real = rng.normal(size=(100, 2000))
    replicates = rng.normal(real.mean(0), real.std(0, ddof=1), (replicate_count, synthetic_count, 2000))
    low, high = ehrsatz.pool_estimates(
        replicates.mean(1), replicates.var(1, ddof=1) / synthetic_count, n_real=100, n_synthetic=synthetic_count
    ).confidence_interval()
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"estimates": [], "variances": []}, "estimates is empty"),
        ({"variances": [1, 1, 1]}, r"shape \(2,\), but variances has shape \(3,\)"),
        ({"estimates": [[1, 2], [1]]}, "vectors of one length"),
        ({"estimates": ["a", "b"]}, "list of numbers"),
        ({"estimates": (value for value in [1, 2])}, "list of numbers"),
        ({"variances": [np.eye(2), np.eye(2)]}, "its diagonal"),
        ({"estimates": [1, None]}, "estimates is missing or infinite at replicate index 1"),
        ({"variances": [math.inf, 1]}, "variances is missing or infinite at replicate index 0"),
        ({"variances": [1, -1]}, "negative at replicate index 1"),
        ({"estimates": [pd.Series({"a": 1}), pd.Series({"b": 1})], "variances": [[1], [1]]}, "different labels"),
        ({"n_real": 0}, "n_real must be a number > 0, got 0"),
        ({"n_synthetic": "650"}, "n_synthetic must be a number > 0"),
        ({"n_real": math.nan}, "n_real must be a number > 0"),
    ],
)
def test_invalid_input_is_rejected(overrides, expected):
    arguments = {"estimates": [1, 2], "variances": [1, 1], "n_real": 10, "n_synthetic": 10}
    with pytest.raises(ehrsatz.InputError, match=expected):
        ehrsatz.pool_estimates(**arguments | overrides)


@pytest.mark.parametrize("level", [0, 1, 95, "0.95", math.nan])
def test_invalid_level_is_rejected(level):
    with pytest.raises(ehrsatz.InputError, match="level must be"):
        ehrsatz.pool_estimates([1, 2], [1, 1], n_real=10, n_synthetic=10).confidence_interval(level)


def test_import_loads_no_slow_library():
    script = "import sys; from ehrsatz import pool_estimates; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "ehrsatz.pooling" in modules
    assert not {"polars", "torch", "scipy", "numba", "pandas"} & set(modules)
