"""Finding an extract's own keys and identifier values inside names, such as `notes_7712345.csv`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import polars as pl

from ehrsatz.cohort import conversion
from ehrsatz.identifiers import column_names
from ehrsatz.identifiers.lexicon import load_lexicon
from ehrsatz.identifiers.terms import WORD, normalize_text
from ehrsatz.identifiers.texts import has_record_number

_MAX_VALUE_WORDS = 4


def find_texts_with_identifiers(
    texts: Iterable[str],
    frames: Mapping[str, pl.LazyFrame],
    columns: Iterable[tuple[str, str]],
    *,
    match_surnames: bool,
) -> set[str]:
    """Return the `texts` that contain a whole value of one of the identifier `columns`, given as (table, column).

    A value counts if it has several words or is a serial number. With `match_surnames`, so does one word of a column
    of names. That is too weak for column names, as a patient may be called Ward or Berg.
    """
    texts_by_phrase: dict[str, set[str]] = defaultdict(set)
    for text in texts:
        words = WORD.findall(text.lower())
        for start in range(len(words)):
            for stop in range(start + 1, min(start + _MAX_VALUE_WORDS, len(words)) + 1):
                texts_by_phrase[" ".join(words[start:stop])].add(text)
    distinctive = [phrase for phrase in texts_by_phrase if _is_distinctive(phrase)]
    single_words = [
        phrase
        for phrase in texts_by_phrase
        if match_surnames and phrase.isalpha() and (len(phrase) > 3 or not phrase.isascii())
    ]
    matching_texts: set[str] = set()
    for table_name, column_name in columns:
        frame = frames[table_name]
        is_name = column_names.is_person_name(column_name) or column_names.is_bare_name(column_name)
        value = conversion.convert_to_key(pl.col(column_name), frame.collect_schema()[column_name]).alias("text")
        words_of_value = pl.col("text").str.to_lowercase().str.extract_all(r"[\p{L}\p{M}\p{N}]+")
        values = frame.select(column_name).unique().select(value).select(words_of_value).drop_nulls()
        matches = values.select(pl.col("text").list.join(" ")).filter(pl.col("text").is_in(distinctive))
        phrases = matches.collect()["text"].to_list() if distinctive else []
        if is_name and single_words:
            matches = values.explode("text").filter(pl.col("text").is_in(single_words)).unique()
            phrases += [
                word for word in matches.collect()["text"] if normalize_text(word) not in load_lexicon().common_words
            ]
        matching_texts.update(*(texts_by_phrase[phrase] for phrase in phrases if not _is_common_phrase(phrase)))
    return matching_texts


def _is_distinctive(phrase: str) -> bool:
    if phrase.replace(" ", "").isdigit():
        return has_record_number(phrase.replace(" ", "")) and not phrase.startswith(("19", "20"))
    if re.search(r"\d", phrase):
        return sum(map(str.isdigit, phrase)) >= 3 and len(phrase) >= 5
    return " " in phrase and len(phrase) >= 7


def _is_common_phrase(phrase: str) -> bool:
    return load_lexicon().common_words.issuperset(normalize_text(phrase).split())
