"""Given names, surnames, towns and common words, from the locales that Faker and Mimesis ship."""

import json
import pkgutil
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.resources import files
from itertools import chain, filterfalse

from ehrsatz.identifiers.lexicon_cache import load_word_sets
from ehrsatz.identifiers.terms import UNSPACED_SCRIPT, get_value_terms, normalize_text, split_words


@dataclass(frozen=True)
class Lexicon:
    """Sets of normalised words. A town of several words has single spaces between them."""

    given_names: frozenset[str]
    surnames: frozenset[str]
    towns: frozenset[str]
    category_words: frozenset[str]  # usual values of categories, even if also names: "white", "hodgkin", "georgia"
    common_words: frozenset[str]  # those, and frequent words of 30 languages
    given_name_characters: frozenset[str]  # of Chinese, Japanese and Korean given names


@cache
def load_lexicon() -> Lexicon:
    """Load the lexicon, once for each process."""
    return Lexicon(**load_word_sets(lambda: vars(_build_lexicon())))


def _build_lexicon() -> Lexicon:
    # Mimesis lists more names, and many that are also words.
    words = _normalize_entries(word for word in _read_mimesis_lists("text", "words") if not word.istitle())
    given_names = _collect_words("person", r"(first|middle)_\w*names?\w*")
    given_names |= _normalize_entries(_read_mimesis_lists("person", "names")) - words
    surnames = _collect_words("person", r"\w*last_\w*names?\w*")
    surnames |= _normalize_entries(_read_mimesis_lists("person", "surnames")) - words
    towns = _iterate_entries("address", r"cities|city_names|towns|villages|places|settlements|municipalities|communes")
    category_words = (
        _collect_words("color", "all_colors|safe_colors")
        | _collect_words("person", "language_names")
        | _collect_words("address", "countries|states|provinces|regions")
        | get_value_terms("ordinary")
        | get_value_terms("eponyms")
        | get_value_terms("disease")
    )
    return Lexicon(
        given_names=given_names,
        surnames=surnames,
        towns=frozenset(" ".join(split_words(town)) for town in towns)
        | (frozenset(normalize_text("\n".join(_read_mimesis_lists("address", "city"))).split("\n")) - words),
        category_words=category_words,
        common_words=category_words | _collect_words("lorem", "word_list"),
        given_name_characters=frozenset("".join(filter(UNSPACED_SCRIPT.match, given_names))),
    )


def _collect_words(provider_name: str, attribute_pattern: str) -> frozenset[str]:
    return _normalize_entries(_iterate_entries(provider_name, attribute_pattern))


def _normalize_entries(entries: Iterable[str]) -> frozenset[str]:
    return frozenset(_normalize_lines(entries).replace("-", " ").split())


def _normalize_lines(entries: Iterable[str]) -> str:
    """Return the distinct `entries`, normalized, one per line. ASCII entries are kept apart for its fast path."""
    distinct = set(entries)
    ascii_text, other_text = ("\n".join(select(str.isascii, distinct)) for select in (filter, filterfalse))
    return f"{normalize_text(ascii_text)}\n{normalize_text(other_text)}"


def _read_mimesis_lists(provider_name: str, key: str) -> Iterator[str]:
    """Yield the strings under `key` in each locale's data file. Some locales have a list for each sex."""
    for locale in files("mimesis.datasets").iterdir():
        if (file := locale / f"{provider_name}.json").is_file():
            entries = json.loads(file.read_bytes()).get(key, [])
            yield from chain.from_iterable(entries.values()) if isinstance(entries, dict) else entries


def _iterate_entries(provider_name: str, attribute_pattern: str) -> Iterator[str]:
    """Yield the strings in each locale's attributes whose names match `attribute_pattern`."""
    package = import_module(f"faker.providers.{provider_name}")
    locales = [f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__) if module.ispkg]
    for module in [package, *map(import_module, locales)]:
        for attribute_name, entries in vars(module.Provider).items():
            if re.fullmatch(attribute_pattern, attribute_name) and isinstance(entries, tuple | list | set | dict):
                for entry in entries:
                    if isinstance(entry, str):
                        yield entry
                    elif isinstance(entry, tuple | list):
                        yield from (part for part in entry if isinstance(part, str))
