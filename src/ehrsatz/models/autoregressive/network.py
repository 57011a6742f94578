"""The parameters, and the dense layers that map a `QueryBatch` to an output vector per query."""

from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compute_offsets, concatenate_ranges
from ehrsatz.models.autoregressive.compiled_vocabulary import NUMERIC_HEAD, CompiledVocabulary
from ehrsatz.models.autoregressive.event_time_logits import count_event_time_biases
from ehrsatz.models.autoregressive.numeric_logits import NUMERIC_OUTPUT_COUNT
from ehrsatz.models.autoregressive.query_batch import QueryBatch, create_query_batch
from ehrsatz.models.autoregressive.query_features import count_conditions, count_scalars
from ehrsatz.models.autoregressive.state import get_embedding_scales
from ehrsatz.training.layers import should_use_bfloat16

_MASK_OFFSET_COUNT = 2**18  # possible start offsets of a dropout mask
_ROW_BLOCK = 32  # in bfloat16, PyTorch compiles a kernel per shape, so row counts are padded to a multiple of this


class NetworkConfig(BaseModel):
    embedding_size: int
    hidden_size: int
    dropout: float
    has_waiting_times: bool = False  # a model of format 1 has no weights for them


class HeadPartition(NamedTuple):
    """An ordering of queries in which those of each output head are contiguous."""

    rows: Array  # (queries,): each query's row in the `QueryBatch`
    sizes: list[int]  # padded row count of each head, then the count of trailing padding rows
    use_bfloat16: bool


class Network(nn.Module):
    """The model's parameters. Numba kernels read the embedding and biases, so only `dense` can leave the CPU."""

    def __init__(self, vocab: CompiledVocabulary, pair_count: int, config: NetworkConfig) -> None:
        super().__init__()
        self.vocab, self.config, self.sums_size = (
            vocab,
            config,
            (int(vocab.sum_indices.max()) + 1) * config.embedding_size,
        )
        scales = torch.from_numpy(get_embedding_scales(vocab))
        self.embedding = nn.Parameter(scales[:, None] * torch.randn(len(scales), config.embedding_size))
        self.token_bias = nn.Parameter(torch.zeros(len(vocab.tokens)))
        self.history_bias = nn.Parameter(torch.zeros(vocab.history_bias_count))
        self.pair_bias = nn.Parameter(torch.zeros(pair_count))
        self.event_time_bias = nn.Parameter(torch.zeros(count_event_time_biases(vocab)))
        self.feature_heads = np.ascontiguousarray(vocab.features["head"])
        self.head_widths = np.zeros(self.feature_heads.max() + 1, int)
        np.maximum.at(
            self.head_widths,
            self.feature_heads,
            -(-(vocab.bucket_count + vocab.features["head_offset"] + vocab.features["size"]) // 16) * 16,
        )
        self.head_widths[NUMERIC_HEAD] = NUMERIC_OUTPUT_COUNT
        self.dense = _Dense(
            self.sums_size + count_scalars(vocab), count_conditions(vocab), self.head_widths.tolist(), config
        )

    def get_biases(self) -> list[Tensor]:
        """Return the tensors in the order of `Biases`. The last is the cumulative sum of the event time weights."""
        cumulative = functional.pad((3 * self.event_time_bias).clamp(-4, 4).double().exp().cumsum(0), (1, 0))
        return [self.token_bias, self.history_bias, self.pair_bias, cumulative]

    def partition_by_head(self, features: Array) -> tuple[QueryBatch, HeadPartition]:
        """Return an empty query batch for `features`, shape (queries,), and its partition by output head."""
        heads, weight = self.feature_heads[features], self.dense.entry.weight
        counts = np.bincount(heads, minlength=len(self.head_widths))
        use_bfloat16 = should_use_bfloat16(len(features), weight)
        sizes = -(-counts // _ROW_BLOCK) * _ROW_BLOCK if use_bfloat16 else counts
        total = int(sizes.sum())
        padding = -total % (2 * _ROW_BLOCK) if use_bfloat16 else 0
        rows = np.empty(len(features), np.int64)
        rows[np.argsort(heads, kind="stable")] = concatenate_ranges(compute_offsets(sizes)[:-1], counts)
        query_batch = create_query_batch(self.vocab, total + padding, self.dense.entry.in_features)
        query_batch.queries["output_offset"][:total] = compute_offsets(np.repeat(self.head_widths, sizes))[:-1]
        return query_batch, HeadPartition(rows, [*sizes.tolist(), padding], use_bfloat16)

    def get_inputs(self, query_batch: QueryBatch, partition: HeadPartition) -> Tensor:
        dtype = torch.bfloat16 if partition.use_bfloat16 else torch.float32
        return torch.from_numpy(query_batch.inputs).to(self.dense.entry.weight.device, dtype)

    def forward(
        self, inputs: Tensor, query_batch: QueryBatch, partition: HeadPartition, dropout_offset: float | None = None
    ) -> Tensor:
        """Map `inputs` (rows, input size) to the concatenated outputs of all rows, as a 1-D float32 CPU tensor.

        A `dropout_offset` in [0, 1) enables dropout and selects its mask.
        """
        condition_indices = torch.from_numpy(query_batch.queries["condition_index"].copy()).to(inputs.device)
        output: Tensor = self.dense(inputs, condition_indices, partition.sizes, dropout_offset)
        return output.to("cpu", torch.float32)


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight.to(input.dtype), self.bias.to(input.dtype))


class _Dense(nn.Module):
    def __init__(self, input_size: int, condition_count: int, widths: list[int], config: NetworkConfig) -> None:
        super().__init__()
        self.entry = _Linear(input_size, config.hidden_size)
        self.gain, self.shift = (nn.Parameter(torch.randn(condition_count, config.hidden_size)) for _ in range(2))
        self.up, self.down = (
            _Linear(config.hidden_size, config.hidden_size),
            _Linear(config.hidden_size, config.hidden_size),
        )
        self.heads = nn.ModuleList(_Linear(config.hidden_size, width) for width in widths)
        with torch.no_grad():
            for parameter in self.heads.parameters():
                parameter.mul_(0.1)
        self.dropouts = _Dropout(config.dropout / 2), _Dropout(config.dropout)

    def forward(
        self, inputs: Tensor, condition_indices: Tensor, sizes: list[int], dropout_offset: float | None
    ) -> Tensor:
        gain, shift = (
            _GatherRows.apply(table, condition_indices, inputs.dtype) for table in (1 + self.gain, self.shift)
        )
        hidden = functional.silu(torch.addcmul(shift, self.entry(self.dropouts[0](inputs, dropout_offset)), gain))
        inner = functional.silu(self.up(functional.layer_norm(hidden, hidden.shape[1:])))
        hidden = hidden + self.down(self.dropouts[1](inner, dropout_offset))
        head_inputs = zip(self.heads, torch.split(hidden, sizes), strict=False)
        return torch.cat([head(head_input).flatten() for head, head_input in head_inputs if len(head_input)])


class _GatherRows(torch.autograd.Function):
    """Row lookup with a cast to `dtype`. Gradients accumulate in the table's own precision."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.rows, ctx.table = rows, table
        return table.to(dtype).index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.zeros_like(ctx.table).index_add_(0, ctx.rows, gradient.float()), None, None


class _Dropout:
    """Dropout with a mask sliced from a precomputed buffer: sampling a new mask costs more than the previous layer."""

    def __init__(self, rate: float) -> None:
        self.rate, self.mask_buffer = rate, torch.zeros(0)

    def __call__(self, values: Tensor, dropout_offset: float | None) -> Tensor:
        if dropout_offset is None or not self.rate:
            return values
        mask_buffer, size = self.mask_buffer, values.numel()
        is_incompatible = (mask_buffer.dtype, mask_buffer.device) != (values.dtype, values.device)
        if len(mask_buffer) < size + _MASK_OFFSET_COUNT or is_incompatible:
            keep_mask = np.random.default_rng(0).random(2 * size + _MASK_OFFSET_COUNT, np.float32) >= self.rate
            self.mask_buffer = mask_buffer = (torch.from_numpy(keep_mask) / (1 - self.rate)).to(values)
        return values * mask_buffer[int(dropout_offset * _MASK_OFFSET_COUNT) :][:size].view_as(values)
