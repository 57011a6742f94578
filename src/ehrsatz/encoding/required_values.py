"""Filling the nulls of required columns.

A model samples no null where the real data has none. Nulls arise where a value was too rare to release.
"""

import polars as pl

from ehrsatz.cohort import PATIENT, Table, conversion
from ehrsatz.constraints import TableRows
from ehrsatz.constraints.time_axis import TIME


def fill_required_values(data: TableRows, computed_columns: list[str]) -> pl.DataFrame:
    """Fill each required column from a nearby sampled row, of the same event type if possible.

    Dates are offsets here, so a filled date keeps its order in the row. A column without any value stays empty.
    """
    table, rows, fills = data.table, data.rows, []
    for name, column in table.columns.items():
        if name in computed_columns or name == table.rank:
            continue
        is_time = name == table.time and data.name in data.time_axis.tables
        if not (column.required and column.is_modeled and 0 < rows[TIME if is_time else name].count() < len(rows)):
            continue
        value = pl.col(TIME if is_time else name)
        nearest = value.forward_fill().backward_fill()
        if is_time:
            filled = nearest.over(PATIENT).fill_null(0)
        elif column.default is not None:
            continue
        else:
            filled = nearest.over(table.kind).fill_null(nearest) if table.kind else nearest
        fills.append(pl.when(conversion.needs_value(name)).then(filled).otherwise(value) if column.mixed else filled)
    return rows.with_columns(fills)


def apply_defaults(cells: pl.DataFrame, table: Table) -> pl.DataFrame:
    """Return a formatted table with each column's `default` in place of its nulls, and no half-empty checkboxes."""
    for unchecked, options in table.checkboxes:
        if options := [name for name in options if name in cells.columns]:
            cell = conversion.cast_to_raw_dtype(pl.lit(unchecked), cells[options[0]].dtype)
            is_answered = pl.any_horizontal(pl.col(options).is_not_null())
            cells = cells.with_columns(pl.col(options).fill_null(pl.when(is_answered).then(cell)))
    return cells.with_columns(
        pl.col(name).fill_null(conversion.cast_to_raw_dtype(pl.lit(column.default), cells[name].dtype))
        for name, column in table.columns.items()
        if column.default is not None
    )
