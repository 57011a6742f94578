"""A disk cache of the lexicon's word sets, which take ten times as long to build as to read.

It lies with the package's bytecode, so only those who can change the code can change it. It holds no input data.
"""

import json
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

WordSets = dict[str, frozenset[str]]

_PACKAGE_DIRECTORY = Path(__file__).parent
_CACHE_PATH = _PACKAGE_DIRECTORY / "__pycache__" / "lexicon.json"
_SOURCE_NAMES = ("lexicon.py", "terms.py", "value_terms.toml")


def load_word_sets(build_word_sets: Callable[[], WordSets]) -> WordSets:
    """Return the cached sets. If the cache is missing, damaged or stale, build them, and cache them if possible."""
    try:
        cache_key = _compute_cache_key()
    except OSError, ImportError:  # the sources or the packages' metadata are not installed
        return build_word_sets()
    with suppress(OSError, ValueError, KeyError):
        cached = json.loads(_CACHE_PATH.read_bytes())[cache_key]
        return {name: frozenset(words) for name, words in cached.items()}
    word_sets, temporary_path = build_word_sets(), _CACHE_PATH.with_suffix(f".{os.getpid()}.tmp")
    try:
        _CACHE_PATH.parent.mkdir(exist_ok=True)
        with temporary_path.open("w", encoding="ascii") as file:
            file.write(json.dumps({cache_key: word_sets}, default=list))
        temporary_path.replace(_CACHE_PATH)
    except OSError:
        with suppress(OSError):
            temporary_path.unlink()
    return word_sets


def _compute_cache_key() -> str:
    source_checksum = zlib.crc32(b"".join((_PACKAGE_DIRECTORY / name).read_bytes() for name in _SOURCE_NAMES))
    return f"{source_checksum} {version('faker')} {version('mimesis')}"
