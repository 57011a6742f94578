"""Components that the GANs share: the critic's layers, the three losses, and the gradient penalty."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ehrsatz.training.layers import Linear, apply_linear


class CriticHead(nn.Module):
    """The layers of a critic after its first linear layer. `negative_slope` is that of its leaky ReLUs."""

    def __init__(self, widths: Sequence[int], negative_slope: float = 0.0) -> None:
        super().__init__()
        self.negative_slope = negative_slope
        self.hidden = nn.ModuleList(Linear(input_size, output_size) for input_size, output_size in pairwise(widths))
        self.output = nn.Linear(widths[-1], 1)

    def forward(self, preactivation: Tensor) -> Tensor:
        for layer in self.hidden:
            preactivation = layer(functional.leaky_relu(preactivation, self.negative_slope))
        scores: Tensor = self.output(functional.leaky_relu(preactivation, self.negative_slope))
        return scores[:, 0]

    def compute_input_gradient(self, preactivation: Tensor) -> Tensor:
        """Return the gradient of each score with respect to `preactivation` (batch, widths[0]).

        ReLUs are piecewise linear, so this is a product of weights and constant slopes, and backpropagating through it
        needs no second derivatives.
        """
        with torch.no_grad():
            inputs = [preactivation]
            for layer in self.hidden:
                inputs.append(layer(functional.leaky_relu(inputs[-1], self.negative_slope)))
            slopes = [values.sign().clamp_(min=self.negative_slope) for values in inputs]
        gradient = self.output.weight * slopes.pop()
        for layer in reversed(self.hidden):
            gradient = apply_linear(gradient, layer.get_parameter("weight").T) * slopes.pop()
        return gradient


def compute_gradient_penalty(squared_norms: Tensor) -> Tensor:
    """Return the penalty of Gulrajani et al. 2017. The epsilon keeps its gradient finite where a norm is zero."""
    return (((squared_norms.clamp(min=0) + 1e-12).sqrt() - 1) ** 2).mean()


class Loss(ABC):
    """A GAN objective. `real` and `fake` are the critic's logits."""

    critic_steps: int  # default number of critic updates per generator update
    has_gradient_penalty = False

    @abstractmethod
    def compute_critic_loss(self, real: Tensor, fake: Tensor) -> Tensor: ...

    @abstractmethod
    def compute_generator_loss(self, fake: Tensor) -> Tensor: ...


class StandardLoss(Loss):
    critic_steps = 2

    def compute_critic_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        return functional.softplus(-real).mean() + functional.softplus(fake).mean()

    def compute_generator_loss(self, fake: Tensor) -> Tensor:
        return functional.softplus(-fake).mean()


class WassersteinLoss(Loss):
    critic_steps = 2
    has_gradient_penalty = True

    def compute_critic_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        return fake.mean() - real.mean()

    def compute_generator_loss(self, fake: Tensor) -> Tensor:
        return -fake.mean()


class BoundarySeekingLoss(StandardLoss):
    critic_steps = 5

    def compute_generator_loss(self, fake: Tensor) -> Tensor:
        return (fake**2).mean() / 2
