"""Finding the tables that are eras of another, and how each is computed."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from ehrsatz.cohort import PATIENT, Schema
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION
from ehrsatz.constraints.era_codes import fit_code_map
from ehrsatz.constraints.eras import CODE, GAP_LENGTH, ROW_COUNT, START, STOP, EraTable
from ehrsatz.constraints.time_axis import Frames, round_values

_USUAL_GAPS = (30, 365, 180, 90, 60, 14, 7, 1, 0)  # in order of preference; the first is OMOP's
_DEFAULT_DURATIONS = (0, 1)
_VALUE_TYPES = ("category", "code", "boolean", *NUMERIC_TYPES)
_MIN_MATCHED_FRACTION = 0.5  # of the real eras; the others have a code that is too rare to be mapped
_MAX_SOURCE_COLUMNS, _SAMPLE_ROW_COUNT = 8, 30_000


def discover_era_tables(
    schema: Schema, tables: Frames, min_patients: int, declared: Sequence[EraTable] = ()
) -> list[EraTable]:
    """Return `declared`, and the other event `tables` whose real rows are eras. No era table is another's source."""
    era_tables = list(declared)
    candidates = [name for name in tables if can_be_era_table(schema, name)]
    for name in sorted(candidates, key=lambda name: (len(tables[name]), tables[name].width)):
        if any(name in (item.table, item.source) for item in era_tables):
            continue
        excluded = {name, *(item.table for item in era_tables)}
        sources = [other for other in tables if other not in excluded and len(tables[other])]
        for source in sorted(sources, key=lambda other: (other in candidates, -tables[other].width)):
            item = fit_era_table(schema, tables, name, source, min_patients)
            if item and _is_confirmed(item, schema, tables, min_patients):
                era_tables += [item] * (item.describe(schema) not in schema.unenforced)
                break
    return era_tables


def can_be_era_table(schema: Schema, name: str) -> bool:
    """Return whether a table has coded periods that belong to their patient alone, and to which nothing refers."""
    table = schema.tables[name]
    is_linked = table.visit or table.foreign_keys or table.row_key or table.forms or table.rank
    is_axis = name == schema.patients or table.end in schema.follow_up
    return bool(table.time and table.end and table.kind) and not (is_linked or is_axis)


def fit_era_table(
    schema: Schema, tables: Frames, name: str, source: str, min_patients: int, max_gap: int | None = None
) -> EraTable | None:
    """Return the computation from `source` that agrees best with table `name`, or None if there can be none.

    With a `max_gap`, the relation is taken as given, however few rows agree.
    """
    table, source_table = schema.tables[name], schema.tables[source]
    if not (source_table.time and source_table.kind) or source_table.columns[source_table.kind].type == "label":
        return None
    names = [key for key, column in table.columns.items() if column.is_modeled and tables[name][key].count()]
    names = [key for key in names if key not in (table.time, table.end, table.kind)]
    kind = table.kind or ""
    if any(table.columns[key].type not in _VALUE_TYPES or table.columns[key].mixed for key in [kind, *names]):
        return None
    is_sampled = pl.col(PATIENT) % (1 + len(tables[source]) // _SAMPLE_ROW_COUNT) == 0
    sample = {key: tables[key].filter(is_sampled) for key in (name, source)}
    start_column, start_fraction = _find_start_column(schema, sample, name, source)
    if not start_column or (max_gap is None and start_fraction < MIN_CONFORMING_FRACTION):
        return None
    item = _fit_ends(
        EraTable(table=name, source=source, start_column=start_column, value_columns=[kind]), schema, sample
    )

    def fit_runs(item: EraTable) -> EraTable:
        item, options = fit_code_map(item, schema, [tables], min_patients), []
        for gap in _list_gaps(item, schema, tables, min_patients) if max_gap is None else [max_gap]:
            eras = (option := item.model_copy(update={"max_gap": gap})).compare_rows(schema, sample)
            options.append((eras["is_matched"].sum(), option))
            if not eras["is_violation"].any():
                break
        return max(options, key=lambda entry: entry[0])[1]

    eras = item.select_era_rows(schema, sample).select(PATIENT, START, pl.col(kind).cast(pl.String).alias(CODE))
    is_copied = _measure_overlap(eras, item.select_source_rows(schema, sample)) >= MIN_CONFORMING_FRACTION
    item = fit_runs(
        item.model_copy(update={"copies_codes": is_copied and table.columns[kind].type not in NUMERIC_TYPES})
    )
    summaries = _find_summary_columns(item, schema, sample, names)
    item = item.model_copy(update=summaries)
    if other_names := [key for key in names if key not in summaries.values()]:
        item = fit_runs(item.model_copy(update={"value_columns": [kind, *other_names], "copies_codes": False}))
    return item


def _is_confirmed(item: EraTable, schema: Schema, tables: Frames, min_patients: int) -> bool:
    eras = item.compare_rows(schema, tables)
    violations = eras["is_violation"]
    return (
        violations.sum() <= (1 - MIN_CONFORMING_FRACTION) * violations.count()
        and eras["is_matched"].sum() >= _MIN_MATCHED_FRACTION * len(tables[item.table])
        and eras.filter(~violations)[PATIENT].n_unique() >= min_patients
    )


def _measure_overlap(rows: pl.DataFrame, others: pl.DataFrame) -> float:
    """Return the fraction of `rows` that `others` have too, in the columns of `rows`."""
    return len(rows.join(others, on=rows.columns, how="semi")) / max(len(rows), 1)


def _list_time_columns(schema: Schema, tables: Frames, name: str, source: str) -> list[str]:
    """Return the columns of `source` that have values of the type of table `name`'s time, those with a role first."""
    table, source_table = schema.tables[name], schema.tables[source]
    types = DATE_TYPES if table.columns[table.time or ""].type in DATE_TYPES else NUMERIC_TYPES
    names = [key for key in source_table.get_columns_of_type(*types) if tables[source][key].count()]
    return sorted(names, key=lambda key: (key != source_table.time, key != source_table.end))[:_MAX_SOURCE_COLUMNS]


def _find_start_column(schema: Schema, tables: Frames, name: str, source: str) -> tuple[str | None, float]:
    """Return the column of `source` at whose times most eras start, and the fraction of eras that do."""
    time = schema.tables[name].time or ""
    starts, column = tables[name].select(PATIENT, time), schema.tables[name].columns[time]
    fractions = {
        key: _measure_overlap(starts, tables[source].select(PATIENT, round_values(pl.col(key), column).alias(time)))
        for key in _list_time_columns(schema, tables, name, source)
    }
    return max(fractions.items(), key=lambda entry: entry[1], default=(None, 0.0))


def _fit_ends(item: EraTable, schema: Schema, tables: Frames) -> EraTable:
    """Return `item` with the definition of a source row's end at which most eras end."""
    stops = item.select_era_rows(schema, tables).select(PATIENT, STOP)

    def select_best(updates: list[dict[str, Any]]) -> EraTable:
        options = (item.model_copy(update=update) for update in updates)
        return max(options, key=lambda option: _measure_overlap(stops, option.select_source_rows(schema, tables)))

    ends = [key for key in _list_time_columns(schema, tables, item.table, item.source) if key != item.start_column]
    item = select_best([{"end_column": end} for end in [*ends, None]])
    durations = [None, *schema.tables[item.source].get_columns_of_type("integer")[:_MAX_SOURCE_COLUMNS]]
    return select_best(
        [{"duration_column": key, "default_duration": days} for key in durations for days in _DEFAULT_DURATIONS]
    )


def _list_gaps(item: EraTable, schema: Schema, tables: Frames, min_patients: int) -> list[int]:
    """Return the gaps that would merge few real eras: usual ones, and the longest that enough patients suggest."""
    distance = (pl.col(START) - pl.col(STOP).shift()).over(PATIENT, *item.value_columns, order_by=START)
    eras = item.select_era_rows(schema, tables).select(PATIENT, distance=(distance / item.get_unit(schema)).ceil())
    counts = eras.filter(pl.col("distance") > 0).group_by("distance").agg(pl.col(PATIENT).n_unique())
    shortest = counts.filter(pl.col(PATIENT) >= min_patients)["distance"].sort().head(1)
    gaps = dict.fromkeys([*_USUAL_GAPS, *(int(distance) - 1 for distance in shortest)])
    max_count = (1 - MIN_CONFORMING_FRACTION) * len(eras)
    return [gap for gap in gaps if not gap or (eras["distance"] <= gap).sum() <= max_count]


def _find_summary_columns(item: EraTable, schema: Schema, tables: Frames, names: list[str]) -> dict[str, str]:
    """Return the `count_column` and the `gap_column` of `item`, if any of `names` are such columns."""
    computed = item.merge_rows(schema, item.select_source_rows(schema, tables))
    eras = item.select_era_rows(schema, tables).join(computed, on=[PATIENT, *item.value_columns, START, STOP])
    summaries: dict[str, str] = {}
    for field, alias in (("count_column", ROW_COUNT), ("gap_column", GAP_LENGTH)):
        numbers = [key for key in names if eras[key].dtype.is_numeric() and key not in summaries.values()]
        counts = {key: (eras[key] == eras[alias]).sum() for key in numbers}
        if counts and counts[best := max(counts, key=counts.__getitem__)] > _MIN_MATCHED_FRACTION * len(eras):
            summaries[field] = best
    return summaries
