"""Encoded patients."""

from dataclasses import dataclass

import numpy as np

from ehrsatz.arrays.layout import RecordSpec
from ehrsatz.arrays.operations import Array, compute_offsets, concatenate_ranges

# Repeat flags: a number equals the patient's previous value of the same feature, or of its `source_feature`.
REPEAT, COPIED = 1, 2


@dataclass(frozen=True)
class Records:
    """A shard of patients that follow a `RecordSpec`. Rows are sorted by patient, then as that spec describes."""

    static_value_ids: Array  # (patients, static features)
    origin: Array  # (patients,) exact value of `origin_feature`, or NaN
    end: Array  # (patients,) exact value of `end_feature`, or NaN

    patient_index: Array  # (rows,)
    time: Array  # (rows,) NaN for an untimed row
    event_type: Array  # (rows,)

    value_ids: Array  # (values,) the value ids of all rows, concatenated
    repeat_flags: Array  # (values,) 0, REPEAT or COPIED

    def __len__(self) -> int:
        return len(self.static_value_ids)

    def estimated_size(self) -> int:
        return sum(array.nbytes for array in vars(self).values())

    def select_first(self, patient_count: int, spec: RecordSpec) -> Records:
        row_count = np.searchsorted(self.patient_index, patient_count)
        value_count = self.get_value_offsets(spec)[row_count]
        return Records(
            *(array[:patient_count] for array in (self.static_value_ids, self.origin, self.end)),
            *(array[:row_count] for array in (self.patient_index, self.time, self.event_type)),
            *(array[:value_count] for array in (self.value_ids, self.repeat_flags)),
        )

    def get_value_offsets(self, spec: RecordSpec) -> Array:
        """Return the (rows + 1,) offsets of the rows in `value_ids`."""
        return compute_offsets(spec.get_row_widths()[self.event_type])


def get_value_features(event_types: Array, spec: RecordSpec) -> Array:
    """Return the feature index of each value in a sequence of rows that have these `event_types`."""
    widths = spec.get_row_widths()
    features = np.array([feature for event_type in spec.event_types for feature in event_type.features], np.int32)
    return features[concatenate_ranges(compute_offsets(widths)[event_types], widths[event_types])]
