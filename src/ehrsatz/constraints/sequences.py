"""The order of a patient's rows: first and last event types, and transitions that never occur."""

from typing import Self

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import find_run_starts
from ehrsatz.cohort import PATIENT
from ehrsatz.constraints.base import (
    MIN_CONFORMING_FRACTION,
    Invariant,
    TableRows,
    Violations,
    format_value,
    get_min_surprisal,
)
from ehrsatz.constraints.states import list_states

_MAX_TIED_FRACTION = 0.3  # with more simultaneous rows, a table holds panels and not a sequence of states
MAX_STATE_COUNT = 25  # with more event types, a table holds codes, whose transitions are only unlikely
_MAX_OTHER_COLUMNS, _MAX_OTHER_STATE_COUNT, _MAX_OTHER_ROW_COUNT = 6, 8, 20_000  # beside the event type column
_MAX_BOUNDARY_STATES = 4
_MIN_CHANCE_RATIO = 20
_REPLACEMENT_COST = 0.8  # removing a row costs 1
_ROW, _STATE = "__row_index", "__state"


class StateSequence(Invariant, frozen=True):
    """The event types of a patient's or a visit's timed rows follow an automaton.

    A state is an index into `event_types`. One more stands for every other type, and the last for the start or end.
    """

    column: str | None = None  # by default, the table's event type column
    scope: str | None = None  # the visit key, if each visit has its own sequence
    event_types: list[str]  # in the order of simultaneous rows
    forbidden: list[tuple[int, int]]  # transitions

    @classmethod
    def discover(cls, data: TableRows) -> list[Self]:
        """Try the event type column, then a few others. A sequence decides which rows exist, so a table has one."""
        table = data.table
        if (time := data.get_time()) is None:
            return []
        names = [name for name in table.get_columns_of_type("category", "code") if name != table.kind]
        names = [
            name
            for name in names
            if data.rows[name].n_unique() <= _MAX_OTHER_STATE_COUNT and not data.rows[name].has_nulls()
        ]
        sample = data.with_rows(data.rows.filter(pl.col(PATIENT) % (1 + len(data.rows) // _MAX_OTHER_ROW_COUNT) == 0))
        for name in [*filter(None, [table.kind]), *names[:_MAX_OTHER_COLUMNS]]:
            if data.rows[name].n_unique() > 1 and (
                sequence := cls._discover_column(data if name == table.kind else sample, name, time)
            ):
                return [sequence]
        return []

    @classmethod
    def _discover_column(cls, data: TableRows, name: str, time: pl.Expr) -> Self | None:
        table = data.table
        visit = table.visit if data.name != data.schema.visits else None
        event_types = [str(state.value) for state in list_states(data, name) if state.value is not None]
        event_types = sort_event_types(data, name, event_types)
        is_tied = data.rows.drop_nulls(table.time).select(pl.len().over(PATIENT, time) > 1).to_series()
        has_transitions = is_tied.sum() <= _MAX_TIED_FRACTION * len(is_tied)
        has_transitions &= data.rows[name].n_unique() <= MAX_STATE_COUNT
        for scope in [visit, None] if visit and data.rows[visit].count() > len(data.rows) / 2 else [None]:
            sequence = cls(column=name, scope=scope, event_types=event_types, forbidden=[])
            forbidden = sequence._find_forbidden_transitions(data, has_transitions)
            # A column that merely never changes is a `GroupConstant`, and one that never repeats a `UniqueKey`.
            is_ordered = any(len(event_types) + 1 in pair for pair in forbidden) and has_transitions
            if any(source != target for source, target in forbidden) and (name == table.kind or is_ordered):
                return sequence.model_copy(update={"forbidden": forbidden})
        return None

    def _get_column(self, data: TableRows) -> str:
        return self.column or data.table.kind or ""

    def _find_forbidden_transitions(self, data: TableRows, has_transitions: bool) -> list[tuple[int, int]]:
        rows, states, is_start = self._sort_rows(data)
        boundary, patients = len(self.event_types) + 1, rows[PATIENT].to_numpy()
        is_end = np.roll(is_start, -1)
        sources = np.concatenate([np.where(is_start, boundary, np.roll(states, 1)), states[is_end]])
        targets = np.concatenate([states, np.full(is_end.sum(), boundary)])
        # Each patient counts once for a transition, as a patient's rows are correlated.
        shape = boundary + 1, boundary + 1
        cells = np.unique(
            np.concatenate([patients, patients[is_end]]).astype(np.int64) * shape[0] ** 2 + sources * shape[0] + targets
        )
        counts = np.bincount(cells % shape[0] ** 2, minlength=shape[0] ** 2).reshape(shape)
        expected = np.outer(counts.sum(1), counts.sum(0)) / max(int(counts.sum()), 1)
        is_forbidden = expected >= get_min_surprisal(counts.size) + _MIN_CHANCE_RATIO * counts
        is_forbidden &= counts < max(data.min_support, 1)
        # A state that nothing follows, or precedes, has the evidence of all its transitions.
        for inner_counts, inner_expected, flags in (
            (counts, expected, is_forbidden),
            (counts.T, expected.T, is_forbidden.T),
        ):
            is_outermost = ~inner_counts[:boundary, :boundary].any(1)
            is_outermost &= inner_expected[:boundary, :boundary].sum(1) >= get_min_surprisal(counts.size)
            flags[:boundary, : boundary - 1] |= is_outermost[:, None]
        is_forbidden[:boundary, :boundary] &= has_transitions
        # Sequences start, or end, in a few states that enough patients have, or else anywhere.
        for line in (np.s_[boundary, :boundary], np.s_[:boundary, boundary]):
            is_usual = counts[line] >= max(data.min_support, 1)
            is_limited = is_usual.sum() <= _MAX_BOUNDARY_STATES and not is_usual[-1]
            is_limited &= counts[line][is_usual].sum() >= MIN_CONFORMING_FRACTION * counts[line].sum()
            min_expected = get_min_surprisal(counts.size) + _MIN_CHANCE_RATIO * counts[line][~is_usual].sum()
            is_forbidden[line] = ~is_usual & is_limited & (expected[line][~is_usual].sum() >= min_expected)
        is_forbidden[boundary, boundary] = False
        sequence = self.model_copy(update={"forbidden": [tuple(pair) for pair in np.argwhere(is_forbidden).tolist()]})
        return [pair for pair in sequence.forbidden if sequence._describe(data, *pair) not in data.schema.unenforced]

    def _sort_rows(self, data: TableRows) -> tuple[pl.DataFrame, Array, Array]:
        """Return the timed rows in sequence with their `_ROW` indices, their states, and which start a sequence."""
        indices = {event_type: index for index, event_type in enumerate(self.event_types)}
        kind, time = pl.col(self._get_column(data)).cast(pl.String), data.get_time()
        state = kind.replace_strict(indices, default=len(indices), return_dtype=pl.Int64).fill_null(len(indices))
        group_columns = [PATIENT, *filter(None, [self.scope])]
        rows = data.rows.select(*group_columns, state.alias(_STATE), __order=time).with_row_index(_ROW).drop_nulls()
        rows = rows.sort(*group_columns, "__order", _STATE, _ROW)
        return (
            rows,
            rows[_STATE].to_numpy(),
            find_run_starts(rows.select(pl.struct(group_columns).rle_id()).to_series().to_numpy()),
        )

    def _build_matrix(self) -> Array:
        is_forbidden = np.zeros((len(self.event_types) + 2,) * 2, bool)
        is_forbidden[tuple(np.array(self.forbidden, int).reshape(-1, 2).T)] = True
        return is_forbidden

    def get_min_length(self) -> int:
        """Return 1 if a single row can be a valid sequence, and otherwise 2."""
        is_forbidden = self._build_matrix()
        return 1 + bool((is_forbidden[-1, :-1] | is_forbidden[:-1, -1]).all())

    def enforce(self, data: TableRows) -> TableRows:
        """Replace or remove the fewest rows that leave a valid sequence, and put simultaneous rows in their order.

        A replaced row keeps its time, and gets the other values of a sampled row that has the required event type.
        """
        (rows, states, is_start), is_forbidden = self._sort_rows(data), self._build_matrix()
        is_violation = is_forbidden[np.where(is_start, -1, np.roll(states, 1)), states]
        is_violation |= np.roll(is_start, -1) & is_forbidden[states, -1]
        bounds, corrected = np.append(np.flatnonzero(is_start), len(states)), states.copy()
        is_tied = ~is_start & ~find_run_starts(rows["__order"].to_numpy())
        with np.errstate(divide="ignore"):  # a more frequent state is slightly cheaper, and an absent one impossible
            costs = (
                _REPLACEMENT_COST - np.log(np.bincount(states, minlength=len(is_forbidden)) / max(len(states), 1)) / 100
            )
        for index in np.unique(np.cumsum(is_start)[is_violation] - 1):
            part = slice(bounds[index], bounds[index + 1])
            corrected[part] = _find_nearest_valid(states[part], is_tied[part], is_forbidden, costs)
        row_indices, donors = rows[_ROW].to_numpy(), np.arange(len(data.rows))
        for state in np.unique(corrected[(corrected != states) & (corrected >= 0)]):
            replaced = row_indices[(corrected == state) & (states != state)]
            donors[replaced] = np.random.default_rng(0).choice(row_indices[states == state], len(replaced))
        ranks = np.zeros(len(data.rows), np.int64)
        ranks[row_indices] = corrected
        kept = data.copy_values(donors).with_columns(pl.Series(_STATE, ranks)).rows.filter(pl.col(_STATE) >= 0)
        return data.with_rows(kept.sort(PATIENT, data.get_time(), _STATE, maintain_order=True).drop(_STATE))

    def find_violations(self, data: TableRows) -> Violations:
        rows, states, is_start = self._sort_rows(data)
        boundary, violations = len(self.event_types) + 1, dict[str, pl.Series]()
        previous, is_end = np.where(is_start, boundary, np.roll(states, 1)), np.roll(is_start, -1)
        for source, target in self.forbidden:
            applies, is_violation = (
                (is_end, states == source) if target == boundary else (previous == source, states == target)
            )
            flags = pl.Series([None], dtype=pl.Boolean).new_from_index(0, len(data.rows))
            flags = flags.scatter(rows[_ROW].filter(applies), is_violation[applies])
            statement = self._describe(data, source, target)
            earlier = violations.get(statement, flags)
            violations[statement] = flags | earlier
        return violations

    def _describe(self, data: TableRows, source: int, target: int) -> str:
        """Return a transition's statement. Those of the first and of the last row share one each."""
        name, boundary = data.format_name(self._get_column(data)), len(self.event_types) + 1
        scope = f" in each {data.format_name(self.scope)}" if self.scope else ""
        if boundary in (source, target):
            is_forbidden = self._build_matrix()[boundary] if source == boundary else self._build_matrix()[:, boundary]
            values = (
                format_value(value) for value, flag in zip(self.event_types, is_forbidden, strict=False) if not flag
            )
            return f"{'first' if source == boundary else 'last'}({name}) in ({', '.join(values)}){scope}"
        first, second = (
            f"= {format_value(self.event_types[state])}" if state < len(self.event_types) else "is infrequent"
            for state in (source, target)
        )
        return f"never previous({name}) {first} and {name} {second}{scope}"


def sort_event_types(data: TableRows, name: str, event_types: list[str]) -> list[str]:
    """Return those `event_types` that column `name` has in timed rows, in the order of simultaneous rows."""
    table, time = data.table, pl.col(data.table.time or "")
    visit = table.visit if data.name != data.schema.visits else None
    ties = data.rows.drop_nulls(table.time).with_columns(
        __position=(pl.int_range(pl.len()) - (pl.len() - 1) / 2).over(PATIENT, time),
        __progress=(time.rank() / (pl.len() + 1)).over(PATIENT, *filter(None, [visit])),
    )
    # Types that are never simultaneous get the order in which they usually occur.
    positions = ties.group_by(name).agg(pl.mean("__position", "__progress").round(6))
    order = positions.sort("__position", "__progress", name)[name].to_list()
    return [str(event_type) for event_type in order if str(event_type) in event_types]


def _find_nearest_valid(states: Array, is_tied: Array, is_forbidden: Array, replacement_costs: Array) -> Array:
    """Return the valid sequence that is cheapest to reach from `states` (Viterbi), with -1 for a removed row.

    A row that `is_tied` has the time of the previous one, so its state is no lower.
    """
    all_states, penalties = np.arange(len(is_forbidden)), np.where(is_forbidden, np.inf, 0.0)
    tied_penalties = penalties + np.where(
        (all_states[:, None] > all_states) & (all_states < all_states[-1])[:, None], np.inf, 0
    )
    costs, sources = (
        np.where(all_states == all_states[-1], 0, np.inf),
        np.empty((len(states), len(all_states)), np.int8),
    )
    for index, state in enumerate(states.tolist()):
        totals = costs[:, None] + (tied_penalties if is_tied[index] else penalties)
        kept_costs = totals.min(0) + np.where(all_states == state, 0, replacement_costs)
        sources[index] = np.where(kept_costs <= costs + 1, totals.argmin(0), -1)
        costs = np.minimum(kept_costs, costs + 1)
    corrected, state = np.full(len(states), -1), (costs + penalties[:, -1]).argmin()
    for index in reversed(range(len(states))):
        if sources[index, state] >= 0:
            corrected[index], state = state, sources[index, state]
    return corrected
