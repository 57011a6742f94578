"""Survival: Kaplan-Meier curves, hazard ratios and Kim's five-year random survival forest."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.core.results import Estimate, LineChart, MetricOutput, MetricResult, NotApplicable, Thresholds
from ehrsatz.evaluation.context import REPLICATE_COUNT, EvaluationContext, MetricSpecs
from ehrsatz.evaluation.regression import estimate_survival
from ehrsatz.evaluation.utility.analyses import Terms, build_terms, compare_fits, get_follow_up_time
from ehrsatz.evaluation.utility.outcome import build_prediction_task
from ehrsatz.evaluation.variables import format_number
from ehrsatz.inference import name_patterns
from ehrsatz.statistics.binning import fit_bins

MAX_COVARIATES = 15
MAX_FOREST_PATIENTS, TREE_COUNT, TIME_GRID_SIZE = 2000, 100, 30


def _get_time_and_event(context: EvaluationContext) -> tuple[Array, Array]:
    time = get_follow_up_time(context)
    return np.where(time >= 0, time, np.nan), build_prediction_task(context).labels


def _select_complete(patient_indices: Array, time: Array, event: Array) -> Array:
    return patient_indices.compress(np.isfinite(time[patient_indices] + event[patient_indices]))


def _choose_curve_times(context: EvaluationContext, time: Array, event: Array) -> Array:
    """Return rounded times with at least `min_patients` real events between neighbors, and after the last."""
    patient_indices = _select_complete(context.train, time, event)
    event_times = time[patient_indices][event[patient_indices] == 1]
    bins = fit_bins(event_times, np.arange(len(event_times)), context.min_patients, 30)
    curve_times: list[float] = []
    for edge in bins.lower_bounds[1:] if bins else []:
        if (
            min(
                np.sum((event_times < edge) & (event_times >= max(curve_times, default=0))), np.sum(event_times >= edge)
            )
            >= context.min_patients
        ):
            curve_times.append(float(edge))
    if not curve_times:
        raise NotApplicable("too few patients have the outcome to draw a curve")
    return np.array(curve_times)


def compare_survival_curves(context: EvaluationContext) -> MetricOutput:
    """Compare Kaplan-Meier curves at times coarse enough to hide each real event."""
    time, event = _get_time_and_event(context)
    curve_times = _choose_curve_times(context, time, event)

    def compute_curve(patient_indices: Array) -> Array:
        patient_indices = _select_complete(patient_indices, time, event)
        return estimate_survival(time[patient_indices], event[patient_indices], curve_times)

    train_curve = compute_curve(context.train)
    # The tail of a curve has high variance, as few patients are at risk.
    is_stable = curve_times <= max(np.nanquantile(time[context.train], 0.9), curve_times[0])

    metric_specs: MetricSpecs = {"survival_gap": ("Largest gap from the real curve", "lower")}
    (gap,) = context.compare_with_holdout(
        lambda indices: {"survival_gap": float(np.abs(compute_curve(indices) - train_curve)[is_stable].max())},
        metric_specs,
    ).values()
    lines = {
        name: [(0, 1), *zip(curve_times, survival.round(3), strict=True)]
        for name, survival in (("Real", train_curve), ("Synthetic", compute_curve(context.synthetic)))
    }
    chart = LineChart(title="Kaplan-Meier", x_title="Follow-up", y_title="Share without the outcome", lines=lines)
    return MetricOutput(
        figures=[
            gap.apply_thresholds(
                Thresholds(0.04, 0.15), "The synthetic patients survive longer or shorter than real ones."
            )
        ],
        charts=[chart],
    )


def _build_baseline_terms(context: EvaluationContext) -> Terms:
    """Build terms from the patient columns that are mostly non-null and do not leak the outcome."""
    usable_features = [
        feature
        for feature, is_usable in zip(context.features, build_prediction_task(context).feature_mask, strict=True)
        if is_usable
    ]
    terms = build_terms(
        context, list(dict.fromkeys(feature.source for feature in usable_features if feature.role == "static"))
    )
    term_indices = np.flatnonzero(np.isfinite(terms.values[context.train]).mean(0) >= 0.6)[:MAX_COVARIATES]
    if not len(term_indices):
        raise NotApplicable("no patient column is filled for most patients")
    return Terms([terms.names[term] for term in term_indices], terms.values[:, term_indices])


def compare_hazard_ratios(context: EvaluationContext) -> MetricOutput:
    """Compare Cox regressions on the patient columns."""
    time, event = _get_time_and_event(context)
    return compare_fits(context, "cox", "cox", _build_baseline_terms(context), [time, event])


def evaluate_survival_forest(context: EvaluationContext) -> MetricOutput:
    """Fit a random survival forest for five-year survival on each cohort, and score it on the holdout."""
    time, event = _get_time_and_event(context)
    if not find_spec("sksurv"):
        raise NotApplicable("it needs scikit-survival, which the `survival` extra installs")
    from sksurv.ensemble import RandomSurvivalForest
    from sksurv.util import Surv

    context.get_matched_size()
    x = np.nan_to_num(_build_baseline_terms(context).values, nan=-1e9)
    name_words = name_patterns.normalize_name(" ".join(context.schema.follow_up))
    five_years = 60 if "month" in name_words else 5 if "year" in name_words else 1826
    horizon = min(five_years, float(_choose_curve_times(context, time, event)[-1]))
    # On a grid of times the forest is many times faster, and the scores hardly change.
    grid_times = np.minimum(np.ceil(time / horizon * TIME_GRID_SIZE), TIME_GRID_SIZE)
    event = np.where(np.isfinite(event), event * (grid_times < TIME_GRID_SIZE), np.nan)
    train, synthetic, holdout = (
        _select_complete(indices, grid_times, event) for indices in (context.train, context.synthetic, context.holdout)
    )
    size, holdout = min(len(train), len(synthetic), MAX_FOREST_PATIENTS), holdout[: 2 * MAX_FOREST_PATIENTS]
    if min(event[indices].sum() for indices in (train[:size], synthetic[:size], holdout)) < 5:
        raise NotApplicable("too few patients have the outcome within five years")

    def build_outcomes(patient_indices: Array) -> Any:
        return Surv.from_arrays(event[patient_indices] == 1, grid_times[patient_indices])

    def fit_and_score(patient_indices: Array) -> list[Estimate]:
        model = RandomSurvivalForest(TREE_COUNT, min_samples_leaf=10, n_jobs=-1, random_state=context.seed)
        model.fit(x[patient_indices], build_outcomes(patient_indices)).set_params(n_jobs=1)
        survival = np.column_stack(
            [np.ones(len(holdout)), model.predict_survival_function(x[holdout], return_array=True)]
        )
        survival = survival[:, np.searchsorted(model.unique_times_, np.arange(TIME_GRID_SIZE), "right")]
        rng = context.create_rng()
        resamples = [np.arange(len(holdout)), *rng.integers(len(holdout), size=(REPLICATE_COUNT, len(holdout)))]
        replicates = [
            scores
            for resample in resamples
            if (
                scores := compute_survival_scores(
                    build_outcomes(train), build_outcomes(holdout[resample]), survival[resample]
                )
            )
        ]
        if len(replicates) < len(resamples) / 2:
            raise NotApplicable("too few patients of the holdout are followed for long enough")
        return [
            Estimate.from_standard_error(values[0], float(np.std(values[1:])), upper_bound=1)
            for values in zip(*replicates, strict=True)
        ]

    metric_specs: MetricSpecs = {
        "c_index": ("C-index", "higher"),
        "brier": ("Brier score", "lower"),
        "ibs": ("Integrated Brier score", "lower"),
    }
    results = [
        MetricResult(key=f"forest_{key}", title=title, better=better, synthetic=synthetic_result, real=reference_result)
        for (key, (title, better)), synthetic_result, reference_result in zip(
            metric_specs.items(), fit_and_score(synthetic[:size]), fit_and_score(train[:size]), strict=True
        )
    ]
    results[0] = results[0].apply_thresholds(
        Thresholds(0.04, 0.12), "A survival model fitted on the synthetic patients ranks real ones poorly."
    )
    horizon_note = "" if horizon == five_years else ", as follow-up is shorter than five years"
    return MetricOutput(
        figures=results,
        notes=[f"Fitted on {size:,} patients, up to a follow-up of {format_number(horizon)}{horizon_note}."],
    )


def compute_survival_scores(
    train_outcomes: Any, test_outcomes: Any, survival: Array
) -> tuple[float, float, float] | None:
    """Return the C-index, last Brier score and integrated Brier score. `survival` has shape (patients, times)."""
    from sksurv.metrics import brier_score, concordance_index_censored

    max_time = min(test_outcomes["time"].max(), train_outcomes["time"].max())
    times = np.arange(int(test_outcomes["time"].min()), int(max_time))
    if len(times) < 2 or not test_outcomes["event"][test_outcomes["time"] < max_time].any():
        return None
    test_outcomes = test_outcomes.copy()
    test_outcomes["event"] &= test_outcomes["time"] < max_time
    test_outcomes["time"] = np.minimum(test_outcomes["time"], max_time)
    concordance = concordance_index_censored(test_outcomes["event"], test_outcomes["time"], -survival.sum(1))[0]
    brier = brier_score(train_outcomes, test_outcomes, survival[:, times], times)[1]
    return float(concordance), float(brier[-1]), float(np.trapezoid(brier, times) / np.ptp(times))
