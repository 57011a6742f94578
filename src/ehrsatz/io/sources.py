"""Discovering which files of an extract hold which tables."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ehrsatz.core.messages import InputError, Problem, format_list, log_warning
from ehrsatz.identifiers.texts import redact_name
from ehrsatz.io.formats.matrices import check_no_pickles
from ehrsatz.io.formats.registry import (
    SIDECAR_SUFFIXES,
    describe_formats,
    get_format,
    get_suffix,
    is_table_file,
)
from ehrsatz.io.protocols import MatrixReader, Reader

PROVENANCE_FILE, EXCLUSIONS_SUFFIX = "ehrsatz.json", ".left-out.csv"
_OUTPUT_MARKER_FILES = (PROVENANCE_FILE, "report.json")
_MAX_DIRECTORY_DEPTH = 5
_PART_NAME_PATTERN = re.compile(r"\d+|(part|data|shard|chunk)[-_.]\d.*", re.IGNORECASE)
# Files that are skipped without a warning.
_NON_DATA_SUFFIXES = {".json", ".yaml", ".yml", ".md", ".html", ".ehrsatz", ".partial", ".crc", *SIDECAR_SUFFIXES}


@dataclass(frozen=True)
class Source:
    """The input files of one table."""

    parts: list[Path]
    file: str  # the table's output path, relative to the output directory
    sheet: str | None = None
    reader: Reader | None = None  # replaces the reader that the suffix selects

    def get_reader(self) -> Reader | MatrixReader:
        return self.reader or get_format(self.parts[0]).reader


def find_sources(path: Path, declared_names: Collection[str] = ()) -> dict[str, Source]:
    """Return the sources at or below `path`, by table name. `declared_names` are the schema's table names."""
    if not path.exists():
        raise InputError(Problem(f"{path} does not exist", "Check the path"))
    root, files = (path, list(_walk_files(path, _MAX_DIRECTORY_DEPTH))) if path.is_dir() else (path.parent, [path])
    # A text file in a directory is more often a note than a table, so it is read only if the user names it.
    is_read = {
        file: is_table_file(file)
        and (get_format(file).is_discovered or file == path or file.stem in declared_names or is_output_directory(root))
        for file in files
    }
    table_files = [file for file in files if is_read[file]]
    other_names = [file.name for file in files if not is_read[file] and file.suffix.lower() not in _NON_DATA_SUFFIXES]
    text_remedy = "To read a .txt file, name its table in a schema: `tables: {NAME: {}}`"
    text_remedies = [text_remedy] * any(
        name.lower().endswith(".txt") and not _is_document(name) for name in other_names
    )
    if not table_files:
        check_no_pickles(other_names)
        contents = f" (it has {format_list(other_names)})" if path.is_dir() and other_names else ""
        remedy = f"Give a {describe_formats()} file, or a directory of them"
        raise InputError(Problem(f"found no table in {path}{contents}", ". ".join([remedy, *text_remedies])))
    if other_names := [name for name in other_names if not _is_document(name)]:
        message = f"Not read, as they are not {describe_formats()} files: {format_list(map(redact_name, other_names))}"
        log_warning(". ".join([message, *text_remedies]) + ".")
    sources = list(_group_files(root, table_files, declared_names))
    name_counts = Counter(name for name, _ in sources)
    # Each patient may have a directory with the same file names. `check_unique_names` rejects any other duplicate.
    return {name if name_counts[name] == 1 else f"{source.file}/{name}": source for name, source in sources}


def _is_document(file_name: str) -> bool:
    return re.match("(?i)readme|licen[cs]e|sha256|_success", file_name) is not None


def check_unique_names(sources: Mapping[str, Source]) -> None:
    """Raise `InputError` if two of the `sources` still have the same table name."""
    if qualified_names := [name for name in sources if "/" in name]:
        table_name = qualified_names[0].rpartition("/")[2]
        files = [redact_name(sources[name].file) for name in qualified_names if name.endswith(f"/{table_name}")]
        cause = f"both {' and '.join(files[:2])} hold it"
        raise InputError(Problem(cause, "Keep one of them, or give the directory that has only one", table_name))


def is_output_directory(path: Path) -> bool:
    """Return whether `path` is the output of an earlier run."""
    return any((path / name).exists() for name in _OUTPUT_MARKER_FILES)


def _walk_files(directory: Path, remaining_depth: int) -> Iterator[Path]:
    try:
        entries = sorted(directory.iterdir())
    except OSError as error:
        raise InputError(Problem(f"cannot read {directory}: {error.strerror}", "Check its permissions")) from None
    for entry in entries:
        if entry.name.startswith((".", "~")) or entry.name.endswith((EXCLUSIONS_SUFFIX, ".partial")):
            continue
        if not entry.is_dir():
            yield entry
        elif is_output_directory(entry):
            log_warning(f"Not read, as it is an earlier output: {entry.name}.")
        elif not remaining_depth:
            cause = f"{entry} is more than {_MAX_DIRECTORY_DEPTH} directories deep"
            raise InputError(Problem(cause, "Give the extract's own directory"))
        else:
            yield from _walk_files(entry, remaining_depth - 1)


def _group_files(root: Path, files: list[Path], declared_names: Collection[str]) -> Iterator[tuple[str, Source]]:
    """Yield a table name and a source for each file or sheet, and for each top-level directory of numbered parts."""
    parts_by_directory = defaultdict(list)
    for file in files:
        relative_path, name = file.relative_to(root), file.name.removesuffix(get_suffix(file))
        reader = get_format(file).reader
        if _PART_NAME_PATTERN.fullmatch(name) and len(files) > 1:
            parts_by_directory[relative_path.parent.parts[:1]].append(file)
        elif isinstance(reader, MatrixReader) or (sheets := reader.list_sheets(file, declared_names)) is None:
            yield name, Source([file], relative_path.as_posix())
        else:
            for sheet in sheets:
                use_file_name = len(sheets) == 1 and (len(files) > 1 or re.fullmatch(r"\w+ ?1", sheet))
                yield name if use_file_name else sheet, Source([file], relative_path.as_posix(), sheet)
    for directory, parts in parts_by_directory.items():
        is_table_directory = directory and "=" not in directory[0]  # neither `root` nor a partition such as year=2020
        name = directory[0].partition(".")[0] if is_table_directory else root.resolve().name
        # A part's number may be a patient's key, so the output's only part is number 0.
        stem, _, suffixes = parts[0].name.partition(".")
        file_name = f"{re.sub(r'\d*[1-9].*', '0', stem)}.{suffixes}"
        yield name, Source(parts, f"{directory[0]}/{file_name}" if is_table_directory else file_name)
