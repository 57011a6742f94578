"""Events that occur once, at the start or the end of a record that has many event types: a birth, a death."""

from typing import Self

import numpy as np
import polars as pl

from ehrsatz.cohort import PATIENT
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION, Invariant, TableRows, Violations, get_min_surprisal
from ehrsatz.constraints.sequences import MAX_STATE_COUNT
from ehrsatz.constraints.states import State
from ehrsatz.constraints.time_axis import DAY, TIME

MARGIN_DAYS = (0, 2, 7)  # results are still recorded for a while after a death


class BoundaryEvent(Invariant, frozen=True):
    """A patient has at most one row of `event_type`, within `margin_days` of their first or last row in the table."""

    event_type: str
    is_last: bool
    margin_days: int = 0
    is_required: bool = False  # every patient has it
    patient_fraction: float | None = None  # who have it, unless too few lack it to say

    @classmethod
    def discover(cls, data: TableRows) -> list[Self]:
        """Search a table that has too many event types for a `StateSequence`."""
        kind, time = data.table.kind, data.get_time()
        if time is None or not kind or data.get_column(kind).type == "label":
            return []
        rows = data.rows.select(PATIENT, event_type=kind, time=time).drop_nulls()
        counts = rows.group_by("event_type").agg(pl.len(), patient_count=pl.col(PATIENT).n_unique())
        single_types = counts.filter(pl.col("len") == pl.col("patient_count"), pl.col("len") >= data.min_support)
        if len(counts) <= MAX_STATE_COUNT or single_types.is_empty():
            return []
        margins = [(False, 0), *((True, days) for days in MARGIN_DAYS if data.time_axis.is_calendar or not days)]
        events: dict[str, Self] = {}
        for is_last, days in margins:
            is_near = _measure_distance(pl.col("time"), is_last=is_last) <= days * DAY
            # By chance, a row is near the boundary as often as the patient's other rows are.
            near = rows.with_columns(is_near=is_near).with_columns(chance=pl.col("is_near").mean().over(PATIENT))
            scores = near.join(single_types, "event_type", how="semi").group_by("event_type")
            found = scores.agg(pl.mean("is_near"), pl.len(), surprisal=-pl.col("chance").log().sum()).filter(
                pl.col("is_near") >= MIN_CONFORMING_FRACTION,
                pl.col("surprisal") >= get_min_surprisal(len(counts) * len(margins)),
            )
            for event_type, row_count in found.sort("event_type").select("event_type", "len").iter_rows():
                is_required = row_count >= MIN_CONFORMING_FRACTION * rows[PATIENT].n_unique()
                patient_count = rows[PATIENT].n_unique()
                fraction = (
                    round(row_count / patient_count, 3) if patient_count - row_count >= data.min_support else None
                )
                event = cls(
                    event_type=event_type,
                    is_last=is_last,
                    margin_days=days,
                    is_required=is_required,
                    patient_fraction=fraction,
                )
                events.setdefault(event_type, event)
        return list(events.values())

    def _is_event(self, data: TableRows) -> pl.Expr:
        return State(data.table.kind or "", self.event_type).evaluate(data)

    def enforce(self, data: TableRows) -> TableRows:
        """Keep each patient's outermost such row, or copy another patient's, and move it to the boundary."""
        is_event, time = self._is_event(data), pl.col(TIME)
        is_outermost = pl.struct(PATIENT, __is_event=is_event)
        is_outermost = is_outermost.is_last_distinct() if self.is_last else is_outermost.is_first_distinct()
        rows = data.rows.filter(~is_event | is_outermost)
        if self.patient_fraction is not None and not self.is_required:
            # A long record gives a model many chances of a stray row, and moving each would multiply the deaths.
            expected_count = self.patient_fraction * rows[PATIENT].n_unique()
            distances = pl.when(is_event).then(_measure_distance(time, is_last=self.is_last))
            is_stray = (distances > self.margin_days * DAY) & (distances.rank("ordinal") > round(expected_count))
            rows = rows.filter(~is_stray.fill_null(False))
        donors = rows.filter(is_event)
        if self.is_required and len(donors):
            lacking = rows.filter(~is_event.any().over(PATIENT)).drop_nulls(TIME).unique(PATIENT, maintain_order=True)
            donor_indices = np.arange(len(donors) + len(lacking)) % len(donors)
            copies = data.with_rows(pl.concat([donors, lacking])).copy_values(donor_indices).rows[len(donors) :]
            rows = pl.concat([rows, copies] if self.is_last else [copies, rows])
        boundary = (time.max() if self.is_last else time.min()).over(PATIENT)
        is_far = is_event & (_measure_distance(time, is_last=self.is_last) > self.margin_days * DAY)
        moved = pl.when(is_far).then(boundary).otherwise(time)
        rows = rows.with_columns(moved.alias(name) for name in (TIME, data.table.time or ""))
        if data.rows.n_unique([PATIENT, TIME]) == len(data.rows):  # the time may be a key, so the other row gives way
            rows = rows.filter(is_event | ~is_event.any().over(PATIENT, TIME))
        return data.with_rows(rows.sort(PATIENT, TIME, maintain_order=True))

    def find_violations(self, data: TableRows) -> Violations:
        is_event, time_name = self._is_event(data), data.format_name(data.table.time or "")
        condition = State(data.table.kind or "", self.event_type).describe(data)
        boundary = f"{'last' if self.is_last else 'first'}({data.name})"
        position = (
            f"{boundary} - {time_name} <= {self.margin_days} days" if self.margin_days else f"{time_name} = {boundary}"
        )
        distance, count = (
            _measure_distance(pl.col(data.table.time or ""), is_last=self.is_last),
            is_event.sum().over(PATIENT),
        )
        is_miscounted = count != 1 if self.is_required else count > 1
        return {
            f"if {condition} then {position}": data.evaluate(pl.when(is_event).then(distance > self.margin_days * DAY)),
            f"{'exactly ' * self.is_required}once({condition})": data.evaluate(
                pl.when(pl.col(PATIENT).is_first_distinct()).then(is_miscounted)
            ),
        }


def _measure_distance(time: pl.Expr, *, is_last: bool) -> pl.Expr:
    return time.max().over(PATIENT) - time if is_last else time - time.min().over(PATIENT)
