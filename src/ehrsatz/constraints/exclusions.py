"""States that never occur in one row: a PSA value in a woman, a survivor's death date, a transfer to one's ward."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.column import CATEGORICAL_TYPES, DATE_TYPES, NON_NUMERIC_SUFFIX, NUMERIC_TYPES
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION, Invariant, TableRows, Violations, get_min_surprisal
from ehrsatz.constraints.states import IS_FIRST, IS_LAST, MAX_VALUE_STATES, State, build_indicators, list_states

_MAX_STATE_COUNT, _SAMPLE_CELL_COUNT = 3000, 10_000_000
_MAX_CONDITIONS = 12  # per state
_MIN_CHANCE_RATIO = 20  # of the rows that independent states would share, to the observed ones
_INDEX = "__index"


class Exclusion(Invariant, frozen=True):
    """The states that `column` never has under some state of an earlier column."""

    column: str
    pairs: list[tuple[State, State]]  # a condition, and the state of `column` that it excludes

    @classmethod
    def discover(
        cls, data: TableRows, fixed_columns: frozenset[str] = frozenset(), offset_columns: frozenset[str] = frozenset()
    ) -> list[Self]:
        """Only test `fixed_columns` as conditions, and only whether `offset_columns` are missing."""
        table = data.table
        names = table.get_columns_of_type(*CATEGORICAL_TYPES) + table.get_columns_of_type(*NUMERIC_TYPES, *DATE_TYPES)
        fixed = {*fixed_columns, *data.axis_columns, *filter(None, [table.kind])}
        outcome = data.schema.outcome.column if data.schema.outcome else None
        # A column with few values tends to govern the others, and one with many nulls to depend on them.
        names = [name for name in names if name not in data.derived_columns and name != table.rank]
        names.sort(
            key=lambda name: (
                name not in fixed,
                name != outcome,
                round(data.rows[name].null_count() / max(len(data.rows), 1), 1),
            )
        )
        states = [State(column, None, is_negated) for column in (IS_FIRST, IS_LAST) for is_negated in (False, True)]
        states = states if _has_distinct_times(data) else []
        for name in names:
            states += [state for state in list_states(data, name) if state.value is None or name not in offset_columns]
        states = states[:_MAX_STATE_COUNT]
        is_target = np.array([state.column in table.columns and state.column not in fixed for state in states], bool)
        if not is_target.any() or len({state.column for state in states}) < 2:
            return []
        pairs: dict[str, list[tuple[State, State]]] = {}
        for pair in _find_excluded_pairs(data, states, is_target):
            violations = data.evaluate(pair[0].evaluate(data) & pair[1].evaluate(data))
            # A combination that enough patients have is real, however unlikely.
            if not data.has_support(violations) and _describe_pair(data, *pair) not in data.schema.unenforced:
                pairs.setdefault(pair[1].column, []).append(pair)
        return [cls(column=name, pairs=column_pairs) for name, column_pairs in pairs.items()]

    def is_violated(self, data: TableRows) -> pl.Expr:
        return pl.any_horizontal(first.evaluate(data) & second.evaluate(data) for first, second in self.pairs)

    def enforce(self, data: TableRows) -> TableRows:
        """Give a violating row the value of a nearby valid one under the same conditions, or else any valid value."""
        is_violation = self.is_violated(data)
        if not data.evaluate(is_violation).any():
            return data
        columns = [name for name in (self.column, self.column + NON_NUMERIC_SUFFIX) if name in data.rows.columns]
        conditions = {str(index): state.evaluate(data) for index, state in enumerate(dict(self.pairs))}
        rows = data.rows.select(pl.col(filter(None, [data.table.kind])), **conditions, __valid=~is_violation)
        donor = pl.when("__valid").then(_INDEX).forward_fill().backward_fill().over(rows.columns[:-1])
        donors = rows.with_row_index(_INDEX).select(donor.fill_null(pl.col(_INDEX))).to_series()
        data = data.with_columns(*data.rows[columns][donors])
        candidates = data.rows[columns].unique(maintain_order=True).head(MAX_VALUE_STATES)
        for candidate in [*candidates.iter_slices(1), candidates.clear(1)]:
            if not (violations := data.evaluate(is_violation)).any():
                break
            trial = data.with_columns(*(cells.new_from_index(0, len(data.rows)) for cells in candidate))
            is_corrected = violations & ~trial.evaluate(is_violation)
            data = data.with_columns(*(trial.rows[name].zip_with(is_corrected, data.rows[name]) for name in columns))
        return data

    def find_violations(self, data: TableRows) -> Violations:
        return {
            _describe_pair(data, condition, state): data.evaluate(
                pl.when(condition.evaluate(data)).then(state.evaluate(data))
            )
            for condition, state in self.pairs
        }


def replace_conflicting_rows(data: TableRows, exclusions: list[Exclusion]) -> TableRows:
    """Copy a nearby valid row over each one whose conditions leave some column no valid value.

    An event gets all values, from its own event type if possible. A patient gets only the columns of `exclusions`.
    """
    is_violation = pl.any_horizontal(False, *(exclusion.is_violated(data) for exclusion in exclusions))
    if not data.evaluate(is_violation).any():
        return data
    donor = pl.when(~pl.col("__violation")).then(_INDEX).forward_fill().backward_fill()
    rows = data.rows.with_columns(__violation=is_violation).with_row_index(_INDEX)
    positions = [State(name, None).evaluate(data).alias(name) for name in (IS_FIRST, IS_LAST)] * (
        data.get_time() is not None
    )
    group_columns = [*filter(None, [data.table.kind]), *positions]
    donors = rows.select(pl.coalesce(*([donor.over(group_columns)] if group_columns else []), donor, _INDEX))
    names = {state.column for exclusion in exclusions for pair in exclusion.pairs for state in pair} - set(
        data.axis_columns
    )
    return data.copy_values(donors.to_series().to_numpy(), sorted(names) if data.name == data.schema.patients else None)


def _describe_pair(data: TableRows, condition: State, state: State) -> str:
    return f"if {condition.describe(data)} then {state._replace(is_negated=not state.is_negated).describe(data)}"


def _has_distinct_times(data: TableRows) -> bool:
    """Return whether a patient's rows have an order that their times show."""
    time = data.get_time()
    return time is not None and data.rows.select(PATIENT, time).n_unique() >= MIN_CONFORMING_FRACTION * len(data.rows)


def _find_excluded_pairs(data: TableRows, states: list[State], is_target: Array) -> list[tuple[State, State]]:
    """Return, for each target state, a few earlier states that between them cover the rows in which it cannot occur."""
    stride = 1 + len(data.rows) * len(states) // _SAMPLE_CELL_COUNT
    data = replace(data, rows=data.rows.filter(pl.col(PATIENT) % stride == 0))
    indicators, row_count = build_indicators(data, states), len(data.rows)
    matrix = indicators.astype(np.float32)
    observed, row_counts = matrix.T @ matrix, matrix.sum(0)
    patients = data.rows[PATIENT].rank("dense").to_numpy() - 1
    patient_rows = sparse.csr_array((np.ones(row_count, np.float32), (patients, np.arange(row_count))))
    patient_counts = (patient_rows @ matrix > 0).sum(0)
    # A patient's rows are correlated, so the evidence is no more than that of one row from each.
    expected = np.minimum(
        np.outer(row_counts, row_counts) / row_count, np.outer(patient_counts, patient_counts) / patient_rows.shape[0]
    )
    min_surprisal = get_min_surprisal(len(states) ** 2 // 2)
    column_ids = np.cumsum(
        [first.column != second.column for first, second in zip(states, [states[0], *states], strict=False)]
    )
    is_excluded = (expected >= min_surprisal + _MIN_CHANCE_RATIO * observed) & (column_ids[:, None] < column_ids)
    is_excluded &= observed <= (1 - MIN_CONFORMING_FRACTION) * row_counts[:, None]
    pairs = list(_find_unequal_values(states, is_target, observed, expected, min_surprisal))
    missing_masks: dict[str, Array] = {}  # by column: the rows in which it is known to be missing
    for target in np.flatnonzero(is_excluded.any(0) & is_target):
        state, conditions = states[target], np.flatnonzero(is_excluded[:, target])
        candidates, is_open = (
            matrix[:, conditions],
            1 - missing_masks.get(state.column, np.zeros(row_count, np.float32)),
        )
        for _ in range(_MAX_CONDITIONS):
            # The rows that an earlier condition covers are no evidence, and the state is denser in the others.
            surprisals = (is_open @ candidates) * expected[conditions, target] / row_counts[conditions]
            if surprisals.max() * row_count <= min_surprisal * is_open.sum():
                break
            pairs.append((states[conditions[surprisals.argmax()]], state))
            is_open *= 1 - candidates[:, surprisals.argmax()]
        if state.value is None and state.is_negated:
            missing_masks[state.column] = 1 - is_open
    return list(dict.fromkeys(pairs))


def _find_unequal_values(
    states: list[State], is_target: Array, observed: Array, expected: Array, min_surprisal: float
) -> Iterator[tuple[State, State]]:
    """Yield the equal values of two columns that never agree, such as two wards: the evidence of all values adds up."""
    indices_by_value = defaultdict(list)
    for index, state in enumerate(states):
        if isinstance(state.value, str):
            indices_by_value[state.value].append(index)
    cells = defaultdict(list)
    for indices in indices_by_value.values():
        for first, second in combinations(indices[:_MAX_CONDITIONS], 2):
            cells[states[first].column, states[second].column].append((first, second))
    for pairs in cells.values():
        firsts, seconds = np.array(pairs).T
        if (
            is_target[seconds[0]]
            and not observed[firsts, seconds].any()
            and expected[firsts, seconds].sum() >= min_surprisal
        ):
            yield from ((states[first], states[second]) for first, second in pairs)
