"""Evidence that a column identifies people, from its name and its values together."""

import re
from collections.abc import Sequence
from typing import Literal

from ehrsatz.identifiers import column_names
from ehrsatz.identifiers.lexicon import load_lexicon
from ehrsatz.identifiers.numbers import are_personal_numbers, are_shared_account_numbers, is_identifier_format
from ehrsatz.identifiers.person_names import NameEvidence, classify_name
from ehrsatz.identifiers.terms import get_value_terms, normalize_text, split_words

IdentifierKind = Literal["direct", "staff_or_site"]
SAMPLE_SIZE = 200  # distinct values that are examined

_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+")
# Minimum sum and minimum mean of the values' `NameEvidence`.
_THRESHOLDS = 2.5, 0.4
_THRESHOLDS_WITH_NAME_HINT = 1.0, 0.25
_MAX_QUANTITY_LENGTH = 6  # characters; a telephone number has more


def detect_identifier(column_name: str, values: Sequence[str], *, subject: str = "") -> IdentifierKind | None:
    """Return what the column identifies, or None if there is no evidence that it does.

    Args:
        column_name: The column's name, or its variable label.
        values: Distinct non-missing values, most frequent first. Dates are not expected.
        subject: For a dictionary, the names of its table and its key, which say what the column describes.
    """
    values = [value.removesuffix(".0") for value in values[:SAMPLE_SIZE]]  # SPSS and Stata store integers as floats
    is_attribute = column_names.has_term(column_name, "attribute")
    is_numeric = sum(_NUMBER.fullmatch(value) is not None for value in values) > 0.9 * len(values)
    if column_names.is_person_name(column_name) and not is_attribute:
        return "direct"
    is_direct = column_names.is_direct_identifier(column_name) or column_names.is_location(column_name)
    if column_names.has_term(column_name, "postal_abbreviation") and len(split_words(column_name)) == 1:
        is_direct |= bool(values) and all(re.fullmatch(r"\d{5}", value) for value in values)
    if is_numeric and column_names.is_ambiguous_word(column_name):  # such as a dose given, or a first result
        is_direct &= max(map(len, values)) > _MAX_QUANTITY_LENGTH
    if is_direct and not (is_attribute and values) and not _are_common_words(values):
        return "direct"
    is_measurement = is_numeric and any(re.search(r"[.,]\d*[1-9]", value) for value in values)
    is_count = is_numeric and "0" in values and not column_names.has_term(column_name, "number")
    if (
        column_names.is_staff_or_site(column_name)
        and not (is_measurement or is_count)
        and not _are_common_words(values)
    ):
        return "staff_or_site"
    if not values or is_measurement:
        return None
    describes_subject = column_names.is_bare_name(column_name) or column_names.has_term(column_name, "description")
    is_clinical = column_names.has_term(f"{column_name} {subject}" if describes_subject else column_name, "clinical")
    is_coded = is_clinical or any(column_names.has_term(column_name, role) for role in ("code_system", "code"))
    if not is_coded and are_personal_numbers(values):
        return "direct"
    if is_numeric:
        return "staff_or_site" if not is_coded and are_shared_account_numbers(values) else None
    if sum(map(is_identifier_format, values)) > 0.5 * len(values):
        return "direct"
    has_hint = column_names.may_contain_person_names(column_name) and not is_clinical and not is_attribute
    is_staff = any(column_names.has_term(column_name, role) for role in ("staff", "site"))
    if _are_names(values, has_hint=has_hint, is_clinical=is_clinical):
        return "staff_or_site" if is_staff else "direct"
    is_agent = is_staff or re.search(r"(?i)(by|user)$", column_name)
    if has_hint and is_agent and sum(map(_is_user_name, values)) > 0.5 * len(values):
        return "staff_or_site"
    are_logins = not is_coded and len(values) > 2 and sum(map(_is_login, values)) >= 0.7 * len(values)
    return "staff_or_site" if are_logins else None


def are_names(column_name: str, values: Sequence[str]) -> bool:
    """Return whether `values` are names of people or places. Unlike `detect_identifier`, a name alone is not enough."""
    is_clinical = column_names.has_term(column_name, "clinical")
    return _are_names(values, has_hint=column_names.may_contain_person_names(column_name), is_clinical=is_clinical)


def _are_common_words(values: Sequence[str]) -> bool:
    """Return whether the values are categories such as "urban" and "rural", whatever the column is called."""
    ordinary_words = get_value_terms("ordinary")

    def is_common(value: str) -> bool:
        words = split_words(value)
        if ordinary_words.issuperset(words) or (len(words) == 1 and column_names.has_term(value, "staff")):
            return bool(words)
        return value.islower() and load_lexicon().common_words.issuperset(words)

    return bool(values) and sum(map(is_common, values)) >= 0.75 * len(values)


def _are_names(values: Sequence[str], *, has_hint: bool, is_clinical: bool) -> bool:
    # Short codes such as F, M, II and C50 need no lexicon.
    if not any(re.search(r"[^\W\d_]{3}|[^\x00-\x7f]", value) for value in values):
        return False
    ratings = [classify_name(value) for value in values]
    if is_clinical:
        # A header can be clinical by coincidence, and eponymous categories are rarely all plain surnames.
        surnames = load_lexicon().surnames
        are_surnames = all(normalize_text(value) in surnames for value in values)
        if len(values) >= 4 and are_surnames and set(ratings) == {NameEvidence.KNOWN_NAME}:
            return True
        return ratings.count(NameEvidence.FULL_NAME) > 0.5 * len(ratings)
    # Smith, Brown and Wilson are also a fracture, a colour and a disease, but not in one column with Taylor.
    ambiguous_count = ratings.count(NameEvidence.AMBIGUOUS)
    max_ambiguous_count = 0.75 * len(ratings) if len(ratings) > 3 else 0
    if len(ratings) >= 3 and min(rating.value for rating in ratings) > 0 and ambiguous_count <= max_ambiguous_count:
        return True
    total = sum(rating.value for rating in ratings)
    if total >= max(2, len(ratings) / 2) and not {NameEvidence.COMMON, NameEvidence.AMBIGUOUS} & set(ratings):
        return True
    min_total, min_mean = _THRESHOLDS_WITH_NAME_HINT if has_hint else _THRESHOLDS
    return (total >= min_total and total >= min_mean * len(ratings)) or set(ratings) == {NameEvidence.FULL_NAME}


def _is_login(value: str) -> bool:
    """Return whether `value` is a listed surname joined to an initial or a given name: "jokafor", "ana.okafor"."""
    lexicon, words = load_lexicon(), split_words(value)
    if " " in value or not words or lexicon.common_words.issuperset(words):
        return False
    if len(words) == 2:
        return (len(words[0]) == 1 or words[0] in lexicon.given_names) and words[1] in lexicon.surnames
    return (
        len(words[0]) > 5
        and words[0].isascii()
        and (words[0][1:] in lexicon.surnames or words[0][:-1] in lexicon.surnames)
    )


def _is_user_name(value: str) -> bool:
    """Return whether `value` is a login, initials or a staff number: "jsmith", "J.S.", "RN0042"."""
    is_initials_or_number = re.fullmatch(r"([A-Z]\.?){2,3}|[A-Za-z]+[-_]?\d{2,}\w*", value) is not None
    return _is_login(value) or (
        is_initials_or_number and "".join(split_words(value)) not in load_lexicon().common_words
    )
