"""Text normalisation, and the term lists of this package."""

import re
import tomllib
import unicodedata
from functools import cache, lru_cache
from importlib.resources import files

# Scripts that have no spaces between words: Thai, kana, Chinese characters and Hangul.
UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3]")
# `\w` excludes the vowel signs of Indic scripts and Thai.
WORD = re.compile(r"(?:[^\W_]|[\u0900-\u0963\u0966-\u0e7f])+")
_UNACCENTED = dict.fromkeys(range(0x300, 0x370)) | str.maketrans({"ı": "i", "ł": "l", "ø": "o", "đ": "d", "æ": "ae"})  # noqa: RUF001


def normalize_text(text: str) -> str:
    """Return `text` in lower case, without accents or full-width forms."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", unicodedata.normalize("NFKD", text.casefold()).translate(_UNACCENTED))


def split_words(text: str) -> list[str]:
    """Return the normalised words of `text`."""
    return WORD.findall(normalize_text(text))


@lru_cache(maxsize=2**15)
def split_column_name(column_name: str) -> tuple[str, ...]:
    """Return the normalised words of a name in any spelling: `SurgeonID2` gives ("surgeon", "id", "2")."""
    return tuple(split_words(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\D)(?=\d)|(?<=\d)(?=\D)", " ", column_name)))


@cache
def _load_terms(file_name: str) -> dict[str, list[str]]:
    lists = tomllib.loads(files(__package__).joinpath(file_name).read_text(encoding="utf-8"))
    return {list_name: normalize_text(terms).split() for list_name, terms in lists.items()}


@cache
def get_value_terms(list_name: str) -> frozenset[str]:
    """Return a list of `value_terms.toml`."""
    return frozenset(_load_terms("value_terms.toml")[list_name])


def abbreviates_term(column_name: str, list_name: str) -> bool:
    """Return whether `column_name` is the start of a term of `column_terms.toml`, followed by a point: "Fraz."."""
    match = re.fullmatch(r"(\w{4,})\.", normalize_text(column_name))
    return match is not None and any(term.startswith(match[1]) for term in _load_terms("column_terms.toml")[list_name])


@cache
def compile_terms(list_name: str, file_name: str = "column_terms.toml") -> re.Pattern[str]:
    """Return a pattern that finds any term of a list in normalised words that are joined by `_`."""
    spaced, unspaced = [], []
    for term in _load_terms(file_name)[list_name]:
        if len(term) > 1 and UNSPACED_SCRIPT.match(term):
            unspaced.append(term)
        else:
            spaced.append(re.escape(term).replace(r"\*", "[^_]*"))
    return re.compile("|".join([rf"(?<![^_])(?:{'|'.join(spaced)})(?![^_])", *unspaced]))
