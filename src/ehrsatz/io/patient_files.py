"""Extracts that have a file or a sheet for each patient, named after the patient."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

import polars as pl

from ehrsatz.cohort.blocks import concatenate_blocks, iterate_blocks
from ehrsatz.core.messages import log_warning
from ehrsatz.identifiers.texts import has_record_number, redact_name
from ehrsatz.inference import name_patterns
from ehrsatz.io.formats.registry import get_suffix
from ehrsatz.io.sources import Source

KEY_COLUMN = "patient_id"
_MIN_KEYLESS_TABLE_COUNT = 13  # more than there are months, by which an extract may also be divided
_MAX_SHARD_COUNT = 29


def merge_patient_tables(frames: dict[str, pl.LazyFrame], sources: dict[str, Source]) -> dict[str, list[str]]:
    """Replace each group of one-patient tables in `frames` and `sources` by one table, in place.

    Return the names of the merged tables, each with the names that it replaces.
    """
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for table_name, frame in frames.items():
        groups[tuple(frame.collect_schema())].append(table_name)
    merged_names = {}
    for column_names, table_names in groups.items():
        if len(table_names) == 1 or not column_names:
            continue
        key = _find_key(column_names) or _find_constant_number([frames[name] for name in table_names])
        min_table_count = 2 if key else _MIN_KEYLESS_TABLE_COUNT
        if len(table_names) < min_table_count or not all(_has_one_patient(frames[name], key) for name in table_names):
            continue
        parts = [frames.pop(name) for name in table_names]
        if not key:
            keys = _extract_keys([name.rpartition("/")[0] or name for name in table_names], frames.values())
            parts = [add_key_column(part, value) for part, value in zip(parts, keys, strict=True)]
        replaced_sources = [sources.pop(name) for name in table_names]
        source = replaced_sources[0]
        file = PurePosixPath(source.file)
        if len({PurePosixPath(source.file).name for source in replaced_sources}) == 1 and not source.sheet:
            name, file = file.name.partition(".")[0], file.parent.parent / file.name  # a directory for each patient
        else:
            name = file.parent.name or "records"
        while name in sources:
            name += "_records"
        has_dedicated_file = not source.sheet or source.file not in {other.file for other in sources.values()}
        output_file = str(file.with_name(name + get_suffix(file))) if has_dedicated_file else source.file
        sources[name] = replace(source, file=output_file, sheet=source.sheet and name)
        frames[name], merged_names[name] = (
            concatenate_blocks(block for part in parts for block in iterate_blocks(part)),
            table_names,
        )
        key_note = "" if key else f" Their names became its key, {KEY_COLUMN}."
        log_warning(
            f"{redact_name(name)}: read {len(table_names):,} tables of one patient each as one table.{key_note}"
        )
    return merged_names


def are_named_by_key(files: list[Path], column_names: list[str]) -> bool:
    """Return whether numbered `files` are one patient each, with the key in the file name alone, and not shards."""
    stems = [file.name.partition(".")[0] for file in files]
    if _find_key(tuple(column_names)) or not all(stem.isdigit() for stem in stems) or len(set(stems)) < len(stems):
        return False
    is_shard_number = [int(stem) <= len(stems) or re.fullmatch(r"(19|20)\d\d([01]\d)?", stem) for stem in stems]
    return not all(is_shard_number) or (len(stems) > _MAX_SHARD_COUNT and max(map(int, stems)) <= len(stems))


def add_key_column(frame: pl.LazyFrame, key: str) -> pl.LazyFrame:
    return frame.select(pl.lit(key).alias(KEY_COLUMN), pl.all())


def _find_key(column_names: tuple[str, ...]) -> str | None:
    patterns = (
        name_patterns.is_person_key_name,
        name_patterns.is_record_number_name,
        name_patterns.is_generic_key_name,
    )
    return next((name for pattern in patterns for name in column_names if pattern(name)), None)


def _find_constant_number(tables: list[pl.LazyFrame]) -> str | None:
    """Return the first column if it holds one record number in each of the `tables`, and a different one in each."""
    first_columns = [
        table.select(pl.first().cast(pl.String).unique().head(2)).collect().to_series() for table in tables
    ]
    values = {value for column in first_columns for value in column if len(column) == 1 and value}
    return first_columns[0].name if len(values) == len(tables) and all(map(has_record_number, values)) else None


def _has_one_patient(frame: pl.LazyFrame, key: str | None) -> bool:
    return key is None or frame.select(pl.col(key).drop_nulls().n_unique()).collect().item() == 1


def _extract_keys(table_names: list[str], other_tables: Iterable[pl.LazyFrame]) -> list[str]:
    """Return the part of each name that is the key: the part that `other_tables` have, or else all that varies."""
    known_keys: set[str] = set()
    for table in other_tables:
        if key := _find_key(tuple(table.collect_schema())):
            known_keys.update(table.select(pl.col(key).unique().cast(pl.String)).collect().to_series())
    candidates = [_strip_common_words(table_names)]
    for pattern in (r"[^\s_]*\d[^\s_]*", r"\d+"):
        candidates.append([max(re.findall(pattern, name), key=len, default=name) for name in table_names])
    return max(candidates, key=lambda keys: len(known_keys.intersection(keys)))


def _strip_common_words(table_names: list[str]) -> list[str]:
    """Return each name without the leading and trailing words that all share: "vitals_RX17" gives "RX17"."""
    parts = [re.split(r"([\s_/]+)", name) for name in table_names]
    for end in (0, -1):
        while all(len(words) > 1 and words[end] == parts[0][end] for words in parts):
            parts = [words[1:] if end == 0 else words[:-1] for words in parts]
    return ["".join(words) for words in parts]
