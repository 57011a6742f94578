"""Adding declared constraints to those that discovery found, so that they too hold by construction.

One that cannot be added, because it would set a column that something else determines, is left to rejection sampling.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.constraints import Formula, IntervalRelation, Lookup, TableRows
from ehrsatz.constraints.aggregates import Aggregate
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION
from ehrsatz.constraints.boundary_events import BoundaryEvent
from ehrsatz.constraints.carries import Carry
from ehrsatz.constraints.conversions import Conversion
from ehrsatz.constraints.decision_tables import DecisionTable
from ehrsatz.constraints.dependencies import Dependencies, sort_steps
from ehrsatz.constraints.equalities import Equality
from ehrsatz.constraints.exclusions import Exclusion
from ehrsatz.constraints.extremes import Extreme
from ehrsatz.constraints.groups import GroupConstant, UniqueKey
from ehrsatz.constraints.intervals import has_intervals
from ehrsatz.constraints.orders import Order
from ehrsatz.constraints.ranges import RangeRule
from ehrsatz.constraints.sequences import StateSequence
from ehrsatz.constraints.states import State
from ehrsatz.constraints.time_axis import Frames
from ehrsatz.encoding.spec import CompiledRule, TableConstraints

_COMPUTED_FAMILIES = ("aggregates", "formulas", "conversions", "carries")  # in the order of enforcement
_TIMED_FAMILIES = ("carries", "sequences", "boundary_events", "intervals", "coverages")
_MAX_STATE_COUNT = 100


def discover_with_rules(
    data: TableRows,
    tables: Frames,
    rules: Mapping[str, CompiledRule],
    discover: Callable[[TableRows, Frames], TableConstraints],
) -> TableConstraints:
    """Return what `discover` finds in `data`, with the constraints of those `rules` that are about its table."""
    constraints = discover(data, tables)
    rules = {
        text: rule for text, rule in rules.items() if rule.table == data.name and _is_applicable(rule, data, tables)
    }
    if not rules:
        return constraints

    def list_missing(statements: Collection[str]) -> list[CompiledRule]:
        return [rule for text, rule in rules.items() if text not in statements and rule.statement not in statements]

    missing = list_missing(constraints.find_violations(data, tables))
    if any(_list_exclusive_columns(rule, data) for rule in missing):
        # Discovery may have given these columns another definition, or defined others by them.
        names = {name for rule in rules.values() for name in _list_exclusive_columns(rule, data)}
        ranges = [item for item in constraints.ranges if item.column not in names]
        constraints = discover(_hide_columns(data, names), tables)
        # A declared formula replaces one that solves its equation for another column.
        declared = Dependencies(item for rule in rules.values() for item in rule.constraints.formulas)
        formulas = [item for item in constraints.formulas if item.column not in declared.collect(item.list_inputs())]
        constraints = constraints.model_copy(update={"formulas": formulas})
        constraints = _extend(constraints, "ranges", [item for item in ranges if item not in constraints.ranges])
        missing = list_missing(constraints.find_violations(data, tables))
    for family in dict.fromkeys([*_COMPUTED_FAMILIES, *TableConstraints.model_fields]):
        for item in (item for rule in missing for item in getattr(rule.constraints, family)):
            constraints = _add_constraint(constraints, family, item, data, tables)
    return constraints


def merge_lookups(discovered: Sequence[Lookup], declared: Sequence[Lookup]) -> list[Lookup]:
    """Return both, each after the one that sets its key. Where they conflict, the declared one is kept."""
    lookups: list[Lookup] = []
    for lookup in (*declared, *discovered) if declared else ():
        if all(item.column != lookup.column for item in lookups):
            lookups = _sort_by_inputs([*lookups, lookup]) or lookups
    return lookups or list(discovered)


def merge_intervals(discovered: list[IntervalRelation], declared: list[IntervalRelation]) -> list[IntervalRelation]:
    """Return the table's one relation, as strict as any that has the scope of the last declared one."""
    if not declared:
        return discovered
    parts = [item for item in (*discovered, *declared) if item.scope == declared[-1].scope]
    strictest = max(parts, key=lambda item: (item.comparison == "=", bool(item.comparison), item.min_gap))
    flags = {flag: any(getattr(item, flag) for item in parts) for flag in ("has_open_end", "is_closed_before_last")}
    return [strictest.model_copy(update=flags)]


def _is_applicable(rule: CompiledRule, data: TableRows, tables: Frames) -> bool:
    needs_time = any(getattr(rule.constraints, family) for family in _TIMED_FAMILIES)
    has_children = tables.keys() >= set(rule.constraints.list_child_tables())
    return has_children and not rule.era_table and not (needs_time and data.get_time() is None) and len(data.rows) > 0


def _is_settable(name: str, data: TableRows) -> bool:
    return (
        name in data.table.columns
        and name not in (*data.axis_columns, data.table.kind)
        and data.table.columns[name].is_modeled
    )


def _list_exclusive_columns(rule: CompiledRule, data: TableRows) -> list[str]:
    """Return the columns of `rule` that no other constraint may compute or encode."""
    names = [item.column for family in _COMPUTED_FAMILIES for item in getattr(rule.constraints, family)]
    names += [item.column for item in rule.constraints.group_constants if data.rows[item.column].dtype.is_numeric()]
    return [name for name in names if _is_settable(name, data)]


def _hide_columns(data: TableRows, names: set[str]) -> TableRows:
    schema = data.schema.model_copy(deep=True)
    for name in names:
        schema.tables[data.name].columns[name].drop = True
    return replace(data, schema=schema)


def _extend(constraints: TableConstraints, family: str, items: Sequence[Any]) -> TableConstraints:
    return constraints.model_copy(update={family: [*getattr(constraints, family), *items]})


def _list_inputs(item: Formula | Conversion | Carry | Lookup | DecisionTable) -> list[str]:
    match item:
        case Conversion():
            return [item.operand]
        case Carry():
            return [item.source]
        case Lookup():
            return [item.key_column]
    return item.list_inputs()


def _sort_by_inputs[Item](items: list[Item]) -> list[Item] | None:
    """Return `items`, each after those that set its inputs, or None if they form a cycle."""
    pending, ordered = list[Any](items), list[Item]()
    while pending:
        columns = {item.column for item in pending}
        ready = [item for item in pending if columns.isdisjoint(_list_inputs(item))]
        if not ready:
            return None
        ordered, pending = ordered + ready, [item for item in pending if item not in ready]
    return ordered


def _add_constraint(
    constraints: TableConstraints, family: str, item: Any, data: TableRows, tables: Frames
) -> TableConstraints:
    masks = TableConstraints.model_validate({family: [item]}).find_violations(data, tables).values()
    # A constraint may imply more than its rule says, and must not impose that on rows that do not obey it.
    if any(mask.sum() > (1 - MIN_CONFORMING_FRACTION) * mask.count() for mask in masks):
        if isinstance(item, BoundaryEvent) and item.is_required:
            key = UniqueKey(columns=[], condition=State(data.table.kind or "", item.event_type))
            return _extend(constraints, "unique_keys", [key])
        return constraints
    computed = {other.column for name in _COMPUTED_FAMILIES for other in getattr(constraints, name)}
    if family in _COMPUTED_FAMILIES:
        items = [*getattr(constraints, family), item]
        ordered = items if family == "aggregates" else _sort_by_inputs(items)
        is_free = item.column not in computed or family == "conversions"
        if isinstance(item, Aggregate) and item.column in data.axis_columns:
            is_free &= item.can_set(data, replace(data, name=item.child_table), item.column)
        else:
            is_free &= _is_settable(item.column, data)
        return constraints.model_copy(update={family: ordered}) if is_free and ordered else constraints
    # Constraints on categories and on which rows exist are enforced before these columns have their values.
    encoded = {name for name in computed if data.rows[name].dtype.is_numeric()}
    encoded |= {*constraints.list_gap_columns(), *data.table.get_columns_of_type(*DATE_TYPES)}
    encoded |= {*filter(None, [data.table.rank]), *set(data.table.foreign_keys) - {data.table.parent}}
    match item:
        case Order() | Equality():
            return _add_relation(constraints, item, data)
        case Exclusion():
            return _add_exclusion(constraints, item, data, computed, encoded)
        case StateSequence():
            return constraints.model_copy(update={"sequences": _merge_sequences(constraints.sequences, item)})
        case RangeRule():
            # The rule writes its value into the output, so enough patients must have it.
            has_value = data.has_support(data.evaluate(State(item.column, item.value).evaluate(data)))
            is_releasable = item.value is None or (has_value and data.get_column(item.column).type != "label")
            is_valid = is_releasable and _is_settable(item.column, data)
        case UniqueKey():
            names = {*item.columns, *([item.condition.column] if item.condition else [])}
            is_valid = encoded.isdisjoint(names - {data.table.time})
        case GroupConstant():
            is_valid = _is_settable(item.column, data) and item.column not in encoded
        case DecisionTable():
            ordered = _sort_by_inputs(
                [*(other for other in constraints.decision_tables if other.column != item.column), item]
            )
            is_valid = encoded.isdisjoint({item.column, *item.inputs} - set(item.presence_inputs))
            is_valid &= _is_settable(item.column, data)
            return constraints.model_copy(update={family: ordered}) if is_valid and ordered else constraints
        case Extreme():
            is_valid = _is_settable(item.column, data) and item.column not in computed
        case IntervalRelation():
            is_valid = has_intervals(data)
        case Lookup():
            is_valid = _is_settable(item.column, data)
        case _:
            is_valid = True
    return _extend(constraints, family, [item] * is_valid)


def _add_relation(constraints: TableConstraints, item: Order | Equality, data: TableRows) -> TableConstraints:
    """Add `item`, or for an order the one that sets its other column, unless that would form a cycle."""
    options = [item]
    if isinstance(item, Order) and (bound := item.list_inputs()[0]) in data.table.columns:
        options.append(
            Order(column=bound, lower=[item.column] * bool(item.upper), upper=[item.column] * bool(item.lower))
        )
    computed = {other.column for name in _COMPUTED_FAMILIES for other in getattr(constraints, name)}
    late = {*(other.column for other in constraints.conversions), *(other.column for other in constraints.carries)}
    dependencies = Dependencies(constraints.list_steps())
    for option in options:
        is_axis = isinstance(option, Equality) and option.column in set(data.axis_columns) - {data.table.end}
        is_fixed = is_axis or option.column in (*computed, data.table.rank)
        unavailable = {*late, data.table.rank, *dependencies.list_dependents(option.column)}
        if not is_fixed and unavailable.isdisjoint(option.list_inputs()):
            return constraints.model_copy(update={"relations": sort_steps([*constraints.relations, option])})
    return constraints


def _add_exclusion(
    constraints: TableConstraints, item: Exclusion, data: TableRows, computed: set[str], encoded: set[str]
) -> TableConstraints:
    """Add the pair of `item`. If its second column cannot be set, the first gives way instead."""
    pair, known_pairs = item.pairs[0], [pair for other in constraints.exclusions for pair in other.pairs]
    is_readable = all(state.value is None or state.column not in encoded for state in pair)
    if not is_readable or pair[::-1] in known_pairs:
        return constraints
    for condition, state in (pair, pair[::-1]):
        if _is_settable(state.column, data) and state.column not in computed:
            exclusions = {other.column: other for other in constraints.exclusions}
            pairs = exclusions[state.column].pairs if state.column in exclusions else []
            exclusions[state.column] = Exclusion(column=state.column, pairs=[*pairs, (condition, state)])
            return constraints.model_copy(update={"exclusions": list(exclusions.values())})
    return constraints


def _merge_sequences(sequences: list[StateSequence], declared: StateSequence) -> list[StateSequence]:
    """Return the table's one sequence. A declared one replaces that of another column or scope."""
    parts = [*(item for item in sequences if (item.column, item.scope) == (declared.column, declared.scope)), declared]
    names = list(dict.fromkeys(name for part in parts for name in part.event_types))
    forbidden = set()
    for part in parts:
        others = [index for index, name in enumerate([*names, None]) if name not in part.event_types]
        states = [*([names.index(name)] for name in part.event_types), others, [len(names) + 1]]
        forbidden |= {(i, j) for source, target in part.forbidden for i in states[source] for j in states[target]}
    merged = declared.model_copy(update={"event_types": names, "forbidden": sorted(forbidden)})
    return [merged] if len(names) <= _MAX_STATE_COUNT else sequences
