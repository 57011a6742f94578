"""The schema of an extract.

Two invariants hold. Every row of the patient table or an event table belongs to exactly one patient. Every column has
one type, which determines both how its text is parsed and whether it may be modeled.

A user declares only the fields to override and inference sets the rest, so the same classes serve both.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from ehrsatz.cohort.column import Column
from ehrsatz.cohort.form_layout import FormLayout
from ehrsatz.cohort.schema_model import SchemaModel, StringList, coerce_string_list
from ehrsatz.cohort.storage import Storage


def _coerce_named_statements(value: Any) -> Any:
    """Convert statements to a mapping by name. An unnamed statement uses its text as its name."""
    if isinstance(value, dict):
        return value
    named: dict[Any, Any] = {}
    for item in value if isinstance(value, list | tuple) else coerce_string_list(value):
        named |= item if isinstance(item, dict) else {str(item): item}
    return named


def _check_version(version: int) -> int:
    if version != 1:
        raise ValueError(f"version must be 1, got {version}; upgrade ehrsatz to read a later version")
    return version


Statements = Annotated[dict[str, str], BeforeValidator(_coerce_named_statements)]


class Table(SchemaModel):
    key: str | None = None  # the patient key
    key_scope: StringList = []  # columns, such as a site, within which `key` is unique
    visit: str | None = None  # the visit that a row is, or belongs to
    parent: str | None = None  # the foreign key that leads to the patient, in a table without `key` and `visit`
    row_key: str | None = None  # the column by which foreign keys refer to this table's rows
    unique: StringList = []  # columns whose values occur together at most once for a patient
    time: str | None = None
    end: str | None = None  # the end time of an interval
    rank: str | None = None  # a row's position in its list, such as 1 for the main diagnosis
    kind: str | None = None  # the event type column, such as a code or test name
    lists: dict[str, StringList] = {}  # columns that together hold one list of codes, such as dx: [dx1, dx2, dx3]
    statics: StringList = []  # columns that repeat a patient attribute on every row
    forms: FormLayout | None = None  # if the rows are forms of several kinds, each with its own columns
    checkboxes: list[tuple[str, list[str]]] = []  # for each question: the text for unchecked, and its columns
    single: bool = False  # a patient has at most one row, which is joined to the patient table
    non_null_columns: StringList = []  # in a one-to-one table: the columns that are non-null in every real row
    defines: str | None = None  # in a lookup table: the column that other tables reference
    complete: bool = False  # in a lookup table: every code that refers to it has a row, so missing rows are added
    links: StringList = []  # in a table of facts about codes: the columns whose codes must all be in use to keep a row
    constant_row: dict[str, str | None] = {}  # in a metadata table: the constant row that is written to the output
    columns: dict[str, Column] = {}

    @property
    def key_columns(self) -> list[str]:
        """Return the columns that together name the patient."""
        return [*self.key_scope, self.key] if self.key else []

    @property
    def foreign_keys(self) -> list[str]:
        """Return the columns that refer to rows of event tables, other than the visit key."""
        return [name for name in self.get_columns_of_type("key") if self.columns[name].referenced_tables]

    @property
    def is_dictionary(self) -> bool:
        """Return whether the table defines or links codes, so that its rows about released codes are kept."""
        return bool(self.defines or self.links)

    def get_columns_of_type(self, *types: str) -> list[str]:
        return [name for name, column in self.columns.items() if column.type in types and not column.drop]


class Matrix(SchemaModel):
    """The layout of a patient-by-code matrix. It is read from the file, never declared."""

    table: str
    key: str | None = None
    columns: list[str]  # in file order, including `codes`
    codes: list[str]
    dtype: str = Field(default="int64", pattern=r"^(bool|u?int\d+|float\d+)$")
    sparse: str | None = Field(default=None, pattern=r"^(cs[rc]|coo|bsr|dia)_(array|matrix)$")  # SciPy's class

    @property
    def code_table(self) -> str:
        return f"{self.table}_codes"

    def select_codes(self, codes: set[str]) -> Self:
        removed_codes = set(self.codes) - codes
        updates = {
            field: [column_name for column_name in getattr(self, field) if column_name not in removed_codes]
            for field in ("columns", "codes")
        }
        return self.model_copy(update=updates)


class Outcome(SchemaModel):
    """The patient column that the report tries to predict."""

    column: str
    event: str | None = None  # the value that counts as the outcome; for a date, having one does

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value


class Analysis(SchemaModel):
    """A user-defined regression, which the report fits to the real and to the synthetic patients."""

    model: Literal["linear", "logistic", "cox"]
    predictors: StringList = Field(min_length=1)
    outcome: Outcome | None = None  # by default, the schema's
    time: str | None = None  # for cox; by default, the follow-up


class CohortStudy(SchemaModel):
    """A user-defined comparison of an outcome between two arms. Its text fields are in the condition language."""

    model: Literal["logistic", "cox"] = "cox"
    exposure: str
    comparator: str
    outcome: str
    risk_window: str  # counted from entry, which is the first exposure or comparator
    covariates: Statements = {}  # as they are at entry
    include: Statements = {}  # criteria that a patient has to meet at entry


def _get_analysis_tag(value: Any) -> str:
    if isinstance(value, Mapping):
        is_study = bool(value.keys() & (CohortStudy.model_fields.keys() - Analysis.model_fields.keys()))
        return "cohort study" if is_study and "predictors" not in value else "regression"
    return "cohort study" if isinstance(value, CohortStudy) else "regression"


NamedAnalysis = Annotated[
    Annotated[Analysis, Tag("regression")] | Annotated[CohortStudy, Tag("cohort study")],
    Discriminator(_get_analysis_tag),
]


class Schema(SchemaModel):
    version: Annotated[int, AfterValidator(_check_version)] = 1
    patients: str | None = None  # the table with one row per patient, if there is one
    visits: str | None = None  # the table with one row per visit, if other tables refer to it
    index_date: str | None = None  # the patient's date from which the others are counted
    follow_up: StringList = []  # patient columns; the earliest of them ends the record
    missing: StringList = []  # strings that are parsed as null in every column
    outcome: Outcome | None = None
    quasi_identifiers: StringList = []  # patient columns that an attacker may know
    analyses: dict[str, NamedAnalysis] = {}
    include: Statements = {}  # the criteria that a real patient has to meet, in order
    rules: Statements = {}  # constraints on every patient, real or synthetic
    unenforced: StringList = []  # statements of discovered constraints that the output need not obey
    public: StringList = []  # text that the user has found safe to share
    matrix: Matrix | None = None
    meds: str | None = None  # the version of the MEDS layout, if the files follow it
    tables: dict[str, Table] = {}
    storage: dict[str, Storage] = {}  # by table

    @model_validator(mode="before")
    @classmethod
    def _extract_storage(cls, value: Any) -> Any:
        """Move fields such as `encoding` to `storage` from their table's entry, which is where users write them."""
        if not (isinstance(value, Mapping) and isinstance(value.get("tables"), Mapping)) or "storage" in value:
            return value
        tables, storage = dict(value["tables"]), {}
        for name, table in tables.items():
            if isinstance(table, Mapping) and (keys := table.keys() & Storage.model_fields):
                storage[name] = {key: table[key] for key in keys}
                tables[name] = {key: table[key] for key in table if key not in keys}
        return {**value, "tables": tables} | ({"storage": storage} if storage else {})

    def get_storage(self, table_name: str) -> Storage:
        return self.storage.get(table_name) or Storage()

    @property
    def event_tables(self) -> list[str]:
        """Return the names of the event tables. The visit table is first, because the others reference it."""
        names = [name for name, table in self.tables.items() if table.key or table.visit or table.parent]
        names = [name for name in names if name != self.patients]
        return sorted(names, key=lambda name: (name != self.visits, bool(self.tables[name].parent)))

    def sort_by_references(self) -> list[str]:
        """Return the event tables, each after those that it refers to. A cycle is cut at its first table."""
        event_tables, visited, ordered = self.event_tables, set[str](), []

        def visit_table(name: str) -> None:
            if name in event_tables and name not in visited:
                visited.add(name)
                table = self.tables[name]
                for key in table.foreign_keys if name != self.visits else []:
                    for target in table.columns[key].referenced_tables:
                        visit_table(target)
                ordered.append(name)

        for name in event_tables:
            visit_table(name)
        return ordered

    def get_row_key(self, table_name: str) -> str | None:
        """Return the column by which other rows refer to an event table's."""
        table = self.tables[table_name]
        return table.visit if table_name == self.visits else table.row_key

    @property
    def linked_tables(self) -> list[str]:
        """Return the names of all tables with patient data, the patient table first."""
        return [self.patients, *self.event_tables] if self.patients else self.event_tables

    @property
    def patient_table(self) -> Table:
        return self.tables[self.patients] if self.patients else Table()


def get_table_alias(schema: Schema, table_name: str) -> str:
    """Return the name that a table has in the output if its own may identify someone."""
    if schema.matrix and table_name == schema.matrix.code_table:
        return f"{get_table_alias(schema, schema.matrix.table)}_codes"
    return f"table_{list(schema.tables).index(table_name) + 1}"
