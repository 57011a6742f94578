"""Hyperparameters. The defaults are those of the paper."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ehrsatz.models.base import Settings

DEFAULT_EPOCHS = {"missing": 800, "complete": 1000}  # of the autoencoder
DEFAULT_GAN_STEPS = 15_000


class RTSGANSettings(Settings):
    series: Literal["complete", "missing"] | None = None  # by default, complete if the data is regular and has no gaps
    layers: Annotated[int, Field(ge=2)] = 3
    width: Annotated[int, Field(ge=2)] | None = None  # by default 128, or four times the features of a complete series
    longest: Annotated[int, Field(ge=3)] = 100  # maximum step count; a longer series gets a coarser time grid
    batch: PositiveInt = 128
    rate: PositiveFloat = 1e-3  # learning rate of the autoencoder
    teacher_forcing: Annotated[float, Field(ge=0, le=1)] = 0.5  # probability; always 1 if `series` is missing
    gan_steps: PositiveInt | None = None  # by default DEFAULT_GAN_STEPS, reduced in proportion to the epochs
    gan_batch: PositiveInt = 512
    gan_rate: PositiveFloat = 1e-4
    gan_smoothing: Annotated[float, Field(gt=0, lt=1)] = 0.99  # RMSprop's alpha
    critic_steps: PositiveInt = 5
    penalty: NonNegativeFloat = 10.0
