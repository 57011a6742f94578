"""Test that the number of replicates neither hides a leak from the privacy attacks nor raises false alarms."""

from bisect import bisect_left

import numpy as np
import polars as pl
import pytest

import ehrsatz
from ehrsatz.evaluation.privacy.replicate_union import ReplicateUnion
from ehrsatz.evaluation.runner import run_metrics

PATIENT_COUNT = 600


def draw_patients(rng, patient_count=PATIENT_COUNT):
    """Draw from about 5,700 possible records, so that many replicates together match most real patients by chance."""
    return pl.DataFrame(
        {
            "age": rng.integers(30, 86, patient_count),
            "sex": rng.choice(["F", "M"], patient_count),
            "weight": rng.integers(50, 101, patient_count),
        }
    )


@pytest.fixture(scope="module")
def schema():
    return ehrsatz.Cohort.from_frames(patients=draw_patients(np.random.default_rng(0))).schema


def run_attacks(schema, train, replicates, holdout, keys=("copies", "membership", "attributes", "quasi_identifiers")):
    train, holdout, *replicates = (
        ehrsatz.Cohort({"patients": patients.lazy()}, schema) for patients in (train, holdout, *replicates)
    )
    return run_metrics(
        train, ReplicateUnion(replicates, schema), holdout, min_patients=11, full=False, seed=0, only=keys
    )


def test_leak_in_one_replicate_is_found_despite_chance_matches(schema, rng):
    train, holdout, *replicates = (draw_patients(rng) for _ in range(22))
    replicates[6] = pl.concat([train.head(150), replicates[6].tail(450)])
    assert run_attacks(schema, train, [pl.concat(replicates)], holdout, ["copies"]).verdicts["privacy"] != "fail"
    results = run_attacks(schema, train, replicates, holdout, ["copies"])
    assert results.verdicts["privacy"] == "fail"
    assert results.figures["unique_copies"].title.endswith("(replicate 7 alone)")


def test_leak_spread_over_replicates_is_found(schema, rng):
    train, holdout = draw_patients(rng), draw_patients(rng)
    replicates = [pl.concat([train.slice(5 * index, 5), draw_patients(rng, 15)]) for index in range(20)]
    assert run_attacks(schema, train, replicates[:1], holdout, ["copies"]).verdicts["privacy"] != "fail"
    result = run_attacks(schema, train, replicates, holdout, ["copies"]).figures["unique_copies"]
    assert (result.verdict, "alone" in result.title) == ("fail", False)


def test_mean_score_finds_overfitting_that_replicates_share(schema, rng):
    train, holdout = draw_patients(rng), draw_patients(rng)
    replicates = [pl.concat([train.sample(90, seed=seed), draw_patients(rng, 510)]) for seed in range(20)]
    assert run_attacks(schema, train, replicates[:1], holdout, ["membership"]).figures["member_auc"].verdict != "fail"
    result = run_attacks(schema, train, replicates, holdout, ["membership"]).figures["member_auc"]
    assert (result.verdict, "mean score" in result.title) == ("fail", True)


def test_replicate_that_fails_alone_never_passes_among_others(schema, rng):
    train, holdout = draw_patients(rng, 480), draw_patients(rng, 120)
    replicates = [draw_patients(rng) for _ in range(10)]

    def attack_leak(copy_count, other_replicates=()):
        leaking = pl.concat([train.head(copy_count), replicates[0][copy_count:]])
        return run_attacks(schema, train, [leaking, *other_replicates], holdout, ["copies"]).verdicts["privacy"]

    # The smallest leak that fails alone is not significant after the correction for ten replicates.
    copy_count = bisect_left(range(128), True, key=lambda copy_count: attack_leak(copy_count) == "fail")
    assert (attack_leak(copy_count), attack_leak(copy_count, replicates[1:])) == ("fail", "warn")


def test_independent_replicates_raise_no_alarm(schema, rng):
    train, holdout, *replicates = (draw_patients(rng) for _ in range(22))
    together, alone = (run_attacks(schema, train, release, holdout) for release in (replicates, replicates[-1:]))
    assert not {"warn", "fail"} & {result.verdict for result in together.figures.values()}
    assert together.figures["control"] == alone.figures["control"]  # chance matches do not weaken the control
