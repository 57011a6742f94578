"""The base of both autoencoders: the encoder, the static features, and the paper's output activation and loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ehrsatz.arrays import Array
from ehrsatz.arrays.columns import CATEGORY, FLAG, Columns
from ehrsatz.arrays.grid import Grid, Series
from ehrsatz.models.recurrent import GRU
from ehrsatz.training.layers import Linear

NEGATIVE_SLOPE = 0.2


class Step(NamedTuple):
    """One generated step for each patient of a batch."""

    time: Tensor
    masks: Tensor
    value_ids: Array
    was_empty: Tensor


class Batch(NamedTuple):
    statics: Tensor  # (batch, static columns + optional static features); the latter are presence flags
    static_mask: Tensor  # (batch, static features), 1 if observed
    values: Tensor  # (steps, batch, value columns)
    masks: Tensor  # (steps, batch, masks)
    times: Tensor  # (steps, batch)
    lengths: Tensor

    @property
    def step_mask(self) -> Tensor:
        """A (steps, batch) mask that is false for padding."""
        return torch.arange(len(self.times), device=self.lengths.device)[:, None] < self.lengths

    def to_device(self, device: torch.device) -> Self:
        return type(self)(*(tensor.to(device) for tensor in self))


class MissingRates(NamedTuple):
    """The fraction of patients who lack each static feature, and of steps that lack each mask."""

    statics: Array
    masks: Array


class OutputHead(nn.Module):
    """The paper's Act(FC ·) and its loss: a softmax for each category, and a sigmoid for any other column."""

    variable: Tensor
    is_category: Tensor
    is_flag: Tensor

    def __init__(self, input_size: int, columns: Columns) -> None:
        super().__init__()
        self.columns, self.layer = columns, Linear(input_size, max(columns.width, 1))
        types = torch.from_numpy(columns.types[columns.column_feature])
        self.register_buffer("variable", torch.from_numpy(columns.column_feature), False)
        self.register_buffer("is_category", types == CATEGORY, False)
        self.register_buffer("is_flag", types == FLAG, False)

    def forward(self, hidden: Tensor) -> Tensor:
        """Return logits. Those of a categorical feature are log-probabilities."""
        logits: Tensor = self.layer(hidden)[..., : self.columns.width]
        if CATEGORY not in self.columns.types:
            return logits
        totals = logits.new_zeros(*logits.shape[:-1], len(self.columns.features))
        totals = totals.index_add(-1, self.variable, logits.clamp(-60, 60).exp())
        return logits - self.is_category * totals.log().index_select(-1, self.variable)

    def activate(self, logits: Tensor) -> Tensor:
        return torch.where(self.is_category, logits.clamp(max=0).exp(), logits.sigmoid())

    def compute_loss(self, logits: Tensor, target: Tensor, observed: Tensor, squared_weight: float = 1) -> Tensor:
        """Sum the loss over the `observed` features. `squared_weight` scales the squared errors of numeric features."""
        flag_losses = functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
        scalar_losses = torch.where(self.is_flag, flag_losses, squared_weight * (logits.sigmoid() - target) ** 2)
        losses = torch.where(self.is_category, -target * logits, scalar_losses)
        return (losses * observed.index_select(-1, self.variable)).sum()

    def discretize(self, logits: Tensor, observed: Tensor) -> tuple[Array, Tensor]:
        """Return the nearest value ids, and the encoding of the `observed` ones as it would be in a training batch."""
        value_ids = self.columns.decode(self.activate(logits).cpu().numpy())
        return value_ids, torch.from_numpy(self.columns.encode_dense(value_ids * observed.cpu().numpy())).to(logits)


class Autoencoder(nn.Module, ABC):
    static_rates: Tensor

    def __init__(self, grid: Grid, rates: MissingRates, layers: int, width: int, input_size: int) -> None:
        super().__init__()
        self.grid, self.layers, self.width = grid, layers, width
        self.optional_statics = np.flatnonzero(rates.statics > 0)
        self.register_buffer(
            "static_rates", torch.tensor(rates.statics[self.optional_statics], dtype=torch.float32), False
        )
        self.encoder = GRU(input_size, width, layers)
        self.pooled = Linear(3 * width, width)
        self.statics = OutputHead(width, grid.static_columns)
        self.presence = Linear(width, len(self.optional_statics) + 1)  # one unused output, as a layer cannot be empty
        self.static_loss_weight = len(rates.statics) / (len(rates.statics) + grid.feature_count)

    @staticmethod
    def get_static_width(grid: Grid, rates: MissingRates) -> int:
        return grid.static_columns.width + int(np.sum(rates.statics > 0))

    def build_batch(self, series: Series, patient_indices: Array) -> Batch:
        """Build a batch in host memory."""
        is_observed = series.static_value_ids[patient_indices] > 0
        statics = np.hstack(
            [
                self.grid.static_columns.encode_dense(series.static_value_ids[patient_indices]),
                is_observed[:, self.optional_statics],
            ]
        )
        arrays = (statics, is_observed, *self.grid.build_dense_batch(series, patient_indices))
        dtype, lengths = self.pooled.weight.dtype, torch.from_numpy(series.lengths[patient_indices])
        return Batch._make([*(torch.from_numpy(array).to(dtype) for array in arrays), lengths])

    @abstractmethod
    def encode(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def compute_loss(self, batch: Batch, weight: Tensor | float = 1) -> Tensor:
        """Return the reconstruction loss. `weight` scales the terms that are means over steps."""

    @abstractmethod
    def unroll(self, latent: Tensor, statics: Tensor) -> Iterator[Step]: ...

    def _pool_encoder_states(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pooled top layer and all layers' final states. An empty series is encoded as one zero step."""
        last = (lengths - 1).clamp(min=0)
        outputs, batch_indices = self.encoder(inputs), torch.arange(len(lengths), device=lengths.device)
        final_states = [output[last, batch_indices] for output in outputs]
        padding = (torch.arange(len(inputs), device=last.device)[:, None] > last)[..., None]
        maximum = outputs[-1].masked_fill(padding, -2).max(0).values  # a GRU's states lie between -1 and 1
        mean = outputs[-1].masked_fill(padding, 0).sum(0) / (last + 1)[:, None]
        pooled = self.pooled(torch.cat([maximum, mean, final_states[-1]], 1))
        return functional.leaky_relu(pooled, NEGATIVE_SLOPE), torch.cat(final_states, 1)

    def _compute_static_loss(self, summary: Tensor, batch: Batch) -> Tensor:
        values, is_present = torch.split(batch.statics, [self.grid.static_columns.width, len(self.optional_statics)], 1)
        presence_logits = self.presence(summary)[:, 1:]
        presence_loss = functional.binary_cross_entropy_with_logits(presence_logits, is_present, reduction="sum")
        value_loss = self.statics.compute_loss(self.statics(summary), values, batch.static_mask)
        return (value_loss + 0.1 * presence_loss) / batch.static_mask.numel()

    def decode_statics(self, latent: Tensor) -> tuple[Array, Tensor]:
        """Return the static value ids, and their discretized columns, which condition the decoder as in training."""
        summary = latent[:, : self.width]
        is_observed = torch.ones(
            len(latent), len(self.grid.static_columns.features), dtype=torch.bool, device=latent.device
        )
        is_observed[:, self.optional_statics] = is_present = self.presence(summary)[:, 1:].sigmoid() > self.static_rates
        value_ids, values = self.statics.discretize(self.statics(summary), is_observed)
        return value_ids * is_observed.cpu().numpy(), torch.cat([values, is_present], 1)
