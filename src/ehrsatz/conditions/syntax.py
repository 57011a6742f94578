"""Recursive-descent parser for statements.

statement = "nothing after" value | "never" condition | "if" condition "then" condition | condition
condition = predicates joined by "and" and "or"
predicate = "not" predicate | "(" condition ")" | "has" (atom | predicate) | value comparison
value     = terms joined by " + " and " - "
term      = atom [unit] | 'text' | `column name` | ("first" | "last" | "count") "(" atoms ")" | "year" "(" value ")"
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

MAX_STATEMENT_LENGTH, MAX_DEPTH = 10_000, 20
DAYS_PER_UNIT = {"minute": 1 / 1440, "hour": 1 / 24, "day": 1.0, "week": 7.0, "month": 30.0, "year": 365.25}
_OPERATORS = {"=": "=", "==": "=", "!=": "!=", "<>": "!=", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_OPERATORS |= {"≠": "!=", "≤": "<=", "≥": ">="}
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|(?:`[^`]*`|[^\s'"`()<>=!,≠≤≥])+|<>|[<>=!]=|\S""")
_KEYWORDS = {"and", "or", "not", "then", "between", "in", "is", "has", "+", "-", "(", ")", ",", "!", "'", '"', "`", ""}


class ConditionError(Exception):
    """A statement cannot be parsed or evaluated. `args` is (cause, remedy)."""


@dataclass(frozen=True)
class Atom:
    """A column reference if `text` is an unquoted column name; otherwise a number, date or text literal."""

    text: str
    quoted: bool = False
    unit: str | None = None


@dataclass(frozen=True)
class Aggregate:
    function: str  # first, last or count
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Year:
    date: Expression


@dataclass(frozen=True)
class Sum:
    terms: tuple[tuple[int, Atom | Aggregate | Year], ...]  # (sign, term)


Expression = Atom | Aggregate | Year | Sum


@dataclass(frozen=True)
class Compare:
    left: Expression
    operator: str
    right: Expression


@dataclass(frozen=True)
class Missing:
    value: Expression


@dataclass(frozen=True)
class Has:
    target: Atom | Predicate  # a code or a table, or a predicate that one of the patient's rows must satisfy


@dataclass(frozen=True)
class NothingAfter:
    value: Expression


@dataclass(frozen=True)
class Not:
    predicate: Predicate


@dataclass(frozen=True)
class BooleanOp:
    operator: Literal["and", "or"]
    predicates: tuple[Predicate, ...]


Predicate = Compare | Missing | Has | NothingAfter | Not | BooleanOp


def parse_statement(text: str) -> Predicate:
    return _Parser(tokenize(text)).parse_tokens()


def parse_value_or_statement(text: str) -> Expression | Predicate:
    return _Parser(tokenize(text)).parse_value() or parse_statement(text)


def parse_range(text: str) -> list[tuple[float, str | None]]:
    """Parse text such as "between 1 and 90 days" to the number and the unit of each bound."""
    with suppress(ConditionError, ValueError):
        match parse_statement(f"time {text}"):
            case BooleanOp("and", (Compare(_, ">=", Atom() as low), Compare(_, "<=", Atom() as high))):
                if math.isfinite(float(low.text) + float(high.text)):
                    return [(float(bound.text), bound.unit) for bound in (low, high)]
    raise ConditionError(f"{text[:40]!r} is not a range of two numbers", "Write it like `between 1 and 90 days`")


def tokenize(text: str) -> list[str]:
    if len(text) > MAX_STATEMENT_LENGTH:
        raise ConditionError(
            f"it is longer than {MAX_STATEMENT_LENGTH:,} characters", "Split it into several statements"
        )
    return _TOKEN.findall(text)


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self.tokens, self.position, self.depth = [*tokens, "", ""], 0, 0

    def parse_tokens(self) -> Predicate:
        predicate: Predicate
        if self._accept("nothing"):
            self._expect("after")
            predicate = NothingAfter(self._parse_expression())
        elif self._accept("never"):
            predicate = Not(self._parse_condition())
        elif self._accept("if"):
            antecedent = self._parse_condition()
            self._expect("then")
            predicate = Not(BooleanOp("and", (antecedent, Not(self._parse_condition()))))
        else:
            predicate = self._parse_condition()
        if self._peek():
            raise self._make_syntax_error("`and`, `or` or the end", "Put quotes around a value that has spaces")
        return predicate

    def parse_value(self) -> Expression | None:
        """Return the tokens as one value, or None if they are anything else."""
        try:
            value = self._parse_expression()
        except ConditionError:
            return None
        return None if self._peek() else value

    def _peek(self, offset: int = 0) -> str:
        return self.tokens[self.position + offset].lower()

    def _accept(self, *options: str) -> bool:
        is_match = self._peek() in options
        self.position += is_match
        return is_match

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._make_syntax_error(f"`{token}`")

    def _make_syntax_error(self, expected: str, remedy: str = "") -> ConditionError:
        actual = repr(self.tokens[self.position][:40]) if self._peek() else "the end"
        examples = "Write it like `age between 18 and 90`, `has I10` or `if died = 1 then death_date is present`"
        return ConditionError(f"expected {expected} but found {actual}", remedy or examples)

    def _parse_separated[Item](self, parse_item: Callable[[], Item], separator: str) -> tuple[Item, ...]:
        items = [parse_item()]
        while self._accept(separator):
            items.append(parse_item())
        return tuple(items)

    def _parse_parenthesized[Item](self, parse_item: Callable[[], Item]) -> tuple[Item, ...]:
        self._expect("(")
        items = self._parse_separated(parse_item, ",")
        self._expect(")")
        return items

    def _parse_condition(self) -> Predicate:
        return _combine_predicates(
            "or",
            self._parse_separated(
                lambda: _combine_predicates("and", self._parse_separated(self._parse_predicate, "and")), "or"
            ),
        )

    def _increase_depth(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ConditionError(f"it is nested more than {MAX_DEPTH} levels deep", "Split it into several statements")

    def _parse_predicate(self) -> Predicate:
        self._increase_depth()
        predicate: Predicate
        if self._accept("not"):
            predicate = Not(self._parse_predicate())
        elif self._accept("("):
            predicate = self._parse_condition()
            self._expect(")")
        elif self._accept("has"):
            is_bare_atom = self._peek() not in _KEYWORDS and self._peek(1) in ("and", "or", "then", ")", "")
            predicate = Has(self._parse_atom() if is_bare_atom else self._parse_predicate())
        else:
            predicate = self._parse_comparison(self._parse_expression())
        self.depth -= 1
        return predicate

    def _parse_comparison(self, left: Expression) -> Predicate:
        if (operator := self._peek()) in _OPERATORS and self._accept(operator):
            return Compare(left, _OPERATORS[operator], self._parse_expression())
        predicate: Predicate
        has_is_keyword, negated = self._accept("is"), self._accept("not")
        if self._accept("between"):
            lower_bound = self._parse_expression()
            self._expect("and")
            upper_bound = self._parse_expression()
            if isinstance(lower_bound, Atom) and isinstance(upper_bound, Atom):  # "between 1 and 3 months"
                lower_bound = Atom(
                    lower_bound.text,
                    lower_bound.quoted,
                    lower_bound.unit or (upper_bound.unit if _is_number(lower_bound.text) else None),
                )
            predicate = BooleanOp("and", (Compare(left, ">=", lower_bound), Compare(left, "<=", upper_bound)))
        elif self._accept("in"):
            predicate = BooleanOp(
                "or", tuple(Compare(left, "=", atom) for atom in self._parse_parenthesized(self._parse_atom))
            )
        elif has_is_keyword and self._accept("missing"):
            predicate = Missing(left)
        elif has_is_keyword and self._accept("present"):
            predicate = Not(Missing(left))
        elif has_is_keyword:
            predicate = Compare(left, "=", self._parse_atom())
        else:
            raise self._make_syntax_error("a comparison")
        return Not(predicate) if negated else predicate

    def _parse_expression(self) -> Expression:
        terms = [(1, self._parse_term())]
        while (sign := self._peek()) in ("+", "-") and self._accept(sign):
            terms.append((1 if sign == "+" else -1, self._parse_term()))
        return Sum(tuple(terms)) if len(terms) > 1 else terms[0][1]

    def _parse_term(self) -> Atom | Aggregate | Year:
        function = self._peek()
        if self._peek(1) == "(" and self._accept("year"):
            self._increase_depth()
            self._expect("(")
            date = self._parse_expression()
            self._expect(")")
            self.depth -= 1
            return Year(date)
        if self._peek(1) == "(" and self._accept("first", "last", "count"):
            return Aggregate(function, tuple(atom.text for atom in self._parse_parenthesized(self._parse_atom)))
        atom, unit = self._parse_atom(), self._peek().removesuffix("s")
        return Atom(atom.text, unit=unit) if unit in DAYS_PER_UNIT and self._accept(self._peek()) else atom

    def _parse_atom(self) -> Atom:
        token = self.tokens[self.position]
        if token.lower() in _KEYWORDS or token in _OPERATORS:
            raise self._make_syntax_error("a column or a value")
        self.position += 1
        return Atom(token[1:-1], quoted=True) if token[0] in "'\"" else Atom(token.replace("`", ""))


def _combine_predicates(operator: Literal["and", "or"], predicates: tuple[Predicate, ...]) -> Predicate:
    return BooleanOp(operator, predicates) if len(predicates) > 1 else predicates[0]


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[+-]?[\d.]+", text) is not None
