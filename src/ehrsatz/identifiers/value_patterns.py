"""Forms of cell values. The patterns are valid both for `re` and for Polars."""

import re

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# A date at the start of a text, in any field order.
DATE_PATTERN = (
    rf"(?i)^(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?|\d\d?[ -]?{_MONTH}[ -]?\d\d(?:\d\d)?"
    rf"|{_MONTH} \d\d?,? \d{{4}})(?:$|[T :])"
)
# A whole text that is a number, a time or a numeric range.
NUMBER_PATTERN = r"^[-+<>=\s]*[.,]?\d[-+\d.,:/'%\s]*(?:[eE][-+]?\d+)?$"


def get_shape(value: str) -> str:
    """Return `value` with A for each letter and 9 for each digit: "RX-0042" gives "AA-9999"."""
    return re.sub(r"\d", "9", re.sub(r"[^\W\d_]", "A", value))
