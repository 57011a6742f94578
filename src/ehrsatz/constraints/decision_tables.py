"""A class that follows from two or three others together: a stage from T, N and M, a death without relapse."""

import math
from typing import Self

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.column import CATEGORICAL_TYPES, DATE_TYPES, NUMERIC_TYPES
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION, Invariant, TableRows, Violations, get_min_surprisal
from ehrsatz.constraints.dependencies import Dependencies, sort_steps
from ehrsatz.constraints.states import State

_MAX_VALUE_COUNT, _MAX_INPUT_COUNT, _MAX_COLUMN_COUNT, _BEAM_WIDTH = 12, 3, 120, 2
_SAMPLE_ROW_COUNT = 3000
_MAX_IMPURITY_RATIO = 0.97  # to the Gini impurity without inputs; a weaker input is not extended
_MIN_COVERAGE = 0.5  # of the rows, by combinations that enough patients have

type _Value = str | float | bool | None


class DecisionTable(Invariant, frozen=True):
    column: str
    inputs: list[str]
    presence_inputs: list[str]  # those of `inputs` of which only whether they are present counts
    cases: list[
        list[_Value]
    ]  # the inputs' values and then the column's, for each combination that enough patients have

    @classmethod
    def discover(
        cls, data: TableRows, fixed_columns: frozenset[str] = frozenset(), offset_columns: frozenset[str] = frozenset()
    ) -> list[Self]:
        """No table sets one of `fixed_columns`, or reads more of `offset_columns` than their presence."""
        names = data.table.get_columns_of_type(*CATEGORICAL_TYPES, *NUMERIC_TYPES, *DATE_TYPES)
        names = [name for name in names if name not in (*data.derived_columns, data.table.rank, data.table.time)]
        names = [name for name in names if data.get_column(name).type != "label" and not data.get_column(name).mixed]
        sample = data.rows.gather_every(1 + len(data.rows) // _SAMPLE_ROW_COUNT)
        classes = [
            name
            for name in names
            if name not in (*offset_columns, *data.axis_columns) and data.get_column(name).type not in DATE_TYPES
            if 1 < sample[name].n_unique() <= _MAX_VALUE_COUNT
        ][:_MAX_COLUMN_COUNT]
        optional = [name for name in names if name not in classes and 0 < sample[name].null_count() < len(sample)]
        names = [*classes, *optional[:_MAX_COLUMN_COUNT]]
        if len(names) < 3:
            return []
        views = (pl.col(name) if name in classes else pl.col(name).is_null() for name in names)
        ids = sample.select(view.rank("dense").fill_null(0) for view in views).to_numpy().astype(np.int64)
        tables, dependencies = [], Dependencies()
        for name in (name for name in classes[::-1] if name not in (*fixed_columns, data.table.kind)):
            dependents = dependencies.list_dependents(name)
            allowed = [index for index, other in enumerate(names) if other not in dependents]
            inputs = [names[allowed[index]] for index in _search_inputs(ids[:, allowed], ids[:, names.index(name)])]
            table = cls(column=name, inputs=inputs, presence_inputs=[n for n in inputs if n in optional], cases=[])
            if inputs and (fitted := table._fit_cases(data)):
                tables.append(fitted)
                dependencies.add(name, inputs)
        return sort_steps(tables)

    def with_cases(self, data: TableRows) -> Self:
        """Return the table with the most frequent value of each combination, if enough patients have it."""
        rows = data.rows.select(PATIENT, *self._list_views(), self.column)
        counts = rows.group_by(*self.inputs, self.column).agg(__rows=pl.len(), __patients=pl.col(PATIENT).n_unique())
        counts = counts.sort("__rows", *self.inputs, self.column, descending=True)
        cases = counts.unique(self.inputs, keep="first", maintain_order=True)
        cases = cases.filter(pl.col("__patients") >= data.min_support)
        return self.model_copy(update={"cases": [list(row) for row in cases.select(*self.inputs, self.column).rows()]})

    def _fit_cases(self, data: TableRows) -> Self | None:
        table = self.with_cases(data)
        differs = data.evaluate(table._differs(data))
        if (~differs).sum() < _MIN_COVERAGE * len(differs) or len({case[-1] for case in table.cases}) < 2:
            return None
        is_obeyed = differs.sum() <= (1 - MIN_CONFORMING_FRACTION) * differs.count() and not data.has_support(differs)
        return table if is_obeyed else None

    def list_inputs(self) -> list[str]:
        return self.inputs

    def _list_views(self) -> list[pl.Expr]:
        return [pl.col(name).is_not_null() if name in self.presence_inputs else pl.col(name) for name in self.inputs]

    def _look_up(self, data: TableRows) -> pl.DataFrame:
        """Return the expected `column` of each row, and `__is_known`."""
        keys = data.rows.select(self._list_views())
        schema = {**keys.schema, self.column: data.rows[self.column].dtype}
        cases = pl.DataFrame(self.cases, schema, orient="row").with_columns(__is_known=True)
        return keys.join(cases, self.inputs, "left", nulls_equal=True, maintain_order="left")

    def _differs(self, data: TableRows) -> pl.Expr:
        expected = self._look_up(data)
        return pl.when(expected["__is_known"]).then(pl.col(self.column).ne_missing(expected[self.column]))

    def enforce(self, data: TableRows) -> TableRows:
        expected = self._look_up(data)
        value = pl.when(expected["__is_known"]).then(expected[self.column]).otherwise(self.column)
        return data.with_columns(value.alias(self.column))

    def find_violations(self, data: TableRows) -> Violations:
        names = [
            State(name, None, is_negated=True).describe(data)
            if name in self.presence_inputs
            else data.format_name(name)
            for name in self.inputs
        ]
        return {
            f"{data.format_name(self.column)} follows from ({', '.join(names)})": data.evaluate(self._differs(data))
        }


def _search_inputs(ids: Array, target: Array) -> list[int]:
    """Return the fewest columns of `ids` (rows, columns) that determine `target`, if it takes more than one."""
    row_count, column_count = ids.shape
    base, class_count = int(ids.max(initial=0)) + 1, int(target.max()) + 1
    baseline_errors = row_count - np.bincount(target).max()
    max_errors = (1 - MIN_CONFORMING_FRACTION) * min(row_count, 3 * baseline_errors)
    max_impurity = _MAX_IMPURITY_RATIO * (row_count - np.sum(np.bincount(target) ** 2) / row_count)
    beam: list[tuple[list[int], Array, int]] = [([], np.zeros(row_count, np.int64), baseline_errors)]
    for depth in range(1, _MAX_INPUT_COUNT + 1 if column_count > 1 else 0):
        extensions = []
        for inputs, cells, earlier_errors in beam:
            cell_count = (int(cells.max()) + 1) * base
            keys = (np.arange(column_count) * cell_count + cells[:, None] * base + ids) * class_count + target[:, None]
            shape = column_count, cell_count, class_count
            counts = np.bincount(keys.ravel(), minlength=math.prod(shape)).reshape(shape)
            sizes = counts.sum(2)
            errors, used_counts = (sizes - counts.max(2)).sum(1), (sizes > 0).sum(1)
            # A new cell explains one row whatever its class, so that is no evidence.
            evidence = earlier_errors - errors - used_counts
            is_found = (errors <= max_errors) & (evidence >= get_min_surprisal(column_count**depth))
            if (errors <= max_errors).any():
                return [*inputs, int(np.argmax(evidence * is_found))] if depth > 1 and is_found.any() else []
            impurities = (sizes - (counts**2).sum(2) / sizes.clip(1)).sum(1) + used_counts
            impurities[inputs] = np.inf
            extensions += [
                (impurities[i], [*inputs, int(i)], cells, errors[i]) for i in impurities.argsort()[:_BEAM_WIDTH]
            ]
        best = sorted(extensions, key=lambda extension: extension[0])[:_BEAM_WIDTH]
        beam = [
            (inputs, np.unique(cells * base + ids[:, inputs[-1]], return_inverse=True)[1], error_count)
            for impurity, inputs, cells, error_count in best
            if impurity < max_impurity
        ]
    return []
