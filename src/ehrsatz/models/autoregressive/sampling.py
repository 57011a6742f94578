"""Batched sampling, one token per patient per iteration. An iteration's cost is independent of sequence length."""

from typing import NamedTuple

import numpy as np
import torch

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compiled_kernel, compiled_step, compute_offsets, iterate_groups, to_int64
from ehrsatz.arrays.records import COPIED
from ehrsatz.arrays.token_sequences import COPY, END, FIRST_BIN, TokenSequences, Vocabulary
from ehrsatz.arrays.token_statistics import TokenStatistics
from ehrsatz.models.autoregressive.compiled_vocabulary import NONE, CompiledVocabulary
from ehrsatz.models.autoregressive.exact_times import sample_exact_values
from ehrsatz.models.autoregressive.logit_workspace import TOKEN_WEIGHTS, Biases, LogitWorkspace, create_workspace
from ehrsatz.models.autoregressive.network import Network
from ehrsatz.models.autoregressive.pair_logits import add_pair_biases
from ehrsatz.models.autoregressive.query_batch import QueryBatch
from ehrsatz.models.autoregressive.query_features import compute_features
from ehrsatz.models.autoregressive.softmax import compute_token_weights
from ehrsatz.models.autoregressive.state import State, create_state, observe_token, reset_state
from ehrsatz.models.autoregressive.tape import FIRST_OCCURRENCE, Tape, create_tape, run_forward
from ehrsatz.models.autoregressive.token_mask import TokenMask, create_token_mask, is_token_allowed, update_mask

_MAX_STATE_BYTES, _MAX_BATCH_SIZE = 2**29, 1024
_SOBOL_DIMENSIONS = 64  # number of each patient's first tokens that use Sobol samples


class _TapeBuffers(NamedTuple):
    """The tape, the embedding that it reads, and the per-patient arrays that it updates."""

    sums: Array  # (batch, sum count * embedding width)
    pair_logits: Array  # (batch, groups)
    tape: Tape
    embedding: Array


@torch.inference_mode()
def sample_sequences(
    network: Network, vocabulary: Vocabulary, token_statistics: TokenStatistics, count: int, rng: np.random.Generator
) -> TokenSequences:
    compiled_vocab, record_spec = network.vocab, vocabulary.record_spec
    if not (vocabulary.static_features or compiled_vocab.has_untimed_rows or compiled_vocab.has_timeline):
        return TokenSequences(np.zeros(count + 1, int), np.zeros(0, int), np.zeros(0, int), np.zeros(0))
    listed_token_count = int(
        vocabulary.feature_sizes[~vocabulary.is_numeric].sum()
        + vocabulary.feature_sizes[vocabulary.start_feature :].sum()
    )
    max_entries = min(
        listed_token_count, (record_spec.max_rows + 2) * (int(record_spec.get_row_widths().max(initial=0)) + 2)
    )
    patient_bytes = 16 * compiled_vocab.group_count + 64 * len(compiled_vocab.features) + 40 * max_entries
    batch_size = min(count, _MAX_BATCH_SIZE, max(64, _MAX_STATE_BYTES // patient_bytes))
    state = create_state(compiled_vocab, batch_size, max_entries)
    mask = create_token_mask(vocabulary, token_statistics, batch_size)
    workspace = create_workspace(compiled_vocab, token_statistics)
    biases = Biases(*(tensor.numpy() for tensor in network.get_biases()))
    sums, pair_logits = (
        np.zeros((batch_size, width), np.float32) for width in (network.sums_size, compiled_vocab.group_count)
    )
    buffers = _TapeBuffers(sums, pair_logits, create_tape(1), network.embedding.numpy())
    next_features = state.patients["feature"]
    # Each patient's Sobol samples are uniform and independent, but across patients they cover the unit cube more evenly
    # than pseudorandom samples. That reduces the cohort's sampling error.
    engine = torch.quasirandom.SobolEngine(_SOBOL_DIMENSIONS, True, int(rng.integers(2**62)))  # type: ignore[no-untyped-call]
    sobol_samples = rng.permutation(engine.draw(count, dtype=torch.float64).numpy())

    patient_ids, positions, started_count = np.zeros(batch_size, np.int32), np.zeros(batch_size, int), 0
    next_features[:], has_source = NONE, compiled_vocab.features["source"] != NONE
    outputs: list[tuple[Array, ...]] = []
    while True:
        if started_count < count and len(
            free_indices := np.flatnonzero(next_features == NONE)[: count - started_count]
        ):
            patient_ids[free_indices] = np.arange(started_count, started_count + len(free_indices))
            positions[free_indices] = 0
            started_count = started_count + len(free_indices)
            mask.scope_ids[free_indices] += 1
            if record_spec.enforce_counts:
                mask.count_quantiles[free_indices] = rng.random(len(free_indices))
            pair_logits[free_indices] = 0
            _reset_batch(compiled_vocab, state, free_indices, buffers)
        if not len(active_indices := np.flatnonzero(next_features != NONE)):
            break
        feature, active_positions = next_features[active_indices], positions[active_indices]
        query_batch, partition = network.partition_by_head(feature)
        _compute_batch_features(compiled_vocab, state, active_indices, partition.rows, query_batch, sums)
        output = network(network.get_inputs(query_batch, partition), query_batch, partition).numpy()
        uniform_samples = np.where(
            active_positions < _SOBOL_DIMENSIONS,
            sobol_samples[patient_ids[active_indices], active_positions % _SOBOL_DIMENSIONS],
            rng.random(len(active_indices)),
        )
        token = np.empty(len(active_indices), np.int32)
        _sample_tokens(
            compiled_vocab,
            state,
            mask,
            workspace,
            biases,
            active_indices,
            partition.rows,
            query_batch,
            pair_logits,
            output,
            uniform_samples,
            token,
        )
        value = sample_exact_values(vocabulary, compiled_vocab, biases, state, active_indices, feature, token, rng)
        _resolve_copy_tokens(vocabulary, state, active_indices, has_source, feature, token, value)
        outputs.append((patient_ids[active_indices], feature.astype(np.int32), token, value))
        _observe_batch(compiled_vocab, state, mask, workspace, biases, active_indices, token, value, buffers)
        positions += 1
    patient_indices, feature, token, value = map(np.concatenate, zip(*outputs, strict=True))
    order = np.argsort(patient_indices, kind="stable")
    return TokenSequences(
        compute_offsets(np.bincount(patient_indices, minlength=count)), feature[order], token[order], value[order]
    )


def _resolve_copy_tokens(
    vocabulary: Vocabulary,
    state: State,
    active_indices: Array,
    has_source: Array,
    feature: Array,
    token: Array,
    value: Array,
) -> None:
    """Replace each COPY in `token`, in place, with the target feature's bin nearest to the source value."""
    for target, rows in (
        iterate_groups(np.where(has_source[feature] & (token == COPY), feature, NONE)) if has_source.any() else ()
    ):
        source = vocabulary.record_spec.features[target].source_feature or 0
        if (source_bins := vocabulary.bins[source]) and (target_bins := vocabulary.bins[target]):
            midpoints = ((source_bins.lower_bounds + source_bins.upper_bounds) / 2)[
                state.history["last_token"][active_indices[rows], source] - FIRST_BIN
            ]
            token[rows], value[rows] = FIRST_BIN + target_bins.find_bins(midpoints), COPIED


@compiled_kernel
def _reset_batch(vocab: CompiledVocabulary, state: State, batch_indices: Array, buffers: _TapeBuffers) -> None:
    for batch_index in batch_indices:
        buffers.tape.length[0] = 0
        reset_state(vocab, state, batch_index, buffers.tape)
        run_forward(buffers.tape, buffers.embedding, buffers.sums[batch_index], buffers.sums)


@compiled_kernel
def _compute_batch_features(
    vocab: CompiledVocabulary, state: State, active_indices: Array, rows: Array, query_batch: QueryBatch, sums: Array
) -> None:
    for index in range(len(active_indices)):
        compute_features(vocab, state, active_indices[index], query_batch, rows[index])
        patient_sums, row = sums[active_indices[index]], query_batch.inputs[rows[index]]
        for k in range(len(patient_sums)):
            row[k] = patient_sums[k]


@compiled_kernel
def _sample_tokens(
    vocab: CompiledVocabulary,
    state: State,
    mask: TokenMask,
    workspace: LogitWorkspace,
    biases: Biases,
    active_indices: Array,
    rows: Array,
    query_batch: QueryBatch,
    pair_logits: Array,
    output: Array,
    uniform_samples: Array,
    sampled_tokens: Array,
) -> None:
    for index in range(len(active_indices)):
        batch_index = active_indices[index]
        query = query_batch.queries[rows[index]]
        uniform_sample = uniform_samples[index]
        token_weights, accepted = workspace.scratch[TOKEN_WEIGHTS, : vocab.features[query.feature].size], NONE
        # Few samples are masked, so the full mask is computed only after a rejection. The last attempt is not strict: a
        # patient whose tokens are all masked must still continue.
        for attempt in range(3):
            total = compute_token_weights(
                vocab,
                workspace,
                biases,
                query,
                query_batch.bias_terms,
                pair_logits[batch_index],
                output[query.output_offset :],
            )
            if attempt:
                total = 0.0
                for token in range(len(token_weights)):
                    token_weights[token] *= is_token_allowed(vocab, state, mask, batch_index, token, attempt == 1)
                    total += token_weights[token]
            if total > 0:
                token, uniform_sample = _invert_cdf(token_weights, uniform_sample * total)
                if attempt or is_token_allowed(vocab, state, mask, batch_index, token, attempt == 0):
                    accepted = token
                    break
        fallback = (
            vocab.stop_token if query.feature == vocab.event_type_feature else min(FIRST_BIN, len(token_weights) - 1)
        )
        sampled_tokens[index] = (
            accepted if accepted != NONE else END if query.feature > vocab.event_type_feature else fallback
        )


@compiled_step
def _invert_cdf(token_weights: Array, remaining: float) -> tuple[int, float]:
    """Return the token at which the cumulative weight reaches `remaining`, and the fractional position within it.

    That position is a new uniform sample.
    """
    last_nonzero = 0
    for token in range(len(token_weights)):
        if remaining < token_weights[token]:
            return token, remaining / token_weights[token]
        remaining, last_nonzero = remaining - token_weights[token], token if token_weights[token] else last_nonzero
    return last_nonzero, 0.5


@compiled_kernel
def _observe_batch(
    vocab: CompiledVocabulary,
    state: State,
    mask: TokenMask,
    workspace: LogitWorkspace,
    biases: Biases,
    active_indices: Array,
    tokens: Array,
    values: Array,
    buffers: _TapeBuffers,
) -> None:
    tape = buffers.tape
    for index in range(len(active_indices)):
        batch_index, token = active_indices[index], to_int64(tokens[index])
        update_mask(vocab, state, mask, batch_index, token)
        tape.length[0] = 0
        observe_token(vocab, state, batch_index, token, values[index], tape)
        # The tape has no READ marker, so the `inputs` argument is unused.
        run_forward(tape, buffers.embedding, buffers.sums[batch_index], buffers.sums)
        for instruction_index in range(tape.length[0]):
            instruction = tape.instructions[instruction_index]
            if instruction.target == FIRST_OCCURRENCE:
                add_pair_biases(
                    workspace.pairs, biases.pair, to_int64(instruction.source), buffers.pair_logits[batch_index]
                )
