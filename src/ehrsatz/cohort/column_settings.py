"""The part of a `Column` that a schema file shows."""

import re
from typing import Any

from ehrsatz.cohort.column import DATE_TYPES, Column
from ehrsatz.cohort.conversion import BRACKETED_NOTE


def get_column_settings(column: Column, global_missing: list[str]) -> str | dict[str, Any]:
    """Return the fields that a user may want to correct. The other format fields are inferred on every read."""
    if column.drop:
        return "drop"
    settings: dict[str, Any] = {
        "type": column.type,
        "decimals": column.type == "decimal" and column.decimals,
        "decimal_mark": column.decimal_mark != "." and column.decimal_mark,
        "format": (column.type in DATE_TYPES or column.is_clock_time) and column.format,
        "first_year": column.first_year,
        "placeholders": column.placeholders,
        "unit": column.unit,
        "system": column.system,
        "mixed": column.mixed,
        "separator": column.separator,
        "references": column.type == "key" and column.references,
        "references_by": column.references_by,
        # A bracketed note may be about one patient, and is inferred again.
        "missing": [
            text
            for text in column.missing
            if text not in global_missing and not re.fullmatch(BRACKETED_NOTE, text, re.I)
        ],
    }
    settings = {name: value for name, value in settings.items() if value}
    return settings if len(settings) > 1 else column.type
