"""How a table is stored: its file, that file's format options and metadata, and its column names."""

import re
from collections import Counter

import polars as pl
from pydantic import Field

from ehrsatz.cohort.column import NON_NUMERIC_SUFFIX
from ehrsatz.cohort.schema_model import SchemaModel

# Polars reads `*` and `^...$` as patterns, and internal columns start with `__` or end with `NON_NUMERIC_SUFFIX`.
_RESERVED_NAME_PATTERN = re.compile(rf"\*|\^.*\$|__.*|.*{NON_NUMERIC_SUFFIX}", re.DOTALL)


class ColumnStorage(SchemaModel):
    """What a file records about one column, besides its name and labels."""

    display_format: str | None = None  # in SPSS, Stata and SAS, such as F8.2 or DATE9
    measure: str | None = None  # SPSS's measurement level
    user_missing: dict[str, str | None] = {}  # codes for a kind of missing value, such as 999 or .a, with their labels
    missing_range: tuple[str, str] | None = None  # the inclusive bounds of SPSS's range of user-missing values
    is_tagged: bool = False  # whether it is numeric in the file, and text in the cohort because of codes such as .a
    comments: list[str | None] = []  # its cell in each `#` line above the names


class Storage(SchemaModel):
    """Where and how one table is stored. Only `io` and the release screening read it."""

    file: str | None = None  # POSIX path relative to the extract's directory
    sheet: str | None = None
    headers: list[list[str | None]] = []  # further header rows, below the names
    # Whether a delimited table or a sheet starts with column names; by default, inferred.
    header: bool | None = None
    separator: str = Field(default=",", min_length=1, max_length=1)
    quoting: bool = True  # if False, `"` is an ordinary character; unless declared, inferred
    encoding: str = "utf-8"
    matrix: bool | None = None  # whether the only table has a column for each code; by default, inferred
    is_typed: bool = False  # whether the file has column types, so that a string column stays one
    format_version: int | None = None
    metadata: dict[str, str] = {}  # text about the whole table, such as a dataset's name and label
    variables: dict[str, ColumnStorage] = {}  # by column name

    def list_texts(self) -> list[str]:
        """Return the text that is written with the table, other than its names and cells."""
        texts = [*(cell for row in self.headers for cell in row), *self.metadata, *self.metadata.values()]
        for variable in self.variables.values():
            texts += [*variable.user_missing.values(), *variable.comments]
        return [text for text in texts if text]


def is_reserved_name(name: str) -> bool:
    return _RESERVED_NAME_PATTERN.fullmatch(name) is not None


def _is_reserved_in_brackets(name: str) -> bool:
    depth = min(len(name) - len(name.lstrip("[")), len(name) - len(name.rstrip("]")))
    return is_reserved_name(name[depth : len(name) - depth])


def escape_column_name(name: str) -> str:
    """Return a file's column name as a cohort has it: `*` is `[*]`, and `[*]` is `[[*]]`. Most names are unchanged."""
    return f"[{name}]" if _is_reserved_in_brackets(name) else name


def unescape_column_name(name: str) -> str:
    """Invert `escape_column_name`."""
    return name[1:-1] if _is_reserved_in_brackets(name) and not is_reserved_name(name) else name


def number_repeated_names(names: list[str]) -> list[str]:
    """Make the names of a header distinct: the second `Complete?` becomes `Complete? [#2]`."""
    counts, numbered = Counter[str](), []
    for name in names:
        counts[name] += 1
        numbered.append(f"{name} [#{counts[name]}]" if counts[name] > 1 else name)
    return numbered


def remove_repeat_number(name: str) -> str:
    """Invert `number_repeated_names` for one name."""
    return re.sub(r" \[#\d+\]$", "", name)


def escape_column_names[Frame: (pl.DataFrame, pl.LazyFrame)](frame: Frame) -> Frame:
    names = frame.collect_schema()
    return frame.rename({name: escaped for name in names if (escaped := escape_column_name(name)) != name})


def unescape_column_names[Frame: (pl.DataFrame, pl.LazyFrame)](frame: Frame) -> Frame:
    names = frame.collect_schema()
    return frame.rename({name: original for name in names if (original := unescape_column_name(name)) != name})
