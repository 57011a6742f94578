"""The parameters that turn arrays back into tables. They are saved with a model, so they hold nothing rare."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated

import polars as pl
from pydantic import BaseModel, Discriminator

from ehrsatz.arrays import Bins, RecordSpec
from ehrsatz.arrays.calendar import CalendarProfile
from ehrsatz.cohort import PATIENT, Schema, Table
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.constraints import Copy, DateOffset, FormOrder, Formula, IntervalRelation, Invariant, Lookup, TimeAxis
from ehrsatz.constraints.aggregates import Aggregate
from ehrsatz.constraints.base import TableRows, Violations
from ehrsatz.constraints.boundary_events import BoundaryEvent
from ehrsatz.constraints.carries import Carry
from ehrsatz.constraints.conversions import Conversion
from ehrsatz.constraints.coverage import Coverage
from ehrsatz.constraints.decision_tables import DecisionTable
from ehrsatz.constraints.dependencies import sort_steps
from ehrsatz.constraints.equalities import Equality
from ehrsatz.constraints.eras import EraTable
from ehrsatz.constraints.exclusions import Exclusion
from ehrsatz.constraints.extremes import Extreme
from ehrsatz.constraints.foreign_keys import ForeignKey
from ehrsatz.constraints.groups import GroupConstant, UniqueKey
from ehrsatz.constraints.margins import Margin
from ehrsatz.constraints.orders import Order
from ehrsatz.constraints.panels import PanelFormula
from ehrsatz.constraints.ranges import RangeRule
from ehrsatz.constraints.required_rows import RequiredRows
from ehrsatz.constraints.sequences import StateSequence
from ehrsatz.constraints.time_axis import Frames

EVENT_TYPE = "__kind"  # a temporary column with each row's index into `Encoding.event_types`


class Field(BaseModel, frozen=True, extra="forbid"):
    """The values of one column, for the patient table or for some event types."""

    column: str
    feature: int | None  # None if the value is constant, so that a model need not sample it
    bins: Bins | None = None
    choices: list[str] = []


class EventTypeSpec(BaseModel, frozen=True, extra="forbid"):
    table: str
    value: str | None  # of the table's event type column, unless the first field chooses within a family of values
    fields: list[int]


class Ranks(BaseModel, frozen=True, extra="forbid"):
    scope: list[str]  # the columns, beside the patient, within which the count restarts
    first: int


class TableConstraints(BaseModel, frozen=True, extra="forbid"):
    formulas: list[Formula] = []
    panels: list[PanelFormula] = []
    extremes: list[Extreme] = []
    conversions: list[Conversion] = []
    form_orders: list[FormOrder] = []
    intervals: list[IntervalRelation] = []
    date_offsets: list[DateOffset] = []
    lookups: list[Lookup] = []
    foreign_keys: dict[str, ForeignKey] = {}  # by column
    relations: list[Annotated[Order | Equality, Discriminator("family")]] = []  # each after those that set its inputs
    margins: list[Margin] = []
    exclusions: list[Exclusion] = []
    decision_tables: list[DecisionTable] = []
    ranges: list[RangeRule] = []
    carries: list[Carry] = []
    sequences: list[StateSequence] = []
    boundary_events: list[BoundaryEvent] = []
    unique_keys: list[UniqueKey] = []
    group_constants: list[GroupConstant] = []
    aggregates: list[Aggregate] = []
    coverages: list[Coverage] = []
    required_rows: list[RequiredRows] = []
    calendars: dict[str, CalendarProfile] = {}  # by date column

    def list_invariants(self) -> list[Invariant]:
        families = (self.relations, self.formulas, self.lookups, self.ranges, self.exclusions, self.group_constants)
        return [
            *chain(*families, self.margins, self.unique_keys, self.intervals, self.sequences, self.carries),
            *self.boundary_events,
            *self.conversions,
            *self.extremes,
            *self.panels,
            *self.decision_tables,
        ]

    def list_class_constraints(self) -> list[Invariant]:
        """Return the constraints between the classes of one row, in the order of their enforcement."""
        lookups = self.lookups * bool(self.exclusions or self.decision_tables)
        return [*self.decision_tables, *self.exclusions, *self.decision_tables * bool(self.exclusions), *lookups]

    def list_steps(self) -> list[Order | Equality | Formula]:
        """Return the relations and the formulas, each after those that set its inputs."""
        steps: list[Order | Equality | Formula] = [*self.relations, *self.formulas]
        return sort_steps(steps)

    def list_child_tables(self) -> list[str]:
        """Return the other tables whose rows the constraints read."""
        names = [*(item.child_table for item in self.aggregates), *(item.table for item in self.required_rows)]
        return [*names, *(item.covered_table for item in self.coverages)]

    def iterate_violations(self, data: TableRows, tables: Frames) -> Iterator[tuple[str, pl.Series, pl.Series]]:
        """Yield each statement, its mask of `Violations`, and the `PATIENT` of each element of that mask."""
        results = [item.find_violations(data, tables) for item in self.aggregates]
        results += [item.find_violations(data, tables) for item in self.required_rows]
        for violations in (*results, *(item.find_violations(data) for item in self.list_invariants())):
            yield from ((*item, data.rows[PATIENT]) for item in violations.items())
        for coverage in self.coverages:
            patients = tables[coverage.covered_table][PATIENT]
            yield from ((*item, patients) for item in coverage.find_violations(data, tables).items())

    def find_violations(self, data: TableRows, tables: Frames) -> Violations:
        return {statement: mask for statement, mask, _ in self.iterate_violations(data, tables)}

    def list_gap_columns(self) -> list[str]:
        """Return the columns that are modeled relative to their bounds."""
        return [item.column for item in self.relations if isinstance(item, Order) and item.encoding != "value"]

    def list_offset_dates(self, table: Table) -> list[str]:
        """Return the date columns that are modeled relative to another time, in the order of decoding."""
        names = [*(offset.column for offset in self.date_offsets), *self.list_gap_columns()]
        return [name for name in names if table.columns[name].type in DATE_TYPES]


class CompiledRule(BaseModel, frozen=True, extra="forbid"):
    """A rule of the schema, as the one constraint that it states."""

    table: str
    statement: str  # as the constraint prints it
    constraints: TableConstraints = TableConstraints()
    era_table: EraTable | None = None


class Encoding(BaseModel, frozen=True, extra="forbid"):
    normalized_schema: Schema
    time_axis: TimeAxis
    constraints: dict[str, TableConstraints]  # by modeled table
    layout: RecordSpec
    fields: list[Field]
    static_fields: list[int]
    event_types: list[EventTypeSpec]
    row_count_bins: dict[str, Bins]  # rows per patient, by modeled event table
    ranks: dict[str, Ranks]
    tables_requiring_visit: list[str]
    era_tables: list[EraTable] = []
    rules: dict[str, CompiledRule] = {}  # by their text in the schema

    def list_copies(self) -> list[Copy]:
        sources = (feature.source_feature for feature in self.layout.features)
        return [Copy(feature=index, source=source) for index, source in enumerate(sources) if source is not None]

    def keeps_time_of_day(self, table_name: str) -> bool:
        """Return whether rows that have to move do so by whole days: their hour matters more than their exact order."""
        table, constraints = self.normalized_schema.tables[table_name], self.constraints[table_name]
        is_ordered = table.end or constraints.sequences or constraints.carries or constraints.boundary_events
        return (
            table_name in self.time_axis.tables and table.columns[table.time or ""].has_time_of_day and not is_ordered
        )

    def get_subcode_field(self, event_type: EventTypeSpec) -> Field | None:
        """Return the field that chooses a value within the event type's family, if it has one."""
        first_field = self.fields[event_type.fields[0]] if event_type.fields else None
        type_column = self.normalized_schema.tables[event_type.table].kind
        return first_field if first_field and first_field.column == type_column else None

    def collect_choices(self, table_name: str, column_name: str) -> set[str]:
        """Return every text that a column can have in sampled data."""
        event_types = [event_type for event_type in self.event_types if event_type.table == table_name]
        indices = {index for event_type in event_types for index in event_type.fields}
        indices.update(self.static_fields if table_name == self.normalized_schema.patients else ())
        fields = (self.fields[index] for index in indices)
        choices: set[str | None] = {text for field in fields if field.column == column_name for text in field.choices}
        if event_types and column_name == self.normalized_schema.tables[table_name].kind:
            choices.update(event_type.value for event_type in event_types)
        for lookup in self.constraints.get(table_name, TableConstraints()).lookups:
            choices.update(lookup.values.values() if lookup.column == column_name else ())
        for item in (item for item in self.era_tables if item.table == table_name):
            values = (era.get(column_name) for eras in item.codes.values() for era in eras)
            choices.update(value for value in values if isinstance(value, str))
            if item.copies_codes and column_name in item.value_columns:
                choices |= self.collect_choices(item.source, self.normalized_schema.tables[item.source].kind or "")
        return set(filter(None, choices))
