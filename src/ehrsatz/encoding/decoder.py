"""Arrays as tables again, with the types, precision, dates and keys of the real ones."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import polars as pl

from ehrsatz.arrays import Records
from ehrsatz.cohort import PATIENT, Column, Schema, conversion, normalization
from ehrsatz.cohort.blocks import concatenate_blocks
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.cohort.form_rows import count_later_forms
from ehrsatz.cohort.linking import KEY_SEPARATOR
from ehrsatz.cohort.patient_references import list_patient_references, restore_patient_references
from ehrsatz.constraints.time_axis import TIME, Frames, convert_seconds_to_dates
from ehrsatz.core.messages import log_warning
from ehrsatz.core.spill import SpillList
from ehrsatz.encoding.dictionaries import select_used_rows
from ehrsatz.encoding.enforcement import enforce_constraints
from ehrsatz.encoding.required_values import apply_defaults
from ehrsatz.encoding.spec import Encoding
from ehrsatz.encoding.value_sampling import sample_values


class Decoder:
    """Decodes one shard after another, and keeps the keys of all of them distinct.

    Args:
        output_schema: The tables in the shape of the input.
        templates: Those tables' types, and the releasable rows of dictionaries.
    """

    def __init__(self, encoding: Encoding, output_schema: Schema, templates: Frames, rng: np.random.Generator) -> None:
        self._encoding, self._schema, self._rng = encoding, encoding.normalized_schema, rng
        self._output_schema, self._templates = output_schema, templates
        normalized = normalization.normalize_tables(
            {name: rows.lazy() for name, rows in templates.items()}, output_schema
        )[0]
        self._dtypes = {name: dict(frame.collect_schema()) for name, frame in normalized.items()}
        self._blocks = {name: SpillList[pl.DataFrame]() for name in templates}
        self._patient_count = 0
        self._row_counts: Counter[str] = Counter()  # by normalized table
        self.removed_counts: Counter[str] = Counter()  # of the rows that violated a constraint or had no parent

    def decode(self, records: Records, select_keys: Callable[[Frames], pl.Series] | None = None) -> None:
        """Append these patients to every table. `select_keys` gets their tables, and returns the keys to keep."""
        tables = sample_values(records, self._encoding, self._rng)
        tables, removed_counts = enforce_constraints(tables, self._encoding, self._row_counts)
        era_tables = [item for item in self._encoding.era_tables if item.source in tables]
        tables |= {item.table: item.compute_rows(self._schema, tables) for item in era_tables}
        output, keep_mask = self._format_tables(tables), np.ones(len(records), bool)
        row_counts = {name: len(rows) for name, rows in tables.items()}  # a rejected patient's keys stay unused
        if select_keys:
            keys, parent_table = select_keys(output), self._output_schema.tables[self._output_schema.linked_tables[0]]
            if key := parent_table.columns.get(parent_table.key or ""):  # otherwise the keys are row indices
                keys = keys.str.split(KEY_SEPARATOR).list.last().str.strip_prefix(key.key_prefix)
                keys = keys.cast(pl.Int64) - key.first_key - self._patient_count
            keep_mask = np.isin(np.arange(len(records)), keys.cast(pl.Int64))
        if not keep_mask.all():
            new_indices = pl.Series(np.cumsum(keep_mask) - 1).cast(pl.UInt32, strict=False)
            new_index = pl.lit(new_indices).gather(PATIENT).alias(PATIENT)
            tables = {
                name: rows.filter(keep_mask[rows[PATIENT]]).with_columns(new_index) for name, rows in tables.items()
            }
            output = self._format_tables(tables)
        self._patient_count += int(keep_mask.sum())
        self._row_counts.update(row_counts)
        self.removed_counts += removed_counts
        for name, table in self._output_schema.tables.items():
            if table.forms and name in tables:  # denormalization removes the rows whose form keys conflict
                is_split = self._output_schema.linked_tables == [name]
                kept_count = count_later_forms(output[name], table) if is_split else len(output[name])
                self.removed_counts += Counter({name: len(tables[name]) - kept_count})
        for name, blocks in self._blocks.items():
            blocks.append(output[name])

    def collect_tables(self) -> dict[str, pl.LazyFrame]:
        """Return all that was decoded, with the dictionaries that go with it."""
        tables = {name: concatenate_blocks(blocks) for name, blocks in self._blocks.items()}
        if any(table.is_dictionary or table.constant_row for table in self._output_schema.tables.values()):
            normalized = normalization.normalize_tables(tables, self._output_schema)[0]
            tables |= {
                name: rows.lazy() for name, rows in select_used_rows(self._templates, normalized, self._schema).items()
            }
        return tables

    def _format_tables(self, tables: Frames) -> Frames:
        """Return the output tables for these normalized ones."""
        formatted = {name: self._format_table(name, tables.get(name)) for name in self._schema.tables}
        if list_patient_references(self._output_schema) and (name := self._schema.patients):
            formatted[name] = restore_patient_references(
                formatted[name], self._output_schema, self._templates[name].schema
            )
        output = normalization.denormalize_tables(formatted, self._schema, self._output_schema)
        for name, table in self._output_schema.tables.items():
            list_columns = [
                column_name
                for _, column_names in normalization.iterate_code_lists(table)
                for column_name in column_names
            ]
            if table.forms:
                list_columns += table.forms.key_columns
            output[name] = apply_defaults(output[name], table).with_columns(
                conversion.cast_to_raw_dtype(pl.col(column_name), self._templates[name][column_name].dtype)
                for column_name in list_columns
            )
        return output

    def _format_table(self, table_name: str, rows: pl.DataFrame | None) -> pl.DataFrame:
        """Return a normalized table with its cells formatted as the input's were."""
        table, dtypes = self._schema.tables[table_name], self._dtypes[table_name]
        if rows is None:
            return pl.DataFrame(schema=dtypes)
        rows = self._number_rows(table_name, rows)
        rows = rows.with_columns(_cast_column(name, column) for name, column in table.columns.items())
        for name in table.get_columns_of_type("key", "label"):
            if dtypes[name].is_integer() and rows[name].cast(dtypes[name], strict=False).count() < rows[name].count():
                log_warning(
                    f"{table_name}.{name} is now Int64: "
                    f"{dtypes[name]} has no room for keys that differ from the real ones."
                )
                dtypes[name] = pl.Int64()
        return rows.select(
            conversion.format_column(name, column, dtypes[name]) for name, column in table.columns.items()
        )

    def _number_rows(self, table_name: str, rows: pl.DataFrame) -> pl.DataFrame:
        """Fill the key columns with indices that count across shards, and the rank column with ranks."""
        table, row_index = self._schema.tables[table_name], pl.int_range(pl.len())
        resolved_keys = {table.visit, table.row_key, *table.foreign_keys}
        indices = {}
        for name in table.get_columns_of_type("key"):
            is_shared = table.columns[name].shared_by_time and table_name != self._schema.patients
            index = pl.struct(PATIENT, TIME).rank("min") - 1 if is_shared else row_index
            if table.columns[name].groups_rows:  # a sampled cell says only whether the row starts a group
                starts_group = pl.col(name).is_not_null() | pl.col(PATIENT).is_first_distinct()
                index = pl.when(starts_group).then(row_index).forward_fill()
            indices[name] = pl.col(name) if name in resolved_keys else index + self._row_counts[table_name]
        if table.key:
            indices[table.key] = pl.col(PATIENT) + self._patient_count
        rows = rows.with_columns(index.cast(pl.Int64).alias(name) for name, index in indices.items())
        if ranks := self._encoding.ranks.get(table_name):
            rows = rows.with_columns((row_index.over(PATIENT, *ranks.scope) + ranks.first).alias(table.rank or ""))
        return rows


def _cast_column(name: str, column: Column) -> pl.Expr:
    value = pl.when(False).then(pl.col(name)) if column.drop else pl.col(name)
    if column.type == "key":
        value = column.key_prefix + (value + column.first_key).cast(pl.String)
    elif column.type in DATE_TYPES:
        value = convert_seconds_to_dates(value, column)
    elif column.type == "integer":
        value = value.round().cast(pl.Int64)
    elif column.type == "boolean":
        value = value.cast(pl.String) == "true"
    elif column.type != "decimal":
        value = value.cast(pl.String)
    return value.alias(name)
