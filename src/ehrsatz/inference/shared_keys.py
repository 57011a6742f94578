"""Find the patient key among the columns that several tables share, where none is unique or named as a key."""

from itertools import combinations

from ehrsatz.cohort.blocks import count_rows
from ehrsatz.cohort.limits import MIN_COHORT_SIZE
from ehrsatz.inference import name_patterns
from ehrsatz.inference.key_matching import KeyColumns, KeyMatcher
from ehrsatz.inference.key_profile import MIN_INCLUDED_FRACTION
from ehrsatz.inference.persons import cast_to_text

_MAX_PART_POSITION = 5


def find_shared_pair(matcher: KeyMatcher) -> tuple[KeyColumns, str] | None:
    """Return each table's key column and the scope column, if a pair is unique in one table and others refer to it."""
    frames, dtypes = matcher.profile.frames, matcher.profile.dtypes
    for table in sorted(frames, key=lambda name: count_rows(frames[name])):
        for pair in combinations(list(dtypes[table])[:_MAX_PART_POSITION], 2):
            children = [name for name in frames if name != table and set(pair) <= set(dtypes[name])]
            if not children or any(matcher.profile.is_unique(table, column) for column in pair):
                continue
            parents = cast_to_text(frames[table].select(pair)).collect()
            if not parents.n_unique() == len(parents) >= MIN_COHORT_SIZE:
                continue
            keys = {name: cast_to_text(frames[name].select(pair).unique()).collect() for name in children}
            children = [
                name
                for name, rows in keys.items()
                if len(rows.join(parents, pair, "semi")) >= MIN_INCLUDED_FRACTION * len(rows)
            ]
            if children:
                scope, key = sorted(pair, key=lambda column: parents[column].n_unique())
                return dict.fromkeys([table, *children], key), scope
    return None


def find_shared_column(matcher: KeyMatcher) -> KeyColumns:
    """Return the key-like column that joins the most tables, none of which need list each person once."""
    profile = matcher.profile
    candidates = [
        matcher.match_columns(table, column)
        for table in profile.frames
        for column in profile.list_key_like_columns(table)[:2]
        if not (name_patterns.is_code_name(column) or name_patterns.is_staff_or_site_name(column))
        if not (name_patterns.is_row_key_name(column) or name_patterns.is_time_name(column))
        if profile.count_keys(table, column) >= MIN_COHORT_SIZE
    ]
    return max((keys for keys in candidates if len(keys) > 1), key=len, default={})
