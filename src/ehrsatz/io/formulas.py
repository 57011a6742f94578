"""Escaping the cells of a delimited file that a spreadsheet would evaluate as formulas."""

import polars as pl

_FORMULA_PREFIX_PATTERN = r"\s*[=@+-]"
# Signed numbers, and test results such as "++", "+/-" and "-ve", contain no function call or cell reference.
_SAFE_VALUE_PATTERN = r"(?i)^\s*(?:[-+/ ]+|[+-]ve|[+-][\d.,]+(?:e[+-]?\d+)?%?)\s*$"


def escape_formulas[Frame: (pl.DataFrame, pl.LazyFrame)](cells: Frame) -> Frame:
    """Put an apostrophe before each text cell that starts like a formula."""
    text = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)
    is_formula = text.str.contains(f"^{_FORMULA_PREFIX_PATTERN}") & ~text.str.contains(_SAFE_VALUE_PATTERN)
    return cells.with_columns(pl.when(is_formula).then("'" + text).otherwise(text).name.keep())


def unescape_formulas[Frame: (pl.DataFrame, pl.LazyFrame)](cells: Frame) -> Frame:
    """Undo `escape_formulas`, in the cells and the column names."""
    pattern = f"^'({_FORMULA_PREFIX_PATTERN})"
    column_names = pl.Series(cells.collect_schema().names(), dtype=pl.String)
    unescaped = cells.with_columns(pl.col(pl.String).str.replace(pattern, "${1}"))
    return unescaped.rename(dict(zip(column_names, column_names.str.replace(pattern, "${1}"), strict=True)))
