"""Discovering the constraints on a shard's real values, a family at a time, so that no two set the same column."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from threadpoolctl import threadpool_limits

from ehrsatz.cohort import PATIENT, Schema
from ehrsatz.cohort.column import NUMERIC_TYPES
from ehrsatz.constraints import Formula, Invariant, Lookup, TableRows
from ehrsatz.constraints.aggregates import Aggregate
from ehrsatz.constraints.boundary_events import BoundaryEvent
from ehrsatz.constraints.carries import Carry
from ehrsatz.constraints.context import list_context_columns
from ehrsatz.constraints.conversions import Conversion
from ehrsatz.constraints.coverage import Coverage
from ehrsatz.constraints.decision_tables import DecisionTable
from ehrsatz.constraints.dependencies import Dependencies
from ehrsatz.constraints.equalities import Equality
from ehrsatz.constraints.exclusions import Exclusion
from ehrsatz.constraints.extremes import Extreme
from ehrsatz.constraints.formula_search import search_formulas
from ehrsatz.constraints.formulas import list_formula_targets
from ehrsatz.constraints.groups import GroupConstant, UniqueKey
from ehrsatz.constraints.margins import Margin
from ehrsatz.constraints.orders import Order
from ehrsatz.constraints.panels import PanelFormula
from ehrsatz.constraints.ranges import RangeRule
from ehrsatz.constraints.required_rows import RequiredRows
from ehrsatz.constraints.sequences import StateSequence
from ehrsatz.constraints.time_axis import Frames
from ehrsatz.encoding.preprocessing import PreparedShard, Preprocessing
from ehrsatz.encoding.spec import TableConstraints
from ehrsatz.rules.merging import discover_with_rules
from ehrsatz.statistics.binning import fit_bins


def discover_constraints(shard: PreparedShard, parameters: Preprocessing, min_patients: int) -> Preprocessing:
    """Return `parameters` with the constraints of `shard`, which `select_modeled_columns` returned."""
    tables = {
        name: replace(parameters.wrap_rows(name, rows), min_support=min_patients) for name, rows in shard.tables.items()
    }
    with threadpool_limits(1, "blas"):  # threads slow down the many small regressions
        aggregates = {name: _discover_aggregates(data, shard.tables) for name, data in tables.items()}
        discover = partial(_discover_table, all_aggregates=aggregates)
        constraints = {
            name: discover_with_rules(data, shard.tables, parameters.rules, discover) for name, data in tables.items()
        }
    constraints = _break_cycles(constraints, parameters.schema)
    return replace(parameters, constraints={name: _add_limits(constraints[name], tables[name]) for name in constraints})


def _add_limits(constraints: TableConstraints, data: TableRows) -> TableConstraints:
    """Give each number that is modeled as a gap the range that its own bins would have."""
    relations, gap_columns = list(constraints.relations), constraints.list_gap_columns()
    for index, item in enumerate(relations):
        if (
            isinstance(item, Order)
            and item.column in gap_columns
            and data.get_column(item.column).type in NUMERIC_TYPES
        ):
            bins = fit_bins(data.rows[item.column].to_numpy(), data.rows[PATIENT].to_numpy(), data.min_support)
            limits = (float(bins.lower_bounds[0]), float(bins.upper_bounds[-1])) if bins else None
            relations[index] = item.model_copy(update={"limits": limits})
    return constraints.model_copy(update={"relations": relations})


def _break_cycles(constraints: dict[str, TableConstraints], schema: Schema) -> dict[str, TableConstraints]:
    """Model a column by its value if it depends on an aggregate and a child table reads it, as that never converges."""
    read_columns = {
        list_context_columns(schema, name).get(alias)
        for name, table in constraints.items()
        for step in table.list_steps()
        for alias in step.list_inputs()
    }

    def update_table(name: str, table: TableConstraints) -> TableConstraints:
        dependencies = Dependencies(table.list_steps())
        dependents = {column for item in table.aggregates for column in dependencies.list_dependents(item.column)}
        cyclic = {column for column in dependents if (name, column) in read_columns}
        relations = [
            item.model_copy(update={"encoding": "value"}) if isinstance(item, Order) and item.column in cyclic else item
            for item in table.relations
        ]
        formulas = [item for item in table.formulas if item.column not in cyclic]
        return table.model_copy(update={"relations": relations, "formulas": formulas})

    return {name: update_table(name, table) for name, table in constraints.items()}


def _discover_aggregates(data: TableRows, tables: Frames) -> list[Aggregate]:
    aggregates, unenforced = Aggregate.discover(data, tables) if len(data.rows) else [], set(data.schema.unenforced)
    return [item for item in aggregates if not unenforced or unenforced.isdisjoint(item.find_violations(data, tables))]


def _find_own_summaries(data: TableRows, aggregates: Mapping[str, list[Aggregate]]) -> dict[str, Aggregate]:
    """Return the context columns that summarize this very table, and so cannot bound it."""
    return {
        alias: item
        for alias, (parent_name, name) in list_context_columns(data.schema, data.name).items()
        for item in aggregates.get(parent_name, [])
        if (item.child_table, item.column) == (data.name, name)
    }


def _discover_table(data: TableRows, tables: Frames, all_aggregates: Mapping[str, list[Aggregate]]) -> TableConstraints:
    if data.rows.is_empty():
        return TableConstraints()
    unenforced = set(data.schema.unenforced)

    def select_enforced[Family: Invariant](constraints: Sequence[Family]) -> list[Family]:
        return [item for item in constraints if not unenforced or unenforced.isdisjoint(item.find_violations(data))]

    def add_derived(*names: str) -> TableRows:
        return replace(data, derived_columns=data.derived_columns | set(names))

    aggregates = [item for item in all_aggregates[data.name] if not data.get_column(item.column).drop]
    own_summaries = _find_own_summaries(data, all_aggregates)
    # A class stays a condition of other constraints, which are enforced again once it is known.
    summary_classes = {item.column for item in aggregates if item.is_class(data)}
    data = add_derived(*{item.column for item in aggregates} - summary_classes - set(data.axis_columns))
    formulas = select_enforced(Formula.discover(data))
    data = add_derived(*(formula.column for formula in formulas))
    is_event_table = data.name != data.schema.patients
    carries = select_enforced(Carry.discover(add_derived(*summary_classes))) if is_event_table else []
    carried = {carry.column for carry in carries}

    # Carries and conversions are computed last, so they cannot be operands or bounds.
    dependencies = Dependencies(formulas)
    for alias, summary in own_summaries.items():
        dependencies.add(alias, filter(None, [summary.operand]))
    targets = list_formula_targets(add_derived(*carried))
    formulas += select_enforced(search_formulas(data.with_rows(data.rows.drop(carried)), targets, dependencies))
    data = add_derived(*(formula.column for formula in formulas))
    operands = frozenset(name for formula in formulas for name in formula.list_inputs())
    conversions = select_enforced(Conversion.discover(add_derived(*carried), operands))
    converted = {conversion.column for conversion in conversions}

    unbounding = {*carried, *converted, *own_summaries, *filter(data.is_discrete, data.context_columns)}
    bounded = add_derived(*carried, *converted).with_rows(data.rows.drop(unbounding))
    orders = Order.discover(bounded, {item.column: dependencies.collect(item.list_inputs()) for item in formulas})
    positions = {name: index for index, name in enumerate([*data.axis_columns, *(order.column for order in orders)], 1)}
    dependencies = Dependencies([*formulas, *orders])
    equalities = [
        item
        for item in select_enforced(Equality.discover(bounded, list(positions)))
        if item.source not in dependencies.list_dependents(item.column)
    ]
    relations: list[Order | Equality] = [*orders, *equalities]
    relations.sort(key=lambda relation: positions.get(relation.column, 0))

    lookups = Lookup.discover(data)
    lookup_columns = frozenset(name for lookup in lookups for name in (lookup.column, lookup.key_column))
    ranges = select_enforced(RangeRule.discover(add_derived(*carried, *lookup_columns, *summary_classes)))
    stepped = [rule.column for rule in ranges if rule.value is not None]  # a tail alone does not determine a class
    numeric_carries = (name for name in carried if data.rows[name].dtype.is_numeric())
    data = add_derived(*numeric_carries, *(name for name in set(stepped) if stepped.count(name) > 1))
    offset_columns = frozenset(relation.column for relation in relations)
    constants = GroupConstant.discover(add_derived(*offset_columns, *carried), lookup_columns) if is_event_table else []
    fixed_columns = lookup_columns | carried | summary_classes | {constant.column for constant in constants}
    # Whether an aggregate is present takes part in null patterns.
    summaries = {item.column for item in aggregates} - summary_classes
    with_summaries = replace(data, derived_columns=data.derived_columns - summaries)
    class_roles = fixed_columns | {item.column for item in aggregates if item.sets_nulls}, offset_columns | summaries
    return TableConstraints(
        aggregates=aggregates,
        required_rows=[
            item
            for item in RequiredRows.discover(data, tables)
            if unenforced.isdisjoint(item.find_violations(data, tables))
        ],
        formulas=formulas,
        panels=select_enforced(PanelFormula.discover(add_derived(*converted))),
        extremes=select_enforced(Extreme.discover(bounded)),
        conversions=conversions,
        carries=carries,
        relations=relations,
        margins=select_enforced(Margin.discover(bounded, orders)) if is_event_table else [],
        coverages=[
            item
            for item in Coverage.discover(data, tables)
            if unenforced.isdisjoint(item.find_violations(data, tables))
        ],
        ranges=ranges,
        decision_tables=select_enforced(DecisionTable.discover(with_summaries, *class_roles)),
        exclusions=Exclusion.discover(with_summaries, *class_roles),
        group_constants=select_enforced(constants),
        sequences=[item for item in StateSequence.discover(data) if item.column not in data.derived_columns]
        if is_event_table
        else [],
        boundary_events=select_enforced(BoundaryEvent.discover(data)) if is_event_table else [],
        unique_keys=select_enforced(UniqueKey.discover(data)) if is_event_table else [],
    )
