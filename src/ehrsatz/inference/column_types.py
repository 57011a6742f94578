"""Infer each column's type and text format from its name and its distinct values."""

from typing import Any

import polars as pl

from ehrsatz.cohort import conversion
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES, Column, ColumnType
from ehrsatz.cohort.conversion import MISSING_PATTERN
from ehrsatz.cohort.numbers import parse_number
from ehrsatz.identifiers.columns import SAMPLE_SIZE, detect_identifier
from ehrsatz.inference import name_patterns
from ehrsatz.inference.date_formats import infer_date_fields
from ehrsatz.inference.missing_values import assign_missing_values
from ehrsatz.inference.number_formats import NumberReading, convert_digits, read_numbers
from ehrsatz.inference.number_spread import is_bell_shaped
from ehrsatz.inference.value_frequencies import MIN_MATCH_FRACTION, TEXT, ValueFrequencies

__all__ = ["TEXT", "ValueFrequencies", "infer_column", "infer_list_separator"]

ICD_PATTERN = r"(?i)^(\d{3}\.?\d{0,2}|\d\d\.\d\d?|[A-Z]\d[\dA-Z]\.?[\dA-Z]{0,4}|[\dA-HJ-NP-Z]{3}[A-Z\d]{3}[A-Z\d])-*$"
_MAX_EXACT_DIGITS = 12  # of an integer on the grid of the bins


def infer_column(
    column_name: str,
    frequencies: ValueFrequencies,
    dtype: pl.DataType,
    declared: Column,
    *,
    is_patient_table: bool,
    evidence: list[str] | None = None,
) -> Column:
    """Infer a column's type and format. Fields that are set in `declared` override the inferred ones.

    The reason for each decision is appended to `evidence`. It has counts, and never a cell's value.
    """
    evidence = [] if evidence is None else evidence
    is_sentinel = conversion.mask_missing(TEXT, declared.model_copy(update={"type": "decimal"})).is_null()
    non_sentinel = frequencies.filter(~is_sentinel)
    non_missing = non_sentinel.filter(~TEXT.str.contains(MISSING_PATTERN))
    zero_digit, ascii_texts = convert_digits(non_missing)
    date_fields = infer_date_fields(column_name, ascii_texts, dtype, declared, evidence)
    placeholders = date_fields.pop("placeholders", [])
    numbers = (
        NumberReading(ascii_texts)
        if date_fields
        else read_numbers(ascii_texts, dtype, declared, is_patient_table=is_patient_table)
    )

    if declared.is_field_set("type"):
        column_type, reason = declared.type, ""
    elif date_fields:
        column_type, reason = date_fields["type"], ""
    else:
        column_type, reason = _infer_type(column_name, non_sentinel, non_missing, numbers, dtype, is_patient_table)
    if not declared.is_field_set("type") and column_type in (*NUMERIC_TYPES, "category", "code"):
        labeled_type = _apply_labels(column_name, column_type, non_missing, declared)
        column_type, reason = (
            labeled_type,
            reason if labeled_type == column_type else "the file's labels decide the type",
        )
    evidence += [reason] * bool(reason)

    fields: dict[str, Any] = {}
    if column_type in NUMERIC_TYPES:
        evidence += numbers.evidence
        fields = numbers.fields | (numbers.infer_precision(dtype) if column_type == "decimal" else {})
        fields["width"] = numbers.infer_width()
        if numbers.fraction < 1 and non_missing.row_count and not declared.is_field_set("type"):
            fields["mixed"] = True
    elif column_type in DATE_TYPES:
        fields = date_fields
    elif column_type == "boolean":
        fields = {"boolean_literals": _infer_boolean_literals(non_missing)}
    elif column_type == "code":
        fields = {"system": _infer_code_system(column_name, non_missing)}
    if column_type in (*NUMERIC_TYPES, *DATE_TYPES):
        fields["zero_digit"] = zero_digit
    column = Column.model_validate(fields | {"type": column_type}).apply_overrides(declared)
    # Text beside the values of a declared type is an error, which `mixed` would hide.
    has_other_text = column_type in NUMERIC_TYPES and numbers.fraction < 1 and non_missing.row_count > 0
    allows_answers = column.mixed or not (declared.is_field_set("mixed") or has_other_text)
    assign_missing_values(
        column_name,
        column,
        frequencies,
        is_sentinel,
        evidence,
        allows_answers=allows_answers,
        placeholders=placeholders,
    )
    return column


def _apply_labels(
    column_name: str, column_type: ColumnType, frequencies: ValueFrequencies, declared: Column
) -> ColumnType:
    """Revise `column_type` by the variable label and the value labels of an SPSS, Stata or SAS file."""
    has_labels = frequencies.get_fraction(TEXT.str.replace(r"\.0$", "").is_in(list(declared.labels))) > 0.5
    if not has_labels and not declared.title:
        return column_type
    values = list(declared.labels.values()) if has_labels else frequencies.texts.head(SAMPLE_SIZE).to_list()
    # A long variable label is a question, such as "Has the patient a phone?", and not a name.
    is_name = declared.title is not None and len(declared.title.split()) <= 4 and len(values) > 2
    if identifier_kind := detect_identifier(declared.title or "" if is_name else column_name, values):
        return "label" if identifier_kind == "staff_or_site" else "identifier"
    return "code" if has_labels and column_type in NUMERIC_TYPES else column_type


def _infer_type(
    column_name: str,
    non_sentinel: ValueFrequencies,
    non_missing: ValueFrequencies,
    numbers: NumberReading,
    dtype: pl.DataType,
    is_patient_table: bool,
) -> tuple[ColumnType, str]:
    """Return the type of a column without dates, and the reason.

    `non_sentinel` omits declared missing values; `non_missing` also omits the texts that match `MISSING_PATTERN`.
    """
    if not conversion.is_text_convertible(dtype):
        return "text", "the cells are neither text nor numbers"
    if _infer_boolean_literals(non_missing):
        return "boolean", f"all {non_missing.row_count:,} values are words for true and false"
    counts = f"{non_missing.row_count:,} values, {len(non_missing.texts):,} of them distinct"
    plain, number = numbers.frequencies, TEXT.cast(pl.Float64, strict=False)
    is_numeric = numbers.fraction >= MIN_MATCH_FRACTION
    is_flag = numbers.fraction == 1 and plain.get_fraction(number.is_in([0.0, 1.0])) == 1  # such as "has_phone"
    if not non_missing.row_count and not (
        name_patterns.is_identifier_name(column_name)
        or name_patterns.is_free_text_name(column_name)
        or name_patterns.is_code_name(column_name)
    ):
        return "category", "it has no values"
    if not is_flag and (
        private_type := _infer_private_type(
            column_name, non_missing, is_numeric=is_numeric, is_patient_table=is_patient_table
        )
    ):
        return private_type, f"its name or its values may identify someone ({counts})"
    # A leading zero marks a code, unless it is a rare typo among measurements, or pads them to a fixed width.
    padded_fraction = plain.get_fraction(TEXT.str.contains(r"^0\d"))
    is_zero_padded = padded_fraction > (0.01 if plain.get_fraction(TEXT.str.contains(r"^0?\.\d")) else 0)
    is_zero_padded = is_zero_padded and not (numbers.infer_width() and _are_measurements(numbers, non_missing))
    if is_numeric and is_zero_padded:
        return "code", f"{padded_fraction:.0%} of {non_missing.row_count:,} values have a leading zero"
    is_code_name = name_patterns.is_code_name(column_name) or name_patterns.is_icd_name(column_name)
    is_measurement = is_code_name and _are_measurements(numbers, non_missing)
    if (
        name_patterns.is_code_name(column_name)
        and not is_flag
        and not (is_numeric and name_patterns.is_quantity_name(column_name))
        and not is_measurement
    ):
        return "code", f"the name suggests a code, and the values can be codes ({counts})"
    may_be_icd = numbers.fraction < 1 and len(non_missing.texts) > 20 and not is_measurement
    if may_be_icd and _infer_code_system(column_name, non_missing) == "icd":
        return "code", f"the name suggests a code, and the values have the form of ICD codes ({counts})"
    if name_patterns.is_key_name(column_name):  # a foreign key whose target may be a person or a site
        if name_patterns.is_event_type_name(column_name):
            return "code", f"the name suggests the key of a code ({counts})"
        return "identifier" if _is_mostly_unique(non_missing) else "label", f"the name suggests a key ({counts})"
    is_numeric |= numbers.fraction >= 0.2 and len(plain.texts) > 20 and not is_zero_padded
    # A few distinct texts that include a non-number are categories: stages 1, 2, 3, 3a.
    if is_numeric and not (len(non_missing.texts) <= 20 and numbers.fraction < 0.99):
        is_integral = plain.get_fraction(number != number.floor()) == 0
        if is_integral and _has_long_codes(plain):
            return "code", f"integers of more than {_MAX_EXACT_DIGITS} digits recur ({counts})"
        is_integer = is_integral and (dtype.is_float() or not numbers.infer_precision(dtype)["padding"])
        return (
            "integer" if is_integer else "decimal",
            f"{numbers.fraction:.0%} of {non_missing.row_count:,} values are numbers",
        )
    if name_patterns.is_caption_name(column_name) and not is_patient_table:
        return "category", f"the name suggests a description ({counts})"
    return _infer_text_type(non_sentinel, is_patient_table=is_patient_table), f"text: {counts}"


def _are_measurements(numbers: NumberReading, non_missing: ValueFrequencies) -> bool:
    """Return whether the cells are numbers that have a unit or a bell-shaped distribution, as no codes do."""
    notation = numbers.fields.get("notation")
    if notation and " " in notation.template and numbers.fraction >= MIN_MATCH_FRACTION:
        return True
    return len(non_missing.texts) - len(numbers.frequencies.texts) <= 20 and is_bell_shaped(numbers.frequencies)


def _has_long_codes(numbers: ValueFrequencies) -> bool:
    """Return whether integers that the grid of the bins cannot hold recur, unlike typos and epoch timestamps."""
    is_long = TEXT.str.contains(rf"^-?\d{{{_MAX_EXACT_DIGITS + 1},}}$") & ~TEXT.str.contains(r"^-?9+$")
    long_numbers = numbers.filter(is_long & (pl.col("row_count") > 1))
    return long_numbers.row_count > 0.01 * numbers.row_count and len(numbers.texts) < numbers.row_count / 2


def infer_list_separator(column_name: str, frequencies: ValueFrequencies, dtype: pl.DataType) -> str | None:
    """Return the item separator if the cells are lists of codes, or else None."""
    if isinstance(dtype, pl.List):
        return (
            conversion.LIST_SEPARATOR
            if conversion.is_text_convertible(dtype)
            and (dtype.inner == pl.String or name_patterns.is_code_name(column_name))
            else None
        )
    frequencies = frequencies.filter(~TEXT.str.contains(MISSING_PATTERN))
    if dtype != pl.String or (_are_numbers(frequencies) and not name_patterns.is_code_name(column_name)):
        return None
    for separator in ("; ", ";", "|", ", ", ",", " "):
        if frequencies.get_fraction(TEXT.str.contains(separator, literal=True)) < 0.1:
            continue
        items = frequencies.split(separator)
        # Commas and spaces also occur inside names and prose, so they count only between codes.
        has_low_item_cardinality = separator.strip() in (";", "|") and len(items.texts) <= min(
            len(frequencies.texts) / 2, 60
        )
        if (
            has_low_item_cardinality
            or items.get_fraction(TEXT.str.contains(r"^[A-Z]{0,3}[0-9][[:word:].]*[[:word:]]$")) >= MIN_MATCH_FRACTION
        ):
            return None if infer_date_fields(column_name, frequencies, dtype, Column(), []) else separator
    return None


def _are_numbers(frequencies: ValueFrequencies) -> bool:
    """Return whether commas are decimal marks or thousands separators. In 401,250,272 every item has three digits."""
    has_short_group = frequencies.texts.str.contains(r"^\d\d?,").any()
    has_fractions = frequencies.get_fraction(TEXT.str.contains(r"\.\d+$")) > 0.95  # as in 100,000.00
    decimal_marks = ",." if has_short_group or has_fractions else ","
    return any(frequencies.get_fraction(parse_number(TEXT, mark).is_not_null()) > 0.95 for mark in decimal_marks)


def _infer_private_type(
    column_name: str, frequencies: ValueFrequencies, *, is_numeric: bool, is_patient_table: bool
) -> ColumnType | None:
    """Return the type of a column that identifies people, or None for any other column."""
    # In an event table, a bare "name" is usually a test's or a drug's.
    if name_patterns.is_bare_name(column_name) and (
        _is_mostly_unique(frequencies) or (is_patient_table and name_patterns.normalize_name(column_name).isascii())
    ):
        return "identifier"
    if identifier_kind := detect_identifier(column_name, frequencies.texts.head(SAMPLE_SIZE).to_list()):
        return "label" if identifier_kind == "staff_or_site" else "identifier"
    if (
        name_patterns.is_bare_site_name(column_name)
        and not name_patterns.is_code_name(column_name)
        and frequencies.get_fraction(TEXT.str.contains(r"^C\d\d|^\D+$")) < MIN_MATCH_FRACTION
    ):
        return "label"  # a site without digits is usually a part of the body
    if name_patterns.is_free_text_name(column_name) and not is_numeric:
        return "text"
    if (
        is_patient_table
        and (name_patterns.is_person_key_name(column_name) or name_patterns.is_record_number_name(column_name))
        and len(frequencies.texts) > 0.9 * frequencies.row_count
    ):
        return "identifier"
    return (
        "identifier"
        if is_patient_table and not name_patterns.is_code_name(column_name) and _are_serial_numbers(frequencies)
        else None
    )


def _are_serial_numbers(frequencies: ValueFrequencies) -> bool:
    """Return whether the cells are long distinct numbers, or shorter ones too dense to be distinct by chance."""
    if (
        len(frequencies.texts) <= 0.9 * frequencies.row_count
        or frequencies.get_fraction(TEXT.str.contains(r"^\d{5,}$")) < MIN_MATCH_FRACTION
    ):
        return False
    if frequencies.get_fraction(TEXT.str.contains(r"^\d{7,}$")) >= MIN_MATCH_FRACTION:
        return True
    numbers = frequencies.texts.cast(pl.Int64, strict=False).drop_nulls().to_numpy()
    expected_repeats = frequencies.row_count**2 / 2 / (numbers.max() - numbers.min() + 1)
    return bool(expected_repeats > 10 * (1 + frequencies.row_count - len(frequencies.texts)))


def _infer_text_type(frequencies: ValueFrequencies, *, is_patient_table: bool) -> ColumnType:
    is_prose = frequencies.get_fraction(TEXT.str.count_matches(r"\s+") >= 4) > 0.3
    if is_prose and frequencies.get_fraction(pl.col("row_count") <= 2) > 0.3:
        return "text"
    # High cardinality detects surnames and towns, whatever the column's name.
    has_high_cardinality = (
        is_patient_table and len(frequencies.texts) > 30 and len(frequencies.texts) > 0.2 * frequencies.row_count
    )
    return "identifier" if has_high_cardinality or _is_mostly_unique(frequencies) else "category"


def _is_mostly_unique(frequencies: ValueFrequencies) -> bool:
    return len(frequencies.texts) > 10 and frequencies.get_fraction(pl.col("row_count") == 1) > 0.5


def _infer_boolean_literals(frequencies: ValueFrequencies) -> list[str]:
    """Return the most frequent [false, true] literals, or [] if the column is not boolean."""
    if not 0 < len(frequencies.texts) <= 6:
        return []
    text_by_lowercase = {text.lower(): text for text in frequencies.texts.reverse()}
    for true, false in conversion.BOOLEAN_LITERALS.items():
        if set(text_by_lowercase) == {true, false} or (true == "true" and set(text_by_lowercase) <= {true, false}):
            return [text_by_lowercase.get(false, false), text_by_lowercase.get(true, true)]
    return []


def _infer_code_system(column_name: str, frequencies: ValueFrequencies) -> str | None:
    if name_patterns.is_concept_id_name(column_name):
        return "concept"
    return (
        "icd"
        if name_patterns.is_icd_name(column_name)
        and frequencies.get_fraction(TEXT.str.contains(ICD_PATTERN)) >= MIN_MATCH_FRACTION
        else None
    )
