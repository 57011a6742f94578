"""Screening the text that is not learnt, and so escapes the threshold on patients: names, labels and descriptions.

Messages give the position of what was removed, and never its text.
"""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

import polars as pl

from ehrsatz.cohort import PATIENT, Cohort, Schema, Table, conversion
from ehrsatz.cohort.blocks import count_rows
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.cohort.schema import get_table_alias
from ehrsatz.core.messages import InputError, Problem, format_count, format_list, log_warning
from ehrsatz.identifiers.columns import are_names
from ehrsatz.identifiers.person_names import classify_name
from ehrsatz.identifiers.texts import (
    contains_clinical_condition,
    has_record_number,
    is_personal_row,
    may_identify_person,
)
from ehrsatz.inference import name_patterns
from ehrsatz.release.cell_screening import (
    find_personal_answers,
    find_personal_dictionary_columns,
    find_personal_values,
    has_rare_null_spelling,
)
from ehrsatz.release.column_screening import (
    find_misplaced_headers,
    find_patient_series,
    find_person_named_columns,
    find_pivoted_names,
    find_rare_condition_columns,
)
from ehrsatz.release.identifier_values import find_texts_with_identifiers
from ehrsatz.release.table_renaming import rename_tables
from ehrsatz.release.user_missing import find_rare_user_missing

_PUBLIC_REMEDY = "If a name is safe to share, list it in a schema: `public: [NAME]`"
_REPLACEMENT = "OTHER"
_METADATA_REPLACEMENT = "removed"


@dataclass(frozen=True)
class Screening:
    cohort: Cohort
    table_names: dict[str, str]  # the new name of each renamed table
    messages: list[str]

    def log_messages(self) -> None:
        for message in self.messages:
            log_warning(message)

    def rename_tables(self, cohort: Cohort) -> Cohort:
        """Return a holdout or a synthetic `cohort` with the table names of the screened one."""
        return rename_tables(cohort, self.table_names)


def screen_cohort(cohort: Cohort, min_patients: int) -> Screening:
    """Return `cohort` without the names, labels and descriptions that may identify someone.

    Raises `InputError` if the columns are patients, as no reading of such a table protects them.
    """
    screener = _Screener(cohort, min_patients)
    for table_name in cohort.schema.tables:
        screener.screen_table(table_name)
    screened = Cohort(screener.frames, screener.schema, cohort.provenance, cohort.source, cohort.declared)
    return Screening(rename_tables(screened, screener.table_names), screener.table_names, screener.messages)


class _Screener:
    """Edits copies of a cohort's frames and schema."""

    def __init__(self, cohort: Cohort, min_patients: int) -> None:
        self.cohort, self.min_patients = cohort, min_patients
        self.frames, self.schema = dict(cohort.raw_tables), cohort.schema.model_copy(deep=True)
        self.table_names: dict[str, str] = {}
        self.messages: list[str] = []
        self._public = set(cohort.schema.public)
        tables = cohort.schema.tables
        identifier_columns = [
            (table_name, name)
            for table_name in cohort.schema.linked_tables
            for name, column in tables[table_name].columns.items()
            if column.type in ("identifier", "label") or name == tables[table_name].key
        ]
        column_texts = [
            text for name, table in tables.items() for text in [*table.columns, *list_labels(cohort.schema, name)]
        ]
        table_texts = [text for name in tables for text in list_storage_names(cohort.schema, name)]
        self._with_identifiers = find_texts_with_identifiers(
            column_texts, cohort.raw_tables, identifier_columns, match_surnames=False
        ) | find_texts_with_identifiers(table_texts, cohort.raw_tables, identifier_columns, match_surnames=True)

    def _is_personal(self, text: str | None) -> bool:
        return bool(text and text not in self._public and (text in self._with_identifiers or may_identify_person(text)))

    def screen_table(self, table_name: str) -> None:
        table = self.schema.tables[table_name]
        self._screen_storage_names(table_name)
        if (
            table_name not in self.schema.linked_tables
            and not (table.is_dictionary or table.constant_row)
            and not self._has_plain_header(table_name)
        ):
            self._report(
                table_name,
                f"left out: it holds no patients, and its header may be a note or a row of data. {_PUBLIC_REMEDY}",
            )
            del self.frames[table_name], self.schema.tables[table_name]
            self.schema.storage.pop(table_name, None)
            return
        self._screen_column_names(table_name)
        self._screen_user_missing(table_name)
        self._screen_labels(table_name)
        self._screen_cells(table_name)

    def _report(self, table_name: str, message: str) -> None:
        self.messages.append(f"{self.table_names.get(table_name, table_name)}: {message}.")

    def _screen_storage_names(self, table_name: str) -> None:
        storage = self.schema.get_storage(table_name)
        texts = [text for text in list_storage_names(self.schema, table_name) if text not in self._public]
        unsafe = {text for text in texts if self._is_personal(text) or has_record_number(text)}
        may_be_data = contains_clinical_condition(table_name) or classify_name(table_name).value > 0.5
        if may_be_data and table_name in texts and table_name in self.schema.event_tables:
            patient_count = self.cohort.attach_patients(table_name).select(pl.col(PATIENT).n_unique()).collect().item()
            unsafe |= {table_name} if patient_count < self.min_patients else set()
        if not unsafe:
            return
        alias = get_table_alias(self.cohort.schema, table_name)
        if table_name in unsafe:
            self.table_names[table_name] = alias
        if storage.sheet in unsafe:
            storage.sheet = alias
        if storage.file:
            *directories, file_name = PurePosixPath(storage.file).parts
            stem, suffix = _split_suffix(file_name)
            safe_stem = "extract" if storage.sheet else self.table_names.get(table_name, table_name)
            parts = [
                *(name for name in directories if name not in unsafe),
                (safe_stem if stem in unsafe else stem) + suffix,
            ]
            storage.file = "/".join(parts)
        self._report(
            table_name, f"renamed to {storage.file or alias}, as its name may identify someone. {_PUBLIC_REMEDY}"
        )

    def _has_plain_header(self, table_name: str) -> bool:
        """Return whether a table that comes back empty has real column names: a sheet of notes has none."""
        table = self.schema.tables[table_name]
        if table_name in self._public:
            return True
        if any(self._is_personal(name) or has_record_number(name) for name in table.columns):
            return False
        if are_names("", list(table.columns)):
            return False
        # Single capitalised words may as well be the first row of a list of people.
        has_variable_names = len(table.columns) > 1 and all(re.fullmatch(r"[\w./]+", name) for name in table.columns)
        has_variable_names &= not any(map(str.istitle, table.columns)) or any(map(self._is_known_name, table.columns))
        has_typed_rows = (
            bool(table.get_columns_of_type(*NUMERIC_TYPES, *DATE_TYPES)) and count_rows(self.frames[table_name]) > 1
        )
        return has_variable_names or (has_typed_rows and all(len(name.split()) <= 4 for name in table.columns))

    def _is_known_name(self, column_name: str) -> bool:
        is_shared = any(
            column_name in self.schema.tables[table_name].columns for table_name in self.schema.linked_tables
        )
        return (
            is_shared
            or "_" in column_name
            or any(
                pattern(column_name)
                for pattern in (
                    name_patterns.is_key_name,
                    name_patterns.is_code_name,
                    name_patterns.is_description_name,
                )
            )
        )

    def _screen_column_names(self, table_name: str) -> None:
        table, matrix = self.schema.tables[table_name], self.schema.matrix
        codes = matrix.codes if matrix and matrix.table == table_name else []
        column_names = [name for name in [*table.columns, *codes] if name not in self._public]
        flagged_names = {*find_person_named_columns(column_names), *find_pivoted_names(table), *self._with_identifiers}
        if table_name in self.schema.linked_tables:
            flagged_names.update(find_misplaced_headers(self.cohort, table_name, self.min_patients))
        personal_columns = [name for name in dict.fromkeys(column_names) if name in flagged_names]
        is_keyless = table_name == self.schema.patients and not table.key
        series = [name for name in find_patient_series(table) if name in column_names] if is_keyless else []
        if (
            series
            or set(personal_columns) & set(codes)
            or (is_keyless and len(personal_columns) >= max(2, len(column_names) / 2))
        ):
            column_count = len(series or personal_columns)
            cause = f"{format_count(column_count, 'column')} are named after patients, so its rows are not patients"
            remedy = f"Reshape it to one row for each patient and time, with a key column. {_PUBLIC_REMEDY}"
            raise InputError(Problem(cause, remedy, self.table_names.get(table_name, table_name)))
        required_columns = [name for name in table.columns if self._has_role(table_name, name)]
        if blocking_columns := [name for name in personal_columns if name in required_columns]:
            positions = _list_positions(table, blocking_columns)
            cause = f"the name of column {positions} may identify someone, and the column is needed"
            raise InputError(
                Problem(cause, f"Rename it. {_PUBLIC_REMEDY}", self.table_names.get(table_name, table_name))
            )
        rare_columns = []
        if table_name in self.schema.linked_tables:
            rare_columns = find_rare_condition_columns(self.cohort, table_name, self.min_patients)
            rare_columns = [name for name in rare_columns if name in column_names and name not in required_columns]
        reasons = {
            "a person": personal_columns,
            f"a condition that fewer than {self.min_patients} patients have": rare_columns,
        }
        for reason, removed in reasons.items():
            if removed:
                positions = _list_positions(table, removed)
                self._report(
                    table_name,
                    f"left out each column that is named after {reason}: number {positions}. {_PUBLIC_REMEDY}",
                )
        if removed_columns := {*personal_columns, *rare_columns}:
            self._remove_columns(table_name, removed_columns)

    def _has_role(self, table_name: str, column_name: str) -> bool:
        schema, table = self.schema, self.schema.tables[table_name]
        roles = {table.key, table.visit, table.time, table.end, table.rank, table.kind, table.defines}
        roles |= {table.row_key, *table.key_scope, *table.links, *table.unique, *table.foreign_keys}
        roles |= {column.references_by.column for column in table.columns.values() if column.references_by}
        roles.update(table.forms.key_columns if table.forms else [])
        roles |= {schema.index_date, schema.outcome.column if schema.outcome else None, *schema.follow_up}
        roles |= {listed for columns in table.lists.values() for listed in columns}
        statements = [*schema.rules.values(), *(analysis.model_dump_json() for analysis in schema.analyses.values())]
        return (
            column_name in roles
            or f"{table_name}.{column_name}" in roles
            or any(column_name in statement for statement in statements)
        )

    def _remove_columns(self, table_name: str, column_names: set[str]) -> None:
        schema = self.schema
        table, storage = schema.tables[table_name], schema.get_storage(table_name)
        self.frames[table_name] = self.frames[table_name].drop(column_names)
        storage.headers = [
            [cell for cell, name in zip(row, table.columns, strict=False) if name not in column_names]
            for row in storage.headers
        ]
        table.columns = {name: column for name, column in table.columns.items() if name not in column_names}
        storage.variables = {name: item for name, item in storage.variables.items() if name not in column_names}
        table.constant_row = {name: value for name, value in table.constant_row.items() if name not in column_names}
        table.statics, table.non_null_columns = (
            [name for name in names if name not in column_names] for names in (table.statics, table.non_null_columns)
        )
        schema.quasi_identifiers = [
            name for name in schema.quasi_identifiers if name.removeprefix(f"{table_name}.") not in column_names
        ]
        if schema.matrix and schema.matrix.table == table_name:
            schema.matrix.columns = [name for name in schema.matrix.columns if name not in column_names]

    def _screen_user_missing(self, table_name: str) -> None:
        """Replace each rare user-missing code by null, and remove its definition and its label."""
        for name, variable in self.schema.get_storage(table_name).variables.items():
            if rare_codes := find_rare_user_missing(self.cohort, table_name, name, self.min_patients):
                frame = self.frames[table_name]
                is_rare = conversion.convert_to_key(pl.col(name), frame.collect_schema()[name]).is_in(rare_codes)
                if count_rows(frame.filter(is_rare)):
                    self.frames[table_name] = frame.with_columns(pl.when(~is_rare).then(pl.col(name)))
                    self._report(table_name, f"the rare user-missing values of {name} become plain missing")
                for code in rare_codes:
                    variable.user_missing.pop(code, None)
            if not variable.user_missing:
                variable.missing_range = None

    def _screen_labels(self, table_name: str) -> None:
        table, storage = self.schema.tables[table_name], self.schema.get_storage(table_name)
        unsafe = set(filter(self._is_personal, list_labels(self.schema, table_name)))
        # A row with one personal cell is an example or a note, and its other cells are about the same person.
        unsafe |= {cell for row in storage.headers if is_personal_row(row) for cell in row if cell} - self._public
        # A dataset may be named or labelled after a record, as a file may. Longer text may cite a publication.
        metadata_words = [text for text in storage.metadata.values() if len(text.split()) <= 3]
        unsafe |= set(filter(has_record_number, metadata_words)) - self._public
        if unsafe:
            storage.metadata = {
                key: _METADATA_REPLACEMENT if text in unsafe else text
                for key, text in storage.metadata.items()
                if key not in unsafe
            }
            for variable in storage.variables.values():
                variable.comments = [None if cell in unsafe else cell for cell in variable.comments]
                variable.user_missing = {
                    code: None if label in unsafe else label for code, label in variable.user_missing.items()
                }
            storage.headers = [[None if cell in unsafe else cell for cell in row] for row in storage.headers]
            for column in table.columns.values():
                column.title = None if column.title in unsafe else column.title
                column.labels = {value: value if label in unsafe else label for value, label in column.labels.items()}
            self._report(
                table_name, f"left out {format_count(len(unsafe), 'label')} that may identify someone. {_PUBLIC_REMEDY}"
            )

    def _screen_cells(self, table_name: str) -> None:
        table, frame = self.schema.tables[table_name], self.frames[table_name]
        for column_name, column in table.columns.items():
            if column.null_value and has_rare_null_spelling(self.cohort, table_name, column_name, self.min_patients):
                column.null_value = ""
        is_linked = table_name in self.schema.linked_tables
        if not (is_linked or table.is_dictionary):
            return
        nulled_columns = [] if is_linked else find_personal_dictionary_columns(table_name, table, frame)
        nulled_columns = [name for name in nulled_columns if not self.cohort.is_declared_modeled(table_name, name)]
        if nulled_columns:
            frame = frame.with_columns(pl.when(False).then(pl.col(name)) for name in nulled_columns)
            self._report(table_name, f"empty in the output (may identify someone): {format_list(nulled_columns, 40)}")
        for column_name, dtype in frame.collect_schema().items():
            column = table.columns[column_name]
            is_released_text = column.type in ("category", "code") or column.mixed or not is_linked
            if (
                dtype not in (pl.String, pl.Categorical, pl.Enum)
                or not is_released_text
                or self.cohort.is_declared_modeled(table_name, column_name)
            ):
                continue
            values = find_personal_values(frame, column_name, self.min_patients if is_linked else 1)
            if table_name in self.schema.event_tables and (question := _find_question_column(table, column_name)):
                values += find_personal_answers(frame, question, column_name, self.min_patients)
            if values := [value for value in values if value not in self._public]:
                is_personal = conversion.convert_to_text(pl.col(column_name), dtype).is_in(values)
                replaced = (
                    pl.when(is_personal)
                    .then(pl.lit(_REPLACEMENT if is_linked else None))
                    .otherwise(pl.col(column_name).cast(pl.String))
                )
                frame = frame.with_columns(
                    replaced.cast(pl.String if dtype == pl.String else pl.Categorical).alias(column_name)
                )
                self._report(
                    table_name,
                    f"replaced {format_count(len(values), 'value')} of {column_name} with a name or contact details",
                )
        self.frames[table_name] = frame


def _find_question_column(table: Table, answer: str) -> str | None:
    """Return the column that says what each cell of `answer` is, in a table with a row for each variable."""
    choices = table.get_columns_of_type("category", "code")
    is_long_form = bool(table.key) and len(table.columns) <= 4 and len(choices) == 2
    question = choices[0] if is_long_form else table.kind if name_patterns.is_answer_name(answer) else None
    return question if question in table.columns and question != answer else None


def list_labels(schema: Schema, table_name: str) -> list[str]:
    """Return a table's further header cells, file metadata, variable labels and value labels."""
    labels: list[str | None] = [*schema.get_storage(table_name).list_texts()]
    for column in schema.tables[table_name].columns.values():
        labels += [column.title, *column.labels.values()]
    return [label for label in labels if label]


def list_storage_names(schema: Schema, table_name: str) -> list[str]:
    """Return the names of a table, its sheet, its directories and its file without the suffix."""
    storage = schema.get_storage(table_name)
    *directories, file_name = PurePosixPath(storage.file or table_name).parts
    return list(dict.fromkeys(filter(None, [table_name, storage.sheet, *directories, _split_suffix(file_name)[0]])))


def _split_suffix(file_name: str) -> tuple[str, str]:
    stem = re.sub(r"\.\w+(\.gz)?$", "", file_name, flags=re.IGNORECASE)
    return stem, file_name[len(stem) :]


def _list_positions(table: Table, column_names: list[str]) -> str:
    return format_list((str(index) for index, name in enumerate(table.columns, 1) if name in column_names), 40)
