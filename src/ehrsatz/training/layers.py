"""Linear layers that multiply in bfloat16, which is several times faster on CPUs that support it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_ROW_BLOCK = 64  # oneDNN compiles a kernel for each distinct shape, so row counts are padded to a multiple of this
MIN_BFLOAT16_MULTIPLICATIONS = 2**22


@cache
def _has_bfloat16() -> bool:
    capabilities: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def _to_padded_bfloat16(rows: Tensor) -> Tensor:
    block_size = _ROW_BLOCK * (1 if len(rows) < 1024 else 4)
    padded = rows.new_empty(-(-len(rows) // block_size) * block_size, rows.shape[1], dtype=torch.bfloat16)
    padded[: len(rows)], padded[len(rows) :] = rows, 0
    return padded


class _BFloat16Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.operands = rows_bf16, weight_bf16 = _to_padded_bfloat16(rows), weight.bfloat16()
        result = (rows_bf16 @ weight_bf16.T)[: len(rows)].float()
        return result if bias is None else result.add_(bias)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needs_grad = context.operands, context.needs_input_grad
        grad_bf16 = _to_padded_bfloat16(grad_output)
        # A transposed `weight` gets a gradient with the same strides, which saves a copy.
        grad_weight = needs_grad[1] and (grad_bf16.T @ rows if weight.is_contiguous() else (rows.T @ grad_bf16).T,)
        return (
            (grad_bf16 @ weight)[: len(grad_output)].float() if needs_grad[0] else None,
            grad_weight[0].float() if grad_weight else None,
            grad_output.sum(0) if needs_grad[2] else None,
        )


def apply_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ weight.T + bias`, multiplied in bfloat16 if `should_use_bfloat16`."""
    if not should_use_bfloat16(rows.shape[:-1].numel(), weight):
        return nn.functional.linear(rows, weight, bias)
    result: Tensor = _BFloat16Linear.apply(rows.flatten(0, -2), weight, bias)
    return result if rows.dim() == 2 else result.unflatten(0, rows.shape[:-1])  # type: ignore[no-untyped-call]


def should_use_bfloat16(row_count: int, weight: Tensor) -> bool:
    """Return whether the CPU supports bfloat16 and the product is large enough to outweigh the cost of casting."""
    is_large = row_count * weight.numel() >= MIN_BFLOAT16_MULTIPLICATIONS
    return is_large and weight.is_cpu and weight.dtype == torch.float32 and _has_bfloat16()


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)
