"""RTSGAN-M's autoencoder, for irregular times and missing values. It predicts each step's masks, then its values."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ehrsatz.arrays import Array
from ehrsatz.arrays.grid import Grid
from ehrsatz.models.recurrent import GRU
from ehrsatz.models.rtsgan.autoencoder import NEGATIVE_SLOPE, Autoencoder, Batch, MissingRates, OutputHead, Step
from ehrsatz.training.layers import Linear


class MissingAutoencoder(Autoencoder):
    def __init__(self, grid: Grid, rates: MissingRates, layers: int, width: int) -> None:
        super().__init__(grid, rates, layers, width, width)
        masks, column_masks = (
            np.flatnonzero(rates.masks > 0),
            grid.feature_mask_index[grid.value_columns.column_feature],
        )
        columns = np.flatnonzero(rates.masks[column_masks] > 0)
        self.optional_masks = _make_buffer(masks)  # indices of the masks that are not always set
        self.missing_rates = _make_buffer(rates.masks[masks].astype(np.float32))  # one per optional mask
        self.optional_columns = _make_buffer(columns)  # indices of the value columns that have an optional mask
        self.column_mask_index = _make_buffer(column_masks[columns])  # one per optional column
        self.feature_mask_index = _make_buffer(grid.feature_mask_index)
        input_size = self.get_static_width(grid, rates) + grid.value_columns.width + len(columns) + len(masks)
        self.embedding, self.clock = Linear(input_size, width), Linear(1, width)  # `clock` is the time embedding
        self.joined = Linear(layers * width, layers * width)
        self.decider, self.decision = GRU(width, width, layers - 1), Linear(width, 1 + len(masks))
        self.decay = Linear(2 * len(masks) + 1, width)  # one unused input, as a layer cannot be empty
        self.generator, self.output = GRU(2 * width, width, 1), OutputHead(width, grid.value_columns)

    def _embed(self, statics: Tensor, values: Tensor, previous: Tensor, masks: Tensor, times: Tensor) -> Tensor:
        statics = statics.expand(*times.shape, -1)
        linear_term, periodic_terms = self.clock(times[..., None]).split([1, self.width - 1], -1)
        embedded: Tensor = self.embedding(torch.cat([statics, values, previous, masks[..., self.optional_masks]], -1))
        return embedded + torch.cat([linear_term, periodic_terms.sin()], -1)

    def _embed_start(self, statics: Tensor) -> Tensor:
        sizes = self.grid.value_columns.width, len(self.optional_columns), self.grid.mask_count
        values, previous, masks = (statics.new_zeros(len(statics), size) for size in sizes)
        return self._embed(statics, values, previous, masks, statics.new_zeros(len(statics)))

    def _embed_steps(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each step's embedding, and the time since each optional mask was last set."""
        steps = torch.arange(1, len(batch.times) + 1, device=batch.times.device)[:, None, None]
        last = _shift_steps((steps * (batch.masks > 0)).cummax(0).values)  # 1-based, strictly before each step
        previous = _prepend_zero_step(batch.values[..., self.optional_columns]).gather(
            0, last[..., self.column_mask_index]
        )
        times = batch.times[..., None].expand(-1, -1, len(self.optional_masks))
        last_observed_time = _prepend_zero_step(times).gather(0, last[..., self.optional_masks])
        embedded = self._embed(batch.statics, batch.values, previous, batch.masks, batch.times)
        return embedded, batch.times[..., None] - last_observed_time

    def _encode_embeddings(self, embedded: Tensor, lengths: Tensor) -> Tensor:
        summary, final_states = self._pool_encoder_states(embedded, lengths)
        return torch.cat([summary, functional.leaky_relu(self.joined(final_states), NEGATIVE_SLOPE)], 1)

    def encode(self, batch: Batch) -> Tensor:
        return self._encode_embeddings(self._embed_steps(batch)[0], batch.lengths)

    def _build_generator_input(self, hidden: Tensor, masks: Tensor, lags: Tensor, summary: Tensor) -> Tensor:
        decay = self.decay(functional.pad(torch.cat([masks[..., self.optional_masks], lags], -1), (0, 1)))
        return torch.cat([hidden * torch.exp(-decay.relu()), summary.expand_as(hidden)], -1)

    def compute_loss(self, batch: Batch, weight: Tensor | float = 1) -> Tensor:
        embedded, lags = self._embed_steps(batch)
        summary, *states = torch.split(self._encode_embeddings(embedded, batch.lengths), self.width, 1)
        hidden = self.decider(torch.cat([self._embed_start(batch.statics)[None], embedded[:-1]]), states[:-1])[-1]
        gap, mask_logits = self.decision(hidden).split([1, len(self.optional_masks)], -1)
        logits = self.output(
            self.generator(self._build_generator_input(hidden, batch.masks, lags, summary), states[-1:])[-1]
        )

        step_mask, masks = batch.step_mask, batch.masks[..., self.optional_masks]
        step_count = step_mask.sum().clamp(min=1) / weight
        value_loss = self.output.compute_loss(logits, batch.values, batch.masks[..., self.feature_mask_index], 10)
        value_loss = value_loss / max(self.grid.feature_count, 1)
        weights = (
            step_mask[..., None]
            * torch.lerp(1 - self.missing_rates, self.missing_rates, masks)
            / max(len(self.optional_masks), 1)
        )
        mask_loss = functional.binary_cross_entropy_with_logits(mask_logits, masks, weights, reduction="sum")
        never_observed = (masks.amax(0) == 0) & step_mask[0, :, None]
        max_logits = mask_logits.masked_fill(~step_mask[..., None], -1e4).max(0).values
        spurious_loss = (never_observed * functional.softplus(max_logits)).sum() / never_observed.sum().clamp(min=1)
        time_loss = (step_mask * (_shift_steps(batch.times) + gap[..., 0].sigmoid() - batch.times) ** 2).sum()
        series_loss = (1 - self.static_loss_weight) * ((value_loss + mask_loss) / step_count + spurious_loss)
        total: Tensor = (
            self.static_loss_weight * self._compute_static_loss(summary, batch)
            + series_loss
            + 0.1 * time_loss / step_count
        )
        return total

    def unroll(self, latent: Tensor, statics: Tensor) -> Iterator[Step]:
        """Yield steps indefinitely. A mask is set if its score, the probability minus its missing rate, is positive."""
        summary, *decision_states, generator_state = torch.split(latent, self.width, 1)
        embedded, time = self._embed_start(statics), latent.new_zeros(len(latent))
        previous, last_observed_time = (
            latent.new_zeros(len(latent), len(part)) for part in (self.optional_columns, self.optional_masks)
        )
        for step_index in itertools.count():
            decision_states = self.decider.step(embedded, decision_states)
            gap, probabilities = self.decision(decision_states[-1]).sigmoid().split([1, len(self.optional_masks)], 1)
            time, scores = time + gap[:, 0], latent.new_ones(len(latent), self.grid.mask_count)
            scores[:, self.optional_masks] = probabilities - self.missing_rates
            masks = self._threshold_masks(scores, is_first=not step_index)
            inputs = self._build_generator_input(
                decision_states[-1], masks, time[:, None] - last_observed_time, summary
            )
            (generator_state,) = self.generator.step(inputs, [generator_state])
            value_ids, values = self.output.discretize(
                self.output(generator_state), masks[:, self.feature_mask_index] > 0
            )
            yield Step(time, masks > 0, value_ids, (scores[:, : self.grid.event_mask_count] <= 0).all(1))
            embedded = self._embed(statics, values, previous, masks, time)
            previous = torch.lerp(previous, values[:, self.optional_columns], masks[:, self.column_mask_index])
            last_observed_time = torch.lerp(last_observed_time, time[:, None], masks[:, self.optional_masks])

    def _threshold_masks(self, scores: Tensor, *, is_first: bool) -> Tensor:
        """Set the masks with positive `scores`, and the best-scoring event mask so that no step is empty.

        If every real patient has untimed rows, that event mask is an untimed one in the first step.
        """
        grid = self.grid
        candidate_count = (
            int(np.sum(grid.mask_is_timed == 0))
            if is_first and grid.record_spec.min_untimed_rows
            else grid.event_mask_count
        )
        masks = (scores > 0).to(scores)
        return masks.scatter(1, scores[:, :candidate_count].argmax(1, keepdim=True), 1.0) if candidate_count else masks


def _make_buffer(array: Array) -> Tensor:
    return torch.nn.Buffer(torch.from_numpy(array), persistent=False)


def _prepend_zero_step(steps: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(steps[:1]), steps])


def _shift_steps(steps: Tensor) -> Tensor:
    return _prepend_zero_step(steps)[:-1]
