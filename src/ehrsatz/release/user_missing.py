"""Screening the user-missing codes of SPSS, Stata and SAS, such as 999 or .a, which a file declares and labels."""

import polars as pl

from ehrsatz.cohort import PATIENT, Cohort, conversion


def find_rare_user_missing(cohort: Cohort, table_name: str, column_name: str, min_patients: int) -> list[str]:
    """Return the column's user-missing codes that fewer than `min_patients` patients have."""
    codes = list(cohort.schema.get_storage(table_name).variables[column_name].user_missing)
    if not codes or table_name not in cohort.schema.linked_tables:
        return codes
    rows = cohort.attach_patients(table_name)
    code = conversion.convert_to_key(pl.col(column_name), rows.collect_schema()[column_name]).alias("code")
    pairs = rows.select(PATIENT, code).filter(pl.col("code").is_in(codes)).drop_nulls().unique()
    frequent = set(pairs.group_by("code").len().filter(pl.col("len") >= min_patients).collect()["code"])
    return [code for code in codes if code not in frequent]
