"""Cells that would pass the threshold on patients, or bypass it, and still identify someone."""

import polars as pl

from ehrsatz.cohort import PATIENT, Cohort, Table, conversion
from ehrsatz.cohort.conversion import BRACKETED_NOTE, MISSING_PATTERN
from ehrsatz.identifiers.column_names import has_term
from ehrsatz.identifiers.columns import SAMPLE_SIZE, detect_identifier
from ehrsatz.identifiers.texts import has_contact_or_title
from ehrsatz.identifiers.value_patterns import NUMBER_PATTERN
from ehrsatz.inference import name_patterns
from ehrsatz.inference.column_types import TEXT, ValueFrequencies


def find_personal_dictionary_columns(table_name: str, table: Table, frame: pl.LazyFrame) -> list[str]:
    """Return the columns of a dictionary that hold people, places, contact details or notes, and not descriptions."""
    dtypes = frame.collect_schema()
    column_names = [
        name for name in table.get_columns_of_type("category", "code", "identifier", "text") if name != table.defines
    ]
    personal_columns = [
        name
        for name in column_names
        if name_patterns.is_free_text_name(name)
        or detect_identifier(name, sample_values(frame, name, dtypes[name]), subject=f"{table_name} {table.defines}")
    ]
    unrecognized_columns = [
        name for name in column_names if not (table.columns[name].verbatim or _is_dictionary_field(name))
    ]
    if personal_columns:  # the other cells of a row may be about the same person
        text_columns = [
            name
            for name in table.get_columns_of_type("text")
            if name in column_names and not name_patterns.is_description_name(name)
        ]
        return list(dict.fromkeys([*personal_columns, *unrecognized_columns, *text_columns]))
    if len(column_names) == 1:
        return []
    # The first column is the description, unless another is named so. The rest must be classifications.
    has_description = any(map(name_patterns.is_description_name, column_names)) or any(
        map(name_patterns.is_bare_name, column_names)
    )
    other_columns = (
        unrecognized_columns if has_description or len(unrecognized_columns) > 2 else unrecognized_columns[1:]
    )
    return [
        name
        for name in other_columns
        if ValueFrequencies.from_column(frame, name, dtypes[name]).get_fraction(pl.col("row_count") == 1) > 0.5
    ]


def _is_dictionary_field(column_name: str) -> bool:
    list_names = ("attribute", "clinical", "code_system", "dictionary_field")
    is_listed = any(has_term(column_name, list_name) for list_name in list_names)
    return is_listed or any(
        pattern(column_name)
        for pattern in (
            name_patterns.is_description_name,
            name_patterns.is_bare_name,
            name_patterns.is_code_name,
            name_patterns.is_key_name,
        )
    )


def sample_values(frame: pl.LazyFrame, column_name: str, dtype: pl.DataType) -> list[str]:
    """Return a column's most frequent non-missing texts."""
    return (
        ValueFrequencies.from_column(frame, column_name, dtype)
        .filter(~TEXT.str.contains(MISSING_PATTERN))
        .texts.head(SAMPLE_SIZE)
        .to_list()
    )


def find_personal_values(frame: pl.LazyFrame, column_name: str, min_row_count: int) -> list[str]:
    """Return the values in at least `min_row_count` rows that have a titled name or contact details."""
    text = conversion.convert_to_text(pl.col(column_name), frame.collect_schema()[column_name])
    counts = frame.group_by(column_name).agg(__rows=pl.len()).group_by(text.alias("text")).agg(pl.sum("__rows"))
    frequent = counts.filter(pl.col("__rows") >= min_row_count, TEXT.str.contains(r"[@ .+]")).collect()
    return list(filter(has_contact_or_title, frequent["text"]))


def find_personal_answers(frame: pl.LazyFrame, question: str, answer: str, min_row_count: int) -> list[str]:
    """Return the frequent values of `answer` that are identifiers, taking each value of `question` for a column."""
    dtypes = frame.collect_schema()
    counts = frame.group_by(question, answer).agg(__rows=pl.len()).filter(pl.col("__rows") >= min_row_count)
    texts = counts.sort("__rows", answer, descending=True).select(
        question=conversion.convert_to_text(pl.col(question), dtypes[question]),
        text=conversion.convert_to_text(pl.col(answer), dtypes[answer]),
    )
    groups = (
        texts.filter(~TEXT.str.contains(f"{MISSING_PATTERN}|{NUMBER_PATTERN}"))
        .drop_nulls()
        .group_by("question")
        .agg(TEXT)
    )
    return [
        value
        for question_text, values in groups.collect().iter_rows()
        # A long question is a sentence, whose words do not say what its answers are.
        if len(values) > 1 and detect_identifier(question_text if len(question_text.split()) <= 3 else "", values)
        for value in values
    ]


def has_rare_null_spelling(cohort: Cohort, table_name: str, column_name: str, min_patients: int) -> bool:
    """Return whether a column's missing cells would be written as a bracketed note that too few patients have."""
    null_value = cohort.schema.tables[table_name].columns[column_name].null_value
    if not pl.Series([null_value]).str.contains(f"(?i)^{BRACKETED_NOTE}$").item():
        return False
    if table_name not in cohort.schema.linked_tables:
        return True
    text = conversion.convert_to_text(pl.col(column_name), cohort.raw_tables[table_name].collect_schema()[column_name])
    rows = cohort.attach_patients(table_name).filter(text == null_value)
    return bool(rows.select(pl.col(PATIENT).n_unique()).collect().item() < min_patients)
