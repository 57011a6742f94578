"""Resampling of the outcome, conditioned on the complete record.

An outcome that is sampled first conditions a short sequence well. In a long sequence its effect on each token is small,
and the association weakens. A regression on summary features learns it directly, from far fewer patients.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.special import softmax

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import find_run_starts
from ehrsatz.arrays.token_sequences import FIRST_BIN, TokenSequences, Vocabulary, resolve_same_tokens
from ehrsatz.arrays.token_statistics import TokenStatistics

MIN_MEAN_TOKENS = 150  # per patient; cohorts with shorter sequences keep the first outcome
MIN_OUTCOME_PATIENTS = 50  # for an outcome value to enter the regression, which needs two
_MAX_PATIENTS = 30_000
_CALIBRATION_PRIOR_COUNT = 50  # number of synthetic patients at which their logit calibration gets half weight
_C_GRID = np.geomspace(1e-3, 0.3, 6)


def fit_outcome(shards: Iterable[TokenSequences], vocabulary: Vocabulary) -> dict[str, Array]:
    """Return the regression's weights, or an empty dict if the outcome should not be resampled."""
    inputs: list[sparse.csr_array] = []
    outcome = np.zeros(0, int)
    for sequences in shards:
        is_short = len(sequences.feature) < MIN_MEAN_TOKENS * len(sequences)
        if vocabulary.record_spec.outcome_feature is None or (is_short and not inputs) or len(outcome) > _MAX_PATIENTS:
            break
        inputs.append(_summarize_patients(sequences, vocabulary)[0])
        outcome = np.append(outcome, sequences.token[_get_outcome_indices(sequences, vocabulary)])
    frequent_tokens = np.flatnonzero(np.bincount(outcome) >= MIN_OUTCOME_PATIENTS)
    if len(frequent_tokens) < 2:
        return {}
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    is_frequent = np.isin(outcome, frequent_tokens)
    search = GridSearchCV(LogisticRegression(max_iter=300, tol=1e-3), {"C": _C_GRID}, scoring="neg_log_loss", cv=4)
    summaries = sparse.vstack(inputs, "csr")[is_frequent]
    estimator = search.fit(summaries, outcome[is_frequent]).best_estimator_
    weights = np.column_stack([estimator.coef_, estimator.intercept_])
    weights = np.vstack([0 * weights, weights]) if len(frequent_tokens) == 2 else weights
    logits = summaries @ weights[:, :-1].T + weights[:, -1]
    logit_moments = np.array([logits.mean(0), logits.std(0)])
    return {"outcome.tokens": frequent_tokens, "outcome.weights": weights, "outcome.risks": logit_moments}


def resample_outcome(
    sequences: TokenSequences,
    vocabulary: Vocabulary,
    token_statistics: TokenStatistics,
    weights: dict[str, Array],
    rng: np.random.Generator,
) -> TokenSequences:
    if "outcome.tokens" not in weights:
        return sequences
    tokens = weights["outcome.tokens"]
    coefficients = weights["outcome.weights"]
    outcome_indices = _get_outcome_indices(sequences, vocabulary)
    summaries, group_counts = _summarize_patients(sequences, vocabulary)
    logits = summaries @ coefficients[:, :-1].T + coefficients[:, -1]
    # Synthetic records vary slightly less than real ones, so match their logits to the training mean and deviation.
    (train_mean, train_std), z_scores = weights["outcome.risks"], (logits - logits.mean(0)) / logits.std(0).clip(1e-9)
    logits += (
        (train_mean + train_std * z_scores - logits) * (len(logits) - 1) / (len(logits) + _CALIBRATION_PRIOR_COUNT)
    )
    pairs = token_statistics.forbidden_patient_pairs
    for index, group in enumerate(
        vocabulary.token_group[vocabulary.token_offsets[vocabulary.record_spec.outcome_feature or 0] + tokens]
    ):
        forbidden_groups = np.concatenate([pairs[pairs[:, 0] == group, 1], pairs[pairs[:, 1] == group, 0]])
        logits[group_counts[:, forbidden_groups].sum(1) > 0, index] = -1e4
    cumulative = softmax(logits, 1).cumsum(1)
    sampled = tokens[(cumulative[:, :-1] < rng.random((len(outcome_indices), 1))).sum(1)]
    token = sequences.token.copy()
    token[outcome_indices] = np.where(
        np.isin(token[outcome_indices], tokens) & (logits.max(1) > -1e4), sampled, token[outcome_indices]
    )
    return replace(sequences, token=token)


def _get_outcome_indices(sequences: TokenSequences, vocabulary: Vocabulary) -> Array:
    outcome_indices: Array = sequences.patient_offsets[:-1] + vocabulary.static_features.index(
        vocabulary.record_spec.outcome_feature or 0
    )
    return outcome_indices


def _summarize_patients(sequences: TokenSequences, vocabulary: Vocabulary) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return the regression inputs (patients, inputs) and the group counts (patients, groups), without the outcome."""
    keep_mask = ~np.isin(
        sequences.feature, [vocabulary.record_spec.outcome_feature or 0, *vocabulary.record_spec.count_features]
    )
    feature, token, patient_indices = (
        array[keep_mask]
        for array in (sequences.feature, resolve_same_tokens(sequences, vocabulary)[0], sequences.get_patient_indices())
    )
    token_ids, patient_count = vocabulary.token_offsets[feature] + token, len(sequences)
    group_counts = sparse.csr_array(
        (np.ones(len(token_ids)), (patient_indices, vocabulary.token_group[token_ids])),
        (patient_count, len(vocabulary.group_feature)),
    )
    indicator_counts = group_counts[
        :,
        ~vocabulary.is_numeric[vocabulary.group_feature]
        | np.isin(vocabulary.group_feature, vocabulary.static_features),
    ]

    value_indices = np.flatnonzero(vocabulary.is_numeric[feature] & (token >= FIRST_BIN))
    value_indices = value_indices[np.argsort(feature[value_indices], kind="stable")]
    score = vocabulary.normal_score[token_ids[value_indices]]
    first_indices = np.flatnonzero(find_run_starts(feature[value_indices], patient_indices[value_indices]))
    counts = np.diff(first_indices, append=len(value_indices))
    last_indices, cumulative = first_indices + counts - 1, np.concatenate([[0], np.cumsum(score, dtype=float)])
    mean = (cumulative[last_indices + 1] - cumulative[first_indices]) / counts
    last_quarter_mean = (cumulative[last_indices + 1] - cumulative[last_indices - counts // 4]) / (counts // 4 + 1)
    extremes = (extreme.reduceat(score, first_indices) / 2 for extreme in (np.minimum, np.maximum))
    statistics = [
        mean,
        last_quarter_mean,
        score[last_indices],
        score[first_indices] / 2,
        *extremes,
        abs(mean),
        abs(last_quarter_mean),
        np.ones(len(mean)),
    ]
    coordinates = (patient_indices[value_indices[first_indices]], feature[value_indices[first_indices]])
    shape = (patient_count, len(vocabulary.feature_sizes))
    return sparse.hstack(
        [indicator_counts.log1p(), *(sparse.csr_array((statistic, coordinates), shape) for statistic in statistics)],
        "csr",
    ), group_counts
