"""The link from a form of statement to a family of constraints."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from ehrsatz.conditions.templates import Captures
from ehrsatz.rules.scope import Scope


class StatementForm(NamedTuple):
    template: str  # see `conditions.templates`
    family: str  # the field of `TableConstraints` that holds such constraints, or "era_table"
    # Returns each constraint that the statement can mean. The first with the fewest real violations is taken.
    build: Callable[[Scope, Captures], Sequence[BaseModel]]
    statement_index: int = 0  # among those of the constraint's `find_violations`


def read_number(match: Captures, name: str, default: float) -> float:
    return float(match[name][0]) if match.get(name) else default
