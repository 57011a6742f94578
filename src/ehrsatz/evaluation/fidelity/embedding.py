"""A t-SNE embedding of real and synthetic patients."""

import numpy as np
from sklearn.manifold import TSNE

from ehrsatz.arrays import Array
from ehrsatz.core.results import DensityMap, MetricOutput, NotApplicable
from ehrsatz.evaluation.context import EvaluationContext, standardize
from ehrsatz.evaluation.disclosure import round_patient_counts

MAX_PATIENTS, MAX_PATIENTS_FULL = 600, 2500  # per cohort
PERPLEXITY = 30
_GRID_SIZE = 32  # box edges lie on this grid, so that they reveal no patient's coordinates

Box = tuple[float, float, float, float, int]


def compute_embedding(context: EvaluationContext) -> MetricOutput:
    """Embed both cohorts, and chart synthetic patients as points and real patients only as aggregated boxes."""
    size = min(len(context.train), len(context.synthetic), MAX_PATIENTS_FULL if context.full else MAX_PATIENTS)
    if size < max(PERPLEXITY, context.min_patients):
        raise NotApplicable(f"it needs {max(PERPLEXITY, context.min_patients)} patients a side")
    x = context.build_inputs(np.concatenate([context.train[:size], context.synthetic[:size]]))
    count_columns = slice(len(context.patient_features.numeric_features), None)
    points = standardize(x, x[:size])
    points[:, count_columns] = 2 * (x[:, count_columns] > 0)  # as z-scores, the rarest codes would dominate
    points += context.create_rng().normal(0, 1e-3, points.shape)  # t-SNE is unstable with duplicate points
    tsne = TSNE(
        perplexity=PERPLEXITY, max_iter=500, init="pca" if x.shape[1] > 1 else "random", random_state=context.seed
    )
    coordinates = tsne.fit_transform(points)
    coordinates = 0.02 + 0.96 * (coordinates - coordinates.min(0)) / np.maximum(np.ptp(coordinates, axis=0), 1e-9)
    boxes = _split_box(
        (coordinates[:size] * _GRID_SIZE).astype(int), [0, 0], [_GRID_SIZE, _GRID_SIZE], context.min_patients
    )
    chart = DensityMap(title=f"{size:,} patients a side", boxes=boxes, points=coordinates[size:].round(3).tolist())
    return MetricOutput(charts=[chart])


def _split_box(grid_points: Array, low: list[int], high: list[int], min_patients: int) -> list[Box]:
    """Split the box [`low`, `high`) recursively, longer axis first, while both parts have `min_patients` points."""
    for axis in sorted((0, 1), key=lambda axis: low[axis] - high[axis]):
        splits = sorted(range(low[axis] + 1, high[axis]), key=lambda split: abs(2 * split - low[axis] - high[axis]))
        for split in splits:
            is_below = grid_points[:, axis] < split
            if min(is_below.sum(), (~is_below).sum()) >= max(min_patients, 5):
                first_high, second_low = list(high), list(low)
                first_high[axis] = second_low[axis] = split
                return _split_box(grid_points[is_below], low, first_high, min_patients) + _split_box(
                    grid_points[~is_below], second_low, high, min_patients
                )
    return [
        (
            low[0] / _GRID_SIZE,
            low[1] / _GRID_SIZE,
            high[0] / _GRID_SIZE,
            high[1] / _GRID_SIZE,
            int(round_patient_counts(np.array(len(grid_points)), min_patients)),
        )
    ]
