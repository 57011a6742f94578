"""Sample rows for person detection, and choose between changing the key and removing duplicates."""

import polars as pl

from ehrsatz.cohort import conversion
from ehrsatz.identifiers.persons import PersonColumn

_MAX_SAMPLE_CELLS = 4_000_000
_MIN_REPEATED_PERSONS, _MIN_REPEATED_FRACTION = 10, 0.05


def cast_to_text(frame: pl.LazyFrame) -> pl.LazyFrame:
    """Return `frame` with each cell as the text by which keys are compared."""
    return frame.select(
        conversion.convert_to_key(pl.col(name), dtype).alias(name) for name, dtype in frame.collect_schema().items()
    )


def sample_as_text(frame: pl.LazyFrame, key: str | None) -> pl.DataFrame:
    """Return the leading rows of `frame` as text: all of them or, given a `key`, the first row of each key."""
    rows = frame.head(_MAX_SAMPLE_CELLS // max(len(frame.collect_schema()), 1))
    return cast_to_text(rows.unique(key, keep="first", maintain_order=True) if key else rows).collect()


def has_event_rows(column: PersonColumn, rows: pl.DataFrame) -> bool:
    """Return whether `rows` are events of the persons in `column`, and not patients with a few duplicates."""
    repeated_person_count = (rows[column.name].drop_nulls().unique_counts() > 1).sum()
    has_many_persons = repeated_person_count >= min(_MIN_REPEATED_PERSONS, column.person_count)
    return has_many_persons and column.repeated_row_count >= _MIN_REPEATED_FRACTION * len(rows)
