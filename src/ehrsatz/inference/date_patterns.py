"""Detection of the strftime patterns of a column's texts."""

import re
from functools import cache
from itertools import product

import polars as pl

from ehrsatz.cohort import dates
from ehrsatz.inference.value_frequencies import TEXT, ValueFrequencies

_DAY_PATTERNS = [
    *(f"{year}{separator}%m{separator}%d" for year, separator in product(("%Y", "%y"), "-/.")),
    *(
        separator.join((*order, year))
        for year, separator, order in product(("%Y", "%y"), "/.-", (("%d", "%m"), ("%m", "%d")))
        if (separator, order[0]) != (".", "%m")  # no country puts the month first with dots
    ),
    *(
        separator.join(("%d", month, year))
        for year, month, separator in product(("%Y", "%y"), ("%b", "%B"), (" ", "-", "", "/"))
    ),
    *(
        pattern.replace("%b", month)
        for month in ("%b", "%B")
        for pattern in ("%b %d, %Y", "%b %d %Y", "%b-%d-%Y", "%d %b, %Y", "%d. %b %Y", "%Y-%b-%d", "%Y %b %d")
    ),
    *("%d.%b%Y", "%d de %b de %Y", "%d %b %Y \u0433.", "%d. %m. %Y", "%d.%m.%Y.", "%Y.%m.%d.", "%Y. %m. %d."),
    *("%dth %B %Y", "%dth %b %Y", "%dth of %B %Y", "%B %dth, %Y", "%b %dth, %Y", "%B %dth %Y", "%b %dth %Y"),
    *("%A, %B %d, %Y", "%A, %d %B %Y", "%A %d %B %Y", "%a, %d %b %Y", "%a %d %b %Y", "%a %b %d %Y"),
    *("%Y年%m月%d日", "%Y년 %m월 %d일", "%Y년%m월%d일", "%d %m %Y", "%Y %m %d", "%a %b %d %H:%M:%S %Y"),
]
_MONTH_PATTERNS = [
    *("%Y-%m", "%Y/%m", "%m/%Y", "%m-%Y", "%b %Y", "%B %Y", "%b-%Y", "%B-%Y", "%b/%Y", "%b%Y", "%b-%y", "%Y-%b"),
    *("%b de %Y", "%Y年%m月", "%Y년 %m월", "%YM%m"),
]
_TIME_PATTERNS = [
    *(
        f"{separator}%H:%M{seconds}{zone}"
        for zone, separator, seconds in product(("", "Z", "%:z", " %:z"), (" ", "T", ", "), (":%S", "", ":%S%.f"))
    ),
    *(
        f"{separator}%I:%M{seconds}{space}%p"
        for separator, seconds, space in product((" ", ", "), ("", ":%S"), (" ", ""))
    ),
    *(":%H:%M:%S", "T%H", " %H.%M", " %H.%M.%S", " %Hh%M", " %H時%M分", "%H時%M分", " %H时%M分", " %H시 %M분"),
    *(" - %H:%M", ":%H:%M", ":%H:%M:%S%.f", "-%H.%M.%S%.f", " %I.%M.%S %p", " %I.%M.%S%.f %p", " %I:%M:%S%.f%p"),
]
_TIME_SUFFIX = re.compile(r"(?<=0)( ([A-Z]{2,3}T|UTC|MSK|Uhr|h|hrs|uur))?$")  # such as the name of a time zone
_UNKNOWN_FIELDS = ["00", "99", "--", "??", "XX", "xx", "UN", "UK", "NK", "UNK", "XXX", "---"]
_PLAUSIBLE_YEAR = r"(^\d{0,2}|\D)(1[89]|2[012])\d\d(\d\d)?(\D|$)"
_MAX_TIMESTAMP_LENGTH = 60  # bytes
_MIN_DATE_FRACTION = 0.02  # below this, bare years and serials are numbers, and the few dates among them are errors


def detect_patterns(frequencies: ValueFrequencies, numeric_patterns: list[str]) -> list[str]:
    """Return the patterns that parse the most rows, most frequent first. `numeric_patterns` are tried too."""
    date_patterns = [*_DAY_PATTERNS, *_MONTH_PATTERNS, *numeric_patterns]
    templates = _list_templates(frequencies.filter(TEXT.str.contains(_join_regexes(tuple(date_patterns)))))
    if not templates:
        return []
    suffixes = sorted({"", *(match[0] for template in templates if (match := _TIME_SUFFIX.search(template)))})
    time_patterns = [pattern + suffix for suffix in suffixes[:5] for pattern in _TIME_PATTERNS]
    candidates = [
        date_pattern + time_pattern
        for date_pattern in date_patterns
        if any(re.match(dates.build_regex(date_pattern), template) for template in templates)
        for time_pattern in ["", *time_patterns * (dates.get_precision(date_pattern) == "day")]
        if _matches_any(date_pattern + time_pattern, templates)
    ]
    masks = {pattern: _find_matches(frequencies.texts, pattern) for pattern in candidates}
    # One column never mixes orders of fields: cells in another order are errors to report.
    orders = {pattern: "y" if pattern.startswith("%y") else dates.get_leading_field(pattern) for pattern in masks}
    orders |= {pattern: None for pattern in masks if pattern.startswith(tuple(numeric_patterns))}
    preference = "ydm" if "y" in orders.values() and _ends_with_day(frequencies) else "dm"
    selections = [
        _select_patterns(
            frequencies, {pattern: masks[pattern] for pattern in masks if orders[pattern] in (None, order)}
        )
        for order in preference
        if order == "d" or order in orders.values()
    ]
    matches, unmatched = min(selections, key=lambda selection: selection[1].row_count)
    if matches and 0 < unmatched.row_count <= (1 - _MIN_DATE_FRACTION) * frequencies.row_count:
        templates = _list_templates(unmatched)
        candidates = [*_list_partial_patterns(next(iter(matches))), dates.SERIAL, dates.SERIAL_WITH_TIME]
        masks = {
            pattern: _find_matches(unmatched.texts, pattern)
            for pattern in candidates
            if _matches_any(pattern, templates)
        }
        matches |= _select_patterns(unmatched, masks)[0]
    patterns = sorted(matches, key=lambda pattern: -matches[pattern].row_count)
    return [_select_output_variant(matches[pattern].texts.head(2000), pattern) for pattern in patterns]


def _ends_with_day(frequencies: ValueFrequencies) -> bool:
    """Return whether, in dates such as 15-11-24, the last field is distributed like a day and the first is not."""
    fields = frequencies.texts.str.extract_groups(r"^([0-9]{2})\D\d\d?\D([0-9]{2})\b").struct.unnest().drop_nulls()
    first, last = (set(field.unique().cast(pl.Int64)) for field in fields)
    covers_month = len(last) >= 24 and max(last) >= 28 and 1 < len(first) < len(last)
    return last <= set(range(1, 32)) and (covers_month or sum(value > 31 for value in first) > 1)


@cache
def _join_regexes(patterns: tuple[str, ...]) -> str:
    return "|".join(map(dates.build_regex, patterns)).replace(r"\d", "[0-9]")


def _list_templates(frequencies: ValueFrequencies) -> list[str]:
    """Replace every digit with 0, which leaves few distinct templates however many dates there are."""
    zeroed = frequencies.texts.str.replace_all(r"\d", "0")
    return zeroed.filter(zeroed.str.len_bytes() <= _MAX_TIMESTAMP_LENGTH).unique().to_list()


def _matches_any(pattern: str, templates: list[str]) -> bool:
    regex = re.compile(dates.build_regex(pattern.replace("99", "00")))
    return any(map(regex.fullmatch, templates))


def _find_matches(texts: pl.Series, pattern: str) -> pl.Series:
    """Return a mask of the `texts` that `pattern` parses. A titre of 1/5000 is no month, and 1234 no serial."""
    is_match = dates.is_parsable(texts, [pattern])
    if pattern in (dates.SERIAL, dates.SERIAL_WITH_TIME):
        return is_match & texts.str.contains(r"^([3-9]\d{3}|[1-5]\d{4})(\D|$)")
    if dates.get_precision(pattern) in ("year", "month") and "%Y" in pattern:
        return is_match & texts.str.contains(_PLAUSIBLE_YEAR)
    return is_match


def _select_patterns(
    frequencies: ValueFrequencies, masks: dict[str, pl.Series]
) -> tuple[dict[str, ValueFrequencies], ValueFrequencies]:
    """Cover the texts greedily with the patterns in `masks`. Return each pattern's texts, and the remainder."""
    matches, is_unmatched = {}, frequencies.texts.is_not_null()
    while masks:
        best = max(masks, key=lambda pattern: (masks[pattern] & is_unmatched).sum())
        if not (is_new := masks[best] & is_unmatched).any():
            break
        matches[best], is_unmatched = frequencies.filter(is_new), is_unmatched & ~is_new
    return matches, frequencies.filter(is_unmatched)


def _list_partial_patterns(pattern: str) -> list[str]:
    """Return the patterns of dates whose day, or day and month, are omitted or replaced with a placeholder."""
    date_pattern = re.split(r"[ T,:]*%[HI]", pattern)[0]
    without_day = [date_pattern.replace("%d", placeholder) for placeholder in _UNKNOWN_FIELDS]
    without_month = [re.sub("%[mbB]", *pair) for pair in product(_UNKNOWN_FIELDS, without_day)]
    return ["%Y", "%Y年", "%Y년", "%m.%Y", "%Y.%m", *without_month, *without_day]


def _select_output_variant(texts: pl.Series, pattern: str) -> str:
    """Return the variant of `pattern` (zero padding, case, fraction digits) that best round-trips `texts`."""
    variants = [pattern]
    substitutions = [("%d", "%-d"), ("%m", "%-m"), ("%H", "%-H"), ("%I", "%-I"), ("%b", "%^b"), ("%B", "%^B")]
    for old, new in [*substitutions, *(("%.f", f"%.{digits}f") for digits in (3, 6, 9))]:
        variants += [variant.replace(old, new) for variant in variants if old in variant]
    rows = texts.to_frame("text").with_columns(timestamp=dates.parse_timestamps(TEXT, [pattern]))
    if dates.has_utc_offset(pattern):
        rows = rows.with_columns(TEXT.str.replace(dates.UTC_OFFSET + "$", "+00:00"))
    match_counts = [
        (dates.format_timestamps(pl.col("timestamp"), variant) == TEXT).sum().alias(variant) for variant in variants
    ]
    scores = rows.select(match_counts).row(0, named=True)
    return max(variants, key=scores.__getitem__)
