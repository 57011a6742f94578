"""Fitting and sampling for RTSGAN."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np
import torch
from torch import nn

from ehrsatz.arrays import Array, Records, RecordSpec
from ehrsatz.arrays.grid import Grid, Series
from ehrsatz.arrays.token_statistics import TokenStatistics
from ehrsatz.core.messages import InputError, Problem, format_count, log_warning
from ehrsatz.models.base import Generator
from ehrsatz.models.rtsgan.autoencoder import Autoencoder, MissingRates
from ehrsatz.models.rtsgan.complete import CompleteAutoencoder
from ehrsatz.models.rtsgan.gan import LatentGenerator
from ehrsatz.models.rtsgan.missing import MissingAutoencoder
from ehrsatz.models.rtsgan.settings import DEFAULT_EPOCHS, DEFAULT_GAN_STEPS, RTSGANSettings
from ehrsatz.models.rtsgan.training import LatentAdversarialPhase, ReconstructionPhase
from ehrsatz.training.checkpoints import get_weights, load_weights
from ehrsatz.training.context import FitContext
from ehrsatz.training.trainer import train_phase, use_torch_seed

AUTOENCODER_TIME_FRACTION = 0.5  # maximum fraction of the time limit; the GAN gets the remainder
MAX_STEP_COLUMNS = 20_000
_MAX_BATCH_ELEMENTS = 2**26


class RTSGAN(Generator):
    Settings = RTSGANSettings

    @classmethod
    def fit(cls, layout: RecordSpec, census: TokenStatistics, shards: Sequence[Records], run: FitContext) -> Self:
        grid = Grid(layout, census, run.settings.longest)
        if (column_count := grid.value_columns.width + grid.mask_count) > MAX_STEP_COLUMNS:
            cause = (
                f"RTSGAN supports at most {MAX_STEP_COLUMNS:,} columns per step, but the data needs {column_count:,}"
            )
            raise InputError(Problem(cause, "Use the default model, or reduce the codes with `ehrsatz prepare`"))
        series = [grid.encode_records(shard) for shard in shards]
        _warn_about_limitations(grid, series, run.settings.longest)
        times = [grid.find_regular_times(shard) for shard in series]
        settings = _resolve_settings(
            run.settings, grid, run.epochs, regular=all(shard_times is not None for shard_times in times)
        )
        statistics = _compute_missing_rates(grid, series) | {"times": np.zeros(0) if times[0] is None else times[0]}
        with use_torch_seed(run.seed):
            autoencoder, generator = _build_networks(grid, settings, statistics)
            modules = nn.ModuleList([autoencoder, generator]).to(run.device)
            reconstruction_phase = ReconstructionPhase(autoencoder, series, settings)
            epochs = run.epochs or DEFAULT_EPOCHS[settings.series or ""]
            train_phase(reconstruction_phase, epochs, run, AUTOENCODER_TIME_FRACTION)
        with use_torch_seed(run.seed + 1):
            adversarial_phase = LatentAdversarialPhase(generator, reconstruction_phase.encode_patients(), settings)
            train_phase(
                adversarial_phase, math.ceil((settings.gan_steps or 1) / adversarial_phase.steps_per_epoch), run
            )
        return cls(layout, census, settings.model_dump(), get_weights(modules) | statistics)

    @cached_property
    def _grid(self) -> Grid:
        return Grid(self.layout, self.census, self.settings["longest"])

    @cached_property
    def _networks(self) -> tuple[Autoencoder, LatentGenerator]:
        with use_torch_seed(0):  # weight initialization must not advance the caller's random state
            networks = _build_networks(self._grid, RTSGANSettings(**self.settings), self.weights)
        modules = nn.ModuleList(networks)
        load_weights(modules, {name: self.weights[name] for name in modules.state_dict()})
        modules.to(self.device)
        return networks

    @property
    def batch_size(self) -> int:
        patient_size = self._grid.max_steps * (1 + self._grid.mask_count + len(self._grid.value_columns.features))
        return int(np.clip(_MAX_BATCH_ELEMENTS // patient_size, 32, 4096))

    @torch.no_grad()
    def sample(self, count: int, rng: np.random.Generator, repairs: Counter[str]) -> Records:
        (autoencoder, generator), grid, spec = self._networks, self._grid, self.layout
        latent = generator(torch.from_numpy(rng.standard_normal((count, generator.size), np.float32)).to(self.device))
        static_ids, static_columns = autoencoder.decode_statics(latent)
        has_rows = spec.min_untimed_rows or (spec.timeline and spec.timeline.min_steps)
        lengths = np.maximum(static_ids[:, -1] - 1, bool(has_rows)) * bool(grid.mask_count)
        steps = []
        for step_index, step in enumerate(islice(autoencoder.unroll(latent, static_columns), max(1, lengths.max()))):
            active = np.flatnonzero(lengths > step_index)
            repairs["empty steps"] += int(step.was_empty[active].sum())
            steps.append(
                (active, step.time[active].cpu().numpy(), step.masks[active].cpu().numpy(), step.value_ids[active])
            )
        patient, times, masks, value_ids = map(np.concatenate, zip(*steps, strict=True))
        order = np.argsort(patient, kind="stable")
        return grid.decode_records(
            static_ids, (patient[order], times[order], masks[order], value_ids[order]), rng, repairs
        )


def _warn_about_limitations(grid: Grid, series: list[Series], max_steps: int) -> None:
    if dropped_row_count := sum(shard.dropped_row_count for shard in series):
        remedy = " To keep more, raise the limit with --set longest=STEPS." * (grid.max_steps == max_steps)
        log_warning(
            f"RTSGAN puts a series of more than {grid.max_steps} steps on a coarser time grid, which drops "
            f"{format_count(dropped_row_count, 'repeated row')}.{remedy}"
        )
    if grid.record_spec.has_ranked_rows:
        log_warning("RTSGAN does not learn ranks: the output lists each patient's codes by frequency.")


def _resolve_settings(requested: RTSGANSettings, grid: Grid, epochs: int | None, *, regular: bool) -> RTSGANSettings:
    series = requested.series or ("complete" if regular else "missing")
    if series == "complete" and not regular:
        cause = "series=complete needs regular data, but the data has gaps or uneven times"
        raise InputError(Problem(cause, "Omit the setting, or use --set series=missing"))
    gan_steps = math.ceil(DEFAULT_GAN_STEPS * min((epochs or math.inf) / DEFAULT_EPOCHS[series], 1))
    width = 128 if series == "missing" else 4 * grid.feature_count
    return requested.model_copy(
        update={"series": series, "width": requested.width or width, "gan_steps": requested.gan_steps or gan_steps}
    )


def _compute_missing_rates(grid: Grid, series: list[Series]) -> dict[str, Array]:
    observed_counts = np.sum([grid.count_observed_steps(shard) for shard in series], 0)
    step_count = sum(len(shard.time) for shard in series)
    static_rates = np.concatenate([shard.static_value_ids == 0 for shard in series]).mean(0)
    return {"static_rates": static_rates, "mask_rates": 1 - observed_counts / max(step_count, 1)}


def _build_networks(
    grid: Grid, settings: RTSGANSettings, statistics: dict[str, Array]
) -> tuple[Autoencoder, LatentGenerator]:
    rates = MissingRates(statistics["static_rates"], statistics["mask_rates"])
    arguments = grid, rates, settings.layers, settings.width or 1
    complete = settings.series == "complete"
    autoencoder = (
        CompleteAutoencoder(*arguments, statistics["times"], settings.teacher_forcing)
        if complete
        else MissingAutoencoder(*arguments)
    )
    return autoencoder, LatentGenerator(*arguments[2:], complete=complete)
