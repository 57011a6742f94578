"""Access to an extract's tables and columns by the names that a standard gives them, in any case."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import polars as pl

from ehrsatz.cohort import Column, Table, conversion
from ehrsatz.cohort.blocks import count_rows
from ehrsatz.cohort.conversion import ALWAYS_MISSING_PATTERN


class TableBuilder:
    """Accumulates one table's part of a schema. It takes lower-case column names, and ignores those that are absent."""

    def __init__(self, name: str, frame: pl.LazyFrame) -> None:
        self.name, self._frame, self._dtypes = name, frame, frame.collect_schema()
        self.column_names = {column_name.lower(): column_name for column_name in self._dtypes}
        self.table = Table(columns={})

    @cached_property
    def is_empty(self) -> bool:
        return self._frame.head(1).collect().is_empty()

    def list_values(self, column_name: str) -> list[str]:
        """Return a column's distinct texts, other than those that stand for null."""
        if (name := self.column_names.get(column_name)) is None:
            return []
        texts = self._frame.select(name).unique().select(conversion.convert_to_key(pl.col(name), self._dtypes[name]))
        values = texts.drop_nulls().collect().to_series()
        return values.filter(~values.str.contains(f"{ALWAYS_MISSING_PATTERN}|^NA$")).sort().to_list()

    def is_unique(self, column_names: list[str]) -> bool:
        names = [self.column_names[name] for name in column_names if name in self.column_names]
        return len(names) == len(column_names) and count_rows(self._frame.select(names).unique()) == count_rows(
            self._frame
        )

    def read_first_row(self) -> dict[str, str | None]:
        return next(self._frame.head(1).cast(pl.String).collect().iter_rows(named=True), {})

    def set_roles(self, **roles: str | list[str] | None) -> None:
        """Set fields of the `Table`. A role whose columns are not all present is declared as having none."""
        for role, value in roles.items():
            if isinstance(value, list):
                is_present = all(name in self.column_names for name in value)
                setattr(self.table, role, [self.column_names[name] for name in value if is_present])
            else:
                setattr(self.table, role, self.column_names.get(value or ""))

    def set_column(self, column_name: str, **fields: Any) -> None:
        if name := self.column_names.get(column_name):
            self.table.columns[name] = self.table.columns.get(name, Column()).apply_overrides(Column(**fields))


type Builders = Mapping[str, TableBuilder]


def create_builders(frames: Mapping[str, pl.LazyFrame]) -> dict[str, TableBuilder]:
    """Return a builder for each table, by its name in lower case."""
    return {name.lower(): TableBuilder(name, frame) for name, frame in frames.items()}


def collect_tables(builders: Builders) -> dict[str, Table]:
    return {builder.name: builder.table for builder in builders.values()}
