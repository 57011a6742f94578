"""The interface that every model implements."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from ehrsatz.arrays import Array, Records, RecordSpec
from ehrsatz.arrays.token_statistics import TokenStatistics
from ehrsatz.training.context import FitContext


class Settings(BaseModel):
    """Base class of a model's hyperparameters, which a user overrides with `--set NAME=VALUE`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Generator(ABC):
    """A fitted model: a record spec (`layout`), token statistics (`census`), `settings` (JSON) and `weights`."""

    Settings: ClassVar[type[Settings]] = Settings
    trains_faster_on_cuda: ClassVar[bool] = False  # decides `device="auto"`; set it only from a measurement
    device = "cpu"  # the device on which `sample` runs

    def __init__(
        self, layout: RecordSpec, census: TokenStatistics, settings: dict[str, Any], weights: dict[str, Array]
    ) -> None:
        self.layout, self.census, self.settings, self.weights = layout, census, settings, weights

    def to_device(self, device: str) -> Self:
        """Return a generator with the same weights that samples on `device`."""
        if device == self.device:
            return self
        generator = type(self)(self.layout, self.census, self.settings, self.weights)
        generator.device = device
        return generator

    @classmethod
    @abstractmethod
    def fit(cls, layout: RecordSpec, census: TokenStatistics, shards: Sequence[Records], run: FitContext) -> Self:
        """Return `cls(layout, census, settings, weights)`, fitted to `shards`. `run.settings` is a `cls.Settings`."""

    @abstractmethod
    def sample(self, count: int, rng: np.random.Generator, repairs: Counter[str]) -> Records:
        """Sample exactly `count` patients (at most `batch_size`). Count each correction, by cause, in `repairs`."""

    @property
    def batch_size(self) -> int:
        return 8192
