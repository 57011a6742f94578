"""Constraints on the rows of one patient or visit: combinations that occur once, and columns that never change."""

from itertools import combinations
from typing import Self

import numpy as np
import polars as pl

from ehrsatz.cohort import PATIENT, Table
from ehrsatz.cohort.column import CATEGORICAL_TYPES, NUMERIC_TYPES, PLACEHOLDERS
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION, Invariant, TableRows, Violations, get_min_surprisal
from ehrsatz.constraints.lookups import count_explained_rows
from ehrsatz.constraints.states import State, list_states
from ehrsatz.constraints.terms import list_class_columns

_SAMPLE_ROW_COUNT, _MAX_KEY_CLASSES, _MAX_REPLACEMENT_COUNT = 50_000, 4, 4
_MIN_CHANCE_RATIO = 20  # of the violations in shuffled rows, to the observed ones


def _sample_patients(data: TableRows) -> TableRows:
    return data.with_rows(data.rows.filter(pl.col(PATIENT) % (1 + len(data.rows) // _SAMPLE_ROW_COUNT) == 0))


def _is_significant(data: TableRows, is_violation: pl.Expr, shuffled_column: str, test_count: int) -> bool:
    """Return whether few rows are violations, although many would be if one column were independent of the others."""
    violations = data.evaluate(is_violation)
    if violations.sum() > (1 - MIN_CONFORMING_FRACTION) * violations.count():
        return False
    by_chance = data.with_columns(pl.col(shuffled_column).shuffle(0)).evaluate(is_violation).fill_null(False)
    expected, observed = (
        data.rows[PATIENT].filter(mask).n_unique() for mask in (by_chance, violations.fill_null(False))
    )
    return expected >= max(2 * get_min_surprisal(test_count) + _MIN_CHANCE_RATIO * observed, data.min_support)


def follows_event_type(data: TableRows, name: str) -> bool:
    if not data.table.kind:
        return False
    type_ids, value_ids = data.rows.select(pl.col(data.table.kind, name).rank("dense").fill_null(0).cast(pl.Int64))
    return count_explained_rows(type_ids.to_numpy(), value_ids.to_numpy()) > 0


class UniqueKey(Invariant, frozen=True):
    """No two rows of a patient agree in all of `columns`. With a `condition`, this holds among its rows."""

    columns: list[str]
    condition: State | None = None
    is_primary: bool = False  # a database would reject a repeat, so nulls and placeholders count as values

    @classmethod
    def list_declared(cls, table: Table) -> list[Self]:
        """Return the key of the table's `unique` columns, unless it has the rank, whose numbering makes it hold."""
        return [cls(columns=table.unique, is_primary=True)] * bool(table.unique and table.rank not in table.unique)

    @classmethod
    def discover(cls, data: TableRows) -> list[Self]:
        """Find the minimal keys among the visit, the time and the event type, and the types that occur only once."""
        table, data = data.table, _sample_patients(data)
        visit = table.visit if data.name != data.schema.visits else None
        names = list(filter(None, [visit, table.time, table.kind]))
        keys: list[Self] = []
        for columns in (columns for size in (1, 2, 3) for columns in combinations(names, size)):
            key = cls(columns=list(columns))
            # Shuffling a visit's key would part it from its patient, so the test would pass by construction.
            is_minimal = not any(set(other.columns) <= set(columns) for other in keys) and columns[-1] != visit
            if is_minimal and _is_significant(data, key._is_repeat(data), columns[-1], 7):
                keys.append(key)
        # A class, such as the eye, may complete a key.
        for name in [name for name in list_class_columns(data, "integer") if name != table.kind][:_MAX_KEY_CLASSES]:
            for scope in (None, *filter(None, [visit, table.time])):
                key = cls(columns=[*filter(None, [scope]), name])
                is_minimal = not any(set(other.columns) <= set(key.columns) for other in keys)
                keys += [key] * (is_minimal and _is_significant(data, key._is_repeat(data), name, 3 * _MAX_KEY_CLASSES))
        if table.kind and not any(key.columns == [table.kind] for key in keys):
            states = [state for state in list_states(data, table.kind) if state.value is not None]
            repeated_types = set(
                data.rows[table.kind].filter(~data.evaluate(pl.struct(PATIENT, table.kind).is_first_distinct()))
            )
            candidates = [cls(columns=[], condition=state) for state in states if state.value not in repeated_types]
            keys += [key for key in candidates if _is_significant(data, key._is_repeat(data), table.kind, len(states))]
        for name in [name for name in list_class_columns(data) if name != table.kind][:_MAX_KEY_CLASSES]:
            states = [state for state in list_states(data, name) if state.value is not None]
            for state in states * all(name not in key.columns for key in keys):
                candidates = [
                    cls(columns=[*filter(None, [key])], condition=state) for key in dict.fromkeys([None, visit])
                ]
                test_count = 4 * _MAX_KEY_CLASSES * len(states)
                keys += [key for key in candidates if _is_significant(data, key._is_repeat(data), name, test_count)][:1]
        return keys

    def _is_repeat(self, data: TableRows) -> pl.Expr:
        applies = pl.all_horizontal(
            self.condition.evaluate(data) if self.condition else True,
            # Different rare codes may have become the same placeholder.
            ~pl.col(kind).cast(pl.String).is_in(PLACEHOLDERS)
            if (kind := data.table.kind) in self.columns and kind
            else True,
            pl.col(PATIENT, *self.columns).is_not_null(),
        )
        values = pl.struct(PATIENT, *self.columns, __applies=applies)
        return pl.when(applies | self.is_primary).then(~values.is_first_distinct())

    def enforce(self, data: TableRows) -> TableRows:
        """Remove each row that repeats an earlier one, unless another class in its place makes it distinct."""
        is_repeat = self._is_repeat(data).fill_null(False)
        names = [*self.columns, *([self.condition.column] if self.condition else [])]
        is_replaceable = data.table.time not in names and not set(names).isdisjoint(list_class_columns(data))
        is_replaceable &= not self.is_primary  # its classes may say what its other columns refer to
        position = pl.int_range(pl.len()).over(PATIENT, order_by=data.get_time())
        for seed in range(_MAX_REPLACEMENT_COUNT if is_replaceable and data.table.kind not in names else 0):
            if not (repeats := data.evaluate(is_repeat)).any():
                break
            # A donor has the same position in its own patient's record.
            rows = data.rows.select(index=pl.row_index(), position=position, is_repeat=repeats)
            donor = pl.when("is_repeat").then(pl.col("index").shuffle(seed).over("position")).otherwise("index")
            data = data.copy_values(rows.select(donor).to_series().to_numpy())
        return data.with_rows(data.rows.filter(~is_repeat))

    def find_violations(self, data: TableRows) -> Violations:
        parts = [*map(data.format_name, self.columns), *([self.condition.describe(data)] if self.condition else [])]
        subject = ", ".join(parts)
        return {f"once({subject})": data.evaluate(self._is_repeat(data))}


class GroupConstant(Invariant, frozen=True):
    """A column that is the same in all rows of a patient or, with a `scope`, of a visit or a parent row."""

    column: str
    scope: str | None = None
    copies_row: bool = False  # the column follows from others, so a row can only change it by changing them all

    @classmethod
    def discover(cls, data: TableRows, dependent_columns: frozenset[str] = frozenset()) -> list[Self]:
        table, data = data.table, _sample_patients(data)
        scopes = [None, *filter(None, [table.visit if data.name != data.schema.visits else None, table.parent])]
        excluded = {*data.derived_columns, *data.axis_columns, table.kind}
        names = [name for name in table.get_columns_of_type(*CATEGORICAL_TYPES, *NUMERIC_TYPES) if name not in excluded]
        names = [
            name for name in names if not table.columns[name].mixed and data.rows[name].drop_nulls().n_unique() > 1
        ]
        constants: dict[str, Self] = {}
        for scope in scopes if names else []:
            # One pass finds the few columns that are worth a test.
            counts = data.rows.group_by(PATIENT, *filter(None, [scope])).agg(pl.col(names).drop_nulls().n_unique() > 1)
            for name in (name for name in names if counts[name].sum() <= 0.02 * len(counts) and name not in constants):
                constant = cls(
                    column=name, scope=scope, copies_row=name in dependent_columns or follows_event_type(data, name)
                )
                if _is_significant(data, constant._differs(), name, len(names) * len(scopes)):
                    constants[name] = constant
        return list(constants.values())

    def _get_first_value(self) -> pl.Expr:
        group_columns = [PATIENT, *filter(None, [self.scope])]
        first_value = pl.col(self.column).drop_nulls().first().over(group_columns)
        return pl.when(pl.all_horizontal(pl.col(*group_columns, self.column).is_not_null())).then(first_value)

    def _differs(self) -> pl.Expr:
        return pl.col(self.column) != self._get_first_value()

    def enforce(self, data: TableRows) -> TableRows:
        """Give a group its first row's value. With `copies_row`, a row gets all values of a row that has that one."""
        if not self.copies_row:
            return data.with_columns(self._get_first_value().fill_null(pl.col(self.column)).alias(self.column))
        targets, donors = data.evaluate(self._get_first_value()), np.arange(len(data.rows))
        differs = data.evaluate(self._differs()).fill_null(False)
        for value in targets.filter(differs).unique(maintain_order=True):
            candidates, indices = (
                (data.rows[self.column] == value).arg_true(),
                (differs & (targets == value)).arg_true(),
            )
            donors[indices] = np.random.default_rng(0).choice(candidates.to_numpy(), len(indices))
        return data.copy_values(donors)

    def find_violations(self, data: TableRows) -> Violations:
        scope = data.format_name(self.scope) if self.scope else "patient"
        return {f"{data.format_name(self.column)} is constant in each {scope}": data.evaluate(self._differs())}
