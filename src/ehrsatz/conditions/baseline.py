"""Evaluation of statements on what is known of each patient at the time of entry into a study."""

from dataclasses import replace
from functools import cache

import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT, Cohort
from ehrsatz.conditions import operands
from ehrsatz.conditions.evaluator import ColumnRef, ConditionEvaluator
from ehrsatz.conditions.operands import Operand
from ehrsatz.conditions.syntax import Atom, ConditionError, Expression, Predicate
from ehrsatz.conditions.timing import TimingEvaluator

ENTRY_NAME = "entry"


class BaselineEvaluator(TimingEvaluator):
    """Sees only the rows up to each patient's `entry`, which statements can name. Untimed tables are seen whole."""

    def __init__(self, cohort: Cohort, entry: Operand) -> None:
        super().__init__(cohort)
        self._entry, self._read_all_rows = entry, self._read_column
        get_row_mask = cache(self._compute_row_mask)
        self._read_column = cache(
            lambda name, column_name: self._read_all_rows(name, column_name).filter(get_row_mask(name))
        )

    def compute_covariate(self, statement: Predicate | Expression) -> Array:
        """Return a number, or 0 or 1 for a condition, for each patient. It is NaN if a patient column is missing."""
        event_columns: set[ColumnRef] = set()
        if not isinstance(statement, Expression):
            value = self._compile_predicate(statement, event_columns)
            if event_columns:
                return self.evaluate_predicate(statement).astype(float)
        else:
            operand = self._resolve_literal(self._compile_value(statement, event_columns), None)
            if event_columns:
                raise ConditionError(
                    f"a patient can have several values of {operand.name}",
                    "Put first(...), last(...) or count(...) around it, or compare it with a value",
                )
            if operand.is_literal or operand.type in ("text", "code", "date"):
                remedy = "Subtract it from `entry`, or put year(...) around it" if operand.type == "date" else ""
                raise ConditionError(
                    f"{operand.name} is neither a condition nor a numeric column", remedy or "Write `COLUMN = VALUE`"
                )
            value = operand.value == "true" if operand.type == "boolean" else operand.value
        return self._build_frame(set()).select(value.cast(pl.Float64)).to_series().to_numpy()

    def _compile_value(self, value: Expression, event_columns: set[ColumnRef]) -> Operand | Atom:
        if isinstance(value, Atom) and not value.quoted and value.text.lower() == ENTRY_NAME:
            return replace(self._entry, name=ENTRY_NAME)
        return super()._compile_value(value, event_columns)

    def _create_evaluator(self, cohort: Cohort) -> ConditionEvaluator:
        return BaselineEvaluator(cohort, self._entry)

    def _compute_row_mask(self, table_name: str) -> pl.Series:
        rows = self._read_all_rows(table_name, PATIENT).to_frame()
        if table_name == self.schema.patients or not (time_column := self.get_time_column(table_name)):
            return pl.repeat(True, len(rows), eager=True)
        if time_column[0] == table_name:
            rows = rows.with_columns(time=self._read_all_rows(*time_column))
        else:
            rows, visits = (
                pl.DataFrame(
                    {
                        PATIENT: self._read_all_rows(name, PATIENT),
                        "visit": self._read_all_rows(name, self.schema.tables[name].visit),
                    }
                )
                for name in (table_name, time_column[0])
            )
            visits = visits.with_columns(time=self._read_all_rows(*time_column)).unique(
                [PATIENT, "visit"], keep="first"
            )
            rows = rows.join(visits, on=[PATIENT, "visit"], how="left", maintain_order="left")
        is_known = operands.compare_operands(self._make_operand(time_column, pl.col("time")), "<=", self._entry)
        return rows.select(is_known.fill_null(False)).to_series()
