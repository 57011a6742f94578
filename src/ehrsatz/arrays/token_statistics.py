"""The cohort statistics that are available to a model before training."""

from dataclasses import dataclass, field, is_dataclass
from functools import partial
from typing import Any, Self, get_type_hints

import numpy as np

from ehrsatz.arrays.moments import Moments
from ehrsatz.arrays.operations import Array


@dataclass(frozen=True)
class TokenStatistics:
    """Counts of a `Vocabulary`'s tokens, and co-occurrence constraints on its token groups.

    A forbidden pair never occurs although its expected count under independence is high. Each array of pairs has the
    shape (pairs, 2) and is sorted by its first column.
    """

    token_counts: Array  # (tokens,)
    event_row_counts: Array  # (2, event types): untimed rows, then timed rows
    event_patient_counts: Array  # (2, event types): patients who have such rows
    forbidden_before_origin: (
        Array  # (event types,) true if its table has no rows before time 0, although other tables have many
    )
    forbidden_patient_pairs: Array
    forbidden_row_pairs: Array  # the event type or STOP token that follows a row counts as part of that row
    associated_pairs: Array  # pairs that occur in far more, or far fewer, patients than expected under independence
    # (triggers, 6): an event type, another that tends to follow it, the least and the greatest lag in ticks, the
    # second's rate within that window over the mean rate of steps, and 1 if the second occurs nowhere else
    triggers: Array = field(default_factory=partial(np.zeros, (0, 6)))
    moments: Moments = field(default_factory=Moments)

    def to_arrays(self) -> dict[str, Array]:
        return _flatten_fields(self)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> Self:
        return _build_fields(cls, arrays)


def _flatten_fields(instance: Any) -> dict[str, Array]:
    """Return the arrays of nested dataclasses by their dotted names."""
    arrays: dict[str, Array] = {}
    for name, value in vars(instance).items():
        is_nested = is_dataclass(value)
        arrays |= (
            {f"{name}.{key}": array for key, array in _flatten_fields(value).items()} if is_nested else {name: value}
        )
    return arrays


def _build_fields[Instance](cls: type[Instance], arrays: dict[str, Array]) -> Instance:
    """Invert `_flatten_fields`. A field that `arrays` lack has its default."""
    values: dict[str, Any] = {name: array for name, array in arrays.items() if "." not in name}
    for name, field_type in get_type_hints(cls).items():
        if isinstance(field_type, type) and is_dataclass(field_type):
            nested = {
                key.removeprefix(f"{name}."): array for key, array in arrays.items() if key.startswith(f"{name}.")
            }
            values[name] = _build_fields(field_type, nested)
    return cls(**values)
