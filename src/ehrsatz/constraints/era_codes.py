"""Learning which eras a code's rows enter, as a drug product enters those of its ingredients."""

import json
from collections.abc import Iterable, Sequence

import polars as pl

from ehrsatz.cohort import PATIENT, Schema
from ehrsatz.constraints.eras import CODE, START, STOP, CodeMap, EraTable
from ehrsatz.constraints.time_axis import Frames

ERA_CODE = "__era_code"
_VALUES = "__values"  # an era's `value_columns`, as JSON
_MIN_START_FRACTION = 0.1  # of a code's patients, in whom it starts the era
_MIN_CONTAINED_FRACTION = 0.9  # of a code's rows, which lie inside the era
_MIN_DECISIVE_FRACTION = 0.02  # of the era bounds that a code has, which no other code has


def fit_code_map(
    item: EraTable, schema: Schema, shards: Iterable[Frames], min_patients: int, links: Sequence[pl.LazyFrame] = ()
) -> EraTable:
    """Return `item` with the eras of each code that `min_patients` patients have; of copied codes, only the empty ones.

    `links` have each `CODE` and `ERA_CODE` that a vocabulary relates. They decide what the rows leave open.
    """
    code_counts, pair_counts, patient_count = [], [], pl.col(PATIENT).n_unique()
    values = pl.struct(item.value_columns).struct.json_encode().alias(_VALUES)
    for tables in shards:
        rows, eras = item.select_source_rows(schema, tables), item.select_era_rows(schema, tables)
        eras = eras.select(PATIENT, values, START, STOP, pl.col(item.value_columns[0]).cast(pl.String).alias(ERA_CODE))
        code_counts.append(rows.group_by(CODE).agg(code_count=patient_count))
        pair_counts.append(
            eras.group_by(pl.col(ERA_CODE).alias(CODE)).agg(pair_count=patient_count)
            if item.copies_codes
            else _count_pairs(rows, eras.drop_nulls())
        )
    codes = pl.concat(code_counts).group_by(CODE).sum().filter(pl.col("code_count") >= min_patients)
    pairs = pl.concat(pair_counts).group_by(pl.col(pl.String)).sum().join(codes, on=CODE)
    pairs = pairs.filter(2 * pl.col("pair_count") > pl.col("code_count"))
    if item.copies_codes:
        return item.model_copy(update={"codes": {code: [] for code in sorted(set(codes[CODE]) - set(pairs[CODE]))}})
    pairs = _select_pairs(pairs, links)
    rare_codes = set(pairs.filter("is_selected", pl.col("pair_count") < min_patients)[CODE])
    pairs = pairs.filter(~pl.col(CODE).is_in(rare_codes))
    code_map: CodeMap = {code: [] for code in sorted(set(codes[CODE]) - rare_codes)}
    for code, text in pairs.filter("is_selected").sort(_VALUES).select(CODE, _VALUES).iter_rows():
        code_map[code].append(json.loads(text))
    return item.model_copy(
        update={"codes": code_map, "ambiguous_codes": sorted(set(pairs.filter("is_ambiguous")[CODE]))}
    )


def _count_pairs(rows: pl.DataFrame, eras: pl.DataFrame) -> pl.DataFrame:
    """Return each `CODE` whose rows lie inside eras with the same `_VALUES`, with counts that add up over shards."""
    pair, patient_count = [CODE, _VALUES, ERA_CODE], pl.col(PATIENT).n_unique()
    totals = rows.group_by(CODE).agg(code_count=patient_count, row_count=pl.len())
    candidates = rows.join(eras, on=[PATIENT, START]).group_by(pair).agg(start_count=patient_count).join(totals, CODE)
    candidates = candidates.filter(pl.col("start_count") >= _MIN_START_FRACTION * pl.col("code_count"))
    eras = eras.select(PATIENT, _VALUES, START, era_start=START, era_stop=STOP).sort(START)
    members = rows.join(candidates, on=CODE).sort(START)
    members = members.join_asof(eras, on=START, by=[PATIENT, _VALUES], check_sortedness=False)
    members = members.filter(pl.col(STOP) <= pl.col("era_stop"))
    members = members.filter(pl.len().over(pair) >= _MIN_CONTAINED_FRACTION * pl.col("row_count"))
    members = members.with_columns(
        __era=pl.struct(PATIENT, _VALUES, "era_start").rank("dense"), __id=pl.col(CODE).hash()
    )
    bounds = [pl.col(START) == pl.col("era_start"), pl.col(STOP) == pl.col("era_stop")]
    bound_codes = [pl.when(is_bound).then("__id") for is_bound in bounds]
    is_decisive = (
        is_bound & (code.min().over("__era") == code.max().over("__era"))
        for is_bound, code in zip(bounds, bound_codes, strict=True)
    )
    members = members.with_columns(bound_count=pl.sum_horizontal(bounds), decisive_count=pl.sum_horizontal(is_decisive))
    return members.group_by(pair).agg(pl.sum("bound_count", "decisive_count"), pair_count=patient_count)


def _select_pairs(pairs: pl.DataFrame, links: Sequence[pl.LazyFrame]) -> pl.DataFrame:
    """Add `is_selected`, and `is_ambiguous` where several codes explain an era equally well.

    A drug that is only ever given with another lies inside that one's eras too, but never decides their bounds.
    """
    keys = pairs.select(CODE, ERA_CODE)
    linked = pl.concat([keys.clear(), *(link.join(keys.lazy(), keys.columns, "semi").collect() for link in links)])
    is_linked = pl.struct(keys.columns).is_in(linked.to_struct().implode()) | (pl.col(CODE) == pl.col(ERA_CODE))
    is_decisive = pl.col("decisive_count") >= _MIN_DECISIVE_FRACTION * pl.col("bound_count")
    pairs = pairs.sort("bound_count", CODE, descending=[True, False]).with_columns(is_certain=is_linked | is_decisive)
    pairs = pairs.with_columns(is_ambiguous=~pl.col("is_certain").any().over(_VALUES))
    return pairs.with_columns(
        is_selected=pl.col("is_certain") | pl.col("is_ambiguous") & pl.col(_VALUES).is_first_distinct()
    )
