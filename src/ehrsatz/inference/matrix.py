"""Convert a patient-by-code matrix to and from a patient table and a code table, which models and metrics accept."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrsatz.cohort import conversion
from ehrsatz.cohort.column import Column
from ehrsatz.cohort.linking import PATIENT
from ehrsatz.cohort.schema import Matrix, Schema, Table
from ehrsatz.core.messages import InputError, Problem
from ehrsatz.inference import name_patterns

if TYPE_CHECKING:
    from ehrsatz.cohort.cohort import Cohort

CODE_COLUMN, ROW_NUMBER_COLUMN = "code", "row_number"
MAX_TOTAL_COUNT = 500_000_000  # the sum of all cells
_MIN_CODE_COLUMNS, _MIN_CODE_COLUMNS_IN_MIXED_TABLE = 10, 50  # to detect a matrix
_BLOCK_CELLS = 2**24

SparseEntries = tuple[
    NDArray[np.integer], NDArray[np.integer], NDArray[np.integer]
]  # row indices, column indices, counts


def find_key_column(column_names: list[str]) -> str | None:
    return next(
        (
            name
            for pattern in (name_patterns.is_person_key_name, name_patterns.is_key_name, name_patterns.is_row_key_name)
            for name in column_names
            if pattern(name)
        ),
        None,
    )


def find_code_columns(frame: pl.DataFrame, *, is_declared: bool) -> list[str]:
    """Return the columns that hold code counts (non-null integers, mostly zero), or [] if `frame` is not a matrix.

    `is_declared` says that the schema declares it a matrix, which skips the checks of width and mean sparsity.
    """
    if frame.width < _MIN_CODE_COLUMNS and not is_declared:
        return []
    key, patient_patterns = (
        find_key_column(frame.columns),
        (
            name_patterns.is_sex_name,
            name_patterns.is_age_name,
            name_patterns.is_death_name,
            name_patterns.is_outcome_name,
            name_patterns.is_demographic_name,
        ),
    )
    if key and not frame[key].is_unique().all():
        return []
    zero_fractions = {}
    for column_name in frame.columns:
        if (
            column_name != key
            and not any(pattern(column_name) for pattern in patient_patterns)
            and _are_counts(frame[column_name].head(50))
        ):
            value_counts = frame[column_name].alias("cell").value_counts()
            if _are_counts(value_counts["cell"]):
                zero_fractions[column_name] = value_counts["count"].filter(
                    parse_counts(value_counts["cell"]) == 0
                ).sum() / max(len(frame), 1)
    sparse_columns = [name for name, fraction in zero_fractions.items() if fraction >= 0.05]
    meets_min_column_count = len(sparse_columns) >= (
        _MIN_CODE_COLUMNS if len(sparse_columns) == frame.width - bool(key) else _MIN_CODE_COLUMNS_IN_MIXED_TABLE
    )
    return (
        sparse_columns
        if is_declared or (meets_min_column_count and np.mean([zero_fractions[name] for name in sparse_columns]) >= 0.6)
        else []
    )


def parse_counts(cells: pl.Series) -> pl.Series:
    """Parse `cells` as Float64. Booleans become 0 and 1, and other text becomes null."""
    text = conversion.convert_to_text(pl.first(), cells.dtype)
    return cells.to_frame().select(text.replace({"false": "0", "true": "1"}).cast(pl.Float64, strict=False)).to_series()


def _are_counts(cells: pl.Series) -> bool:
    numbers = parse_counts(cells)
    return bool(((numbers >= 0) & (numbers % 1 == 0)).fill_null(False).all())


def convert_matrix_to_tables(
    matrix: Matrix, patients: pl.DataFrame, entries: SparseEntries, declared: Schema
) -> tuple[dict[str, pl.LazyFrame], Schema]:
    """Return the patient and code tables, and `declared` with their roles. `patients` has the non-code columns."""
    row_indices, column_indices, counts = entries
    if counts.sum(dtype=float) > MAX_TOTAL_COUNT:
        cause = f"its cells add up to more than {MAX_TOTAL_COUNT:,}"
        raise InputError(
            Problem(cause, "If they are not counts of codes, set `matrix: false` for it in a schema", matrix.table)
        )
    key, order = matrix.key or ROW_NUMBER_COLUMN, np.argsort(row_indices, kind="stable")
    row_indices, column_indices = (np.repeat(part[order], counts[order]) for part in (row_indices, column_indices))
    codes = pl.DataFrame(
        {
            key: patients[key].gather(row_indices),
            CODE_COLUMN: pl.Series(matrix.codes, dtype=pl.String).gather(column_indices),
        }
    )
    tables = {
        matrix.table: Table(key=key).apply_overrides(declared.tables.get(matrix.table, Table())),
        matrix.code_table: Table(key=key, kind=CODE_COLUMN, columns={CODE_COLUMN: Column(type="code", system=None)}),
    }
    schema = declared.apply_overrides(Schema(patients=matrix.table, matrix=matrix, tables=tables))
    return {matrix.table: patients.lazy(), matrix.code_table: codes.lazy()}, schema


def extract_matrix_entries(cohort: Cohort, matrix: Matrix) -> SparseEntries:
    """Return the matrix entries, sorted by row. This is the inverse of `convert_matrix_to_tables`."""
    code_index = pl.col(CODE_COLUMN).cast(pl.Enum(matrix.codes)).to_physical()
    entries = (
        cohort.parse_table(matrix.code_table).group_by(PATIENT, code_index).len().sort(PATIENT, CODE_COLUMN).collect()
    )
    row_indices, column_indices, counts = (entries[name].cast(pl.Int64).to_numpy() for name in entries.columns)
    return row_indices, column_indices, counts


def iterate_dense_blocks(cohort: Cohort, matrix: Matrix) -> Iterator[tuple[int, NDArray[np.generic]]]:
    """Yield each block's first row index and its counts, of shape (rows, codes). Blocks bound the memory used."""
    (row_indices, column_indices, counts), block_row_count = (
        extract_matrix_entries(cohort, matrix),
        max(1, _BLOCK_CELLS // max(len(matrix.codes), 1)),
    )
    for start in range(0, max(len(cohort), 1), block_row_count):
        block = np.zeros((min(block_row_count, len(cohort) - start), len(matrix.codes)), matrix.dtype)
        entry_slice = slice(*np.searchsorted(row_indices, [start, start + block_row_count]))
        block[row_indices[entry_slice] - start, column_indices[entry_slice]] = counts[entry_slice]
        yield start, block
