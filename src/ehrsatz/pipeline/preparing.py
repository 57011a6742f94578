"""`ehrsatz prepare`: patient selection and code reduction, written with an attrition report."""

from pathlib import Path

from ehrsatz.cohort import Cohort
from ehrsatz.core.messages import InputError, Problem, log_warning
from ehrsatz.core.results import Cell, LineChart, MetricOutput, Table
from ehrsatz.io import write_atomically, write_exclusions, write_tables
from ehrsatz.preparation import Selection, reduce_codes, select, to_matrix
from ehrsatz.report import Summary

_BAR_CORNERS = ((0, 0), (0, 1), (1, 1), (1, 0))  # the outline of a unit bar, as (x, y)


def prepare_cohort(
    cohort: Cohort, output: Path, *, categories: bool, e_codes: int, matrix: str | None, format: str | None, force: bool
) -> tuple[Cohort, Summary | None]:
    has_criteria = bool(cohort.schema.include or cohort.schema.rules)
    if matrix not in (None, "count", "binary") or not (has_criteria or categories or matrix or format):
        remedy = "Pass a schema with `include` or `rules`, or --categories, --matrix count or --matrix binary"
        raise InputError(Problem("no preparation step was requested, or --matrix is not count or binary", remedy))
    selection = select(cohort)
    prepared = reduce_codes(selection.cohort, e_codes=e_codes) if categories else selection.cohort
    prepared = to_matrix(prepared, binary=matrix == "binary") if matrix else prepared
    summary = summarize_selection(selection) if has_criteria else None
    with write_atomically(output, force=force) as staging_directory:
        write_tables(prepared, staging_directory, format)
        if summary:
            summary.write_files(staging_directory)
    if len(selection.left_out):
        log_warning(f"The excluded patients are listed in {write_exclusions(selection.left_out, output)}.")
    return prepared, summary


def summarize_selection(selection: Selection) -> Summary:
    rows: list[list[Cell]] = [
        [step, *(f"{patient_count:,}" for patient_count in counts)] for step, *counts in selection.attrition.rows()
    ]
    content = MetricOutput(
        tables=[Table(title="Attrition", columns=["Step", "Removed", "Remaining", "Of all, fail"], rows=rows)]
    )
    for name, monthly_counts in selection.delays.items():
        patient_counts, cumulative_counts = monthly_counts.drop_nulls()["patients"], monthly_counts["so_far"]
        content.notes.append(
            f"{name}: {cumulative_counts[2]:,} patients within 3 months, and {cumulative_counts[5]:,} within 6."
        )
        bars = [
            (float(month + x_offset), height * y_scale)
            for month, height in enumerate(patient_counts)
            for x_offset, y_scale in _BAR_CORNERS
        ]
        content.charts.append(LineChart(title=name, x_title="Months", y_title="Patients", lines={"": bars}))
        rows = [
            [month, f"{patient_count:,}", "" if total is None else f"{total:,}"]
            for month, patient_count, total in monthly_counts.rows()
            if patient_count
        ]
        content.tables.append(Table(title=f"{name}, by month", columns=["Month", "Patients", "So far"], rows=rows))
    return Summary("Cohort selection", content)
