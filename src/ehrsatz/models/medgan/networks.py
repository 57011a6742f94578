"""The autoencoder, generator and discriminator."""

import torch
from torch import Tensor, nn

from ehrsatz.models.adversarial import CriticHead
from ehrsatz.models.medgan.batches import RealBatch
from ehrsatz.models.medgan.settings import MedGANSettings
from ehrsatz.training.layers import Linear, apply_linear


def _init_glorot(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter.dim() == 2:
            nn.init.xavier_uniform_(parameter)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)


class Encoder(nn.Module):
    def __init__(self, column_count: int, settings: MedGANSettings) -> None:
        super().__init__()
        self.binary = settings.data == "binary"
        self.weight, self.bias = (
            nn.Parameter(torch.empty(column_count, settings.latent)),
            nn.Parameter(torch.empty(settings.latent)),
        )
        _init_glorot(self)

    def forward(self, rows: RealBatch) -> Tensor:
        latent = rows.multiply(self.weight) + self.bias
        return latent.tanh() if self.binary else latent.relu()


class GeneratorNetwork(nn.Module):
    """The generator followed by the autoencoder's decoder. Sampling needs no other network."""

    def __init__(self, column_count: int, settings: MedGANSettings) -> None:
        super().__init__()
        self.binary, self.latent = settings.data == "binary", settings.latent
        self.blocks = nn.ModuleList(
            nn.Sequential(
                Linear(self.latent, self.latent, bias=False),
                nn.BatchNorm1d(self.latent, settings.norm_epsilon, 1 - settings.norm_decay),
            )
            for _ in range(settings.generator_blocks)
        )
        self.decoder = Linear(self.latent, column_count)
        _init_glorot(self)

    def generate_latents(self, noise: Tensor) -> Tensor:
        for number, block in enumerate(self.blocks, 1):
            noise = noise + (torch.tanh if self.binary and number == len(self.blocks) else torch.relu)(block(noise))
        return noise

    def forward(self, noise: Tensor) -> Tensor:
        """Map `noise` (batch, latent) to unrounded fake rows (batch, columns)."""
        logits: Tensor = self.decoder(self.generate_latents(noise))
        return logits.sigmoid_() if self.binary else logits.relu_()

    def sample_noise(self, row_count: int) -> Tensor:
        return torch.randn(row_count, self.latent, device=self.decoder.weight.device)

    @torch.no_grad()
    def update_batch_norms(self, batch_count: int, batch_size: int, *, reset: bool = False) -> None:
        """Update the running statistics. `reset` replaces them with these batches' mean, which needs fewer batches."""
        norms = [module for module in self.modules() if isinstance(module, nn.BatchNorm1d)]
        default_momentum = norms[0].momentum
        self.train()
        for number in range(1, batch_count + 1):
            for norm in norms:
                norm.momentum = 1 / number if reset else default_momentum
            self.generate_latents(self.sample_noise(batch_size))
        for norm in norms:
            norm.momentum = default_momentum
        self.eval()


class Discriminator(nn.Module):
    """Scores a row concatenated with its batch's column means (minibatch averaging).

    The first layer's weight is split into `own`, for the row, and `average`, so that the means are multiplied once.
    """

    def __init__(self, column_count: int, settings: MedGANSettings) -> None:
        super().__init__()
        width = settings.critic_widths[0]
        self.own, self.bias = nn.Parameter(torch.empty(column_count, width)), nn.Parameter(torch.empty(width))
        self.average = nn.Parameter(torch.empty(column_count, width)) if settings.minibatch_averaging else None
        self.top = CriticHead(settings.critic_widths)
        _init_glorot(self)
        if self.average is not None:  # both weights form one layer, so its fan-in is doubled
            with torch.no_grad():
                for weight in (self.own, self.average):
                    weight.mul_(((column_count + width) / (2 * column_count + width)) ** 0.5)

    def project_rows(self, rows: RealBatch | Tensor) -> Tensor:
        """Return the term of the first layer that depends only on each row."""
        return apply_linear(rows, self.own.T) if isinstance(rows, Tensor) else rows.multiply(self.own)

    def compute_offset(self, means: Tensor) -> Tensor:
        return self.bias if self.average is None else self.bias + means @ self.average

    def forward(self, rows: RealBatch | Tensor, projection: Tensor | None = None) -> Tensor:
        projection = self.project_rows(rows) if projection is None else projection
        size = len(projection)
        means = rows.mean(0) if isinstance(rows, Tensor) else rows.sum_columns(projection.new_ones(size) / size)
        scores: Tensor = self.top(projection + self.compute_offset(means))
        return scores

    def compute_squared_gradient_norms(
        self, real: RealBatch, fake: Tensor, projections: tuple[Tensor, Tensor], real_fraction: Tensor
    ) -> Tensor:
        """Return each score's squared input gradient norm at `lerp(fake, real, real_fraction)`.

        The first layer W is linear, so the real and fake `projections` can be interpolated instead, and a gradient g
        there has the squared norm g'(W'W)g at the input. No interpolated row is materialized.
        """
        with torch.no_grad():
            means = (real.sum_columns(real_fraction) + (1 - real_fraction) @ fake) / len(real_fraction)
            offset = self.compute_offset(means)
            interpolated = torch.lerp(projections[1], projections[0], real_fraction[:, None]) + offset
        gradient = self.top.compute_input_gradient(interpolated)
        norms = (apply_linear(gradient, apply_linear(self.own.T, self.own.T)) * gradient).sum(1)
        if self.average is None:
            return norms
        grad_means = self.average @ gradient.mean(0)  # each row also contributes to its batch's means
        return norms + 2 * gradient @ (grad_means @ self.own) + grad_means @ grad_means
