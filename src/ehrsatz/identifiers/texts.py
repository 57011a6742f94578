"""Evidence that one text, such as a header, a label or a file name, identifies a person."""

import re
from collections.abc import Sequence

from ehrsatz.identifiers.numbers import contains_contact
from ehrsatz.identifiers.person_names import contains_full_name, contains_probable_name, contains_titled_name
from ehrsatz.identifiers.terms import get_value_terms, split_column_name

# Six or more digits that are not a compact date or month, such as 20240501.
_RECORD_NUMBER = re.compile(r"(?<![\d.])(?!(?:19|20)\d\d[01]\d(?:[0-3]\d(?:\d{4}|\d{6})?)?(?!\d))\d{6,}")
_LABELLED_NUMBER = re.compile(r"(?i)(?<![a-z])(mrn|nhs|ssn|dob|pesel|cpf|curp|bsn)(?![a-z])[\W_]{0,3}\w{0,4}\d{3}")
# An ICD-10 or ATC code, or a code after the name of its system.
_CLINICAL_CODE = re.compile(
    r"(?<![A-Za-z\d])(?:[A-Z]\d\d\.\d{1,4}|[A-Z]\d\d[A-Z]{2}\d\d)(?![A-Za-z\d])"
    r"|(?i:icd|dx|diag|cpt|snomed|atc|code)\w{0,8}?[\W_]+[A-Za-z]?\d{3}"
)


def identifies_person(text: str) -> bool:
    """Return whether `text` has a person's full name, contact details or labelled record number."""
    return contains_contact(text) or _LABELLED_NUMBER.search(text) is not None or contains_full_name(text)


def may_identify_person(text: str) -> bool:
    """Like `identifies_person`, but also on weaker evidence. Use it where a false positive costs little."""
    return identifies_person(text) or contains_probable_name(text)


def has_record_number(text: str) -> bool:
    """Return whether `text` has a number as long as a record number. A SNOMED code is as long."""
    return _RECORD_NUMBER.search(text) is not None


def is_personal_row(cells: Sequence[str | None]) -> bool:
    """Return whether a title or header row may be about a person. A row of field numbers has one in most cells."""
    texts = [cell for cell in cells if cell]
    return any(map(may_identify_person, texts)) or 0 < sum(map(has_record_number, texts)) <= len(texts) / 2


def has_contact_or_title(text: str) -> bool:
    """Return whether `text` has contact details or a titled name, which no clinical description has."""
    return contains_contact(text) or contains_titled_name(text)


def contains_clinical_condition(text: str) -> bool:
    """Return whether `text` has a clinical code, or the word "disease" or "syndrome" beside an eponym."""
    words = split_column_name(text)
    has_eponym = not get_value_terms("eponyms").isdisjoint(words) and not get_value_terms("disease").isdisjoint(words)
    return has_eponym or _CLINICAL_CODE.search(text) is not None


def redact_name(name: str) -> str:
    """Return a file, sheet or table name for a log message, or a placeholder if it may identify a person."""
    return "(name withheld)" if has_record_number(name) or may_identify_person(name) else name
