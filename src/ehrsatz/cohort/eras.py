"""Japanese era years, and their translation to and from Gregorian years."""

from datetime import datetime

import polars as pl

KANJI_NAMES, LATIN_NAMES = ["明治", "大正", "昭和", "平成", "令和"], ["M", "T", "S", "H", "R"]
_STARTS = [
    datetime(1868, 1, 25),
    datetime(1912, 7, 30),
    datetime(1926, 12, 25),
    datetime(1989, 1, 8),
    datetime(2019, 5, 1),
]
ERA_YEAR = rf"^({'|'.join(KANJI_NAMES + LATIN_NAMES)}) ?(\d\d?|元)"


def translate_to_gregorian(text: pl.Expr) -> pl.Expr:
    offsets = dict(zip(KANJI_NAMES + LATIN_NAMES, [start.year - 1 for start in _STARTS] * 2, strict=True))
    offset = text.str.extract(ERA_YEAR, 1).replace_strict(offsets, default=None, return_dtype=pl.Int64)
    year = offset + text.str.extract(ERA_YEAR, 2).replace("元", "1").cast(pl.Int64, strict=False)
    return pl.coalesce(year.cast(pl.String) + text.str.replace(ERA_YEAR, ""), text)


def translate_from_gregorian(text: pl.Expr, timestamp: pl.Expr, era_names: list[str]) -> pl.Expr:
    """Replace the year that starts `text`, which spells `timestamp`."""
    year = timestamp.dt.year().cast(pl.String)
    for name, start in zip(era_names, _STARTS, strict=False):
        year = (
            pl.when(timestamp >= start)
            .then(name + (timestamp.dt.year() - start.year + 1).cast(pl.String))
            .otherwise(year)
        )
    return pl.when(text.str.contains(r"^\d{4}")).then(year + text.str.slice(4)).otherwise(text)
