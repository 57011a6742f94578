"""An inventory of the released columns, for the person who approves the release."""

import polars as pl

from ehrsatz.cohort import Column, conversion
from ehrsatz.cohort.blocks import count_rows
from ehrsatz.core.results import Cell, MetricOutput, Table
from ehrsatz.evaluation.context import EvaluationContext

_TYPE_GROUPS = {
    "Keys": ("key", "label"),
    "Numbers": ("integer", "decimal"),
    "Dates": ("date", "timestamp"),
    "Categories and codes": ("category", "boolean", "code"),
}


def list_released_columns(context: EvaluationContext) -> MetricOutput:
    """List the columns of each patient-linked table by inferred type."""
    (real, _, synthetic), rows = context.input_cohorts, list[list[Cell]]()
    for table_name in real.schema.linked_tables:
        raw_table, columns = synthetic.raw_tables[table_name], real.schema.tables[table_name].columns
        non_null_counts = raw_table.select(
            conversion.mask_missing(conversion.convert_to_text(pl.col(column_name), dtype), columns[column_name])
            .count()
            .alias(column_name)
            for column_name, dtype in raw_table.collect_schema().items()
        ).collect()
        groups: dict[str, list[str]] = {}
        for column_name, column in columns.items():
            groups.setdefault(_get_type_group(column) if non_null_counts[column_name].item() else "Empty", []).append(
                column_name
            )
        rows += [
            [f"{table_name} ({count_rows(raw_table):,} rows)", group, ", ".join(groups[group])]
            for group in sorted(groups)
        ]
    return MetricOutput(tables=[Table(title="", columns=["Table", "Taken for", "Columns"], rows=rows)])


def _get_type_group(column: Column) -> str:
    return next((name for name, types in _TYPE_GROUPS.items() if column.type in types), "Identifiers or free text")
