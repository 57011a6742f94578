"""The times at which a statement is true of each patient."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.conditions.evaluator import ColumnRef, ConditionEvaluator
from ehrsatz.conditions.operands import Operand
from ehrsatz.conditions.syntax import Aggregate, Atom, BooleanOp, ConditionError, Expression, Has, Predicate


@dataclass(frozen=True)
class Occurrences:
    """Times, with the patient of each. Dates are days since 1970-01-01."""

    patient_indices: Array
    times: Array
    time_operand: Operand  # for its name, type and resolution


class TimingEvaluator(ConditionEvaluator):
    def find_occurrences(self, statement: Predicate | Expression, *, at_end: bool) -> list[Occurrences]:
        """Return the times of the rows that satisfy `statement`, or its own value if it is a date.

        A statement about untimed data is true at the patient's origin, or at the end of follow-up if `at_end` is set.
        """
        if isinstance(statement, Expression):
            occurrences = self._evaluate_times(statement)
            if occurrences.time_operand.type != "date" or occurrences.time_operand.is_literal:
                name = occurrences.time_operand.name
                raise ConditionError(f"{name} is neither a condition nor a date column", f"Write `{name} = VALUE`")
            return [occurrences]
        return list(self._iter_occurrences(statement, [], at_end))

    def find_origins(self) -> Occurrences:
        """Return each patient's index date or first event date, or 0 if times are not dates."""
        time_types = {
            name: self.schema.tables[name].columns[time].type
            for name in self.schema.event_tables
            if (time := self.schema.tables[name].time)
        }
        dated_tables = tuple(name for name, time_type in time_types.items() if time_type in DATE_TYPES)
        if self.schema.index_date and (dated_tables or not time_types):
            return self._evaluate_times(Aggregate("first", (self.schema.index_date,)))
        if dated_tables:
            return self._evaluate_times(Aggregate("first", dated_tables))
        return Occurrences(np.arange(self.patient_count), np.zeros(self.patient_count), Operand("0", pl.lit(0), "days"))

    def find_ends(self) -> list[Occurrences]:
        """Return the follow-up columns that are on the axis of the origins. On a calendar, a number is in days."""
        origins = self.find_origins()
        ends = [self._evaluate_times(Aggregate("first", (name,))) for name in self.schema.follow_up]
        dates = [end for end in ends if end.time_operand.type == "date"]
        numbers = [end for end in ends if end.time_operand.type != "date"]
        if origins.time_operand.type != "date":
            return numbers
        origin_times = np.full(self.patient_count, np.nan)
        origin_times[origins.patient_indices] = origins.times
        return dates or [
            Occurrences(end.patient_indices, origin_times[end.patient_indices] + end.times, origins.time_operand)
            for end in numbers
        ]

    def get_time_column(self, table_name: str) -> ColumnRef | None:
        """Return the time column of an event table, or else that of the visits that its rows belong to."""
        table, visits = self.schema.tables[table_name], self.schema.visits
        if table.time:
            return table_name, table.time
        if table.visit and visits and (visit_time := self.schema.tables[visits].time):
            return visits, visit_time
        return None

    def _iter_occurrences(self, predicate: Predicate, others: list[Predicate], at_end: bool) -> Iterator[Occurrences]:
        """Yield the occurrences of `predicate` in the patients who satisfy all `others`."""
        event_columns: set[ColumnRef] = set()
        match predicate:
            case BooleanOp("or", alternatives):
                for alternative in alternatives:
                    yield from self._iter_occurrences(alternative, others, at_end)
                return
            case Has(Atom() as atom):
                yield from self._iter_code_occurrences(atom, others, at_end)
                return
            case Has(inner) if not isinstance(inner, Atom):
                yield from self._iter_occurrences(inner, others, at_end)
                return
        expression = self._compile_predicate(predicate, event_columns)
        if not event_columns and isinstance(predicate, BooleanOp) and _contains_has(predicate):
            timed_part = next(filter(_contains_has, predicate.predicates))
            yield from self._iter_occurrences(timed_part, [*others, predicate], at_end)
            return
        tables = sorted({name for name, _ in event_columns}, key=lambda name: name == self.schema.visits)
        time_column = self.get_time_column(tables[0]) if tables else None
        if time_column:
            parts = [self._evaluate_times(Atom(".".join(time_column)), expression, event_columns)]
        else:
            parts, others = self.find_ends() if at_end else [self.find_origins()], [*others, predicate]
            if not parts:
                raise ConditionError(
                    "it has no time, and the end of follow-up is unknown",
                    "Name one in the schema, as `follow_up: COLUMN`",
                )
        yield from (self._keep_patients(part, others) for part in parts)

    def _iter_code_occurrences(self, atom: Atom, others: list[Predicate], at_end: bool) -> Iterator[Occurrences]:
        """Yield the occurrences of `has atom`, where `atom` is a code or a table."""
        if table_name := self._resolve_table(atom.text):
            if not self.schema.tables[table_name].time:
                raise ConditionError(f"the table {table_name} has no time", "Compare one of its columns with a value")
            time = Atom(f"{table_name}.{self.schema.tables[table_name].time}")
            yield self._keep_patients(self._evaluate_times(time), others)
            return
        evaluator = self if self._cohort.normalized is self._cohort else TimingEvaluator(self._cohort.normalized)
        for comparison in evaluator._list_code_comparisons(atom):
            if evaluator.evaluate_predicate(comparison).any():
                for part in evaluator._iter_occurrences(comparison, [], at_end):
                    yield self._keep_patients(part, others)

    def _evaluate_times(
        self, time: Expression, row_filter: pl.Expr | bool = True, event_columns: set[ColumnRef] | None = None
    ) -> Occurrences:
        event_columns = set(event_columns or ())
        operand = self._resolve_literal(self._compile_value(time, event_columns), None)
        rows = self._build_frame(event_columns).filter(row_filter).select(PATIENT, time=operand.value).drop_nulls()
        return Occurrences(rows[PATIENT].to_numpy(), rows["time"].to_numpy(), operand)

    def _keep_patients(self, occurrences: Occurrences, predicates: list[Predicate]) -> Occurrences:
        is_match = np.all([np.ones(self.patient_count, bool), *map(self.evaluate_predicate, predicates)], axis=0)
        keep_mask = is_match[occurrences.patient_indices]
        return Occurrences(
            occurrences.patient_indices[keep_mask], occurrences.times[keep_mask], occurrences.time_operand
        )


def _contains_has(predicate: Predicate) -> bool:
    return isinstance(predicate, Has) or (
        isinstance(predicate, BooleanOp) and any(map(_contains_has, predicate.predicates))
    )
