"""Estimating the parameters of `encoding.preprocessing`, a stage at a time.

How columns relate is read from the first shard, which is a fair sample. What is rare is counted over all shards.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from ehrsatz.cohort import PATIENT, Cohort, Table
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.cohort.form_rows import FORM
from ehrsatz.constraints import DateOffset, FormOrder, IntervalRelation, TableRows, TimeAxis
from ehrsatz.constraints.date_offsets import is_date_capped
from ehrsatz.constraints.foreign_keys import ForeignKey
from ehrsatz.constraints.orders import Order
from ehrsatz.constraints.time_axis import END, ORIGIN, TIME, infer_time_axis
from ehrsatz.constraints.visits import find_restarting_times
from ehrsatz.encoding import preprocessing
from ehrsatz.encoding.preprocessing import PreparedShard, Preprocessing
from ehrsatz.encoding.spec import Ranks, TableConstraints
from ehrsatz.encoding.suppression import ValueFilter
from ehrsatz.inference.event_roles import find_rank_scope
from ehrsatz.rules import compile_rules
from ehrsatz.rules.merging import merge_intervals
from ehrsatz.statistics.binning import fit_bins, fit_row_count_bins
from ehrsatz.statistics.calendar_profiles import estimate_column_profiles
from ehrsatz.statistics.constraint_discovery import discover_constraints
from ehrsatz.statistics.era_tables import separate_era_tables
from ehrsatz.statistics.value_counts import ValueCounts
from ehrsatz.statistics.value_filters import estimate_value_filters

_MAX_LAST_TIME_COUNT = 100_000


def estimate_preprocessing(
    first_shard: Cohort, value_counts: ValueCounts, min_patients: int, rng: np.random.Generator
) -> tuple[Preprocessing, dict[str, Ranks]]:
    """Return the parameters without lookups, which need every shard, and how each ranked table counts its rows."""
    schema = first_shard.schema
    event_tables = [name for name in schema.event_tables if value_counts.patient_counts[name] >= min_patients]
    row_count_bins = {
        name: fit_row_count_bins(value_counts.get_row_counts(name), min_patients) for name in event_tables
    }
    parameters = Preprocessing(schema, infer_time_axis(schema, event_tables), row_count_bins)
    parameters = replace(parameters, rules=compile_rules(first_shard, min_patients))

    shard = preprocessing.select_modeled_columns(first_shard, parameters)
    shard, parameters = separate_era_tables(shard, parameters, min_patients)
    ranked_tables = [name for name in event_tables if schema.tables[name].rank]
    ranks = {name: _estimate_ranks(schema.tables[name], shard.events[name]) for name in ranked_tables}
    parameters = discover_constraints(shard, estimate_time_restart(shard, parameters, min_patients), min_patients)

    shard = preprocessing.add_times(shard, parameters)
    parameters = _update_constraints(parameters, shard, partial(_discover_intervals, min_patients=min_patients))

    shard, last_times = preprocessing.link_visits(shard, parameters), LastTimes(parameters.time_axis)
    parameters = _add_foreign_keys(parameters, shard, min_patients)
    shard = preprocessing.link_parents(shard, parameters)
    last_times.add(shard)
    shard = preprocessing.truncate_records(shard, parameters)
    parameters = _update_constraints(parameters, shard, _discover_date_offsets, last_times.get_maximum())
    parameters = _update_constraints(parameters, shard, partial(_estimate_calendars, min_patients=min_patients))

    filters = estimate_value_filters(first_shard, shard, value_counts, min_patients, rng)
    released = shard.map_tables(lambda name, rows: _select_released_forms(rows, filters[name]))
    parameters = _update_constraints(parameters, released, lambda data, _: {"form_orders": FormOrder.discover(data)})
    return replace(parameters, value_filters=filters), ranks


def estimate_time_restart(shard: PreparedShard, parameters: Preprocessing, min_patients: int) -> Preprocessing:
    """Return `parameters` with a `visit_start` if times restart in each visit. `shard` has no constraint encoded."""
    schema, axis = parameters.schema, parameters.time_axis
    if schema.visits not in shard.events or schema.visits in axis.tables:
        return parameters
    if (times := find_restarting_times(schema, axis, preprocessing.add_times(shard, parameters).events)) is None:
        return parameters
    bins = fit_bins(times[TIME].to_numpy(), times[PATIENT].to_numpy(), min_patients)
    update = {"visit_start": float(bins.lower_bounds[0]), "visit_gap": bins.step} if bins else {"visit_start": 0.0}
    return replace(parameters, time_axis=axis.model_copy(update=update))


def _select_released_forms(rows: pl.DataFrame, filters: dict[str, ValueFilter]) -> pl.DataFrame:
    return rows.filter(pl.col(FORM).is_in(list(filters[FORM].patient_counts))) if FORM in filters else rows


def _update_constraints(
    parameters: Preprocessing,
    shard: PreparedShard,
    discover: Callable[[TableRows, TableConstraints], dict[str, Any]],
    calendar_end: float | None = None,
) -> Preprocessing:
    """Replace the fields of each table's constraints that `discover` returns."""
    constraints = {}
    for name, rows in shard.tables.items():
        update = discover(parameters.wrap_rows(name, rows, calendar_end), parameters.constraints[name])
        constraints[name] = parameters.constraints[name].model_copy(update=update)
    return replace(parameters, constraints=constraints)


def _discover_intervals(data: TableRows, declared: TableConstraints, min_patients: int) -> dict[str, Any]:
    discovered = IntervalRelation.discover(replace(data, min_support=min_patients))
    return {"intervals": merge_intervals(discovered, declared.intervals)}


def _discover_date_offsets(data: TableRows, constraints: TableConstraints) -> dict[str, Any]:
    """Give an offset to each date that is not modeled as a gap, and tell the others whether they are capped."""
    gap_columns = constraints.list_gap_columns()
    capped = {name for name in gap_columns if data.get_column(name).type in DATE_TYPES and is_date_capped(data, name)}
    relations = [
        item.model_copy(update={"is_capped": True}) if isinstance(item, Order) and item.column in capped else item
        for item in constraints.relations
    ]
    return {"date_offsets": DateOffset.discover(data.with_rows(data.rows.drop(gap_columns))), "relations": relations}


def _estimate_calendars(data: TableRows, constraints: TableConstraints, min_patients: int) -> dict[str, Any]:
    names = constraints.list_offset_dates(data.table)
    profiles = dict(estimate_column_profiles(replace(data, min_support=min_patients), names))
    # The origin and the end of follow-up are sampled exactly, because the events depend on them.
    axis_columns = data.axis_columns if data.name == data.schema.patients else []
    return {"calendars": {name: profile for name, profile in profiles.items() if name not in axis_columns}}


def _add_foreign_keys(parameters: Preprocessing, shard: PreparedShard, min_patients: int) -> Preprocessing:
    constraints = dict(parameters.constraints)
    for name in shard.events:
        patterns = {}
        for key in parameters.schema.tables[name].foreign_keys:
            pattern, type_pairs = ForeignKey.discover(name, key, parameters.schema, shard.events)
            frequent_pairs = type_pairs.filter(pl.col("patient_count") >= min_patients).select("type", "parent_type")
            patterns[key] = pattern.model_copy(update={"parent_types": dict(frequent_pairs.iter_rows())})
        constraints[name] = constraints[name].model_copy(update={"foreign_keys": patterns})
    return replace(parameters, constraints=constraints)


def _estimate_ranks(table: Table, rows: pl.DataFrame) -> Ranks:
    rank = table.rank or ""
    first_rank = rows.group_by(PATIENT).agg(pl.col(rank).min())[rank].median()
    return Ranks(scope=find_rank_scope(table, rows, rank) or [], first=0 if first_rank == 0 else 1)


class LastTimes:
    """The latest of the patients' last calendar times, in seconds, which show where the extract ends."""

    def __init__(self, axis: TimeAxis) -> None:
        self._is_calendar, self._times = axis.is_calendar, np.zeros(0)

    def add(self, shard: PreparedShard) -> None:
        if self._is_calendar:
            end = pl.col(END).fill_null(0).clip(0) if END in shard.patients else 0
            parts = [shard.patients.select(PATIENT, time=pl.col(ORIGIN) + end)]
            parts += [rows.select(PATIENT, time=pl.col(ORIGIN) + pl.col(TIME)) for rows in shard.events.values()]
            times = pl.concat(parts).group_by(PATIENT).max()["time"].to_numpy()
            self._times = np.sort(np.concatenate([self._times, times]))[-_MAX_LAST_TIME_COUNT:]

    def get_maximum(self) -> float | None:
        return float(self._times[-1]) if len(self._times) else None

    def estimate_calendar_end(self, min_patients: int) -> float | None:
        """Return the last time that enough patients reach."""
        bins = fit_bins(self._times, np.arange(len(self._times)), min_patients)
        return float(bins.upper_bounds[-1]) if bins else None
