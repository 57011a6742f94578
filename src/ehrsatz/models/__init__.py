"""Generators of encoded patients. They operate on arrays and do not depend on tables."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ehrsatz.models.base import Generator

# Import paths rather than classes, so that listing the models does not load PyTorch. The first is the default.
MODELS = {
    "autoregressive": "ehrsatz.models.autoregressive:Autoregressive",
    "medgan": "ehrsatz.models.medgan:MedGAN",
    "medwgan": "ehrsatz.models.medgan:MedWGAN",
    "medbgan": "ehrsatz.models.medgan:MedBGAN",
    "rtsgan": "ehrsatz.models.rtsgan:RTSGAN",
    "independent": "ehrsatz.models.independent:Independent",
}
DEFAULT_MODEL = next(iter(MODELS))


def load_generator_class(name: str) -> type[Generator]:
    module_name, class_name = MODELS[name].split(":")
    model_class: type[Generator] = getattr(import_module(module_name), class_name)
    return model_class
