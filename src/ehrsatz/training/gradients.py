"""Backpropagation from gradients that were computed outside PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def backpropagate(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], grad_outputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Return `torch.autograd.grad(outputs, inputs, grad_outputs, allow_unused=True)`.

    That call imports SymPy to compare shapes, which takes 0.4 s. Backpropagation from a scalar does not.
    """
    loss = _SuppliedGradients.apply(grad_outputs, *outputs)
    return torch.autograd.grad(loss, inputs, allow_unused=True)


class _SuppliedGradients(torch.autograd.Function):
    """A scalar whose gradients with respect to `outputs` are `grad_outputs`."""

    @staticmethod
    def forward(context: Any, grad_outputs: Sequence[Tensor], *outputs: Tensor) -> Tensor:
        context.grad_outputs = grad_outputs
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, *grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.grad_outputs
