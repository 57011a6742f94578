"""Bivariate metrics: feature correlations and event transitions."""

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT
from ehrsatz.constraints.time_axis import TIME
from ehrsatz.core.results import Cell, MetricOutput, NotApplicable, Table, Thresholds
from ehrsatz.evaluation import metrics
from ehrsatz.evaluation.context import EvaluationContext, MetricSpecs
from ehrsatz.evaluation.disclosure import is_split_releasable, round_patient_counts
from ehrsatz.evaluation.patient_features import build_count_matrix

MAX_CORRELATION_PATIENTS = 10_000  # per cohort
STRONG_CORRELATION = 0.3
MAX_EVENT_TYPES = 40  # the most frequent of each table
_MAX_TABLE_ROWS = 8


def compare_correlations(context: EvaluationContext) -> MetricOutput:
    """Compare the rank correlations of all pairs of features."""
    size = context.get_matched_size(MAX_CORRELATION_PATIENTS)
    patient_indices = np.concatenate(
        [
            context.train[: 4 * MAX_CORRELATION_PATIENTS],
            context.holdout[:size],
            context.synthetic[: 4 * MAX_CORRELATION_PATIENTS],
        ]
    )
    row_index = np.zeros(len(context.combined), int)
    row_index[patient_indices] = np.arange(len(patient_indices))
    frame = pl.DataFrame(context.build_inputs(patient_indices), nan_to_null=True, orient="row")
    ranks = frame.select(((pl.all().rank() - 0.5) / pl.all().count()).fill_null(0.5).cast(pl.Float32)).to_numpy(
        order="c"
    )
    ranks = np.round(ranks * 32) / 32  # otherwise a nearly constant value differs slightly from a missing one
    # A feature that distinguishes only a few patients would correlate with all their other features.
    train_indices = context.train[: 4 * MAX_CORRELATION_PATIENTS]
    differs_from_median = np.abs(ranks[: len(train_indices)] - np.median(ranks[: len(train_indices)], axis=0)) > 0.05
    varying_columns = np.flatnonzero(differs_from_median.sum(0) >= context.min_patients)
    ranks, (first, second) = np.ascontiguousarray(ranks[:, varying_columns]), np.triu_indices(len(varying_columns), 1)

    def compute_correlations(indices: Array) -> Array:
        centered = ranks[row_index[indices]] - ranks[row_index[indices]].mean(0, dtype=float).astype(np.float32)
        products = centered.T @ centered
        norms = np.sqrt(np.maximum(products.diagonal(), 1e-6))
        coefficients: Array = (products / norms / norms[:, None])[first, second]
        return coefficients

    real, noise_level = compute_correlations(train_indices), 4 / np.sqrt(len(train_indices))
    is_strong = np.abs(real) >= max(STRONG_CORRELATION, noise_level)
    if not len(real):
        raise NotApplicable("fewer than two features vary among enough patients")

    def compute_scores(indices: Array) -> dict[str, float]:
        sample = compute_correlations(indices)
        is_significant = (np.abs(real) >= max(0.05, noise_level)) | (
            np.abs(sample) >= max(0.05, 4 / np.sqrt(len(indices)))
        )
        return {
            "correlation_rmse": metrics.compute_rmse(real[is_significant], sample[is_significant])
            if is_significant.any()
            else 0.0,
            "correlations_lost": float(np.mean(sample[is_strong] / real[is_strong] < 0.5)) if is_strong.any() else 0.0,
        }

    metric_specs: MetricSpecs = {
        "correlation_rmse": ("RMSE of the correlations that stand out from chance", "lower"),
        "correlations_lost": (
            f"Share of the strong correlations (from {STRONG_CORRELATION}) that are less than half as strong",
            "lower",
        ),
    }
    rmse, attenuated = context.compare_with_holdout(compute_scores, metric_specs, MAX_CORRELATION_PATIENTS).values()
    failure_message = "Variables that really go together do not, or the other way round."
    synthetic = compute_correlations(context.synthetic[: 4 * MAX_CORRELATION_PATIENTS])
    rows: list[list[Cell]] = [
        [
            context.features[varying_columns[first[pair]]].name,
            context.features[varying_columns[second[pair]]].name,
            round(float(real[pair]), 1),
            round(float(synthetic[pair]), 1),
        ]
        for pair in np.argsort(-np.abs(real - synthetic), kind="stable")[:_MAX_TABLE_ROWS]
        if abs(real[pair] - synthetic[pair]) > max(0.1, noise_level)
    ]
    table = Table(title="The largest errors", columns=["Feature", "With", "Real", "Synthetic"], rows=rows)
    return MetricOutput(
        figures=[
            rmse.apply_thresholds(Thresholds(0.05, 0.15), failure_message),
            attenuated.apply_thresholds(Thresholds(0.15, 0.4), failure_message),
        ],
        tables=[table] * bool(rows),
    )


def compare_transitions(context: EvaluationContext) -> MetricOutput:
    """Compare the frequencies of pairs of consecutive event types."""
    combined, parts = context.combined, []
    for table_name, rows in combined.events.items():
        table = combined.schema.tables[table_name]
        if TIME in rows.columns or (table.rank and table.kind):
            label = pl.lit(table_name)
            if table.kind:
                is_frequent = pl.col(table.kind).is_in(
                    combined.get_releasable_values(rows, table.kind)[:MAX_EVENT_TYPES]
                )
                label = (
                    pl.when(is_frequent)
                    .then(f"{table_name}: " + pl.col(table.kind))
                    .otherwise(pl.lit(f"{table_name}: other"))
                )
            order = pl.col(TIME if TIME in rows.columns else table.rank or "")
            parts.append(
                rows.with_columns(label=label).select(
                    PATIENT, "label", order=order, run=pl.lit("" if TIME in rows.columns else table_name)
                )
            )
    if not parts:
        raise NotApplicable("events have neither times nor ranks")
    events = pl.concat(parts).drop_nulls().sort(PATIENT, "run", "order", "label")
    has_predecessor = (pl.col(PATIENT) == pl.col(PATIENT).shift()) & (pl.col("run") == pl.col("run").shift())
    transitions = events.with_columns(pair=pl.col("label").shift() + " → " + pl.col("label")).filter(has_predecessor)
    releasable_pairs = combined.get_releasable_values(transitions, "pair")
    if len(releasable_pairs) < 2:
        raise NotApplicable("too few patients have different events in a row")
    pair_indices = (
        transitions["pair"]
        .cast(pl.Enum(releasable_pairs), strict=False)
        .to_physical()
        .cast(pl.Int32)
        .fill_null(len(releasable_pairs))
    )
    counts = build_count_matrix(
        transitions[PATIENT].to_numpy(), pair_indices.to_numpy(), (len(combined), len(releasable_pairs) + 1)
    )
    train_means = metrics.compute_column_means(counts[context.train])

    metric_specs: MetricSpecs = {"sequence": ("Hellinger distance of pairs of successive events", "lower")}
    (result,) = context.compare_with_holdout(
        lambda indices: {
            "sequence": metrics.compute_hellinger_distance(train_means, metrics.compute_column_means(counts[indices]))
        },
        metric_specs,
    ).values()
    train_count, presence = len(context.train), metrics.binarize(counts)
    patient_counts = np.round(metrics.compute_column_means(presence[context.train]) * train_count)
    synthetic_prevalence = metrics.compute_column_means(presence[context.synthetic])
    table_rows: list[list[Cell]] = [
        [
            releasable_pairs[pair],
            f"{round_patient_counts(patient_counts[pair], context.min_patients) / train_count:.1%}",
            f"{synthetic_prevalence[pair]:.1%}",
        ]
        for pair in np.flatnonzero(is_split_releasable(patient_counts[:-1], train_count, context.min_patients))[
            :_MAX_TABLE_ROWS
        ]
    ]
    pair_table = Table(
        title="Patients with the commonest pairs", columns=["Pair", "Real", "Synthetic"], rows=table_rows
    )
    return MetricOutput(
        figures=[result.apply_thresholds(Thresholds(0.1, 0.3), "Events do not follow each other as they really do.")],
        tables=[pair_table] * bool(table_rows),
    )
