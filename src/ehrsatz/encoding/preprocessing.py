"""A normalized cohort as columns of numbers and text on one time axis.

The stages run in the order of this file. Each reads only the parameters that `statistics` can estimate from the result
of the stage before it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from ehrsatz.arrays import Bins
from ehrsatz.cohort import PATIENT, Cohort, Schema
from ehrsatz.cohort.column import NON_NUMERIC_SUFFIX, NUMERIC_TYPES
from ehrsatz.constraints import TableRows, TimeAxis, foreign_keys, time_axis, visits
from ehrsatz.constraints.context import attach_context, drop_context
from ehrsatz.constraints.eras import EraTable
from ehrsatz.constraints.orders import GAP_PREFIX
from ehrsatz.constraints.time_axis import END, ORIGIN, TIME, Frames
from ehrsatz.encoding.spec import CompiledRule, TableConstraints
from ehrsatz.encoding.suppression import ValueFilter

_MAX_LENGTH_RATIO = 2  # to the longest releasable record; one huge record would otherwise outweigh the cohort


@dataclass(frozen=True)
class Preprocessing:
    """The parameters of the stages. They include real staff keys, so a model does not store them."""

    schema: Schema
    time_axis: TimeAxis
    row_count_bins: dict[str, Bins]  # by modeled event table
    constraints: dict[str, TableConstraints] = field(default_factory=dict)
    value_filters: dict[str, dict[str, ValueFilter]] = field(default_factory=dict)  # by table and column
    era_tables: list[EraTable] = field(default_factory=list)
    rules: dict[str, CompiledRule] = field(default_factory=dict)

    def wrap_rows(self, table_name: str, rows: pl.DataFrame, calendar_end: float | None = None) -> TableRows:
        return TableRows(table_name, rows, self.schema, self.time_axis, calendar_end)

    def get_max_row_count(self, table_name: str) -> int:
        return max(100, _MAX_LENGTH_RATIO * int(self.row_count_bins[table_name].upper_bounds[-1]))


@dataclass(frozen=True)
class PreparedShard:
    patient_table: str | None
    patients: pl.DataFrame  # one row for each, in order
    events: Frames

    @property
    def tables(self) -> Frames:
        return ({self.patient_table: self.patients} if self.patient_table else {}) | self.events

    def with_tables(self, tables: Frames) -> PreparedShard:
        patients = tables[self.patient_table] if self.patient_table else self.patients
        return PreparedShard(self.patient_table, patients, {name: tables[name] for name in self.events})

    def map_tables(self, function: Callable[[str, pl.DataFrame], pl.DataFrame]) -> PreparedShard:
        return self.with_tables({name: function(name, rows) for name, rows in self.tables.items()})

    def estimated_size(self) -> float:
        return sum(rows.estimated_size() for rows in (self.patients, *self.events.values()))


def select_modeled_columns(cohort: Cohort, parameters: Preprocessing) -> PreparedShard:
    """Return the modeled columns of a normalized `cohort`, as floats and strings, with their context."""
    patient_table = parameters.schema.patients
    indices = pl.select(pl.int_range(len(cohort), dtype=pl.UInt32).alias(PATIENT))
    patients = select_table_columns(cohort, patient_table) if patient_table else indices
    shard = PreparedShard(
        patient_table, patients, {name: select_table_columns(cohort, name) for name in parameters.row_count_bins}
    )
    return shard.map_tables(lambda name, rows: attach_context(parameters.schema, name, rows, shard.tables))


def select_table_columns(cohort: Cohort, table_name: str) -> pl.DataFrame:
    """Return one table of `select_modeled_columns`, without its context."""
    table = cohort.schema.tables[table_name]
    related_tables = {
        name
        for child_name, child in cohort.schema.tables.items()
        for key in child.foreign_keys
        for name in (child_name, *child.columns[key].referenced_tables)
    }
    modeled = [name for name, column in table.columns.items() if column.is_modeled or name == table.visit]
    text_columns = [name + NON_NUMERIC_SUFFIX for name in modeled if table.columns[name].mixed]
    keys = [pl.col(name) for name in table.foreign_keys]
    for name in (name for name in table.get_columns_of_type("key") if table.columns[name].groups_rows):
        starts_group = pl.col(name).is_first_distinct().over(PATIENT, order_by=table.time)
        keys.append(pl.when(starts_group).then(pl.lit(foreign_keys.NON_NULL_KEY)).alias(name))
    if table_name in related_tables:
        own_keys = {foreign_keys.ROW_KEY: cohort.schema.get_row_key(table_name), foreign_keys.VISIT: table.visit}
        keys += [(pl.col(key) if key else pl.lit(None, pl.String)).alias(alias) for alias, key in own_keys.items()]
    casts = (
        pl.col(table.get_columns_of_type(*NUMERIC_TYPES)).cast(pl.Float64),
        pl.col(table.get_columns_of_type("boolean")).cast(pl.String),
    )
    rows = cohort.parse_table(table_name).select(PATIENT, *text_columns, *modeled, *keys).with_columns(casts)
    return time_axis.convert_dates_to_seconds(rows.collect())


def add_times(shard: PreparedShard, parameters: Preprocessing) -> PreparedShard:
    """Encode formulas and orders, and put each row on the time axis. Rows after the end of follow-up are removed."""
    schema, axis = parameters.schema, parameters.time_axis
    patients = time_axis.add_origin_and_end(schema, axis, shard.patients, shard.events)

    def encode_rows(name: str, rows: pl.DataFrame) -> pl.DataFrame:
        constraints = parameters.constraints.get(name, TableConstraints())
        data = parameters.wrap_rows(name, time_axis.join_origin_and_end(rows, patients))
        return drop_context(data.encode(constraints.list_steps()))

    shard = PreparedShard(shard.patient_table, patients, shard.events).map_tables(encode_rows)
    events = {name: time_axis.add_times(name, schema, axis, rows, patients) for name, rows in shard.events.items()}
    return PreparedShard(shard.patient_table, shard.patients, events)


def link_visits(shard: PreparedShard, parameters: Preprocessing) -> PreparedShard:
    """Encode the interval relations, and replace visit keys with offsets."""
    constraints = parameters.constraints
    shard = shard.map_tables(lambda name, rows: parameters.wrap_rows(name, rows).encode(constraints[name].intervals))
    events = visits.link_visits(parameters.schema, parameters.time_axis, shard.events)
    return PreparedShard(shard.patient_table, shard.patients, events)


def link_parents(shard: PreparedShard, parameters: Preprocessing) -> PreparedShard:
    """Reduce each foreign key to whether it is null, and give a row without a time its parent's."""
    events = foreign_keys.link_parents(parameters.schema, parameters.time_axis, shard.events)
    return PreparedShard(shard.patient_table, shard.patients, events)


def truncate_records(shard: PreparedShard, parameters: Preprocessing) -> PreparedShard:
    """Keep each patient's earliest rows, up to each table's maximum."""
    events = dict(shard.events)
    for name, rows in events.items():
        max_row_count = parameters.get_max_row_count(name)
        if np.bincount(rows[PATIENT].to_numpy()).max(initial=0) > max_row_count:
            events[name] = rows.filter(pl.int_range(pl.len()).over(PATIENT, order_by=TIME) < max_row_count)
    return PreparedShard(shard.patient_table, shard.patients, events)


def encode_dates(shard: PreparedShard, parameters: Preprocessing) -> PreparedShard:
    """Replace dates with offsets, and bounded columns with their gaps. Rare values are suppressed next."""
    constraints = parameters.constraints

    def encode_rows(name: str, rows: pl.DataFrame) -> pl.DataFrame:
        gaps = {column: GAP_PREFIX + column for column in constraints[name].list_gap_columns()}
        rows = parameters.wrap_rows(name, rows).encode(constraints[name].date_offsets)
        return rows.with_columns(**gaps).drop(gaps.values())

    shard = shard.map_tables(encode_rows)
    events = {name: rows.drop(ORIGIN, END, strict=False) for name, rows in shard.events.items()}
    return PreparedShard(shard.patient_table, shard.patients, events)


def encode_lookups(shard: PreparedShard, parameters: Preprocessing) -> PreparedShard:
    constraints = parameters.constraints
    return shard.map_tables(lambda name, rows: parameters.wrap_rows(name, rows).encode(constraints[name].lookups))
