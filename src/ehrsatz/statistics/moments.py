"""Protected means and cross products of patient summaries: the sufficient statistics of the usual regressions.

A sample that has these moments has about the real coefficients. Each moment also says a little about each patient, so
their number is limited by the cohort's size, and the strongest associations come first.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ehrsatz.arrays import Array, Records
from ehrsatz.arrays.moments import Moments
from ehrsatz.arrays.summaries import INDICATORS, TIME_STATISTICS, Statistic, compute_summaries
from ehrsatz.arrays.token_sequences import FIRST_BIN, MISSING, TokenSequences, Vocabulary, tokenize_records
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.constraints.time_axis import END
from ehrsatz.encoding import Encoding
from ehrsatz.statistics.risk_model import fit_risk_model
from ehrsatz.statistics.row_moments import select_row_products

MAX_SUMMARIES = 500
MAX_PAIRS, PAIRS_PER_PATIENT = 4000, 1
# These include the others. A small cohort gets the fewest for each patient, who has more weight in each.
MAX_RESERVE_PAIRS, RESERVE_PAIRS_PER_PATIENT, _PATIENTS_PER_RESERVE_RATE = 30_000, (2, 6), 250
MIN_PATIENT_COUNT = 50
_MAX_CLASS_COUNT = 4  # a number with no more bins has an indicator for each
_MAX_CORRELATION = 0.98  # with an earlier summary
_MIN_TERMS_PER_PATIENT, _TERMS_PER_TOKEN = 250, 2  # nonzero products, which the time to calibrate is proportional to
_OUTCOME_RELEVANCE, _OTHER_RELEVANCE = 4.0, 0.2  # relative to a covariate at baseline
_MIN_EVENTS_PER_COVARIATE = 3
_SAMPLE_SIZE = 30_000  # patients from which the variables are defined

type _Summary = tuple[Statistic, int]


def estimate_moments(encoding: Encoding, token_counts: Array, shards: Sequence[Records], min_patients: int) -> Moments:
    vocabulary, first_shard = Vocabulary(encoding.layout), shards[0].select_first(_SAMPLE_SIZE, encoding.layout)
    if len(first_shard) < MIN_PATIENT_COUNT:
        return Moments()
    sample, total_count = tokenize_records(first_shard, vocabulary), sum(map(len, shards))
    moments = _define_variables(encoding, vocabulary, token_counts, sample, min_patients)
    products, supports = np.zeros((2, *[len(moments.summaries) + 1] * 2))
    row_products = select_row_products(encoding, token_counts, sample, total_count, min_patients)
    row_means = np.zeros(len(row_products.pairs))
    for records in shards:
        sequences = sample if len(sample) == total_count else tokenize_records(records, vocabulary)
        row_means += row_products.compute_sums(sequences, vocabulary).sum(1, float) / total_count
        variables = moments.compute_variables(sequences, vocabulary)
        for chunk in np.array_split(variables, 1 + len(records) // _SAMPLE_SIZE, axis=1):
            is_nonzero = (chunk != 0).astype(np.float32)
            products += chunk @ chunk.T
            supports += is_nonzero @ is_nonzero.T
    patient_count = int(supports[0, 0])
    is_indicator = np.append(np.isin(moments.summaries[:, 0], INDICATORS), False)
    totals, tolerances = _protect_products(products, supports, is_indicator, min_patients)

    relevance = np.append(_get_relevance(moments, vocabulary), 0)
    z_scores = abs(_compute_correlations(products / patient_count)) * patient_count**0.5
    priorities = (1 + z_scores) * np.outer(relevance, relevance)
    if len(moments.outcome_indices):
        priorities[:-1, -1] = 2 * priorities[:-1, moments.outcome_indices[0]] * (moments.risk_weights != 0)
    priorities[0, :-1] = np.where(moments.summaries[:, 0] == Statistic.ROOT_ROW_COUNT, np.inf, priorities[0, :-1])
    totals[-1, -1] = np.nan  # a few outliers determine the residual's variance
    priorities[np.isnan(totals)] = np.nan
    max_terms = max(_MIN_TERMS_PER_PATIENT * patient_count, _TERMS_PER_TOKEN * int(token_counts.sum()))
    reserve_rate = np.clip(patient_count / _PATIENTS_PER_RESERVE_RATE, *RESERVE_PAIRS_PER_PATIENT)
    pairs = _select_pairs(priorities, min(MAX_RESERVE_PAIRS, int(reserve_rate * patient_count)))
    is_product = (pairs[:, 0] > 0) & (pairs[:, 0] != pairs[:, 1])
    is_reserve = np.cumsum(is_product) > min(MAX_PAIRS, PAIRS_PER_PATIENT * patient_count)
    is_reserve |= np.cumsum(supports[*pairs.T]) > max_terms
    means, tolerances = (matrix[*pairs.T] / patient_count for matrix in (totals, tolerances))
    row_pairs = np.outer(len(products) + np.arange(len(row_means)), [0, 1])
    position = np.sum(~is_reserve) // 4  # after the outcome's and the strongest pairs
    return replace(
        moments,
        row_products=row_products,
        pairs=np.insert(pairs, position, row_pairs, 0),
        means=np.insert(means, position, row_means),
        tolerances=np.insert(tolerances, position, 0 * row_means),
        is_reserve=np.insert(is_reserve, position, np.zeros(len(row_means), bool)),
    )


def _define_variables(
    encoding: Encoding, vocabulary: Vocabulary, token_counts: Array, sample: TokenSequences, min_patients: int
) -> Moments:
    """Return `Moments` without pairs: the summaries that vary and are not redundant, and the outcome's regression."""
    outcome_summaries, non_event_value = _find_outcome(encoding, vocabulary)
    candidates = [(Statistic.CONSTANT, 0), *outcome_summaries, *_list_summaries(encoding, vocabulary, token_counts)]
    summaries = np.array(list(dict.fromkeys(candidates))[:MAX_SUMMARIES], np.int64)
    values = compute_summaries(sample, vocabulary, summaries)
    upper_limits = _get_upper_limits(summaries, encoding, vocabulary)
    values = np.minimum(values, upper_limits[:, None])
    value_counts = (~np.isnan(values)).sum(1)
    # The median makes most values of a concentrated summary 0, so the others are the patients whom it describes.
    centers = np.nan_to_num(np.sort(values)[np.arange(len(values)), value_counts // 2])
    centers[: 1 + bool(outcome_summaries)] = [0, *[non_event_value] * bool(outcome_summaries)]
    values = np.nan_to_num(values - centers[:, None])
    is_redundant = _find_redundant(summaries, values, vocabulary, min_patients)
    is_kept = (np.count_nonzero(values, axis=1) >= min_patients) & ~is_redundant
    is_kept[0] = True
    moments, values = Moments(summaries[is_kept], centers[is_kept], upper_limits[is_kept]), values[is_kept]
    if not outcome_summaries or not is_kept[1] or (values[1] == 0).sum() < min_patients:
        return moments

    has_follow_up = len(outcome_summaries) == 2 and is_kept[2] and value_counts[2] >= 0.99 * len(sample)
    moments = replace(moments, outcome_indices=np.arange(1, 2 + has_follow_up))
    is_covariate = _find_baseline_covariates(moments.summaries, vocabulary)
    outcome_features = _get_features(np.array(outcome_summaries), vocabulary)
    is_covariate &= ~np.isin(_get_features(moments.summaries, vocabulary), outcome_features)
    is_covariate &= np.cumsum(is_covariate) * _MIN_EVENTS_PER_COVARIATE <= np.count_nonzero(values[1])
    weights = np.zeros(len(values), np.float32)
    weights[0], weights[is_covariate], hazards = fit_risk_model(
        values[is_covariate], abs(values[1]), values[2] if has_follow_up else None
    )
    return replace(moments, risk_weights=weights, cumulative_hazards=hazards)


def _find_outcome(encoding: Encoding, vocabulary: Vocabulary) -> tuple[list[_Summary], int]:
    """Return the summaries of the outcome and of its follow-up, and the outcome summary's value without an event."""
    schema = encoding.normalized_schema
    fields = {field.column: field for field in map(encoding.fields.__getitem__, encoding.static_fields)}
    follow_up = next((fields[name] for name in (END, *schema.follow_up) if name in fields), None)
    if not schema.outcome or not (field := fields.get(schema.outcome.column)):
        return [], 0
    event = schema.outcome.event or ""
    if schema.patient_table.columns[field.column].type in DATE_TYPES:
        token = MISSING
    elif field.bins and len(field.bins) <= _MAX_CLASS_COUNT:
        token = FIRST_BIN + int(field.bins.find_bins(np.array(float(event))))
    elif event in field.choices:
        token = 1 + field.choices.index(event)
    else:
        return [], 0
    if field.feature is None:
        return [], 0
    summaries = [(Statistic.PRESENCE, int(vocabulary.token_offsets[field.feature]) + token)]
    if follow_up and follow_up.bins and follow_up.feature is not None:
        summaries.append((Statistic.FIRST_SCORE, follow_up.feature))
    return summaries, int(token == MISSING)


def _list_summaries(encoding: Encoding, vocabulary: Vocabulary, token_counts: Array) -> list[_Summary]:
    """Return the summaries of the static features, and then those of the most frequent rows."""
    spec = vocabulary.record_spec
    weights: dict[_Summary, float] = {}
    for feature in _list_variable_features(encoding):
        first_token, stop = vocabulary.token_offsets[feature : feature + 2]
        is_static, tokens = feature in spec.static_features, np.arange(first_token, stop)
        weight = np.inf if is_static else 1.0
        if vocabulary.is_numeric[feature] and len(tokens) > FIRST_BIN + _MAX_CLASS_COUNT:
            weights[Statistic.FIRST_SCORE, feature] = weight * token_counts[tokens].sum()
            for statistic in () if is_static else (Statistic.MEAN_SCORE, Statistic.LAST_SCORE):
                weights[statistic, feature] = token_counts[tokens].sum() / 4
            for statistic in () if is_static else (Statistic.SCORE_DEVIATION, Statistic.SCORE_CHANGE):
                weights[statistic, feature] = token_counts[tokens].sum() / 16
            tokens = tokens[[MISSING]]
        elif vocabulary.is_numeric[feature] and not is_static:
            weights[Statistic.FIRST_SCORE, feature] = token_counts[tokens].sum()
        tokens = tokens[token_counts[tokens] > 0]
        for token in tokens[np.argsort(-token_counts[tokens], kind="stable")[:MAX_SUMMARIES]].tolist():
            is_common = token_counts[token] * 50 >= token_counts[first_token:stop].sum()
            weights[Statistic.PRESENCE, token] = np.inf if is_static and is_common else token_counts[token] / 2
    first_type = int(vocabulary.token_offsets[vocabulary.event_type_feature])
    for token, event_type in enumerate(spec.event_types, first_type):
        weights[Statistic.ROOT_ROW_COUNT, event_type.table_index] = np.inf
        weights[Statistic.PRESENCE, token] = token_counts[token]
        weights[Statistic.ROOT_COUNT, token] = token_counts[token] / 16
        for statistic in (Statistic.BASELINE_PRESENCE, Statistic.FIRST_TIME) if spec.timeline else ():
            weights[statistic, token] = token_counts[token] / 4
        if spec.timeline:
            weights[Statistic.LAST_TIME, token] = token_counts[token] / 16
            weights |= {(statistic, event_type.table_index): np.inf for statistic in TIME_STATISTICS}
    return sorted(weights, key=lambda summary: -weights[summary])


def _list_variable_features(encoding: Encoding) -> list[int]:
    """Return the static features, and those of the rows' own columns other than dates, which are offsets."""
    indices = set(encoding.static_fields)
    for event_type in encoding.event_types:
        columns = encoding.normalized_schema.tables[event_type.table].columns
        names = {index: encoding.fields[index].column for index in event_type.fields}
        indices.update(
            index for index, name in names.items() if name in columns and columns[name].type not in DATE_TYPES
        )
    return [feature for index in sorted(indices) if (feature := encoding.fields[index].feature) is not None]


def _get_upper_limits(summaries: Array, encoding: Encoding, vocabulary: Vocabulary) -> Array:
    """Limit each count to its table's longest releasable record, which is as long as a sampled one gets."""
    table_limits = [bins.upper_bounds[-1] ** 0.5 for bins in encoding.row_count_bins.values()]
    first_type = vocabulary.token_offsets[vocabulary.event_type_feature]
    limits = {(Statistic.ROOT_ROW_COUNT.value, index): limit for index, limit in enumerate(table_limits)}
    for token, event_type in enumerate(encoding.layout.event_types, first_type):
        limits[Statistic.ROOT_COUNT, token] = table_limits[event_type.table_index]
    return np.array([limits.get((statistic, index), np.inf) for statistic, index in summaries.tolist()], np.float32)


def _find_redundant(summaries: Array, values: Array, vocabulary: Vocabulary, min_patients: int) -> Array:
    """Return a mask of the summaries that nearly repeat an earlier one of their source, or differ in a few patients.

    Twins from different sources stay, because a model may not keep them equal.
    """
    statistics, indices = summaries.T
    is_token = np.isin(statistics, [*INDICATORS, Statistic.ROOT_COUNT, Statistic.FIRST_TIME, Statistic.LAST_TIME])
    features = np.where(is_token, vocabulary.token_feature[indices], indices)
    sources = np.where(features == vocabulary.event_type_feature, -indices, features)
    is_similar = abs(_compute_correlations(values @ values.T / values.shape[1])) > _MAX_CORRELATION
    is_redundant = np.zeros(len(summaries), bool)
    for first, second in np.argwhere(np.triu(is_similar, 1)).tolist():
        difference_count = np.sum((values[first] != 0) != (values[second] != 0))
        is_redundant[second] |= sources[first] == sources[second] or 0 < difference_count < min_patients
    return is_redundant


def _compute_correlations(moments: Array) -> Array:
    covariances = moments - np.outer(moments[0], moments[0])
    deviations = np.sqrt(np.diag(covariances).clip(1e-12))
    correlations: Array = covariances / np.outer(deviations, deviations)
    return correlations


def _protect_products(products: Array, supports: Array, is_indicator: Array, min_patients: int) -> tuple[Array, Array]:
    """Return the sums of products, with NaN where too few patients determine one, and the tolerance of each.

    A pair divides the patients into those with both summaries nonzero, only the first, and only the second. For two
    indicators, a group below `min_patients` is replaced by the middle of that range, and the tolerance covers it.
    """
    counts = supports[0]
    groups = np.stack([supports, counts[:, None] - supports, counts - supports])
    is_small = (groups > 0) & (groups < min_patients)
    is_coarsened = np.outer(is_indicator, is_indicator) & (is_small.sum(0) == 1)
    # Members of a small group that lack a numeric summary are hidden among those that have it.
    is_small[1] &= is_indicator | is_indicator[:, None]
    is_small[2] &= is_indicator | is_indicator[:, None]
    shifts = (is_small * (min_patients / 2 - groups) * np.array([1, -1, -1])[:, None, None]).sum(0)
    totals = np.where(is_coarsened, np.sign(products) * (supports + shifts), products)
    is_released = (supports > 0) & (is_coarsened | ~is_small.any(0))
    is_released[0] = supports[0] > 0
    tolerances = is_coarsened * min_patients / 2
    np.fill_diagonal(is_released, ~is_indicator)  # an indicator is its own square
    return np.where(is_released, totals, np.nan), tolerances


def _get_features(summaries: Array, vocabulary: Vocabulary) -> Array:
    """Return the feature of each indicator and of each first score, and -1 for the other summaries."""
    statistics, indices = summaries.T
    conditions = [np.isin(statistics, INDICATORS), statistics == Statistic.FIRST_SCORE]
    features: Array = np.select(conditions, [vocabulary.token_feature[indices], indices], -1)
    return features


def _find_baseline_covariates(summaries: Array, vocabulary: Vocabulary) -> Array:
    """Return a mask of the static values, the first measurements, and the event types that precede the follow-up."""
    spec, statistics, features = vocabulary.record_spec, summaries[:, 0], _get_features(summaries, vocabulary)
    is_history = statistics == (Statistic.BASELINE_PRESENCE if spec.timeline else Statistic.PRESENCE)
    is_history &= features == vocabulary.event_type_feature
    mask: Array = is_history | np.isin(features, spec.static_features) | (statistics == Statistic.FIRST_SCORE)
    return mask


def _get_relevance(moments: Moments, vocabulary: Vocabulary) -> Array:
    """Return how likely an analysis is to use each summary."""
    is_event_type = _get_features(moments.summaries, vocabulary) == vocabulary.event_type_feature
    relevance = np.where(is_event_type | _find_baseline_covariates(moments.summaries, vocabulary), 1, _OTHER_RELEVANCE)
    relevance[moments.outcome_indices] = _OUTCOME_RELEVANCE
    return relevance


def _select_pairs(priorities: Array, max_count: int) -> Array:
    """Return the pairs with the highest priority, shape (pairs, 2), each after the mean and square of its members."""
    candidates = np.argwhere(np.triu(priorities > 0, 1))
    first, second = candidates[np.argsort(-priorities[*candidates.T], kind="stable")[:max_count]].T
    pairs = np.stack([0 * first, first, 0 * first, second, first, first, second, second, first, second], 1).reshape(
        -1, 2
    )
    pairs = pairs[np.sort(np.unique(pairs[:, 0] * len(priorities) + pairs[:, 1], return_index=True)[1])]
    selected: Array = pairs[(pairs[:, 1] > 0) & ~np.isnan(priorities[*pairs.T])].astype(np.int32)
    return selected
