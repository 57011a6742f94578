"""Tables that give a person's key and static fields only in the first of that person's rows, as merged cells do."""

import polars as pl

from ehrsatz.inference import name_patterns

_SAMPLE_ROW_COUNT = 5_000
_MIN_CONTINUATION_FRACTION = 0.1
_STATIC_NAME_PATTERNS = (name_patterns.is_sex_name, name_patterns.is_age_name, name_patterns.is_birth_name)


def find_merged_columns(frame: pl.LazyFrame) -> list[str]:
    """Return a person's key and the static columns that are null wherever it is, or [] for any other layout.

    The key is the first column, or follows a row number.
    """
    column_names = frame.collect_schema().names()
    leading_columns = frame.select(pl.nth(range(min(2, len(column_names))))).head(_SAMPLE_ROW_COUNT).collect()
    key = next(
        (column for column in leading_columns if column.has_nulls() or name_patterns.is_person_key_name(column.name)),
        None,
    )
    if key is None or key.null_count() <= _MIN_CONTINUATION_FRACTION * len(key) or key[0] is None:
        return []
    if key.drop_nulls().is_duplicated().any() or any(
        map(name_patterns.is_record_number_name, column_names[: column_names.index(key.name)])
    ):
        return []
    rows = frame.head(_SAMPLE_ROW_COUNT).collect()
    first_rows, later_rows = rows.filter(key.is_not_null()), rows.filter(key.is_null())
    merged_columns = [
        name for name in column_names if not later_rows[name].count() and first_rows[name].count() > len(first_rows) / 2
    ]
    return merged_columns if any(pattern(name) for name in merged_columns for pattern in _STATIC_NAME_PATTERNS) else []


def fill_merged_cells(frame: pl.LazyFrame, merged_columns: list[str]) -> pl.LazyFrame:
    """Copy each person's cells in `merged_columns`, of which the first is the key, to that person's later rows."""
    person_index = pl.col(merged_columns[0]).is_not_null().cum_sum()
    return frame.with_columns(pl.col(name).forward_fill().over(person_index) for name in merged_columns)
