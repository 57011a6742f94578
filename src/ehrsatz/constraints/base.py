"""The interface of every constraint family."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import polars as pl
from pydantic import BaseModel

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT, Column, Schema, Table
from ehrsatz.cohort.column import DATE_TYPES, NON_NUMERIC_SUFFIX, NUMERIC_TYPES
from ehrsatz.constraints.context import CONTEXT_PREFIX, list_context_columns
from ehrsatz.constraints.time_axis import TIME, TimeAxis

MIN_CONFORMING_FRACTION = 0.99  # of the real rows to which a constraint applies; the others are taken for errors
MAX_DISCRETE_VALUES = 4  # a number with no more values is a flag or a class
_SURPRISAL_MARGIN = 5  # nats; chance then gives a false constraint in under 1% of searches

type Violations = dict[str, pl.Series]  # by statement: whether each row violates it, or null where it does not apply


class Constraint[Data](BaseModel, ABC, frozen=True, extra="forbid"):
    """A relation in the data that holds by construction, so that it serves every model."""

    @classmethod
    @abstractmethod
    def discover(cls, data: Data) -> list[Self]:
        """Return the constraints of this family that real `data` obeys, each after those that it depends on."""

    def encode(self, data: Data) -> Data:
        """Replace what the constraint determines with what a model still has to learn."""
        return data

    @abstractmethod
    def enforce(self, data: Data) -> Data:
        """Invert `encode` on sampled data, and correct what a model got wrong, so that the constraint holds."""


class Invariant(Constraint["TableRows"], frozen=True):
    """A constraint that can be stated, and checked on any generator's tables."""

    @abstractmethod
    def find_violations(self, data: TableRows) -> Violations:
        """Check rows that have the values of the output: nothing in them is encoded."""


@dataclass(frozen=True)
class TableRows:
    """Rows of one normalized table, with dates as seconds, and with the columns of `context.attach_context`."""

    name: str
    rows: pl.DataFrame
    schema: Schema
    time_axis: TimeAxis
    calendar_end: float | None = None  # the extract's last moment, in seconds
    # For discovery only.
    min_support: int = 0  # patients
    derived_columns: frozenset[str] = field(default_factory=frozenset)  # those that another constraint sets

    @property
    def table(self) -> Table:
        return self.schema.tables[self.name]

    @cached_property
    def context_columns(self) -> dict[str, Column]:
        return {
            name: self.schema.tables[table].columns[column]
            for name, (table, column) in list_context_columns(self.schema, self.name).items()
            if name in self.rows.columns
        }

    @cached_property
    def axis_columns(self) -> list[str]:
        """Return the columns that define the time axis or the row order, which no change of variables may replace."""
        schema, table = self.schema, self.table
        names = [schema.index_date, *schema.follow_up] if self.name == schema.patients else [table.time, table.end]
        return list(dict.fromkeys(filter(None, [*names, table.rank])))

    def get_column(self, name: str) -> Column:
        return self.context_columns[name] if name.startswith(CONTEXT_PREFIX) else self.table.columns[name]

    def list_quantities(self) -> list[str]:
        """Return the table's dates, and its numbers other than flags and classes."""
        names = self.table.get_columns_of_type(*NUMERIC_TYPES, *DATE_TYPES)
        return [
            name
            for name in names
            if name != self.table.rank and name in self.rows.columns and not self.is_discrete(name)
        ]

    def is_discrete(self, name: str) -> bool:
        return self._distinct_counts.get(name, math.inf) <= MAX_DISCRETE_VALUES

    @cached_property
    def _distinct_counts(self) -> dict[str, int]:
        names = [name for name in self.table.get_columns_of_type(*NUMERIC_TYPES) if name in self.rows.columns]
        names += [name for name, column in self.context_columns.items() if column.type in NUMERIC_TYPES]
        return self.rows.select(pl.col(names).drop_nulls().n_unique()).row(0, named=True) if names else {}

    def has_support(self, mask: pl.Series) -> bool:
        """Return whether enough patients have a row in `mask`."""
        return self.rows[PATIENT].filter(mask.fill_null(False)).n_unique() >= max(self.min_support, 1)

    def get_time(self) -> pl.Expr | None:
        """Return what orders a patient's rows, before or after encoding, or None if nothing does."""
        if self.name not in self.time_axis.tables or self.time_axis.visit_start is not None:
            return None
        return pl.col(TIME if TIME in self.rows.columns else self.table.time or "")

    def format_name(self, name: str) -> str:
        """Return a column's name in the rule language."""
        table, name = list_context_columns(self.schema, self.name).get(name, (self.name, name))
        return format_identifier(name if table == self.schema.patients else f"{table}.{name}")

    def with_rows(self, rows: pl.DataFrame) -> Self:
        return replace(self, rows=rows)

    def with_columns(self, *columns: pl.Expr | pl.Series) -> Self:
        return self.with_rows(self.rows.with_columns(columns))

    def copy_values(self, donors: Array, names: Collection[str] | None = None) -> Self:
        """Give each row the values of the row at its index in `donors`: of `names`, or of all but keys and the time."""
        modeled = (name for name, column in self.table.columns.items() if column.is_modeled and name != self.table.time)
        names = list(modeled if names is None else names)
        names += [name + NON_NUMERIC_SUFFIX for name in names if self.table.columns[name].mixed]
        return self.with_columns(*self.rows[names][donors])

    def evaluate(self, expression: pl.Expr) -> pl.Series:
        return self.rows.with_columns(expression.alias("__result"))["__result"]

    def encode(self, constraints: Sequence[Constraint[TableRows]]) -> pl.DataFrame:
        """Return the rows with `constraints` encoded, last first, so that each still reads real values."""
        data = self
        for constraint in reversed(constraints):
            data = constraint.encode(data)
        return data.rows

    def enforce(self, constraints: Sequence[Constraint[TableRows]]) -> pl.DataFrame:
        """Return the rows with `constraints` enforced in order."""
        data = self
        for constraint in constraints:
            data = constraint.enforce(data)
        return data.rows


def get_min_surprisal(test_count: int) -> float:
    """Return the negative log probability under independence that one of `test_count` candidates must reach."""
    return math.log(max(test_count, 1)) + _SURPRISAL_MARGIN


def format_identifier(name: str) -> str:
    """Return the name of a table or a column in the rule language."""
    return name if re.fullmatch(r"[^\W\d][\w.]*", name) else f"`{name}`"


def format_value(value: str | float) -> str:
    """Return a literal in the rule language."""
    if isinstance(value, str):
        return f'"{value}"' if "'" in value else f"'{value}'"
    return f"{value:.12g}"
