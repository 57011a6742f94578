"""The rows from which fields are estimated: all of a small cohort, or a sample that has every releasable value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from ehrsatz.cohort import PATIENT, Schema
from ehrsatz.constraints.time_axis import TIME, Frames
from ehrsatz.encoding.preprocessing import PreparedShard
from ehrsatz.statistics.binning import MAX_DISCRETE_VALUES

PREVIOUS_TIME, STEP_COUNT, UNTIMED_COUNT = "previous_time", "step_count", "untimed_count"
_ROW = "__row"


@dataclass(frozen=True)
class CohortSample:
    patients: pl.DataFrame
    events: Frames
    steps: pl.DataFrame  # PATIENT, TIME and PREVIOUS_TIME
    counts: pl.DataFrame  # STEP_COUNT and UNTIMED_COUNT, for each patient


def sample_cohort(shards: Sequence[PreparedShard], schema: Schema, min_patients: int) -> CohortSample:
    """Return a sample about as large as one shard."""
    samples: dict[str, list[pl.DataFrame]] = {}
    coverage: Frames = {}
    steps, counts, patient_offset, shard_count = [], [], 0, len(shards)
    for shard in shards:
        global_index = pl.col(PATIENT) + patient_offset
        is_sampled = pl.int_range(pl.len()).hash(patient_offset) % shard_count == 0
        for name, rows in {"": shard.patients, **shard.events}.items():
            rows = rows.with_columns(global_index)
            samples.setdefault(name, []).append(rows.filter(is_sampled) if shard_count > 1 else rows)
            if shard_count > 1:
                remaining = pl.concat([coverage.get(name, rows.clear()), rows.filter(~is_sampled)])
                coverage[name] = _select_coverage_rows(
                    remaining, schema.tables[name].kind if name else None, min_patients
                )
        shard_steps, shard_counts = _list_steps(shard)
        steps.append(shard_steps.filter(is_sampled).with_columns(global_index))
        counts.append(shard_counts.gather_every(shard_count))
        patient_offset += len(shard.patients)
    tables = {name: pl.concat([*parts, coverage.get(name, parts[0].clear())]) for name, parts in samples.items()}
    return CohortSample(tables.pop(""), tables, pl.concat(steps), pl.concat(counts))


def _list_steps(shard: PreparedShard) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the shard's `steps` and `counts`, as `CohortSample` has them."""
    counts = shard.patients.select(PATIENT)
    empty = counts.with_columns(pl.lit(0.0).alias(TIME)).clear()
    times = pl.concat([empty, *(rows.select(PATIENT, TIME) for rows in shard.events.values())])
    steps = times.drop_nulls().unique().sort(PATIENT, TIME)
    for name, rows in {STEP_COUNT: steps, UNTIMED_COUNT: times.filter(pl.col(TIME).is_null())}.items():
        counts = counts.join(rows.group_by(PATIENT).len(name), on=PATIENT, how="left", maintain_order="left")
    previous_time = pl.when(pl.col(PATIENT).shift() == pl.col(PATIENT)).then(pl.col(TIME).shift())
    return steps.with_columns(previous_time.alias(PREVIOUS_TIME)), counts.drop(PATIENT).fill_null(0)


def _select_coverage_rows(rows: pl.DataFrame, type_column: str | None, min_patients: int) -> pl.DataFrame:
    """Return, for each value of each coverage key, a row from each of the first `min_patients` patients who have it."""
    numbered, indices = rows.with_row_index(_ROW).lazy(), []
    for key in _list_coverage_keys(rows, type_column):
        first_rows = numbered.group_by(PATIENT, key=key).agg(pl.col(_ROW).min())
        selected = first_rows.group_by("key").agg(pl.col(_ROW).bottom_k(min_patients))
        indices.append(selected.select(pl.col(_ROW).explode()).collect())
    return rows[pl.concat(indices)[_ROW].drop_nulls().unique().sort()] if indices else rows.clear()


def _list_coverage_keys(rows: pl.DataFrame, type_column: str | None) -> Iterator[pl.Expr]:
    """Yield each text or discrete column, and each column's null mask by event type."""
    for name in (name for name in rows.columns if name != PATIENT):
        if rows[name].dtype == pl.String or rows[name].n_unique() <= 3 * MAX_DISCRETE_VALUES:
            yield pl.col(name)
        if name != type_column:
            yield pl.struct(pl.col(name).is_null(), *filter(None, [type_column]))
