"""Find the column of each table that holds the same keys as a given column. Names propose, and values confirm."""

from ehrsatz.cohort.column import Column
from ehrsatz.cohort.schema import Schema, Table
from ehrsatz.core.messages import Problem, format_list
from ehrsatz.inference import name_patterns
from ehrsatz.inference.key_profile import Inclusion, KeyProfile, Support, is_named_after, normalize_keys
from ehrsatz.inference.persons import sample_as_text

_UNNAMED_COLUMNS = ["column_1", "column_2"]  # of a table without a header
KeyColumns = dict[str, str]  # table name -> name of its key column


class KeyMatcher:
    def __init__(self, profile: KeyProfile, declared: Schema) -> None:
        self.profile, self.declared = profile, declared
        self.key_scopes = {name: table.key_scope for name, table in declared.tables.items() if table.key_scope}

    def apply_declared(self, key_columns: KeyColumns, role: str) -> KeyColumns:
        declared_columns = {
            name: getattr(table, role) for name, table in self.declared.tables.items() if table.is_field_set(role)
        }
        return {table: column for table, column in (key_columns | declared_columns).items() if column}

    def may_be_key(self, table: str, column: str) -> bool:
        """Return whether the schema leaves `column` free to be a key."""
        declared_column = self.declared.tables.get(table, Table()).columns.get(column, Column())
        return declared_column.type == "key" or not (declared_column.is_field_set("type") or declared_column.drop)

    def match_columns(self, parent_table: str, key: str, *, is_visit: bool = False) -> KeyColumns:
        """Return the column of each table that holds the same keys as the column `key` of `parent_table`."""
        key_columns = {parent_table: key}
        for table in (table for table in self.profile.frames if table != parent_table):
            if column := self._match_by_name(table, parent_table, key, is_visit):
                key_columns[table] = column
            elif links := self.list_inclusions(table, parent_table, key):
                key_columns[table] = links[0].column
            elif parent_column := self._find_parent_column(table, parent_table, key):
                key_columns[table] = parent_column
        return key_columns

    def _find_parent_column(self, table: str, child_table: str, key: str) -> str | None:
        """Return the unique column of `table` that the repeated `key` of `child_table` refers to, if any."""
        if self.profile.is_unique(child_table, key):
            return None
        links = (link for link in self.profile.find_references(child_table) if link.support > Support.SPREAD)
        return next((link.parent_column for link in links if (link.column, link.parent_table) == (key, table)), None)

    def list_inclusions(self, table: str, parent_table: str, key: str) -> list[Inclusion]:
        """Return the best supported columns of `table` that refer to `key`, unless a better explanation exists."""
        if not self.profile.is_unique(parent_table, key):
            return []
        links = [
            link
            for link in self.profile.find_inclusions(parent_table, key)
            if link.table == table and self.may_be_key(table, link.column)
            if link.support > Support.SPREAD or not self._has_other_meaning(link)
        ]
        return [link for link in links if link.support == links[0].support]

    def list_rivals(self, table: str, column: str, parent_table: str, key: str) -> list[Inclusion]:
        """Return the columns that fit `key` as well as `column` does, and that name other patients in many rows."""
        if name_patterns.normalize_name(column) == name_patterns.normalize_name(key):
            return []
        links = self.list_inclusions(table, parent_table, key)
        if len(links) < 2 or column not in (link.column for link in links):
            return []
        rows = sample_as_text(self.profile.frames[table].select(link.column for link in links), None)
        return [
            link
            for link in links
            if link.column == column or (rows[link.column] != rows[column]).sum() > 0.5 * len(rows)
            if link.column == column
            or name_patterns.is_person_key_name(link.column) >= name_patterns.is_person_key_name(column)
        ]

    def _has_other_meaning(self, link: Inclusion) -> bool:
        """Return whether a column that covers a counter evenly is named as something else, or fits another better."""
        predicates = (name_patterns.is_code_name, name_patterns.is_staff_or_site_name, name_patterns.is_time_name)
        if any(matches(link.column) for matches in (*predicates, name_patterns.is_quantity_name)):
            return True
        return any(
            rival.support > link.support
            and (rival.column == link.column or self.profile.is_unique(link.table, link.column))
            for rival in self.profile.find_references(link.table)
        )

    def _match_by_name(self, table: str, parent_table: str, key: str, is_visit: bool) -> str | None:
        columns, normalize_name = list(self.profile.dtypes[table]), name_patterns.normalize_name
        same_name_columns = [column for column in columns if fold_name(column) == fold_name(key)]
        is_generic, table_stem = name_patterns.is_generic_key_name(key), normalize_name(parent_table)
        foreign_key_names = {f"{stem}{suffix}" for stem in (table_stem, table_stem[:-1]) for suffix in ("", "_id")}
        candidates = [column for column in columns if is_generic and normalize_name(column) in foreign_key_names]
        if not (is_visit or name_patterns.is_visit_key_name(key)):
            candidates += filter(name_patterns.is_person_key_name, columns)
            if name_patterns.is_patient_table_name(table):
                candidates += filter(name_patterns.is_generic_key_name, columns)
            candidates += columns[:1] * (columns[:2] == _UNNAMED_COLUMNS)
        # Any table may have its own "id", so a column that is named after the person takes precedence.
        for column in candidates + same_name_columns if is_generic else same_name_columns + candidates:
            if (is_generic or column not in same_name_columns) and self._is_other_counter(
                table, column, parent_table, key
            ):
                continue
            is_named = name_patterns.is_key_name(key) or name_patterns.is_person_key_name(key)
            if (column in same_name_columns and is_named) or self._measure_overlap(
                table, column, parent_table, key
            ) >= 0.5:
                return column
        return None

    def _is_other_counter(self, table: str, column: str, parent_table: str, key: str) -> bool:
        """Return whether `column` overlaps `key` only as any two counters do, and has a better explanation."""
        profile = self.profile
        if not profile.is_counter(parent_table, key):
            return False
        if is_named_after(column, parent_table, key) or is_named_after(key, table, column):
            return False
        parent_count, links = profile.count_keys(parent_table, key), profile.find_references(table)
        named_links = [link for link in links if link.column == column]
        is_row_key = profile.is_unique(table, column) and profile.count_keys(table, column) != parent_count
        named_links += profile.find_inclusions(table, column) if is_row_key else []
        if any(
            link.support == Support.NAME
            and not 0.8 < profile.count_keys(link.parent_table, link.parent_column) / parent_count < 1.25
            for link in named_links
        ):
            return True
        other_links = (
            link for link in links if link.column != column and not name_patterns.is_patient_table_name(table)
        )
        return (
            is_row_key
            and profile.is_unique(parent_table, key)
            and any(link.support > Support.SPREAD or not profile.is_unique(table, link.column) for link in other_links)
        )

    def _measure_overlap(self, table: str, column: str, parent_table: str, key: str) -> float:
        """Return the number of shared keys, as a fraction of the smaller set."""
        keys, parent_keys = (
            normalize_keys(self.profile.get_distinct_keys(*pair)[0]) for pair in ((table, column), (parent_table, key))
        )
        smaller_count = min(len(keys), len(parent_keys))
        return int(keys.is_in(parent_keys.implode()).sum()) / smaller_count if smaller_count else 1.0

    def describe_match(self, table: str, column: str, parent_table: str, key_columns: KeyColumns) -> str:
        if parent_table not in key_columns:
            return "the schema says so"
        key = key_columns[parent_table]
        overlap = self._measure_overlap(table, column, parent_table, key)
        return f"it shares {overlap:.0%} of the keys with {parent_table}.{key}"


def fold_name(name: str) -> str:
    """Return what all spellings of a name share: `LopNr`, `lop_nr` and `LOPNR` give `lopnr`."""
    return name_patterns.normalize_name(name).replace("_", "")


def describe_rival_columns(links: list[Inclusion], role: str) -> Problem:
    """Return the question for columns that the values support equally as the table's `role`, "key" or "parent"."""
    table = links[0].table
    settings = [
        f"{role}: {link.column!r}"
        + f", columns: {{{link.column!r}: {{references: {link.parent_table!r}}}}}" * (role == "parent")
        for link in links
    ]
    readings = format_list(f"{link.column} to {link.parent_table}" for link in links)
    lines = " or ".join(f"`tables: {{{table!r}: {{{setting}}}}}`" for setting in settings)
    return Problem(
        f"its rows could belong to their patient through {readings}", f"Say which in a schema: {lines}", table
    )
