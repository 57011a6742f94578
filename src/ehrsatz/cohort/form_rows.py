"""Normalization of a table of forms, and its inverse.

A record's first form becomes its row of the patient table. The others become events whose type is the form, and whose
time is the row's first date. Instance numbers are not modeled.
"""

from collections.abc import MutableMapping

import polars as pl

from ehrsatz.cohort import conversion
from ehrsatz.cohort.column import DATE_TYPES, Column
from ehrsatz.cohort.form_layout import Form, FormLayout
from ehrsatz.cohort.linking import PATIENT, Linker
from ehrsatz.cohort.schema import Schema, Table

FORM, _FORM_DATE = "(form)", "(form date)"
_ORDER, _ARM = "__order", "__arm"


def split_forms(frames: MutableMapping[str, pl.LazyFrame], schema: Schema, name: str) -> None:
    """Replace the table `name` with an event table and, if it is the only table with patients, a patient table."""
    table = schema.tables[name]
    layout, key, dtypes = table.forms or FormLayout(), table.key or "", frames[name].collect_schema()
    columns = {column: table.columns[column] for column in table.columns if column not in layout.key_columns}
    columns[FORM] = Column(type="category", rare_value="")
    rows = (
        Linker(frames, schema).attach_patients(name).drop_nulls(PATIENT).with_columns(**{FORM: layout.get_form_name()})
    )
    if schema.linked_tables == [name]:
        schema.patients = "patients" if "patients" not in frames else f"{name}.patients"
        is_first = layout.is_first_form(pl.col(FORM))
        first_columns = [column for column in (FORM, *layout.first_columns) if column in columns]
        record_columns = [column for column in (key, *layout.record_columns) if column in columns]
        patients = rows.group_by(PATIENT).agg(
            pl.col(record_columns).drop_nulls().first(), pl.col(first_columns).filter(is_first).first()
        )
        frames[schema.patients] = patients.sort(PATIENT).drop(PATIENT)
        patient_columns = {column: columns[column].model_copy() for column in (*record_columns, *first_columns)}
        schema.tables[schema.patients] = Table(key=key, columns=patient_columns)
        rows = rows.filter(~is_first)
        columns = {column: columns[column] for column in (key, FORM, *layout.later_columns) if column in columns}
    dates = [
        conversion.parse_column(column_name, column, dtypes[column_name]).cast(pl.Date)
        for column_name, column in columns.items()
        if column.type in DATE_TYPES and column.is_modeled
    ]
    if dates:
        rows, columns[_FORM_DATE] = rows.with_columns(pl.coalesce(dates).alias(_FORM_DATE)), Column(type="date")
        columns[_FORM_DATE].resolution = "day"
    frames[name] = rows.select(list(columns))
    schema.tables[name] = Table(key=key, kind=FORM, time=_FORM_DATE if dates else None, columns=columns)


def merge_forms(events: pl.DataFrame, patients: pl.DataFrame | None, table: Table) -> pl.DataFrame:
    """Invert `split_forms`, with each record in one arm, in the order of its forms, and with only their own fields.

    A row of another arm becomes the corresponding form of the record's arm. It is removed if there is none, or if it
    repeats a form that does not repeat.
    """
    layout, key = table.forms or FormLayout(), table.key or ""
    rows = events
    if patients is not None:
        record_columns = [column for column in layout.record_columns if column in table.columns]
        rows = pl.concat([patients.drop(record_columns), events], how="diagonal")
        rows = rows.join(patients.select(key, *record_columns), key, maintain_order="left")
    forms = list(layout.forms.values())
    indices = {(form.arm, form.stem): index for index, form in enumerate(forms)}

    def get_field(field: str, dtype: type[pl.DataType] = pl.String) -> pl.Expr:
        return pl.lit(pl.Series([getattr(form, field) for form in forms], dtype=dtype)).gather(_ORDER)

    order = pl.col(FORM).replace_strict(list(layout.forms), range(len(forms)), default=None, return_dtype=pl.UInt32)
    rows = rows.with_columns(order.alias(_ORDER)).drop_nulls(_ORDER).with_columns(get_field("arm").alias(_ARM))
    target = pl.col(_ARM).first().over(key) + "\0" + get_field("stem")
    order = target.replace_strict(
        list(map("\0".join, indices)), list(indices.values()), default=None, return_dtype=pl.UInt32
    )
    rows = rows.with_columns(order.alias(_ORDER)).drop_nulls(_ORDER)
    rows = rows.filter(get_field("repeats", pl.Boolean) | pl.struct(key, _ORDER).is_first_distinct())
    rows = rows.sort(
        pl.col(key).str.len_bytes() if rows[key].dtype == pl.String else key, key, _ORDER, maintain_order=True
    )
    instance = pl.when(get_field("repeats", pl.Boolean)).then(pl.int_range(1, pl.len() + 1).over(key, _ORDER))
    keys = {layout.event: get_field("event"), layout.instrument: get_field("instrument"), layout.instance: instance}
    rows = rows.with_columns(cell.cast(pl.String).alias(name) for name, cell in keys.items() if name)
    return _select_own_fields(rows, table, forms)


def count_later_forms(rows: pl.DataFrame, table: Table) -> int:
    """Return how many of the raw `rows` do not open a record."""
    layout = table.forms or FormLayout()
    return len(rows.filter(~layout.is_first_form(layout.get_form_name())))


def _select_own_fields(rows: pl.DataFrame, table: Table, forms: list[Form]) -> pl.DataFrame:
    """Return `rows` with the fields of other forms empty."""
    layout, column_sets = table.forms or FormLayout(), [set(form.columns) for form in forms]
    cells = []
    for name in table.columns.keys() - {table.key, *layout.key_columns, *layout.record_columns}:
        is_own = pl.col(_ORDER).is_in([index for index, columns in enumerate(column_sets) if name in columns])
        cell = pl.when(is_own).then(name)
        null_value = table.columns[name].null_value if rows[name].dtype == pl.String else ""
        cells.append(cell.fill_null(null_value) if null_value else cell)
    return rows.with_columns(cells)
