"""Parsing of raw cells into typed values, and formatting of values as cells.

Values have five types: Int64, Float64, Boolean, Date or Datetime, and String. Cells are text in a CSV file, and
have native dtypes in Parquet files and data frames.
"""

import polars as pl

from ehrsatz.cohort import dates, digits, eras, month_names, numbers
from ehrsatz.cohort.column import DATE_TYPES, NON_NUMERIC_SUFFIX, NUMERIC_TYPES, Column

BRACKETED_NOTE = r"\[[a-z ]+\]"
ALWAYS_MISSING_PATTERN = (
    r"(?i)^(n/a|n\.a\.|nan|nat|<na>|null|not (available|applicable|recorded)|[.?]|--+|[\u2013\u2014]|\\n"
    rf"|#(n/a|name\?|(null|value|ref|num|div/0)!)|{BRACKETED_NOTE})$"
)
# Also matches tokens that are missing only in number, date and boolean columns. As a code, NA may be sodium.
MISSING_PATTERN = (
    ALWAYS_MISSING_PATTERN + r"|^(na|none|nil|missing|unknown|unk|not done|[.?-]+|9999-12-31.*|0000-00-00.*)$"
)
# The missing values that a person may have given as an answer, unlike a program's spellings of null.
ANSWER_PATTERN = rf"(?i)^(none|nil|missing|unknown|unk|not (done|applicable|recorded)|{BRACKETED_NOTE})$"
BOOLEAN_LITERALS = {"true": "false", "yes": "no", "y": "n", "t": "f"}  # true literal -> false literal

LIST_SEPARATOR = "|"  # joins the items of a cell with a list dtype


def is_text_convertible(dtype: pl.DataType) -> bool:
    if isinstance(dtype, pl.List):
        return dtype.inner == pl.String or dtype.inner.is_integer()
    return not (dtype.is_nested() or dtype in (pl.Binary, pl.Object, pl.Duration))


def convert_to_text(cell: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Convert a cell to text without surrounding whitespace. An empty string becomes null."""
    if not is_text_convertible(dtype):
        return pl.when(cell.is_null()).then(pl.lit(None, pl.String))
    if isinstance(dtype, pl.List):
        cell = cell.cast(pl.List(pl.String)).list.join(LIST_SEPARATOR)
    if dtype.is_float():
        cell = cell.fill_nan(None)
    if isinstance(dtype, pl.Datetime):
        cell = cell.dt.replace_time_zone(None)
    return cell.cast(pl.String).str.strip_chars().replace("", None)


def convert_to_key(cell: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Convert a key to text for joins. Strip the `.0` that spreadsheets and pandas add in a column with nulls."""
    return convert_to_text(cell, dtype).str.replace(r"^(-?\d+)\.0+$", "${1}")


def normalize_key(key: pl.Expr) -> pl.Expr:
    """Remove what data entry and spreadsheets alter in a key: letter case, whitespace and leading zeros."""
    return key.str.to_lowercase().str.replace_all(r"\s+", "").str.replace(r"^0+(\d+)$", "${1}")


def mask_missing(text: pl.Expr, column: Column) -> pl.Expr:
    """Replace the values listed in `column.missing` with null."""
    if not column.missing:
        return text
    is_missing = text.is_in(column.missing)
    sentinels = pl.Series(column.missing).cast(pl.Float64, strict=False).drop_nulls().to_list()
    if sentinels and column.type in NUMERIC_TYPES:  # a declared -1 covers -1.0
        is_missing |= numbers.parse_number(text, column.decimal_mark).is_in(sentinels).fill_null(False)
    return pl.when(~is_missing).then(text)


def normalize_date_text(text: pl.Expr, column: Column) -> pl.Expr:
    """Rewrite a date's text with ASCII digits, a Gregorian year and English month names. Mask placeholders."""
    text = pl.when(~text.is_in(column.placeholders)).then(text) if column.placeholders else text
    text = digits.convert_to_ascii(text) if column.zero_digit else text
    text = eras.translate_to_gregorian(text) if column.era_names else text
    return month_names.translate_to_english(text) if column.month_names else text


def parse_date_text(text: pl.Expr, column: Column) -> pl.Expr:
    return dates.parse_timestamps(normalize_date_text(text, column), column.format, column.first_year)


def parse_column(name: str, column: Column, dtype: pl.DataType) -> pl.Expr:
    """Parse the raw column `name`. An unparsable cell becomes null; schema inference rejects such data."""
    cell = pl.col(name)
    is_key = column.type in ("key", "label") or (column.type == "code" and dtype.is_float())
    text = mask_missing(convert_to_key(cell, dtype) if is_key else convert_to_text(cell, dtype), column)
    value = text
    if column.type in NUMERIC_TYPES:
        value = numbers.parse_number(text, ".") if dtype.is_numeric() else numbers.parse_number_text(text, column)
        if column.type == "integer":
            value = numbers.cast_to_integer(value)
    elif column.type in DATE_TYPES:
        if dtype.is_temporal():
            value = pl.when(~text.is_in(column.placeholders)).then(
                cell.cast(pl.Datetime("us")) if dtype == pl.Date else cell
            )
            value = value.dt.replace_time_zone(None).dt.cast_time_unit("us")
        else:
            value = parse_date_text(text, column)
        value = value.dt.date() if column.type == "date" else value
    elif column.type == "boolean":
        literal_values = (
            {"1": True, "0": False}
            | dict.fromkeys(BOOLEAN_LITERALS, True)
            | dict.fromkeys(BOOLEAN_LITERALS.values(), False)
        )
        literal_values |= dict(
            zip((literal.lower() for literal in column.boolean_literals), (False, True), strict=False)
        )
        value = text.str.to_lowercase().replace_strict(literal_values, default=None, return_dtype=pl.Boolean)
    return value.alias(name)


def extract_non_numeric(name: str, column: Column, dtype: pl.DataType) -> pl.Expr:
    """Return the remarks of a mixed column: a cell's text if it has no value, or else a marker of its form."""
    text, marker = mask_missing(convert_to_text(pl.col(name), dtype), column), pl.lit(None, pl.String)
    if column.type in DATE_TYPES:
        for pattern in reversed(column.format):
            is_match = dates.parse_timestamps(normalize_date_text(text, column), [pattern]).is_not_null()
            marker = pl.when(is_match).then(pl.lit(_get_precision_marker(pattern, column), pl.String)).otherwise(marker)
    elif column.type in NUMERIC_TYPES:
        marker = numbers.extract_marker(text, column)
    remark = pl.when(parse_column(name, column, dtype).is_null()).then(text).otherwise(marker)
    return remark.alias(name + NON_NUMERIC_SUFFIX)


def needs_value(name: str) -> pl.Expr:
    """Return whether the remark of mixed column `name` is null or a marker, and so cannot be a cell by itself."""
    return pl.col(name + NON_NUMERIC_SUFFIX).str.contains("{", literal=True).fill_null(True)


def _get_precision_marker(pattern: str, column: Column) -> str | None:
    precision = dates.get_precision(pattern)
    return None if precision == dates.get_precision(column.format[0]) else f"{{{precision}}}"


def format_column(name: str, column: Column, dtype: pl.DataType) -> pl.Expr:
    """Format the values of column `name` as raw cells of type `dtype`. This inverts `parse_column`."""
    value, remark = pl.col(name), pl.col(name + NON_NUMERIC_SUFFIX) if column.mixed else pl.lit(None, pl.String)
    if column.type in DATE_TYPES and dtype.is_temporal():
        if column.mixed or column.null_value:
            placeholder = pl.coalesce(remark, pl.when(value.is_null()).then(pl.lit(column.null_value)))
            value = pl.coalesce(
                dates.parse_timestamps(placeholder, dates.NATIVE_PATTERNS), value.cast(pl.Datetime("us"))
            )
        if isinstance(dtype, pl.Datetime) and dtype.time_zone:
            # A synthetic timestamp may fall in the hour that daylight saving time skips.
            value = value.cast(pl.Datetime("us"))
            localized = [
                timestamp.dt.replace_time_zone(dtype.time_zone, ambiguous="earliest", non_existent="null")
                for timestamp in (value, value.dt.truncate("1h").dt.offset_by("1h"))
            ]
            value = pl.coalesce(localized)
        return value.cast(dtype).alias(name)
    if column.type == "boolean" and dtype == pl.Boolean:
        return value
    if column.type in DATE_TYPES:
        text, remark = _format_date(value.cast(pl.Datetime("us")), remark, column)
    elif column.type == "boolean":
        false_literal, true_literal = column.boolean_literals or ("false", "true")
        text = pl.when(value).then(pl.lit(true_literal)).when(~value).then(pl.lit(false_literal))
    elif column.type in NUMERIC_TYPES:
        text, remark = numbers.format_number(value, remark, column)
    else:
        text = value.cast(pl.String)
    if column.zero_digit:
        text = digits.convert_from_ascii(text, column.zero_digit)
    if column.mixed:
        text = pl.coalesce(remark, text)
    if column.null_value:
        text = text.fill_null(column.null_value)
    return cast_to_raw_dtype(text, dtype).alias(name)


def cast_to_raw_dtype(text: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if not is_text_convertible(dtype):
        return pl.when(text.is_null()).then(pl.lit(None, dtype))
    if dtype == pl.Time:
        return text.str.to_time("%H:%M:%S%.f", strict=False)
    if isinstance(dtype, pl.Date | pl.Datetime):  # constants of a standard, which are in ISO 8601
        return text.str.head(10).str.to_date("%Y-%m-%d", strict=False).cast(dtype)
    if dtype.is_integer():
        text = text.str.replace(r"\.0+$", "")
    return (text.str.split(LIST_SEPARATOR) if dtype.is_nested() else text).cast(dtype, strict=False)


def _format_date(timestamp: pl.Expr, remark: pl.Expr, column: Column) -> tuple[pl.Expr, pl.Expr]:
    """Return the text in the precision that `remark` marks, and `remark` without those markers."""
    text = dates.format_timestamps(timestamp, column.format[0] if column.format else "%Y-%m-%d", column.utc_offsets)
    patterns = {
        marker: pattern for pattern in column.format[::-1] if (marker := _get_precision_marker(pattern, column))
    }
    for marker, pattern in patterns.items() if column.mixed else ():
        marked_text = dates.format_timestamps(timestamp, pattern, column.utc_offsets)
        text = pl.when(remark == marker).then(marked_text).otherwise(text)
    text = eras.translate_from_gregorian(text, timestamp, column.era_names) if column.era_names else text
    text = month_names.translate_from_english(text, column.month_names) if column.month_names else text
    return text, pl.when(~remark.is_in(list(patterns))).then(remark) if patterns else remark
