"""Patient-by-code matrices that are stored as a table, in any format, with one column per code."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ehrsatz.cohort import Cohort
from ehrsatz.cohort.blocks import iterate_blocks
from ehrsatz.cohort.schema import Matrix
from ehrsatz.core.messages import InputError, Problem
from ehrsatz.inference.matrix import ROW_NUMBER_COLUMN, find_key_column, iterate_dense_blocks, parse_counts
from ehrsatz.io.protocols import ParsedMatrix


def parse_wide_table(frame: pl.DataFrame, codes: list[str], table_name: str) -> ParsedMatrix:
    """Convert `frame` to a sparse matrix. `codes` are the names of the columns that hold counts."""
    patients = frame.drop(codes)
    key = find_key_column(patients.columns)
    row_indices, counts = [], []
    for code in codes:
        values = parse_counts(frame[code])
        if (is_invalid := (~((values >= 0) & (values % 1 == 0))).fill_null(True)).any():
            cause = "a matrix holds only whole numbers from 0"
            raise InputError(Problem(cause, "Round it", table_name, code, is_invalid.arg_true()[0] + 1))
        row_indices.append(np.flatnonzero(values.to_numpy()))
        counts.append(values.to_numpy()[row_indices[-1]].astype(np.int64))
    first_column = frame[codes[0]]
    if first_column.dtype == pl.String:
        dtype = "float64" if "." in "".join(first_column.head(1)) else "int64"
    else:
        dtype = str(first_column.head(0).to_numpy().dtype)
    matrix = Matrix(table=table_name, key=key, columns=frame.columns, codes=codes, dtype=dtype)
    column_indices = np.repeat(np.arange(len(codes)), list(map(len, row_indices)))
    cells = np.concatenate(row_indices), column_indices, np.concatenate(counts)
    return ParsedMatrix(matrix, patients if key else make_row_numbers(len(frame)).hstack(patients.get_columns()), cells)


def make_row_numbers(row_count: int) -> pl.DataFrame:
    """Return a key column, counting from 1, for a matrix that has none."""
    return pl.DataFrame({ROW_NUMBER_COLUMN: np.arange(1, row_count + 1)})


def scan_typed_table(cohort: Cohort, table_name: str) -> pl.LazyFrame:
    """Return a table for a format with column types: with its own types if its file had any, and otherwise parsed."""
    raw_table = cohort.raw_tables[table_name]
    if cohort.schema.get_storage(table_name).is_typed:
        return raw_table
    dtypes, columns = raw_table.collect_schema(), cohort.schema.tables[table_name].columns
    integer_names = [name for name in columns if columns[name].type == "integer" and dtypes[name] == pl.String]
    is_long = raw_table.select(pl.col(integer_names).str.contains(r"^\s*-?\d{16,}\s*$").any()).collect()
    # Parsing goes through a double, which would round these. They stay text.
    if long_names := [flags.name for flags in is_long if flags.item()]:
        schema = cohort.schema.model_copy(deep=True)
        for name in long_names:
            schema.tables[table_name].columns[name].type = "code"
        cohort = Cohort(cohort.raw_tables, schema)
    return cohort.scan_table(table_name)


def iter_output_blocks(cohort: Cohort, frame: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    """Yield the rows to write for `frame`, a table of `cohort`. A matrix's patient table gets its code columns back."""
    matrix = cohort.schema.matrix
    if matrix is None:
        yield from iterate_blocks(frame)
        return
    patients = frame.collect()
    for offset, block in iterate_dense_blocks(cohort, matrix):
        counts = pl.DataFrame(block, matrix.codes, orient="row").get_columns() if matrix.codes else []
        yield patients.slice(offset, len(block)).hstack(counts).select(matrix.columns)
