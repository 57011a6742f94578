"""Teacher forcing: build a training batch by running real token sequences through the patient state.

A long sequence is trained one window at a time, so that memory is proportional to the batch size. Tokens before a
window affect the network only through the state.
"""

import math

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compiled_kernel, compute_offsets, concatenate_ranges, to_int64
from ehrsatz.arrays.records import COPIED
from ehrsatz.arrays.token_sequences import COPY, ON_PHASE, TokenSequences
from ehrsatz.models.autoregressive.compiled_vocabulary import CompiledVocabulary
from ehrsatz.models.autoregressive.network import HeadPartition, Network
from ehrsatz.models.autoregressive.query_batch import QueryBatch
from ehrsatz.models.autoregressive.query_features import compute_features
from ehrsatz.models.autoregressive.state import State, create_state, observe_token, reset_state
from ehrsatz.models.autoregressive.tape import END_OF_WINDOW, READ, Tape, append_marker, create_tape

WindowBatch = tuple[TokenSequences, Array]  # a shard and its window bounds, shape (windows, 3)
SEQUENCE_START, WINDOW_START, WINDOW_STOP = range(3)  # columns of the window bounds, as token indices in the shard


def split_into_windows(shard: TokenSequences, window_size: int) -> Array:
    """Split each sequence into windows of about `window_size` tokens, and return their bounds, shape (windows, 3).

    The state is recomputed from the sequence start for each window, so a very long sequence gets longer windows.
    """
    lengths = np.diff(shard.patient_offsets)
    window_counts = np.ceil(np.minimum(lengths / window_size, 1 + np.sqrt(lengths / window_size) * 2)).astype(np.int64)
    start, length, count = np.repeat([shard.patient_offsets[:-1], lengths, window_counts], window_counts, 1)
    index = concatenate_ranges(0 * window_counts, window_counts)
    return np.column_stack([start, start + length * index // count, start + length * (index + 1) // count])


def get_prefix_windows(shard: TokenSequences, prefix_size: int) -> Array:
    """Return a window on each sequence's first `prefix_size` tokens, if the mean sequence is much longer.

    Every sequence gets one; otherwise long sequences would be overrepresented.
    """
    starts, stops = shard.patient_offsets[:-1], shard.patient_offsets[1:]
    window_bounds = np.column_stack([starts, starts, np.minimum(starts + prefix_size, stops)])
    return window_bounds if len(shard.feature) > 4 * prefix_size * len(shard) else window_bounds[:0]


def split_into_batches(shard: TokenSequences, window_bounds: Array, batch_size: float) -> list[WindowBatch]:
    """Group windows into batches of about `batch_size` tokens. The batch count is independent of window order."""
    token_offsets = compute_offsets(window_bounds[:, WINDOW_STOP] - window_bounds[:, WINDOW_START])
    batch_count = min(len(window_bounds), math.ceil(token_offsets[-1] / batch_size))
    min_indices = np.arange(1, batch_count)
    split_indices = (
        np.searchsorted(token_offsets[:-1], np.linspace(0, token_offsets[-1], batch_count + 1)[1:-1]) - min_indices
    )
    # Keep every batch non-empty.
    split_indices = np.maximum.accumulate(split_indices).clip(0, len(window_bounds) - batch_count) + min_indices
    return [(shard, batch_bounds) for batch_bounds in np.split(window_bounds, split_indices) if batch_count]


def build_training_batch(network: Network, batch: WindowBatch) -> tuple[QueryBatch, HeadPartition, Tape]:
    """Return the queries with their target tokens, their head partition, and the tape for their embedding sums."""
    vocab, (shard, window_bounds) = network.vocab, batch
    sequence_starts, starts, stops = window_bounds.T
    target_indices = concatenate_ranges(starts, stops - starts)
    query_batch, partition = network.partition_by_head(shard.feature[target_indices])
    state = create_state(vocab, 1, min(len(vocab.tokens), int((stops - sequence_starts).max())))
    tape = create_tape(int((stops - sequence_starts + 1).sum()))
    _run_teacher_forcing(vocab, state, shard.token, shard.value, window_bounds, partition.rows, query_batch, tape)
    return query_batch, partition, tape


@compiled_kernel
def _run_teacher_forcing(
    vocab: CompiledVocabulary,
    state: State,
    tokens: Array,
    values: Array,
    window_bounds: Array,
    rows: Array,
    query_batch: QueryBatch,
    tape: Tape,
) -> None:
    query_count, batch_index = 0, len(state.patients) - 1
    for window in range(len(window_bounds)):
        reset_state(vocab, state, batch_index, tape)
        for index in range(window_bounds[window, SEQUENCE_START], window_bounds[window, WINDOW_STOP]):
            if index >= window_bounds[window, WINDOW_START]:
                compute_features(vocab, state, batch_index, query_batch, rows[query_count])
                append_marker(tape, READ, rows[query_count])
                query, query_count = query_batch.queries[rows[query_count]], query_count + 1
                if tokens[index] >= query.tokens_stop:  # real data can exceed a rounded time limit
                    query.tokens_stop, query.last_bin_fraction = tokens[index] + 1, 1.0
                query.target_token, query.target_gap = tokens[index], values[index] - query.time
                if query.allows_exact_token and query.feature == vocab.gap_feature:
                    if abs(values[index] - state.patients[batch_index].next_phase_time) < vocab.min_gap / 2:
                        query.target_token = ON_PHASE
                elif query.allows_exact_token and values[index] == COPIED:
                    query.target_token = COPY
            observe_token(vocab, state, batch_index, to_int64(tokens[index]), values[index], tape)
        append_marker(tape, END_OF_WINDOW, 0)
