"""The two training phases: autoencoder pretraining, then adversarial training."""

import math
from collections.abc import Iterable
from copy import deepcopy

import numpy as np
import torch
from scipy import sparse, stats
from torch import Tensor, nn
from torch.nn import functional

from ehrsatz.arrays import Array
from ehrsatz.models.adversarial import Loss, compute_gradient_penalty
from ehrsatz.models.medgan.batches import DeviceMatrix, RealBatch, SparseRows
from ehrsatz.models.medgan.networks import Discriminator, Encoder, GeneratorNetwork
from ehrsatz.models.medgan.settings import MedGANSettings
from ehrsatz.training.cuda_graphs import compile_step, supports_graphs
from ehrsatz.training.trainer import SELECTION_METRIC, GradientPhase

_MAX_MONITOR_ROWS, _MONITOR_PAIR_COLUMNS, _MONITOR_NORM_BATCHES = 20_000, 100, 30
_MAX_VALIDATION_ROWS = 4000


def compute_reconstruction_loss(
    encoder: Encoder, generator: GeneratorNetwork, rows: RealBatch, settings: MedGANSettings
) -> Tensor:
    logits = generator.decoder(encoder(rows))
    if generator.binary:
        return functional.binary_cross_entropy_with_logits(logits, rows.dense(), reduction="sum") / rows.size
    return functional.mse_loss(logits.relu(), rows.dense()) * (logits.shape[1] if settings.count_loss == "sum" else 1)


def compute_critic_loss(
    critic: Discriminator, loss: Loss, real: RealBatch, fake: Tensor, real_fraction: Tensor, penalty: float
) -> Tensor:
    projections = critic.project_rows(real), critic.project_rows(fake)
    total = loss.compute_critic_loss(critic(real, projections[0]), critic(fake, projections[1]))
    if loss.has_gradient_penalty:
        squared_norms = critic.compute_squared_gradient_norms(real, fake, projections, real_fraction)
        total = total + penalty * compute_gradient_penalty(squared_norms)
    return total


class _Phase(GradientPhase):
    def __init__(
        self,
        generator: GeneratorNetwork,
        train_matrix: sparse.csr_array,
        validation_matrix: sparse.csr_array,
        settings: MedGANSettings,
    ) -> None:
        super().__init__()
        self.generator, self.settings = generator, settings
        self.train_matrix, self.validation_matrix = train_matrix, validation_matrix[:_MAX_VALIDATION_ROWS]
        self.best_module, self.device = generator, generator.decoder.weight.device
        self.device_matrix = None if self.device.type == "cpu" else DeviceMatrix(train_matrix, self.device)

    def _gather_rows(self, patient_indices: Tensor) -> RealBatch:
        if self.device_matrix:
            return self.device_matrix.gather_rows(patient_indices)
        return SparseRows.from_csr(self.train_matrix[patient_indices.numpy()], self.device)

    def _create_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Adam:
        """Create an Adam optimizer. Its weight decay is the papers' L2 term, not AdamW's decoupled decay."""
        settings = self.settings
        return torch.optim.Adam(
            parameters,
            settings.rate,
            (settings.beta1, settings.beta2),
            weight_decay=settings.l2,
            fused=True,
            capturable=supports_graphs(self.device),
        )

    def _build_validation_batches(self, batch_size: int) -> list[SparseRows]:
        row_count = self.validation_matrix.shape[0]
        parts = np.array_split(np.arange(row_count), math.ceil(row_count / batch_size))
        return [SparseRows.from_csr(self.validation_matrix[part], self.device) for part in parts]


class PretrainingPhase(_Phase):
    title = "Autoencoder"

    def __init__(
        self,
        encoder: Encoder,
        generator: GeneratorNetwork,
        train_matrix: sparse.csr_array,
        validation_matrix: sparse.csr_array,
        settings: MedGANSettings,
    ) -> None:
        super().__init__(generator, train_matrix, validation_matrix, settings)
        self.encoder, self.steps_per_epoch = encoder, math.ceil(train_matrix.shape[0] / settings.pretrain_batch)
        self.optimizer = self._create_optimizer([*encoder.parameters(), *generator.decoder.parameters()])
        self.components = {"encoder": encoder, "maker": generator, "optimiser": self.optimizer}
        self.validation_batches = self._build_validation_batches(1000)
        self.run_step = compile_step(self._train_batch, self.device)

    def start_epoch(self, rng: np.random.Generator) -> None:
        super().start_epoch(rng)
        self.patient_order = torch.from_numpy(rng.permutation(self.train_matrix.shape[0]))

    def step(self, global_step: int, progress: float) -> None:
        start = global_step % self.steps_per_epoch * self.settings.pretrain_batch
        self.run_step(self.patient_order[start : start + self.settings.pretrain_batch])

    def _train_batch(self, patient_indices: Tensor) -> None:
        rows = self._gather_rows(patient_indices)
        self.apply_gradient_step(
            "fitting_loss",
            compute_reconstruction_loss(self.encoder, self.generator, rows, self.settings),
            self.optimizer,
        )

    @torch.no_grad()
    def compute_metrics(self, epoch: int, is_last: bool) -> dict[str, float]:
        losses = [
            compute_reconstruction_loss(self.encoder, self.generator, rows, self.settings)
            for rows in self.validation_batches
        ]
        return super().compute_metrics(epoch, is_last) | {"validation_loss": torch.stack(losses).mean().item()}


class AdversarialPhase(_Phase):
    title = "GAN"

    def __init__(
        self,
        critic: Discriminator,
        loss: Loss,
        generator: GeneratorNetwork,
        train_matrix: sparse.csr_array,
        validation_matrix: sparse.csr_array,
        settings: MedGANSettings,
    ) -> None:
        super().__init__(generator, train_matrix, validation_matrix, settings)
        self.critic, self.loss = critic, loss
        self.batch_size = min(settings.batch, train_matrix.shape[0])
        self.steps_per_epoch = math.ceil(train_matrix.shape[0] / settings.batch)
        self.critic_optimizer = self._create_optimizer(critic.parameters())
        self.generator_optimizer = self._create_optimizer(generator.parameters())
        self.components = {
            "maker": generator,
            "critic": critic,
            "maker_optimiser": self.generator_optimizer,
            "critic_optimiser": self.critic_optimizer,
        }
        self.real_means = train_matrix.mean(0)
        self.frequent_columns = np.argsort(-self.real_means, kind="stable")[:_MONITOR_PAIR_COLUMNS]
        self.real_pairs = self._compute_pair_frequencies(train_matrix)
        self.validation_batches = self._build_validation_batches(self.batch_size)
        self.run_step = compile_step(self._train_batches, self.device)

    def step(self, global_step: int, progress: float) -> None:
        critic_steps = self.settings.critic_steps or self.loss.critic_steps
        indices = [
            self.rng.choice(self.train_matrix.shape[0], self.batch_size, replace=False) for _ in range(critic_steps)
        ]
        self.run_step(torch.from_numpy(np.stack(indices)))

    def _train_batches(self, patient_indices: Tensor) -> None:
        """Update the critic once per row of `patient_indices` (critic steps, batch size), then the generator."""
        self.generator.eval()
        self.critic.requires_grad_(True)
        for batch_indices in patient_indices:
            real = self._gather_rows(batch_indices)
            with torch.no_grad():
                fake = self.generator(self.generator.sample_noise(self.batch_size))
            real_fraction = torch.rand(self.batch_size, device=self.device)
            loss = compute_critic_loss(self.critic, self.loss, real, fake, real_fraction, self.settings.penalty)
            self.apply_gradient_step("discriminator_loss", loss, self.critic_optimizer)
        self.generator.train()
        self.critic.requires_grad_(False)
        loss = self.loss.compute_generator_loss(
            self.critic(self.generator(self.generator.sample_noise(self.batch_size)))
        )
        self.apply_gradient_step("generator_loss", loss, self.generator_optimizer)

    @torch.no_grad()
    def compute_metrics(self, epoch: int, is_last: bool) -> dict[str, float]:
        batches = self.validation_batches
        self.generator.eval()
        real = torch.cat([self.critic(rows) for rows in batches]).cpu().numpy()
        fake = (
            torch.cat([self.critic(self.generator(self.generator.sample_noise(rows.size))) for rows in batches])
            .cpu()
            .numpy()
        )
        metrics = super().compute_metrics(epoch, is_last) | {
            "validation_accuracy": float(((real > 0).mean() + (fake <= 0).mean()) / 2),
            "validation_auc": float(
                stats.mannwhitneyu(real, fake, method="asymptotic").statistic / (len(real) * len(fake))
            ),
        }
        return (
            metrics | self._compute_sample_metrics() if is_last or epoch % self.settings.monitor_every == 0 else metrics
        )

    def _compute_sample_metrics(self) -> dict[str, float]:
        generator = deepcopy(self.generator)
        generator.update_batch_norms(_MONITOR_NORM_BATCHES, self.batch_size, reset=True)
        batch_count = math.ceil(min(max(self.train_matrix.shape[0], 1000), _MAX_MONITOR_ROWS) / self.batch_size)
        sample = sparse.vstack(
            [round_counts(generator(generator.sample_noise(self.batch_size))) for _ in range(batch_count)], "csr"
        )
        means = sample.mean(0)
        correlation = np.corrcoef(means, self.real_means)[0, 1] if np.ptp(means) and np.ptp(self.real_means) else 0.0
        # The papers' correlation is insensitive to the total number of codes and to their co-occurrence.
        # Square roots, as in the Hellinger distance, keep the most frequent codes from dominating the error.
        comparisons = (means, self.real_means), (self._compute_pair_frequencies(sample), self.real_pairs)
        error = sum(np.sum((np.sqrt(synthetic) - np.sqrt(real)) ** 2) for synthetic, real in comparisons)
        return {
            "mean_correlation": float(correlation),
            "non_zero_columns": float(np.sum(means > 0)),
            SELECTION_METRIC: float(np.sqrt(error)),
        }

    def _compute_pair_frequencies(self, matrix: sparse.csr_array) -> Array:
        is_present = matrix[:, self.frequent_columns].sign()
        pairs: Array = np.triu((is_present.T @ is_present).toarray() / matrix.shape[0], 1)
        return pairs


def round_counts(fakes: Tensor) -> sparse.csr_array:
    rows, columns = (fakes > 0.5).nonzero().cpu().numpy().T
    return sparse.csr_array((fakes[rows, columns].round().cpu().numpy(), (rows, columns)), tuple(fakes.shape))
