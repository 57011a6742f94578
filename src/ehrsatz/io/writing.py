"""Writing a cohort as files, by default in the formats that it was read from."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import polars as pl

from ehrsatz.cohort import Cohort, Schema, Storage
from ehrsatz.cohort.arguments import check_cohort_types
from ehrsatz.cohort.schema_yaml import to_yaml
from ehrsatz.cohort.storage import unescape_column_names
from ehrsatz.core.messages import InputError, Problem, log_warning
from ehrsatz.io.formats.registry import OUTPUT_FORMATS, get_format, get_suffix, is_table_file
from ehrsatz.io.formulas import escape_formulas
from ehrsatz.io.protocols import RejectedTable, WrittenTable
from ehrsatz.io.reading import PathName
from ehrsatz.io.sources import EXCLUSIONS_SUFFIX, PROVENANCE_FILE
from ehrsatz.io.staging import check_output, write_atomically
from ehrsatz.io.standards.registry import STANDARDS

_DEFAULT_FORMAT = "csv"


def write(cohort: Cohort, path: PathName, *, format: str | None = None, force: bool = False) -> None:
    """Write a directory of tables: in `format` if given, else in each table's input format, else as CSV."""
    check_cohort_types(cohort=cohort)
    check_output(Path(path), force=force, inputs=[cohort.source])
    with write_atomically(Path(path), force=force) as output_directory:
        write_tables(cohort, output_directory, format)


def write_schema(schema: Schema, path: PathName, proposals: Sequence[str] = (), *, force: bool = False) -> None:
    with write_atomically(Path(path), force=force) as file:
        file.write_text(to_yaml(schema, proposals), encoding="utf-8")


def write_exclusions(patients: pl.DataFrame, output: Path) -> Path:
    """Write the excluded real `patients` to an owner-only file beside `output`, never inside it. Return its path."""
    path = output.resolve().with_name(output.resolve().name + EXCLUSIONS_SUFFIX)
    with write_atomically(path, force=True) as file:
        file.touch(0o600)
        file.write_text(unescape_column_names(escape_formulas(patients)).write_csv(), encoding="utf-8")
    return path


def write_provenance(provenance: dict[str, Any], output_directory: Path) -> None:
    (output_directory / PROVENANCE_FILE).write_text(json.dumps(provenance, indent=2) + "\n", encoding="utf-8")


def check_format(format: str | None) -> None:
    if format not in (None, *OUTPUT_FORMATS):
        raise InputError(Problem(f"cannot write the format {format!r}", f"Choose one of {', '.join(OUTPUT_FORMATS)}"))


def write_tables(cohort: Cohort, output_directory: Path, format: str | None = None) -> list[WrittenTable]:
    """Write every table and, for a synthetic cohort, the provenance file. Unlike `write`, this is not atomic."""
    check_format(format)
    schema = cohort.schema
    output_directory.mkdir(mode=0o700 if cohort.provenance is None else 0o777, parents=True, exist_ok=True)
    written: list[WrittenTable] = []
    tables_by_path: dict[Path, dict[str, Storage]] = defaultdict(dict)
    for name in schema.tables:
        if schema.matrix and name == schema.matrix.code_table:
            continue
        path, storage = _prepare_output(output_directory, name, schema.get_storage(name), format)
        for standard in STANDARDS:
            if (shards := standard.write_table(cohort, name, get_format(path), output_directory)) is not None:
                written += shards
                break
        else:
            tables_by_path[path][name] = storage
    for path, tables in tables_by_path.items():
        written += _write_file(cohort, tables, path, output_directory)
    if cohort.provenance is not None:
        entries = {key: value for result in written for key, value in result.provenance.items()}
        write_provenance(cohort.provenance | entries, output_directory)
    return written


def _prepare_output(
    output_directory: Path, table_name: str, storage: Storage, format: str | None
) -> tuple[Path, Storage]:
    """Create the parent directory of a table's file. Return the file's path, and `storage` converted to `format`."""
    input_path = PurePosixPath(storage.file or f"{table_name}.{_DEFAULT_FORMAT}")
    relative_path = input_path.parent / f"{table_name}.{format}" if format else input_path
    # These names may come from an untrusted model file, and must not escape `output_directory`.
    is_unsafe = any(part.startswith((".", "/")) or re.search(r"[\\:]", part) for part in relative_path.parts)
    if is_unsafe or "/" in table_name or not is_table_file(relative_path):
        raise InputError(Problem(f"{str(relative_path)!r} is not a plain file name", "Rename the table", table_name))
    path = output_directory / relative_path
    path.parent.mkdir(parents=True, exist_ok=True)
    return path, storage.apply_overrides(get_format(path).storage) if format else storage


def _write_file(
    cohort: Cohort, tables: Mapping[str, Storage], path: Path, output_directory: Path
) -> list[WrittenTable]:
    """Write `tables` to `path`, and each one that its format rejects to a CSV file."""
    if writer := get_format(path).writer:
        results = writer.write_tables(cohort, tables, path)
    else:
        reason = f"{get_suffix(path).lower()} files can be read but not written"
        results = [RejectedTable(name, reason) for name in tables]
    written = []
    for result in results:
        if isinstance(result, WrittenTable):
            written.append(result)
            continue
        name = result.table_name
        log_warning(f"{name} is written as CSV: {result.reason}.")
        csv_path, csv_storage = _prepare_output(output_directory, name, tables[name], _DEFAULT_FORMAT)
        written += _write_file(cohort, {name: csv_storage}, csv_path, output_directory)
    return written
