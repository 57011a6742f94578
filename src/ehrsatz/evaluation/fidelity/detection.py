"""Classifier two-sample tests of synthetic against real patients."""

from collections.abc import Iterator

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

from ehrsatz.arrays import Array
from ehrsatz.core.results import Cell, Estimate, MetricOutput, MetricResult, Table, Thresholds
from ehrsatz.evaluation import metrics
from ehrsatz.evaluation.context import EvaluationContext, standardize

MAX_DETECTOR_PATIENTS = 8000  # per class
_SINGLE_FOLD_MIN_PATIENTS = 3000  # per class; from this size, one test fold is precise enough
_IMPORTANCE_SAMPLE_SIZE = 1000


def _build_detection_dataset(context: EvaluationContext, patient_indices: Array) -> tuple[Array, Array]:
    """Interleave the holdout (False) with as many `patient_indices` (True).

    The negative class is not the training set, against which copies would score well.
    """
    size = min(context.get_matched_size(MAX_DETECTOR_PATIENTS), len(context.train))
    interleaved = np.column_stack([context.holdout[:size], patient_indices[:size]]).ravel()
    return context.build_inputs(interleaved), np.tile([False, True], size)


def _iter_test_masks(row_count: int) -> Iterator[Array]:
    fold_indices = np.arange(row_count) // 2 % 3
    return (fold_indices == fold_index for fold_index in range(1 if row_count >= 2 * _SINGLE_FOLD_MIN_PATIENTS else 3))


def run_detector(context: EvaluationContext) -> MetricOutput:
    """Compute the AUC of gradient boosting at separating synthetic patients from the holdout."""
    synthetic_result, importances = _cross_validate_detector(
        *_build_detection_dataset(context, context.synthetic), context, explain=True
    )
    reference_result, _ = _cross_validate_detector(
        *_build_detection_dataset(context, context.train), context, explain=False
    )
    result = MetricResult(
        key="detector_auc", title="Detector's AUC", better="lower", synthetic=synthetic_result, real=reference_result
    )
    rows: list[list[Cell]] = [[context.features[column].name, auc_drop] for column, auc_drop in importances]
    failure_message = "A classifier tells the invented patients from real ones" + (
        f", chiefly by {rows[0][0]}." if rows else "."
    )
    table = Table(title="What gives the data away", columns=["Feature", "AUC lost when it is shuffled"], rows=rows)

    def compute_distinct_fraction(patient_indices: Array) -> dict[str, float]:
        return {
            "distinct": len(np.unique(context.patient_features.fingerprints[patient_indices])) / len(patient_indices)
        }

    (diversity,) = context.compare_with_holdout(
        compute_distinct_fraction, {"distinct": ("Share of records that differ from each other", "higher")}
    ).values()
    return MetricOutput(
        figures=[
            result.apply_thresholds(Thresholds(0.1, 0.3), failure_message),
            diversity.apply_thresholds(Thresholds(0.2, 0.5), "The same few patients are repeated over and over."),
        ],
        tables=[table] * bool(rows),
        notes=[f"On {min(context.get_matched_size(MAX_DETECTOR_PATIENTS), len(context.train)):,} patients a side."],
    )


def _cross_validate_detector(
    x: Array, y: Array, context: EvaluationContext, *, explain: bool
) -> tuple[Estimate, list[tuple[int, float]]]:
    """Return the AUC and, if `explain`, the largest permutation importances as (column, AUC drop) pairs."""
    x = np.nan_to_num(x, nan=-1e9)
    scores = np.full(len(y), np.nan)
    for test_mask in _iter_test_masks(len(y)):
        min_samples_leaf = int(np.clip(len(y) // 20, 2, 20))
        model = HistGradientBoostingClassifier(
            max_iter=80, max_bins=63, min_samples_leaf=min_samples_leaf, early_stopping=False, random_state=context.seed
        )
        scores[test_mask] = model.fit(x[~test_mask], y[~test_mask]).decision_function(x[test_mask])
    is_scored = np.isfinite(scores)
    auc = metrics.estimate_auc(scores[is_scored & y], scores[is_scored & ~y])
    # Folds share training rows, so their errors do not average out as the interval assumes.
    auc = Estimate.from_standard_error(auc.value, auc.standard_error * (1.4 if is_scored.all() else 1), upper_bound=1)
    if not explain or auc.low < 0.55:
        return auc, []

    sample = x[test_mask][:_IMPORTANCE_SAMPLE_SIZE].astype(float)
    y_true = y[test_mask][:_IMPORTANCE_SAMPLE_SIZE]
    rng = context.create_rng()

    def score_sample() -> float:
        sample_scores = model.decision_function(sample)
        return metrics.estimate_auc(sample_scores[y_true], sample_scores[~y_true]).value

    baseline_auc, auc_drops = score_sample(), np.zeros(x.shape[1])
    for column in range(x.shape[1]):
        original_values = sample[:, column].copy()
        sample[:, column] = rng.permutation(original_values)
        auc_drops[column] = baseline_auc - score_sample()
        sample[:, column] = original_values
    return auc, [
        (int(column), float(auc_drops[column])) for column in np.argsort(-auc_drops)[:8] if auc_drops[column] >= 0.002
    ]


def estimate_propensity_mse(context: EvaluationContext) -> MetricOutput:
    """Estimate Kim's scaled propensity MSE with a logistic regression."""

    def estimate_mse(patient_indices: Array) -> Estimate:
        x, y = _build_detection_dataset(context, patient_indices)
        x, test_mask = standardize(x, x), next(_iter_test_masks(len(y)))
        probabilities = (
            LogisticRegression(C=0.1, max_iter=1000).fit(x[~test_mask], y[~test_mask]).predict_proba(x[test_mask])[:, 1]
        )
        return Estimate.from_standard_error(
            metrics.compute_scaled_propensity_mse(probabilities),
            metrics.estimate_mean(4 * (probabilities - 0.5) ** 2).standard_error,
            upper_bound=1,
        )

    synthetic_result, reference_result = estimate_mse(context.synthetic), estimate_mse(context.train)
    return MetricOutput(
        figures=[
            MetricResult(
                key="propensity_mse",
                title="Scaled propensity MSE",
                better="lower",
                synthetic=synthetic_result,
                real=reference_result,
            )
        ]
    )
