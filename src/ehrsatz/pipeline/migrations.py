"""Upgrading the header and the arrays of a model file from each released format to the next."""

from collections.abc import Callable, Iterator
from typing import Any

from ehrsatz.arrays import Array

Json = dict[str, Any]
Arrays = dict[str, Array]

# Keys that format 2 renamed, as "old:new", by the path of the objects that have them. `*` is every item or value.
_FORMAT_2_KEYS = {
    "recipe": "patients:patient_count",
    "schema.tables.*.columns.*": "blank:null_value words:boolean_literals refers:references",
    "schema.tables.*": "fresh:constant_row filled:non_null_columns",
    "encoding.tables.tables.*.columns.*": "blank:null_value words:boolean_literals refers:references",
    "encoding.tables.tables.*": "fresh:constant_row filled:non_null_columns",
    "encoding.fields.*.bins": "pieces:interval_counts",
    "encoding.fields.*": "slot:feature",
    "encoding.lengths.*": "pieces:interval_counts",
    "encoding.ranks.*": "within:scope",
    "encoding.clock.relatives.*.*": "to:reference capped:is_capped",
    "encoding.clock": "calendar:is_calendar visit_step:visit_gap",
    "encoding.lookups.*.*": "by:key_column otherwise:default",
    "encoding.formulas.*.*": "how:operation of:operand since:start unit:divisor plus:offset",
    "encoding.layout.slots.*.bins": "pieces:interval_counts",
    "encoding.layout.slots.*": "size:value_count member:is_subcode link:is_visit_link closes:is_visit_duration "
    "finest:min_group_fraction source:source_feature",
    "encoding.layout.kinds.*": "table:table_index slots:features follows_from:min_next_type "
    "neighbours:code_sort_index counted:count_feature_index",
    "encoding.layout.timeline.start": "pieces:interval_counts",
    "encoding.layout.timeline.gap": "pieces:interval_counts",
    "encoding.layout.timeline": "latest:max_time fewest_steps:min_steps",
    "encoding.layout": "slots:features statics:static_features kinds:event_types outline:count_features "
    "binding:enforce_counts untimed:has_untimed_rows fewest_untimed:min_untimed_rows most_rows:max_rows "
    "required:required_tables origin:origin_feature end:end_feature outcome:outcome_feature",
    "encoding": "tables:normalized_schema clock:time_axis statics:static_fields kinds:event_types "
    "lengths:row_count_bins always_linked:tables_requiring_visit",
    "": "recipe:metadata",
}
_FORMAT_2_AUTOREGRESSIVE_KEYS = {
    "settings.shape": "embedding:embedding_size hidden:hidden_size",
    "settings.recipe": "last_round:refit_fraction batch:batch_size rate:learning_rate decay:weight_decay "
    "first_weight:first_value_weight",
    "settings": "patients:patient_count shape:network recipe:training",
}
_FORMAT_2_TOKEN_STATISTICS = {
    "tokens": "token_counts",
    "kind_rows": "event_row_counts",
    "kind_holders": "event_patient_counts",
    "never_early": "forbidden_before_origin",
    "never_in_patient": "forbidden_patient_pairs",
    "never_in_row": "forbidden_row_pairs",
    "related": "associated_pairs",
}


def _upgrade_from_1(header: Json, arrays: Arrays) -> None:
    if header["recipe"]["model"] == "autoregressive":
        _rename_keys(header, _FORMAT_2_AUTOREGRESSIVE_KEYS)
        arrays["weights/history_bias"] = arrays.pop("weights/nudge_bias")
        arrays["weights/event_time_bias"] = arrays.pop("weights/landing_bias")
    for old_name, new_name in _FORMAT_2_TOKEN_STATISTICS.items():
        arrays[f"tokens/{new_name}"] = arrays.pop(f"census/{old_name}")
    _rename_keys(header, _FORMAT_2_KEYS)  # `Schema` itself moves each table's storage fields

    encoding = header["encoding"]
    families = {
        "formulas": encoding.pop("formulas"),
        "lookups": encoding.pop("lookups"),
        "date_offsets": encoding["time_axis"].pop("relatives"),
    }
    encoding["constraints"] = {}
    for table_name in encoding["normalized_schema"]["tables"]:
        constraints = encoding["constraints"][table_name] = {
            family: [{"column": name, **fields} for name, fields in by_table.get(table_name, {}).items()]
            for family, by_table in families.items()
        }
        # Format 1 enforced the relation in any table that has its column. `default` is only used in fitting.
        constraints["intervals"] = [{"default": "before"}]


_UPGRADES: dict[int, Callable[[Json, Arrays], None]] = {1: _upgrade_from_1}
FORMAT_VERSION = len(_UPGRADES) + 1


def upgrade_model(header: Json, arrays: Arrays) -> None:
    """Upgrade `header` and `arrays` to `FORMAT_VERSION`, in place."""
    for version in range(header["format"], FORMAT_VERSION):
        _UPGRADES[version](header, arrays)


def _rename_keys(header: Json, renames: dict[str, str]) -> None:
    for path, pairs in renames.items():
        for node in _find_objects(header, list(filter(None, path.split(".")))):
            for old_key, new_key in (pair.split(":") for pair in pairs.split()):
                node[new_key] = node.pop(old_key)


def _find_objects(node: Any, path: list[str]) -> Iterator[Json]:
    if node is None:
        return
    if not path:
        yield node
        return
    children = [node[path[0]]] if path[0] != "*" else node.values() if isinstance(node, dict) else node
    for child in children:
        yield from _find_objects(child, path[1:])
