"""The inputs of one fit, other than the data."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

History = dict[str, list[dict[str, float]]]  # phase title -> monitored metrics of each epoch


class Deadline:
    """The time limit of a fit, `seconds` from now. None means no limit."""

    def __init__(self, seconds: float | None) -> None:
        self._end_time = math.inf if seconds is None else time.monotonic() + seconds

    def get_remaining_seconds(self) -> float:
        return self._end_time - time.monotonic()

    def subtract_seconds(self, seconds: float) -> None:
        self._end_time -= seconds


@dataclass(frozen=True)
class FitContext:
    """The options and shared state of one fit."""

    seed: int
    settings: Any  # an instance of the model's `Settings`
    epochs: int | None = None  # None lets the model choose
    deadline: Deadline = field(default_factory=lambda: Deadline(None))
    device: str = "cpu"
    checkpoint_directory: Path | None = None  # training resumes from the checkpoints in it
    history: History = field(default_factory=dict)  # written by `train_phase`
