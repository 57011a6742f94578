"""MIMIC-III and MIMIC-IV. Inference finds their keys; this adds what their database definitions require."""

import re
from collections.abc import Mapping
from pathlib import Path

import polars as pl

from ehrsatz.cohort import Schema
from ehrsatz.io.sources import Source
from ehrsatz.io.standards.protocol import Standard
from ehrsatz.io.standards.table_builder import Builders, TableBuilder, collect_tables, create_builders

# By dictionary: its key, then the column that refers to it and the pattern of the tables that have that column.
_DICTIONARIES = {
    "d_labitems": ("itemid", "itemid", r"labevents"),
    "d_items": ("itemid", "itemid", r"(chart|datetime|input|output|procedure|ingredient)events\w*"),
    "d_icd_diagnoses": ("icd9?_code", "icd9?_code", r"diagnoses_icd"),
    "d_icd_procedures": ("icd9?_code", "icd9?_code", r"procedures_icd"),
    "d_hcpcs": ("code", "hcpcs_cd", r"hcpcsevents"),
    "caregivers": ("cgid", "cgid", r"\w+events\w*"),
    "caregiver": ("caregiver_id", "caregiver_id", r"\w+events"),
    "provider": ("provider_id", r"\w+_provider_id", r"\w+"),
}
# The keys that are never null, with the table whose rows they name. Without that table they are numbered afresh.
_ORDER_KEYS = {
    "prescriptions": ("pharmacy_id", "pharmacy"),
    "emar": ("poe_id", "poe"),
    "emar_detail": ("emar_id", "emar"),
    "poe_detail": ("poe_id", "poe"),
}
_COMPOSITE_PRIMARY_KEYS = {
    "prescriptions": ["pharmacy_id", "drug_type", "drug"],
    "poe_detail": ["poe_id", "field_name"],
    "services": ["hadm_id", "transfertime", "curr_service"],
    "datetimeevents": ["stay_id", "itemid", "charttime"],
    "outputevents": ["stay_id", "itemid", "charttime"],
}
_INTEGER = re.compile(r"drg_severity|drg_mortality|icd_version|cpt_number|ticket_id_seq|isolate_num")
_TOO_SHORT_FOR_OTHER = re.compile(r"gender|drg_type|barcode_type|sliding_scale|iserror|newbottle")


class MimicStandard(Standard):
    def build_schema(
        self, directory: Path, sources: Mapping[str, Source], frames: Mapping[str, pl.LazyFrame]
    ) -> Schema | None:
        builders = create_builders(frames)
        if not any({"subject_id", "hadm_id"} <= builder.column_names.keys() for builder in builders.values()):
            return None
        for name, builder in builders.items():
            if "subject_id" in builder.column_names:
                builder.set_roles(key="subject_id")
                _declare_columns(builder)
                _declare_primary_key(name, builders)
            elif name in _DICTIONARIES:
                _declare_dictionary(name, builders)
        return Schema(tables=collect_tables(builders))


def _declare_columns(builder: TableBuilder) -> None:
    for name in builder.column_names:
        if _INTEGER.fullmatch(name):
            builder.set_column(name, type="integer")
        elif _TOO_SHORT_FOR_OTHER.fullmatch(name):
            builder.set_column(name, rare_value="")
        elif name in ("specimen_id", "micro_specimen_id"):
            builder.set_column(name, type="key", references=None, shared_by_time=True)
        elif name in ("orderid", "linkorderid"):
            builder.set_column(name, type="key", references=None)


def _declare_primary_key(table_name: str, builders: Builders) -> None:
    builder, columns = builders[table_name], _COMPOSITE_PRIMARY_KEYS.get(table_name, [])
    if table_name in _ORDER_KEYS:
        key, target = _ORDER_KEYS[table_name]
        if target in builders and {"subject_id", key} <= builders[target].column_names.keys():
            builders[target].set_roles(row_key=key)
            builders[target].set_column(key, type="key")
            builder.set_column(key, type="key", references=builders[target].name)
        else:
            builder.set_column(key, type="key", references=None)
            columns = []  # each row has a key of its own
    if columns and "row_id" not in builder.column_names:  # which is the primary key in MIMIC-III
        builder.set_roles(unique=columns)


def _declare_dictionary(table_name: str, builders: Builders) -> None:
    dictionary, (key_pattern, column_pattern, table_pattern) = builders[table_name], _DICTIONARIES[table_name]
    key = next((name for name in dictionary.column_names if re.fullmatch(key_pattern, name)), None)
    column_type = "label" if table_name.startswith(("caregiver", "provider")) else "code"
    for name, builder in builders.items():
        if key and re.fullmatch(table_pattern, name) and "subject_id" in builder.column_names:
            for column_name in filter(re.compile(column_pattern).fullmatch, builder.column_names):
                builder.set_column(column_name, type=column_type, references=dictionary.name)
                dictionary.set_roles(key=None, parent=None, defines=key)
                dictionary.set_column(key, type=column_type)
                dictionary.table.complete = True
