"""Taking the era tables out of what is modeled."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

import polars as pl

from ehrsatz.cohort import Cohort
from ehrsatz.constraints.era_codes import ERA_CODE, fit_code_map
from ehrsatz.constraints.era_discovery import discover_era_tables
from ehrsatz.constraints.eras import CODE, EraTable
from ehrsatz.constraints.time_axis import infer_time_axis
from ehrsatz.encoding.preprocessing import PreparedShard, Preprocessing, select_table_columns
from ehrsatz.inference.table_links import cast_code_to_text


def separate_era_tables(
    shard: PreparedShard, parameters: Preprocessing, min_patients: int
) -> tuple[PreparedShard, Preprocessing]:
    """Return `shard` without its era tables, and `parameters` with them as `era_tables` and no longer as modeled."""
    declared: list[EraTable] = []
    for item in filter(None, (rule.era_table for rule in parameters.rules.values())):
        is_chained = any(item.table in (other.table, other.source) or item.source == other.table for other in declared)
        declared += [item] * (shard.events.keys() >= {item.table, item.source} and not is_chained)
    era_tables = discover_era_tables(parameters.schema, shard.events, min_patients, declared)
    events = {name: rows for name, rows in shard.events.items() if all(name != item.table for item in era_tables)}
    parameters = replace(
        parameters,
        time_axis=infer_time_axis(parameters.schema, events),
        row_count_bins={name: parameters.row_count_bins[name] for name in events},
        era_tables=era_tables,
    )
    return replace(shard, events=events), parameters


def complete_code_maps(shards: Sequence[Cohort], parameters: Preprocessing, min_patients: int) -> Preprocessing:
    """Return `parameters` with the eras of every releasable code, from all `shards` and from their vocabulary."""
    era_tables = []
    for item in parameters.era_tables:
        if len(shards) > 1 or item.ambiguous_codes:
            names = item.table, item.source
            tables = ({name: select_table_columns(shard.normalized, name) for name in names} for shard in shards)
            era_tables.append(fit_code_map(item, parameters.schema, tables, min_patients, _list_links(shards[0])))
        else:
            era_tables.append(item)
    completed = dict(zip((item.describe(parameters.schema) for item in era_tables), era_tables, strict=True))
    rules = {
        text: rule.model_copy(update={"era_table": completed.get(rule.statement, rule.era_table)})
        for text, rule in parameters.rules.items()
    }
    return replace(parameters, era_tables=era_tables, rules=rules)


def _list_links(cohort: Cohort) -> list[pl.LazyFrame]:
    """Return the pairs of codes in each table with `links`, such as OMOP's `concept_ancestor`, in both directions."""
    links = []
    for name, table in cohort.schema.tables.items():
        rows = cohort.raw_tables[name]
        for first, second in permutations(
            [cast_code_to_text(key, rows.collect_schema()[key]) for key in table.links], 2
        ):
            links.append(rows.select(first.alias(CODE), second.alias(ERA_CODE)))
    return links
