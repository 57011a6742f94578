"""Detection of exact copies, near-copies and reproduced identifiers of training patients."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg

from ehrsatz.arrays import Array
from ehrsatz.core.messages import InputError, Problem, format_count, format_list
from ehrsatz.core.results import ALPHA_FAIL, Estimate, MetricOutput, MetricResult, NotApplicable, Thresholds
from ehrsatz.evaluation import metrics
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.evaluation.privacy.neighbor_distances import (
    NeighborDistances,
    get_distances_by_scope,
    get_neighbor_distances,
)
from ehrsatz.evaluation.privacy.scopes import Scope, list_scopes, select_worst_result
from ehrsatz.evaluation.privacy.significance import compute_fisher_p_value, count_significant_matches

# Fractions of the distance to the nearest other real patient.
NEAR_DISTANCE_RATIO, CLOSE_PAIR_RATIO, EXTREME_DISTANCE_RATIO = 1 / 2, 1 / 3, 1 / 9
ISOLATION_FACTOR = 1.5
RADIUS_BIN_COUNT = 16
MIN_RESIDUAL_DEVIATION = 0.5  # of a standardized feature given the others, for it to count as independent evidence
MAX_DCR_PATIENTS = 4000  # per cohort


def check_holdout_overlap(context: EvaluationContext) -> None:
    """Raise `InputError` if the holdout overlaps the training data, as the control would then hide any leak."""
    train, holdout, _ = context.input_cohorts
    remedy = "Divide the real patients with `ehrsatz split`, and fit on train/ alone"
    shared_key_count = int(holdout.patient_keys.is_in(train.patient_keys.implode()).sum())
    key_column = (
        train.schema.matrix.key if train.schema.matrix else train.schema.tables[train.schema.linked_tables[0]].key
    )
    if shared_key_count and key_column:  # without keys, patients are just numbered
        raise InputError(
            Problem(
                f"the holdout overlaps the training data: they share {format_count(shared_key_count, 'key')}", remedy
            )
        )
    fingerprints = context.patient_features.fingerprints
    _, group_indices, group_sizes = np.unique(fingerprints[context.train], return_inverse=True, return_counts=True)
    if _is_rate_higher(
        np.isin(fingerprints[context.holdout], fingerprints[context.train]),
        group_sizes[group_indices] > 1,
        1e-6,
        min_ratio=1.2,
    ):
        raise InputError(
            Problem("the holdout overlaps the training data: it has the same records under other keys", remedy)
        )


def _is_rate_higher(flags: Array, control_flags: Array, alpha: float = ALPHA_FAIL, min_ratio: float = 2) -> bool:
    """Test that the rate of `flags` exceeds `min_ratio` times the control's, with a Fisher p-value below `alpha`."""
    if not len(flags) or not len(control_flags) or flags.mean() <= min_ratio * control_flags.mean():
        return False
    return compute_fisher_p_value(flags, control_flags) < alpha


def _compare_rates(key: str, title: str, flags: Array, control_flags: Array) -> MetricResult:
    return MetricResult(
        key=key,
        title=title,
        better="lower",
        synthetic=metrics.estimate_proportion(flags),
        real=metrics.estimate_proportion(control_flags),
    )


def _find_reproduced_uniques(context: EvaluationContext, fingerprints: Array, scope: Scope) -> tuple[Array, Array]:
    """Flag the unique real fingerprints that a patient in `scope` has. Return training flags and holdout flags."""
    _, group_indices, group_sizes = np.unique(
        fingerprints[: context.combined.real_count], return_inverse=True, return_counts=True
    )
    is_unique = group_sizes[group_indices] == 1
    is_reproduced = np.isin(fingerprints[: context.combined.real_count], fingerprints[scope.synthetic])
    train, holdout = (indices[is_unique[indices]] for indices in (context.train, context.holdout))
    return is_reproduced[train], is_reproduced[holdout]


def _select_independent_features(features: Array) -> Array:
    """Return the columns of `features` that remain when those which the others predict linearly are dropped.

    The minimum, mean and maximum of a short series match together, and must not count as three coincidences.
    """
    centered = features - features.mean(0)
    standardized = centered / np.maximum(np.linalg.norm(centered, axis=0), 1e-12)
    triangle, column_order = linalg.qr(standardized, mode="r", pivoting=True)
    return features[:, column_order[np.flatnonzero(np.abs(triangle.diagonal()) >= MIN_RESIDUAL_DEVIATION)]]


def _estimate_match_probabilities(neighbors: NeighborDistances, target_indices: Array) -> Array:
    """Return, for each target, the probability that a random patient is as near as the nearest synthetic one.

    Over nearly independent features, the distribution of the squared distance is the convolution of each feature's
    histogram of squared differences. Those are rounded down to one of `RADIUS_BIN_COUNT` bins, giving an upper bound.
    """
    radii = neighbors.synthetic_distance[target_indices] + 1e-6  # allows for float32 rounding
    bin_edges = radii[:, None] * np.sqrt(np.arange(1, RADIUS_BIN_COUNT + 1) / RADIUS_BIN_COUNT)
    distance_cdf = np.ones_like(bin_edges)  # shape (targets, bins)
    for column in _select_independent_features(neighbors.neighbor_index.dense[neighbors.target_indices]).T:
        sorted_values, centers = np.sort(column).astype(float), column[target_indices, None]
        start = sorted_values.searchsorted(centers - bin_edges)
        stop = sorted_values.searchsorted(centers + bin_edges, "right")
        histogram = np.diff(stop - start, prepend=0) / len(column)
        padded_cdf = np.pad(distance_cdf, [(0, 0), (RADIUS_BIN_COUNT - 1, 0)])
        distance_cdf = np.einsum("tbw,tw->tb", sliding_window_view(padded_cdf, RADIUS_BIN_COUNT, 1), histogram[:, ::-1])
    probabilities: Array = distance_cdf[:, -1]
    codes = neighbors.neighbor_index.codes[neighbors.target_indices]
    prevalences, entries = metrics.compute_column_means(metrics.binarize(codes)), codes[target_indices].tocoo()
    required = entries.data > radii[entries.row]  # a patient who lacks one of these codes is outside the radius
    np.multiply.at(probabilities, entries.row[required], prevalences[entries.col[required]])
    return probabilities


def _count_isolated_copies(
    neighbors: NeighborDistances, is_distinctive: Array, synthetic_count: int, alpha: float
) -> int:
    """Count copies of training patients that are significant individually, or in numbers too small for a rate test.

    A copied patient must be more isolated than any in a close pair that arose by chance, which allows for dependent
    features. That alone is not a test: with few features, the most isolated close pair often includes a synthetic
    patient. So the match must also be improbable, given the number of pairs that were compared.
    """
    real_pair_isolations = neighbors.second_real_distance[
        neighbors.real_distance < CLOSE_PAIR_RATIO * neighbors.second_real_distance
    ]
    holdout_match_isolations = neighbors.real_distance[
        ~neighbors.is_member & (neighbors.synthetic_distance < CLOSE_PAIR_RATIO * neighbors.real_distance)
    ]
    max_null_isolation = np.concatenate([real_pair_isolations, holdout_match_isolations]).max(initial=0)
    isolated = neighbors.real_distance > ISOLATION_FACTOR * max_null_isolation
    eligible = neighbors.is_member & is_distinctive & isolated
    matched_indices = np.flatnonzero(
        eligible & (neighbors.synthetic_distance < EXTREME_DISTANCE_RATIO * neighbors.real_distance)
    )
    if not len(matched_indices):
        return 0
    match_probabilities = _estimate_match_probabilities(neighbors, matched_indices)
    return count_significant_matches(match_probabilities, int(eligible.sum()) * synthetic_count, alpha)


def _test_copy_rates(
    key: str, title: str, flags: tuple[Array, Array], scope: Scope, isolated_copy_counts: Sequence[int] = (0, 0)
) -> MetricResult:
    """Compare the training and holdout `flags`. A higher training rate or an isolated copy raises an alarm.

    `isolated_copy_counts` has the count at each of `_get_alarm_levels`.
    """
    has_failure, has_warning = (
        copy_count > 0 or _is_rate_higher(*flags, alpha)
        for copy_count, alpha in zip(isolated_copy_counts, _get_alarm_levels(scope), strict=True)
    )
    verdict = "fail" if has_failure else "warn" if has_warning else "pass"
    failure_message = "The synthetic data has copies or near-copies of distinctive training patients."
    return _compare_rates(key, title, *flags).model_copy(update={"verdict": verdict, "trouble": failure_message})


def _get_alarm_levels(scope: Scope) -> tuple[float, float]:
    """Return the significance levels of "fail" and "warn". Without replicates they are equal, so nothing warns."""
    return ALPHA_FAIL * scope.alpha_fraction, ALPHA_FAIL


def detect_copies(context: EvaluationContext) -> MetricOutput:
    """Test whether distinctive training patients are copied more often than holdout ones.

    Common records recur by chance, so only distinctive or unique patients count.
    """
    neighbors, fingerprints = get_neighbor_distances(context), context.patient_features.fingerprints
    is_distinctive = (neighbors.real_distance >= np.median(neighbors.real_distance)) & (neighbors.real_distance > 0)
    near_results, exact_results, isolated_copy_count = [], [], 0
    for scope, distances in get_distances_by_scope(context):
        is_copied = distances.synthetic_distance < NEAR_DISTANCE_RATIO * distances.real_distance
        near_flags = is_copied[is_distinctive & distances.is_member], is_copied[is_distinctive & ~distances.is_member]
        copy_counts = [
            _count_isolated_copies(distances, is_distinctive, len(scope.synthetic), alpha)
            for alpha in _get_alarm_levels(scope)
        ]
        isolated_copy_count = max(isolated_copy_count, copy_counts[0])
        title = "Distinctive real patients with a near-copy: training, against holdout"
        near_results.append((scope, _test_copy_rates("near_copies", title, near_flags, scope, copy_counts)))
        exact_flags = _find_reproduced_uniques(context, fingerprints, scope)
        title = "Unique real patients with an exact copy: training, against holdout"
        exact_results.append((scope, _test_copy_rates("unique_copies", title, exact_flags, scope)))
    results = [select_worst_result(near_results), select_worst_result(exact_results)]
    equality_flags = [
        np.isin(fingerprints[indices], fingerprints[context.train]) for indices in (context.synthetic, context.holdout)
    ]
    results.append(_compare_rates("exact_copies", "Records that equal some training patient's", *equality_flags))
    notes = [f"Near-copies were sought for {neighbors.is_member.sum():,} training patients, and exact ones for all."]
    if isolated_copy_count:
        notes.append(
            f"Copied, though far too unusual for chance to explain it: {format_count(isolated_copy_count, 'patient')}."
        )
    return MetricOutput(figures=results, notes=notes)


def detect_identifiers(context: EvaluationContext) -> MetricOutput:
    """Test whether unique identifier or free-text values of training patients appear in the synthetic data."""
    flags_by_cohort: list[list[Array]] = [[], []]
    train, holdout, synthetic = context.cohorts
    for table_name in context.schema.linked_tables:
        for column in context.schema.tables[table_name].get_columns_of_type("identifier", "text"):
            synthetic_values, train_values, holdout_values = (
                cohort.parse_table(table_name).select(column).drop_nulls().collect().to_series()
                for cohort in (synthetic, train, holdout)
            )
            for flags, values, other_values in zip(
                flags_by_cohort, (train_values, holdout_values), (holdout_values, train_values), strict=True
            ):
                unique_values = values.filter(values.is_unique() & ~values.is_in(other_values.implode()))
                flags.append(unique_values.is_in(synthetic_values.implode()).to_numpy())
    if not flags_by_cohort[0]:
        raise NotApplicable("the data has no identifiers or free text")
    train_flags, holdout_flags = map(np.concatenate, flags_by_cohort)
    result = _compare_rates(
        "identifiers", "One patient's values that reappear: training, against holdout", train_flags, holdout_flags
    )
    train_only = train_flags.any() and not holdout_flags.any()
    verdict = "fail" if _is_rate_higher(train_flags, holdout_flags) else "warn" if train_only else "pass"
    failure_message = "Identifiers or free text of training patients appear in the synthetic data."
    return MetricOutput(figures=[result.model_copy(update={"verdict": verdict, "trouble": failure_message})])


def match_quasi_identifiers(context: EvaluationContext) -> MetricOutput:
    """Test whether unique combinations of quasi-identifiers recur more for training patients than for the holdout."""
    columns = [name for name in context.schema.quasi_identifiers if name in context.combined.patients.columns]
    if not columns:
        raise NotApplicable("none were found; name them in the schema, as `quasi_identifiers: [COLUMNS]`")
    fingerprints = (
        context.combined.patients.select(columns).with_columns(pl.col(pl.Float64) + 0.0).hash_rows().to_numpy()
    )
    failure_message = f"Combinations of {format_list(columns)} that single out a training patient reappear."

    def test_scope(scope: Scope) -> MetricResult:
        train_flags, holdout_flags = _find_reproduced_uniques(context, fingerprints, scope)
        if not len(train_flags):
            raise NotApplicable(f"no training patient is unique in {format_list(columns)}")
        title = "Unique combinations that reappear: training, against holdout"
        p_value = compute_fisher_p_value(train_flags, holdout_flags)
        result = _compare_rates("unique_combinations", title, train_flags, holdout_flags)
        return scope.apply_thresholds(result, Thresholds(0.15), failure_message, p_value)

    return MetricOutput(
        figures=[select_worst_result((scope, test_scope(scope)) for scope in list_scopes(context))],
        notes=[f"The quasi-identifiers are {format_list(columns, 30)}."],
    )


def compare_closest_distances(context: EvaluationContext) -> MetricOutput:
    """Compare Kim's distance to the closest training record (DCR) of synthetic and holdout patients."""
    neighbor_index, rng = get_neighbor_distances(context).neighbor_index, context.create_rng()
    samples = [
        neighbor_index.find_nearest(indices[:MAX_DCR_PATIENTS], context.train)[0][:, 0]
        for indices in (context.synthetic, context.holdout)
    ]

    def estimate_quantile(distances: Array, level: float) -> Estimate:
        return metrics.estimate_by_bootstrap(lambda sample: np.quantile(sample, level), (distances,), 100, rng)

    summaries = {
        "dcr_mean": ("Mean distance", [metrics.estimate_mean(distances) for distances in samples]),
        "dcr_median": ("Median distance", [estimate_quantile(distances, 0.5) for distances in samples]),
        "dcr_5th": ("5th percentile", [estimate_quantile(distances, 0.05) for distances in samples]),
    }
    results = [
        MetricResult(key=key, title=title, better="higher", synthetic=synthetic, real=reference)
        for key, (title, (synthetic, reference)) in summaries.items()
    ]
    return MetricOutput(
        figures=[
            *results,
            _compare_rates("dcr_zero", "Share at distance zero", *(distances == 0 for distances in samples)),
        ]
    )
