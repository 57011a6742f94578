"""The training loop of every network: seeding, time limit, progress, checkpoints and selection of the best weights."""

import math
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

import numpy as np
import torch
from torch import nn

from ehrsatz.arrays import Array
from ehrsatz.core.progress import show_progress_bar
from ehrsatz.training import checkpoints, distributed
from ehrsatz.training.checkpoints import Stateful, get_weights, load_weights
from ehrsatz.training.context import FitContext

SELECTION_METRIC = "score"
_CHECKPOINT_INTERVAL_SECONDS, _MID_EPOCH_INTERVAL_SECONDS = (
    3,
    60,
)  # minimum checkpoint interval: after an epoch, within one


class TrainingPhase(ABC):
    """One phase of training."""

    title: str  # also the history key, the checkpoint file name and an input to each epoch's seed
    best_module: nn.Module  # holds the best weights when training ends
    components: dict[str, Stateful]  # all modules and optimizers that a step updates
    steps_per_epoch: int
    splits_batches = False  # True: the ranks split each batch; False: each rank runs a different step
    max_epochs_without_improvement: float = math.inf  # early-stopping limit
    skip_step: Callable[[], object] | None = None  # skips one step; required to resume within an epoch

    @abstractmethod
    def start_epoch(self, rng: np.random.Generator) -> None: ...

    @abstractmethod
    def step(self, global_step: int, progress: float) -> None:
        """Run step `global_step` (0-based). `progress` is the used fraction of the epoch or time limit, in [0, 1]."""

    @abstractmethod
    def compute_metrics(self, epoch: int, is_last: bool) -> dict[str, float]:
        """Return the epoch's metrics. The epoch with the lowest `SELECTION_METRIC` is selected, or else the last."""


class GradientPhase(TrainingPhase):
    """A phase that logs the mean of each of its losses."""

    def __init__(self) -> None:
        # Each loss's sum and step count in this epoch. They are updated in place, so that a CUDA graph can do it.
        self.loss_totals: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def start_epoch(self, rng: np.random.Generator) -> None:
        self.rng = rng
        for loss_sum, step_count in self.loss_totals.values():
            loss_sum.zero_()
            step_count.zero_()

    def apply_gradient_step(self, name: str, loss: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
        """Backpropagate `loss`, average the gradients over ranks, step `optimizer`, and log `loss` under `name`."""
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        distributed.all_reduce_gradients(
            (p for group in optimizer.param_groups for p in group["params"]), 1 / distributed.get_world_size()
        )
        optimizer.step()
        if name not in self.loss_totals:
            self.loss_totals[name] = torch.zeros_like(loss), torch.zeros_like(loss)
        loss_sum, step_count = self.loss_totals[name]
        loss_sum.add_(loss.detach())
        step_count.add_(1)

    def compute_metrics(self, epoch: int, is_last: bool) -> dict[str, float]:
        return {name: (loss_sum / step_count).item() for name, (loss_sum, step_count) in self.loss_totals.items()}


@dataclass
class _TrainingState:
    """The training loop's counters. Field names are keys in the checkpoint's metadata."""

    epoch: int = 0  # completed epochs
    steps: int = 0  # completed steps of the current epoch
    seconds: float = 0.0  # elapsed
    best: float = math.inf  # lowest `SELECTION_METRIC`
    best_epoch: int = 0
    finished: bool = False
    log: list[dict[str, float]] = field(default_factory=list)


@contextmanager
def use_torch_seed(seed: int) -> Iterator[None]:
    """Seed PyTorch's process-wide random generator for the block, and restore its state afterwards."""
    # By default `fork_rng` initializes every GPU, even for CPU work.
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):  # type: ignore[no-untyped-call]
        torch.manual_seed(seed)
        torch.set_flush_denormal(True)  # denormal gradients slow a CPU severalfold
        try:
            yield
        finally:
            torch.set_flush_denormal(False)


@torch.enable_grad()
def train_phase(phase: TrainingPhase, max_epochs: int, context: FitContext, time_fraction: float = 1.0) -> None:
    """Train until `max_epochs`, early stopping or `time_fraction` of the remaining time, then load the best weights.

    Each epoch derives its own seed from `context.seed`, so a resumed run has the same result as an uninterrupted one.
    """
    # Freeing a large block raises glibc's mmap threshold. Otherwise each step unmaps its memory and page-faults it in.
    np.empty(31 * 2**20, np.uint8)
    checkpoint_path = (
        context.checkpoint_directory
        and context.checkpoint_directory / f"{phase.title.lower().replace(' ', '-')}.checkpoint"
    )
    state, allowed_seconds = _TrainingState(), time_fraction * context.deadline.get_remaining_seconds()
    best_weights: dict[str, Array] = {}
    if checkpoint := distributed.broadcast_object(
        checkpoints.load(checkpoint_path) if checkpoint_path and checkpoint_path.exists() else None
    ):
        saved_state, saved_weights = checkpoint
        state, best_weights = _TrainingState(**saved_state), saved_weights.get("best", {})
        for name, component in phase.components.items():
            load_weights(component, saved_weights.get(name, {}))
        context.deadline.subtract_seconds(state.seconds)

    start_time, last_save_seconds = time.monotonic() - state.seconds, state.seconds - _CHECKPOINT_INTERVAL_SECONDS

    def save_checkpoint(min_interval_seconds: float) -> None:
        nonlocal last_save_seconds
        state.seconds = time.monotonic() - start_time
        if checkpoint_path and state.seconds - last_save_seconds >= min_interval_seconds:
            checkpoints.save(
                checkpoint_path,
                asdict(state),
                {"best": best_weights} | {name: get_weights(component) for name, component in phase.components.items()},
            )
            last_save_seconds = state.seconds

    with show_progress_bar(phase.title) as set_progress:
        while not state.finished:
            for progress in _run_epoch(phase, state, max_epochs, context.seed, (start_time, allowed_seconds)):
                set_progress(progress)
                state.finished = progress >= 1
                if phase.skip_step and not state.finished:
                    save_checkpoint(_MID_EPOCH_INTERVAL_SECONDS)
            state.epoch, state.steps = state.epoch + 1, 0
            state.log.append(
                {"epoch": state.epoch}
                | distributed.broadcast_object(phase.compute_metrics(state.epoch, state.finished))
            )
            if state.log[-1].get(SELECTION_METRIC, math.inf) < state.best:
                state.best, state.best_epoch, best_weights = (
                    state.log[-1][SELECTION_METRIC],
                    state.epoch,
                    get_weights(phase.best_module),
                )
            state.finished |= state.epoch - state.best_epoch >= phase.max_epochs_without_improvement
            save_checkpoint(0 if state.finished else _CHECKPOINT_INTERVAL_SECONDS)
    if best_weights:
        load_weights(phase.best_module, best_weights)
    context.history[phase.title] = [
        {name: float(f"{value:.5g}") for name, value in metrics.items() if math.isfinite(value)}
        for metrics in state.log
    ]


def _run_epoch(
    phase: TrainingPhase, state: _TrainingState, max_epochs: int, seed: int, timing: tuple[float, float]
) -> Iterator[float]:
    """Run the rest of the current epoch, and yield after each step the used fraction of the epoch or time limit."""
    start_time, allowed_seconds = timing
    rng = np.random.default_rng([seed, zlib.crc32(phase.title.encode()), state.epoch])
    torch.manual_seed(int(rng.integers(2**62)) + distributed.get_rank())
    phase.start_epoch(rng)
    step_stride, step_offset = (
        (1, 0) if phase.splits_batches else (distributed.get_world_size(), distributed.get_rank())
    )
    if step_offset:  # all ranks share the batch order, but draw different random numbers within steps
        rng.bit_generator.state = rng.spawn(step_offset)[-1].bit_generator.state

    def compute_progress(global_step: int) -> float:
        time_progress = (
            distributed.broadcast_object((time.monotonic() - start_time) / max(allowed_seconds, 1e-9))
            if allowed_seconds < math.inf
            else 0
        )
        return max(global_step / (max_epochs * phase.steps_per_epoch), time_progress)

    for _ in range(state.steps):
        assert phase.skip_step
        phase.skip_step()
    epoch_start_step = state.epoch * phase.steps_per_epoch
    progress = compute_progress(epoch_start_step + state.steps)
    while state.steps < phase.steps_per_epoch:
        phase.step(epoch_start_step + state.steps + step_offset, min(progress, 1))
        state.steps = min(state.steps + step_stride, phase.steps_per_epoch)
        yield (progress := compute_progress(epoch_start_step + state.steps))
        if progress >= 1:
            return
