"""The second step of decoding: from sampled rows to values that obey every constraint.

Constraints on categories, nulls and which rows exist come first, while numbers and dates are still encoded. Those on
quantities follow, from the patient down, because a row may read its parent's values. Aggregates then go back up.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import polars as pl

from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.column import DATE_TYPES, NON_NUMERIC_SUFFIX, NUMERIC_TYPES
from ehrsatz.constraints import DateOffset, Formula, TableRows
from ehrsatz.constraints.calendar_times import align_durations, align_to_calendar, find_anchors
from ehrsatz.constraints.context import attach_context, list_context_columns
from ehrsatz.constraints.dependencies import sort_steps
from ehrsatz.constraints.equalities import Equality
from ehrsatz.constraints.exclusions import replace_conflicting_rows
from ehrsatz.constraints.groups import UniqueKey
from ehrsatz.constraints.margins import Margin
from ehrsatz.constraints.orders import Order
from ehrsatz.constraints.time_axis import END, ORIGIN, TIME, Frames, list_end_columns, round_values
from ehrsatz.constraints.time_bounds import fit_times
from ehrsatz.encoding.conflicts import ENCODED_ROW, resolve_conflicts
from ehrsatz.encoding.key_resolution import KeyResolver
from ehrsatz.encoding.required_values import fill_required_values
from ehrsatz.encoding.spec import Encoding

_MAX_ROUND_COUNT = 3  # resolving a conflict can change an aggregate, and so the bounds of other rows
_MAX_AGGREGATE_PASS_COUNT = 5
_MAX_PASS_COUNT = 12  # a corrected value can be carried to the next row, and need a correction there


def enforce_constraints(
    tables: Frames, encoding: Encoding, earlier_row_counts: Mapping[str, int]
) -> tuple[Frames, Counter[str]]:
    """Return the tables' final values, with dates as seconds and keys as row numbers, and the removed row counts."""
    enforcer, schema = _Enforcer(encoding), encoding.normalized_schema
    sampled_counts = Counter({name: len(rows) for name, rows in tables.items()})
    tables = {name: enforcer.complete_columns(name, rows) for name, rows in tables.items()}
    if schema.patients in tables:
        tables[schema.patients] = enforcer.enforce_on_encoded(schema.patients, tables[schema.patients])
    encoded = KeyResolver(tables, encoding, earlier_row_counts, enforcer.enforce_on_encoded).tables
    sampled_counts |= Counter({name: len(rows) for name, rows in encoded.items()})
    encoded = {
        name: encoded[name].with_row_index(ENCODED_ROW)
        for name in (schema.patients, *schema.sort_by_references())
        if name in encoded
    }
    values = enforcer.compute_tables(encoded)
    for _ in range(_MAX_ROUND_COUNT):
        resolved = {
            name: resolve_conflicts(name, rows, values, encoding, earlier_row_counts) for name, rows in encoded.items()
        }
        if all(resolved[name] is encoded[name] for name in encoded):
            break
        encoded, values = resolved, enforcer.compute_tables(resolved)
    return values, sampled_counts - Counter({name: len(rows) for name, rows in values.items()})


class _Enforcer:
    def __init__(self, encoding: Encoding) -> None:
        self._encoding, self._schema, self._axis = encoding, encoding.normalized_schema, encoding.time_axis

    def wrap_rows(self, name: str, rows: pl.DataFrame) -> TableRows:
        return TableRows(name, rows, self._schema, self._axis, self._encoding.layout.calendar_end)

    def complete_columns(self, name: str, rows: pl.DataFrame) -> pl.DataFrame:
        """Return sampled rows with every column, each null where the output's will be."""
        table = self._schema.tables[name]
        rows = self.wrap_rows(name, rows).enforce(self._encoding.constraints[name].form_orders)
        text_columns = [key + NON_NUMERIC_SUFFIX for key, column in table.columns.items() if column.mixed]
        text_columns += table.get_columns_of_type("category", "code", "boolean")
        absent = [key for key in dict.fromkeys([*table.columns, END, *text_columns]) if key not in rows.columns]
        rows = rows.with_columns(
            pl.lit(None, pl.String if key in text_columns else pl.Float64).alias(key) for key in absent
        )
        if name == self._schema.patients:
            end_columns = list_end_columns(self._schema, self._axis)
            rows = rows.with_columns(pl.when(pl.col(END).is_not_null()).then(key) for key in end_columns)
        return self.wrap_rows(name, rows).enforce(self._encoding.constraints[name].lookups)

    def enforce_on_encoded(self, name: str, rows: pl.DataFrame, unresolved_keys: Sequence[str] = ()) -> pl.DataFrame:
        """Enforce the constraints that need no decoded quantity. No row of a parent table is removed after this."""
        constraints, table = self._encoding.constraints[name], self._schema.tables[name]
        computed_columns = [formula.column for formula in constraints.formulas if not formula.is_partial]
        rows = fill_required_values(self.wrap_rows(name, rows), computed_columns)
        if name in self._axis.tables:
            rows = rows.with_columns(pl.col(TIME).alias(table.time or ""))
            if table.end in constraints.calendars and table.end:  # before any row is fitted between start and end
                rows = rows.with_columns(align_durations(self.wrap_rows(name, rows), constraints.calendars[table.end]))
        # A sequence may replace a row's form with one of another stage.
        form_orders = constraints.form_orders if constraints.sequences else []
        rows = self.wrap_rows(name, rows).enforce(constraints.group_constants)
        keys = [key for key in self._list_unique_keys(name) if set(key.columns).isdisjoint(unresolved_keys)]
        rows = self.wrap_rows(name, self._remove_repeats(name, rows, keys)).enforce(
            [*constraints.boundary_events, *constraints.sequences, *form_orders, *constraints.intervals]
        )
        carries = [carry for carry in constraints.carries if rows[carry.column].dtype == pl.String]
        for _ in range(_MAX_PASS_COUNT if carries or constraints.decision_tables else 1):
            previous, rows = rows, self.wrap_rows(name, rows).enforce([*carries, *constraints.list_class_constraints()])
            if rows is previous or rows.equals(previous):
                break
        rows = replace_conflicting_rows(self.wrap_rows(name, rows), constraints.exclusions).rows
        constants = [constant for constant in constraints.group_constants if not constant.copies_row]
        return self.wrap_rows(name, rows).enforce([*carries, *constants])

    def _list_unique_keys(self, name: str) -> list[UniqueKey]:
        return [*UniqueKey.list_declared(self._schema.tables[name]), *self._encoding.constraints[name].unique_keys]

    def _remove_repeats(self, name: str, rows: pl.DataFrame, keys: list[UniqueKey]) -> pl.DataFrame:
        """Enforce `keys` on encoded rows, with times in the precision of the output, in which two may be equal."""
        if not keys or name not in self._axis.tables:
            return self.wrap_rows(name, rows).enforce(keys)
        table = self._schema.tables[name]
        time, column_name = pl.col(TIME) + (pl.col(ORIGIN) if self._axis.is_calendar else 0), table.time or ""
        data = self.wrap_rows(name, rows).with_columns(
            round_values(time, table.columns[column_name]).alias(column_name)
        )
        return data.enforce(keys).with_columns(pl.col(TIME).alias(column_name))

    def compute_tables(self, encoded: Frames) -> Frames:
        """Return the final values of tables that are ordered from the patient down."""
        constraints, values = self._encoding.constraints, dict[str, pl.DataFrame]()
        aggregates: dict[str, list[pl.Series]] = {name: [] for name in encoded}
        # An aggregate may be the context of other tables, which then have to be computed again.
        aggregated = {(name, item.column) for name in encoded for item in constraints[name].aggregates}
        is_context = any(aggregated & set(list_context_columns(self._schema, name).values()) for name in encoded)
        for _ in range(_MAX_AGGREGATE_PASS_COUNT if is_context else 1):
            previous = [cells for columns in aggregates.values() for cells in columns]
            for name, rows in encoded.items():
                values[name] = self.compute_values(name, rows, values, aggregates[name])
            for name in (name for name in reversed(encoded) if constraints[name].aggregates):
                data = self.wrap_rows(name, values[name])
                aggregates[name] = [item.evaluate(data, values) for item in constraints[name].aggregates]
                values[name] = self.compute_values(name, encoded[name], values, aggregates[name])
            current = (cells for columns in aggregates.values() for cells in columns)
            if previous and all(map(pl.Series.equals, previous, current, strict=True)):
                break
        for name in (name for name in encoded if constraints[name].coverages):
            data = self.wrap_rows(name, values[name])
            for coverage in constraints[name].coverages:
                data = coverage.extend_periods(data, values)
            values[name] = data.enforce([*sort_steps(constraints[name].formulas), *constraints[name].ranges])
        return values

    def _decode_columns(
        self, data: TableRows, decoders: Sequence[DateOffset | Order | Equality | Formula]
    ) -> TableRows:
        """Enforce `decoders` in order, and put each date on its calendar before a later column is decoded from it."""
        constraints = self._encoding.constraints[data.name]
        dates = constraints.list_offset_dates(data.table)
        for decoder in decoders:
            data, name = decoder.enforce(data), decoder.column
            is_decoded = isinstance(decoder, DateOffset) or (isinstance(decoder, Order) and decoder.encoding != "value")
            is_end = name == data.table.end and data.name in self._axis.tables
            if is_decoded and name in constraints.calendars and not is_end:
                anchors = find_anchors(data, name, dates[: dates.index(name)])
                data = data.with_columns(align_to_calendar(data.rows[name], anchors, constraints.calendars[name]))
        return data

    def compute_values(
        self, name: str, rows: pl.DataFrame, parents: Frames, aggregates: list[pl.Series]
    ) -> pl.DataFrame:
        """Decode the quantities of `rows`. `aggregates` replace their columns, and `parents` give the context."""
        constraints, table = self._encoding.constraints[name], self._schema.tables[name]
        data = self.wrap_rows(name, attach_context(self._schema, name, rows, parents))
        pairs = zip(constraints.aggregates, aggregates, strict=False)
        if classes := [item.to_encoded(data, cells) for item, cells in pairs if item.is_class(data) or item.sets_nulls]:
            data = data.with_rows(data.with_columns(*classes).enforce(constraints.list_class_constraints()))
        orders = [item for item in constraints.relations if isinstance(item, Order)]
        bounded: list[Order | Margin] = [*orders, *constraints.margins]
        time_bounds = [bound for item in bounded for bound in item.list_time_bounds(data)]
        time_bounds += [bound for item in constraints.intervals for bound in item.list_time_bounds(data, orders)]
        data = fit_times(data, time_bounds, keeps_time_of_day=self._encoding.keeps_time_of_day(name))
        rows = self._decode_columns(data, constraints.date_offsets).rows
        if name in self._axis.tables:
            rows = rows.with_columns(
                (pl.col(TIME) + (pl.col(ORIGIN) if self._axis.is_calendar else 0)).alias(table.time or "")
            )
        gap_columns = constraints.list_gap_columns()
        quantities = [key for key in table.get_columns_of_type(*NUMERIC_TYPES, *DATE_TYPES) if key not in gap_columns]
        computed = (
            *constraints.panels,
            *constraints.extremes,
            *sort_steps(constraints.formulas),
            *constraints.conversions,
        )
        if computed or constraints.relations or constraints.carries or constraints.ranges:
            rows = rows.with_columns(round_values(pl.col(key), table.columns[key]) for key in quantities)
        carries = [carry for carry in constraints.carries if rows[carry.column].dtype != pl.String]
        # Other constraints may move a value past a bound, so the orders are applied again, without their encodings.
        may_pass_bounds = bool(len(orders) < len(constraints.relations) or constraints.calendars or constraints.margins)
        clips = [order.model_copy(update={"encoding": "value", "limits": None}) for order in orders]
        data = self.wrap_rows(name, rows.with_columns(aggregates))
        data = self._decode_columns(data, constraints.list_steps())
        # A margin of one class of rows is enforced last, as it is the narrower.
        margins = sorted(constraints.margins, key=lambda margin: margin.condition is not None)
        data = data.with_rows(data.enforce([*margins, *clips * may_pass_bounds]))
        for interval in constraints.intervals:
            data = interval.clip_ends(data)
        rows = data.enforce([*computed, *carries, *constraints.ranges])
        if self._schema.get_row_key(name) or name == self._schema.patients:
            return rows
        if table.time and name not in self._axis.tables:
            rows = rows.sort(PATIENT, TIME, table.time, maintain_order=True)
        # Fitting times within their bounds can make two equal.
        keys = [key for key in self._list_unique_keys(name) if table.time in key.columns]
        return self.wrap_rows(name, rows).enforce(keys)
