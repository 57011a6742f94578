"""The arrays that hold a batch of queries. A query is the prediction of one token."""

from typing import NamedTuple

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import make_struct_dtype
from ehrsatz.models.autoregressive.compiled_vocabulary import (
    CompiledVocabulary,
)

MAX_BIASED_TOKENS = 1024  # per query; the most frequent tokens come first

_QUERY = make_struct_dtype(
    feature=int,
    condition_index=int,  # row of `gain` and `shift`: the feature or, for an event type query, the previous type
    output_offset=int,  # start of the query's values in the flat network output
    tokens_start=int,  # valid tokens are `tokens_start:tokens_stop`; for a numeric feature this restricts only its bins
    tokens_stop=int,
    next_table_start=int,  # first event type of the later tables, or 0; all their types share the second bias term
    terms_start=int,
    terms_stop=int,
    value_count=int,  # number of the patient's earlier values of this feature
    allows_exact_token=bool,  # whether ON_PHASE or COPY is valid
    target_token=int,  # set only in teacher forcing
    target_gap=float,  # exact gap, if `target_token` is a gap
    time=float,
    calendar_time=float,  # in epoch seconds
    profile_index=int,  # of the calendar profile that weights a gap
    time_left=float,
    last_bin_fraction=float,  # fraction of the last valid bin that is within the time limit
    last_score=np.float32,
    moving_average=np.float32,
    mean=np.float32,
    min_score=np.float32,  # of the earlier values
    max_score=np.float32,
    inverse_volatility=np.float32,  # 1 / mean absolute change of the earlier values; 0 if there are none
)
_BIAS_TERM = make_struct_dtype(
    **dict.fromkeys(("token", "bias_index", "gate_index"), np.int32),
    group=np.int32,  # a token group whose pair logit the term also adds, or NONE
    weight=np.float32,
)


class QueryBatch(NamedTuple):
    queries: Array
    inputs: Array  # (queries, input size): the embedding sums, then the scalar features
    bias_terms: Array
    term_count: Array  # (1,): used elements of `bias_terms`


def create_query_batch(vocab: CompiledVocabulary, query_count: int, input_size: int) -> QueryBatch:
    max_terms = 3 * min(int(vocab.features["size"].max()), MAX_BIASED_TOKENS) + 3 * len(vocab.counted_types) + 2
    max_terms += len(vocab.triggers) * int(vocab.features["size"][vocab.gap_feature])
    return QueryBatch(
        np.zeros(query_count, _QUERY),
        np.zeros((query_count, input_size), np.float32),
        np.empty(query_count * max_terms, _BIAS_TERM),
        np.zeros(1, np.int64),
    )
