"""Deciding which text values each column keeps, and what becomes of the others."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import polars as pl

from ehrsatz.cohort import PATIENT, Cohort, Column
from ehrsatz.cohort.column import CATEGORICAL_TYPES, NON_NUMERIC_SUFFIX, OTHER, OTHER_NUMBER
from ehrsatz.constraints.intervals import INTERVAL_RELATION
from ehrsatz.constraints.visits import VISIT_OFFSET
from ehrsatz.encoding.preprocessing import PreparedShard
from ehrsatz.encoding.suppression import ValueFilter
from ehrsatz.inference import name_patterns
from ehrsatz.statistics.value_counts import ValueCounts, count_patients

_NULL_KEY = "0"  # as a staff or site key


def estimate_value_filters(
    cohort: Cohort, shard: PreparedShard, value_counts: ValueCounts, min_patients: int, rng: np.random.Generator
) -> dict[str, dict[str, ValueFilter]]:
    """Return a filter for each text column, by table. `shard` is `cohort` after preprocessing."""

    def select_frequent(counts: pl.DataFrame) -> dict[str, int]:
        return dict(counts.filter(pl.col("patient_count") >= min_patients).sort("value").iter_rows())

    filters: dict[str, dict[str, ValueFilter]] = {}
    labels: dict[str, dict[str, str]] = defaultdict(dict)  # shared by the columns that hold the same keys
    for table_name, rows in shard.tables.items():
        table, table_filters = cohort.schema.tables[table_name], filters.setdefault(table_name, {})
        for name in [name for name in rows.columns if name in (VISIT_OFFSET, INTERVAL_RELATION)]:
            table_filters[name] = ValueFilter(select_frequent(count_patients(rows, name)))
        for name in [name for name in rows.columns if name.endswith(NON_NUMERIC_SUFFIX)]:
            frequent = select_frequent(value_counts.get_counts(table_name, name))
            table_filters[name] = ValueFilter(frequent, "null", merges_spellings=True)
        for name in table.get_columns_of_type(*CATEGORICAL_TYPES):
            column, counts = table.columns[name], value_counts.get_counts(table_name, name)
            frequent, other = select_frequent(counts), _choose_other_value(cohort, table_name, name, counts["value"])
            value_filter = ValueFilter(frequent, "random", other, column.type == "category", column.system == "icd")
            is_unmapped = value_filter.find_unmapped(rows[name])
            other_count = rows[PATIENT].filter(is_unmapped | rows[name].eq_missing(other or OTHER)).n_unique()
            if other is not None and (other_count >= min_patients or other in frequent):
                value_filter = replace(value_filter, fallback="other")
            elif (
                name == table.kind and (frequent or cohort.schema.matrix) and not cohort.schema.get_row_key(table_name)
            ):
                # The row's numbers and dates would be wrong under another event type. Only a parent row stays.
                value_filter, rows = replace(value_filter, fallback="drop"), rows.filter(~is_unmapped)
            if column.type == "label":
                keys = {*frequent, *[other] * (value_filter.fallback == "other")}
                shared_labels = labels[column.references or name_patterns.normalize_name(name)]
                _assign_labels(shared_labels, sorted(filter(None, keys)), column, rng)
                value_filter = replace(value_filter, labels=dict(shared_labels))
            table_filters[name] = value_filter
    return filters


def _choose_other_value(cohort: Cohort, table_name: str, column_name: str, values: pl.Series) -> str | None:
    """Return what a rare value becomes, or None if the column cannot hold such a value."""
    table = cohort.schema.tables[table_name]
    column, dtype = table.columns[column_name], cohort.raw_tables[table_name].collect_schema()[column_name]
    if column.rare_value is not None:
        return column.rare_value or None
    if column.type == "boolean" or column.labels or (cohort.schema.matrix and column_name == table.kind):
        return None
    # A database holds an id as a number, even if the file does not say so.
    is_integer = dtype.is_numeric() or (column_name.lower().endswith("id") and values.str.contains(r"^\d+$").all())
    return OTHER_NUMBER if column.system == "concept" or (is_integer and column.type != "label") else OTHER


def _assign_labels(labels: dict[str, str], keys: list[str], column: Column, rng: np.random.Generator) -> None:
    """Add a new label for each of `keys` to `labels`, in random order."""
    for key in rng.permutation(keys).tolist():
        labels.setdefault(key, key if key == _NULL_KEY else f"{column.key_prefix}{column.first_key + len(labels)}")
