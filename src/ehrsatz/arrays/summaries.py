"""One number per patient for each variable that an analysis is likely to use, computed from token sequences."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ehrsatz.arrays.operations import Array, compiled_kernel, compiled_step, make_struct_dtype
from ehrsatz.arrays.token_sequences import END, FIRST_BIN, MISSING, SAME, TokenSequences, Vocabulary

_MAX_SKEWNESS, _MAX_SCORE = 1.0, 4.0
_TIME_LEVEL_COUNT = 200  # over the timeline's range, so that no summary is an exact time


class Statistic(IntEnum):
    """How a patient's tokens are summarized. Saved models store these numbers."""

    CONSTANT = 0
    # Of one token. The first two are indicators, and the others are NaN for a patient without the token.
    PRESENCE = 1
    BASELINE_PRESENCE = 2  # at or before time 0
    ROOT_COUNT = 3  # the square root, so that its second moment is the mean count
    FIRST_TIME = 4
    LAST_TIME = 9
    # Of one numeric feature's scores (see `compute_token_scores`); NaN for a patient without a value.
    FIRST_SCORE = 5
    LAST_SCORE = 6
    MEAN_SCORE = 7
    SCORE_DEVIATION = 10
    SCORE_CHANGE = 11  # the mean absolute change from one value to the next
    # Of one table. Its rows at one time count once in the statistics of times.
    ROOT_ROW_COUNT = 8
    TIME_COUNT = 12
    MIN_TIME = 13
    MAX_TIME = 14
    MEAN_TIME = 15
    TIME_DEVIATION = 16


INDICATORS = (Statistic.PRESENCE, Statistic.BASELINE_PRESENCE)
TIME_STATISTICS = (
    Statistic.TIME_COUNT,
    Statistic.MIN_TIME,
    Statistic.MAX_TIME,
    Statistic.MEAN_TIME,
    Statistic.TIME_DEVIATION,
)

# A series is the times of a token, the scores of a feature or the times of a table. A reduction makes it one number.
_TOKEN, _FEATURE, _TABLE = range(3)
_ONE, _ANY, _ANY_AT_BASELINE, _ROOT_COUNT, _ROOT_COUNT_OR_ZERO, _VALUE_COUNT = range(6)
_FIRST, _LAST, _MEAN, _MIN, _MAX, _DEVIATION, _CHANGE = range(6, 13)
_DEFINITIONS = {
    Statistic.CONSTANT: (_TOKEN, _ONE),
    Statistic.PRESENCE: (_TOKEN, _ANY),
    Statistic.BASELINE_PRESENCE: (_TOKEN, _ANY_AT_BASELINE),
    Statistic.ROOT_COUNT: (_TOKEN, _ROOT_COUNT),
    Statistic.FIRST_TIME: (_TOKEN, _FIRST),
    Statistic.LAST_TIME: (_TOKEN, _LAST),
    Statistic.FIRST_SCORE: (_FEATURE, _FIRST),
    Statistic.LAST_SCORE: (_FEATURE, _LAST),
    Statistic.MEAN_SCORE: (_FEATURE, _MEAN),
    Statistic.SCORE_DEVIATION: (_FEATURE, _DEVIATION),
    Statistic.SCORE_CHANGE: (_FEATURE, _CHANGE),
    Statistic.ROOT_ROW_COUNT: (_TABLE, _ROOT_COUNT_OR_ZERO),
    Statistic.TIME_COUNT: (_TABLE, _VALUE_COUNT),
    Statistic.MIN_TIME: (_TABLE, _MIN),
    Statistic.MAX_TIME: (_TABLE, _MAX),
    Statistic.MEAN_TIME: (_TABLE, _MEAN),
    Statistic.TIME_DEVIATION: (_TABLE, _DEVIATION),
}
_SERIES = make_struct_dtype(
    **dict.fromkeys(("count", "value_count", "last_step"), int),
    **dict.fromkeys(("first", "last", "total", "squares", "lowest", "highest", "variation"), float),
)


class _Plan(NamedTuple):
    series_indices: Array  # (3, keys): the series of each token, feature and table, or a last, unused one
    summary_series: Array  # (summaries,)
    reductions: Array  # (summaries,)
    token_offsets: Array
    is_numeric: Array  # (features,)
    scores: Array  # (tokens,)
    type_tables: Array  # (event types + 1,)
    event_type_feature: int
    min_time: float
    max_time: float
    time_range: float


def compute_summaries(sequences: TokenSequences, vocabulary: Vocabulary, summaries: Array) -> Array:
    """Return the value of each summary, shape (summaries, patients).

    Args:
        summaries: Shape (summaries, 2): a `Statistic`, and the index of its token, feature or table.
    """
    sources, reductions = np.array([_DEFINITIONS[statistic] for statistic in summaries[:, 0]]).reshape(-1, 2).T
    keys, summary_series = np.unique(np.column_stack([sources, summaries[:, 1]]), axis=0, return_inverse=True)
    series_indices = np.full((3, len(vocabulary.token_feature) + 1), len(keys))
    series_indices[*keys.T] = np.arange(len(keys))
    timeline, event_types = vocabulary.record_spec.timeline, vocabulary.record_spec.event_types
    min_time = float(timeline.start.lower_bounds[0]) if timeline else 0.0
    max_time = float(timeline.to_ticks(np.array(timeline.max_time))) if timeline else 0.0
    plan = _Plan(
        series_indices,
        summary_series,
        reductions.copy(),
        vocabulary.token_offsets,
        vocabulary.is_numeric,
        compute_token_scores(vocabulary),
        np.array([*(event_type.table_index for event_type in event_types), -1]),
        vocabulary.event_type_feature,
        min_time,
        max_time,
        max(max_time - min_time, timeline.gap.step) if timeline else 1.0,
    )
    result = np.empty((len(sequences), len(summaries)), np.float32)
    scratch = np.zeros(len(keys) + 2, _SERIES), np.zeros(len(vocabulary.feature_sizes), int)
    features, tokens = (array.astype(np.int32, copy=False) for array in (sequences.feature, sequences.token))
    _summarize_patients(plan, sequences.patient_offsets, features, tokens, sequences.value, *scratch, result)
    return np.ascontiguousarray(result.T)


@compiled_kernel
def _summarize_patients(
    plan: _Plan,
    patient_offsets: Array,
    features: Array,
    tokens: Array,
    values: Array,
    series: Array,
    last_tokens: Array,
    result: Array,
) -> None:
    """Fill `result`, shape (patients, summaries). The last element of `series` stays empty."""
    for patient in range(len(result)):
        for index in range(len(series) - 1):
            series[index] = series[-1]
        time, step = np.nan, 0
        for position in range(patient_offsets[patient], patient_offsets[patient + 1]):
            feature, token = features[position], np.int64(tokens[position])
            if feature > plan.event_type_feature:
                fraction = min(max(values[position], plan.min_time), plan.max_time) / plan.time_range
                time = np.nan if token == END else math.ceil(fraction * _TIME_LEVEL_COUNT) / _TIME_LEVEL_COUNT
                step += 1
            elif feature == plan.event_type_feature:
                table = series[plan.series_indices[_TABLE, plan.type_tables[token]]]
                _add_value(table, time if table.last_step != step else np.nan)
                table.last_step = step
            elif plan.is_numeric[feature] and token != MISSING:
                token = last_tokens[feature] = last_tokens[feature] if token == SAME else token
            token_id = plan.token_offsets[feature] + token
            _add_value(series[plan.series_indices[_TOKEN, token_id]], time)
            if plan.is_numeric[feature] and token >= FIRST_BIN:
                _add_value(series[plan.series_indices[_FEATURE, feature]], float(plan.scores[token_id]))
        for index in range(len(plan.reductions)):
            result[patient, index] = _reduce_series(series[plan.summary_series[index]], plan.reductions[index])


@compiled_step
def _add_value(series: Any, value: float) -> None:
    series.count += 1
    if not math.isnan(value):
        if not series.value_count:
            series.first = series.last = series.lowest = series.highest = value
        series.value_count += 1
        series.total += value
        series.squares += value * value
        series.variation += abs(value - series.last)
        series.last, series.lowest, series.highest = value, min(series.lowest, value), max(series.highest, value)


@compiled_step
def _reduce_series(series: Any, reduction: int) -> float:
    count, value_count = series.count, series.value_count
    if reduction < _FIRST:
        root_count, is_at_baseline = math.sqrt(count), value_count > 0 and series.lowest <= 0
        counts = (
            1.0,
            1.0 if count else 0.0,
            1.0 if is_at_baseline else 0.0,
            root_count if count else np.nan,
            root_count,
            float(value_count),
        )
        return counts[reduction]
    if value_count < (1 if reduction < _DEVIATION else 2):
        return np.nan
    mean = series.total / value_count
    deviation = math.sqrt(max(series.squares - mean * series.total, 0.0) / max(value_count - 1, 1))
    change = series.variation / max(value_count - 1, 1)
    return float(
        (series.first, series.last, mean, series.lowest, series.highest, deviation, change)[reduction - _FIRST]
    )


def compute_token_scores(vocabulary: Vocabulary) -> Array:
    """Return each bin token's value as an analyst would use it: standardized, and as a logarithm if it is skewed."""
    scores = np.zeros(len(vocabulary.token_feature), np.float32)
    for feature, bins in enumerate(vocabulary.bins):
        if bins:
            values, weights = _standardize(bins.means, bins.probabilities), bins.probabilities
            if bins.lower_bounds[0] >= 0 and weights @ values**3 > _MAX_SKEWNESS:
                values = _standardize(np.log(bins.means + bins.step * (bins.lower_bounds[0] == 0)), weights)
            scores[vocabulary.token_offsets[feature] + FIRST_BIN :][: len(bins)] = values.clip(-_MAX_SCORE, _MAX_SCORE)
    return scores


def _standardize(values: Array, weights: Array) -> Array:
    deviations: Array = values - weights @ values
    return deviations / (float(weights @ deviations**2) ** 0.5 or 1.0)
