"""A column's type, text format and role."""

from typing import Any, Literal

import polars as pl
from pydantic import Field, model_validator

from ehrsatz.cohort.schema_model import SchemaModel, StringList

ColumnType = Literal[
    "integer",
    "decimal",
    "category",
    "code",
    "boolean",
    "date",
    "timestamp",
    "key",  # of a patient, visit or row: renumbered in the output
    "label",  # of staff or a site: modeled, and relabeled in the output
    "identifier",  # names, record numbers, locations: never modeled
    "text",  # free text: never modeled
]
NUMERIC_TYPES = ("integer", "decimal")
DATE_TYPES = ("date", "timestamp")
CATEGORICAL_TYPES = ("category", "code", "boolean", "label")


OTHER, OTHER_NUMBER = PLACEHOLDERS = ("OTHER", "0")  # what a rare value becomes: as text, and as a numeric code
NON_NUMERIC_SUFFIX = "__remark"  # suffix of the column that holds a mixed column's remarks


class PolymorphicReference(SchemaModel):
    """The targets of a foreign key, by the value of another column of its row."""

    column: str
    tables: dict[str, str]

    def get_target(self, value: pl.Expr) -> pl.Expr:
        """Return the name of the table that `value`, the text of `column`, selects, or null."""
        return value.cast(pl.String).replace_strict(self.tables, default=None, return_dtype=pl.String)


class Notation(SchemaModel):
    """How a column's numbers are spelled, beyond digits, a sign and a decimal mark. `{}` stands for the number."""

    template: str = "{}"  # the usual one, such as "{} kg"
    units: dict[str, str] = {"": "{}"}  # each unit whose numbers are read as they are, with its template
    target_unit: str | None = None  # to which the other units of its quantity are converted
    template_bounds: dict[str, float] = {}  # if the units have disjoint ranges: the lowest number of each template
    negative: str = "-{}"
    thousands_separator: str = ""
    pair_step: int = 0  # if cells may be pairs such as 120/80: the grid of the smaller number
    pair_ratio: str | None = None  # if most cells are pairs: the usual ratio, as `numbers.compute_ratio` gives it


class Column(SchemaModel):
    type: ColumnType = "text"
    drop: bool = False
    missing: StringList = []  # input strings that are parsed as null
    null_value: str = ""  # the output string for null

    decimals: int = Field(default=0, ge=0, le=20)
    padding: int = Field(default=0, ge=0, le=20)  # decimals that are written even when they are zero
    paddings: list[int] = []  # if larger than `padding`: by the number of digits before the mark, which is 0 below 1
    width: int = Field(default=0, ge=0, le=40)  # digits before the mark, which leading zeros fill up
    decimal_mark: Literal[".", ","] = "."
    notation: Notation | None = None
    unit: str | None = Field(default=None, min_length=1)  # a declared unit beside the numbers, if it is no known one
    format: StringList = []  # strftime patterns of a date or a clock time; the first is the one written
    placeholders: StringList = []  # texts such as 12/31/9999 that are kept as remarks and are not dates
    resolution: Literal["year", "month", "day", "minute", "second"] = "second"
    first_year: int | None = Field(default=None, ge=1000, le=3000)  # starts the 100 years of a two-digit year
    utc_offsets: dict[str, str] = {}  # the offset that is written from each MM-DD on
    month_names: StringList = []  # written in place of the English abbreviations
    era_names: StringList = []  # of the Japanese eras, if years count from their starts
    # If any cell has digits outside ASCII: the zero of the digits that are written.
    zero_digit: str | None = Field(default=None, min_length=1, max_length=1)
    boolean_literals: StringList = []  # a boolean's false and true literals
    system: Literal["icd", "concept"] | None = None  # determines the replacement for a rare code

    mixed: bool = False  # cells have a remark: text in place of a value, a date's precision or a number's unit
    separator: str | None = Field(default=None, min_length=1)  # between the items, if a cell is a list of codes
    references: str | None = None  # the foreign key's target: a lookup table or a table of patient data
    references_by: PolymorphicReference | None = None  # replaces `references` if the target varies by row
    required: bool = False  # the output has no null if the model has any value for the column, or there is a `default`
    default: str | None = None  # the output cell of a required column that has no releasable value
    rare_value: str | None = None  # replaces rare values in place of OTHER or 0; "" if the column has no room for one
    verbatim: bool = False  # in a dictionary: it describes the code and not the cohort, so even numbers are kept
    title: str | None = None  # the variable label in SPSS, Stata and SAS
    labels: dict[str, str] = {}  # the value labels in those formats
    first_key: int = 1  # synthetic keys are `key_prefix` plus a counter from here, so none equals a real key
    key_prefix: str = ""
    shared_by_time: bool = False  # a patient's rows of one time have the same key, as a specimen's results do
    groups_rows: bool = False  # successive rows share the key, as those of an episode that has no table do
    restarts: bool = False  # the key counts from `first_key` within each patient

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"drop": True} if value.lower() == "drop" else {"type": value.lower()}
        return value

    @property
    def referenced_tables(self) -> list[str]:
        targets = self.references_by.tables.values() if self.references_by else filter(None, [self.references])
        return list(dict.fromkeys(targets))

    def get_target(self) -> pl.Expr:
        """Return the name of the table that each row's foreign key refers to."""
        reference = self.references_by
        return reference.get_target(pl.col(reference.column)) if reference else pl.lit(self.references, pl.String)

    @property
    def is_scalar(self) -> bool:
        """Return whether the column is modeled and each cell is one value of one type."""
        return self.is_modeled and not (self.mixed or self.separator or self.is_clock_time)

    @property
    def has_unit(self) -> bool:
        return self.notation is not None and self.notation.template != "{}"

    @property
    def is_clock_time(self) -> bool:
        """Return whether the cells are times of day, which are modeled as seconds after midnight."""
        return self.type == "integer" and bool(self.format) and self.format[0].startswith(("%H", "%-H", "%I", "%-I"))

    @property
    def has_custom_spelling(self) -> bool:
        """Return whether the column has quantities whose cells need not look like plain numbers."""
        is_custom = bool(self.notation or self.format or self.zero_digit)
        return is_custom and self.type in NUMERIC_TYPES + DATE_TYPES

    @property
    def has_time_of_day(self) -> bool:
        return self.type == "timestamp" and self.resolution in ("minute", "second")

    @property
    def is_modeled(self) -> bool:
        return not self.drop and self.type in NUMERIC_TYPES + DATE_TYPES + CATEGORICAL_TYPES
