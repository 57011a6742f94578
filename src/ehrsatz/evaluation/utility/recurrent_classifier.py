"""The two-layer GRU classifier of the recurrent TSTR."""

import numpy as np
import torch
from torch import Tensor, nn

from ehrsatz.arrays import Array
from ehrsatz.training.context import FitContext
from ehrsatz.training.trainer import SELECTION_METRIC, GradientPhase, train_phase, use_torch_seed

_HIDDEN_SIZE, _BATCH_SIZE = 32, 256


class _ClassifierPhase(GradientPhase):
    """Trains on all but the first tenth of `sequences`, which select the best epoch."""

    title = "Recurrent classifier"

    def __init__(self, sequences: list[Array], labels: Array) -> None:
        super().__init__()
        self.sequences, self.labels = sequences, torch.tensor(labels, dtype=torch.float32)
        self.validation_count = len(sequences) // 10
        self.gru, self.head = nn.GRU(sequences[0].shape[1], _HIDDEN_SIZE, 2, dropout=0.1), nn.Linear(_HIDDEN_SIZE, 1)
        self.best_module = nn.ModuleList([self.gru, self.head])
        self.optimizer, self.components = torch.optim.Adam(self.best_module.parameters(), 1e-3), {}
        self.steps_per_epoch = -(-(len(sequences) - self.validation_count) // _BATCH_SIZE)

    def compute_logits(self, sequences: list[Array]) -> Tensor:
        states = self.gru(nn.utils.rnn.pad_sequence([torch.from_numpy(sequence) for sequence in sequences]))[0]
        logits: Tensor = self.head(states[[len(sequence) - 1 for sequence in sequences], range(len(sequences))])[:, 0]
        return logits

    def _compute_loss(self, indices: Array) -> Tensor:
        logits = self.compute_logits([self.sequences[index] for index in indices])
        return nn.functional.binary_cross_entropy_with_logits(logits, self.labels[indices])

    def start_epoch(self, rng: np.random.Generator) -> None:
        super().start_epoch(rng)
        self.best_module.train()
        indices = rng.permutation(np.arange(self.validation_count, len(self.sequences)))
        self.batches = np.array_split(indices, self.steps_per_epoch)

    def step(self, global_step: int, progress: float) -> None:
        self.apply_gradient_step("loss", self._compute_loss(self.batches.pop()), self.optimizer)

    @torch.no_grad()
    def compute_metrics(self, epoch: int, is_last: bool) -> dict[str, float]:
        self.best_module.eval()
        return {SELECTION_METRIC: self._compute_loss(np.arange(self.validation_count)).item()}


def fit_and_predict(
    sequences: list[Array], labels: Array, test_sequences: list[Array], epochs: int, seed: int
) -> Array:
    """Return the logits of `test_sequences`. Each sequence has the shape (steps, features)."""
    with use_torch_seed(seed):
        phase = _ClassifierPhase(sequences, labels)
        train_phase(phase, epochs, FitContext(seed, settings=None))
    with torch.no_grad():
        return phase.compute_logits(test_sequences).numpy()
