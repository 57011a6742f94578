"""The layout of a table whose rows are filled-in forms of several kinds, as in an export of a data capture system."""

import polars as pl

from ehrsatz.cohort.schema_model import SchemaModel


class Form(SchemaModel):
    """One combination of an event and an instrument."""

    event: str | None = None
    instrument: str | None = None
    repeats: bool = False  # its rows have instance numbers; otherwise a patient has at most one
    arm: str = ""  # all of a patient's forms have the same
    stem: str = ""  # the same for the corresponding forms of all arms
    is_first: bool = False  # it opens a record, so it is a row of the patient table
    columns: list[str] = []  # those that it fills


class FormLayout(SchemaModel):
    """It is read from the file, never declared."""

    event: str | None = None  # these three are column names
    instrument: str | None = None
    instance: str | None = None
    forms: dict[str, Form] = {}  # by `get_form_name`, in the order of a record's rows
    record_columns: list[str] = []  # the same on all of a patient's rows
    first_columns: list[str] = []  # those that a first form fills
    later_columns: list[str] = []  # those that any other form fills, or none does

    @property
    def key_columns(self) -> list[str]:
        return list(filter(None, [self.event, self.instrument, self.instance]))

    def is_first_form(self, form_name: pl.Expr) -> pl.Expr:
        return form_name.is_in([name for name, form in self.forms.items() if form.is_first])

    def get_form_name(self) -> pl.Expr:
        """Return each raw row's form, such as "week_4_arm_1, vitals, repeating"."""
        event, instrument, instance = (
            pl.col(name).cast(pl.String).str.strip_chars().replace(["", "NA", "NaN"], None)
            if name
            else pl.lit(None, pl.String)
            for name in (self.event, self.instrument, self.instance)
        )
        parts = [event.fill_null("record"), instrument, pl.when(instance.is_not_null()).then(pl.lit("repeating"))]
        return pl.concat_str(parts, separator=", ", ignore_nulls=True)
