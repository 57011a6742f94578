"""Input size limits. Each maximum is well above the size of a typical hospital extract."""

from collections.abc import Iterator

import polars as pl

from ehrsatz.cohort.blocks import select_in_batches
from ehrsatz.cohort.column import CATEGORICAL_TYPES, Column
from ehrsatz.cohort.linking import PATIENT
from ehrsatz.core.messages import Problem

MIN_COHORT_SIZE = 30  # patients
MAX_COLUMNS = 5_000  # per table; a matrix's code columns do not count
MAX_DISTINCT_VALUES = 1_000_000  # codes or categories in a column
MAX_ROWS_PER_PATIENT = 5_000_000  # per patient and table
MAX_CELL_BYTES = 1_000_000  # bytes


def check_table_size(table_name: str, frame: pl.LazyFrame) -> Iterator[Problem]:
    dtypes = frame.collect_schema()
    if len(dtypes) > MAX_COLUMNS:
        remedy = "Keep the columns that you need, or if each is a code, give the table alone as a matrix"
        yield Problem(f"it has {len(dtypes):,} columns, and the limit is {MAX_COLUMNS:,}", remedy, table_name)
    elif pl.String in dtypes.values():
        first_long_rows = (
            (pl.col(name).str.len_bytes() > MAX_CELL_BYTES).arg_true().min() + 1
            for name, dtype in dtypes.items()
            if dtype == pl.String
        )
        for column_name, row_number in select_in_batches(frame, first_long_rows).row(0, named=True).items():
            if row_number:
                cause = f"the cell is longer than the limit of {MAX_CELL_BYTES:,} bytes"
                yield Problem(cause, "Close any open quote, or remove the column", table_name, column_name, row_number)


def check_cardinality(table_name: str, column_name: str, column: Column, distinct_count: int) -> Iterator[Problem]:
    if column.is_modeled and column.type in CATEGORICAL_TYPES and distinct_count > MAX_DISTINCT_VALUES:
        cause = f"it has {distinct_count:,} different values, and the limit is {MAX_DISTINCT_VALUES:,}"
        yield Problem(cause, "In a schema, drop it or give it the type `identifier`", table_name, column_name)


def check_rows_per_patient(table_name: str, key: str | None, rows: pl.LazyFrame) -> Iterator[Problem]:
    max_row_count = rows.drop_nulls(PATIENT).group_by(PATIENT).len().select(pl.col("len").max()).collect().item() or 0
    if max_row_count > MAX_ROWS_PER_PATIENT:
        cause = f"one patient has {max_row_count:,} rows, and the limit is {MAX_ROWS_PER_PATIENT:,}"
        yield Problem(cause, "Check that this column is the patient key, or downsample the rows", table_name, key)
