"""Evaluation of statements on a cohort, giving a boolean mask of shape (patient_count,).

A comparison with a missing value is neither true nor false: it violates no rule and satisfies no criterion.
"""

from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT, Cohort
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.conditions import operands
from ehrsatz.conditions.operands import Operand
from ehrsatz.conditions.syntax import (
    Aggregate,
    Atom,
    BooleanOp,
    Compare,
    ConditionError,
    Expression,
    Has,
    Missing,
    Not,
    NothingAfter,
    Predicate,
    Sum,
    Year,
    parse_statement,
)
from ehrsatz.core.messages import Problem, format_list, raise_if_problems

ColumnRef = tuple[str, str]  # (table name, column name)
_IS_ROW = "__is_row"


class ConditionEvaluator:
    def __init__(self, cohort: Cohort) -> None:
        self._cohort, self.schema, self.patient_count = cohort, cohort.schema, len(cohort)
        parse_table = cache(cohort.parse_table)
        self._read_column = cache(lambda name, column_name: parse_table(name).select(column_name).collect().to_series())
        self.column_refs = [
            (name, column_name)
            for name in self.schema.linked_tables
            for column_name, column in self.schema.tables[name].columns.items()
            if not column.drop
        ]
        self.referenced_columns: set[ColumnRef] = set()  # columns referenced by the statements evaluated so far

    def find_violations(self, rules: Mapping[str, str]) -> dict[str, Array]:
        """Return each rule's mask of violating patients. A rule on an event table must hold for every row."""
        return self._evaluate_statements(rules, "the rule", negated=True)

    def find_matches(self, conditions: Mapping[str, str], statement_label: str) -> dict[str, Array]:
        """Return each condition's mask of matching patients. One matching row of an event table is sufficient.

        `statement_label`, such as "the criterion", introduces the condition's name in error messages.
        """
        return self._evaluate_statements(conditions, statement_label, negated=False)

    def _evaluate_statements(
        self, statements: Mapping[str, str], statement_label: str, *, negated: bool
    ) -> dict[str, Array]:
        masks, problems = {}, []
        for name, text in statements.items():
            try:
                masks[name] = self.evaluate_predicate(Not(parse_statement(text)) if negated else parse_statement(text))
            except ConditionError as error:
                problems.append(Problem(f"in {statement_label} {name[:80]!r}, {error.args[0]}", error.args[1]))
        raise_if_problems(problems)
        return masks

    def evaluate_predicate(self, predicate: Predicate) -> Array:
        """Return the mask of patients for whom `predicate` is true, on their own row or on any event row."""
        event_columns: set[ColumnRef] = set()
        expression = self._compile_predicate(predicate, event_columns)
        mask = np.zeros(self.patient_count, bool)
        mask[self._build_frame(event_columns).filter(expression)[PATIENT].to_numpy()] = True
        return mask

    def compute_durations(self, value: Expression) -> Array | None:
        """Return `value` in days for each patient, or None unless it is a patient-level duration."""
        event_columns: set[ColumnRef] = set()
        operand = self._compile_value(value, event_columns)
        if isinstance(operand, Atom) or operand.type != "days" or operand.is_literal or event_columns:
            return None
        return self._build_frame(event_columns).select(operand.value).to_series().to_numpy()

    def resolve_column(self, text: str) -> ColumnRef | None:
        """Resolve a column name. An exact-case match takes precedence, and then a column of the patient table."""
        for normalize_case in (str, str.lower):
            matches = [
                column_ref
                for column_ref in self.column_refs
                if normalize_case(text) in (normalize_case(column_ref[1]), normalize_case(".".join(column_ref)))
            ]
            matches = [column_ref for column_ref in matches if column_ref[0] == self.schema.patients] or matches
            if len(matches) > 1:
                raise ConditionError(
                    f"several tables have a column named {text}",
                    f"Write {format_list(map('.'.join, matches))}".replace(",", " or"),
                )
            if matches:
                self.referenced_columns.add(matches[0])
                return matches[0]
        return None

    def _resolve_table(self, text: str) -> str | None:
        return next((name for name in self.schema.event_tables if name.lower() == text.lower()), None)

    def _build_frame(self, event_columns: set[ColumnRef]) -> pl.DataFrame:
        """Left-join `event_columns` to all patient indices. They may span one event table and the visit table."""
        frame = pl.select(pl.int_range(self.patient_count, dtype=pl.UInt32).alias(PATIENT))
        tables = sorted({name for name, _ in event_columns}, key=lambda name: (name == self.schema.visits, name))
        visit_columns = [self.schema.tables[name].visit for name in tables]
        if len(tables) > 1 and not (tables[1:] == [self.schema.visits] and all(visit_columns)):
            remedy = "Put first(...) or last(...) around all but one of them, or `has` before one of the comparisons"
            raise ConditionError(f"the rows of {' and '.join(tables)} cannot be paired unambiguously", remedy)
        for index, name in enumerate(tables):
            columns = {f"{name}.{column_name}": column_name for table, column_name in event_columns if table == name}
            columns |= {"__visit": visit_columns[index] or ""} if len(tables) > 1 else {}
            table_rows = pl.DataFrame(
                {
                    alias: self._read_column(name, column_name)
                    for alias, column_name in (columns | {PATIENT: PATIENT}).items()
                }
            )
            join_columns = [PATIENT, "__visit"] if index else [PATIENT]
            frame = frame.join(table_rows.with_columns(pl.lit(True).alias(name + _IS_ROW)), on=join_columns, how="left")
        return frame

    def _compile_predicate(self, predicate: Predicate, event_columns: set[ColumnRef]) -> pl.Expr:
        """Compile `predicate` to an expression, adding the event columns that it reads to `event_columns`."""
        match predicate:
            case BooleanOp(operator, predicates):
                parts = [self._compile_predicate(child, event_columns) for child in predicates]
                return pl.all_horizontal(parts) if operator == "and" else pl.any_horizontal(parts)
            case Not(inner):
                return ~self._compile_predicate(inner, event_columns)
            case Compare(left, comparison, right):
                left_operand = self._compile_value(left, event_columns)
                is_literal = isinstance(right, Atom) and self._is_column_value(left, right)
                right_operand = (
                    right if isinstance(right, Atom) and is_literal else self._compile_value(right, event_columns)
                )
                left_operand = self._resolve_literal(left_operand, right_operand)
                right_operand = self._resolve_literal(right_operand, left_operand)
                if left_operand.is_literal and right_operand.is_literal:
                    raise ConditionError(
                        f"neither {left_operand.name} nor {right_operand.name} is a column", "Name one"
                    )
                return operands.compare_operands(left_operand, comparison, right_operand)
            case Missing(value):
                value_columns: set[ColumnRef] = set()
                is_missing = self._resolve_literal(self._compile_value(value, value_columns), None).value.is_null()
                event_columns |= value_columns
                return pl.when(pl.all_horizontal(True, *(name + _IS_ROW for name, _ in value_columns))).then(is_missing)
            case Has(Atom() as atom):
                return _broadcast_to_rows(pl.Series(self._evaluate_has(atom)))
            case Has(inner):
                return _broadcast_to_rows(pl.Series(self.evaluate_predicate(inner)))  # type: ignore[arg-type]
            case NothingAfter(value):
                return _broadcast_to_rows(
                    pl.Series(~self._evaluate_any(Compare(time, ">", value) for time in self._list_time_columns(value)))
                )

    def _is_column_value(self, left: Expression, right: Atom) -> bool:
        """Return whether `right` is a value of column `left`, which takes precedence over a column of that name."""
        column_ref = isinstance(left, Atom) and not left.quoted and self.resolve_column(left.text)
        if not column_ref or self._read_column(*column_ref).dtype != pl.String:
            return False
        return bool((self._read_column(*column_ref).unique().str.to_lowercase() == right.text.lower()).any())

    def _evaluate_any(self, predicates: Iterable[Predicate]) -> Array:
        mask: Array = np.any([np.zeros(self.patient_count, bool), *map(self.evaluate_predicate, predicates)], axis=0)
        return mask

    def _evaluate_has(self, atom: Atom) -> Array:
        if name := self._resolve_table(atom.text):
            return np.bincount(self._read_column(name, PATIENT).to_numpy(), minlength=self.patient_count) > 0
        if self._cohort.normalized is not self._cohort:  # codes may be listed in a cell
            return self._create_evaluator(self._cohort.normalized)._evaluate_has(atom)
        return self._evaluate_any(self._list_code_comparisons(atom))

    def _create_evaluator(self, cohort: Cohort) -> ConditionEvaluator:
        """Return an evaluator like this one for `cohort`, which has the same patients."""
        return ConditionEvaluator(cohort)

    def _list_code_comparisons(self, atom: Atom) -> list[Compare]:
        """Return a test of equality with `atom` for each column of codes."""
        tables = self.schema.tables
        column_refs = [
            (name, column_name)
            for name, column_name in self.column_refs
            if column_name == tables[name].kind or tables[name].columns[column_name].type == "code"
        ]
        if not column_refs:
            raise ConditionError(f"there are no codes among which to look for {atom.text}", "Compare a column with it")
        return [Compare(Atom(".".join(column_ref)), "=", Atom(atom.text, quoted=True)) for column_ref in column_refs]

    def _list_time_columns(self, limit: Expression) -> list[Atom]:
        """Return the event tables' time columns whose type is comparable with `limit`."""
        is_date = self._resolve_literal(self._compile_value(limit, set()), None).type == "date"
        time_columns = [(name, time) for name in self.schema.event_tables if (time := self.schema.tables[name].time)]
        comparable = [
            column_ref
            for column_ref in time_columns
            if (self.schema.tables[column_ref[0]].columns[column_ref[1]].type in DATE_TYPES) == is_date
        ]
        if not comparable:
            raise ConditionError("no event table has a time of that type", "Name each table's `time` in the schema")
        return [Atom(".".join(column_ref)) for column_ref in comparable]

    def _resolve_literal(self, value: Operand | Atom, other: Operand | Atom | None) -> Operand:
        column_names = [
            column_name if name == self.schema.patients else f"{name}.{column_name}"
            for name, column_name in self.column_refs
        ]
        other_operand = other if isinstance(other, Operand) else None
        return operands.parse_literal(value, other_operand, column_names) if isinstance(value, Atom) else value

    def _compile_value(self, value: Expression, event_columns: set[ColumnRef]) -> Operand | Atom:
        """Compile `value`. A literal stays an atom, because its type depends on the other operand."""
        match value:
            case Sum(terms):
                total, *others = (
                    self._resolve_literal(self._compile_value(term, event_columns), None) for _, term in terms
                )
                for (sign, _), other in zip(terms[1:], others, strict=True):
                    total = operands.add_operands(total, sign, other)
                return total
            case Aggregate():
                return self._compute_aggregate(value)
            case Year(date):
                return operands.extract_year(self._resolve_literal(self._compile_value(date, event_columns), None))
        if value.quoted or value.unit or value.text.isdigit() or not (column_ref := self.resolve_column(value.text)):
            return value
        if column_ref[0] == self.schema.patients:
            return self._make_operand(column_ref, _broadcast_to_rows(self._read_column(*column_ref)))
        event_columns.add(column_ref)
        return self._make_operand(column_ref, pl.col(".".join(column_ref)))

    def _make_operand(self, column_ref: ColumnRef, value: pl.Expr) -> Operand:
        return Operand.from_column(column_ref[1], value, self.schema.tables[column_ref[0]].columns[column_ref[1]])

    def _compute_aggregate(self, aggregate: Aggregate) -> Operand:
        """Compute first, last or count per patient. A table name means its time column, or its rows for count."""
        parts = []
        for text in aggregate.arguments:
            name = self._resolve_table(text)
            table = self.schema.tables[name or self.schema.linked_tables[0]]
            column_name = (table.key or table.visit or table.parent) if aggregate.function == "count" else table.time
            column_ref = self.resolve_column(f"{name}.{column_name}" if name else text)
            if column_ref is None:
                raise ConditionError(f"{text} is neither a column nor a table with a time", "Check its name")
            parts.append((column_ref, self._make_operand(column_ref, pl.lit(self._read_column(*column_ref)))))
        first_operand = parts[0][1]
        name = f"{aggregate.function}({format_list(aggregate.arguments)})"
        types = {operand.type for _, operand in parts}
        if aggregate.function != "count" and types not in ({"date"}, {"days"}, {"number"}):
            raise ConditionError(f"{name} needs all dates or all numbers", "Check their types")
        aggregation = {"first": pl.min, "last": pl.max, "count": pl.count}[aggregate.function]
        frames = [
            pl.select(self._read_column(column_ref[0], PATIENT), value=operand.value) for column_ref, operand in parts
        ]
        aggregated = (
            pl.concat(frames, how="vertical_relaxed").group_by(PATIENT).agg(aggregation("value").cast(pl.Float64))
        )
        values = self._build_frame(set()).join(aggregated, on=PATIENT, how="left", maintain_order="left")["value"]
        if aggregate.function == "count":
            return Operand(name, _broadcast_to_rows(values.fill_null(0)), "number")
        return Operand(
            name, _broadcast_to_rows(values), first_operand.type, any(operand.is_date_only for _, operand in parts)
        )


def _broadcast_to_rows(patient_values: pl.Series) -> pl.Expr:
    return pl.lit(patient_values).gather(pl.col(PATIENT))
