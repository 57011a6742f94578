"""Decide the order of day and month in the date columns whose own values allow both."""

from collections.abc import Iterator

import polars as pl

from ehrsatz.cohort import conversion, dates
from ehrsatz.cohort.column import DATE_TYPES, Column
from ehrsatz.core.messages import Problem
from ehrsatz.inference.spelling_context import SpellingContext, format_schema_line

_FIELD_NAMES = {"d": "day", "m": "month"}
_HAS_FIELD_ABOVE_12 = (
    r"^((1[3-9]|[23]\d)[-/]\d\d?|\d\d?[-/](1[3-9]|[23]\d))[-/]\d"
    r"|^((1[3-9]|[23]\d)\d\d|\d\d?(1[3-9]|[23]\d))(\d\d)+\b"
)
_MAX_CHANCE_DATES = 8  # the probability that more distinct dates all have a day up to 12 is below 0.0003
_MIN_ORDER_VIOLATIONS = 5


def resolve_date_order(context: SpellingContext) -> Iterator[Problem]:
    """Order each ambiguous column by its own evidence, or else like the other dates if nothing speaks against that."""
    ambiguous: dict[str, dict[str, Column]] = {}
    settled_fields: dict[str, set[str]] = {}  # by table
    for table_name, name, column in context.iterate_columns(*DATE_TYPES):
        if _is_ambiguous(context, table_name, name, column):
            ambiguous.setdefault(table_name, {})[name] = column
        elif fields := set(filter(None, map(dates.get_leading_field, column.format))):
            settled_fields.setdefault(table_name, set()).update(fields)
    for table_name, columns in ambiguous.items():
        readings = {
            field: context.parse_dates(table_name, {name: _reorder(column, field) for name, column in columns.items()})
            for field in _FIELD_NAMES
        }
        other_fields = settled_fields.get(table_name) or set().union(*settled_fields.values())
        for name, column in columns.items():
            if decision := _decide_order(name, readings, other_fields):
                column.format = _reorder(column, decision[0]).format
                context.evidence.add(table_name, name, f"{_FIELD_NAMES[decision[0]]} first: {decision[1]}")
            else:
                yield _describe_ambiguity(table_name, name, column)


def _is_ambiguous(context: SpellingContext, table_name: str, name: str, column: Column) -> bool:
    is_swappable = any(dates.swap_day_and_month(pattern) != pattern for pattern in column.format)
    if not is_swappable or context.get_declared_column(table_name, name).format:
        return False
    text = conversion.mask_missing(conversion.convert_to_text(pl.col(name), pl.String()), column)
    text = conversion.normalize_date_text(text, column)
    return not context.frames[table_name].select(text.str.contains(_HAS_FIELD_ABOVE_12).any()).collect().item()


def _reorder(column: Column, leading_field: str) -> Column:
    patterns = [
        pattern if dates.get_leading_field(pattern) == leading_field else dates.swap_day_and_month(pattern)
        for pattern in column.format
    ]
    return column.model_copy(update={"format": patterns})


def _decide_order(name: str, readings: dict[str, pl.DataFrame], other_fields: set[str]) -> tuple[str, str] | None:
    """Return the leading field and the reason, or None if both `readings` of column `name` fit."""
    borrowed_field = next(iter(other_fields)) if len(other_fields) == 1 else None
    values = {field: rows[name].drop_nulls() for field, rows in readings.items()}
    if values["d"].equals(values["m"]):
        return borrowed_field or "d", "day and month are equal in every date"
    is_masked = {field: _has_constant_day(days) for field, days in values.items()}
    if is_masked["d"] != is_masked["m"]:
        return max(is_masked, key=is_masked.__getitem__), "the day is constant while month and year vary"
    counts = {field: _count_order_violations(name, rows) for field, rows in readings.items()}
    best, worst = sorted(counts, key=lambda field: sum(counts[field]))
    for best_count, worst_count in zip(counts[best], counts[worst], strict=True):
        if worst_count >= _MIN_ORDER_VIOLATIONS + 5 * best_count:
            return best, f"otherwise {worst_count:,} rows would be out of order with another date, not {best_count:,}"
    if borrowed_field and _is_plausible(values[borrowed_field].unique()):
        return borrowed_field, "so are the other dates, and nothing speaks against it"
    return None


def _has_constant_day(values: pl.Series) -> bool:
    """Return whether one day prevails over several years, as when days are masked."""
    distinct = values.unique()
    is_constant = (values.dt.day() == values.dt.day().mode().min()).sum() >= 0.9 * len(values)
    return is_constant and len(distinct) > _MAX_CHANCE_DATES and distinct.dt.year().n_unique() > 1


def _count_order_violations(name: str, rows: pl.DataFrame) -> list[int]:
    """Return, for each other column, the number of rows in which `name` is on its less usual side."""
    return [
        int(min((rows[name] < rows[other]).sum(), (rows[name] > rows[other]).sum()))
        for other in rows.columns
        if other != name
    ]


def _is_plausible(distinct: pl.Series) -> bool:
    """Return whether the days stay up to 12 by chance, because they are constant, or because the period is short."""
    is_one_month = distinct.dt.truncate("1mo").n_unique() == 1 and distinct.dt.month()[0] != 1
    return len(distinct) <= _MAX_CHANCE_DATES or distinct.dt.day().n_unique() == 1 or is_one_month


def _describe_ambiguity(table_name: str, column_name: str, column: Column) -> Problem:
    lines = []
    for field, field_name in _FIELD_NAMES.items():
        patterns = _reorder(column, field).format
        setting = f"format: {patterns[0] if len(patterns) == 1 else patterns!r}"
        lines.append(f"{format_schema_line(table_name, column_name, setting)} for {field_name} first")
    remedy = f"Say which in a schema: {', or '.join(lines)}"
    return Problem("every date could have the day or the month first", remedy, table_name, column_name)
