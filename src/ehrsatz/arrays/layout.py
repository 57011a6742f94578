"""The record spec: the structure that every encoded patient of a cohort follows.

A record is the values of the static features, then rows. A row is an event type (a code, a test, or only its table)
and the values of that type's features. Untimed rows come first; the others form steps, one per distinct time.
"""

import numpy as np
from pydantic import BaseModel

from ehrsatz.arrays.bins import Bins
from ehrsatz.arrays.calendar import Calendar
from ehrsatz.arrays.operations import Array


class FeatureSpec(BaseModel, extra="forbid"):
    """One modeled variable. Value id 0 means missing, and ids 1 to `value_count` are its bins or categories."""

    name: str
    value_count: int  # number of bins or categories
    bins: Bins | None = None
    is_subcode: bool = False  # selects the row's code within the code family of its event type
    is_visit_link: bool = False  # selects the visit that the row belongs to
    is_visit_duration: bool = False
    min_group_fraction: float = 1.0  # the fraction of the values that is enough for a separate token group
    source_feature: int | None = None  # the feature whose latest value this one often equals exactly


class EventType(BaseModel, extra="forbid"):
    table_index: int
    features: list[int]  # indices into `RecordSpec.features`
    min_next_type: int  # the lowest event type that may follow in a step: unranked rows are sorted by event type
    code_sort_index: int | None = None  # index among its table's sorted codes, where adjacent codes are related
    count_feature_index: int | None = None  # the entry of `RecordSpec.count_features` that counts its rows


class Timeline(BaseModel, extra="forbid"):
    start: Bins  # time of the first step
    gap: Bins  # time between consecutive steps
    max_time: float
    min_steps: int
    schedule: list[float] = []  # the few times that all patients share, if any; a tick is then an index into them

    def to_ticks(self, times: Array) -> Array:
        """Convert `times` to the unit of `start` and `gap`. With a schedule, round down to a scheduled time."""
        return np.searchsorted(self.schedule, times + 1e-9, "right") - 1.0 if self.schedule else times

    def from_ticks(self, ticks: Array) -> Array:
        return np.array(self.schedule)[np.round(ticks).astype(int)] if self.schedule else ticks


class RecordSpec(BaseModel, extra="forbid"):
    features: list[FeatureSpec]
    static_features: list[int]
    event_types: list[EventType]
    count_features: list[int] = []  # features for a patient's row counts of some event types; not stored in `Records`
    enforce_counts: bool = False  # whether sampling must continue until a record reaches those row counts
    timeline: Timeline | None = None
    has_untimed_rows: bool = False
    min_untimed_rows: int = 0
    max_rows: int = 0
    required_tables: list[int] = []  # untimed tables in which every patient has a row

    origin_feature: int | None = None  # the static feature with the calendar date of time 0
    end_feature: int | None = None  # the static feature with the end of follow-up
    outcome_feature: int | None = None  # the static feature with the patient's outcome
    calendar_end: float | None = None
    calendar: Calendar | None = None
    has_calendar_steps: bool = (
        False  # the times of the steps are seconds from the origin, and `calendar` describes them
    )

    @property
    def has_ranked_rows(self) -> bool:
        """Whether the row order within a step is significant for any event type."""
        return any(event_type.min_next_type != index for index, event_type in enumerate(self.event_types))

    def get_row_widths(self) -> Array:
        """Return the number of values in a row of each event type."""
        return np.array([len(event_type.features) for event_type in self.event_types], np.int64)
