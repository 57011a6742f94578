"""The dates and times of SPSS, Stata and SAS, which are numbers that only a display format tells from others."""

import re
from datetime import datetime
from typing import Literal, NamedTuple

import polars as pl

type Package = Literal["SPSS", "Stata", "SAS"]
_DAY_SECONDS = 86_400


class _Encoding(NamedTuple):
    format_pattern: str
    dtype: type[pl.DataType]
    unit_seconds: float


_EPOCHS: dict[Package, datetime] = {
    "SPSS": datetime(1582, 10, 14),
    "Stata": datetime(1960, 1, 1),
    "SAS": datetime(1960, 1, 1),
}
_WIDTH = r"\d*(\.\d*)?"
# The first that matches applies.
_ENCODINGS: dict[Package, list[_Encoding]] = {
    "SPSS": [
        _Encoding(rf"(DATETIME|YMDHMS){_WIDTH}", pl.Datetime, 1),
        _Encoding(rf"([AEJS]?DATE|MOYR|QYR|WKYR){_WIDTH}", pl.Date, 1),
        _Encoding(rf"D?TIME{_WIDTH}", pl.Time, 1),
    ],
    "Stata": [
        _Encoding(r"%-?tc[HMS:_.]+(am|AM)?", pl.Time, 0.001),
        _Encoding(r"%-?tc.*", pl.Datetime, 0.001),
        _Encoding(r"%-?t?d.*", pl.Date, _DAY_SECONDS),
    ],
    "SAS": [
        _Encoding(
            rf"(DATETIME|(DATE|MDY)AMPM|DT(DATE|MONYY|YEAR)|(E|B|IS)8601D[TNXZ]|(NL)DATM|EURDFDT){_WIDTH}",
            pl.Datetime,
            1,
        ),
        _Encoding(
            rf"((DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQ)[BCDNPS]?|(NL)?DATE|MONYY|YYMON|JULIAN|(WEEK|WORD)DAT[EX]"
            rf"|(E|B|IS)8601DA|EURDFD[DE]){_WIDTH}",
            pl.Date,
            _DAY_SECONDS,
        ),
        _Encoding(rf"(TIME|HHMM|TOD|TIMEAMPM|(E|B|IS)8601TM){_WIDTH}", pl.Time, 1),
    ],
}


def decode_temporal(numbers: pl.Series, display_format: str, package: Package) -> pl.Series | None:
    """Return `numbers` as dates, timestamps or times of day, or None if `display_format` is none of these."""
    matches = (item for item in _ENCODINGS[package] if re.fullmatch(item.format_pattern, display_format, re.IGNORECASE))
    if (encoding := next(matches, None)) is None:
        return None
    seconds = numbers.cast(pl.Float64) * encoding.unit_seconds
    milliseconds = (seconds * 1000).round().cast(pl.Int64, strict=False)
    if encoding.dtype == pl.Time:  # anything longer than a day is a duration, and stays a number
        is_time_of_day = seconds.is_between(0, _DAY_SECONDS, closed="left").all()
        return (milliseconds * 10**6).cast(pl.Time) if is_time_of_day else None
    timestamps = (milliseconds.cast(pl.Duration("ms")) + _EPOCHS[package]).cast(pl.Datetime("us")).alias(numbers.name)
    # SPSS stores dates in seconds, so a date format may hide a time of day.
    has_time_of_day = package == "SPSS" and (timestamps.dt.truncate("1d") != timestamps).any()
    return timestamps if encoding.dtype == pl.Datetime or has_time_of_day else timestamps.dt.date()
