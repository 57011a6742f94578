"""Loading and writing of a schema as commented, editable YAML."""

import re
from collections.abc import Iterable, Mapping, Sequence
from io import StringIO
from itertools import chain
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.constructor import BaseConstructor, DuplicateKeyError
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString
from ruamel.yaml.scanner import Scanner

from ehrsatz.cohort.column_settings import get_column_settings
from ehrsatz.cohort.schema import Schema
from ehrsatz.core.messages import InputError, Problem

SchemaLike = Schema | Mapping[str, Any] | None
MAX_SCHEMA_LENGTH, MAX_ENTRIES = 2_000_000, 500_000
_SIZE_REMEDY = "Check that it is the right file. A schema need only mention what was inferred wrongly"
_COMMENT_COLUMN = 36
# Strings that are written without quotes: identifiers that no YAML version resolves to a boolean or null.
_PLAIN_STRING = re.compile(r"(?!(?i:yes|no|on|off|true|false|null)$)[A-Za-z_][\w.]*")

_HEADER = """\
# What ehrsatz understood of the extract. Correct what is wrong, and pass this file with --schema.
# Whatever you delete is inferred again.
#
# Column types
#   integer, decimal, category, code, boolean, date, timestamp   are learnt
#   key                 is numbered afresh
#   label               (staff, sites) is learnt under new labels
#   identifier, text    are never learnt, and come back empty
# To leave a column out:            weight: drop
# To say what stands for "no value": weight: {type: decimal, missing: [-1, 999]}
"""
_COMMENTS = {
    "patients": "the table with one row a person",
    "visits": "the table with one row a visit",
    "index_date": "the date from which a patient's other dates are counted",
    "follow_up": "no event comes after the earliest of these patient columns",
    "missing": "what stands for no value, in every column",
    "outcome": "what the report tries to predict",
    "quasi_identifiers": "what an outsider may know of a patient",
    "analyses": "regressions to check, such as {risk: {model: cox, predictors: [age, sex]}}",
    "include": "who is studied, such as `adults: age >= 18`",
    "rules": "what every patient obeys, such as `dates: nothing after death_date`",
    "unenforced": "discovered constraints to switch off, as `inspect` prints them",
    "public": "names and values that are safe to share",
    "key": "the person",
    "visit": "the visit that a row is, or belongs to",
    "key_scope": "the columns within which the key is unique",
    "parent": "the key to another table, which leads to the person",
    "unique": "occurs at most once for a person",
    "time": "when a row happened",
    "end": "when it ended",
    "lists": "columns that hold one list of codes between them",
    "statics": "facts about the patient, repeated on every row",
    "single": "at most one row a patient",
    "defines": "the codes or keys that other tables refer to",
    "complete": "every code that refers to it has a row",
    "links": "a row is kept if the output uses all these codes",
    "rank": "a row's place in its list",
    "kind": "what a row is about, such as its code or test",
}


class _Scanner(Scanner):
    def scan_plain(self) -> Any:
        """End a key at a colon before a flow indicator, as in `{missing:[-1]}`. The base class includes the colon."""
        token = super().scan_plain()
        if self.flow_level and token.value.endswith(":") and self.reader.peek() in ",[]{}":
            token.value = token.value[:-1].rstrip()
            self.reader.pointer -= 1
            self.reader.index -= 1
            self.reader.column -= 1
        return token


class _Constructor(BaseConstructor):
    """Loads every scalar except null as a string, which preserves the code 007 and a column named `no`."""

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value in ("", "null", "~") else node.value

    def construct_document(self, node: Any) -> Any:
        """Check the expanded size first: nested aliases grow exponentially."""
        if _count_entries(node, {}) > MAX_ENTRIES:
            raise InputError(Problem(f"the schema has more than {MAX_ENTRIES:,} entries", _SIZE_REMEDY))
        return super().construct_document(node)


def _count_entries(node: Any, counts: dict[Any, int]) -> int:
    """Count the nodes with aliases expanded, memoized in `counts`. A circular alias raises `RecursionError`."""
    if node not in counts:
        children = [] if node.id == "scalar" else node.value if node.id == "sequence" else chain(*node.value)
        counts[node] = 1 + sum(_count_entries(child, counts) for child in children)
    return counts[node]


def validate_schema(declared: SchemaLike) -> Schema:
    try:
        return Schema.model_validate({} if declared is None else declared)
    except ValidationError as error:
        remedy = "Compare it with the schema that `ehrsatz inspect DATA -o schema.yaml` writes"
        problems = []
        for detail in error.errors():
            location = " > ".join(map(str, detail["loc"])) or "its top level"
            cause = "there is no such setting" if detail["type"] == "extra_forbidden" else detail["msg"].lower()
            problems.append(Problem(f"in the schema, at {location}: {cause}", remedy))
        raise InputError(*problems) from None


def from_yaml(text: str) -> Schema:
    if len(text) > MAX_SCHEMA_LENGTH:
        raise InputError(Problem(f"the schema is longer than {MAX_SCHEMA_LENGTH:,} characters", _SIZE_REMEDY))
    yaml = YAML(typ="base", pure=True)
    yaml.Scanner, yaml.Constructor = _Scanner, _Constructor
    yaml.version = (1, 1)  # the syntax of schema version 1
    yaml.composer.warn_double_anchors = False  # YAML allows an anchor to be redefined
    try:
        declared = yaml.load(text.replace("\xa0", " "))  # pasted text may be indented with no-break spaces
    except InputError:
        raise
    except DuplicateKeyError as error:
        key = str(error.problem).removeprefix('found duplicate key "').partition('" with value')[0]
        cause = f"in the schema, at line {error.problem_mark.line + 1}: {key!r} is given twice"
        raise InputError(Problem(cause, "Merge the two entries, or rename one")) from None
    # ruamel.yaml raises built-in errors for an unknown %YAML version, a nested list as a key, and an invalid escape.
    except (YAMLError, RecursionError, AssertionError, TypeError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(Problem(f"the schema is not YAML: {cause}", "Check the indents and quotes there")) from None
    return validate_schema(declared)


class _EmptyBlock:
    """A null that is written as nothing, so that a user can add indented entries below its key."""


class _Representer(RoundTripRepresenter):
    def represent_data(self, data: Any) -> Any:
        if data is None or isinstance(data, _EmptyBlock):
            return self.represent_scalar("tag:yaml.org,2002:null", "null" if data is None else "")
        if isinstance(data, str) and not _PLAIN_STRING.fullmatch(data):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        return super().represent_data(data)


def to_yaml(schema: Schema, proposals: Sequence[str] = ()) -> str:
    """Return the schema as commented YAML. `proposals` are rules to append as comments."""
    fields = ["version", "patients", "visits", "index_date", "follow_up", "missing"]
    fields += ["outcome", "quasi_identifiers", "analyses", "unenforced", *["public"] * bool(schema.public)]
    document = _build_mapping(schema, fields)
    for field in ("include", "rules"):
        document[field] = dict(getattr(schema, field)) or _EmptyBlock()
        document.yaml_add_eol_comment(_COMMENTS[field], field, _COMMENT_COLUMN)
    sections = [_HEADER + "\n", _dump_yaml(document)]
    if proposals:
        sections.append("  # The data obeys these. Remove the # before any that must always hold.\n")
        for number, rule in enumerate(proposals, len(schema.rules) + 1):
            sections.append(f"  # order {number}: {_dump_yaml(DoubleQuotedScalarString(rule))}")
    tables = {name: _build_table_mapping(schema, name) for name in schema.tables}
    return "".join([*sections, _dump_yaml({"tables": tables})])


def _build_table_mapping(schema: Schema, table_name: str) -> CommentedMap:
    table, fields = schema.tables[table_name], ["key"]
    if table_name in schema.event_tables:
        fields += [*["visit"] * bool(schema.visits), "time", "end", "rank", "kind"]
    fields += [
        field for field in ("key_scope", "parent", "unique", "lists", "statics", "single") if getattr(table, field)
    ]
    if table_name not in schema.linked_tables:
        fields = ["defines", *(field for field in ("complete", "links") if getattr(table, field))]
    mapping = _build_mapping(table, fields)
    mapping.update(
        schema.get_storage(table_name).model_dump(include={"encoding", "matrix", "header"}, exclude_defaults=True)
    )
    mapping["columns"] = {
        name: _to_flow_style(get_column_settings(column, schema.missing)) for name, column in table.columns.items()
    }
    return mapping


def _build_mapping(model: BaseModel, fields: Iterable[str]) -> CommentedMap:
    """Return `fields` of `model`, one per line, with their end-of-line comments."""
    mapping = CommentedMap()
    for field in fields:
        mapping[field] = _to_flow_style(getattr(model, field))
        if field in _COMMENTS:
            mapping.yaml_add_eol_comment(_COMMENTS[field], field, _COMMENT_COLUMN)
    return mapping


def _to_flow_style(value: Any) -> Any:
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_none=True)
    collection: CommentedMap | CommentedSeq
    if isinstance(value, dict):
        collection = CommentedMap((key, _to_flow_style(item)) for key, item in value.items())
    elif isinstance(value, list):
        collection = CommentedSeq(value)
    else:
        return value
    collection.fa.set_flow_style()
    return collection


def _dump_yaml(value: Any) -> str:
    yaml, stream = YAML(), StringIO()
    yaml.Representer, yaml.width = _Representer, MAX_SCHEMA_LENGTH  # never wrap a line
    yaml.dump(value, stream)
    return stream.getvalue()
