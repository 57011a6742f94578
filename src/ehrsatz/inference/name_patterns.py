"""Predicates on column and table names. Inference combines them with the values, and a schema overrides both."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ehrsatz.identifiers import column_names


def normalize_name(name: str) -> str:
    """Convert `name` to snake case: `PatientID`, `Patient id` and `patient.id` all become `patient_id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", spaced.lower()).strip("_")


@dataclass(frozen=True)
class NamePattern:
    """A predicate that searches the normalized name for the regular expression `pattern`."""

    pattern: str
    translation: Callable[[str], bool] | None = None  # the same predicate in other languages

    def __call__(self, name: str) -> bool:
        return re.search(self.pattern, normalize_name(name)) is not None or bool(
            self.translation and self.translation(name)
        )


def _add_translations(name_pattern: NamePattern, list_name: str) -> NamePattern:
    return NamePattern(name_pattern.pattern, partial(column_names.has_term, list_name=list_name))


def _match_word(alternatives: str) -> NamePattern:
    return NamePattern(rf"(^|_)({alternatives})\d*(_|$)")


def _match_whole_name(alternatives: str) -> NamePattern:
    return NamePattern(rf"^({alternatives})$")


_NUMBER = "id|key|no|nr|num|number|uuid|guid|barcode|identifier"
_PERSON = "patient|person|subject|participant|individual|member|bene|beneficiary|enrolee|enrollee|pat|pt|subj"
_VISIT = "visit|visit_occurrence|encounter|enc|admission|adm|hadm|stay|icustay|episode|spell|hospitali[sz]ation"

is_patient_table_name = _match_word(f"({_PERSON})s?|people|demographics?|cohort|baseline|population")
is_person_key_name = NamePattern(
    rf"(^|_)({_PERSON})_?({_NUMBER})$|^(patient|person|subject|participant|pid|eid|usubjid)$",
    column_names.is_person_key,
)
is_record_number_name = NamePattern(
    _match_word(rf"mrn|(medical_record|record|chart|hospital|nhs|case|study)_?({_NUMBER})").pattern,
    column_names.is_record_number,
)
is_visit_key_name = NamePattern(rf"^({_VISIT})_?({_NUMBER})$|^(encounter|csn)$")
is_relative_name = _match_word("mother|mom|father|dad|parent|spouse|partner|twin|sibling|donor|proband|index_case")
is_visit_name = _match_word(f"{_VISIT}|wave")
is_key_name = NamePattern(rf"(^|_)(id|key|uuid|guid|barcode|identifier)$|^(row|record|case|{_PERSON}|{_VISIT})id$")
is_generic_key_name = _match_whole_name("id|key|uuid")
is_row_key_name = _match_whole_name("row_?id|row|index|unnamed_0|column_1")

is_staff_or_site_name = column_names.is_staff_or_site
is_bare_site_name = NamePattern(r"(^site|(study|source|trial)_site)(_code)?$")
is_bare_name = column_names.is_bare_name
is_free_text_name = _add_translations(
    _match_word("notes?|comments?|remarks?|narrative|free_?text|memo|impression|history_text|report_text"), "free_text"
)


def is_identifier_name(name: str) -> bool:
    return is_bare_name(name) or column_names.is_direct_identifier(name) or column_names.is_location(name)


is_code_name = _add_translations(
    _match_word(
        r"codes?|cd|icd\w*|dx|diag|cpt|hcpcs|atc|ndc|loinc|snomed|drg|opcs|\w*itemid|item_id|concept_id|rxnorm"
        r"|(?!value_)[a-z]+_source_value"
    ),
    "code",
)
is_icd_name = _match_word(r"codes?|cd|icd\w*|dx|diag\w*|proc\w*|pc|cause|condition|topography|site")
is_concept_id_name = _match_word("concept_id")
is_quantity_name = _match_word("count|n|days|age|year|total|version|seq|rank|priority|position|order|flag")
is_event_type_name = _match_word(
    "test|item|itemid|event|concept|drug|medication|diagnosis|condition|procedure|variable|parameter|analyte"
    "|measure|measurement|lab|exam|examination|name|label|type|regimen"
)
is_answer_name = _match_word("value|answer|response|result")
is_event_attribute_name = _match_word("units?|uom|valueuom|flag|value|result|route|comments?|status|source|version")

is_date_name = NamePattern(r"date|(^|_)(dt|dat|dob|dod|day|born|birth|time)(_|$)")
is_time_offset_name = NamePattern(
    r"^(t|time|times|timepoint|day|days|hour|hours|minute|minutes|week|weeks|month|months|year|years)$|offset$"
    r"|(^|_)(days?|hours?|minutes?|weeks?|months?|years?|time)_(since|from|after|to)(_|$)"
    r"|^(study|visit|event|rel|relative|elapsed|obs|start|chart)_(time|days?|hours?|minutes?|weeks?|months?|years?)$"
    r"|^time_(in_)?(days?|hours?|h|minutes?|min|weeks?|months?|years?)$|^(start|tstart|stop|tstop|end|age_at_\w+)$"
)
is_rank_name = _match_whole_name(
    r"(\w+_)?(seq|sequence|rank|priority|position)(_?(num|no|nr|number))?|order|line|line_(no|num|number)"
    r"|(visit|cycle|wave)(_?(num|no|nr|number))?"
)
is_days_name = _match_word("days?|futime")
is_time_name = NamePattern(rf"{is_time_offset_name.pattern}|(^|_)(futime|t?stop|days_to)(_|$)")
is_duration_name = _match_word("los|length|duration|days|minutes|hours|interval|elapsed")
is_interval_end_name = NamePattern(r"(^|_)(end|ended|t?stop|out)(date|time|datetime)?(_|$)|disch")
is_data_entry_date_name = NamePattern(r"(^|_)form_|complet|entered|updated|modified|created|extract")
is_year_name = _match_word("year|yr")
is_code_list_name = _match_whole_name(r"(\w+_)?(dx|diag\w*|pc|pr|proc\w*|icd\w*|code|cpt|oper\w*|cause)")
is_caption_name = _match_word("title|label|description|desc|term")
is_birth_name = _add_translations(NamePattern(r"birth|(^|_)(dob|born)(_|$)"), "birth")
is_start_time_name = NamePattern(
    r"index|diagnos|(^|_)dx(_|$)|enrol|baseline|entry|random|start|begin|admi|onset|intime|chart|collect"
)
is_end_time_name = NamePattern(
    r"(^|_)(end|stop|out)|disch|death|store|entered|updated|modified|created|complet|report|result|last"
)
is_follow_up_name = NamePattern(
    r"fu_?(time|days|end|date)|follow_?up|surv(ival)?_?(time|days)|(^|_)os_(time|days)|censor\w*_(date|time|days)"
    r"|last_?(contact|seen|alive|known|visit|fu)|(^|_)dod(_|$)|death_?(date|datetime|time|days|dt)|(date|days)_(of|to)_death"
    r"|exit|end_(date|of_)|(study|observation|period)_end|^time$|time_to_(event|death)"
)
is_death_name = NamePattern(
    r"(^|_)(died|dead|death|deceased|mortality|expired?|dod|vital_status)(_|$)|^death(date|time)$"
)
is_outcome_name = _match_whole_name(
    r"status|event|outcome|label|target|(os|survival|fu)_(status|event)|readmitted|readmission|relapse"
)
is_sex_name = _add_translations(_match_word("sex|gender|male|female"), "sex")
is_age_name = _add_translations(_match_word("age"), "age")
is_demographic_name = _match_word(
    "race|ethnicity|ethnic|region|state|country|marital|religion|language|occupation|education"
)
is_icd_version_name = _match_whole_name("icd_?(version|ver|revision)|version|code_version")
is_description_name = _add_translations(NamePattern(rf"{is_caption_name.pattern}|(^|_)name(_|$)"), "description")
