"""Decide which texts of a column are missing values, and which of those are answers that come back."""

import polars as pl

from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES, Column
from ehrsatz.cohort.conversion import ALWAYS_MISSING_PATTERN, ANSWER_PATTERN, MISSING_PATTERN
from ehrsatz.inference import name_patterns
from ehrsatz.inference.date_placeholders import IS_FILLER
from ehrsatz.inference.value_frequencies import MIN_FREQUENT_ROWS, TEXT, ValueFrequencies

_IS_ANSWER = TEXT.str.contains(ANSWER_PATTERN) & (TEXT.str.to_lowercase() != "[not available]")


def assign_missing_values(
    column_name: str,
    column: Column,
    frequencies: ValueFrequencies,
    is_sentinel: pl.Expr,
    evidence: list[str],
    *,
    allows_answers: bool,
    placeholders: list[str],
) -> None:
    """Complete `column.missing`, `null_value`, `placeholders` and `mixed` in place.

    `is_sentinel` matches the declared missing values, and `placeholders` are the texts that stand in for a date.
    Null has one spelling in the output. A frequent word such as "unknown" beside it stays a value, or a remark.
    """
    is_typed = column.type in (*NUMERIC_TYPES, *DATE_TYPES, "boolean")
    is_placeholder = (TEXT.is_in(placeholders) | IS_FILLER) & (column.type in DATE_TYPES)
    is_missing = is_sentinel | is_placeholder
    if is_typed:
        is_missing |= TEXT.str.contains(MISSING_PATTERN)
    elif column.type in ("category", "code", "label"):
        is_null_token = column.type != "code" and not name_patterns.is_event_type_name(column_name)
        is_missing |= TEXT.str.contains(ALWAYS_MISSING_PATTERN) | ((TEXT == "NA") & is_null_token)
    missing = frequencies.filter(is_missing)
    if not missing.row_count:
        return
    if (is_typed and allows_answers) or column.type == "category":
        words = missing.filter(
            (_IS_ANSWER | is_placeholder) & ~is_sentinel & (pl.col("row_count") >= MIN_FREQUENT_ROWS)
        )
        has_frequent_null = missing.null_count + missing.row_count - words.row_count >= MIN_FREQUENT_ROWS
        if answers := words.texts.to_list()[0 if has_frequent_null else 1 :]:
            missing, column.mixed = missing.filter(~TEXT.is_in(answers)), column.mixed or is_typed
            column.placeholders = [text for text in answers if text in words.filter(is_placeholder).texts]
            evidence.append(f"frequent words for no value that are kept apart from null: {len(answers)}")
    if missing.row_count:
        evidence.append(f"cells that spell a missing value: {missing.row_count:,}")
    if missing.row_count > missing.null_count and not column.is_field_set("null_value"):
        column.null_value = missing.texts[0]
    column.missing = list(dict.fromkeys([*column.missing, *missing.filter(~is_sentinel).texts]))
