"""Patient-by-code matrices in NumPy's .npy and SciPy's sparse .npz files."""

import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from ehrsatz.cohort import Cohort, Storage
from ehrsatz.cohort.schema import Matrix
from ehrsatz.core.messages import InputError, Problem, raise_if_problems
from ehrsatz.inference.matrix import extract_matrix_entries, iterate_dense_blocks
from ehrsatz.io.protocols import Format, MatrixReader, ParsedMatrix, RejectedTable, Writer, WrittenTable
from ehrsatz.io.wide_tables import make_row_numbers

SUFFIXES = (".npy", ".npz")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".matrix")
_COLUMN_INDICES_KEY = "matrix_columns"  # in ehrsatz.json: the real column index of each synthetic column


class ArrayReader(MatrixReader):
    def read_matrix(self, path: Path, table_name: str, reference: Matrix | None) -> ParsedMatrix:
        array = _load_array(path, table_name)
        if array.ndim != 2 or array.dtype.kind not in "biuf":
            cause = f"it is {array.dtype} of shape {array.shape}"
            raise InputError(Problem(cause, "Give numbers, patients by codes", table_name))
        sparse_class = None if isinstance(array, np.ndarray) else type(array).__name__
        rows, columns = array.nonzero()
        indexable = array.tocsr() if sparse_class else array
        counts = np.asarray(indexable[rows, columns], float).ravel() if len(rows) else np.zeros(0)
        if len(invalid := np.flatnonzero(~((counts > 0) & (counts < 2**53) & (counts == np.floor(counts))))):
            cause = f"a matrix holds only whole numbers from 0, not {counts[invalid[0]]:g}"
            raise InputError(
                Problem(cause, "Round it", table_name, str(columns[invalid[0]]), int(rows[invalid[0]]) + 1)
            )
        codes = _resolve_column_names(path, table_name, array.shape[1], reference)
        matrix = Matrix(table=table_name, columns=codes, codes=codes, dtype=str(array.dtype), sparse=sparse_class)
        return ParsedMatrix(matrix, make_row_numbers(array.shape[0]), (rows, columns, counts.astype(np.int64)))


class ArrayWriter(Writer):
    def write_tables(
        self, cohort: Cohort, tables: Mapping[str, Storage], path: Path
    ) -> list[WrittenTable] | list[RejectedTable]:
        matrix = cohort.schema.matrix
        if matrix is None:
            return [RejectedTable(name, f"{path.suffix.lower()} files store only matrices") for name in tables]
        with path.open("wb") as stream:
            _write_array(cohort, matrix, stream)
        # Only a synthetic cohort has a provenance file.
        provenance = {_COLUMN_INDICES_KEY: list(map(int, matrix.codes))} if cohort.provenance else {}
        return [WrittenTable(name, path, provenance=provenance) for name in tables]


DENSE_ARRAY = Format(".npy", ArrayReader(), ArrayWriter(), is_selectable=False)
SPARSE_ARRAY = Format(".npz", ArrayReader(), ArrayWriter(), is_selectable=False)


def check_no_pickles(file_names: Iterable[str]) -> None:
    """Raise `InputError`, with a conversion command, if any of the `file_names` has a pickle's suffix."""
    raise_if_problems([_make_pickle_problem(name) for name in file_names if name.lower().endswith(_PICKLE_SUFFIXES)])


def _make_pickle_problem(file_name: str) -> Problem:
    script = (
        f"import pickle, numpy; numpy.save('matrix.npy', pickle.load(open({file_name!r}, 'rb'), encoding='latin1'))"
    )
    remedy = f'If you trust it, convert it with: python -c "{script}"'
    return Problem(f"{file_name} is a pickle, and opening one can run any code", remedy)


def _load_array(path: Path, table_name: str) -> Any:
    from scipy import sparse

    try:
        with path.open("rb") as stream:
            if not stream.read(6).startswith((b"\x93NUMPY", b"PK")) and stream.tell() == 6:
                raise InputError(_make_pickle_problem(path.name))
            stream.seek(0)
            return sparse.load_npz(stream) if path.suffix.lower() == ".npz" else np.load(path, mmap_mode="r")
    except InputError:
        raise
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        remedy = "Save an array of numbers with numpy.save, or a sparse matrix with scipy.sparse.save_npz"
        raise InputError(Problem(f"cannot read {path.name}: {error}", remedy, table_name)) from None


def _resolve_column_names(path: Path, table_name: str, width: int, reference: Matrix | None) -> list[str]:
    """Return each column's code: its index, or its index in `reference` if columns were dropped on output."""
    if reference is None or width == len(reference.codes):
        return reference.codes if reference else [str(index) for index in range(width)]
    provenance_path = path.with_name("ehrsatz.json")
    provenance = json.loads(provenance_path.read_text(encoding="utf-8")) if provenance_path.is_file() else {}
    indices = provenance.get(_COLUMN_INDICES_KEY, [])
    if len(indices) != width:
        cause = f"it has {width} columns, and the real matrix has {len(reference.codes)}"
        raise InputError(Problem(cause, "Give it the same columns, or keep its ehrsatz.json beside it", table_name))
    return [str(index) for index in indices]


def _write_array(cohort: Cohort, matrix: Matrix, stream: IO[bytes]) -> None:
    shape = len(cohort), len(matrix.codes)
    if matrix.sparse:
        from scipy import sparse

        rows, columns, counts = extract_matrix_entries(cohort, matrix)
        array = sparse.coo_array((counts.astype(matrix.dtype), (rows, columns)), shape)
        sparse.save_npz(stream, getattr(sparse, matrix.sparse)(array))
        return
    np.lib.format.write_array_header_1_0(
        stream, {"descr": np.dtype(matrix.dtype).str, "fortran_order": False, "shape": shape}
    )
    for _, block in iterate_dense_blocks(cohort, matrix):
        stream.write(block.tobytes())
