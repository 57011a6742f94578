"""Metrics of the patient-by-code matrix, from Choi et al. 2017 and Baowaly et al. 2019."""

import numpy as np
from scipy import sparse

from ehrsatz.arrays import Array
from ehrsatz.core.results import MetricOutput, NotApplicable, Scatter, Thresholds
from ehrsatz.evaluation import metrics
from ehrsatz.evaluation.context import EvaluationContext, MetricSpecs
from ehrsatz.evaluation.disclosure import is_split_releasable, round_patient_counts

_SUPPORTS = (0.3, 0.2, 0.1, 0.05, 0.03, 0.02, 0.01, 0.005)
_CONFIDENCES = (0.4, 0.5, 0.7)


def compare_code_frequencies(context: EvaluationContext) -> MetricOutput:
    """Compare the prevalence and the mean count of each code."""
    codes, train_codes = context.codes, context.codes[context.train]
    prevalence = metrics.compute_column_means(metrics.binarize(train_codes))
    mean_counts = metrics.compute_column_means(train_codes)

    def compute_scores(patient_indices: Array) -> dict[str, float]:
        sample_codes = codes[patient_indices]
        sample_prevalence = metrics.compute_column_means(metrics.binarize(sample_codes))
        sample_mean_counts = metrics.compute_column_means(sample_codes)
        return {
            "prevalence_cc": metrics.compute_correlation(prevalence, sample_prevalence),
            "prevalence_rmse": metrics.compute_rmse(prevalence, sample_prevalence),
            "prevalence_error": float(np.abs(prevalence - sample_prevalence).sum() / prevalence.sum()),
            "average_cc": metrics.compute_correlation(mean_counts, sample_mean_counts),
            "average_rmse": metrics.compute_rmse(mean_counts, sample_mean_counts),
            "ks_share": metrics.compute_ks_pass_rate(train_codes[: 4 * context.get_matched_size()], sample_codes),
            "all_zero_count": float(np.sum(sample_mean_counts == 0)),
            "all_zero_share": float(np.mean(sample_mean_counts == 0)),
        }

    metric_specs: MetricSpecs = {
        "prevalence_cc": ("Dimension-wise probability: correlation", "higher"),
        "prevalence_rmse": ("Dimension-wise probability: RMSE", "lower"),
        "prevalence_error": ("Error in prevalence, as a share of all prevalence", "lower"),
        "average_cc": ("Dimension-wise average count: correlation", "higher"),
        "average_rmse": ("Dimension-wise average count: RMSE", "lower"),
        "ks_share": ("Share of codes that pass a Kolmogorov-Smirnov test", "higher"),
        "all_zero_count": ("Codes that no one has", "lower"),
        "all_zero_share": ("Share of codes that no one has", "lower"),
    }
    results = context.compare_with_holdout(compute_scores, metric_specs)
    for key, thresholds, failure_message in [
        ("prevalence_error", Thresholds(0.1, 0.3), "Codes are much more or less common than they really are."),
        ("all_zero_share", Thresholds(0.1, 0.3), "Many real codes are missing altogether."),
    ]:
        results[key] = results[key].apply_thresholds(thresholds, failure_message)

    train_count, synthetic_codes = len(context.train), codes[context.synthetic]
    releasable_columns = np.flatnonzero(
        is_split_releasable(np.round(prevalence * train_count), train_count, context.min_patients)
    )
    labels = np.array(context.code_names)[releasable_columns].tolist()
    charts = [
        Scatter(
            title=title,
            labels=labels,
            real=(
                round_patient_counts(np.round(means[releasable_columns] * train_count), context.min_patients)
                / train_count
            ).tolist(),
            synthetic=metrics.compute_column_means(matrix)[releasable_columns].tolist(),
        )
        for title, means, matrix in [
            ("Share of patients with each code", prevalence, metrics.binarize(synthetic_codes)),
            ("Average count of each code", mean_counts, synthetic_codes),
        ]
    ]
    return MetricOutput(figures=list(results.values()), charts=[*charts] if labels else [])


def compare_association_rules(context: EvaluationContext) -> MetricOutput:
    """Compute the precision and recall of the association rules between codes."""
    presence = metrics.binarize(context.codes)
    support, confidence, real_rules = _select_rule_thresholds(presence[context.train], context.min_patients)

    def compute_scores(patient_indices: Array) -> dict[str, float]:
        sample_rules = metrics.find_association_rules(presence[patient_indices], support, confidence)
        return {
            "rule_precision": len(sample_rules & real_rules) / max(len(sample_rules), 1),
            "rule_recall": len(sample_rules & real_rules) / len(real_rules),
        }

    metric_specs: MetricSpecs = {
        "rule_precision": ("Precision: its rules that are real", "higher"),
        "rule_recall": ("Recall: real rules that it has", "higher"),
    }
    results = list(context.compare_with_holdout(compute_scores, metric_specs).values())
    if len(real_rules) >= 20:  # with fewer, one borderline rule could change the verdict
        results = [
            result.apply_thresholds(Thresholds(0.15, 0.4), "Codes do not occur together as they really do.")
            for result in results
        ]
    return MetricOutput(
        figures=results, notes=[f"{len(real_rules)} real rules, at support {support:g} and confidence {confidence:g}."]
    )


def _select_rule_thresholds(presence: sparse.csr_array, min_patients: int) -> tuple[float, float, set[tuple[int, int]]]:
    """Return the support and confidence that give closest to 100 rules, and those rules."""
    candidates = [
        (support, confidence, metrics.find_association_rules(presence, support, confidence))
        for confidence in _CONFIDENCES
        for support in _SUPPORTS
        if support * presence.shape[0] >= min_patients
    ]
    if not (candidates := [candidate for candidate in candidates if candidate[2]]):
        raise NotApplicable("no two codes go together often enough to form a rule")
    return min(
        candidates, key=lambda candidate: abs(np.log(len(candidate[2]) / 100)) + (candidate[1] - _CONFIDENCES[0])
    )
