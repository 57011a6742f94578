"""The default model's optimizer base class, and AdamW.

`torch.optim.Optimizer` imports PyTorch's compiler when it is constructed, which takes longer than a small fit's epoch.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class Optimizer(ABC):
    """Parameter groups and per-parameter state, as in `torch.optim.Optimizer`. A group overrides `defaults`."""

    def __init__(self, groups: list[dict[str, Any]], **defaults: Any) -> None:
        self.param_groups = [defaults | group for group in groups]
        self.state: defaultdict[Tensor, dict[str, Tensor]] = defaultdict(dict)
        self._parameters = [parameter for group in groups for parameter in group["params"]]

    @abstractmethod
    def step(self) -> None:
        """Update each parameter that has a gradient."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state, with keys of the form "<parameter index>.<field>"."""
        return {
            f"{index}.{field}": value
            for index, parameter in enumerate(self._parameters)
            for field, value in self.state[parameter].items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.state.clear()
        for key, value in tensors.items():
            index, _, field = key.partition(".")
            parameter = self._parameters[int(index)]
            self.state[parameter][field] = value.to(parameter.device)


class AdamW(Optimizer):
    """The update of `torch.optim.AdamW(fused=True)`."""

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(groups, lr=lr, betas=betas, weight_decay=weight_decay, eps=1e-8)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            states = list(map(self._get_state, parameters))
            adamw(
                parameters,
                grads=[parameter.grad for parameter in parameters],
                exp_avgs=[state["exp_avg"] for state in states],
                exp_avg_sqs=[state["exp_avg_sq"] for state in states],
                max_exp_avg_sqs=[],
                state_steps=[state["step"] for state in states],
                fused=True,
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                maximize=False,
            )

    def _get_state(self, parameter: Tensor) -> dict[str, Tensor]:
        if not self.state[parameter]:
            self.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        return self.state[parameter]
