"""Dimension-wise prediction (Choi et al. 2017): each code is predicted from all the others."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from joblib import Parallel, delayed
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from ehrsatz.arrays import Array
from ehrsatz.core.results import MetricOutput, MetricResult, NotApplicable, Scatter, Thresholds
from ehrsatz.evaluation import metrics
from ehrsatz.evaluation.context import EvaluationContext

DEFAULT_TARGET_COUNT = 12  # codes predicted unless `full` is set
MAX_TRAIN_PATIENTS, MAX_FOREST_PATIENTS, MAX_TEST_PATIENTS = 15_000, 2000, 10_000
TREE_COUNT = 25

CLASSIFIERS: dict[str, tuple[str, Callable[[], Any]]] = {
    "logistic": ("Logistic regression", LogisticRegression),
    "forest": ("Random forest", lambda: RandomForestClassifier(TREE_COUNT, random_state=0)),
    "svm": ("Linear SVM", lambda: LinearSVC(dual=False)),
}


def predict_codes(
    classifier: str, train_codes: sparse.csr_array, test_codes: sparse.csr_array, targets: Array
) -> Array:
    """Return F1 and AUC on `test_codes`, shape (2, targets), predicting each target column from the other columns."""
    train_codes, test_codes = (
        matrix.astype(np.float32 if classifier == "forest" else float) for matrix in (train_codes, test_codes)
    )

    def mask_target(matrix: sparse.csr_array, target: int) -> tuple[sparse.csr_array, Array]:
        is_target, labels = matrix.indices == target, np.zeros(matrix.shape[0], bool)
        labels[np.searchsorted(matrix.indptr, np.flatnonzero(is_target), "right") - 1] = True
        indices, starts = matrix.indices.astype(np.int32, copy=False), matrix.indptr.astype(np.int32, copy=False)
        return sparse.csr_array((np.where(is_target, 0, matrix.data), indices, starts), matrix.shape), labels

    def score_target(target: int) -> tuple[float, float]:
        (x, y), (test_x, y_true) = mask_target(train_codes, target), mask_target(test_codes, target)
        if y.all() or not y.any():
            return metrics.compute_f1(y_true, np.full(len(y_true), y[0])), 0.5
        model = CLASSIFIERS[classifier][1]().fit(x, y)
        margin = model.predict_proba(test_x)[:, 1] - 0.5 if classifier == "forest" else model.decision_function(test_x)
        auc = metrics.estimate_auc(margin[y_true], margin[~y_true]).value if 0 < y_true.sum() < len(y_true) else 0.5
        return metrics.compute_f1(y_true, margin > 0), auc

    with warnings.catch_warnings(), threadpool_limits(1):
        warnings.simplefilter("ignore", ConvergenceWarning)  # the papers use the library's defaults as they are
        return np.array(Parallel(-1, "threading")(delayed(score_target)(target) for target in targets)).T


def evaluate_code_prediction(context: EvaluationContext) -> MetricOutput:
    """Compare per-code scores of models fitted on synthetic and on real patients. Two real halves are the reference."""
    context.get_matched_size()
    codes, half_size = context.codes, len(context.train) // 2
    test_codes = codes[context.holdout[: None if context.full else MAX_TEST_PATIENTS]]
    patient_counts = np.bincount(test_codes.indices, minlength=codes.shape[1])
    targets = np.arange(codes.shape[1])
    if not context.full:
        candidates = np.flatnonzero(
            np.minimum(patient_counts, test_codes.shape[0] - patient_counts) >= context.min_patients
        )
        if len(candidates) < 2:
            raise NotApplicable("fewer than two codes are held by enough of the holdout, and lacked by enough")
        candidates = candidates[np.argsort(-patient_counts[candidates], kind="stable")]
        targets = candidates[
            np.unique(np.geomspace(1, min(len(candidates), 200), DEFAULT_TARGET_COUNT).round().astype(int) - 1)
        ]
    is_releasable = patient_counts[targets] >= context.min_patients

    output = MetricOutput()
    for key, (title, _) in CLASSIFIERS.items():
        size = min(
            half_size,
            len(context.synthetic),
            MAX_FOREST_PATIENTS if key == "forest" else half_size if context.full else MAX_TRAIN_PATIENTS,
        )
        groups = context.train[:size], context.synthetic[:size], context.train[half_size : half_size + size]
        real_scores, synthetic_scores, reference_scores = (
            predict_codes(key, codes[indices], test_codes, targets) for indices in groups
        )
        overall_scores = None
        if context.full and key == "logistic":  # as in the papers: every training patient, and as many synthetic ones
            full_groups = context.train, context.synthetic[: len(context.train)]
            overall_scores = [predict_codes(key, codes[indices], test_codes, targets)[0] for indices in full_groups]
        for name, statistic in (("cc", metrics.compute_correlation), ("rmse", metrics.compute_rmse)):
            better: Literal["lower", "higher"] = "higher" if name == "cc" else "lower"
            synthetic, reference = (
                metrics.estimate_by_bootstrap(statistic, (real_scores[0], scores[0]), 200, context.create_rng())
                for scores in (synthetic_scores, reference_scores)
            )
            heading = f"{title}: {'correlation' if name == 'cc' else 'RMSE'} of F1"
            result = MetricResult(
                key=f"{key}_f1_{name}", title=heading, better=better, synthetic=synthetic, real=reference
            )
            output.figures.append(result.model_copy(update={"overall": overall_scores and statistic(*overall_scores)}))
        if key == "logistic":
            synthetic, reference = (
                (
                    metrics.estimate_mean((real_scores[1] - scores[1])[is_releasable], -1)
                    for scores in (synthetic_scores, reference_scores)
                )
                if is_releasable.any()
                else [metrics.make_exact_estimate(0)] * 2
            )
            result = MetricResult(
                key="code_auc_lost", title=f"{title}: AUC lost", better="lower", synthetic=synthetic, real=reference
            )
            output.figures.append(
                result.apply_thresholds(
                    Thresholds(0.03, 0.1), "Models fitted on the synthetic codes predict real ones poorly."
                )
            )
        points = overall_scores or (real_scores[0], synthetic_scores[0])
        labels = np.array(context.code_names)[targets[is_releasable]].tolist()
        real_f1, synthetic_f1 = (scores[is_releasable].round(2).tolist() for scores in points)
        output.charts.append(Scatter(title=f"{title}: F1", labels=labels, real=real_f1, synthetic=synthetic_f1))
        output.notes.append(f"{title}: {len(targets)} codes, fitted on {size:,} patients.")
    return output
