"""Network size, regularization and training length as functions of the data size, so that users need not tune them.

Each is one power law in the token count, or linear in its logarithm: more data gets a wider network, larger batches,
fewer epochs and less regularization.
"""

import math

import numpy as np

from ehrsatz.models.autoregressive.network import NetworkConfig
from ehrsatz.models.autoregressive.training import TrainingConfig

_BASE_TOKEN_COUNT = 10_000  # a smaller cohort is treated as having this many
_LEARNING_RATE = 5e-3  # up to a hidden size of 128
_LONG_RECORD_LENGTH, _FEW_PATIENTS, _MIN_LONG_RECORD_EPOCHS = 500, 10_000, 6


def choose_configs(patient_count: int, token_count: int, category_count: int) -> tuple[NetworkConfig, TrainingConfig]:
    """Return the hyperparameters for a cohort. `category_count` is the number of distinct codes and categories."""
    scale = max(token_count / _BASE_TOKEN_COUNT, 1)
    decades, record_length = math.log10(scale), token_count / patient_count
    network_config = NetworkConfig(
        # An embedding also has to tell the codes apart.
        embedding_size=16 * round(max(2 * scale**0.08, min(category_count, 10_000) ** 0.25 / 1.7)),
        hidden_size=32 * round(2 * scale**0.18),
        dropout=round(0.25 * max(1 - decades / 3, 0), 2),
        has_waiting_times=True,
    )
    # Long records are slow to learn, and a cohort of few such patients is not as large as its token count.
    is_long = record_length > _LONG_RECORD_LENGTH and patient_count < _FEW_PATIENTS
    training_config = TrainingConfig(
        epochs=max(round(24 * scale**-0.3), _MIN_LONG_RECORD_EPOCHS if is_long else 1),
        refit_fraction=round(min(max(2.5 - decades, 0), 0.5), 2),
        # Many codes make each update expensive, so they need fewer, larger batches.
        batch_size=max(int(600 * scale ** (1 / 3)), min(category_count // 3, 12_000)),
        learning_rate=round(_LEARNING_RATE * min(128 / network_config.hidden_size, 1) ** 0.5, 4),
        weight_decay=round(0.6 * scale**-0.2, 3),
        first_value_weight=round(float(np.clip(np.sqrt(record_length) / 4 - 1, 0, 1.5)), 1),
    )
    return network_config, training_config


def get_validation_size(patient_count: int) -> int:
    """Return the number of patients to hold out for early stopping."""
    return int(min(np.clip(patient_count // 20, 30, 2000), max(patient_count // 6, 1)))


def get_pool_ratios(token_count: int) -> tuple[float, float]:
    """Return the least and the greatest number of patients to sample for each one that calibration selects.

    A model of less data is more regularized, so it needs a wider choice. It is also cheaper to sample.
    """
    decades = math.log10(max(token_count / _BASE_TOKEN_COUNT, 1))
    return max(3 - decades, 1.5), max(5 - decades, 2)
