"""Find the cells that are not of their column's type."""

from collections.abc import Iterator

import polars as pl

from ehrsatz.cohort import conversion, dates, numbers
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES, Column
from ehrsatz.core.messages import Problem, format_count

_ROW_NUMBER = "__row"
_TYPE_DESCRIPTIONS = {"integer": "a whole number", "decimal": "a number", "boolean": "true or false"}


def find_unparsable_cells(
    table_name: str, column_name: str, column: Column, frame: pl.LazyFrame, texts: pl.Series
) -> Iterator[Problem]:
    """Yield a problem if cells are neither missing nor of the column's type. `texts` are its distinct texts."""
    dtype = frame.collect_schema()[column_name]
    if (
        column.drop
        or (column.mixed and column.type not in DATE_TYPES)
        or column.type not in (*NUMERIC_TYPES, *DATE_TYPES, "boolean")
        or (dtype.is_temporal() and column.type in DATE_TYPES)
    ):
        return
    is_unparsable = (
        conversion.mask_missing(pl.col(column_name), column).is_not_null()
        & conversion.parse_column(column_name, column, pl.String()).is_null()
    )
    if column.mixed:  # among dates, only words are kept: other text is a mistyped date
        is_unparsable &= pl.col(column_name).str.contains(r"\d") & ~pl.col(column_name).is_in(column.placeholders)
    unparsable_texts = texts.to_frame(column_name).filter(is_unparsable).to_series()
    if len(unparsable_texts):
        cells = frame.select(text=conversion.convert_to_text(pl.col(column_name), dtype)).with_row_index(_ROW_NUMBER, 1)
        rows = cells.filter(pl.col("text").is_in(unparsable_texts.implode())).collect()
        row_number, text = rows.row(0)
        count_clause = (
            f", nor {'is' if len(rows) == 2 else 'are'} {format_count(len(rows) - 1, 'later cell')}"
            if len(rows) > 1
            else ""
        )
        mixed_clause = ", or keep it with `mixed: true`" * (column.type in NUMERIC_TYPES)
        remedy = (
            f"Correct it, or in a schema list it under the column's `missing`{mixed_clause}, "
            "or change the column's `type`"
        )
        yield Problem(
            f"{text[:40]!r} is not {_TYPE_DESCRIPTIONS.get(column.type, 'a date')}{count_clause}",
            remedy,
            table_name,
            column_name,
            row_number,
        )


def find_coerced_cells(table_name: str, column_name: str, column: Column, frame: pl.LazyFrame) -> Iterator[str]:
    """Yield warnings about coerced cells. Their text may identify someone, so each gives only the row number."""
    if not column.is_modeled or not (column.mixed or column.notation or column.type in DATE_TYPES):
        return
    dtype, conditions = frame.collect_schema()[column_name], {}
    text = conversion.mask_missing(conversion.convert_to_text(pl.col(column_name), dtype), column)
    if column.mixed and column.type in NUMERIC_TYPES:
        is_text = text.is_not_null() & conversion.parse_column(column_name, column, dtype).is_null()
        conditions["text among the numbers, which is kept as text"] = is_text
    if column.notation and column.notation.target_unit:
        conditions["another unit, which is converted to the usual one"] = numbers.is_converted(text, column)
    if column.type in DATE_TYPES and dtype == pl.String:
        conditions["00 for the day, which is taken as the 15th"] = pl.col(column_name).str.contains(dates.UNKNOWN_DAY)
    for description, is_coerced in conditions.items():
        mask = frame.select(is_coerced).collect().to_series()
        if cell_count := int(mask.sum()):
            yield (
                f"{table_name}.{column_name}: {format_count(cell_count, 'cell')} with {description}; "
                f"the first is in row {mask.arg_true()[0] + 1}."
            )
