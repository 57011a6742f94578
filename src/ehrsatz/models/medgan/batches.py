"""Batches of real patients: sparse on the CPU, and dense with a static shape on a GPU."""

from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional


class SparseRows(NamedTuple):
    """A (patients, codes) batch, stored in both CSR and CSC order as arguments for `embedding_bag`."""

    by_patient: tuple[Tensor, Tensor, Tensor]  # code indices, patient offsets, values
    by_code: tuple[Tensor, Tensor, Tensor]

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Self:
        def to_bags(compressed: sparse.csr_array | sparse.csc_array) -> tuple[Tensor, Tensor, Tensor]:
            indices, starts = (
                torch.from_numpy(part.astype(np.int64)).to(device) for part in (compressed.indices, compressed.indptr)
            )
            return indices, starts[:-1], torch.from_numpy(compressed.data).to(device, dtype)

        return cls(to_bags(matrix), to_bags(matrix.tocsc()))

    @property
    def size(self) -> int:
        return len(self.by_patient[1])

    def multiply(self, weight: Tensor) -> Tensor:
        """Return `batch @ weight` for `weight` (codes, width)."""
        result: Tensor = _SparseProduct.apply(weight, self)
        return result

    def sum_columns(self, weights: Tensor) -> Tensor:
        return _sum_rows(weights[:, None], self.by_code)[:, 0]

    def dense(self) -> Tensor:
        patients, starts, values = self.by_code
        codes = torch.repeat_interleave(torch.diff(starts, append=starts.new_tensor([len(values)])))
        return values.new_zeros(self.size, len(starts)).index_put_((patients, codes), values)


def _sum_rows(table: Tensor, bags: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    return functional.embedding_bag(bags[0], table.detach(), bags[1], mode="sum", per_sample_weights=bags[2])


class _SparseProduct(torch.autograd.Function):
    """Computes the backward pass as the transposed product, which is much faster than `embedding_bag`'s own."""

    @staticmethod
    def forward(context: torch.autograd.function.FunctionCtx, weight: Tensor, rows: SparseRows) -> Tensor:
        context.by_code = rows.by_code  # type: ignore[attr-defined]
        return _sum_rows(weight, rows.by_patient)

    @staticmethod
    def backward(context: torch.autograd.function.FunctionCtx, grad_output: Tensor) -> tuple[Tensor, None]:
        return _sum_rows(grad_output.contiguous(), context.by_code), None  # type: ignore[attr-defined]


class DenseRows(NamedTuple):
    """The interface of `SparseRows` for a dense (patients, codes) tensor."""

    values: Tensor

    @property
    def size(self) -> int:
        return len(self.values)

    def multiply(self, weight: Tensor) -> Tensor:
        return self.values @ weight

    def sum_columns(self, weights: Tensor) -> Tensor:
        return weights @ self.values

    def dense(self) -> Tensor:
        return self.values


type RealBatch = SparseRows | DenseRows


class DeviceMatrix:
    """A (patients, codes) CSR matrix in device memory, from which batches are gathered without host synchronization."""

    def __init__(self, matrix: sparse.csr_array, device: torch.device) -> None:
        self._code_count = matrix.shape[1]
        self._row_offsets = torch.tensor(matrix.indptr, dtype=torch.int64, device=device)
        # One trailing zero entry pads the rows that are shorter than the longest.
        self._code_indices = torch.tensor(np.append(matrix.indices, 0), dtype=torch.int64, device=device)
        self._values = torch.tensor(np.append(matrix.data, 0), dtype=torch.float32, device=device)
        self._entry_offsets = torch.arange(int(np.diff(matrix.indptr).max()), device=device)

    def gather_rows(self, patient_indices: Tensor) -> DenseRows:
        entries = self._row_offsets[patient_indices, None] + self._entry_offsets
        entries = entries.masked_fill(entries >= self._row_offsets[patient_indices + 1, None], len(self._values) - 1)
        rows = self._values.new_zeros(len(patient_indices), self._code_count)
        return DenseRows(rows.scatter_add_(1, self._code_indices[entries], self._values[entries]))
