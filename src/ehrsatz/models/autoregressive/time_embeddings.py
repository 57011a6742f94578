"""The embeddings of a step's time: on the patient's axis, before the end of follow-up, and on the calendar."""

import math
from typing import Any

from ehrsatz.arrays.calendar import DAY
from ehrsatz.arrays.operations import compiled_step
from ehrsatz.models.autoregressive.compiled_vocabulary import ROW_SUM, CompiledVocabulary
from ehrsatz.models.autoregressive.tape import Tape, add_embedding

_KNOT_COUNT = 32
_HOUR_COUNT, _WEEKDAY_COUNT = 24, 7
_CALENDAR_COUNT = _HOUR_COUNT + _WEEKDAY_COUNT + 4  # the last are the sine and cosine of the day and of the year
_CALENDAR_WEIGHT = 3.0  # these start as small as the knots, and have stronger effects


def count_time_embeddings(vocab: CompiledVocabulary) -> int:
    return 2 * (_KNOT_COUNT + 1) * vocab.has_timeline + _CALENDAR_COUNT * vocab.has_calendar


@compiled_step
def embed_time(vocab: CompiledVocabulary, patient_state: Any, offset: int, tape: Tape) -> None:
    """Add the embeddings, which start at index `offset`. The time and the time left interpolate between two knots."""
    target, time_range = vocab.sum_indices[ROW_SUM], 5 * vocab.time_scale
    for fraction in (
        (patient_state.time - vocab.min_time) / time_range,
        math.sqrt(max(patient_state.time_limit - patient_state.time, 0.0) / time_range),
    ):
        position = min(max(fraction, 0.0), 0.9999) * _KNOT_COUNT
        add_embedding(tape, target, offset + int(position), 1 - position % 1)
        add_embedding(tape, target, offset + int(position) + 1, position % 1)
        offset += _KNOT_COUNT + 1
    if vocab.has_calendar:
        days = (patient_state.origin + patient_state.time) / DAY
        weight = _CALENDAR_WEIGHT * (vocab.min_gap < DAY)
        add_embedding(tape, target, offset + int(days % 1 * _HOUR_COUNT + 1e-6) % _HOUR_COUNT, weight)
        add_embedding(tape, target, offset + _HOUR_COUNT + int(days % _WEEKDAY_COUNT), _CALENDAR_WEIGHT)
        offset += _HOUR_COUNT + _WEEKDAY_COUNT
        for cycles, cycle_weight in ((days, weight), (days / 365.2425, _CALENDAR_WEIGHT)):
            add_embedding(tape, target, offset, cycle_weight * math.sin(2 * math.pi * cycles))
            add_embedding(tape, target, offset + 1, cycle_weight * math.cos(2 * math.pi * cycles))
            offset += 2
