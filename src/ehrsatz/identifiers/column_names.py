"""What a column's name says about identifiers, in the languages of `column_terms.toml`."""

import re
from functools import lru_cache

from ehrsatz.identifiers.terms import abbreviates_term, compile_terms, split_column_name

_ENGLISH_PERSON = "patient|person|subject|participant|individual|member|bene|beneficiary|enrolee|enrollee|pat|pt|subj"
_ENGLISH_NUMBER = "id|key|no|nr|num|number|uuid|guid|barcode|identifier"
_ENGLISH_IDENTIFIER = re.compile(
    rf"(^|_)(({_ENGLISH_PERSON}|mothers?|fathers?|parent|spouse|kin|guardian|contact|family|first|last|middle|given"
    r"|maiden|full)_?(name|nm)|[fl]_?name|initials|next_of_kin|maiden|emergency_contact|employer"
    r"|ssn|nino|bsn|cpr|passport|drivers|mrn|person_source_value|social_security|imei|iban"
    r"|(nhs|chi|national|insurance|medicare|medicaid|policy|account|record|chart|hospital|licen[cs]e|serial"
    rf"|accession|card|tax|citizen|resident|registration|plan)_?({_ENGLISH_NUMBER})"
    r"|(mobile|cell)_(no|number)|url|ip_address)(_|$)|^(first|last|middle|given|family|mobile)$"
)
_ENGLISH_LOCATION = re.compile(
    r"(^|_)(address|addr|street|city|town|village|suburb|county|district|municipality|borough|neighbou?rhood|parish"
    r"|birth_?place|place_of_(birth|residence)|zip|zip_?code|post_?code|postal|plz|fips|census_tract|lsoa|msoa"
    r"|latitude|longitude|location_id)(_|$)|^(tract|lat|lon|lng)$"
)


def _join_words(column_name: str) -> str:
    # An English abbreviation may end a name in an unspaced script: "患者ID".
    spaced_name = re.sub(r"(?<=[^\x00-\u0dff])(?=[A-Za-z])", " ", column_name)
    return "_".join(word for word in split_column_name(spaced_name) if not word.isdigit())


@lru_cache(maxsize=2**17)
def has_term(column_name: str, list_name: str) -> bool:
    """Return whether `column_name` contains a term of the list `list_name`."""
    has_whole_term = compile_terms(list_name).search(_join_words(column_name)) is not None
    return has_whole_term or abbreviates_term(column_name, list_name)


def _remove_terms(column_name: str, *list_names: str) -> str:
    """Return the words of `column_name` that are in none of the lists, joined by `_`."""
    remainder = _join_words(column_name)
    for list_name in list_names:
        remainder = compile_terms(list_name).sub("", remainder)
    return remainder.strip("_")


def _has_only_terms(column_name: str, *list_names: str) -> bool:
    """Return whether the name has a term of each list, and otherwise only particles such as "de" and "ya"."""
    remainder = _remove_terms(column_name, *list_names).split("_")
    particles = {"", "de", "del", "do", "da", "di", "du", "of", "ya", "la", "medical", "medico", "clinica"}
    return all(has_term(column_name, list_name) for list_name in list_names) and particles.issuperset(remainder)


def is_ambiguous_word(column_name: str) -> bool:
    """Return whether the name is one word that may stand for a part of a person's name or for a telephone."""
    return _join_words(column_name) in ("first", "last", "middle", "given", "mobile")


def is_person_key(column_name: str) -> bool:
    """Return whether the name is "patient number" or "patient code" in some language."""
    is_count = not {"patients", "persons", "pacientes"}.isdisjoint(split_column_name(column_name))
    return not is_count and _has_only_terms(column_name, "person", "number")


def is_record_number(column_name: str) -> bool:
    """Return whether the name is that of a number which an institution or a state gives to one person."""
    if has_term(column_name, "attribute"):
        return False
    if has_term(column_name, "record_number") or has_term(column_name, "national_number"):
        return True
    return _has_only_terms(column_name, "record", "number") and not {"code", "n"} & set(split_column_name(column_name))


def is_bare_name(column_name: str) -> bool:
    """Return whether the name is only "name", which may be a person's or a test's."""
    return _has_only_terms(column_name, "name")


def is_person_name(column_name: str) -> bool:
    """Return whether the name says that the column holds names of patients or of their relatives."""
    named_subject = has_term(column_name, "person") or has_term(column_name, "relative")
    return has_term(column_name, "person_name") or (named_subject and has_term(column_name, "name"))


def is_direct_identifier(column_name: str) -> bool:
    """Return whether the name is that of a person's name, number or contact details."""
    return (
        _ENGLISH_IDENTIFIER.search(_join_words(column_name)) is not None
        or is_person_name(column_name)
        or any(has_term(column_name, list_name) for list_name in ("contact", "national_number", "record_number"))
    )


def is_location(column_name: str) -> bool:
    """Return whether the name is that of a place smaller than a region."""
    return _ENGLISH_LOCATION.search(_join_words(column_name)) is not None or has_term(column_name, "location")


def is_staff_or_site(column_name: str) -> bool:
    """Return whether the name leaves no doubt that each value is a member of staff or a site.

    It does for `attending_md`, `admit_provider_id` and `entered_by`, and not for `time_in_hospital`,
    `hospital_ownership` or `confirmed_by`.
    """
    if has_term(column_name, "attribute"):
        return False
    name = _join_words(column_name)
    if name.endswith("_by"):
        return has_term(column_name, "clerical_action")
    if re.fullmatch(r"site_?(id|key|no|nr|num|number|name)|user(_?(id|name))?|\w+_user_?(id|name)", name):
        return True
    if re.fullmatch(r"hospital_?(no|nr|num|number)", name):  # in Britain, a patient's record number
        return False
    unsuffixed_name = re.sub(r"(?<=[a-z]{4})(id|code|name)$|[명名]$", "", name)
    head = _remove_terms(unsuffixed_name, "number", "name", "staff_qualifier")
    return any(re.search(f"(?:{compile_terms(role).pattern})$", head) for role in ("staff", "site"))


def may_contain_person_names(column_name: str) -> bool:
    """Return whether the name allows for people, sites or places, so that weak evidence in the values suffices."""
    lists = ("staff", "site", "name", "relative", "person")
    return (
        any(has_term(column_name, list_name) for list_name in lists)
        or not {"by", "user", "contact", "site", "place"}.isdisjoint(split_column_name(column_name))
        or is_location(column_name)
    )
