"""User-facing errors, which list every problem at once, and warnings about changes to the data."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

log = logging.getLogger("ehrsatz")


@dataclass(frozen=True)
class Problem:
    """One input error with its remedy and location. `row` is 1-based and excludes the header."""

    cause: str
    remedy: str
    table: str | None = None
    column: str | None = None
    row: int | None = None

    def __str__(self) -> str:
        coordinates = {"table": self.table, "column": self.column, "row": self.row}
        location = ", ".join(f"{name} {value}" for name, value in coordinates.items() if value is not None)
        return f"{location}{': ' if location else ''}{self.cause}. {self.remedy}."


class InputError(ValueError):
    """The data, a schema, a model file or an option cannot be used as given."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return str(self.problems[0])
        return f"{len(self.problems)} problems:" + "".join(f"\n  - {problem}" for problem in self.problems)


class PrivacyError(RuntimeError):
    """The synthetic data revealed real patients, and was not written."""


def raise_if_problems(problems: list[Problem]) -> None:
    """Raise one `InputError` with all `problems`, unless the list is empty."""
    if problems:
        raise InputError(*problems)


def log_warning(message: str) -> None:
    """Log that data was changed or dropped. The WARNING level makes it visible without logging configuration."""
    log.warning(message)


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_list(names: Iterable[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `names` with commas, and append the number of omitted names."""
    names = list(names)
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
