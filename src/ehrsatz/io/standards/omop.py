"""The OMOP common data model, versions 5.3 and 5.4. Its naming conventions give most of the keys and types."""

import re
from collections.abc import Mapping
from pathlib import Path

import polars as pl

from ehrsatz.cohort import Schema
from ehrsatz.cohort.column import PolymorphicReference
from ehrsatz.io.sources import Source
from ehrsatz.io.standards.protocol import Standard
from ehrsatz.io.standards.table_builder import Builders, collect_tables, create_builders

# The tables that a polymorphic key can name: the domain, then the concepts of the domain, the table and its key.
_EVENT_TABLES = {
    "visit_occurrence": "Visit,8,1147332,1147070",
    "visit_detail": "Visit Detail,1147637,1147624",
    "condition_occurrence": "Condition,19,1147333,1147127",
    "drug_exposure": "Drug,13,1147339,1147094",
    "procedure_occurrence": "Procedure,10,1147301,1147082",
    "device_exposure": "Device,17,1147305,1147115",
    "measurement": "Measurement,21,1147330,1147138",
    "observation": "Observation,27,1147304,1147165",
    "specimen": "Specimen,36,1147306,1147049",
    "note": "Note,5085,1147317",
    "episode": "Episode,798885",
}
_POLYMORPHIC_KEYS = {  # with the column that names the target
    "cost_event_id": "cost_domain_id",
    "fact_id_1": "domain_concept_id_1",
    "fact_id_2": "domain_concept_id_2",
    "event_id": "episode_event_field_concept_id",
    "measurement_event_id": "meas_event_field_concept_id",
    "observation_event_id": "obs_event_field_concept_id",
    "note_event_id": "note_event_field_concept_id",
}
_PARENT_KEYS = {
    "cost": "cost_event_id",
    "fact_relationship": "fact_id_1",
    "episode_event": "episode_id",
    "note_nlp": "note_id",
}
_SITE_TABLES = ("provider", "care_site", "location")
_DICTIONARIES = ("concept", "vocabulary", "domain", "concept_class", "relationship", "cohort_definition")
# source_to_concept_map is absent: a site maps the codes that its patients have, rare ones too.
_LINK_TABLES = {
    "concept_ancestor": ["ancestor_concept_id", "descendant_concept_id"],
    "concept_relationship": ["concept_id_1", "concept_id_2"],
    "concept_synonym": ["concept_id"],
    "drug_strength": ["drug_concept_id", "ingredient_concept_id"],
}
_EVENT_TYPES = {  # by default, the concept that is named after the table's first word
    "visit_detail": "visit_detail_concept_id",
    "note": "note_class_concept_id",
    "dose_era": "drug_concept_id",
    "cohort": "cohort_definition_id",
    "cost": "cost_domain_id",
    "fact_relationship": "relationship_concept_id",
}
_INTEGER = re.compile(r"\w+_of_birth|refills|days_supply|gap_days|\w+_count|episode_number")
_REQUIRED_DATE = re.compile(
    r"\w+_start_date|(\w+_period|\w+_era|visit|visit_detail|drug_exposure|cohort)_end_date"
    r"|(procedure|measurement|observation|note|nlp|specimen)_date"
)
_REQUIRED_CONCEPT = re.compile(
    r"((?!death)\w+_type|gender|race|ethnicity|visit|visit_detail|condition|drug|procedure|device|measurement"
    r"|observation|specimen|episode|episode_object|note_class|encoding|language)_concept_id"
)
_VOCABULARY_FACT = re.compile(
    r"\w+_levels_of_separation|(amount|numerator|denominator)_value|box_size|is_hierarchical|defines_ancestry"
    r"|valid_(start|end)_date|invalid_reason|standard_concept|concept_code|vocabulary_version"
)
# The required cells of vocabulary rows that are withheld or that the extract lacks, after the row of concept 0.
_VOCABULARY_DEFAULTS = {
    r"\w+_name|concept_code|vocabulary_reference": "OTHER",
    r"(domain|vocabulary|concept_class|relationship|definition_type|subject|language)_concept_id": "0",
    r"is_hierarchical|defines_ancestry": "0",
    r"domain_id": "Metadata",
    r"vocabulary_id": "None",
    r"concept_class_id": "Undefined",
    r"reverse_relationship_id": "OTHER",
    r"valid_start_date": "1970-01-01",
    r"valid_end_date": "2099-12-31",
}
# The output's cdm_source row has these constants, the copied columns, and null in all others.
_CDM_SOURCE_CONSTANTS = {
    "cdm_source_name": "Synthetic patients made by ehrsatz",
    "cdm_source_abbreviation": "synthetic",
    "cdm_holder": "not stated",
    "source_description": "Every patient is invented by a model of real ones.",
}
_CDM_SOURCE_COPIED = re.compile(r"\w+_release_date|\w+_version|cdm_version_concept_id")


class OmopStandard(Standard):
    def build_schema(
        self, directory: Path, sources: Mapping[str, Source], frames: Mapping[str, pl.LazyFrame]
    ) -> Schema | None:
        builders = create_builders(frames)
        if "person" not in builders or not {"person_id", "gender_concept_id"} <= builders["person"].column_names.keys():
            return None
        visits = _find_event_table("visit_occurrence", builders)
        for name, builder in builders.items():
            key = "subject_id" if name in ("cohort", "cohort_attribute") else "person_id"
            if key in builder.column_names or name in _PARENT_KEYS:
                builder.set_roles(key=key, visit=visits and "visit_occurrence_id")
                _declare_clinical_table(name, builders)
            elif name in (*_SITE_TABLES, *_DICTIONARIES, *_LINK_TABLES, "cdm_source"):
                builder.set_roles(key=None, visit=None, parent=None)
                _declare_reference_table(name, builders)
            elif name in ("metadata", "source_to_concept_map", "attribute_definition"):
                builder.set_roles(key=None, visit=None, parent=None, defines=None)
        return Schema(patients=builders["person"].name, visits=visits, tables=collect_tables(builders))


def _find_event_table(table_name: str, builders: Builders) -> str | None:
    """Return the extract's name for a table, if other rows can refer to its rows."""
    builder = builders.get(table_name)
    has_keys = builder is not None and {"person_id", f"{table_name}_id"} <= builder.column_names.keys()
    return builder.name if builder and has_keys and not builder.is_empty else None


def _get_target(column_name: str) -> str:
    """Return the table that a column's name refers to, such as visit_detail for preceding_visit_detail_id."""
    if re.search(r"(^|_)concept_id(_\d)?$", column_name):
        return "concept"
    match = re.fullmatch(r"(?:preceding_|parent_|reverse_|cost_(?=domain))?(\w+?)(?:_parent)?_id", column_name)
    return match[1] if match else ""


def _declare_clinical_table(table_name: str, builders: Builders) -> None:
    builder, parent_key = builders[table_name], _PARENT_KEYS.get(table_name)
    is_linked = bool(builder.table.key)
    for name in builder.column_names:
        target = _get_target(name)
        references = builders[target].name if target in builders else None
        if name in ("person_id", "visit_occurrence_id"):
            continue
        if name == f"{table_name}_id":
            builder.set_column(name, type="key")
        elif target in _DICTIONARIES:
            system = None if target == "domain" else "concept"
            builder.set_column(name, type="code", system=system, references=references)
        elif target in _SITE_TABLES:
            builder.set_column(name, type="label", references=references)
        elif name in _POLYMORPHIC_KEYS or target in (*_EVENT_TABLES, "payer_plan_period"):
            is_linked |= _declare_foreign_key(table_name, name, builders) and name == parent_key
        elif _INTEGER.fullmatch(name):
            builder.set_column(name, type="integer")
        if _REQUIRED_CONCEPT.fullmatch(name):
            builder.set_column(name, required=True, default="0")
        elif _REQUIRED_DATE.fullmatch(name) or name == "year_of_birth":
            builder.set_column(name, required=True)
    for name in ("note_text", "snippet"):
        builder.set_column(name, type="text")
    for name in ("note_text", "lexical_variant"):
        builder.set_column(name, default="removed")
    for name in ("term_exists", "drg_source_value"):  # too short for OTHER
        builder.set_column(name, rare_value="")
    if not builder.table.key:
        builder.set_roles(parent=parent_key if is_linked else None)
    event_type = _EVENT_TYPES.get(table_name, f"{table_name.partition('_')[0]}_concept_id")
    if is_linked and event_type in builder.column_names:
        builder.set_roles(kind=event_type)


def _declare_foreign_key(table_name: str, column_name: str, builders: Builders) -> bool:
    """Declare a key to rows of the same person. Return whether any of its values has a target."""
    builder, selector = builders[table_name], _POLYMORPHIC_KEYS.get(column_name, "")
    is_required = table_name in _PARENT_KEYS and column_name != "payer_plan_period_id"
    targets = {
        spelling: target
        for name, selectors in _EVENT_TABLES.items()
        if (target := _find_event_table(name, builders))
        for value in (name, *selectors.split(","))
        if value.isdigit() == ("concept" in selector)
        for spelling in (value, value.lower(), value.upper())
    }
    if selector and targets.keys() & builder.list_values(selector):
        reference = PolymorphicReference(column=builder.column_names[selector], tables=targets)
        builder.set_column(column_name, type="key", references_by=reference, required=is_required)
    elif (target := _find_event_table(_get_target(column_name), builders)) and builder.list_values(column_name):
        builder.set_column(column_name, type="key", references=target, required=is_required)
    else:
        builder.set_column(column_name, type="identifier", references=None)
        return False
    return True


def _declare_reference_table(table_name: str, builders: Builders) -> None:
    builder, key = builders[table_name], f"{table_name}_id"
    if table_name in _LINK_TABLES:
        builder.set_roles(defines=None, links=_LINK_TABLES[table_name] * ("concept" in builders))
    elif table_name == "cdm_source":
        row = builder.read_first_row()
        builder.table.constant_row = {
            name: row.get(name) if _CDM_SOURCE_COPIED.fullmatch(lowercase) else _CDM_SOURCE_CONSTANTS.get(lowercase)
            for lowercase, name in builder.column_names.items()
        }
    else:
        builder.set_roles(defines=key)
        builder.table.complete = True
    if table_name in _SITE_TABLES:
        builder.set_column(key, type="label")
        return
    first_row = {name.lower(): cell for name, cell in builder.read_first_row().items()}
    has_compact_dates = (first_row.get("valid_start_date") or "").isdigit()  # as in the vocabulary's own files
    for name in builder.column_names:
        if (target := _get_target(name)) in _DICTIONARIES:
            references = builders[target].name if target in builders and name != key else None
            builder.set_column(name, type="code", references=references)
        elif re.fullmatch(r"cohort_definition_(description|syntax)|cohort_initiation_date", name):
            builder.set_column(name, drop=True)
        elif _VOCABULARY_FACT.fullmatch(name):
            builder.set_column(name, verbatim=True)
        for pattern, default in _VOCABULARY_DEFAULTS.items():
            if name != key and re.fullmatch(pattern, name):
                builder.set_column(name, default=default.replace("-", "") if has_compact_dates else default)
