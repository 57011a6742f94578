"""Distances from real patients to their nearest synthetic and real neighbors."""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from ehrsatz.arrays import Array
from ehrsatz.core.results import NotApplicable
from ehrsatz.evaluation import metrics
from ehrsatz.evaluation.context import EvaluationContext, standardize
from ehrsatz.evaluation.privacy.neighbor_index import NeighborIndex
from ehrsatz.evaluation.privacy.scopes import Scope, list_scopes

MAX_TARGETS = 20_000  # per cohort
MAX_REFERENCE_PATIENTS = 50_000
_MAX_PAIRS = 4e9  # of targets and the synthetic patients of one replicate


@dataclass(frozen=True)
class NeighborDistances:
    """Distances for each target: a training patient (member) or a holdout patient.

    Both groups are processed identically, so any difference between them is leakage from the synthetic data.
    """

    neighbor_index: NeighborIndex
    target_indices: Array
    is_member: Array
    synthetic_distance: Array
    real_distance: Array  # to the nearest other real patient; large for an outlier
    second_real_distance: Array


def build_neighbor_index(context: EvaluationContext) -> NeighborIndex:
    """Index patients by z-scores of numeric features and by code presence, weighted by inverse frequency."""
    patient_features, real_count = context.patient_features, context.combined.real_count
    presence = metrics.binarize(patient_features.counts)
    weights = np.sqrt(-np.log(metrics.compute_column_means(presence[:real_count]).clip(1e-9, 1))).astype(np.float32)
    codes = sparse.csr_array((weights[presence.indices], presence.indices, presence.indptr), presence.shape)
    if not patient_features.numeric_values.shape[1] + codes.shape[1]:
        raise NotApplicable("patients have no values to compare")
    return NeighborIndex(
        standardize(patient_features.numeric_values, patient_features.numeric_values[:real_count]), codes
    )


_cache: WeakKeyDictionary[EvaluationContext, list[tuple[Scope, NeighborDistances]]] = WeakKeyDictionary()


def get_neighbor_distances(context: EvaluationContext) -> NeighborDistances:
    """Return the distances to the whole release."""
    return get_distances_by_scope(context)[0][1]


def get_distances_by_scope(context: EvaluationContext) -> list[tuple[Scope, NeighborDistances]]:
    """Return the distances for each of `list_scopes`, which several metrics share, cached while `context` lives."""
    if context not in _cache:
        _cache[context] = _compute_distances_by_scope(context)
    return _cache[context]


def _compute_distances_by_scope(context: EvaluationContext) -> list[tuple[Scope, NeighborDistances]]:
    neighbor_index = build_neighbor_index(context)
    release_scope, *replicate_scopes = list_scopes(context)
    searched_scopes = replicate_scopes or [release_scope]
    max_targets = int(np.clip(_MAX_PAIRS / 2 / len(searched_scopes[0].synthetic), 2000, MAX_TARGETS))
    target_indices = np.concatenate([context.train[:max_targets], context.holdout[:max_targets]])
    reference = np.sort(context.create_rng().permutation(context.combined.real_count)[:MAX_REFERENCE_PATIENTS])
    real_distance = neighbor_index.find_nearest(target_indices, reference)[0]
    synthetic_distances = [
        neighbor_index.find_nearest(target_indices, scope.synthetic)[0][:, 0] for scope in searched_scopes
    ]
    release_distances = NeighborDistances(
        neighbor_index,
        target_indices,
        target_indices < context.combined.train_count,
        np.min(synthetic_distances, 0),
        *real_distance.T,
    )
    return [
        (release_scope, release_distances),
        *(
            (scope, replace(release_distances, synthetic_distance=distance))
            for scope, distance in zip(replicate_scopes, synthetic_distances, strict=False)
        ),
    ]
