"""Typed operands, with their addition and comparison."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

import polars as pl

from ehrsatz.cohort import Column
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.cohort.conversion import BOOLEAN_LITERALS
from ehrsatz.conditions.syntax import DAYS_PER_UNIT, Atom, ConditionError
from ehrsatz.inference import name_patterns
from ehrsatz.inference.validation import suggest_name

_COMPARISON_OPERATORS: dict[str, Callable[[pl.Expr, Any], pl.Expr]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class Operand:
    """A typed expression. Dates are days since 1970-01-01, so the difference of two is in days."""

    name: str
    value: pl.Expr
    type: Literal["number", "days", "date", "text", "code", "boolean"]
    is_date_only: bool = False  # a date without a time of day
    is_literal: bool = False  # a constant in the statement, not a column

    @classmethod
    def from_column(cls, name: str, value: pl.Expr, column: Column) -> Operand:
        if column.type in DATE_TYPES:
            days = value.cast(pl.Datetime("us")).dt.epoch("s") / _SECONDS_PER_DAY
            return cls(name, days, "date", not column.has_time_of_day)
        if column.type in NUMERIC_TYPES:
            return cls(name, value.cast(pl.Float64), "days" if name_patterns.is_days_name(name) else "number")
        if column.type == "boolean":
            return cls(name, value.cast(pl.String), "boolean")
        text = value.cast(pl.String).str.to_lowercase()
        return (
            cls(name, text.str.replace_all(".", "", literal=True), "code")
            if column.system == "icd"
            else cls(name, text, "text")
        )


def parse_literal(atom: Atom, other: Operand | None, column_names: list[str]) -> Operand:
    """Parse an atom that is not a column, using the type of `other`. `column_names` are for suggestions."""
    text = atom.text.lower()
    if other and other.type in ("text", "code", "boolean") and not atom.unit:
        if other.type == "boolean":
            if text not in ("0", "1", *BOOLEAN_LITERALS, *BOOLEAN_LITERALS.values()):
                raise ConditionError(f"{other.name} is true or false, never {atom.text}", "Write true or false")
            text = str(text == "1" or text in BOOLEAN_LITERALS).lower()
        return Operand(
            text.replace(".", "") if other.type == "code" else text, pl.lit(None), other.type, is_literal=True
        )
    try:
        if not math.isfinite(number := float(text)):
            raise ValueError
        days_per_unit = DAYS_PER_UNIT[atom.unit or "day"]
        return Operand(atom.text, pl.lit(number * days_per_unit), "days" if atom.unit else "number", is_literal=True)
    except ValueError:
        pass
    try:
        days = (
            datetime.fromisoformat(atom.text).replace(tzinfo=None) - datetime(1970, 1, 1)
        ).total_seconds() / _SECONDS_PER_DAY
    except ValueError:
        remedy = (
            suggest_name(atom.text, column_names)
            + ". A date is written 2020-12-31, and + and - need spaces around them"
        )
        raise ConditionError(f"{atom.text[:40]} is neither a column, a number nor a date", remedy) from None
    return Operand(atom.text, pl.lit(days), "date", ":" not in text, is_literal=True)


def _align_operands(left: Operand, right: Operand) -> tuple[pl.Expr, pl.Expr]:
    """Return both values at a common resolution, so that a timestamp on a date compares equal to that date.

    Raise `ConditionError` if a duration literal is paired with a column of unknown unit.
    """
    if left.type == right.type == "date" and left.is_date_only != right.is_date_only:
        return left.value.floor(), right.value.floor()
    for operand, other in ((left, right), (right, left)):
        if operand.is_literal and operand.type == "days" and other.type == "number" and not other.is_literal:
            raise ConditionError(
                f"the unit of {other.name} is unknown", f"Give {operand.name} in that unit, without naming it"
            )
    return left.value, right.value


def extract_year(date: Operand) -> Operand:
    if date.type != "date":
        raise ConditionError(f"year(...) needs a date, and {date.name} is not one", "Check its type")
    year = date.value.floor().cast(pl.Int32).cast(pl.Date).dt.year().cast(pl.Float64)
    return Operand(f"year({date.name})", year, "number", is_literal=date.is_literal)


def add_operands(left: Operand, sign: int, right: Operand) -> Operand:
    types = left.type, right.type
    date_count = types.count("date")
    if not set(types) <= {"number", "days", "date"} or (right.type == "date" and (date_count == 2) == (sign > 0)):
        cause = f"{right.name} cannot be {'added to' if sign > 0 else 'subtracted from'} {left.name}"
        raise ConditionError(cause, "Add or subtract numbers, add days to a date, or subtract one date from another")
    left_value, right_value = _align_operands(left, right)
    return replace(
        left,
        value=left_value + sign * right_value,
        type="date" if date_count == 1 else "days" if date_count or "days" in types else "number",
        is_date_only=left.is_date_only or right.is_date_only,
        is_literal=left.is_literal and right.is_literal,
    )


def compare_operands(left: Operand, comparison: str, right: Operand) -> pl.Expr:
    base_types = [{"days": "number", "code": "text"}.get(operand.type, operand.type) for operand in (left, right)]
    if base_types[0] != base_types[1]:
        cause = f"{left.name} is a {base_types[0]} and {right.name} is a {base_types[1]}"
        raise ConditionError(
            cause.replace("a text", "text"), "Compare values of the same type, or change a column's type in the schema"
        )
    if base_types[0] in ("number", "date"):
        left_value, right_value = _align_operands(left, right)
        return _COMPARISON_OPERATORS[comparison]((left_value - right_value).round(9), 0)
    if comparison not in ("=", "!=") and not (left.type == "code" and right.is_literal):
        raise ConditionError(f"the values of {left.name} have no order", "List them, as in `stage in (III, IV)`")
    if left.is_literal:
        left, right = right, left
    if not right.is_literal:
        return _COMPARISON_OPERATORS[comparison](left.value, right.value)
    # A trailing * matches any suffix, and a range of ICD codes includes all subcodes of its upper bound.
    text = right.name.removesuffix("*")
    is_prefix_match = text != right.name or comparison not in ("=", "!=")
    return _COMPARISON_OPERATORS[comparison](
        left.value.str.slice(0, len(text)) if is_prefix_match else left.value, pl.lit(text)
    )
