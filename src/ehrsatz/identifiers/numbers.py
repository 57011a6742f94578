"""Evidence that values are contact details, street addresses or national identification numbers."""

import re
from collections.abc import Sequence
from importlib import import_module

from ehrsatz.identifiers.terms import compile_terms, split_words

_EMAIL = r"[^@\s]{1,64}@[^@\s]{1,255}\.[A-Za-z]{2,}"
# Within other text, a national telephone number without a label cannot be told from a drug code or a date.
_CONTACT_IN_TEXT = re.compile(
    rf"(?i){_EMAIL}|(?:(?<![\w.])\+|\b(?:tel|phone|fax|mobil)\w*\W{{0,3}})\d[\d ()/-]{{7,}}\d"
    r"|(?<![\w-])\d{3}-\d{2,3}-\d{4}\b"
)
_IDENTIFIER_FORMATS = re.compile(
    "|".join(
        [
            _EMAIL,
            r"\d{3}-\d\d-\d{4}|\d{3} \d{3} \d{4}",  # social security and NHS numbers
            r"\+\d[\d ().-]{7,}|\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4}",  # telephone numbers
            r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",  # UUID
            r"[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d",  # British and Canadian postcodes
        ]
    )
)
# python-stdnum modules for numbers that identify a person and have a check digit.
_NATIONAL_NUMBER_MODULES = (
    "at.vnr be.nn bg.egn br.cpf ca.sin ch.ssn cl.rut cn.ric cz.rc de.idnr ee.ik es.dni es.nie fi.hetu fr.nir gb.nhs"
    " gr.amka hr.oib id.nik ie.pps il.idnr in_.aadhaar it.codicefiscale jp.in_ kr.rrn mx.curp nl.bsn no.fodselsnummer"
    " pl.pesel ro.cnp se.personnummer th.pin tr.tckimlik za.idnr iban"
)
_SAMPLE_SIZE = 24
_MIN_CHECKSUM_VALUES = 6  # one number in ten passes a check digit by chance
_MIN_VALID_FRACTION = 0.8


def contains_contact(text: str) -> bool:
    """Return whether `text` contains an e-mail address, a telephone number or a social security number."""
    return any("@" in match[0] or sum(map(str.isdigit, match[0])) >= 9 for match in _CONTACT_IN_TEXT.finditer(text))


def is_identifier_format(value: str) -> bool:
    """Return whether the form of `value` alone shows it to be contact details, an address or a UUID."""
    if _IDENTIFIER_FORMATS.fullmatch(value):
        return True
    words = split_words(value)
    street = compile_terms("streets", "value_terms.toml").search("_".join(words))
    has_house_number = any(re.fullmatch(r"\d{1,4}[a-z]?", word) for word in words)
    # "ST 2" is a type and "via 2" a route: an address also has a capitalised name.
    return street is not None and has_house_number and any(word.istitle() for word in re.findall(r"\w{4,}", value))


def are_personal_numbers(values: Sequence[str]) -> bool:
    """Return whether the distinct `values` are telephone numbers, or national numbers, of one country."""
    sample = values[:_SAMPLE_SIZE]
    required_count = _MIN_VALID_FRACTION * len(sample)
    sample = [value for value in sample if sum(map(str.isdigit, value)) >= 7 and len(value) <= 34]
    if not sample or len(sample) < required_count:
        return False
    if len(sample) >= _MIN_CHECKSUM_VALUES:
        for module_name in _NATIONAL_NUMBER_MODULES.split():
            if sum(map(import_module(f"stdnum.{module_name}").is_valid, sample)) >= required_count:
                return True
    # Without a trunk prefix or separators, most numbers of this length are a telephone number somewhere.
    sample = [
        value for value in sample if re.fullmatch(r"(?=[0(]|\d+[ -]\d+[ -]\d)[\d ()/-]{9,}|(0\d\.)[\d.]{11}", value)
    ]
    return len(sample) >= required_count and _count_telephone_numbers(sample) >= required_count


def are_shared_account_numbers(values: Sequence[str]) -> bool:
    """Return whether the distinct `values` are a few long numbers of one length, such as care homes' telephones.

    SNOMED CT identifiers and trade item numbers have that form too, and are told by their check digits.
    """
    from stdnum import ean, verhoeff

    if not 1 < len(values) <= _SAMPLE_SIZE or len(set(map(len, values))) > 1:
        return False
    if not all(re.fullmatch(r"\d{9,13}", value) and not value.endswith("000") for value in values):
        return False
    return not any(all(map(module.is_valid, values)) for module in (verhoeff, ean))


def _count_telephone_numbers(values: list[str]) -> int:
    """Return the largest number of `values` that are valid telephone numbers in one region."""
    import phonenumbers

    def is_valid(value: str, region: str) -> bool:
        try:
            return phonenumbers.is_valid_number(phonenumbers.parse(value, region))
        except phonenumbers.NumberParseException:
            return False

    regions = (region for region in phonenumbers.SUPPORTED_REGIONS if any(is_valid(v, region) for v in values[:2]))
    return max((sum(is_valid(value, region) for value in values) for region in regions), default=0)
