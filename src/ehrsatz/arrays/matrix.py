"""Conversion between `Records` and medGAN's (patients, codes) matrix, which omits times, ranks and numbers."""

import numpy as np
from scipy import sparse

from ehrsatz.arrays.layout import RecordSpec
from ehrsatz.arrays.operations import Array, compute_offsets
from ehrsatz.arrays.records import Records, get_value_features


class CodeMatrix:
    """A count column for each code, then a one-hot column for each value id of each static category or flag.

    `codes` is the number of code columns. `first_value` holds the first column of each category, then `width`.
    """

    def __init__(self, layout: RecordSpec) -> None:
        self.record_spec = layout
        first_features = [
            layout.features[event.features[0]] if event.features else None for event in layout.event_types
        ]
        self._has_subcode = np.array([bool(feature and feature.is_subcode) for feature in first_features], bool)
        code_counts = np.array(
            [feature.value_count if feature and feature.is_subcode else 1 for feature in first_features], int
        )
        self._code_offsets = compute_offsets(code_counts)
        self._code_event_type = np.repeat(np.arange(len(code_counts)), code_counts)
        self.codes = len(self._code_event_type)

        self.static_indices = [
            index for index, feature in enumerate(layout.static_features) if self._is_category(feature)
        ]
        self.first_value = self.codes + compute_offsets(
            [layout.features[layout.static_features[index]].value_count + 1 for index in self.static_indices]
        )
        self.width = int(self.first_value[-1])

    def _is_category(self, feature_index: int) -> bool:
        spec = self.record_spec
        bins = spec.features[feature_index].bins
        is_flag = bins is not None and len(bins) <= 2 and np.array_equal(bins.lower_bounds, bins.upper_bounds)
        return bins is None or (is_flag and feature_index not in (spec.origin_feature, spec.end_feature))

    def list_omitted_columns(self) -> list[str]:
        """Return the names, for a warning, of the input columns that the matrix cannot represent."""
        spec = self.record_spec
        categories = {spec.static_features[index] for index in self.static_indices}
        omitted = [
            f for index, f in enumerate(spec.features) if not (f.is_subcode or f.is_visit_link or index in categories)
        ]
        return ["every time"] * bool(spec.timeline) + [
            name for name in dict.fromkeys(feature.name for feature in omitted) if ".__" not in name
        ]

    def of(self, records: Records) -> sparse.csr_array:
        """Convert `records` to a (patients, width) matrix."""
        code, has_subcode = self._code_offsets[records.event_type], self._has_subcode[records.event_type]
        code[has_subcode] += records.value_ids[records.get_value_offsets(self.record_spec)[:-1][has_subcode]] - 1
        rows = np.concatenate([records.patient_index, np.repeat(np.arange(len(records)), len(self.static_indices))])
        columns = np.concatenate(
            [code, (records.static_value_ids[:, self.static_indices] + self.first_value[:-1]).ravel()]
        )
        return sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), (len(records), self.width))

    def records(self, counts: sparse.csr_array, values: Array) -> Records:
        """Build records from integer `counts` (patients, codes) and value ids `values` (patients, categories)."""
        spec, row_counts = self.record_spec, counts.data.astype(int)
        patient_index = np.repeat(np.repeat(np.arange(len(values)), np.diff(counts.indptr)), row_counts)
        code = np.repeat(counts.indices, row_counts)
        event_type = self._code_event_type[code]
        value_ids = np.array([feature.is_visit_link for feature in spec.features], np.int32)[
            get_value_features(event_type, spec)
        ]
        has_subcode, subcode_ids = self._has_subcode[event_type], code - self._code_offsets[event_type] + 1
        value_ids[compute_offsets(spec.get_row_widths()[event_type])[:-1][has_subcode]] = subcode_ids[has_subcode]
        static_ids = np.zeros((len(values), len(spec.static_features)), np.int32)
        static_ids[:, self.static_indices] = values
        missing, time = np.full(len(values), np.nan), np.full(len(event_type), np.nan)
        repeat_flags = np.zeros(len(value_ids), bool)
        return Records(static_ids, missing, missing, patient_index, time, event_type, value_ids, repeat_flags)
