"""Tell dates without separators, such as 20130704, from serial numbers, record numbers and amounts."""

import re

import polars as pl

from ehrsatz.cohort import dates
from ehrsatz.inference import name_patterns
from ehrsatz.inference.value_frequencies import MIN_MATCH_FRACTION, TEXT, ValueFrequencies

_YEAR_FIRST_PATTERNS = ["%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S"]
_PATTERNS_BY_WIDTH = {
    6: ["%Y%m", "%m%Y", "%y%m%d", "%d%m%y", "%m%d%y"],
    8: ["%Y%m%d", "%d%m%Y", "%m%d%Y"],
    12: ["%Y%m%d%H%M", "%d%m%Y%H%M", "%m%d%Y%H%M"],
    14: ["%Y%m%d%H%M%S", "%d%m%Y%H%M%S", "%m%d%Y%H%M%S"],
}
_PARTS = (
    r"^(?<digits>[0-9]{8}(?<infix>[ T_-])[0-9]{4}(?:[0-9]{2})?|[0-9]{5,14})"
    r"(?:(?<suffix>\.0|Z)|(?<offset>[+-][01][0-9][03]0)|[ T][0-9]{1,2}:.*)?$"  # pandas adds .0 in a column with nulls
)
_MAX_SAMPLE_SIZE = 1000  # distinct texts
_MIN_DISTINCT_DATES = 20
_MIN_VALID_FRACTION = 0.97  # without a date's name; 4% of random six-digit numbers are valid dates


def list_compact_patterns(column_name: str, frequencies: ValueFrequencies, *, is_declared: bool) -> list[str]:
    """Return the patterns without separators that the column may have. `is_declared`: its type is a date type."""
    is_proposed = is_declared or name_patterns.is_date_name(column_name)
    default_patterns = [*_YEAR_FIRST_PATTERNS, "%m.%Y"] * is_proposed
    numbers = frequencies.filter(TEXT.str.contains(_PARTS))
    if not numbers.row_count or not (is_proposed or _may_be_dates(column_name, numbers, frequencies)):
        return default_patterns
    sample = numbers.texts.gather_every(1 + len(numbers.texts) // _MAX_SAMPLE_SIZE)
    parts = sample.str.extract_groups(_PARTS).struct.unnest().fill_null("")
    infix, suffix, offset = (parts[name].mode().sort()[0] for name in ("infix", "suffix", "offset"))
    sample = parts["digits"].str.replace(r"\D", "")
    widths = (sample.str.len_bytes() + 1) // 2 * 2
    width = int(widths.mode().sort()[-1])
    sample = sample.filter(widths == width)
    has_lost_zeros = bool((sample.str.len_bytes() < width).any())
    scores = {
        pattern: score
        for pattern in _PATTERNS_BY_WIDTH.get(width, [])
        if (score := _score_pattern(sample.str.zfill(width), pattern, is_proposed, is_declared))
    }
    if not scores:
        return default_patterns
    pattern = max(scores, key=scores.__getitem__)
    is_year_first = pattern.startswith("%Y")
    patterns = [*_YEAR_FIRST_PATTERNS, "%Y%m"] if is_year_first else [pattern.replace("%", "%-", has_lost_zeros)]
    return [
        pattern.replace("%H", f"{infix}%H") + ("%z" if offset and "%H" in pattern else suffix) for pattern in patterns
    ]


def _may_be_dates(column_name: str, numbers: ValueFrequencies, frequencies: ValueFrequencies) -> bool:
    predicates = (name_patterns.is_key_name, name_patterns.is_person_key_name, name_patterns.is_record_number_name)
    return len(numbers.texts) > len(frequencies.texts) / 2 and not any(is_key(column_name) for is_key in predicates)


def _score_pattern(texts: pl.Series, pattern: str, is_proposed: bool, is_declared: bool) -> tuple[float, ...] | None:
    """Return a sort key for reading the distinct `texts` with `pattern`, or None if the evidence does not suffice."""
    regex = re.sub(r"%(.)", lambda match: rf"(?<{match[1]}>\d{{{4 if match[1] == 'Y' else 2}}})", pattern)
    fields = texts.str.extract_groups(regex).struct.unnest().cast(pl.Int64)
    is_valid = dates.is_parsable(texts, [pattern])
    if "%Y" in pattern:
        is_valid &= fields["Y"].is_between(1800, 2299)
    # Registries write an unknown day as 00 or 99.
    partial_count = int(fields["d"].is_in([0, 99]).sum()) if "%d" in pattern and "%Y" in pattern else 0
    fields = fields.filter(is_valid)
    valid_fraction = len(fields) / max(len(texts) - partial_count, len(texts) / 2)
    if valid_fraction < (MIN_MATCH_FRACTION if is_proposed else _MIN_VALID_FRACTION):
        return None
    is_spread = _are_spread_like_dates(fields)
    if not (is_spread or is_declared or (is_proposed and "%Y" in pattern)):
        return None
    # 190315 is valid with the year at either end, and a column has fewer years than days.
    return is_spread, valid_fraction, -fields["Y" if "%Y" in pattern else "y"].n_unique()


def _are_spread_like_dates(fields: pl.DataFrame) -> bool:
    """Return whether each field fills its range or is masked. A counter in a record number stays near its start."""

    def is_uniform(field: str, midpoint: int, masks: list[int]) -> bool:
        if field not in fields.columns:
            return True
        values = fields[field]
        return bool(values.is_in(masks).all()) or 0.2 < (values >= midpoint).sum() / len(values) < 0.8

    has_days = "d" in fields.columns and int(fields["d"].to_numpy().max()) >= 28
    is_month_spread = fields["m"].n_unique() >= (3 if has_days else 10)
    return (
        len(fields) >= (_MIN_DISTINCT_DATES if "d" in fields.columns else 12)
        and is_month_spread
        and is_uniform("d", 16, [1, 15] if "Y" in fields.columns else [])
        and is_uniform("M", 30, [0])
        and is_uniform("S", 30, [0])
        and ("H" not in fields.columns or fields["H"].n_unique() > 3 or not fields["M"].sum())
    )
