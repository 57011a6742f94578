"""Find the person in one table by how its rows group: a case of an event log, or a key of several columns."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import polars as pl

from ehrsatz.cohort import dates
from ehrsatz.cohort.limits import MIN_COHORT_SIZE
from ehrsatz.identifiers import column_names
from ehrsatz.identifiers.persons import StaticFields, find_composite_person_key
from ehrsatz.identifiers.value_patterns import DATE_PATTERN
from ehrsatz.inference import name_patterns
from ehrsatz.inference.date_patterns import detect_patterns
from ehrsatz.inference.key_profile import MIN_INCLUDED_FRACTION, is_key_like
from ehrsatz.inference.value_frequencies import ValueFrequencies

_MAX_CANDIDATES = 30
_MIN_REPEATED_FRACTION = 0.05
_MAX_TIME_VARIANCE_RATIO = 0.3  # within a case, to that of the whole table
_MAX_SCOPE_POSITION = 6


@dataclass(frozen=True)
class CaseColumn:
    name: str
    case_count: int
    reason: str


def find_case_columns(rows: pl.DataFrame) -> list[CaseColumn]:
    """Return the columns whose repeated values are cases of an event log, coarsest first. `rows` are text.

    A case's rows are adjacent in the file or close in time, and no birth date or sex contradicts one person.
    """
    names = [name for name in rows.columns[:_MAX_CANDIDATES] if _may_be_case_key(rows[name])]
    if not names or (times := _parse_first_time_column(rows)) is None:
        return []
    fields, case_columns = StaticFields(rows), []
    for name in names:
        if fields.is_contradicted(name):
            continue
        keys, case_count = rows[name], rows[name].n_unique()
        events = pl.DataFrame({"key": keys, "time": times.rank()}).drop_nulls()
        groups = events.group_by("key").agg(pl.var("time")).drop_nulls()
        if not groups["time"].sum():  # a key such as a day or a batch, which the time follows from
            continue
        variance_ratio = np.mean(groups["time"].to_numpy()) / np.var(events["time"].to_numpy())
        if keys.rle().len() <= case_count / MIN_INCLUDED_FRACTION:
            case_columns.append(CaseColumn(name, case_count, f"the rows of its {case_count:,} values are adjacent"))
        elif variance_ratio < _MAX_TIME_VARIANCE_RATIO:
            case_columns.append(
                CaseColumn(name, case_count, f"the rows of its {case_count:,} values are close in time")
            )
    return sorted(case_columns, key=lambda column: column.case_count)


def find_case_pair(rows: pl.DataFrame) -> list[str]:
    """Return two leading columns whose rows are adjacent and have fields that neither alone explains, or []."""
    names = [name for name in rows.columns[:_MAX_SCOPE_POSITION] if 1 < rows[name].n_unique() < 0.9 * len(rows)]
    for pair in combinations(names[:3], 2):
        key = rows.select(pl.concat_str(pair, separator="\0").alias("__key")).to_series()
        case_count = key.n_unique()
        is_grouped = (
            MIN_COHORT_SIZE <= case_count <= 0.8 * len(rows) and key.rle().len() <= case_count / MIN_INCLUDED_FRACTION
        )
        if is_grouped and not (fields := StaticFields(rows.with_columns(key))).is_contradicted(key.name):
            explained = {*pair, *fields.list_static_columns(pair[0]), *fields.list_static_columns(pair[1])}
            if len(fields.list_static_columns(key.name) - explained) >= 2:
                return sorted(pair, key=lambda name: rows[name].n_unique())
    return []


def _may_be_case_key(cells: pl.Series) -> bool:
    name, keys = cells.name, cells.drop_nulls().unique()
    has_other_role = (
        name_patterns.is_staff_or_site_name,
        name_patterns.is_code_name,
        name_patterns.is_quantity_name,
        name_patterns.is_time_name,
        name_patterns.is_date_name,
    )
    if cells.count() < 0.9 * len(cells) or not MIN_COHORT_SIZE <= len(keys) <= (1 - _MIN_REPEATED_FRACTION) * len(
        cells
    ):
        return False
    if any(matches(name) for matches in has_other_role) or column_names.has_term(name, "group"):
        return False
    if name_patterns.is_key_name(name):
        return True
    numbers = keys.cast(pl.Int64, strict=False)
    is_measurement = not numbers.has_nulls() and numbers.min() not in (0, 1) and (numbers < 100).any()
    return not is_measurement and keys.to_frame().select(is_key_like(pl.first()).mean()).item() >= MIN_INCLUDED_FRACTION


def _parse_first_time_column(rows: pl.DataFrame) -> pl.Series | None:
    for cells in rows:
        is_date = cells.count() > 0.5 * len(cells) and cells.drop_nulls().head(50).str.contains(DATE_PATTERN).all()
        if is_date and not name_patterns.is_birth_name(cells.name):
            patterns = detect_patterns(
                ValueFrequencies.from_column(cells.head(2000).to_frame().lazy(), cells.name, cells.dtype),
                numeric_patterns=[],
            )
            return cells.to_frame().select(dates.parse_timestamps(pl.first(), patterns)).to_series()
    return None


def find_key_scope(rows: pl.DataFrame, key: str, candidates: list[str], *, expects_unique: bool) -> str | None:
    """Return the one of `candidates`, such as a site, within which `key` numbers the persons, or None.

    `expects_unique` says that the table should have one row for each person.
    """
    if rows[key].drop_nulls().n_unique() > (1 - _MIN_REPEATED_FRACTION) * rows[key].count():
        return None
    is_contradicted = StaticFields(rows).is_contradicted(key)
    for name in filter(candidates.__contains__, rows.columns[:_MAX_SCOPE_POSITION]):
        is_site = name_patterns.is_staff_or_site_name(name) or name_patterns.is_bare_site_name(name)
        if name == key or not (is_contradicted or (is_site and expects_unique)):
            continue
        composite = rows.select(pl.concat_str(name, key, separator="\0").alias("__key")).to_series()
        if name in (fields := StaticFields(rows.with_columns(composite))).all_names:
            continue
        is_unique = composite.count() == composite.n_unique() == len(rows)
        if (is_unique and (is_site or expects_unique)) or (is_contradicted and fields.is_confirmed(composite.name)):
            return name
    return None


def find_composite_key(rows: pl.DataFrame) -> list[str]:
    """Return the columns that together name the person of a table without a key, the most distinct last, or []."""
    names = [name for name in rows.columns if column_names.is_person_name(name) and rows[name].count()]
    births = [name for name in rows.columns if name_patterns.is_birth_name(name) and rows[name].n_unique() > 100]
    if names and births:
        person_count = rows.select(*names, births[0]).n_unique()
        if MIN_COHORT_SIZE <= person_count <= (1 - _MIN_REPEATED_FRACTION) * len(rows):
            return [births[0], *sorted(names, key=lambda name: rows[name].count())]
    return sorted(find_composite_person_key(rows), key=lambda name: rows[name].n_unique())
