"""Values that follow from the range of a number: an age group, an abnormal flag, a test that only older men get."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import find_round_number, find_run_starts
from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.column import NON_NUMERIC_SUFFIX, NUMERIC_TYPES
from ehrsatz.constraints.base import (
    MIN_CONFORMING_FRACTION,
    Invariant,
    TableRows,
    Violations,
    format_value,
    get_min_surprisal,
)
from ehrsatz.constraints.states import State, build_indicators, list_states

_MAX_CLASS_COUNT, _MAX_EVENT_TYPES = 20, 50
_SAMPLE_ROW_COUNT, _MIN_RUN_LENGTH = 2000, 3


class RangeRule(Invariant, frozen=True):
    """`column` has `value` wherever `lower <= operand < upper`, in the rows of `event_type` if that is set."""

    family: Literal["range"] = "range"
    column: str
    value: str | float | None
    operand: str
    lower: float | None = None
    upper: float | None = None
    event_type: State | None = None

    @classmethod
    def discover(cls, data: TableRows) -> list[Self]:
        """Find each class that is a step function of a number, and each null or flag that a number's tail fixes."""
        table, rows = data.table, data.rows
        operands = [name for name in data.list_quantities() if table.columns[name].type in NUMERIC_TYPES]
        excluded = {*data.derived_columns, *data.axis_columns, table.kind}
        targets = [name for name, column in table.columns.items() if column.is_modeled and name not in excluded]
        classes = [
            name
            for name in targets
            if data.is_discrete(name) or (rows[name].dtype == pl.String and table.columns[name].type != "label")
            if 1 < rows[name].n_unique() <= _MAX_CLASS_COUNT
        ]
        rules = cls._discover_steps(data, operands, classes, None)
        if table.kind and rows[table.kind].n_unique() <= _MAX_CLASS_COUNT:  # the band of a score is no true event type
            rules += cls._discover_steps(data, [n for n in operands if n in data.derived_columns], [table.kind], None)
        if table.kind and table.columns[table.kind].type != "label" and operands:
            classes = [name for name in classes if name not in {rule.column for rule in rules}]
            types = rows[table.kind].drop_nulls().alias("type").value_counts().sort("count", "type", descending=True)
            for event_type in types["type"].head(_MAX_EVENT_TYPES * bool(classes)):
                part = data.with_rows(rows.filter(pl.col(table.kind) == event_type))
                rules += cls._discover_steps(part, operands, classes, State(table.kind, event_type))
        optional = [name for name in targets if rows[name].has_nulls() and name not in {rule.column for rule in rules}]
        # A number that is never missing cannot itself be a target, so these rules form no cycle.
        complete = [name for name in operands if not rows[name].has_nulls() and not table.kind]
        flags = [name for name in classes if rows[name].n_unique() == 2 and not rows[name].has_nulls()]
        flags = [name for name in flags if name not in {rule.column for rule in rules}]
        states = [State(name, None) for name in optional]
        states += [state for name in flags for state in list_states(data, name)]
        return rules + cls._discover_tails(data, complete, states)

    @classmethod
    def _discover_steps(
        cls, data: TableRows, operands: list[str], classes: list[str], event_type: State | None
    ) -> list[Self]:
        if not classes or not operands:
            return []
        sample, rules = data.rows.gather_every(1 + len(data.rows) // _SAMPLE_ROW_COUNT), dict[str, list[Self]]()
        class_ids = sample.select(pl.col(classes).rank("dense").fill_null(0)).to_numpy().astype(np.int8)
        for operand in operands:
            ids = class_ids[sample[operand].arg_sort(nulls_last=True).to_numpy()[: sample[operand].count()]]
            change_counts, expected = ((ids != np.roll(ids, shift, 0)).sum(0) for shift in (1, len(ids) // 3))
            max_counts = 2 * ids.max(0, initial=0) + 2 + 2 * (1 - MIN_CONFORMING_FRACTION) * len(ids)
            is_step = (change_counts <= max_counts) & (
                expected >= get_min_surprisal(len(operands) * len(classes)) + 3 * change_counts
            )
            for name in (name for name, flag in zip(classes, is_step, strict=True) if flag and name not in rules):
                fields = {"column": name, "operand": operand, "event_type": event_type}
                steps = [cls.model_validate(fields | step) for step in _fit_steps(data, operand, name)]
                violations = pl.concat(
                    [pl.Series([], dtype=pl.Boolean), *(data.evaluate(step._differ(data)) for step in steps)]
                )
                if len(steps) > 1 and violations.sum() <= (1 - MIN_CONFORMING_FRACTION) * violations.count():
                    rules[name] = steps
        return [step for steps in rules.values() for step in steps]

    @classmethod
    def _discover_tails(cls, data: TableRows, operands: list[str], targets: list[State]) -> list[Self]:
        """Find each of `targets` that holds in all rows in the tail of a number. A row outside a state is "present"."""
        if not operands or not targets:
            return []
        is_present, is_null_target = ~build_indicators(data, targets), [state.value is None for state in targets]
        patient_fraction = data.rows[PATIENT].n_unique() / len(data.rows)
        surprisal_per_row = -np.log1p(-is_present.mean(0).clip(max=0.99)) * patient_fraction
        min_surprisal, rules = (
            2 * get_min_surprisal(len(operands) * len(targets)),
            dict[tuple[State, int], tuple[float, Self]](),
        )
        stride = 1 + len(data.rows) // (5 * _SAMPLE_ROW_COUNT)
        for operand in operands:
            values = data.rows[operand].to_numpy()
            order = np.argsort(values[::stride], kind="stable")
            for sign in (1, -1):
                surprisals = is_present[::stride][order[::sign]].argmax(0) * surprisal_per_row
                for index in np.flatnonzero(surprisals >= min_surprisal):
                    state, present = targets[index], is_present[:, index]
                    extremes = data.rows.filter(present).group_by(PATIENT).agg((pl.col(operand) * sign).min())[operand]
                    if len(extremes) < data.min_support or surprisals[index] <= rules.get((state, sign), (0,))[0]:
                        continue
                    # The limit is a round number beyond the extreme, so that it is no one patient's value.
                    extreme, inner = np.sort(extremes.to_numpy())[[0, max(data.min_support - 1, 0)]]
                    step = 10.0 ** -data.table.columns[operand].decimals
                    limit = sign * round_between(2 * extreme - inner, extreme, step) + step * (sign < 0)
                    rule = cls(column=state.column, value=state.value, operand=operand).model_copy(
                        update={"upper" if sign > 0 else "lower": limit}
                    )
                    applies = data.evaluate(rule._is_in_range(data))
                    # Only a flag that goes with a null pattern is set: others have constraints that would then break.
                    is_null_pattern = (is_present[:, is_null_target] == present[:, None]).all(0).any()
                    is_significant = is_null_pattern and applies.sum() * surprisal_per_row[index] >= min_surprisal
                    if is_significant and data.has_support(applies):
                        rules[state, sign] = surprisals[index], rule
        return [rule for _, rule in rules.values()]

    def _is_in_range(self, data: TableRows) -> pl.Expr:
        lower, upper = (
            (-math.inf if self.lower is None else self.lower),
            (math.inf if self.upper is None else self.upper),
        )
        is_in_range = pl.col(self.operand).is_between(lower - 1e-9, upper - 1e-9, "left").fill_null(False)
        return is_in_range & self.event_type.evaluate(data) if self.event_type else is_in_range

    def _differ(self, data: TableRows) -> pl.Expr:
        return pl.when(self._is_in_range(data)).then(~State(self.column, self.value).evaluate(data))

    def enforce(self, data: TableRows) -> TableRows:
        values = {self.column: self.value, self.column + NON_NUMERIC_SUFFIX: None}
        return data.with_columns(
            *(
                pl.when(self._is_in_range(data)).then(pl.lit(value)).otherwise(name).alias(name)
                for name, value in values.items()
                if name in data.rows.columns
            )
        )

    def find_violations(self, data: TableRows) -> Violations:
        limits = {">=": self.lower, "<": self.upper}
        tests = [
            f"{data.format_name(self.operand)} {test} {format_value(limit)}"
            for test, limit in limits.items()
            if limit is not None
        ]
        condition = " and ".join([*([self.event_type.describe(data)] if self.event_type else []), *tests])
        return {
            f"if {condition} then {State(self.column, self.value).describe(data)}": data.evaluate(self._differ(data))
        }


def _fit_steps(data: TableRows, operand: str, name: str) -> Iterator[dict[str, Any]]:
    """Yield the `value`, `lower` and `upper` of each run of one class along `operand` that enough patients have."""
    rows = data.rows.select(PATIENT, number=operand, value=name).drop_nulls("number").sort("number", "value")
    for min_length in (_MIN_RUN_LENGTH, 0):  # an error splits a run, so the runs are found again without the errors
        run_ids: Array = np.cumsum(find_run_starts(rows["value"].rank("dense").fill_null(0).to_numpy()))
        rows = rows.with_columns(run=run_ids).filter(pl.len().over("run") >= min_length)
    runs = rows.group_by("run", maintain_order=True).agg(
        pl.first("value"), low=pl.min("number"), high=pl.max("number"), patient_count=pl.col(PATIENT).n_unique()
    )
    step = 10.0 ** -data.table.columns[operand].decimals
    cuts = [
        round_between(min(high + step, low), low, step)
        for high, low in zip(runs["high"], runs["low"][1:], strict=False)
    ]
    for value, patient_count, (lower, upper) in zip(
        runs["value"], runs["patient_count"], pairwise([None, *cuts, None]), strict=False
    ):
        if patient_count >= data.min_support:
            yield {"value": value, "lower": lower, "upper": upper}


def round_between(low: float, high: float, step: float) -> float:
    return round(step * find_round_number(round(low / step), round(high / step), near=round(high / step)), 9)
