"""Decide whether a column holds dates, and infer their spelling."""

from collections import Counter
from datetime import date, timedelta
from itertools import combinations, product
from typing import Any

import polars as pl

from ehrsatz.cohort import conversion, dates, eras, month_names
from ehrsatz.cohort.column import DATE_TYPES, Column
from ehrsatz.cohort.numbers import SPREADSHEET_DAY_ZERO
from ehrsatz.inference import name_patterns
from ehrsatz.inference.compact_dates import list_compact_patterns
from ehrsatz.inference.date_patterns import detect_patterns
from ehrsatz.inference.date_placeholders import IS_FILLER, find_placeholder_dates
from ehrsatz.inference.value_frequencies import MIN_FREQUENT_ROWS, MIN_MATCH_FRACTION, TEXT, ValueFrequencies

# Stricter than `is_date_name`, which also matches times, counts of days and birth weights.
_is_calendar_name = name_patterns.NamePattern(
    r"(?<!up)(?<!candi)(?<!vali)date|datum|dato$|fecha|tarih|дата|日付|日期|年月日|[^\x00-\x7f]日$|날짜|일자|timestamp"
    r"|(^|_)(dt|dob|dod|data|born|birthday|seen|enrolled|admitted|discharged|diagnosed|died|onset)(_|$)|_(on|at)$"
)
_is_measure_name = name_patterns.NamePattern(r"(^|_)(days|age|cost|charges?|amount|count|id|key|code|no|number)(_|$)")
_HAS_DIGIT = TEXT.str.contains(r"\d")
_MAX_WORD_COUNT = 20  # distinct texts such as "ongoing" in a column of dates
_WEEKS = range(53)


def infer_date_fields(
    column_name: str, frequencies: ValueFrequencies, dtype: pl.DataType, declared: Column, evidence: list[str]
) -> dict[str, Any]:
    """Return the `Column` fields of a column of dates, or {} for any other.

    `frequencies` has no missing values. The field `placeholders` lists all its texts that stand in for a date.
    """
    is_declared = declared.is_field_set("type")
    if (is_declared and declared.type not in DATE_TYPES) or not conversion.is_text_convertible(dtype):
        return {}
    if dtype.is_temporal() and dtype != pl.Time:
        evidence.append("the file stores it as dates")
        is_placeholder = find_placeholder_dates(frequencies, dates.parse_timestamps(TEXT, dates.NATIVE_PATTERNS))
        return {
            "type": "date" if dtype == pl.Date else "timestamp",
            "resolution": _infer_resolution(frequencies.filter(~is_placeholder), dates.NATIVE_PATTERNS),
            "placeholders": frequencies.texts.filter(is_placeholder).to_list(),
        }
    if not is_declared and len(frequencies.texts) and frequencies.texts.str.contains(SPREADSHEET_DAY_ZERO).all():
        return {}  # times of day
    is_filler = IS_FILLER | TEXT.is_in(declared.placeholders)
    reasons: list[str] = []
    if not (fields := _infer_text_fields(column_name, frequencies.filter(~is_filler), declared, reasons)):
        return {}
    is_placeholder = find_placeholder_dates(frequencies, conversion.parse_date_text(TEXT, Column(**fields)))
    if is_placeholder.any():  # their spelling and precision say nothing about the dates
        remaining, remaining_reasons = frequencies.filter(~is_placeholder).filter(~is_filler), list[str]()
        if remaining_fields := _infer_text_fields(column_name, remaining, declared, remaining_reasons):
            fields, reasons = remaining_fields, remaining_reasons
    evidence += reasons
    return fields | {"placeholders": frequencies.filter(is_filler | is_placeholder).texts.to_list()}


def _infer_text_fields(
    column_name: str, frequencies: ValueFrequencies, declared: Column, evidence: list[str]
) -> dict[str, Any]:
    is_declared = declared.is_field_set("type")
    names = declared.month_names or _infer_month_names(frequencies)
    normalized = frequencies.map_texts(month_names.translate_to_english(TEXT)) if names else frequencies
    era_names = declared.era_names or _infer_era_names(normalized)
    normalized = normalized.map_texts(eras.translate_to_gregorian(TEXT)) if era_names else normalized
    patterns = (
        declared.format
        or detect_patterns(normalized, list_compact_patterns(column_name, normalized, is_declared=is_declared))
        or _detect_serials(column_name, normalized, is_declared)
    )
    if not (patterns or is_declared):
        return {}
    words, matches = normalized.filter(~_HAS_DIGIT), normalized.filter(dates.is_parsable(normalized.texts, patterns))
    has_few_words = len(words.texts) <= _MAX_WORD_COUNT and len(matches.texts) > _MAX_WORD_COUNT
    min_row_count = MIN_MATCH_FRACTION * (normalized.row_count - words.row_count * has_few_words)
    if not is_declared and (matches.row_count < max(min_row_count, 1) or _are_year_ranges(matches)):
        return {}
    evidence.append(
        f"{matches.row_count / max(normalized.row_count, 1):.0%} of {normalized.row_count:,} values are dates"
    )
    if {dates.SERIAL, dates.SERIAL_WITH_TIME} & set(patterns):
        evidence.append("numbers in the range of spreadsheet serial dates are read as such")
    has_partial_dates = _has_frequent_precisions(matches, patterns, evidence)
    return {
        "type": "timestamp" if any(map(dates.has_time_of_day, patterns)) else "date",
        "format": patterns,
        "month_names": names,
        "era_names": era_names,
        "resolution": _infer_resolution(matches, patterns),
        "utc_offsets": _infer_utc_offsets(matches, patterns, evidence),
        "mixed": has_partial_dates or (words.row_count > 0 and not is_declared),
    }


def _infer_month_names(frequencies: ValueFrequencies) -> list[str]:
    """Return the product's spelling of the months that matches most rows, or [] if strftime knows them all."""
    words = frequencies.filter(TEXT.str.contains(r"^(\d{1,4}\D{0,4})?\p{L}{3,}\D{0,5}\d\d"))
    if not words.row_count:
        return []
    counts = {
        word: row_count
        for word, row_count in words.map_texts(TEXT.str.extract(month_names.MONTH_WORD)).counts.iter_rows()
        if word.lower().rstrip(".") in month_names.ABBREVIATION_BY_WORD
    }
    if all(word.title() in (*month_names.ENGLISH_ABBREVIATIONS, *month_names.ENGLISH_NAMES) for word in counts):
        return []
    variants = (
        [change_case(name).rstrip(dot) for name in names]
        for names, change_case, dot in product(month_names.SPELLINGS, (str.title, str.lower, str.upper), ("", "."))
    )
    return max(variants, key=lambda names: sum(counts.get(name, 0) for name in names))


def _infer_era_names(frequencies: ValueFrequencies) -> list[str]:
    """Return the usual spelling of the Japanese eras, or [] if no date has one. H10.1 alone is an ICD code."""
    matches = frequencies.filter(TEXT.str.contains(eras.ERA_YEAR + r"(年|[./-]\d\d?[./-]\d)"))
    if not matches.row_count:
        return []
    return eras.LATIN_NAMES if matches.get_fraction(TEXT.str.contains("^[A-Z]")) > 0.5 else eras.KANJI_NAMES


def _detect_serials(column_name: str, frequencies: ValueFrequencies, is_declared: bool) -> list[str]:
    """Return the serial pattern if the name proposes a date and the numbers are a spreadsheet's count of days."""
    if not (is_declared or (_is_calendar_name(column_name) and not _is_measure_name(column_name))):
        return []
    serial = TEXT.str.replace(",", ".").cast(pl.Float64, strict=False)
    max_serial = (date.today() - date(1970, 1, 1)).days + dates.SERIAL_EPOCH + 3650
    # Recent dates that count from 1960 or 1970, as in SAS and R, stay below the serial of 1970.
    min_median = 10_000 if is_declared or name_patterns.is_birth_name(column_name) else dates.SERIAL_EPOCH
    numbers = frequencies.filter(_HAS_DIGIT)
    if (
        numbers.get_fraction(serial.is_between(3000, max_serial)) < 0.99
        or numbers.get_fraction(serial > min_median) < 0.5
    ):
        return []
    return [dates.SERIAL_WITH_TIME if numbers.get_fraction(serial % 1 > 0) else dates.SERIAL]


def _are_year_ranges(frequencies: ValueFrequencies) -> bool:
    """Return whether every text is like 2010-11, a financial year and not November."""
    return all(
        len(text) == 7 and text[:4].isdecimal() and text[5:] == f"{(int(text[:4]) + 1) % 100:02}"
        for text in frequencies.texts.head(20)
    )


def _has_frequent_precisions(frequencies: ValueFrequencies, patterns: list[str], evidence: list[str]) -> bool:
    """Return whether enough dates have another precision than the usual one for that to be modeled."""
    if len(set(map(dates.get_precision, patterns))) < 2:
        return False
    row_counts = Counter[str]()
    for pattern in patterns:
        is_match = dates.is_parsable(frequencies.texts, [pattern])
        row_counts[dates.get_precision(pattern)] += frequencies.filter(is_match).row_count
        frequencies = frequencies.filter(~is_match)
    evidence.append("precisions: " + ", ".join(f"{count:,} to the {name}" for name, count in row_counts.most_common()))
    # Some programs omit the time of the few timestamps that fall on midnight.
    min_counts = {"day": max(0.01 * row_counts["time"], MIN_FREQUENT_ROWS)}
    return any(count >= min_counts.get(name, MIN_FREQUENT_ROWS) for name, count in row_counts.most_common()[1:])


def _infer_resolution(frequencies: ValueFrequencies, patterns: list[str]) -> str:
    """Return the coarsest unit of the dates. De-identification often truncates them, and synthetic dates must match."""
    timestamps = frequencies.counts.with_columns(text=dates.parse_timestamps(TEXT, patterns))["text"].drop_nulls()
    units = {"year": "1y", "month": "1mo", "day": "1d", "minute": "1m"}
    return next(
        (resolution for resolution, unit in units.items() if (timestamps.dt.truncate(unit) == timestamps).all()),
        "second",
    )


def _infer_utc_offsets(frequencies: ValueFrequencies, patterns: list[str], evidence: list[str]) -> dict[str, str]:
    """Return the usual offset, and the run of weeks in which a second frequent offset prevails."""
    if not (patterns := list(filter(dates.has_utc_offset, patterns))):
        return {}
    rows = frequencies.counts.select(
        "row_count",
        offset=TEXT.str.extract(dates.UTC_OFFSET + "$"),
        week=(dates.parse_timestamps(TEXT, patterns).dt.ordinal_day() - 1) // 7,
    ).drop_nulls()
    totals = rows.group_by("offset").agg(pl.sum("row_count")).sort("row_count", "offset", descending=True)
    if totals.is_empty():
        return {}
    evidence.append(f"local clock times are modeled; distinct UTC offsets: {len(totals)}")
    offsets = {"01-01": totals["offset"][0]}
    if len(totals) == 1 or totals["row_count"][1] < max(0.05 * totals["row_count"][0], MIN_FREQUENT_ROWS):
        return offsets
    first, second = totals["offset"].head(2)
    sign = pl.col("offset").replace_strict({first: -1, second: 1}, default=0)
    gains = Counter(dict(rows.group_by("week").agg((sign * pl.col("row_count")).sum()).iter_rows()))
    # The second offset holds inside a run of weeks, or outside it if its season spans the new year.
    choices = [
        (inside if is_inside else gains.total() - inside, is_inside, start, stop)
        for start, stop in combinations(range(len(_WEEKS) + 1), 2)
        for inside in [sum(gains[week] for week in _WEEKS[start:stop])]
        for is_inside in (True, False)
    ]
    gain, is_inside, start, stop = max(choices)
    if gain < MIN_FREQUENT_ROWS:
        return offsets
    outer, inner = (first, second) if is_inside else (second, first)
    changes = {0: outer} | {start: inner} | ({stop: outer} if stop in _WEEKS else {})
    return {f"{date(2001, 1, 1) + timedelta(weeks=week):%m-%d}": offset for week, offset in changes.items()}
