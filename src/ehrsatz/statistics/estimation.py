"""The passes over a cohort that produce its `Statistics`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ehrsatz.arrays import Records
from ehrsatz.arrays.token_statistics import TokenStatistics
from ehrsatz.cohort import Cohort, Schema
from ehrsatz.constraints import Copy
from ehrsatz.constraints.time_axis import Frames
from ehrsatz.core.spill import LazySequence, SpillList
from ehrsatz.encoding import Encoding, preprocessing
from ehrsatz.encoding.encoder import encode_shard
from ehrsatz.encoding.preprocessing import PreparedShard, Preprocessing
from ehrsatz.encoding.suppression import assign_strata, suppress_rare_values
from ehrsatz.statistics.calendar_profiles import estimate_calendar
from ehrsatz.statistics.cohort_sample import sample_cohort
from ehrsatz.statistics.count_features import add_count_features
from ehrsatz.statistics.era_tables import complete_code_maps
from ehrsatz.statistics.features import EncodingBuilder
from ehrsatz.statistics.lookup_counts import LookupCounts
from ehrsatz.statistics.moments import estimate_moments
from ehrsatz.statistics.preprocessing_parameters import LastTimes, estimate_preprocessing
from ehrsatz.statistics.released_tables import release_schema, release_tables
from ehrsatz.statistics.removal_log import RemovalLog
from ehrsatz.statistics.tokens import compute_token_statistics
from ehrsatz.statistics.triggers import find_triggers
from ehrsatz.statistics.value_counts import ValueCounts


@dataclass(frozen=True)
class Statistics:
    """All that a model keeps of the real data, beside its weights."""

    encoding: Encoding
    tokens: TokenStatistics
    schema: Schema  # of the tables in the shape of the input
    templates: Frames  # those tables' types, and the releasable rows of dictionaries


def compute_statistics(
    cohort: Cohort, min_patients: int, rng: np.random.Generator
) -> tuple[Statistics, Sequence[Records]]:
    """Return the statistics of `cohort`, and its shards as arrays.

    Bins and token counts are measured on encoded values, so the arrays are a by-product, returned to spare a pass.
    """
    shards = cohort.split_into_shards()
    value_counts = ValueCounts(shard.normalized for shard in shards)
    removals = RemovalLog(shards[0].normalized, value_counts, min_patients)
    parameters, ranks = estimate_preprocessing(shards[0].normalized, value_counts, min_patients, rng)
    parameters = complete_code_maps(shards, parameters, min_patients)
    parameters, prepared, calendar_end = _prepare_shards(shards, parameters, removals, min_patients, rng)
    del shards
    removals.log_summary(parameters)

    sample = sample_cohort(prepared, parameters.schema, min_patients)
    encoding = EncodingBuilder(parameters, sample, min_patients).build(ranks, calendar_end)
    encoding = _add_copies(add_count_features(encoding, prepared, min_patients), prepared[0])
    records = SpillList(encode_shard(shard, encoding)[0] for shard in prepared)
    tokens = compute_token_statistics(encoding.layout, records, min_patients)
    tokens = replace(
        tokens,
        triggers=find_triggers(encoding.layout, records[0], min_patients),
        moments=estimate_moments(encoding, tokens.token_counts, records, min_patients),
    )
    calendar = estimate_calendar(encoding.layout, records[0], min_patients)
    encoding = encoding.model_copy(
        update={
            "layout": encoding.layout.model_copy(update={"calendar": calendar}),
            "normalized_schema": release_schema(parameters.schema, encoding),
        }
    )
    templates = release_tables(cohort.raw_tables, cohort.schema, encoding)
    return Statistics(encoding, tokens, release_schema(cohort.schema, encoding), templates), records


def _prepare_shards(
    shards: Iterable[Cohort],
    parameters: Preprocessing,
    removals: RemovalLog,
    min_patients: int,
    rng: np.random.Generator,
) -> tuple[Preprocessing, Sequence[PreparedShard], float | None]:
    """Preprocess every shard. Return `parameters` with their lookups, the shards, and the last releasable time."""
    suppressed_shards, last_times = SpillList[PreparedShard](), LastTimes(parameters.time_axis)
    lookup_counts = {
        name: LookupCounts(parameters.wrap_rows, name, declared.lookups)
        for name, declared in parameters.constraints.items()
    }
    for cohort in shards:
        selected = preprocessing.select_modeled_columns(cohort.normalized, parameters)
        linked = preprocessing.link_visits(preprocessing.add_times(selected, parameters), parameters)
        linked = preprocessing.link_parents(linked, parameters)
        shard = preprocessing.encode_dates(preprocessing.truncate_records(linked, parameters), parameters)
        last_times.add(linked)
        removals.add_shard(selected, linked, parameters)
        strata = assign_strata(selected.patients)
        tables = {
            name: suppress_rare_values(rows, parameters.value_filters[name], strata, rng)
            for name, rows in shard.tables.items()
        }
        for name, table in tables.items():
            removals.add_suppression(name, len(shard.tables[name]), table)
            lookup_counts[name].add(table)
        suppressed_shards.append(shard.with_tables({name: table.rows for name, table in tables.items()}))
    constraints = {
        name: table_constraints.model_copy(update={"lookups": lookup_counts[name].select_frequent(min_patients)})
        for name, table_constraints in parameters.constraints.items()
    }
    final = replace(parameters, constraints=constraints)
    prepared = LazySequence(
        len(suppressed_shards), lambda index: preprocessing.encode_lookups(suppressed_shards[index], final)
    )
    return final, prepared, last_times.estimate_calendar_end(min_patients)


def _add_copies(encoding: Encoding, first_shard: PreparedShard) -> Encoding:
    features = list(encoding.layout.features)
    if not any(features[index].bins for event_type in encoding.layout.event_types for index in event_type.features):
        return encoding
    for copy in Copy.discover(encode_shard(first_shard, encoding)[1]):
        features[copy.feature] = features[copy.feature].model_copy(update={"source_feature": copy.source})
    return encoding.model_copy(update={"layout": encoding.layout.model_copy(update={"features": features})})
