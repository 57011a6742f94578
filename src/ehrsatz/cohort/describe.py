"""A short text summary of a cohort's schema."""

from ehrsatz.cohort.column import NUMERIC_TYPES
from ehrsatz.cohort.normalization import iterate_code_lists
from ehrsatz.cohort.schema import Schema
from ehrsatz.core.messages import format_count, format_list

_TYPE_GROUPS = {
    "numbers": ("integer", "decimal"),
    "categories": ("category", "boolean"),
    "codes": ("code",),
    "dates": ("date", "timestamp"),
    "relabelled": ("label",),
    "never learnt": ("identifier", "text"),
}


def describe_schema(schema: Schema, patient_count: int, row_counts: dict[str, int]) -> str:
    summary_parts = [f"{format_count(patient_count, 'patient')} in {format_count(len(row_counts), 'table')}"]
    if schema.matrix:
        code_summary = format_count(len(schema.matrix.codes), "code")
        summary_parts = [f"{format_count(patient_count, 'patient')} in a matrix of {code_summary}, held as two tables"]
    if schema.index_date:
        summary_parts.append(f"dates count from {schema.index_date}")
    if schema.follow_up:
        summary_parts.append(f"follow-up ends at {' or '.join(schema.follow_up)}")
    if schema.outcome:
        summary_parts.append(
            f"outcome {schema.outcome.column}" + (f" = {schema.outcome.event}" if schema.outcome.event else "")
        )
    lines = ["; ".join(summary_parts) + "."]
    for name in dict.fromkeys([*schema.linked_tables, *schema.tables]):
        table = schema.tables[name]
        if name not in schema.linked_tables:
            purpose = f"a dictionary of {table.defines}" if table.defines else "of no patient"
            purpose = f"facts about {' and '.join(table.links)}" if table.links else purpose
            lines.append(f"{name}: {format_count(row_counts[name], 'row')}, {purpose}")
            continue
        granularity = (
            "one a patient"
            if name == schema.patients or table.single
            else "one a visit"
            if name == schema.visits
            else "events"
        )
        roles = {"key": table.key, "visit": table.visit, "parent": table.parent, "time": table.time}
        roles |= {"end": table.end, "rank": table.rank, "kind": table.kind}
        assigned_roles = [f"{role} {column}" for role, column in roles.items() if column]
        lines.append(f"{name}: {format_count(row_counts[name], 'row')}, {'; '.join([granularity, *assigned_roles])}")
        list_columns = [column_name for _, columns in iterate_code_lists(table) for column_name in columns]
        groups = {
            heading: [c for c in table.get_columns_of_type(*types) if c not in {*roles.values(), *list_columns}]
            for heading, types in _TYPE_GROUPS.items()
        }
        groups["lists of codes"] = [
            list_name if len(names) == 1 else f"{names[0]} to {names[-1]}"
            for list_name, names in iterate_code_lists(table)
        ]
        groups["the same on all of a patient's rows"] = table.statics
        groups["numbers with text among them"] = [
            column_name for column_name in table.get_columns_of_type(*NUMERIC_TYPES) if table.columns[column_name].mixed
        ]
        groups["part of the key"] = table.key_scope
        groups["keys to other rows"] = [
            f"{key} ({' or '.join(table.columns[key].referenced_tables)})" for key in table.foreign_keys
        ]
        groups["dropped"] = [column_name for column_name, column in table.columns.items() if column.drop]
        lines += [f"  {heading}: {format_list(columns)}" for heading, columns in groups.items() if columns]
    return "\n".join(lines)
