"""Checkpoint files, from which an interrupted fit resumes."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
import torch
from torch import nn

from ehrsatz.arrays import Array
from ehrsatz.training.optimizers import Optimizer

Stateful = nn.Module | Optimizer | torch.optim.Optimizer


def get_weights(component: Stateful) -> dict[str, Array]:
    """Copy the state of a module or optimizer to NumPy. An optimizer's keys are "<parameter index>.<field>"."""
    tensors: dict[str, Any] = component.state_dict()
    if isinstance(component, torch.optim.Optimizer):
        tensors = {
            f"{parameter_index}.{name}": value
            for parameter_index, parameter_state in tensors["state"].items()
            for name, value in parameter_state.items()
        }
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors.items()}


def load_weights(component: Stateful, weights: dict[str, Array]) -> None:
    tensors: dict[str, Any] = {name: torch.tensor(array) for name, array in weights.items()}
    if isinstance(component, torch.optim.Optimizer):
        state: dict[int, dict[str, torch.Tensor]] = {}
        for name, tensor in tensors.items():
            parameter_index, _, field = name.partition(".")
            state.setdefault(int(parameter_index), {})[field] = tensor
        tensors = component.state_dict() | {"state": state}
    component.load_state_dict(tensors)


def save(path: Path, training_state: dict[str, Any], components: dict[str, dict[str, Array]]) -> None:
    """Write `training_state` as JSON metadata and the weights of each of `components`, atomically."""
    arrays = {
        f"{component_name}/{name}": array
        for component_name, weights in components.items()
        for name, array in weights.items()
    }
    temporary_path = path.with_suffix(".draft")
    temporary_path.write_bytes(safetensors.numpy.save(arrays, {"position": json.dumps(training_state)}))
    temporary_path.replace(path)


def load(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Array]]]:
    """Return the `training_state` and `components` that `save` wrote."""
    components: dict[str, dict[str, Array]] = {}
    with safetensors.safe_open(path, "numpy") as file:
        for key in file.keys():  # noqa: SIM118
            component_name, _, name = key.partition("/")
            components.setdefault(component_name, {})[name] = file.get_tensor(key)
        return json.loads(file.metadata()["position"]), components
