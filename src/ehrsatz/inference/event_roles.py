"""Infer the roles of an event table's columns: time, end, rank and event type.

Each `infer_` function returns a column's name with the evidence for it, or None.
"""

import polars as pl

from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.cohort.linking import PATIENT
from ehrsatz.cohort.schema import Table
from ehrsatz.core.parameters import DEFAULT_MIN_PATIENTS
from ehrsatz.inference import name_patterns

type Decision = tuple[str, str] | None
_MIN_ORDERED_FRACTION, _MIN_STEP_COUNT = 0.98, 50
_MAX_UNORDERED_FRACTION = 0.8
_MIN_EXPLAINED_VARIANCE = 0.5
_MAX_CANDIDATES, _SAMPLE_ROW_COUNT = 20, 50_000


def infer_time_column(table: Table, rows: pl.DataFrame) -> Decision:
    """Choose among the dates or, without one, the numbers that are named like a time or that rise like a clock."""
    date_columns = [
        name
        for name in table.get_columns_of_type(*DATE_TYPES)
        if not name_patterns.is_birth_name(name) and rows[name].count()
    ]
    offset_columns = [
        name
        for name in table.get_columns_of_type(*NUMERIC_TYPES)
        if name_patterns.is_time_offset_name(name) and rows[name].count() and not table.columns[name].is_clock_time
    ]
    # Prefer time offsets to dates that only record when the data was entered.
    candidates = (
        offset_columns
        if offset_columns and all(map(name_patterns.is_data_entry_date_name, date_columns))
        else date_columns
    )
    if not candidates:
        return _find_numeric_clock(table, rows)
    ordered_fractions = {name: _measure_order(rows, name)[0] for name in candidates[:_MAX_CANDIDATES]}

    def score_candidate(name: str) -> tuple[bool, ...]:
        non_null_fraction = rows[name].count() / len(rows)
        is_early = not (name_patterns.is_end_time_name(name) or name_patterns.is_interval_end_name(name))
        return (
            non_null_fraction > 0.5,
            is_early,
            non_null_fraction > 0.9,
            name_patterns.is_start_time_name(name),
            table.columns[name].has_time_of_day,
            ordered_fractions.get(name, 0) >= _MIN_ORDERED_FRACTION,
        )

    best = max(candidates, key=score_candidate)
    # A number that is named like a time but does not rise, as a duration, yields to one that does.
    if (
        best not in date_columns
        and ordered_fractions.get(best, 0) < _MAX_UNORDERED_FRACTION
        and (clock := _find_numeric_clock(table, rows))
    ):
        return clock
    proposal = "it is a date" if best in date_columns else "the name suggests a time"
    confirmation = f"{rows[best].count() / len(rows):.0%} of rows have one"
    return (
        best,
        f"{proposal}, {confirmation}, and it rises in {ordered_fractions.get(best, 0):.0%} of a patient's steps",
    )


def _measure_order(rows: pl.DataFrame, column_name: str) -> tuple[float, int]:
    """Return the fraction of the changes between a patient's successive rows that are rises, and their count."""
    steps = rows.head(_SAMPLE_ROW_COUNT).select(pl.col(column_name).to_physical().diff().over(PATIENT)).to_series()
    change_count = int((steps != 0).sum())
    return (int((steps > 0).sum()) / change_count if change_count else 1.0), change_count


def _find_numeric_clock(table: Table, rows: pl.DataFrame) -> Decision:
    """Find a number that only rises within a patient. One that always rises by 1 is a rank instead."""
    for name in table.get_columns_of_type(*NUMERIC_TYPES)[:_MAX_CANDIDATES]:
        if (
            rows[name].count() < 0.9 * len(rows)
            or name_patterns.is_rank_name(name)
            or table.columns[name].is_clock_time
        ):
            continue
        # Two results of one panel are in order too, so most patients need more than two values.
        value_counts = rows.head(_SAMPLE_ROW_COUNT).group_by(PATIENT).agg(pl.col(name).n_unique())[name]
        if name_patterns.is_answer_name(name) or (value_counts > 2).sum() < _MIN_STEP_COUNT / 2:
            continue
        fraction, change_count = _measure_order(rows, name)
        steps = rows.head(_SAMPLE_ROW_COUNT).select(pl.col(name).diff().over(PATIENT)).to_series()
        if (
            fraction >= _MIN_ORDERED_FRACTION
            and change_count >= _MIN_STEP_COUNT
            and (steps == 1).sum() < 0.9 * change_count
        ):
            return name, f"it rises in {fraction:.0%} of {change_count:,} steps between a patient's rows"
    return None


def infer_end_column(table: Table, rows: pl.DataFrame) -> Decision:
    """Return a column of the time column's type that is named like an end and rarely precedes the time."""
    if table.time is None or not table.columns[table.time].is_modeled:
        return None
    is_date = table.columns[table.time].type in DATE_TYPES
    start_times = rows[table.time].cast(pl.Date) if is_date else rows[table.time]
    candidates = [
        name
        for name in table.get_columns_of_type(*(DATE_TYPES if is_date else NUMERIC_TYPES))
        if name != table.time and name_patterns.is_interval_end_name(name) and not table.columns[name].is_clock_time
    ]
    candidates = [name for name in candidates if (rows[name] < start_times).sum() < 0.2 * rows[name].count()]
    if candidates:
        best = max(
            candidates, key=lambda name: (round(rows[name].count() / len(rows), 1), table.columns[name].has_time_of_day)
        )
        return best, f"the name suggests an end, and it rarely precedes {table.time}"
    sample = rows.head(_SAMPLE_ROW_COUNT)
    next_starts = sample.select(pl.col(table.time).shift(-1).over(PATIENT, order_by=table.time)).to_series()
    for name in table.get_columns_of_type(table.columns[table.time].type)[:_MAX_CANDIDATES]:
        meeting_count = ((sample[name] == next_starts) & (sample[name] > sample[table.time])).sum()
        if meeting_count >= max(_MIN_STEP_COUNT, next_starts.count() / 2) and sample[name].count() > 0.9 * len(sample):
            return name, f"it equals the next row's {table.time} in {meeting_count / next_starts.count():.0%} of steps"
    return None


def has_own_clocks(visits: Table, rows: pl.DataFrame) -> bool:
    """Return whether visits with numeric times mostly overlap, as they do if each counts from its own start."""
    if not (visits.time and visits.end) or visits.columns[visits.time].type in DATE_TYPES:
        return False
    overlaps = rows.select(
        pl.col(visits.time) < pl.col(visits.end).shift().over(PATIENT, order_by=visits.time)
    ).to_series()
    return overlaps.sum() > max(0.8 * overlaps.count(), DEFAULT_MIN_PATIENTS)


def infer_rank_column(table: Table, rows: pl.DataFrame) -> Decision:
    """Return an integer column that numbers rows from 0 or 1 within a patient, a visit or a time."""
    for name in table.get_columns_of_type("integer"):
        if name == table.time or name == table.end:
            continue
        if name_patterns.is_rank_name(name):
            scope = find_rank_scope(table, rows, name)
        else:
            scope = _find_counter_scope(table, rows, name)
        if scope is not None:
            return name, f"it numbers the rows within each {' and '.join(scope) or 'patient'}"
    return None


def _find_counter_scope(table: Table, rows: pl.DataFrame, column_name: str) -> list[str] | None:
    """Return the scope within which a column of any name counts 1, 2, 3 in the order of the rows, or None."""
    rows = rows.head(_SAMPLE_ROW_COUNT)
    if (rows[column_name] == 2).sum() >= _MIN_STEP_COUNT and rows[column_name].min() == 1:
        for scope in ([], *([name] for name in (table.visit, table.parent) if name)):
            is_counter = pl.col(column_name).eq_missing(pl.int_range(1, pl.len() + 1).over(PATIENT, *scope))
            if rows.select(is_counter.mean()).item() >= _MIN_ORDERED_FRACTION:
                return scope
    return None


def find_rank_scope(table: Table, rows: pl.DataFrame, rank_column: str) -> list[str] | None:
    """Return the columns, other than the patient, that group the rows for `rank_column`; None if it is no rank."""
    if rank_column in table.unique:
        return [name for name in table.unique if name != rank_column]
    for scope in ([], [table.visit], [table.parent], [table.time]):
        group_columns = [PATIENT, *filter(None, scope)]
        ranks = pl.col(rank_column)
        groups = (
            rows.drop_nulls(rank_column)
            .group_by(group_columns)
            .agg(is_ranked=(ranks.min() <= 1) & (ranks.n_unique() == pl.len()))
        )
        if groups["is_ranked"].sum() >= 0.9 * len(groups) > 0:
            return group_columns[1:]
    return None


def infer_event_type_column(table: Table, rows: pl.DataFrame) -> Decision:
    """Return the code or category column that best classifies the rows."""
    candidates = [
        name for name in table.get_columns_of_type("code", "category") if rows[name].count() > 0.5 * len(rows)
    ]

    # A patient's own class, such as a risk group, also explains their values. An event type varies within patients.
    sample = rows.head(_SAMPLE_ROW_COUNT)
    varied = [name for name in candidates if sample.select(PATIENT, name).n_unique() > 1.5 * sample[PATIENT].n_unique()]
    explained = _measure_explained_variance(table, rows, varied)
    min_explained = max(_MIN_EXPLAINED_VARIANCE, 0.9 * max(explained.values(), default=0))

    def score_candidate(name: str) -> tuple[bool, bool, bool, bool, int, int]:
        patient_counts = rows.select(PATIENT, name).unique()[name].alias("value").value_counts()["count"]
        has_code_or_name = table.columns[name].type == "code" or name_patterns.is_event_type_name(name)
        return (
            not name_patterns.is_event_attribute_name(name),
            len(patient_counts) > 1,
            explained.get(name, 0) >= min_explained,
            has_code_or_name,
            int((patient_counts >= DEFAULT_MIN_PATIENTS).sum()),
            len(patient_counts),
        )

    best_column = max(candidates, key=score_candidate, default=None)
    if best_column is None:
        return None
    _, _, explains_values, is_named, frequent_count, _ = score_candidate(best_column)
    if explains_values:
        return best_column, f"it explains {explained[best_column]:.0%} of the variance of a number in the row"
    if is_named or len(table.get_columns_of_type(*NUMERIC_TYPES)) <= 1:
        return best_column, f"it classifies the rows most finely, into {frequent_count:,} frequent values"
    return None


def _measure_explained_variance(table: Table, rows: pl.DataFrame, candidates: list[str]) -> dict[str, float]:
    """Return, by candidate, the largest fraction of the variance of a number's ranks that it explains.

    Degrees of freedom are discounted, so that a column with many values gains nothing by chance.
    """
    roles = (table.time, table.end, table.rank)
    numbers = [name for name in table.get_columns_of_type(*NUMERIC_TYPES) if name not in roles][:_MAX_CANDIDATES]
    rows = rows.gather_every(1 + len(rows) // _SAMPLE_ROW_COUNT)
    numbers = [name for name in numbers if rows[name].n_unique() > 20 and rows[name].count() > 0.5 * len(rows)]
    if not numbers:
        return {}
    ranks = rows.with_columns(pl.col(numbers).rank())
    total_variances, explained = ranks.select(pl.col(numbers).var()).row(0), {}
    for name in candidates[:_MAX_CANDIDATES]:
        value = pl.col(numbers)
        groups = ranks.group_by(name).agg(
            pl.struct(value.var()).alias("__var"),
            pl.struct((value.count().cast(pl.Int64) - 1).clip(0)).alias("__degrees"),
        )
        variances, degrees = (groups[field].struct.unnest().fill_null(0).to_numpy() for field in ("__var", "__degrees"))
        within = (variances * degrees).sum(0) / degrees.sum(0).clip(1)
        explained[name] = float(((1 - within / total_variances) * (degrees.sum(0) >= _MIN_STEP_COUNT)).max())
    return explained
