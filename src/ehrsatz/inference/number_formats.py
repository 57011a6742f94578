"""Read a column's texts as numbers, and infer their decimal mark and notation."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

from ehrsatz.cohort import digits, numbers
from ehrsatz.cohort.column import NUMERIC_TYPES, Column
from ehrsatz.inference.notations import infer_notation
from ehrsatz.inference.value_frequencies import MIN_FREQUENT_ROWS, MIN_MATCH_FRACTION, TEXT, ValueFrequencies

_CLOCK_PATTERNS = {
    r"\d\d?:\d\d": "%H:%M",
    r"\d\d?:\d\d:\d\d": "%H:%M:%S",
    r"\d\d?:\d\d:\d\d\.\d+": "%H:%M:%S%.f",
    r"\d\d?:\d\d [AP]M": "%I:%M %p",
    r"\d\d?:\d\d[AP]M": "%I:%M%p",
    r"\d\d?:\d\d [ap]m": "%I:%M %P",
    r"\d\d?:\d\d[ap]m": "%I:%M%P",
    r"\d\d?:\d\d:\d\d [AP]M": "%I:%M:%S %p",
    r"\d{4}": "%H%M",
    r"\d{6}": "%H%M%S",
    r"\d\d?h\d\d": "%Hh%M",
    r"\d\d?時\d\d?分": "%H時%M分",
}
_THREE_DIGITS_AFTER_MARK = r"^[+-]?[1-9]\d{0,2}([.,])\d{3}$"


@dataclass(frozen=True)
class NumberReading:
    """A column read as numbers, whatever its type turns out to be."""

    frequencies: ValueFrequencies  # of the cells that are numbers, rewritten as plain ones with a decimal point
    fraction: float = 0  # of the rows
    fields: dict[str, Any] = field(default_factory=dict)  # of `Column`
    evidence: list[str] = field(default_factory=list)
    ambiguous_mark: str | None = None  # the point or comma that the values allow to be a decimal mark or not

    def infer_width(self) -> int:
        """Return the number of digits before the mark if leading zeros make it constant, or else 0."""
        integer_parts = self.frequencies.texts.str.extract(r"^[+-]?(\d*)")
        widths = integer_parts.str.len_chars().unique()
        return widths.item() if len(widths) == 1 and integer_parts.str.contains(r"^0\d").any() else 0

    def infer_precision(self, dtype: pl.DataType) -> dict[str, Any]:
        parts = TEXT.str.extract_groups(r"^[+-]?\d*\.?(\d*)(?:[eE]([+-]?\d+))?$").struct
        digit_count = parts[0].str.len_chars().cast(pl.Int64) - parts[1].cast(pl.Int64, strict=False).fill_null(0)
        digit_counts = self.frequencies.counts.select(digit_count.clip(0, 20)).to_series()
        fields: dict[str, Any] = {"decimals": digit_counts.max() or 0, "padding": 0}
        if dtype.is_float():
            return fields
        # In a column of several tests' results, the precision follows the magnitude: 0.60 beside 28.
        magnitudes = numbers.get_magnitude(TEXT.cast(pl.Float64, strict=False))
        groups = self.frequencies.counts.with_columns(digits=digit_counts).group_by("digits", magnitude=magnitudes)
        frequent = groups.agg(pl.sum("row_count")).filter(pl.col("row_count") >= MIN_FREQUENT_ROWS)
        rows = frequent.group_by("magnitude").agg(pl.min("digits"))
        padding = digit_counts.min() or 0
        paddings = dict(rows.filter(pl.col("digits") > padding).iter_rows())
        indices = range(max(paddings, default=-1) + 1)
        return fields | {"padding": padding, "paddings": [paddings.get(index, padding) for index in indices]}


def convert_digits(frequencies: ValueFrequencies) -> tuple[str | None, ValueFrequencies]:
    """Return the column's `zero_digit`, and its texts with ASCII digits."""
    if not frequencies.texts.str.contains(digits.NON_ASCII_DIGIT).any():
        return None, frequencies
    zero_digit = max(
        "0" + digits.ZERO_DIGITS,
        key=lambda zero: frequencies.get_fraction(TEXT.str.contains(f"[{zero}-{chr(ord(zero) + 9)}]")),
    )
    return zero_digit, frequencies.map_texts(digits.convert_to_ascii(TEXT))


def read_numbers(
    frequencies: ValueFrequencies, dtype: pl.DataType, declared: Column, *, is_patient_table: bool
) -> NumberReading:
    """Read `frequencies`, which has no missing values, in the spelling that makes numbers of the most rows."""
    if declared.is_field_set("type") and declared.type not in NUMERIC_TYPES:
        return NumberReading(frequencies)
    is_plain = frequencies.texts.cast(pl.Float64, strict=False).is_finite().fill_null(False)
    if dtype.is_numeric() or not frequencies.texts.str.contains(r"\d").any():
        return NumberReading(frequencies.filter(is_plain), frequencies.get_fraction(is_plain))
    if reading := _read_clock_times(frequencies, declared):
        return reading
    evidence: list[str] = []
    bare = frequencies if is_plain.all() else frequencies.map_texts(numbers.extract_number_text(TEXT))
    if not bare.row_count:
        return NumberReading(bare)
    decimal_mark, ambiguous_mark = _infer_decimal_mark(bare, declared, evidence)
    fields: dict[str, Any] = {"decimal_mark": decimal_mark}
    if decimal_mark == "." and is_plain.all() and not declared.notation:
        return NumberReading(frequencies, 1, fields, evidence, ambiguous_mark)
    notation = declared.notation or infer_notation(frequencies, decimal_mark, declared, evidence, is_patient_table)
    parsed = frequencies
    if notation:
        fields |= {"notation": notation, "mixed": bool(notation.pair_step) or len(set(notation.units.values())) > 1}
        is_number = numbers.parse_number_text(TEXT, Column(**fields)).is_not_null()
        parsed = frequencies.filter(is_number).map_texts(numbers.extract_number_text(TEXT))
    normalized = parsed.map_texts(numbers.normalize_number_text(TEXT, decimal_mark))
    plain = normalized.filter(TEXT.cast(pl.Float64, strict=False).is_finite())
    return NumberReading(plain, plain.row_count / frequencies.row_count, fields, evidence, ambiguous_mark)


def _read_clock_times(frequencies: ValueFrequencies, declared: Column) -> NumberReading | None:
    """Read times of day as seconds. A few frequent times, such as those of drug rounds, stay categories."""
    if not frequencies.texts.str.contains(r"^0\d{3}(\d\d)?$|\d[:h時]\d").any():
        return None
    # Digits are a time such as 0830 only if many distinct ones all are and their minutes vary, unlike codes.
    is_compact = (
        len(frequencies.texts) > 30
        and frequencies.texts.str.contains(r"^([01]\d|2[0-3])([0-5]\d){1,2}$").all()
        and frequencies.texts.str.head(2).n_unique() > 1
        and frequencies.get_fraction(TEXT.str.contains(r"^\d\d[3-5]")) > 0.2
    )
    times = frequencies.filter(TEXT.str.contains(r"^(1899-12-3[01][ T])?\d\d?[:h時]\d") | is_compact)
    if times.row_count <= frequencies.row_count / 2 or (times.is_categorical and not declared.is_clock_time):
        return None
    fractions = {
        pattern: times.get_fraction(TEXT.str.contains(f"(^|[ T]){regex}$"))
        for regex, pattern in _CLOCK_PATTERNS.items()
    }
    patterns = sorted(filter(fractions.__getitem__, fractions), key=lambda pattern: -fractions[pattern])
    if times.get_fraction(TEXT.str.contains(r"^\d\D")) > times.get_fraction(TEXT.str.contains(r"^0\d")):
        patterns = [pattern.replace("%", "%-", 1) for pattern in patterns]
    if not (patterns := declared.format if declared.is_clock_time else patterns):
        return None
    seconds = times.map_texts(numbers.parse_clock_time(TEXT, patterns).cast(pl.Int64).cast(pl.String))
    if seconds.row_count < MIN_MATCH_FRACTION * times.row_count:
        return None
    evidence = ["they are times of day, modeled as seconds after midnight"]
    return NumberReading(seconds, seconds.row_count / frequencies.row_count, {"format": patterns}, evidence)


def _infer_decimal_mark(frequencies: ValueFrequencies, declared: Column, evidence: list[str]) -> tuple[str, str | None]:
    """Return the decimal mark, and the column's only mark if that may as well separate thousands, as in 7,350."""
    if declared.is_field_set("decimal_mark"):
        return declared.decimal_mark, None
    marked = frequencies.filter(TEXT.str.contains("[.,]"))
    if not marked.row_count:
        return ".", None
    if not marked.texts.str.contains(_THREE_DIGITS_AFTER_MARK).all():
        if not marked.texts.str.contains(",", literal=True).any():
            return ".", None
        comma_fraction, point_fraction = (
            marked.get_fraction(numbers.parse_number(TEXT, mark).is_not_null()) for mark in ",."
        )
        evidence += [
            f"{comma_fraction:.0%} of marked values parse with a decimal comma, {point_fraction:.0%} with a point"
        ]
        return "," if comma_fraction > point_fraction else ".", None
    mark = marked.texts.str.extract(_THREE_DIGITS_AFTER_MARK)[0]
    other_mark, unmarked = "." if mark == "," else ",", frequencies.filter(TEXT.str.contains(r"^[1-9]\d*$"))
    if declared.type == "decimal" and declared.decimals == 3:
        return mark, None
    if declared.type == "integer" and not marked.texts.str.ends_with("000").all():
        return other_mark, None
    # Under thousands separators, the unmarked numbers end at 999 and the marked ones go on from 1,000.
    hundreds = unmarked.filter(TEXT.str.len_chars() == 3)
    if len(hundreds.texts) >= 3 and marked.get_fraction(TEXT.str.contains(r"^\d\d?\D")) > 0.5:
        evidence.append(f"{hundreds.row_count:,} values below 1,000 have no mark, so the mark separates thousands")
        return other_mark, None
    return ".", mark
