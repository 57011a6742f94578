"""The forms of statement about the values of one row, each with the constraints that it can mean."""

import polars as pl

from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.conditions.templates import Captures, match_template, split_tokens
from ehrsatz.constraints import Lookup
from ehrsatz.constraints.conversions import Conversion
from ehrsatz.constraints.decision_tables import DecisionTable
from ehrsatz.constraints.equalities import Equality
from ehrsatz.constraints.exclusions import Exclusion
from ehrsatz.constraints.extremes import Extreme
from ehrsatz.constraints.margins import Margin
from ehrsatz.constraints.orders import Order, are_comparable
from ehrsatz.constraints.ranges import RangeRule
from ehrsatz.rules.forms import StatementForm, read_number
from ehrsatz.rules.scope import Scope

_QUANTITY_TYPES = (*NUMERIC_TYPES, *DATE_TYPES)
_CLASS_TYPES = ("category", "code", "boolean", *NUMERIC_TYPES)


def _build_order(scope: Scope, match: Captures) -> list[Order]:
    lower, upper = (scope.resolve_operand(match[key], *_QUANTITY_TYPES) for key in ("lower", "upper"))
    names = [name for name in (upper, lower) if name in scope.table.columns]
    if not names or lower == upper or not are_comparable(scope.data, lower, upper):
        return []
    name = min(names, key=scope.data.axis_columns.__contains__)
    return [Order(column=name, lower=[lower] * (name == upper), upper=[upper] * (name == lower))]


def _build_margin(scope: Scope, match: Captures) -> list[Margin]:
    lower, upper = (scope.resolve_operand(match[key], *DATE_TYPES) for key in ("lower", "upper"))
    fields = {"hours": int(read_number(match, "hours", 0)), "condition": scope.resolve_condition(match["condition"])}
    return [
        Margin.model_validate({"column": name, "reference": reference, "side": side, **fields})
        for name, reference, side in ((lower, upper, "after"), (upper, lower, "before"))
        if name in (scope.table.time, scope.table.end) and reference not in scope.table.columns
        if are_comparable(scope.data, lower, upper)
    ]


def _build_equality(scope: Scope, match: Captures) -> list[Equality]:
    name = scope.resolve_column(match["column"], *_QUANTITY_TYPES)
    source = scope.resolve_operand(match["source"], *_QUANTITY_TYPES)
    equality = Equality(column=name, source=source, condition=scope.resolve_state(match["condition"]))
    return [equality] * (name != source and are_comparable(scope.data, name, source))


def _build_exclusion(scope: Scope, match: Captures) -> list[Exclusion]:
    condition, state = scope.resolve_state(match["condition"]), scope.resolve_state(match["state"])
    exclusion = Exclusion(column=state.column, pairs=[(condition, state._replace(is_negated=not state.is_negated))])
    return [exclusion] * (state.column in scope.table.columns and state.column != condition.column)


def _build_range(scope: Scope, match: Captures) -> list[RangeRule]:
    limits, operands, states = {}, set(), []
    for test in split_tokens(match["condition"], "and"):
        if (limit := match_template("{operand} {operator:>=|<} {limit#}", test)) and limit["operator"][0] not in limits:
            operands.add(scope.resolve_column(limit["operand"], *NUMERIC_TYPES))
            limits[limit["operator"][0]] = read_number(limit, "limit", 0)
        else:
            states.append(scope.resolve_state(test))
    if len(operands) != 1 or len(states) > 1:
        return []
    state, operand = scope.resolve_state(match["state"]), operands.pop()
    rule = RangeRule(
        column=state.column,
        value=state.value,
        operand=operand,
        lower=limits.get(">="),
        upper=limits.get("<"),
        event_type=next(iter(states), None),
    )
    return [rule] * (state.column in scope.table.columns and state.column != operand and not state.is_negated)


def _build_lookup(scope: Scope, match: Captures) -> list[Lookup]:
    """Give each key its most frequent value, if enough patients have that pair."""
    name, key = (scope.resolve_column(match[part], "category", "code", "boolean") for part in ("column", "key"))
    pairs = scope.data.rows.drop_nulls(key).group_by(key=key, value=name).agg(pl.len(), pl.col(PATIENT).n_unique())
    pairs = pairs.sort("key", "len", "value", descending=True).unique("key", keep="first", maintain_order=True)
    values = dict(pairs.filter(pl.col(PATIENT) >= scope.data.min_support).select("key", "value").iter_rows())
    return [Lookup(column=name, key_column=key, values=values)] * (name != key)


def _build_conversion(scope: Scope, match: Captures) -> list[Conversion]:
    name, operand = (scope.resolve_column(match[part], *NUMERIC_TYPES) for part in ("column", "operand"))
    slope, (step, operand_step) = (
        read_number(match, "slope", 1),
        (10.0 ** -scope.get_column(key).decimals for key in (name, operand)),
    )
    conversion = Conversion(
        column=name,
        operand=operand,
        slope=slope,
        intercept=read_number(match, "intercept", 0),
        tolerance=float(f"{step + abs(slope) * operand_step:.2g}"),
        condition=scope.resolve_condition(match["condition"]),
    )
    # Whole numbers with a whole slope are not rounded, so they have to agree exactly, as those of a `Formula` do.
    is_exact = not conversion.condition and step == operand_step == 1 and not (slope % 1 or conversion.intercept % 1)
    return [conversion] * (name != operand and not is_exact)


def _build_extreme(scope: Scope, match: Captures) -> list[Extreme]:
    parts = [match["column"], *split_tokens(match["operands"], ",")]
    if len(parts) < 3 or any(len(part) != 1 for part in parts):
        return []
    name, *operands = (scope.resolve_column(part, *_QUANTITY_TYPES) for part in parts)
    extreme = Extreme.model_validate({"column": name, "function": match["function"][0].lower(), "operands": operands})
    return [extreme] * all(other != name and are_comparable(scope.data, name, other) for other in operands)


def _build_decision_table(scope: Scope, match: Captures) -> list[DecisionTable]:
    name, inputs, presence_inputs = scope.resolve_column(match["column"], *_CLASS_TYPES), [], []
    for part in split_tokens(match["inputs"], ","):
        if not (test := match_template("{column} [ is {presence:present} ]", part)):
            return []
        inputs.append(scope.resolve_column(test["column"], *(() if test["presence"] else _CLASS_TYPES)))
        presence_inputs += inputs[-1:] * bool(test["presence"])
    table = DecisionTable(column=name, inputs=inputs, presence_inputs=presence_inputs, cases=[])
    return [table.with_cases(scope.data)] if len({name, *inputs}) > len(inputs) else []


VALUE_FORMS = [
    StatementForm("{lower} <= {upper}", "relations", _build_order),
    StatementForm("if {condition...} then {lower} <= {upper}", "margins", _build_margin),
    StatementForm(r"[ if {condition...} then ] {lower} - {upper} <= {hours:\d{1,6}} hours", "margins", _build_margin),
    StatementForm("if {condition...} then {column} = {source}", "relations", _build_equality),
    StatementForm("if {condition...} then {state...}", "exclusions", _build_exclusion),
    StatementForm("if {condition...} then {state...}", "ranges", _build_range),
    StatementForm("{column} follows from {key}", "lookups", _build_lookup),
    StatementForm(
        "[ if {condition...} then ] {column} = {slope#} * {operand} [ + {intercept#} ]",
        "conversions",
        _build_conversion,
    ),
    StatementForm("{column} = {function:min|max} ( {operands...} )", "extremes", _build_extreme),
    StatementForm("{column} follows from ( {inputs...} )", "decision_tables", _build_decision_table),
]
