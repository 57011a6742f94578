"""Pei's TSTR (2021): a recurrent network predicts the outcome from the whole series."""

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compute_offsets
from ehrsatz.cohort import PATIENT
from ehrsatz.constraints.time_axis import TIME
from ehrsatz.core.results import MetricOutput, MetricResult, NotApplicable
from ehrsatz.evaluation.combined_cohorts import VALUE
from ehrsatz.evaluation.context import EvaluationContext, standardize
from ehrsatz.evaluation.utility.outcome import PredictionTask, build_prediction_task, score_auc, select_test_patients

EPOCH_COUNT = 40
MAX_TRAIN_PATIENTS = 4000
MAX_STEPS = 128  # a longer series is truncated to its last steps


def evaluate_recurrent_prediction(context: EvaluationContext) -> MetricOutput:
    """Fit a two-layer GRU, imputing with zeros and masks or with the last value and its age, and score the holdout."""
    task = build_prediction_task(context)
    series = [
        rows.drop_nulls()
        for name in context.combined.events
        for _, rows in context.combined.iter_series(name)
        if TIME in rows.columns
    ]
    if not series:
        raise NotApplicable("there are no timed measurements")
    if not context.full:
        raise NotApplicable("it takes minutes, so it runs only with --full")
    holdout = select_test_patients(context, task)[:MAX_TRAIN_PATIENTS]
    size = min(len(task.select_labeled(indices, MAX_TRAIN_PATIENTS)) for indices in (context.train, context.synthetic))
    if size < 20:
        raise NotApplicable("too few patients have a known outcome")
    groups = [task.select_labeled(context.synthetic, size), task.select_labeled(context.train, size), holdout]
    from ehrsatz.evaluation.utility.recurrent_classifier import fit_and_predict  # PyTorch is slow to import

    results = []
    for imputation, (synthetic_x, train_x, test_x) in _build_sequences(context, task, series, groups).items():
        synthetic_result, reference_result = (
            score_auc(fit_and_predict(x, task.labels[indices], test_x, EPOCH_COUNT, context.seed), task.labels[holdout])
            for x, indices in zip((synthetic_x, train_x), groups, strict=False)
        )
        results.append(
            MetricResult(
                key=f"{imputation}_rnn_auc",
                title=f"{imputation}RNN: AUC on the holdout",
                better="higher",
                synthetic=synthetic_result,
                real=reference_result,
            )
        )
    return MetricOutput(
        figures=results,
        notes=[f"Fitted on {size:,} patients for {EPOCH_COUNT} epochs, of which a tenth choose the best."],
    )


def _build_sequences(
    context: EvaluationContext, task: PredictionTask, series: list[pl.DataFrame], groups: list[Array]
) -> dict[str, list[list[Array]]]:
    """Return, by imputation method and group, an array (steps, features) per patient, with at least one step."""
    patient_indices = np.concatenate(groups)
    rows = pl.concat([part.with_columns(series=series_index) for series_index, part in enumerate(series)])
    rows = rows.join(
        pl.DataFrame({PATIENT: patient_indices.astype(np.uint32)}).with_row_index("patient_index"), on=PATIENT
    )
    patients_without_rows = pl.DataFrame(
        {"patient_index": np.setdiff1d(np.arange(len(patient_indices)), rows["patient_index"]).astype(np.uint32)}
    )
    steps = pl.concat(
        [rows.select("patient_index", TIME).unique(), patients_without_rows.with_columns(pl.lit(0.0).alias(TIME))]
    ).sort("patient_index", TIME)
    rows = rows.join(steps.with_row_index("step"), on=["patient_index", TIME]).sort("step", "series", VALUE)
    grid = np.full((len(steps), len(series)), np.nan, np.float32)
    grid[rows["step"], rows["series"]] = rows[VALUE]

    step_patients, observed = steps["patient_index"].to_numpy(), np.isfinite(grid)
    is_train = (patient_indices < context.combined.train_count)[step_patients]
    starts = compute_offsets(np.bincount(step_patients))
    values, time = standardize(grid, grid[is_train]), steps[TIME].to_numpy()[:, None].astype(np.float32)
    time = standardize(time, time[is_train])
    static_mask = [
        is_usable and feature.role == "static"
        for feature, is_usable in zip(context.features, task.feature_mask, strict=True)
    ]
    statics = context.build_inputs(patient_indices)[:, static_mask]
    statics = standardize(statics, statics[patient_indices < context.combined.train_count])[step_patients]
    last_observed = np.maximum.accumulate(
        np.where(observed, np.arange(len(grid))[:, None], starts[step_patients][:, None])
    )
    imputations = {
        "zero": [values, observed],
        "last": [np.take_along_axis(values, last_observed, 0), time - time[last_observed, 0]],
    }
    sequences_by_imputation = {}
    for name, parts in imputations.items():
        sequences = [
            part[-MAX_STEPS:] for part in np.split(np.hstack([statics, time, *parts], dtype=np.float32), starts[1:-1])
        ]
        sequences_by_imputation[name] = [
            sequences[start : start + len(group)]
            for start, group in zip(compute_offsets(list(map(len, groups))), groups, strict=False)
        ]
    return sequences_by_imputation
