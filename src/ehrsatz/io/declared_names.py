"""Matching the column names in a user's schema with the escaped names that a cohort has."""

from typing import Any

from ehrsatz.cohort import Schema
from ehrsatz.cohort.storage import escape_column_name, is_reserved_name

_VALUE_FIELDS = {"missing", "public", "event", "storage"}  # these hold cell values or file options, and no names


def escape_declared_names(declared: Schema) -> Schema:
    """Return `declared` with each reserved column name, such as `*`, escaped. It may be declared as `[*]` too."""
    fields = declared.model_dump(exclude_unset=True)
    escaped = _escape_names(fields)
    return declared if escaped == fields else Schema.model_validate(escaped)


def _escape_names(value: Any, field: str = "") -> Any:
    if field in _VALUE_FIELDS:
        return value
    if isinstance(value, str):
        return escape_column_name(value) if is_reserved_name(value) else value
    if isinstance(value, list):
        return list(map(_escape_names, value))
    if not isinstance(value, dict):
        return value
    if field == "columns":
        return {_escape_names(name): column for name, column in value.items()}
    return {key: _escape_names(item, key) for key, item in value.items()}
