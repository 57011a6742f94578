"""The interfaces of a file format. To add one, write a module in `formats/` and list it in `formats/registry.py`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import polars as pl

from ehrsatz.cohort import Cohort, Column, Storage
from ehrsatz.cohort.schema import Matrix
from ehrsatz.inference.matrix import SparseEntries

COMMON_ENCODINGS = (
    "Common names are cp1252 (Western Europe, Americas), cp1250 (Central Europe), cp1251 (Cyrillic), cp1253 (Greek), "
    "cp1254 (Turkish), cp1255 (Hebrew), cp1256 (Arabic), cp874 (Thai), cp932 (Japanese), cp949 (Korean), "
    "gb18030 (simplified Chinese) and big5 (traditional Chinese)"
)


@dataclass(frozen=True)
class WrittenTable:
    """The location of a written table, with the parameters that are needed to read it back."""

    table_name: str
    path: Path
    sheet: str | None = None
    separator: str = ","
    encoding: str = "utf-8"
    column_names: list[str] | None = None  # only if the file has no header
    quoting: bool = True
    comment_line_count: int = 0  # lines above the header
    provenance: Mapping[str, Any] = field(default_factory=dict)  # entries to add to ehrsatz.json


@dataclass(frozen=True)
class RejectedTable:
    """A table that a writer cannot store. It is written as CSV, with `reason` in a warning."""

    table_name: str
    reason: str


@dataclass(frozen=True)
class ParsedTable:
    frame: pl.LazyFrame
    storage: Storage = field(default_factory=Storage)  # only the fields that were found in the file
    columns: dict[str, Column] = field(default_factory=dict)  # only their labels


class ParsedMatrix(NamedTuple):
    matrix: Matrix
    patients: pl.DataFrame  # one row per matrix row: the key and any columns that are not codes
    cells: SparseEntries


class Reader(Protocol):
    def list_sheets(self, path: Path, declared_names: Collection[str]) -> list[str] | None:
        """Return the sheets that hold tables, or None if the format has one table per file.

        `declared_names` are the table names in the user's schema.
        """
        return None

    def read_table(self, path: Path, sheet: str | None, table_name: str, declared: Storage) -> ParsedTable:
        """Read one table. Its columns may be strings, from which types are inferred, or typed.

        `declared` is what the user's schema says of it. The frame must be a copy, not a scan of `path`, so that
        corruption is detected now and a later change to the file has no effect. If the file is unreadable, raise
        `OSError`, `InputError` or a Polars error. Pass the column names through `storage.escape_column_name`.
        """


@runtime_checkable
class MatrixReader(Protocol):
    """Replaces `Reader` for a format that stores a patient-by-code array without keys or column names."""

    def read_matrix(self, path: Path, table_name: str, reference: Matrix | None) -> ParsedMatrix:
        """Read the array. `reference` is the real matrix, if this one is to be compared with it."""


class Writer(Protocol):
    def write_tables(
        self, cohort: Cohort, tables: Mapping[str, Storage], path: Path
    ) -> Sequence[WrittenTable | RejectedTable]:
        """Write `tables` to `path`, and return one result for each. Create no file if all are rejected.

        `tables` maps names in `cohort` to their storage in the output. It has several entries only if
        they were read from one file. `wide_tables.iter_output_blocks` yields the rows to write, and
        `storage.unescape_column_name` gives each column's name in the file.
        """


@dataclass(frozen=True)
class Format:
    name: str  # for messages
    reader: Reader | MatrixReader
    writer: Writer | None = None  # None for a read-only format, whose tables are written as CSV
    is_selectable: bool = True  # whether `--format` offers it, provided that it has a writer
    is_discovered: bool = True  # whether its files are read when they are found in a directory
    storage: Storage = field(default_factory=Storage)  # storage fields to set on a table that is converted to it
    sidecar_suffixes: tuple[str, ...] = ()  # of auxiliary files that the reader opens
