"""The mapping from file suffix to format. Discovery, reading, writing and `--format` all derive from it."""

import re
from pathlib import PurePath

from ehrsatz.io.formats import delimited, matrices, parquet, statistical, workbooks
from ehrsatz.io.protocols import Format

# Suffixes are lowercase. Messages list the formats in this order.
FORMATS: dict[str, Format] = {
    ".csv": delimited.CSV,
    ".csv.gz": delimited.CSV,
    ".tsv": delimited.TSV,
    ".tsv.gz": delimited.TSV,
    ".txt": delimited.TEXT,
    ".parquet": parquet.PARQUET,
    ".xlsx": workbooks.XLSX,
    ".xlsm": workbooks.READ_ONLY_WORKBOOK,
    ".xlsb": workbooks.READ_ONLY_WORKBOOK,
    ".xls": workbooks.READ_ONLY_WORKBOOK,
    ".ods": workbooks.READ_ONLY_WORKBOOK,
    ".sas7bdat": statistical.SAS,
    ".sav": statistical.SPSS,
    ".zsav": statistical.COMPRESSED_SPSS,
    ".dta": statistical.STATA,
    ".xpt": statistical.SAS_TRANSPORT,
    ".npy": matrices.DENSE_ARRAY,
    ".npz": matrices.SPARSE_ARRAY,
}

OUTPUT_FORMATS = tuple(suffix[1:] for suffix, format in FORMATS.items() if format.writer and format.is_selectable)
SIDECAR_SUFFIXES = frozenset(suffix for format in FORMATS.values() for suffix in format.sidecar_suffixes)
_SUFFIX_ALTERNATIVES = "|".join(map(re.escape, sorted(FORMATS, key=len, reverse=True)))
TABLE_FILE_PATTERN = re.compile(rf"(?P<name>[^.~].*?)(?P<suffix>{_SUFFIX_ALTERNATIVES})", re.IGNORECASE | re.ASCII)


def is_table_file(path: PurePath) -> bool:
    """Return whether `path` has a registered suffix, and is neither a hidden file nor an editor's lock file."""
    return TABLE_FILE_PATTERN.fullmatch(path.name) is not None


def get_suffix(path: PurePath) -> str:
    """Return the longest registered suffix of a table file, in its original case: ".CSV.gz" for "labs.CSV.gz"."""
    match = TABLE_FILE_PATTERN.fullmatch(path.name)
    if match is None:
        raise ValueError(f"{path.name} has no registered suffix")
    return match["suffix"]


def get_format(path: PurePath) -> Format:
    return FORMATS[get_suffix(path).lower()]


def describe_formats() -> str:
    """Return the names of the readable formats, as in "CSV, TSV or Parquet"."""
    *names, last_name = dict.fromkeys(format.name for format in FORMATS.values())
    return f"{', '.join(names)} or {last_name}"
