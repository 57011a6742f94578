"""Predicting the outcome: train on synthetic and test on real (TSTR), and the reverse (TRTS)."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from sklearn.ensemble import RandomForestClassifier

from ehrsatz.arrays import Array
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.cohort.schema import Outcome
from ehrsatz.core.messages import format_list
from ehrsatz.core.results import Estimate, MetricOutput, MetricResult, NotApplicable, Thresholds
from ehrsatz.evaluation import metrics
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.inference.column_roles import infer_event_value

MAX_TRAIN_PATIENTS = 8000
LEAKAGE_AUC = 0.97  # a feature that reaches this AUC alone is treated as a proxy for the outcome


@dataclass(frozen=True)
class PredictionTask:
    """The labels of the outcome, and the features that may be used to predict it."""

    name: str
    labels: Array  # for every patient: 1, 0, or NaN if unknown
    feature_mask: Array  # over `EvaluationContext.features`
    leaking_features: list[str]

    def select_labeled(self, patient_indices: Array, max_patients: int) -> Array:
        labeled_indices: Array = patient_indices[np.isfinite(self.labels[patient_indices])]
        return labeled_indices[:max_patients]

    def build_inputs(self, context: EvaluationContext, patient_indices: Array) -> Array:
        inputs: Array = np.nan_to_num(context.build_inputs(patient_indices)[:, self.feature_mask], nan=-1e9)
        return inputs


def get_outcome_labels(context: EvaluationContext, outcome: Outcome) -> Array:
    values = context.combined.patients[outcome.column]
    if context.schema.patient_table.columns[outcome.column].type in DATE_TYPES:
        return values.is_not_null().cast(pl.Float64).to_numpy()
    event = outcome.event or infer_event_value(values[: context.combined.train_count]) or ""
    if values.dtype != pl.String:
        number = pl.Series([event]).cast(pl.Float64, strict=False).fill_null(np.inf)
        return values.eq(number).cast(pl.Float64).to_numpy()
    boolean_literals = context.schema.patient_table.columns[outcome.column].boolean_literals
    event_text = dict(zip((literal.lower() for literal in boolean_literals), ("false", "true"), strict=False)).get(
        event.lower(), event
    )
    return (values.str.to_lowercase() == event_text.lower()).cast(pl.Float64).to_numpy()


def build_prediction_task(context: EvaluationContext) -> PredictionTask:
    outcome = context.schema.outcome
    if outcome is None:
        raise NotApplicable("no outcome was found; name one in the schema, as `outcome: COLUMN`")
    labels = get_outcome_labels(context, outcome)
    patient_indices = context.train[np.isfinite(labels[context.train])][:MAX_TRAIN_PATIENTS]
    x, y = np.nan_to_num(context.build_inputs(patient_indices), nan=-1e9), labels[patient_indices] == 1
    if min(y.sum(), (~y).sum()) < context.min_patients:
        raise NotApplicable(
            f"fewer than {context.min_patients} training patients have the outcome {outcome.column}, or lack it"
        )
    leak_flags = [abs(metrics.estimate_auc(column[y], column[~y]).value - 0.5) + 0.5 >= LEAKAGE_AUC for column in x.T]
    patient_roles = ("static", "follow-up")
    excluded_features = [
        feature
        for feature, is_leaking in zip(context.features, leak_flags, strict=True)
        if is_leaking or feature.role == "follow-up"
    ]
    excluded_columns = {
        outcome.column,
        *(
            feature.source
            for feature in excluded_features
            if feature.role in patient_roles and feature.source not in context.combined.events
        ),
    }
    feature_mask = np.array(
        [
            feature not in excluded_features
            and not (feature.role in patient_roles and feature.source in excluded_columns)
            for feature in context.features
        ]
    )
    if not feature_mask.any():
        raise NotApplicable("there is nothing to predict the outcome from")
    leaking_features = sorted(excluded_columns - {outcome.column}) + [
        feature.name for feature in excluded_features if feature.source not in excluded_columns
    ]
    return PredictionTask(outcome.column, labels, feature_mask, leaking_features)


def fit_forest(
    x: Array, y: Array, seed: int, tree_count: int = 100, min_samples_leaf: int = 3
) -> RandomForestClassifier:
    forest = RandomForestClassifier(tree_count, min_samples_leaf=min_samples_leaf, n_jobs=-1, random_state=seed).fit(
        x, y
    )
    return forest.set_params(n_jobs=1)  # threads would add the trees' votes in a varying order


def predict_probabilities(forest: RandomForestClassifier, x: Array) -> Array:
    """Return the probability of label 1, even if the forest was fitted on only one class."""
    probabilities: Array = forest.predict_proba(x) @ forest.classes_
    return probabilities


def score_auc(scores: Array, labels: Array) -> Estimate:
    if not 0 < labels.sum() < len(labels):
        return metrics.make_exact_estimate(0.5)
    return metrics.estimate_auc(scores[labels == 1], scores[labels == 0])


def select_test_patients(context: EvaluationContext, task: PredictionTask) -> Array:
    context.get_matched_size()
    patient_indices = task.select_labeled(context.holdout, 2 * MAX_TRAIN_PATIENTS)
    if min(task.labels[patient_indices].sum(), (1 - task.labels[patient_indices]).sum()) < 5:
        raise NotApplicable("fewer than five patients of the holdout have the outcome, or lack it")
    return patient_indices


def evaluate_outcome_prediction(context: EvaluationContext) -> MetricOutput:
    """Compute the TSTR and TRTS AUCs of a random forest."""
    task = build_prediction_task(context)
    holdout = select_test_patients(context, task)
    synthetic = task.select_labeled(context.synthetic, 2 * MAX_TRAIN_PATIENTS)
    size = min(len(task.select_labeled(context.train, MAX_TRAIN_PATIENTS)), len(synthetic))

    def score_forest(forest: RandomForestClassifier | None, patient_indices: Array) -> Estimate:
        if forest is None or not len(patient_indices):
            return metrics.make_exact_estimate(0.5)
        return score_auc(
            predict_probabilities(forest, task.build_inputs(context, patient_indices)), task.labels[patient_indices]
        )

    real_forest, synthetic_forest = (
        fit_forest(task.build_inputs(context, indices), task.labels[indices], context.seed) if len(indices) else None
        for indices in (task.select_labeled(context.train, size or MAX_TRAIN_PATIENTS), synthetic[:size])
    )
    reference = score_forest(real_forest, holdout)
    tstr = MetricResult(
        key="tstr_auc",
        title="TSTR: AUC on the holdout",
        better="higher",
        synthetic=score_forest(synthetic_forest, holdout),
        real=reference,
    )
    trts = MetricResult(
        key="trts_auc",
        title="TRTS: a real model's AUC on these patients",
        better="higher",
        synthetic=score_forest(real_forest, synthetic),
        real=reference,
    )
    notes = [f"The outcome is {task.name}; the forests are fitted on {size:,} patients."]
    notes += [f"Left out because they give the outcome away: {format_list(task.leaking_features, 30)}."] * bool(
        task.leaking_features
    )
    return MetricOutput(
        figures=[
            tstr.apply_thresholds(
                Thresholds(0.04, 0.12), f"A model fitted on the synthetic patients predicts {task.name} poorly."
            ),
            trts,
        ],
        notes=notes,
    )
