"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of each matrix's gradient covariance.

The embedding sums are strongly correlated, and plain Adam spends most of its steps on their common component.
"""

from typing import Any

import torch
from torch import Tensor

from ehrsatz.training.layers import should_use_bfloat16
from ehrsatz.training.optimizers import Optimizer

_MAX_ROTATED_SIZE = 1024  # a longer axis is not rotated
_BASIS_INTERVAL, _COVARIANCE_INTERVAL = 40, 2  # steps between basis updates, and between covariance updates


class Soap(Optimizer):
    """An optimizer for 2-D parameters. A parameter group's `axes` lists the axes to rotate."""

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(groups, lr=lr, betas=betas, weight_decay=weight_decay, axes=(0, 1))

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state, gradient = self.state[weight], weight.grad
                axes = [axis for axis in group["axes"] if weight.shape[axis] <= _MAX_ROTATED_SIZE]
                if not state:
                    state |= {
                        "step": torch.zeros(()),
                        "mean": torch.zeros_like(weight),
                        "square": torch.zeros_like(weight),
                    }
                    for axis in axes:
                        state[f"basis{axis}"] = torch.eye(weight.shape[axis], device=weight.device)
                        state[f"spread{axis}"] = torch.zeros_like(state[f"basis{axis}"])
                step_count = int(state["step"].add_(1))
                rotated = _rotate_matrix(gradient, state, axes, inverse=False)
                state["mean"].lerp_(rotated, 1 - beta1)
                state["square"].mul_(beta2).addcmul_(rotated, rotated, value=1 - beta2)
                update = _rotate_matrix(state["mean"] / state["square"].sqrt().add_(1e-9), state, axes, inverse=True)
                step_size = group["lr"] * (1 - beta2**step_count) ** 0.5 / (1 - beta1**step_count)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=step_size)
                if step_count % _COVARIANCE_INTERVAL == 0:
                    for axis in axes:
                        rows = gradient.T if axis else gradient
                        state[f"spread{axis}"].lerp_(_multiply_matrices(rows, rows.T), 0.03)
                if step_count % _BASIS_INTERVAL == 0 or step_count in (4, 12):
                    _update_bases(state, axes)


def _multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    return (a.bfloat16() @ b.bfloat16()).float() if should_use_bfloat16(b.shape[1], a) else a @ b


def _rotate_matrix(matrix: Tensor, state: dict[str, Tensor], axes: list[int], *, inverse: bool) -> Tensor:
    for axis in axes:
        basis = state[f"basis{axis}"].T if inverse else state[f"basis{axis}"]
        matrix = _multiply_matrices(matrix, basis) if axis else _multiply_matrices(basis.T, matrix)
    return matrix


def _update_bases(state: dict[str, Tensor], axes: list[int]) -> None:
    """Run one power iteration per axis, and rotate Adam's moments into the new basis."""
    for axis in axes:
        old_basis = state[f"basis{axis}"]
        product = state[f"spread{axis}"] @ old_basis
        order = (old_basis * product).sum(0).argsort(descending=True, stable=True)
        new_basis = torch.linalg.qr(
            (product + 1e-4 * product.abs().max().clamp(min=1e-20) * old_basis)[:, order]
        ).Q.contiguous()
        rotation = old_basis.T @ new_basis
        state["mean"] = state["mean"] @ rotation if axis else rotation.T @ state["mean"]
        state["square"] = state["square"] @ rotation**2 if axis else (rotation**2).T @ state["square"]
        state[f"basis{axis}"] = new_basis
