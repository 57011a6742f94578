"""The view of a whole extract that the decisions of `spellings.resolve_spellings` share."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import polars as pl

from ehrsatz.cohort import conversion
from ehrsatz.cohort.blocks import count_rows
from ehrsatz.cohort.column import DATE_TYPES, Column
from ehrsatz.cohort.evidence import Evidence
from ehrsatz.cohort.schema import Schema, Table

_MAX_SAMPLE_ROWS = 50_000


@dataclass(frozen=True)
class SpellingContext:
    schema: Schema
    declared: Schema
    frames: Mapping[str, pl.LazyFrame]
    evidence: Evidence
    _samples: dict[str, pl.DataFrame] = field(default_factory=dict)

    def iterate_columns(self, *types: str) -> Iterator[tuple[str, str, Column]]:
        """Yield the table name, name and column of each column of patient data that has one of `types`."""
        for table_name in self.schema.linked_tables:
            table = self.schema.tables[table_name]
            yield from ((table_name, name, table.columns[name]) for name in table.get_columns_of_type(*types))

    def get_declared_column(self, table_name: str, column_name: str) -> Column:
        return self.declared.tables.get(table_name, Table()).columns.get(column_name, Column())

    def parse_dates(self, table_name: str, overrides: Mapping[str, Column] | None = None) -> pl.DataFrame:
        """Return a sample of the table's rows, with its date columns as dates. `overrides` replaces some columns."""
        table, frame = self.schema.tables[table_name], self.frames[table_name]
        if table_name not in self._samples:
            cells = frame.select(table.get_columns_of_type(*DATE_TYPES))
            self._samples[table_name] = cells.gather_every(1 + count_rows(frame) // _MAX_SAMPLE_ROWS).collect()
        rows, columns = self._samples[table_name], table.columns | dict(overrides or {})
        parsed = (
            conversion.parse_column(name, columns[name], dtype).cast(pl.Date) for name, dtype in rows.schema.items()
        )
        return rows.lazy().select(parsed).collect()


def format_schema_line(table_name: str, column_name: str, setting: str) -> str:
    """Return the YAML that gives a column `setting`, in backticks."""
    table_key, column_key = (
        name if re.fullmatch(r"\w+", name) else json.dumps(name, ensure_ascii=False)
        for name in (table_name, column_name)
    )
    return f"`tables: {{{table_key}: {{columns: {{{column_key}: {{{setting}}}}}}}}}`"
