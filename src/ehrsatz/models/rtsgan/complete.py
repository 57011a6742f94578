"""The autoencoder for series in which every feature is observed at evenly spaced times."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ehrsatz.arrays import Array
from ehrsatz.arrays.grid import Grid
from ehrsatz.models.recurrent import GRU
from ehrsatz.models.rtsgan.autoencoder import Autoencoder, Batch, MissingRates, OutputHead, Step


class CompleteAutoencoder(Autoencoder):
    def __init__(self, grid: Grid, rates: MissingRates, layers: int, width: int, times: Array, forcing: float) -> None:
        super().__init__(grid, rates, layers, width, grid.value_columns.width + self.get_static_width(grid, rates))
        self.times, self.forcing = times, forcing
        self.decoder = GRU(grid.value_columns.width + width, width, layers)
        self.output = OutputHead(width, grid.value_columns)

    def encode(self, batch: Batch) -> Tensor:
        inputs = torch.cat([batch.values, batch.statics.expand(len(batch.values), -1, -1)], 2)
        return torch.cat(self._pool_encoder_states(inputs, batch.lengths), 1)

    def compute_loss(self, batch: Batch, weight: Tensor | float = 1) -> Tensor:
        summary, *states = torch.split(self.encode(batch), self.width, 1)
        previous, logits = torch.zeros_like(batch.values[0]), []
        forcing_mask = torch.rand(len(batch.values), device=summary.device) < self.forcing
        for target, is_forced in zip(batch.values, forcing_mask, strict=True):
            states = self.decoder.step(torch.cat([previous, summary], 1), states)
            logits.append(self.output(states[-1]))
            previous = torch.where(is_forced, target, self.output.activate(logits[-1].detach()))
        observed = batch.step_mask[..., None].expand(-1, -1, self.grid.feature_count)
        step_loss = self.output.compute_loss(torch.stack(logits), batch.values, observed) / observed.sum().clamp(min=1)
        static_loss = self._compute_static_loss(summary, batch)
        return self.static_loss_weight * static_loss + (1 - self.static_loss_weight) * weight * step_loss

    def unroll(self, latent: Tensor, statics: Tensor) -> Iterator[Step]:
        summary, *states = torch.split(latent, self.width, 1)
        previous, ones = latent.new_zeros(len(latent), self.grid.value_columns.width), latent.new_ones(len(latent), 1)
        for time in self.times:
            states = self.decoder.step(torch.cat([previous, summary], 1), states)
            value_ids, previous = self.output.discretize(self.output(states[-1]), ones > 0)
            yield Step(float(time) * ones[:, 0], ones.expand(-1, self.grid.mask_count) > 0, value_ids, ones[:, 0] < 0)
