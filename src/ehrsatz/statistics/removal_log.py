"""Telling the user what protection left out or replaced."""

from collections import Counter

import numpy as np

from ehrsatz.cohort import PATIENT, Cohort
from ehrsatz.cohort.blocks import count_rows
from ehrsatz.cohort.column import NON_NUMERIC_SUFFIX
from ehrsatz.core.messages import format_count, format_list, log_warning
from ehrsatz.encoding.preprocessing import PreparedShard, Preprocessing
from ehrsatz.encoding.suppression import SuppressedTable
from ehrsatz.statistics.value_counts import ValueCounts


class RemovalLog:
    """Logs the columns and tables that are not modeled at once, and the rows and cells once all shards are added."""

    def __init__(self, cohort: Cohort, value_counts: ValueCounts, min_patients: int) -> None:
        self._patient_count, self._min_patients = value_counts.total_patient_count, min_patients
        # All by table, but the last, which is by (table, column).
        self._late_rows, self._truncated_rows, self._truncated_patients = Counter[str](), Counter[str](), Counter[str]()
        self._total_rows, self._unmapped_rows = Counter[str](), Counter[str]()
        self._replaced_cells = Counter[tuple[str, str]]()
        _log_unmodeled_columns(cohort, value_counts)
        for name in cohort.schema.event_tables:
            if 0 < value_counts.patient_counts[name] < min_patients:
                log_warning(f"{name} comes back empty: fewer than {min_patients} patients have rows in it.")

    def add_shard(self, selected: PreparedShard, linked: PreparedShard, parameters: Preprocessing) -> None:
        """Count the rows that `add_times` removed from `selected`, and `truncate_records` removes from `linked`."""
        for name, rows in linked.events.items():
            self._late_rows[name] += len(selected.events[name]) - len(rows)
            excess_counts = (np.bincount(rows[PATIENT].to_numpy()) - parameters.get_max_row_count(name)).clip(0)
            self._truncated_rows[name] += int(excess_counts.sum())
            self._truncated_patients[name] += int(np.count_nonzero(excess_counts))

    def add_suppression(self, table_name: str, row_count: int, table: SuppressedTable) -> None:
        self._total_rows[table_name] += row_count
        self._unmapped_rows[table_name] += row_count - len(table.rows)
        for name, cell_count in table.replaced_counts.items():
            self._replaced_cells[table_name, name.removesuffix(NON_NUMERIC_SUFFIX)] += cell_count * (
                not name.startswith("__")
            )

    def log_summary(self, parameters: Preprocessing) -> None:
        tables = parameters.schema.tables
        for name, row_count in (+self._late_rows).items():
            log_warning(f"{name}: left out {format_count(row_count, 'row')} dated after the end of follow-up.")
        for name, row_count in (+self._truncated_rows).items():
            patients = format_count(self._truncated_patients[name], "patient")
            patients += f" with over {parameters.get_max_row_count(name):,} rows"
            log_warning(f"{name}: left out the last {format_count(row_count, 'row')} of {patients}.")
        for name, row_count in (+self._unmapped_rows).items():
            other_value = parameters.value_filters[name][tables[name].kind or ""].other_value
            reason = f"even to become {other_value}" if other_value else "to keep its column or label"
            log_warning(
                f"{name}: left out {format_count(row_count, 'row')} whose {tables[name].kind} is too rare {reason}."
            )
        if replaced := +self._replaced_cells:
            columns = format_list(
                (f"{name}.{column} ({cell_count:,})" for (name, column), cell_count in replaced.items()), 40
            )
            log_warning(
                f"Replaced {format_count(replaced.total(), 'value')} "
                f"that fewer than {self._min_patients} patients hold: {columns}."
            )
        mostly_replaced = [
            f"{name}.{column} ({fraction:.0%} of rows)"
            for (name, column), cell_count in replaced.items()
            if column == tables[name].kind and (fraction := cell_count / self._total_rows[name]) > 0.5
        ]
        if mostly_replaced:
            log_warning(
                f"With {format_count(self._patient_count, 'patient')}, most codes are too rare to release in "
                f"{format_list(mostly_replaced)}. The output will say little about them; a larger extract would."
            )


def _log_unmodeled_columns(cohort: Cohort, value_counts: ValueCounts) -> None:
    for table_name, table in cohort.schema.tables.items():
        if table_name not in cohort.schema.linked_tables:
            if not (table.is_dictionary or table.constant_row) and count_rows(cohort.raw_tables[table_name]):
                log_warning(f"{table_name} comes back empty: no patient's rows refer to it.")
            continue
        non_null = {name for name in table.columns if (table_name, name) in value_counts.non_null_columns}
        reasons = {
            "may identify someone": [name for name in table.get_columns_of_type("identifier") if name in non_null],
            "free text": [name for name in table.get_columns_of_type("text") if name in non_null],
            "dropped by the schema": [name for name, column in table.columns.items() if column.drop],
        }
        for reason, names in reasons.items():
            if names:
                log_warning(
                    f"{table_name}: never learnt, and empty in the output ({reason}): {format_list(names, 40)}."
                )
