"""Detection of orderings between time columns, to propose as rules."""

import re
from itertools import permutations

from ehrsatz.cohort import Cohort
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.conditions import ConditionEvaluator
from ehrsatz.inference import name_patterns

MAX_TIME_COLUMNS = 24
MIN_SUPPORTING_PATIENTS = 20
MAX_VIOLATION_RATIO = 0.01  # real extracts contain errors, which the rules are meant to detect


def propose_orderings(cohort: Cohort) -> list[str]:
    """Return rules `a <= b` that the data satisfies, except transitive ones and those already in the schema."""
    schema, evaluator = cohort.schema, ConditionEvaluator(cohort)
    time_columns = [
        (name, column_name, column.type in DATE_TYPES)
        for name in schema.linked_tables
        for column_name, column in schema.tables[name].columns.items()
        if column.is_modeled
        and (column.type in DATE_TYPES or (column.type in NUMERIC_TYPES and name_patterns.is_time_name(column_name)))
    ]
    time_columns.sort(
        key=lambda time_column: (
            time_column[0] != schema.patients,
            time_column[1] != schema.tables[time_column[0]].time,
        )
    )
    rules: dict[tuple[str, str], str] = {}
    for (first_table, first, first_is_date), (second_table, second, second_is_date) in permutations(
        time_columns[:MAX_TIME_COLUMNS], 2
    ):
        spans_event_tables = first_table != second_table and schema.patients not in (first_table, second_table)
        if first_is_date != second_is_date or (
            spans_event_tables
            and (first, second) != (schema.tables[first_table].time, schema.tables[second_table].time)
        ):
            continue
        pair = _format_column_name(cohort, first_table, first), _format_column_name(cohort, second_table, second)
        left = f"first({pair[0]})" if spans_event_tables else pair[0]
        before, after = evaluator.find_matches(
            {comparison: f"{left} {comparison} {pair[1]}" for comparison in "<>"}, "the order"
        ).values()
        if before.sum() >= MIN_SUPPORTING_PATIENTS and after.sum() <= MAX_VIOLATION_RATIO * before.sum():
            rules[pair] = f"{left} <= {pair[1]}"
    # Transitivity holds only through a column that is non-null for every patient.
    non_null_columns = [
        _format_column_name(cohort, name, column_name)
        for name, column_name, _ in time_columns
        if name == schema.patients and not cohort.parse_table(name).select(column_name).null_count().collect().item()
    ]
    return [
        rule
        for (first, second), rule in rules.items()
        if rule not in schema.rules.values()
        and not any((first, middle) in rules and (middle, second) in rules for middle in non_null_columns)
    ]


def _format_column_name(cohort: Cohort, table: str, column: str) -> str:
    name = column if table == cohort.schema.patients else f"{table}.{column}"
    return name if re.fullmatch(r"[A-Za-z_][\w.]*", name) else f"`{name}`"
