"""The generator and the critic of latent vectors."""

import torch
from torch import Tensor, nn

from ehrsatz.models.adversarial import CriticHead, WassersteinLoss, compute_gradient_penalty
from ehrsatz.models.rtsgan.autoencoder import NEGATIVE_SLOPE
from ehrsatz.training.layers import Linear, apply_linear


def _build_block(input_size: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(Linear(input_size, output_size), nn.LayerNorm(output_size), nn.LeakyReLU(NEGATIVE_SLOPE))


class LatentGenerator(nn.Module):
    def __init__(self, layers: int, width: int, *, complete: bool) -> None:
        super().__init__()
        self.size = size = (layers + 1) * width
        self.blocks = nn.ModuleList(_build_block(size, size) for _ in range(2 if complete else 4))
        heads = [nn.Sequential(Linear(size, size), nn.LeakyReLU(NEGATIVE_SLOPE))]
        if complete:  # one head for the pooled summary, and one for the final states
            heads = [
                nn.Sequential(_build_block(size, size), last_layer)
                for last_layer in (_build_block(size, width), Linear(size, size - width))
            ]
        self.heads = nn.ModuleList(heads)

    def forward(self, noise: Tensor) -> Tensor:
        for block in self.blocks:
            noise = noise + block(noise)
        return torch.cat([head(noise) for head in self.heads], 1)


class LatentCritic(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.first, self.top = Linear(size, 2 * size // 3), CriticHead([2 * size // 3, size // 3], NEGATIVE_SLOPE)

    def forward(self, latents: Tensor) -> Tensor:
        scores: Tensor = self.top(self.first(latents))
        return scores

    def compute_loss(self, real: Tensor, fake: Tensor, real_fraction: Tensor, penalty: float) -> Tensor:
        """Return the WGAN-GP loss. The first layer is linear, so the penalty interpolates its outputs."""
        projection = self.first(torch.cat([real, fake]))
        real_projection, fake_projection = projection.detach().chunk(2)
        interpolated = torch.lerp(fake_projection, real_projection, real_fraction[:, None])
        gradient = apply_linear(self.top.compute_input_gradient(interpolated), self.first.weight.T)
        scores = self.top(projection).chunk(2)
        loss = WassersteinLoss().compute_critic_loss(*scores)
        return loss + penalty * compute_gradient_penalty((gradient * gradient).sum(1))
