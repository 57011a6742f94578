"""Forms whose dates follow one another in real records, as a study's baseline precedes its follow-up visits."""

from dataclasses import replace
from typing import Self

import numpy as np
import polars as pl

from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.form_rows import FORM
from ehrsatz.constraints.base import Constraint, TableRows
from ehrsatz.constraints.time_axis import TIME

_MAX_VIOLATING_FRACTION, _MIN_PATIENT_COUNT = 0.01, 20


class FormOrder(Constraint[TableRows], frozen=True):
    """A patient's forms of one stage are dated no later than those of the next."""

    stages: dict[str, int]  # by form

    @classmethod
    def discover(cls, data: TableRows) -> list[Self]:
        """Sort the forms by their mean time, and start a stage wherever the earlier ones precede all later ones."""
        if data.table.kind != FORM:
            return []
        rows = data.rows.select(PATIENT, FORM, TIME).drop_nulls()
        elapsed = rows.with_columns(pl.col(TIME) - pl.col(TIME).min().over(PATIENT))
        forms = elapsed.group_by(FORM).agg(pl.col(TIME).mean()).sort(TIME, FORM)[FORM].to_list()
        starts_stage = [False]
        for index in range(1, len(forms)):
            is_earlier, time = pl.col(FORM).is_in(forms[:index]), pl.col(TIME)
            overlaps = rows.group_by(PATIENT).agg(time.filter(is_earlier).max() > time.filter(~is_earlier).min())[TIME]
            is_ordered = overlaps.sum() <= _MAX_VIOLATING_FRACTION * overlaps.count()
            starts_stage.append(is_ordered and overlaps.count() >= _MIN_PATIENT_COUNT)
        stages = np.cumsum(starts_stage).tolist()
        return [cls(stages=dict(zip(forms, stages, strict=True)))] if any(starts_stage) else []

    def encode(self, data: TableRows) -> TableRows:
        return data

    def enforce(self, data: TableRows) -> TableRows:
        """Assign each patient's sampled times to the forms in the order of their stages."""
        stage = pl.col(FORM).cast(pl.String).replace_strict(self.stages, default=None, return_dtype=pl.Int64)
        rows = data.rows.select(PATIENT, TIME, stage).with_row_index().drop_nulls()
        indices = rows.sort(PATIENT, FORM, TIME, "index")["index"]
        times = data.rows[TIME].clone().scatter(indices, rows.sort(PATIENT, TIME)[TIME])
        return replace(data, rows=data.rows.with_columns(times).sort(PATIENT, TIME, maintain_order=True))
