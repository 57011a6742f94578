"""Detect tables that need normalization: code lists across columns, repeated static columns and one-to-one tables."""

import re
from collections import defaultdict

import numpy as np
import polars as pl

from ehrsatz.cohort.blocks import count_rows
from ehrsatz.cohort.column import Column
from ehrsatz.cohort.conversion import ALWAYS_MISSING_PATTERN
from ehrsatz.cohort.linking import PATIENT
from ehrsatz.cohort.schema import Table
from ehrsatz.core.messages import format_count, log_warning
from ehrsatz.inference import name_patterns
from ehrsatz.inference.column_types import TEXT, ValueFrequencies, infer_column

MIN_CONFORMING_FRACTION = 0.98
_MIN_REPEATED_ROWS = 20
_NUMBERED_NAME = re.compile(r"(.*?[^\W\d_].*?)[\W_]*(\d{1,3})")


def find_numbered_lists(frame: pl.LazyFrame) -> dict[str, list[str]]:
    """Return, by stem, column groups such as dx01 to dx15 that fill from the left and hold codes, not measurements."""
    dtypes = frame.collect_schema()
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for column_name in dtypes:
        if (match := _NUMBERED_NAME.fullmatch(column_name)) and not dtypes[column_name].is_nested():
            groups[match[1]][int(match[2])] = column_name
    lists = {}
    for stem, name_by_number in groups.items():
        columns = [name_by_number[number] for number in sorted(name_by_number)]
        if (
            len(name_by_number) < 3
            or max(name_by_number) - min(name_by_number) >= len(name_by_number)
            or name_patterns.is_identifier_name(stem)
        ):
            continue
        text = pl.col(columns).cast(pl.String).str.strip_chars()
        non_null_mask = (
            frame.select((text != "").and_(~text.str.contains(ALWAYS_MISSING_PATTERN)).fill_null(False))
            .collect()
            .to_numpy()
        )
        is_left_aligned = (
            np.sum(non_null_mask[:, 1:] & ~non_null_mask[:, :-1]) <= (1 - MIN_CONFORMING_FRACTION) * non_null_mask.sum()
        )
        if is_left_aligned and non_null_mask[:, -1].sum() < 0.8 * non_null_mask[:, 0].sum():
            frequencies = ValueFrequencies.merge(
                [ValueFrequencies.from_column(frame, name, dtypes[name]) for name in columns]
            )
            if len(frequencies.texts) > 5 and infer_list_item_column(stem, frequencies, Column()).type in (
                "code",
                "category",
            ):
                lists[stem] = columns
    return lists


def infer_list_item_column(stem: str, frequencies: ValueFrequencies, declared: Column) -> Column:
    """Infer the column type of a list's items from their combined `frequencies`."""
    if name_patterns.is_code_list_name(stem) and not declared.is_field_set("type"):
        declared = declared.model_copy(update={"type": "code"})
    if declared.separator:  # "Not Available" is not two codes
        is_missing = TEXT.str.contains(ALWAYS_MISSING_PATTERN)
        frequencies = ValueFrequencies.merge(
            [frequencies.filter(~is_missing).split(declared.separator), frequencies.filter(is_missing)]
        )
    return infer_column(stem, frequencies, pl.String(), declared, is_patient_table=False)


def find_static_columns(table_name: str, table: Table, rows: pl.DataFrame, all_rows: pl.LazyFrame) -> list[str]:
    """Return the columns that vary between patients but not within one. `rows` is a sample of `all_rows`."""
    candidates = [name for name, column in table.columns.items() if column.is_modeled and rows[name].n_unique() > 1]
    multi_row_groups = rows.filter(pl.len().over(PATIENT) > 1).group_by(PATIENT)
    if (
        not candidates
        or len(
            distinct_counts := multi_row_groups.agg(
                pl.when(pl.col(candidates).count() > 0).then(pl.col(candidates).n_unique())
            )
        )
        < 10
    ):
        return []
    static_columns = [
        name
        for name in candidates
        if (distinct_counts[name] == 1).sum() >= max(MIN_CONFORMING_FRACTION * distinct_counts[name].count(), 5)
    ]
    for column_name in static_columns:
        if conflict_count := count_rows(
            all_rows.select(PATIENT, column_name).unique().group_by(PATIENT).len().filter(pl.col("len") > 1)
        ):
            log_warning(
                f"{table_name}: {column_name} differs between the rows of {format_count(conflict_count, 'patient')}; "
                "the first row's value is used."
            )
    list_by_column = {name: columns for columns in table.lists.values() for name in columns}
    return [name for name in static_columns if set(list_by_column.get(name, [])) <= set(static_columns)]


def find_unique_columns(table: Table, rows: pl.DataFrame) -> list[str]:
    """Return a required foreign key that no two rows share, although patients have several rows, or []."""
    if len(rows) - rows[PATIENT].n_unique() >= _MIN_REPEATED_ROWS:
        for key in table.foreign_keys:
            columns = [key, reference.column] if (reference := table.columns[key].references_by) else [key]
            if not rows[key].has_nulls() and rows.select(columns).n_unique() == len(rows):
                return columns
    return []


def is_one_to_one(table_name: str, table: Table, rows: pl.DataFrame, patient_count: int) -> bool:
    """Return whether a table holds patient attributes, rather than a rare event."""
    if table.visit or table.lists or not len(rows) or not rows[PATIENT].is_unique().all():
        return False
    has_event_codes = (
        table.kind and table.columns[table.kind].type == "code" and (rows[table.kind].n_unique() > 1 or not table.time)
    )
    return name_patterns.is_death_name(table_name) or (
        not has_event_codes and (not table.time or len(rows) >= MIN_CONFORMING_FRACTION * patient_count)
    )
