"""Reading a file or a directory of tables as a cohort."""

import re
import zlib
from dataclasses import replace
from itertools import takewhile
from os import PathLike
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from ehrsatz.cohort import Cohort, Column, Schema, Storage, Table
from ehrsatz.cohort.blocks import concatenate_blocks, iterate_blocks
from ehrsatz.cohort.schema_yaml import MAX_SCHEMA_LENGTH, SchemaLike, from_yaml, validate_schema
from ehrsatz.cohort.storage import escape_column_name
from ehrsatz.core.messages import InputError, Problem, log_warning, raise_if_problems
from ehrsatz.core.spill import SpillList
from ehrsatz.identifiers.texts import redact_name
from ehrsatz.inference.conform import conform_cohort
from ehrsatz.inference.matrix import convert_matrix_to_tables, find_code_columns
from ehrsatz.io import patient_files
from ehrsatz.io.declared_names import escape_declared_names
from ehrsatz.io.formats.registry import get_format
from ehrsatz.io.formulas import unescape_formulas
from ehrsatz.io.protocols import MatrixReader, ParsedMatrix, ParsedTable
from ehrsatz.io.replicate_directories import check_no_replicates
from ehrsatz.io.sources import Source, check_unique_names, find_sources
from ehrsatz.io.standards.registry import STANDARDS
from ehrsatz.io.wide_tables import parse_wide_table

PathName = str | PathLike[str]
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MATRIX_SAMPLE_ROW_COUNT = 100_000  # rows to test before a table is loaded fully as a matrix


def read(path: PathName, schema: SchemaLike | PathName = None) -> Cohort:
    """Read an extract, and infer whatever `schema` (a YAML file, a mapping or a `Schema`) does not declare."""
    return _read_cohort(Path(path), escape_declared_names(read_schema(schema)), None)


def read_conformed(path: PathName, real: Cohort) -> Cohort:
    """Read a holdout, or any generator's output, with the tables and column types of `real`."""
    storage = {
        name: Storage(encoding=stored.encoding, header=stored.header or None)
        for name, stored in real.schema.storage.items()
    }
    return _read_cohort(Path(path), Schema(tables=dict.fromkeys(real.schema.tables, Table()), storage=storage), real)


def read_schema(schema: SchemaLike | PathName) -> Schema:
    if not isinstance(schema, str | PathLike):
        return validate_schema(schema)
    try:
        with Path(schema).open(encoding="utf-8-sig") as file:
            return from_yaml(file.read(MAX_SCHEMA_LENGTH + 1))
    except (OSError, UnicodeError) as error:
        raise InputError(Problem(f"cannot read the schema {schema}: {error}", "Give a UTF-8 YAML file")) from None


def _read_cohort(path: Path, declared: Schema, real: Cohort | None) -> Cohort:
    """Read `path`, and infer its schema or, if `real` is given, conform it to that cohort's."""
    check_no_replicates(path)
    standard_sources = (standard.find_sources(path, declared.tables) for standard in STANDARDS)
    sources = next(filter(None, standard_sources), None) or find_sources(path, declared.tables)
    frames, parsed, problems = _read_sources(sources, declared)
    if real is not None:
        frames = {name: unescape_formulas(frame) for name, frame in frames.items()}
    name, source = next(iter(sources.items()))
    if len(sources) == 1 and not problems and (matrix := _detect_matrix(name, source, frames, declared, real)):
        frames, partial_schema = convert_matrix_to_tables(*matrix, declared)
    else:
        candidates = (standard.build_schema(path, sources, frames) for standard in STANDARDS)
        standard_schema = next(filter(None, candidates), Schema())
        label_schema = Schema(tables={name: Table(columns=parsed[name].columns) for name in frames})
        partial_schema = _merge_schemas(_merge_schemas(declared, standard_schema), label_schema)
        # The separator is evidence of the decimal mark.
        partial_schema.storage = {name: table.storage for name, table in parsed.items()}
    cohort = None
    try:
        # Continue even if a file is unreadable, so that one error also lists the problems of the other files.
        if frames:
            cohort = (
                conform_cohort(frames, real) if real is not None else Cohort.from_raw_tables(frames, partial_schema)
            )
    except InputError as error:
        unread_names = {problem.table for problem in problems}
        problems += [
            problem
            for problem in error.problems
            if not unread_names or (problem.table and problem.table not in unread_names)
        ]
    raise_if_problems(problems)
    assert cohort is not None
    cohort.schema.storage = {}
    for name in filter(cohort.schema.tables.__contains__, sources):
        storage = declared.get_storage(name).apply_overrides(parsed[name].storage if name in parsed else Storage())
        columns = cohort.schema.tables[name].columns  # without a matrix's codes, of which some are too rare to name
        variables = {column_name: item for column_name, item in storage.variables.items() if column_name in columns}
        cohort.schema.storage[name] = storage.model_copy(
            update={"file": sources[name].file, "sheet": sources[name].sheet, "variables": variables}
        )
    cohort.source, cohort.declared = path.resolve(), declared
    return cohort


def _read_sources(
    sources: dict[str, Source], declared: Schema
) -> tuple[dict[str, pl.LazyFrame], dict[str, ParsedTable], list[Problem]]:
    """Return each table's cells, what else its reader found, and the problems of the unreadable files.

    One-patient tables are merged, which updates `sources` in place.
    """
    parsed: dict[str, ParsedTable] = {}
    problems: list[Problem] = []
    for name, source in sources.items():
        if len(sources) == len(source.parts) == 1 and isinstance(source.get_reader(), MatrixReader):
            continue  # `_detect_matrix` reads it
        try:
            parsed[name] = _read_parts(source, name, declared.get_storage(name))
        except InputError as error:
            problems += error.problems
    frames = {name: table.frame for name, table in parsed.items()}
    for name, replaced_names in patient_files.merge_patient_tables(frames, sources).items():
        parsed[name] = replace(parsed[replaced_names[0]], frame=frames[name])
        parsed[name].storage.headers, parsed[name].storage.metadata = [], {}  # they may be about one patient
    check_unique_names(sources)
    return frames, parsed, problems


def _read_parts(source: Source, table_name: str, declared: Storage) -> ParsedTable:
    """Return the concatenated files of `source`, and the storage fields of the last one."""
    if len(source.parts) == 1:
        return _read_file(source.parts[0], source, table_name, declared)
    blocks, is_named_by_key = SpillList[pl.DataFrame](), None
    for path in source.parts:
        part = _read_file(path, source, table_name, declared)
        frame = part.frame
        if is_named_by_key is None:
            is_named_by_key = patient_files.are_named_by_key(source.parts, frame.collect_schema().names())
            if is_named_by_key:
                log_warning(f"{redact_name(table_name)}: each file is one patient, whose key is its name.")
        if is_named_by_key:
            frame = patient_files.add_key_column(frame, path.name.partition(".")[0])
            part.storage.headers, part.storage.metadata = [], {}
        frame = _add_partition_columns(frame, path, is_typed=part.storage.is_typed)
        if blocks and set(frame.collect_schema()) != set(blocks[0].columns):
            cause = f"{path.name} and {source.parts[0].name} are named like parts of one table, but differ in columns"
            raise InputError(Problem(cause, "Give each table a name of its own", table_name))
        for block in iterate_blocks(frame):
            blocks.append(block)
    return replace(part, frame=concatenate_blocks(blocks))


def _add_partition_columns(frame: pl.LazyFrame, path: Path, *, is_typed: bool) -> pl.LazyFrame:
    """Add the columns that Hive-style parent directories, such as year=2020, imply and that `frame` lacks."""
    directories, dtypes = (part.partition("=") for part in path.parent.parts[::-1]), frame.collect_schema()
    for name, _, text in takewhile(lambda directory: directory[1], directories):
        if (column_name := escape_column_name(unquote(name))) not in dtypes:
            value = None if text == _NULL_PARTITION else unquote(text)
            is_integer = is_typed and re.fullmatch(r"0|[1-9][0-9]{0,17}", text)
            literal = pl.lit(int(text), pl.Int64) if is_integer else pl.lit(value)
            frame = frame.with_columns(literal.alias(column_name))
    return frame


def _read_file(path: Path, source: Source, table_name: str, declared: Storage) -> ParsedTable:
    reader = source.reader or get_format(path).reader
    if isinstance(reader, MatrixReader):
        raise InputError(
            Problem("an array has no keys to join other tables by", f"Give {source.file} alone", table_name)
        )
    try:
        return reader.read_table(path, source.sheet, table_name, declared)
    except (OSError, EOFError, zlib.error, pl.exceptions.PolarsError) as error:
        cause = f"cannot read {path.name}: {str(error).splitlines()[0]}"
        raise InputError(Problem(cause, "Check that the file is complete, or export it again", table_name)) from None


def _detect_matrix(
    table_name: str, source: Source, frames: dict[str, pl.LazyFrame], declared: Schema, real: Cohort | None
) -> ParsedMatrix | None:
    """Return an extract's only table as a patient-by-code matrix, or None if it is not one."""
    reference = None if real is None else real.schema.matrix
    matrix_name = reference.table if reference else table_name
    if isinstance(reader := source.get_reader(), MatrixReader):
        return reader.read_matrix(source.parts[0], matrix_name, reference)
    frame = frames[table_name].head(_MATRIX_SAMPLE_ROW_COUNT).collect()
    is_declared_matrix = declared.get_storage(table_name).matrix
    if len(frame) == _MATRIX_SAMPLE_ROW_COUNT and (
        reference or is_declared_matrix or (real is None and find_code_columns(frame, is_declared=False))
    ):
        frame = frames[table_name].collect()
    if real is not None:
        codes = [name for name in frame.columns if reference and name not in real.schema.patient_table.columns]
    else:
        codes = [] if is_declared_matrix is False else find_code_columns(frame, is_declared=bool(is_declared_matrix))
    return parse_wide_table(frame, codes, matrix_name) if codes else None


def _merge_schemas(overrides: Schema, defaults: Schema) -> Schema:
    """Return `defaults`, with every schema, table and column field that is set in `overrides` replaced."""
    tables = dict(overrides.tables)
    for table_name, table in defaults.tables.items():
        override = overrides.tables.get(table_name, Table())
        columns = {
            name: column.apply_overrides(override.columns.get(name, Column())) for name, column in table.columns.items()
        }
        tables[table_name] = table.apply_overrides(override).model_copy(update={"columns": override.columns | columns})
    return defaults.apply_overrides(overrides).model_copy(update={"tables": tables})
