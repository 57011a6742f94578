"""Choose the 100 years in which a column's two-digit years fall."""

from datetime import date

import numpy as np
import polars as pl

from ehrsatz.cohort.column import DATE_TYPES, Column
from ehrsatz.inference import name_patterns
from ehrsatz.inference.spelling_context import SpellingContext
from ehrsatz.inference.value_frequencies import MIN_FREQUENT_ROWS

_MAX_PLANNED_YEARS = 10  # how far appointments and expiry dates lie in the future
_PRIOR_WEIGHT = (
    0.1  # of a centenarian, and of 100 years between the first date and the last, against an impossible date
)


def resolve_centuries(context: SpellingContext) -> None:
    """Set `first_year` of each column with two-digit years. Births come last, as they precede the other dates."""
    columns = [
        (table_name, name, column)
        for table_name, name, column in context.iterate_columns(*DATE_TYPES)
        if column.first_year is None and any("%y" in pattern for pattern in column.format)
    ]
    this_year, end_year = date.today().year, None
    for table_name, name, column in sorted(columns, key=lambda item: name_patterns.is_birth_name(item[1])):
        rows = context.parse_dates(table_name, {name: _select_two_digit_patterns(column)}).drop_nulls(name)
        if rows.is_empty():
            continue
        years = rows[name].dt.year().to_numpy()
        if name_patterns.is_birth_name(name):
            end_year = end_year or _find_end_year(context, this_year)
            other_dates = [other for other in rows.columns if not name_patterns.is_birth_name(other)]
            latest_year = (
                pl.max_horizontal(pl.lit(None, pl.Date), *other_dates).dt.year().fill_null(end_year or this_year)
            )
            latest_years = rows.with_columns(latest_year.clip(upper_bound=this_year).alias(name))[name].to_numpy()
            column.first_year = _choose_first_year(years, this_year, end_year, latest_years)
            reason = "births precede the other dates"
        else:
            column.first_year = _choose_first_year(years, this_year, None, None)
            reason = "the years are contiguous and not far in the future"
        context.evidence.add(table_name, name, f"two-digit years count from {column.first_year}, so that {reason}")


def _select_two_digit_patterns(column: Column) -> Column:
    return column.model_copy(update={"format": [pattern for pattern in column.format if "%y" in pattern]})


def _find_end_year(context: SpellingContext, this_year: int) -> int | None:
    """Return the last year that many dates other than births reach."""
    years = [pl.Series([], dtype=pl.Int32)]
    for table_name in dict.fromkeys(table_name for table_name, _, _ in context.iterate_columns(*DATE_TYPES)):
        rows = context.parse_dates(table_name)
        years += [values.dt.year().drop_nulls() for values in rows if not name_patterns.is_birth_name(values.name)]
    descending = pl.concat(years).sort(descending=True)
    rank = max(MIN_FREQUENT_ROWS, len(descending) // 100)
    return min(descending[rank], this_year) if rank < len(descending) else None


def _choose_first_year(years: np.ndarray, this_year: int, end_year: int | None, latest_years: np.ndarray | None) -> int:
    """Return the roundest start of the window that fits `years` best. `latest_years` bounds each year of birth.

    The candidates are constants, but for one that follows from `end_year`, so none is a patient's extreme.
    """

    def compute_cost(first_year: int) -> tuple[float, float]:
        full_years = first_year + (years - first_year) % 100
        cost = _PRIOR_WEIGHT * np.ptp(full_years) / 100
        if latest_years is None:
            cost += np.mean(full_years > this_year + _MAX_PLANNED_YEARS) + (np.median(full_years) > this_year + 2)
        else:  # a pregnancy's dates may lie in the year before the birth
            cost += np.mean(full_years > np.minimum(latest_years + 1, this_year))
            cost += _PRIOR_WEIGHT * np.mean(full_years <= latest_years - 99) * (end_year is not None)
        return round(float(cost), 9), -float(full_years.mean())

    recent_windows = [year - 99 for year in (this_year, end_year) if year]
    return min([1950, 1900, *recent_windows[:1], *range(1890, 2000, 10), *recent_windows[1:]], key=compute_cost)
