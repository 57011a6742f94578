"""Fit and sample models on each device, and print the seconds per epoch of each training phase.

Start-up is excluded by a one-epoch fit of 100 patients. Run it under `taskset` to limit the CPU cores.
"""

import argparse
import logging
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
from measuring import print_header, print_row, time_call

import ehrsatz
from ehrsatz.training import trainer

TIMED_EPOCHS = 10  # the GANs of the medGAN family score a sample once in 10 epochs


def time_fit(cohort, **options):
    """Return the model, the seconds of the whole fit, and the mean seconds per epoch by phase.

    The mean is over at most the last `TIMED_EPOCHS`, and omits the first epoch and the final one. An epoch includes
    its monitoring, which synchronises with the GPU.
    """
    start_times, run_epoch = defaultdict(list), trainer._run_epoch

    def record_start_time(phase, *arguments):
        start_times[phase.title].append(time.perf_counter())
        return run_epoch(phase, *arguments)

    with mock.patch.object(trainer, "_run_epoch", record_start_time):
        fit_seconds, model = time_call(lambda: ehrsatz.fit(cohort, **options))
    epoch_seconds = {
        phase: np.diff(times[1:])[-TIMED_EPOCHS:].mean() for phase, times in start_times.items() if len(times) > 2
    }
    return model, fit_seconds, epoch_seconds


def measure_device(cohort, epochs, **options):
    device = options["device"]
    warmup_settings = {name: value for name, value in options["settings"].items() if name != "gan_steps"}
    warmup_cohort = cohort.split(min(0.9, 100 / len(cohort)), seed=0)[0]
    ehrsatz.fit(warmup_cohort, epochs=1, **options | {"settings": warmup_settings}).sample(10, device=device)
    model, fit_seconds, epoch_seconds = time_fit(cohort, epochs=epochs, **options)
    sample_seconds, _ = time_call(lambda: model.sample(seed=0, device=device))
    phases = ", ".join(f"{phase} {seconds:.3g}" for phase, seconds in epoch_seconds.items())
    print_row(options["model"], device, epochs, phases, f"{fit_seconds:.1f}", f"{sample_seconds:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=["autoregressive"])
    parser.add_argument("--devices", nargs="+", default=["cpu", "cuda"])
    parser.add_argument("--epochs", type=int, nargs="+", default=[12], help="one value per device, or one for all")
    parser.add_argument("--set", nargs="*", default=[], metavar="NAME=VALUE", help="model settings")
    options = parser.parse_args()
    epoch_counts = options.epochs * len(options.devices) if len(options.epochs) == 1 else options.epochs
    if len(epoch_counts) != len(options.devices):
        parser.error(f"--epochs has {len(epoch_counts)} values; expected 1 or {len(options.devices)}")

    logging.disable(logging.WARNING)
    cohort, settings = ehrsatz.read(options.data), dict(setting.split("=") for setting in options.set)
    print_header("Model", "Device", "Epochs", "Seconds per epoch", "Fit s", "Sample s")
    for model_name in options.models:
        for device, epochs in zip(options.devices, epoch_counts, strict=True):
            measure_device(cohort, epochs, model=model_name, seed=0, device=device, settings=settings)


if __name__ == "__main__":
    main()
