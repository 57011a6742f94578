"""Hyperparameters. The defaults are those of the papers."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ehrsatz.models.base import Settings

DEFAULT_EPOCHS = 1000
Fraction = Annotated[float, Field(gt=0, lt=1)]
Widths = Annotated[
    list[PositiveInt], Field(min_length=1), BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)
]


class MedGANSettings(Settings):
    data: Literal["binary", "count"] | None = None  # by default, count if any patient has a code twice
    latent: PositiveInt = 128  # width of the noise, the generator and the autoencoder's bottleneck
    generator_blocks: PositiveInt = 3
    critic_widths: Widths = Field(default=[256, 128])
    minibatch_averaging: bool = True
    norm_decay: Fraction = 0.99
    norm_epsilon: PositiveFloat = 1e-3

    pretrain_epochs: NonNegativeInt = 100
    pretrain_batch: PositiveInt = 100
    count_loss: Literal["mean", "sum"] = "mean"  # over codes: mean in the authors' code, sum in their paper
    batch: Annotated[int, Field(ge=2)] = 1000
    critic_steps: PositiveInt | None = None  # by default, `Loss.critic_steps`
    penalty: NonNegativeFloat = 10.0
    rate: PositiveFloat = 1e-3  # learning rate
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    beta2: Fraction = 0.999
    l2: NonNegativeFloat = 1e-3

    validation: Fraction = 0.1  # of the patients
    monitor_every: PositiveInt = 10  # epochs
    refresh_batches: NonNegativeInt = 1000  # noise batches that update the batch norms before sampling
