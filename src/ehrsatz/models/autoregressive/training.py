"""Maximum likelihood training on packed batches: sequences are not padded, and all tokens are scored in parallel."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from ehrsatz.arrays import Array
from ehrsatz.arrays.token_sequences import TokenSequences
from ehrsatz.arrays.token_statistics import TokenStatistics
from ehrsatz.models.autoregressive.compiled_vocabulary import EVENT_TYPE_HEAD
from ehrsatz.models.autoregressive.logit_workspace import create_workspace
from ehrsatz.models.autoregressive.network import Network
from ehrsatz.models.autoregressive.scoring import compute_losses
from ehrsatz.models.autoregressive.teacher_forcing import (
    WINDOW_START,
    WINDOW_STOP,
    WindowBatch,
    get_prefix_windows,
    split_into_batches,
    split_into_windows,
)
from ehrsatz.training import distributed
from ehrsatz.training.optimizers import AdamW, Optimizer
from ehrsatz.training.soap import Soap
from ehrsatz.training.threads import WORKER_COUNT, ParallelMap
from ehrsatz.training.trainer import SELECTION_METRIC, TrainingPhase

_WARMUP_STEPS = 40
_WINDOW_TOKENS, _PREFIX_TOKENS = 250, 60
_MIN_TOKENS_PER_THREAD = 600


class TrainingConfig(BaseModel):
    epochs: int
    refit_fraction: float  # epochs of the refit on all patients, as a fraction of the best epoch count
    batch_size: int  # tokens
    learning_rate: float  # peak learning rate
    weight_decay: float  # weight decay
    first_value_weight: float  # extra loss weight of a patient's first values of each feature


class LikelihoodPhase(TrainingPhase):
    splits_batches = True

    def __init__(
        self,
        network: Network,
        token_statistics: TokenStatistics,
        train_shards: Sequence[TokenSequences],
        validation: TokenSequences,
        config: TrainingConfig,
        parallel_map: ParallelMap,
    ) -> None:
        self.network = network
        self.config = config
        self.train_shards = train_shards
        self.validation_size = len(validation)
        self.title = "Training" if len(validation) else "Last round"
        self.best_module = self.ema_network = deepcopy(network).requires_grad_(False)
        self.validation_batches = split_into_batches(
            validation, split_into_windows(validation, config.batch_size), config.batch_size
        )
        self.steps_per_epoch = sum(
            len(split_into_batches(shard, self._get_windows(shard), config.batch_size)) for shard in train_shards
        )
        self.max_epochs_without_improvement = max(2, config.epochs // 4) if len(validation) else np.inf
        self.workspace, self.parallel_map = create_workspace(network.vocab, token_statistics), parallel_map
        self.optimizers = _create_optimizers(network, config, self.steps_per_epoch)
        self.components = {"network": network, "average": self.ema_network}
        self.components |= {f"optimiser{index}": optimizer for index, optimizer in enumerate(self.optimizers)}

    def _get_windows(self, shard: TokenSequences) -> Array:
        """Return the training windows. A long sequence's prefix is short but conditions the rest, so it is repeated."""
        prefix_windows = get_prefix_windows(shard, len(self.network.vocab.static_features) + _PREFIX_TOKENS)
        return np.concatenate([split_into_windows(shard, _WINDOW_TOKENS), prefix_windows, prefix_windows])

    def start_epoch(self, rng: np.random.Generator) -> None:
        self.batches = self._shuffle_batches(rng)
        self.skip_step = partial(next, self.batches)

    def _shuffle_batches(self, rng: np.random.Generator) -> Iterator[tuple[TokenSequences, Array, Array]]:
        """Yield (shard, window bounds, dropout offsets), with one offset per worker."""
        for shard in (self.train_shards[index] for index in rng.permutation(len(self.train_shards))):
            for batch in split_into_batches(shard, rng.permutation(self._get_windows(shard)), self.config.batch_size):
                yield *batch, rng.random(distributed.get_world_size() * WORKER_COUNT)

    def step(self, global_step: int, progress: float) -> None:
        self._compute_gradients(*next(self.batches))
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.config.batch_size, foreach=True)
        global_step += 1
        learning_rate = self.config.learning_rate * min(global_step / _WARMUP_STEPS, 1, 1.4 * (1 - progress) + 1e-3)
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            group["lr"] = learning_rate * group.get("lr_multiplier", 1)
        self.parallel_map(lambda optimizer: optimizer.step(), self.optimizers)
        # An exponential moving average (EMA) of the weights removes single-step noise, wherever training stops.
        # It spans at least one epoch; otherwise the last patients would have more weight than the others.
        if global_step % 4 == 0 or global_step < _WARMUP_STEPS:
            ema_weight = max(4 / np.clip(400, self.steps_per_epoch, 2 * self.steps_per_epoch), 20 / (global_step + 19))
            for ema_parameter, weight in zip(self.ema_network.parameters(), self.network.parameters(), strict=True):
                ema_parameter.lerp_(weight.detach(), min(float(ema_weight), 1))

    def _compute_gradients(self, shard: TokenSequences, window_bounds: Array, dropout_offsets: Array) -> None:
        """Set each parameter's `grad`, splitting the batch across processes and their threads."""
        token_count = np.sum(window_bounds[:, WINDOW_STOP] - window_bounds[:, WINDOW_START])
        worker_count = distributed.get_world_size() * (
            WORKER_COUNT if token_count >= _MIN_TOKENS_PER_THREAD * WORKER_COUNT * distributed.get_world_size() else 1
        )
        parts = list(
            zip(split_into_batches(shard, window_bounds, token_count / worker_count + 1), dropout_offsets, strict=False)
        )
        results = self.parallel_map(
            lambda part: self._compute_losses(self.network, *part)[1],
            parts[distributed.get_rank() :: distributed.get_world_size()],
        )
        for parameter, *gradients in zip(self.network.parameters(), *results, strict=True):
            computed = [gradient for gradient in gradients if gradient is not None]
            parameter.grad = reduce(torch.Tensor.add_, computed) if computed else None
        distributed.all_reduce_gradients(self.network.parameters())

    def compute_metrics(self, epoch: int, is_last: bool) -> dict[str, float]:
        losses = self.parallel_map(
            lambda batch: self._compute_losses(self.ema_network, batch)[0].sum(), self.validation_batches
        )
        return {SELECTION_METRIC: sum(losses) / self.validation_size} if losses else {}

    def _compute_losses(
        self, network: Network, batch: WindowBatch, dropout_offset: float | None = None
    ) -> tuple[Array, list[Tensor | None]]:
        return compute_losses(network, self.workspace, batch, self.config.first_value_weight, dropout_offset)


def _create_optimizers(network: Network, config: TrainingConfig, steps_per_epoch: int) -> list[Optimizer]:
    """Return several optimizers, so that they can step in parallel. A group's `lr_multiplier` scales its rate."""
    dense, betas = network.dense, (0.95, 0.98)
    matrices = [dense.up.weight, dense.down.weight, *(head.weight for head in dense.heads[: EVENT_TYPE_HEAD + 1])]
    biases = [network.token_bias, *(parameter for name, parameter in dense.named_parameters() if name.endswith("bias"))]
    other_weights = [
        network.history_bias,
        dense.gain,
        dense.shift,
        *(head.weight for head in dense.heads[EVENT_TYPE_HEAD + 1 :]),
    ]
    adam_groups: list[dict[str, Any]] = [
        {"params": other_weights},
        {"params": biases, "weight_decay": 0.0},
        # With a large `eps`, an update is proportional to its gradient, so one patient has little effect.
        {
            "params": [network.pair_bias],
            "eps": 0.2,
            "lr_multiplier": max(2, 300 / max(steps_per_epoch, 30)),
            "weight_decay": 0.05,
        },
        {"params": [network.event_time_bias], "eps": 0.5},
    ]
    soap_groups: list[dict[str, Any]] = [
        {"params": [dense.entry.weight], "lr_multiplier": 0.6},
        {"params": matrices, "lr_multiplier": 0.6},
        {"params": [network.embedding], "axes": (1,)},
    ]
    adam = AdamW(adam_groups, config.learning_rate, betas, config.weight_decay)
    return [*(Soap([group], config.learning_rate, betas, config.weight_decay) for group in soap_groups), adam]
