"""The code paths for wide tables give the results of the ordinary ones."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse

from ehrsatz import Cohort
from ehrsatz.cohort import blocks, linking
from ehrsatz.statistics import compute_statistics, pair_counts, tokens


def make_patients():
    rng = np.random.default_rng(0)
    severity = rng.integers(0, 4, 400)
    return pl.DataFrame(
        {
            "patient_id": np.arange(400),
            "grade": np.array(["none", "mild", "moderate", "severe"])[severity],
            "score": severity * 10 + rng.integers(0, 14, 400),
            "weight": rng.normal(70 + 5 * severity, 8).round(1),
            "dose": np.where(severity > 1, rng.integers(1000, 3000, 400).astype(str), "NA"),
        }
    ).cast(pl.String)


@pytest.mark.parametrize("dense_speedup", [0, 10**9])
def test_pair_blocks_equal_the_product_over_all_shards(monkeypatch, dense_speedup):
    monkeypatch.setattr(pair_counts, "_BLOCK_ENTRY_COUNT", 100)
    monkeypatch.setattr(pair_counts, "_DENSE_SPEEDUP", dense_speedup)
    first, second = (np.random.default_rng(0).random((2, 50, 20)) < 0.3).astype(np.int32)
    counts = pair_counts.PairCounts(np.arange(20) // 2)
    for units in (slice(0, 30), slice(30, 30), slice(30, 50)):
        counts.add(sparse.csr_array(first[units]), sparse.csr_array(second[units]))
    pair_blocks = list(counts.iterate_blocks(14))
    assert len(pair_blocks) > 1
    groups = np.concatenate([block.first_groups for block in pair_blocks])
    assert groups.tolist() == np.flatnonzero(first.sum(0) >= 14).tolist()
    for block in pair_blocks:
        rows, block_first = np.arange(len(block.first_groups)), first.T[block.first_groups]
        assert isinstance(block.pair_counts, np.ndarray) == bool(dense_speedup)
        assert np.array_equal(block.get_pair_counts(rows, np.arange(20)), block_first @ second)
        assert np.array_equal(block.get_feature_counts(rows), block_first @ second.reshape(50, 10, 2).max(2))


def test_token_pairs_do_not_depend_on_the_block_size(monkeypatch):
    statistics, shards = compute_statistics(Cohort.from_frames(patients=make_patients()), 11, np.random.default_rng(0))
    monkeypatch.setattr(pair_counts, "_BLOCK_ENTRY_COUNT", 200)
    monkeypatch.setattr(pair_counts, "_DENSE_SPEEDUP", 0)
    actual = tokens.compute_token_statistics(statistics.encoding.layout, shards, 11)
    for name in ("forbidden_patient_pairs", "associated_pairs"):
        assert len(getattr(actual, name)) > 10
        assert np.array_equal(getattr(actual, name), getattr(statistics.tokens, name))


def test_wide_table_is_inferred_and_parsed_like_a_narrow_one(monkeypatch):
    expected = Cohort.from_frames(patients=make_patients())
    expected_rows = expected.parse_table("patients").collect()
    for module in (blocks, linking):
        monkeypatch.setattr(module, "MIN_WIDE_TABLE_COLUMNS", 2)
    cohort = Cohort.from_frames(patients=make_patients())
    assert cohort.schema == expected.schema
    assert cohort.parse_table("patients").collect().equals(expected_rows)

    cohort.schema.tables["patients"].columns["weight"].drop = True  # invalidates the cached rows
    assert cohort.parse_table("patients").collect().equals(expected_rows.drop("weight"))
