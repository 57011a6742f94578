"""The forms of statement that give a number's formula, each with the constraints that it can mean."""

import math
from typing import Any

from ehrsatz.cohort.column import CATEGORICAL_TYPES, DATE_TYPES, NUMERIC_TYPES
from ehrsatz.conditions.syntax import DAYS_PER_UNIT, ConditionError
from ehrsatz.conditions.templates import Captures, Tokens, match_template
from ehrsatz.constraints import Formula
from ehrsatz.constraints.formula_search import PRODUCT_TOLERANCE
from ehrsatz.constraints.formulas import MIN_AGREEMENT
from ehrsatz.constraints.panels import PanelFormula, count_decimals
from ehrsatz.constraints.terms import Term
from ehrsatz.constraints.time_axis import DAY
from ehrsatz.rules.forms import StatementForm, read_number
from ehrsatz.rules.scope import Scope

_WINDOW = "{function:previous|first|cumulative|total|row_number} ( {operand} [ by {scope} ] )"


def _select_formula(scope: Scope, match: Captures, readings: list[dict[str, Any]]) -> list[Formula]:
    """Return the first of `readings` that nearly all real rows agree with, or else the first of all."""
    name = scope.resolve_column(match["column"], *NUMERIC_TYPES)
    formulas = [Formula.model_validate({"column": name, **fields}) for fields in readings]
    if name in formulas[0].list_inputs():
        return []
    cells, masks = scope.data.rows[name], [scope.data.evaluate(item.differs(scope.data)) for item in formulas]
    agreeing = [index for index, mask in enumerate(masks) if mask.sum() <= (1 - MIN_AGREEMENT) * mask.count()]
    # Of those, one that explains every value is better than one that has none where a term is missing.
    index = min(agreeing, key=lambda index: masks[index].count() < MIN_AGREEMENT * cells.count(), default=0)
    flags = {
        "is_partial": masks[index].count() < MIN_AGREEMENT * cells.count(),
        "is_non_negative": not (cells < 0).any(),
    }
    return [formulas[index].model_copy(update=flags)]


def _build_date_function(scope: Scope, match: Captures) -> list[Formula]:
    word = match["function"][0].lower()
    dates: dict[str, Any] = {
        key: scope.resolve_operand(match[key], *DATE_TYPES) for key in ("operand", "start") if key in match
    }
    return _select_formula(
        scope, match, [{"operation": {"whole": "age", "study": "study_day"}.get(word, word), **dates}]
    )


def _build_duration(scope: Scope, match: Captures) -> list[Formula]:
    fields: dict[str, Any] = {key: scope.resolve_operand(match[key], *DATE_TYPES) for key in ("operand", "start")}
    if "unit" not in match:  # between timestamps, a rule may mean calendar days or the exact time
        fields["offset"] = read_number(match, "offset", 0)
        readings = [fields | {"operation": "dates"}, fields | {"operation": "span", "divisor": DAY}]
        return _select_formula(scope, match, readings)
    days = read_number(match, "size", 1) * DAYS_PER_UNIT[match["unit"][0].lower().removesuffix("s")]
    fields |= {"operation": "whole" if "floor" in match else "span", "divisor": round(days * DAY)}
    return _select_formula(scope, match, [fields]) if fields["divisor"] > 0 else []


def _split_operands(tokens: Tokens, operators: tuple[str, str]) -> list[tuple[int, Tokens]]:
    """Split at `operators` outside parentheses. A part's sign is -1 if it follows the second operator, else 1."""
    parts, depth = [(1, list[str]())], 0
    for token in tokens:
        depth += (token == "(") - (token == ")")
        if depth == 0 and token in operators:
            parts.append((1 if token == operators[0] else -1, []))
        else:
            parts[-1][1].append(token)
    return list(parts)


def _resolve_term(scope: Scope, tokens: Tokens, inputs: dict[str, Term]) -> str:
    """Return a column, or else the key under which the term is added to `inputs`."""
    fields: dict[str, Any]
    if len(tokens) == 1:
        return scope.resolve_operand(tokens, *NUMERIC_TYPES)
    if match := match_template("( {end} - {start} )", tokens):
        fields = {"function": "days", "columns": [scope.resolve_operand(match[key], *DATE_TYPES) for key in match]}
    elif match := match_template("( {column} = {value} )", tokens):
        state = scope.resolve_state(tokens[1:-1])
        fields = {"function": "equals", "columns": [state.column], "value": state.value}
    elif match := match_template("( {column} >= {value#} )", tokens):
        name = scope.resolve_operand(match["column"], *NUMERIC_TYPES)
        fields = {"function": "at_least", "columns": [name], "value": read_number(match, "value", 0)}
    elif (match := match_template(_WINDOW, tokens)) and scope.name != scope.schema.patients:
        fields = {"function": match["function"][0].lower()}
        if fields["function"] != "row_number":
            fields["columns"] = [scope.resolve_column(match["operand"], *NUMERIC_TYPES)]
        elif scope.resolve_table(match["operand"]) != scope.name:
            raise ConditionError(f"row_number needs the table {scope.name}", "Name the table of the column")
        fields["scope"] = scope.resolve_column(match["scope"], *CATEGORICAL_TYPES, "key") if match["scope"] else None
    else:
        raise ConditionError(f"{' '.join(tokens)[:80]!r} is not a term of a formula", "Put spaces around each operator")
    term = Term.model_validate(fields)
    inputs[key := f"__term:{term.describe(scope.data)}"] = term
    return key


def _parse_monomial(scope: Scope, tokens: Tokens, inputs: dict[str, Term]) -> tuple[float, dict[str, float]]:
    """Return the coefficient of a product, and the exponent of each of its terms."""
    coefficient, exponents = 1.0, dict[str, float]()
    if tokens and tokens[0].startswith("-"):
        coefficient, tokens = -1.0, [tokens[0][1:], *tokens[1:]]
    for sign, factor in _split_operands(tokens, ("*", "/")):
        if match_template("{number#}", factor) and float(factor[0]):
            coefficient *= float(factor[0]) ** sign
        else:
            power = match_template("{term...} [ ^ {exponent#} ]", factor) or {"term": factor}
            key = _resolve_term(scope, power["term"], inputs)
            exponents[key] = exponents.get(key, 0) + sign * read_number(power, "exponent", 1)
    return coefficient, exponents


def _build_arithmetic(scope: Scope, match: Captures) -> list[Formula]:
    """Build a weighted sum of terms, or a product of their powers, plus a constant."""
    scope.resolve_column(match["column"], *NUMERIC_TYPES)
    inputs, monomials, offset = dict[str, Term](), [], 0.0
    for index, (sign, tokens) in enumerate(_split_operands(match["terms"], ("+", "-"))):
        if tokens or index:  # otherwise the formula starts with a sign
            coefficient, exponents = _parse_monomial(scope, tokens, inputs)
            monomials += [(sign * coefficient, exponents)] * bool(exponents)
            offset += 0 if exponents else sign * coefficient
    fields = {"inputs": inputs, "offset": offset, "is_floored": "floor" in match}
    weights = {key: weight for weight, exponents in monomials for key in exponents if exponents == {key: 1}}
    readings: list[dict[str, Any]] = []
    if len(match["terms"]) == 1 and list(weights.values()) == [1] and "floor" not in match:
        readings.append({"operation": "copy", "operand": next(iter(weights))})
    for key in monomials[0][1] if len(monomials) > 1 else ():
        terms = {
            term: weight for weight, exponents in monomials for term in exponents if exponents == {term: 1, key: -1}
        }
        readings += [fields | {"operation": "sum", "terms": terms, "denominator": key}] * (len(terms) == len(monomials))
    if weights and len(weights) == len(monomials):
        rounded = [key for key in weights if key not in inputs and not scope.data.is_discrete(key)]
        tolerance = sum(abs(weights[key]) * 10.0 ** -scope.get_column(key).decimals for key in rounded) / 2
        variants: list[dict[str, Any]] = [{}, {"fills_nulls": True}, {"tolerance": float(f"{tolerance:.2g}")}]
        readings += [{"operation": "sum", "terms": weights, **fields, **variant} for variant in variants]
    if len(monomials) == 1 and 0 < abs(monomials[0][0]) < math.inf:
        fields |= {"operation": "product", "terms": monomials[0][1], "divisor": 1 / monomials[0][0]}
        readings += [fields, fields | {"tolerance": PRODUCT_TOLERANCE}]
    return _select_formula(scope, match, readings) if readings else []


def _build_panel_formula(scope: Scope, match: Captures) -> list[PanelFormula]:
    """Build a formula whose names are event types, written like columns of the table."""
    name, kind = scope.resolve_column(match["values"], *NUMERIC_TYPES), scope.table.kind
    if not kind or not scope.is_text(kind) or not (scope.table.time or scope.table.visit) or "(" in match["terms"]:
        return []
    texts = {text.replace("`", "").removeprefix("-").lower() for text in (*match["column"], *match["terms"])}
    rows = scope.data.rows.drop_nulls([kind, name]).group_by(type=kind).agg(values=name).sort("type")
    decimals = {
        key: count_decimals(values) for key, values in rows.iter_rows() if f"{scope.name}.{key}".lower() in texts
    }
    if not decimals:
        return []
    panel = PanelFormula(column=name, decimals=decimals, formulas=[])
    formulas = _build_arithmetic(Scope.from_rows(panel.pivot(scope.data)), match)
    # Sampled rows may lack a term that real ones have.
    return [panel.model_copy(update={"formulas": [item.model_copy(update={"is_partial": True})]}) for item in formulas]


_DURATION = "( {operand} - {start} ) / {size#} {unit:(?:minute|hour|day|week|month|year)s?}"
FORMULA_FORMS = [
    StatementForm("{column} = {function:year|month|day} ( {operand} )", "formulas", _build_date_function),
    StatementForm("{column} = {function:whole} years from {start} to {operand}", "formulas", _build_date_function),
    StatementForm("{column} = {function:study} day of {operand} from {start}", "formulas", _build_date_function),
    StatementForm("{column} = {operand} - {start} [ + {offset#} ]", "formulas", _build_duration),
    StatementForm("{column} = " + _DURATION, "formulas", _build_duration),
    StatementForm("{column} = {floor:floor} ( " + _DURATION + " )", "formulas", _build_duration),
    StatementForm("{column} = {floor:floor} ( {terms...} )", "formulas", _build_arithmetic),
    StatementForm("{column} = {terms...}", "formulas", _build_arithmetic),
    StatementForm("in {values} , {column} = {floor:floor} ( {terms...} )", "panels", _build_panel_formula),
    StatementForm("in {values} , {column} = {terms...}", "panels", _build_panel_formula),
]
