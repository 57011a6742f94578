"""The forms of statement that relate several rows, each with the constraints that it can mean."""

from contextlib import suppress

from ehrsatz.cohort.column import CATEGORICAL_TYPES, DATE_TYPES, NUMERIC_TYPES
from ehrsatz.conditions.syntax import ConditionError
from ehrsatz.conditions.templates import Captures, Tokens, match_template, split_tokens
from ehrsatz.constraints import IntervalRelation
from ehrsatz.constraints.aggregates import Aggregate, Threshold
from ehrsatz.constraints.boundary_events import MARGIN_DAYS, BoundaryEvent
from ehrsatz.constraints.carries import Carry
from ehrsatz.constraints.context import list_parent_links
from ehrsatz.constraints.coverage import Coverage
from ehrsatz.constraints.era_discovery import can_be_era_table, fit_era_table
from ehrsatz.constraints.eras import EraTable
from ehrsatz.constraints.groups import GroupConstant, UniqueKey, follows_event_type
from ehrsatz.constraints.intervals import get_time_unit
from ehrsatz.constraints.orders import are_comparable
from ehrsatz.constraints.required_rows import RequiredRows
from ehrsatz.constraints.sequences import StateSequence, sort_event_types
from ehrsatz.constraints.states import list_states
from ehrsatz.constraints.terms import list_class_columns
from ehrsatz.constraints.time_axis import DAY
from ehrsatz.rules.forms import StatementForm, read_number
from ehrsatz.rules.scope import Scope


def _build_aggregate(scope: Scope, match: Captures) -> list[Aggregate]:
    name = scope.resolve_column(match["column"], "category", "code", "boolean", *NUMERIC_TYPES, *DATE_TYPES)
    function, column_type = match["function"][0].lower(), scope.get_column(name).type
    operand_types = _list_operand_types(function, "decimal" if "limit" in match else column_type)
    for child_name in scope.schema.event_tables if operand_types else []:
        if scope.name in list_parent_links(scope.schema, child_name):
            child = Scope(scope.reader, child_name)
            try:
                operand = None if function == "count" else child.resolve_column(match["operand"], *operand_types)
            except ConditionError:
                continue
            if operand or scope.resolve_table(match["operand"]) == child_name:
                fields = {"column": name, "function": function, "child_table": child_name, "operand": operand}
                aggregate = Aggregate.model_validate(
                    fields | {"condition": child.resolve_condition(match["condition"])}
                )
                if "limit" in match:
                    return [aggregate.model_copy(update={"threshold": _build_threshold(scope, match, name)})]
                may_set_nulls = scope.data.rows[name].has_nulls() and name not in scope.data.axis_columns
                return [*[aggregate.model_copy(update={"sets_nulls": True})] * may_set_nulls, aggregate]
    cause = f"{match['operand'][0][:80]} is not in a table whose rows belong to {scope.name}, or has another type"
    raise ConditionError(cause, "Write it like `visits.total = sum(charges.amount)`")


def _list_operand_types(function: str, result_type: str) -> tuple[str, ...]:
    """Return the types of column whose summary by `function` can have `result_type`."""
    text_types = "category", "code", "boolean"
    if result_type in DATE_TYPES:
        return DATE_TYPES * (function in ("min", "max"))
    if result_type in text_types:
        return text_types * (function in ("first", "last"))
    return (*text_types, *NUMERIC_TYPES) if function == "n_unique" else NUMERIC_TYPES


def _build_threshold(scope: Scope, match: Captures, name: str) -> Threshold:
    above, cells = scope.resolve_state([*match["column"], "=", *match["value"]]).value, scope.data.rows[name]
    labels = [label for label in cells.drop_nulls().unique() if scope.data.has_support(cells == label)]
    if len(labels) != 2 or above is None or above not in labels:
        cause = f"{name} needs exactly two values that {scope.data.min_support} patients have, and has {len(labels)}"
        raise ConditionError(cause, "Check the value, or write the rule with `if`")
    return Threshold(limit=read_number(match, "limit", 0), below=labels[1 - labels.index(above)], above=above)


def _build_coverage(scope: Scope, match: Captures) -> list[Coverage]:
    scope.require_time(match["start"])
    if scope.resolve_column(match["end"]) == scope.table.end:
        for name in scope.reader.time_axis.tables:
            with suppress(ConditionError):
                Scope(scope.reader, name).require_time(match["time"])
                return [Coverage(covered_table=name)] * (name != scope.name)
    return []


def _build_required_rows(scope: Scope, match: Captures) -> list[RequiredRows]:
    child, key = scope.resolve_table(match["table"]), scope.resolve_group(match["group"])
    is_child = child != scope.name == scope.schema.visits and scope.schema.tables[child].visit
    return [RequiredRows(table=child)] if is_child and key else []


def _build_era_table(scope: Scope, match: Captures) -> list[EraTable]:
    name, source = scope.resolve_table(match["table"]), scope.resolve_table(match["source"])
    if name != scope.name or name == source or not can_be_era_table(scope.schema, name):
        return []
    tables, max_gap = {key: scope.reader.read_table(key) for key in (name, source)}, int(read_number(match, "gap", 0))
    return list(filter(None, [fit_era_table(scope.schema, tables, name, source, scope.reader.min_patients, max_gap)]))


def _build_unique_key(scope: Scope, match: Captures) -> list[UniqueKey]:
    parts = split_tokens(match["subject"], ",")
    condition = scope.resolve_state(parts.pop()) if len(parts[-1]) != 1 else None
    if scope.name == scope.schema.patients or any(len(part) != 1 for part in parts):
        return []
    return [UniqueKey(columns=list(dict.fromkeys(map(scope.resolve_column, parts))), condition=condition)]


def _build_group_constant(scope: Scope, match: Captures) -> list[GroupConstant]:
    name, group = scope.resolve_column(match["column"]), scope.resolve_group(match["group"])
    constant = GroupConstant(column=name, scope=group, copies_row=follows_event_type(scope.data, name))
    return [constant] * (name != group)


def _build_interval(scope: Scope, match: Captures) -> list[IntervalRelation]:
    scope.require_time(match["start"])
    comparison, group = match["comparison"][0], scope.resolve_column(match["scope"]) if match["scope"] else None
    has_gap = comparison == ">" or bool(match["step"])
    relation = IntervalRelation(
        default="at" if comparison == "=" else "before",
        comparison="=" if comparison == "=" else ">=",
        min_gap=get_time_unit(scope.data) * has_gap,
        scope=group,
    )
    unit = {"day": DAY, "minute": 60}[match["unit"][0].lower()] if match["unit"] else 1
    has_valid_gap = unit == relation.min_gap if match["step"] else bool(relation.min_gap) == has_gap
    return [relation] * (scope.resolve_column(match["end"]) == scope.table.end and has_valid_gap)


def _build_open_end(scope: Scope, match: Captures) -> list[IntervalRelation]:
    """The statement does not say within which class a row is the last, so the real rows choose."""
    scope.require_time()
    if scope.resolve_column(match["end"]) != scope.table.end:
        return []
    groups = dict.fromkeys([None, scope.table.kind, *list_class_columns(scope.data)])
    is_exact = match["extent"][0].lower() == "exactly"
    return [
        IntervalRelation(
            default="before", comparison=">=", scope=group, has_open_end=is_exact, is_closed_before_last=not is_exact
        )
        for group in groups
    ]


def _build_carry(scope: Scope, match: Captures) -> list[Carry]:
    name, source = scope.resolve_column(match["column"]), scope.resolve_column(match["source"])
    group, divisor = scope.resolve_group(match["group"]), None
    scope.require_time()
    if match["minuend"]:
        scope.resolve_column(match["column"], *NUMERIC_TYPES)
        divisor, is_valid = DAY, scope.resolve_column(match["minuend"], *DATE_TYPES) == source
    else:
        is_valid = scope.is_text(name) == scope.is_text(source) and are_comparable(scope.data, name, source)
    return [
        Carry(column=name, source=source, divisor=divisor, is_null_at_start=is_null, scope=group)
        for is_null in (True, False)
        if is_valid and name != source
    ]


def _build_boundary_event(scope: Scope, match: Captures) -> list[BoundaryEvent]:
    """The statement gives either the row's position or that it is required. The real rows choose the position."""
    scope.require_time(match.get("time", ()), match.get("table", ()))
    name = scope.resolve_column(match["column"], *CATEGORICAL_TYPES)
    event_type, is_required = scope.resolve_text(match["value"][0], name), "end" not in match
    if is_required:
        positions = [(False, 0), *((True, days) for days in MARGIN_DAYS)]
    else:
        positions = [(match["end"][0].lower() == "last", int(read_number(match, "days", 0)))]
    return [
        BoundaryEvent(event_type=event_type, is_last=is_last, margin_days=days, is_required=is_required)
        for is_last, days in positions
        if name == scope.table.kind and (not days or scope.reader.time_axis.is_calendar)
    ]


def _create_sequence(scope: Scope, match: Captures, values: Tokens) -> tuple[StateSequence, list[int]]:
    """Return a sequence that forbids nothing, and the state of each of `values`."""
    name = scope.resolve_column(match["column"], *CATEGORICAL_TYPES)
    group = scope.resolve_group(match["group"])
    scope.require_time()
    texts = [scope.resolve_text(value, name) for value in values]
    frequent = [str(state.value) for state in list_states(scope.data, name) if state.value is not None]
    event_types = list(dict.fromkeys([*sort_event_types(scope.data, name, [*frequent, *texts]), *texts]))
    sequence = StateSequence(column=name, scope=group, event_types=event_types, forbidden=[])
    return sequence, list(map(event_types.index, texts))


def _build_outermost_states(scope: Scope, match: Captures) -> list[StateSequence]:
    values = split_tokens(match["values"], ",")
    if any(len(value) != 1 for value in values):
        return []
    sequence, allowed = _create_sequence(scope, match, [value[0] for value in values])
    boundary, is_first = len(sequence.event_types) + 1, match["end"][0].lower() == "first"
    pairs = [(boundary, state) if is_first else (state, boundary) for state in range(boundary) if state not in allowed]
    return [sequence.model_copy(update={"forbidden": pairs})]


def _build_transition(scope: Scope, match: Captures) -> list[StateSequence]:
    tests = match["source"], match["target"]
    is_named = [bool(match_template("= {value}", test)) for test in tests]
    if not all(flag or match_template("is infrequent", test) for flag, test in zip(is_named, tests, strict=True)):
        return []
    sequence, states = _create_sequence(scope, match, [test[1] for test in tests if test[0] == "="])
    pair = tuple(states.pop(0) if flag else len(sequence.event_types) for flag in is_named)
    is_valid = scope.resolve_column(match["next"]) == sequence.column
    return [sequence.model_copy(update={"forbidden": [pair]})] * is_valid


_EACH = "[ in each {group} ]"
_SUMMARY = "{function:count|sum|min|max|mean|first|last|n_unique} ( {operand} [ where {condition...} ] )"
ROW_FORMS = [
    StatementForm("{column} = " + _SUMMARY, "aggregates", _build_aggregate),
    StatementForm("{column} = {value} exactly if " + _SUMMARY + " >= {limit#}", "aggregates", _build_aggregate),
    StatementForm("{time} is within some {start} to {end}", "coverages", _build_coverage),
    StatementForm("count ( {table} ) >= 1 in each {group}", "required_rows", _build_required_rows),
    StatementForm(r"{table} = eras ( {source} , {gap:\d{1,6}} [ {unit:days?} ] )", "era_table", _build_era_table),
    StatementForm("once ( {subject...} )", "unique_keys", _build_unique_key),
    StatementForm("{column} is constant in each {group}", "group_constants", _build_group_constant),
    StatementForm(
        "{start} {comparison:=|>=|>} previous ( {end} [ by {scope} ] ) [ + {step:1} [ {unit:day|minute} ] ]",
        "intervals",
        _build_interval,
    ),
    StatementForm(
        "{end} is missing {extent:exactly|only} in the last row", "intervals", _build_open_end, statement_index=1
    ),
    StatementForm("{column} = [ {minuend} - ] previous ( {source} ) " + _EACH, "carries", _build_carry),
    StatementForm("exactly once ( {column} = {value} )", "boundary_events", _build_boundary_event, statement_index=1),
    StatementForm(
        "if {column} = {value} then {time} = {end:first|last} ( {table} )", "boundary_events", _build_boundary_event
    ),
    StatementForm(
        r"if {column} = {value} then {end:last} ( {table} ) - {time} <= {days:\d{1,6}} days",
        "boundary_events",
        _build_boundary_event,
    ),
    StatementForm("{end:first|last} ( {column} ) in ( {values...} ) " + _EACH, "sequences", _build_outermost_states),
    StatementForm(
        "never previous ( {column} ) {source...} and {next} {target...} " + _EACH, "sequences", _build_transition
    ),
]
