"""Matching a statement's tokens against a template, such as `{column} is constant in each {scope}`.

In a template, `{name}` stands for one token, `{name...}` for several, `{name#}` for a number, and `{name:a|b}` for one
of the listed words. `[ ... ]` is optional. Any other word stands for itself, in either case.
"""

import re
from collections.abc import Sequence
from functools import cache

type Tokens = Sequence[str]
type Captures = dict[str, Tokens]  # by placeholder; one in an absent optional part has no tokens

_SEPARATOR = "\0"
_NUMBER = r"[-+]?(?:\d{1,15}(?:\.\d*)?|\.\d+)(?:e[-+]?\d\d?)?"
_PATTERNS = {"": "[^\0]+\0", "...": "(?:[^\0]+\0)+?", "#": _NUMBER + _SEPARATOR}


def match_template(template: str, tokens: Tokens) -> Captures | None:
    """Return the tokens of each placeholder, or None unless `template` matches all of `tokens`."""
    match = _compile_template(template).fullmatch("".join(token + _SEPARATOR for token in tokens))
    return {name: text.split(_SEPARATOR)[:-1] for name, text in match.groupdict("").items()} if match else None


def split_tokens(tokens: Tokens, separator: str) -> list[Tokens]:
    parts: list[list[str]] = [[]]
    for token in tokens:
        if token.lower() == separator:
            parts.append([])
        else:
            parts[-1].append(token)
    return list(parts)


@cache
def _compile_template(template: str) -> re.Pattern[str]:
    parts = []
    for word in template.split():
        if placeholder := re.fullmatch(r"\{(\w+)(.*)\}", word):
            name, suffix = placeholder.groups()
            parts.append(f"(?P<{name}>{_PATTERNS.get(suffix, f'(?:{suffix[1:]}){_SEPARATOR}')})")
        else:
            parts.append({"[": "(?:", "]": ")?"}.get(word, re.escape(word) + _SEPARATOR))
    return re.compile("".join(parts), re.IGNORECASE)
