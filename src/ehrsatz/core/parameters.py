"""Defaults and checks of the parameters that several commands share."""

import secrets

from ehrsatz.core.messages import Problem

DEFAULT_MIN_PATIENTS = 11
DEFAULT_TRAIN_FRACTION = 0.8


def check_minimum(minimum: float, **options: float | None) -> list[Problem]:
    """Return a problem for each of `options` that is NaN or less than `minimum`. None is valid."""
    return [
        Problem(f"{name.replace('_', '-')} must be >= {minimum:g}, got {value}", "Pass a value in that range")
        for name, value in options.items()
        if value is not None and not value >= minimum
    ]


def resolve_seed(seed: int | None) -> int:
    return secrets.randbits(53) if seed is None else seed  # a JSON number represents 53 bits exactly
