"""Renaming tables, and every reference to them in the schema."""

from ehrsatz.cohort import Cohort, Schema


def rename_tables(cohort: Cohort, table_names: dict[str, str]) -> Cohort:
    """Return `cohort` with each key of `table_names` renamed to its value. `cohort` itself is unchanged."""
    if not table_names:
        return cohort
    frames = {table_names.get(name, name): frame for name, frame in cohort.raw_tables.items()}
    schema = cohort.schema.model_copy(deep=True)
    for old_name, new_name in table_names.items():
        _rename_table(schema, old_name, new_name)
    return Cohort(frames, schema, cohort.provenance, cohort.source, cohort.declared)


def _rename_table(schema: Schema, old_name: str, new_name: str) -> None:
    def rename[Name: (str, str | None)](name: Name) -> Name:
        """Rename the table, and the columns that a one-to-one table adds to the patient table as `table.column`."""
        if name is not None and (name == old_name or name.startswith(f"{old_name}.")):
            return new_name + name.removeprefix(old_name)
        return name

    schema.tables = {rename(name): table for name, table in schema.tables.items()}
    schema.storage = {rename(name): storage for name, storage in schema.storage.items()}
    schema.patients, schema.visits = rename(schema.patients), rename(schema.visits)
    schema.quasi_identifiers, schema.follow_up = (
        list(map(rename, schema.quasi_identifiers)),
        list(map(rename, schema.follow_up)),
    )
    schema.index_date = rename(schema.index_date)
    if schema.outcome:
        schema.outcome.column = rename(schema.outcome.column)
    if schema.matrix:
        schema.matrix.table = rename(schema.matrix.table)
    schema.rules = {name: rule.replace(old_name, new_name) for name, rule in schema.rules.items()}
    for table in schema.tables.values():
        for column in table.columns.values():
            column.references = rename(column.references)
            if reference := column.references_by:
                reference.tables = {value: rename(target) for value, target in reference.tables.items()}
