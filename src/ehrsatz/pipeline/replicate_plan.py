"""The seeds and the checkpoint directory of each fit in a run of `synthesize`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ehrsatz.core.messages import Problem, log
from ehrsatz.core.parameters import check_minimum
from ehrsatz.core.progress import ProgressCallback, show_progress_bar
from ehrsatz.io.replicate_directories import list_replicate_names


class ReplicatePlan(NamedTuple):
    fit_seed: int
    sample_seed: int
    checkpoint_directory: Path


def check_replicate_count(replicate_count: object) -> list[Problem]:
    if replicate_count is None:
        return []
    if isinstance(replicate_count, bool) or not isinstance(replicate_count, Integral):
        return [Problem(f"replicates must be an integer, got {replicate_count!r}", "Pass the number of fits")]
    return check_minimum(1, replicates=int(replicate_count))


def plan_replicates(first_plan: ReplicatePlan, replicate_count: int | None) -> list[ReplicatePlan]:
    """Return a plan for each fit. The first has the seeds of `first_plan`, and no seed depends on the count."""
    if replicate_count is None:
        return [first_plan]
    rng = np.random.default_rng([first_plan.fit_seed, first_plan.sample_seed])
    seeds = [
        (first_plan.fit_seed, first_plan.sample_seed),
        *rng.integers(2**53, size=(replicate_count - 1, 2)).tolist(),
    ]
    return [
        ReplicatePlan(fit_seed, sample_seed, first_plan.checkpoint_directory / name)
        for (fit_seed, sample_seed), name in zip(seeds, list_replicate_names(replicate_count), strict=True)
    ]


@contextmanager
def track_replicates(replicate_count: int) -> Iterator[ProgressCallback]:
    """With several replicates, show their progress, and log each warning once rather than for every fit."""
    if replicate_count == 1:
        yield lambda progress: None
        return
    logged_messages: set[str] = set()

    def is_first_occurrence(record: logging.LogRecord) -> bool:
        is_first = record.getMessage() not in logged_messages
        logged_messages.add(record.getMessage())
        return is_first

    log.addFilter(is_first_occurrence)
    try:
        with show_progress_bar(f"{replicate_count} replicates") as set_progress:
            yield set_progress
    finally:
        log.removeFilter(is_first_occurrence)
