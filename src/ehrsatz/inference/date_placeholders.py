"""Find the texts that a column of dates has in place of a date, such as 12/31/9999, 1900-01-01 or 00000000."""

from datetime import date

import numpy as np
import polars as pl

from ehrsatz.inference.value_frequencies import MIN_FREQUENT_ROWS, TEXT, ValueFrequencies

IS_FILLER = TEXT.str.contains(r"^(0[0\W]*|9{4}[09\W]*|99\W99\W[09\W]+|9999-12-31.*|[\W_]*_[\W_]*|[./-] +[./-])$")

# Only the turn of a year and these constants can be placeholders, so that none is a patient's own date.
_SYSTEM_LIMITS = [date(1582, 10, 14), date(1858, 11, 17), date(2079, 6, 6), date(9999, 9, 9)]
_RECENT_EPOCHS = [date(1960, 1, 1), date(1969, 12, 31), date(1970, 1, 1), date(1999, 12, 31), date(2000, 1, 1)]
_DAY, _ROW_COUNT = pl.col("day"), pl.col("row_count")
_NEIGHBORHOOD_YEARS = 10
_MIN_SPIKE_RATIO = 5  # of a placeholder's row count to that of the dates around it


def find_placeholder_dates(frequencies: ValueFrequencies, timestamp: pl.Expr) -> pl.Series:
    """Return a mask of the texts whose `timestamp` is impossible, or frequent and far from the other dates."""
    rows = frequencies.counts.with_columns(day=timestamp.dt.date())
    year = _DAY.dt.year()
    is_year_boundary = (_DAY.dt.ordinal_day() == 1) | ((_DAY.dt.month() == 12) & (_DAY.dt.day() >= 30))
    is_conventional = is_year_boundary | _DAY.is_in(_SYSTEM_LIMITS)
    is_impossible = is_conventional & ~year.is_between(1754, 2899)  # Buddhist years are near 2560
    is_remote = is_conventional & ~year.is_between(1905, 2048)
    is_recent_epoch = _DAY.is_in(_RECENT_EPOCHS) & (len(rows) > 20)
    candidates = rows.filter(is_remote | is_recent_epoch, ~is_impossible, _ROW_COUNT >= MIN_FREQUENT_ROWS)
    days = []
    for _, row_count, day in candidates.head(10).iter_rows():
        neighbor_counts = rows.filter((year - day.year).abs() <= _NEIGHBORHOOD_YEARS, day != _DAY)["row_count"]
        is_round = day.year < 1905 or (day.year > 2048 and day.year % 50 in (0, 49))
        if len(neighbor_counts) <= 2 or (
            is_round and row_count >= _MIN_SPIKE_RATIO * np.median(neighbor_counts.to_numpy())
        ):
            days.append(day)
    return (
        rows.select(is_impossible | _DAY.is_in(pl.Series(days, dtype=pl.Date).implode())).to_series().fill_null(False)
    )
