"""The options that the API and the command line share, and their checks."""

from dataclasses import dataclass, field
from typing import Any

from ehrsatz.core.messages import Problem, raise_if_problems
from ehrsatz.core.parameters import DEFAULT_MIN_PATIENTS, check_minimum
from ehrsatz.models import DEFAULT_MODEL, MODELS, load_generator_class
from ehrsatz.training.devices import check_device


@dataclass(frozen=True)
class FitOptions:
    model: str = DEFAULT_MODEL
    seed: int | None = None
    epochs: int | None = None
    time_limit: float | None = None
    min_patients: int = DEFAULT_MIN_PATIENTS
    device: str = "auto"
    settings: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        problems = check_minimum(0, seed=self.seed) + check_minimum(0.1, time_limit=self.time_limit)
        problems += check_minimum(1, epochs=self.epochs, min_patients=self.min_patients)
        if self.model not in MODELS:
            problems.append(Problem(f"unknown model {self.model!r}", f"Choose one of {', '.join(MODELS)}"))
        elif self.settings:
            problems += _check_settings(self.model, self.settings)
        raise_if_problems(problems + check_device(self.device))


def _check_settings(model: str, settings: dict[str, Any]) -> list[Problem]:
    from pydantic import ValidationError

    settings_class = load_generator_class(model).Settings
    try:
        settings_class(**settings)
    except ValidationError as error:
        remedy = (
            f"Its settings are {', '.join(settings_class.model_fields)}"
            if settings_class.model_fields
            else "It has no settings"
        )
        messages = {detail["loc"][0]: detail["msg"].lower() for detail in error.errors()}
        return [
            Problem(f"{model}'s {name}: {message}", "Pass a valid value")
            if name in settings_class.model_fields
            else Problem(f"{model} has no {name}", remedy)
            for name, message in messages.items()
        ]
    return []
