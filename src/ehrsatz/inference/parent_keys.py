"""Infer the visit table, and the keys through which tables without a patient key reach their patient."""

from dataclasses import dataclass, field

import polars as pl

from ehrsatz.cohort.column import Column
from ehrsatz.cohort.evidence import Evidence
from ehrsatz.cohort.schema import Table
from ehrsatz.core.messages import Problem
from ehrsatz.inference import name_patterns
from ehrsatz.inference.key_matching import KeyColumns, KeyMatcher, describe_rival_columns
from ehrsatz.inference.key_profile import MIN_INCLUDED_FRACTION, Inclusion, Support
from ehrsatz.inference.persons import cast_to_text

_SAMPLE_ROW_COUNT = 100_000


@dataclass
class ParentKeys:
    visit_table: str | None = None
    visit_keys: KeyColumns = field(default_factory=dict)
    visit_keys_restart: bool = False  # within each patient
    parents: dict[str, Inclusion] = field(default_factory=dict)  # by the table that refers to its parent


class ParentFinder:
    def __init__(
        self, matcher: KeyMatcher, patient_keys: KeyColumns, patient_table: str | None, finer_keys: KeyColumns
    ) -> None:
        """`finer_keys` joins the tables too, but one person has several of its values."""
        self._matcher, self._profile, self._declared = matcher, matcher.profile, matcher.declared
        self._patient_keys, self._patient_table, self._finer_keys = patient_keys, patient_table, finer_keys

    def find_keys(self, evidence: Evidence, problems: list[Problem]) -> ParentKeys:
        keys = self._find_named_visits() or self._find_numbered_visits() or ParentKeys()
        for table, column in keys.visit_keys.items():
            uniqueness = "unique within each patient" if keys.visit_keys_restart else "unique"
            reason = self._matcher.describe_match(table, column, keys.visit_table or "", keys.visit_keys)
            reason = f"it is {uniqueness}, and other tables have its values" if table == keys.visit_table else reason
            evidence.add(table, column, f"the visit: {reason}")
        linked_tables = list(dict.fromkeys([*keys.visit_keys, *self._patient_keys]))
        linked_tables += [name for name in self._declared.tables if self._has_declared_parent(name)]
        # Each pass links the tables that are one step further from the patient.
        while links := self._find_children(linked_tables, problems):
            keys.parents |= links
            linked_tables += links
        for table, link in keys.parents.items():
            evidence.add(table, link.column, f"leads to the patient: {link.describe()}")
        return keys

    def _has_declared_parent(self, table_name: str) -> bool:
        table = self._declared.tables[table_name]
        return bool(table.columns.get(table.parent or "", Column()).referenced_tables)

    def _list_visit_tables(self) -> list[str]:
        if self._declared.is_field_set("visits"):
            return list(filter(None, [self._declared.visits]))
        return [table for table in self._patient_keys if table != self._patient_table]

    def _find_named_visits(self) -> ParentKeys | None:
        candidates: list[ParentKeys] = []
        for parent_table in self._list_visit_tables():
            declared_key = self._declared.tables.get(parent_table, Table()).visit
            for column in [declared_key] if declared_key else self._profile.dtypes[parent_table]:
                is_named = name_patterns.is_visit_key_name(column) or (
                    name_patterns.is_generic_key_name(column)
                    and name_patterns.is_visit_key_name(f"{parent_table[:-1]}_id")
                )
                is_named |= column == self._finer_keys.get(parent_table)
                is_named &= column != self._patient_keys.get(parent_table)
                if declared_key or (is_named and self._profile.is_unique(parent_table, column)):
                    candidates.append(self._match_visit_keys(parent_table, column))

        def score_candidate(keys: ParentKeys) -> tuple[int, bool, int]:
            table = keys.visit_table or ""
            key_stem = name_patterns.normalize_name(keys.visit_keys[table]).removesuffix("_id")
            is_named = key_stem == name_patterns.normalize_name(table).removesuffix("s")
            return len(keys.visit_keys), is_named, self._profile.get_distinct_keys(table, keys.visit_keys[table])[1]

        candidates = [keys for keys in candidates if len(keys.visit_keys) > 1 and keys.visit_table in keys.visit_keys]
        return max(candidates, key=score_candidate, default=None)

    def _match_visit_keys(self, parent_table: str, column: str) -> ParentKeys:
        visit_keys = {
            table: key
            for table, key in self._matcher.match_columns(parent_table, column, is_visit=True).items()
            if table != self._patient_table
            if table == parent_table
            or not (key == self._patient_keys.get(table) or name_patterns.is_generic_key_name(key))
        }
        restarts = not self._profile.is_unique(parent_table, column) and self._is_visit_number(parent_table, column)
        return ParentKeys(parent_table, self._matcher.apply_declared(visit_keys, "visit"), restarts)

    def _find_numbered_visits(self) -> ParentKeys | None:
        """Find visits whose key is the patient's together with a number that counts from 1 within the patient."""
        for parent_table in self._list_visit_tables():
            for column in self._profile.dtypes[parent_table]:
                children = [
                    table
                    for table in self._patient_keys
                    if table not in (parent_table, self._patient_table) and column in self._profile.dtypes[table]
                    if column != self._patient_keys[table] and not name_patterns.is_time_name(column)
                    if name_patterns.is_visit_name(column) or self._repeats_values(table, column)
                ]
                if (
                    not children
                    or column == self._patient_keys.get(parent_table)
                    or not self._is_visit_number(parent_table, column)
                ):
                    continue
                visits = self._collect_pairs(parent_table, column)
                pairs = {table: self._collect_pairs(table, column) for table in children}
                children = [
                    table
                    for table, rows in pairs.items()
                    if len(rows.join(visits, on=rows.columns, how="semi")) >= 0.98 * len(rows) > 0
                ]
                if children:
                    keys = self._matcher.apply_declared(dict.fromkeys([parent_table, *children], column), "visit")
                    return ParentKeys(parent_table, keys, visit_keys_restart=True)
        return None

    def _repeats_values(self, table: str, column: str) -> bool:
        """Return whether a patient's rows share values. Ranked lists also include one another, but do not."""
        rows = self._profile.frames[table].select(self._patient_keys[table], column).head(_SAMPLE_ROW_COUNT).collect()
        return rows.n_unique() < MIN_INCLUDED_FRACTION * len(rows)

    def _collect_pairs(self, table: str, column: str) -> pl.DataFrame:
        columns = [*self._matcher.key_scopes.get(table, []), self._patient_keys[table]]
        rows = cast_to_text(self._profile.frames[table].select(dict.fromkeys([*columns, column]).keys()))
        patient, number = pl.concat_str(columns, separator="\0"), pl.col(column).cast(pl.Int64, strict=False)
        return rows.select(patient=patient, number=number).drop_nulls().collect()

    def _is_visit_number(self, table: str, column: str) -> bool:
        numbers = self._profile.get_distinct_keys(table, column)[0].cast(pl.Int64, strict=False)
        if table not in self._patient_keys or len(numbers) < 2 or numbers.has_nulls() or numbers.min() not in (0, 1):
            return False
        pairs = self._collect_pairs(table, column)
        counts = pairs.group_by("patient").agg(is_counter=pl.col("number").max() - numbers.min() + 1 == pl.len())
        return pairs.n_unique() == len(pairs) and counts["is_counter"].sum() >= MIN_INCLUDED_FRACTION * len(counts)

    def _find_children(self, linked_tables: list[str], problems: list[Problem]) -> dict[str, Inclusion]:
        """Return the best supported link of each unlinked table to one of `linked_tables`."""
        if set(self._profile.frames) <= {*linked_tables, self._patient_table}:
            return {}
        candidates: dict[str, list[Inclusion]] = {}
        for parent_table in (table for table in linked_tables if table != self._patient_table):
            for parent_column in self._profile.list_unique_columns(parent_table):
                if parent_column != self._patient_keys.get(parent_table):
                    for link in self._profile.find_inclusions(parent_table, parent_column):
                        if link.table not in (*linked_tables, self._patient_table) and self._is_allowed(link):
                            candidates.setdefault(link.table, []).append(link)
        best_links = {}
        for table, links in candidates.items():
            best_links[table] = best = max(links, key=lambda link: (link.support, link.fraction))
            rivals = [link for link in links if link.support == best.support == Support.SPREAD]
            if len(rivals) > 1:
                problems.append(describe_rival_columns(rivals, "parent"))
        return best_links

    def _is_allowed(self, link: Inclusion) -> bool:
        table = self._declared.tables.get(link.table, Table())
        if table.is_field_set("parent"):
            return link.column == table.parent
        is_dictionary_key = name_patterns.is_code_name(link.column) or name_patterns.is_staff_or_site_name(link.column)
        is_unlinked = table.is_dictionary or table.constant_row
        return not (is_unlinked or is_dictionary_key) and self._matcher.may_be_key(link.table, link.column)
