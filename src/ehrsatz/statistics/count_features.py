"""Row counts that a model samples before the rows themselves, so that errors do not accumulate in a long record."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import polars as pl

from ehrsatz.arrays import Array, Bins, EventType, FeatureSpec
from ehrsatz.cohort import PATIENT
from ehrsatz.constraints.time_axis import TIME
from ehrsatz.encoding import Encoding
from ehrsatz.encoding.encoder import assign_event_types
from ehrsatz.encoding.preprocessing import PreparedShard
from ehrsatz.encoding.spec import EVENT_TYPE
from ehrsatz.statistics.binning import fit_bins

MIN_MEAN_TIMED_ROWS = 100  # shorter records are modeled better without count features
MAX_EVENT_TYPES, MAX_COUNT_BINS, MIN_PREVALENCE = 48, 20, 0.03
_SAMPLE_PATIENT_COUNT = 20_000


def add_count_features(encoding: Encoding, shards: Sequence[PreparedShard], min_patients: int) -> Encoding:
    """Return `encoding` with count features in its layout, if the records are long."""
    first_shard = assign_event_types(shards[0], encoding)
    patient_count, timed_count = (
        len(first_shard.patients),
        sum(rows[TIME].count() for rows in first_shard.events.values()),
    )
    layout = encoding.layout.model_copy(deep=True)
    feature_specs: list[tuple[str, Bins, list[EventType]]] = []
    if timed_count > patient_count**2 * len(shards) / 2:  # a few long records show too few ends to learn from
        layout.enforce_counts = True
        for index, (name, bins) in enumerate(encoding.row_count_bins.items()):
            feature_specs.append(
                (name, bins, [event_type for event_type in layout.event_types if event_type.table_index == index])
            )
    elif timed_count > MIN_MEAN_TIMED_ROWS * patient_count:
        type_counts = np.bincount(_list_timed_rows(first_shard)[1])
        type_indices = np.sort(np.argsort(-type_counts, kind="stable")[:MAX_EVENT_TYPES])
        sampled_shards = islice(shards, 1 + _SAMPLE_PATIENT_COUNT // patient_count)
        counts = np.concatenate(
            [_count_rows(assign_event_types(shard, encoding), type_indices) for shard in sampled_shards]
        )
        for index, row_counts in zip(type_indices, counts.T, strict=True):
            count_bins = fit_bins(row_counts.astype(float), np.arange(len(row_counts)), min_patients, MAX_COUNT_BINS)
            if count_bins and len(count_bins) > 1 and np.mean(row_counts > 0) >= MIN_PREVALENCE:
                feature_specs.append((encoding.event_types[index].table, count_bins, [layout.event_types[index]]))
    for count_index, (name, bins, event_types) in enumerate(feature_specs):
        layout.count_features.append(len(layout.features))
        layout.features.append(FeatureSpec(name=f"{name}.__rows", value_count=len(bins), bins=bins))
        for event_type in event_types:
            event_type.count_feature_index = count_index
    return encoding.model_copy(update={"layout": layout})


def _list_timed_rows(shard: PreparedShard) -> tuple[Array, Array]:
    rows = pl.concat(rows.drop_nulls(TIME).select(PATIENT, EVENT_TYPE) for rows in shard.events.values())
    return rows[PATIENT].to_numpy(), rows[EVENT_TYPE].to_numpy()


def _count_rows(shard: PreparedShard, type_indices: Array) -> Array:
    """Return the timed row counts, with shape (patients, len(type_indices))."""
    patients, event_types = _list_timed_rows(shard)
    return np.column_stack(
        [np.bincount(patients[event_types == index], minlength=len(shard.patients)) for index in type_indices]
    )
