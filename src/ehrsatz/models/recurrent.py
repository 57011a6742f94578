"""A GRU that returns the states of every layer, which `torch.nn.GRU` does not."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ehrsatz.training.layers import Linear


class GRU(nn.Module):
    """Has the equations and the weight initialization of `torch.nn.GRU`."""

    def __init__(self, input_size: int, width: int, layer_count: int) -> None:
        super().__init__()
        self.width = width
        self.from_input = nn.ModuleList(
            Linear(width if layer else input_size, 3 * width) for layer in range(layer_count)
        )
        self.from_state = nn.ModuleList(Linear(width, 3 * width) for _ in range(layer_count))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(width**-0.5), width**-0.5)

    def forward(self, inputs: Tensor, states: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Return each layer's states (steps, batch, width) for `inputs` (steps, batch, features)."""
        outputs = []
        for layer, (from_input, from_state) in enumerate(zip(self.from_input, self.from_state, strict=True)):
            initial_state = states[layer] if states else inputs.new_zeros(inputs.shape[1], self.width)
            parameters = [part.get_parameter(name) for name in ("weight", "bias") for part in (from_input, from_state)]
            outputs.append(inputs := _run_layer(inputs, initial_state, parameters))
        return outputs

    def step(self, inputs: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [output[0] for output in self(inputs[None], states)]


def _run_layer(inputs: Tensor, initial_state: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Run one GRU layer. `parameters` are the input and state weights, then the input and state biases."""
    if len(inputs) == 1:
        return torch.gru_cell(inputs[0], initial_state, *parameters)[None]
    if inputs.is_cuda:  # cuDNN requires the parameters to be views of one contiguous buffer
        chunks = torch.split(torch.cat([part.flatten() for part in parameters]), [part.numel() for part in parameters])
        parameters = [chunk.view_as(part) for chunk, part in zip(chunks, parameters, strict=True)]
    state = initial_state[None].contiguous()
    return torch.gru(inputs, state, list(parameters), True, 1, 0.0, torch.is_grad_enabled(), False, False)[0]
