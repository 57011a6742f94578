"""Univariate metrics: histograms, Hellinger distances and the baseline table."""

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.core.results import Cell, Histogram, MetricOutput, NotApplicable, Table, Thresholds
from ehrsatz.evaluation.context import EvaluationContext, MetricSpecs
from ehrsatz.evaluation.disclosure import compute_protected_fractions
from ehrsatz.evaluation.patient_features import iter_static_features
from ehrsatz.evaluation.variables import MISSING, OTHER, Variable, format_number


def compare_marginals(context: EvaluationContext) -> MetricOutput:

    return _compare_histograms(
        context,
        ("patient", "value"),
        "hellinger",
        "Some variables have the wrong distribution",
        "no column has values that enough patients hold",
    )


def compare_lengths_and_gaps(context: EvaluationContext) -> MetricOutput:

    return _compare_histograms(
        context, ("length", "gap"), "timing", "Records have the wrong length or rhythm", "there are no event tables"
    )


def compare_calendar_trends(context: EvaluationContext) -> MetricOutput:

    return _compare_histograms(
        context, ("calendar",), "calendar", "Trends over calendar time are wrong", "events have no dates"
    )


def _compare_histograms(
    context: EvaluationContext, groups: tuple[str, ...], key: str, failure_message: str, skip_reason: str
) -> MetricOutput:
    """Compare the variables of `groups` by Hellinger distance. Raise `NotApplicable(skip_reason)` if there are none."""
    variables = context.variables
    variable_indices = [index for index, variable in enumerate(variables.all) if variable.group in groups]
    if not variable_indices:
        raise NotApplicable(skip_reason)
    train_histograms = variables.compute_histograms(context.train)

    def compute_scores(patient_indices: Array) -> dict[str, float]:
        distances = variables.compute_distances(train_histograms, patient_indices)[variable_indices]
        return {f"{key}_mean": float(distances.mean()), f"{key}_worst": float(distances.max())}

    metric_specs: MetricSpecs = {
        f"{key}_mean": ("Hellinger distance: mean over variables", "lower"),
        f"{key}_worst": ("Hellinger distance: worst variable", "lower"),
    }
    mean, worst = context.compare_with_holdout(compute_scores, metric_specs).values()
    size, synthetic_histograms = context.get_matched_size(), variables.compute_histograms(context.synthetic)
    synthetic_distances, reference_distances = (
        variables.compute_distances(train_histograms, indices[:size])
        for indices in (context.synthetic, context.holdout)
    )
    variable_indices.sort(key=lambda index: reference_distances[index] - synthetic_distances[index])
    failure_message += f", most of all {variables.all[variable_indices[0]].name}."
    charts = [
        _build_histogram(
            context,
            variables.all[index],
            synthetic_histograms[index],
            synthetic_distances[index],
            reference_distances[index],
        )
        for index in variable_indices
    ]
    return MetricOutput(
        figures=[
            mean.apply_thresholds(Thresholds(0.05, 0.2), failure_message),
            worst.apply_thresholds(Thresholds(0.15, 0.5), failure_message),
        ],
        charts=[*charts],
    )


def _compute_real_fractions(context: EvaluationContext, variable: Variable) -> list[float | None]:
    counts = variable.counts[: context.combined.train_count]
    patient_counts = np.bincount(counts.indices, minlength=len(variable.labels))
    return compute_protected_fractions(np.asarray(counts.sum(0), float), patient_counts, context.min_patients)


def _build_histogram(
    context: EvaluationContext, variable: Variable, synthetic_counts: Array, distance: float, real_distance: float
) -> Histogram:
    bars = zip(
        variable.labels,
        _compute_real_fractions(context, variable),
        synthetic_counts / max(synthetic_counts.sum(), 1),
        strict=True,
    )
    visible_bars = [bar for bar in bars if bar[0] not in (MISSING, OTHER) or bar[1] or bar[2] >= 0.005]
    labels, real, synthetic = map(list, zip(*visible_bars, strict=True))
    return Histogram(
        title=variable.name,
        labels=labels,
        real=real,
        synthetic=synthetic,
        distance=distance,
        real_distance=real_distance,
    )


def compare_missingness(context: EvaluationContext) -> MetricOutput:

    def compute_missing_rates(patient_indices: Array) -> Array:
        return np.array(
            [counts[-1] / max(counts.sum(), 1) for counts in context.variables.compute_histograms(patient_indices)]
        )

    if not context.variables.all:
        raise NotApplicable("no column has values that enough patients hold")
    train_rates = compute_missing_rates(context.train)
    metric_specs: MetricSpecs = {"missing_error": ("Largest error in the share that is missing", "lower")}
    (result,) = context.compare_with_holdout(
        lambda indices: {"missing_error": round(np.abs(compute_missing_rates(indices) - train_rates).max(), 2)},
        metric_specs,
    ).values()
    return MetricOutput(
        figures=[
            result.apply_thresholds(
                Thresholds(0.1, 0.4), "Some variable is missing far more or less often than it really is."
            )
        ]
    )


def build_baseline_table(context: EvaluationContext) -> MetricOutput:
    """Tabulate the baseline characteristics of the training and the synthetic patients."""
    numeric_columns = {feature.name: column.to_numpy() for feature, column in iter_static_features(context.combined)}
    rows: list[list[Cell]] = []
    for variable in (variable for variable in context.variables.all if variable.group == "patient"):
        synthetic_fractions = np.asarray(variable.counts[context.synthetic].sum(0)) / len(context.synthetic)
        levels = list(
            zip(variable.labels, _compute_real_fractions(context, variable), synthetic_fractions, strict=True)
        )
        if variable.edges is not None and any("<" in label or label == "any" for label in variable.labels):
            summaries = [
                _format_mean_and_sd(numeric_columns[variable.name][indices], context.min_patients)
                for indices in (context.train, context.synthetic)
            ]
            rows.append([variable.name, "mean (SD)", *summaries])
            levels = levels[-1:]
        for label, real, synthetic in levels:
            if real or synthetic >= 0.005:
                rows.append([variable.name, label, f"{real:.1%}" if real else "too few to show", f"{synthetic:.1%}"])
    if not rows:
        raise NotApplicable("patients have no columns of their own")
    note = "Means leave out the few highest and lowest values, so that no one's extreme shows in them."
    return MetricOutput(
        tables=[Table(title="", columns=["Variable", "", "Real", "Synthetic"], rows=rows)], notes=[note]
    )


def _format_mean_and_sd(values: Array, min_patients: int) -> str | None:
    finite_values = np.sort(values[np.isfinite(values)])
    trim_count = int(np.clip((len(finite_values) - min_patients) // 2, 0, 1 + len(finite_values) // 200))
    finite_values = finite_values[trim_count : len(finite_values) - trim_count]
    if len(finite_values) < min_patients:
        return None
    digits = 3 + int(np.log10(max(abs(finite_values.mean()) / (finite_values.std() or np.inf), 1)))
    return f"{format_number(finite_values.mean(), digits)} ({format_number(finite_values.std(), 2)})"
