"""Membership inference and attribute inference attacks on the synthetic tables."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from ehrsatz.arrays import Array
from ehrsatz.core.results import Estimate, MetricOutput, MetricResult, NotApplicable, Thresholds
from ehrsatz.evaluation import metrics
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.evaluation.privacy.neighbor_distances import (
    NeighborDistances,
    get_distances_by_scope,
    get_neighbor_distances,
)
from ehrsatz.evaluation.privacy.neighbor_index import NeighborIndex
from ehrsatz.evaluation.privacy.scopes import Scope, list_scopes, select_worst_result
from ehrsatz.evaluation.privacy.significance import (
    compute_exceedance_p_value,
    compute_permutation_p_value,
    compute_rank_sum_p_value,
)

FALSE_POSITIVE_RATE = 0.01
MIN_NON_MEMBERS = 100  # with fewer, a false-positive rate of 1% cannot be measured
OUTLIER_FRACTION = 0.2  # the patients who are farthest from any other
MAX_CANARIES = 200
MIN_CANARY_RECALL = 0.3  # the other canaries may be records that many patients share
MAX_SECRETS, MAX_ATTRIBUTE_TARGETS = 20, 3000


class TruePositiveRate(NamedTuple):
    observed: Estimate
    null: Estimate  # the expected rate of an uninformative attack, which equals the threshold's false-positive rate
    p_value: float


class _AttributeAttack(NamedTuple):
    scope: Scope
    train_accuracies: Array
    holdout_accuracies: Array


def compute_membership_scores(synthetic_distance: Array, real_distance: Array) -> Array:
    """Score how much nearer each patient is to the synthetic data than to other real patients.

    Calibrating by `real_distance` keeps a typical patient, who is near many others, from scoring as a member.
    """
    scores: Array = (real_distance - synthetic_distance) / (
        real_distance + synthetic_distance + max(float(np.mean(real_distance)), 1e-9)
    )
    return scores


def compute_true_positive_rate(member_scores: Array, non_member_scores: Array) -> TruePositiveRate:
    """Return the fraction of `member_scores` above the score that `FALSE_POSITIVE_RATE` of the non-members exceed.

    That threshold is an order statistic, so its population false-positive rate is not `FALSE_POSITIVE_RATE` but a
    beta variable: with 120 non-members its mean is 1.7% and its 95% interval ends at 4.6%.
    """
    member_count, non_member_count = len(member_scores), len(non_member_scores)
    threshold_rank = 1 + int(FALSE_POSITIVE_RATE * (non_member_count - 1))  # 1 is the highest score
    detected = member_scores > np.sort(non_member_scores)[-threshold_rank]
    beta_shape = threshold_rank, non_member_count + 1 - threshold_rank
    low, high = stats.beta.interval(0.95, *beta_shape)
    return TruePositiveRate(
        observed=metrics.estimate_proportion(detected),
        null=Estimate(value=threshold_rank / (non_member_count + 1), low=low, high=high),
        p_value=compute_exceedance_p_value(int(detected.sum()), member_count, non_member_count, threshold_rank),
    )


def run_membership_inference(context: EvaluationContext) -> MetricOutput:
    """Run a distance-based attack that knows whole records on all patients, outliers and a positive control."""
    neighbors, scoped_scores = get_neighbor_distances(context), _compute_scores_by_scope(context)
    scopes, results_by_scope = zip(
        *((scope, list(_test_membership_scores(scores, neighbors, scope))) for scope, scores in scoped_scores),
        strict=True,
    )
    figures = [
        select_worst_result(zip(scopes, results, strict=True)) for results in zip(*results_by_scope, strict=True)
    ]
    note = f"On {neighbors.is_member.sum():,} training patients and {(~neighbors.is_member).sum():,} of the holdout."
    return MetricOutput(figures=[*figures, _run_positive_control(context)], notes=[note])


def _compute_scores_by_scope(context: EvaluationContext) -> list[tuple[Scope, Array]]:
    """Return the targets' scores in each scope.

    Replicates allow a second attack on the whole release: the mean of their scores, in which sampling noise cancels
    but overfitting that all fits share does not. The two attacks divide that scope's `alpha_fraction`.
    """
    (release_scope, release_scores), *replicate_scores = (
        (scope, compute_membership_scores(distances.synthetic_distance, distances.real_distance))
        for scope, distances in get_distances_by_scope(context)
    )
    if not replicate_scores:
        return [(release_scope, release_scores)]
    release_scope = release_scope._replace(alpha_fraction=release_scope.alpha_fraction / 2)
    mean_scores = np.mean([scores for _, scores in replicate_scores], 0)
    return [
        (release_scope, release_scores),
        (release_scope._replace(label="mean score over the replicates"), mean_scores),
        *replicate_scores,
    ]


def _test_membership_scores(scores: Array, neighbors: NeighborDistances, scope: Scope) -> Iterator[MetricResult]:
    """Yield the AUC and the true-positive rate of the targets' `scores`, for all targets and for the outliers."""
    failure_message = "An attack does better than guessing at who was in the training data."
    for key, group_title, group_mask, thresholds in [
        ("member", "All patients", np.ones(len(scores), bool), (Thresholds(0.05, 0.12), Thresholds(0.015, 0.03))),
        (
            "unusual",
            "The most unusual fifth",
            neighbors.real_distance >= np.quantile(neighbors.real_distance, 1 - OUTLIER_FRACTION),
            (Thresholds(0.08, 0.2), Thresholds(0.03, 0.06)),
        ),
    ]:
        member_scores = scores[group_mask & neighbors.is_member]
        non_member_scores = scores[group_mask & ~neighbors.is_member]
        if min(len(member_scores), len(non_member_scores)) < 2:
            continue
        auc_result = MetricResult(
            key=f"{key}_auc",
            title=f"{group_title}: AUC",
            better="lower",
            synthetic=metrics.estimate_auc(member_scores, non_member_scores),
            real=metrics.make_exact_estimate(0.5),
        )
        p_value = compute_rank_sum_p_value(member_scores, non_member_scores)
        yield scope.apply_thresholds(auc_result, thresholds[0], failure_message, p_value)
        if len(non_member_scores) >= MIN_NON_MEMBERS:
            title = f"{group_title}: true positives at 1% false positives"
            rate = compute_true_positive_rate(member_scores, non_member_scores)
            result = MetricResult(
                key=f"{key}_tpr", title=title, better="lower", synthetic=rate.observed, real=rate.null
            )
            yield scope.apply_thresholds(result, thresholds[1], failure_message, rate.p_value)


def _run_positive_control(context: EvaluationContext) -> MetricResult:
    """Add copies of some training patients (canaries) to the synthetic data, and measure the attack's recall.

    With replicates, the canaries are added to the last, which is attacked alone.
    """
    _, neighbors = get_distances_by_scope(context)[-1]
    canaries = np.flatnonzero(neighbors.is_member)[: min(MAX_CANARIES, max(5, neighbors.is_member.sum() // 10))]
    neighbor_index, copy_indices = neighbors.neighbor_index.append_copies(neighbors.target_indices[canaries])
    canary_distance = neighbor_index.find_nearest(neighbors.target_indices, copy_indices)[0][:, 0]
    scores = compute_membership_scores(
        np.minimum(neighbors.synthetic_distance, canary_distance), neighbors.real_distance
    )
    rate = compute_true_positive_rate(scores[canaries], scores[~neighbors.is_member])
    failure_message = ""
    if (~neighbors.is_member).sum() < MIN_NON_MEMBERS:
        failure_message = f"The holdout has fewer than {MIN_NON_MEMBERS} patients, too few to judge an attack by."
    elif rate.observed.value < MIN_CANARY_RECALL:
        failure_message = "The attack missed copies that were planted for it, so its silence proves little."
    title = "Control: planted copies that the attack finds"
    return MetricResult(
        key="control",
        title=title,
        better="higher",
        synthetic=rate.observed,
        real=rate.null,
        verdict="inconclusive" if failure_message else "pass",
        trouble=failure_message,
    )


def run_attribute_inference(context: EvaluationContext) -> MetricOutput:
    """Predict hidden features from the synthetic patient that is nearest in the known ones.

    Accuracy on the holdout reflects population-level associations, so only the excess on training patients counts.
    """
    patient_features = context.patient_features
    neighbor_index = get_neighbor_distances(context).neighbor_index
    rng = context.create_rng()
    numeric_count = len(patient_features.numeric_features)
    features = [*patient_features.numeric_features, *patient_features.count_features]
    prevalence = np.append(
        np.full(numeric_count, 0.5),
        metrics.compute_column_means(metrics.binarize(patient_features.counts[: context.combined.real_count])),
    )
    public_columns = set(context.schema.quasi_identifiers)
    candidates = [
        index
        for index, feature in enumerate(features)
        if feature.role in ("static", "code")
        and feature.source not in public_columns
        and 0.02 <= prevalence[index] <= 0.98
    ]
    if not candidates or len(features) < 2:
        raise NotApplicable("there is no column or common code to keep secret")
    secrets = np.sort(rng.permutation(candidates)[: min(MAX_SECRETS, (len(candidates) + 2) // 3)])
    secret_columns = {features[index].source for index in secrets if features[index].role == "static"}
    known_mask = np.ones(len(prevalence), bool)
    known_mask[
        [
            index
            for index, feature in enumerate(features)
            if index in secrets or (feature.role == "static" and feature.source in secret_columns)
        ]
    ] = False
    known_index = NeighborIndex(
        neighbor_index.dense[:, known_mask[:numeric_count]], neighbor_index.codes[:, known_mask[numeric_count:]]
    )

    def get_secret_values(patient_indices: Array) -> Array:
        is_above_mean = neighbor_index.dense[patient_indices][:, secrets[secrets < numeric_count]] > 0
        return np.hstack(
            [
                is_above_mean,
                patient_features.counts[patient_indices][:, secrets[secrets >= numeric_count] - numeric_count].toarray()
                > 0,
            ]
        )

    base_rates = get_secret_values(np.arange(context.combined.real_count)).mean(0).clip(0.02, 0.98)

    def compute_accuracies(patient_indices: Array, scope: Scope) -> Array:
        y_true = get_secret_values(patient_indices)
        y_pred = get_secret_values(known_index.find_nearest(patient_indices, scope.synthetic)[1][:, 0])
        accuracies: Array = ((y_true == y_pred) / np.where(y_true, 2 * base_rates, 2 - 2 * base_rates)).mean(1)
        return accuracies

    target_groups = [indices[:MAX_ATTRIBUTE_TARGETS] for indices in (context.train, context.holdout)]
    release_attack, *replicate_attacks = (
        _AttributeAttack(scope, *(compute_accuracies(indices, scope) for indices in target_groups))
        for scope in list_scopes(context)
    )
    # A permutation test is slow, so only the replicate with the largest excess is tested. Its level covers that choice.
    replicate_attacks.sort(key=lambda attack: attack.train_accuracies.mean() - attack.holdout_accuracies.mean())
    attacks = [release_attack, *replicate_attacks[-1:]]
    return MetricOutput(
        figures=[select_worst_result((attack.scope, _test_accuracies(attack, rng)) for attack in attacks)]
    )


def _test_accuracies(attack: _AttributeAttack, rng: np.random.Generator) -> MetricResult:
    scope, train_accuracies, holdout_accuracies = attack
    result = MetricResult(
        key="attribute_accuracy",
        title="Balanced accuracy on the hidden values: training, against holdout",
        better="lower",
        synthetic=metrics.estimate_mean(train_accuracies),
        real=metrics.estimate_mean(holdout_accuracies),
    )
    failure_message = "The synthetic data reveals hidden facts about training patients."
    p_value = compute_permutation_p_value(train_accuracies, holdout_accuracies, rng, scope.alpha_fraction)
    return scope.apply_thresholds(result, Thresholds(0.05, 0.15), failure_message, p_value)
