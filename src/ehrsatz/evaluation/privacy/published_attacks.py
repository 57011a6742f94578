"""Privacy tests from the medGAN and RTSGAN studies. They are reported for comparison and decide no verdict."""

import numpy as np
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier

from ehrsatz.arrays import Array
from ehrsatz.core.results import Cell, Estimate, MetricOutput, MetricResult, NotApplicable, Table
from ehrsatz.evaluation import metrics
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.evaluation.privacy.neighbor_index import NeighborIndex
from ehrsatz.evaluation.utility.outcome import build_prediction_task, fit_forest, predict_probabilities

HAMMING_THRESHOLDS = (0, 5, 10, 20)
KNOWN_CODE_COUNTS = tuple(2**power for power in range(9))
NEIGHBOR_COUNTS = (1, 10, 100, 1000, 10_000)
MAX_KNOWN_RECORDS, COMPROMISED_RECORD_COUNT, MAX_CANDIDATES = 2000, 60, 40_000
SHADOW_MODEL_COUNT, MAX_SHADOW_PATIENTS, SHADOW_TREE_COUNT = 5, 1000, 20


def measure_presence_disclosure(context: EvaluationContext) -> MetricOutput:
    """Measure Choi's presence disclosure: claim membership if a synthetic record is within a Hamming distance."""
    neighbor_index = NeighborIndex(np.zeros((len(context.combined), 0), np.float32), metrics.binarize(context.codes))
    record_count = min(len(context.train), len(context.holdout), MAX_KNOWN_RECORDS)
    rows: list[list[Cell]] = []
    for size in sorted({max(len(context.synthetic) // 10, 1), len(context.synthetic)}):
        distances = [
            np.round(neighbor_index.find_nearest(indices[:record_count], context.synthetic[:size])[0][:, 0] ** 2)
            for indices in (context.train, context.holdout)
        ]
        for known_count in sorted({min(100, record_count), record_count}):
            for threshold in HAMMING_THRESHOLDS:
                true_positives, false_positives = (
                    int((group_distances[:known_count] <= threshold).sum()) for group_distances in distances
                )
                rows.append(
                    [
                        size,
                        known_count,
                        threshold,
                        true_positives / known_count,
                        true_positives / (true_positives + false_positives)
                        if true_positives + false_positives
                        else None,
                    ]
                )
    train_result, holdout_result = (metrics.estimate_proportion(group_distances == 0) for group_distances in distances)
    result = MetricResult(
        key="presence_sensitivity",
        title="Claimed at distance 0: training, against holdout",
        better="lower",
        synthetic=train_result,
        real=holdout_result,
    )
    columns = ["Synthetic patients", "Records known", "Hamming distance", "Sensitivity", "Precision"]
    return MetricOutput(figures=[result], tables=[Table(title="", columns=columns, rows=rows)])


def measure_attribute_disclosure(context: EvaluationContext) -> MetricOutput:
    """Measure Choi's attribute disclosure: infer unknown codes by a vote of the nearest synthetic patients."""
    presence, rng = metrics.binarize(context.codes), context.create_rng()
    synthetic_codes = presence[context.synthetic[:MAX_CANDIDATES]]
    inverted_index = synthetic_codes.T.tocsr()
    sizes = [size for size in KNOWN_CODE_COUNTS if size < synthetic_codes.shape[1]]
    neighbor_counts = np.array([size for size in NEIGHBOR_COUNTS if size <= synthetic_codes.shape[0]])
    record_count = (
        max(len(context.train) // 100, COMPROMISED_RECORD_COUNT) if context.full else COMPROMISED_RECORD_COUNT
    )
    train_scores, holdout_scores = (
        np.array(
            [
                [
                    _score_majority_vote(record, synthetic_codes, inverted_index, size, neighbor_counts, rng)
                    for size in sizes
                ]
                for record in presence[indices[:record_count]].toarray() > 0
            ]
        )
        for indices in (context.train, context.holdout)
    )

    def compute_nanmean(values: Array) -> float | None:
        return float(np.nanmean(values)) if np.isfinite(values).any() else None

    rows: list[list[Cell]] = [
        [
            size,
            int(neighbor_count),
            *(
                compute_nanmean(scores[:, size_index, count_index, score_index])
                for score_index in (0, 1)
                for scores in (train_scores, holdout_scores)
            ),
        ]
        for size_index, size in enumerate(sizes)
        for count_index, neighbor_count in enumerate(neighbor_counts)
    ]
    columns = ["Codes known", "Neighbours", "Sensitivity", "For the holdout", "Precision", "For the holdout"]
    size_index = min(4, len(sizes) - 1)
    train_result, holdout_result = (
        metrics.estimate_mean(np.nan_to_num(scores[:, size_index, 0, 0])) for scores in (train_scores, holdout_scores)
    )
    title = f"Sensitivity with {sizes[size_index]} codes known and one neighbour: training, against holdout"
    result = MetricResult(
        key="attribute_sensitivity", title=title, better="lower", synthetic=train_result, real=holdout_result
    )
    return MetricOutput(
        figures=[result],
        tables=[Table(title="", columns=columns, rows=rows)],
        notes=[f"On {len(train_scores):,} patients."],
    )


def _score_majority_vote(
    record: Array,
    synthetic_codes: sparse.csr_array,
    inverted_index: sparse.csr_array,
    known_count: int,
    neighbor_counts: Array,
    rng: np.random.Generator,
) -> Array:
    """Return sensitivity and precision on the hidden codes of `record`, shape (neighbor counts, 2)."""
    known_codes = rng.choice(len(record), known_count, replace=False)
    distances = (np.where(record[known_codes], -1, 1) @ inverted_index[known_codes]).astype(np.int16)
    # The patients are shuffled, so a random rotation breaks ties at random.
    rotation = np.roll(np.arange(len(distances)), rng.integers(len(distances)))
    nearest = synthetic_codes[rotation[np.argsort(distances[rotation], kind="stable")[: neighbor_counts[-1]]]]
    votes = np.array(
        [np.bincount(nearest.indices[:stop], minlength=len(record)) for stop in nearest.indptr[neighbor_counts]]
    )
    is_hidden = ~np.isin(np.arange(len(record)), known_codes)
    y_pred, y_true = (votes > neighbor_counts[:, None] / 2) & is_hidden, record & is_hidden
    with np.errstate(invalid="ignore"):
        return np.column_stack([(y_pred & y_true).sum(1) / y_true.sum(), (y_pred & y_true).sum(1) / y_pred.sum(1)])


def run_shadow_model_attack(context: EvaluationContext) -> MetricOutput:
    """Run Kim's membership test: shadow models of synthetic patients train an attack on a model of real patients.

    It tests that model more than the synthetic data. The reference is an attack trained on real patients.
    """
    task, rng = build_prediction_task(context), context.create_rng()
    size = min(
        len(task.select_labeled(context.holdout, MAX_SHADOW_PATIENTS)),
        len(task.select_labeled(context.train, 3 * MAX_SHADOW_PATIENTS)) // 3,
        len(task.select_labeled(context.synthetic, 2 * MAX_SHADOW_PATIENTS)) // 2,
    )
    if size < 10:
        raise NotApplicable("too few patients have a known outcome")

    def compute_attack_features(members: Array, non_members: Array) -> Array:
        model = fit_forest(
            task.build_inputs(context, members),
            task.labels[members],
            context.seed,
            SHADOW_TREE_COUNT,
            min_samples_leaf=1,
        )
        patient_indices = np.concatenate([members, non_members])
        return np.column_stack(
            [predict_probabilities(model, task.build_inputs(context, patient_indices)), task.labels[patient_indices]]
        )

    train_indices, membership_labels = task.select_labeled(context.train, 3 * size), np.repeat([1, 0], size)
    target_features = compute_attack_features(train_indices[:size], task.select_labeled(context.holdout, size))

    def run_attack(patient_indices: Array) -> tuple[Estimate, Estimate]:
        shadow_features = np.vstack(
            [compute_attack_features(*np.split(rng.permutation(patient_indices), 2)) for _ in range(SHADOW_MODEL_COUNT)]
        )
        model = RandomForestClassifier(SHADOW_TREE_COUNT, min_samples_leaf=5, random_state=context.seed)
        scores = predict_probabilities(
            model.fit(shadow_features, np.tile(membership_labels, SHADOW_MODEL_COUNT)), target_features
        )
        return metrics.estimate_proportion((scores > 0.5) == membership_labels), metrics.estimate_auc(
            scores[:size], scores[size:]
        )

    results = zip(
        ("accuracy", "AUC"),
        run_attack(task.select_labeled(context.synthetic, 2 * size)),
        run_attack(train_indices[size:]),
        strict=True,
    )
    return MetricOutput(
        figures=[
            MetricResult(
                key=f"shadow_{name.lower()}",
                title=f"Attack's {name}",
                better="lower",
                synthetic=synthetic,
                real=reference,
            )
            for name, synthetic, reference in results
        ]
    )
