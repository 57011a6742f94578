"""Columns that summarize a child table: a visit's total charge, a patient's last status, a flag for any event."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT, Schema
from ehrsatz.cohort.column import CATEGORICAL_TYPES, DATE_TYPES, NUMERIC_TYPES
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION, TableRows, Violations, format_value, get_min_surprisal
from ehrsatz.constraints.context import list_parent_links, select_parent_keys
from ehrsatz.constraints.ranges import round_between
from ehrsatz.constraints.states import State, list_states
from ehrsatz.constraints.terms import list_class_columns
from ehrsatz.constraints.time_axis import Frames, round_values

_SAMPLE_ROW_COUNT, _MAX_CHILD_COLUMNS, _MAX_TARGET_COUNT = 20_000, 40, 300
_MAX_CONDITIONS, _MAX_CONDITIONAL_COLUMNS = 30, 2

type _Label = str | float


class Threshold(BaseModel, frozen=True, extra="forbid"):
    """A flag that is `above` where a summary is at least `limit`, and `below` elsewhere."""

    limit: float
    below: _Label
    above: _Label


class Aggregate(BaseModel, frozen=True, extra="forbid"):
    """`column` is `function` of `operand` over a row's children in `child_table`. It is computed after decoding.

    Its methods are those of an `Invariant`, and also take all `tables`.
    """

    column: str
    function: Literal["count", "sum", "min", "max", "mean", "first", "last", "n_unique"]
    child_table: str
    operand: str | None = None  # None for "count"
    condition: State | None = None  # of the children that count
    threshold: Threshold | None = None
    sets_nulls: bool = False  # the column is null exactly where the children give no value

    @classmethod
    def discover(cls, data: TableRows, tables: Frames) -> list[Self]:
        names = data.table.get_columns_of_type(*NUMERIC_TYPES, *DATE_TYPES, *CATEGORICAL_TYPES)
        names = [name for name in names if name not in (data.table.rank, data.table.kind)]
        targets = [name for name in names if data.get_column(name).type != "label" and not _has_remarks(data, name)][
            :_MAX_TARGET_COUNT
        ]
        aggregates: dict[str, Self] = {}
        for child_name in _list_children(data.schema, data.name, tables) if targets else []:
            is_sampled = pl.col(PATIENT) % (1 + max(len(data.rows), len(tables[child_name])) // _SAMPLE_ROW_COUNT) == 0
            sample = data.with_rows(data.rows.filter(is_sampled))
            children = replace(data, name=child_name, rows=tables[child_name].filter(is_sampled))
            candidates = [cls(column="", child_table=child_name, **fields) for fields in _list_candidates(children)]
            summaries = _summarize(sample, children.rows, candidates)
            values = summaries.select(_to_number(cells) for cells in summaries).to_numpy()
            min_count = get_min_surprisal(len(targets) * len(candidates)) + data.min_support
            for name in (name for name in targets if name not in aggregates):
                is_valid = np.array([candidate.can_set(data, children, name) for candidate in candidates])
                if found := _find_threshold(sample, name, values, candidates, children, min_count):
                    aggregates[name] = candidates[found[0]].model_copy(update={"column": name, "threshold": found[1]})
                elif (index := _find_equal_summary(sample, name, values, is_valid, min_count)) is not None:
                    is_null = sample.rows[name].is_null()
                    mismatch_count = (is_null != summaries[:, index].is_null()).sum()
                    sets_nulls = mismatch_count <= (1 - MIN_CONFORMING_FRACTION) * int(is_null.sum()) and is_null.any()
                    update = {"column": name, "sets_nulls": sets_nulls and name not in data.axis_columns}
                    aggregates[name] = candidates[index].model_copy(update=update)
        return list(aggregates.values())

    def can_set(self, data: TableRows, children: TableRows, name: str) -> bool:
        """Return whether the summary has the type of column `name`. A start or an end is its children's extreme."""
        target = data.get_column(name)
        if name in data.axis_columns:
            is_time = self.operand is not None and self.operand in (children.table.time, children.table.end)
            function = "min" if name in (data.table.time, data.schema.index_date) else "max"
            if not is_time or self.condition or self.function != function or data.name == data.schema.visits:
                return False
        if not self.operand or self.function == "n_unique":
            return target.type in NUMERIC_TYPES
        kinds = [(c.type in DATE_TYPES, c.type in NUMERIC_TYPES) for c in (target, children.get_column(self.operand))]
        return kinds[0] == kinds[1]

    def is_class(self, data: TableRows) -> bool:
        """Return whether the column is a flag or a category, which other constraints may have as their condition."""
        return self.threshold is not None or data.get_column(self.column).type in CATEGORICAL_TYPES

    def to_encoded(self, data: TableRows, values: pl.Series) -> pl.Expr:
        """Return the column of encoded `data` with the classes of `values` or, if it is no class, with their nulls."""
        encoded = pl.when(values.is_not_null()).then(pl.col(self.column).fill_null(0))
        return pl.lit(values) if self.is_class(data) else encoded.alias(self.column)

    def evaluate(self, data: TableRows, tables: Frames) -> pl.Series:
        """Return each row's aggregate, or its own value where that is null or its children give none."""
        cells = pl.col(self.column)
        if self.child_table not in tables:
            return data.rows[self.column]
        value = pl.lit(_summarize(data, tables[self.child_table], [self]).to_series())
        if flag := self.threshold:
            value = (
                pl.when(value >= flag.limit).then(pl.lit(flag.above)).when(value < flag.limit).then(pl.lit(flag.below))
            )
        elif not self.is_class(data):
            value = round_values(value, data.get_column(self.column))
        value = value if self.sets_nulls else pl.when(cells.is_not_null()).then(value.fill_null(cells))
        return data.evaluate(value).alias(self.column)

    def find_violations(self, data: TableRows, tables: Frames) -> Violations:
        children, name = replace(data, name=self.child_table), data.format_name(self.column)
        operand = children.format_name(self.operand) if self.operand else self.child_table
        summary = f"{self.function}({operand}{f' where {self.condition.describe(children)}' if self.condition else ''})"
        expected, cells = self.evaluate(data, tables), data.rows[self.column]
        differs = (
            expected != cells if self.is_class(data) else (expected - cells).abs() > _get_tolerance(data, self.column)
        )
        differs = differs.fill_null(expected.is_null() != cells.is_null()) if self.sets_nulls else differs
        if flag := self.threshold:
            return {f"{name} = {format_value(flag.above)} exactly if {summary} >= {format_value(flag.limit)}": differs}
        return {f"{name} = {summary}": differs}


def _has_remarks(data: TableRows, name: str) -> bool:
    """Return whether a numeric column has texts such as "<5", which a computed number would contradict."""
    return data.get_column(name).mixed and data.get_column(name).type in NUMERIC_TYPES


def _list_children(schema: Schema, table_name: str, tables: Frames) -> list[str]:
    return [name for name in tables if table_name in list_parent_links(schema, name)]


def _list_candidates(children: TableRows) -> Iterator[dict[str, Any]]:
    """Yield the fields of each summary of a child table, the simplest first."""
    table = children.table
    numbers, dates, texts = (
        [name for name in table.get_columns_of_type(*types) if name != table.rank][:_MAX_CHILD_COLUMNS]
        for types in (NUMERIC_TYPES, DATE_TYPES, ("category", "code", "boolean"))
    )
    yield {"function": "count"}
    yield from ({"function": function, "operand": name} for name in numbers + dates for function in ("min", "max"))
    yield from ({"function": function, "operand": name} for name in numbers for function in ("sum", "mean"))
    yield from ({"function": function, "operand": name} for name in numbers + texts for function in ("first", "last"))
    yield from ({"function": "n_unique", "operand": name} for name in texts)
    classes = [name for name in (table.kind, *list_class_columns(children), *numbers) if name in numbers + texts]
    classes = [name for name in dict.fromkeys(classes) if name and (name in texts or children.is_discrete(name))]
    states = [state for name in classes for state in list_states(children, name) if state.value is not None]
    measures = [name for name in numbers if name not in (*classes, table.time)][:_MAX_CONDITIONAL_COLUMNS]
    for state in states[:_MAX_CONDITIONS]:
        yield {"function": "count", "condition": state}
        for name in [table.time] if table.time in numbers + dates else []:
            yield from ({"function": function, "operand": name, "condition": state} for function in ("min", "max"))
        for function in ("min", "max", "sum", "first", "last"):
            yield from ({"function": function, "operand": name, "condition": state} for name in measures)


def _to_number(cells: pl.Series) -> pl.Series:
    """Return numbers as they are, and a number for each text, so that one matrix holds all summaries."""
    if cells.dtype != pl.String:
        return cells.cast(pl.Float64)
    return (cells.hash() // 2**12).cast(pl.Float64).set(cells.is_null(), None)


def _find_equal_summary(data: TableRows, name: str, summaries: Array, is_valid: Array, min_count: float) -> int | None:
    """Return the index of the valid column of `summaries` (rows, candidates) that column `name` equals, if any."""
    cells, indices = _to_number(data.rows[name]), np.flatnonzero(is_valid)
    if not len(indices) or not cells.count():
        return None
    differences = np.abs(summaries[:, indices] - cells.to_numpy()[:, None])
    is_match, is_compared = differences <= _get_tolerance(data, name), ~np.isnan(differences)
    # Matches at the mode are no evidence: a column of mostly zeros would pass for any rare count.
    match_counts = is_match[(cells != cells.drop_nulls().mode().min()).fill_null(False)].sum(0)
    error_counts = is_compared.sum(0) - is_match.sum(0)
    is_obeyed = error_counts <= (1 - MIN_CONFORMING_FRACTION) * np.minimum(is_compared.sum(0), 3 * match_counts)
    min_coverage = MIN_CONFORMING_FRACTION if name in data.axis_columns else 0.5
    scores = match_counts * is_obeyed * (is_compared.sum(0) >= min_coverage * cells.count())
    return int(indices[scores.argmax()]) if scores.max() >= min_count else None


def _find_threshold(
    data: TableRows, name: str, summaries: Array, candidates: Sequence[Aggregate], children: TableRows, min_count: float
) -> tuple[int, Threshold] | None:
    """Return the index of a count, minimum or maximum that separates the two values of a flag, and the rule."""
    labels = data.rows[name].drop_nulls().unique().sort().to_list()
    if len(labels) != 2 or name in data.axis_columns or data.get_column(name).type in DATE_TYPES:
        return None
    if not all(data.has_support(data.rows[name] == label) for label in labels):
        return None
    indices = [
        index
        for index, candidate in enumerate(candidates)
        if candidate.function == "count"
        or (candidate.function in ("min", "max") and children.get_column(candidate.operand or "").type in NUMERIC_TYPES)
    ]
    groups = [np.sort(summaries[(data.rows[name] == label).fill_null(False)][:, indices], 0) for label in labels]
    sizes = np.array([np.isfinite(group).sum(0) for group in groups])
    error_counts, columns = ((1 - MIN_CONFORMING_FRACTION) * sizes.min(0)).astype(int), np.arange(len(indices))
    for below, above in ((0, 1), (1, 0)):
        highs = groups[below][(sizes[below] - 1 - error_counts).clip(0), columns]
        lows = groups[above][np.minimum(error_counts, len(groups[above]) - 1), columns]
        is_separated = (highs < lows) & (sizes.min(0) >= min_count) & (2 * sizes.sum(0) >= data.rows[name].count())
        for column in np.flatnonzero(is_separated)[:1]:
            operand = candidates[indices[column]].operand
            step = 10.0 ** -children.get_column(operand).decimals if operand else 1
            limit = round_between(highs[column] + step, lows[column], step) if operand or highs[column] else 1
            return indices[column], Threshold(limit=limit, below=labels[below], above=labels[above])
    return None


def _get_tolerance(data: TableRows, name: str) -> float:
    """Return the rounding error of a column: a total may have been rounded apart from its parts."""
    column = data.get_column(name)
    return 1.01 * 10.0**-column.decimals if column.type == "decimal" else 0.5


def _summarize(data: TableRows, rows: pl.DataFrame, aggregates: Sequence[Aggregate]) -> pl.DataFrame:
    """Return a column for each of `aggregates`, whose child table has `rows`, and a row for each row of `data`."""
    children = replace(data, name=aggregates[0].child_table, rows=rows)
    link = list_parent_links(data.schema, children.name)[data.name]
    parents, keys = select_parent_keys(data.schema, data.name, link, data.rows, rows)
    order_column = children.table.time or children.table.rank
    if order_column in rows.columns and any(aggregate.function in ("first", "last") for aggregate in aggregates):
        rows = rows.sort(order_column, maintain_order=True)
    summaries = []
    for index, aggregate in enumerate(aggregates):
        cells = pl.col(aggregate.operand or PATIENT)
        cells = cells.filter(aggregate.condition.evaluate(children)) if aggregate.condition else cells
        summaries.append(getattr(cells.drop_nulls(), aggregate.function)().alias(str(index)))
    additive = [str(index) for index, item in enumerate(aggregates) if item.function in ("count", "sum", "n_unique")]
    joined = parents.join(rows.group_by(keys).agg(summaries), on=keys, how="left", maintain_order="left")
    return joined.drop(keys).with_columns(pl.col(additive).cast(pl.Float64).fill_null(0))
