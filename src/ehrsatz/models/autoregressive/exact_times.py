"""Sampling an exact time within the bin that the network chose."""

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.arrays.calendar import CalendarProfile
from ehrsatz.arrays.token_sequences import END, FIRST_BIN, ON_PHASE, TO_LIMIT, TO_ZERO, Vocabulary
from ehrsatz.models.autoregressive.calendar_weights import redraw_candidates
from ehrsatz.models.autoregressive.compiled_vocabulary import CompiledVocabulary
from ehrsatz.models.autoregressive.event_time_logits import sample_exact_gaps
from ehrsatz.models.autoregressive.logit_workspace import Biases
from ehrsatz.models.autoregressive.state import State

_GAP_CANDIDATE_COUNT = 8  # exact gaps drawn per bin; one is selected by its event time weight


def sample_exact_values(
    vocabulary: Vocabulary,
    compiled_vocab: CompiledVocabulary,
    biases: Biases,
    state: State,
    active_indices: Array,
    feature: Array,
    token: Array,
    rng: np.random.Generator,
) -> Array:
    """Sample an exact value within the bin for the origin, end of follow-up and each gap, as the state needs times.

    Return shape (active patients,), with NaN for other features. ON_PHASE in `token` is replaced in place.
    """
    value = np.full(len(active_indices), np.nan)
    for time_feature in (
        vocabulary.record_spec.origin_feature,
        vocabulary.record_spec.end_feature,
        vocabulary.start_feature,
        vocabulary.gap_feature,
    ):
        if time_feature is None or (bins := vocabulary.bins[time_feature]) is None:
            continue
        rows = np.flatnonzero((feature == time_feature) & (token != END))
        if len(rows):
            time = state.patients["time"][active_indices[rows]]
            time_limit = state.patients["time_limit"][active_indices[rows]]
            row_tokens = token[rows]
            is_step = time_feature > vocabulary.event_type_feature
            profiles = _list_profiles(vocabulary, time_feature)
            has_windows = time_feature == vocabulary.gap_feature and len(compiled_vocab.triggers)
            candidate_count = (
                2 * _GAP_CANDIDATE_COUNT if profiles or has_windows else _GAP_CANDIDATE_COUNT if is_step else 1
            )
            time_left = time_limit - time
            candidates = bins.sample_values(
                np.maximum(row_tokens - FIRST_BIN, 0).repeat(candidate_count), rng, time_left.repeat(candidate_count)
            ).reshape(-1, candidate_count)
            weights = np.ones(candidates.shape)
            if profiles:
                patients = state.patients[active_indices[rows]]
                indices = np.zeros(len(rows), int)
                if time_feature == vocabulary.gap_feature:
                    indices = compiled_vocab.event_types["profile_index"][patients["event_type"]]
                weights = redraw_candidates(
                    profiles, indices, patients["origin"] + time, candidates, bins, time_left, rng
                )
            if has_windows:
                weights *= _compute_window_weights(
                    compiled_vocab, state.trigger_times[active_indices[rows]], time, candidates
                )
            sampled, uniform_samples = candidates[:, 0].copy(), rng.random(candidates.shape)
            sample_exact_gaps(
                compiled_vocab, biases.event_time, time, time_left, candidates, weights, uniform_samples, sampled
            )
            sampled += time
            if (is_on_phase := row_tokens == ON_PHASE).any():  # the state stores a gap as its bin
                sampled[is_on_phase] = state.patients["next_phase_time"][active_indices[rows[is_on_phase]]]
                token[rows[is_on_phase]] = FIRST_BIN + bins.find_bins((sampled - time)[is_on_phase])
            value[rows] = np.where(
                row_tokens == TO_ZERO, 0, np.where(row_tokens == TO_LIMIT, time_limit, sampled.round(9))
            )
    return value


def _compute_window_weights(vocab: CompiledVocabulary, trigger_times: Array, times: Array, gaps: Array) -> Array:
    """Return the relative rate of steps at each of `gaps` (rows, candidates): higher where an effect is pending."""
    elapsed, weights = times[:, None] - trigger_times["cause"], np.ones(gaps.shape)
    is_pending = (trigger_times["effect"] <= trigger_times["cause"]) & (elapsed < vocab.triggers["max_lag"])
    rows, indices = np.nonzero(is_pending)
    triggers, lags = vocab.triggers[indices, None], elapsed[rows, indices, None] + gaps[rows]
    is_inside = (lags > triggers["min_lag"] - vocab.min_gap / 2) & (lags < triggers["max_lag"] + vocab.min_gap / 2)
    np.add.at(weights, rows, is_inside * triggers["rate_ratio"])
    return weights


def _list_profiles(vocabulary: Vocabulary, time_feature: int) -> list[CalendarProfile]:
    """Return the calendar profiles that apply to the values of `time_feature`, or none if it has no pattern."""
    spec = vocabulary.record_spec
    if not spec.calendar or time_feature == spec.end_feature:
        return []
    profiles = [spec.calendar.origins] if time_feature == spec.origin_feature else spec.calendar.step_profiles
    return profiles if profiles[0].times or profiles[0].weekdays or profiles[0].months else []
