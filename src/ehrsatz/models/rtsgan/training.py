"""The two training phases: the autoencoder, then the GAN on its frozen latent vectors."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ehrsatz.arrays import Array
from ehrsatz.arrays.grid import Series
from ehrsatz.models.adversarial import WassersteinLoss
from ehrsatz.models.rtsgan.autoencoder import Autoencoder, Batch
from ehrsatz.models.rtsgan.gan import LatentCritic, LatentGenerator
from ehrsatz.models.rtsgan.settings import RTSGANSettings
from ehrsatz.training.cuda_graphs import compile_step, supports_graphs
from ehrsatz.training.trainer import GradientPhase

GAN_STEPS_PER_EPOCH = 100  # the logging interval: the GAN trains for a step count, not for epochs


def bucket_by_length(series: Series, batch_size: int, rng: np.random.Generator) -> list[Array]:
    """Split the patient indices into batches of similar series length, to minimize padding."""
    order = np.argsort(series.lengths + 1.5 * rng.random(len(series.lengths)))
    return np.array_split(order, math.ceil(len(order) / batch_size))


class ReconstructionPhase(GradientPhase):
    title = "Autoencoder"

    def __init__(self, autoencoder: Autoencoder, shards: Sequence[Series], settings: RTSGANSettings) -> None:
        super().__init__()
        self.best_module = self.autoencoder = autoencoder
        self.device = autoencoder.pooled.weight.device
        self.shards, self.batch_size = shards, settings.batch
        self.steps_per_epoch = sum(math.ceil(len(shard.lengths) / self.batch_size) for shard in shards)
        self.mean_length = max(np.concatenate([shard.lengths for shard in shards]).mean(), 1e-9)
        self.optimizer = torch.optim.Adam(
            autoencoder.parameters(), settings.rate, fused=True, capturable=supports_graphs(self.device)
        )
        self.components = {"autoencoder": autoencoder, "optimiser": self.optimizer}
        self.run_step = compile_step(self._train_batch, self.device)

    def start_epoch(self, rng: np.random.Generator) -> None:
        super().start_epoch(rng)
        batches = [
            (shard, indices) for shard in self.shards for indices in bucket_by_length(shard, self.batch_size, rng)
        ]
        self.batches = [batches[index] for index in rng.permutation(len(batches))]

    def step(self, global_step: int, progress: float) -> None:
        shard, indices = self.batches[global_step % self.steps_per_epoch]
        # Random batches would weight all steps equally, so weight each bucketed batch by its mean length.
        weight = max(shard.lengths[indices].mean(), 1e-9) / self.mean_length
        self.run_step(torch.tensor(weight, dtype=torch.float32), *self.autoencoder.build_batch(shard, indices))

    def _train_batch(self, weight: Tensor, *batch: Tensor) -> None:
        self.apply_gradient_step("loss", self.autoencoder.compute_loss(Batch(*batch), weight), self.optimizer)

    @torch.no_grad()
    def encode_patients(self) -> Tensor:
        batches = [
            (shard, indices)
            for shard in self.shards
            for indices in bucket_by_length(shard, self.batch_size, np.random.default_rng(0))
        ]
        return torch.cat(
            [self.autoencoder.encode(self.autoencoder.build_batch(*batch).to_device(self.device)) for batch in batches]
        )


class LatentAdversarialPhase(GradientPhase):
    title = "GAN"

    def __init__(self, generator: LatentGenerator, real: Tensor, settings: RTSGANSettings) -> None:
        super().__init__()
        self.best_module = self.generator = generator
        self.critic, self.real, self.settings = LatentCritic(generator.size).to(real.device), real, settings
        self.steps_per_epoch = min(GAN_STEPS_PER_EPOCH, settings.gan_steps or 1)
        self.batch_size = min(settings.gan_batch, len(real))
        self.generator_optimizer, self.critic_optimizer = (
            torch.optim.RMSprop(
                network.parameters(),
                settings.gan_rate,
                settings.gan_smoothing,
                foreach=True,
                capturable=supports_graphs(real.device),
            )
            for network in (generator, self.critic)
        )
        self.components = {
            "maker": generator,
            "critic": self.critic,
            "maker_optimiser": self.generator_optimizer,
            "critic_optimiser": self.critic_optimizer,
        }
        self.run_step = compile_step(self._train_batches, real.device)

    def _generate_latents(self, batch_count: int) -> Tensor:
        fakes: Tensor = self.generator(
            torch.randn(batch_count * self.batch_size, self.generator.size, device=self.real.device)
        )
        return fakes

    def step(self, global_step: int, progress: float) -> None:
        indices = [
            self.rng.choice(len(self.real), self.batch_size, replace=False) for _ in range(self.settings.critic_steps)
        ]
        self.run_step(torch.from_numpy(np.stack(indices)))

    def _train_batches(self, patient_indices: Tensor) -> None:
        """Update the critic once per row of `patient_indices` (critic steps, batch size), then the generator."""
        with torch.no_grad():
            fakes = self._generate_latents(self.settings.critic_steps)
        self.critic.requires_grad_(True)
        for real, fake in zip(self.real[patient_indices], torch.split(fakes, self.batch_size), strict=True):
            loss = self.critic.compute_loss(
                real, fake, torch.rand(self.batch_size, device=real.device), self.settings.penalty
            )
            self.apply_gradient_step("critic_loss", loss, self.critic_optimizer)
        self.critic.requires_grad_(False)
        loss = WassersteinLoss().compute_generator_loss(self.critic(self._generate_latents(1)))
        self.apply_gradient_step("generator_loss", loss, self.generator_optimizer)
