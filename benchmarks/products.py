"""Measure the fraction of the default model's training time spent in matrix products, on one thread.

Usage: products.py DIRECTORY...      benchmark directories, each with train/
"""

import logging
import sys
from pathlib import Path

import numpy as np
import torch
from measuring import print_header, print_row, time_call

import ehrsatz
from ehrsatz.arrays.token_sequences import tokenize_records
from ehrsatz.models.autoregressive.training import LikelihoodPhase, TrainingConfig
from ehrsatz.statistics import compute_statistics
from ehrsatz.training.trainer import use_torch_seed

TIMED_STEPS = 40


def measure_matmul_fraction(directory):
    cohort, rng = ehrsatz.read(directory / "train"), np.random.default_rng(0)
    model = ehrsatz.fit(cohort, seed=0, time_limit=0.1).generator  # only the network configuration matters
    sequences = tokenize_records(compute_statistics(cohort, min_patients=11, rng=rng)[1][0], model._vocabulary)
    phase_arguments = (
        model.census,
        [sequences],
        sequences.select_patients(np.arange(0)),
        TrainingConfig(**model.settings["training"]),
    )
    phase = LikelihoodPhase(
        model._network.requires_grad_(True), *phase_arguments, lambda function, items: [*map(function, items)]
    )

    def run_steps():
        phase.start_epoch(rng)
        for step_index in range(min(TIMED_STEPS, phase.steps_per_epoch)):
            phase.step(TIMED_STEPS + step_index, 0.5)

    with use_torch_seed(0):
        seconds = min(time_call(run_steps)[0] for _ in range(2))
        with torch.profiler.profile() as profile:
            run_steps()
    matmul_events = [event for event in profile.key_averages() if event.key in ("aten::mm", "aten::addmm")]
    return sum(event.self_cpu_time_total for event in matmul_events) / 1e6 / seconds


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    print_header("Benchmark", "Matrix products")
    for directory in map(Path, sys.argv[1:]):
        print_row(f"`{directory.name}`", f"{measure_matmul_fraction(directory):.0%}")
