"""Comparison of regressions fitted on the real and on the synthetic patients."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.cohort.schema import Analysis, CohortStudy
from ehrsatz.constraints.time_axis import END
from ehrsatz.core.messages import InputError, Problem
from ehrsatz.core.results import Z95, Cell, MetricOutput, NotApplicable, Table, Thresholds
from ehrsatz.evaluation import regression
from ehrsatz.evaluation.context import EvaluationContext, MetricSpecs
from ehrsatz.evaluation.regression import RegressionFit
from ehrsatz.evaluation.utility.cohort_studies import build_study_design
from ehrsatz.evaluation.utility.outcome import get_outcome_labels
from ehrsatz.evaluation.variables import format_number

MAX_TRAIN_PATIENTS = 20_000
SAMPLE_SIZE_NOTE = (
    "Sampling more patients than were real narrows the intervals without adding knowledge, "
    "so the synthetic fit here uses no more patients than the real one."
)
_FIT_FUNCTIONS: dict[str, Callable[..., RegressionFit]] = {
    "linear": regression.fit_linear,
    "logistic": regression.fit_logistic,
    "cox": regression.fit_cox,
}
_CONCLUSIONS = {1: "higher", 0: "no clear effect", -1: "lower"}


@dataclass(frozen=True)
class Terms:
    names: list[str]
    values: Array  # shape (patients, terms); NaN where missing


def build_terms(context: EvaluationContext, predictors: list[str]) -> Terms:
    """Build the design matrix: one term per number or code (presence), and per category level but the most frequent.

    A term that distinguishes fewer than `min_patients` patients is dropped, as its coefficient would describe them.
    """
    patient_features = context.patient_features
    term_values: dict[str, Array] = {}
    for predictor in predictors:
        numeric_matches = [
            (feature, column)
            for column, feature in enumerate(patient_features.numeric_features)
            if predictor in (feature.name, feature.source) and predictor not in context.combined.events
        ]
        count_matches = [
            (feature, column)
            for column, feature in enumerate(patient_features.count_features)
            if predictor == (feature.source if feature.role == "static" else feature.name)
        ]
        if not numeric_matches and not count_matches and predictor not in context.schema.patient_table.columns:
            remedy = "Name a patient column, a code such as diagnoses.I10, or a summary such as labs.hdl.mean"
            raise InputError(
                Problem(f"an analysis uses {predictor}, which the data lacks or too few patients have", remedy)
            )
        term_values |= {
            feature.name: patient_features.numeric_values[:, column].astype(float)
            for feature, column in numeric_matches
        }
        is_categorical = bool(count_matches) and count_matches[0][0].role == "static"
        is_missing = context.combined.patients[predictor].is_null().to_numpy() if is_categorical else False
        term_values |= {
            feature.name: np.where(is_missing, np.nan, patient_features.counts[:, [column]].toarray()[:, 0] > 0)
            for feature, column in count_matches[is_categorical:]
        }

    def meets_min_variation(values: Array) -> bool:
        value_counts = np.unique(values[context.train][np.isfinite(values[context.train])], return_counts=True)[1]
        return bool(value_counts.sum() - value_counts.max(initial=0) >= context.min_patients)

    releasable_terms = {name: values for name, values in term_values.items() if meets_min_variation(values)}
    if not releasable_terms:
        raise NotApplicable("no predictor varies among enough patients")
    return Terms(list(releasable_terms), np.column_stack(list(releasable_terms.values())))


def get_follow_up_time(context: EvaluationContext, column: str | None = None) -> Array:
    if column is None and END in context.combined.patients.columns:
        return context.combined.patients[END].to_numpy()
    for index, feature in enumerate(context.patient_features.numeric_features):
        if feature.source == (column or next(iter(context.schema.follow_up), None)):
            return context.patient_features.numeric_values[:, index].astype(float)
    raise NotApplicable("no end of follow-up was found; name one in the schema, as `follow_up: COLUMN`")


def compare_fits(
    context: EvaluationContext, key: str, model: str, terms: Terms, responses: list[Array]
) -> MetricOutput:
    """Fit `model` to the complete cases of each cohort. `responses` is [y], or [time, event] for "cox"."""
    fit_model = _FIT_FUNCTIONS[model]
    is_complete = np.isfinite(np.column_stack([terms.values, *responses])).all(1)
    train_indices = context.train[is_complete[context.train]][:MAX_TRAIN_PATIENTS]
    event_count = responses[-1][train_indices].sum() if model != "linear" else len(train_indices)
    if min(event_count, len(train_indices) - 2 * len(terms.names)) < context.min_patients:
        raise NotApplicable("too few training patients have every variable of the model, and the outcome")
    term_std = np.maximum(terms.values[train_indices].std(0), 1e-9)
    response_std = max(responses[0][train_indices].std(), 1e-9) if model == "linear" else 1.0

    def fit_patients(patient_indices: Array) -> RegressionFit:
        patient_indices = patient_indices[is_complete[patient_indices]][: len(train_indices)]
        if len(patient_indices) < 2:
            return RegressionFit(np.zeros(len(term_std)), np.full(len(term_std), 1e3))
        return fit_model(
            terms.values[patient_indices] / term_std, *(response[patient_indices] for response in responses)
        )

    covariance = np.atleast_2d(np.cov((terms.values[train_indices] / term_std).T))
    real_fit, synthetic_fit = fit_patients(train_indices), fit_patients(context.synthetic)

    def compute_scores(patient_indices: Array) -> dict[str, float]:
        sample_fit = fit_patients(patient_indices)
        # Weight by the predictors' covariance, so that errors that cancel between collinear terms do not count.
        error = (sample_fit.coefficients - real_fit.coefficients) / response_std
        return {
            f"{key}_error": min(float(np.sqrt(abs(error @ covariance @ error) / len(error))), 2),
            f"{key}_overlap": float(regression.compute_interval_overlap(real_fit, sample_fit).mean()),
            f"{key}_agreement": float(np.mean(real_fit.significant_signs == sample_fit.significant_signs)),
        }

    metric_specs: MetricSpecs = {
        f"{key}_error": ("Typical error of a coefficient, for one standard deviation", "lower"),
        f"{key}_overlap": ("Mean overlap of their intervals with the real ones", "higher"),
        f"{key}_agreement": ("Share of conclusions that agree", "higher"),
    }
    error, *other_results = context.compare_with_holdout(compute_scores, metric_specs, MAX_TRAIN_PATIENTS).values()
    error = error.apply_thresholds(
        Thresholds(0.08, 0.2), f"The {model} regression finds other effects in the synthetic patients."
    )

    def format_effect(fit: RegressionFit, term_index: int) -> str:
        bounds = (fit.coefficients[term_index] + np.array([0, -Z95, Z95]) * fit.standard_errors[term_index]) / term_std[
            term_index
        ]
        value, low, high = (
            format_number(bound, 3) for bound in (bounds if model == "linear" else np.exp(bounds.clip(-20, 20)))
        )
        return f"{value} ({low} to {high})"

    rows: list[list[Cell]] = []
    for term_index, (name, overlap) in enumerate(
        zip(terms.names, regression.compute_interval_overlap(real_fit, synthetic_fit), strict=True)
    ):
        synthetic_conclusion, real_conclusion = (
            _CONCLUSIONS[int(fit.significant_signs[term_index])] for fit in (synthetic_fit, real_fit)
        )
        verdict = (
            f"agree: {synthetic_conclusion}"
            if synthetic_conclusion == real_conclusion
            else f"differ: real {real_conclusion}, synthetic {synthetic_conclusion}"
        )
        rows.append(
            [
                name,
                format_effect(real_fit, term_index),
                format_effect(synthetic_fit, term_index),
                round(float(overlap), 2),
                verdict,
            ]
        )
    title = {"linear": "Coefficients", "logistic": "Odds ratios", "cox": "Hazard ratios"}[model] + ", for one unit"
    table = Table(title=title, columns=["Term", "Real", "Synthetic", "Overlap", "Conclusions"], rows=rows)
    return MetricOutput(figures=[error, *other_results], tables=[table], notes=[SAMPLE_SIZE_NOTE])


def run_schema_analyses(context: EvaluationContext) -> MetricOutput:
    """Run the regressions and cohort studies that the schema lists under `analyses`."""
    if not context.schema.analyses:
        raise NotApplicable("the schema names none under `analyses`")
    output = MetricOutput(notes=[SAMPLE_SIZE_NOTE])
    for name, analysis in context.schema.analyses.items():
        try:
            analysis_output = _run_analysis(context, name, analysis)
        except NotApplicable as reason:
            output.notes.append(f"{name} was not run: {reason}.")
            continue
        output.notes += [note for note in analysis_output.notes if note not in output.notes]
        output.figures += [
            result.model_copy(update={"title": f"{name}. {result.title}"}) for result in analysis_output.figures
        ]
        output.tables += [
            table.model_copy(update={"title": f"{name}. {table.title}"}) for table in analysis_output.tables
        ]
    return output


def _run_analysis(context: EvaluationContext, name: str, analysis: Analysis | CohortStudy) -> MetricOutput:
    key = f"analysis_{name}"
    if isinstance(analysis, Analysis):
        terms = build_terms(context, analysis.predictors)
        return compare_fits(context, key, analysis.model, terms, _get_responses(context, analysis))
    design = build_study_design(context, name, analysis)
    terms = Terms(list(design.terms), np.column_stack(list(design.terms.values())))
    output = compare_fits(context, key, analysis.model, terms, design.responses)
    return output.model_copy(update={"tables": [design.counts, *output.tables], "notes": design.notes})


def _get_responses(context: EvaluationContext, analysis: Analysis) -> list[Array]:
    outcome = analysis.outcome or context.schema.outcome
    if outcome is None:
        raise NotApplicable("neither it nor the schema names an outcome")
    if analysis.model == "linear":
        return [build_terms(context, [outcome.column]).values[:, 0]]
    if outcome.column not in context.schema.patient_table.columns:
        labels = np.sign(build_terms(context, [outcome.column]).values[:, 0]).clip(0)
    else:
        labels = get_outcome_labels(context, outcome)
    return [get_follow_up_time(context, analysis.time), labels] if analysis.model == "cox" else [labels]
