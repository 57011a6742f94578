"""The last resort for a row whose constraints contradict one another, as when a patient dies in two admissions."""

from collections.abc import Mapping

import polars as pl

from ehrsatz.cohort import PATIENT
from ehrsatz.constraints import Invariant, TableRows
from ehrsatz.constraints.context import attach_context
from ehrsatz.constraints.equalities import Equality
from ehrsatz.constraints.margins import Margin
from ehrsatz.constraints.required_rows import RequiredRows
from ehrsatz.constraints.states import State
from ehrsatz.constraints.time_axis import TIME, Frames
from ehrsatz.encoding.key_resolution import number_rows
from ehrsatz.encoding.spec import Encoding, TableConstraints

_CLASS_PASS_COUNT = 4  # a corrected value is carried to the next row, and may need a correction there
ENCODED_ROW = "__encoded_row"  # identifies a row both before and after its values are computed


def resolve_conflicts(
    name: str, rows: pl.DataFrame, values: Frames, encoding: Encoding, earlier_row_counts: Mapping[str, int]
) -> pl.DataFrame:
    """Return a table's encoded `rows` without the violations in its final `values`, or `rows` itself if it has none.

    A violating row is removed. If other rows may refer to it, it loses the condition of the constraint instead.
    """
    schema, constraints = encoding.normalized_schema, encoding.constraints[name]
    keys = (table.columns[key] for table in schema.tables.values() for key in table.foreign_keys)
    is_parent = name in (schema.patients, schema.visits) or any(name in key.referenced_tables for key in keys)
    invariants: list[Invariant] = [
        *constraints.relations,
        *constraints.margins,
        *constraints.intervals,
        *constraints.unique_keys,
    ]
    if is_parent:
        invariants = [item for item in invariants if name != schema.patients and _get_condition(item)]
    if not invariants:
        return rows
    data = TableRows(name, attach_context(schema, name, values[name], values), schema, encoding.time_axis)
    masks = [mask for invariant in invariants for mask in invariant.find_violations(data).values()]
    conflicts = data.rows.filter(pl.any_horizontal(False, *map(pl.lit, masks)))[ENCODED_ROW]
    if conflicts.is_empty():
        return rows
    data, is_conflict = data.with_rows(rows), pl.col(ENCODED_ROW).is_in(conflicts.implode())
    if is_parent:
        return _negate_conditions(data, is_conflict, list(filter(None, map(_get_condition, invariants))), constraints)
    carries = [carry for carry in constraints.carries if rows[carry.column].dtype == pl.String]
    class_constraints = [*carries, *constraints.list_class_constraints()] * _CLASS_PASS_COUNT
    rows = data.with_rows(rows.filter(~is_conflict)).enforce([*constraints.sequences, *class_constraints, *carries])
    if schema.visits and RequiredRows(table=name) in encoding.constraints[schema.visits].required_rows:
        visit_keys = [PATIENT, data.table.visit or ""]  # an emptied visit would break a constraint too
        rows = pl.concat([rows, data.rows.join(rows, visit_keys, "anti", nulls_equal=True)]).sort(
            PATIENT, TIME, maintain_order=True
        )
    row_key = schema.get_row_key(name)
    return rows.with_columns(number_rows(schema, name, earlier_row_counts).alias(row_key)) if row_key else rows


def _get_condition(invariant: Invariant) -> State | None:
    condition = invariant.condition if isinstance(invariant, Equality | Margin) else None
    return condition if condition and condition.column != getattr(invariant, "column", None) else None


def _negate_conditions(
    data: TableRows, is_conflict: pl.Expr, conditions: list[State], constraints: TableConstraints
) -> pl.DataFrame:
    """Copy the columns of each condition, and those that exclusions tie to them, from a nearby row without it."""
    pairs = [{state.column for state in pair} for exclusion in constraints.exclusions for pair in exclusion.pairs]
    index = pl.int_range(pl.len())
    for condition in conditions:
        names = {condition.column}.union(*(pair for pair in pairs if condition.column in pair))
        donor = pl.when(~condition.evaluate(data) & ~is_conflict).then(index).forward_fill().backward_fill()
        donors = data.evaluate(pl.when(is_conflict & condition.evaluate(data)).then(donor).fill_null(index))
        data = data.copy_values(donors.to_numpy(), sorted(names & set(data.table.columns) - set(data.axis_columns)))
    return data.enforce([*constraints.exclusions, *constraints.lookups])
