"""Parsing and formatting of numbers: plain, with a unit or another notation, in pairs, and as clock times."""

import math

import polars as pl

from ehrsatz.cohort import digits, units
from ehrsatz.cohort.column import Column, Notation

NEGATIVE_TEMPLATES = {"-{}": r"^[^\d(]*-", "\u2212{}": r"^\D*[\u2212\u2013]", "({})": r"^\D*\(.*\)$", "{}-": r"\d-$"}
GROUPING_SPACES = " '\u2019\xa0\u202f"  # thousands separators under either decimal mark
RATIO_STEP = 0.05
_RATIO_MARKER = "{ratio}"
_PARTS = (
    rf"^(?<cell>\(?[-+\u2212\u2013]?(?<prefix>(?:{units.CURRENCY})\s*)?[-(\u2212]?"
    rf"(?<number>[.,]?[0-9](?:[0-9.,{GROUPING_SPACES}]*[0-9])?(?:[eE][-+]?[0-9]+)?)"
    r"(?:\s?/\s?(?<second>[0-9]{1,3}))?(?<suffix>\s*[^-\d\s()][^()]*?)?-?\)?)$"
)
SPREADSHEET_DAY_ZERO = r"^1899-12-3[01][ T]"  # a workbook's cell with only a time has this date


def normalize_number_text(text: pl.Expr, decimal_mark: str) -> pl.Expr:
    """Rewrite a number's text with a decimal point and without thousands separators."""
    separator = f"[{'.' if decimal_mark == ',' else ','}{GROUPING_SPACES}]"
    # In India, the groups before the last have two digits.
    is_grouped = text.str.contains(
        rf"^[+-]?[1-9](\d{{0,2}}({separator}\d{{3}})*|\d?(,\d\d)+){separator}\d{{3}}([{decimal_mark}]\d*)?$"
    )
    text = pl.when(is_grouped).then(text.str.replace_all(separator, "")).otherwise(text)
    return text.str.replace(",", ".", literal=True) if decimal_mark == "," else text


def parse_number(text: pl.Expr, decimal_mark: str) -> pl.Expr:
    number = normalize_number_text(text, decimal_mark).cast(pl.Float64, strict=False)
    return number.replace([math.inf, -math.inf, math.nan], None)


def cast_to_integer(number: pl.Expr) -> pl.Expr:
    """Return `number` as Int64, or null where it has a fraction. As a struct field, it is evaluated only once."""
    value = pl.field("value")
    whole = pl.when(value == value.floor()).then(value).cast(pl.Int64, strict=False)
    return pl.struct(value=number).struct.with_fields(whole=whole).struct["whole"]


def split_notation(text: pl.Expr, decimal_mark: str = ".") -> pl.Expr:
    """Return a struct of the parts of a cell such as `-$1,200` or `120/80 mmHg`, null if it has no such form.

    Its fields are `number` (text), `value` (unsigned), `second` (of a pair), `unit`, `template` and `is_negative`.
    """
    cell, prefix, suffix = pl.field("cell"), pl.field("prefix").fill_null(""), pl.field("suffix").fill_null("")
    is_balanced = cell.str.contains("(", literal=True) == cell.str.ends_with(")")
    parts = text.str.extract_groups(_PARTS).struct.with_fields(
        number=pl.when(is_balanced).then(pl.field("number")),
        second=pl.field("second").cast(pl.Float64),
        unit=normalize_unit(prefix + suffix),
        template=prefix + "{}" + suffix,
        is_negative=cell.str.contains("|".join(NEGATIVE_TEMPLATES.values())),
    )
    return parts.struct.with_fields(value=parse_number(pl.field("number"), decimal_mark))


def extract_number_text(text: pl.Expr) -> pl.Expr:
    return text.str.extract_groups(_PARTS).struct["number"]


def _evaluate_parts(text: pl.Expr, column: Column, result: pl.Expr) -> pl.Expr:
    """Evaluate `result`, an expression of the fields of `split_notation`, and split each cell only once."""
    return split_notation(text, column.decimal_mark).struct.with_fields(result=result).struct["result"]


def normalize_unit(unit: pl.Expr) -> pl.Expr:
    return unit.str.to_lowercase().str.replace_all(r"\s|\.$", "")


def parse_number_text(text: pl.Expr, column: Column) -> pl.Expr:
    """Parse the cells of a numeric column. A pair gives its larger number, and a clock time its seconds."""
    text = digits.convert_to_ascii(text) if column.zero_digit else text
    if column.is_clock_time:
        return parse_clock_time(text, column.format)
    if not (notation := column.notation):
        return parse_number(text, column.decimal_mark)
    number, second, unit = pl.field("value"), pl.field("second"), pl.field("unit")
    larger = pl.max_horizontal(number, second) if notation.pair_step else None
    number = pl.when(second.is_null()).then(number).when(number.is_not_null()).then(larger)
    number = pl.when(pl.field("is_negative")).then(-number).otherwise(number)
    value: pl.Expr = pl.when(unit.is_in(list(notation.units))).then(number)
    if conversions := units.list_conversions(notation.target_unit or ""):
        scale, offset = (
            unit.replace_strict({key: pair[index] for key, pair in conversions.items()}, default=None)
            for index in (0, 1)
        )
        value = pl.coalesce(value, (number * scale + offset).round(column.decimals))
    if "" not in notation.units:
        return _evaluate_parts(text, column, value)
    is_plain = text.str.contains(_build_plain_regex(column))  # these cells skip the slow expression
    plain_number = pl.when(is_plain).then(text).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return plain_number.fill_null(_evaluate_parts(pl.when(~is_plain).then(text), column, value))


def _build_plain_regex(column: Column) -> str:
    return rf"^-?[0-9]+([{column.decimal_mark}][0-9]+)?$"


def parse_clock_time(text: pl.Expr, patterns: list[str]) -> pl.Expr:
    text = text.str.replace(SPREADSHEET_DAY_ZERO, "")
    return (
        pl.coalesce(text.str.to_time(pattern, strict=False) for pattern in patterns)
        .cast(pl.Int64)
        .floordiv(10**9)
        .cast(pl.Float64)
    )


def is_converted(text: pl.Expr, column: Column) -> pl.Expr:
    """Return whether `parse_number_text` converts each cell from another unit."""
    conversions = units.list_conversions((column.notation and column.notation.target_unit) or "")
    other_units = [unit for unit, factors in conversions.items() if factors != (1, 0)]
    return _evaluate_parts(text, column, pl.field("unit").is_in(other_units))


def compute_ratio(number: pl.Expr, second: pl.Expr) -> pl.Expr:
    """Return a pair's smaller number over its larger one in units of `RATIO_STEP`, negated if it comes first."""
    ratio = (pl.min_horizontal(number, second) / pl.max_horizontal(number, second) / RATIO_STEP).fill_nan(0).round()
    return pl.when(number >= second).then(ratio).when(number < second).then(-ratio)


def extract_marker(text: pl.Expr, column: Column) -> pl.Expr:
    """Return the remark of a cell that has a value: a pair's ratio, or the template of an unusual unit."""
    if not (notation := column.notation):
        return pl.lit(None, pl.String)
    text = digits.convert_to_ascii(text) if column.zero_digit else text
    ratio = compute_ratio(pl.field("value"), pl.field("second"))
    templates = {
        unit: template
        for unit, template in notation.units.items()
        if template != notation.template or notation.pair_ratio is not None
    }
    template = pl.field("unit").replace_strict(templates, default=None, return_dtype=pl.String)
    if "" not in templates:
        text = pl.when(~text.str.contains(_build_plain_regex(column))).then(text)
    return _evaluate_parts(text, column, pl.coalesce(_RATIO_MARKER + ratio.cast(pl.String), template))


def format_number(value: pl.Expr, remark: pl.Expr, column: Column) -> tuple[pl.Expr, pl.Expr]:
    """Return the text in the notation that `remark` marks, and `remark` without the markers of `extract_marker`."""
    if column.is_clock_time:
        return (value.cast(pl.Int64) % 86_400 * 10**9).cast(pl.Time).dt.to_string(column.format[0]), remark
    if not (notation := column.notation):
        return _format_plain(value, column), remark
    text = _format_plain(value.abs(), column)
    if notation.thousands_separator:
        integer_part = text.str.extract(r"^(\d+)").str.reverse()
        grouped = integer_part.str.replace_all(r"(\d{3})\B", "${1}" + notation.thousands_separator).str.reverse()
        text = grouped + text.str.replace(r"^\d+", "")
    if notation.pair_step:
        text = _format_pair(text, value, remark, notation)
    is_marker = remark.is_in(list(notation.units.values())) | remark.str.starts_with(_RATIO_MARKER)
    template = pl.when(remark.is_in(list(notation.units.values()))).then(remark).otherwise(pl.lit(notation.template))
    for bounded_template, bound in sorted(notation.template_bounds.items(), key=lambda item: item[1]):
        template = pl.when(value >= bound).then(pl.lit(bounded_template)).otherwise(template)
    text = _fill_template(template, text)
    text = (
        pl.when(value.round(column.decimals) < 0).then(_fill_template(pl.lit(notation.negative), text)).otherwise(text)
    )
    return text, pl.when(~is_marker).then(remark)


def _fill_template(template: pl.Expr, text: pl.Expr) -> pl.Expr:
    parts = template.str.splitn("{}", 2).struct
    return parts[0] + text + parts[1]


def find_nearest_ratios(remarks: pl.Series, targets: list[str]) -> dict[str, str]:
    """Map each of `remarks` that is a pair's ratio to the nearest such remark in `targets`."""
    sources, candidates = (
        {text: float(text.removeprefix(_RATIO_MARKER)) for text in texts if text.startswith(_RATIO_MARKER)}
        for texts in (remarks.filter(remarks.str.starts_with(_RATIO_MARKER)), targets)
    )
    return {
        text: min(candidates, key=lambda target: abs(candidates[target] - ratio))
        for text, ratio in sources.items()
        if candidates
    }


def _format_pair(text: pl.Expr, value: pl.Expr, remark: pl.Expr, notation: Notation) -> pl.Expr:
    marked_ratio = pl.when(remark.str.starts_with(_RATIO_MARKER)).then(remark.str.strip_prefix(_RATIO_MARKER))
    ratio = pl.when(remark.is_null()).then(pl.lit(notation.pair_ratio, pl.String)).otherwise(marked_ratio)
    steps = (value * ratio.cast(pl.Float64, strict=False).abs() * RATIO_STEP / notation.pair_step).round()
    smaller = (steps.cast(pl.Int64) * notation.pair_step).cast(pl.String)
    return pl.coalesce(
        pl.when(ratio.str.starts_with("-")).then(smaller + "/" + text).otherwise(text + "/" + smaller), text
    )


def get_magnitude(value: pl.Expr) -> pl.Expr:
    """Return the number of digits before the decimal mark, or 0 for a value below 1."""
    return (value.abs().clip(0.5).log10().floor() + 1).cast(pl.Int64, strict=False)


def _pad_with_zeros(integer: pl.Expr, width: int) -> pl.Expr:
    return integer.str.zfill(width + integer.str.starts_with("-").cast(pl.Int64)) if width else integer


def _format_plain(value: pl.Expr, column: Column) -> pl.Expr:
    if column.type == "integer":
        return _pad_with_zeros(value.cast(pl.String), column.width)
    rounded = value.round(column.decimals) + 0.0  # adding zero turns -0.0 into 0.0
    shortest = rounded.cast(pl.String)
    fixed = rounded.cast(pl.Decimal(38, column.decimals), strict=False).cast(pl.String)
    parts = pl.when(shortest.str.contains("e")).then(fixed.fill_null(shortest)).otherwise(shortest).str.splitn(".", 2)
    padding = pl.lit(column.padding)
    if paddings := {index: min(count, column.decimals) for index, count in enumerate(column.paddings)}:
        padding = get_magnitude(rounded).replace_strict(paddings, default=column.padding)
    fraction = parts.struct[1].fill_null("").str.strip_chars_end("0").str.pad_end(padding, "0")
    return _pad_with_zeros(parts.struct[0], column.width) + pl.when(fraction == "").then(pl.lit("")).otherwise(
        column.decimal_mark + fraction
    )
