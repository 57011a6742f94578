"""Evidence that one text is, or contains, the name of a person or a settlement."""

import re
from enum import Enum
from itertools import pairwise

from ehrsatz.identifiers.column_names import has_term
from ehrsatz.identifiers.lexicon import load_lexicon
from ehrsatz.identifiers.terms import UNSPACED_SCRIPT, WORD, get_value_terms, normalize_text, split_words

_MAX_NAME_WORDS = 5
_INITIALS = r"[^\W\d_]\. ?[^\W\d_]"
_SURNAME_WITH_INITIALS = re.compile(rf"(\w{{4,}}),? ({_INITIALS})(?!\w|\.\w)|(?<![\w.])({_INITIALS})\. ?(\w{{4,}})")
_ABBREVIATIONS = {"IV", "IM", "SC", "PO", "SR", "XR", "ER", "US", "UK", "SA", "BV", "NV", "IU", "UI", "IE", "BP"}
_PARTICLES = {"van", "von", "der", "den", "de", "del", "la", "da", "do", "dos", "di", "bin", "binti", "al", "el"}


class NameEvidence(Enum):
    """How much one value says that its column holds names."""

    FULL_NAME = 1.5  # a title with a name, or a given name with a surname
    KNOWN_NAME = 1.0  # a listed name or town that is no common word
    NAME_LIKE = 0.6  # has the form of a name, or is a listed name that is short or a frequent word
    AMBIGUOUS = 0.2  # a listed name that is also a usual category
    UNKNOWN = 0.0
    COMMON = -0.5  # has a common word that is no name


def classify_name(value: str) -> NameEvidence:
    """Rate a whole cell value as a name."""
    words = [word for word in split_words(value) if word not in _PARTICLES]
    if not 0 < len(words) <= _MAX_NAME_WORDS or any(character.isdigit() for character in value):
        return NameEvidence.FULL_NAME if contains_full_name(value) else NameEvidence.UNKNOWN
    if contains_full_name(value):
        return NameEvidence.FULL_NAME
    if _is_eponymous_term(value) and not get_value_terms("eponyms").isdisjoint(words):
        return NameEvidence.AMBIGUOUS
    if _is_settlement_name(value, words):
        return NameEvidence.KNOWN_NAME
    if UNSPACED_SCRIPT.match(words[0]):
        is_surname_first = len(words) == 2 and len(words[0]) > 1 and words[0] in load_lexicon().surnames
        return NameEvidence.KNOWN_NAME if is_surname_first else _classify_unspaced_name("".join(words))
    lexicon, phrase = load_lexicon(), " ".join(split_words(value))
    words = [word for word in words if len(word) > 1]  # without initials
    lexicon_words = [
        word for word in words if word in lexicon.given_names or word in lexicon.surnames or word in lexicon.towns
    ]
    distinctive = [word for word in lexicon_words if word not in lexicon.common_words]
    if phrase in lexicon.towns and " " in phrase:
        return NameEvidence.KNOWN_NAME
    if contains_probable_name(value):
        return NameEvidence.KNOWN_NAME
    if any(word in lexicon.common_words and word not in lexicon_words for word in words):
        return NameEvidence.COMMON
    if distinctive:
        is_long = max(map(len, distinctive)) > 3 or len(lexicon_words) > 1
        return NameEvidence.KNOWN_NAME if is_long else NameEvidence.NAME_LIKE
    if lexicon_words:
        has_initial = re.search(r"(?<!\w)[^\W\d]\.", value) is not None
        if has_initial:
            return NameEvidence.KNOWN_NAME
        is_category = lexicon.category_words.issuperset(lexicon_words) or value.islower()
        return NameEvidence.AMBIGUOUS if is_category else NameEvidence.NAME_LIKE
    has_suffix = any(
        _has_suffix(word, "settlement_suffixes") or _has_suffix(word, "surname_suffixes") for word in words
    )
    return NameEvidence.NAME_LIKE if has_suffix and value[0].isupper() else NameEvidence.UNKNOWN


def _has_suffix(word: str, list_name: str) -> bool:
    return len(word) > 5 and word.endswith(tuple(get_value_terms(list_name)))


def _is_settlement_name(value: str, words: list[str]) -> bool:
    """Return whether `value` is a word for a settlement followed by a name: "Vila Nova"."""
    prefixes = get_value_terms("settlement_prefixes")
    if UNSPACED_SCRIPT.match(value):
        return any(value.startswith(prefix) and len(value) > len(prefix) + 2 for prefix in prefixes)
    return len(words) > 1 and words[0] in prefixes and WORD.findall(value)[-1].istitle()


def _classify_unspaced_name(text: str) -> NameEvidence:
    """Rate Chinese, Japanese or Korean text, in which the surname comes first."""
    lexicon = load_lexicon()
    if text in lexicon.common_words:
        return NameEvidence.AMBIGUOUS if text in lexicon.surnames else NameEvidence.COMMON
    if text in lexicon.surnames or text in lexicon.given_names or text in lexicon.towns:
        return NameEvidence.KNOWN_NAME
    for surname_length in range(min(len(text) - 1, 5), 0, -1):
        surname, given_name = text[:surname_length], text[surname_length:]
        if surname in lexicon.surnames:
            if given_name.endswith(tuple(get_value_terms("title_suffixes"))) or (
                len(text) > 2 and given_name in lexicon.given_names
            ):
                return NameEvidence.FULL_NAME
            if len(given_name) <= 2 and lexicon.given_name_characters.issuperset(given_name):
                return NameEvidence.KNOWN_NAME
            if len(given_name) <= 2 and not lexicon.given_name_characters.isdisjoint(given_name):
                return NameEvidence.NAME_LIKE
    is_settlement = len(text) > 2 and text[-1] in get_value_terms("settlement_characters")
    return NameEvidence.NAME_LIKE if is_settlement else NameEvidence.UNKNOWN


def contains_full_name(text: str) -> bool:
    """Return whether `text` has a title followed by a name, or a listed given name beside a listed surname."""
    words = WORD.findall(text)
    if _has_surname_with_initials(text):
        return True
    if UNSPACED_SCRIPT.search(text):
        if text.startswith(tuple(get_value_terms("title_prefixes"))) and " " in text:
            return True
        unspaced = (word for word in words if len(word) <= 6 and UNSPACED_SCRIPT.match(word))
        if any(_classify_unspaced_name(word) is NameEvidence.FULL_NAME for word in unspaced):
            return True
    if (has_title := contains_titled_name(text)) or _is_eponymous_term(text):
        return has_title
    # In a script that has capitals, a name within other text starts with one.
    pairs = [pair for pair in pairwise(word for word in words if word not in _PARTICLES) if not pair[1].islower()]
    # Among words in lower case, a capital letter marks a proper noun, so the surname need not be listed.
    if any(word.islower() and len(word) > 2 for word in words) and any(
        _is_proper_noun(first) and _is_proper_noun(second) and normalize_text(first) in load_lexicon().given_names
        for first, second in pairs
    ):
        return True
    return any(
        _is_full_name(first, second) for first, second in pairs if (first + second).isalpha() or not second.isascii()
    )


def _has_surname_with_initials(text: str) -> bool:
    """Return whether `text` has an uncommon capitalised word beside two initials: "Okafor N.P.", "N. P. Okafor"."""
    if (match := re.fullmatch(r"(\w{4,}), [^\W\d_a-z]\.", text)) and _is_proper_noun(match[1]):
        return True
    matches = (match for match in _SURNAME_WITH_INITIALS.finditer(text) if (match[2] or match[3]).isupper())
    return any(
        _is_proper_noun(match[1] or match[4]) and re.sub(r"\W", "", match[2] or match[3]) not in _ABBREVIATIONS
        for match in matches
    )


def _is_proper_noun(word: str) -> bool:
    return (
        word.istitle() and word.isalpha() and len(word) > 3 and normalize_text(word) not in load_lexicon().common_words
    )


def contains_probable_name(text: str) -> bool:
    """Return whether `text` has a full name, or a capitalised, uncommon word after a given name or a person's role."""
    if contains_full_name(text):
        return True
    if _is_eponymous_term(text):
        return False
    for first, second in pairwise(word for word in WORD.findall(text) if word not in _PARTICLES):
        # After a word in lower case, a capital letter marks a proper noun.
        is_role = first.islower() and any(has_term(first, role) for role in ("staff", "relative", "person"))
        if is_role and _is_proper_noun(second) and not _is_column_term(second):
            return True
        if not first[0].islower() and not second[0].islower() and min(len(first), len(second)) > 2 and second.isalpha():
            lexicon, given_name = load_lexicon(), normalize_text(first)
            is_distinctive = lexicon.category_words.isdisjoint([given_name, normalize_text(second)])
            if (
                is_distinctive
                and given_name in lexicon.given_names
                and normalize_text(second) not in lexicon.common_words
            ):
                return True
    return False


def _is_column_term(word: str) -> bool:
    return any(has_term(word, list_name) for list_name in ("attribute", "name", "number", "clinical", "birth", "sex"))


def contains_titled_name(text: str) -> bool:
    """Return whether `text` has a title followed by a name, such as "Dr Okafor". No eponym has that form."""
    words = WORD.findall(re.sub(r"(?<=[a-z])\.(?=[a-z]{2,3}\b)", "", text))  # "sig.ra" is one word
    return any(_is_titled_name(*pair) for pair in pairwise(words))


def _is_eponymous_term(text: str) -> bool:
    """Return whether `text` is a term such as "Charles Bonnet syndrome", "Roland Morris score" or "Swan-Ganz"."""
    if re.fullmatch(r"[^\W_]+-[^\W_]+", text):
        return True
    words = split_words(text)
    if not 0 < len(words) <= _MAX_NAME_WORDS:
        return False
    markers = get_value_terms("disease") | get_value_terms("instrument")
    return words[-1] == "index" or words[0] in get_value_terms("disease") or words[-1] in markers


def _is_titled_name(title: str, name: str) -> bool:
    if normalize_text(title) not in get_value_terms("titles") or name.islower() or not name[0].isalpha():
        return False
    lexicon, word = load_lexicon(), normalize_text(name)
    is_listed = word in lexicon.surnames or word in lexicon.given_names
    if title.isupper() and len(title) > 1:  # MS, MR, SR and DR are also clinical abbreviations
        return is_listed and word not in lexicon.common_words and len(word) > 3
    return word not in get_value_terms("ordinary") and (is_listed or word not in lexicon.common_words)


def _is_full_name(first: str, second: str) -> bool:
    if first.islower() or min(len(first), len(second)) < 3:
        return False
    lexicon, words = load_lexicon(), (normalize_text(first), normalize_text(second))
    if lexicon.common_words.issuperset(words) or not get_value_terms("ordinary").isdisjoint(words):
        return False
    if words[0] in lexicon.given_names and _is_proper_noun(second) and _has_suffix(words[1], "surname_suffixes"):
        return True
    return any(
        given_name in lexicon.given_names and surname in lexicon.surnames
        for given_name, surname in (words, reversed(words))
    )
