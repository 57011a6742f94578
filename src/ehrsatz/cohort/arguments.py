"""The type check of the public functions' cohort arguments."""

from os import PathLike, fspath

from ehrsatz.cohort import Cohort
from ehrsatz.core.messages import Problem, raise_if_problems


def check_cohort_types(**arguments: object) -> None:
    """Raise `InputError` for each of `arguments`, given by parameter name, that is not a `Cohort`."""
    raise_if_problems(
        [
            Problem(f"{name} must be a Cohort, got {type(value).__name__}", _suggest_conversion(value))
            for name, value in arguments.items()
            if not isinstance(value, Cohort)
        ]
    )


def _suggest_conversion(value: object) -> str:
    if isinstance(value, str | PathLike):
        return f"Pass ehrsatz.read({fspath(value)!r})"
    return "Pass ehrsatz.read(path) for files, or ehrsatz.Cohort.from_frames(patients=frame) for data frames"
