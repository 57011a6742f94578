"""Infer the patient key of each table, and the patient table."""

from dataclasses import dataclass

from ehrsatz.cohort.blocks import count_rows
from ehrsatz.cohort.evidence import Evidence
from ehrsatz.cohort.limits import MIN_COHORT_SIZE
from ehrsatz.cohort.schema import Schema, Table
from ehrsatz.core.messages import Problem
from ehrsatz.identifiers.column_names import has_term
from ehrsatz.identifiers.persons import PersonEvidence, StaticFields, find_person_columns
from ehrsatz.inference import name_patterns, row_groups, shared_keys
from ehrsatz.inference.key_matching import KeyColumns, KeyMatcher, describe_rival_columns
from ehrsatz.inference.key_profile import Inclusion, KeyProfile, Support
from ehrsatz.inference.parent_keys import ParentFinder, ParentKeys
from ehrsatz.inference.persons import has_event_rows, sample_as_text

_PERSON_REASONS = {
    PersonEvidence.BIRTH_DATE: "the birth date is constant within each value",
    PersonEvidence.SEX: "the sex or the birth year is constant within each value",
    PersonEvidence.LAYOUT: "its values repeat like a person's key, and nothing contradicts that",
}


@dataclass(frozen=True)
class Keys:
    patient_keys: KeyColumns
    key_scopes: dict[str, list[str]]  # by table
    patient_table: str | None
    parent_keys: ParentKeys
    other_patient_keys: list[Inclusion]  # columns that name a second patient, such as a donor


class KeyFinder:
    def __init__(self, profile: KeyProfile, declared: Schema, evidence: Evidence, problems: list[Problem]) -> None:
        self._profile, self._declared, self._evidence, self._problems = profile, declared, evidence, problems
        self._matcher = KeyMatcher(profile, declared)
        self._finer_keys: KeyColumns = {}  # a key that joins the tables, but of which one person has several
        self._reason = "the name suggests a key, and no other joins more tables"

    def find_keys(self) -> Keys:
        patient_keys = self._matcher.apply_declared(self._find_patient_keys(), "key")
        scoped_table = self._find_key_scopes(patient_keys)
        patient_table = self._declared.patients
        if not self._declared.is_field_set("patients"):
            patient_table = scoped_table or self._find_patient_table(patient_keys)
        if not patient_keys and patient_table is None:
            remedy = "Give the tables a common column, or name it in a schema: `tables: {TABLE: {key: COLUMN}}`"
            self._problems.append(Problem("no key column says which patient a row belongs to", remedy))
        self._explain_keys(patient_keys, patient_table)
        parent_finder = ParentFinder(self._matcher, patient_keys, patient_table, self._finer_keys)
        parent_keys = parent_finder.find_keys(self._evidence, self._problems)
        links = (
            self._profile.find_inclusions(patient_table, patient_keys[patient_table])
            if patient_table in patient_keys
            else []
        )
        other_keys = [
            link for link in links if link.support == Support.VALUES and link.column != patient_keys.get(link.table)
        ]
        return Keys(patient_keys, self._matcher.key_scopes, patient_table, parent_keys, other_keys)

    def _explain_keys(self, patient_keys: KeyColumns, patient_table: str | None) -> None:
        """Record the evidence for each patient key, and report the tables in which another column fits as well."""
        root_table = patient_table if patient_table in patient_keys else next(iter(patient_keys), "")
        if patient_table:
            reason = "its key is unique and covers the other tables' keys" if patient_keys else "no column groups them"
            self._evidence.add(patient_table, "", f"each row is a patient, as {reason}")
        for table, column in patient_keys.items():
            if self._declared.tables.get(table, Table()).key:
                reason = "the schema or the standard says so"
            elif table == root_table:
                reason = self._reason
            else:
                reason = self._matcher.describe_match(table, column, root_table or "", patient_keys)
                rivals = self._matcher.list_rivals(table, column, root_table or "", patient_keys[root_table or ""])
                if len(rivals) > 1:
                    self._problems.append(describe_rival_columns(rivals, "key"))
            self._evidence.add(table, column, f"the patient: {reason}")

    def _find_key_scopes(self, patient_keys: KeyColumns) -> str | None:
        """Find a column, such as a site, that the patient key needs. Return the table in which the pair is unique."""
        scopes, dtypes = self._matcher.key_scopes, self._profile.dtypes
        if not patient_keys or any(self._profile.is_unique(*pair) for pair in patient_keys.items()):
            return None
        shared_columns = list(set.intersection(*(set(dtypes[table]) for table in patient_keys)))
        row_counts = {table: self._profile.get_distinct_keys(table, key)[1] for table, key in patient_keys.items()}
        table = min(patient_keys, key=lambda table: (not name_patterns.is_patient_table_name(table), row_counts[table]))
        key, is_declared = patient_keys[table], self._declared.tables.get(table, Table()).is_field_set("key_scope")
        scope = next(iter(scopes.values()), [])
        if not (scope or is_declared):
            is_root = len(patient_keys) > 1 or name_patterns.is_patient_table_name(table)
            rows = sample_as_text(self._profile.frames[table], None)
            scope = list(filter(None, [row_groups.find_key_scope(rows, key, shared_columns, expects_unique=is_root)]))
        if not scope:
            return None
        is_unique = count_rows(self._profile.frames[table].select(*scope, key).unique()) == row_counts[table]
        if is_unique or len(patient_keys) == 1:  # the output needs one place for each patient's scope
            scopes |= {name: scopes.get(name, scope) for name in patient_keys}
            for column in scope:
                self._evidence.add(table, column, f"part of the patient key: {key} alone is shared by several persons")
        return table if is_unique else None

    def _list_key_candidates(self, table: str) -> list[str]:
        columns = list(self._profile.dtypes[table])
        key_patterns = (
            name_patterns.is_person_key_name,
            name_patterns.is_record_number_name,
            name_patterns.is_key_name,
            name_patterns.is_visit_key_name,
        )
        other_column_names = {
            name_patterns.normalize_name(column)
            for other_table in self._profile.frames
            if other_table != table
            for column in self._profile.dtypes[other_table]
        }
        return [
            column
            for column in columns
            if not (name_patterns.is_row_key_name(column) or name_patterns.is_staff_or_site_name(column))
            and (name_patterns.is_person_key_name(column) or not name_patterns.is_code_name(column))
            and (
                any(pattern(column) for pattern in key_patterns)
                or (
                    name_patterns.normalize_name(column) in other_column_names
                    and self._profile.is_unique(table, column)
                )
            )
        ]

    def _find_patient_keys(self) -> KeyColumns:
        for name, declared_table in self._declared.tables.items():
            if declared_table.key:
                return self._matcher.match_columns(name, declared_table.key)
        parent_tables = [self._declared.patients] if self._declared.patients else list(self._profile.frames)
        key_columns = self._find_named_key(parent_tables)
        key_columns = self._find_referenced_key(key_columns, parent_tables) or key_columns or self._find_shared_key()
        return self._coarsen_to_persons(key_columns, parent_tables) or self._group_rows(key_columns) or key_columns

    def _find_referenced_key(self, named_keys: KeyColumns, parent_tables: list[str]) -> KeyColumns:
        """Return the key of a table that the others lead to by their values, if that outweighs `named_keys`."""
        if len(self._profile.frames) == 1 or any(map(name_patterns.is_person_key_name, named_keys.values())):
            return {}
        candidates = []
        for table in parent_tables:
            for column in self._profile.list_unique_columns(table):
                if name_patterns.is_code_name(column) or name_patterns.is_staff_or_site_name(column):
                    continue
                key_columns = self._matcher.match_columns(table, column)
                if len(key_columns) > 1 and self._profile.count_keys(table, column) >= MIN_COHORT_SIZE:
                    candidates.append(key_columns)
        scores = [self._score_root(key_columns) for key_columns in candidates]
        if not candidates or (named_keys and max(scores)[:2] <= self._score_root(named_keys)[:2]):
            return {}
        self._finer_keys, self._reason = named_keys, "it is unique, and the other tables lead to it by their values"
        return candidates[scores.index(max(scores))]

    def _find_shared_key(self) -> KeyColumns:
        if len(self._profile.frames) == 1 or self._declared.patients:
            return {}
        self._reason = "several tables have it, with the same values"
        if pair := shared_keys.find_shared_pair(self._matcher):
            self._matcher.key_scopes |= {table: [pair[1]] for table in pair[0]}
            return pair[0]
        return shared_keys.find_shared_column(self._matcher)

    def _score_root(self, key_columns: KeyColumns) -> tuple[bool, int, int]:
        """Rank a key by whether its table describes persons, then by the number of tables that lead to it."""
        table, key = next(iter(key_columns.items()))
        reached = list(key_columns)
        for parent in reached:  # the list grows during the loop
            for column in self._profile.list_unique_columns(parent) if parent != table else []:
                children = (link.table for link in self._profile.find_inclusions(parent, column))
                reached += [child for child in dict.fromkeys(children) if child not in reached]
        fields = StaticFields(sample_as_text(self._profile.frames[table].head(1000), None))
        has_persons = len(reached) > 1 and (fields.has_person_fields or name_patterns.is_patient_table_name(table))
        return has_persons, len(reached), self._profile.count_keys(table, key)

    def _group_rows(self, key_columns: KeyColumns) -> KeyColumns:
        """Return the key by which the rows of an only table group into persons, if `key_columns` just numbers them."""
        if len(key_columns) > 1 or (not key_columns and len(self._profile.frames) > 1) or self._declared.patients:
            return {}
        table = next(iter(key_columns or self._profile.frames))
        if (key := key_columns.get(table)) and (
            name_patterns.is_person_key_name(key) or not self._profile.is_unique(table, key)
        ):
            return {}
        rows = sample_as_text(self._profile.frames[table], None)
        cases, rows = row_groups.find_case_columns(rows), rows.drop(key) if key else rows
        if columns := row_groups.find_composite_key(rows) or ([] if cases else row_groups.find_case_pair(rows)):
            self._matcher.key_scopes[table], self._reason = columns[:-1], "rows that share all its parts are one person"
            return {table: columns[-1]}
        if not cases:
            return {}
        best = cases[0]
        # A visit lies within its patient. Two columns that cut across one another are two readings.
        rivals = [case for case in cases[1:] if rows.select(best.name, case.name).n_unique() > 1.1 * case.case_count]
        if rivals:
            names = [case.name for case in (best, *rivals)]
            lines = " or ".join(f"`tables: {{{table!r}: {{key: {name!r}}}}}`" for name in names)
            cause = f"{' or '.join(names)} could be the patient"
            self._problems.append(Problem(cause, f"Say which in a schema: {lines}", table))
        self._reason = best.reason
        return {table: best.name}

    def _coarsen_to_persons(self, key_columns: KeyColumns, parent_tables: list[str]) -> KeyColumns:
        """Return the key columns of the person, if the values show that one person has several of `key_columns`."""
        for table in parent_tables:
            key = key_columns.get(table)
            if key_columns and not (key and (len(key_columns) == 1 or self._profile.is_unique(table, key))):
                continue
            rows = sample_as_text(self._profile.frames[table], key)
            is_named = key is not None and name_patterns.is_person_key_name(key)
            for column in find_person_columns(rows):
                is_confirmed = not is_named or column.evidence is PersonEvidence.BIRTH_DATE
                if is_confirmed and has_event_rows(column, rows) and rows[column.name].count() >= 0.9 * len(rows):
                    self._finer_keys, self._reason = key_columns, _PERSON_REASONS[column.evidence]
                    return self._matcher.match_columns(table, column.name)
        return {}

    def _find_named_key(self, parent_tables: list[str]) -> KeyColumns:
        candidates = [(table, column) for table in parent_tables for column in self._list_key_candidates(table)]
        candidates = [candidate for candidate in candidates if not self._is_lookup_key(*candidate)]
        if not candidates and len(self._profile.frames) > 1:
            number_columns = (
                (table, column)
                for table in parent_tables
                for column in list(self._profile.dtypes[table])[:1]
                if has_term(column, "number")
            )
            candidates = [
                candidate
                for candidate in number_columns
                if self._profile.is_unique(*candidate) and not name_patterns.is_code_name(candidate[1])
            ]
            candidates = [
                candidate for candidate in candidates if self._profile.count_keys(*candidate) >= MIN_COHORT_SIZE
            ]
        if not candidates:
            return {}

        def score_candidate(candidate: tuple[str, str]) -> tuple[int, ...]:
            table, column = candidate
            is_unique = self._profile.is_unique(table, column)
            is_patient_table = name_patterns.is_patient_table_name(table) and is_unique
            return (
                len(self._matcher.match_columns(*candidate)),
                name_patterns.is_person_key_name(column),
                is_patient_table,
                name_patterns.is_generic_key_name(column),
                is_unique,
            )

        parent_table, key = max(candidates, key=score_candidate)
        best_keys = self._matcher.match_columns(parent_table, key)
        # A key of stays may join the most tables, but the privacy threshold must count persons.
        for table in best_keys:
            for column in self._profile.dtypes[table]:
                if (
                    column != best_keys[table]
                    and self._profile.is_unique(table, best_keys[table])
                    and self._is_person_key(table, column, best_keys)
                ):
                    self._finer_keys, self._reason = best_keys, "the name suggests a person, who has several rows"
                    return self._matcher.match_columns(table, column)
        return best_keys

    def _is_lookup_key(self, table: str, column: str) -> bool:
        """Return whether `column` has too few values for a cohort, and other tables use it as a category."""
        if (
            name_patterns.is_person_key_name(column)
            or name_patterns.is_record_number_name(column)
            or name_patterns.is_patient_table_name(table)
        ):
            return False
        is_low_cardinality = self._profile.count_keys(table, column) < MIN_COHORT_SIZE
        referencing_tables = self._matcher.match_columns(table, column).keys() - {table} if is_low_cardinality else ()
        return any(self._has_other_key(other_table, column) for other_table in referencing_tables)

    def _has_other_key(self, table: str, column: str) -> bool:
        """Return whether `table` has a person's key, other than `column`, with enough values for a cohort."""
        keys = (
            key
            for key in self._profile.dtypes[table]
            if name_patterns.is_person_key_name(key) or name_patterns.is_record_number_name(key)
        )
        return any(key != column and self._profile.count_keys(table, key) >= MIN_COHORT_SIZE for key in keys)

    def _is_person_key(self, table: str, column: str, current_keys: KeyColumns) -> bool:
        """Return whether `column` is a person's key that should replace `current_keys`."""
        if name_patterns.is_person_key_name(current_keys[table]) or not (
            name_patterns.is_person_key_name(column) or name_patterns.is_record_number_name(column)
        ):
            return False
        duplicate_fraction = self._profile.get_duplicate_fraction(table, column)
        if name_patterns.is_record_number_name(column):  # a study number that everyone shares is not a person
            return 0 < duplicate_fraction < 0.9 and not name_patterns.is_patient_table_name(table)
        return duplicate_fraction > 0 or bool(self._matcher.match_columns(table, column).keys() - current_keys.keys())

    def _find_patient_table(self, patient_keys: KeyColumns) -> str | None:
        if not patient_keys:
            large_tables = [
                name
                for name, frame in self._profile.frames.items()
                if len(self._profile.frames) == 1 or count_rows(frame) >= MIN_COHORT_SIZE
            ]
            return large_tables[0] if len(large_tables) == 1 else None
        key_counts = {table: self._profile.count_keys(table, column) for table, column in patient_keys.items()}
        # A few duplicate keys in a table named "patients" are an error to report, not evidence of an event table.
        named_tables = [
            table
            for table in patient_keys
            if name_patterns.is_patient_table_name(table)
            and self._profile.get_duplicate_fraction(table, patient_keys[table]) < 0.1
        ]
        complete_tables = [
            table
            for table in patient_keys
            if self._profile.is_unique(table, patient_keys[table])
            and key_counts[table] >= 0.9 * max(key_counts.values())
        ]
        return max(named_tables or complete_tables, key=lambda table: (key_counts[table], -len(table)), default=None)
