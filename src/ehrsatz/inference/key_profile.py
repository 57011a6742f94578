"""The evidence for keys that lies in the values: unique columns, and columns whose values another column includes."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, partial

import numpy as np
import polars as pl

from ehrsatz.cohort import conversion
from ehrsatz.identifiers.value_patterns import DATE_PATTERN
from ehrsatz.inference import name_patterns
from ehrsatz.inference.persons import cast_to_text

MIN_INCLUDED_FRACTION = 0.9
_MIN_PARENT_KEY_COUNT, _MIN_COUNTER_KEY_COUNT = 10, 25
_MAX_PARENT_COLUMNS = 8  # per table
_SAMPLE_CELL_COUNT, _MAX_SAMPLE_ROWS, _SAMPLE_VALUE_COUNT = 500_000, 2000, 200
_MAX_CHANCE_PROBABILITY = 1e-6
_GENERIC_WORDS = {"id", "key", "no", "nr", "num", "number", "code", "uuid", "fk", "pk", "ref", "column", "tbl"}
_ROW_COUNT = "__rows"


class Support(IntEnum):
    """Why an inclusion is no coincidence, from the weakest to the strongest."""

    SPREAD = 1  # the parent is a counter, which includes any small number, but the child covers it evenly
    VALUES = 2  # the parent's keys are too sparse or too distinctive to be hit by chance
    NAME = 3


@dataclass(frozen=True)
class Inclusion:
    """A column whose values are nearly all keys of a unique column in another table."""

    table: str
    column: str
    parent_table: str
    parent_column: str
    fraction: float  # of the sampled distinct values that are included
    support: Support

    def describe(self) -> str:
        confirmation = {
            Support.SPREAD: "they cover it evenly",
            Support.VALUES: "chance cannot explain that",
            Support.NAME: "the names agree",
        }[self.support]
        return f"{self.fraction:.0%} of its values are in {self.parent_table}.{self.parent_column}, and {confirmation}"


class KeyProfile:
    """Cached measurements of an extract's raw columns. The cost is linear in rows and in columns."""

    def __init__(self, frames: Mapping[str, pl.LazyFrame]) -> None:
        self.frames = frames
        self.dtypes = {name: frame.collect_schema() for name, frame in frames.items()}
        self.get_distinct_keys = cache(partial(_collect_distinct_keys, frames))
        self._get_sample = cache(partial(_sample_key_columns, frames))
        self._inclusions: dict[tuple[str, str], list[Inclusion]] = {}

    def count_keys(self, table: str, column: str) -> int:
        return len(self.get_distinct_keys(table, column)[0])

    def get_duplicate_fraction(self, table: str, column: str) -> float:
        distinct_keys, row_count = self.get_distinct_keys(table, column)
        return 1 - len(distinct_keys) / row_count if row_count else 0.0

    def is_unique(self, table: str, column: str) -> bool:
        return self.count_keys(table, column) > 0 and self.get_duplicate_fraction(table, column) == 0

    def is_counter(self, table: str, column: str) -> bool:
        """Return whether the keys are integers that fill most of their range."""
        numbers = self.get_distinct_keys(table, column)[0].cast(pl.Float64, strict=False)
        return len(numbers) > 0 and not numbers.has_nulls() and bool(2 * len(numbers) > np.ptp(numbers.to_numpy()))

    def list_key_like_columns(self, table: str) -> list[str]:
        return self._get_sample(table)["column"].head(_MAX_PARENT_COLUMNS).to_list()

    def list_unique_columns(self, table: str) -> list[str]:
        """Return the leading columns that have a distinct key-like value in every row."""
        columns = self._get_sample(table).filter("is_unique")["column"].head(_MAX_PARENT_COLUMNS)
        return [column for column in columns if self.is_unique(table, column)]

    def find_inclusions(self, parent_table: str, parent_column: str) -> list[Inclusion]:
        """Return the columns of other tables that refer to `parent_column`, the best supported first."""
        if (parent_table, parent_column) not in self._inclusions:
            parent_keys = normalize_keys(self.get_distinct_keys(parent_table, parent_column)[0])
            tables = [table for table in self.frames if table != parent_table]
            inclusions = []
            if tables and len(parent_keys) >= _MIN_PARENT_KEY_COUNT:
                values = pl.concat(self._get_sample(table).with_columns(table=pl.lit(table)) for table in tables)
                values = values.explode("values").with_columns(
                    is_included=pl.col("values").is_in(parent_keys.implode())
                )
                columns = values.group_by("table", "column", maintain_order=True).agg(pl.mean("is_included"), pl.len())
                for table, column, fraction, value_count in columns.iter_rows():
                    link = table, column, parent_table, parent_column
                    if fraction >= MIN_INCLUDED_FRACTION and (support := self._find_support(*link, value_count)):
                        inclusions.append(Inclusion(*link, fraction, support))
            inclusions.sort(key=lambda inclusion: -inclusion.support)
            self._inclusions[parent_table, parent_column] = inclusions
        return self._inclusions[parent_table, parent_column]

    def find_references(self, table: str) -> list[Inclusion]:
        """Return the inclusions of the columns of `table` in any unique column of another table."""
        parents = [(parent, column) for parent in self.frames for column in self.list_unique_columns(parent)]
        return [link for parent in parents for link in self.find_inclusions(*parent) if link.table == table]

    def _find_support(
        self, table: str, column: str, parent_table: str, parent_column: str, value_count: int
    ) -> Support | None:
        if is_named_after(column, parent_table, parent_column):
            return Support.NAME
        if name_patterns.is_row_key_name(column) or is_named_after(column, table, ""):
            return None
        parent_numbers = self.get_distinct_keys(parent_table, parent_column)[0].cast(pl.Int64, strict=False)
        if parent_numbers.has_nulls():
            return Support.VALUES if value_count >= _MIN_PARENT_KEY_COUNT // 2 else None
        parents = np.sort(parent_numbers.to_numpy().astype(float))
        # The median gap is not affected by an outlying key.
        if np.median(np.diff(parents)).clip(1) ** -float(min(value_count, 30)) < _MAX_CHANCE_PROBABILITY:
            return Support.VALUES
        keys = self.get_distinct_keys(table, column)[0].cast(pl.Int64, strict=False).drop_nulls()
        children, is_unique = np.sort(keys.to_numpy().astype(float)), self.is_unique(table, column)
        is_own_counter = is_unique and np.ptp(children) + 1 == len(children) != len(parents)
        if is_own_counter or len(children) < _MIN_PARENT_KEY_COUNT:
            return None
        if (
            parents[0] > 2 * len(parents) and parents[0] >= 10_000 and not is_unique
        ):  # no measurement lies so far from 0
            return Support.VALUES
        ranks = np.searchsorted(parents, children) / len(parents)
        deviation = np.abs(ranks - (np.arange(len(ranks)) + 0.5) / len(ranks)).max()
        is_even = deviation < 0.02 + 1.6 * np.sqrt(max(1 / len(children) - 1 / len(parents), 0))
        return Support.SPREAD if is_even and len(children) >= _MIN_COUNTER_KEY_COUNT else None


def is_named_after(column: str, parent_table: str, parent_column: str) -> bool:
    """Return whether a name such as `previous_visit_id` or `visit` proposes a key to `parent_table`."""

    def extract_stems(name: str) -> set[str]:
        words = name_patterns.normalize_name(name).split("_")
        return {word.removesuffix("s") for word in words if word not in _GENERIC_WORDS and word.strip("0123456789")}

    stems, parent_stems = extract_stems(column), extract_stems(parent_column) or extract_stems(parent_table)
    if not parent_stems or name_patterns.is_row_key_name(column):
        return False
    return stems == parent_stems or (stems > parent_stems and name_patterns.is_key_name(column))


def normalize_keys(keys: pl.Series) -> pl.Series:
    return keys.to_frame().select(conversion.normalize_key(pl.first())).to_series()


def is_key_like(text: pl.Expr) -> pl.Expr:
    """Return whether each text is one word with a digit, and neither a decimal number, a time nor a date."""
    is_quantity = text.str.contains(rf"{DATE_PATTERN}|^-\d+$|^-?\d*[.,]\d+$|^\d\d?:\d\d")
    return text.str.contains(r"^\S*\d\S*$|^\w+ \d+$") & (text.str.len_bytes() <= 80) & ~is_quantity


def _sample_key_columns(frames: Mapping[str, pl.LazyFrame], table: str) -> pl.DataFrame:
    """Return a row for each key-like column: its name as `column`, some normalized `values`, and `is_unique`."""
    frame = frames[table]
    rows = cast_to_text(frame.head(min(_MAX_SAMPLE_ROWS, _SAMPLE_CELL_COUNT // len(frame.collect_schema())))).collect()
    cells = rows.unpivot(variable_name="__column", value_name="__text").drop_nulls().unique(maintain_order=True)
    cells = cells.select(column="__column", values=conversion.normalize_key(pl.last()), is_key=is_key_like(pl.last()))
    columns = cells.group_by("column", maintain_order=True).agg(
        pl.col("values").head(_SAMPLE_VALUE_COUNT), pl.mean("is_key"), is_unique=pl.len() == len(rows)
    )
    return columns.filter(pl.col("is_key") >= MIN_INCLUDED_FRACTION).drop("is_key")


def _collect_distinct_keys(frames: Mapping[str, pl.LazyFrame], table: str, column: str) -> tuple[pl.Series, int]:
    """Return the distinct keys of `column`, and the number of rows with a non-null key."""
    key = conversion.convert_to_key(pl.col(column), frames[table].collect_schema()[column])
    row_counts = frames[table].group_by(column).agg(pl.len().cast(pl.Int64).alias(_ROW_COUNT))
    keys = row_counts.select(key, _ROW_COUNT).drop_nulls().collect()
    return keys[column].unique(), int(keys[_ROW_COUNT].sum())
