"""Rows that refer to a row of another event table, or of their own.

Only whether a key is null is modeled. A sampled row refers to its patient's latest suitable row to have started, so
keys always join, and never to another patient.
"""

from typing import Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from ehrsatz.cohort import PATIENT, Schema
from ehrsatz.constraints.time_axis import TIME, Frames, TimeAxis

NON_NULL_KEY = "0"  # what is modeled in place of a foreign key
ROW_KEY = "__row_key_value"  # a real row's key, until `link_parents` removes it
VISIT = "__visit_value"  # a row's visit: its real key, or its sampled index
SAMPLED_TIME = "__sampled_time"  # a sampled row's time before it was fitted into its visit
_MIN_CONFORMING_FRACTION = 0.99
_INDEX, _TYPE, _TARGET, _PARENT_TIME, _PARENT_VISIT = "__index", "__type", "__target", "__parent_time", "__parent_visit"


class ForeignKey(BaseModel, frozen=True, extra="forbid"):
    """Which of a patient's rows a foreign key refers to."""

    parent_types: dict[str, str] = {}  # the parent's event type, by the event types that have only one
    shares_visit: bool = False  # a row and its parent belong to one visit
    step: int = -1  # for a key to its own table: -1 is the previous row, and 1 the next
    is_complete: bool = False  # for a key to its own table: it is set wherever that row exists

    @classmethod
    def discover(cls, table_name: str, column_name: str, schema: Schema, events: Frames) -> tuple[Self, pl.DataFrame]:
        """Return the pattern without `parent_types`, which are subject to the privacy threshold, and their candidates.

        The candidates have the columns `type`, `parent_type` and `patient_count`.
        """
        table, rows = schema.tables[table_name], events[table_name]
        candidates = pl.DataFrame(schema={"type": pl.String, "parent_type": pl.String, "patient_count": pl.UInt32})
        if table.columns[column_name].references == table_name:
            return cls._discover_step(rows, column_name), candidates
        pairs = _join_real_parents(table_name, column_name, schema, events).drop_nulls(_TARGET)
        visits = pairs.select(pl.col(VISIT) == pl.col(_PARENT_VISIT)).to_series().drop_nulls()
        if type_column := _get_type_column(schema, table_name):
            counts = pairs.group_by(type=type_column, parent_type=_TYPE).agg(
                pl.len(), patient_count=pl.col(PATIENT).n_unique()
            )
            is_dominant = pl.col("len") >= _MIN_CONFORMING_FRACTION * pl.col("len").sum().over("type")
            candidates = counts.filter(is_dominant).drop("len").drop_nulls().sort("type")
        return cls(shares_visit=visits.sum() >= _MIN_CONFORMING_FRACTION * len(visits) > 0), candidates

    @classmethod
    def _discover_step(cls, rows: pl.DataFrame, column_name: str) -> Self:
        rows = rows.sort(PATIENT, TIME, maintain_order=True)
        neighbors = {step: rows.select(pl.col(ROW_KEY).shift(-step).over(PATIENT)).to_series() for step in (-1, 1)}
        step = max(neighbors, key=lambda step: (neighbors[step] == rows[column_name]).sum())
        keys = rows[column_name].filter(neighbors[step].is_not_null())
        return cls(step=step, is_complete=keys.count() >= _MIN_CONFORMING_FRACTION * len(keys) > 0)

    def find_neighbors(self, rows: pl.DataFrame, column_name: str) -> pl.Series:
        """Return the index of the row that each of the sampled `rows` refers to in its own table, or null."""
        index = pl.col(_INDEX).shift(-self.step).over(PATIENT, order_by=TIME)
        return (
            rows.with_row_index(_INDEX)
            .select(pl.when(pl.col(column_name).is_not_null() | self.is_complete).then(index))
            .to_series()
        )

    def find_parents(
        self, rows: pl.DataFrame, parents: pl.DataFrame, schema: Schema, table_name: str, parent_name: str
    ) -> pl.Series:
        """Return each sampled row's index into `parents`, or null if its patient has no suitable row there."""
        type_column, parent_type_column = _get_type_column(schema, table_name), _get_type_column(schema, parent_name)
        row_type = pl.col(type_column).cast(pl.String) if type_column else pl.lit(None, pl.String)
        parent_type = pl.col(parent_type_column).cast(pl.String) if parent_type_column else pl.lit(None, pl.String)
        time = pl.col(SAMPLED_TIME).fill_null(-np.inf)
        children = rows.select(
            PATIENT,
            time,
            pl.when(self.shares_visit).then(VISIT).alias(VISIT),
            row_type.replace_strict(self.parent_types, default=None, return_dtype=pl.String).alias(_TYPE),
            row_type.alias("row_type"),
        ).with_row_index("row")
        parents = parents.select(PATIENT, time, VISIT, parent_type.alias(_TYPE)).with_row_index(_INDEX)
        indices = pl.Series([None], dtype=pl.Int64).new_from_index(0, len(rows))
        masks = {name: pl.col(name).is_not_null().alias(f"has{name}") for name in (VISIT, _TYPE)}
        for is_set, part in children.group_by(masks.values()):
            matches = _match_latest(
                part, parents, [PATIENT, *(name for name, flag in zip(masks, is_set, strict=True) if flag)]
            )
            indices.scatter(matches["row"], matches[_INDEX].cast(pl.Int64))
        return indices


def _match_latest(children: pl.DataFrame, parents: pl.DataFrame, group_columns: list[str]) -> pl.DataFrame:
    """Return each child's `row` with the `_INDEX` of its group's latest parent to have started, or else of the first.

    Simultaneous parents take turns, so that two specimens of one day each get a set of results.
    """
    ties = parents.group_by(*group_columns, SAMPLED_TIME).agg(_INDEX).sort(SAMPLED_TIME)
    matched = children.sort(SAMPLED_TIME, "row")
    for strategy in ("backward", "forward"):
        candidates = ties.rename({_INDEX: strategy})
        matched = matched.join_asof(
            candidates, on=SAMPLED_TIME, by=group_columns, strategy=strategy, check_sortedness=False
        )
    matched = matched.with_columns(pl.coalesce("backward", "forward").alias(_INDEX)).drop_nulls(_INDEX)
    matched = matched.with_columns(first=pl.col(_INDEX).list.first())
    turn = pl.int_range(pl.len()).over("first", "row_type") % pl.col(_INDEX).list.len()
    return matched.select("row", pl.col(_INDEX).list.get(turn))


def link_parents(schema: Schema, axis: TimeAxis, events: Frames) -> Frames:
    """Return the tables with `NON_NULL_KEY` for each foreign key. A row without a time or a visit gets its parent's."""
    events = dict(events)
    for name in filter(events.__contains__, schema.sort_by_references()):
        if column_name := get_time_source(schema, axis, name):
            rows = _join_real_parents(name, column_name, schema, events)
            # A row's parent is absent if it came after the end of follow-up.
            rows = rows.drop_nulls(_TARGET) if column_name == schema.tables[name].parent else rows
            events[name] = rows.with_columns(pl.col(_PARENT_TIME).alias(TIME)).select(events[name].columns)
    return {
        name: rows.drop(ROW_KEY, VISIT, strict=False).with_columns(
            pl.when(pl.col(key).is_not_null()).then(pl.lit(NON_NULL_KEY)).alias(key)
            for key in schema.tables[name].foreign_keys
        )
        for name, rows in events.items()
    }


def get_time_source(schema: Schema, axis: TimeAxis, table_name: str) -> str | None:
    """Return the foreign key through which a table that is off the time axis gets its times."""
    table = schema.tables[table_name]
    keys = [name for name in table.foreign_keys if table.columns[name].references != table_name]
    return None if table_name in axis.tables or table.visit else table.parent or next(iter(keys), None)


def _get_type_column(schema: Schema, table_name: str) -> str | None:
    """Return the event type column, unless its values are relabeled."""
    table = schema.tables[table_name]
    return table.kind if table.kind and table.columns[table.kind].type != "label" else None


def _join_real_parents(table_name: str, column_name: str, schema: Schema, events: Frames) -> pl.DataFrame:
    """Return a table's rows with the `_TARGET` table, `_TYPE`, time and visit of each one's parent, or nulls."""
    column, rows = schema.tables[table_name].columns[column_name], events[table_name]
    parents = [pl.DataFrame(schema={PATIENT: pl.UInt32, _PARENT_TIME: pl.Float64})]
    parents[0] = parents[0].with_columns(
        pl.lit(None, pl.String).alias(name) for name in (ROW_KEY, _TARGET, _TYPE, _PARENT_VISIT)
    )
    for target in filter(events.__contains__, column.referenced_tables):
        type_column = None if column.references_by else _get_type_column(schema, target)
        parents.append(
            events[target].select(
                PATIENT,
                pl.col(TIME).alias(_PARENT_TIME),
                ROW_KEY,
                pl.lit(target).alias(_TARGET),
                (pl.col(type_column) if type_column else pl.lit(None, pl.String)).alias(_TYPE),
                pl.col(VISIT).alias(_PARENT_VISIT),
            )
        )
    key_columns = [PATIENT, ROW_KEY, _TARGET]
    joined = rows.join(
        pl.concat(parents).unique(key_columns, keep="first").rename({ROW_KEY: _INDEX, PATIENT: "__parent_patient"}),
        left_on=[PATIENT, column_name, column.get_target()],
        right_on=["__parent_patient", _INDEX, _TARGET],
        how="left",
        maintain_order="left",
        coalesce=False,
    )
    return joined.drop("__parent_patient", _INDEX)
