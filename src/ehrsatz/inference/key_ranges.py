"""Choose where synthetic keys start, so that they differ from the real ones and fit the same column types."""

import polars as pl

from ehrsatz.cohort.schema import Schema
from ehrsatz.inference import name_patterns
from ehrsatz.inference.key_profile import KeyProfile


def assign_key_ranges(schema: Schema, profile: KeyProfile) -> None:
    """Set `first_key` and `key_prefix` from all real keys: a later split may omit the largest."""
    # The columns that hold the same keys share a range, and so do the targets of a polymorphic key.
    range_owners = {name: name for name in schema.tables}
    for table in schema.tables.values():
        for key in table.foreign_keys:
            owners = [range_owners[target] for target in table.columns[key].referenced_tables]
            range_owners = {name: owners[0] if owner in owners else owner for name, owner in range_owners.items()}
    groups: dict[object, list[tuple[str, str]]] = {}
    for table_name, table in schema.tables.items():
        for name, column in table.columns.items():
            group: object = (table_name, name)
            if column.type == "label":
                dictionary = table_name if name == table.defines else column.references
                group = "label", dictionary or name_patterns.normalize_name(name)
            elif column.type != "key":
                continue
            elif name == table.key:
                group = None
            elif name == table.visit:
                group = range_owners[schema.visits or table_name]
            elif name == table.row_key or column.referenced_tables:
                group = range_owners[next(iter(column.referenced_tables), table_name)]
            groups.setdefault(group, []).append((table_name, name))
    for members in groups.values():
        real_keys = pl.concat([profile.get_distinct_keys(*member)[0] for member in members])
        key_range = _choose_key_range(real_keys, [profile.dtypes[table_name][name] for table_name, name in members])
        if any(schema.tables[table_name].columns[name].restarts for table_name, name in members):
            key_range = {"first_key": 0 if "0" in real_keys else 1}
        for table_name, name in members:
            columns = schema.tables[table_name].columns
            columns[name] = columns[name].model_copy(update=key_range)


def _choose_key_range(real_keys: pl.Series, dtypes: list[pl.DataType]) -> dict[str, int | str]:
    """Return `first_key`, and `key_prefix` for text, so that new keys avoid `real_keys` and fit all of `dtypes`."""
    numbers = real_keys.cast(pl.Int128, strict=False)
    if numbers.null_count():
        prefix = "SYN"
        while real_keys.str.to_uppercase().str.starts_with(prefix).any():
            prefix += "X"
        return {"key_prefix": prefix, "first_key": 1}
    digit_count = real_keys.str.len_chars().to_numpy().max(initial=0)
    max_key = min([2**63 - 1, *(pl.select(dtype.max()).item() for dtype in dtypes if dtype.is_integer())])  # type: ignore[attr-defined]
    if digit_count == 10 and numbers.le(2**31 - 1).all():  # such keys may be stored in a database's 32-bit column
        max_key = min(max_key, 2**31 - 1)
    # Hashed keys span their type's range, so fall back to any order of magnitude that contains none of them.
    starts = [10**power for power in (int(digit_count), *range(18, 5, -1)) if 2 * 10**power <= max_key]
    unused_starts = (start for start in starts if not numbers.is_between(start, 10 * start - 1).any())
    return {"first_key": next(unused_starts, 10 ** int(digit_count))}
