"""Detect patients who are one person under several keys."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrsatz.cohort.cohort import Cohort
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.cohort.linking import PATIENT
from ehrsatz.cohort.schema import Table
from ehrsatz.identifiers import column_names
from ehrsatz.identifiers.columns import SAMPLE_SIZE, are_names
from ehrsatz.identifiers.persons import PersonEvidence, find_composite_person_key, find_person_columns
from ehrsatz.inference import name_patterns
from ehrsatz.inference.persons import cast_to_text, sample_as_text

_MIN_DUPLICATE_COUNT = 5
_MIN_RATIO_TO_CHANCE = 10
_MIN_BIRTH_YEAR_SPREAD = 12


def find_duplicate_patients(cohort: Cohort) -> tuple[str, NDArray[np.bool_]] | None:
    """Return a description and a mask of the patients who are the same person as an earlier one, or None."""
    table_name = cohort.schema.linked_tables[0]
    table = cohort.schema.tables[table_name]
    attached = cohort.attach_patients(table_name).drop_nulls(PATIENT)
    patients = attached if cohort.schema.patients else attached.unique(PATIENT, keep="first", maintain_order=True)
    sample = sample_as_text(patients.drop(PATIENT), None)
    identity_columns = (
        _find_person_column(sample, table)
        or _find_identifying_combination(sample, table)
        or find_composite_person_key(sample.drop(table.get_columns_of_type("decimal", "boolean", "text")))
    )
    if not identity_columns:
        return None
    rows = cast_to_text(patients.select(PATIENT, *identity_columns)).drop_nulls().collect()
    mask = np.zeros(len(cohort), bool)
    mask[rows.filter(~pl.struct(identity_columns).is_first_distinct())[PATIENT].cast(pl.Int64).to_numpy()] = True
    return f"same {' and '.join(identity_columns)} as an earlier patient", mask


def _find_person_column(sample: pl.DataFrame, table: Table) -> list[str]:
    for column in find_person_columns(sample):
        # Sex alone also agrees within the sets of a matched study, which have a `case_id`.
        is_identifier = table.columns[column.name].type == "identifier" or not table.key
        is_named = column_names.is_direct_identifier(column.name) and not column_names.is_person_name(column.name)
        if column.evidence is PersonEvidence.BIRTH_DATE or (
            column.evidence is PersonEvidence.SEX and (is_identifier or is_named)
        ):
            return [column.name]
    return []


def _find_identifying_combination(sample: pl.DataFrame, table: Table) -> list[str]:
    """Return identifier columns and a birth date, if far more rows share all of them than would by chance.

    Without a birth date, the identifiers must include a person's name.
    """
    identifiers = [
        name
        for name in table.get_columns_of_type("identifier")
        if sample[name].count() >= 0.9 * len(sample) and sample[name].drop_nulls().is_duplicated().any()
    ]
    birth_column = next(
        (
            name
            for name in table.get_columns_of_type(*DATE_TYPES)
            if name_patterns.is_birth_name(name) or _spans_decades(sample[name])
        ),
        None,
    )
    full_names = (name for name in identifiers if _are_full_names(sample[name]))
    anchor_column = birth_column or next(full_names, None)
    columns = list(dict.fromkeys([*identifiers, anchor_column or ""]))
    if anchor_column is None or len(columns) < 2:
        return []
    rows = sample.select(columns).drop_nulls()
    distinct_rows = rows.unique(maintain_order=True)
    # Shuffling the distinct rows' anchors estimates the coincidences between different persons.
    expected_match_count = (
        len(distinct_rows) - distinct_rows.with_columns(pl.col(anchor_column).shuffle(seed=0)).n_unique()
    )
    is_significant = len(rows) - len(distinct_rows) >= max(
        _MIN_DUPLICATE_COUNT, _MIN_RATIO_TO_CHANCE * expected_match_count
    )
    return columns if is_significant else []


def _spans_decades(dates: pl.Series) -> bool:
    """Return whether the middle half of the `dates` is as widely spread as birth dates are."""
    years = dates.str.extract(r"((?:19|20)\d\d)").cast(pl.Int32).drop_nulls().to_numpy()
    return len(years) > 0 and bool(np.ptp(np.quantile(years, [0.25, 0.75])) >= _MIN_BIRTH_YEAR_SPREAD)


def _are_full_names(column: pl.Series) -> bool:
    values = column.drop_nulls().unique(maintain_order=True)
    is_name = column_names.is_person_name(column.name) or are_names("", values.head(SAMPLE_SIZE).to_list())
    return len(values) > 0.25 * len(column) and is_name
