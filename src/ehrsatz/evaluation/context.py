"""The patients and features that all metrics share, and the size-matched comparison with the holdout."""

from collections.abc import Callable
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import sparse

from ehrsatz.arrays import Array
from ehrsatz.cohort import Cohort
from ehrsatz.core.results import Estimate, MetricResult, NotApplicable
from ehrsatz.evaluation.combined_cohorts import combine_cohorts
from ehrsatz.evaluation.patient_features import Feature, compute_patient_features
from ehrsatz.evaluation.variables import VariableHistograms

MAX_COMPARED_PATIENTS = 40_000  # per cohort
REPLICATE_COUNT = 12
MIN_COMPARED_PATIENTS = 10
MAX_CLASSIFIER_CODES = 300  # the most frequent codes are the classifiers' inputs

MetricSpecs = dict[str, tuple[str, Literal["lower", "higher"]]]  # key -> (title, better direction)


class EvaluationContext:
    """Inputs of one evaluation. `train`, `holdout` and `synthetic` are shuffled patient indices into `combined`."""

    def __init__(
        self, train: Cohort, holdout: Cohort, synthetic: Cohort, *, min_patients: int, full: bool, seed: int
    ) -> None:
        self.input_cohorts = train, holdout, synthetic  # before table normalization
        train, holdout, synthetic = self.cohorts = train.normalized, holdout.normalized, synthetic.normalized
        self.schema = train.schema
        self.min_patients, self.full, self.seed = min_patients, full, seed
        self.combined = combine_cohorts(train, holdout, synthetic, min_patients)
        self.patient_features = compute_patient_features(self.combined)
        index_ranges = np.split(np.arange(len(self.combined)), [self.combined.train_count, self.combined.real_count])
        rng = self.create_rng()
        self.train, self.holdout, self.synthetic = (rng.permutation(indices) for indices in index_ranges)

    def create_rng(self) -> np.random.Generator:
        """Return a newly seeded generator, so that no metric's result depends on which other metrics ran."""
        return np.random.default_rng(self.seed)

    @cached_property
    def variables(self) -> VariableHistograms:
        return VariableHistograms(self.combined)

    @cached_property
    def codes(self) -> sparse.csr_array:
        """Count matrix of shape (patients, releasable event codes), as in the medGAN papers."""
        columns = self.patient_features.get_count_columns("code")
        if len(columns) < 2:
            raise NotApplicable("the event tables have fewer than two codes that enough patients hold")
        return self.patient_features.counts[:, columns]

    @property
    def code_names(self) -> list[str]:
        return [feature.name for feature in self.patient_features.count_features if feature.role == "code"]

    @cached_property
    def _frequent_columns(self) -> Array:
        releasable_counts = self.patient_features.counts[
            : self.combined.train_count, : len(self.patient_features.count_features)
        ]
        patient_counts = np.bincount(releasable_counts.indices, minlength=releasable_counts.shape[1])
        return np.sort(np.argsort(-patient_counts, kind="stable")[:MAX_CLASSIFIER_CODES])

    @cached_property
    def features(self) -> list[Feature]:
        """The columns of `build_inputs`."""
        return [
            *self.patient_features.numeric_features,
            *(self.patient_features.count_features[column] for column in self._frequent_columns),
        ]

    def build_inputs(self, patient_indices: Array) -> Array:
        """Return dense classifier inputs: all numeric features, then the most frequent codes and categories."""
        if not self.features:
            raise NotApplicable("no column has values that enough patients hold")
        return np.hstack(
            [
                self.patient_features.numeric_values[patient_indices],
                self.patient_features.counts[patient_indices][:, self._frequent_columns].toarray(),
            ]
        )

    def get_matched_size(self, max_patients: int = MAX_COMPARED_PATIENTS) -> int:
        """Return the number of patients per cohort at which the synthetic data and the holdout are compared."""
        size = min(len(self.holdout), len(self.synthetic))
        if size < (min_size := max(self.min_patients, MIN_COMPARED_PATIENTS)):
            raise NotApplicable(f"the holdout and the synthetic data need {min_size} patients each")
        return min(size, max_patients)

    def compare_with_holdout(
        self,
        compute_scores: Callable[[Array], dict[str, float]],
        metric_specs: MetricSpecs,
        max_patients: int = MAX_COMPARED_PATIENTS,
    ) -> dict[str, MetricResult]:
        """Evaluate `compute_scores` on equally many synthetic and holdout patients, as most scores improve with size.

        `compute_scores` maps patient indices to a score for each key of `metric_specs`. The standard deviation over
        random half-samples approximates the standard error of the whole sample.
        """
        size, rng = self.get_matched_size(max_patients), self.create_rng()

        def estimate_scores(patient_indices: Array) -> dict[str, Estimate]:
            scores = compute_scores(patient_indices[:size])
            replicates = [
                compute_scores(rng.choice(patient_indices[:size], (size + 1) // 2, replace=False))
                for _ in range(REPLICATE_COUNT)
            ]
            standard_errors = {
                key: float(np.std([replicate[key] for replicate in replicates], ddof=1)) for key in metric_specs
            }
            return {
                key: Estimate.from_standard_error(
                    scores[key], standard_errors[key], min(0, scores[key]), 1 if better == "higher" else np.inf
                )
                for key, (_, better) in metric_specs.items()
            }

        synthetic, reference = estimate_scores(self.synthetic), estimate_scores(self.holdout)
        overall = compute_scores(self.synthetic[: 4 * max_patients]) if len(self.synthetic) > size else {}
        return {
            key: MetricResult(
                key=key,
                title=title,
                better=better,
                synthetic=synthetic[key],
                real=reference[key],
                overall=overall.get(key),
            )
            for key, (title, better) in metric_specs.items()
        }


def standardize(values: Array, reference: Array) -> Array:
    """Return z-scores relative to the columns of `reference`, clipped to [-4, 4], with 0 for missing values."""
    is_finite = np.isfinite(reference)
    finite_count = np.maximum(is_finite.sum(0), 1)
    mean = np.where(is_finite, reference, 0).sum(0, dtype=float) / finite_count
    std = np.sqrt((np.where(is_finite, reference - mean, 0) ** 2).sum(0) / finite_count)
    z_scores: Array = (values - mean.astype(np.float32)) / np.maximum(std, 1e-6).astype(np.float32)
    return np.nan_to_num(z_scores).clip(-4, 4)
