"""What the names and values in a rule refer to."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Self

import polars as pl

from ehrsatz.cohort import Cohort, Column, Schema
from ehrsatz.cohort.column import CATEGORICAL_TYPES, NUMERIC_TYPES
from ehrsatz.conditions.syntax import ConditionError
from ehrsatz.conditions.templates import Tokens, match_template
from ehrsatz.constraints import TableRows
from ehrsatz.constraints.context import attach_context, list_context_columns, list_parent_links
from ehrsatz.constraints.states import IS_FIRST, IS_LAST, State
from ehrsatz.constraints.time_axis import Frames, infer_time_axis
from ehrsatz.encoding.preprocessing import select_table_columns
from ehrsatz.encoding.spec import TableConstraints
from ehrsatz.inference.validation import suggest_name


class ShardReader:
    """Reads the normalized tables of one shard as constraints take them, each only when it is needed."""

    def __init__(self, schema: Schema, load_shard: Callable[[], Cohort], min_patients: int = 0) -> None:
        self.schema, self.min_patients, load_shard = schema, min_patients, cache(load_shard)
        self.time_axis = infer_time_axis(schema, schema.event_tables)
        self.read_table = cache(lambda name: select_table_columns(load_shard().normalized, name))

    def read_children(self, constraints: TableConstraints) -> Frames:
        return {name: self.read_table(name) for name in constraints.list_child_tables()}

    def read_with_context(self, name: str) -> TableRows:
        parents = {parent: self.read_table(parent) for parent in list_parent_links(self.schema, name)}
        rows = attach_context(self.schema, name, self.read_table(name), parents)
        return TableRows(name, rows, self.schema, self.time_axis, min_support=self.min_patients)


class Scope:
    """Resolves tokens for a constraint on table `name`. A method raises `ConditionError` if its tokens do not fit."""

    def __init__(self, reader: ShardReader, name: str) -> None:
        self.reader, self.schema, self.name, self.table = reader, reader.schema, name, reader.schema.tables[name]
        keys = {self.table.visit, *self.table.foreign_keys}
        self._references = {
            key: (name, key) for key, column in self.table.columns.items() if column.is_modeled or key in keys
        } | list_context_columns(self.schema, name)
        self.resolved_count = 0  # of names; the table that resolves most gives the error message

    @classmethod
    def from_rows(cls, data: TableRows) -> Self:
        """Return a scope that has only the table's own columns in `data`."""
        scope = cls(ShardReader(data.schema, lambda: Cohort({}, data.schema)), data.name)
        scope.data, scope._references = data, {key: (data.name, key) for key in data.table.columns}
        return scope

    @cached_property
    def _columns_by_name(self) -> dict[str, str]:
        return {
            column if table == self.schema.patients else f"{table}.{column}": key
            for key, (table, column) in self._references.items()
        }

    @cached_property
    def data(self) -> TableRows:
        return self.reader.read_with_context(self.name)

    def get_column(self, name: str) -> Column:
        table, column = self._references[name]
        return self.schema.tables[table].columns[column]

    def resolve_operand(self, tokens: Tokens, *types: str) -> str:
        """Return a column of the table or of its context. If `types` are given, it has one of them."""
        name = self._resolve_name(tokens, self._columns_by_name, f"a modeled column of {self.name} or its parents")
        if types and (actual := self.get_column(name).type) not in types:
            raise ConditionError(f"{tokens[0]} has type {actual}, and needs {' or '.join(types)}", "Check its type")
        return name

    def resolve_column(self, tokens: Tokens, *types: str) -> str:
        """Return a column of the table itself."""
        name = self.resolve_operand(tokens, *types)
        if name not in self.table.columns:
            raise ConditionError(f"{tokens[0]} is not a column of {self.name}", "Name columns of one table")
        return name

    def resolve_table(self, tokens: Tokens) -> str:
        return self._resolve_name(tokens, {name: name for name in self.schema.event_tables}, "an event table")

    def resolve_group(self, tokens: Tokens) -> str | None:
        """Return the key after `in each`, or None for the patient."""
        if not tokens or tokens[0].lower() == "patient":
            return None
        name = self.resolve_column(tokens)
        if name not in (self.table.visit, self.table.parent):
            raise ConditionError(f"{tokens[0]} is not the key of a visit or a parent", "Name such a key, or `patient`")
        return name

    def resolve_text(self, token: str, column_name: str) -> str:
        """Return a value as the column spells it."""
        is_quoted, column = token[0] in "'\"", self.get_column(column_name)
        text = token[1:-1] if is_quoted else token
        values = self.data.rows[column_name].drop_nulls().unique().sort().to_list()
        if text in values:
            return text

        def fold(value: str) -> str:
            return (value.replace(".", "") if column.system == "icd" else value).lower()

        matches: list[str] = [value for value in values if fold(value) == fold(text)]
        if len(matches) == 1:
            return matches[0]
        is_name = not is_quoted and any(
            text.lower() in (key.lower(), f"{name}.{key}".lower())
            for name, table in self.schema.tables.items()
            for key in table.columns
        )
        if matches or is_name or text.endswith("*") or (column.type == "boolean" and text not in ("true", "false")):
            raise ConditionError(f"{token[:40]} is not one value of {column_name}", "Write it as the data does")
        return text

    def resolve_state(self, tokens: Tokens) -> State:
        if match := match_template("{column} is {state:missing|present}", tokens):
            return State(self.resolve_column(match["column"]), None, match["state"][0].lower() == "present")
        if match := match_template("{column} {operator:=|!=} {end:first|last} ( {table} )", tokens):
            self.require_time(match["column"], match["table"])
            return State(IS_FIRST if match["end"][0].lower() == "first" else IS_LAST, None, "!=" in match["operator"])
        if match := match_template("{column} {operator:=|!=} {value}", tokens):
            name = self.resolve_column(match["column"], *CATEGORICAL_TYPES, *NUMERIC_TYPES)
            if self.get_column(name).type not in NUMERIC_TYPES:
                return State(name, self.resolve_text(match["value"][0], name), "!=" in match["operator"])
            if match_template("{value#}", match["value"]):
                return State(name, float(match["value"][0]), "!=" in match["operator"])
        remedy = "Write it like `sex = F` or `psa is missing`"
        raise ConditionError(f"{' '.join(tokens)[:80]!r} does not test one column for one value", remedy)

    def resolve_condition(self, tokens: Tokens) -> State | None:
        return self.resolve_state(tokens) if tokens else None

    def require_time(self, time: Tokens = (), table: Tokens = ()) -> None:
        """Raise unless a time orders the table's rows. `time` and `table`, if given, have to name it and the table."""
        is_other = (time and self.resolve_column(time) != self.table.time) or (
            table and self.resolve_table(table) != self.name
        )
        if is_other or self.name not in self.reader.time_axis.tables:
            raise ConditionError(f"it needs the `time` column of {self.name}", "Name that column in the schema")

    def _resolve_name(self, tokens: Tokens, options: dict[str, str], description: str) -> str:
        text = tokens[0].replace("`", "")
        matches = [text] if text in options else [name for name in options if name.lower() == text.lower()]
        if len(matches) != 1:
            self.resolved_count += text.lower().startswith(f"{self.name.lower()}.")
            raise ConditionError(f"{text[:80]} is not {description}", suggest_name(text, list(options)))
        self.resolved_count += 1
        return options[matches[0]]

    def is_text(self, name: str) -> bool:
        return self.data.rows[name].dtype == pl.String
