"""A REDCap export of records, with raw names or with labels. The first column is the record's key."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import polars as pl

from ehrsatz.cohort import Schema, conversion
from ehrsatz.cohort.form_layout import Form, FormLayout
from ehrsatz.io.sources import Source
from ehrsatz.io.standards.protocol import Standard
from ehrsatz.io.standards.table_builder import TableBuilder, collect_tables, create_builders

_LAYOUT_COLUMNS = {
    "event": ("redcap_event_name", "event name"),
    "instrument": ("redcap_repeat_instrument", "repeat instrument"),
    "instance": ("redcap_repeat_instance", "repeat instance"),
}
_ACCESS_GROUP = ("redcap_data_access_group", "data access group")
_STATUS = re.compile(r"\w+_complete|complete\?.*")
_STATUS_VALUES = {"0", "1", "2", "Incomplete", "Unverified", "Complete"}
_CHECKBOX = re.compile(r"(\w+?)___\w+|(.*)\(choice=.*\).*")
_ARM = re.compile(r"_arm_\d+$| \(Arm \d+: .*\)$")
_MAX_MULTIPLE_ARM_FRACTION = 0.02  # of the records; in a project with more, a record may be in several arms
_KEY, _FORM = "__key", "__form"


class RedcapStandard(Standard):
    def build_schema(
        self, directory: Path, sources: Mapping[str, Source], frames: Mapping[str, pl.LazyFrame]
    ) -> Schema | None:
        builders = {
            name: builder for name, builder in create_builders(frames).items() if _is_export(builder, len(frames))
        }
        for builder in builders.values():
            _declare_export(builder, frames[builder.name])
        schema = Schema(tables=collect_tables(builders), visits=None)
        if len(frames) == 1 and any(table.forms for table in schema.tables.values()):
            schema.patients = None
        return schema if builders else None


def _list_status_columns(builder: TableBuilder) -> list[str]:
    return [
        name
        for name in filter(_STATUS.fullmatch, builder.column_names)
        if _STATUS_VALUES.issuperset(builder.list_values(name))
    ]


def _is_export(builder: TableBuilder, table_count: int) -> bool:
    """Return whether a table has REDCap's own columns. Other tables may have one flag named like a form's status."""
    names = list(builder.column_names)
    if any(name in names[1:] for name in ("redcap_event_name", "redcap_repeat_instance", "repeat instance")):
        return True
    has_hint = any(map(_CHECKBOX.fullmatch, names)) or "complete?" in names or names[:1] == ["record_id"]
    return has_hint and (table_count == 1 or "event name" in names) and bool(_list_status_columns(builder))


def _declare_export(builder: TableBuilder, frame: pl.LazyFrame) -> None:
    names, table = builder.column_names, builder.table
    columns = {role: next(filter(names.__contains__, options), "") for role, options in _LAYOUT_COLUMNS.items()}
    layout = FormLayout.model_validate({role: names.get(name) for role, name in columns.items()})
    key = next(iter(names))
    builder.set_column(key, type="key")
    table.lists = {}
    for name in (*_list_status_columns(builder), columns["event"], columns["instrument"]):
        builder.set_column(name, type="category", rare_value="")
    builder.set_column(columns["instance"], type="integer")
    for name in filter(names.__contains__, _ACCESS_GROUP):
        builder.set_column(name, type="label")
        layout.record_columns.append(names[name])
    questions = defaultdict(list)
    for name in names:
        if match := _CHECKBOX.fullmatch(name):
            values = set(builder.list_values(name))
            if values <= {"0", "1"} or values <= {"Checked", "Unchecked"}:
                builder.set_column(name, type="category", rare_value="")
                questions[match[1] or match[2], "0" if values & {"0", "1"} else "Unchecked"].append(names[name])
    table.checkboxes = [(unchecked, options) for (_, unchecked), options in questions.items()]
    # With one row for each record, inference may yet find that a person has several records.
    if layout.key_columns and not builder.is_unique([key]):
        _add_forms(layout, frame, names[key])
        builder.set_roles(key=key, time=None, end=None, rank=None, kind=None, statics=[], unique=[])
        table.forms, table.single = layout, False
        for name in names:
            builder.set_column(name, separator=None)


def _add_forms(layout: FormLayout, frame: pl.LazyFrame, key: str) -> None:
    """Fill in the forms that the rows have, and the columns of each."""
    dtypes = frame.collect_schema()
    fields = [name for name in dtypes if name not in (key, *layout.key_columns, *layout.record_columns)]
    rows = frame.with_columns(**{_FORM: layout.get_form_name(), _KEY: pl.col(key)})
    texts = {name: conversion.convert_to_text(pl.col(name), dtypes[name]).replace("NA", None) for name in dtypes}
    summaries = rows.group_by(_FORM, maintain_order=True).agg(
        *(texts[name].first().alias(name) for name in layout.key_columns),
        *(texts[name].count().alias(name) for name in fields),
    )
    forms = {}
    for row in summaries.collect().iter_rows(named=True):
        event, instrument, instance = (
            row.get(name or "") for name in (layout.event, layout.instrument, layout.instance)
        )
        form = Form(event=event, instrument=instrument, repeats=instance is not None)
        form.arm = match[0] if (match := _ARM.search(event or "")) else ""
        form.stem, form.columns = row[_FORM].replace(form.arm, "", 1), [name for name in fields if row[name]]
        forms[row[_FORM]] = form
    sequence = rows.select(_KEY, _FORM).collect()
    arms = pl.col(_FORM).replace_strict({name: form.arm for name, form in forms.items()}, default="")
    arm_counts = sequence.group_by(_KEY).agg(arms.n_unique())[_FORM]
    has_exclusive_arms = (arm_counts > 1).sum() <= _MAX_MULTIPLE_ARM_FRACTION * len(arm_counts)
    seen_arms = set()
    for name in _sort_forms(sequence):
        form = layout.forms[name] = forms[name]
        if not has_exclusive_arms:
            form.arm, form.stem = "", name
        form.is_first = form.arm not in seen_arms and not form.repeats
        seen_arms.add(form.arm)
    first, later = (
        {name for form in forms.values() if form.is_first == flag for name in form.columns} for flag in (True, False)
    )
    layout.first_columns = [name for name in fields if name in first]
    layout.later_columns = [name for name in fields if name in later or name not in first]


def _sort_forms(sequence: pl.DataFrame) -> list[str]:
    """Return the forms in the order that records have them: next is the one that the remaining ones precede least."""
    steps = sequence.select(_FORM, previous=pl.col(_FORM).shift().over(_KEY)).filter(
        pl.col(_FORM) != pl.col("previous")
    )
    successors, weights = (
        defaultdict[str, Counter[str]](Counter),
        dict.fromkeys(sequence[_FORM].unique(maintain_order=True), 0),
    )
    for name, previous, step_count in steps.group_by(_FORM, "previous").len().iter_rows():
        successors[previous][name] = step_count
        weights[name] += step_count
    ordered = []
    while weights:
        ordered.append(min(weights, key=weights.__getitem__))
        del weights[ordered[-1]]
        weights = {name: weight - successors[ordered[-1]][name] for name, weight in weights.items()}
    return ordered
