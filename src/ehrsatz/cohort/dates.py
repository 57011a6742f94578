"""Parsing and formatting of dates with strftime patterns."""

import re
from collections.abc import Mapping
from functools import cache

import polars as pl

UNKNOWN_DAY = r"^(\d{4}[-/.]\d\d?[-/.])00$"  # registries write an unknown day as 00; it is parsed as day 15
UTC_OFFSET = r"(Z|[+-]\d\d(?::?\d\d)?)"
SERIAL, SERIAL_WITH_TIME = (
    "serial",
    "serial_time",
)  # patterns for a spreadsheet's day count, without and with a fraction
SERIAL_EPOCH = 25_569  # the serial of 1970-01-01
NATIVE_PATTERNS = ["%Y-%m-%d", "%Y-%m-%d %H:%M:%S%.f"]  # of a Date or Datetime that is cast to text
PRECISIONS = ("year", "month", "day", "time")

_DIRECTIVE_REGEXES = {
    "Y": r"\d{4}", "y": r"\d\d", "m": r"\d\d?", "d": r"\d\d?", "H": r"\d\d?", "I": r"\d\d?", "M": r"\d\d", "S": r"\d\d",
    "b": "[A-Za-z]{3}", "B": "[A-Za-z]{3,9}", "a": "[A-Za-z]{3}", "A": "[A-Za-z]{6,9}", "p": "[AaPp][Mm]",
    "f": r"(\.\d+)?", "z": UTC_OFFSET,
}  # fmt: skip
_SERIAL_REGEXES = {SERIAL: r"^\d{4,5}(\.0+)?", SERIAL_WITH_TIME: r"^\d{4,5}([.,]\d+)?"}
_DIRECTIVE = re.compile(r"%[-^:.\d]*([A-Za-z])|(.)")
_ADJACENT_FIELDS = re.compile(r"(%-?[YymdHMS]){2,}")
_OFFSET_DIRECTIVE = re.compile(r"%:?z$")
_ORDINAL_DAY = "dth"  # in a pattern such as "%dth %B %Y", where "th" also stands for "st", "nd" and "rd"
_DAY = 86_400  # seconds


@cache
def build_regex(pattern: str) -> str:
    """Return a prefix regex for `pattern`. The parser alone would accept the 20 of 03/04/20 as a four-digit year."""
    pattern = _ADJACENT_FIELDS.sub(lambda match: re.sub("%[mdH]", "%M", match[0]), pattern)  # these have two digits
    parts = (
        _DIRECTIVE_REGEXES.get(directive, ".+") if directive else re.escape(literal)
        for directive, literal in _DIRECTIVE.findall(pattern)
    )
    return _SERIAL_REGEXES.get(pattern) or "^" + "".join(parts).replace(r"\ ", " +").replace("?th", "?(st|nd|rd|th)")


def get_precision(pattern: str) -> str:
    """Return the element of `PRECISIONS` that `pattern` spells out."""
    if pattern in _SERIAL_REGEXES:
        return "day" if pattern == SERIAL else "time"
    directives = {directive for directive, _ in _DIRECTIVE.findall(pattern)}
    groups = {"time": "HIMRTXcs", "day": "dejDFvx", "month": "mbBh"}
    return next((precision for precision, letters in groups.items() if directives & set(letters)), "year")


def has_time_of_day(pattern: str) -> bool:
    return get_precision(pattern) == "time"


def has_utc_offset(pattern: str) -> bool:
    return _OFFSET_DIRECTIVE.search(pattern) is not None


def parse_timestamps(text: pl.Expr, patterns: list[str], first_year: int | None = None) -> pl.Expr:
    """Parse each cell with the first matching pattern, as local clock time. Unmatched cells become null.

    A two-digit year falls in the 100 years from `first_year`. A year or month among finer dates stands for its middle.
    """
    text = text.str.replace(UNKNOWN_DAY, "${1}15")
    finest = max(map(get_precision, patterns), key=PRECISIONS.index, default=None)
    parsed = [_parse_pattern(text, pattern, first_year, get_precision(pattern) != finest) for pattern in patterns]
    return pl.coalesce(parsed) if parsed else pl.lit(None, pl.Datetime("us"))


def _parse_pattern(text: pl.Expr, pattern: str, first_year: int | None, use_midpoint: bool) -> pl.Expr:
    text = pl.when(text.str.contains(build_regex(pattern) + "$")).then(text)
    if pattern in _SERIAL_REGEXES:
        days = text.str.replace(",", ".").cast(pl.Float64, strict=False) - SERIAL_EPOCH
        return ((days * _DAY).round().cast(pl.Int64) * 1_000_000).cast(pl.Datetime("us"))
    if pattern.startswith("%-") and (fields := _ADJACENT_FIELDS.match(pattern)):  # restore a dropped leading zero
        digit_count = 2 * (fields[0].count("%") + fields[0].count("Y"))
        text = pl.when(text.str.contains(rf"^\d{{{digit_count}}}")).then(text).otherwise("0" + text)
        pattern = pattern.replace("%-", "%")
    if has_utc_offset(pattern):
        text, pattern = text.str.replace(UTC_OFFSET + "$", ""), _OFFSET_DIRECTIVE.sub("", pattern)
    if _ORDINAL_DAY in pattern:
        text = text.str.replace(r"(\d)(st|nd|rd)", "${1}th")
    if pattern.endswith("H"):
        text, pattern = text + ":00", pattern + ":%M"
    elif (precision := get_precision(pattern)) == "month":
        text, pattern = text + ("|15" if use_midpoint else "|01"), pattern + "|%d"
    elif precision == "year":
        text, pattern = text + ("|07|01" if use_midpoint else "|01|01"), pattern + "|%m|%d"
    pattern = re.sub(r"%\.\df", "%.f", pattern.replace("%^", "%"))
    timestamp = text.str.to_datetime(pattern, time_unit="us", strict=False).dt.replace_time_zone(None)
    if first_year is None or "%y" not in pattern:
        return timestamp
    century_count = (first_year + 99 - timestamp.dt.year()) // 100
    return timestamp.dt.offset_by((century_count * 100).cast(pl.String) + "y")


def format_timestamps(timestamp: pl.Expr, pattern: str, utc_offsets: Mapping[str, str] | None = None) -> pl.Expr:
    """Format local clock times. `utc_offsets` maps each MM-DD on which the offset changes to the new offset."""
    if pattern in _SERIAL_REGEXES:
        days = timestamp.dt.epoch("s") / _DAY + SERIAL_EPOCH
        return (days.floor().cast(pl.Int64) if pattern == SERIAL else days.round(8)).cast(pl.String)
    if utc_offsets and has_utc_offset(pattern):
        offset, month_and_day = pl.lit("+00:00"), timestamp.dt.to_string("%m-%d")
        for start, offset_text in sorted(utc_offsets.items()):
            offset = pl.when(month_and_day >= start).then(pl.lit(offset_text)).otherwise(offset)
        return format_timestamps(timestamp, _OFFSET_DIRECTIVE.sub("", pattern)) + offset
    text = timestamp.dt.replace_time_zone("UTC").dt.to_string(pattern.replace("%^", "%"))
    for digit, suffix in enumerate(("st", "nd", "rd") if _ORDINAL_DAY in pattern else (), 1):
        text = text.str.replace(rf"\b([023]?{digit})th", "${1}" + suffix)
    return text.str.to_uppercase() if "%^" in pattern else text


def get_leading_field(pattern: str) -> str | None:
    """Return "d" or "m" if `pattern` starts with day and month as numbers, in that or the other order."""
    match = re.match(r"%-?([dm])[-/.]? ?%-?[dm]", pattern)
    return match[1] if match else None


def swap_day_and_month(pattern: str) -> str:
    """Return `pattern` with day and month exchanged, unless no country writes it so, as with dots."""
    if not re.match(r"%-?[dm][-/]?%-?[dm]", pattern):
        return pattern
    return re.sub(r"%(-?)([dm])", lambda match: f"%{match[1]}{'m' if match[2] == 'd' else 'd'}", pattern)


def is_parsable(texts: pl.Series, patterns: list[str]) -> pl.Series:
    if not patterns:
        return pl.repeat(False, len(texts), eager=True)
    return texts.to_frame("text").select(parse_timestamps(pl.col("text"), patterns).is_not_null()).to_series()
